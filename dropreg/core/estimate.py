"""Monte-Carlo estimates, and how independent rounds of sampling add up to one."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.core.numerics import safe_sqrt

# A control cancels only this share of what it could. What is left keeps the sampling error, which
# we can measure, above rounding and rare outliers, which we cannot.
CONTROL_STRENGTH = 1 - 2**-7

# (rtol, atol), which ask for stderr ≤ atol + rtol·|mean|.
Tolerance = tuple[Array, Array]


class Estimate(NamedTuple):
    """A sample mean with its error bar; `mean ± 1.96 * stderr` is a 95% interval.

    Attributes:
        mean: The estimate.
        stderr: Its standard error.
        num_samples: The mean number of masks behind it, per example.
        converged: False if a tolerance was asked for and not reached.
    """

    mean: Array
    stderr: Array
    num_samples: Array
    converged: Array

    @staticmethod
    def exact(value: Array) -> "Estimate":
        zero = jnp.zeros_like(value)
        return Estimate(value, zero, zero.astype(jnp.int32), jnp.ones_like(value, bool))


class Round(NamedTuple):
    """One unbiased estimate, its variance, and the squared rounding error that all rounds share."""

    mean: Array
    variance: Array
    rounding: Array


def mean_and_variance(values: Array) -> tuple[Array, Array]:
    """Of the average over the last axis."""
    return values.mean(-1), values.var(-1, ddof=1) / values.shape[-1]


def allocate_runs(deviation: Array, runs_each: int) -> tuple[Array, Array]:
    """How many runs each example gets, and each run's example.

    A quarter are spread evenly, and the rest in proportion to the examples' deviations.
    """
    even = max(runs_each // 4, 1)
    spare = (runs_each - even) * len(deviation)
    # A pilot can miss an example's rare large losses, so no example counts as wholly quiet.
    weight = jnp.where(jnp.isfinite(deviation), deviation, 0)
    weight = jnp.cumsum(weight + 0.1 * weight.mean() + 1e-30)
    ends = jax.lax.cummax(jnp.round(weight / weight[-1] * spare).astype(int))
    counts = even + jnp.diff(jnp.minimum(ends, spare).at[-1].set(spare), prepend=0)
    total = runs_each * len(counts)
    return counts, jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=total)


def average_rounds(
    key: Array,
    draw: Callable[[Array], Round],
    zero: Array,
    rounds: int,
    samples: int,
    tolerance: Tolerance | None = None,
) -> Estimate:
    """Averages independent rounds of so many samples, or stops once it meets the tolerance.

    `zero` has the shape and type of a round's mean.
    """

    def add_round(state: tuple[Array, Round]) -> tuple[Array, Round]:
        count, average = state
        share = 1 / (count + 1).astype(zero.dtype)
        new = draw(jax.random.fold_in(key, count))
        return count + 1, jax.tree.map(lambda old, new: old + share * (new - old), average, new)

    def summarise(count: Array, average: Round) -> Estimate:
        variance = average.variance / count.astype(zero.dtype) + average.rounding
        stderr, converged = safe_sqrt(variance), jnp.array(True)
        if tolerance is not None:
            # A traced tolerance cannot be refused, so a bad one spoils the error bar.
            rtol, atol = (
                jnp.where(part >= 0, part.astype(zero.dtype), jnp.nan) for part in tolerance
            )
            stderr += 0 * (rtol + atol)
            converged = (stderr <= atol + rtol * jnp.abs(average.mean)).all()
        return Estimate(average.mean, stderr, count * samples, converged)

    def unfinished(state: tuple[Array, Round]) -> Array:
        count, estimate = state[0], summarise(*state)
        hopeless = ~jnp.isfinite(estimate.mean).all()
        return (count == 0) | ((count < rounds) & ~estimate.converged & ~hopeless)

    start = jnp.zeros((), jnp.int32), Round(zero, zero, zero)
    if rounds == 1:
        return summarise(*add_round(start))
    if tolerance is None:
        return summarise(*jax.lax.fori_loop(0, rounds, lambda _, state: add_round(state), start))
    return summarise(*jax.lax.while_loop(unfinished, add_round, start))
