"""The minimiser of a smooth function, for use in conjectures."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from dropreg.claims.arithmetic.intervals import anywhere_within
from dropreg.core.numerics import accurate_to

_STARTS, _MOST_STEPS, _RUNGS = 4, 100, 16
# Of the last Newton step beside the point, and of a curvature that counts as 0 beside the largest.
_TOLERANCE, _FLAT = 1e-9, 1e-11
_LEAST_CURVATURE, _NEGLIGIBLE = 3e-9, 1e-14
# The shares by which two minima's values may differ, and their places must, to be a symmetry.
_TIE, _APART = 1e-13, 0.1
# In Newton steps. The minimum of a sixth power is five away, and that of a fourth three.
_LENGTHS = np.r_[5, 3, 0.25 ** np.arange(16)]


class _Newton(NamedTuple):
    """A step that descends whatever the curvature. `floor` is what rounding adds to the value."""

    step: Array
    is_optimal: Array
    axes: Array
    are_flat: Array
    floor: Array


def _newton(function: Callable[[Array], Array], point: Array) -> _Newton:
    hessian = jax.lax.stop_gradient(jax.hessian(function)(point))
    # In units that give each coordinate a curvature of 1, so that a stiff one hides no other.
    own = jnp.abs(jnp.diag(hessian))
    units = jnp.where(own > 0, own, 1) ** -0.5
    curvatures, axes = jnp.linalg.eigh(units[:, None] * hessian * units[None])
    axes, largest = units[:, None] * axes, jnp.abs(curvatures).max()
    # A direction without curvature, as under a symmetry, must have no slope either.
    least = _LEAST_CURVATURE * largest + 1e-300
    step = -axes @ (axes.T @ jax.grad(function)(point) / jnp.maximum(jnp.abs(curvatures), least))
    is_still = jnp.abs(step).max() <= _TOLERANCE * (1 + jnp.abs(point).max())
    is_optimal = is_still & (curvatures[0] >= -_FLAT * largest)
    floor = own.sum() * (_NEGLIGIBLE * (1 + jnp.abs(point).max())) ** 2
    return _Newton(step, is_optimal, axes, jnp.abs(curvatures) <= least, floor)


def _descend(function: Callable[[Array], Array], start: Array) -> tuple[Array, Array, Array]:
    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        point, _, _, before, count, _ = state
        step, is_optimal, *_, floor = _newton(function, point)
        # Towards a flat minimum the steps shrink slowly, and a short one leaves a long way.
        length = jnp.abs(step).max()
        is_done = is_optimal & ((length <= _NEGLIGIBLE) | (length >= before))
        tries = point[None] + _LENGTHS[:, None].astype(step.dtype) * step[None]
        values, now = jax.vmap(function)(tries), function(point)
        # Near the optimum, rounding hides the fall in the value.
        falls = values <= now + 1e-14 * jnp.abs(now)
        falls &= (_LENGTHS <= 1) | (values < jnp.roll(values, -1) - 1e-14 * jnp.abs(now))
        point = jnp.where(falls.any() & ~is_done, tries[falls.argmax()], point)
        return point, is_optimal, is_done, length, count + 1, floor

    def unfinished(state: tuple[Array, ...]) -> Array:
        return ~state[2] & (state[4] < _MOST_STEPS)

    no, far = jnp.array(False), jnp.array(jnp.inf, start.dtype)
    state: tuple[Array, ...] = start, no, no, far, jnp.array(0), far
    point, is_optimal, *_, floor = jax.lax.while_loop(unfinished, advance, state)
    return point, is_optimal, floor


def _errors(function: Callable[[Array], Array], point: Array, axes: Array) -> Array:
    """For each axis and coordinate, how far the slope must be followed before it turns up."""
    size = jnp.abs(point).max()
    radii = jnp.geomspace(_NEGLIGIBLE * size + 1e-30, 0.01 * (1 + size), _RUNGS, dtype=point.dtype)

    def along(axis: Array) -> Array:
        def rises(radius: Array) -> Array:
            return radius * jax.jvp(function, (point + radius * axis,), (axis,))[1] > 0

        brackets = jax.vmap(rises)(jnp.r_[radii, -radii]).reshape(2, -1).all(0)
        # Rounding can fake a bracket, so all wider ones must hold too.
        radius = jnp.where(radii > jnp.where(brackets, 0, radii).max(), radii, jnp.inf).min()
        return jnp.where(axis == 0, 0, radius * jnp.abs(axis))

    return jax.vmap(along)(axes.T / jnp.abs(axes).max(0)[:, None])


@partial(jax.jit, static_argnums=0)
def _minimiser(
    closed: Callable[..., Array], start: Array, *constants: Array
) -> tuple[Array, Array]:
    def still(point: Array) -> Array:
        return closed(point, *jax.lax.stop_gradient(constants))

    shifts = (
        np.random.default_rng(0).normal(size=(_STARTS, len(start)))
        * np.arange(_STARTS)[:, None]
        / 2
    )
    with accurate_to(1e-7):
        starts = jax.lax.stop_gradient(start)[None] + shifts.astype(start.dtype)
        points, are_optimal, floors = jax.vmap(partial(_descend, still))(starts)
        values = jnp.nan_to_num(jax.vmap(still)(points), nan=jnp.inf)
        # Were rounding to choose among equal minima, a nudge would move the result far.
        slack = _TIE * jnp.abs(values.min()) + floors[values.argmin()]
        is_best = are_optimal & (values <= values.min() + slack)
        point = points[is_best.argmax()]
        # One more step gives the point its derivative in whatever the function closes over.
        last = _newton(lambda point: closed(point, *constants), point)
        # If another start ended elsewhere and as low, with nothing lower between them, there is a
        # symmetry, and to move along it is no error.
        is_apart = jnp.abs(points - point[None]).max(1) > _APART * (1 + jnp.abs(point).max())
        no_dip = jax.vmap(still)((points + point[None]) / 2) >= values.min() - slack
        is_free = last.are_flat & (is_best & is_apart & no_dip).any()
        error = 10 * jnp.where(is_free[:, None], 0, _errors(still, point, last.axes)).sum(0)
        return jnp.where(is_best.any(), point + last.step, jnp.nan), error + 100 * jnp.abs(
            last.step
        )


def minimiser[Point](function: Callable[[Point], Array], start: Point) -> Point:
    """The point at which a smooth function is least, by Newton's method from around `start`.

    Its optimality is checked: no slope is left, no curvature is negative, and no other start went
    lower. If that fails the result is NaN, so it refutes nothing. Nor does the error that is left,
    which is measured. Only for a convex function is the minimum sure to be global.

    Args:
        function: From a pytree like `start` to a scalar.
        start: An array, or a pytree of them.

    Returns:
        The minimiser, with the structure of `start`.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from dropreg.claims import minimiser
        >>> with jax.enable_x64(True):
        ...     print(minimiser(lambda w: jnp.sum((w - 2) ** 2 + w**2), jnp.zeros(2)))
        [1. 1.]
    """
    flat, unflatten = ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf, float), start))
    jaxpr = jax.make_jaxpr(lambda point: jnp.reshape(function(unflatten(point)), ()))(flat)

    def closed(point: Array, *constants: Array) -> Array:
        return jax.core.eval_jaxpr(jaxpr, constants, point)[0]

    point, error = _minimiser(closed, flat, *jaxpr.consts)
    return unflatten(point + anywhere_within(jax.lax.stop_gradient(error)))
