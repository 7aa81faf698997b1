"""CSV, TSV and their relatives."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dropreg.data.cells import Dialect
from dropreg.data.files import MAX_CELLS, check_shape
from dropreg.data.layout import SAMPLE_ROWS, Rows, in_blocks, tabulate
from dropreg.data.table import Table

# In order of preference: commas and spaces also occur inside cells.
_SEPARATORS = "\t;|, "
_BLOCK_CHARACTERS, _SAMPLE_CHARACTERS = 2**21, 2**13


def lines_of(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        yield text[start:end]
        start = end


def _separator(text: str) -> str:
    lines = list(islice(re.finditer(r"[^\n]*[^\s,;|][^\n]*", text[: 2**22]), 20 * SAMPLE_ROWS))
    lines = [line for line in lines if not re.match('"?[#!]', line[0])] or lines
    # Quoted cells may hold any of the separators.
    sample = [
        re.sub('"[^"]*"', "_", line[0][:_SAMPLE_CHARACTERS]).strip(" ")
        for line in lines[:SAMPLE_ROWS]
    ]
    late = sample[len(sample) // 3 :]
    common = [each for each in _SEPARATORS if sum(each in line for line in late) >= 0.7 * len(late)]
    marks = [each for each in common if each != " "] or common or ["\t"]
    # A mark that only occurs inside cells leaves the header in one piece.
    return max(marks, key=lambda mark: sum(mark in line for line in sample))


def _quoted_rows(text: str, separator: str, first: int) -> Iterator[tuple[int, list[str]]]:
    lines = map(str.strip, lines_of(text)) if separator == " " else lines_of(text)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = first
    try:
        for row in reader:
            # Two stray quotes, as for inches, would make one cell of all the rows between them.
            spanned = first + reader.line_num - line - 1
            if spanned and 1 < spanned * (len(row) - 1) == "".join(row).count(separator):
                raise csv.Error
            yield line, row
            line = first + reader.line_num
    except csv.Error as error:
        raise ValueError(f"a quote in line {line} is not closed at the end of its cell") from error


def split_rows(text: str, separator: str, has_quotes: bool = True) -> Iterator[Rows]:
    """Whole blocks are split at once, until some quote does more than wrap a cell."""
    start, line = 0, 1
    while start < len(text):
        end = text.find("\n", start + _BLOCK_CHARACTERS) + 1 or len(text)
        if separator != " " and end - start > 2 * _BLOCK_CHARACTERS:
            check_shape(1, text.count(separator, start + _BLOCK_CHARACTERS, end))
        lines = pc.split_pattern(pa.array([text[start:end].removesuffix("\n")]), "\n").flatten()
        if separator == " ":
            cells = pc.ascii_split_whitespace(lines := pc.ascii_trim_whitespace(lines))
        else:
            cells = pc.split_pattern(lines, separator)
        if has_quotes and text.find('"', start, end) >= 0:
            flat = cells.flatten()
            wrapped = pc.and_(pc.starts_with(flat, '"'), pc.ends_with(flat, '"'))
            wrapped = pc.match_substring_regex(flat.filter(wrapped), '^"[^"]*"$')
            if 2 * wrapped.true_count != text.count('"', start, end):
                yield from in_blocks(_quoted_rows(text[start:], separator, line))
                return
            cells = pa.ListArray.from_arrays(cells.offsets, pc.ascii_trim(flat, '"'))
        rows = Rows(cells, line + np.arange(len(lines)))
        yield rows.where(pc.binary_length(lines).to_numpy() > 0)
        start, line = end, line + len(lines)


def read_delimited(text: str, dialect: Dialect, header: str | None = None) -> Table:
    """With a `header`, the file has none, and its cells are separated by any white space."""
    separator, text = (" ", f"{header}\n{text}") if header else (_separator(text), text)
    if len(text) > MAX_CELLS and separator != " ":
        check_shape(text.count(separator) + text.count("\n"), 1)
    # Where cells are separated by semicolons, a point often separates thousands.
    return tabulate(split_rows(text, separator), dialect, separator == ";", has_titles=not header)
