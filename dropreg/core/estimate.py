"""Monte-Carlo estimates, and how independent rounds of sampling add up to one."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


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


class Sampler(NamedTuple):
    """A source of independent, unbiased rounds.

    Attributes:
        draw: From a key to one round's estimate and that estimate's variance.
        samples: Masks per example in a round.
        rounding: The size of the rounding error that all rounds share and cannot reveal.
    """

    draw: Callable[[Array], tuple[Array, Array]]
    samples: int
    rounding: Array


class _Tally(NamedTuple):
    rounds: Array
    mean: Array
    variance: Array


def average_rounds(
    key: Array, sampler: Sampler, rounds: int, tolerance: tuple[Array, Array] | None = None
) -> Estimate:
    """Averages `rounds` rounds, or stops once stderr ≤ atol + rtol·|mean| for (rtol, atol)."""
    dtype = sampler.rounding.dtype

    def add_round(tally: _Tally) -> _Tally:
        mean, variance = sampler.draw(jax.random.fold_in(key, tally.rounds))
        share = 1 / (tally.rounds + 1).astype(dtype)
        return _Tally(
            tally.rounds + 1,
            tally.mean + share * (mean - tally.mean),
            tally.variance + share * (variance - tally.variance),
        )

    def summarise(tally: _Tally) -> Estimate:
        sampling = jax.lax.stop_gradient(tally.variance) / tally.rounds.astype(dtype)
        stderr = jnp.sqrt(sampling + sampler.rounding**2)
        converged = jnp.array(True)
        if tolerance is not None:
            rtol, atol = tolerance
            converged = (stderr <= atol + rtol * jnp.abs(tally.mean)).all()
        return Estimate(tally.mean, stderr, tally.rounds * sampler.samples, converged)

    def unfinished(tally: _Tally) -> Array:
        estimate = summarise(tally)
        hopeless = ~jnp.isfinite(estimate.mean).all()
        return (tally.rounds == 0) | ((tally.rounds < rounds) & ~estimate.converged & ~hopeless)

    zero = jnp.zeros_like(sampler.rounding)
    start = _Tally(jnp.zeros((), jnp.int32), zero, zero)
    if tolerance is None:
        return summarise(jax.lax.fori_loop(0, rounds, lambda _, tally: add_round(tally), start))
    return summarise(jax.lax.while_loop(unfinished, add_round, start))
