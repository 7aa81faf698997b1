"""Reading new samples into the columns that a model was trained on."""

import dataclasses
import os
import re
from collections import Counter
from typing import Any

import numpy as np

from dropreg.core.aliases import PathLike
from dropreg.data.alleles import Count, compare_alleles, in_doubt
from dropreg.data.cells import MISSING, WORD, Dialect, fold, some, tidy
from dropreg.data.choosing import describe_cells
from dropreg.data.columns import Feature, encode
from dropreg.data.dataset import count_missing, missing_code, without_repeated_headers
from dropreg.data.labels import id_columns, join, open_labels, sample_ids
from dropreg.data.levels import match_levels
from dropreg.data.plink import Matrix
from dropreg.data.sources import open_source
from dropreg.data.table import NameIndex, Table
from dropreg.data.turning import turned


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """Inputs in a model's columns, with each row's id or else its number, and the file's table."""

    x: np.ndarray
    ids: list[str]
    notes: list[str]
    table: Table

    def truth(
        self, target: str, classes: list[str], labels: PathLike | None, id_column: str | None
    ) -> np.ndarray | None:
        """Each row's index among `classes`, or its number if there are none; NaN without a label.

        None if no row has one.
        """
        table, places = self.table, np.arange(len(self.x))
        if labels is not None:
            dialect = table.dialect._replace(decimal=None)
            table, column = open_labels(labels, target, self.table, dialect)
            places = join(self.table, table, column, id_column).places
        elif table.find(target):
            column = table.column(target, "target")
        else:
            return None
        if classes:
            values = match_levels(table, column, classes).astype(float)
            if unknown := set(table.text(column)[places[(values[places] == -2) & (places >= 0)]]):
                raise UnknownClassError(
                    f"{target!r} holds {some(sorted(unknown))}, but the model's classes are "
                    f"{some(classes)}"
                )
            values[values < 0] = np.nan
        else:
            values = table.numbers[:, column].astype(float)
        values = np.where(places >= 0, values[places], np.nan)
        return None if np.isnan(values).all() else values


class UnknownClassError(ValueError):
    pass


def _as_once_read(text: str) -> str:
    """Models in format version 1 may have names from UTF-8 that was taken for Windows-1252."""
    return tidy(text.encode().decode("cp1252", "ignore"))


def _locate(
    names: list[str], features: list[Feature], first_format: bool, alleles: Any = None
) -> list[list[int]]:
    """For each feature, the columns that it could be."""
    index = NameIndex([name or f"column {place + 1}" for place, name in enumerate(names)])
    found = [index.find(feature.name) for feature in features]
    if first_format and not all(found):
        misread = NameIndex(list(map(_as_once_read, names)))
        found = [own or misread.find(each.name) for own, each in zip(found, features, strict=True)]
    claims = Counter(place for places in found for place in places)
    seen = Counter[str]()
    for at, (feature, places) in enumerate(zip(features, found, strict=True)):
        if len(places) == 1 == claims[places[0]] or not places:
            continue
        if first_format and len(places) == claims[places[0]]:  # these went by their order
            found[at] = [places[seen[feature.name]]]
            seen[feature.name] += 1
        elif feature.alleles:  # the alleles of one position may each have a row
            found[at] = [place for place in places if {*alleles[place]} == {*feature.alleles}]
        elif len(places) == 1 and names[places[0]] != feature.name:
            found[at] = []
    claims = Counter(place for places in found for place in places)
    return [places * claims[places[0]] if len(places) == 1 else places for places in found]


def _from_matrix(
    matrix: Matrix,
    features: list[Feature],
    columns: list[int | None],
    notes: list[str],
    allow_missing: bool,
    same_strand: bool,
    means: np.ndarray | None,
) -> np.ndarray:
    if any(feature.categories or feature.marks for feature in features):
        raise ValueError("the model has categorical features, which this kind of file cannot hold")
    x = matrix.values.take([column or 0 for column in columns], 1)
    x = x if x.dtype == np.int8 or x.dtype.kind == "f" else x.astype(float)
    by_count: dict[Count, list[int]] = {count: [] for count in Count}
    for index, (feature, column) in enumerate(zip(features, columns, strict=True)):
        if column is not None and feature.alleles and matrix.alleles:
            by_count[compare_alleles(feature.alleles, matrix.alleles[column])].append(index)
    doubtful = [] if same_strand else in_doubt(x, means, by_count)
    flipped = by_count[Count.OTHER] + ([] if doubtful else by_count[Count.OTHER_OR_STRAND])
    advice = {
        "have other alleles than in the model ({}); check the strand and the genome build, or "
        "impute them with --allow-missing": by_count[Count.MISMATCH],
        "are A/T or C/G, and may have been read on the other strand ({}); if both files "
        "use one strand give --same-strand, or else impute them with --allow-missing": doubtful,
    }
    for text, indices in advice.items():
        if indices and not allow_missing:
            names = some(features[index].name for index in indices)
            raise ValueError(f"{len(indices)} SNPs {text.format(names)}")
    if flipped:
        x[:, flipped] = np.where(x[:, flipped] >= 0, 2 - x[:, flipped], x[:, flipped])
        notes.append(f"{len(flipped)} SNPs count the other allele, and were recoded")
    unknown = by_count[Count.UNKNOWN] + by_count[Count.MISMATCH] + doubtful
    unknown += [index for index, column in enumerate(columns) if column is None]
    if len(unknown) == len(features):
        raise ValueError("no SNP's alleles can be matched to the model's")
    x[:, unknown] = missing_code(x)
    return x


