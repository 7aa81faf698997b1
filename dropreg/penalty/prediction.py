"""Monte-Carlo-dropout prediction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import entr

from dropreg.core.aliases import PyTree
from dropreg.core.checks import check_count, check_key
from dropreg.core.progress import tracking
from dropreg.models.sites import KeepLike
from dropreg.routes.case import Case
from dropreg.routes.entry import NO_TARGETS, Model, check_case
from dropreg.routes.sampling import Effort, Statistic, sample
from dropreg.routes.scout import Concern, call_sampled


class DropoutPrediction(NamedTuple):
    """Statistics over masks. The entropies are in nats, and None unless outputs are probabilities.

    Attributes:
        mean: Of the outputs, (n, ..., k).
        variance: Their variance over masks.
        entropy: Of `mean`, (n, ...). Several sigmoid outputs count as independent labels.
        mutual_information: `entropy` minus the mean entropy under single masks, corrected for the
            bias of a sample.
        num_samples: The masks drawn for each example.
    """

    mean: Array
    variance: Array
    entropy: Array | None
    mutual_information: Array | None
    num_samples: Array


def mc_dropout(
    key: Array,
    model: Model,
    x: PyTree,
    *,
    keep: KeepLike = None,
    noise: str | None = None,
    num_samples: int = 100,
    progress: bool | None = None,
) -> DropoutPrediction:
    r"""Predicts with dropout on, and measures how much the prediction varies over masks.

    .. math::
        \bar p = \mathbb{E}_\xi\, p(\xi), \qquad
        \text{mutual information} = H(\bar p) - \mathbb{E}_\xi\, H\big(p(\xi)\big)

    Here p(ξ) is the output under one mask, and H is the entropy.

    Layers before the first site run once, and memory does not grow with the samples. On a confident
    model, rare masks are searched for.

    Args:
        key, model, x, keep, noise, progress: As for `penalty.monte_carlo`, on arrays.
        num_samples: The masks for each example. It may be rounded up.

    Returns:
        A `DropoutPrediction`, with a row for each example.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from dropreg import Head, mc_dropout
        >>> head = Head(jnp.array([[1.0], [2.0]]))
        >>> key, x = jax.random.key(0), jnp.ones((1, 2))
        >>> found = mc_dropout(key, head, x, keep=0.8, num_samples=10**6)
        >>> print(f"{found.mean.item():.1f} {found.variance.item():.2f}")  # 1 + 2, and (1² + 2²)/4
        3.0 1.25

    References:
        The correction for the bias of a sample is derived in :doc:`/theory/monte-carlo`.
    """
    num_samples = check_count("num_samples", num_samples, minimum=2)
    case = check_case(model, x, NO_TARGETS, keep, noise)
    with tracking(progress, case.model.is_large):
        return call_sampled(
            _predict, case, check_key(key), concern=Concern.OUTPUTS, num_samples=num_samples
        )


def _entropy(case: Case, p: Array) -> Array:
    """In nats, over the second axis. Sigmoid outputs count as independent labels."""
    terms = entr(p) if case.objective.activation == "softmax" else entr(p) + entr(1 - p)
    return terms.sum(1, keepdims=True)


def _outputs(case: Case, z: Array) -> Array:
    """With their entropy as one more output, if they are probabilities."""
    if case.objective.activation == "softmax":
        # One logarithm for each sample, not for each class.
        shifted = z - jax.lax.stop_gradient(z.max(1, keepdims=True))
        weights = jnp.exp(shifted)
        total = weights.sum(1, keepdims=True)
        p = weights / total
        entropy = jnp.log(total) - jnp.where(p > 0, p * shifted, 0).sum(1, keepdims=True)
        return jnp.concatenate([p, entropy], 1)
    p = case.outputs(z)
    return jnp.concatenate([p, _entropy(case, p)], 1) if case.objective.classifies else p


def _entropy_bias(case: Case, p: Array, squared_error: Array) -> Array:
    """Entropy is concave, so that of an estimate is too low by about this."""
    spread = p if case.objective.activation == "softmax" else p * (1 - p)
    # No probability is lost by more than itself, whatever its error.
    return jnp.minimum(squared_error / (2 * spread + 1e-18), spread).sum(1)


def _predict(case: Case, key: Array, *, num_samples: int) -> DropoutPrediction:
    def changes(block: Case, change: Array) -> Array:
        clean = block.clean[..., None]
        return _outputs(block, clean + change) - _outputs(block, clean)

    def baseline(block: Case) -> tuple[Array, Array]:
        clean = _outputs(block, block.clean)
        return clean, jnp.zeros_like(clean)

    outputs, *positions = case.model.logit_shape
    statistic = Statistic(
        changes, baseline, (outputs + case.objective.classifies, *positions), False, Concern.OUTPUTS
    )
    found, tally = sample(
        case, key, statistic, Effort(2, 1, grouped=False), num_samples=num_samples
    )
    mean, variance = found.mean[:, :outputs], jnp.maximum(tally.variance[:, :outputs], 0)
    entropy = information = None
    if case.objective.classifies:
        mean = mean.clip(0, 1)
        entropy = _entropy(case, mean)[:, 0]
        # One rare mask loses more entropy than its variance says, so it counts twice. The cap is
        # for weights that were normalised, whose error the tally overstates.
        errors = (tally.error**2 + tally.peak**2)[:, :outputs]
        cap = 2 * variance / found.num_samples.astype(mean.dtype)
        bias = _entropy_bias(case, mean, jnp.minimum(errors, cap))
        information = jnp.maximum(entropy + bias - found.mean[:, outputs], 0)
    mean, variance = (jnp.moveaxis(each, 1, -1) for each in (mean, variance))
    return DropoutPrediction(mean, variance, entropy, information, found.num_samples)
