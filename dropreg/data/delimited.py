"""CSV, TSV and their relatives."""

import csv
import io
import re
import warnings
from collections import Counter
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from dropreg.data import cells
from dropreg.data.files import read_text
from dropreg.data.names import named_as_id
from dropreg.data.table import Table, from_frame, header_row

# In order of preference: commas and spaces also occur inside cells.
_SEPARATORS = "\t;|, "
_SAMPLE_ROWS, _SAMPLE_CHARACTERS, _SAMPLE_CELLS = 40, 2**17, 500
_EMPTY = ["", "NA", "N/A", "NaN", "nan", "?", "#N/A"]

Layout = tuple[str, list[tuple[int, list[str]]], int]


def _rows(text: str, separator: str) -> list[tuple[int, list[str]]]:
    """The first rows that are not blank, each with its number."""
    lines = (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))
    lines = (line.strip() if separator == " " else line for line in lines)
    rows, cells_seen = [], 0
    for number, row in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), 1):
        if any(map(str.strip, row)):
            rows.append((number, row))
            cells_seen += len(row)
        if len(rows) == _SAMPLE_ROWS or (len(rows) > 4 and cells_seen > _SAMPLE_CHARACTERS / 4):
            break
    return rows


def _check_last_row(text: str, separator: str, width: int) -> None:
    end = len(text)
    while end and text[end - 1].isspace():
        end -= 1
    line = text[text.rfind("\n", 0, end) + 1 :]
    # With an odd number of quotes, the row began on an earlier line.
    count = (
        len(rows[0][1]) if (rows := _rows(line, separator)) and line.count('"') % 2 == 0 else width
    )
    if count < width and (count > 1 or not text.endswith("\n")):
        raise ValueError(f"it looks truncated: its last row has {count} of {width} cells")


def _layout(text: str) -> Layout:
    """The separator, the first rows, and the usual number of cells in a row."""
    layouts: list[Layout] = []
    for separator in (each for each in _SEPARATORS if each in text[: 4 * _SAMPLE_CHARACTERS]):
        rows = [] if layouts and separator == " " else _rows(text, separator)
        widths = [len(row) for _, row in rows[len(rows) // 3 :]]
        if widths and sum(width > 1 for width in widths) >= 0.7 * len(widths):
            layouts.append((separator, rows, Counter(widths).most_common(1)[0][0]))
    if not layouts:
        raise ValueError("it holds no table of at least two columns")
    # A mark that only occurs inside cells leaves the header in one piece.
    return min(layouts, key=lambda layout: sum(len(row) == 1 for _, row in layout[1]))


def read_delimited(path: Path, decimal: str | None) -> Table:
    text = read_text(path)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    separator, rows, width = _layout(text)
    top = header_row([row for _, row in rows])
    header_number, names = rows[top]
    if len(rows) == top + 1:
        raise ValueError("it has a header but no rows")
    _check_last_row(text, separator, width)
    if len(names) == width - 1 and any(row[-1].strip() for _, row in rows[top + 1 :]):
        names = ["", *names]  # R leaves out the heading of its row names
    names += [""] * (width - len(names))

    if decimal is None:
        sample = islice(chain.from_iterable(row for _, row in rows[top + 1 :]), _SAMPLE_CELLS)
        decimal = cells.decimal_mark(
            cell for cell in sample if not re.fullmatch(r"-?\d+,\d{3}", cell)
        )
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        frame = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=r"\s+" if separator == " " else separator,
            skiprows=header_number,
            header=None,
            names=range(len(names)),
            dtype={column: str for column, name in enumerate(names[:100]) if named_as_id(name)}
            or None,
            decimal=decimal or ".",
            skipinitialspace=True,
            keep_default_na=False,
            na_values=_EMPTY,
            low_memory=width < 1000,  # reading in chunks is faster, unless each is a few rows
        )
    if not isinstance(frame.index, pd.RangeIndex):
        raise ValueError(f"its first row has more cells than the {len(names)} in its header")
    return from_frame(frame, names, decimal)
