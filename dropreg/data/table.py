"""A grid of cells, whatever file it came from. Each keeps its spelling beside its value."""

import dataclasses
import difflib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dropreg.data import cells
from dropreg.data.cells import MISSING, NUMBER, WORD, Dialect, fold, some, tidy
from dropreg.data.files import check_shape

_VOTING_CELLS = 2000


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Named columns.

    Attributes:
        names: One for each column; it may be empty.
        numbers: (n, d), NaN wherever a cell has no value.
        kinds: Of the cells, as in `cells`.
        spell: From indices of rows and columns, of which one is a number, to those cells' text.
        nominal: Columns that the file itself declares to be categories.
        annotations: Columns that describe the samples, and are not features.
    """

    names: list[str]
    numbers: np.ndarray
    kinds: np.ndarray
    spell: Callable[[int | np.ndarray, int | np.ndarray], np.ndarray]
    dialect: Dialect
    nominal: frozenset[int] = frozenset()
    annotations: frozenset[int] = frozenset()

    def __len__(self) -> int:
        return len(self.numbers)

    def replace(self, **fields: Any) -> "Table":
        return dataclasses.replace(self, **fields)

    @cached_property
    def _names(self) -> "NameIndex":
        return NameIndex(self.names)

    def find(self, name: str) -> list[int]:
        return self._names.find(name)

    def column(self, name: str, role: str) -> int:
        found = self.find(name)
        if len(found) > 1:
            raise ValueError(f"{len(found)} columns are named {name!r}, so the {role} is ambiguous")
        if not found:
            # What describes the samples is likelier to be meant than one of thousands of probes.
            names = [self.names[column] for column in sorted(self.annotations - {0})]
            names = list(dict.fromkeys(names + self.names))
            close = difflib.get_close_matches(name, names[:5000], cutoff=0.5)
            hint = f"did you mean {some(close)}?" if close else f"there are {some(names)}"
            raise ValueError(f"unknown {role} {name!r}; {hint}")
        return found[0]

    @cached_property
    def wordy(self) -> list[int]:
        """The columns with a cell that is neither missing nor a plain number."""
        return np.flatnonzero(self.kinds.max(0, initial=0) > NUMBER).tolist()

    @cached_property
    def spelled(self) -> Callable[[int], np.ndarray]:
        """From a column to the text of its cells."""
        return lru_cache(16)(partial(self.spell, np.arange(len(self), dtype=np.int32)))

    def text(self, column: int) -> np.ndarray:
        """Likewise, with "" for missing cells."""
        missing = self.kinds[:, column] == MISSING
        return (
            np.where(missing, "", self.spelled(column)) if missing.any() else self.spelled(column)
        )

    def rows(self, which: np.ndarray) -> "Table":
        if which.dtype == bool and which.all():
            return self
        places, spell = np.arange(len(self))[which], self.spell
        return self.replace(
            numbers=self.numbers[which],
            kinds=self.kinds[which],
            spell=lambda rows, columns: spell(places[rows], columns),
        )

    def beside(self, other: "Table") -> "Table":
        """With the other's columns last. Its cells can then be spelled only by column."""
        width, spells = len(self.names), (self.spell, other.spell)
        return Table(
            self.names + other.names,
            np.hstack([self.numbers, other.numbers]),
            np.hstack([self.kinds, other.kinds]),
            lambda rows, at: spells[0](rows, at) if at < width else spells[1](rows, at - width),
            self.dialect,
            self.nominal | {width + column for column in other.nominal},
            self.annotations | {width + column for column in other.annotations},
        )


class NameIndex:
    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._places = names, dict[str, list[int]]()
        for place, name in enumerate(names):
            self._places.setdefault(fold(name), []).append(place)

    def find(self, name: str) -> list[int]:
        """The places of this name; failing that, of those that differ only in case or spaces."""
        alike = self._places.get(fold(name), [])
        return [place for place in alike if self._names[place] == name] or alike


class CellBlock(NamedTuple):
    """Some rows of cells, as indices into their distinct, trimmed texts. The last is empty."""

    codes: np.ndarray
    texts: pa.Array

    @staticmethod
    def of(flat: pa.Array) -> "CellBlock":
        encoded = flat.fill_null("").dictionary_encode()
        texts = pa.concat_arrays([pc.utf8_trim_whitespace(encoded.dictionary), pa.array([""])])
        return CellBlock(encoded.indices.to_numpy().astype(np.min_scalar_type(len(texts))), texts)

    def spell(self, rows: int | np.ndarray, columns: int | np.ndarray) -> np.ndarray:
        codes = self.codes[rows, columns]
        return _tidied(codes, lambda distinct: [*map(tidy, self.texts.take(distinct).to_pylist())])


