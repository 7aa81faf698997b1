"""A second-order term that is safe to train with. It is derived in theory/substitutes.md.

Under strong noise the term grows like the logits' variance, and the penalty that it stands for only
like their deviation. It also has no floor, though a loss has one.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from dropreg.routes.case import Case

# Below this entropy, rounding would decide the temperature's gradient.
_TINY = 1e-12
# The most that one output adds to a squared loss, if its targets are in its range.
_LARGEST_SQUARE = {"sigmoid": 1, "softmax": 1, "tanh": 4}


def _cross_entropy(activation: object, z: Array) -> tuple[Callable[[Array], Array], Array, Array]:
    """For each row of logits: τ·A(z/τ) less a constant, as a function of τ; S; and Q.

    The likeliest class is kept out of the sums, so that a confident row keeps its digits.
    """
    if activation == "sigmoid":
        gaps, others, ties = -jnp.abs(z)[..., None], jnp.ones((), bool), jnp.zeros_like(z)
    else:
        gaps = (z - z.max(1, keepdims=True))[:, None]
        others = gaps < 0
        ties = (1 - others.astype(z.dtype)).sum(2) - 1

    def heated(temperature: Array) -> Array:
        odds = jnp.where(others, jnp.exp(gaps * (1 / temperature)[:, None, None]), 0)
        return temperature * jnp.log1p(ties + odds.sum(2)).sum(1)

    odds, classes = jnp.where(others, jnp.exp(gaps), 0), max(gaps.shape[2], 2)
    rest = ties + odds.sum(2)
    entropy = jnp.log1p(rest) - (odds * gaps).sum(2) / (1 + rest)
    impurity = (rest * (2 + rest) - ties - (odds**2).sum(2)) / (1 + rest) ** 2
    return heated, entropy.sum(1), impurity.sum(1) * (math.log(classes) / (1 - 1 / classes))


def _within(room: Array, terms: Array) -> Array:
    return -room * jnp.expm1(-terms / (room + _TINY))


def temper(case: Case, terms: Array) -> Array:
    """Each example's Gauss–Newton term, changed only in proportion to its square."""
    objective = case.objective
    if not objective.built_in or objective.loss == "poisson":
        return terms
    rows = case.positions_as_rows()

    def total(by_row: Array) -> Array:
        return by_row.reshape(len(terms), -1).sum(1)

    if objective.loss == "squared":
        rise, fall = jnp.where(terms < 0, 0, terms), jnp.where(terms < 0, -terms, 0)
        if largest := _LARGEST_SQUARE.get(str(objective.activation)):
            rise = _within(largest * rows.clean.shape[1] * total(rows.weights), rise)
        return rise - _within(total(rows.losses(rows.clean)), fall)
    heated, *spreads = _cross_entropy(objective.activation, rows.clean)
    entropy, impurity = (total(rows.weights * each) + _TINY for each in spreads)
    ratio = terms / entropy
    temperature = 1 + 2 * ratio / (1 + jnp.sqrt(1 + 2 * ratio * (impurity / entropy)))
    by_row = temperature.repeat(len(rows) // len(terms))
    return total(rows.weights * (heated(by_row) - heated(jnp.ones_like(by_row))))
