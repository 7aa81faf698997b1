"""CSV, TSV and their relatives."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from dropreg.data import cells
from dropreg.data.files import read_text
from dropreg.data.table import Table, from_frame, header_row

# In order of preference: commas and spaces also occur inside cells.
_SEPARATORS = "\t;|, "
_SAMPLE_ROWS, _SAMPLE_CHARACTERS, _SAMPLE_CELLS = 40, 2**17, 500
_EMPTY = ["", "NA", "N/A", "NaN", "nan", "?", "#N/A"]


def _rows(text: str, separator: str) -> list[tuple[int, list[str]]]:
    """The first rows that are not blank, each with the offset at which it ends."""
    ends = [0]

    def lines() -> Iterator[str]:
        for match in re.finditer(r"[^\n]*\n|[^\n]+", text):
            ends.append(match.end())
            yield match[0].strip() if separator == " " else match[0]

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True)
    rows = []
    for row in reader:
        if any(map(str.strip, row)):
            rows.append((ends[-1], row))
        if len(rows) == _SAMPLE_ROWS or (len(rows) > 4 and ends[-1] > _SAMPLE_CHARACTERS):
            break
    return rows


def _layout(text: str) -> tuple[str, list[tuple[int, list[str]]], int]:
    """The separator, the first rows, and the usual number of cells in a row."""
    for separator in (each for each in _SEPARATORS if each in text[: 4 * _SAMPLE_CHARACTERS]):
        rows = _rows(text, separator)
        widths = [len(row) for _, row in rows[len(rows) // 3 :]]
        if widths and sum(width > 1 for width in widths) >= 0.7 * len(widths):
            return separator, rows, Counter(widths).most_common(1)[0][0]
    raise ValueError("it holds no table of at least two columns")


def read_delimited(path: Path, decimal: str | None) -> Table:
    text = read_text(path)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    separator, rows, width = _layout(text)
    top = header_row([row for _, row in rows])
    end, names = rows[top]
    body = text[end:].rstrip("\n\x1a")
    if not body.strip():
        raise ValueError("it has a header but no rows")

    last = _rows(body[body.rfind("\n") + 1 :], separator)
    cut = last and len(last[0][1]) < width and body[body.rfind("\n") + 1 :].count('"') % 2 == 0
    if cut and (len(last[0][1]) > 1 or not text.endswith("\n")):
        raise ValueError(f"it looks truncated: its last row has {len(last[0][1])} of {width} cells")
    if len(names) == width - 1 and any(row[-1].strip() for _, row in rows[top + 1 :]):
        names = ["", *names]  # R leaves out the heading of its row names
    names += [""] * (width - len(names))

    if decimal is None:
        sample = islice(chain.from_iterable(row for _, row in rows[top + 1 :]), _SAMPLE_CELLS)
        decimal = cells.decimal_mark(
            cell for cell in sample if not re.fullmatch(r"-?\d+,\d{3}", cell)
        )
    frame = pd.read_csv(
        # Blank lines stand in for the header, so that errors give the file's own line numbers.
        io.BytesIO(("\n" * text.count("\n", 0, end) + body).encode()),
        sep=r"\s+" if separator == " " else separator,
        header=None,
        names=range(len(names)),
        decimal=decimal or ".",
        skipinitialspace=True,
        keep_default_na=False,
        na_values=_EMPTY,
        low_memory=False,
    )
    if not isinstance(frame.index, pd.RangeIndex):
        raise ValueError(f"its first row has more cells than the {len(names)} in its header")
    return from_frame(frame, names, decimal)
