"""Propagating means and variances through a network; see theory/networks.md."""

import math
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr

from dropreg.core.numerics import hermite_rule, safe_sqrt
from dropreg.models import structure
from dropreg.models.graph import DROP, Graph, Node
from dropreg.models.runner import MAX_JACOBIAN
from dropreg.routes.case import Case

_NODES, _WEIGHTS = hermite_rule(20)
_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "max", "min", "abs", "relu", "select_n", "clamp"),
    *("lt", "le", "gt", "ge", "eq", "ne", "exp", "expm1", "log1p", "tanh", "logistic", "erf"),
    *("erfc", "integer_pow", "square", "sin", "cos"),
}


class _Moments(NamedTuple):
    """Of a value's entries. `response` is its linear change under the shifts at earlier sources."""

    mean: Array
    variance: Array
    response: Array


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"moments cannot be propagated through {what}; use penalty.taylor or penalty.monte_carlo"
    )


def _origins(graph: Graph) -> dict[int, int]:
    """For each entrywise function of a single noisy value, such as a GELU, that value."""
    origins: dict[int, int] = {}
    for node in graph.noisy_nodes:
        noisy = [value for value in node.inputs if value in graph.sources]
        roots = {origins.get(value, value) for value in noisy}
        alike = all(
            graph.types[value].shape == graph.types[node.outputs[0]].shape for value in noisy
        )
        if node.steps <= _ELEMENTWISE and node.kind != "relu" and len(roots) == 1 and alike:
            origins[node.outputs[0]] = roots.pop()
    return origins


def _relu(mean: Array, variance: Array) -> tuple[Array, Array, Array]:
    """The mean, mean slope and variance of a rectified normal, from its smaller tail."""
    deviation = safe_sqrt(variance)
    far = jnp.abs(mean) >= 12 * deviation
    ratio = jnp.where(far, -12, -jnp.abs(mean) / jnp.where(far, 1, deviation))
    tail, density = ndtr(ratio), jnp.exp(-(ratio**2) / 2) / math.sqrt(2 * math.pi)
    first = ratio * tail + density
    spread = ratio * first + tail - first**2
    active = mean >= 0
    return (
        jnp.where(active, mean, 0) + deviation * first,
        jnp.where(active, 1 - tail, tail) * ((mean != 0) | ~far).astype(mean.dtype),
        variance * jnp.where(active, 1 - 2 * tail + spread, spread),
    )


