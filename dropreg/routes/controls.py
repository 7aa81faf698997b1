"""Control variates: functions of the noise that have mean zero and follow the loss closely."""

import math
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.devices import block_entries
from dropreg.core.estimate import CONTROL_STRENGTH
from dropreg.core.numerics import cis_remainder, matmul
from dropreg.core.targets import weigh
from dropreg.routes.case import Case
from dropreg.routes.exact import log_moments
from dropreg.routes.transforms import Jumps, map_sums, mgf, split_sum

_HARMONICS = 10
_FREQUENCY = 2 * math.pi / 10
# A curvature from few masks is noisy, so it is shrunk.
_BEND = 0.75
# A unit is an outlier if it has this share of the variance of the loss's linear change.
_OUTLIER = 0.01


class Waves(NamedTuple):
    """For outputs that separate: t, t², and sines and cosines of t = gain·Δ, less their mean.

    `gain` is (n, k), `coefficients` is (n, k, features), and `offset`, the mean, is (n,).
    """

    gain: Array
    coefficients: Array
    offset: Array

    def __call__(self, _: list[Array], change: Array) -> Array:
        t = change * self.gain[..., None]
        weights = jnp.moveaxis(self.coefficients, -1, 0)[..., None]
        cosine, sine = cis_remainder(_FREQUENCY * t)
        cosine, sine = cosine + 1, sine + _FREQUENCY * t
        total = t * (weights[0] + t * weights[1])
        real, imag = cosine, sine
        for harmonic in range(_HARMONICS):
            total += weights[2 + harmonic] * real + weights[2 + _HARMONICS + harmonic] * imag
            real, imag = real * cosine - imag * sine, real * sine + imag * cosine
        return total.sum(1) - self.offset[:, None]


class Growth(NamedTuple):
    """For exp outputs, which no waves can follow: Δ, e^Δ − 1 and its square, less their mean.

    `coefficients` is (n, k, 3), and `offset`, the mean, is (n,).
    """

    coefficients: Array
    offset: Array

    def __call__(self, _: list[Array], change: Array) -> Array:
        slope, first, second = jnp.moveaxis(self.coefficients, -1, 0)[..., None]
        rise = jnp.expm1(change)
        return (slope * change + rise * (first + second * rise)).sum(1) - self.offset[:, None]


class Quadratic(NamedTuple):
    """For coupled outputs: slope·Δ + Δᵀ·curvature·Δ, less its mean.

    `slope` is (n, k), `curvature` is (n, k, k) or None, and `offset`, the mean, is (n,).
    """

    slope: Array
    curvature: Array | None
    offset: Array

    def __call__(self, _: list[Array], change: Array) -> Array:
        slope = self.slope[..., None]
        if self.curvature is not None:
            slope += matmul(self.curvature, change)
        return (slope * change).sum(1) - self.offset[:, None]


class Ridge(NamedTuple):
    """For a network: t + bend·(t² − E t²), where t = slopes·(ξ − 1)."""

    slopes: list[Array]
    bend: Array
    variance: Array

    def __call__(self, noises: list[Array], _: Array) -> Array:
        t = dot(self.slopes, noises)
        return CONTROL_STRENGTH * (t + self.bend[:, None] * (t * t - self.variance[:, None]))


# Each maps laid-out ξ − 1, and the change in the logits, to (n, samples).
Control = Waves | Growth | Quadratic | Ridge


def dot(slopes: list[Array], noises: list[Array]) -> Array:
    """From each site's (n, *shape) and (n, samples, *shape) to (n, samples)."""
    parts = zip(slopes, noises, strict=True)
    return jnp.stack([(a[:, None] * b).sum(range(2, b.ndim)) for a, b in parts]).sum(0)


def loss_changes(case: Case, change: Array) -> Array:
    """(n, samples)."""
    clean = case.clean[..., None]
    value = case.objective.value
    return case.total(value(clean + change, case.y) - value(clean, case.y))


def control_entries(case: Case) -> int:
    """At most, for each example."""
    outputs = case.model.num_logits
    if not case.is_head:
        return case.model.units
    return outputs * (3 + 2 * _HARMONICS if case.separable else 1 + min(outputs, 32))


@cache
def _wave_fit() -> tuple[np.ndarray, np.ndarray]:
    """Nodes in t, and the matrix from a function's values there to its least-squares weights."""
    t = np.linspace(-6.5, 6.5, 96)
    angles = _FREQUENCY * t[:, None] * np.arange(1, _HARMONICS + 1)
    features = np.column_stack([np.ones_like(t), t, t * t, np.cos(angles), np.sin(angles)])
    # Heavier-tailed than the normal, since sums of few Bernoulli terms are.
    weights = np.exp(-t * t / 2) + 0.02 * np.exp(-np.abs(t))
    weighted = features.T * weights / weights.sum()
    ridge = np.diag([0] * 3 + [1e-6] * (2 * _HARMONICS))
    return t, np.linalg.solve(weighted @ features + ridge, weighted)[1:].T


