"""`read`: from a file to arrays, with a summary of what was done on the way."""

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from dropreg.data import cells
from dropreg.data.columns import Feature, choose_features, encode
from dropreg.data.genotypes import MISSING_GENOTYPE, Matrix
from dropreg.data.labels import NoCommonIdError, classes_of, column_named, join, some
from dropreg.data.names import named_as_id
from dropreg.data.sources import open_source
from dropreg.data.table import Table

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Labelled samples, not yet imputed or scaled.

    Attributes:
        x: (n, d). Float32 with NaN for missing values, or int8 with −127.
        y: Class indices, (n,).
        classes: Their names.
        features: The file's columns behind `x`. A categorical one fills several.
        groups: Each row's group, if a column was named for it.
        source, target: Where the data and the classes came from.
        notes: What was left out, encoded or found missing.
    """

    x: np.ndarray
    y: np.ndarray
    classes: list[str]
    features: list[Feature]
    groups: np.ndarray | None
    source: str
    target: str
    notes: list[str]

    @property
    def missing(self) -> float:
        """What marks a missing value in `x`, for `Standardize`."""
        return missing_code(self.x)

    def __repr__(self) -> str:
        shape = f"{len(self.x)} samples × {self.x.shape[1]} features, {len(self.classes)} classes"
        return "\n  ".join([f"{self.source}: {shape} of {self.target!r}", *self.notes])


def missing_code(x: np.ndarray) -> float:
    return MISSING_GENOTYPE if x.dtype == np.int8 else np.nan


def count_missing(x: np.ndarray) -> int:
    if x.dtype != np.int8:
        return int(np.isnan(x).sum())
    return 0 if x.min() >= 0 else int(np.sum([np.sum(row == MISSING_GENOTYPE) for row in x]))


def _names(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def sample_table(content: Table | Matrix) -> Table:
    return content.samples if isinstance(content, Matrix) else content


def _join_either_way(
    content: Table | Matrix, labels: Table, target: int, id_name: str | None, may_turn: bool
) -> tuple[Table | Matrix, int, np.ndarray]:
    table = sample_table(content)
    try:
        return content, *join(table, labels, target, id_name)
    except NoCommonIdError:
        if may_turn and isinstance(content, Table):
            return _join_either_way(content.transposed(), labels, target, id_name, False)
        raise


def _repeated_headers(table: Table) -> np.ndarray:
    """Rows that spell out the header again, as when files are pasted together."""
    matches = sum(
        (words == table.names[column]).astype(int) for column, words in table.words.items()
    )
    return np.broadcast_to(matches >= max(2, len(table.names) / 2), len(table.numbers))


def _repeated_id(table: Table) -> str | None:
    """A column of ids that recur, such as patients with several visits."""
    for column, name in enumerate(table.names[:100]):
        if named_as_id(name) and all(ids := table.text(column)) and 10 <= len(set(ids)) < len(ids):
            return name
    return None


def read(
    source: PathLike,
    target: str | None = None,
    *,
    labels: PathLike | None = None,
    id_column: str | None = None,
    groups: str | None = None,
    drop: str | Sequence[str] = (),
    use: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    sheet: str | None = None,
    decimal: str | None = None,
    features_in_rows: bool | None = None,
    drop_unmatched: bool = False,
) -> Dataset:
    """Reads a classification data set.

    Args:
        source: A file (CSV, TSV, xlsx, ARFF, npz, PLINK bed or raw), "openml:NAME_OR_ID", or
            "breast_cancer", "digits", "iris" or "wine".
        target: The column of classes. Named data sets and npz files have their own.
        labels: A second file that holds the target, joined on sample ids.
        id_column: The column to join on, if it cannot be told.
        groups: A column, such as a family, whose rows must stay in the same fold.
        drop, use, categorical: Columns to leave out, to keep though they look like ids, and to
            encode as categories though they hold numbers.
        sheet, decimal, features_in_rows: Told from the file unless given.
        drop_unmatched: Leave out samples that `labels` lacks, in place of an error.

    >>> read("iris")
    iris: 150 samples × 4 features, 3 classes of 'target'
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
    opened = open_source(os.fspath(source), sheet, target, decimal)
    content, target = opened.content, target or opened.target
    if target is None:
        raise ValueError("name the column of classes with --target")
    notes, skip = [], set()
    undecided = features_in_rows is None
    if isinstance(content, Table):
        in_rows = labels is None and not content.find(target) and 0 in content.words
        if undecided and in_rows:
            features_in_rows = cells.fold(target) in map(cells.fold, content.words[0])
        content = content.transposed() if features_in_rows else content

    group_values = None
    if labels is not None:
        other = sample_table(open_source(os.fspath(labels), None, target, decimal).content)
        column = column_named(other, target, "target")
        content, id_index, values = _join_either_way(content, other, column, id_column, undecided)
    table = sample_table(content)
    if labels is None:
        values = table.text(column_named(table, target, "target"))
    else:
        unmatched = table.text(id_index)[[value is None for value in values]]
        if len(unmatched) and not drop_unmatched:
            raise ValueError(
                f"{len(unmatched)} of {len(values)} sample ids are not in the labels "
                f"({some(unmatched)}); --drop-unmatched leaves them out"
            )
        skip.add(id_index)
        notes.append(f"labels joined on {table.names[id_index]!r}")
        if groups and other.find(groups) and not table.find(groups):
            group_values = join(table, other, other.find(groups)[0], id_column)[1]
    if id_column and not (labels is not None and other.find(id_column)):
        column_named(table, id_column, "id column")
    if groups is None and (groups := _repeated_id(table)):
        notes.append(f"rows that share their {groups!r} stay in the same fold")
    if groups and group_values is None:
        group_values = table.text(column_named(table, groups, "groups column"))
    skip.update(*(table.find(name) for name in (target, groups, id_column) if name))

    labelled = values.astype(bool) & ~_repeated_headers(table)
    if not labelled.all():
        notes.append(f"left out {np.count_nonzero(~labelled)} rows without a label")
    classes, y = classes_of(values[labelled])
    if group_values is not None and not all(group_values[labelled]):
        raise ValueError(f"the groups column {groups!r} has empty cells")

    if isinstance(content, Matrix):
        x, features = _from_matrix(content, labelled, _names(drop), notes)
    else:
        skip.update(column_named(table, name, "column to drop") for name in _names(drop))
        x, features = _from_table(
            table.rows(labelled), skip, _names(use), _names(categorical), notes
        )
    if not features:
        raise ValueError(f"{os.fspath(source)} has no usable feature ({'; '.join(notes)})")
    if missing := count_missing(x):
        notes.append(f"{missing} missing values will get their column's mean in the training rows")
    group_keys = (
        None if group_values is None else np.array([*map(cells.fold, group_values[labelled])])
    )
    name = cells.tidy(os.path.basename(source))
    return Dataset(x, y, classes, features, group_keys, name, cells.tidy(target), notes)


