"""Classes from a column, and joining a file of labels on sample ids."""

import difflib
from collections.abc import Iterable

import numpy as np
import pandas as pd

from dropreg.data.cells import fold
from dropreg.data.columns import named_as_id, named_as_serial
from dropreg.data.table import Table

_POSITIONS = ("", "index", "idx", "row", "#", "unnamed:0")


def some(names: Iterable[object]) -> str:
    """A few names, quoted, for a message."""
    listed = list(names)
    more = f" and {len(listed) - 5} more" if len(listed) > 5 else ""
    return ", ".join(repr(str(name)) for name in listed[:5]) + more


def column_named(table: Table, name: str, role: str) -> int:
    found = table.find(name)
    if len(found) > 1:
        raise ValueError(f"{len(found)} columns are named {name!r}, so the {role} is ambiguous")
    if not found:
        close = difflib.get_close_matches(name, table.names[:5000], cutoff=0.5)
        hint = f"did you mean {some(close)}?" if close else f"the columns are {some(table.names)}"
        raise ValueError(f"unknown {role} {name!r}; {hint}")
    return found[0]


def classes_of(labels: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The class names, each in its commonest spelling, and every row's index among them."""
    codes, distinct = pd.factorize(labels)
    spellings: dict[str, str] = {}
    for label in distinct[np.argsort(-np.bincount(codes), kind="stable")]:
        spellings.setdefault(fold(label), label)
    try:
        keys = sorted(spellings, key=float)
    except ValueError:
        keys = sorted(spellings)
    if len(keys) < 2:
        raise ValueError(f"the target needs at least two classes, but has only [{some(keys)}]")
    index = {key: place for place, key in enumerate(keys)}
    indices = np.array([index[fold(label)] for label in distinct], np.int32)
    return [spellings[key] for key in keys], indices[codes]


def id_columns(table: Table, name: str | None) -> list[int]:
    """Columns that could name samples. A bare row number cannot: that would join by position."""
    if name is not None and table.find(name):
        return table.find(name)
    rows = len(table.numbers)
    wordy = [column for column, words in table.words.items() if len(set(words)) > rows / 2]
    named = [
        column
        for column, name in enumerate(table.names[:100])
        if (named_as_id(name) or named_as_serial(name)) and fold(name) not in _POSITIONS
    ]
    return list(dict.fromkeys([*sorted(wordy), *named]))


def join(table: Table, labels: Table, target: int, id_name: str | None) -> tuple[int, np.ndarray]:
    """The table's id column, and each of its rows' label, or None where the file has no such id."""
    values, found = labels.text(target), []
    for theirs in id_columns(labels, id_name):
        known: dict[str, set[str]] = {}
        for sample, value in zip(labels.text(theirs), values, strict=True):
            if sample:
                known.setdefault(fold(sample), set()).add(value)
        for ours in id_columns(table, id_name) if theirs != target else ():
            ids = [fold(sample) for sample in table.text(ours)]
            same_name = fold(table.names[ours]) == fold(labels.names[theirs])
            score = len(known.keys() & set(ids)), same_name
            found.append((score, ours, [known.get(sample, set()) for sample in ids]))
    if not found or max(score for score, *_ in found)[0] == 0:
        raise LookupError
    top = max(score for score, *_ in found)
    (_, column, matches), *rivals = (each for each in found if each[0] == top)
    if any(other != matches for *_, other in rivals):
        raise ValueError("several pairs of columns could join the labels; name the id with --id")
    for sample, options in zip(table.text(column), matches, strict=True):
        if len(set(map(fold, options))) > 1:
            raise ValueError(
                f"the labels give sample {sample!r} several classes: {some(sorted(options))}"
            )
    return column, np.array([min(options, default=None) for options in matches], object)
