"""Epochs of several runs, as compiled programs that never wait for the host."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from dropreg.core.aliases import PyTree
from dropreg.core.blocks import ceil_div
from dropreg.core.devices import replicate, spread
from dropreg.core.masks import as_threefry
from dropreg.core.numerics import full_precision
from dropreg.training.feeding import Batches, TrainingArrays
from dropreg.training.scaling import scale
from dropreg.training.step import Metrics, Recipe, State, batch_metrics


class RunState(NamedTuple):
    """A run's state and, under early stopping, its best variables with their validation loss."""

    state: State
    best: tuple[PyTree, Array] | None


def _fold_batches[Carry](
    visit: Callable[..., tuple[Carry, Metrics]],
    carry: Carry,
    data: TrainingArrays,
    batches: Batches,
    dtype: DTypeLike,
    mesh: Mesh | None,
) -> tuple[Carry, Metrics, Metrics]:
    """Calls `visit(carry, index, x, y, mask)`; adds the mean and the first metrics."""
    size = batches.rows.shape[1]

    @jax.jit  # so that finding the metrics' names does not trace the step twice
    def visit_batch(index: Array, carry: Carry) -> tuple[Carry, Metrics, Array]:
        mask = index * size + jnp.arange(size, dtype=jnp.int32) < batches.real_rows
        rows, mask = spread((batches.rows[index], mask), mesh)
        x, y = jax.tree.map(lambda array: array.at[rows].get(mode="clip"), (data.x, data.y))
        x, y = spread((scale(x, data.scaling, dtype), y), mesh)
        carry, metrics = visit(carry, batches.first_step + index, x, y, mask)
        return replicate(carry, mesh), metrics, mask.sum().astype(dtype)

    def body(index: Array, loop: tuple[Carry, Array, Array]) -> tuple[Carry, Array, Array]:
        carry, table, counts = loop
        carry, metrics, count = visit_batch(index, carry)
        row = jnp.stack([metrics[name] for name in names])
        return carry, table.at[index].set(row), counts.at[index].set(count)

    names = sorted(jax.eval_shape(visit_batch, jnp.int32(0), carry)[1])
    table = jnp.zeros((len(batches.rows), len(names)), dtype)
    steps = ceil_div(batches.real_rows, size)
    carry, table, counts = jax.lax.fori_loop(jnp.int32(0), steps, body, (carry, table, table[:, 0]))
    means = (table * counts[:, None]).sum(0) / counts.sum()
    return carry, dict(zip(names, means, strict=True)), dict(zip(names, table[0], strict=True))


def _over_runs[Result](function: Callable[..., Result], own: PyTree, mesh: Mesh | None) -> Result:
    """`function(own, mesh)` for each run. The mesh takes the runs, or a single run's batches."""
    if len(jax.tree.leaves(own)[0]) > 1:
        return spread(jax.vmap(lambda own: function(own, None))(spread(own, mesh)), mesh)
    # Without `vmap`, a single run gets plain matrix products.
    result = function(jax.tree.map(lambda leaf: leaf[0], own), mesh)
    return replicate(jax.tree.map(lambda leaf: leaf[None], result), mesh)


def _dtype(variables: PyTree) -> np.dtype:
    return jax.tree.leaves(variables["params"])[0].dtype


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def train_runs(
    mesh: Mesh | None,
    recipes: Recipe,
    states: State,
    keys: Array,
    epoch: Array,
    data: TrainingArrays,
    batches: Batches,
) -> tuple[State, Metrics]:
    """Runs that share one key, and so one order of rows, also share each batch."""
    shared = len(keys) == 1

    def run(own: PyTree, mesh: Mesh | None) -> tuple[State, Metrics]:
        recipe, state, driver = own
        key, rows = (keys[0], batches.rows[0]) if shared else driver
        key = jax.random.fold_in(as_threefry(key), epoch)

        def train(state: State, index: Array, *batch: PyTree) -> tuple[State, Metrics]:
            return recipe.step(jax.random.fold_in(key, index), state, *batch)

        order, dtype = batches._replace(rows=rows), _dtype(state.variables)
        state, metrics, first = _fold_batches(train, state, data, order, dtype, mesh)
        checksum = jnp.stack([leaf.sum() for leaf in jax.tree.leaves(state.variables)]).sum()
        return state, metrics | {"first_loss": first["loss"], "checksum": checksum}

    with full_precision():
        drivers = None if shared else (keys, batches.rows)
        states, metrics = _over_runs(run, (recipes, states, drivers), mesh)
    return states, replicate(metrics, mesh)


