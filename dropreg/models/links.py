"""Which weights a site's second-order penalty is quadratic in; see theory/networks.md.

The site and the weights each reach one product, by operations that are linear in them.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp

from dropreg.models.graph import DROP, SWITCH, Graph, Node, needed
from dropreg.models.structure import KERNELS, MOVES, drops, is_affine, site_of

_POOLS = {"reduce_sum", "reduce_window_sum"}
_SUMS = {"add", "add_any", "sub", "neg"}


class Step(NamedTuple):
    """A way through an operation, from one of its inputs to one of its outputs, by position."""

    node: Node
    operand: int
    result: int = 0

    @property
    def start(self) -> int:
        return self.node.inputs[self.operand]

    @property
    def end(self) -> int:
        return self.node.outputs[self.result]


GraphPath = tuple[Step, ...]


class Link(NamedTuple):
    """Weights and a site that meet in a product.

    Attributes:
        role: What the weights are to the site: "reader", "writer", "embedding", "gain", "values",
            or "dropped" if they are its units.
        from_weights: To the product's result. A gain can have several ways there.
        from_site: From the site's multiplier to the product's other operand.
    """

    role: str
    site: int
    from_weights: tuple[GraphPath, ...]
    from_site: GraphPath

    @property
    def weights(self) -> int:
        return self.from_weights[0][0].start

    @property
    def result(self) -> int:
        return self.from_weights[0][-1].end


def multiplies(node: Node) -> bool:
    return node.kind in ("mul", "div", DROP, *KERNELS)


def _is_fixed(graph: Graph, value: int) -> bool:
    return value not in graph.varying and value not in graph.sources


def _rescales(graph: Graph, step: Step) -> bool:
    """Whether the step only moves its operand, or multiplies it by what no example changes."""
    node = step.node
    if node.kind == "mul" or (node.kind == "div" and not step.operand):
        return _is_fixed(graph, node.inputs[1 - step.operand])
    return node.kind in MOVES and jnp.issubdtype(graph.types[step.end].dtype, jnp.floating)


def _onwards(graph: Graph, value: int, path: GraphPath = ()) -> Iterator[tuple[GraphPath, Step]]:
    """Where a value is first more than moved, rescaled or pooled, and the way there."""
    for node in graph.users.get(value, ()):
        for operand in (place for place, each in enumerate(node.inputs) if each == value):
            shifts = node.kind == "add" and graph.types[node.inputs[1 - operand]].shape == ()
            shifts &= graph.has_gains  # as alpha dropout does
            if not shifts and node.kind not in _POOLS and not _rescales(graph, Step(node, operand)):
                yield path, Step(node, operand)
                continue
            for step in (Step(node, operand, result) for result in range(len(node.outputs))):
                if step not in path:
                    yield from _onwards(graph, step.end, (*path, step))


def stored_weights(graph: Graph, value: int) -> int:
    """The array of which this value is a mere rearrangement."""
    node = graph.makers.get(value)
    moved = node and node.kind in MOVES and len(node.inputs) == 1
    if node and moved and graph.size(node.inputs[0]) == graph.size(value):
        return stored_weights(graph, node.inputs[0])
    return value


def _is_lookup(graph: Graph, node: Node) -> bool:
    floats = [v for v in node.inputs if jnp.issubdtype(graph.types[v].dtype, jnp.floating)]
    return "gather" in node.steps and len(floats) == 1 and _is_fixed(graph, floats[0])


def _writers(graph: Graph, path: GraphPath, bent: bool = False) -> list[tuple[str, GraphPath]]:
    """The weights in which the path's start is linear. Once `bent` by a norm, only gains are."""
    value = path[0].start
    if _is_stored(graph, value):
        return []  # a bias
    if (node := graph.makers.get(value)) is None:
        return []
    steps = [Step(node, place, node.outputs.index(value)) for place in range(len(node.inputs))]
    steps = [
        step
        for step in steps
        if step not in path and jnp.issubdtype(graph.types[step.start].dtype, jnp.floating)
    ]
    fixed = [step for step in steps if _is_fixed(graph, step.start)]
    if node.kind in KERNELS or _is_lookup(graph, node):
        role = "writer" if node.kind in KERNELS else "embedding"
        return [(role, (fixed[0], *path))] if len(fixed) == 1 and not bent else []
    if node.kind in MOVES | _SUMS:
        # A residual stream leads back to every earlier norm.
        if bent and len(steps) - len(fixed) > 1:
            return []
        return [found for step in steps for found in _writers(graph, (step, *path), bent)]
    if node.kind not in ("mul", "div"):
        return []
    steps = steps[: 1 if node.kind == "div" else 2]
    # What is merely rescaled comes first: a kernel before a frozen batch norm, and not its gain.
    for scaled in True, False:
        further = [
            found
            for step in steps
            if _rescales(graph, step) == scaled
            for found in _writers(graph, (step, *path), bent or not scaled)
        ]
        if further:
            return further
    is_gain = node.kind == "mul" and len(fixed) == 1 and _is_stored(graph, fixed[0].start)
    return [("gain", (fixed[0], *path))] if is_gain else []


def _is_stored(graph: Graph, value: int) -> bool:
    return stored_weights(graph, value) in graph.weights


