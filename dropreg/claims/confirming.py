"""Judging one instance of an exact conjecture in high precision."""

import math
from typing import Any

import numpy as np

from dropreg.claims import verdicts
from dropreg.claims.arithmetic import intervals
from dropreg.claims.instances import Instance
from dropreg.claims.trials import Points, Trial
from dropreg.claims.verdicts import Comparison

# A violation above this share of the larger side is not passed over in silence.
SLIGHT = 1e-12
# An approximation of the library's counts as exact if it is at least this accurate.
_AS_GOOD_AS_EXACT = 1e-6


def _floats(sides: np.ndarray, met: np.ndarray) -> tuple[Any, ...]:
    gaps = sides[0] - sides[1]
    return *intervals.midpoints(sides), intervals.midpoints(gaps), intervals.radii(gaps), bool(met)


@np.errstate(all="ignore")
def confirm(trial: Trial, source: str, point: Points, steady: bool) -> Comparison | None:
    """None if the instance turns out not to meet the assumption, or a side to be undefined.

    Args:
        steady: Whether float64 showed a violation that nudging the arguments did not change.
    """
    arrays = {name: np.asarray(point[name][0]) for name in sorted(point)}
    traced = trial.traced(point)
    inputs = [
        (values, trial.variables[name].error * np.abs(values).max())
        for name, values in arrays.items()
    ]
    (left, right, gap, radius, met), sure = intervals.enclose(traced.jaxpr, inputs, _floats)
    if not sure and not traced.accuracy:
        (left, right, gap, radius, met), sure = intervals.enclose(traced.sealed, inputs, _floats)
    size = np.maximum(np.abs(left), np.abs(right))
    allowance = trial.atol + trial.rtol * size
    violation = (gap if trial.relation == "≤" else np.abs(gap)) - allowance
    if not met or not np.isfinite(left + right).any():
        return None

    def share(excess: np.ndarray) -> np.ndarray:
        return np.nan_to_num(excess / (size + 1e-300), nan=-math.inf)

    certain = share(violation - radius) if sure else np.full(size.shape, -math.inf)
    stated = traced.accuracy if traced.accuracy <= _AS_GOOD_AS_EXACT else 0
    hidden = share(violation - SLIGHT) > max(stated, verdicts.RELATIVE_ROUNDING)
    doubtful = (certain > SLIGHT) | (steady & hidden)
    at = certain.argmax() if certain.max() > SLIGHT or not doubtful.any() else doubtful.argmax()
    # An error that is not known covers the violation, so that this cannot refute.
    error = radius[at] if sure and math.isfinite(radius[at]) else abs(gap[at])
    return (
        Comparison(
            Instance(source, arrays),
            float(left[at]),
            trial.relation,
            float(right[at]),
            allowance=float(allowance[at]),
            jitter=float(error),
            floor=0.0,
            excused=bool(doubtful[at]),
            link=int(traced.links[at]),
        )
        if math.isfinite(left[at] + right[at])
        else None
    )
