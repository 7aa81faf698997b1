"""Evaluating a conjecture's two sides on many instances at once, with their errors."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from dropreg.claims import verdicts
from dropreg.claims.arithmetic import interpreter, intervals
from dropreg.claims.assumptions import Assumption
from dropreg.claims.instances import Instance
from dropreg.claims.variables import Real, by_instance
from dropreg.claims.verdicts import Comparison, Symbol
from dropreg.core.aliases import PyTree
from dropreg.core.estimate import Estimate
from dropreg.models.jaxprs import within

# Each variable's values, with a leading axis over instances.
Points = dict[str, np.ndarray]

# Every call is padded to this many instances, so that one program serves the whole search.
BATCH, _HELD_AT_ONCE = 128, 2**14
# Scaling each variable by up to this share changes its rounding errors, and keeps its ties.
_NUDGE, _JITTER_MARGIN = 2.0**-42, 10
_FEWEST_EFFECTIVE_SAMPLES = 10
_SUSPICIOUS_SIGMAS = 4
_COST_OF_AN_OPERATION = 200
# Below this, float64 has lost digits to underflow.
SMALLEST = 1e-290
_FLOAT32_ROUNDING = 1e-6
_BOOLEAN_MEANS = ". JAX averages booleans in float32 unless you write .mean(dtype=float)"


def _always(_: object) -> Array:
    return jnp.array(True)


def count(points: Points) -> int:
    return len(next(iter(points.values())))


def take(points: Points, rows: int | slice | Sequence[int] | np.ndarray) -> Points:
    return {name: values[rows] for name, values in points.items()}


def join(*parts: Points) -> Points:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def as_points(instance: Instance) -> Points:
    return {name: values[None] for name, values in instance.arrays.items()}


def _in_batches(function: Callable[..., PyTree], *arrays: PyTree) -> PyTree:
    total, parts = len(jax.tree.leaves(arrays)[0]), []
    for start in range(0, total, BATCH):
        rows = np.minimum(start + np.arange(BATCH), total - 1)
        parts.append(function(*jax.tree.map(operator.itemgetter(rows), arrays)))
    return jax.tree.map(lambda *each: np.concatenate(each)[:total], *parts)


def key_data(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


class Measured(NamedTuple):
    """For each instance, its entry nearest to failing. Fields are those of `Comparison`.

    Attributes:
        skew: The skewness of the mean of `left - right`.
        strength: The violation beyond all allowances: in standard errors if it was sampled, else
            as a share of the larger side. It is NaN where a side is not finite, and −∞ for 0 and 0.
    """

    left: np.ndarray
    right: np.ndarray
    stderr: np.ndarray
    allowance: np.ndarray
    jitter: np.ndarray
    trusted: np.ndarray
    skew: np.ndarray
    strength: np.ndarray
    entries: np.ndarray
    entry: np.ndarray

    @np.errstate(all="ignore")
    def violation(self, relation: Symbol) -> np.ndarray:
        return verdicts.violation(self.left, relation, self.right)

    def ranking(self) -> np.ndarray:
        """Strongest first, and undefined last."""
        return np.argsort(-self.strength, kind="stable")


class Traced(NamedTuple):
    """A conjecture's program for one instance. It gives the sides, and whether it is allowed.

    Attributes:
        sealed: The same as a single operation.
        links: For each entry, its place in the chain of sides.
        cost, slow_cost: About the work for one instance: compiled, and in high precision.
        accuracy: Of the least accurate of the library's approximations that it calls, or 0.
        rounding: The share of a side that is lost where JAX picked float32. No nudge shows that.
        has_route: Whether it calls one of the library's routes, which confirming compiles again.
    """

    jaxpr: core.Jaxpr
    sealed: core.Jaxpr
    links: np.ndarray
    operations: int
    cost: int
    slow_cost: int
    accuracy: float
    rounding: float
    has_route: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    function: Callable[..., object]
    variables: Mapping[str, Real]
    relation: Symbol
    sampled: bool
    rtol: float
    atol: float
    assumption: Assumption | None = None
    _traces: dict[Hashable, Traced] = dataclasses.field(default_factory=dict)

    def draw(self, rng: np.random.Generator, number: int, sizes: Mapping[str, int]) -> Points:
        return {name: each.draw(rng, number, sizes) for name, each in self.variables.items()}

    def _is_confirmed(self, names: Iterable[str]) -> bool:
        """By interval arithmetic, which alone tells float32's rounding from a violation.

        Samples do without it, and so do orders, which also take t.
        """
        return not self.sampled and set(names) == self.variables.keys()

    def _links(self, point: Mapping[str, Array | np.ndarray], words: Any) -> list[Array]:
        """Each side with the next, (2, entries)."""
        key = {"key": jax.random.wrap_key_data(words, impl="threefry2x32")} if self.sampled else {}
        chain = self.function(**point, **key)
        if not isinstance(chain, tuple | list) or isinstance(chain, Estimate) or len(chain) < 2:
            raise TypeError(f"a conjecture returns (left, right), got {type(chain).__name__}")
        if not self.sampled and any(isinstance(side, Estimate) for side in chain):
            raise TypeError("a conjecture that samples must take its key as an argument named key")
        sides = [jnp.asarray(side.mean if isinstance(side, Estimate) else side) for side in chain]
        allowed = ["float64", "float32"] if self._is_confirmed(point) else ["float64"]
        for side in sides:
            if jnp.issubdtype(side.dtype, jnp.inexact) and side.dtype.name not in allowed:
                raise TypeError(
                    f"the sides must be real and in float64, got {side.dtype}"
                    + _BOOLEAN_MEANS * (side.dtype == jnp.float32)
                )
        links = []
        for left, right in itertools.pairwise(sides):
            if left.shape != right.shape and 1 not in (left.size, right.size):
                raise ValueError(f"the sides have different shapes, {left.shape} and {right.shape}")
            links.append(
                jnp.stack(jnp.broadcast_arrays(*(s.astype(float).ravel() for s in (left, right))))
            )
        return links

    def sides(self, point: Mapping[str, Array | np.ndarray], words: Any) -> Array:
        """One instance's sides, (2, entries)."""
        return jnp.concatenate(self._links(point, words), 1)

    def traced(self, points: Points) -> Traced:
        point = {name: jax.ShapeDtypeStruct(v.shape[1:], v.dtype) for name, v in points.items()}
        if (name := tuple(sorted(point.items()))) not in self._traces:
            lengths: list[int] = []

            def _whole(point: Mapping[str, Array | np.ndarray]) -> tuple[Array, Array]:
                links = self._links(point, np.zeros(2, np.uint32))
                lengths[:] = [link.shape[1] for link in links]
                return jnp.concatenate(links, 1), (self.assumption or _always)(point)

            sealed = jax.make_jaxpr(jax.jit(_whole))(point)
            (whole,), jaxpr = sealed.eqns, jax.make_jaxpr(_whole)(point)
            if not self._is_confirmed(point) and any(map(intervals.divides_in_float32, jaxpr.eqns)):
                raise TypeError(f"a side is computed partly in float32{_BOOLEAN_MEANS}")
            operations, cost = len([*within(whole)]), interpreter.cost(whole)
            self._traces[name] = Traced(
                jaxpr,
                sealed,
                np.repeat(np.arange(len(lengths)), lengths),
                operations,
                cost,
                cost + _COST_OF_AN_OPERATION * operations,
                intervals.stated_accuracy_within(whole),
                _FLOAT32_ROUNDING * (intervals.has_float32(whole) and not intervals.narrows(whole)),
                any(map(intervals.is_sealed, [*within(whole)][1:])),
            )
        return self._traces[name]

    @cached_property
    def _batch(self) -> Callable[..., Array]:
        return jax.jit(jax.vmap(self.sides))

    @cached_property
    def _meets(self) -> Callable[..., Array]:
        return jax.jit(jax.vmap(self.assumption or _always))

    def meets(self, points: Points) -> np.ndarray:
        if self.assumption is None or not count(points):
            return np.ones(count(points), bool)
        return _in_batches(self._meets, points)

    @cached_property
    def _distances(self) -> Callable[..., tuple[Array, Array, dict[str, Array]]]:
        assumption = self.assumption
        assert assumption is not None

        def one(point: dict[str, Array]) -> tuple[Array, Array, dict[str, Array]]:
            moving = {name: v for name, v in point.items() if self.variables[name].continuous}
            measure = jax.value_and_grad(lambda moving: assumption.distance(point | moving))
            return assumption(point), *measure(moving)

        return jax.jit(jax.vmap(one))

    def distances(self, points: Points) -> tuple[np.ndarray, np.ndarray, Points]:
        """Whether each instance meets the assumption, how far it is from that, and the slopes."""
        return _in_batches(self._distances, points)

    def evaluate(self, rng: np.random.Generator, points: Points) -> np.ndarray:
        """(2, instances, entries), with a fresh key for each instance."""
        return _in_batches(self._batch, points, key_data(rng, count(points))).swapaxes(0, 1)

    def _repeated(self, rng: np.random.Generator, points: Points, repeats: int) -> np.ndarray:
        """(2, instances, entries, repeats), under fresh keys."""
        values = self.evaluate(rng, take(points, np.arange(count(points)).repeat(repeats)))
        return np.ascontiguousarray(values.reshape(2, count(points), repeats, -1).swapaxes(2, 3))

    def _jitter(
        self, rng: np.random.Generator, points: Points, sides: np.ndarray, repeats: int
    ) -> np.ndarray:
        """How far rounding moves the sides' difference, for the instances that seem to fail."""
        jitter = np.zeros_like(sides[0])
        rows = np.flatnonzero((verdicts.violation(sides[0], self.relation, sides[1]) > 0).any(1))
        if len(rows):
            nudged = take(points, rows.repeat(repeats - 1))
            for name in (name for name, each in self.variables.items() if each.continuous):
                shares = rng.uniform(0.1, 1, len(nudged[name]))
                nudged[name] = nudged[name] * by_instance(1 - _NUDGE * shares, nudged[name])
                error = self.variables[name].errors(nudged[name])
                nudged[name] += error * rng.uniform(-1, 1, nudged[name].shape)
            moved = np.subtract(*self.evaluate(rng, nudged)).reshape(len(rows), repeats - 1, -1)
            moves = np.abs(moved - np.subtract(*sides)[rows, None])
            jitter[rows] = _JITTER_MARGIN * np.nan_to_num(np.fmax.reduce(moves, 1), nan=np.inf)
        return jitter

    def measure(
        self, rng: np.random.Generator, points: Points, repeats: int, link: int | None = None
    ) -> Measured:
        """With `link`, only that pair in a chain of sides counts."""
        size = max(_HELD_AT_ONCE // repeats, 1)
        parts = [
            self._measure(rng, take(points, slice(start, start + size)), repeats, link)
            for start in range(0, count(points), size)
        ]
        return Measured(*map(np.concatenate, zip(*parts, strict=True)))

    @np.errstate(all="ignore")
    def _measure(
        self, rng: np.random.Generator, points: Points, repeats: int, link: int | None
    ) -> Measured:
        traced = self.traced(points)
        values = self._repeated(rng, points, repeats if self.sampled else 1)
        differences = values[0] - values[1]
        left, right = values.mean(-1)
        size = np.maximum(np.abs(left), np.abs(right))
        allowance = self.atol + self.rtol * size
        stderr = jitter = skew = np.zeros_like(left)
        trusted = np.ones(left.shape, bool)
        excess = verdicts.violation(left, self.relation, right) - allowance
        if self.sampled:
            stderr = differences.std(-1, ddof=1) / np.sqrt(repeats)
            # Sides that differ by a constant are judged by how well their shared noise was sampled.
            constant = stderr <= verdicts.rounding(size) / np.sqrt(repeats)
            noise = np.where(constant[..., None], values[0], differences)
            noise = noise - noise[..., :1]
            noise -= noise.mean(-1, keepdims=True)
            squares = noise * noise
            total = squares.sum(-1)
            trusted = total**2 / (squares * squares).sum(-1) >= _FEWEST_EFFECTIVE_SAMPLES
            skew = np.nan_to_num((squares * noise).sum(-1) / total**1.5)
            excess -= verdicts.rounding(size)
            strength = excess / (verdicts.rounding(size) + stderr)
        else:
            jitter = self._jitter(rng, points, values[..., 0], repeats)
            jitter += traced.rounding * size
            strength = np.where(size > SMALLEST, (excess - jitter) / size, -np.inf)
        strength = np.where(np.isfinite(left + right), strength, np.nan)
        if link is not None:
            strength = np.where(traced.links == link, strength, -np.inf)
        # With no sign of a violation, the entry that could hide the largest speaks for the rest.
        quiet = self.sampled & (strength.max(1) < _SUSPICIOUS_SIGMAS)
        room = np.where(quiet[:, None], excess + _SUSPICIOUS_SIGMAS * stderr, strength)
        # An infinite violation comes before an entry that is merely undefined.
        infinite = verdicts.violation(left, self.relation, right) == np.inf
        room = np.where(infinite.any(1, keepdims=True), infinite, room)
        worst = np.arange(len(left)), room.argmax(1)
        strength = np.broadcast_to(strength.max(1, keepdims=True), left.shape)
        entries = np.full(left.shape, left.shape[1])
        entry = np.broadcast_to(np.arange(left.shape[1]), left.shape)
        fields = left, right, stderr, allowance, jitter, trusted, skew, strength, entries, entry
        return Measured(*(field[worst] for field in fields))

    def comparisons(
        self,
        source: str,
        points: Points,
        measured: Measured,
        sigmas: float = 0.0,
        scale: float = 0.0,
    ) -> list[Comparison]:
        # Cornish–Fisher: a skewed mean strays by more standard errors than a normal one.
        widened = sigmas + (2 * sigmas**2 + 1) * np.abs(measured.skew) / 6
        numbers = "left", "right", "stderr", "allowance", "jitter", "trusted"
        links = self.traced(points).links
        return [
            Comparison(
                Instance(
                    source, {name: np.asarray(values[row]) for name, values in points.items()}
                ),
                relation=self.relation,
                sigmas=float(widened[row]),
                scale=scale,
                link=int(links[measured.entry[row]]),
                **{name: getattr(measured, name)[row].item() for name in numbers},
            )
            for row in range(count(points))
        ]
