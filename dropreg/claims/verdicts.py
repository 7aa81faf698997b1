"""How numbers become a verdict."""

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import special

from dropreg.claims.instances import Instance

Verdict = Literal["holds", "approximate", "refuted", "inconclusive", "error"]
Symbol = Literal["=", "≤", "≈"]

# The chance that sampling refutes a true claim, over all of that claim's comparisons.
FALSE_ALARM = 1e-6
# A sampled comparison counts only if it could have shown a violation of this relative size.
RESOLUTION = 0.1
# By how much a measured order of convergence may fall short.
ORDER_ALLOWANCE = 0.25
RELATIVE_ROUNDING = 1e-9
_ABSOLUTE_ROUNDING = 1e-13


def threshold(false_alarm: float, trials: int) -> float:
    """Standard errors that none of `trials` normal estimates is likely to stray by (Bonferroni)."""
    return float(-special.ndtri(false_alarm / (2 * max(trials, 1))))


def violation(left: Any, relation: str, right: Any) -> Any:
    return left - right if relation == "≤" else abs(left - right)


def rounding(size: np.ndarray) -> np.ndarray:
    """What float64 arithmetic may have done to sides of this size."""
    return RELATIVE_ROUNDING * size + _ABSOLUTE_ROUNDING


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Two independently computed sides of a claim on one instance; of arrays, the worst entry.

    Attributes:
        relation: "=", "≤", or "≈", for which agreement within `allowance` is only approximate.
        stderr: The standard error of `left - right`; 0 if nothing was sampled.
        allowance: The error that the claim itself admits.
        sigmas: How many standard errors a violation must exceed.
        scale: The size of the numbers that these two stand among, if it is more than theirs.
        jitter: Rounding error that was measured, beyond the usual.
        entries: How many entries this was the worst of.
        trusted: False if so few samples carry the variance that `stderr` means little.
        of_orders: Whether the sides are a stated and a measured order of convergence.
        floor: The rounding error to allow in sides of any size, if it is not known better.
        excused: Whether a violation was seen that could be neither confirmed nor ruled out.
        unbounded: Whether the violation was confirmed to be infinite, and no overflow.
        link: In a chain of sides, the place of the left one.
    """

    instance: Instance
    left: float
    relation: Symbol
    right: float
    stderr: float = 0.0
    allowance: float = 0.0
    sigmas: float = threshold(FALSE_ALARM, 1)
    scale: float = 0.0
    jitter: float = 0.0
    entries: int = 1
    trusted: bool = True
    of_orders: bool = False
    floor: float = _ABSOLUTE_ROUNDING
    excused: bool = False
    unbounded: bool = False
    link: int = 0

    @property
    def size(self) -> float:
        return max(abs(self.left), abs(self.right), self.scale, self.floor, sys.float_info.min)

    @property
    def violation(self) -> float:
        return violation(self.left, self.relation, self.right)

    @property
    def uncertainty(self) -> float:
        """How far rounding and sampling can move the violation."""
        return RELATIVE_ROUNDING * self.size + self.floor + self.jitter + self.sigmas * self.stderr

    @property
    def blunt(self) -> bool:
        """Whether it does not fail, but is too noisy to have shown a fair violation."""
        if self.stderr and not self.trusted:
            return self.violation <= self.uncertainty + self.allowance
        noisy = self.sigmas * self.stderr > max(RESOLUTION * self.size, self.allowance)
        return noisy and -self.uncertainty < self.violation <= self.uncertainty + self.allowance

    @property
    def verdict(self) -> Verdict:
        if not math.isfinite(self.violation + self.uncertainty):
            return "refuted" if self.unbounded else "inconclusive"
        if self.violation > self.uncertainty + self.allowance:
            return "refuted" if self.trusted else "inconclusive"
        # Sides that are themselves near the floor are compared without it.
        is_tiny = self.size < 1e3 * self.floor and not self.jitter
        hidden = is_tiny and self.violation > self.uncertainty - self.floor + self.allowance
        if self.blunt or self.excused or hidden:
            return "inconclusive"
        if self.relation == "≈" and self.violation > self.uncertainty:
            return "approximate"
        return "holds"


def compare_orders(
    instance: Instance,
    stated: float,
    steps: Sequence[float] | np.ndarray,
    errors: Sequence[float] | np.ndarray,
) -> Comparison:
    """The stated order against the steepest slope, which a change of sign cannot pull down."""
    with np.errstate(divide="ignore", invalid="ignore"):
        slopes = np.diff(np.log(errors)) / np.diff(np.log(steps))
    measured = float(slopes.max())
    return Comparison(instance, stated, "≤", measured, allowance=ORDER_ALLOWANCE, of_orders=True)


class Curve(NamedTuple):
    """Lines to draw against `grid`: by label, their values and standard errors."""

    title: str
    axis: str
    grid: np.ndarray
    lines: Mapping[str, tuple[np.ndarray, float | np.ndarray]]
    logarithmic: bool = False


def order_curve(
    instance: Instance,
    stated: float,
    steps: Sequence[float] | np.ndarray,
    errors: Sequence[float] | np.ndarray,
) -> Curve:
    steps, errors = np.asarray(steps), np.asarray(errors)
    slope = errors[0] * (steps / steps[0]) ** stated
    lines = {"error": (errors, 0), f"slope {stated:g}": (slope, 0)}
    return Curve(str(instance), "t", steps, lines, logarithmic=True)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Statement:
    """What a claim of the catalogue and a user's conjecture both declare.

    Attributes:
        tex: The statement as a formula, in the TeX that Matplotlib typesets.
        expected: The verdict that its proof or counterexample predicts.
        sides: What the left and right numbers are, or each of a chain.
    """

    name: str
    statement: str
    tex: str = ""
    assumptions: str = ""
    source: str = ""
    expected: Verdict = "holds"
    sides: tuple[str, ...] = ("left", "right")
    note: str = ""
    group: str = "Conjectures"


class Missed(NamedTuple):
    """The largest violation that the evidence leaves room for, on the instances tried.

    Attributes:
        relative: On the median instance, as a share of the larger side.
        absolute, size: On the worst instance, and the larger side there.
    """

    relative: float
    absolute: float
    size: float


def profile(explored: Sequence[Comparison]) -> Curve:
    ordered = sorted(explored, key=lambda each: np.nan_to_num(each.right))
    left, right, stderr = np.array([(c.left, c.right, c.stderr) for c in ordered]).T
    lines = {"left": (left, stderr), "right": (right, 0)}
    return Curve("random instances", "rank of the right side", np.arange(len(left)), lines)


class Findings(NamedTuple):
    """Of a search at one size. `informative` is whether any side was other than 0."""

    comparisons: list[Comparison]
    explored: list[Comparison]
    informative: bool
    notes: list[str]
    curve: Curve | None = None

    @property
    def counterexample(self) -> Comparison | None:
        return next((each for each in self.comparisons if each.verdict == "refuted"), None)


class Searched(NamedTuple):
    """Where a conjecture was tried.

    Attributes:
        ranges: By variable, in words.
        sizes: Each setting of the named axes, in order.
        first_failing: The first of those at which it fails.
        instances: How many were drawn at random.
        met: How many of those met the assumption, if there is one.
        steered: How many more were moved until they met it.
    """

    ranges: Mapping[str, str]
    sizes: Sequence[Mapping[str, int]]
    first_failing: Mapping[str, int] | None
    instances: int
    met: int | None
    steered: int


class Proof(NamedTuple):
    """What was proved in exact arithmetic, and at which sizes."""

    statement: str
    sizes: Sequence[Mapping[str, int]]


def describe_sizes(sizes: Sequence[Mapping[str, int]]) -> str:
    """Such as "d = 1 to 12", or "(n, d) = (1, 1), (2, 5)"."""
    axes, values = list(sizes[0]), [tuple(each.values()) for each in sizes]
    if len(axes) == 1:
        numbers = [value for (value,) in values]
        is_run = len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1))
        listed = f"{numbers[0]} to {numbers[-1]}" if is_run else ", ".join(map(str, numbers))
        return f"{axes[0]} = {listed}"
    return f"({', '.join(axes)}) = {', '.join(map(str, values))}" if axes else "the declared shapes"


@dataclasses.dataclass(frozen=True)
class Result:
    """A claim with the comparisons that were made of it.

    Attributes:
        comparisons: Those that decide the verdict.
        explored: The random instances of a search. They nominate counterexamples, and never refute.
        relaxed: The assumption that was dropped on purpose, and the comparison without it.
        notes: What the search did.
        error: What the claim raised, if anything.
        partial: Whether only the user's data or a saved instance was tried.
        curve: Computes the lines of the claim's figure.
        doubts: Why a search that found nothing has shown nothing.
    """

    claim: Statement
    comparisons: Sequence[Comparison] = ()
    explored: Sequence[Comparison] = ()
    relaxed: tuple[str, Comparison] | None = None
    notes: Sequence[str] = ()
    error: str | None = None
    partial: bool = False
    curve: Callable[[], Curve] | None = None
    searched: Searched | None = None
    doubts: Sequence[str] = ()
    proof: Proof | None = None

    @property
    def name(self) -> str:
        return self.claim.name

    @property
    def verdict(self) -> Verdict:
        """The worst verdict of any comparison."""
        if self.error:
            return "error"
        # A search is drawn to the noisiest instances, so its sharpness is that of its random ones.
        found = {each.verdict for each in self.comparisons if not (self.explored and each.blunt)}
        unclear = sum(each.verdict == "inconclusive" for each in self.explored)
        if self.doubts or 2 * unclear > len(self.explored):
            found.add("inconclusive")
        order: tuple[Verdict, ...] = ("refuted", "inconclusive", "approximate", "holds")
        return next((verdict for verdict in order if verdict in found), "inconclusive")

    @property
    def surprise(self) -> bool:
        """Whether the claim raised, or the numbers contradict what was expected.

        Too little evidence contradicts nothing, and a false claim may hold on particular data.
        """
        if self.partial and self.verdict in ("holds", "approximate"):
            return False
        return self.verdict not in (self.claim.expected, "inconclusive")

    @property
    def counterexample(self) -> Comparison | None:
        """The first of the refuting comparisons with the fewest numbers in their instance."""
        refuting = [each for each in self.comparisons if each.verdict == "refuted"]
        return min(refuting, key=lambda each: each.instance.size, default=None)

    @property
    def could_miss(self) -> Missed | None:
        """None once the claim is refuted, or if nothing was compared."""
        tried = [*self.comparisons, *self.explored]
        room = np.array([max(each.violation, 0) + each.uncertainty for each in tried])
        finite = np.isfinite(room)
        if self.verdict == "refuted" or not finite.any():
            return None
        room, sizes = room[finite], np.array([each.size for each in tried])[finite]
        return Missed(
            float(np.median(room / sizes)), float(room.max()), float(sizes[room.argmax()])
        )
