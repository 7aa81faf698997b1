"""The L2 penalty that matches dropout, in the form that a training loop takes."""

import dataclasses
import warnings
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.aliases import PyTree
from dropreg.core.checks import check_key
from dropreg.core.names import by_name, name_of
from dropreg.models.head import Head
from dropreg.models.net import DropoutNet
from dropreg.models.sites import DROPCONNECT, KeepLike
from dropreg.routes import strengths as route
from dropreg.routes.batches import Question, pool_batches
from dropreg.routes.case import Case
from dropreg.routes.entry import Model, call_route
from dropreg.routes.matching import probes_for_links

_SAMPLES = 64
# Exact strengths take a backward pass for each logit, which a training loop cannot afford.
_MOST_EXACT_LOGITS = 64


def l2_strengths(
    model: Model,
    x: PyTree | Iterable[PyTree],
    y: ArrayLike | None = None,
    *,
    weighted: bool = False,
    keep: KeepLike = None,
    weights: ArrayLike | None = None,
    noise: str | None = None,
    key: Array | None = None,
    progress: bool | None = None,
) -> PyTree:
    r"""The L2 strength of each weight that approximates the penalty, at the model as it is now.

    .. math::
        R \approx \sum_w \lambda_w \, w^2

    Args:
        model, x, y, keep, weights, noise, progress: As for `penalty.taylor`.
        weighted: With False, all weights of a kernel share the λ that `by_layer` reports. With
            True, each has its own, from the size of its input and the curvature at its output.
        key: For probes, which are used if an example has many logits. Without it, the strengths
            are exact, at the cost of a backward pass for each logit.

    Returns:
        A pytree like the model's `variables`, or for a `Head` like the head, with 0 wherever no L2
        acts. It has no gradient. A warning names any site that no L2 matches.

    Example:
        >>> import jax.numpy as jnp
        >>> from dropreg import Head
        >>> from dropreg.substitutes import l2_strengths
        >>> x, y, head = jnp.array([[1.0, 3.0]]), jnp.zeros((1, 1)), Head(jnp.ones((2, 1)))
        >>> l2_strengths(head, x, y, keep=0.8, weighted=True).kernel.tolist()  # x²·0.2/0.8
        [[0.25], [2.25]]

    References:
        The derivation is in :doc:`/theory/substitutes`.
    """
    unmatched: dict[str, None] = {}

    def one(case: Case, key: Array | None) -> dict[int, Array]:
        unmatched.update(dict.fromkeys(route.unmatched(case)))
        probes = 0 if case.is_head else probes_for_links(case, key, _SAMPLES, _MOST_EXACT_LOGITS)
        return call_route(route.strengths, case, key, weighted=bool(weighted), num_probes=probes)

    question = Question(model, x, y, keep, noise, weights)
    found = pool_batches(one, question, None if key is None else check_key(key), progress)
    if unmatched:
        warnings.warn(
            f"no L2 on the model's weights matches {', '.join(map(repr, unmatched))}, so these "
            "strengths leave out that dropout; substitutes.explicit includes it",
            RuntimeWarning,
            stacklevel=2,
        )
    if isinstance(model, Head):
        kernel = found[0]
        if noise == DROPCONNECT:
            kernel = kernel.sum(1).reshape(-1, kernel.shape[1])
        bias = None if model.bias is None else jnp.zeros(jnp.shape(model.bias), kernel.dtype)
        return dataclasses.replace(model, kernel=kernel, bias=bias)
    # A fitted model's network holds its variables first, and then its scaling.
    leaves, structure = jax.tree.flatten(model.variables)
    return jax.tree.unflatten(
        structure, [found.get(at, jnp.zeros(())) for at in range(len(leaves))]
    )


def _is_real(leaf: ArrayLike) -> bool:
    return bool(jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating))


def _like(strengths: PyTree, variables: PyTree) -> PyTree:
    """The strength of each array among the variables, which may be only those that are trained."""
    named = by_name(strengths)
    if unknown := [name for name in by_name(variables, named) if name not in named]:
        raise ValueError(f"there are no strengths for {unknown[:4]}, only for {list(named)[:4]}, …")
    return jax.tree.map_with_path(lambda path, _: named.get(name_of(path)), variables)


def l2(strengths: PyTree, variables: PyTree) -> Array:
    r"""An L2 penalty with a strength for each weight, and no factor of ½.

    .. math::
        \sum_w \lambda_w \, w^2

    Args:
        strengths: From `l2_strengths`, or any part of that.
        variables: Some or all of the weights, under the same names; or a `DropoutNet`.

    Returns:
        A scalar, to be added to the clean loss.

    Example:
        >>> import jax.numpy as jnp
        >>> from dropreg.substitutes import l2
        >>> float(l2({"kernel": jnp.array([0.5, 0.0])}, {"kernel": jnp.array([2.0, 7.0])}))
        2.0
    """

    def term(strength: Array, weight: Array) -> Array:
        return jnp.sum(strength * weight**2).astype(float) if _is_real(weight) else jnp.zeros(())

    variables = variables.variables if isinstance(variables, DropoutNet) else variables
    own, weights = by_name(_like(strengths, variables)), by_name(variables)
    return jnp.stack([term(strength, weights[name]) for name, strength in own.items()]).sum()


def add_l2(strengths: PyTree) -> optax.GradientTransformation:
    r"""Adds the gradient of `l2` to an optimiser's gradients.

    .. math::
        g \leftarrow g + 2 \lambda w

    Args:
        strengths: With the names of the parameters that the optimiser is given, and any others.

    Returns:
        An optax transformation, which goes before the optimiser in a chain.

    Example:
        >>> import jax.numpy as jnp, optax
        >>> from dropreg.substitutes import add_l2
        >>> optimizer = optax.chain(add_l2(jnp.array([0.5])), optax.sgd(0.25))
        >>> params = jnp.array([2.0])
        >>> optimizer.update(jnp.zeros(1), optimizer.init(params), params)[0].tolist()
        [-0.5]
    """

    def update(gradients: PyTree, params: PyTree) -> PyTree:
        if params is None:
            raise ValueError("add_l2 needs the weights; call update(gradients, state, params)")
        return jax.tree.map(
            lambda g, s, w: g + 2 * s * w, gradients, _like(strengths, params), params
        )

    return optax.stateless(update)
