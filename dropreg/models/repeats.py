"""Finding the steps of a scan that draw from equal keys, and so draw the same mask.

Equal keys can be written in many ways, so they are found by computing them.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.checks import is_key, is_traced
from dropreg.models.graph import Graph, Node, Site
from dropreg.models.marks import refuse


def _keys(graph: Graph, root: int) -> list[np.ndarray]:
    """The words of the keys that the last node reads. Unknown arrays get distinct entries."""
    wanted = graph.nodes[-1].inputs

    def stand_in(value: int) -> Array:
        type_ = graph.types[value]
        if is_key(type_):
            return jax.random.split(jax.random.key(value), type_.shape)
        return jnp.arange(graph.size(value)).reshape(type_.shape).astype(type_.dtype)

    def words() -> list[Array]:
        unknown = [*range(root + 1), *(v for v, each in graph.constants.items() if is_traced(each))]
        known = {value: stand_in(value) for value in unknown if value in (*graph.users, *wanted)}
        return list(map(jax.random.key_data, graph.run(known, wanted)))

    with jax.core.eval_context():
        return jax.device_get(jax.jit(words)())


def _spread(order: np.ndarray, shape: tuple[int, ...], masks: Array) -> list[Array]:
    return [masks[0, order].reshape(shape)]


def tie_repeats(
    graph: Graph, root: int, sites: Sequence[Site]
) -> list[tuple[Site, tuple[int, ...], Node]]:
    """For each site that repeats masks, the distinct ones' shape, and a node that repeats them.

    The graph's last node reads each site's key, and `root` is the model's. A node's input is to be
    filled in.
    """
    owners: dict[tuple[bytes, tuple[int, ...]], Site] = {}
    ties = []
    for site, words in zip(sites, _keys(graph, root), strict=True):
        steps = site.shape[0] if site.loops else 1
        keys = [row.tobytes() for row in words.reshape(steps, -1)]
        for key in keys:
            if (first := owners.setdefault((key, site.drawn_shape), site)) is not site:
                refuse(
                    site.name,
                    f"it reuses the key of {first.name!r} for another mask; split the key",
                )
        distinct = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        if len(distinct) < steps:
            if site.rate or site.gain:
                refuse(
                    site.name,
                    "some of its steps share a key, which needs plain dropout at one rate",
                )
            order = np.array([distinct[key] for key in keys])
            spread = partial(_spread, order, graph.types[site.value].shape)
            node = Node("index", spread, (), (site.value,), "", frozenset(["index"]))
            ties.append((site, (len(distinct), *site.shape[1:]), node))
    return ties
