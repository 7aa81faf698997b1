"""PLINK files, kept at one byte a genotype."""

import dataclasses
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
from bed_reader import open_bed

from dropreg.data.files import read_text
from dropreg.data.table import Table, from_frame

MISSING_GENOTYPE = -127
MAX_GENOTYPES = 2**33
_PEOPLE = ["FID", "IID", "PAT", "MAT", "SEX", "PHENOTYPE"]


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """Features that need no cleaning, beside a table of what is known about each sample.

    For SNPs, `alleles` holds the counted allele and the other one, with "" if it is unknown.
    """

    values: np.ndarray
    names: list[str]
    samples: Table
    alleles: list[tuple[str, str]] | None = None


def _people(frame: pd.DataFrame) -> Table:
    """Individual ids, sex and phenotype, with PLINK's codes for unknown values made missing."""
    phenotype = pd.to_numeric(frame["PHENOTYPE"], errors="coerce")
    unknown = [-9, 0] if phenotype.isin([-9, 0, 1, 2]).all() else [-9]
    sex = pd.to_numeric(frame["SEX"], errors="coerce")
    known = {
        "SEX": sex.where(sex > 0),
        "PHENOTYPE": frame["PHENOTYPE"].mask(phenotype.isin(unknown)),
    }
    return from_frame(pd.DataFrame({"IID": frame["IID"], **known}))


def read_bed(path: Path) -> Matrix:
    path = path.with_suffix(".bed")
    with open_bed(path, count_A1=True) as bed:
        people, snps = bed.iid_count, bed.sid_count
        if people * snps > MAX_GENOTYPES:
            raise ValueError(
                f"{people} × {snps} is more than the limit of {MAX_GENOTYPES} genotypes"
            )
        expected = 3 + snps * -(-people // 4)
        if path.stat().st_size != expected:
            raise ValueError(
                f"it is truncated or does not match its .bim and .fam, which need {expected} bytes"
            )
        names = bed.sid.astype(object)
        for index in np.flatnonzero(names == "."):
            names[index] = f"{bed.chromosome[index]}:{bed.bp_position[index]}"
        return Matrix(
            bed.read(dtype="int8", order="C"),
            names.tolist(),
            _people(pd.DataFrame({"IID": bed.iid, "SEX": bed.sex, "PHENOTYPE": bed.pheno})),
            list(zip(bed.allele_1.tolist(), bed.allele_2.tolist(), strict=True)),
        )


def read_raw(path: Path) -> Matrix:
    lines = [line.split(None, 6) for line in read_text(path).splitlines() if line.strip()]
    if len(lines) < 2 or [name.lstrip("#") for name in lines[0][:6]] != _PEOPLE:
        raise ValueError(f"a PLINK .raw file starts with {' '.join(_PEOPLE)}, and has rows")
    headings = [re.fullmatch(r"(.+)_([^_(]+)(?:\(/(.+)\))?", name) for name in lines[0][6].split()]
    found = [heading for heading in headings if heading and heading[2] != "HET"]
    if len(found) < len(headings):
        raise ValueError("its columns must be named SNP_ALLELE, as by plink --recode A")
    counts = "\n".join(" ".join(line[6:]) for line in lines[1:]).replace(
        "NA", str(MISSING_GENOTYPE)
    )
    try:
        values = np.loadtxt(io.StringIO(counts), np.int8, ndmin=2)
    except ValueError as error:
        raise ValueError(f"it is truncated, or holds more than counts: {error}") from error
    if values.shape != (len(lines) - 1, len(found)):
        raise ValueError("it is truncated: its rows do not match its header")
    return Matrix(
        values,
        [heading[1] for heading in found],
        _people(pd.DataFrame([line[:6] for line in lines[1:]], columns=_PEOPLE)),
        [(heading[2], heading[3] or "") for heading in found],
    )


def counts_other_allele(name: str, wanted: tuple[str, str], given: tuple[str, str]) -> bool:
    """Whether a file's count must become 2 − count. PLINK writes 0 for an allele never seen."""
    ours, theirs = ([a.upper() if a not in "0." else "" for a in pair] for pair in (wanted, given))
    same = any(a and a == b for a, b in zip(ours, theirs, strict=True))
    crossed = any(a and a == b for a, b in zip(ours, theirs[::-1], strict=True))
    seen = {*ours, *theirs} - {""}
    # With one allele from each file, a complementary pair could be the other strand.
    clear = same or crossed or (len(seen) == 2 and seen not in ({"A", "T"}, {"C", "G"}))
    if len(seen) > 2 or not clear:
        raise ValueError(
            f"SNP {name!r} has alleles {'/'.join(given)!r} here but {'/'.join(wanted)!r} in the "
            "model; check the strand and the genome build"
        )
    return crossed if same or crossed else bool(ours[0]) == bool(theirs[0])