def in_parallel[Item, Result](
    function: Callable[[Item], Result], blocks: Iterable[Item]
) -> Iterator[Result]:
    """Like `map`. Arrow frees the interpreter's lock, and only a few blocks are held at once."""
    threads, waiting = min(os.cpu_count() or 1, 8), deque[Future[Result]]()
    with ThreadPoolExecutor(threads) as pool:
        for block in blocks:
            waiting.append(pool.submit(function, block))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _tidied(codes: np.ndarray, spell: Callable[[np.ndarray], list[str]]) -> np.ndarray:
    """Spells each distinct code once."""
    places, distinct = pd.factorize(codes, use_na_sentinel=False)
    return np.array(spell(distinct), object)[places]


def from_blocks(
    names: Sequence[object], blocks: list[CellBlock], dialect: Dialect, doubts_points: bool = False
) -> Table:
    if dialect.decimal is None:
        marked = (
            texts.filter(pc.match_substring_regex(texts, r"^\PL*\d[.,]\d[^\pL]*([eE]\PL*)?$"))
            for _, block_texts in blocks
            for texts in (block_texts[:_VOTING_CELLS], block_texts[_VOTING_CELLS:])
        )
        voters = islice(map(str, chain.from_iterable(marked)), _VOTING_CELLS)
        dialect = dialect._replace(decimal=cells.decimal_mark(voters, doubts_points))
    parsed = list(in_parallel(lambda block: cells.parse_all(block.texts, dialect), blocks))
    # The shortest cells are whole numbers, which float32 holds in half the memory.
    short = not any(
        (np.abs(values) > 2**24).any() or (values % 1 > 0).any() for values, _ in parsed
    )
    starts = np.cumsum([0, *(len(block.codes) for block in blocks)])
    numbers = np.empty((starts[-1], len(names)), np.float32 if short else float)
    kinds = np.empty(numbers.shape, np.int8)
    for (codes, _), parts, start in zip(blocks, parsed, starts, strict=False):
        for whole, part in zip((numbers, kinds), parts, strict=True):
            whole[start : start + len(codes)] = part[codes]

    def spell(rows: Any, columns: int | np.ndarray) -> np.ndarray:
        if not np.ndim(rows):
            index = np.searchsorted(starts, rows, "right") - 1
            return blocks[index].spell(rows - starts[index], columns)
        found = np.empty(len(rows), object)
        for block, start, end in zip(blocks, starts, starts[1:], strict=False):
            if (own := (start <= rows) & (rows < end)).any():
                found[own] = block.spell(rows[own] - start, columns)
        return found

    return Table(list(map(tidy, names)), numbers, kinds, spell, dialect)


def from_text(columns: dict[str, Sequence[str]], dialect: Dialect) -> Table:
    grid = np.array(list(columns.values()), object).T
    codes, texts = CellBlock.of(pa.array(grid.ravel(), pa.string()))
    return from_blocks(list(columns), [CellBlock(codes.reshape(grid.shape), texts)], dialect)


def _spell_numbers(values: np.ndarray) -> list[str]:
    return ["" if value != value else f"{value:.15g}" for value in values.tolist()]


def from_frame(frame: pd.DataFrame, dialect: Dialect) -> Table:
    """For formats that know their columns' types. A level that they declare is never missing."""
    check_shape(*frame.shape)
    names = list(map(tidy, frame.columns))
    frame = frame.set_axis(range(len(names)), axis=1)
    plain = frame.select_dtypes("number", exclude=["timedelta", "complex"])
    whole = plain.select_dtypes("integer")
    plain = plain.drop(columns=whole.columns[(whole.abs() >= 10**15).any()])  # long ids
    rest = frame.drop(columns=plain.columns)
    textual = {column: place for place, column in enumerate(rest.columns)}
    nominal = frozenset(rest.select_dtypes("category").columns)

    numbers = np.empty(frame.shape, order="F")
    numbers[:, plain.columns] = plain.to_numpy(float, na_value=np.nan)
    numbers[:, rest.columns] = np.nan
    kinds = np.isfinite(numbers).view(np.int8)
    infinite = np.isinf(numbers)
    cells.blank_codes(numbers, kinds, dialect)
    if textual:
        spellings = {
            str(column): values.astype(str).where(values.notna(), "")
            for column, values in rest.items()
        }
        words = from_text(spellings, dialect)
        numbers[:, rest.columns], kinds[:, rest.columns] = words.numbers, words.kinds
    for column in nominal:
        declared = ~np.isin(spellings[str(column)], ["", *dialect.missing])
        kinds[declared & (kinds[:, column] == MISSING), column] = WORD
    infinities = {c: numbers[:, c].copy() for c in np.flatnonzero(infinite.any(0))}
    numbers[infinite], kinds[infinite] = np.nan, WORD

    def spell(rows: int | np.ndarray, column: Any) -> np.ndarray:
        if np.ndim(column):
            return np.concatenate([spell(np.array([rows]), each) for each in column])
        if column in textual:
            return words.spell(rows, textual[column])
        return _tidied(infinities.get(column, numbers[:, column])[rows], _spell_numbers)

    return Table(names, numbers, kinds, spell, dialect, nominal)
