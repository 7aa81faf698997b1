"""Dropout's explicit and implicit regularisers, as terms of a loss."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.aliases import PyTree
from dropreg.core.checks import as_real_array, check_key, is_traced
from dropreg.models.sites import KeepLike
from dropreg.routes import one_probe
from dropreg.routes.batches import Question
from dropreg.routes.case import Case
from dropreg.routes.entry import Model, call_route, check_case, shared_sites


def _sum(case: Case, key: Array, shares: dict[str, Array], *, tempered: bool) -> Array:
    terms = one_probe.terms(case, key, tempered)._asdict()
    parts = [share.astype(case.model.dtype) * terms[name].mean() for name, share in shares.items()]
    return jnp.stack(parts).sum()


def _weighted_sum(key: Array, question: Question, tempered: bool, **shares: ArrayLike) -> Array:
    """A term whose share is known to be 0 is not computed."""
    given = {name: as_real_array(name, share) for name, share in shares.items()}
    for name, share in given.items():
        if share.shape or not (is_traced(share) or 0 <= share < float("inf")):
            raise ValueError(f"{name} must be one number that is not negative, got {shares[name]}")
    used = {name: share for name, share in given.items() if is_traced(share) or share}
    case = check_case(*question).replace(shared=shared_sites(question.model, question.x))
    return call_route(_sum, case, check_key(key), used, tempered=bool(tempered))


def loss(
    key: Array,
    model: Model,
    x: PyTree,
    y: ArrayLike,
    *,
    explicit: ArrayLike = 1.0,
    implicit: ArrayLike = 1.0,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    noise: str | None = None,
    tempered: bool = True,
) -> Array:
    r"""The clean loss plus multiples of the explicit and implicit terms, which share its pass.

    .. math::
        L = f(\mu) + a \cdot \text{explicit} + b \cdot \text{implicit}

    This is an approximation of a sampled dropout loss, whose gradient has about the same mean and
    the same covariance.

    Args:
        key: A new one for each step.
        model, x, y, keep, weights, noise: As for `penalty.exact`, on one batch.
        explicit, implicit: What each term is multiplied by. A term with a 0 costs nothing.
        tempered: As for `explicit`.

    Returns:
        A scalar, to be differentiated in the model.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from dropreg import Head
        >>> from dropreg.substitutes import loss
        >>> x, y, head = jnp.ones((1, 2)), jnp.zeros((1, 1)), Head(jnp.array([[1.0], [2.0]]))
        >>> float(loss(jax.random.key(0), head, x, y, keep=0.8, implicit=0))  # 3² + 5·0.2/0.8
        10.25

    References:
        Wei, Kakade and Ma (2020), *The implicit and explicit regularization effects of dropout*.
    """
    question = Question(model, x, y, keep, noise, weights)
    return _weighted_sum(key, question, tempered, clean=1.0, explicit=explicit, implicit=implicit)


def explicit(
    key: Array,
    model: Model,
    x: PyTree,
    y: ArrayLike,
    *,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    noise: str | None = None,
    tempered: bool = True,
) -> Array:
    r"""A second-order approximation of the penalty, from one random probe.

    .. math::
        T = \frac{1}{2} \sum_j v_j \, (J^\top H J)_{jj}

    Here J is the Jacobian of the logits in the dropout multipliers, v is their variance, and H is
    the loss's Hessian in the logits.

    It takes one backward pass, whatever the number of classes or sites. Word dropout and LayerDrop
    have no such term, and are sampled.

    Args:
        key, model, x, y, keep, weights, noise: As for `loss`.
        tempered: Under strong noise T far exceeds the penalty, and training with it collapses. So
            by default a large T is reduced, to grow as the penalty does. With False, the result is
            an unbiased estimate of T.

    Returns:
        A scalar, to be added to the clean loss.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from dropreg import Head
        >>> from dropreg.substitutes import explicit
        >>> head = Head(jnp.array([[9.0], [-9.0]]), None, "sigmoid", "cross_entropy")
        >>> arguments = jax.random.key(0), head, jnp.ones((1, 2)), jnp.array([1])
        >>> [round(float(explicit(*arguments, keep=0.5, tempered=on)), 1) for on in (False, True)]
        [20.2, 4.7]

    References:
        Wei, Kakade and Ma (2020), *The implicit and explicit regularization effects of dropout*.

        Tempering is derived in :doc:`/theory/substitutes`.
    """
    return _weighted_sum(key, Question(model, x, y, keep, noise, weights), tempered, explicit=1.0)


def implicit(
    key: Array,
    model: Model,
    x: PyTree,
    y: ArrayLike,
    *,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    noise: str | None = None,
) -> Array:
    r"""A term of mean 0 whose gradient has dropout's noise, to first order.

    .. math::
        \sum_j \sqrt{v_j} \; t_j \, \frac{\partial f}{\partial \xi_j}

    Here ξ is a unit's dropout multiplier, v is its variance, and t is a random sign.

    Args:
        key, model, x, y, keep, weights, noise: As for `loss`.

    Returns:
        A scalar, to be added to the clean loss.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from dropreg import Head
        >>> from dropreg.substitutes import implicit
        >>> x, y, head = jnp.ones((1, 1)), jnp.zeros((1, 1)), Head(jnp.ones((1, 1)))
        >>> abs(float(implicit(jax.random.key(0), head, x, y, keep=0.8)))  # 2·√(0.2/0.8)
        1.0

    References:
        Wei, Kakade and Ma (2020), *The implicit and explicit regularization effects of dropout*.
    """
    return _weighted_sum(key, Question(model, x, y, keep, noise, weights), False, implicit=1.0)
