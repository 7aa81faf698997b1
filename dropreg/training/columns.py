"""The names of a data frame's columns, so that a later frame is not taken by position."""

from itertools import zip_longest
from typing import NamedTuple

ColumnNames = tuple[str, ...] | None


def _names(frame: object) -> ColumnNames:
    return tuple(map(str, frame.columns)) if hasattr(frame, "columns") else None


def _check(argument: str, found: ColumnNames, wanted: ColumnNames) -> None:
    if found is None or wanted is None or found == wanted:
        return
    # A frame that was made from a bare array has only positions for names.
    if tuple(map(str, range(len(wanted)))) in (found, wanted) and set(found).isdisjoint(wanted):
        return
    pairs = enumerate(zip_longest(found, wanted))
    place, (ours, theirs) = next(pair for pair in pairs if pair[1][0] != pair[1][1])
    raise ValueError(
        f"the columns of {argument} are not those that the model is fitted to, in their order: "
        f"column {place} is {ours!r}, not {theirs!r}. Select them by name, as in "
        f"{argument}[list(fitted.columns.{argument})]"
    )


class Columns(NamedTuple):
    """Of the inputs, and of several targets; None for those that were arrays."""

    x: ColumnNames = None
    y: ColumnNames = None

    @staticmethod
    def of(x: object, y: object = None) -> "Columns":
        targets = _names(y)
        return Columns(_names(x), targets if targets and len(targets) > 1 else None)

    def check(self, x: object, y: object = None) -> None:
        """Refuses frames with other columns."""
        for arguments in zip(self._fields, Columns.of(x, y), self, strict=True):
            _check(*arguments)