def _from_matrix(
    matrix: Matrix, rows: np.ndarray, drop: Sequence[str], notes: list[str]
) -> tuple[np.ndarray, list[Feature]]:
    x = matrix.values if rows.all() else matrix.values[rows]
    pairs = zip_longest(matrix.names, matrix.alleles or ())
    features = [Feature(name, None, alleles) for name, alleles in pairs]
    if not drop:
        return x, features
    if unknown := set(drop) - set(matrix.names):
        raise ValueError(f"unknown column to drop {some(sorted(unknown))}")
    kept = np.flatnonzero(~np.isin(matrix.names, drop))
    notes.append(f"left out as asked: {some(drop)}")
    return x[:, kept], [features[column] for column in kept]


def _from_table(
    table: Table, skip: set[int], use: Sequence[str], categorical: Sequence[str], notes: list[str]
) -> tuple[np.ndarray, list[Feature]]:
    forced = (
        {column_named(table, name, "column") for name in names} for names in (use, categorical)
    )
    chosen, left_out = choose_features(table, skip, *forced)
    notes += [f"left out as {reason}: {some(names)}" for reason, names in left_out.items()]
    if encoded := [feature.name for feature in chosen.values() if feature.categories]:
        notes.append(f"encoded as categories: {some(encoded)}")
    strays = Counter(
        word
        for column, words in table.words.items()
        if column in chosen and chosen[column].categories is None
        for word in words[words != ""]
    )
    if strays:
        notes.append(f"{strays.total()} stray cells count as missing: {some(strays)}")
    features = list(chosen.values())
    return encode(table, features, list(chosen)), features