def _wave_moments(case: Case, variance: Array) -> tuple[Array, Array]:
    """The scale of t, (n, k), and its characteristic function at each harmonic."""
    frequencies = _FREQUENCY * jnp.arange(1, _HARMONICS + 1, dtype=variance.dtype)
    deviation = jnp.where(variance > 0, jnp.sqrt(variance), 1)
    if case.by_unit.normal:
        real = jnp.broadcast_to(jnp.exp(-(frequencies**2) / 2), (*variance.shape, _HARMONICS))
        return deviation, jnp.concatenate([real, 0 * real], -1)

    def block(terms: Jumps, deviation: Array) -> Array:
        # One rare, large jump must still land inside the range that was fitted.
        jumps = jnp.where(terms.drop > 0, jnp.abs(terms.jump), 0)
        scale = jnp.maximum(deviation, jumps.max(0) / 3.5)
        t = frequencies[:, None] / scale[None]
        log_part, product_part = mgf(split_sum(terms, t[-1]), t)
        characteristic = jnp.exp(log_part) * (1 + product_part)
        return jnp.concatenate([scale[None], characteristic.real, characteristic.imag])

    moments = map_sums(block, case, deviation)
    return moments[..., 0], moments[..., 1:]


def fit_by_output(case: Case) -> Waves | Growth:
    """For a head whose outputs separate. No mask is needed."""
    grows = case.objective.activation == "exp" and case.objective.built_in
    return _fit_growth(case) if grows else _fit_waves(case)


def _fit_growth(case: Case) -> Growth:
    rate, y, (first, second) = jnp.exp(case.clean), case.dense_y, log_moments(case)
    parts, offset = [-y, rate, 0 * rate], rate * jnp.expm1(first)
    if case.objective.loss == "squared":
        parts = [0 * rate, 2 * rate * (rate - y), rate**2]
        offset = rate**2 * jnp.expm1(second) - 2 * y * offset
    coefficients = weigh(jnp.stack(parts, -1), case.weights)
    return Growth(CONTROL_STRENGTH * coefficients, CONTROL_STRENGTH * case.total(offset))


def _fit_waves(case: Case) -> Waves:
    """Fits each output's loss by quadrature, and takes the features' means exactly."""
    variance = case.cumulant(2)
    scale, wave_means = _wave_moments(case, variance)
    nodes, projection = (jnp.asarray(part, scale.dtype) for part in _wave_fit())

    def block(case: Case, scale: Array) -> Array:
        value, clean = case.objective.value, case.clean[..., None]
        change = value(clean + scale[..., None] * nodes[None, None], case.y) - value(clean, case.y)
        return matmul(weigh(change, case.weights), projection[None])

    rows = block_entries() // (len(nodes) * scale.shape[1])
    coefficients = CONTROL_STRENGTH * case.map(block, scale, size=rows)
    offset = coefficients[..., 1] * variance / scale**2
    offset += (coefficients[..., 2:] * wave_means).sum(-1)
    return Waves(1 / scale, coefficients, offset.sum(1))


def _regress(features: Array, values: Array, prior: Array) -> Array:
    """Least squares over the last axis, with `prior` added to the features' Gram matrix."""
    features = features - features.mean(-1, keepdims=True)
    gram = matmul(features, features.mT) + prior
    diagonal = jnp.eye(gram.shape[-1], dtype=gram.dtype)[None] * (1e-3 * gram + 1e-30)
    return jnp.linalg.solve(gram + diagonal, matmul(features, values.mT))


def fit_quadratic(case: Case, noise: Array) -> Quadratic:
    """Fits a control to the noise of pilot masks.

    Regressing the loss's gradient on Δ gives its mean gradient and Hessian, which are the best
    coefficients for normal noise. Their two sizes are then refitted to the loss itself. With too
    few masks for the number of outputs, the Hessian is left out.
    """
    loss, pull_back = jax.vjp(case.losses, case.clean[..., None] + noise)
    (gradient,) = pull_back(jnp.ones_like(loss))
    slope = gradient.mean(-1)
    _, outputs, samples = noise.shape
    if 4 * outputs > samples:
        return Quadratic(CONTROL_STRENGTH * slope, None, jnp.zeros_like(slope[:, 0]))

    # The true covariance covers directions that the pilot never moved in.
    covariance = case.covariance()
    curvature = _regress(noise, gradient, 4 * covariance) / 2
    slope -= 2 * (curvature * noise.mean(-1, keepdims=True)).sum(1)
    parts = jnp.stack(
        [(part * noise).sum(1) for part in (slope[..., None], matmul(curvature, noise))], 1
    )
    misfit = loss - loss.mean(-1, keepdims=True) - parts.sum(1)
    sizes = CONTROL_STRENGTH * (
        1 + _regress(parts, misfit[:, None], jnp.zeros((), loss.dtype)).clip(-1, 1)
    )
    curvature *= sizes[:, 1:]
    return Quadratic(sizes[:, 0] * slope, curvature, (curvature * covariance).sum((1, 2)))


