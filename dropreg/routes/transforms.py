"""Generating functions of the noise Δ = Σ_j w_j (δ_j − keep_j) in a pre-activation.

They are products over the d inputs. Most terms of a wide layer are small, and their logarithms sum
to one power series that is taken to rounding error. Only the large terms are multiplied out.
Throughout, the last axis runs over m separate sums, one for each example and output.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.blocks import batch_max, ceil_div, map_rows
from dropreg.core.devices import block_entries
from dropreg.core.numerics import bernoulli_cgf, cis_remainder, is_double, matmul
from dropreg.routes.case import Case

# log(q + p·eˣ) converges for |x| < π. At this radius each order gains a factor 2.6.
_SERIES_RADIUS = 1.2
_GROUP = 16


class Jumps(NamedTuple):
    """Each input's jump w = x·W/keep, with its probabilities."""

    jump: Array
    keep: Array
    drop: Array


class SplitSum(NamedTuple):
    """Sums whose generating function can be evaluated for arguments up to `reach` in modulus.

    Attributes:
        reach: (m,).
        series: The small terms' coefficients of (u/reach)², (u/reach)³, ..., (orders, m).
        large: The other terms, first in line and followed by zeros, (groups, 16, m).
        groups: How many groups are not all zeros.
    """

    reach: Array
    series: Array
    large: Jumps
    groups: Array


