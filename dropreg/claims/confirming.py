"""Judging one instance of an exact conjecture in high precision."""

import dataclasses
import math
import sys
from functools import partial

import numpy as np
from flint import arb

from dropreg.claims import verdicts
from dropreg.claims.arithmetic import intervals
from dropreg.claims.instances import Instance
from dropreg.claims.trials import Points, Trial
from dropreg.claims.verdicts import Comparison

# A violation above this share of the larger side is not passed over in silence.
SLIGHT = 1e-12
# An approximation of the library's counts as exact if it is at least this accurate.
_AS_GOOD_AS_EXACT = 1e-6


def _floats(
    trial: Trial, sides: np.ndarray, met: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, bool]:
    """The sides, their gap and its radius; and the share by which they surely fail."""

    def share(left: arb, right: arb) -> float:
        excess = verdicts.violation(left, trial.relation, right)
        if not excess > 0:
            return -math.inf
        if not excess.is_finite():
            return math.inf
        # Taken here, as the sides may lie beyond the range of float64.
        size = abs(left.mid()).max(abs(right.mid()))
        return float((excess.lower() - trial.atol) / size) - trial.rtol

    gaps, shares = sides[0] - sides[1], np.array([*map(share, *sides)])
    left, right = intervals.midpoints(sides)
    return left, right, intervals.midpoints(gaps), intervals.radii(gaps), shares, bool(met)


def _inputs(trial: Trial, point: Points) -> list[tuple[np.ndarray, np.ndarray]]:
    arrays = {name: np.asarray(point[name][0]) for name in sorted(point)}
    return [(values, trial.variables[name].errors(values)) for name, values in arrays.items()]


def _fails_beside(trial: Trial, point: Points) -> bool:
    """Whether it surely fails with its zeros moved into their ranges, so that none is a divisor."""
    leanings = [
        (point[name][0] == 0) * (1 if each.high > 0 else -1 if each.low < 0 else 0)
        for name, each in sorted(trial.variables.items())
    ]
    try:
        (*_, certain, met), sure = intervals.enclose(
            trial.traced(point).jaxpr,
            _inputs(trial, point),
            partial(_floats, trial),
            True,
            leanings,
        )
    except intervals.NotRigorous:
        return False
    return bool(sure and met and certain.max() > verdicts.RELATIVE_ROUNDING)


@np.errstate(all="ignore")
def confirm(
    trial: Trial, source: str, point: Points, steady: bool, rigorous: bool = False
) -> Comparison | None:
    """None if the instance turns out not to meet the assumption, or a side to be undefined.

    Args:
        steady: Whether float64 showed a violation that nudging the arguments did not change.
        rigorous: Give None too if a step rests on a guess, such as that two numbers are tied. That
            is the standard for overruling float64 where it saw nothing wrong.
    """
    arrays = {name: np.asarray(point[name][0]) for name in sorted(point)}
    traced, finish, inputs = trial.traced(point), partial(_floats, trial), _inputs(trial, point)
    try:
        found, sure = intervals.enclose(traced.jaxpr, inputs, finish, rigorous)
    except intervals.NotRigorous:
        return None
    if not sure and not rigorous and not traced.accuracy:
        found, sure = intervals.enclose(traced.sealed, inputs, finish)
    left, right, gap, radius, certain, met = found
    if not met or (rigorous and not sure):
        return None
    size = np.maximum(np.abs(left), np.abs(right))
    allowance = trial.atol + trial.rtol * np.nan_to_num(size)
    violation = (gap if trial.relation == "≤" else np.abs(gap)) - allowance
    # An infinity may come of a division by 0, or of an overflow, unless all was rigorous.
    infinite = certain == math.inf
    certain = np.where(sure & (rigorous | ~infinite), certain, -math.inf)
    stated = traced.accuracy if traced.accuracy <= _AS_GOOD_AS_EXACT else 0
    hidden = violation - SLIGHT > max(stated, verdicts.RELATIVE_ROUNDING) * size
    doubtful = (certain > SLIGHT) | (steady & hidden) | infinite
    nearest = np.nan_to_num((violation - radius) / (size + 1e-300), nan=-math.inf)
    at = (certain if certain.max() > SLIGHT else doubtful if doubtful.any() else nearest).argmax()
    if infinite[at] and not rigorous and (again := confirm(trial, source, point, steady, True)):
        return again
    # An error that is not known covers the violation, so that this cannot refute.
    is_known = sure and math.isfinite(radius[at]) and size[at] >= sys.float_info.min
    comparison = Comparison(
        Instance(source, arrays),
        float(left[at]),
        trial.relation,
        float(right[at]),
        allowance=float(allowance[at]),
        jitter=float(radius[at] if is_known else abs(gap[at])),
        floor=0.0,
        excused=bool(doubtful[at]),
        link=int(traced.links[at]),
    )
    if certain[at] == math.inf or (infinite[at] and _fails_beside(trial, point)):
        return dataclasses.replace(comparison, unbounded=True)
    return comparison if doubtful[at] or math.isfinite(left[at] + right[at]) else None