class _Propagation:
    """One example's pass. `sources` collects the variance that arises afresh at each value."""

    def __init__(self, example: Case, shifts: dict[int, Array]) -> None:
        self._runner, self._shifts = example.runner, shifts
        self._variances = [law.variance for law in example.noise]
        self._graph = graph = example.runner.graph
        self._known = self._runner.known(example.frontier, self._runner.ones())
        self._origins = _origins(graph)
        self._moments: dict[int, _Moments] = {}
        self._masks = {site.value for site in graph.sites}
        self.sources: dict[int, Array] = {}
        for node in graph.noisy_nodes:
            if node.kind != DROP and not self._masks.isdisjoint(node.inputs):
                self._masks.update(node.outputs)
            elif node.outputs[0] not in self._origins:
                self._moments.update(zip(node.outputs, self._visit(node), strict=True))

    def get(self, value: int) -> _Moments:
        if value not in self._moments:
            self._moments[value] = (
                self._curve(value) if value in self._origins else self._fixed(value)
            )
        return self._moments[value]

    def _fixed(self, value: int) -> _Moments:
        zeros = self._graph.zeros(value)
        return _Moments(jnp.asarray(self._graph.run(self._known, [value])[0]), zeros, zeros)

    def _bend(
        self, value: int, before: _Moments, mean: Array, slope: Array, variance: Array
    ) -> _Moments:
        self.sources[value] = jnp.maximum(variance - slope**2 * before.variance, 0)
        return _Moments(mean, variance, slope * before.response + self._shifts[value])

    def _curve(self, value: int) -> _Moments:
        origin = self._origins[value]
        before = self.get(origin)

        def curve(point: Array) -> tuple[Array, Array]:
            function = lambda point: self._graph.run(self._known | {origin: point}, [value])[0]  # noqa: E731
            return jax.jvp(function, (point,), (jnp.ones_like(point),))

        steps = [
            node for node in self._graph.between(origin, value) if node.outputs[0] in self._origins
        ]
        if all(structure.is_affine(self._graph, node) for node in steps):
            mean, slope = curve(before.mean)
            return _Moments(mean, slope**2 * before.variance, slope * before.response)
        shape = (-1,) + (1,) * before.mean.ndim
        nodes, weights = (
            jnp.asarray(part.reshape(shape), before.mean.dtype) for part in (_NODES, _WEIGHTS)
        )
        values, slopes = jax.vmap(curve)(
            before.mean[None] + safe_sqrt(before.variance)[None] * nodes
        )
        # Measured from the centre, a value without noise keeps its mean and a variance of 0.
        centre = curve(before.mean)[0]
        values -= centre[None]
        shift, slope = (weights * values).sum(0), (weights * slopes).sum(0)
        variance = (weights * (values - shift[None]) ** 2).sum(0)
        return self._bend(value, before, centre + shift, slope, variance)

    def _visit(self, node: Node) -> list[_Moments]:
        graph, value = self._graph, node.outputs[0]
        if node.kind == "relu":
            before = self.get(node.inputs[0])
            return [self._bend(value, before, *_relu(before.mean, before.variance))]
        if not structure.is_affine(graph, node):
            _refuse(f"{node.kind} in {node.scope or 'the model'}")
        if node.kind == DROP:
            ones = jnp.ones(graph.types[node.inputs[1]].shape, self._runner.dtype)
            before = self.get(node.inputs[0])
            mean, variance, response = (node.function(part, ones)[0] for part in before)
            variance = node.function(variance, ones)[0]  # the node's scale, squared
            rate = self._runner.on_units(node, self._variances).astype(mean.dtype)
            self.sources[value] = rate * (variance + mean**2)
            return [_Moments(mean, variance + self.sources[value], response + self._shifts[value])]

        means, variances, responses = map(list, zip(*map(self.get, node.inputs), strict=True))
        if structure.scales(graph, node):
            for index, operand in enumerate(node.inputs):
                if operand not in graph.sources:
                    variances[index], responses[index] = means[index] ** 2, means[index]
        spreads: Sequence[Array] = node.function(*variances)
        if node.kind in ("sub", "neg"):
            spreads = [sum(variances[1:], variances[0])]
        return list(map(_Moments, node.function(*means), spreads, node.function(*responses)))


def entries(case: Case) -> int:
    """That one example needs."""
    needed = max(case.model.width, case.model.num_logits) * max(case.model.num_logits, len(_NODES))
    if needed > MAX_JACOBIAN:
        _refuse(f"a Jacobian of {needed:,} entries, which passes the limit of {MAX_JACOBIAN:,}")
    return max(needed, 4096 * case.model.num_logits)


def propagate(example: Case) -> tuple[Array, Array, Array]:
    """The logits' mean; their response to sources of noise, (sources, k, ...); their variances."""
    runner, graph = example.runner, example.runner.graph
    if graph.longest_loop:
        _refuse(f"a scan of {graph.longest_loop} steps")
    if tied := structure.tied_sites(graph):
        _refuse(f"{tied[0]}, where units share entries of the mask")
    values = [value for node in graph.noisy_nodes for value in node.outputs]
    shifts = {
        each: graph.zeros(each)
        for each in values
        if jnp.issubdtype(graph.types[each].dtype, jnp.floating)
    }

    def respond(shifts: dict[int, Array]) -> tuple[Array, tuple[Array, dict[int, Array]]]:
        propagation = _Propagation(example, shifts)
        mean, _, response = propagation.get(graph.output)
        return runner.arrange(response), (runner.arrange(mean), propagation.sources)

    jacobians, (mean, sources) = jax.jacrev(respond, has_aux=True)(shifts)
    kernel = jnp.concatenate([jacobians[each].reshape(*mean.shape, -1) for each in sources], -1)
    variance = jnp.concatenate([each.ravel() for each in sources.values()])
    return mean, jnp.moveaxis(kernel, -1, 0).astype(mean.dtype), variance.astype(mean.dtype)
