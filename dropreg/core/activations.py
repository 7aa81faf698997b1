"""Output activations. Here and in `losses`, arrays are (examples, outputs, ...)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.core.numerics import exp_remainder

ActivationLike = str | Callable[[Array], Array]


class Activation(NamedTuple):
    """φ, and its remainder φ(μ + Δ) − φ(μ) − φ′(μ)Δ, whose mean is the inference gap."""

    value: Callable[[Array], Array]
    remainder: Callable[[Array, Array], Array]
    elementwise: bool


@jax.custom_jvp
def sigmoid(z: Array) -> Array:
    """The logistic function, with derivatives that keep their digits in both tails."""
    return jax.nn.sigmoid(z)


sigmoid.defjvps(lambda tangent, value, z: tangent * value * sigmoid(-z))


@jax.custom_jvp
def _tanh(z: Array) -> Array:
    return jnp.tanh(z)


_tanh.defjvps(lambda tangent, _, z: 4 * tangent * sigmoid(2 * z) * sigmoid(-2 * z))


@jax.custom_jvp
def _softmax(z: Array) -> Array:
    return jax.nn.softmax(z, axis=1)


_softmax.defjvps(lambda tangent, p, z: p * _centre(jax.nn.log_softmax(z, axis=1), tangent))


def lower_tail(mean: Array) -> Array:
    """The sign that makes a logit non-positive, where small probabilities keep their digits."""
    return jnp.where(mean > 0, -jnp.ones_like(mean), 1)


def _sigmoid_remainder(mean: Array, noise: Array) -> Array:
    sign = lower_tail(mean)
    mean, noise = sign * mean, sign * noise
    p, q = sigmoid(mean), sigmoid(-mean)
    near = jnp.abs(noise) < 1
    step = jnp.where(near, noise, 0)
    growth = p * jnp.expm1(step)
    close = p * q * (exp_remainder(step) - step * growth) / (1 + growth)
    return sign * jnp.where(near, close, sigmoid(mean + noise) - p - p * q * noise)


def _relu_remainder(mean: Array, noise: Array) -> Array:
    return jax.nn.relu(lower_tail(mean) * (mean + noise))


def _exp_remainder(mean: Array, noise: Array) -> Array:
    return _scaled_exp_remainder(mean, noise, ceiling=jnp.inf)


def _scaled_exp_remainder(log_scale: Array, x: Array, ceiling: float) -> Array:
    """scale·(eˣ − 1 − x), also where the scale underflows and eˣ overflows."""
    scale = jnp.exp(log_scale)
    far = jnp.exp(jnp.minimum(log_scale + x, ceiling)) - scale * (1 + x)
    return jnp.where(x < 1, scale * exp_remainder(jnp.where(x < 1, x, 0)), far)


def _centre(log_p: Array, noise: Array) -> Array:
    # Measured from a class that is nearly certain, if there is one, the mean does not cancel.
    likely = log_p > -0.5
    noise = noise - jnp.where(likely, noise, 0).sum(1, keepdims=True)
    return noise - (jnp.exp(log_p) * noise).sum(1, keepdims=True)


def logsumexp_remainder(mean: Array, noise: Array) -> Array:
    """The remainder of log Σ exp, as a single term."""
    log_p = jax.nn.log_softmax(mean, axis=1)
    centred = _centre(log_p, noise)
    far = jax.nn.logsumexp(log_p + centred, axis=1, keepdims=True)
    close = jnp.log1p(_scaled_exp_remainder(log_p, centred, ceiling=2).sum(1, keepdims=True))
    return jnp.where(far < 1, close, far)


def _softmax_remainder(mean: Array, noise: Array) -> Array:
    log_p = jax.nn.log_softmax(mean, axis=1)
    excess = logsumexp_remainder(mean, noise)
    log_ratio = _centre(log_p, noise) - excess
    return _scaled_exp_remainder(log_p, log_ratio, ceiling=2) - jnp.exp(log_p) * excess


ACTIVATIONS = {
    "identity": Activation(lambda z: z, lambda _, noise: jnp.zeros_like(noise), True),
    "sigmoid": Activation(sigmoid, _sigmoid_remainder, True),
    "tanh": Activation(
        _tanh, lambda mean, noise: 2 * _sigmoid_remainder(2 * mean, 2 * noise), True
    ),
    "relu": Activation(jax.nn.relu, _relu_remainder, True),
    "softmax": Activation(_softmax, _softmax_remainder, False),
    "exp": Activation(jnp.exp, _exp_remainder, True),
}


def per_example(function: Callable[..., Array]) -> Callable[..., Array]:
    """Maps a user's function of (k,) vectors over every axis but the second."""

    def mapped(*arrays: Array) -> Array:
        lifted = function
        for _ in range(arrays[0].ndim - 2):
            lifted = jax.vmap(lifted, in_axes=-1, out_axes=-1)
        return jax.vmap(lifted)(*jnp.broadcast_arrays(*arrays))

    return mapped


def linear_part(function: Callable[[Array], Array], mean: Array, noise: Array) -> Array:
    """function′(μ)·Δ."""
    return jax.jvp(function, (jnp.broadcast_to(mean, noise.shape),), (noise,))[1]


def plain_remainder(function: Callable[[Array], Array], mean: Array, noise: Array) -> Array:
    """The remainder by subtraction, for functions that we know nothing about."""
    return function(mean + noise) - function(mean) - linear_part(function, mean, noise)


def get_activation(activation: ActivationLike) -> Activation:
    if isinstance(activation, str):
        return ACTIVATIONS[activation]

    def checked(z: Array) -> Array:
        output = activation(z)
        if output.shape != z.shape:
            raise ValueError(f"activation must keep the shape {z.shape}, but gave {output.shape}")
        return output.astype(z.dtype)

    value = per_example(checked)
    return Activation(value, lambda mean, noise: plain_remainder(value, mean, noise), False)
