"""Proven two-sided bounds. The proofs are in theory/taylor-bound-corrected.md."""

from functools import cache, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.activations import sigmoid
from dropreg.core.numerics import matmul, safe_sqrt
from dropreg.models.linear import Linear
from dropreg.routes import exact
from dropreg.routes.case import Case
from dropreg.routes.expansions import loss_term, map_units


class Bounds(NamedTuple):
    """An interval that holds the true value."""

    lower: Array
    upper: Array


def _is_proven(case: Case) -> bool:
    activations = "identity", "exp", "softmax", "relu", "sigmoid", "tanh"
    return case.objective.activation in activations and case.by_unit.has_formulas


def penalty_bounds(case: Case) -> Bounds:
    """On each term of a head's penalty."""
    activation = case.objective.activation
    if not case.objective.built_in:
        raise ValueError(
            "bounds are proven only for the built-in activation and loss names; "
            "for a function of your own use penalty.monte_carlo"
        )
    if not _is_proven(case):
        raise ValueError("no bounds are proven for this head and noise; use penalty.monte_carlo")
    case = _balanced(case)
    if activation in ("identity", "exp"):
        terms = (exact.exp_terms if activation == "exp" else exact.linear_terms)(case)
        return _round_outwards(Bounds(terms, terms))
    return _round_outwards(
        {"softmax": _softmax, "relu": _relu}.get(str(activation), _logistic)(case)
    )


def _balanced(case: Case) -> Case:
    """The same terms x_j·W_j with each W_j near 1, so that fourth powers stay in range."""
    largest = jax.lax.stop_gradient(jnp.maximum(case.kernel.max(1), -case.kernel.min(1)))
    size = jnp.ldexp(jnp.ones_like(largest), jnp.frexp(largest)[1])
    model = Linear(case.kernel / size[:, None])
    return case.replace(model=model, noise=(case.by_unit,), x=case.x * size[None])


def _round_outwards(interval: Bounds) -> Bounds:
    slack = 32 * float(jnp.finfo(interval.lower.dtype).eps)
    lower, upper = interval
    return Bounds(lower * (1 - slack * jnp.sign(lower)), upper * (1 + slack * jnp.sign(upper)))


def _intersect(*intervals: tuple[Array, Array]) -> Bounds:
    lowers, uppers = zip(*intervals, strict=True)
    return Bounds(reduce(jnp.maximum, lowers), reduce(jnp.minimum, uppers))


@cache
def _derivative_range(power: int, order: int) -> tuple[float, float]:
    """The least and greatest value of a derivative of σ^power, which is a polynomial in σ."""
    sigma = np.polynomial.Polynomial([0, 1])
    derivative = sigma**power
    for _ in range(order):
        derivative = derivative.deriv() * sigma * (1 - sigma)
    values = derivative(np.append(derivative.deriv().roots().real.clip(0, 1), [0, 1]))
    return float(values.min()), float(values.max())


def _scale(factor: Array, ends: tuple[float, float]) -> tuple[Array, Array]:
    first, second = factor * ends[0], factor * ends[1]
    return jnp.minimum(first, second), jnp.maximum(first, second)


def _logistic_derivative_range(case: Case, order: int) -> tuple[Array, Array]:
    """Limits on an even derivative of a sigmoid or tanh head's loss, over all z."""
    if case.objective.loss == "cross_entropy":
        return _scale(jnp.ones_like(case.dense_y), _derivative_range(1, order - 1))
    y, factor = case.dense_y, 1
    if case.objective.activation == "tanh":
        y, factor = (y + 1) / 2, 4 * 2**order
    # (σ − y)² = (1 − y)·σ(z)² + y·σ(−z)² + a constant.
    first, second = (_scale(factor * share, _derivative_range(2, order)) for share in (1 - y, y))
    return first[0] + second[0], first[1] + second[1]


def _fourth_moment(case: Case) -> Array:
    return case.cumulant(4) + 3 * case.cumulant(2) ** 2


def _third_order(case: Case) -> Array:
    return loss_term(case, 2) / 2 + loss_term(case, 3) / 6


def _lipschitz(case: Case, constant: float) -> tuple[Array, Array]:
    """For squared loss: the root mean square error moves by at most constant·s."""
    error = safe_sqrt(case.objective.value(case.clean, case.dense_y))
    move = constant * safe_sqrt(case.cumulant(2))
    down = jnp.minimum(move, error)
    return down * (down - 2 * error), move * (move + 2 * error)


