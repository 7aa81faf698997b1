"""Calling one of Flax's modules in training mode, but with its statistics frozen."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import flax.linen as nn

from dropreg.core.aliases import PyTree
from dropreg.core.checks import is_traced
from dropreg.models.foreign import NO_RATE
from dropreg.models.marks import site_scope

# The usual names of the switch between training and evaluation, as they stand in training.
TRAINING = {
    "train": True,
    "training": True,
    "is_train": True,
    "is_training": True,
    "deterministic": False,
}
_FROZEN = {"use_running_average": True, "update_stats": False}


class LayerClasses(NamedTuple):
    """The classes that matter in Linen, or in NNX."""

    dropout: type
    attention: type
    stateful: tuple[type, ...]

    def draws(self, module: object) -> bool:
        return isinstance(module, self.dropout | self.attention)


def _names_arguments(signature: inspect.Signature, inputs: Mapping[str, object]) -> bool:
    kinds = [each.kind for each in signature.parameters.values()]
    return (
        bool(inputs)
        and set(inputs) <= set(signature.parameters)
        and (len(inputs) > 1 or kinds[0] is inspect.Parameter.KEYWORD_ONLY)
    )


def call_with(
    switches: Mapping[str, bool],
    module: object,
    call: Callable[..., PyTree],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> PyTree:
    """Calls a module with those of the switches set that it has."""
    signature = inspect.signature(call)
    # A mapping of inputs goes by keyword to a model that has no place for it.
    if len(args) == 1 and isinstance(args[0], Mapping) and _names_arguments(signature, args[0]):
        kwargs, args = {**args[0], **kwargs}, ()
    if not any(name in signature.parameters or hasattr(module, name) for name in switches):
        return call(*args, **kwargs)
    arguments = signature.bind_partial(*args, **kwargs)
    before = {name: vars(module)[name] for name in switches if name in vars(module)}
    for name, value in switches.items():
        field = vars(module).get(name, ...)
        if name in signature.parameters:
            arguments.arguments[name] = value
        if field is None or isinstance(field, bool):
            # Linen's convention refuses a switch that is both a field and an argument.
            both = name in signature.parameters and isinstance(module, nn.Module)
            object.__setattr__(module, name, None if both else value)
    try:
        return call(*arguments.args, **arguments.kwargs)
    finally:  # a function may close over a module that its user has bound
        vars(module).update(before)


def call_layer(
    layers: LayerClasses,
    forced: bool,
    layer: object,
    name: str,
    call: Callable[..., PyTree],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> PyTree:
    if isinstance(layer, layers.stateful):
        return call_with(_FROZEN, layer, call, args, kwargs)
    if layers.draws(layer) and vars(layer).get("deterministic") is None:
        given = inspect.signature(call).bind_partial(*args, **kwargs).arguments
        forced |= given.get("deterministic") is None
    call = partial(call_with, TRAINING if forced else {}, layer, call, args, kwargs)
    if isinstance(layer, layers.dropout):
        rate = vars(layer)["rate"]
        if is_traced(rate) or not 0 <= rate < 1:
            raise ValueError(f"the rate of {name} must lie in [0, 1), got {rate}")
        object.__setattr__(layer, "rate", rate or NO_RATE)
    with site_scope(name):
        return call()
