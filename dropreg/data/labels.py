"""Classes from a column, and joining a file of labels on sample ids."""

import difflib
from collections.abc import Iterable

import numpy as np
import pandas as pd

from dropreg.data.cells import fold
from dropreg.data.names import named_as_id, named_as_serial
from dropreg.data.table import Table

_POSITIONS = ("", "index", "idx", "row", "#", "unnamed:0")


class NoCommonIdError(ValueError):
    pass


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


def _counts_up(table: Table, column: int) -> bool:
    return bool((np.diff(table.numbers[:, column]) == 1).all()) and len(table.numbers) > 1


def id_columns(table: Table, name: str | None) -> list[int]:
    """Columns that could name samples. A bare row number cannot: that would join by position."""
    if name is not None and table.find(name):
        return table.find(name)
    headings = list(enumerate(table.names[:100]))
    named = [column for column, heading in headings if named_as_id(heading)]
    wordy = [c for c, words in table.words.items() if len(set(words)) > len(table.numbers) / 2]
    serial = [
        column
        for column, heading in headings
        if named_as_serial(heading) and fold(heading) not in _POSITIONS
        if not _counts_up(table, column)
    ]
    return list(dict.fromkeys([*named, *sorted(wordy), *serial]))


def _id_key(sample: str) -> str:
    # Spreadsheets drop leading zeros.
    return str(int(sample)) if sample.isdecimal() else fold(sample)


def join(table: Table, labels: Table, target: int, id_name: str | None) -> tuple[int, np.ndarray]:
    """The table's id column, and each of its rows' label, or None where the file has no such id."""
    values, found = labels.text(target), []
    for theirs in id_columns(labels, id_name):
        known: dict[str, set[str]] = {}
        for sample, value in zip(labels.text(theirs), values, strict=True):
            if sample:
                known.setdefault(_id_key(sample), set()).add(value)
        for ours in id_columns(table, id_name) if theirs != target else ():
            ids = [_id_key(sample) for sample in table.text(ours)]
            same_name = fold(table.names[ours]) == fold(labels.names[theirs])
            shared = len(known.keys() & set(ids))
            positional = _counts_up(table, ours) and _counts_up(labels, theirs)
            score = shared > 0, not positional, shared, same_name
            found.append((score, ours, [known.get(sample, set()) for sample in ids]))
    if not found or max(score for score, *_ in found)[0] is False:
        examples = [labels.text(column)[0] for column in id_columns(labels, id_name)]
        raise NoCommonIdError(
            f"no sample id in the data matches one in the labels (such as [{some(examples)}]); "
            "labels are joined on ids, never by position, and --id names the column"
        )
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
