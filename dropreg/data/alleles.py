"""Whether a file's count of a SNP is the one that a model was trained on."""

import enum

import numpy as np

from dropreg.data.plink import Alleles

_COMPLEMENTS = {"A", "T"}, {"C", "G"}


class Count(enum.Enum):
    SAME = enum.auto()
    OTHER = enum.auto()
    # An A/T or C/G SNP's letters could also be those of the other strand.
    SAME_OR_STRAND = enum.auto()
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
        return Count.SAME_OR_STRAND if seen in _COMPLEMENTS else Count.SAME
    crossed = any(a and a == b for a, b in zip(ours, theirs[::-1], strict=True))
    if not crossed and bool(ours[0]) != bool(theirs[0]):
        return Count.MISMATCH if seen in _COMPLEMENTS else Count.SAME
    return Count.OTHER_OR_STRAND if seen in _COMPLEMENTS else Count.OTHER


def in_doubt(
    x: np.ndarray, means: np.ndarray | None, by_count: dict[Count, list[int]]
) -> list[int]:
    """The A/T and C/G SNPs whose letters cannot be trusted, since the strand may have changed.

    They are trusted only if they were swapped as other SNPs were, and their letters put none of
    them much further from the model's `means` than the others are.
    """
    same, other = by_count[Count.SAME], by_count[Count.OTHER]
    kept, swapped = by_count[Count.SAME_OR_STRAND], by_count[Count.OTHER_OR_STRAND]
    if means is None or not (same or other) or not (kept or swapped):
        return swapped
    total, count = np.zeros((2, x.shape[1]))
    for row in x[:: 1 + len(x) // 500]:
        total, count = total + np.where(row >= 0, row, 0), count + (row >= 0)
    found = np.where(count > 0, total / np.maximum(count, 1), np.nan)
    straight, crossed = np.nan_to_num(abs(np.stack([found, 2 - found]) - means))
    usual = np.concatenate([straight[same], crossed[other]])
    allowed = max(1.25 * usual.max(), 5 * np.sqrt(np.mean(usual**2)))
    # The fewer SNPs there are to compare with, the less they say.
    allowed += 0.01 + 2 / len(usual)
    if (straight > np.maximum(allowed, crossed))[kept].any() or (
        crossed > np.maximum(allowed, straight)
    )[swapped].any():
        return kept + swapped
    return swapped if len(swapped) > 2 * len(other) else []
