"""Whether a column identifies rows, by its name or by how its numbers run."""

import re
from collections.abc import Callable

import numpy as np

from dropreg.data.files import blocks
from dropreg.data.table import Table

_ID = re.compile(
    r"(?i:(?<![a-z0-9])([ife]?id|ids|identifier|uuid|mrn)(?![a-z0-9]))|[a-z](ID|Id)$"
    r"|(?i:^(patient|subject|subj|participant|sample|person|individual|donor|animal)"
    r"[ _.]*(id|no\.?|nr|num|number|code|name|#)?$)"
)
_SERIAL = re.compile(
    r"(?<![a-z])(no|nr|num|number|code|key|index|idx|row|serial|record|case|sample|subject|patient"
    r"|accession|barcode|unnamed)(?![a-z])|#|(case|record)id|^$",
    re.IGNORECASE,
)


def named_as_id(name: str) -> bool:
    return bool(_ID.search(name))


def named_as_serial(name: str) -> bool:
    """These words also name counts and measures, so the values must bear them out."""
    return bool(_SERIAL.search(name))


def named_as_person(name: str) -> bool:
    return named_as_id(name) and bool(
        re.search("patient|subj|particip|person|individ|donor", name, re.I)
    )


def whole_columns(table: Table) -> np.ndarray:
    """Those that hold whole numbers and nothing else."""
    whole = np.ones(len(table.names), bool)
    whole[table.wordy] = False
    # The first rows rule out most measurements.
    for rows in [slice(16), *blocks(*table.numbers.shape)]:
        values = table.numbers[rows][:, whole]
        whole[whole] = ~(values > np.floor(values)).any(0)
    return np.flatnonzero(whole)


def may_count_rows(table: Table) -> dict[int, tuple[bool, bool]]:
    """By whole column, whether it is nearly in order, and whether it spans about n values."""
    found: dict[int, tuple[bool, bool]] = {}
    whole, rows = whole_columns(table), len(table)
    for columns in (whole[block] for block in blocks(len(whole), rows)):
        numbers = table.numbers[:, columns]
        steps = np.diff(numbers, axis=0)
        if rows < 12:
            hints = (steps == 1).all(0) & (rows > 2), np.zeros(len(columns), bool)
        else:
            needed = np.maximum(0.9 * (~np.isnan(steps)).sum(0), 10)
            span = np.fmax.reduce(numbers) - np.fmin.reduce(numbers)
            ordered = np.maximum((steps > 0).sum(0), (steps < 0).sum(0)) >= needed
            hints = ordered, (rows - 1 <= span) & (span < 2 * rows)
        found |= dict(zip(columns.tolist(), zip(*hints, strict=True), strict=True))
    return found


def identifies_rows(
    name: str, values: np.ndarray, ordered: bool, dense: bool, predicts: Callable[..., bool]
) -> bool:
    """Whether whole numbers are ids, by their order, their density or their name."""
    serial, known = named_as_serial(name), values[~np.isnan(values)]
    if named_as_id(name) or (ordered and serial):
        return True
    if not (ordered or serial or dense):
        return False
    steps, distinct = np.diff(known), len(np.unique(known)) / len(known)
    counts = ordered and np.mean(abs(steps) == 1) >= 0.5
    # What starts again for each of many subjects is a time.
    if (
        ordered
        and min((steps < 0).sum(), (steps > 0).sum()) >= 5
        and not (counts and distinct > 0.9)
    ):
        return False
    if ordered and not (counts and known.min() in (0, 1)) and predicts(values):
        raise ValueError(
            f"is {name!r} a measurement that the rows are sorted by, or an id? It predicts the "
            "target, so keep it with --use or leave it out with --drop"
        )
    return ordered or distinct >= (0.9 if serial else 1)
