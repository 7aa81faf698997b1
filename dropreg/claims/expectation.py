"""The exact mean of any function of a dropout mask, for use in conjectures."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.checks import check_keep
from dropreg.core.noise import Bernoulli

_MAX_UNITS = 20
_MASKS_AT_ONCE = 256


def mean_over_masks(
    function: Callable[[Array], Any], shape: int | tuple[int, ...], *, keep: ArrayLike
) -> Any:
    """E function(ξ), exactly, by listing every mask. It is differentiable, in `keep` too.

    Args:
        function: From multipliers of this shape, each 0 or 1/keep, to an array or a pytree.
        shape: Of at most 20 entries.
        keep: A scalar, or an array that broadcasts to `shape`.

    >>> round(float(mean_over_masks(lambda xi: xi.sum() ** 2, 2, keep=0.8)), 4)  # 2² + 2·0.2/0.8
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

    def value(kept: Array) -> Any:
        result = function(jnp.where(kept.reshape(shape), 1 / chance, 0))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, chance.dtype), result)

    law = Bernoulli(chance.ravel(), 1 - chance.ravel())
    return law.expectation(jax.vmap(value, out_axes=-1), _MASKS_AT_ONCE)
