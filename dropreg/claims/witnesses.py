"""Means over masks straight from their definition, sharing no formula with what is on trial."""

import itertools
from collections.abc import Callable

import numpy as np
from scipy import special

from dropreg.claims.instances import NARROW_WIDTH, Instance

Function = Callable[[np.ndarray], np.ndarray]

_ACTIVATIONS: dict[object, Function] = {
    "identity": lambda z: z,
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "relu": lambda z: np.maximum(z, 0),
    "softmax": lambda z: special.softmax(z, axis=-1),
    "exp": np.exp,
}


def logits(instance: Instance) -> np.ndarray:
    return instance.x @ instance.head.kernel + instance.head.bias


def output(instance: Instance) -> Function:
    return _ACTIVATIONS[instance.head.activation]


def log_probabilities(instance: Instance, z: np.ndarray) -> np.ndarray:
    """Of each class, along a new last axis of (yes, no) for sigmoid outputs."""
    if instance.head.activation == "softmax":
        return special.log_softmax(z, axis=-1)
    return special.log_expit(np.stack([z, -z], axis=-1))


def loss(instance: Instance) -> Function:
    y = instance.y
    if instance.head.loss == "squared":
        return lambda z: ((output(instance)(z) - y) ** 2).sum(-1)
    if instance.head.activation == "softmax":
        return lambda z: -(y * log_probabilities(instance, z)).sum(-1)
    return lambda z: -(np.stack([y, 1 - y], -1) * log_probabilities(instance, z)).sum((-1, -2))


def mean_over_masks(function: Function, instance: Instance) -> np.ndarray:
    """E function(z), by listing every mask."""
    keep = instance.keep
    masks = np.array(list(itertools.product((0, 1), repeat=instance.x.shape[1])))
    z = (masks[:, None] * instance.x / keep) @ instance.head.kernel + instance.head.bias
    return np.tensordot(np.where(masks, keep, 1 - keep).prod(1), function(z), axes=1)


def mean_change(function: Function, instance: Instance) -> np.ndarray:
    """E function(z) − function(μ)."""
    clean = function(logits(instance))
    return mean_over_masks(lambda z: function(z) - clean, instance)


def true_penalty(instance: Instance, num_samples: int) -> tuple[float, float]:
    """The penalty and its standard error: by enumeration if narrow, else by plain sampling."""
    if instance.x.shape[1] <= NARROW_WIDTH:
        return float(mean_change(loss(instance), instance).mean()), 0.0
    rng, head, x = np.random.default_rng(instance.seed), instance.head, instance.x
    function, kernel = loss(instance), head.kernel / instance.keep
    clean = function(logits(instance))
    total, squares = np.zeros(len(x)), np.zeros(len(x))
    for _ in range(num_samples):
        change = function((x * (rng.random(x.shape) < instance.keep)) @ kernel + head.bias) - clean
        total += change
        squares += change**2
    variances = np.maximum(squares - total**2 / num_samples, 0) / (num_samples - 1)
    return float(total.mean() / num_samples), float(
        np.sqrt(variances.mean() / num_samples / len(x))
    )
