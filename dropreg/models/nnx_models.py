"""NNX models. This file is imported only for them, as NNX is slow to load and tied to one JAX."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from dropreg.core.aliases import PyTree
from dropreg.models.foreign import same_states
from dropreg.models.marks import unshared
from dropreg.models.switches import TRAINING, LayerClasses, call_layer, call_with

_LAYERS = LayerClasses(nnx.Dropout, nnx.MultiHeadAttention, (nnx.BatchNorm, nnx.SpectralNorm))
# The model's structure, and for each random stream the first that is in the same state.
type _Static = tuple[nnx.GraphDef, tuple[int, ...]]


def _take_over(forced: bool, module: nnx.Module, name: str, keys: Iterator[Array]) -> None:
    """NNX has no interceptors, so our copy of a module gets a subclass."""
    original: Any = type(module)

    def call(self: nnx.Module, *args: object, **kwargs: object) -> PyTree:
        lacks_key = vars(self).get("rngs") is None and kwargs.get("rngs") is None
        if _LAYERS.draws(self) and lacks_key:
            kwargs["rngs"] = nnx.Rngs(unshared(next(keys)))
        return call_layer(
            _LAYERS, forced, self, name, original.__call__.__get__(self), args, kwargs
        )

    object.__setattr__(
        module, "__class__", type(original)(original.__name__, (original,), {"__call__": call})
    )


def _streams(model: nnx.Module) -> list[nnx.RngStream]:
    return [each for _, each in nnx.iter_graph(model) if isinstance(each, nnx.RngStream)]


def _rekey(model: nnx.Module, firsts: tuple[int, ...], keys: Iterator[Array]) -> None:
    """Makes the model's own streams depend on our key. Those that were in one state stay so."""
    fresh = [next(keys) for _ in firsts]
    for stream, first in zip(_streams(model), firsts, strict=True):
        shape = stream.key[...].shape
        stream.key.set_value(jax.random.split(fresh[first], shape) if shape else fresh[first])
        stream.count.set_value(jnp.zeros_like(stream.count[...]))


def apply(
    forced: bool,
    static: _Static,
    state: nnx.State,
    inputs: tuple[PyTree, ...],
    key: Array,
    options: dict[str, Any],
) -> PyTree:
    graphdef, firsts = static
    model = nnx.merge(graphdef, state)
    keys = (jax.random.fold_in(key, index) for index in itertools.count())
    _rekey(model, firsts, keys)
    # After `model.eval()` all is turned on again, but a part that alone was turned off stays so.
    layers = [each for _, each in nnx.iter_graph(model) if _LAYERS.draws(each)]
    evaluating = forced or all(vars(each).get("deterministic") for each in layers)
    call = getattr(model, options.pop("method", None) or "__call__")
    for path, module in list(nnx.iter_graph(model)):
        if isinstance(module, nnx.Module):
            for name, value in TRAINING.items():  # as `model.train()` does
                if evaluating and isinstance(vars(module).get(name), bool):
                    setattr(module, name, value)
            if (
                _LAYERS.draws(module)
                or isinstance(module, _LAYERS.stateful)
                or (forced and callable(module))
            ):
                _take_over(forced, module, "/".join(map(str, path)), keys)
    if "rngs" in inspect.signature(call).parameters:
        options = options | {"rngs": nnx.Rngs(next(keys))}
    return call_with(TRAINING, model, call, inputs, options)


def split(model: nnx.Module) -> tuple[_Static, nnx.State]:
    """What is static, which includes the streams that are in the same state, and the arrays."""
    states = [(jax.random.key_data(each.key[...]), each.count[...]) for each in _streams(model)]
    graphdef, state = nnx.split(model)
    return (graphdef, tuple(same_states(states))), state


def trainable(state: nnx.State) -> list[bool]:
    parts = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return [isinstance(part, nnx.Param) for part in parts for _ in jax.tree.leaves(part)]
