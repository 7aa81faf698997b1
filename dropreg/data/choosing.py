"""Choosing the groups and the features of a data set, with notes that say what was done."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
import pandas as pd

from dropreg.data import groups as grouping
from dropreg.data.cells import LIMIT, WORD, fold, some
from dropreg.data.columns import NARROW, Feature, choose_features, needs_float64
from dropreg.data.plink import Matrix
from dropreg.data.table import Table
from dropreg.data.targets import TargetColumn


@dataclasses.dataclass(frozen=True)
class Choices:
    """The names of columns that the user gave. `groups` is None if they are to be found."""

    target: str
    groups: tuple[str, ...] | None
    drop: tuple[str, ...]
    use: tuple[str, ...]
    categorical: tuple[str, ...]


def _places(table: Table, *names: str | None) -> set[int]:
    return {place for name in names if name for place in table.find(name)}


def choose_groups(
    table: Table,
    labels: Table | None,
    matrix: Matrix | None,
    outcome: TargetColumn,
    choices: Choices,
    ids: set[int],
    notes: list[str],
) -> tuple[np.ndarray | None, set[int]]:
    """Each row's group, and the columns that turned out to be ids."""
    tables, parts = [table] if labels is None else [table, labels], []
    for name in choices.groups or ():
        home = next((each for each in tables if each.find(name)), table)
        texts = grouping.folded(home, home.column(name, "groups column"))
        if not all(texts):
            raise ValueError(f"the groups column {name!r} has empty cells; fill them in")
        parts.append(grouping.RecurringColumn.of(name, None, texts, True))
    given = grouping.crossed(*parts) if parts else None
    if choices.groups == ():
        given = grouping.RecurringColumn.of("", None, np.arange(len(table)), True)
    settled = choices.target, *(choices.groups or ()), *choices.use, *choices.categorical
    unused, columns = ids | _places(table, *choices.drop), list(grouping.relatives(table))
    values = matrix.values if matrix else table.numbers
    hidden = [] if matrix else [*unused, *table.annotations, *_places(table, choices.target)]
    features = np.setdiff1d(np.arange(values.shape[1]), hidden)
    for each in tables:
        is_data = each is table and not matrix
        # PLINK's other ids recur only as numbers within each family.
        skip = _places(each, *settled, *("IID", "PAT", "MAT") * bool(_places(each, "FID", "#FID")))
        skip |= grouping.measurements(each, features, outcome) if is_data else set()
        columns += grouping.recurring(each, skip, unused if is_data else range(len(each.names)))
    found = grouping.find_groups(columns, given, outcome, values, features)
    if found.codes is None or choices.groups == ():
        return None, found.ids
    shared = (" and " if given else " or ").join(map(repr, choices.groups or found.names))
    notes.append(
        f"rows that share their {shared} stay in the same fold ({found.codes.max() + 1} groups)"
    )
    return found.codes, found.ids


def from_matrix(
    matrix: Matrix, drop: Sequence[str], notes: list[str]
) -> tuple[np.ndarray, list[Feature]]:
    x = matrix.values
    if x.dtype != np.int8 and not needs_float64(x, matrix.names):
        x = x.astype(np.float32, copy=False)
    elif x.dtype != np.int8:
        x = x.astype(float, copy=False)
    pairs = zip_longest(matrix.names, matrix.alleles or ())
    features = [Feature(name, None, alleles) for name, alleles in pairs]
    if not drop:
        return x, features
    if unknown := set(drop) - set(matrix.names):
        raise ValueError(f"unknown column to drop {some(sorted(unknown))}")
    kept = np.flatnonzero(~np.isin(matrix.names, drop))
    notes.append(f"left out as asked: {some(drop)}")
    return x[:, kept], [features[column] for column in kept]


def choose_columns(
    table: Table,
    outcome: TargetColumn,
    truth: np.ndarray,
    choices: Choices,
    ids: set[int],
    more_ids: set[int],
    notes: list[str],
) -> dict[int, Feature]:
    """`truth` is the target as it was written."""
    skip = ids | more_ids | _places(table, choices.target)
    skip |= _places(table, *(choices.groups or ())) - _places(table, *choices.use)
    for name in choices.drop:
        skip.update(table.find(name) or [table.column(name, "column to drop")])
    use, categorical = _places(table, *choices.use), _places(table, *choices.categorical)
    for name in choices.categorical:
        table.column(name, "column")
    chosen, left_out = choose_features(table, skip, use, categorical, outcome.goes_with)
    left_out.setdefault("ids", []).extend(table.names[column] for column in sorted(more_ids))
    # A record of the outcome is a word or a small code, and not one of thousands of measurements.
    narrow = range(len(table.names)) if len(table.names) <= NARROW else table.wordy[:100]
    for column in sorted(chosen.keys() & set(narrow) - use):
        if not chosen[column].categories and len(set(table.numbers[:50, column])) > len(
            outcome.classes
        ):
            continue
        codes, levels = pd.factorize(texts := table.text(column))
        if chosen[column].categories and (texts == truth).all():
            left_out.setdefault("copies of the target", []).append(chosen.pop(column).name)
        elif len(levels) <= len(table) / 10 and grouping.is_pure(codes, outcome.y):
            notes.append(
                f"{chosen[column].name!r} alone gives every row's target; if it records the "
                "outcome, leave it out with --drop"
            )
    notes += [f"left out as {why}: {some(names)}" for why, names in left_out.items() if names]
    if encoded := [feature.name for feature in chosen.values() if feature.categories]:
        notes.append(f"encoded as categories: {some(encoded)}")
    notes += describe_cells(table, chosen)
    return chosen


def describe_cells(table: Table, features: dict[int, Feature]) -> list[str]:
    """Notes on the cells of numeric features that are not plain numbers."""
    found: dict[str, Counter[str]] = {}
    for column in filter(features.__contains__, table.wordy):
        kinds, marks = table.kinds[:, column], features[column].marks or ()
        rows = np.flatnonzero(np.isin(kinds, [LIMIT, WORD]) & (not features[column].categories))
        for kind, word in zip(kinds[rows], table.spell(rows, column), strict=True):
            what = (
                "cells are taken at their limit"
                if kind == LIMIT
                else "stray cells count as missing"
            )
            what = (
                "cells lie off their scale, and get an indicator" if fold(word) in marks else what
            )
            found.setdefault(what, Counter())[word] += 1
    return [f"{words.total()} {what}: {some(words)}" for what, words in found.items()]
