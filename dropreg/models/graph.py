"""A traced network as a list of operations on numbered values, and ways to run parts of it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

# The operation that multiplies units by a site's ξ.
DROP = "dropout"


class Node(NamedTuple):
    kind: str
    function: Callable[..., Sequence[Array]]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scope: str
    # The primitives that do its work: its own, or those in the body of a custom derivative.
    steps: frozenset[str]


class Site(NamedTuple):
    """A place where a mask is drawn, at the model's own `keep`. Its ξ is the graph's `value`."""

    name: str
    keep: float  # NaN for a head, which has none
    drawn_shape: tuple[int, ...]
    value: int

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one example's mask."""
        return self.drawn_shape[1:] if self.drawn_shape[:1] == (1,) else self.drawn_shape

    @property
    def size(self) -> int:
        return math.prod(self.drawn_shape)


def _needed(nodes: list[Node], wanted: Iterable[int], known: Any = ()) -> list[Node]:
    missing, found = {value for value in wanted if value not in known}, []
    for node in reversed(nodes):
        if not missing.isdisjoint(node.outputs):
            found.append(node)
            missing.update(value for value in node.inputs if value not in known)
    return found[::-1]


def _numbered(sites: list[Site]) -> list[Site]:
    names, seen = Counter(site.name for site in sites), Counter[str]()
    numbered = []
    for site in sites:
        seen[site.name] += 1
        suffix = f"#{seen[site.name]}" if names[site.name] > 1 else ""
        numbered.append(site._replace(name=site.name + suffix))
    return numbered


class Graph:
    """What the output depends on.

    Attributes:
        sources: For each value that dropout moves, the positions of the sites that move it.
        varying: The values that depend on the example.
        frontier: The varying values that masks do not move but that masked operations read.
    """

    def __init__(
        self,
        nodes: list[Node],
        types: list[Any],
        constants: dict[int, Any],
        weights: list[int],
        inputs: list[int],
        sites: list[Site],
        output: int,
        fingerprint: Any,
    ) -> None:
        self._fingerprint = fingerprint
        self.nodes, self.types, self.constants = _needed(nodes, [output]), types, constants
        self.weights, self.inputs, self.output = weights, inputs, output
        read = {value for node in self.nodes for value in node.inputs}
        self.sites = _numbered([site for site in sites if site.value in read])
        self.sources = {site.value: {index} for index, site in enumerate(self.sites)}
        self.varying = set(inputs)
        for node in self.nodes:
            if sources := set().union(*(self.sources.get(value, ()) for value in node.inputs)):
                self.sources.update(dict.fromkeys(node.outputs, sources))
            if not self.varying.isdisjoint(node.inputs):
                self.varying.update(node.outputs)
        self.noisy_nodes = [node for node in self.nodes if node.outputs[0] in self.sources]
        read = {value for node in self.noisy_nodes for value in node.inputs}
        self.frontier = sorted(read & self.varying - self.sources.keys())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    def between(self, start: int, end: int) -> list[Node]:
        return _needed(self.nodes, [end], {start})

    def size(self, value: int) -> int:
        return math.prod(self.types[value].shape)

    def zeros(self, value: int) -> Array:
        return jnp.zeros(self.types[value].shape, self.types[value].dtype)

    def widest(self, nodes: Iterable[Node]) -> int:
        """The most entries in a value that these nodes compute anew for each example or mask."""
        values = (value for node in nodes for value in (*node.inputs, *node.outputs))
        return max(
            self.size(each) for each in values if each in self.varying or each in self.sources
        )

    def run(
        self,
        known: Mapping[int, Any],
        wanted: Sequence[int],
        shifts: Mapping[int, Array] | None = None,
    ) -> list[Array]:
        """Computes `wanted` from `known`, adding `shifts` to the values that they name."""
        values, shifts = {**self.constants, **known}, shifts or {}
        for node in _needed(self.nodes, wanted, values):
            results = node.function(*(values[value] for value in node.inputs))
            for value, result in zip(node.outputs, results, strict=True):
                values[value] = result + shifts[value] if value in shifts else result
        return [values[value] for value in wanted]
