"""Monte-Carlo estimates. Masks come in *runs* of up to 128 that belong to one example."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.activations import get_activation
from dropreg.core.blocks import BLOCK_ENTRIES, even_split, map_rows
from dropreg.core.checks import as_real_array, check_count, check_key, check_name, is_traced
from dropreg.core.estimate import Estimate, Sampler, average_rounds
from dropreg.core.head import HeadLike
from dropreg.core.masks import NOISES, centred_noise, mix_words, random_words
from dropreg.penalty.controls import Control, Waves, fit_quadratic, fit_waves
from dropreg.penalty.enumeration import logit_noise
from dropreg.penalty.problem import Problem, check_arguments

DEFAULT_SAMPLES = 1024
_DEFAULT_LIMIT = 2**20
_RUNS_IN_A_ROUND = 8


def monte_carlo(
    key: Array,
    head: HeadLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    keep: ArrayLike,
    num_samples: int | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    noise: str = "bernoulli",
    variance_reduction: bool = True,
) -> Estimate:
    """An unbiased estimate of the penalty, with its standard error, for any head.

    Memory does not grow with the number of samples.

    Args:
        key: A JAX random key.
        head, x, y, keep: As for `exact`.
        num_samples: The mean number of masks per example, rounded up to whole runs; 1,024 by
            default. With a tolerance it is the most to draw, 2²⁰ by default.
        rtol, atol: Sample until stderr ≤ atol + rtol·|mean|.
        noise: "bernoulli", or "gaussian" for multipliers N(1, (1 − keep)/keep).
        variance_reduction: Subtract control variates, and give noisy examples more masks.

    >>> from dropreg import Head
    >>> head = Head(jnp.array([[1.0], [2.0]]))
    >>> x, y = jnp.ones((1, 2)), jnp.zeros((1, 1))
    >>> estimate = monte_carlo(jax.random.key(0), head, x, y, keep=0.8, rtol=1e-3)
    >>> print(f"{estimate.mean:.2f}")
    1.25
    """
    key = check_key(key)
    check_name("noise", noise, NOISES)
    tolerance = None
    if rtol is not None or atol is not None:
        tolerance = _check_tolerance("rtol", rtol), _check_tolerance("atol", atol)
    if num_samples is None:
        num_samples = DEFAULT_SAMPLES if tolerance is None else _DEFAULT_LIMIT
    estimate = check_arguments(head, x, y, keep).run(
        sample_penalty,
        key,
        tolerance,
        num_samples=check_count("num_samples", num_samples, minimum=2),
        noise=noise,
        variance_reduction=bool(variance_reduction),
    )
    if tolerance is not None and not is_traced(estimate.converged) and not estimate.converged:
        warnings.warn(
            f"the tolerance was not reached in {estimate.num_samples} samples: the estimate is "
            f"{estimate.mean:.6g} ± {estimate.stderr:.2g}; raise num_samples, rtol or atol",
            RuntimeWarning,
            stacklevel=2,
        )
    return estimate


def _check_tolerance(argument: str, value: ArrayLike | None) -> Any:
    array = as_real_array(argument, 0.0 if value is None else value)
    if array.shape or not (value is None or is_traced(array) or 0 < array < np.inf):
        raise ValueError(f"{argument} must be one positive number, got {value!r}")
    return array


@jax.custom_jvp
def _without_gradient(keep: Array) -> Array:
    return keep


@_without_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "a gradient in keep through sampled masks would be wrong; "
        "differentiate penalty.exact, penalty.gaussian or penalty.taylor"
    )


@dataclasses.dataclass(frozen=True)
class _Runs:
    """Draws runs of masks and turns them into noise in the pre-activations."""

    problem: Problem
    noise: str
    length: int

    def map(self, key: Array, function: Callable[..., Any], examples: Array) -> Any:
        """Calls `function(examples, mean, noise, y)` on blocks of runs, one run for each entry."""
        problem = self.problem
        width, outputs = problem.head.kernel.shape
        bank_key, shift_key = jax.random.split(key)
        bank = random_words(bank_key, (1, width, self.length))
        keep, drop = problem.keep[None, :, None], problem.drop[None, :, None]

        def block(position: Array, examples: Array) -> Any:
            shift = random_words(
                jax.random.fold_in(shift_key, position[0]), (len(examples), width, 1)
            )
            multipliers = centred_noise(mix_words(bank, shift), keep, drop, self.noise)
            noise = logit_noise(problem.x[examples], problem.head.kernel, multipliers)
            mean, y = (array[examples, :, None] for array in (problem.mean, problem.y))
            return function(examples, mean, noise, y)

        size = BLOCK_ENTRIES // (self.length * max(width, outputs))
        return map_rows(block, jnp.arange(len(examples)), examples, size=size)


def _run_length(num_samples: int) -> int:
    # Long runs are faster; short ones leave more to share out. Under 64 they do not vectorise.
    return 128 if num_samples > 512 else 64


def _schedule(num_samples: int) -> tuple[int, int, int]:
    """Rounds, runs per example in a round, and masks in a run."""
    runs, length = even_split(num_samples, _run_length(num_samples))
    return *even_split(runs, _RUNS_IN_A_ROUND), length


def _mean_and_variance(values: Array) -> tuple[Array, Array]:
    """Of each run's average, over the last axis."""
    return values.mean(-1), values.var(-1, ddof=1) / values.shape[-1]


def _changes(problem: Problem, mean: Array, noise: Array, y: Array) -> Array:
    return (problem.loss.value(mean + noise, y) - problem.loss.value(mean, y)).sum(1)


def _take(tree: Any, examples: Array) -> Any:
    return jax.tree.map(lambda leaf: leaf[examples], tree)


