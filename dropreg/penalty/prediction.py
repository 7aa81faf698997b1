"""Monte-Carlo-dropout prediction."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import entr

from dropreg.core.checks import check_count, check_key
from dropreg.models.sites import Keep
from dropreg.routes.case import Case
from dropreg.routes.entry import NO_TARGETS, Model, check_case, run
from dropreg.routes.sampling import QUICK, Statistic, sample


class DropoutPrediction(NamedTuple):
    """Statistics over masks. The entropies are in nats, and None unless outputs are probabilities.

    Attributes:
        mean: Of the outputs, (n, ..., k).
        variance: Their unbiased variance. The mean's standard error is √(variance/num_samples).
        entropy: Of `mean`, (n, ...). Several sigmoid outputs count as independent labels.
        mutual_information: `entropy` minus the mean entropy under single masks.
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
    x: Any,
    *,
    keep: Keep = None,
    noise: str = "bernoulli",
    num_samples: int = 100,
) -> DropoutPrediction:
    """Predicts with dropout on. Layers before the first site run once, and memory is bounded.

    Arguments are those of `penalty.monte_carlo`.

    >>> import jax
    >>> from dropreg import Head
    >>> head = Head(jnp.array([[1.0], [2.0]]))
    >>> found = mc_dropout(jax.random.key(0), head, jnp.ones((1, 2)), keep=0.8, num_samples=10**6)
    >>> print(f"{found.mean.item():.1f} {found.variance.item():.2f}")  # 1 + 2, and (1² + 2²)/4
    3.0 1.25
    """
    num_samples = check_count("num_samples", num_samples, minimum=2)
    case = check_case(model, x, NO_TARGETS, keep, noise)
    return run(_predict, case, check_key(key), num_samples=num_samples)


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


def _predict(case: Case, key: Array, *, num_samples: int) -> DropoutPrediction:
    outputs, *positions = case.model.logit_shape
    classifies = case.objective.classifies

    def changes(block: Case, change: Array) -> Array:
        """Of the outputs, squared and as they are, and of any entropy."""
        clean = block.clean[..., None]
        steps = _outputs(block, clean + change) - _outputs(block, clean)
        return jnp.concatenate([steps[:, :outputs] ** 2, steps], 1)

    def baseline(block: Case) -> tuple[Array, Array]:
        zeros = jnp.zeros((len(block), *shape), block.clean.dtype)
        return zeros, zeros

    shape = 2 * outputs + classifies, *positions
    found = sample(
        case, key, Statistic(changes, baseline, shape, False), QUICK, num_samples=num_samples
    )
    clean = case.map(lambda block: _outputs(block, block.clean))
    square, gap, entropy_gap = jnp.split(found.mean, [outputs, 2 * outputs], 1)
    mean, error = clean[:, :outputs] + gap, found.stderr[:, outputs : 2 * outputs]
    variance = jnp.maximum(square - gap**2 + error**2, 0)
    entropy = information = None
    if classifies:
        mean = mean.clip(0, 1)
        entropy = _entropy(case, mean)[:, 0]
        spread = mean if case.objective.activation == "softmax" else mean * (1 - mean)
        bias = (
            jnp.where(
                spread > 0, jnp.minimum(error**2 / jnp.where(spread > 0, spread, 1), 2 * spread), 0
            ).sum(1)
            / 2
        )
        information = jnp.maximum(entropy + bias - (clean[:, outputs] + entropy_gap[:, 0]), 0)
    mean, variance = (jnp.moveaxis(each, 1, -1) for each in (mean, variance))
    return DropoutPrediction(mean, variance, entropy, information, found.num_samples)
