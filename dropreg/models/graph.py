"""A traced network as a list of operations on numbered values, and ways to run parts of it.

A scan is not unrolled. Its body's operations stand once in the list, and name the loops that they
are in. From outside, a value of the body has a leading axis of steps for each of its loops.
"""

import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.models.jaxprs import ValueType

# The operation that multiplies units by a site's ξ.
DROP = "dropout"
# The operation that chooses between a word or layer and its replacement, by whether ξ is 0.
SWITCH = "switch"
# A loop's state, from its first value and the one that each step leaves.
CARRY = "carry"


class Loop(NamedTuple):
    """`start` is the number of its first value, which orders it among other loops and sites."""

    start: int
    length: int
    reverse: bool

    @property
    def steps(self) -> range:
        """In the order in which they are taken."""
        return range(self.length)[:: -1 if self.reverse else 1]


class Node(NamedTuple):
    kind: str
    function: Callable[..., Sequence[Array]]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scope: str
    # The primitives that do its work: its own, or those in the body of a custom derivative.
    steps: frozenset[str]
    loops: tuple[Loop, ...] = ()
    # How many products are summed for each entry of its result.
    fan_in: int = 1


class Site(NamedTuple):
    """A place where a mask is drawn, at the model's own `keep`. Its ξ is the graph's `value`.

    Attributes:
        keep: NaN for a head, which has none, and where `rate` gives it.
        kind: "bernoulli" or "gaussian" if ξ multiplies the units; "alpha"; or "switch".
        rate: The value that holds the keep, if that is an array or is learned.
        gain: For alpha dropout, a constant of ones that `Runner.under` replaces.
    """

    name: str
    keep: float
    drawn_shape: tuple[int, ...]
    value: int
    loops: tuple[Loop, ...] = ()
    kind: str = "bernoulli"
    rate: int | None = None
    gain: int | None = None

    @property
    def drifts(self) -> bool:
        """Whether the mean of its units under noise is not their value without it."""
        return self.kind in ("alpha", "switch")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one example's mask. In loops, its first axis counts all their steps."""
        shape = self.drawn_shape[1:] if self.drawn_shape[:1] == (1,) else self.drawn_shape
        return (math.prod(loop.length for loop in self.loops), *shape) if self.loops else shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def at_step(step: int, array: Array) -> list[Array]:
    return [array[step]]


def needed(nodes: list[Node], wanted: Iterable[int], known: Container[int] = ()) -> list[Node]:
    missing = {value for value in wanted if value not in known}
    while True:
        found, count = [], len(missing)
        for node in reversed(nodes):
            if not missing.isdisjoint(node.outputs):
                found.append(node)
                missing.update(value for value in node.inputs if value not in known)
        # A carry reads a value that comes after it.
        if len(missing) == count or not any(node.kind == CARRY for node in found):
            return found[::-1]


def by_loop(nodes: list[Node], depth: int) -> list[tuple[Loop | None, list[Node]]]:
    """Splits nodes that are `depth` loops deep into the bodies of further loops, and the rest."""
    groups = itertools.groupby(nodes, lambda node: next(iter(node.loops[depth:]), None))
    return [(loop, list(group)) for loop, group in groups]


def reached(nodes: list[Node], marks: dict[int, set[int]]) -> dict[int, set[int]]:
    """For each value that depends on marked ones, all their marks."""
    marks, before = dict(marks), None
    while before != marks:
        before = dict(marks)
        for node in nodes:
            if found := set[int]().union(*(marks.get(value, ()) for value in node.inputs)):
                marks.update(dict.fromkeys(node.outputs, found))
    return marks


