"""Loops that bound memory and stay differentiable."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from dropreg.core.aliases import PyTree
from dropreg.core.devices import replicate, spread


def ceil_div[Count: (int, Array)](numerator: Count, denominator: int) -> Count:
    return -(-numerator // denominator)


def even_split(total: int, largest: int) -> tuple[int, int]:
    """The count and size of the fewest equal parts, none above `largest`, that cover `total`."""
    count = ceil_div(total, max(largest, 1))
    return count, ceil_div(total, count)


def map_rows[Result](
    function: Callable[..., Result], *arrays: PyTree, size: int, mesh: Mesh | None = None
) -> Result:
    """`function(*arrays)`, computed at most `size` rows at a time, in gradients too.

    Unlike `lax.map(batch_size=...)`, the function sees whole blocks and is compiled once. Each
    block is spread over `mesh`.
    """
    rows = len(jax.tree.leaves(arrays)[0])
    count, size = even_split(rows, size)

    def visit(block: PyTree) -> Result:
        return replicate(spread(function(*spread(block, mesh)), mesh), mesh)

    if count == 1:
        return visit(arrays)

    results = jax.lax.map(
        jax.checkpoint(visit, prevent_cse=False), _split(arrays, count, size, "edge")
    )
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:rows], results)


def sum_rows(function: Callable[..., Array], *arrays: Array, size: int) -> Array:
    """The sum of `function` over blocks of rows. The last block is filled with zeros."""
    count, size = even_split(len(arrays[0]), size)
    if count == 1:
        return function(*arrays)
    blocks, visit = (
        _split(arrays, count, size, "constant"),
        jax.checkpoint(function, prevent_cse=False),
    )
    zero = jnp.zeros_like(jax.eval_shape(visit, *(each[0] for each in blocks)))
    return jax.lax.scan(lambda total, block: (total + visit(*block), None), zero, blocks)[0]


def _split(arrays: PyTree, count: int, size: int, mode: str) -> PyTree:
    def split(array: Array) -> Array:
        padding = [(0, count * size - len(array))] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, mode=mode).reshape(count, size, *array.shape[1:])

    return jax.tree.map(split, arrays)


@jax.custom_batching.custom_vmap
def batch_max(count: Array) -> Array:
    """`count`, or its maximum over the batch under `vmap`, so that a `cond` on it still skips."""
    return count


batch_max.def_vmap(lambda _size, _batched, count: (batch_max(count.max(0)), False))
