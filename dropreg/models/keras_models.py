"""Keras 3 models on JAX. This file is imported only for them."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import jax
import keras
import numpy as np
from jax import Array

from dropreg.core.aliases import PyTree
from dropreg.models.foreign import NO_RATE, Adapter, Mode, same_states
from dropreg.models.marks import site_scope

_SQUASHING = {keras.activations.softmax: "softmax", keras.activations.sigmoid: "sigmoid"}
# A layer, one of its fields, and the value to give that.
type _Change = tuple[keras.Layer, str, object]


@contextlib.contextmanager
def _patched(changes: list[_Change]) -> Iterator[None]:
    """Keras cannot copy every model, so its layers are changed for one call, and then put back."""
    with contextlib.ExitStack() as stack:
        for layer, name, value in changes:
            fields = vars(layer)
            if name in fields:
                stack.callback(fields.__setitem__, name, fields[name])
            else:
                stack.callback(fields.pop, name)
            fields[name] = value
        yield


def _layers(layer: keras.Layer, path: str = "") -> Iterator[tuple[str, keras.Layer]]:
    yield path, layer
    for each in layer._flatten_layers(include_self=False, recursive=False):
        yield from _layers(each, f"{path}/{each.name}".lstrip("/"))


def _last_layer(model: keras.Layer) -> keras.Layer:
    """Of a sequential or a functional model with one output."""
    outputs = getattr(model, "outputs", None) or []
    return _last_layer(outputs[0]._keras_history.operation) if len(outputs) == 1 else model


def _call(
    call: Callable[..., PyTree], name: str, frozen: bool, *args: object, **kwargs: object
) -> PyTree:
    with site_scope(name):
        return call(*args, **kwargs | ({"training": False} if frozen else {}))


class KerasModel(Adapter):
    """With `wants_logits`, a last softmax or sigmoid is left out, and named in `activation`."""

    def __init__(
        self, model: keras.Layer, select: Callable[[PyTree], Array] | None, wants_logits: bool
    ) -> None:
        if keras.backend.backend() != "jax":
            raise ValueError(
                "from_keras needs Keras on JAX; set KERAS_BACKEND=jax before importing it"
            )
        if not model.built:
            raise ValueError("the Keras model has no weights yet; call it once, or build it")
        self._model, self._select = model, select or (lambda output: output)
        self._layers = {id(each): (name, each) for name, each in reversed([*_layers(model)])}
        seeds = [
            each.state for _, layer in self._layers.values() for each in layer._seed_generators
        ]
        firsts = same_states([seed.value for seed in seeds])
        self._seeds = {id(seed): first for seed, first in zip(seeds, firsts, strict=True)}
        self._variables = [each for each in model.variables if id(each) not in self._seeds]

        last = _last_layer(model)
        self.activation, self._unsquashed = None, list[_Change]()
        if wants_logits and select is None and isinstance(last, keras.layers.Softmax):
            self.activation, self._unsquashed = "softmax", [(last, "call", lambda x, **_: x)]
        elif wants_logits and select is None and getattr(last, "activation", None) in _SQUASHING:
            self.activation = _SQUASHING[last.activation]
            self._unsquashed = [(last, "activation", keras.activations.linear)]

    def arrays(self) -> list[Array]:
        """Copies, since training in Keras gives the memory of its arrays away."""
        return [jax.numpy.array(each.value) for each in self._variables]

    def trainable(self, variables: PyTree) -> list[bool]:
        return [each.trainable for each in self._variables]

    def _run(
        self,
        variables: PyTree,
        inputs: tuple[PyTree, ...],
        key: Array,
        changes: list[_Change],
        **options: object,
    ) -> Array:
        values = dict(zip(map(id, self._variables), variables, strict=True))
        for seed, first in self._seeds.items():
            values[seed] = jax.random.key_data(jax.random.fold_in(key, first))
        model = self._model
        parts = model.trainable_variables, model.non_trainable_variables
        with _patched([*changes, *self._unsquashed]):
            output, _ = model.stateless_call(
                *([values[id(each)] for each in part] for part in parts), *inputs, **options
            )
        return self._select(output)

    def apply(
        self,
        mode: Mode,
        variables: PyTree,
        inputs: tuple[PyTree, ...],
        key: Array,
        options: dict[str, object],
    ) -> Array:
        changes: list[_Change] = []
        for name, layer in self._layers.values():
            frozen = isinstance(
                layer, keras.layers.BatchNormalization | keras.layers.SpectralNormalization
            )
            changes.append((layer, "call", partial(_call, layer.call, name, frozen)))
            if isinstance(layer, keras.layers.Dropout):
                changes.append((layer, "rate", layer.rate or NO_RATE))
        return self._run(variables, inputs, key, changes, **{"training": True} | options)

    def reference(
        self, variables: PyTree, inputs: tuple[PyTree, ...], options: dict[str, object]
    ) -> np.ndarray:
        options = options | {"training": False}
        return np.asarray(self._run(variables, inputs, jax.random.key(0), [], **options))