def _from_table(
    table: Table, features: list[Feature], columns: list[int | None], notes: list[str], exact: bool
) -> np.ndarray:
    features, found = list(features), {}
    for index, (feature, column) in enumerate(zip(features, columns, strict=True)):
        if column is None:
            continue
        found[column] = feature
        if feature.categories:
            if table.dialect.first_format:
                spellings = {fold(_as_once_read(text)): text for text in set(table.text(column))}
                levels = (spellings.get(c, c) if not c.isascii() else c for c in feature.categories)
                features[index] = feature = feature._replace(categories=tuple(levels))
            unknown = match_levels(table, column, feature.categories or ()) == -2
            if unknown.any():
                words = some(sorted(set(table.text(column)[unknown])))
                notes.append(f"the model has not seen {words} in {feature.name!r}")
    notes += describe_cells(table, found)
    return encode(table, features, columns, exact)


def _check_filled(table: Table, features: list[Feature], columns: list[int | None]) -> None:
    """A column without a value that the model can use is as good as absent."""
    worded, empty = (2 * (table.kinds == WORD).sum(0) > len(table)), table.kinds.max(0) == MISSING
    for feature, column in zip(features, columns, strict=True):
        if column is None or feature.categories or not (worded[column] or empty[column]):
            continue
        words = {
            word for word in table.text(column) if fold(word) not in ("", *(feature.marks or ()))
        }
        digits = [word for word in sorted(words) if re.search(r"\d", word)]
        if digits or (len(table) >= 10 and (words or empty[column])):
            raise ValueError(
                f"{feature.name!r} holds {some(digits or sorted(words)) or 'nothing'} where the "
                "model needs numbers; --allow-missing imputes them"
            )


def read_matching(
    source: PathLike,
    features: list[Feature],
    dialect: Dialect | None = None,
    exact: bool = False,
    means: np.ndarray | None = None,
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    id_column: str | None = None,
    allow_missing: bool = False,
    same_strand: bool = False,
) -> Samples:
    """Matches columns by name, and SNPs by id and counted allele.

    `exact` asks for float64, and `means` are those of the model's inputs in training.
    """
    dialect = (dialect or Dialect())._replace(decimal=decimal)
    opened = open_source(source, dialect, sheet, features[0].name)
    table, matrix, notes = opened.table, opened.matrix, list[str]()
    if features[0].alleles and not (matrix and matrix.alleles):
        raise ValueError(
            "the model was trained on genotypes; give a PLINK file, which names alleles"
        )
    if matrix:
        found = _locate(matrix.names, features, dialect.first_format, matrix.alleles)
    else:
        table = without_repeated_headers(table)
        found = _locate(table.names, features, dialect.first_format)
        if not any(found) and any(_locate(list(table.spelled(0)), features, dialect.first_format)):
            table = turned(table)
            found = _locate(table.names, features, dialect.first_format)
    columns = [places[0] if len(places) == 1 else None for places in found]
    equal = [each.name for each, places in zip(features, found, strict=True) if len(places) > 1]
    absent = [each.name for each, places in zip(features, found, strict=True) if not places]
    if not allow_missing or len(absent) + len(equal) == len(features):
        if absent:
            raise ValueError(
                f"{len(absent)} of the model's {len(features)} columns are not in the file "
                f"({some(absent)}); if some are, --allow-missing imputes the rest"
            )
        if equal:
            raise ValueError(
                f"several columns are named {some(dict.fromkeys(equal))}, and equal names cannot "
                "be matched; rename them in both files, or impute them with --allow-missing"
            )
    if not len(table):
        raise ValueError(f"{os.fspath(source)} has no rows")

    if matrix:
        x = _from_matrix(matrix, features, columns, notes, allow_missing, same_strand, means)
    else:
        x = _from_table(table, features, columns, notes, exact)
        if not (allow_missing or dialect.first_format):
            _check_filled(table, features, columns)
    if missing := count_missing(x):
        notes.append(f"{missing} missing, stray or unknown values got their training mean")
    ids = [column for column in id_columns(table, id_column) if matrix or column not in columns]
    return Samples(x, list(map(str, sample_ids(table, ids))), notes, table)
