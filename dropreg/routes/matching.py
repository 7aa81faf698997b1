"""The L2 penalty that matches dropout to second order. It is derived in theory/networks.md."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.core.numerics import matmul
from dropreg.models import structure
from dropreg.models.linear import is_linear
from dropreg.models.runner import MAX_JACOBIAN
from dropreg.routes import second_order
from dropreg.routes.case import Case
from dropreg.routes.expansions import curvatures


class MatchingL2(NamedTuple):
    """By site, the Gauss–Newton penalty and its L2 match; 0 where no kernel reads the site."""

    gauss_newton: Array
    strength: Array
    l2: Array
    total_strength: Array


def matched_sites(case: Case) -> set[int]:
    return {0} if case.is_head else {each.site for each in structure.readers(case.runner.graph)}


def _of_head(case: Case) -> MatchingL2:
    def block(case: Case) -> tuple[Array, Array]:
        strength = case.unit_cumulant(2).mean(1) * curvatures(case).mean(1) / 2
        return second_order.taylor_terms(case), case.total(strength[:, None])

    taylor, strength = (each.mean(0) for each in case.map(block))
    return MatchingL2(taylor, strength[None], strength[None] * (case.kernel**2).sum(), strength)


def _strength(example: Case, reader: structure.Reader, slopes: Array, trace: Array) -> Array:
    """One example's λ for a kernel, given the Jacobian in its result and the trace of JᵀHJ."""
    runner, graph, dtype = example.runner, example.runner.graph, example.model.dtype
    known = runner.known(example.frontier, runner.ones())
    (units,) = graph.run(known, reader.drop.outputs)

    def operand(units: Array) -> Array:
        return graph.run(known | {reader.drop.outputs[0]: units}, [reader.operand])[0]

    # The site's own part of the layer's input, which other units may share.
    variance = runner.on_units(reader.drop, [law.variance for law in example.noise])
    part, rate = (
        jax.jvp(operand, (units,), (each.astype(units.dtype),))[1].astype(dtype)
        for each in (units, variance * units.astype(dtype))
    )

    def layer(operand: Array) -> Array:
        ones = graph.zeros(reader.kernel) + 1
        return graph.run({reader.operand: operand, reader.kernel: ones}, [reader.result])[0]

    fan_in, pull_back = jax.vjp(layer, graph.zeros(reader.operand) + 1)
    energy = part * rate
    if example.weights.ndim == 1:
        noise = energy.mean()
    else:

        def reach(by_logit: Array) -> Array:
            results = matmul(by_logit, slopes**2).reshape(fan_in.shape)
            return pull_back(results.astype(fan_in.dtype))[0].astype(dtype)

        # An input has the weight of the positions that it acts on, so padding does not count.
        weights = jnp.broadcast_to(example.weights[:, None], example.clean.shape).ravel()
        weights /= weights.max() + 1e-30
        reached, weighted, twice = map(reach, (jnp.ones_like(weights), weights, weights**2))
        counts = jnp.where(reached > 0, twice / jnp.where(weighted > 0, weighted, 1), 1)
        noise = (counts * energy).sum() / (counts.sum() + 1e-30)
    return noise / 2 * trace * fan_in.astype(dtype).mean() / graph.size(reader.kernel)


def matching_l2(case: Case) -> MatchingL2:
    if case.is_head or (is_linear(case.model) and structure.is_one_layer(case.runner.graph)):
        return _of_head(case.as_linear())
    runner, graph, entries = case.runner, case.runner.graph, second_order.jacobian_entries(case)
    if entries > MAX_JACOBIAN:
        raise ValueError(
            f"the matching L2 needs each example's Jacobian, and its {entries:,} entries pass the "
            f"limit of {MAX_JACOBIAN:,}; use penalty.taylor_by_site with probes"
        )
    readers, sites = structure.readers(graph), len(graph.sites)

    def one(example: Case) -> tuple[Array, list[Array], list[Array]]:
        slopes = second_order.jacobians(example, [each.result for each in readers])
        diagonals = second_order.gauss_newton_diagonals(example, slopes)
        parts = zip(readers, slopes[sites:], diagonals[sites:], strict=True)
        known = runner.known(example.frontier, runner.ones())
        kernels = graph.run(known, [each.kernel for each in readers])
        return (
            second_order.site_terms(case, diagonals),
            [_strength(example, reader, slope, part.sum()) for reader, slope, part in parts],
            [(kernel.astype(runner.dtype) ** 2).sum() for kernel in kernels],
        )

    gauss_newton, strengths, norms = jax.tree.map(
        lambda leaf: leaf.mean(0), case.map(lambda block: block.each(one, entries=entries))
    )

    def match(chosen: list[int]) -> Array:
        """λ and λ‖W‖² for some readers, counting each kernel once."""
        zero = jnp.zeros((), runner.dtype)
        l2 = sum((strengths[index] * norms[index] for index in chosen), zero)
        norm = sum({readers[index].kernel: norms[index] for index in chosen}.values(), zero)
        return jnp.stack([l2 / jnp.where(norm > 0, norm, 1), l2])

    groups = [[i for i, each in enumerate(readers) if each.site == site] for site in range(sites)]
    strength, l2 = jnp.stack([match(group) for group in groups], 1)
    return MatchingL2(gauss_newton, strength, l2, match(list(range(len(readers))))[0])