def _pilot(key: Array, runs: _Runs) -> tuple[Control, Array]:
    """A control, and the deviation that it leaves in each example, from masks used for no more."""
    problem = runs.problem
    waves = fit_waves(problem, runs.noise) if problem.loss.separable else None

    def study(examples: Array, mean: Array, noise: Array, y: Array) -> tuple[Control, Array, Array]:
        control = _take(waves, examples) or fit_quadratic(problem, examples, noise)
        changes = _changes(problem, mean, noise, y)
        return control, changes.std(-1), (changes - control(noise)).std(-1)

    control, plain, left = runs.map(key, study, jnp.arange(len(problem.x)))
    # A control that plainly adds noise, as on a loss that grows exponentially, is switched off.
    helps = left <= 2 * jnp.maximum(plain, plain.mean())
    control = jax.tree.map(lambda leaf: jnp.where(helps, leaf.T, 0).T, control)
    return control, jnp.where(helps, left, plain)


def _allocate(deviation: Array, runs_each: int) -> Array:
    """Runs for each example: an even quarter, and the rest in proportion to its deviation."""
    even = max(runs_each // 4, 1)
    spare = (runs_each - even) * len(deviation)
    # A pilot can miss an example's rare large losses, so no example counts as wholly quiet.
    weight = jnp.where(jnp.isfinite(deviation), deviation, 0)
    weight = jnp.cumsum(weight + 0.1 * weight.mean() + 1e-30)
    ends = jax.lax.cummax(jnp.round(weight / weight[-1] * spare).astype(int))
    return even + jnp.diff(jnp.minimum(ends, spare).at[-1].set(spare), prepend=0)


def _rounding(problem: Problem, control: Control | None, share: Array) -> Array:
    """The size of the error from rounding the loss, the logits and the control's mean."""
    eps, value, y = float(jnp.finfo(share.dtype).eps), problem.loss.value, problem.y
    typical = problem.mean + jnp.sqrt(problem.cumulant(2))
    moved = jnp.abs(value(typical + eps * jnp.abs(typical), y) - value(typical, y))
    errors = (eps * jnp.abs(value(problem.mean, y)) + moved).sum(1)
    if isinstance(control, Waves):
        errors += eps * jnp.abs(control.coefficients).sum((1, 2))
    # Probabilities near 1 all round the same way, so that error does not average out.
    shared = eps * share.sum() if problem.head.activation == "softmax" else 0
    return jnp.linalg.norm(share * errors) + shared


def sample_penalty(
    problem: Problem,
    key: Array,
    tolerance: tuple[Array, Array] | None = None,
    *,
    num_samples: int,
    noise: str = "bernoulli",
    variance_reduction: bool = True,
) -> Estimate:
    rows, dtype = len(problem.x), problem.x.dtype
    rounds, runs_each, length = _schedule(num_samples)
    problem = problem._replace(keep=_without_gradient(problem.keep))
    still = jax.lax.stop_gradient(problem)

    control, counts, examples = (
        None,
        jnp.array(runs_each),
        jnp.arange(rows * runs_each) // runs_each,
    )
    if variance_reduction:
        pilot_key, key = jax.random.split(key)
        control, deviation = _pilot(pilot_key, _Runs(still, noise, _run_length(num_samples)))
        counts = _allocate(deviation, runs_each)
        examples = jnp.repeat(jnp.arange(rows), counts, total_repeat_length=len(examples))
    # Examples without noise add exactly nothing, not rounding error.
    share = (still.cumulant(2) != 0).any(1).astype(dtype) / rows
    weights = (share / counts.astype(dtype))[examples]

    def one_block(examples: Array, mean: Array, noise: Array, y: Array) -> tuple[Array, Array]:
        changes = _changes(problem, mean, noise, y)
        if control is not None:
            # The control has mean zero, so the gradient is unbiased without it.
            changes -= _take(control, examples)(jax.lax.stop_gradient(noise))
        return _mean_and_variance(changes)

    def draw(key: Array) -> tuple[Array, Array]:
        means, variances = _Runs(problem, noise, length).map(key, one_block, examples)
        return (weights * means).sum(), (weights**2 * variances).sum()

    rounding = _rounding(still, control, share)
    if tolerance is not None:
        rtol, atol = (jnp.where(part >= 0, part.astype(dtype), jnp.nan) for part in tolerance)
        tolerance, rounding = (rtol, atol), rounding + 0 * (rtol + atol)
    return average_rounds(key, Sampler(draw, runs_each * length, rounding), rounds, tolerance)


def sample_inference_gaps(problem: Problem, key: Array, *, num_samples: int) -> Estimate:
    """E φ(z) − φ(μ), with (n, k) means and errors."""
    rounds, length = even_split(num_samples, 256)
    problem = problem._replace(keep=_without_gradient(problem.keep))
    phi = get_activation(problem.head.activation).value
    noisy = (problem.cumulant(2) != 0).any(1, keepdims=True)

    def one_block(_: Array, mean: Array, noise: Array, __: Array) -> tuple[Array, Array]:
        return _mean_and_variance(phi(mean + noise) - phi(mean))

    def draw(key: Array) -> tuple[Array, Array]:
        runs = _Runs(problem, "bernoulli", length)
        means, variances = runs.map(key, one_block, jnp.arange(len(problem.x)))
        return jnp.where(noisy, means, 0), jnp.where(noisy, variances, 0)

    outputs = jax.lax.stop_gradient(jnp.where(noisy, jnp.abs(phi(problem.mean)), 0))
    rounding = float(jnp.finfo(outputs.dtype).eps) * outputs
    return average_rounds(key, Sampler(draw, length, rounding), rounds)
