"""Linen models, NNX models and plain functions behind one call, with dropout on and norms frozen.

Flax's layers then draw their masks as they always do, and `flatten` finds the draws.
"""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from jax import Array

from dropreg.models.switches import TRAINING, Layers, call_layer, call_with

_LAYERS = Layers(nn.Dropout, nn.MultiHeadDotProductAttention, (nn.BatchNorm, nn.SpectralNorm))


class Mode(NamedTuple):
    """How to call a model.

    Attributes:
        forced: Put every submodule in training mode, and not only the model itself.
        streams: The names of the random streams to give a Linen model.
    """

    forced: bool
    streams: tuple[str, ...]


def _intercept(forced: bool, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    return call_layer(
        _LAYERS, forced, module, "/".join(module.path) if module.scope else "", call, args, kwargs
    )


def _apply_linen(
    mode: Mode, model: nn.Module, variables: Any, inputs: Any, key: Array, options: Any
) -> Any:
    method = options.pop("method", None) or "__call__"

    def call(module: nn.Module) -> Any:
        bound = getattr(module, method) if isinstance(method, str) else partial(method, module)
        return call_with(TRAINING, module, bound, inputs, options)

    # Fields are set on a copy beforehand as well, since `setup` may read them.
    fields: dict[str, Any] = {
        name: on for name, on in TRAINING.items() if isinstance(vars(model).get(name), bool)
    }
    rngs = {name: jax.random.fold_in(key, index) for index, name in enumerate(mode.streams)}
    return model.clone(**fields).apply(variables, rngs=rngs, method=call)


def _is_nnx(value: Any, kind: str) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, getattr(nnx, kind))


@dataclasses.dataclass(frozen=True)
class _ByIdentity:
    """Makes a static argument of what cannot be hashed, such as a module with a list in a field."""

    value: Any = dataclasses.field(compare=False)
    identity: int


def _static(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value, id(value))
    return value


def _unwrap(value: Any) -> Any:
    return value.value if isinstance(value, _ByIdentity) else value


@dataclasses.dataclass(frozen=True)
class Forward:
    """The static part of a model.

    `graphs` holds what has been traced. Equal instances do not share it, because a model's
    configuration, or what a function closes over, can change while it stays equal to itself.
    """

    model: Any
    options: tuple[tuple[str, Any], ...] = ()
    select: Callable[[Any], Array] | None = None
    # False for our own models, whose examples are known not to act on each other.
    may_mix: bool = True
    graphs: dict[Any, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __call__(self, mode: Mode, variables: Any, inputs: tuple[Any, ...], key: Array) -> Any:
        model = _unwrap(self.model)
        options = {name: _unwrap(value) for name, value in self.options}
        with nn.intercept_methods(partial(_intercept, mode.forced)):
            if isinstance(model, nn.Module):
                output = _apply_linen(mode, model, variables, inputs, key, options)
            elif _is_nnx(model, "GraphDef"):
                from dropreg.models import nnx_models

                output = nnx_models.apply(mode.forced, model, variables, inputs, key, options)
            else:
                output = model(
                    *(() if variables is None else (variables,)), *inputs, key, **options
                )
        return self.select(output) if self.select else output


def split_model(
    model: Any, variables: Any, select: Any, options: Mapping[str, Any]
) -> tuple[Forward, Any]:
    """A model's static part, and its arrays as they are now."""
    if _is_nnx(model, "Module"):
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
    frozen = tuple((name, _static(value)) for name, value in sorted(options.items()))
    return Forward(_static(model), frozen, select), jax.tree.map(lambda leaf: leaf, variables)
