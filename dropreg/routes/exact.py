"""Closed forms: for linear and exp heads, and for deep linear networks.

Like all formulas, each gives terms of shape (n, terms, *positions) for a loaded case.
"""

import jax.numpy as jnp
from jax import Array

from dropreg.core.numerics import jacobian, matmul
from dropreg.models import structure
from dropreg.models.graph import DROP
from dropreg.models.runner import MAX_JACOBIAN
from dropreg.routes.case import Case
from dropreg.routes.transforms import Jumps, cgf, map_sums, split_sum


def no_gaps(case: Case) -> Array:
    return jnp.zeros_like(case.clean)


def linear_terms(case: Case) -> Array:
    return case.cumulant(2)


def log_moments(case: Case) -> tuple[Array, Array]:
    """log E exp(Δ) and log E exp(2Δ), each (n, k)."""
    if case.by_unit.normal:
        variance = case.cumulant(2)
        return variance / 2, 2 * variance

    def block(terms: Jumps) -> Array:
        orders = jnp.array([[1], [2]], terms.jump.dtype) * jnp.ones_like(terms.jump[:1])
        return cgf(split_sum(terms, 2), orders)

    moments = map_sums(block, case)
    return moments[..., 0], moments[..., 1]


def _exp_excess(log_scale: Array, x: Array) -> Array:
    """scale·(eˣ − 1) for x ≥ 0, also where the scale underflows and eˣ overflows."""
    return -jnp.exp(log_scale + x) * jnp.expm1(-x)


def exp_gaps(case: Case) -> Array:
    return _exp_excess(case.clean, log_moments(case)[0])


def exp_terms(case: Case) -> Array:
    first, second = log_moments(case)
    gap = _exp_excess(case.clean, first)
    if case.objective.loss == "poisson":
        return gap
    return _exp_excess(2 * case.clean, second) - 2 * case.dense_y * gap


def is_deep_linear(case: Case, any_size: bool) -> bool:
    graph = case.runner.graph
    linear = (node.kind == DROP or structure.is_affine(graph, node) for node in graph.noisy_nodes)
    if graph.has_gains or not all(linear):
        return False
    graph = case.unrolled().runner.graph
    drops = [node for node in structure.drops(graph) if node.inputs[0] in graph.sources]
    later = sum(graph.size(node.outputs[0]) for node in drops)
    fits = any_size or (later + case.model.num_logits) * case.model.units <= MAX_JACOBIAN
    return fits and not graph.longest_loop and structure.is_deep_linear(graph)


def deep_linear_terms(case: Case) -> Array:
    """Each site adds noise that is uncorrelated with all else; see theory/networks.md."""
    runner, graph = case.runner, case.runner.graph
    drops = structure.drops(graph)
    values = [node.outputs[0] for node in drops]
    first = runner.known(case.frontier, runner.ones())

    def gains(target: int, earlier: list[int]) -> list[Array]:
        """The squared Jacobians of a value in earlier sites' units."""
        shifts = {value: graph.zeros(value) for value in earlier}
        slopes = jacobian(
            lambda shifts: graph.run(first, [target], shifts)[0].ravel(), shifts, graph.size(target)
        )
        return [
            slopes[each].reshape(-1, graph.size(each)).T.astype(runner.dtype) ** 2
            for each in earlier
        ]

    def units(example: Case) -> list[Array]:
        clean = graph.run(runner.known(example.frontier, runner.ones()), values)
        return [each.ravel().astype(runner.dtype) for each in clean]

    noises: list[Array] = []
    variances = [law.variance for law in case.noise]
    for index, clean in enumerate(case.each(units, entries=runner.width)):
        second_moment = clean**2
        if drops[index].inputs[0] in graph.sources:
            second_moment += sum(map(matmul, noises, gains(values[index], values[:index])))
        noises.append(runner.on_units(drops[index], variances).reshape(1, -1) * second_moment)
    terms = jnp.stack(list(map(matmul, noises, gains(graph.output, values)))).sum(0)
    outputs, *positions = runner.logit_shape
    return jnp.moveaxis(terms.reshape(-1, *positions, outputs), -1, 1)
