"""What a claim is, and how numbers become a verdict."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from dropreg.claims.instances import Instance, Instances

Verdict = Literal["holds", "approximate", "refuted", "inconclusive"]

# A true claim passes a sampled comparison with probability 1 − 6e-7.
SIGMAS = 5.0
# A sampled comparison counts only if it could have shown a violation of this relative size.
RESOLUTION = 0.1
_RELATIVE_ROUNDING = 1e-9
_ABSOLUTE_ROUNDING = 1e-13


@dataclass(frozen=True)
class Comparison:
    """Two independently computed sides of a claim, on one instance.

    Attributes:
        relation: "=", "≤", or "≈", for which agreement within `allowance` is only approximate.
        stderr: The standard error of `left - right`; 0 if nothing was sampled.
        allowance: The error that the claim itself admits.
    """

    instance: Instance
    left: float
    relation: Literal["=", "≤", "≈"]
    right: float
    stderr: float = 0.0
    allowance: float = 0.0

    @property
    def violation(self) -> float:
        difference = self.left - self.right
        return difference if self.relation == "≤" else abs(difference)

    @property
    def uncertainty(self) -> float:
        """How far rounding and sampling can move the violation."""
        rounding = _RELATIVE_ROUNDING * max(abs(self.left), abs(self.right)) + _ABSOLUTE_ROUNDING
        return rounding + SIGMAS * self.stderr

    @property
    def verdict(self) -> Verdict:
        if not math.isfinite(self.violation + self.uncertainty):
            return "inconclusive"
        if self.violation > self.uncertainty + self.allowance:
            return "refuted"
        blunt = SIGMAS * self.stderr > RESOLUTION * abs(self.right)
        if blunt and self.violation > -self.uncertainty:
            return "inconclusive"
        if self.relation == "≈" and self.violation > self.uncertainty:
            return "approximate"
        return "holds"


@dataclass(frozen=True)
class Claim:
    """A statement, the verdict that its proof or counterexample predicts, and its test."""

    name: str
    statement: str
    source: str
    expected: Verdict
    sides: tuple[str, str]
    compare: Callable[[Instances], Iterable[Comparison]]
    note: str = ""


@dataclass(frozen=True)
class Result:
    """A claim with the comparisons that were made of it."""

    claim: Claim
    comparisons: tuple[Comparison, ...]

    @property
    def name(self) -> str:
        return self.claim.name

    @property
    def verdict(self) -> Verdict:
        """The worst verdict of any comparison."""
        found = {comparison.verdict for comparison in self.comparisons}
        order: tuple[Verdict, ...] = ("refuted", "inconclusive", "approximate", "holds")
        return next((verdict for verdict in order if verdict in found), "inconclusive")

    @property
    def surprise(self) -> bool:
        """Whether the numbers contradict the proof. Too little evidence contradicts nothing."""
        return self.verdict not in (self.claim.expected, "inconclusive")

    @property
    def counterexample(self) -> Comparison | None:
        """The refuting comparison with the fewest numbers in its instance."""
        refuting = [each for each in self.comparisons if each.verdict == "refuted"]
        return min(refuting, key=lambda each: each.instance.size, default=None)
