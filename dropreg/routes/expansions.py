"""Terms of a head's expansion in powers of the noise. None holds an array of classes × classes."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.blocks import map_rows, sum_rows
from dropreg.core.devices import block_entries
from dropreg.core.losses import prediction_error
from dropreg.core.numerics import matmul
from dropreg.routes.case import Case

_FEW_CLASSES = 16


def derivative_at_zero(function: Callable[[Array], Array], direction: Array, order: int) -> Array:
    def differentiate(inner: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda point: jax.jvp(inner, (point,), (direction,))[1]

    for _ in range(order):
        function = differentiate(function)
    return function(jnp.zeros_like(direction))


def map_units[Result](function: Callable[[Array], Result], case: Case) -> Result:
    """`function` of the kernel's rows, a block at a time."""
    return map_rows(function, case.kernel, size=2 * block_entries() // case.kernel.shape[1])


def _loss_remainder(case: Case, noise: Array) -> Array:
    return case.objective.remainder(case.clean, noise, case.y)


def _elementwise(remainder: Callable[[Case, Array], Array], case: Case, order: int) -> Array:
    return derivative_at_zero(partial(remainder, case), jnp.ones_like(case.clean), order)


def _unit_by_unit(remainder: Callable[[Case, Array], Array], case: Case, order: int) -> Array:
    """Σ_j κ(ξ_j)·x_jʳ·Dʳg[W_j], which is the mean of Dʳg[Δ] for r = 2 or 3."""
    size = max(block_entries() // case.kernel.shape[1], 1)

    def block(case: Case) -> Array:
        def part(kernel: Array, cumulants: Array) -> Array:
            def along(direction: Array) -> Array:
                spread = jnp.broadcast_to(direction, case.clean.shape)
                return derivative_at_zero(partial(remainder, case), spread, order)

            return (jax.vmap(along, out_axes=-1)(kernel) * cumulants.T[:, None]).sum(-1)

        return sum_rows(part, case.kernel, case.unit_cumulant(order).T, size=size)

    return case.map(block, size=block_entries() // case.kernel.size)


def _by_pairs(case: Case) -> Array:
    """Softmax's Hessian is a sum over pairs of classes, in which nothing cancels."""
    classes = np.eye(case.clean.shape[1])
    first, second = np.triu_indices(len(classes), 1)
    signs = jnp.asarray(classes[first] - classes[second], case.clean.dtype)
    pairs = jnp.exp(matmul(jax.nn.log_softmax(case.clean, axis=1), jnp.abs(signs).T))
    variances = matmul(case.unit_cumulant(2), matmul(case.kernel, signs.T) ** 2)
    return (pairs * variances).sum(1, keepdims=True)


def _by_moments(case: Case, order: int) -> Array:
    """A derivative of log Σ exp along W_j is a cumulant of W_jc, for c drawn from the softmax.

    The likeliest class is kept out of the products, so that a confident example keeps its digits.
    """
    top = case.clean.argmax(1)
    rest = jnp.where(
        jax.nn.one_hot(top, case.clean.shape[1], dtype=bool), 0, jax.nn.softmax(case.clean)
    )

    def cumulants(kernel: Array) -> Array:
        kernel -= kernel.mean(1, keepdims=True)
        own, mass = kernel[:, top], rest.sum(1)[None]
        raw = [matmul(kernel**power, rest.T) for power in range(1, order + 1)]
        first = raw[0] - own * mass
        second = raw[1] - own * (raw[0] + first)
        if order == 2:
            return second - first**2
        third = raw[2] - own * (3 * raw[1] - own * (2 * raw[0] + first))
        return third - first * (3 * second - 2 * first**2)

    return (map_units(cumulants, case).T * case.unit_cumulant(order)).sum(1, keepdims=True)


def _hessian_rows(case: Case, function: Callable[[Array, Array], Array]) -> Array:
    """(n, k), from `function(unit vector, that row of each example's Hessian)`."""
    gradient = jax.grad(lambda noise: _loss_remainder(case, noise).sum())
    outputs = case.clean.shape[1]

    def one(index: Array) -> Array:
        unit = jax.nn.one_hot(index, outputs, dtype=case.clean.dtype)
        return function(
            unit, derivative_at_zero(gradient, jnp.broadcast_to(unit, case.clean.shape), 1)
        )

    return jax.lax.map(one, jnp.arange(outputs)).T


def loss_term(case: Case, order: int) -> Array:
    """The mean second or third derivative of the loss along Δ: (n, k), or (n, 1) if coupled."""
    if case.separable:
        return _elementwise(_loss_remainder, case, order) * case.cumulant(order)
    few = case.clean.shape[1] <= _FEW_CLASSES
    if case.objective.loss == "cross_entropy" and not few:
        return _by_moments(case, order)
    if order > 2 or not few:
        return _unit_by_unit(_loss_remainder, case, order).sum(1, keepdims=True)
    if case.objective.loss == "cross_entropy":
        return _by_pairs(case)

    def with_covariance(unit: Array, hessian: Array) -> Array:
        products = case.kernel * matmul(case.kernel, unit)[:, None]
        return (hessian * matmul(case.unit_cumulant(2), products)).sum(1)

    return _hessian_rows(case, with_covariance).sum(1, keepdims=True)


def curvatures(case: Case) -> Array:
    """The diagonal of the loss's Hessian in the logits, (n, k)."""
    if case.separable:
        return _elementwise(_loss_remainder, case, 2)
    if case.objective.loss == "cross_entropy":
        # p(1 − p), without subtracting a confident p from 1.
        top = jax.nn.one_hot(case.clean.argmax(1), case.clean.shape[1], dtype=case.clean.dtype)
        error = prediction_error("softmax", case.clean, top)
        return (top + error) * ((1 - top) - error)
    return _hessian_rows(case, lambda unit, hessian: matmul(hessian, unit))


def head_gap_terms(case: Case) -> Array:
    """½φ″(μ)s², (n, k)."""

    def remainder(case: Case, noise: Array) -> Array:
        return case.objective.phi.remainder(case.clean, noise)

    if case.objective.phi.elementwise:
        return _elementwise(remainder, case, 2) * case.cumulant(2) / 2
    return _unit_by_unit(remainder, case, 2) / 2
