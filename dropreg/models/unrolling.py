"""A graph with its loops written out, for the formulas that follow noise from layer to layer."""

from collections import ChainMap
from collections.abc import Callable
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.models.graph import CARRY, Graph, Loop, Node, Site, at_step, by_loop
from dropreg.models.sites import MAX_NAMED_STEPS, name_sites


def has_short_loops(graph: Graph) -> bool:
    return 0 < graph.longest_loop <= MAX_NAMED_STEPS


class _Unroller:
    """`names` map the graph's values to their copies at one step, and `place` says which step."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.types, self.nodes = graph, list(graph.types), list[Node]()
        self.masks = {site.value for site in graph.sites}
        self.copies: dict[tuple[int, int], int] = {}

    def new(self, value: int, depth: int) -> int:
        type_ = self.graph.types[value]
        self.types.append(jax.ShapeDtypeStruct(type_.shape[depth:], type_.dtype))
        return len(self.types) - 1

    def write(self, nodes: list[Node], names: ChainMap[int, int], depth: int, place: int) -> None:
        for loop, group in by_loop(nodes, depth):
            if loop:
                self._write_loop(loop, group, names, depth, place)
                continue
            for node in (node for node in group if node.kind != CARRY):
                inputs = tuple(names.get(value, value) for value in node.inputs)
                names.update({value: self.new(value, depth) for value in node.outputs})
                outputs = tuple(names[value] for value in node.outputs)
                self.nodes.append(node._replace(inputs=inputs, outputs=outputs, loops=()))

    def _move(
        self, kind: str, function: Callable[..., list[Array]], inputs: list[int], output: int
    ) -> None:
        self.nodes.append(Node(kind, function, tuple(inputs), (output,), "", frozenset([kind])))

    def _write_loop(
        self, loop: Loop, nodes: list[Node], names: ChainMap[int, int], depth: int, place: int
    ) -> None:
        made = {value for node in nodes for value in node.outputs}
        read = {value for node in nodes for value in node.inputs} - made
        carries = [node for node in nodes if node.kind == CARRY and node.loops[-1] == loop]
        state = {node.outputs[0]: names.get(node.inputs[0], node.inputs[0]) for node in carries}
        steps = {}
        for step in loop.steps:
            steps[step] = inner = names.new_child(state)
            for value in (value for value in sorted(read) if loop in self.graph.loops[value]):
                inner[value] = copy = self.new(value, depth + 1)
                if value not in self.masks:
                    self._move("index", partial(at_step, step), [names[value]], copy)
                elif self.graph.loops[value][-1] == loop:
                    self.copies[value, place * loop.length + step] = copy
            self.write(nodes, inner, depth + 1, place * loop.length + step)
            state = {node.outputs[0]: inner[node.inputs[1]] for node in carries}
        for value in sorted(value for value in made if self.graph.loops[value][-1] == loop):
            parts = [steps[step][value] for step in range(loop.length)]
            names[value] = self.new(value, depth)
            self._move("stack", lambda *parts: [jnp.stack(parts)], parts, names[value])


@lru_cache(maxsize=8)
def unrolled(graph: Graph) -> Graph:
    """Its sites are the graph's named ones, in their order."""
    unroller, names = _Unroller(graph), ChainMap[int, int]()
    unroller.write(graph.nodes, names, 0, 0)
    sites = []
    for name, index, step, keep, _ in name_sites(graph.sites):
        site = graph.sites[index]
        value = site.value if step is None else unroller.copies[site.value, step]
        sites.append(Site(name, keep, site.drawn_shape, value))
    return Graph(
        unroller.nodes,
        unroller.types,
        [()] * len(unroller.types),
        graph.constants,
        graph.weights,
        graph.inputs,
        sites,
        names.get(graph.output, graph.output),
        (graph, "unrolled"),
    )
