"""PLINK's files, by PLINK's rules. Genotypes are kept at one byte each."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from bed_reader import open_bed

from dropreg.data.cells import MISSING, Dialect, tidy
from dropreg.data.delimited import lines_of, split_rows
from dropreg.data.files import read_text
from dropreg.data.table import Table, from_text

MISSING_GENOTYPE = -127
MAX_GENOTYPES = 2**33
_PEOPLE = ["FID", "IID", "PAT", "MAT", "SEX", "PHENOTYPE"]
_HEADING = re.compile(r"(.+)_([^_(]+)(?:\(/(.+)\))?")

Alleles = tuple[str, str]


class Matrix(NamedTuple):
    """Features that need no cleaning. For SNPs, `alleles` holds the counted one and the other."""

    values: np.ndarray
    names: list[str]
    alleles: list[Alleles] | None = None


def without_codes(table: Table, column: int) -> Table:
    """A phenotype of −9 is unknown, and so is 0 beside 1 for controls and 2 for cases."""
    values = table.numbers[:, column]
    status = np.isin(values[~np.isnan(values)], [-9, 0, 1, 2]).all() and 2 in values
    codes = [code for code in (-9, 0)[: 1 + status] if str(code) not in table.dialect.not_missing]
    return _blank(table, column, np.isin(values, codes) | (table.spelled(column) == "NONE"))


def _blank(table: Table, column: int, rows: np.ndarray) -> Table:
    numbers, kinds = table.numbers.copy(), table.kinds.copy()
    numbers[rows, column], kinds[rows, column] = np.nan, MISSING
    return table.replace(numbers=numbers, kinds=kinds)


def _people(fields: Iterable[Sequence[str]], dialect: Dialect) -> Table:
    columns = dict(zip(_PEOPLE, fields, strict=True))
    table = from_text(columns, dialect._replace(decimal="."))
    for name in ("FID", "PAT", "MAT"):
        table = _blank(table, _PEOPLE.index(name), np.array(columns[name]) == "0")
    table = _blank(table, 4, table.numbers[:, 4] <= 0)
    return without_codes(table, 5)


def _fields(path: Path) -> list[list[str]]:
    """The six columns of a .fam or a .bim."""
    if not path.is_file():
        raise ValueError(f"{path.name} must lie beside it")
    columns: list[list[str]] = [[] for _ in range(6)]
    for cells, lines in split_rows(read_text(path), " ", has_quotes=False):
        if (short := cells.value_lengths().to_numpy() < 6).any():
            raise ValueError(f"line {lines[short][0]} of {path.name} has fewer than 6 fields")
        for place, column in enumerate(columns):
            column += pc.list_element(cells, place).to_numpy(zero_copy_only=False).tolist()
    if not columns[0]:
        raise ValueError(f"{path.name} is empty")
    return columns


def read_bed(path: Path, dialect: Dialect) -> tuple[Table, Matrix]:
    path = path.with_suffix(".bed")
    if path.stat().st_size > MAX_GENOTYPES // 4 + 3:
        raise ValueError(f"it holds more than {MAX_GENOTYPES:,} genotypes, the limit")
    people = _fields(path.with_suffix(".fam"))
    chromosomes, snps, _, positions, counted, others = _fields(path.with_suffix(".bim"))
    expected = 3 + len(snps) * -(-len(people[0]) // 4)
    if path.stat().st_size != expected:
        raise ValueError(
            f"it is truncated or does not match its .bim and .fam, which need {expected} bytes"
        )
    with open_bed(path, iid_count=len(people[0]), sid_count=len(snps), count_A1=True) as bed:
        counts = bed.read(dtype="int8", order="C")
    names = [
        f"{chromosomes[i]}:{positions[i]}" if snp == "." else snp for i, snp in enumerate(snps)
    ]
    names = names if "".join(names).isprintable() else list(map(tidy, names))
    return _people(people, dialect), Matrix(counts, names, list(zip(counted, others, strict=True)))


def _counts(text: str) -> np.ndarray:
    """One person's genotypes, or dosages."""
    codes = np.frombuffer(text.replace("NA", "3").encode(), np.uint8)
    if len(codes) % 2 and (codes[1::2] <= 32).all() and not re.search("[^012NA \t]", text):
        digits = codes[::2].view(np.int8) - 48
        if digits.min() >= 0 and digits.max() <= 3:
            return np.where(digits == 3, np.int8(MISSING_GENOTYPE), digits)
    dosages = np.array(text.replace("NA", "nan").split(), float)
    if (dosages < 0).any() or (dosages > 2).any():
        raise ValueError("not a count")
    return dosages.astype(np.float32)


def read_raw(text: str, dialect: Dialect) -> tuple[Table, Matrix]:
    lines = ((number, line) for number, line in enumerate(lines_of(text), 1) if line.strip())
    header = next(lines, (0, ""))[1].lstrip("#").split()
    if header[:6] != _PEOPLE or not header[6:]:
        raise ValueError(f"a PLINK .raw file starts with {' '.join(_PEOPLE)} and its SNPs")
    names, alleles = [], []
    for heading in map(tidy, header[6:]):
        if not (parts := _HEADING.fullmatch(heading)) or parts[2] == "HET":
            raise ValueError(f"its column {heading!r} is not SNP_ALLELE, as from plink --recode A")
        names.append(parts[1])
        alleles.append((parts[2], parts[3] or ""))
    people, rows = [], []
    for number, line in lines:
        *person, genotypes = line.rstrip().split(None, 6)
        try:
            rows.append(_counts(genotypes))
        except ValueError as error:
            raise ValueError(f"line {number} holds more than counts from 0 to 2") from error
        if len(person) < 6 or len(rows[-1]) != len(names):
            raise ValueError(f"line {number} does not match the header, or the file is truncated")
        people.append(person)
    if not rows:
        raise ValueError("it has a header but no rows")
    if any(row.dtype != np.int8 for row in rows):
        rows = [np.where(row == MISSING_GENOTYPE, np.float32(np.nan), row) for row in rows]
    return _people(zip(*people, strict=True), dialect), Matrix(np.stack(rows), names, alleles)
