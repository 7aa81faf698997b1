"""The L2 penalty that matches dropout to second order. It is derived in theory/networks.md."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from dropreg.core.blocks import ceil_div
from dropreg.core.estimate import Tally
from dropreg.core.numerics import safe_sqrt
from dropreg.models import links
from dropreg.models.graph import DROP, Graph, Node
from dropreg.models.linear import is_linear
from dropreg.models.links import GraphPath, Link, Step
from dropreg.models.sites import places
from dropreg.routes import gauss_newton, second_order
from dropreg.routes.case import Case
from dropreg.routes.expansions import curvatures

# For all examples together, and the most for one.
_PROBES, _MOST_PROBES = 256, 32


class MatchingL2(NamedTuple):
    """For each named site and last for all, the Gauss–Newton penalty and its L2 match.

    The match is 0 where there is none. `anisotropy_stderr` is the error of their difference.
    """

    second_order: Array
    strength: Array
    l2: Array
    second_order_stderr: Array
    l2_stderr: Array
    anisotropy_stderr: Array


def _of_head(case: Case) -> MatchingL2:
    def block(case: Case) -> tuple[Array, Array]:
        strength = case.unit_cumulant(2).mean(1) * curvatures(case).mean(1) / 2
        return second_order.taylor_terms(case)[:, 0], case.total(strength[:, None])

    taylor, strength = (jnp.full(2, each.mean()) for each in case.map(block))
    return MatchingL2(taylor, strength, strength * (case.kernel**2).sum(), *[0 * taylor] * 3)


def _follow(
    graph: Graph,
    path: GraphPath,
    value: Array,
    factor: Callable[[int], Array],
    clean: Callable[[int], Array],
) -> Array:
    """Takes a value along a path, with `factor` for what multiplies it, and 0 for what is added."""

    def other(node: Node, operand: int) -> Array:
        if links.multiplies(node):
            return factor(operand)
        is_index = not jnp.issubdtype(graph.types[operand].dtype, jnp.floating)
        return clean(operand) if is_index else graph.zeros(operand)

    for node, operand, result in path:
        operands = [
            value if place == operand else other(node, each)
            for place, each in enumerate(node.inputs)
        ]
        types: list[DTypeLike | None] = [graph.types[each].dtype for each in node.inputs]
        types[1:] = [None] if node.kind == DROP else types[1:]  # a multiplier keeps its precision
        value = graph.apply(node, list(map(jnp.asarray, operands, types)))[result]
    return value


def noise_energy(
    graph: Graph, link: Link, clean: Callable[[int], Array], square: Array, variance: Array
) -> Array:
    """What a site's `variance` gives the link's result, if all weights had this mean `square`."""
    follow, site = partial(_follow, graph, clean=clean), graph.sites[link.site]
    drop = (link.from_site or link.from_weights[0][::-1])[0].node
    known = {site.value: variance.reshape(graph.types[site.value].shape)}
    (variance,) = graph.run(known, drop.inputs[1:])

    def squared(value: int) -> Array:
        return clean(value) ** 2

    def dropped(squares: Array) -> Array:
        # Twice, since the operation may also scale the units.
        once = follow((Step(drop, 0),), squares, lambda _: variance)
        return follow((Step(drop, 0),), once, lambda _: jnp.ones_like(variance))

    weights = jnp.broadcast_to(square, graph.types[link.weights].shape)
    if link.role == "gain":
        root = safe_sqrt(weights)
        parts = [follow(path[:-1], root, clean) for path in link.from_weights]
        squares = sum(parts[1:], parts[0]) ** 2
    else:
        squares = jnp.abs(follow(link.from_weights[0][:-1], weights, squared))
    if not link.from_site:
        return dropped(squares)
    noise = follow(link.from_site[1:], dropped(squared(drop.inputs[0])), squared)
    return follow(link.from_weights[0][-1:], squares, lambda _: noise)


def _squares(case: Case, link: Link) -> Array:
    (weights,) = case.runner.graph.run(case.runner.named_weights(), [link.weights])
    return jnp.asarray(weights).astype(case.model.dtype) ** 2


def sizes(case: Case, link: Link, squares: Array) -> tuple[Array, Array]:
    """How many weights a link has, and the sum of their `squares`, at each step of their loops."""
    runner, graph = case.runner, case.runner.graph
    axes = tuple(range(len(graph.loops[link.weights]), squares.ndim))
    # Queries, keys and values may come from one kernel, of which only a part counts.
    sliced = link.role in ("writer", "values") and any(
        step.node.kind in ("split", "slice") for step in link.from_weights[0]
    )

    def reach(square: Array) -> Array:
        variance = runner.ones()[link.site]
        return noise_energy(graph, link, lambda v: graph.zeros(v) + 1, square, variance).sum()

    used = jnp.ones_like(squares if sliced else squares.sum(axes, keepdims=True))
    if sliced or graph.loops[link.weights]:
        used = (jax.grad(reach)(used) != 0).astype(used.dtype)
    used = jnp.broadcast_to(used, squares.shape)
    return used.sum(axes, keepdims=True), (used * squares).sum(axes, keepdims=True)


def clean_values(example: Case, x: list[Array], found: list[Link]) -> Callable[[int], Array]:
    """What the operations on these links' paths read, without dropout."""
    runner = example.runner
    paths = (path for link in found for path in (*link.from_weights, link.from_site))
    wanted = sorted({value for path in paths for step in path for value in step.node.inputs})
    known = runner.known(example.frontier, runner.ones()) | runner.named_inputs(x)
    return dict(zip(wanted, runner.graph.run(known, wanted), strict=True)).__getitem__