class Graph:
    """What the output depends on.

    Attributes:
        loops: For each value, the loops whose every step has one of its own.
        sources: For each value that dropout moves, the positions of the sites that move it.
        varying: The values that depend on the example.
        frontier: The varying values that masks do not move but that masked operations read.
    """

    def __init__(
        self,
        nodes: list[Node],
        types: list[ValueType],
        loops: list[tuple[Loop, ...]],
        constants: dict[int, Any],
        weights: list[int],
        inputs: list[int],
        sites: list[Site],
        output: int,
        fingerprint: object,
    ) -> None:
        self._fingerprint = fingerprint
        rates = (site.rate for site in sites if site.rate is not None)
        self.nodes, self.types, self.loops = needed(nodes, [output, *rates]), types, loops
        self.constants, self.weights, self.inputs, self.output = constants, weights, inputs, output
        self.makers = {value: node for node in self.nodes for value in node.outputs}
        self.users: dict[int, list[Node]] = {}
        for node in self.nodes:
            for value in set(node.inputs):
                self.users.setdefault(value, []).append(node)
        self.sites = tuple(site for site in sites if site.value in self.users)
        self.sources = reached(self.nodes, {s.value: {i} for i, s in enumerate(self.sites)})
        self.varying = set(reached(self.nodes, {value: {0} for value in inputs}))
        self.noisy_nodes = [node for node in self.nodes if node.outputs[0] in self.sources]
        read = {value for node in self.noisy_nodes for value in node.inputs}
        self.frontier = sorted(read & self.varying - self.sources.keys())
        self.work = sum(node.fan_in * self.size(node.outputs[0]) for node in self.noisy_nodes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    @property
    def has_gains(self) -> bool:
        return any(site.gain for site in self.sites)

    @property
    def longest_loop(self) -> int:
        return max((loop.length for node in self.nodes for loop in node.loops), default=0)

    def between(self, start: int, end: int) -> list[Node]:
        return needed(self.nodes, [end], {start})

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

    def apply(self, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        """One operation, at all steps of its loops at once."""
        function, loops = node.function, node.loops[: len(node.loops) - (node.kind == CARRY)]
        for depth, loop in reversed(list(enumerate(loops))):
            axes = tuple(0 if self.loops[value][depth:] else None for value in node.inputs)
            function = jax.vmap(function, axes, axis_size=loop.length)
        return function(*operands)

    def run(
        self,
        known: Mapping[int, Array],
        wanted: Sequence[int],
        shifts: Mapping[int, Array] | None = None,
    ) -> list[Array]:
        """Computes `wanted` from `known`, adding `shifts` to the values that they name."""
        values = {**self.constants, **known}
        self._execute(needed(self.nodes, wanted, values), values, shifts or {}, set(wanted), 0)
        return [values[value] for value in wanted]

    def _execute(
        self,
        nodes: list[Node],
        values: dict[int, Array],
        shifts: Mapping[int, Array],
        wanted: set[int],
        depth: int,
    ) -> None:
        for loop, group in by_loop(nodes, depth):
            if loop:
                later = (node for node in nodes if node.loops[depth : depth + 1] != (loop,))
                read = wanted.union(*(node.inputs for node in later))
                self._scan(loop, group, values, shifts, read, depth)
                continue
            for node in group:
                if node.kind == CARRY:
                    results: Sequence[Array] = [values[node.outputs[0]]]
                else:
                    results = node.function(*(values[value] for value in node.inputs))
                for value, result in zip(node.outputs, results, strict=True):
                    values[value] = result + shifts[value] if value in shifts else result

    def _scan(
        self,
        loop: Loop,
        nodes: list[Node],
        values: dict[int, Array],
        shifts: Mapping[int, Array],
        wanted: set[int],
        depth: int,
    ) -> None:
        made = {value for node in nodes for value in node.outputs}
        carries = [node for node in nodes if node.kind == CARRY and node.loops[-1] == loop]
        stacked = {
            value: values[value]
            for node in nodes
            for value in node.inputs
            if value in values and loop in self.loops[value]
        }

        def step(
            state: list[Array], slices: tuple[dict[int, Array], dict[int, Array]]
        ) -> tuple[list[Array], dict[int, Array]]:
            inner = values | slices[0]
            inner.update(zip((node.outputs[0] for node in carries), state, strict=True))
            nexts = [node.inputs[1] for node in carries]
            self._execute(nodes, inner, slices[1], wanted | set(nexts), depth + 1)
            return [inner[value] for value in nexts], {v: inner[v] for v in made & wanted}

        first = [values[node.inputs[0]] for node in carries]
        slices = stacked, {value: shifts[value] for value in made & shifts.keys()}
        values.update(jax.lax.scan(step, first, slices, loop.length, loop.reverse)[1])
