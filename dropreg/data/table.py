"""A grid of cells, whatever file it came from."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from dropreg.data import cells
from dropreg.data.names import named_as_id


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Named columns of numbers and words.

    Attributes:
        names: One for each column; it may be empty.
        numbers: (n, d), NaN wherever a cell is not a number.
        words: For each column that has any, its words, with "" in other rows.
        nominal: Columns that the file itself declares to be categories.
    """

    names: list[str]
    numbers: np.ndarray
    words: dict[int, np.ndarray]
    nominal: frozenset[int] = frozenset()

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for column, name in enumerate(self.names):
            positions.setdefault(cells.fold(name), []).append(column)
        return positions

    def find(self, name: str) -> list[int]:
        """The columns of this name; failing that, those that differ only in case or spaces."""
        alike = self._positions.get(cells.fold(name), [])
        return [column for column in alike if self.names[column] == name] or alike

    def text(self, column: int) -> np.ndarray:
        """A column as strings, with "" for missing cells, and 1 for 1.0."""
        codes, values = pd.factorize(self.numbers[:, column])
        spelled = np.array([*(f"{value:.15g}" for value in values), ""], object)[codes]
        words = self.words.get(column)
        return spelled if words is None else np.where(words != "", words, spelled)

    def rows(self, which: np.ndarray) -> "Table":
        if which.dtype == bool and which.all():
            return self
        words = {column: values[which] for column, values in self.words.items()}
        return Table(self.names, self.numbers[which], words, self.nominal)

    def transposed(self) -> "Table":
        """For features in rows, named by the first column. Annotation columns are left out."""
        numeric = (~np.isnan(self.numbers)).mean(0) >= 0.5
        samples = [column for column in range(1, len(self.names)) if numeric[column]]
        header = from_frame(pd.DataFrame({"id": [self.names[column] for column in samples]}))
        words = dict(header.words)
        for row, column in enumerate(samples):
            for feature in np.flatnonzero(self.words[column] != "") if column in self.words else ():
                cell = self.words[column][feature]
                words.setdefault(int(feature) + 1, np.full(len(samples), "", object))[row] = cell
        numbers = np.hstack([header.numbers, self.numbers[:, samples].T])
        return Table(["sample id", *self.text(0)], numbers, words)


def _loses_digits(cell: object) -> bool:
    return isinstance(cell, str) and cell.isdigit() and (len(cell) > 15 or cell.startswith("0"))


def from_frame(
    frame: pd.DataFrame, names: Sequence[object] | None = None, decimal: str | None = None
) -> Table:
    """Leaves out blank rows. Only columns that pandas did not read as numbers are looked at."""
    names = list(frame.columns if names is None else names)
    frame.columns = pd.RangeIndex(len(names))
    plain = frame.select_dtypes("number", exclude="timedelta")
    textual = np.setdiff1d(frame.columns, plain.columns).tolist()
    numbers = np.empty(frame.shape, order="F")
    numbers[:, plain.columns] = plain.to_numpy(float)

    rest = frame.iloc[:, textual]
    grid = rest.to_numpy(object)
    codes, distinct = pd.factorize(grid.ravel())
    if any(cell in (0, 1) for cell in distinct):  # True equals 1, and must not stand for it
        spelled = [str(cell) if isinstance(cell, bool) else cell for cell in grid.ravel()]
        codes, distinct = pd.factorize(np.array(spelled, object))
    decimal = decimal or cells.decimal_mark(distinct) or "."
    values, spellings = zip(
        *(cells.parse(cell, decimal) for cell in [*distinct, None]), strict=True
    )
    numbers[:, textual] = np.array(values)[codes].reshape(grid.shape)
    numbers[np.isinf(numbers)] = np.nan
    words = np.array(spellings, object)[codes].reshape(grid.shape)
    if "-" in spellings:  # a dash is a blank, except beside a plus
        words[(words == "-") & ~(words == "+").any(0)] = ""
    for index, column in enumerate(textual):
        if named_as_id(str(names[column])) and any(map(_loses_digits, grid[:, index])):
            words[:, index] = [
                cells.tidy(cell) if pd.notna(cell) else "" for cell in grid[:, index]
            ]
            numbers[:, column] = np.nan
    has_word = words.astype(bool)

    table = Table(
        [cells.tidy(name) for name in names],
        numbers,
        {textual[index]: words[:, index] for index in np.flatnonzero(has_word.any(0))},
        frozenset(rest.select_dtypes("category").columns),
    )
    return table.rows(has_word.any(1) | ~np.isnan(numbers).all(1))


def header_row(rows: Sequence[Sequence[object]]) -> int:
    """The first row that is about as full as the table, which skips titles and notes."""
    filled = [len(row) - row.count("") - row.count(" ") for row in rows]
    typical = np.median([count for count in filled if count > 1] or [1])
    for index, (count, row) in enumerate(zip(filled, rows, strict=True)):
        comment = count and str(row[0]).startswith(("#", "!")) and len(row) != len(rows[-1])
        unnamed_index = count == len(row) - 1 > 0 and row[0] == ""
        if count + unnamed_index >= min(typical, max(2, 0.6 * typical)) and not comment:
            return index
    raise ValueError("it holds no table")
