"""Gradient ascent on a conjecture's violation, from many starts at once."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from dropreg.claims.space import SearchSpace
from dropreg.claims.trials import Points, Trial, count, key_data
from dropreg.claims.verdicts import violation

STARTS, STEPS = 32, 150
# The first step moves each number by about this share of its range, and the last by far less.
_RATES = np.geomspace(0.05, 0.0005, STEPS)
_ADAM = optax.scale_by_adam(b2=0.9, eps=1e-30)
# What JAX raises for a function that it cannot differentiate.
NO_GRADIENT = ValueError, TypeError, NotImplementedError


@partial(jax.jit, static_argnums=0)
def _step(
    trial: Trial,
    moving: dict[str, Array],
    fixed: dict[str, Array],
    state: optax.OptState,
    floor: Array,
    words: Array,
    rate: Array,
) -> tuple[dict[str, Array], optax.OptState, Array]:
    def score(
        moving: dict[str, Array],
        fixed: dict[str, Array],
        relative: Array,
        floor: Array,
        words: Array,
    ) -> Array:
        left, right = jax.vmap(trial.sides, (None, 0))(moving | fixed, words).mean(0)
        size = jnp.where(relative, jnp.abs(left) + jnp.abs(right) + floor, 1)
        gain = (violation(left, trial.relation, right) / size).max()
        if (assumption := trial.assumption) is None:
            return gain
        return jnp.where(assumption(moving | fixed), gain, -assumption.distance(moving | fixed))

    # The plain violation tends to stall where both sides vanish, and the relative one where a side
    # is 0, so half of the starts climb each.
    relative = jnp.arange(len(floor)) % 2 == 0
    scores, slopes = jax.vmap(jax.value_and_grad(score))(moving, fixed, relative, floor, words)
    slopes = jax.tree.map(lambda slope: jnp.where(jnp.isfinite(slope), slope, 0), slopes)
    with jax.numpy_dtype_promotion("standard"):  # which optax needs, whatever the user has set
        directions, state = _ADAM.update(slopes, state)
    moved = {}
    for name, values in moving.items():
        low, high = trial.variables[name].low, trial.variables[name].high
        step = rate * (high - low) * jnp.nan_to_num(directions[name])
        moved[name] = values + step
    return moved, state, scores


def ascend(space: SearchSpace, starts: Points, noise: np.ndarray, repeats: int) -> Points:
    """Each start's best allowed point, or its last under sampling.

    Args:
        noise: The deviation of one sample at each start.
        repeats: Samples behind each gradient.
    """
    trial = space.trial
    fixed = {
        name: starts[name]
        for name, each in trial.variables.items()
        if name not in space.free
        or not (each.smooth_under_sampling if trial.sampled else each.continuous)
    }
    moving: Points = {name: values for name, values in starts.items() if name not in fixed}
    zeros = jax.tree.map(np.zeros_like, moving)
    state = optax.ScaleByAdamState(np.zeros((), np.int32), zeros, zeros)
    best = {name: values.copy() for name, values in starts.items()}
    record = np.full(count(starts), -np.inf)
    floor = np.nan_to_num(noise) + max(trial.atol, 1e-9)
    for rate in _RATES:
        words = key_data(space.rng, count(starts), repeats)
        moved, state, scores = jax.device_get(
            _step(trial, moving, fixed, state, floor, words, rate)
        )
        scores = np.where(np.isfinite(scores) & space.allows(moving | fixed), scores, -np.inf)
        better = np.isfinite(scores) if trial.sampled else scores > record
        for name, values in moving.items():
            best[name][better] = values[better]
        moving = {name: trial.variables[name].project(values) for name, values in moved.items()}
        record = np.where(better, scores, record)
    return best


def excuse(error: Exception) -> str:
    reason = str(error).partition("\n")[0]
    return f"There was no gradient ascent, as differentiating failed: {reason}"
