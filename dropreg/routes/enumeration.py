"""Exact means by a sum over all masks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.core.activations import linear_part
from dropreg.core.devices import block_entries
from dropreg.core.noise import Bernoulli
from dropreg.models import structure
from dropreg.routes.case import Case

MAX_UNITS = 24
_MASKS_AT_ONCE = 2**10

# Of the clean logits μ, their change Δ and the targets: g(μ + Δ) − g(μ) − g′(μ)Δ for some g.
Remainder = Callable[[Array, Array, Array], Array]


def _mean_change(value: Callable[[Array, Array], Array], remainder: Remainder, case: Case) -> Array:
    """E value(z, y) − value(μ, y), as (n, terms, *positions)."""
    model, law = case.model, case.by_unit
    assert isinstance(law, Bernoulli)
    at_once = min(2**model.units, _MASKS_AT_ONCE, max(block_entries() // model.width, 1))

    def block(case: Case) -> Array:
        clean = case.clean[..., None]

        def changes(noise: Array) -> Array:
            """From (masks, units)."""
            change = case.change(model.split(noise[None]))
            bend = remainder(clean, change, case.y)
            # A head's change has mean zero, so its linear part would add only rounding error.
            return (
                bend
                if case.is_head
                else bend + linear_part(lambda z: value(z, case.y), clean, change)
            )

        graph = None if case.is_head else case.runner.graph
        if graph is None or graph.has_gains or structure.false_derivative(graph):
            return law.expectation(
                lambda kept: changes(law.map(jnp.atleast_2d).centred(kept)), at_once
            )

        # Near a keep of 1, the likeliest mask moves the logits by less than their rounding error.
        step = law.variance[None]
        slight = step.max() ** 2 < float(jnp.finfo(step.dtype).eps) / 100
        linear = jax.jvp(changes, (jnp.zeros_like(step),), (step,))[1]

        def careful(kept: Array) -> Array:
            exact = changes(law.map(jnp.atleast_2d).centred(kept))
            return jnp.where(jnp.broadcast_to(slight & kept.all(1), exact.shape), linear, exact)

        return law.expectation(careful, at_once)

    entries = 4 * model.num_logits if case.is_head else model.width
    return case.map(block, size=block_entries() // (at_once * entries))


def enumerated_terms(case: Case) -> Array:
    return _mean_change(case.objective.value, case.objective.remainder, case)


def enumerated_gaps(case: Case) -> Array:
    phi = case.objective.phi
    return _mean_change(
        lambda z, _: phi.value(z), lambda mean, noise, _: phi.remainder(mean, noise), case
    )
