"""Whether a file's count of a SNP is the one that a model was trained on."""

import enum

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
