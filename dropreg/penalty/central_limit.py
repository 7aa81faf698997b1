"""The penalty if the pre-activation were normal, with its true mean and covariance."""

import math
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.blocks import BLOCK_ENTRIES, map_rows
from dropreg.core.head import HeadLike
from dropreg.core.numerics import is_double, matmul, safe_sqrt
from dropreg.penalty.exact_value import exp_penalties
from dropreg.penalty.expansions import second_order
from dropreg.penalty.problem import Problem, check_arguments

# Panels end at fixed deviations from the mean and at fixed logits, around the kink or step at 0.
_DEVIATIONS = (-12.0, -8.0, -5.0, -2.5, 0.0, 2.5, 5.0, 8.0, 12.0)
_LOGITS = (-36.0, -16.0, -6.0, -2.0, 0.0, 2.0, 6.0, 16.0, 36.0)
_SOBOL_POINTS = 2**11


def gaussian(head: HeadLike, x: ArrayLike, y: ArrayLike, *, keep: ArrayLike) -> Array:
    """The central-limit approximation: the penalty if z were normal.

    It improves as more inputs share the variance, and it is the exact penalty of Gaussian dropout.
    Outputs that separate are integrated by quadrature. Coupled ones, such as softmax, use a fixed
    quasi-random rule. It is good to about 1% unless the penalty comes from beyond three deviations,
    as when every example is very confident; it is then too small. Arguments are those of `exact`.

    >>> from dropreg import Head
    >>> head = Head(jnp.array([[1.0], [-1.0]]), None, "relu")
    >>> round(float(gaussian(head, jnp.ones((1, 2)), jnp.zeros((1, 1)), keep=0.8)), 5)  # s²/2
    0.25
    """
    return check_arguments(head, x, y, keep).run(_gaussian)


def _gaussian(problem: Problem) -> Array:
    variance = problem.cumulant(2)
    match problem.head.activation, isinstance(problem.head.loss, str):
        case "identity", True:
            return variance.sum(1).mean()
        case "exp", True:
            return exp_penalties(problem, variance / 2, 2 * variance).sum(1).mean()
    # Without noise the square root has no gradient, and the Taylor term has the right one.
    silent = variance == 0
    taylor_terms = second_order(problem)[0]
    if problem.loss.separable:
        return jnp.where(silent, taylor_terms, _by_panels(problem, variance)).sum(1).mean()
    return jnp.where(silent.all(1), taylor_terms.sum(1), _by_sobol_points(problem)).mean()


def _by_panels(problem: Problem, variance: Array) -> Array:
    dtype = variance.dtype
    order = 20 if is_double(variance) else 10
    nodes, weights = (jnp.asarray(part, dtype) for part in np.polynomial.legendre.leggauss(order))
    fixed, logits = (jnp.asarray(ends, dtype)[None, None] for ends in (_DEVIATIONS, _LOGITS))

    def block(*arrays: Array) -> Array:
        mean, deviation, y = (array[..., None] for array in arrays)
        moving = jax.lax.stop_gradient((logits - mean) / (deviation + 1e-30))
        moving = jnp.clip(moving, _DEVIATIONS[0], _DEVIATIONS[-1])
        ends = jnp.sort(jnp.concatenate([fixed + 0 * moving[..., :1], moving], -1))[..., None]
        half = (ends[:, :, 1:] - ends[:, :, :-1]) / 2
        t = (ends[:, :, :-1] + half * (1 + nodes)[None, None, None]).reshape(*mean.shape[:2], -1)
        mass = (half * weights[None, None, None]).reshape(t.shape) * jnp.exp(-t * t / 2)
        values = problem.loss.remainder(mean, deviation * t, y)
        return (mass * values).sum(-1) / math.sqrt(2 * math.pi)

    points = order * (len(_DEVIATIONS) + len(_LOGITS)) * variance.shape[1]
    arrays = problem.mean, safe_sqrt(variance), problem.y
    return map_rows(block, *arrays, size=BLOCK_ENTRIES // (4 * points))


@cache
def _normal_points(dimension: int) -> np.ndarray:
    """Symmetric points with exactly unit covariance, so that cubics are integrated exactly."""
    from scipy.stats import qmc  # slow to import, and only coupled outputs need it

    count = max(_SOBOL_POINTS, 2 ** math.ceil(math.log2(4 * dimension)))
    points = qmc.MultivariateNormalQMC(np.zeros(dimension), rng=0).random(count).T
    points = np.linalg.solve(np.linalg.cholesky(points @ points.T / count), points)
    return np.concatenate([points, -points], axis=1)


def _covariance_root(covariance: Array) -> Array:
    identity = jnp.eye(covariance.shape[-1], dtype=covariance.dtype)[None]
    variance = jnp.diagonal(covariance, axis1=1, axis2=2)[..., None]
    # The covariance is singular when outputs outnumber the inputs that are not zero.
    jitter = 16 * identity.shape[-1] * float(jnp.finfo(covariance.dtype).eps)
    root = jnp.linalg.cholesky(
        covariance + identity * jnp.where(variance > 0, jitter * variance, 1)
    )
    return jnp.where(variance > 0, root, 0)


def _by_sobol_points(problem: Problem) -> Array:
    kernel = problem.head.kernel
    points = jnp.asarray(_normal_points(kernel.shape[1]), kernel.dtype)

    def block(x: Array, mean: Array, y: Array) -> Array:
        root = _covariance_root(problem.covariance(x))
        noise = matmul(root, points[None])
        return problem.loss.remainder(mean[..., None], noise, y[..., None]).mean(-1).sum(1)

    rows = BLOCK_ENTRIES // max(points.size, kernel.size)
    return map_rows(block, problem.x, problem.mean, problem.y, size=rows)
