"""Means over masks straight from their definition, sharing no formula with what is on trial."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from dropreg.claims.claim import Sampled
from dropreg.claims.instances import Instance
from dropreg.claims.supply import NARROW_WIDTH

ArrayFunction = Callable[[np.ndarray], np.ndarray]

_ACTIVATIONS: dict[str, ArrayFunction] = {
    "identity": lambda z: z,
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "relu": lambda z: np.maximum(z, 0),
    "softmax": lambda z: special.softmax(z, axis=-1),
    "exp": np.exp,
}
# Derivatives, in terms of the activation's own value.
SLOPES: dict[str, ArrayFunction] = {
    "sigmoid": lambda a: a * (1 - a),
    "tanh": lambda a: 1 - a**2,
    "relu": lambda a: (a > 0).astype(float),
}
_DRAWS_AT_ONCE = 2**18
# With fewer rows, each gets more samples, so that the error bar stays as small.
_ENOUGH_ROWS = 1000


def all_masks(units: int, keep: float) -> tuple[np.ndarray, np.ndarray]:
    """Every vector of multipliers, (2ᵘ, u), and the probability of each."""
    masks = np.array(list(itertools.product((0, 1), repeat=units)))
    return masks / keep, np.where(masks, keep, 1 - keep).prod(1)


def logits(instance: Instance, multipliers: float | np.ndarray = 1) -> np.ndarray:
    return (multipliers * instance.x) @ instance["kernel"] + instance["bias"]


def output(instance: Instance) -> ArrayFunction:
    return _ACTIVATIONS[instance.activation]


def log_probabilities(instance: Instance, z: np.ndarray) -> np.ndarray:
    """Of each class, along a new last axis of (yes, no) for sigmoid outputs."""
    if instance.activation == "softmax":
        return special.log_softmax(z, axis=-1)
    return special.log_expit(np.stack([z, -z], axis=-1))


def loss(instance: Instance) -> ArrayFunction:
    y = instance.y
    if instance.loss == "squared":
        return lambda z: ((output(instance)(z) - y) ** 2).sum(-1)
    if instance.loss == "poisson":
        return lambda z: (np.exp(z) - y * z).sum(-1)
    if instance.activation == "softmax":
        return lambda z: -(y * log_probabilities(instance, z)).sum(-1)
    return lambda z: -(np.stack([y, 1 - y], -1) * log_probabilities(instance, z)).sum((-1, -2))


def mean_over_masks(function: ArrayFunction, instance: Instance) -> np.ndarray:
    """E function(z) for a head, by listing every mask."""
    multipliers, chances = all_masks(instance.x.shape[1], instance.keep)
    return np.tensordot(chances, function(logits(instance, multipliers[:, None])), axes=1)


def mean_over_one_mask(function: ArrayFunction, instance: Instance) -> np.ndarray:
    """E function(z) if all inputs stay or drop together."""
    multipliers, chances = all_masks(1, instance.keep)
    return np.tensordot(chances, function(logits(instance, multipliers[:, None])), axes=1)


def mean_change(function: ArrayFunction, instance: Instance) -> np.ndarray:
    """E function(z) − function(μ)."""
    clean = function(logits(instance))
    return mean_over_masks(lambda z: function(z) - clean, instance)


def row_penalties(instance: Instance) -> np.ndarray:
    return mean_change(loss(instance), instance)


def sampled_penalty(
    instance: Instance, draw: Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
) -> Sampled:
    """A head's penalty by plain sampling, with multipliers from `draw(rng, shape)`.

    That may add a leading axis of dependent draws, such as mirror images, to make one sample.
    """
    rng, function, x = np.random.default_rng(instance.seed), loss(instance), instance.x
    samples = instance.num_samples * max(_ENOUGH_ROWS // len(x), 1)
    clean, block = function(logits(instance)), max(_DRAWS_AT_ONCE // x.size, 1)
    total, squares = np.zeros(len(x)), np.zeros(len(x))
    for start in range(0, samples, block):
        multipliers = draw(rng, (min(block, samples - start), *x.shape))
        change = function(logits(instance, multipliers)) - clean
        change = change.mean(0) if change.ndim == 3 else change
        total += change.sum(0)
        squares += (change**2).sum(0)
    variances = np.maximum(squares - total**2 / samples, 0) / (samples - 1)
    return Sampled(total.mean() / samples, np.sqrt(variances.mean() / samples / len(x)))


def true_penalty(instance: Instance) -> float | Sampled:
    """A head's penalty: by enumeration if it is narrow, else by plain sampling."""
    if instance.x.shape[1] <= NARROW_WIDTH:
        return row_penalties(instance).mean()
    keep = instance.keep
    return sampled_penalty(instance, lambda rng, shape: (rng.random(shape) < keep) / keep)


class Pass(NamedTuple):
    """A network's last pre-activation, and each layer's input before its multipliers."""

    z: np.ndarray
    inputs: list[np.ndarray]


def network_masks(instance: Instance) -> tuple[list[np.ndarray], np.ndarray]:
    """Every layer's multipliers, (masks, 1, width), and their probabilities.

    An array named amplitude shrinks the multipliers towards 1.
    """
    widths = [len(kernel) for kernel, _ in instance.layers]
    multipliers, chances = all_masks(sum(widths), instance.keep)
    multipliers = 1 + instance.arrays.get("amplitude", 1) * (multipliers[:, None] - 1)
    return np.split(multipliers, np.cumsum(widths)[:-1], axis=-1), chances


def forward(instance: Instance, multipliers: list[np.ndarray] | None = None) -> Pass:
    inputs: list[np.ndarray] = []
    z = instance.x
    for (kernel, bias), factor in zip(
        instance.layers, multipliers or itertools.repeat(1), strict=False
    ):
        inputs.append(output(instance)(z) if inputs else z)
        z = (factor * inputs[-1]) @ kernel + bias
    return Pass(z, inputs)


def backward(
    instance: Instance, passed: Pass, error: np.ndarray, multipliers: list[np.ndarray] | None = None
) -> list[np.ndarray]:
    """The loss's gradient in each layer's pre-activation, given that in the last one's."""
    errors = [error]
    for depth in range(len(instance.layers) - 1, 0, -1):
        slope = SLOPES[instance.activation](passed.inputs[depth])
        factor = multipliers[depth] if multipliers else 1
        errors.insert(0, factor * slope * (errors[0] @ instance.layers[depth][0].T))
    return errors


def network_loss(instance: Instance, z: np.ndarray) -> np.ndarray:
    if instance.loss == "squared":
        return ((z - instance.y) ** 2).sum(-1)
    return -(instance.y * special.log_softmax(z, axis=-1)).sum(-1)


def network_penalty(instance: Instance) -> float:
    """With dropout on the input of every layer, by listing every mask."""
    multipliers, chances = network_masks(instance)
    clean = network_loss(instance, forward(instance).z)
    return (chances @ (network_loss(instance, forward(instance, multipliers).z) - clean)).mean()
