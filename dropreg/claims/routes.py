"""The library's own routes as the formula sides of claims, and the instances that they need."""

import dataclasses
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dropreg.claims import witnesses
from dropreg.claims.claim import Side
from dropreg.claims.instances import Instance, KernelAndBias
from dropreg.core.activations import get_activation
from dropreg.models.head import Head
from dropreg.models.net import from_flax

PublicRoute = Callable[..., Any]


def on_head(route: PublicRoute) -> Side:
    return lambda each: route(each.head, each.x, each.y, keep=each.keep)


def logit_variance(instance: Instance) -> np.ndarray:
    return instance.noise_variance * instance.x**2 @ instance["kernel"] ** 2


def with_kernel(instance: Instance, kernel: np.ndarray) -> Instance:
    """Another kernel, and a bias for each row that restores μ."""
    return instance.with_arrays(
        kernel=kernel, bias=witnesses.logits(instance) - instance.x @ kernel
    )


def quieter(instance: Instance, deviation: float) -> Instance:
    """Shrinks the kernel at fixed μ until no logit's deviation exceeds this."""
    largest = np.sqrt(logit_variance(instance).max())
    return with_kernel(instance, instance["kernel"] * deviation / largest)


def row_by_row(route: PublicRoute) -> Side:
    """`route` on each example of an instance that has a bias for each row."""
    return lambda each: np.asarray(_map_rows(route, each.head, each.x, each.y, each.keep))


@partial(jax.jit, static_argnums=0)
def _map_rows(route: PublicRoute, head: Head, x: Array, y: Array, keep: Array) -> Array:
    def one_row(bias: ArrayLike | None, x: Array, y: Array) -> Array:
        return route(dataclasses.replace(head, bias=bias), x[None], y[None], keep=keep)

    return jax.vmap(one_row)(head.bias, x, y)


@cache
def network_function(activation: str) -> Callable[..., Array]:
    """A network in JAX whose layers' inputs pass through `drop(depth, inputs)`."""

    def apply(layers: list[KernelAndBias], x: Array, drop: Callable[[int, Array], Array]) -> Array:
        for depth, (kernel, bias) in enumerate(layers):
            x = get_activation(activation).value(x) if depth else x
            x = drop(depth, x) @ kernel + bias[None]
        return x

    return apply


@cache
def _with_dropout(activation: str) -> Callable[..., Array]:
    def apply(layers: list[KernelAndBias], x: Array, key: Array) -> Array:
        def drop(depth: int, inputs: Array) -> Array:
            kept = jax.random.bernoulli(jax.random.fold_in(key, depth), 0.5, inputs.shape)
            return jnp.where(kept, inputs / 0.5, 0)

        return network_function(activation)(layers, x, drop)

    return apply


def on_network(route: PublicRoute, instance: Instance, **options: object) -> float:
    """`route` with dropout at the instance's keep on the input of every layer."""
    function = _with_dropout(instance.activation)
    network = from_flax(function, instance.layers, loss=instance.loss)
    return float(route(network, instance.x, instance.y, keep=instance.keep, **options))
