"""The best constant of an inequality."""

import warnings
from typing import NamedTuple

import numpy as np

from dropreg.claims import ridges
from dropreg.claims.confirming import confirm
from dropreg.claims.conjectures import Conjecture
from dropreg.claims.exact_search import ExactSearch
from dropreg.claims.instances import Instance
from dropreg.claims.precision import float64_device, in_float64
from dropreg.claims.space import SearchSpace
from dropreg.claims.sweep import Sweep
from dropreg.claims.trials import SMALLEST, Points, as_points, count, join, take
from dropreg.claims.variables import Sizes
from dropreg.claims.verdicts import Comparison, Findings
from dropreg.core.checks import check_count

_INSTANCES, _FINALISTS, _POLISHING = 512, 4, 12
# Polishing is repeated, so many times at most, until it gains less than this share.
_POLISHES, _SETTLED = 6, 1e-4
_BLIND = 0.01


class Constant(NamedTuple):
    """The largest ratio of the sides that was found, which the true one can only exceed.

    Attributes:
        on_right: The least C for which left ≤ C·right was seen to hold.
        instance: Where it is attained.
        sizes: Those of that instance.
        converged: False if the ratio was still rising when the search ended, or if rounding error
            could have hidden a rise.
    """

    on_right: float
    instance: Instance
    sizes: Sizes
    converged: bool

    @property
    def on_left(self) -> float:
        """The greatest c for which c·left ≤ right was seen to hold."""
        return 1 / self.on_right


def _ratio(found: Comparison) -> float:
    """The least that the sides' errors allow."""
    if not np.isfinite(found.violation):
        return np.inf if found.unbounded else -np.inf
    left, right = found.left - found.jitter, found.right
    return -np.inf if left <= 0 else left / right if right > 0 else np.inf


def best_constant(conjecture: Conjecture, *, seed: int = 0) -> Constant:
    r"""Searches for the largest left/right, over the inequality's ranges, sizes and assumption.

    .. math::
        C = \sup \frac{\text{left}}{\text{right}}

    The sides must be exact, and the right one must not be negative. It warns if the search did not
    converge.

    Args:
        conjecture: From `inequality`.
        seed: Sets the random instances.

    Returns:
        A `Constant`. A search can miss a worse instance, so the true C is at least this one.

    Example:
        >>> from dropreg import claims
        >>> from dropreg.claims import best_constant
        >>> @claims.inequality(a=claims.Real(3))
        ... def norms(a):
        ...     return abs(a).sum() ** 2, a @ a
        >>> round(best_constant(norms).on_right, 6)
        3.0
    """
    if (
        not isinstance(conjecture, Conjecture)
        or conjecture.relation != "≤"
        or conjecture.trial.sampled
    ):
        raise TypeError("best_constant takes a conjecture from inequality, which does not sample")
    trial = conjecture.trial
    space = SearchSpace(trial, np.random.default_rng(check_count("seed", seed, minimum=0)))
    sweep = Sweep(conjecture, space, conjecture.sizes)

    def best(search: ExactSearch, *parts: Points) -> list[Comparison]:
        if not count(points := join(*parts)):
            return []
        points = search.evolve(points)
        measured = search.measure(points, 4)
        rows = np.r_[measured.ranking()[:_FINALISTS], np.flatnonzero(measured.left == np.inf)[:2]]
        found = [confirm(trial, "best", take(points, [row]), False) for row in rows]
        return [max(filter(None, found), key=_ratio)] if any(found) else []

    def at(sizes: Sizes) -> Findings:
        ordinary, search = space.draw(_INSTANCES, sizes), ExactSearch(space, 2)
        if count(ordinary) and (search.measure(ordinary).right < -1e-9).any():
            raise ValueError("the right side is negative on some instances, so no factor scales it")
        return Findings(best(search, ordinary, space.draw(_INSTANCES, sizes, True)), [], True, [])

    def is_blind(leader: Comparison) -> bool:
        """Whether rounding, which steers the search, is as large here as a fair gain."""
        measured = ExactSearch(space).measure(as_points(leader.instance))
        seen, true = np.r_[measured.left, measured.right], np.array([leader.left, leader.right])
        is_clear = true.min() > SMALLEST and np.allclose(seen, true, _BLIND, 0)
        return _ratio(leader) < np.inf and not is_clear

    def polish(leader: Comparison) -> tuple[Comparison, bool]:
        """With whether it settled. Random changes cross jumps, and the ascent follows a ridge."""
        for attempt in range(_POLISHES):
            before, search = _ratio(leader), ExactSearch(space, 2 if attempt else _POLISHING)
            leader = max([leader, *best(search, as_points(leader.instance))], key=_ratio)
            peak = confirm(trial, "best", ridges.climb(space, as_points(leader.instance)), False)
            leader = max(leader, peak or leader, key=_ratio)
            if _ratio(leader) <= (1 + _SETTLED) * before:
                return leader, not is_blind(leader)
        return leader, False

    converged = True
    with in_float64(float64_device()):
        for place in sweep.places():
            sweep.visit(place, at)
        sweep.raise_if_undefined()
        found = [(each, at) for at, part in sweep.findings.items() for each in part.comparisons]
        if not found or not (highest := max(_ratio(each) for each, _ in found)) > 0:
            raise ValueError("the left side was positive on no instance that meets the assumption")
        # The smallest size that comes near the best is the likeliest to attain it.
        leaders = [next(p for p in found if _ratio(p[0]) >= share * highest) for share in (0.99, 1)]
        for leader, place in {id(pair[0]): pair for pair in leaders}.values():
            polished, settled = polish(leader)
            found.append((polished, place))
            converged &= settled
    highest = max(_ratio(each) for each, _ in found)
    winner, place = min(
        (p for p in found if _ratio(p[0]) >= (1 - 1e-9) * highest), key=lambda p: p[1]
    )
    if not converged:
        warnings.warn(
            f"the ratio had not settled at {highest:.6g}, so the best constant may be far larger",
            stacklevel=2,
        )
    return Constant(_ratio(winner), winner.instance, sweep.sizes[place], converged)
