"""SGD and Adam with Keras's arithmetic, and telling any optax transformations apart."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.aliases import PyTree

DEFAULT_LEARNING_RATES = {"sgd": 0.01, "adam": 0.001}

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7


def _adam(learning_rate: Array) -> optax.GradientTransformation:
    """Unlike `optax.adam`, ε is added before the bias correction."""

    def update(
        gradients: PyTree, state: optax.OptState, params: PyTree = None
    ) -> tuple[PyTree, optax.OptState]:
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


def behaviour(optimizer: optax.GradientTransformation, shapes: PyTree) -> list[float]:
    """The sizes of its updates and state on fixed problems, which upgrades of JAX leave alone.

    Late steps show schedules, gradients of 0 show decay, small ones ε, and large ones clipping.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    def small(leaf: jax.ShapeDtypeStruct) -> Array:
        shape = np.minimum(leaf.shape, 3)
        return jnp.cos(jnp.arange(shape.prod(), dtype=leaf.dtype)).reshape(shape)

    def size(leaves: PyTree) -> Array:
        numeric = [
            leaf for leaf in jax.tree.leaves(leaves) if jnp.issubdtype(leaf.dtype, jnp.number)
        ]
        return jnp.array([jnp.abs(leaf).sum().astype(float) for leaf in numeric])

    def probe(step: Array, scale: Array) -> Array:
        def loss(params: PyTree) -> Array:
            squares = optax.tree.sum(jax.tree.map(lambda leaf: (leaf - 2) ** 2, params))
            return scale.astype(squares.dtype) * squares

        def update(state: optax.OptState, _: None) -> tuple[optax.OptState, Array]:
            value, grad = jax.value_and_grad(loss)(params)
            updates, state = optimizer.update(
                grad, state, params, value=value, grad=grad, value_fn=loss
            )
            return state, size(updates).sum()

        def advanced(leaf: ArrayLike) -> ArrayLike:
            counts = jnp.ndim(leaf) == 0 and jnp.result_type(leaf) == jnp.int32
            return step if counts else leaf

        params = jax.tree.map(small, shapes)
        state, moves = jax.lax.scan(
            update, jax.tree.map(advanced, optimizer.init(params)), length=3
        )
        return jnp.append(moves, jnp.log1p(size(state)).sum())

    steps = np.append(0, 2 ** np.arange(24)).astype(np.int32)
    probes = np.repeat(steps, 4), np.tile(np.float32([0, 1e-7, 1, 1e3]), len(steps))
    return jax.jit(lambda: jax.lax.map(lambda each: probe(*each), probes))().ravel().tolist()
