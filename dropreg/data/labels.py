"""Joining a file of labels on sample ids."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dropreg.core.aliases import PathLike
from dropreg.data.cells import WORD, Dialect, fold, some
from dropreg.data.delimited import read_delimited
from dropreg.data.files import read_text
from dropreg.data.ids import named_as_id, named_as_serial
from dropreg.data.layout import check_header
from dropreg.data.levels import find_levels, loose
from dropreg.data.plink import without_codes
from dropreg.data.sources import open_source
from dropreg.data.table import Table

_POSITIONS = ("", "index", "idx", "row", "#", "unnamed:0")
_RELATIVES = ("fid", "#fid", "pat", "mat")
# Tools that count reads name each sample by its file.
_ALIGNMENT = re.compile(r"^(?:.*/)?([^/.]+?)[._]?(?:Aligned)?(?:\.[^/]*)?\.[bs]am$")


class NoCommonIdError(ValueError):
    pass


class Join(NamedTuple):
    """The table's id column, and each of its rows' place in the labels, or −1."""

    column: int
    places: np.ndarray


def _plink_column(table: Table, name: str) -> int | None:
    return next(iter(table.find(name) + table.find(f"#{name}")), None)


def _without_header(path: Path, people: Table, target: str) -> Table | None:
    """A PLINK phenotype file may have no header. Its columns are FID, IID, PHENO1, PHENO2, ..."""
    binary = path.suffix.lower() in (".xlsx", ".xls", ".ods", ".npz", ".parquet")
    text = read_text(path) if path.is_file() and not binary else ""
    first = re.match(r"\s*(.*)", text)[1].split()  # type: ignore[index]
    if len(first) < 3 or first[1] not in people.spelled(1):
        return None
    names = ["PHENO1"] if len(first) == 3 else [f"PHENO{i}" for i in range(1, len(first) - 1)]
    table = read_delimited(
        text, people.dialect._replace(decimal="."), " ".join(["FID", "IID", *names])
    )
    return table.replace(names=["FID", "IID", target]) if len(first) == 3 else table


def open_labels(path: PathLike, target: str, table: Table, dialect: Dialect) -> tuple[Table, int]:
    """The labels of the samples in `table`, and their target's column."""
    labels = None
    if _plink_column(table, "IID") == 1 and not os.fspath(path).endswith(".fam"):
        labels = _without_header(Path(path), table, target)
    if labels is None:
        labels = open_source(path, dialect, None, target).table
    check_header(labels, next(iter(labels.find(target)), None))
    column = labels.column(target, "target")
    is_plink = _plink_column(labels, "IID") is not None
    return without_codes(labels, column) if is_plink else labels, column


def _counts_up(table: Table, column: int) -> bool:
    return bool((np.diff(table.numbers[:, column]) == 1).all()) and len(table) > 1


def id_columns(table: Table, name: str | None = None) -> list[int]:
    """Columns that could name samples. A bare row number cannot: that would join by position."""
    if name is not None and table.find(name):
        return table.find(name)
    headings = list(enumerate(table.names))
    headings = headings[:100] + headings[100:][-100:]
    if _plink_column(table, "IID") is not None:
        headings = [each for each in headings if fold(each[1]) not in _RELATIVES]
    named = [column for column, heading in headings if named_as_id(heading)]
    wordy = [
        column
        for column, _ in headings
        if np.mean(table.kinds[:, column] == WORD) > 0.5
        and len(set(table.text(column))) > len(table) / 2
    ]
    serial = [
        column
        for column, heading in headings
        if named_as_serial(heading) and fold(heading) not in _POSITIONS
        if not _counts_up(table, column)
    ]
    return list(dict.fromkeys([*named, *wordy, *serial]))


def _families(table: Table, column: int) -> np.ndarray | None:
    """PLINK's ids are unique only within a family."""
    family = _plink_column(table, "FID")
    if family is None or column != _plink_column(table, "IID"):
        return None
    families = table.spelled(family)
    return None if set(families) <= {"0", ""} else families


def sample_ids(table: Table, columns: list[int]) -> np.ndarray:
    """From the one of these columns that tells most rows apart, or else the rows' numbers."""
    if not columns:
        return np.arange(1, len(table) + 1)
    column = max(columns, key=lambda column: len(set(table.text(column))))
    ids, families = table.spelled(column), _families(table, column)
    return ids if families is None or len(set(ids)) == len(ids) else families + " " + ids


def _matches(table: Table, ours: int, labels: Table, theirs: int) -> list[list[int]]:
    """For each of the table's rows, the labels' rows with its id."""
    sides = [table.text(ours), labels.text(theirs)]
    # Spreadsheets drop leading zeros, but that must not make two ids of one file the same.
    forms = [
        {text: loose(_ALIGNMENT.sub(r"\1", text), table.dialect) for text in set(side)}
        for side in sides
    ]
    if all(len(set(form.values())) == len(form) for form in forms):
        sides = [
            np.array([*map(f.get, side)], object) for f, side in zip(forms, sides, strict=True)
        ]
    families = _families(table, ours), _families(labels, theirs)
    if families[0] is not None and families[1] is not None:
        sides = [families[0] + " " + sides[0], families[1] + " " + sides[1]]
    elif families[0] is not None and len(set(families[0] + " " + sides[0])) > len(set(sides[0])):
        return [[] for _ in sides[0]]
    known: dict[str, list[int]] = {}
    for row, sample in enumerate(sides[1]):
        known.setdefault(sample, []).append(row)
    return [known.get(sample, []) if sample else [] for sample in sides[0]]


def join(table: Table, labels: Table, target: int, id_name: str | None) -> Join:
    codes, found = find_levels(labels.text(target), labels.dialect, False)[1], []
    own_ids, their_ids = id_columns(table, id_name), id_columns(labels, id_name)
    for ours, theirs in ((a, b) for a in own_ids for b in their_ids if b != target):
        matches = _matches(table, ours, labels, theirs)
        shared = len({rows[0] for rows in matches if rows})
        same_name = fold(table.names[ours]) == fold(labels.names[theirs])
        positional = _counts_up(table, ours) and _counts_up(labels, theirs)
        found.append(((shared > 0, not positional, shared, same_name), ours, matches))
    if not found or not (top := max(score for score, *_ in found))[0]:
        examples = [labels.text(column)[0] for column in their_ids]
        repeats = own_ids and any(sample_ids(table, own_ids[:1]) != table.spelled(own_ids[0]))
        raise NoCommonIdError(
            f"no sample id in the data matches one in the labels (such as [{some(examples)}]); "
            "labels are joined on ids, never by position, and "
            + ("these need both FID and IID" if repeats else "--id names the column")
        )
    (_, column, matches), *rivals = (each for each in found if each[0] == top)

    def values(matches: list[list[int]]) -> list[set[int]]:
        return [{codes[row] for row in rows} for rows in matches]

    if any(values(other) != values(matches) for *_, other in rivals):
        raise ValueError("several pairs of columns could join the labels; name the id with --id")
    for row, rows in enumerate(matches):
        if len(rows) > 1 and len(set(codes[rows])) > 1:
            raise ValueError(
                f"the labels give sample {table.text(column)[row]!r} several values: "
                f"{some(sorted(set(labels.text(target)[rows])))}"
            )
    heading = table.names[column]
    if not named_as_id(heading) and any(heading in labels.text(c) for c in their_ids):
        raise ValueError(f"the data has no header: its first row is sample {heading!r}")
    return Join(column, np.array([rows[0] if rows else -1 for rows in matches]))
