"""CSV, TSV and their relatives."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dropreg.data.cells import Dialect
from dropreg.data.files import check_shape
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


def _quoted_rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    lines = map(str.strip, lines_of(text)) if separator == " " else lines_of(text)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"a quote in line {line} is not closed at the end of its cell") from error


def _plain_rows(text: str, separator: str) -> Iterator[Rows]:
    """Without quotes, a whole block is split at once."""
    start, line = 0, 1
    while start < len(text):
        end = text.find("\n", start + _BLOCK_CHARACTERS) + 1 or len(text)
        if separator != " " and end - start > 2 * _BLOCK_CHARACTERS:
            check_shape(1, text.count(separator, start + _BLOCK_CHARACTERS, end))
        lines = pc.split_pattern(pa.array([text[start:end].removesuffix("\n")]), "\n").flatten()
        if separator == " ":
            cells = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
        else:
            cells = pc.split_pattern(lines, separator)
        rows = Rows(cells, line + np.arange(len(lines)))
        yield rows.where(pc.binary_length(lines).to_numpy() > 0)
        start, line = end, line + len(lines)


def read_delimited(text: str, dialect: Dialect, header: str | None = None) -> Table:
    """With a `header`, the file has none, and its cells are separated by any white space."""
    separator = " " if header else _separator(text)
    if header:
        text = f"{header}\n{text}"
    elif separator != " ":
        check_shape(text.count(separator) + text.count("\n"), 1)
    quoted = '"' in text and not header
    rows = in_blocks(_quoted_rows(text, separator)) if quoted else _plain_rows(text, separator)
    # Where cells are separated by semicolons, a point often separates thousands.
    return tabulate(rows, dialect, doubts_points=separator == ";", has_titles=not header)
