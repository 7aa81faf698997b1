"""The checked, compiled way in that every route shares."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.checks import (
    as_real_array,
    check_finite,
    check_inputs,
    check_keep,
    is_traced,
    valid_keep,
)
from dropreg.core.head import HasLastLayer, Head, HeadLike, check_head, working_dtype
from dropreg.core.losses import Loss, get_loss
from dropreg.core.numerics import matmul
from dropreg.core.targets import check_targets, dense_targets

Result = TypeVar("Result")


class Problem(NamedTuple):
    """A head on its data, all in one floating-point type.

    Attributes:
        head: The head, with a (d, k) kernel.
        x: Inputs, (n, d).
        y: Targets, (n, k).
        mean: The pre-activation without dropout, (n, k).
        keep: (d,).
        drop: 1 − keep, held apart because float32 cannot recover it from a keep near 1.
    """

    head: Head
    x: Array
    y: Array
    mean: Array
    keep: Array
    drop: Array

    @property
    def loss(self) -> Loss:
        loss = get_loss(self.head.activation, self.head.loss)
        return loss._replace(separable=loss.separable or self.mean.shape[1] == 1)

    def noise_cumulant(self, order: int) -> Array:
        """The second, third or fourth cumulant of each unit's multiplier ξ, (d,)."""
        keep, drop = self.keep, self.drop
        shape = {2: jnp.ones_like(keep), 3: drop - keep, 4: 1 - 6 * keep * drop}[order]
        return drop * shape / keep ** (order - 1)

    def cumulant(self, order: int) -> Array:
        """The second, third or fourth cumulant of each pre-activation, (n, k)."""
        return matmul(self.x**order, self.noise_cumulant(order)[:, None] * self.head.kernel**order)

    def covariance(self, x: Array) -> Array:
        """The covariance of the pre-activations for some rows of the inputs, (rows, k, k)."""
        weights, kernel = x**2 * self.noise_cumulant(2)[None], self.head.kernel
        return matmul(weights[:, None] * kernel.T[None], kernel[None])


class Arguments(NamedTuple):
    """A route's arguments, checked as far as they can be before tracing."""

    head: Head
    x: Any
    y: Any
    keep: Any
    drop: Any

    def run(
        self, route: Callable[..., Result], *traced: Any, failure: str = "", **static: Any
    ) -> Result:
        """Compiles and calls `route(problem, *traced, **static)`.

        A result that is NaN and not traced raises: it names the argument that holds NaN, or else
        says `failure`.
        """
        result, broken = _compiled(route, tuple(static.items()), self, traced)
        if not is_traced(broken) and broken:
            check_finite("x", self.x)
            check_finite("kernel", self.head.kernel)
            check_finite("bias", self.head.bias)
            if not any(map(is_traced, jax.tree.leaves(self))):
                raise FloatingPointError(
                    failure or "the loss overflows or is undefined on these inputs under dropout"
                )
        return result


def head_and_inputs(head: HeadLike, x: Any) -> tuple[Head, Any]:
    if isinstance(head, HasLastLayer):
        head, x = head.last_layer(x)
    head = check_head(head)
    return head, check_inputs(x, head.kernel.shape[0])


def check_arguments(model: HeadLike, x: Any, y: Any, keep: Any) -> Arguments:
    head, x = head_and_inputs(model, x)
    if isinstance(model, HasLastLayer) and np.ndim(y) == head.kernel.shape[1] == 1:
        y = as_real_array("y", y)[:, None]  # as `fit` took it
    y = check_targets(y, len(x), head.kernel.shape[1], head.activation, head.loss)
    keep = check_keep(keep)
    if keep.shape not in ((), x.shape[1:]):
        raise ValueError(f"keep must be a scalar or have shape {x.shape[1:]}, got {keep.shape}")
    dtype = working_dtype(head, x)
    if is_traced(keep):
        keep = keep.astype(np.float64 if keep.dtype == np.float64 else dtype)
    return Arguments(head, x, y, keep.astype(dtype), (1 - keep).astype(dtype))


@partial(jax.jit, static_argnums=(0, 1))
def _compiled(
    route: Callable[..., Any],
    static: tuple[tuple[str, Any], ...],
    arguments: Arguments,
    traced: tuple[Any, ...],
) -> tuple[Any, Array]:
    dtype = arguments.keep.dtype
    head, x, y, keep, drop = jax.tree.map(lambda leaf: leaf.astype(dtype), arguments)
    y = dense_targets(y, head.kernel.shape[1], head.activation, head.loss)
    mean = head.logits(x)
    valid = (valid_keep(keep) & (drop >= 0)).all() & jnp.isfinite(mean).all()
    valid &= jnp.isfinite(y).all()
    keep, drop = (jnp.broadcast_to(leaf, x.shape[1:]) for leaf in (keep, drop))
    result = route(Problem(head, x, y, mean, keep, drop), *traced, **dict(static))

    def poison(leaf: Array) -> Array:
        if leaf.dtype == bool:
            return leaf & valid
        # A product, not a `where`, so that gradients are NaN too.
        return leaf * jnp.where(valid, 1, jnp.nan).astype(dtype) if leaf.dtype == dtype else leaf

    result = jax.tree.map(poison, result)
    return result, jnp.stack([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(result)]).any()
