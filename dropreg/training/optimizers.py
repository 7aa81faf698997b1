"""SGD and Adam with Keras's arithmetic, as optax transformations of traced numbers."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

DEFAULT_LEARNING_RATES = {"sgd": 0.01, "adam": 0.001}

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7


def _adam(learning_rate: Array) -> optax.GradientTransformation:
    """Unlike `optax.adam`, ε is added before the bias correction."""

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count = state.count + 1
        first = optax.tree.update_moment(gradients, state.mu, _BETA_1, 1)
        second = optax.tree.update_moment(gradients, state.nu, _BETA_2, 2)
        steps = count.astype(learning_rate.dtype)
        rate = learning_rate * jnp.sqrt(1 - _BETA_2**steps) / (1 - _BETA_1**steps)
        updates = jax.tree.map(lambda m, v: -rate * m / (jnp.sqrt(v) + _EPSILON), first, second)
        return updates, optax.ScaleByAdamState(count, first, second)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


def get_optimizer(
    optimizer: str | optax.GradientTransformation, learning_rate: Array, momentum: Array | None
) -> optax.GradientTransformationExtraArgs:
    if optimizer == "sgd":
        optimizer = optax.sgd(learning_rate, momentum)
    elif optimizer == "adam":
        optimizer = _adam(learning_rate)
    return optax.with_extra_args_support(optimizer)
