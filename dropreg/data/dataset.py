"""`read`: from a file to arrays, with a summary of what was done on the way."""

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence

import numpy as np

from dropreg.core.aliases import PathLike
from dropreg.data.cells import Dialect, fold, some, tidy
from dropreg.data.choosing import (
    Choices,
    choose_columns,
    choose_groups,
    describe_cells,
    from_matrix,
)
from dropreg.data.columns import Feature, encode
from dropreg.data.labels import NoCommonIdError, id_columns, join, open_labels, sample_ids
from dropreg.data.layout import check_header
from dropreg.data.plink import MISSING_GENOTYPE
from dropreg.data.sources import Source, open_source
from dropreg.data.table import Table
from dropreg.data.targets import read_target
from dropreg.data.turning import SAMPLE_ID, turned

Words = str | Sequence[str]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Labelled samples, not yet imputed or scaled.

    Attributes:
        x: (n, d). Floats with NaN for missing values, or int8 with −127.
        y: Class indices, or the numbers of a numeric target, (n,).
        classes: Their names; empty for a numeric target.
        features: The file's columns behind `x`. A categorical one fills several.
        groups: Each row's group, such as a person or a family, or None.
        source, target: Where `x` and `y` came from.
        notes: What was left out, encoded or found missing.
        ids: Each row's id, or else its number in the file.
        dialect: The markers of missing values that were given, for reading new files alike.
    """

    x: np.ndarray
    y: np.ndarray
    classes: list[str]
    features: list[Feature]
    groups: np.ndarray | None
    source: str
    target: str
    notes: list[str]
    ids: np.ndarray | None = None
    dialect: Dialect = dataclasses.field(default_factory=Dialect)

    @property
    def missing(self) -> float:
        """What marks a missing value in `x`, for `Standardize`."""
        return missing_code(self.x)

    def __repr__(self) -> str:
        shape = f"{len(self.x)} samples × {self.x.shape[1]} features"
        kind = f"{len(self.classes)} classes of" if self.classes else "regression of"
        return "\n  ".join([f"{self.source}: {shape}, {kind} {self.target!r}", *self.notes])


def missing_code(x: np.ndarray) -> float:
    return MISSING_GENOTYPE if x.dtype == np.int8 else np.nan


def count_missing(x: np.ndarray) -> int:
    if x.dtype != np.int8:
        return int(np.isnan(x).sum()) if np.isnan(x.min()) else 0
    return 0 if x.min() >= 0 else int(np.sum([np.sum(row == MISSING_GENOTYPE) for row in x]))


def as_tuple(words: Words) -> tuple[str, ...]:
    return (words,) if isinstance(words, str) else tuple(map(str, words))


def without_repeated_headers(table: Table) -> Table:
    """Files that are pasted together repeat their header."""
    named = [column for column in table.wordy[:100] if table.names[column]]
    if not named or len(named) < sum(map(bool, table.names[:100])):
        return table
    rows = np.arange(len(table))
    for column in named:
        rows = rows[table.spell(rows, column) == table.names[column]]
    return table.rows(~np.isin(np.arange(len(table)), rows))


def _upright(opened: Source, target: str, has_labels: bool, in_rows: bool | None) -> Table:
    table = opened.table
    if opened.matrix or (table.names[0] == SAMPLE_ID and table.annotations):
        return table
    table = without_repeated_headers(table)
    if in_rows is None and not has_labels and not table.find(target) and 0 in table.wordy:
        in_rows = fold(target) in map(fold, set(table.spelled(0)))
    if not in_rows and not has_labels:
        check_header(table, next(iter(table.find(target)), None))
    return turned(table) if in_rows else table


def read(
    source: PathLike,
    target: str | None = None,
    *,
    labels: PathLike | None = None,
    task: str | None = None,
    id_column: str | None = None,
    groups: Words | None = None,
    drop: Words = (),
    use: Words = (),
    categorical: Words = (),
    missing: Words = (),
    not_missing: Words = (),
    sheet: str | None = None,
    decimal: str | None = None,
    features_in_rows: bool | None = None,
    drop_unmatched: bool = False,
) -> Dataset:
    """Reads a data set for classification or regression.

    Args:
        source: A file (CSV, TSV, xlsx, Parquet, ARFF, npz, a GEO series matrix, PLINK bed or raw),
            "openml:NAME_OR_ID", or "breast_cancer", "digits", "iris" or "wine".
        target: The column to predict. Named data sets and npz files have their own.
        labels: A second file that holds the target, joined on sample ids.
        task: "classification" or "regression"; by default, told from the target's values.
        id_column: The column to join on, if it cannot be told.
        groups: A column whose rows must stay in the same fold; by default, any id that recurs.
            Several columns make one id together, and an empty list forms no groups.
        drop, use, categorical: Columns to leave out, to keep though they look like ids or
            annotations, and to encode as categories though they hold numbers.
        missing, not_missing: More markers of missing values, and usual ones that are values here.
        sheet, decimal, features_in_rows: Told from the file unless given.
        drop_unmatched: Leave out samples that `labels` lacks, in place of an error.

    Returns:
        A `Dataset`. Print it to see what was left out or encoded.

    Raises:
        ValueError: If the file is ambiguous. The message names the option that settles it.

    Example:
        >>> from dropreg import read
        >>> read("iris")
        iris: 150 samples × 4 features, 3 classes of 'target'
    """
    dialect = Dialect(decimal, as_tuple(missing), as_tuple(not_missing))
    opened = open_source(source, dialect, sheet, target)
    target = target or opened.target
    if target is None:
        raise ValueError("name the column to predict with --target")
    table, notes = _upright(opened, target, labels is not None, features_in_rows), list[str]()

    if labels is None:
        described, column = table, table.column(target, "target")
        kept, joined = np.ones(len(table), bool), []
    else:
        described, column = open_labels(labels, target, table, dialect)
        try:
            found = join(table, described, column, id_column)
        except NoCommonIdError as error:
            if features_in_rows is not None or opened.matrix or table.annotations:
                raise
            try:
                found = join(table := turned(table), described, column, id_column)
            except ValueError:
                raise error from None
        if (found.places < 0).any() and not drop_unmatched:
            unmatched = table.text(found.column)[found.places < 0]
            raise ValueError(
                f"{len(unmatched)} of {len(table)} sample ids are not in the labels "
                f"({some(unmatched)}); --drop-unmatched leaves them out"
            )
        notes.append(f"labels joined on {table.names[found.column]!r}")
        kept, joined = found.places >= 0, [found.column]
        described = described.rows(found.places[kept])
    if id_column and not described.find(id_column):
        table.column(id_column, "id column")
    outcome = read_target(described, column, task)
    kept[kept] = outcome.known
    if not kept.all():
        notes.append(f"left out {np.count_nonzero(~kept)} rows without a label")
    if not outcome.classes:
        notes += describe_cells(described.rows(outcome.known), {column: Feature(target)})

    grouped = None if groups is None else as_tuple(groups)
    choices = Choices(target, grouped, as_tuple(drop), as_tuple(use), as_tuple(categorical))
    for name in choices.use:
        if not described.find(name):
            table.column(name, "column")
    ids = {*joined, *(table.find(id_column) if id_column else ())}
    whole, table = table, table.rows(kept)
    other = None if labels is None else described.rows(outcome.known)
    matrix = opened.matrix
    if matrix and not kept.all():
        matrix = matrix._replace(values=matrix.values[kept])
    codes, more_ids = choose_groups(table, other, matrix, outcome, choices, ids, notes)
    if matrix:
        (x, features), used = from_matrix(matrix, choices.drop, notes), table.find(target)
    else:
        truth = (other or table).spelled(column)
        chosen = choose_columns(table, outcome, truth, choices, ids, more_ids, notes)
        features, used = list(chosen.values()), [*chosen, *table.find(target)]
        x = encode(table, features, list(chosen))
    if not features:
        raise ValueError(
            f"{tidy(source)} has no usable feature ({'; '.join(notes)}); --use keeps one"
        )
    if repeated := [name for name, n in Counter(each.name for each in features).items() if n > 1]:
        notes.append(f"equal names cannot be matched in a new file, so rename {some(repeated)}")
    if count := count_missing(x):
        notes.append(f"{count} missing values will get their column's mean in the training rows")
    names = sample_ids(whole, sorted(ids) or sorted(set(id_columns(whole)) - set(used)))
    return Dataset(
        *(x, outcome.y, outcome.classes, features, codes),
        *(tidy(os.path.basename(source)), tidy(target), notes),
        *(names[kept], dialect._replace(decimal=None)),
    )
