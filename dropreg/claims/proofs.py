"""Proving an identity at given sizes, by computing both its sides with the arguments as symbols."""

import itertools
import math
from typing import Literal

import jax
import numpy as np
from jax.extend import core

from dropreg.claims.arithmetic.interpreter import entrywise
from dropreg.claims.arithmetic.rationals import NotRational, Rationals, TooLarge
from dropreg.claims.expectation import SYMBOLIC
from dropreg.claims.trials import Trial
from dropreg.claims.variables import Sizes

ProofStatus = Literal["proved", "not proved", "not rational", "too large"]

_MOST_LABELLINGS = 256


def _status(field: Rationals, jaxpr: core.Jaxpr, inputs: list[np.ndarray]) -> ProofStatus:
    (sides,) = field.run(jaxpr, inputs)
    if sides is None:
        return "not rational"
    return "proved" if all(map(field.vanishes, sides[0] - sides[1])) else "not proved"


def _attempt(trial: Trial, sizes: Sizes, symbolic: bool) -> ProofStatus:
    example = trial.draw(np.random.default_rng(0), 1, sizes)
    point = {name: example[name][0] for name in sorted(example)}
    try:
        with SYMBOLIC(symbolic):
            jaxpr = jax.make_jaxpr(lambda point: trial.sides(point, None))(point)
    except NotImplementedError:  # a symbolic mean has no derivative
        return "not rational"
    field, inputs = Rationals(sum(values.size for values in point.values())), {}
    try:
        for name, values in point.items():
            variable = trial.variables[name]
            inputs[name] = entrywise(
                field.symbol, np.full(values.shape, variable.low), variable.high
            )
            for relation in variable.relations(inputs[name], field.number(1)):
                field.relations += [each.over for each in np.ravel(relation) if not each.is_zero()]
        status = _status(field, jaxpr, [*inputs.values()])
        classes = {n: int(v.high) + 1 for n, v in trial.variables.items() if not v.continuous}
        if status != "not rational" or not classes:
            return status
        # A symbol cannot be an index, or be compared, so each labelling is tried.
        if math.prod(many ** point[name].size for name, many in classes.items()) > _MOST_LABELLINGS:
            return "too large"
        choices = [
            [np.reshape(each, point[name].shape) for each in np.ndindex((many,) * point[name].size)]
            for name, many in classes.items()
        ]
        for labels in itertools.product(*choices):
            listed = inputs | dict(zip(classes, labels, strict=True))
            if (status := _status(field, jaxpr, [*listed.values()])) != "proved":
                break
        return status
    except NotRational:
        return "not rational"
    except TooLarge:
        return "too large"


def prove(trial: Trial, sizes: Sizes) -> ProofStatus:
    """For all values of the variables at which no denominator is 0. No assumption is used."""
    if trial.sampled or trial.relation != "=":
        return "not rational"
    # A function that is no polynomial in its masks may still be rational under each of them.
    status = _attempt(trial, sizes, symbolic=True)
    return _attempt(trial, sizes, symbolic=False) if status == "not rational" else status
