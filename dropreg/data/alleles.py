"""Whether a file's count of a SNP is the one that a model was trained on."""

import enum

import numpy as np

from dropreg.data.plink import Alleles

_COMPLEMENTS = {"A", "T"}, {"C", "G"}


class Count(enum.Enum):
    SAME = enum.auto()
    OTHER = enum.auto()
    # Either the other allele, or the same one on the other strand.
    OTHER_OR_STRAND = enum.auto()
    # No allele is named, as PLINK writes for a SNP that is the same in all its people.
    UNKNOWN = enum.auto()
    MISMATCH = enum.auto()


def compare_alleles(wanted: Alleles, given: Alleles) -> Count:
    """Each is the counted allele and the other. PLINK writes 0 or . for one that it never saw."""
    ours, theirs = (["" if a in "0." else a.upper() for a in pair] for pair in (wanted, given))
    seen = {*ours, *theirs} - {""}
    if not any(ours) or not any(theirs):
        return Count.UNKNOWN
    if len(seen) > 2:
        return Count.MISMATCH
    if any(a and a == b for a, b in zip(ours, theirs, strict=True)):
        return Count.SAME
    crossed = any(a and a == b for a, b in zip(ours, theirs[::-1], strict=True))
    if not crossed and bool(ours[0]) != bool(theirs[0]):
        return Count.MISMATCH if seen in _COMPLEMENTS else Count.SAME
    return Count.OTHER_OR_STRAND if seen in _COMPLEMENTS else Count.OTHER


def shows_one_strand(x: np.ndarray, means: np.ndarray, by_count: dict[Count, list[int]]) -> bool:
    """Whether A/T and C/G SNPs were swapped as the others were, and not read on the other strand.

    Other SNPs must have been swapped too, and recoding must not put any of these further from the
    model's `means` than the others are.
    """
    same, other, doubtful = (
        by_count[each] for each in (Count.SAME, Count.OTHER, Count.OTHER_OR_STRAND)
    )
    if len(doubtful) > 2 * len(other):
        return False

    def gaps(columns: list[int], recode: bool) -> np.ndarray:
        counts = np.ma.masked_where(~(x[:2000, columns] >= 0), x[:2000, columns]).mean(0)
        return np.ma.filled(abs((2 - counts if recode else counts) - means[columns]), 0)

    usual = np.concatenate([gaps(same, False), gaps(other, True)])
    allowed = max(usual.max(), 4 * np.sqrt(np.mean(usual**2)), 0.01)
    return bool((gaps(doubtful, True) <= np.maximum(allowed, gaps(doubtful, False))).all())