def _droppings(graph: Graph, drop: Node) -> list[tuple[GraphPath, Step]]:
    """Where units are dropped: the way there from the site's multiplier, and the units' step.

    A recurrent layer drops an array of ones, and then multiplies its units by that.
    """
    own, units = Step(drop, 1), drop.inputs[0]
    uses = list(_onwards(graph, drop.outputs[0]))
    is_bare = _is_fixed(graph, units) and not _is_stored(graph, units)
    if is_bare and uses and all(use.node.kind == "mul" for _, use in uses):
        return [((own, *path, use), Step(use.node, 1 - use.operand)) for path, use in uses]
    return [((own,), Step(drop, 0))]


def _links_at(graph: Graph, site: int, way_in: GraphPath, units: Step) -> list[Link]:
    if _is_stored(graph, units.start):
        return [Link("dropped", site, ((units,),), way_in[:-1])]
    readers, values, uses = [], [], list(_onwards(graph, units.end))
    for path, use in (each for each in uses if each[1].node.kind in KERNELS):
        other, from_site = Step(use.node, 1 - use.operand), (*way_in, *path)
        if _is_fixed(graph, other.start):
            readers.append(Link("reader", site, ((other,),), from_site))
        else:
            ways = (way for role, way in _writers(graph, (other,)) if role == "writer")
            values += [Link("values", site, (way,), from_site) for way in ways]
    if readers and len(readers) == len(uses):
        return readers
    writers: dict[tuple[str, int], list[GraphPath]] = {}
    for role, way in _writers(graph, (units,)):
        name = stored_weights(graph, way[0].start) if role == "gain" else -len(writers)
        writers.setdefault((role, name), []).append(way)
    own = [Link(role, site, tuple(ways), way_in[:-1]) for (role, _), ways in writers.items()]
    return values or own or readers


@lru_cache(maxsize=16)
def links(graph: Graph) -> list[Link]:
    """For each site, the kernels that read all its units; else the weights that make them."""
    return [
        link
        for drop in drops(graph)
        for dropping in _droppings(graph, drop)
        for link in _links_at(graph, site_of(graph, drop), *dropping)
    ]


def readers(graph: Graph) -> list[Link]:
    return [link for link in links(graph) if link.role == "reader"]


def kind_of(graph: Graph, site: int) -> str:
    """The `kind` of its `Place`."""
    if graph.sites[site].kind == "switch":
        switches = (node for node in graph.noisy_nodes if node.kind == SWITCH)
        own = next(node for node in switches if site_of(graph, node) == site)
        is_word = jnp.issubdtype(graph.types[own.outputs[0]].dtype, jnp.integer)
        return "word" if is_word or _is_fixed(graph, own.inputs[2]) else "layer"
    drop = next(node for node in drops(graph) if site_of(graph, node) == site)
    _, units = _droppings(graph, drop)[0]
    uses = [use for _, use in _onwards(graph, units.end)]

    def meets_example(kinds: set[str]) -> bool:
        return bool(uses) and all(
            use.node.kind in kinds and not any(_is_fixed(graph, v) for v in use.node.inputs)
            for use in uses
        )

    earlier = needed(graph.nodes, [units.start])
    layers = [node for node in earlier if node.kind in KERNELS]
    if _is_stored(graph, units.start):
        return "weights"
    if meets_example(KERNELS):
        return "attention"
    if not layers:
        return "embedding" if any(_is_lookup(graph, node) for node in earlier) else "input"
    # Patches come from one layer, and start a stream that several operations read.
    has_positions = len(graph.sites[site].shape) > 1
    if has_positions and len(layers) == 1 and len(uses) > 1 and _writers(graph, (units,)):
        return "embedding"
    # In a norm's x − mean, the units are on both sides, so no other branch joins them.
    centred = any(Step(use.node, 1 - use.operand) in uses for use in uses)
    return "residual" if meets_example(_SUMS) and not centred else "hidden"


def tabulable(graph: Graph, most_units: int) -> dict[int, int]:
    """Layers' results that are linear in one small mask, as under dropout of whole channels.

    A table of their response to each entry is cheaper than the layer. Gives each one's site.
    """
    found = {}
    for reader in readers(graph):
        site, result = graph.sites[reader.site], reader.result
        fan_in = graph.size(reader.weights) // (graph.types[result].shape or (1,))[-1]
        steps = [
            node for node in graph.between(site.value, result) if node.outputs[0] in graph.sources
        ]
        linear = graph.sources[result] == {reader.site} and all(is_affine(graph, n) for n in steps)
        if linear and not graph.has_gains and site.size <= min(most_units, fan_in // 2):
            found[result] = reader.site
    return found


def is_one_layer(graph: Graph) -> bool:
    """Whether a deep linear network does no more after dropout than one kernel and a bias."""
    steps = [node for node in graph.noisy_nodes if node.kind not in MOVES | {DROP}]
    layers = [node.kind for node in steps if node.kind != "add" or _all_noisy(graph, node)]
    entries = graph.sites[0].size * graph.size(graph.output)
    kernels = [graph.size(reader.weights) for reader in readers(graph)]
    return layers == ["dot_general"] and kernels == [entries]


def _all_noisy(graph: Graph, node: Node) -> bool:
    return all(value in graph.sources for value in node.inputs)