@partial(jax.jit, static_argnums=0)
def validate_runs(
    mesh: Mesh | None, recipes: Recipe, variables: PyTree, data: TrainingArrays, batches: Batches
) -> Metrics:
    def run(variables: PyTree, mesh: Mesh | None) -> Metrics:
        def validate(_: None, __: Array, *batch: PyTree) -> tuple[None, Metrics]:
            return None, batch_metrics(recipes.model, variables, *batch)[0]

        order = batches._replace(rows=batches.rows[0])
        return _fold_batches(validate, None, data, order, _dtype(variables), mesh)[1]

    with full_precision():
        return replicate(_over_runs(run, variables, mesh), mesh)


def as_validation[Values](metrics: Mapping[str, Values]) -> dict[str, Values]:
    return {f"validation_{name}": values for name, values in metrics.items()}


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def train_epochs(
    mesh: Mesh | None,
    recipes: Recipe,
    states: State,
    keys: Array,
    epochs: Array,
    data: TrainingArrays,
    orders: Batches,
    watched: Batches | None,
) -> tuple[State, Metrics]:
    """From the first of two `epochs` to before the second, on data that is all on the device.

    The rows of `orders`, and the metrics, have a first axis with room for each of those epochs.
    """

    def one(index: Array, states: State) -> tuple[State, Metrics]:
        batches = orders._replace(rows=orders.rows[index])
        states, metrics = train_runs(mesh, recipes, states, keys, epochs[0] + index, data, batches)
        if watched is not None:
            metrics |= as_validation(validate_runs(mesh, recipes, states.variables, data, watched))
        return states, metrics

    def body(index: Array, loop: tuple[State, Metrics]) -> tuple[State, Metrics]:
        states, metrics = one(index, loop[0])
        return states, {name: loop[1][name].at[index].set(each) for name, each in metrics.items()}

    table = jax.tree.map(
        lambda each: jnp.zeros((len(orders.rows), *each.shape), each.dtype),
        jax.eval_shape(one, jnp.int32(0), states)[1],
    )
    states, table = jax.lax.fori_loop(jnp.int32(0), epochs[1] - epochs[0], body, (states, table))
    return states, replicate(table, mesh)


@partial(jax.jit, donate_argnums=0)
def keep_best(
    best: tuple[PyTree, Array], variables: PyTree, loss: Array, active: Array
) -> tuple[PyTree, Array]:
    loss = loss.astype(best[1].dtype)
    choose = partial(jax.vmap(jnp.where), active & (loss < best[1]))
    return jax.tree.map(choose, (variables, loss), best)


@partial(jax.jit, static_argnums=(0, 3))
def start_runs(
    mesh: Mesh | None, recipes: Recipe, variables: list[PyTree], early_stopping: bool
) -> RunState:
    def start(own: tuple[Recipe, PyTree], _: Mesh | None) -> RunState:
        recipe, variables = own
        unbeaten = jnp.full((), jnp.inf, _dtype(variables))
        return RunState(recipe.start(variables), (variables, unbeaten) if early_stopping else None)

    return _over_runs(
        start, (recipes, jax.tree.map(lambda *leaves: jnp.stack(leaves), *variables)), mesh
    )
