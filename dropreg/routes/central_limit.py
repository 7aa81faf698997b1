"""Means over a normal change in one logit, by quadrature."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.blocks import map_rows
from dropreg.core.devices import block_entries
from dropreg.core.numerics import accurate_to, hermite_rule, is_double, matmul, safe_sqrt
from dropreg.routes.case import Case
from dropreg.routes.enumeration import Remainder
from dropreg.routes.expansions import head_gap_terms, loss_term

# Panels end at fixed deviations from the mean and at fixed logits, around the kink or step at 0.
_DEVIATIONS = (-12.0, -8.0, -5.0, -2.5, 0.0, 2.5, 5.0, 8.0, 12.0)
_LOGITS = (-36.0, -16.0, -6.0, -2.0, 0.0, 2.0, 6.0, 16.0, 36.0)


def normal_mean(remainder: Remainder, mean: Array, variance: Array, y: Array) -> Array:
    """Of `remainder(μ, Δ, y)` for each entry of these (n, k) arrays."""
    dtype = variance.dtype
    order = 20 if is_double(variance) else 10
    nodes, weights = (jnp.asarray(part, dtype) for part in np.polynomial.legendre.leggauss(order))
    fixed, logits = (jnp.asarray(ends, dtype)[None, None] for ends in (_DEVIATIONS, _LOGITS))

    def block(*arrays: Array) -> Array:
        mean, deviation, y = (array[..., None] for array in arrays)
        moving = jax.lax.stop_gradient((logits - mean) / (deviation + 1e-30))
        # A saturated unit's mean comes from far out on the side of the step.
        peak = jnp.minimum(jnp.abs(moving[..., 4:5]), 4 * jax.lax.stop_gradient(deviation))
        ends = fixed * jnp.where(fixed * mean < 0, jnp.clip((peak + 7) / 12, 1, 3), 1)
        moving = jnp.clip(moving, ends[..., :1], ends[..., -1:])
        ends = jnp.sort(jnp.concatenate([ends, moving], -1))[..., None]
        half = (ends[:, :, 1:] - ends[:, :, :-1]) / 2
        t = (ends[:, :, :-1] + half * (1 + nodes)[None, None, None]).reshape(*mean.shape[:2], -1)
        mass = (half * weights[None, None, None]).reshape(t.shape) * jnp.exp(-t * t / 2)
        return (mass * remainder(mean, deviation * t, y)).sum(-1) / math.sqrt(2 * math.pi)

    points = order * (len(_DEVIATIONS) + len(_LOGITS)) * variance.shape[1]
    with accurate_to(1e-6):
        return map_rows(block, mean, safe_sqrt(variance), y, size=block_entries() // (4 * points))


def _separately(remainder: Remainder, second_order: Callable[[Case], Array], case: Case) -> Array:
    variance = case.cumulant(2)
    # Without noise the square root has no gradient, and the Taylor term has the right one.
    means = normal_mean(remainder, case.clean, variance, case.y)
    return jnp.where(variance == 0, second_order(case), means)


def separate_terms(case: Case) -> Array:
    return _separately(case.objective.remainder, lambda case: loss_term(case, 2) / 2, case)


def hermite_terms(case: Case, num_points: int) -> Array:
    """Within about 1% while the logits' deviation is under 5, and convex if the loss is."""
    nodes, weights = jnp.asarray(np.stack(hermite_rule(num_points)), case.clean.dtype)
    z = case.clean[..., None] + safe_sqrt(case.cumulant(2))[..., None] * nodes[None, None]
    return matmul(case.objective.value(z, case.y), weights) - case.objective.value(
        case.clean, case.y
    )


def separate_gaps(case: Case) -> Array:
    remainder = case.objective.phi.remainder
    return _separately(lambda mean, noise, _: remainder(mean, noise), head_gap_terms, case)
