"""A whole epoch of several runs, as one compiled program."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.blocks import ceil_div
from dropreg.training.scaling import Scaling, scale
from dropreg.training.step import Metrics, Recipe, State, measure


class Data(NamedTuple):
    x: Array
    y: Array | None
    scaling: Scaling | None


class Batches(NamedTuple):
    """Row numbers, (..., capacity, batch size), of which the first `count` are real.

    The capacity fits all rows of the data, so that every fold runs the same program.
    """

    rows: Any
    count: Any

    @staticmethod
    def of(rows: np.ndarray, size: int, total: int) -> "Batches":
        count = rows.shape[-1]
        # Padding repeats a real row, so that it is finite whenever the batch is.
        padding = [(0, 0)] * (rows.ndim - 1) + [(0, ceil_div(total, size) * size - count)]
        padded = np.pad(rows.astype(np.int32), padding, mode="edge")
        return Batches(padded.reshape(*rows.shape[:-1], -1, size), np.int32(count))


class Progress(NamedTuple):
    """A run's state and, under early stopping, its best variables with their validation loss."""

    state: State
    best: tuple[Any, Array] | None


def _fold_batches(
    visit: Callable[..., tuple[Any, Metrics]], carry: Any, data: Data, batches: Batches, dtype: Any
) -> tuple[Any, Metrics, Metrics]:
    """Calls `visit(carry, index, x, y, mask)`; adds the mean and the first metrics."""
    size = batches.rows.shape[1]

    @jax.jit  # so that finding the metrics' names does not trace the step twice
    def visit_batch(index: Array, carry: Any) -> tuple[Any, Metrics, Array]:
        rows = batches.rows[index]
        mask = index * size + jnp.arange(size, dtype=jnp.int32) < batches.count
        x, y = jax.tree.map(lambda array: array.at[rows].get(mode="clip"), (data.x, data.y))
        carry, metrics = visit(carry, index, scale(x, data.scaling, dtype), y, mask)
        return carry, metrics, mask.sum().astype(dtype)

    def body(index: Array, loop: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        carry, table, counts = loop
        carry, metrics, count = visit_batch(index, carry)
        row = jnp.stack([metrics[name] for name in names])
        return carry, table.at[index].set(row), counts.at[index].set(count)

    names = sorted(jax.eval_shape(visit_batch, jnp.int32(0), carry)[1])
    table = jnp.zeros((len(batches.rows), len(names)), dtype)
    steps = ceil_div(batches.count, size)
    carry, table, counts = jax.lax.fori_loop(jnp.int32(0), steps, body, (carry, table, table[:, 0]))
    means = (table * counts[:, None]).sum(0) / counts.sum()
    return carry, dict(zip(names, means, strict=True)), dict(zip(names, table[0], strict=True))


def _one_run(
    recipe: Recipe,
    progress: Progress,
    key: Array,
    active: Array,
    order: Batches,
    validation: Batches | None,
    data: Data,
    epoch: Array,
) -> tuple[Progress, Metrics]:
    dtype = jax.tree.leaves(progress.state.variables["params"])[0].dtype
    key = jax.random.fold_in(key, epoch)

    def train(state: State, index: Array, *batch: Any) -> tuple[State, Metrics]:
        return recipe.step(jax.random.fold_in(key, index), state, *batch)

    state, metrics, first = _fold_batches(train, progress.state, data, order, dtype)
    metrics["first_loss"] = first["loss"]
    metrics["checksum"] = jnp.stack([leaf.sum() for leaf in jax.tree.leaves(state.variables)]).sum()

    def validate(_: None, __: Array, *batch: Any) -> tuple[None, Metrics]:
        return None, measure(recipe.model, state.variables, *batch)[0]

    if validation is not None:
        held_out = _fold_batches(validate, None, data, validation, dtype)[1]
        metrics |= {f"validation_{name}": value for name, value in held_out.items()}
    best = progress.best
    if best is not None:
        improved = active & (metrics["validation_loss"] < best[1])
        best = jax.tree.map(
            partial(jnp.where, improved), (state.variables, metrics["validation_loss"]), best
        )
    return Progress(state, best), metrics


def over_runs(function: Callable[..., Any], *arguments: Any, shared: tuple[bool, ...]) -> Any:
    """`vmap` over the arguments that are not shared. A single run gets plain matrix products."""
    pairs = list(zip(arguments, shared, strict=True))
    if len(jax.tree.leaves([each for each, is_shared in pairs if not is_shared])[0]) > 1:
        return jax.vmap(function, [None if is_shared else 0 for is_shared in shared])(*arguments)
    single = (
        each if is_shared else jax.tree.map(lambda leaf: leaf[0], each) for each, is_shared in pairs
    )
    return jax.tree.map(lambda leaf: leaf[None], function(*single))


@partial(jax.jit, donate_argnums=1)
def run_epoch(
    recipes: Recipe,
    progress: Progress,
    keys: Array,
    active: Array,
    order: Batches,
    validation: Batches | None,
    data: Data,
    epoch: Array,
) -> tuple[Progress, Metrics]:
    """Runs that share one key, and so one order of rows, also share each batch."""

    def run(recipe: Recipe, progress: Progress, active: Array, key: Array, rows: Array) -> Any:
        batches = Batches(rows, order.count)
        return _one_run(recipe, progress, key, active, batches, validation, data, epoch)

    same = len(keys) == 1
    key, rows = (keys[0], order.rows[0]) if same else (keys, order.rows)
    shared = False, False, False, same, same
    return over_runs(run, recipes, progress, active, key, rows, shared=shared)


@partial(jax.jit, static_argnums=2)
def start_runs(recipes: Recipe, variables: list[Any], early_stopping: bool) -> Progress:
    def start(recipe: Recipe, variables: Any) -> Progress:
        unbeaten = jnp.full((), jnp.inf, jax.tree.leaves(variables["params"])[0].dtype)
        return Progress(recipe.start(variables), (variables, unbeaten) if early_stopping else None)

    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *variables)
    return over_runs(start, recipes, stacked, shared=(False, False))
