"""Elementary functions with their low-order terms removed, accurate for tiny arguments.

A penalty is a second-order effect. Subtracting two losses to get it would lose half the digits.
"""

import math
import re
from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.aliases import PyTree

# Float32 products are otherwise TF32 on GPUs and bfloat16 on TPUs.
HIGHEST = jax.lax.Precision.HIGHEST


def full_precision() -> AbstractContextManager[None]:
    """For products that others' code takes, as Flax's layers do. It lasts while they are traced."""
    return jax.default_matmul_precision("highest")


def accurate_to(error: float) -> AbstractContextManager[None]:
    """Marks an approximation with a relative error that it keeps to in float64.

    The conjecture tester reads the mark, so that this error refutes no claim.
    """
    return jax.named_scope(f"accuracy<{error}>")


def stated_accuracy(scope: str) -> float:
    return max(map(float, re.findall(r"accuracy<(.*?)>", scope)), default=0.0)


def matmul(left: Array, right: Array) -> Array:
    if left.ndim == right.ndim == 3 and left.shape[1] == 1:
        # On a CPU, XLA takes a stack of single rows up to three times as fast in this form.
        return (left.mT * right).sum(1, keepdims=True)
    return jnp.matmul(left, right, precision=HIGHEST)


def jacobian(function: Callable[[PyTree], Array], point: PyTree, outputs: int) -> PyTree:
    """In whichever mode has the smaller identity matrix, given the size of the result."""
    inputs = sum(leaf.size for leaf in jax.tree.leaves(point))
    return (jax.jacfwd if inputs < outputs else jax.jacrev)(function)(point)


def is_double(x: Array) -> bool:
    return x.dtype == jnp.float64


def safe_sqrt(x: Array) -> Array:
    """The square root, with gradient 0 in place of infinity at 0."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def _horner(coefficients: list[float], x: Array) -> Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@jax.custom_jvp
def exp_remainder(x: Array) -> Array:
    """eˣ − 1 − x."""
    orders = range(2, 16 if is_double(x) else 9)
    series = x * x * _horner([1 / math.factorial(order) for order in orders], x)
    return jnp.where(jnp.abs(x) < 0.5, series, jnp.exp(x) - 1 - x)


exp_remainder.defjvps(lambda tangent, _, x: tangent * jnp.expm1(x))


@jax.custom_jvp
def cis_remainder(x: Array) -> tuple[Array, Array]:
    """cos x − 1 and sin x − x, by polynomials, which also vectorise where `jnp.sin` does not."""
    turns = 2 * math.pi * jnp.round(x / (2 * math.pi))
    angle = x - turns
    square = angle * angle
    orders = range(1, 16 if is_double(x) else 10)
    cosine = _horner([(-1) ** order / math.factorial(2 * order) for order in orders], square)
    sine = _horner([(-1) ** order / math.factorial(2 * order + 1) for order in orders], square)
    return square * cosine, square * angle * sine - turns


@cis_remainder.defjvp
def _cis_remainder_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (x,), (tangent,) = primals, tangents
    cosine, sine = cis_remainder(x)
    return (cosine, sine), (-(sine + x) * tangent, cosine * tangent)


def bernoulli_cgf(p: Array, q: Array, x: Array) -> Array:
    """log E exp(x·(δ − p)) for δ ~ Bernoulli(p) and q = 1 − p. It overflows past |x| ≈ 80."""
    return jnp.log1p(q * exp_remainder(-p * x) + p * exp_remainder(q * x))


def hermite_rule(num_points: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for the mean over a standard normal."""
    nodes, masses = np.polynomial.hermite_e.hermegauss(num_points)
    return nodes, masses / masses.sum()
