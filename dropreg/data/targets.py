"""The target: classes, or numbers."""

import dataclasses
from functools import cached_property

import numpy as np

from dropreg.data.cells import some
from dropreg.data.columns import as_number
from dropreg.data.levels import find_levels, written_levels
from dropreg.data.table import Table

TASKS = ("classification", "regression")
# So few different numbers are classes, and past the second count even common ones may not be.
_FEW, _MANY, _COMMON = 10, 20, 5


@dataclasses.dataclass(frozen=True)
class TargetColumn:
    """Which rows have a value, and those values: indices into any `classes`, or else numbers."""

    known: np.ndarray
    y: np.ndarray
    classes: list[str]

    @cached_property
    def matrix(self) -> np.ndarray:
        """(rows, k), in which distance is disagreement."""
        if self.classes:
            return self.y[:, None] % 64 == np.arange(min(len(self.classes), 64))
        return np.searchsorted(np.sort(self.y), self.y)[:, None] / len(self.y)

    def goes_with(self, values: np.ndarray) -> bool:
        """Whether the order of a column's values says more of the target than chance would."""
        order, target = np.argsort(values, kind="stable"), self.matrix.astype(float)
        ranks, target = np.argsort(order) - (len(order) - 1) / 2, target - target.mean(0)
        shares = (ranks @ target) ** 2 / (ranks @ ranks * (target**2).sum(0) + 1e-300)
        return bool(shares.max() * len(ranks) > 9 and shares.max() > 0.02)


def _is_measured(name: str, values: np.ndarray) -> bool:
    levels, counts = np.unique(values, return_counts=True)
    whole, balanced = (levels % 1 == 0).all(), 1 < counts.min() >= counts.max() / 3
    if len(levels) <= _FEW:
        return len(levels) > (4 if whole else 2) and np.sum(counts == 1) > whole
    if not whole or not (balanced or counts.min() >= _COMMON):
        return True
    if len(levels) > _MANY and not balanced:
        raise ValueError(
            f"are the {len(levels)} numbers in {name!r} classes or measurements? Say with "
            "--task classification or --task regression"
        )
    return False


def read_target(table: Table, column: int, task: str | None) -> TargetColumn:
    if task not in (None, *TASKS):
        raise ValueError(f"task must be 'classification' or 'regression', got {task!r}")
    name, values = table.names[column], table.numbers[:, column].astype(float)
    known, declared = ~np.isnan(values), column in table.nominal
    number = None if task == "classification" else as_number(table, column)
    if task == "regression" or (number and not declared and _is_measured(name, values[known])):
        if not number or number.marks:
            words = sorted(set(table.text(column)[~known]) - {""})
            raise ValueError(
                f"the target {name!r} holds {some(words) or 'nothing'} where regression needs "
                "numbers; --missing WORD leaves such rows out"
            )
        if not 0 < np.ptp(values[known]) < 1e18:
            raise ValueError(f"the target {name!r} must vary, and by less than 1e18")
        return TargetColumn(known, values[known], [])
    classes, codes = find_levels(written_levels(table, column), table.dialect, declared)
    if len(classes) < 2:
        raise ValueError(f"the target needs at least two classes, but has only [{some(classes)}]")
    return TargetColumn(codes >= 0, codes[codes >= 0], classes)
