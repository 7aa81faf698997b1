"""L-BFGS for many problems side by side, with an L1 term that gives exact zeros.

Each step stays in one orthant, where that term is linear. See theory/solving.md.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

MAX_STEPS = 3000
_MEMORY = 8


class _Point(NamedTuple):
    """`value` includes the L1 term and `gradient` does not. All have a row for each problem."""

    weights: Array
    value: Array
    gradient: Array
    metrics: Array


class Solution(NamedTuple):
    """`metrics` is (steps, problems, metrics), and each problem took its first `steps` of them."""

    weights: Array
    converged: Array
    steps: Array
    metrics: Array


def _dot(first: Array, second: Array) -> Array:
    return (first * second).sum(-1)


def _steepest(point: _Point, l1: Array) -> Array:
    """The smallest subgradient, which is 0 at the optimum."""
    at_zero = point.gradient - point.gradient.clip(-l1, l1)
    return jnp.where(point.weights == 0, at_zero, point.gradient + l1 * jnp.sign(point.weights))


def _newton_step(slope: Array, free: Array, history: list[Array], scale: Array) -> Array:
    """Among the `free` weights, from past moves and changes in the gradient, the newest first."""
    moves, bends = (each * free[None] for each in history)
    products, sizes = _dot(moves, bends), _dot(bends, bends * scale[None])
    usable = products > 1e-6 * jnp.sqrt(sizes * _dot(moves, moves / scale[None])) + 1e-30
    inverses = jnp.where(usable, 1 / products, 0)

    def back(vector: Array, pair: tuple[Array, ...]) -> tuple[Array, Array]:
        move, bend, inverse = pair
        share = inverse * _dot(move, vector)
        return vector - share[:, None] * bend, share

    def forth(vector: Array, pair: tuple[Array, ...]) -> tuple[Array, None]:
        move, bend, inverse, share = pair
        return vector + (share - inverse * _dot(bend, vector))[:, None] * move, None

    vector, shares = jax.lax.scan(back, slope, (moves, bends, inverses))
    vector *= scale * jnp.where(usable[0], products[0] / sizes[0], 1)[:, None]
    return -jax.lax.scan(forth, vector, (moves, bends, inverses, shares), reverse=True)[0]


def minimise(
    smooth: Callable[[Array], tuple[Array, Array]],
    start: Array,
    l1: Array,
    curvature: Array,
    tolerance: Array,
) -> Solution:
    """Until no entry of the smallest subgradient exceeds its tolerance.

    Args:
        smooth: From weights to each problem's value, and a row of metrics for each.
        start, l1, curvature, tolerance: (problems, weights). The curvature need only be rough.
    """

    def evaluate(weights: Array) -> _Point:
        value, pull_back, metrics = jax.vjp(smooth, weights, has_aux=True)
        (gradient,) = pull_back(jnp.ones_like(value))
        return _Point(weights, value + _dot(l1, jnp.abs(weights)), gradient, metrics)

    def unsolved(point: _Point) -> Array:
        return jnp.isinf(point.value) | (jnp.abs(_steepest(point, l1)) > tolerance).any(1)

    def step(state: tuple) -> tuple:
        count, point, length, history, steps, table = state
        slope, going = _steepest(point, l1), unsolved(point)
        side = jnp.sign(jnp.where(point.weights == 0, -slope, point.weights))
        free = jnp.where(l1 > 0, jnp.abs(side), 1)

        def redirect(turn: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            among = jnp.where(crosses(turn[1]), 0, free)
            return turn[0] + 1, _newton_step(slope * among, among, history, 1 / curvature), turn[1]

        def crosses(direction: Array) -> Array:
            return (l1 > 0) & ((point.weights + direction) * side < 0)

        # If 0 would cut some moves short, the others are found again, so as not to count on them.
        _, direction, first = jax.lax.while_loop(
            lambda turn: turn[0] < 1 + crosses(turn[1]).any().astype(turn[0].dtype),
            redirect,
            (jnp.int32(0), jnp.zeros_like(slope), jnp.zeros_like(slope)),
        )
        direction = jnp.where(crosses(first) & (slope * side > 0), -point.weights, direction)
        moved = point.weights + length[:, None] * direction
        trial = evaluate(jnp.where((l1 > 0) & (moved * side <= 0), 0, moved))
        move, bend = trial.weights - point.weights, trial.gradient - point.gradient
        # Near the optimum rounding hides the fall in value, but the slopes still show it.
        fall, rise = -_dot(slope, move), trial.value - point.value
        level = (rise <= 1e-6 * jnp.abs(point.value) + 1e-7) & (_dot(bend, move) < 1.9 * fall)
        better = going & ((rise < -1e-4 * jnp.abs(fall)) | level)
        # A step that is refused still shows the curvature.
        shown = (jnp.isfinite(trial.value) & (count > 0))[:, None]
        history = [
            jnp.concatenate([jnp.where(shown, new, 0)[None], old[:-1]])
            for new, old in zip((move, bend), history, strict=True)
        ]
        point = jax.tree.map(lambda new, old: jnp.where(better, new.T, old.T).T, trial, point)
        length = jnp.where(better, 1, length / 3)
        steps = jnp.where(going, count + 1, steps)
        return count + 1, point, length, history, steps, table.at[count].set(point.metrics)

    # The first step only evaluates the start, so that the objective is compiled once.
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, start))
    _, point, _, _, steps, table = jax.lax.while_loop(
        lambda state: (state[0] < MAX_STEPS) & unsolved(state[1]).any(),
        step,
        (
            jnp.int32(0),
            blank._replace(weights=start, value=blank.value + jnp.inf),
            blank.value,
            [jnp.zeros((_MEMORY, *start.shape), start.dtype)] * 2,
            jnp.zeros(len(start), jnp.int32),
            jnp.zeros((MAX_STEPS, *blank.metrics.shape), start.dtype),
        ),
    )
    return Solution(point.weights, ~unsolved(point), steps, table)
