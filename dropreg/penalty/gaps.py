"""How far dropout is from L2, and how far the single network is from the ensemble."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.checks import check_count, check_key
from dropreg.core.head import HeadLike
from dropreg.penalty.exact_value import TOO_SPREAD, exact_inference_gaps, exact_penalty, method
from dropreg.penalty.expansions import second_order, second_order_inference_gaps
from dropreg.penalty.intervals import inference_gap_bounds
from dropreg.penalty.problem import Problem, check_arguments, head_and_inputs
from dropreg.penalty.sampling import DEFAULT_SAMPLES, sample_inference_gaps, sample_penalty


class L2Gap(NamedTuple):
    """The penalty in three parts: `penalty = l2 + anisotropy + nonlinearity`.

    Attributes:
        penalty: What dropout adds to the loss.
        strength: The matching L2 strength λ.
        l2: λ‖W‖².
        anisotropy: The second-order penalty minus `l2`.
        nonlinearity: `penalty` minus the second-order penalty.
        stderr: The standard error of `penalty` and `nonlinearity`; 0 if they are exact.
    """

    penalty: Array
    strength: Array
    l2: Array
    anisotropy: Array
    nonlinearity: Array
    stderr: Array

    @property
    def gap(self) -> Array:
        """The penalty minus plain L2."""
        return self.anisotropy + self.nonlinearity


class InferenceGap(NamedTuple):
    """The mean output over masks minus the output without dropout. Every field is (n, k).

    Attributes:
        gap: E φ(z) − φ(μ).
        taylor: Its second-order approximation ½φ″(μ)s².
        lower, upper: Proven bounds; infinite for an activation function of your own.
        stderr: The standard error of `gap`; 0 if it is exact.
    """

    gap: Array
    taylor: Array
    lower: Array
    upper: Array
    stderr: Array


def l2_gap(
    head: HeadLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    keep: ArrayLike,
    key: Array | None = None,
    num_samples: int = DEFAULT_SAMPLES,
) -> L2Gap:
    """Splits the penalty into plain L2, anisotropy and nonlinearity.

    With v = (1 − keep)/keep and H the loss's Hessian in z, the matching strength is
    λ = ½·mean_i[mean_j(v_j·x_ij²)·tr(H_i)/k].

    Args:
        head, x, y, keep: As for `penalty.exact`.
        key, num_samples: For `penalty.monte_carlo`, where the head has no exact penalty. Without
            a key, such a head is refused.

    >>> from dropreg import Head
    >>> head = Head(jnp.array([[1.0], [0.0]]))
    >>> gap = l2_gap(head, jnp.array([[3.0, 1.0]]), jnp.zeros((1, 1)), keep=0.8)
    >>> float(gap.penalty), float(gap.l2), float(gap.anisotropy)
    (2.25, 1.25, 1.0)
    """
    return check_arguments(head, x, y, keep).run(
        _l2_gap,
        None if key is None else check_key(key),
        failure=TOO_SPREAD,
        num_samples=check_count("num_samples", num_samples, minimum=2),
    )


def _l2_gap(problem: Problem, key: Array | None, *, num_samples: int) -> L2Gap:
    if key is None or method(problem.head):
        penalty = exact_penalty(problem)
        stderr = jnp.zeros_like(penalty)
    else:
        penalty, stderr, *_ = sample_penalty(problem, key, num_samples=num_samples)
    taylor_terms, curvature = second_order(problem)
    taylor = taylor_terms.sum(1).mean()
    input_noise = (problem.x**2 * problem.noise_cumulant(2)[None]).mean(1)
    strength = (input_noise * curvature.mean(1)).mean() / 2
    l2 = strength * (problem.head.kernel**2).sum()
    return L2Gap(penalty, strength, l2, taylor - l2, penalty - taylor, stderr)


def inference_gap(
    head: HeadLike,
    x: ArrayLike,
    *,
    keep: ArrayLike,
    key: Array | None = None,
    num_samples: int = DEFAULT_SAMPLES,
) -> InferenceGap:
    """The ensemble of thinned networks minus the single network, for each example and output.

    Arguments are those of `l2_gap`. The gap does not depend on the loss, so there is no `y`.

    >>> from dropreg import Head
    >>> head = Head(jnp.array([[1.0]]), jnp.array([-1.0]), "relu")
    >>> gap = inference_gap(head, jnp.ones((1, 1)), keep=0.5)  # z is −1 or 1
    >>> gap.gap.item(), gap.taylor.item(), round(gap.upper.item(), 4)
    (0.5, 0.0, 0.5)
    """
    head, inputs = head_and_inputs(head, x)
    head = dataclasses.replace(head, loss="squared")
    unused_targets = np.zeros((len(inputs), head.kernel.shape[1]), np.float32)
    return check_arguments(head, inputs, unused_targets, keep).run(
        _inference_gap,
        None if key is None else check_key(key),
        failure=TOO_SPREAD,
        num_samples=check_count("num_samples", num_samples, minimum=2),
    )


def _inference_gap(problem: Problem, key: Array | None, *, num_samples: int) -> InferenceGap:
    if key is None or method(problem.head):
        gap, stderr = exact_inference_gaps(problem), jnp.zeros_like(problem.mean)
    else:
        gap, stderr, *_ = sample_inference_gaps(problem, key, num_samples=num_samples)
    lower, upper = inference_gap_bounds(problem)
    return InferenceGap(gap, second_order_inference_gaps(problem), lower, upper, stderr)
