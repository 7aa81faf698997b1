"""Tracing a model on inputs of some shape, in the mode in which it drops units."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import InvalidRngError
from jax import Array
from jax.extend import core

from dropreg.core.aliases import PyTree
from dropreg.core.numerics import full_precision
from dropreg.models.adapters import Forward
from dropreg.models.flatten import flatten
from dropreg.models.foreign import Mode
from dropreg.models.graph import Graph


def trace(forward: Forward, variables: PyTree, x: tuple[PyTree, ...], rows: int) -> Graph:
    """The graph for a batch of `rows` examples like those in `x`."""
    weights = [(np.shape(leaf), jax.typeof(leaf).dtype) for leaf in jax.tree.leaves(variables)]
    inputs = [((rows, *leaf.shape[1:]), jax.typeof(leaf).dtype) for leaf in jax.tree.leaves(x)]
    structure = jax.tree.structure((variables, x))
    name = structure, *weights, *inputs, jax.config.read("jax_enable_x64")
    if name not in forward.graphs:
        leaves = [jax.ShapeDtypeStruct(*each) for each in weights + inputs]
        graph = flatten(_jaxpr(forward, Mode(False, ("dropout",)), structure, leaves), len(weights))
        # A model that drops nothing in its own training mode was built for evaluation.
        if all(site.keep == 1 for site in graph.sites):
            graph = flatten(
                _jaxpr(forward, Mode(True, ("dropout",)), structure, leaves), len(weights)
            )
        if not graph.sites:
            raise ValueError(
                "the model has no dropout: no dropout layer, or mask from the key it is given, "
                "acts on its output. If an argument turns dropout on, pass it with the model"
            )
        shape = graph.types[graph.output].shape
        if shape[:1] != (rows,) and (shape, rows) != ((), 1):
            raise ValueError(
                f"the model must give a row for each example; for {rows} it gave {shape}"
            )
        forward.graphs[name] = graph
    return forward.graphs[name]


def _jaxpr(
    forward: Forward,
    mode: Mode,
    structure: jax.tree_util.PyTreeDef,
    leaves: list[jax.ShapeDtypeStruct],
) -> core.Jaxpr:
    def flat(leaves: list[Array], key: Array) -> Array:
        variables, arguments = jax.tree.unflatten(structure, leaves)
        output = forward(mode, variables, arguments, key)
        if not (isinstance(output, jax.Array) and jnp.issubdtype(output.dtype, jnp.floating)):
            raise TypeError(
                f"the model must return one floating-point array, got {str(output)[:200]}; pass "
                "output=, a function that picks it"
            )
        return output

    try:
        with full_precision():
            return jax.make_jaxpr(flat)(leaves, jax.eval_shape(jax.random.key, 0))
    except InvalidRngError as error:
        # Each stream is given by name, since a lifted scan splits some and not others.
        wanted = [*re.findall(r'PRNG for "(.*?)"', str(error)), "params"]
        if not (new := [name for name in wanted if name not in mode.streams]):
            raise
        return _jaxpr(forward, mode._replace(streams=(*mode.streams, new[0])), structure, leaves)
