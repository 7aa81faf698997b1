"""Finding the table among a text file's or a sheet's rows: its header, its body and its notes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dropreg.data import turning
from dropreg.data.cells import MISSING, NUMBER, WORD, Dialect, parse, some
from dropreg.data.files import check_shape
from dropreg.data.table import CellBlock, Table, from_blocks, in_parallel

SAMPLE_ROWS = 40
_BLOCK_CELLS = 2**18
_GEO_LINE = "^!(Series|Sample|series_matrix)_"
_SUMMARY = re.compile(
    r"((grand )?totals?|sum|mean|average|median|sd|std?\.? ?dev\.?|min|max|count|n):?",
    re.IGNORECASE,
)


class Rows(NamedTuple):
    """Lists of cells, of any length, with their line numbers."""

    cells: pa.ListArray
    lines: np.ndarray

    def where(self, kept: np.ndarray) -> "Rows":
        return self if kept.all() else Rows(self.cells.filter(kept), self.lines[kept])

    def begin(self, pattern: str) -> np.ndarray:
        firsts = pc.list_element(self.cells, 0)
        return pc.match_substring_regex(firsts, pattern).to_numpy(zero_copy_only=False)


def in_blocks(rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[Rows]:
    lines, batch, size = [], [], 0
    for line, row in chain(rows, [(0, ())]):
        if row:
            lines.append(line)
            batch.append(row)
            size += len(row)
        if batch and (size >= _BLOCK_CELLS or not line):
            yield Rows(pa.array(batch, pa.list_(pa.string())), np.array(lines))
            lines, batch, size = [], [], 0


def _header_row(rows: list[list[str]]) -> int:
    """The first row that is about as full as the table, which skips titles and comments."""
    filled = [sum(map(bool, row)) for row in rows]
    typical = np.median([count for count in filled if count > 1] or [1])
    marked = [row[0].startswith(("#", "!")) for row in rows]
    alike = [len(row) == len(rows[-1]) for row in rows]
    # A header may itself begin with #, but several such rows are all comments.
    several = sum(map(min, marked, alike)) > 1 and not marked[-1]
    for index, (count, row) in enumerate(zip(filled, rows, strict=True)):
        comment = marked[index] and (several or not alike[index])
        unnamed_index = count == len(row) - 1 > 0 and row[0] == ""
        if count + unnamed_index >= min(typical, max(2, 0.6 * typical)) and not comment:
            return index
    raise ValueError("it holds no table")


def _find_header(head: list[Rows], given: bool) -> tuple[list[str], int, int]:
    """The columns' names, their line, and the fewest cells that a row may have."""
    sample: list[tuple[int, list[str]]] = []
    for rows in head:
        for line, row in zip(rows.lines, rows.cells, strict=True):
            if len(sample) > SAMPLE_ROWS or (len(sample) > 4 and len(sample) * len(row) > 2**15):
                break
            check_shape(1, len(row))
            texts = pc.utf8_trim_whitespace(row.values).to_pylist()
            if any(texts) and not (len(texts) == 1 and texts[0].startswith("#")):
                sample.append((line, texts))
    if not sample:
        raise ValueError("it holds no table")
    top = 0 if given else _header_row([row for _, row in sample])
    (line, names), body = sample[top], [row for _, row in sample[top + 1 :]]
    usual = Counter(map(len, body or [names])).most_common(1)[0][0]
    if 1 < len(names) == usual - 1 and len({row[0] for row in body if row[-1]}) > len(body) / 2:
        names = ["", *names]  # R leaves out the heading of its row names
    named = max(place for place, name in enumerate(names, 1) if name)
    # Rows may stop before columns that are mostly empty, provided that some row reaches them.
    reached = max(map(len, body), default=0) >= named
    return names, line, min(usual, named) if reached else named


def _as_block(rows: Rows, width: int, fewest: int) -> CellBlock:
    """Without blank rows. A cell too many or too few would shift the others, so it is refused."""
    lengths = rows.cells.value_lengths().to_numpy()
    codes, texts = CellBlock.of(rows.cells.flatten())
    blank = pc.equal(texts, "").to_numpy(zero_copy_only=False)
    if (lengths == width).all():
        grid = codes.reshape(-1, width)
    else:
        row = np.repeat(np.arange(len(lengths)), lengths)
        column = np.arange(len(row)) - (np.cumsum(lengths) - lengths)[row]
        filled = ~blank[codes]
        short = (lengths[row] > 1) & (lengths[row] < fewest)
        if len(wrong := row[filled & (short | (column >= width))]):
            line, count = rows.lines[wrong[0]], lengths[wrong[0]]
            cause = "a cell is lost, or the file is truncated" if count < width else "one is extra"
            raise ValueError(f"line {line} has {count} cells but the header has {width}: {cause}")
        kept, places = np.unique(row[filled], return_inverse=True)
        check_shape(len(kept), width)
        grid = np.full((len(kept), width), len(texts) - 1, codes.dtype)
        grid[places, column[filled]] = codes[filled]
    return CellBlock(grid[~blank[grid].all(1)] if blank[grid[:, 0]].any() else grid, texts)


def _without_footers(table: Table) -> Table:
    """Notes and totals under a table are not samples."""
    end = len(table)
    while end > 1 and len(table.names) > 2 and table.kinds[end - 1, 0] == WORD:
        first = table.spell(end - 1, [0])[0]
        is_note = (table.kinds[end - 1, 1:] == MISSING).all() and " " in first
        if not (is_note or (_SUMMARY.fullmatch(first) and sum(table.spelled(0) == first) == 1)):
            break
        end -= 1
    return table.rows(np.arange(len(table)) < end)


def tabulate(
    blocks: Iterable[Rows], dialect: Dialect, doubts_points: bool = False, has_titles: bool = True
) -> Table:
    annotations: list[list[str]] = []

    def without_annotations(rows: Rows) -> Rows:
        marked = rows.begin(_GEO_LINE)
        annotations.extend(rows.cells.filter(marked).to_pylist())
        return rows.where(~marked)

    blocks, head = map(without_annotations, blocks), []
    for rows in blocks:
        head.append(rows)
        if sum(len(each.lines) for each in head) > SAMPLE_ROWS:
            break
    names, line, fewest = _find_header(head, not has_titles)
    body, count = [], 0
    for block in in_parallel(
        lambda rows: _as_block(rows.where(rows.lines > line), len(names), fewest),
        chain(head, blocks),
    ):
        body.append(block)
        count += len(block.codes)
        check_shape(count, len(names))
    table = _without_footers(from_blocks(names, body, dialect, doubts_points))
    if annotations:
        return turning.series(table, annotations)
    if not count:
        raise ValueError("it has a header but no rows")
    return table


def check_header(table: Table, column: int | None = None) -> None:
    """Refuses a header that reads like the rows under it, in this column and in most others."""
    values = np.array([parse(name, table.dialect)[0] for name in table.names[:100]])

    def like_data(column: int) -> bool:
        name = table.names[column]
        if np.isnan(parse(name, table.dialect)[0]):
            return column in table.wordy and name in table.spelled(column)
        return bool((table.kinds[:, column] == NUMBER).any())

    # Positions, wavelengths and years are headings.
    numbers = values[~np.isnan(values)]
    counts_up = len(numbers) > 2 and (np.diff(numbers) > 0).all()
    if counts_up or (column is not None and not like_data(column)):
        return
    if sum(map(like_data, range(len(values)))) > len(values) / 2:
        raise ValueError(
            f"there is no header: the first row ({some(table.names)}) reads like the others; add "
            "a row of column names"
        )
