"""The exact mean of any function of a dropout mask, for use in conjectures."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import batching
from jax.typing import ArrayLike

from dropreg.core.aliases import PyTree
from dropreg.core.checks import check_keep
from dropreg.core.noise import Bernoulli

_MAX_UNITS = 20
_MASKS_AT_ONCE = 256

# While a proof is traced, multipliers are symbols, and a mean replaces their powers by moments.
SYMBOLIC = jax.make_user_context(False)
MULTIPLIERS, MEAN = core.Primitive("dropreg_multipliers"), core.Primitive("dropreg_mean")
MULTIPLIERS.def_abstract_eval(lambda keep, *, normal: keep)
batching.defvectorized(MULTIPLIERS)
MEAN.multiple_results = True
MEAN.def_abstract_eval(lambda _, *values: values)
batching.fancy_primitive_batchers[MEAN] = lambda _, arrays, axes: (MEAN.bind(*arrays), axes[1:])


def symbolic_mean(function: Callable[[Array], PyTree], keep: Array, normal: bool = False) -> PyTree:
    """Over multipliers with these keeps, or over normal ones. It can be traced, but not run."""
    multipliers = MULTIPLIERS.bind(keep, normal=normal)
    leaves, structure = jax.tree.flatten(function(multipliers))
    leaves = [jnp.asarray(leaf, keep.dtype) for leaf in leaves]
    return jax.tree.unflatten(structure, MEAN.bind(multipliers, *leaves))


def mean_over_masks(
    function: Callable[[Array], PyTree], shape: int | tuple[int, ...], *, keep: ArrayLike
) -> PyTree:
    r"""The exact mean of a function over all dropout masks. It is differentiable, in `keep` too.

    .. math::
        \mathbb{E}\, g(\xi) = \sum_{\delta \in \{0, 1\}^d} g(\delta / p)
        \prod_j p_j^{\delta_j} (1 - p_j)^{1 - \delta_j}

    Here p is `keep`.

    Args:
        function: From multipliers of this shape, each 0 or 1/keep, to an array or a pytree.
        shape: Of at most 20 entries.
        keep: A scalar, or an array that broadcasts to `shape`.

    Returns:
        The mean, with the structure of the function's result.

    Example:
        >>> from dropreg.claims import mean_over_masks
        >>> round(float(mean_over_masks(lambda xi: xi.sum() ** 2, 2, keep=0.8)), 4)  # 2² + 2/4
        4.5
    """
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    units = math.prod(shape)
    if units > _MAX_UNITS:
        raise ValueError(
            f"{units} units are too many to enumerate (the limit is {_MAX_UNITS}); use a smaller "
            "shape, or give the conjecture an argument named key and sample"
        )
    chance = jnp.broadcast_to(jnp.asarray(check_keep(keep), float), shape)
    if SYMBOLIC.value:
        return symbolic_mean(function, chance)

    def value(kept: Array) -> PyTree:
        result = function(jnp.where(kept.reshape(shape), 1 / chance, 0))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, chance.dtype), result)

    law = Bernoulli(chance.ravel(), 1 - chance.ravel())
    return law.expectation(jax.vmap(value, out_axes=-1), _MASKS_AT_ONCE)
