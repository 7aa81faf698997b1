"""The penalty if the logits were normal."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from dropreg.core.activations import linear_part
from dropreg.core.noise import Gaussian
from dropreg.models.linear import Linear
from dropreg.routes import central_limit, coupled, exact, moments
from dropreg.routes.case import Case


def _head_terms(case: Case, num_points: int) -> Array:
    if case.objective.built_in and case.objective.activation == "identity":
        return exact.linear_terms(case)
    if case.objective.built_in and case.objective.activation == "exp":
        law = case.by_unit
        return exact.exp_terms(case.replace(noise=(Gaussian(law.keep, law.drop),)))
    if case.separable:
        return central_limit.separate_terms(case)
    return coupled.coupled_terms(case, num_points)


def gaussian_penalties(case: Case, num_points: int = coupled.MAX_POINTS) -> Array:
    """Each example's, (n,)."""
    formula = partial(_head_terms, num_points=num_points)
    if case.is_head:
        return case.total(case.by_position(formula))

    def one(example: Case) -> Array:
        mean, kernel, variance = moments.propagate(example)
        # The sources act as the inputs of one layer, each with its own variance.
        ones = jnp.ones_like(variance)
        layer = example.replace(
            model=Linear(kernel), noise=(Gaussian(ones, variance),), x=ones[None], clean=mean[None]
        )
        objective, shift = case.objective, mean[None] - example.clean
        drift = objective.remainder(example.clean, shift, example.y)
        drift += linear_part(lambda z: objective.value(z, example.y), example.clean, shift)
        return (example.total(layer.by_position(formula)) + example.total(drift))[0]

    return case.each(one, entries=moments.entries(case))
