"""PyTorch's recurrent layers as scans. torchax would write out every step."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

CellState = tuple[Array, ...]
# From the input's and the state's shares of the gates, and the state, to the next state.
Cell = Callable[[Array, Array, CellState], CellState]


def _lstm(given: Array, own: Array, state: CellState) -> CellState:
    enter, forget, new, leave = jnp.split(given + own, 4, -1)
    memory = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
    return jax.nn.sigmoid(leave) * jnp.tanh(memory), memory


def _gru(given: Array, own: Array, state: CellState) -> CellState:
    (*given_gates, new), (*own_gates, recalled) = jnp.split(given, 3, -1), jnp.split(own, 3, -1)
    reset, stay = (jax.nn.sigmoid(a + b) for a, b in zip(given_gates, own_gates, strict=True))
    return ((1 - stay) * jnp.tanh(new + reset * recalled) + stay * state[0],)


# By the name of PyTorch's function.
CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, own, _: (jnp.tanh(given + own),),
    "rnn_relu": lambda given, own, _: (jax.nn.relu(given + own),),
}


def _affine(kernel: Array, bias: Array | None, x: Array) -> Array:
    product = jnp.tensordot(x, kernel, (-1, 1))
    return product if bias is None else product + jnp.broadcast_to(bias, product.shape)


def _direction(
    cell: Cell, x: Array, first: CellState, weights: Sequence[Array], biased: bool, reverse: bool
) -> tuple[CellState, Array]:
    biases = weights[2:4] if biased else (None, None)

    def step(state: CellState, gates: Array) -> tuple[CellState, Array]:
        hidden, *rest = cell(gates, _affine(weights[1], biases[1], state[0]), state)
        for projection in weights[2 + 2 * biased :]:
            hidden = _affine(projection, None, hidden)
        return (hidden, *rest), hidden

    return jax.lax.scan(step, first, _affine(weights[0], biases[0], x), reverse=reverse)


def recur(
    cell: Cell,
    drop: Callable[[Array], Array],
    x: Array,
    first: CellState,
    weights: Sequence[Array],
    biased: bool,
    directions: int,
) -> tuple[Array, ...]:
    """From (steps, batch, inputs) to the last layer's outputs, and each part of the last states."""
    count = len(first[0])
    each, lasts = len(weights) // count, []
    for layer in range(0, count, directions):
        x, outputs = drop(x) if layer else x, []
        for place in range(layer, layer + directions):
            start, own = tuple(part[place] for part in first), weights[place * each :][:each]
            last, output = _direction(cell, x, start, own, biased, place > layer)
            lasts.append(last)
            outputs.append(output)
        x = jnp.concatenate(outputs, -1)
    return x, *map(jnp.stack, zip(*lasts, strict=True))
