"""Which regularisers act on which layers, and what each does to a kernel."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.aliases import PyTree
from dropreg.core.checks import as_real_array, check_keep, check_name, is_traced
from dropreg.networks.network import INPUT, Layer, Network, layers_of

PerLayer = float | Mapping[str, float] | None
# By (field, layer). What is absent is off, and costs nothing.
Strengths = dict[tuple[str, str], Any]

OFF = {
    "l1": 0.0,
    "l2": 0.0,
    "weight_decay": 0.0,
    "keep": 1.0,
    "max_norm": math.inf,
    "unit_norm": 0.0,
    "gamma": 0.0,
}
PENALTY_NAMES = (
    *("exact", "gaussian", "taylor"),
    *("explicit", "explicit+implicit", "matched_l2", "weighted_l2"),
)
_TINY_NORM = 1e-7


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regularizer:
    """Regularisers, freely combined. None means the model's default, which is mostly off.

    A per-layer field takes one value, or a mapping from a layer ("hidden_0") or a group of layers
    ("hidden", "left") to a value. Biases and batch-norm parameters are never regularised.

    Attributes:
        l1: Adds l1·Σ|w| to the loss. One value applies to every layer.
        l2: Adds l2·Σw², with no ½. One value applies to every layer.
        weight_decay: Shrinks kernels by learning_rate·weight_decay each step, outside the loss.
        keep: The probability that a hidden unit stays. In a model without hidden layers, that an
            input stays.
        input_keep: The probability that an input stays.
        max_norm: Caps the norm of each unit's incoming weights after each step. One value applies
            to the hidden layers, or to the only layer.
        unit_norm: Sets that norm to 1, on the same layers.
        gamma: The weight of a joint autoencoder's mean squared reconstruction error.
        penalty: Drop no units, and add this to the loss instead. "exact", "gaussian" and
            "taylor" are those routes, the last one tempered. "explicit", "explicit+implicit",
            "matched_l2" and "weighted_l2" are the terms in `substitutes`, from each batch.
    """

    l1: PerLayer = None
    l2: PerLayer = None
    weight_decay: PerLayer = None
    keep: PerLayer = None
    input_keep: float | None = None
    max_norm: PerLayer = None
    unit_norm: bool | Mapping[str, bool] | None = None
    gamma: float | None = None
    penalty: str | None = None

    def __post_init__(self) -> None:
        if self.penalty is not None:
            check_name("penalty", self.penalty, PENALTY_NAMES)
        for field, setting in self._numbers().items():
            by_layer = isinstance(setting, Mapping) and field not in ("input_keep", "gamma")
            for value in setting.values() if by_layer else [setting]:
                _check_value(field, value)

    def given(self) -> dict[str, Any]:
        return {field: value for field, value in vars(self).items() if value is not None}

    def _numbers(self) -> dict[str, Any]:
        return {field: value for field, value in self.given().items() if field != "penalty"}

    def strengths(self, model: Network) -> Strengths:
        """Every regulariser that is on in this model, by field and layer."""
        settings = {**model.default_regularizer, **self._numbers()}
        layers = layers_of(model)
        hidden = [layer for layer in layers if layer.hidden]
        if "gamma" in settings and "gamma" not in model.default_regularizer:
            raise ValueError("gamma applies only to a JointAutoencoder")
        if self.penalty and not settings.keys() & {"keep", "input_keep"}:
            raise ValueError(
                f"penalty={self.penalty!r} replaces sampled dropout, so it needs a keep"
            )
        if self.penalty and (model.reconstructs or getattr(model, "batch_norm", False)):
            raise ValueError(
                f"penalty={self.penalty!r} does not apply to an autoencoder, nor under batch norm, "
                "whose statistics tie examples' masks together; leave it out to sample masks"
            )
        if not hidden and "keep" in settings:
            if "input_keep" in settings or isinstance(settings["keep"], Mapping):
                raise ValueError("a model without hidden layers takes one keep or one input_keep")
            settings["input_keep"] = settings.pop("keep")

        strengths: Strengths = {}
        for field, setting in settings.items():
            if field in ("input_keep", "gamma"):
                strengths[field.removeprefix("input_"), INPUT] = setting
                continue
            allowed = hidden if field == "keep" else list(layers)
            usual = (hidden or allowed) if field.endswith("_norm") else allowed
            by_layer = (
                _select(field, setting, allowed)
                if isinstance(setting, Mapping)
                else {layer.name: setting for layer in usual}
            )
            strengths |= {(field, name): value for name, value in by_layer.items()}
        return {
            place: value
            for place, value in strengths.items()
            if is_traced(value) or value != OFF[place[0]]
        }


def _check_value(field: str, value: float) -> None:
    array = as_real_array(field, value)
    if array.shape:
        raise ValueError(f"{field} takes one number for a layer, got shape {array.shape}")
    if field.endswith("keep"):
        check_keep(array, field)
    elif not is_traced(array):
        if field == "unit_norm" and array not in (0, 1):
            raise ValueError(f"unit_norm must be True or False, got {value}")
        if field == "max_norm" and not array > 0:
            raise ValueError(f"max_norm must be positive, got {value}")
        if field != "max_norm" and not 0 <= array < np.inf:
            raise ValueError(f"{field} must be finite and not negative, got {value}")


def _select(field: str, setting: Mapping[str, float], layers: list[Layer]) -> dict[str, float]:
    groups = {layer.name: layer.name.rsplit("_", 1)[0] for layer in layers}
    for name in setting:
        check_name(f"layer for {field}", name, dict.fromkeys([*groups.values(), *groups]))
    by_group = {name: setting[group] for name, group in groups.items() if group in setting}
    return by_group | {name: setting[name] for name in groups if name in setting}


@jax.custom_jvp
def _abs(x: Array) -> Array:
    """With gradient 0 at 0, so that L1 leaves a zero weight alone."""
    return jnp.abs(x)


_abs.defjvps(lambda tangent, _, x: tangent * jnp.sign(x))


def penalties(params: PyTree, strengths: Strengths) -> dict[str, Array]:
    """The L1 and L2 terms of the loss."""
    dtype = jax.tree.leaves(params)[0].dtype
    totals = {"l1": jnp.zeros((), dtype), "l2": jnp.zeros((), dtype)}
    for (field, layer), strength in strengths.items():
        if field in totals:
            kernel = params[layer]["kernel"]
            totals[field] += strength * (_abs(kernel) if field == "l1" else kernel**2).sum()
    return totals


def map_kernels(params: PyTree, function: Callable[[str, Array], Array]) -> PyTree:
    """Replaces each layer's kernel by `function(name, kernel)`."""
    return {
        name: layer | {"kernel": function(name, layer["kernel"])} if "kernel" in layer else layer
        for name, layer in params.items()
    }


def decay(params: PyTree, strengths: Strengths, learning_rate: Array) -> PyTree:
    def shrink(name: str, kernel: Array) -> Array:
        rate = strengths.get(("weight_decay", name))
        return kernel if rate is None else kernel - learning_rate * rate * kernel

    return map_kernels(params, shrink)


def constrain(params: PyTree, strengths: Strengths) -> PyTree:
    def project(name: str, kernel: Array) -> Array:
        cap, unit = strengths.get(("max_norm", name)), strengths.get(("unit_norm", name))
        if cap is None and unit is None:
            return kernel
        norm = jnp.maximum(jnp.sqrt((kernel * kernel).sum(0, keepdims=True)), _TINY_NORM)
        target = norm if unit is None else jnp.where(unit > 0, 1, norm)
        return kernel * ((target if cap is None else jnp.minimum(target, cap)) / norm)

    return map_kernels(params, project)
