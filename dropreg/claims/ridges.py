"""Climbing an inequality's ratio along a ridge that is too narrow for random changes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from dropreg.claims.ascent import NO_GRADIENT
from dropreg.claims.space import SearchSpace
from dropreg.claims.trials import Points, Trial, take

_STEPS = 60
# Each step is tried at these lengths, with these shares of the largest curvature added to all.
_LENGTHS, _DAMPINGS = 2.0 ** np.arange(-5, 3), np.geomspace(1e-17, 1e-3, 8)


@partial(jax.jit, static_argnums=0)
def _derivatives(trial: Trial, moving: Points, fixed: Points) -> tuple[Array, Array, Array]:
    """The slopes and Hessians of both sides, each as a share of its side."""
    flat, unflatten = ravel_pytree(moving)

    def sides(flat: Array) -> Array:
        left, right = both = trial.sides(unflatten(flat) | fixed, None)
        both = both[:, jnp.where((left > 0) & (right > 0), left / right, 0).argmax()]
        return both / jax.lax.stop_gradient(both)

    hessians, slopes = jax.jacfwd(lambda flat: (jax.jacrev(sides)(flat),) * 2, has_aux=True)(flat)
    return flat, slopes, hessians


def _steps(slope: np.ndarray, metric: np.ndarray, free: np.ndarray) -> np.ndarray:
    curvatures, axes = np.linalg.eigh(metric * free * free[:, None])
    damped = np.abs(curvatures) + _DAMPINGS[:, None] * (np.abs(curvatures).max() + slope @ slope)
    steps = ((slope * free) @ axes / damped) @ axes.T * free
    return np.nan_to_num(_LENGTHS[:, None, None] * steps).reshape(-1, len(slope))


@np.errstate(all="ignore")
def ratios(space: SearchSpace, points: Points) -> np.ndarray:
    """In float64; 0 for an instance that is not allowed, or has a side that is not positive."""
    left, right = space.trial.evaluate(space.rng, points)
    usable = (left > 0) & (right > 0) & np.isfinite(left / right) & space.allows(points)[:, None]
    return np.where(usable, left / right, 0).max(1)


@np.errstate(all="ignore")
def climb(space: SearchSpace, point: Points) -> Points:
    """Steps up log(left/right) in units of the sides' curvature, so conditioning is no obstacle."""
    variables = space.trial.variables
    names = sorted(name for name in point if variables[name].continuous)
    sizes = [point[name].size for name in names]
    ends = [(-np.inf, np.inf) if (v := variables[n]).error else (v.low, v.high) for n in names]
    (record,) = ratios(space, point)
    for _ in range(_STEPS * bool(names)):
        fixed = take(point, 0)
        moving = {name: fixed.pop(name) for name in names}
        try:
            flat, slopes, hessians = jax.device_get(_derivatives(space.trial, moving, fixed))
        except NO_GRADIENT:
            break
        if not np.isfinite(slopes).all():
            break
        slope, (curvatures, axes) = slopes[0] - slopes[1], np.linalg.eigh(np.nan_to_num(hessians))
        metric = (axes * np.abs(curvatures)[:, None] @ axes.mT).sum(0)
        low, high = np.repeat(ends, sizes, 0).T
        inside = (low < flat) & (flat < high)
        tries = flat + np.vstack([_steps(slope, metric, free) for free in (inside, inside | True)])
        # Clipping would leave the ridge, which often runs through 0, so they are also scaled back.
        beyond = np.nan_to_num(np.fmax(tries / low, tries / high), posinf=1).max(1, initial=1)
        tries = np.vstack([tries, tries / beyond[:, None]])
        parts = zip(names, np.split(tries, np.cumsum(sizes)[:-1], 1), strict=True)
        points = take(point, np.zeros(len(tries), int))
        points = space.project(points | {n: part.reshape(points[n].shape) for n, part in parts})
        found = ratios(space, points)
        if not found.max() > record:
            break
        point, record = take(points, [found.argmax()]), found.max()
    return point
