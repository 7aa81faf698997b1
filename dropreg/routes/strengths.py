"""The matching L2 as a quadratic form in each weight, for training. See theory/substitutes.md."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.numerics import matmul
from dropreg.models import links
from dropreg.models.graph import Graph, needed, reached
from dropreg.models.linear import Connections
from dropreg.models.links import Link
from dropreg.models.structure import MOVES
from dropreg.routes import gauss_newton, matching
from dropreg.routes.case import Case
from dropreg.routes.expansions import curvatures


def _is_rescaled(graph: Graph, value: int) -> bool:
    """Whether each entry is a fixed multiple of one weight, unlike those under a weight norm."""
    nodes = needed(graph.nodes, [value])
    learned = reached(nodes, {each: {0} for each in graph.weights})

    def rescales(kind: str, operands: list[bool]) -> bool:
        scales = (kind, operands) == ("div", [True, False]) or (kind, sum(operands)) == ("mul", 1)
        return scales or kind in MOVES or not any(operands)

    return value in learned and all(
        rescales(node.kind, [each in learned for each in node.inputs]) for node in nodes
    )


def _links(graph: Graph) -> list[Link]:
    return [link for link in links.links(graph) if _is_rescaled(graph, link.weights)]


def unmatched(case: Case) -> list[str]:
    """The sites that drop units, and for which no L2 on the model's own weights stands."""
    matched = {0} if case.is_head else {link.site for link in _links(case.runner.graph)}

    def drops(drop: Array | np.ndarray) -> bool:
        return not isinstance(drop, np.ndarray) or bool(drop.any())

    return [
        site.name
        for site in case.model.named_sites
        if site.site not in matched and drops(case.noise[site.site].drop)
    ]


def weights_of(case: Case) -> list[Array]:
    return [case.kernel] if case.is_head else case.runner.weights


def _of_head(case: Case, squares: Array, weighted: bool) -> Array:
    model = case.model
    used = model.pattern if isinstance(model, Connections) else jnp.ones_like(squares)
    squares = used * (squares if weighted else (used * squares).sum() / used.sum())
    return case.map(
        lambda block: block.total(curvatures(block) * matmul(block.unit_cumulant(2), squares)) / 2
    )


def l2_terms(
    case: Case, key: Array | None, weights: list[Array], weighted: bool, num_probes: int
) -> Array:
    """Each example's Σ λ·w² over these `weights`, with λ held at what it is in the case.

    Unless it is `weighted`, all weights of a kernel have one λ.
    """
    case = jax.lax.stop_gradient(case)
    if case.is_head:
        return _of_head(case, weights[0] ** 2, weighted)
    runner, graph = case.runner, case.runner.graph
    found = _links(graph)
    taps = [link.result for link in found]

    def squared(link: Link) -> Array:
        (values,) = graph.run(dict(zip(graph.weights, weights, strict=True)), [link.weights])
        squares = values.astype(runner.dtype) ** 2
        if weighted:
            return squares
        count, norm = matching.sizes(case, link, squares)
        return norm / jnp.maximum(count, 1)

    squares = list(map(squared, found))

    def one(example: Case, row: Array, x: list[Array]) -> Array:
        if key is None or not num_probes:
            diagonals = gauss_newton.diagonals(example, taps)
        else:
            keys = jax.random.split(gauss_newton.key_for(key, row), num_probes)
            diagonals = [each.mean(0) for each in gauss_newton.probe(example, taps, list, keys)]
        clean, total = matching.clean_values(example, x, found), jnp.zeros((), runner.dtype)
        for link, square, diagonal in zip(
            found, squares, diagonals[len(runner.sites) :], strict=True
        ):
            variance = jnp.broadcast_to(
                case.effective.noise[link.site].variance, runner.sites[link.site].shape
            )
            energy = matching.noise_energy(graph, link, clean, square, variance)
            total += (diagonal * energy.astype(runner.dtype).ravel()).sum() / 2
        return total

    entries = num_probes * runner.width or gauss_newton.jacobian_entries(case)
    return case.map(
        lambda block, *rows: block.each(one, *rows, entries=entries), jnp.arange(len(case)), case.x
    )


def strengths(
    case: Case, key: Array | None, *, weighted: bool, num_probes: int
) -> dict[int, Array]:
    """The λ of each floating-point array among the model's weights, by its place."""
    weights = weights_of(case)
    ones = {
        place: jnp.ones_like(each)
        for place, each in enumerate(weights)
        if jnp.issubdtype(each.dtype, jnp.floating)
    }

    def half(free: dict[int, Array]) -> Array:
        given = [free.get(place, each) for place, each in enumerate(weights)]
        return l2_terms(case, key, given, weighted, num_probes).mean() / 2

    value, slopes = jax.value_and_grad(half)(ones)
    # The value is NaN if the inputs are not valid.
    return {place: each + (0 * value).astype(each.dtype) for place, each in slopes.items()}
