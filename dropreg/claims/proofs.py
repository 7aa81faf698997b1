"""Proving an identity at given sizes, by computing both its sides with the arguments as symbols."""

from typing import Literal

import jax
import numpy as np

from dropreg.claims.arithmetic.interpreter import entrywise
from dropreg.claims.arithmetic.rationals import NotRational, Rationals, TooLarge
from dropreg.claims.expectation import SYMBOLIC
from dropreg.claims.trials import Trial
from dropreg.claims.variables import Sizes

Outcome = Literal["proved", "not proved", "not rational", "too large"]


def _attempt(trial: Trial, sizes: Sizes, symbolic: bool) -> Outcome:
    example = trial.draw(np.random.default_rng(0), 1, sizes)
    point = {name: example[name][0] for name in sorted(example)}
    try:
        with SYMBOLIC(symbolic):
            jaxpr = jax.make_jaxpr(lambda point: trial.sides(point, None))(point)
    except NotImplementedError:  # a symbolic mean has no derivative
        return "not rational"
    field, inputs = Rationals(sum(values.size for values in point.values())), []
    try:
        for name, values in point.items():
            variable = trial.variables[name]
            inputs.append(
                entrywise(field.symbol, np.full(values.shape, variable.low), variable.high)
            )
            for relation in variable.relations(inputs[-1], field.number(1)):
                field.relations += [each.over for each in np.ravel(relation) if not each.is_zero()]
        (sides,) = field.run(jaxpr, inputs)
        if sides is None:
            return "not rational"
        return "proved" if all(map(field.vanishes, sides[0] - sides[1])) else "not proved"
    except NotRational:
        return "not rational"
    except TooLarge:
        return "too large"


def prove(trial: Trial, sizes: Sizes) -> Outcome:
    """For all values of the variables at which no denominator is 0. No assumption is used."""
    if trial.sampled or trial.relation != "=":
        return "not rational"
    # A function that is no polynomial in its masks may still be rational under each of them.
    outcome = _attempt(trial, sizes, symbolic=True)
    return _attempt(trial, sizes, symbolic=False) if outcome == "not rational" else outcome