def _reader(
    example: Case, x: list[Array], found: list[Link], counted: list[tuple[Array, Array]]
) -> Callable[[list[Array]], tuple[Array, Array]]:
    """From diagonals of JᵀHJ to each site's term, and each link's (λ, λ‖W‖²) by named site."""
    runner, graph, dtype = example.runner, example.runner.graph, example.model.dtype
    clean = clean_values(example, x, found)
    parts, sites = places(runner.sites), len(runner.named_sites)

    def by_name(link: Link, square: Array) -> Callable[[Array], Array]:
        own, site = parts[link.site], runner.sites[link.site]
        variance = jnp.broadcast_to(example.effective.noise[link.site].variance, site.shape)

        def energy(scales: Array) -> Array:
            scaled = variance.reshape(len(own), -1) * scales[:, None]
            return noise_energy(graph, link, clean, square, scaled).astype(dtype).ravel()

        # The energy is linear in the scales, so its gradient in them splits a sum by site.
        _, pull_back = jax.vjp(energy, jnp.ones(len(own), dtype))
        return lambda diagonal: jnp.zeros(sites, dtype).at[own].set(*pull_back(diagonal / 2))

    def match(link: Link, count: Array, norm: Array) -> Callable[[Array], Array]:
        # Each step of a scan has weights of its own size, but may also have a site of its own.
        stepwise = norm.size > 1 and len(parts[link.site]) > 1
        unit = by_name(link, jnp.ones((), dtype))
        own = by_name(link, norm / jnp.maximum(count, 1)) if norm.size > 1 else None

        def terms(diagonal: Array) -> Array:
            strength = unit(diagonal) / count.max()
            l2 = own(diagonal) if own else strength * norm.sum()
            return jnp.stack([strength if stepwise or not own else l2 / (norm.sum() + 1e-30), l2])

        return terms

    matches = [match(link, *size) for link, size in zip(found, counted, strict=True)]

    def read(diagonals: list[Array]) -> tuple[Array, Array]:
        pairs = zip(matches, diagonals[len(runner.sites) :], strict=True)
        terms = jnp.array([terms(diagonal) for terms, diagonal in pairs], dtype)
        return second_order.site_terms(example, diagonals), terms.reshape(-1, 2, sites)

    return read


def _strengths(graph: Graph, found: list[Link], norms: list[Array], terms: Array) -> Array:
    """λ‖W‖² over the squared norm of the weights behind it, each of which counts once."""
    stored = [links.stored_weights(graph, link.weights) for link in found]
    by_site, whole = jnp.zeros_like(terms.sum((0, 1))), jnp.zeros((), terms.dtype)
    for weights in sorted(set(stored)):
        chosen = [place for place, each in enumerate(stored) if each == weights]
        strength, l2 = terms[jnp.array(chosen)].sum(0)
        by_site += l2 / jnp.where(strength != 0, strength, jnp.inf)
        whole += jnp.stack([norms[place].sum() for place in chosen]).max()
    norm = jnp.append(by_site, whole)
    return second_order.with_total(terms[:, 1].sum(0)) / jnp.where(norm != 0, norm, 1)


def is_one_layer(case: Case) -> bool:
    return case.is_head or (is_linear(case.model) and links.is_one_layer(case.runner.graph))


def num_probes(case: Case, key: Array | None, num_samples: int) -> int:
    """For each example, or 0 if the match is exact. What cannot be matched is refused."""
    return 0 if is_one_layer(case) else probes_for_links(case, key, num_samples)


def probes_for_links(
    case: Case, key: Array | None, num_samples: int, most_exact_logits: float = float("inf")
) -> int:
    gauss_newton.check_derivatives(case)
    cheap = gauss_newton.jacobian_is_cheap(case) and case.model.num_logits <= most_exact_logits
    if cheap or (key is None and gauss_newton.jacobian_fits(case)):
        return 0
    if key is None:
        raise ValueError(
            f"each example's Jacobian has {gauss_newton.jacobian_entries(case):,} entries, so the "
            "matching L2 must be estimated; pass key="
        )
    return max(min(ceil_div(_PROBES, len(case)), _MOST_PROBES, num_samples // 2), 2)


def matching_l2(case: Case, key: Array | None, *, num_probes: int) -> MatchingL2:
    if is_one_layer(case):
        return _of_head(case.as_linear())
    found = links.links(case.runner.graph)
    taps = [link.result for link in found]
    counted = [sizes(case, link, _squares(case, link)) for link in found]

    def one(example: Case, row: Array, x: list[Array]) -> tuple[Tally, Array]:
        read = _reader(example, x, found, counted)
        if key is None or not num_probes:
            exact = read(gauss_newton.diagonals(example, taps))
            bends, terms = (jnp.stack([each, each]) for each in exact)
        else:
            keys = jax.random.split(gauss_newton.key_for(key, row), num_probes)
            bends, terms = gauss_newton.probe(example, taps, read, keys)
        l2 = terms[:, :, 1].sum(1)
        samples = second_order.with_total(jnp.stack([bends, l2, bends - l2], 1))
        return Tally.of(jnp.moveaxis(samples, 0, -1)), terms.mean(0)

    entries = num_probes * case.model.width or gauss_newton.jacobian_entries(case)
    tally, terms = case.map(
        lambda block, *rows: block.each(one, *rows, entries=entries), jnp.arange(len(case)), case.x
    )
    tally, norms = tally.pooled(), [norm for _, norm in counted]
    strength = _strengths(case.runner.graph, found, norms, terms.mean(0))
    errors = jax.lax.stop_gradient(tally.stderr)
    return MatchingL2(tally.mean[0], strength, tally.mean[1], *errors)
