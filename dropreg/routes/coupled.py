"""The penalty of coupled outputs, such as softmax, under a normal change in the logits.

A confident example's penalty comes from the tails in which some class overtakes the others. So the
points are shifted there and reweighted, and each class's contest with all the others, which is an
integral in one dimension, serves as a control. See theory/gaussian-softmax.md.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.blocks import batch_max, even_split, map_rows
from dropreg.core.devices import block_entries
from dropreg.core.masks import random_words
from dropreg.core.noise import standard_normal
from dropreg.core.numerics import accurate_to, matmul, safe_sqrt
from dropreg.core.objective import Objective
from dropreg.routes.case import Case
from dropreg.routes.central_limit import normal_mean
from dropreg.routes.expansions import derivative_at_zero, loss_term

MAX_POINTS = 2**18
# A stage is one net of Sobol points. The spread of its parts overstates its error.
_PARTS, _PART = 8, 128
_STAGE = _PARTS * _PART
_TOLERANCE = 1.25e-3
# The share of points that are not shifted, which bounds every weight by its inverse.
_UNSHIFTED = 1 / 8


@cache
def _sobol_points(dimension: int, count: int) -> np.ndarray:
    from scipy.stats import qmc  # slow to import, and only coupled outputs need it

    return qmc.Sobol(dimension, rng=0).random(count).T


@cache
def _symmetric_points(dimension: int, num_points: int) -> np.ndarray:
    """Normal points with exactly unit covariance, so that cubics are integrated exactly."""
    from scipy.special import ndtri

    count = 2 ** math.ceil(math.log2(max(num_points / 2, 4 * dimension)))
    points = ndtri(_sobol_points(dimension, count) + 2**-31)
    points = np.linalg.solve(np.linalg.cholesky(points @ points.T / count), points)
    return np.concatenate([points, -points], axis=1)


def _root(example: Case) -> Array:
    """A matrix A, (k, m), for which A·ε has the law of Δ, with m the lesser of d and k."""
    kernel, variances = example.kernel, example.unit_cumulant(2)
    if example.objective.activation == "softmax":
        kernel -= kernel[:, example.clean[0].argmax(), None]
    if kernel.shape[1] > len(kernel):
        return kernel.T * safe_sqrt(variances)
    covariance = matmul(kernel.T * variances, kernel)
    variance = jnp.diagonal(covariance)
    # The covariance is singular when outputs outnumber the inputs that are not zero.
    jitter = 32 * math.sqrt(len(variance)) * float(jnp.finfo(variance.dtype).eps)
    root = jnp.linalg.cholesky(covariance + jnp.diag(jnp.where(variance > 0, jitter * variance, 1)))
    return jnp.where(variance[:, None] > 0, root, 0)


class _Contests(NamedTuple):
    """Each class against all the others: its log-odds, their change slopes·ε, and 1 − p."""

    odds: Array
    slopes: Array
    rest: Array

    @staticmethod
    def of(clean: Array, root: Array) -> "_Contests":
        top = jax.nn.one_hot(clean.argmax(), len(clean), dtype=bool)
        log_p, root = jax.nn.log_softmax(clean), root - root[clean.argmax()][None]
        others = jnp.where(top, -jnp.inf, log_p)
        log_rest = jnp.where(top, jax.nn.logsumexp(others), jnp.log1p(-jnp.exp(others)))
        rivals = matmul(jax.nn.softmax(others)[None], root)
        centred = root - jnp.exp(jax.nn.logsumexp(others)) * rivals
        slopes = jnp.where(top[:, None], -rivals, centred / (1 - jnp.exp(others))[:, None])
        return _Contests(log_p - log_rest, slopes, jnp.exp(log_rest))


class _Sums(NamedTuple):
    """Over all points so far, of the integrand and its controls.

    Attributes:
        stages: How many.
        means: The sum over parts of their means.
        within: The sum of those means' products with each other.
        products: The sum of the points' products with each other.
    """

    stages: Array
    means: Array
    within: Array
    products: Array

    def estimate(self) -> tuple[Array, Array]:
        """The integral, and its variance if the parts were independent."""
        parts = _PARTS * jnp.maximum(self.stages, 1)
        mean = self.means / parts
        still, within, products = jax.lax.stop_gradient(
            (mean, self.within / parts, self.products / (parts * _PART))
        )
        covariance = products - jnp.outer(still, still)
        size = jnp.sqrt(jnp.diagonal(products)[1:]) + 1e-15
        # A control whose tail was not reached is a constant away from 0, and must not be fitted.
        ridge = jnp.diag((still[1:] / size) ** 2 + 64 * float(jnp.finfo(mean.dtype).eps))
        gram = covariance[1:, 1:] / jnp.outer(size, size) + ridge
        fitted = jnp.linalg.solve(gram, covariance[1:, 0] / size) / size
        combination = jnp.concatenate([jnp.ones(1, mean.dtype), -fitted])
        spread = matmul(combination, matmul(within - jnp.outer(still, still), combination))
        return matmul(combination, mean), spread / (parts - 1)


def _while_needed[State](
    step: Callable[[State], State], needed: Callable[[State], Array], count: int
) -> Callable[[State], State]:
    """A loop of at most `count` steps. Unlike `while_loop`, it has a gradient."""

    def visit(state: State, _: None) -> tuple[State, None]:
        wanted = needed(state)
        new = jax.lax.cond(batch_max(wanted.astype(int)) > 0, step, lambda same: same, state)
        return jax.tree.map(partial(jnp.where, wanted), new, state), None

    return lambda state: jax.lax.scan(
        jax.checkpoint(visit, prevent_cse=False), state, length=count
    )[0]


def _integrate(example: Case, taylor: Array, tolerance: Array, num_points: int) -> Array:
    root, clean, dtype = _root(example), example.clean[0], example.clean.dtype

    def remainder(change: Array) -> Array:
        return example.objective.remainder(clean[None, :, None], change[None], example.y)[0].sum(0)

    if num_points < _STAGE:
        points = jnp.asarray(_symmetric_points(root.shape[1], num_points), dtype)
        return remainder(matmul(root, points)).mean()

    odds, slopes, rest = _Contests.of(clean, root)
    squared = example.objective.loss == "squared"
    binary = Objective("sigmoid", "squared" if squared else "cross_entropy").remainder
    y = example.dense_y if squared else jnp.zeros_like(example.clean)
    variance = (slopes**2).sum(1)
    contests = normal_mean(binary, odds[None], variance[None], y)[0]
    top = jax.nn.one_hot(clean.argmax(), len(clean), dtype=dtype)
    groups = jnp.stack([(1 - top) * (1 if squared else rest), top])

    # Each class gets points in proportion to its contest, shifted to where that is decided.
    still_odds, still_slopes, variance, size = jax.lax.stop_gradient(
        (odds, slopes, variance, jnp.abs(contests))
    )
    # In steps, so that points seldom change their class as the model moves.
    size = jnp.exp2(jnp.round(jnp.log2(size / jnp.maximum(size.max(), 1e-36) + 1e-20)))
    shares = (1 - _UNSHIFTED) * size / size.sum()
    steepest = jnp.where(squared & ((odds > 0) == (y[0] > 0.5)), 2, 1).astype(dtype)
    tilts = jnp.clip(-still_odds / (variance + 1e-30), -steepest, steepest)
    shifts, ends = tilts[:, None] * still_slopes, _UNSHIFTED + jnp.cumsum(shares)
    # Sums are kept near 1, so that their squares do not underflow.
    scale = jax.lax.stop_gradient(jnp.abs(matmul(groups, contests)).sum() + jnp.abs(taylor)) + 1e-36

    def features(words: Array, places: Array) -> Array:
        """From (points, m) and (points,) to (points, features)."""
        chosen = jnp.searchsorted(ends, places).clip(max=len(ends) - 1)
        points = standard_normal(words).astype(dtype)
        points = (points + jnp.where(places[:, None] < _UNSHIFTED, 0, shifts[chosen])).T
        change, moved = matmul(root, points), matmul(slopes, points)
        exponents = tilts[:, None] * (
            jax.lax.stop_gradient(moved) - (tilts * variance)[:, None] / 2
        )
        ratio = _UNSHIFTED + jnp.exp(jnp.log(shares)[:, None] + exponents).sum(0)
        lead = matmul(shares * (1 - top) * jax.lax.rsqrt(variance + 1e-30), moved)
        values = jnp.vstack(
            [
                remainder(change),
                derivative_at_zero(remainder, change, 2) / 2,
                matmul(groups, binary(odds[None, :, None], moved[None], y[..., None])[0]),
            ]
        )
        known = jnp.concatenate([jnp.stack([0 * taylor, taylor]), matmul(groups, contests)])
        controls = jnp.stack([1 / ratio - 1, jax.lax.stop_gradient(lead) / ratio])
        return jnp.vstack([(values / ratio[None] - known[:, None]) / scale, controls]).T

    net = (_sobol_points(root.shape[1], _STAGE).T * 2**32).astype(np.uint32)

    def add_stage(sums: _Sums) -> _Sums:
        key = jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), sums.stages.astype(int))
        words = random_words(key, (1, root.shape[1] + _PARTS))
        offsets = words[0, -_PARTS:, None].astype(dtype) / 2.0**32
        places = (jnp.arange(_PART, dtype=dtype)[None] + offsets).ravel() / _PART
        size = 2 * block_entries() // len(clean)
        values = map_rows(features, net ^ words[:, :-_PARTS], places, size=size)
        means = values.reshape(_PARTS, _PART, -1).mean(1)
        new = _Sums(
            jnp.ones((), dtype), means.sum(0), matmul(means.T, means), matmul(values.T, values)
        )
        return jax.tree.map(jnp.add, sums, new)

    def step(state: tuple[_Sums, Array]) -> tuple[_Sums, Array]:
        sums = add_stage(state[0])
        value, spread = sums.estimate()
        return sums, (spread > (tolerance * value) ** 2) & (sums.stages < num_points // _STAGE)

    # Two levels, so that an easy example skips all later stages at once.
    outer, inner = even_split(num_points // _STAGE, 16)
    needed = lambda state: state[1]  # noqa: E731
    zeros = jnp.zeros((6, 6), dtype)
    start = _Sums(zeros[0, 0], zeros[0], zeros, zeros), jnp.array(True)
    sums, _ = _while_needed(_while_needed(step, needed, inner), needed, outer)(start)
    return scale * sums.estimate()[0]


def coupled_terms(case: Case, num_points: int) -> Array:
    """(n, 1), from at most `num_points` for each example."""
    taylor, outputs = loss_term(case, 2).sum(1) / 2, case.clean.shape[1]
    points = 32 * _STAGE if num_points >= _STAGE else num_points
    entries = max(points * outputs, case.kernel.size)
    # Examples' errors partly cancel in their mean, so among many each may be a little larger.
    weights = jax.lax.stop_gradient(case.weights)
    tolerance = _TOLERANCE * jnp.sqrt(weights.sum() / (weights.max() + 1e-30)).clip(1, 4)
    integrate = partial(_integrate, tolerance=tolerance, num_points=num_points)
    # The quick rule does not see the tails at all.
    with accurate_to(0.05 if num_points >= _STAGE else 1.0):
        means = case.each(integrate, taylor, entries=entries)
    # Without noise the square root has no gradient, and the Taylor term has the right one.
    return jnp.where((case.unit_cumulant(2) == 0).all(1), taylor, means)[:, None]
