"""How far dropout is from L2, and how far the single network is from the ensemble."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.aliases import PyTree
from dropreg.core.checks import as_real_array, check_count, check_key
from dropreg.core.estimate import Estimate, Tolerance
from dropreg.core.numerics import safe_sqrt
from dropreg.core.progress import tracking
from dropreg.core.targets import weigh
from dropreg.models.sites import KeepLike
from dropreg.penalty.sampled import DEFAULT_SAMPLES, Budget, warn_unless
from dropreg.routes.batches import Question, pool_batches
from dropreg.routes.case import Case
from dropreg.routes.entry import NO_TARGETS, Model, check_case
from dropreg.routes.gauss_newton import check_derivatives
from dropreg.routes.intervals import inference_gap_bounds
from dropreg.routes.matching import MatchingL2, matching_l2, num_probes
from dropreg.routes.method import best_penalty, call_within_budget, choose
from dropreg.routes.sampling import Effort, Statistic, sample
from dropreg.routes.scout import Concern
from dropreg.routes.second_order import gap_terms, gaps_are_affordable, probed_gaps

# Among many error bars, a few always rest on one mask.
_VOUCHED_SHARE = 0.8
_PROBES = 32


class L2Gap(NamedTuple):
    """The penalty in three parts: `penalty = l2 + anisotropy + nonlinearity`.

    Attributes:
        penalty: What dropout adds to the loss.
        strength: The matching L2 strength λ.
        l2: λ‖W‖².
        anisotropy: The second-order penalty minus `l2`.
        nonlinearity: `penalty` minus the second-order penalty.
        stderr: The standard error of `penalty`; 0 if it is exact.
        l2_stderr, anisotropy_stderr, nonlinearity_stderr: Likewise. The first two are 0 unless the
            second-order penalty was probed. λ has the relative error of `l2`.
    """

    penalty: Array
    strength: Array
    l2: Array
    anisotropy: Array
    nonlinearity: Array
    stderr: Array
    l2_stderr: Array
    anisotropy_stderr: Array
    nonlinearity_stderr: Array

    @property
    def gap(self) -> Array:
        """The penalty minus plain L2."""
        return self.anisotropy + self.nonlinearity


class InferenceGap(NamedTuple):
    """The mean output over masks minus the output without dropout. Every field is (n, ..., k).

    Attributes:
        gap: E φ(z) − φ(μ).
        taylor: Its second-order approximation ½φ″(μ)s².
        lower, upper: Proven bounds; infinite for a whole network, or a function of your own.
        stderr: The standard error of `gap`; 0 if it is exact.
        taylor_stderr: That of `taylor`, which is probed in a large network.
    """

    gap: Array
    taylor: Array
    lower: Array
    upper: Array
    stderr: Array
    taylor_stderr: Array


def l2_gap(
    head: Model,
    x: PyTree | Iterable[PyTree],
    y: ArrayLike | None = None,
    *,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    noise: str | None = None,
    key: Array | None = None,
    num_samples: int | None = None,
    rtol: float | None = None,
    progress: bool | None = None,
) -> L2Gap:
    r"""Splits the penalty into plain L2, anisotropy and nonlinearity.

    .. math::
        R = \lambda \Vert W \Vert^2 + \big( T - \lambda \Vert W \Vert^2 \big) + (R - T), \qquad
        \lambda = \tfrac{1}{2} \operatorname{mean}_i
        \Big[ \operatorname{mean}_j (v_j x_{ij}^2) \, \frac{\operatorname{tr} H_i}{k} \Big]

    Here T is the second-order term, v = (1 − keep)/keep, and H is the loss's Hessian in the k
    logits. This λ makes L2 equal T on average over random weights of the same norm.

    In a network, each site is matched on the weights that read or write it, T is the Gauss–Newton
    term, and λ is `l2` over the squared norm of all those weights. Where a Jacobian is too large,
    these are probed at random.

    Args:
        head, x, y, keep, weights, noise: As for `penalty.exact`.
        key, num_samples, rtol, progress: For `penalty.monte_carlo`, where there is no formula and
            the masks are more than 16 times `num_samples`. Without a key, all must be exact. By
            default a large model stops early at an `rtol` of 0.05, or takes 64 masks on batches.

    Returns:
        An `L2Gap`, with the three parts and their standard errors.

    Example:
        >>> import jax.numpy as jnp
        >>> from dropreg import Head, l2_gap
        >>> head = Head(jnp.array([[1.0], [0.0]]))
        >>> gap = l2_gap(head, jnp.array([[3.0, 1.0]]), jnp.zeros((1, 1)), keep=0.8)
        >>> float(gap.penalty), float(gap.l2), float(gap.anisotropy)
        (2.25, 1.25, 1.0)

    References:
        Soumare, Benkahla and Gmati (2021), *Deep learning regularization techniques to genomics
        data*.

        The match in a network is derived in :doc:`/theory/networks`.
    """
    question = Question(head, x, y, keep, noise, weights)
    budget = Budget.of(question, num_samples, rtol, adaptive=True)

    def split(case: Case, key: Array | None) -> dict[str, Any]:
        num_samples, tolerance = budget.for_case(case)
        probes = num_probes(case, key, num_samples)
        return call_within_budget(
            _l2_gap, case, key, num_samples, Concern.MEAN_LOSS, tolerance, num_probes=probes
        )

    found = pool_batches(split, question, None if key is None else check_key(key), progress)
    warn_unless(found["penalty"].converged, "the penalty", tolerance=budget.may_stop)
    return found["gap"]


def _l2_gap(
    case: Case, key: Array | None, tolerance: Tolerance | None, *, num_samples: int, num_probes: int
) -> dict[str, Any]:
    penalty = best_penalty(case, key, tolerance, num_samples=num_samples)
    match = MatchingL2(*(each[-1] for each in matching_l2(case, key, num_probes=num_probes)))
    parts = match.l2, match.second_order - match.l2, penalty.mean - match.second_order
    rest = (
        safe_sqrt(penalty.stderr**2 + match.second_order_stderr**2)
        if num_probes
        else penalty.stderr
    )
    errors = penalty.stderr, match.l2_stderr, match.anisotropy_stderr, rest
    return {"gap": L2Gap(penalty.mean, match.strength, *parts, *errors), "penalty": penalty}


def inference_gap(
    head: Model,
    x: PyTree,
    *,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    noise: str | None = None,
    key: Array | None = None,
    num_samples: int = DEFAULT_SAMPLES,
    progress: bool | None = None,
) -> InferenceGap:
    r"""The ensemble of thinned networks minus the single network, for each example and output.

    .. math::
        \mathbb{E}_\xi\, \varphi(z) - \varphi(\mu) \approx \tfrac{1}{2} \varphi''(\mu) \, s^2

    Here φ is the activation, and μ and s² are the logits' mean and variance under dropout.

    The gap does not depend on the loss, so there is no `y`. It is exact where that is possible, and
    otherwise sampled.

    Args:
        head, x, keep, noise: As for `penalty.exact`, on arrays.
        weights: With these, every field is the weighted mean over their entries, and lacks their
            axes.
        key, num_samples, progress: As for `l2_gap`.

    Returns:
        An `InferenceGap`, with the gap, its second-order approximation and proven bounds.

    Example:
        >>> import jax.numpy as jnp
        >>> from dropreg import Head, inference_gap
        >>> head = Head(jnp.array([[1.0]]), jnp.array([-1.0]), "relu")
        >>> gap = inference_gap(head, jnp.ones((1, 1)), keep=0.5)  # z is −1 or 1
        >>> gap.gap.item(), gap.taylor.item(), round(gap.upper.item(), 4)
        (0.5, 0.0, 0.5)

    References:
        Ma et al. (2017), *Dropout with expectation-linear regularization*.
    """
    case = check_case(head, x, NO_TARGETS, keep, noise, weights)
    axes = 0 if weights is None else as_real_array("weights", weights).ndim
    key = None if key is None else check_key(key)
    num_samples = check_count("num_samples", num_samples, 2)
    check_derivatives(case)
    with tracking(progress, case.model.is_large):
        gap, vouched = call_within_budget(
            _inference_gap, case, key, num_samples, Concern.EVERY_OUTPUT, weighted_axes=axes
        )
    warn_unless(vouched, "many of the gaps")
    return gap


def _inference_gap(
    case: Case, key: Array | None, tolerance: None, *, num_samples: int, weighted_axes: int
) -> tuple[InferenceGap, Array]:
    def pool(block: Case, values: Array) -> Array:
        """Over positions, if they have weights. Examples are pooled once all are done."""
        return weigh(values, block.weights).sum(range(2, weighted_axes + 1))

    def over[Result](case: Case, formula: Callable[[Case], Result]) -> Result:
        values = case.map(lambda block: jax.tree.map(partial(pool, block), formula(block)))
        return jax.tree.map(lambda each: each.mean(0), values) if weighted_axes else values

    def changes(block: Case, change: Array) -> Array:
        clean = block.clean[..., None]
        return pool(block, block.outputs(clean + change) - block.outputs(clean))

    def baseline(block: Case) -> tuple[Array, Array]:
        sizes = pool(block, jnp.abs(block.outputs(block.clean)))
        return 0 * sizes, float(jnp.finfo(sizes.dtype).eps) * sizes

    linear = case.as_linear()
    if key is None or gaps_are_affordable(linear):
        taylor = over(linear, gap_terms)
        taylor_stderr = jnp.zeros_like(taylor)
    else:
        taylor, taylor_stderr = probed_gaps(case, key, _PROBES, pool, weighted_axes > 0)
    if linear.is_head:
        lower, upper = over(linear, lambda block: block.by_position(inference_gap_bounds))
    else:
        lower, upper = (jnp.full_like(taylor, end) for end in (-jnp.inf, jnp.inf))
    if method := choose(case, None if key is None else num_samples, for_gaps=True):
        found = Estimate.exact(over(method.form(case), method.gaps))
    else:
        assert key is not None
        statistic = Statistic(
            changes,
            baseline,
            taylor.shape[not weighted_axes :],
            weighted_axes > 0,
            Concern.EVERY_OUTPUT,
        )
        found, _ = sample(
            case,
            key,
            statistic,
            Effort(min(max(num_samples // 64, 12), 128), 4),
            num_samples=num_samples,
        )
    fields = found.mean, taylor, lower, upper, *jax.lax.stop_gradient((found.stderr, taylor_stderr))
    gap = InferenceGap(*(jnp.moveaxis(each, int(not weighted_axes), -1) for each in fields))
    return gap, found.converged.mean() >= _VOUCHED_SHARE
