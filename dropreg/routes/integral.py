"""Exact means of softplus, σ and σ² under dropout at any width, by a contour integral.

Each of these functions is g(z) = (1/2πi) ∫ P(u)·π/sin(πu)·e^{uz} du along a vertical line, with
P = 1/u, 1 and 1 − u. Averaging over masks turns e^{uz} into e^{uμ}·E e^{uΔ}. The derivation, and
the choice of the line and the step, are in theory/exact-integral.md.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.core.activations import lower_tail
from dropreg.core.numerics import accurate_to, is_double
from dropreg.routes.case import Case
from dropreg.routes.transforms import Jumps, SplitSum, cgf, map_sums, mgf, split_sum

MAX_NODES = 2**18
_NODES_AT_ONCE = 16
_MAX_TILT = 2.5


class _Weights(NamedTuple):
    """g = softplus·softplus(z) + sigmoid·σ(z) + square·σ(z)²."""

    softplus: Array
    sigmoid: Array
    square: Array

    def at(self, u: Array) -> Array:
        softplus, sigmoid, square = (weight[None].astype(u.dtype) for weight in self)
        return softplus / u + sigmoid + square * (1 - u)


class _Integrand(NamedTuple):
    mean: Array
    weights: _Weights
    series: Array
    large: Jumps


def _accuracy(like: Array) -> tuple[float, float]:
    """Where the line is cut off, and −log of the aliasing error allowed."""
    return (12.0, 34.0) if is_double(like) else (7.0, 18.0)


def _choose_tilt(split: SplitSum, terms: Jumps, mean: Array, variance: Array) -> Array:
    """A real part near the saddle point, where the integrand is no larger than the answer."""
    # The normal law's saddle is only a guide: rare, large jumps move the true one far below it.
    saddle = jnp.minimum(-mean / (variance + 1e-30), 1)
    tilts = jnp.stack([saddle * 2 ** (1 - rung / 2) for rung in range(12)])
    whole = jnp.floor(tilts)
    tilts = whole + jnp.clip(tilts - whole, 0.25 * jnp.minimum(whole, 1), 0.75)  # off the poles
    tilts = jnp.concatenate(
        [jnp.zeros_like(mean)[None], tilts, jnp.full_like(mean, _MAX_TILT)[None]]
    )

    # The integrand is about e^{cμ}·(M(c) − 1 + swing), where swing is the size of M(it) − 1.
    swing = (terms.keep * terms.drop * jnp.minimum(terms.jump**2, 1)).sum(0).clip(1e-30, 1)
    log_mgf = cgf(split, tilts)
    excess = jnp.maximum(-jnp.expm1(-log_mgf), 0) + swing[None] * jnp.exp(-log_mgf)
    # A unit that never drops still matters to the gradient in its keep.
    latent = jnp.where(terms.drop == 0, jnp.maximum(-terms.jump, 0), 0).max(0)
    size = tilts * (mean + latent + 0.5)[None] + log_mgf + jnp.log(excess)
    return jnp.take_along_axis(tilts, size.argmin(0)[None], 0)[0]


def _alias_free_period(split: SplitSum, mean: Array, variance: Array, tilt: Array) -> Array:
    """A Chernoff bound on how far apart the copies that the midpoint rule adds must lie."""
    _, depth = _accuracy(mean)
    pole = jnp.floor(tilt)
    best = jnp.sqrt(2 * depth / (variance + 1e-30))
    rooms = tilt - jnp.where(pole == 0, -1, pole), pole + 1 - tilt
    steps = jnp.stack(
        [
            sign * jnp.minimum(room, best / shrink)
            for sign, room in zip((-1, 1), rooms, strict=True)
            for shrink in (1, 4)
        ]
    )
    values = cgf(split, jnp.concatenate([tilt[None], tilt[None] + steps]))
    periods = (steps * mean[None] + values[1:] - values[:1] + depth) / jnp.abs(steps)
    return periods.reshape(2, 2, -1).min(1).max(0)


def _scaled_excess(exponent: Array, log_part: Array, product_part: Array) -> Array:
    """exp(exponent)·(exp(log_part)·(1 + product_part) − 1), without overflow or cancellation."""
    near = jnp.abs(log_part) < 1
    scale, scaled = jnp.exp(exponent), jnp.exp(exponent + log_part)
    close = scale * jnp.expm1(jnp.where(near, log_part, 0))
    return jnp.where(near, close, scaled - scale) + scaled * product_part


def _node_block(integrand: _Integrand, block: Array, fixed: tuple[Array, ...]) -> Array:
    reach, groups, tilt, step = fixed
    index = (block * _NODES_AT_ONCE + jnp.arange(_NODES_AT_ONCE, dtype=block.dtype))[:, None]
    t = jnp.broadcast_to((index.astype(step.dtype) + 0.5) * step, (_NODES_AT_ONCE, len(tilt)))
    u = jax.lax.complex(jnp.broadcast_to(tilt, t.shape), t)
    split = SplitSum(reach, integrand.series, integrand.large, groups)
    excess = _scaled_excess(u * integrand.mean[None].astype(u.dtype), *mgf(split, t, tilt))
    return step * (integrand.weights.at(u) * excess / jnp.sin(math.pi * u)).real.sum(0)


def _sum_blocks[Sum](term: Callable[[Array], Sum], blocks: Array) -> Sum:
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, blocks))
    return jax.lax.fori_loop(
        jnp.zeros_like(blocks),
        blocks,
        lambda block, total: jax.tree.map(jnp.add, total, term(block)),
        zero,
    )


@jax.custom_jvp
def _integrate(integrand: _Integrand, blocks: Array, fixed: tuple[Array, ...]) -> Array:
    return _sum_blocks(lambda block: _node_block(integrand, block, fixed), blocks)


@_integrate.defjvp
def _integrate_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Reverse mode cannot enter a loop of unknown length, so gradients are summed inside it.
    # Sums do not interact, so the gradient of their total holds each one's own gradient.
    integrand, blocks, fixed = primals

    def with_gradient(block: Array) -> tuple[Array, _Integrand]:
        value, pull_back = jax.vjp(partial(_node_block, block=block, fixed=fixed), integrand)
        return value, pull_back(jnp.ones_like(value))[0]

    value, gradient = _sum_blocks(with_gradient, blocks)
    pairs = zip(jax.tree.leaves(gradient), jax.tree.leaves(tangents[0]), strict=True)
    changes = [(slope * tangent).reshape(-1, len(value)).sum(0) for slope, tangent in pairs]
    return value, sum(changes[1:], changes[0])


def _mean_excess(terms: Jumps, mean: Array, *weight_arrays: Array) -> Array:
    """E g(μ + Δ) − g(μ) for μ ≤ 0, or NaN if that takes more than MAX_NODES nodes."""
    weights = _Weights(*weight_arrays)
    cutoff, _ = _accuracy(mean)
    # Past this reach the series still converges, and 1/sin(πu) damps its error below rounding.
    split = split_sum(terms, 0.47 * cutoff)

    still_split, still_terms, still_mean = jax.lax.stop_gradient((split, terms, mean))
    variance = (still_terms.jump**2 * still_terms.keep * still_terms.drop).sum(0)
    tilt = _choose_tilt(still_split, still_terms, still_mean, variance)
    # One more jump keeps the error small beside the penalty even when drops are very rare.
    period = _alias_free_period(still_split, still_mean, variance, tilt)
    period += jnp.abs(still_terms.jump).max(0)
    nodes = period.max() * cutoff / (2 * math.pi)
    feasible = nodes <= MAX_NODES
    blocks = jnp.ceil(jnp.where(feasible, nodes, 1) / _NODES_AT_ONCE)
    step = cutoff / (blocks * _NODES_AT_ONCE)

    integrand = _Integrand(mean, weights, split.series, split.large)
    line = _integrate(integrand, blocks.astype(jnp.int32), (split.reach, split.groups, tilt, step))

    poles = jnp.broadcast_to(jnp.array([[1], [2]], mean.dtype), (2, len(mean)))
    crossed = poles < tilt[None]
    log_part = jnp.where(crossed, cgf(split, poles), 0)
    residues = weights.at(poles) * _scaled_excess(poles * mean[None], log_part, 0 * poles)
    return (line + residues[0] - residues[1]) * jnp.where(feasible, 1, jnp.nan).astype(mean.dtype)


def _as_sigmoid(case: Case) -> tuple[Case, float, Array]:
    """The same case on logistic units with μ ≤ 0, by tanh z = 2σ(2z) − 1 and σ(−z) = 1 − σ(z).

    Also returns the factor by which outputs were stretched, and each unit's sign.
    """
    stretch = 2.0 if case.objective.activation == "tanh" else 1.0
    sign = lower_tail(case.clean)
    return case.replace(clean=stretch * sign * case.clean), stretch, sign


def _excesses(case: Case, factor: Array, *weights: Array | float) -> Array:
    def block(terms: Jumps, factor: Array, *arrays: Array) -> Array:
        return _mean_excess(terms._replace(jump=terms.jump * factor[None]), *arrays)

    arrays = (weight + jnp.zeros_like(factor) for weight in weights)
    with accurate_to(1e-7):
        return map_sums(block, case, factor, case.clean, *arrays)


def logistic_terms(case: Case) -> Array:
    """The penalty of each example and output of a sigmoid or tanh head, (n, k)."""
    case, stretch, sign = _as_sigmoid(case)
    y = (1 + sign * case.dense_y) / 2 if stretch == 2 else (1 - sign) / 2 + sign * case.dense_y
    weights = (0, -2 * y, 1) if case.objective.loss == "squared" else (1, 0, 0)
    return stretch**2 * _excesses(case, stretch * sign, *weights)


def logistic_gaps(case: Case) -> Array:
    """E φ(z) − φ(μ) for a sigmoid or tanh head, (n, k)."""
    case, stretch, sign = _as_sigmoid(case)
    return stretch * sign * _excesses(case, stretch * sign, 0, 1, 0)
