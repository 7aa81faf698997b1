"""Spreadsheets."""

import re
import zipfile
from pathlib import Path

import numpy as np
import python_calamine

from dropreg.core.archives import unpacked_size
from dropreg.data import files
from dropreg.data.cells import Dialect, fold
from dropreg.data.layout import in_blocks, tabulate
from dropreg.data.table import Table

# A sheet is held as a whole rectangle, at some 100 bytes a cell.
_CELL_COST = 16


def _spell(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    text = repr(cell).removesuffix(".0")
    return f"{text}0" if text[-4:-3] == "." else text  # so that 1.234 cannot pass for thousands


def _check_extent(path: Path) -> None:
    """One stray cell far from the table would make the whole rectangle too large."""
    files.check_size(path, unpacked_size(path))
    with zipfile.ZipFile(path) as archive:
        for name in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, archive.namelist()):
            # The last cell of each row that has a value.
            lasts = (
                row[row.rfind(b"<c ", 0, end) : end]
                for row in archive.read(name).split(b"</row>")
                if (end := max(row.rfind(b"<v>"), row.rfind(b"<is>"))) > 0
            )
            places = (re.match(rb'<c r="([A-Z]{1,3})(\d{1,9})', cell) for cell in lasts)
            corners = [
                (int(place[2]), sum(26**i * (c - 64) for i, c in enumerate(place[1][::-1])))
                for place in places
                if place
            ]
            rows, columns = np.max([(0, 0), *corners], 0).tolist()
            if rows * columns * _CELL_COST > files.MAX_CELLS:
                most = files.MAX_CELLS // _CELL_COST
                raise ValueError(
                    f"a sheet spans {rows:,} × {columns:,} cells, past the limit of {most:,}"
                )


def read_workbook(path: Path, sheet: str | None, wanted: str | None, dialect: Dialect) -> Table:
    if path.suffix.lower() != ".xls":
        _check_extent(path)
    workbook = python_calamine.CalamineWorkbook.from_path(path)
    names = [name for name in workbook.sheet_names if sheet is None or fold(name) == fold(sheet)]
    if not names:
        raise ValueError(f"it has no sheet {sheet!r}, only {workbook.sheet_names}")
    tables, failures = {}, []
    for name in names:
        rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python()
        try:
            spelled = (list(map(_spell, row)) for row in rows)
            tables[name] = tabulate(in_blocks(enumerate(spelled, 1)), dialect)
        except ValueError as error:
            failures.append((len(rows), error))
    if failures and max(size for size, _ in failures) > max(map(len, tables.values()), default=-1):
        raise max(failures, key=lambda failure: failure[0])[1]
    fitting = {name: table for name, table in tables.items() if wanted and table.find(wanted)}
    # Sheets of notes have few numbers.
    sizes = {name: np.isfinite(table.numbers).sum() for name, table in (fitting or tables).items()}
    large = [name for name, size in sizes.items() if size >= max(sizes.values()) / 10]
    if len(large) != 1:
        raise ValueError(f"choose one of the sheets {large} with --sheet")
    return tables[large[0]]
