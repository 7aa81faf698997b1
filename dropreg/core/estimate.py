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
# An error bar is not trusted if one sample makes up more of it than this.
_LARGEST_PEAK = 0.8

# (rtol, atol), which ask for stderr ≤ atol + rtol·|mean|.
Tolerance = tuple[Array, Array]


class Estimate(NamedTuple):
    """A sample mean with its error bar; `mean ± 1.96 * stderr` is a 95% interval.

    Attributes:
        mean: The estimate.
        stderr: Its standard error.
        num_samples: The mean number of masks behind it, per example.
        converged: False if its own samples cannot vouch for `stderr`, or if a tolerance was asked
            for and not reached.
    """

    mean: Array
    stderr: Array
    num_samples: Array
    converged: Array

    @staticmethod
    def exact(value: Array) -> "Estimate":
        zero = jnp.zeros_like(value)
        return Estimate(value, zero, zero.astype(jnp.int32), jnp.ones_like(value, bool))


def _norm(values: Array) -> Array:
    """Over the first axis, without squares that underflow."""
    size = jax.lax.stop_gradient(values.max(0)) + 1e-36
    return size * safe_sqrt(((values / size[None]) ** 2).sum(0))


class Tally(NamedTuple):
    """An unbiased estimate, and what is known of its error.

    Attributes:
        error: The standard error that its samples show.
        peak: The part of that which comes from the one largest sample.
        rounding: The rounding error, which all rounds share and cannot reveal.
        variance: Of the statistic itself, under plain masks.
    """

    mean: Array
    error: Array
    peak: Array
    rounding: Array
    variance: Array

    @staticmethod
    def of(samples: Array) -> "Tally":
        """Of the average over a last axis of independent samples."""
        mean, count = samples.mean(-1), samples.shape[-1]
        deviations = jnp.abs(jax.lax.stop_gradient(samples - mean[..., None]))
        deviations = jnp.moveaxis(deviations, -1, 0) / (count * (count - 1)) ** 0.5
        error = _norm(deviations)
        return Tally(mean, error, deviations.max(0), jnp.zeros_like(mean), count * error**2)

    def pooled(self) -> "Tally":
        """The mean over a first axis of independent estimates."""
        mean, error, peak, rounding, variance = self
        sums = mean.sum(0), _norm(error), peak.max(0), _norm(rounding), variance.sum(0)
        return Tally(*(part / len(mean) for part in sums))

    def add_round(self, new: "Tally", share: Array) -> "Tally":
        old = 1 - share
        return Tally(
            self.mean + share * (new.mean - self.mean),
            _norm(jnp.stack([old * self.error, share * new.error])),
            jnp.maximum(old * self.peak, share * new.peak),
            old * self.rounding + share * new.rounding,
            old * self.variance + share * new.variance,
        )

    @property
    def stderr(self) -> Array:
        """The largest sample counts thrice, since others like it may well have been missed."""
        return _norm(jnp.stack([self.error, self.peak, self.peak, self.rounding]))

    @property
    def vouched(self) -> Array:
        """Whether enough samples carry the error for it to be trusted."""
        return self.peak <= _LARGEST_PEAK * _norm(jnp.stack([self.error, self.rounding]))


def allocate_runs(deviation: Array, runs_each: int, fewest: int = 1) -> Array:
    """How many runs each example gets.

    A quarter are spread evenly, or the `fewest` that each needs, and the rest in proportion to the
    examples' deviations.
    """
    even = max(runs_each // 4, fewest)
    spare = (runs_each - even) * len(deviation)
    # A pilot can miss an example's rare large losses, so no example counts as wholly quiet.
    weight = jnp.where(jnp.isfinite(deviation), deviation, 0)
    # XLA's GPU compiler fails if it fuses a long running sum with a read of its last entry.
    weight = jax.lax.optimization_barrier(jnp.cumsum(weight + 0.1 * weight.mean() + 1e-36))
    ends = jax.lax.cummax(jnp.round(weight / weight[-1] * spare).astype(int))
    return even + jnp.diff(jnp.minimum(ends, spare).at[-1].set(spare), prepend=0)


def average_rounds(
    key: Array,
    draw: Callable[[Array], Tally],
    zero: Array,
    rounds: int,
    samples: int,
    tolerance: Tolerance | None = None,
    fewest: Array | float = 0,
) -> tuple[Estimate, Tally]:
    """Averages independent rounds of so many samples, or stops once it meets the tolerance.

    `zero` has the shape and type of a round's mean. Under `fewest` samples vouch for nothing.
    """

    def add_round(state: tuple[Array, Tally]) -> tuple[Array, Tally]:
        count, tally = state
        new = draw(jax.random.fold_in(key, count))
        return count + 1, tally.add_round(new, 1 / (count + 1).astype(zero.dtype))

    def summarise(count: Array, tally: Tally) -> Estimate:
        stderr, converged = (
            tally.stderr,
            tally.vouched & (count.astype(zero.dtype) * samples >= fewest),
        )
        if tolerance is not None:
            # A traced tolerance cannot be refused, so a bad one spoils the error bar.
            rtol, atol = (
                jnp.where(part >= 0, part.astype(zero.dtype), jnp.nan) for part in tolerance
            )
            stderr += 0 * (rtol + atol)
            converged &= stderr <= atol + rtol * jnp.abs(tally.mean)
        return Estimate(tally.mean, stderr, count * samples, converged)

    def unfinished(state: tuple[Array, Tally]) -> Array:
        count, estimate = state[0], summarise(*state)
        return (count == 0) | ((count < rounds) & ~estimate.converged & jnp.isfinite(estimate.mean))

    state = jnp.zeros((), jnp.int32), Tally(*[zero] * 5)
    if rounds == 1:
        state = state[0] + 1, draw(key)
    elif tolerance is None:
        state = jax.lax.fori_loop(0, rounds, lambda _, state: add_round(state), state)
    else:
        state = jax.lax.while_loop(unfinished, add_round, state)
    return summarise(*state), state[1]
