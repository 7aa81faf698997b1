"""NNX models. This file is imported only for them, as NNX is slow to load and tied to one JAX."""

import inspect
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx
from jax import Array

from dropreg.core.checks import is_traced
from dropreg.models.switches import TRAINING, Layers, call_layer, call_with

_LAYERS = Layers(nnx.Dropout, nnx.MultiHeadAttention, (nnx.BatchNorm, nnx.SpectralNorm))


def _take_over(forced: bool, module: Any, name: str, keys: Iterator[Array]) -> None:
    """NNX has no interceptors, so our copy of a module gets a subclass."""
    original: Any = type(module)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _LAYERS.draws(self) and vars(self).get("rngs") is None and kwargs.get("rngs") is None:
            kwargs["rngs"] = nnx.Rngs(next(keys))
        return call_layer(
            _LAYERS, forced, self, name, original.__call__.__get__(self), args, kwargs
        )

    object.__setattr__(
        module, "__class__", type(original)(original.__name__, (original,), {"__call__": call})
    )


def apply(forced: bool, graphdef: Any, state: Any, inputs: Any, key: Array, options: Any) -> Any:
    model = nnx.merge(graphdef, state)
    keys = (jax.random.fold_in(key, index) for index in itertools.count())
    call = getattr(model, options.pop("method", None) or "__call__")
    for path, module in list(nnx.iter_graph(model)):
        if isinstance(module, nnx.Module):
            for name, value in TRAINING.items():  # as `model.train()` does
                if isinstance(vars(module).get(name), bool):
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


def _warn_of_equal_streams(model: nnx.Module) -> None:
    layers = [each for _, each in nnx.iter_graph(model) if _LAYERS.draws(each)]
    streams = {
        id(stream): stream for each in layers if (stream := vars(each).get("rngs")) is not None
    }
    states = [(jax.random.key_data(each.key[...]), each.count[...]) for each in streams.values()]
    if not any(map(is_traced, jax.tree.leaves(states))) and len(
        {str(jax.device_get(each)) for each in states}
    ) < len(states):
        warnings.warn(
            "some dropout layers of this model have random streams in the same state, so it draws "
            "the same masks in them; they are measured as independent",
            RuntimeWarning,
            stacklevel=5,
        )


def split(model: nnx.Module) -> Any:
    _warn_of_equal_streams(model)
    return nnx.split(model)
