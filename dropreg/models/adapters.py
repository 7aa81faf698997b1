"""Linen models, NNX models and plain functions behind one call, with dropout on and norms frozen.

Flax's layers then draw their masks as they always do, and `flatten` finds the draws.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.aliases import PyTree
from dropreg.models.foreign import Adapter, Mode, check_way_in, is_instance
from dropreg.models.graph import Graph
from dropreg.models.marks import site_scope
from dropreg.models.switches import TRAINING, LayerClasses, call_layer, call_with

_LAYERS = LayerClasses(nn.Dropout, nn.MultiHeadDotProductAttention, (nn.BatchNorm, nn.SpectralNorm))

# A jitted block is traced once and remembered, with whatever an interceptor did to it then.
_TRACING_MODE = jax.make_user_context()


def _intercept(
    forced: bool,
    call: Callable[..., PyTree],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    context: nn.module.InterceptorContext,
) -> PyTree:
    module = context.module
    name = "/".join(module.path) if module.scope else ""
    if context.method_name == "__call__":
        return call_layer(_LAYERS, forced, module, name, call, args, kwargs)
    with site_scope(name):
        return call(*args, **kwargs)


def _apply_linen(
    mode: Mode,
    model: nn.Module,
    variables: PyTree,
    inputs: tuple[PyTree, ...],
    key: Array,
    options: dict[str, Any],
) -> PyTree:
    method = options.pop("method", None) or "__call__"

    def call(module: nn.Module) -> PyTree:
        bound = getattr(module, method) if isinstance(method, str) else partial(method, module)
        return call_with(TRAINING, module, bound, inputs, options)

    # Fields are set on a copy beforehand as well, since `setup` may read them.
    fields: dict[str, Any] = {
        name: on for name, on in TRAINING.items() if isinstance(vars(model).get(name), bool)
    }
    rngs = {name: jax.random.fold_in(key, index) for index, name in enumerate(mode.streams)}
    # What the model writes to a collection, such as a counter, is thrown away.
    writable = flax.core.DenyList("params")
    return model.clone(**fields).apply(variables, rngs=rngs, method=call, mutable=writable)[0]


@dataclasses.dataclass(frozen=True)
class _ByIdentity:
    """Makes a static argument of what cannot be hashed, such as a module with a list in a field."""

    value: object = dataclasses.field(compare=False)
    identity: int


def _static(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value, id(value))
    return value


def _unwrap(value: object) -> Any:
    return value.value if isinstance(value, _ByIdentity) else value


@dataclasses.dataclass
class _Checked:
    """How many rows of logits have been compared with the framework's own."""

    rows: int = 0


@dataclasses.dataclass(frozen=True)
class Forward:
    """The static part of a model.

    `graphs` holds what has been traced. Equal instances do not share it, because a model's
    configuration, or what a function closes over, can change while it stays equal to itself.
    """

    model: Any
    options: tuple[tuple[str, Hashable], ...] = ()
    select: Callable[[PyTree], Array] | None = None
    # False for our own models, whose examples are known not to act on each other.
    may_mix: bool = True
    graphs: dict[Hashable, Graph] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )
    checked: _Checked = dataclasses.field(default_factory=_Checked, compare=False, repr=False)

    def _options(self) -> dict[str, Any]:
        return {name: _unwrap(value) for name, value in self.options}

    def __call__(
        self, mode: Mode, variables: PyTree, inputs: tuple[PyTree, ...], key: Array
    ) -> PyTree:
        model, options = _unwrap(self.model), self._options()
        if isinstance(model, Adapter):
            return model.apply(mode, variables, inputs, key, options)
        with nn.intercept_methods(partial(_intercept, mode.forced)), _TRACING_MODE(mode):
            if isinstance(model, nn.Module):
                output = _apply_linen(mode, model, variables, inputs, key, options)
            elif isinstance(model, tuple):
                from dropreg.models import nnx_models

                output = nnx_models.apply(mode.forced, model, variables, inputs, key, options)
            else:
                output = model(
                    *(() if variables is None else (variables,)), *inputs, key, **options
                )
        return self.select(output) if self.select else output

    def reference(self, variables: PyTree, inputs: tuple[PyTree, ...]) -> Array | np.ndarray | None:
        """The logits by another framework's own means."""
        return self.model.reference(variables, inputs, self._options())

    def trainable(self, variables: PyTree) -> list[bool]:
        """Whether each leaf is a weight, and not a statistic, a counter or a key."""
        model, leaves = _unwrap(self.model), jax.tree.leaves_with_path(variables)
        if isinstance(model, Adapter):
            chosen = model.trainable(variables)
        elif isinstance(model, tuple):
            from dropreg.models import nnx_models

            chosen = nnx_models.trainable(variables)
        else:
            collections = isinstance(variables, Mapping) and "params" in variables
            chosen = [not collections or path[0].key == "params" for path, _ in leaves]
        real = (jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating) for _, leaf in leaves)
        return [all(each) for each in zip(chosen, real, strict=True)]


def frozen(options: Mapping[str, object]) -> tuple[tuple[str, Hashable], ...]:
    return tuple((name, _static(value)) for name, value in sorted(options.items()))


def split_model(
    model: Any,
    variables: PyTree,
    select: Callable[[PyTree], Array] | None,
    options: Mapping[str, object],
) -> tuple[Forward, PyTree]:
    """A model's static part, and its arrays as they are now."""
    check_way_in(model, "from_flax", takes_functions=True)
    if is_instance(model, "flax.nnx", "Module"):
        from dropreg.models import nnx_models

        if variables is not None:
            raise TypeError("an NNX model holds its own variables; pass none")
        model, variables = nnx_models.split(model)
    elif isinstance(model, nn.Module):
        if not isinstance(variables, Mapping):
            raise TypeError("a Linen model needs its variables, as model.init returns them")
    elif isinstance(model, type) or not callable(model):
        raise TypeError(
            f"model must be a Linen or NNX module, or a function(variables, x, key); got {model!r}"
        )
    return Forward(_static(model), frozen(options), select), jax.tree.map(
        lambda leaf: leaf, variables
    )
