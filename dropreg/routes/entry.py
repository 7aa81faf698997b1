"""The one way in: from a user's arguments to a checked `Case`, and through `jit` to a route."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.aliases import PyTree
from dropreg.core.checks import check_finite, is_traced, poison, valid_keep
from dropreg.core.objective import Objective
from dropreg.models.foreign import way_in
from dropreg.models.head import Head
from dropreg.models.linear import connections
from dropreg.models.masked import MIXES
from dropreg.models.net import DropoutNet
from dropreg.models.sites import DROPCONNECT, KeepLike
from dropreg.routes.case import Case

OVERFLOW = "the loss overflows or is undefined on these inputs under dropout"
# Stands for `y` where the loss does not matter.
NO_TARGETS: Any = object()


@runtime_checkable
class Trained(Protocol):
    """A fitted model, which knows its own dropout and the columns that it was fitted to."""

    @property
    def variables(self) -> PyTree: ...

    def under_dropout(
        self, x: PyTree, y: ArrayLike | None, keep: KeepLike
    ) -> tuple[DropoutNet, PyTree, ArrayLike | None, KeepLike]: ...


Model = Head | DropoutNet | Trained


def shared_sites(model: Model, x: PyTree) -> tuple[int, ...]:
    return model.shared_sites(x) if isinstance(model, DropoutNet) else ()


def check_case(
    model: Model,
    x: PyTree,
    y: ArrayLike | None,
    keep: KeepLike,
    noise: str | None = None,
    weights: ArrayLike | None = None,
) -> Case:
    """Shapes are always checked. Values that are traced cannot be, and make the result NaN."""
    if not isinstance(model, Head | DropoutNet):
        if not isinstance(model, Trained):
            raise TypeError(
                "the model must be a dropreg.Head, a fitted model or the result of "
                f"dropreg.{way_in(model) or 'from_flax'}, got {type(model).__name__}"
            )
        model, x, y, keep = model.under_dropout(x, y, keep)
    bound = model.bind(x)
    if noise == DROPCONNECT:
        bound = bound._replace(model=connections(bound.model))
    laws = bound.model.laws(keep, noise)
    if y is NO_TARGETS:
        bound = bound._replace(objective=Objective(bound.objective.activation, _no_loss, "indices"))
        y = np.zeros((bound.rows, *bound.model.logit_shape[1:]), np.int32)
    elif isinstance(model, DropoutNet):
        model.check_labels(x, y)
    objective, y, weights = bound.targets(y, weights)
    return Case(bound.model, laws, objective, bound.x, y, weights)


def _no_loss(output: Array, _: Array) -> Array:
    return jnp.zeros((), output.dtype)


def call_route[Result](
    route: Callable[..., Result], case: Case, *traced: PyTree, failure: str = "", **static: Hashable
) -> Result:
    """Compiles and calls `route(case, *traced, **static)`.

    A result that is NaN and not traced raises: it names the argument that holds NaN, or else says
    `failure`.
    """
    result, broken, mixes = _compiled(route, tuple(static.items()), case, traced)
    if not is_traced(broken) and broken and not any(map(is_traced, jax.tree.leaves(case))):
        if mixes:
            raise ValueError(MIXES)
        for leaf in jax.tree.leaves(case.x):
            check_finite("x", leaf)
        for path, leaf in jax.tree.leaves_with_path(case.model):
            name = path[0].name if case.is_head else "an array of the model's variables"
            check_finite(name, jnp.asarray(leaf))
        raise FloatingPointError(failure or OVERFLOW)
    return result


@partial(jax.jit, static_argnums=(0, 1))
def _compiled[Result](
    route: Callable[..., Result],
    static: tuple[tuple[str, Hashable], ...],
    case: Case,
    traced: tuple[PyTree, ...],
) -> tuple[Result, Array, Array]:
    mixes = case.model.mixes_examples(case.x)
    laws = [(valid_keep(law.keep) & (law.drop >= 0)).all() for law in case.noise]
    result = poison(route(case, *traced, **dict(static)), jnp.stack(laws).all() & ~mixes)
    broken = jnp.stack([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(result)]).any()
    return result, broken, mixes