def fit_ridge(case: Case, noises: list[Array]) -> tuple[Ridge, Array]:
    """From the loss's mean gradient, and its mean curvature along that. Also gives Δ."""

    def losses(noises: list[Array]) -> tuple[Array, Array]:
        change = case.change(noises)
        return case.losses(case.clean[..., None] + change).sum(), change

    gradients, change = jax.grad(losses, has_aux=True)(noises)
    slopes = [gradient.mean(1) for gradient in gradients]
    directions = [
        jnp.broadcast_to(law.variance, slope.shape) * slope
        for law, slope in zip(case.noise, slopes, strict=True)
    ]
    variance = dot(directions, [slope[:, None] for slope in slopes])[:, 0]
    t, steepness = dot(slopes, noises), dot(directions, gradients) / variance[:, None]
    t -= t.mean(1, keepdims=True)
    # A pilot that hardly dropped a unit has seen no curvature.
    spread = (t * t).mean(1)
    bend = jnp.where(spread > variance / 100, _BEND * (steepness * t).mean(1) / spread / 2, 0)
    return Ridge(slopes, bend, variance), change


def outliers(slopes: list[Array], variances: list[Array]) -> tuple[list[Array], list[Array]]:
    """Splits slopes, (n, ...) by site, into the many small ones and the few that stand out.

    A unit that does so much alone, like a transformer's massive activations, is far from linear.
    """
    shares = [variance * slope**2 for variance, slope in zip(variances, slopes, strict=True)]
    limit = _OUTLIER * jnp.stack([each.reshape(len(each), -1).sum(1) for each in shares]).sum(0)
    small = [
        jnp.where(jax.vmap(jnp.less_equal)(share, limit), slope, 0)
        for share, slope in zip(shares, slopes, strict=True)
    ]
    return small, list(map(jnp.subtract, slopes, small))


def linear_variance(slopes: list[Array], variances: list[Array]) -> Array:
    """Of slopes·(ξ − 1), (n,)."""
    scaled = [
        (variance * slope)[:, None] for variance, slope in zip(variances, slopes, strict=True)
    ]
    return dot(slopes, scaled)[:, 0]


def features(
    parts: tuple[list[Array], list[Array]], noises: list[Array], variances: list[Array], bend: Array
) -> tuple[Array, Array]:
    """Controls of mean 0, (n, 3, samples), and their variances: both parts' sums, and a square."""
    sums = [dot(part, noises) for part in parts]
    spreads = [linear_variance(part, variances) for part in parts]
    whole = spreads[0] + spreads[1]
    square = bend[:, None] * ((sums[0] + sums[1]) ** 2 - whole[:, None])
    return jnp.stack([*sums, square], 1), jnp.stack([*spreads, 2 * (bend * whole) ** 2], 1)


def calibrate_ridge(
    parts: tuple[list[Array], list[Array]], variances: list[Array], sums: Array, changes: Array
) -> tuple[Ridge, Array]:
    """Scales both parts of the slopes to fit a pilot's losses. Also gives the deviation left."""
    unit = changes.std(-1, keepdims=True) + 1e-30
    rest = (changes - changes.mean(-1, keepdims=True)) / unit

    def fitted(features: Array, variances: Array, prior: float, weight: float) -> Array:
        """As if `weight` more samples had agreed with the `prior`."""
        gram = weight * variances[..., None] * jnp.eye(features.shape[1], dtype=unit.dtype)[None]
        misfit = rest - prior * features.sum(1)
        return prior + _regress(features, misfit[:, None], gram)[..., 0]

    spreads = jnp.stack([linear_variance(part, variances) for part in parts], 1) / unit**2
    sizes = fitted(sums / unit[..., None], spreads, 1, 1).clip(0, 2)
    t, variance = (
        (sizes[..., None] * sums).sum(1) / unit,
        (sizes**2 * spreads).sum(1, keepdims=True),
    )
    rest -= t
    bend = fitted((t * t)[:, None], 2 * variance**2, 0, 4)
    slopes = [
        jax.vmap(lambda size, *own: size[0] * own[0] + size[1] * own[1])(sizes, *both)
        for both in zip(*parts, strict=True)
    ]
    left = (unit * (rest - bend * t * t)).std(-1, ddof=3)
    return Ridge(slopes, (bend / unit)[:, 0], (variance * unit**2)[:, 0]), left