def _logistic(case: Case) -> Bounds:
    variance, fourth = case.cumulant(2), _fourth_moment(case)
    centre = _third_order(case)
    low2, high2 = _logistic_derivative_range(case, 2)
    low4, high4 = _logistic_derivative_range(case, 4)
    local = _intersect(
        (low2 * variance / 2, high2 * variance / 2),
        (centre + low4 * fourth / 24, centre + high4 * fourth / 24),
    )
    if case.objective.loss == "cross_entropy":
        return _intersect(local, (0 * variance, safe_sqrt(variance) / 2))
    y = case.dense_y
    floor, slope = (-1, 1.0) if case.objective.activation == "tanh" else (0, 0.25)
    clean = case.objective.value(case.clean, y)
    worst = jnp.maximum((y - floor) ** 2, (y - 1) ** 2)
    return _intersect(local, _lipschitz(case, slope), (-clean, _headroom(worst, clean)))


def _headroom(worst: Array, clean: Array) -> Array:
    return worst * (1 + 32 * float(jnp.finfo(worst.dtype).eps)) - clean


def _overshoot(case: Case) -> tuple[Array, Array]:
    """Upper bounds on E e and E e², where e is how far z ends up across ReLU's kink."""
    distance, variance = jnp.abs(case.clean), case.cumulant(2)
    fourth = _fourth_moment(case)
    hypotenuse = safe_sqrt(distance**2 + variance)
    first = variance / (2 * jnp.where(hypotenuse > 0, hypotenuse + distance, 1))
    # The fourth moment helps only away from the kink, where dividing by the distance is safe.
    far = distance**2 > variance / 16
    apart = jnp.where(far, distance, 1)
    second = fourth / (16 * apart**2)
    return (
        jnp.where(far, jnp.minimum(first, 27 * second / (16 * apart)), first),
        jnp.where(far, jnp.minimum(variance, second), variance),
    )


def _relu(case: Case) -> Bounds:
    variance, active = case.cumulant(2), case.clean > 0
    first, second = _overshoot(case)
    low, high = _scale(-2 * case.dense_y * first, (0, 1))
    local = (
        low + jnp.where(active, variance - second, 0),
        high + jnp.where(active, variance, second),
    )
    return _intersect(local, _lipschitz(case, 1.0))


def _range_moments(case: Case) -> tuple[Array, Array]:
    """Upper bounds on E L² and E L⁴, (n, 1), where L = max Δ − min Δ over the classes."""
    norms = map_units(lambda kernel: 2 * kernel.shape[1] * kernel.var(1, keepdims=True), case)
    second = matmul(case.unit_cumulant(2), norms)
    return second, 3 * second**2 + matmul(case.unit_cumulant(4), norms**2)


def _softmax(case: Case) -> Bounds:
    second, fourth = _range_moments(case)
    centre = _third_order(case)
    if case.objective.loss == "cross_entropy":
        return _intersect(
            (0 * second, jnp.minimum(second / 8, safe_sqrt(second))),
            (centre - fourth / (8 * 24), centre + fourth / (12 * 24)),
        )
    y = case.dense_y
    error = jnp.maximum(jnp.abs(y), jnp.abs(1 - y)).max(1, keepdims=True)
    rest = (23 * error / 8 + 5) * fourth / 24
    clean = case.objective.value(case.clean, y).sum(1, keepdims=True)
    worst = (y**2).sum(1, keepdims=True) + 1 - 2 * y.min(1, keepdims=True)
    return _intersect(
        (-error * second / 2, (error + 0.5) * second / 2),
        (centre - rest, centre + rest),
        (-clean, _headroom(worst, clean)),
    )


def inference_gap_bounds(case: Case) -> Bounds:
    """Bounds on E φ(z) − φ(μ), each (n, k); infinite where none are proven."""
    case = _balanced(case)
    activation, variance = case.objective.activation, case.cumulant(2)
    if not _is_proven(case):
        infinite = jnp.full_like(variance, jnp.inf)
        return Bounds(-infinite, infinite)
    if activation in ("identity", "exp"):
        gaps = (exact.exp_gaps if activation == "exp" else exact.no_gaps)(case)
        return _round_outwards(Bounds(gaps, gaps))
    if activation == "relu":
        return _round_outwards(Bounds(0 * variance, _overshoot(case)[0]))
    curvature = _derivative_range(1, 2)[1]
    if activation == "softmax":
        reach = _range_moments(case)[0] / 8
        below = case.outputs(case.clean)
        above = _headroom(jnp.ones_like(below), below)
    else:
        stretch = 2 if activation == "tanh" else 1
        reach = stretch**3 * curvature * variance / 2
        below, above = (stretch * sigmoid(sign * stretch * case.clean) for sign in (1, -1))
    return _round_outwards(_intersect((-reach, reach), (-below, above)))