def map_sums(function: Callable[..., Array], case: Case, *arrays: Array) -> Array:
    """Calls `function(terms, *arrays)` on blocks of sums: (n, k) arrays in, (n, k, ...) out."""
    width, outputs = case.kernel.shape
    law = case.by_unit.map(lambda part: part[:, None])
    scaled_kernel = case.kernel / law.keep

    def block(x: Array, *rest: Array) -> Array:
        jump = (x.T[:, :, None] * scaled_kernel[:, None, :]).reshape(width, -1)
        terms = Jumps(jump, law.keep, law.drop)
        result = jnp.moveaxis(function(terms, *(array.ravel() for array in rest)), -1, 0)
        return result.reshape(len(x), outputs, *result.shape[1:])

    sums = min(max(block_entries() // width, 128), 256)
    return map_rows(block, case.x, *arrays, size=ceil_div(sums, outputs))


@cache
def _cumulant_table(orders: int) -> np.ndarray:
    """Row r − 2 holds κ_r(δ)/r! as a polynomial in pq, less a factor q − p when r is odd."""
    pq = np.polynomial.Polynomial([0, 1])
    table = np.zeros((orders - 1, orders // 2 + 1))
    row = pq / 2
    for order in range(2, orders + 1):
        table[order - 2, : len(row.coef)] = row.coef
        # κ_{r+1} = pq·dκ_r/dp, with d(pq)/dp = q − p and (q − p)² = 1 − 4pq.
        derivative = row.deriv() if order % 2 == 0 else (1 - 4 * pq) * row.deriv() - 2 * row
        row = pq * derivative / (order + 1)
    return table


def _series(scaled_jump: Array, keep: Array, drop: Array) -> Array:
    table = jnp.asarray(_cumulant_table(30 if is_double(keep) else 14), keep.dtype)
    powers = jnp.stack([(keep * drop) ** power for power in range(table.shape[1])])
    odd = np.arange(len(table))[:, None] % 2 == 1
    cumulants = matmul(table, powers) * jnp.where(odd, (drop - keep)[None], 1)

    def add_order(power: Array, cumulant: Array) -> tuple[Array, Array]:
        power = power * scaled_jump
        return power, matmul(cumulant, power)

    return jax.lax.scan(add_order, scaled_jump, cumulants)[1]


def split_sum(terms: Jumps, reach: Array | float) -> SplitSum:
    width, sums = terms.jump.shape
    reach = jnp.broadcast_to(jnp.asarray(reach, terms.jump.dtype), (sums,))
    scaled = terms.jump * reach[None]
    is_large = jnp.abs(scaled) > _SERIES_RADIUS
    series = _series(jnp.where(is_large, 0, scaled), terms.keep[:, 0], terms.drop[:, 0])
    groups = batch_max(ceil_div(is_large.sum(0).max(), _GROUP))
    shape = ceil_div(width, _GROUP), _GROUP, sums
    fillers = Jumps(*(jnp.full(shape, filler, scaled.dtype) for filler in (0, 0.5, 0.5)))

    def line_up() -> Jumps:
        place = jnp.where(is_large, jnp.cumsum(is_large, 0) - 1, shape[0] * _GROUP)
        index = place // _GROUP, place % _GROUP, jnp.arange(sums)[None]
        return jax.tree.map(
            lambda empty, full: empty.at[index].set(full, mode="drop"), fillers, terms
        )

    return SplitSum(reach, series, jax.lax.cond(groups > 0, line_up, lambda: fillers), groups)


def _small_terms(split: SplitSum, u: Array) -> Array:
    u = u / split.reach[None].astype(u.dtype)
    total = jnp.zeros_like(u)
    for coefficient in split.series[::-1].astype(u.dtype):
        total = (total + coefficient[None]) * u
    return total * u


def _fold_large_terms[Carry](
    split: SplitSum, fold: Callable[[Carry, Jumps], Carry], start: Carry
) -> Carry:
    def step(carry: Carry, group: tuple[Array, Jumps]) -> tuple[Carry, None]:
        index, terms = group
        terms = jax.tree.map(lambda leaf: leaf[:, None], terms)
        return jax.lax.cond(index < split.groups, fold, lambda same, _: same, carry, terms), None

    def fold_all() -> Carry:
        groups = jnp.arange(len(split.large.jump)), split.large
        return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), start, groups)[0]

    return jax.lax.cond(split.groups > 0, fold_all, lambda: start)


def _tilt(terms: Jumps, x: Array) -> tuple[Array, Array, Array]:
    """keep and drop after weighting each kept unit by eˣ, and the log of their normaliser."""
    shift = jax.lax.stop_gradient(jnp.maximum(jnp.log(terms.keep) + x, jnp.log(terms.drop)))
    kept = terms.keep * jnp.exp(x - shift)
    dropped = terms.drop * jnp.exp(jnp.minimum(-shift, 80))
    total = kept + dropped
    return kept / total, dropped / total, jnp.log(total) + shift


def _term_cgf(terms: Jumps, x: Array) -> Array:
    near = jnp.abs(x) < 60
    close = bernoulli_cgf(terms.keep, terms.drop, jnp.where(near, x, 0))
    return jnp.where(near, close, _tilt(terms, x)[2] - terms.keep * x)


def cgf(split: SplitSum, u: Array) -> Array:
    """log E exp(uΔ) for real u, (nodes, m)."""
    return _fold_large_terms(
        split,
        lambda total, terms: total + _term_cgf(terms, u[None] * terms.jump).sum(0),
        _small_terms(split, u),
    )


def _times(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """(1 + first)(1 + second) − 1 for complex numbers held as real and imaginary parts."""
    (a, b), (c, d) = first, second
    return a + c + (a * c - b * d), b + d + (a * d + b * c)


def _factors_minus_one(angle: Array, keep: Array, drop: Array) -> tuple[Array, ...]:
    """The real and imaginary parts of E exp(i·angle·(δ − keep)) − 1."""
    kept, dropped = cis_remainder(drop * angle), cis_remainder(-keep * angle)
    return tuple(keep * up + drop * down for up, down in zip(kept, dropped, strict=True))


def mgf(split: SplitSum, t: Array, tilt: Array | None = None) -> tuple[Array, Array]:
    """E exp((tilt + it)Δ) = eᴸ(1 + A), as the complex pair (L, A), each (nodes, m).

    Both vanish with the noise, so eᴸ(1 + A) − 1 can be formed without cancellation.
    """

    def fold(
        carry: tuple[Array, Array, Array, Array], terms: Jumps
    ) -> tuple[Array, Array, Array, Array]:
        real, imag, log_scale, drift = carry
        keep, drop = terms.keep, terms.drop
        if tilt is not None:
            x = tilt[None, None] * terms.jump
            keep, drop, _ = _tilt(terms, x)
            # The tilted keep minus the plain one.
            gain = jnp.where(x > 0, -keep * terms.drop, terms.keep * drop)
            gain *= jnp.expm1(jnp.where(x > 0, -x, x))
            log_scale += _term_cgf(terms, x).sum(0)
            drift += (gain * terms.jump).sum(0)
        factors = _factors_minus_one(t[None] * terms.jump, keep, drop)
        (real, imag), _ = jax.lax.scan(lambda *pair: (_times(*pair), None), (real, imag), factors)
        return real, imag, log_scale, drift

    zero = jnp.zeros_like(t)
    real, imag, log_scale, drift = _fold_large_terms(split, fold, (zero, zero, zero[:1], zero[:1]))
    u = jax.lax.complex(zero if tilt is None else zero + tilt[None], t)
    log_part = _small_terms(split, u) + jax.lax.complex(zero + log_scale, t * drift)
    return log_part, jax.lax.complex(real, imag)
