"""The minimiser of a smooth function, for use in conjectures."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from dropreg.core.numerics import accurate_to

_STARTS, _MOST_STEPS = 4, 100
# Of the last Newton step beside the point, and of a curvature that counts as 0 beside the largest.
_TOLERANCE, _FLAT = 1e-9, 1e-11


def _newton(function: Callable[[Array], Array], point: Array) -> tuple[Array, Array]:
    """A step that descends whatever the curvature, and whether the point is a local minimum."""
    slope = jax.grad(function)(point)
    curvatures, axes = jnp.linalg.eigh(jax.lax.stop_gradient(jax.hessian(function)(point)))
    largest = jnp.abs(curvatures).max()
    # A direction without curvature, as under a symmetry, must have no slope either.
    step = -axes @ (
        axes.T @ slope / jnp.maximum(jnp.abs(curvatures), 1e-4 * _TOLERANCE**0.5 * largest + 1e-300)
    )
    is_still = jnp.abs(step).max() <= _TOLERANCE * (1 + jnp.abs(point).max())
    return step, is_still & (curvatures[0] >= -_FLAT * largest)


def _descend(function: Callable[[Array], Array], start: Array) -> tuple[Array, Array]:
    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        point, _, count = state
        step, is_optimal = _newton(function, point)
        tries = point[None] + (0.25 ** jnp.arange(16.0))[:, None] * step[None]
        values, now = jax.vmap(function)(tries), function(point)
        # Near the optimum, rounding hides the fall in the value.
        falls = values <= now + 1e-14 * jnp.abs(now)
        return (
            jnp.where(falls.any() & ~is_optimal, tries[falls.argmax()], point),
            is_optimal,
            count + 1,
        )

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return ~state[1] & (state[2] < _MOST_STEPS)

    return jax.lax.while_loop(unfinished, advance, (start, jnp.array(False), jnp.array(0)))[:2]


@partial(jax.jit, static_argnums=0)
def _minimiser(closed: Callable[..., Array], start: Array, *constants: Array) -> Array:
    def still(point: Array) -> Array:
        return closed(point, *jax.lax.stop_gradient(constants))

    shifts = (
        np.random.default_rng(0).normal(size=(_STARTS, len(start)))
        * np.arange(_STARTS)[:, None]
        / 2
    )
    with accurate_to(1e-7):
        starts = jax.lax.stop_gradient(start)[None] + shifts.astype(start.dtype)
        points, are_optimal = jax.vmap(partial(_descend, still))(starts)
        values = jnp.nan_to_num(jax.vmap(still)(points), nan=jnp.inf)
        slack = 1e-12 * (jnp.abs(values.min()) + 1e-300)
        is_best = are_optimal & (values <= values.min() + slack)
        point = points[is_best.argmax()]
        # One more step gives the point its derivative in whatever the function closes over.
        point += _newton(lambda point: closed(point, *constants), point)[0]
        return jnp.where(is_best.any(), point, jnp.nan)


def minimiser(function: Callable[[Any], Array], start: Any) -> Any:
    """The point at which a smooth function is least, by Newton's method from around `start`.

    Its optimality is checked: no slope is left, no curvature is negative, and no other start went
    lower. If that fails the result is NaN, so it refutes nothing. Only for a convex function does
    this show that the minimum is global.

    >>> with jax.enable_x64(True):
    ...     print(minimiser(lambda w: jnp.sum((w - 2) ** 2 + w**2), jnp.zeros(2)))
    [1. 1.]
    """
    flat, unflatten = ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf, float), start))
    jaxpr = jax.make_jaxpr(lambda point: jnp.reshape(function(unflatten(point)), ()))(flat)

    def closed(point: Array, *constants: Array) -> Array:
        return jax.core.eval_jaxpr(jaxpr.jaxpr, constants, point)[0]

    return unflatten(_minimiser(closed, flat, *jaxpr.consts))
