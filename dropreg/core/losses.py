"""One example's loss f as a function of its pre-activation z."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.core.activations import (
    ACTIVATIONS,
    ActivationLike,
    get_activation,
    linear_part,
    logsumexp_remainder,
    lower_tail,
    per_example,
    plain_remainder,
    sigmoid,
)
from dropreg.core.checks import check_name
from dropreg.core.numerics import bernoulli_cgf

LossLike = str | Callable[[Array, Array], Array]


class Loss(NamedTuple):
    """f(z, y), and its remainder f(μ + Δ) − f(μ) − f′(μ)Δ, whose mean is the penalty.

    Both give terms to be summed over the second axis. If `separable`, there is one term for each
    output, and it depends on that output alone.
    """

    value: Callable[[Array, Array], Array]
    remainder: Callable[[Array, Array, Array], Array]
    separable: bool


def prediction_error(activation: ActivationLike, z: Array, y: Array) -> Array:
    """φ(z) − y, without cancellation where a saturated output meets its target."""
    error = get_activation(activation).value(z) - y
    if activation == "sigmoid":
        return jnp.where(z > 1, (1 - y) - sigmoid(-z), error)
    if activation == "tanh":
        sign = lower_tail(z)
        return jnp.where(jnp.abs(z) > 1, 2 * sign * sigmoid(2 * sign * z) - (sign + y), error)
    if activation == "softmax":
        return _softmax_error(z, y)
    return error


def _squared(activation: ActivationLike) -> Loss:
    phi = get_activation(activation)

    def value(z: Array, y: Array) -> Array:
        return prediction_error(activation, z, y) ** 2

    def remainder(mean: Array, noise: Array, y: Array) -> Array:
        bend = phi.remainder(mean, noise)
        slope = linear_part(phi.value, mean, noise)
        return (slope + bend) ** 2 + 2 * prediction_error(activation, mean, y) * bend

    return Loss(value, remainder, phi.elementwise)


@jax.custom_jvp
def _binary_cross_entropy(z: Array, y: Array) -> Array:
    return jnp.where(z > 0, 1 - y, -y) * z + jnp.log1p(jnp.exp(-jnp.abs(z)))


_binary_cross_entropy.defjvps(
    lambda tangent, _, z, y: tangent * prediction_error("sigmoid", z, y),
    lambda tangent, _, z, y: -tangent * z,
)


def _softplus_remainder(mean: Array, noise: Array, _: Array) -> Array:
    sign = lower_tail(mean)
    mean, noise = sign * mean, sign * noise
    p = sigmoid(mean)
    near = jnp.abs(noise) < 1
    close = bernoulli_cgf(p, sigmoid(-mean), jnp.where(near, noise, 0))
    return jnp.where(near, close, jax.nn.softplus(mean + noise) - jax.nn.softplus(mean) - p * noise)


def _softmax_parts(z: Array, y: Array) -> tuple[Array, Array]:
    """z less its maximum, and Σ exp of that less 1, which keeps its digits for a confident row."""
    shifted = z - z.max(1, keepdims=True)
    # The loss is tiny only if the target's term is 1, which would swallow the others in a sum.
    target = (y > 0.5).astype(z.dtype)
    rest = (jnp.exp(shifted) - target).sum(1, keepdims=True)
    return shifted, rest + (target.sum(1, keepdims=True) - 1)


@jax.custom_jvp
def _softmax_error(z: Array, y: Array) -> Array:
    shifted, rest = _softmax_parts(z, y)
    return ((jnp.exp(shifted) - y) - y * rest) * (1 / (1 + rest))


_softmax_error.defjvps(
    lambda tangent, _, z, y: linear_part(ACTIVATIONS["softmax"].value, z, tangent),
    lambda tangent, error, z, y: -jnp.broadcast_to(tangent, error.shape),
)


@jax.custom_jvp
def _cross_entropy(z: Array, y: Array) -> Array:
    shifted, rest = _softmax_parts(z, y)
    return jnp.log1p(rest) - (y * shifted).sum(1, keepdims=True)


_cross_entropy.defjvps(
    lambda tangent, _, z, y: (tangent * _softmax_error(z, y)).sum(1, keepdims=True),
    lambda tangent, _, z, y: -(tangent * jax.nn.log_softmax(z, axis=1)).sum(1, keepdims=True),
)


_LIKELIHOODS: dict[str, dict[ActivationLike, Loss]] = {
    "cross_entropy": {
        "sigmoid": Loss(_binary_cross_entropy, _softplus_remainder, True),
        "softmax": Loss(
            _cross_entropy, lambda mean, noise, _: logsumexp_remainder(mean, noise), False
        ),
    },
    "poisson": {
        "exp": Loss(
            lambda z, y: jnp.exp(z) - y * z,
            lambda mean, noise, _: ACTIVATIONS["exp"].remainder(mean, noise),
            True,
        )
    },
}


def _custom(activation: ActivationLike, loss: Callable[[Array, Array], Array]) -> Loss:
    phi = get_activation(activation)
    summed = per_example(lambda output, y: jnp.sum(loss(output, y)).astype(output.dtype)[None])

    def value(z: Array, y: Array) -> Array:
        return summed(phi.value(z), y)

    def remainder(mean: Array, noise: Array, y: Array) -> Array:
        return plain_remainder(partial(value, y=y), mean, noise)

    return Loss(value, remainder, False)


def get_loss(activation: ActivationLike, loss: LossLike) -> Loss:
    if not callable(activation):
        check_name("activation", activation, ACTIVATIONS)
    if callable(loss):
        return _custom(activation, loss)
    check_name("loss", loss, ["squared", *_LIKELIHOODS])
    if loss == "squared":
        return _squared(activation)
    if activation not in _LIKELIHOODS[loss]:
        options = " or ".join(map(repr, _LIKELIHOODS[loss]))
        raise ValueError(f"loss={loss!r} needs activation={options}, got {activation!r}")
    return _LIKELIHOODS[loss][activation]
