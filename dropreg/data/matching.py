"""Reading new samples into the columns that a model was trained on."""

import dataclasses
import os
from collections import Counter

import numpy as np

from dropreg.data.cells import fold
from dropreg.data.columns import Feature, encode
from dropreg.data.dataset import PathLike, count_missing, sample_table
from dropreg.data.genotypes import MISSING_GENOTYPE, Matrix, counts_other_allele
from dropreg.data.labels import column_named, id_columns, join, some
from dropreg.data.sources import open_source
from dropreg.data.table import Table


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """Inputs in a model's columns, with each row's id or else its number, and the file's table."""

    x: np.ndarray
    ids: list[str]
    notes: list[str]
    table: Table

    def classes(
        self, target: str, classes: list[str], labels: PathLike | None
    ) -> np.ndarray | None:
        """Each row's index among `classes`, or −1 if it has no label. None if no row has one."""
        if labels is not None:
            other = sample_table(open_source(os.fspath(labels), None, target).content)
            values = join(self.table, other, column_named(other, target, "target"), None)[1]
        elif self.table.find(target):
            values = self.table.text(column_named(self.table, target, "target"))
        else:
            return None
        index = {fold(name): place for place, name in enumerate(classes)}
        if unknown := sorted({value for value in values if value and fold(value) not in index}):
            raise ValueError(
                f"{target!r} holds {some(unknown)}, but the model's classes are {some(classes)}"
            )
        found = np.array([index[fold(value)] if value else -1 for value in values])
        return found if found.max() >= 0 else None


def _locate(table: Table, features: list[Feature]) -> list[int | None]:
    """Columns that share a name are matched in order, and only if both sides have as many."""
    wanted, seen = Counter(feature.name for feature in features), Counter[str]()
    named = Table(
        [name or f"column {i + 1}" for i, name in enumerate(table.names)], table.numbers, {}
    )
    columns: list[int | None] = []
    for feature in features:
        found = named.find(feature.name)
        if found and len(found) != wanted[feature.name]:
            raise ValueError(f"{len(found)} columns are named {feature.name!r}, so it is ambiguous")
        columns.append(found[seen[feature.name]] if found else None)
        seen[feature.name] += 1
    return columns


def _from_matrix(
    matrix: Matrix, features: list[Feature], columns: list[int | None], notes: list[str]
) -> np.ndarray:
    if any(feature.categories for feature in features):
        raise ValueError("the model has categorical features, which this kind of file cannot hold")
    x = matrix.values[:, [column or 0 for column in columns]]
    x[:, [column is None for column in columns]] = (
        MISSING_GENOTYPE if x.dtype == np.int8 else np.nan
    )
    flipped = [
        index
        for index, (feature, column) in enumerate(zip(features, columns, strict=True))
        if column is not None and feature.alleles and matrix.alleles
        if feature.alleles != matrix.alleles[column]
        if counts_other_allele(feature.name, feature.alleles, matrix.alleles[column])
    ]
    if flipped:
        x[:, flipped] = np.where(
            x[:, flipped] == MISSING_GENOTYPE, MISSING_GENOTYPE, 2 - x[:, flipped]
        )
        notes.append(f"{len(flipped)} SNPs count the other allele, and were recoded")
    return x


def read_matching(
    source: PathLike,
    features: list[Feature],
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    allow_missing: bool = False,
) -> Samples:
    """Matches columns by name, and SNPs by id and counted allele."""
    content = open_source(os.fspath(source), sheet, features[0].name, decimal).content
    notes: list[str] = []
    if features[0].alleles and not (isinstance(content, Matrix) and content.alleles):
        raise ValueError(
            "the model was trained on genotypes; give a PLINK file, which names alleles"
        )
    if isinstance(content, Matrix):
        table, columns = (
            content.samples,
            _locate(Table(content.names, content.values, {}), features),
        )
    else:
        table, columns = content, _locate(content, features)
        if all(column is None for column in columns):
            table = content.transposed()
            columns = _locate(table, features)
    absent = [
        feature.name for feature, column in zip(features, columns, strict=True) if column is None
    ]
    if absent and (not allow_missing or len(absent) == len(features)):
        raise ValueError(
            f"{len(absent)} of the model's {len(features)} columns are not in the file "
            f"({some(absent)}); if some are, --allow-missing imputes the rest"
        )
    if not len(table.numbers):
        raise ValueError(f"{os.fspath(source)} has no rows")

    if isinstance(content, Matrix):
        x, used = _from_matrix(content, features, columns, notes), set()
    else:
        x, used = encode(table, features, columns), set(columns)
    if missing := count_missing(x):
        notes.append(f"{missing} missing, stray or unknown values got their training mean")
    ids = [column for column in id_columns(table, None) if column not in used]
    names = table.text(ids[0]).tolist() if ids else [str(row + 1) for row in range(len(x))]
    return Samples(x, names, notes, table)
