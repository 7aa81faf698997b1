"""The catalogue's rational identities, which are proved in exact arithmetic at small sizes.

Each is named after its claim, and its docstring says what is proved.
"""

from collections.abc import Callable
from functools import reduce
from itertools import combinations, pairwise

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.claims.conjectures import Conjecture, identity
from dropreg.claims.expectation import mean_over_masks, symbolic_mean
from dropreg.claims.variables import Keep, Orthogonal, Real, Unit

Sides = tuple[Array, Array]
_HEAD = {"w": Real("d", "k"), "b": Real("k"), "y": Real("n", "k"), "keep": Keep()}
_HEAD_SIZES = {"sizes": dict.fromkeys("ndk", range(1, 4))}
_LAYERS = {"w": Real("layers", "d", "d"), "keep": Keep()}
_LAYER_SIZES = {"sizes": {"layers": range(1, 4), "d": range(1, 3)}}
_HIDDEN = {"x": Orthogonal("d"), "u": Real("d", "r"), "w": Real("r", "d"), "y": Real("d", "d")}
_HIDDEN_SIZES = {"sizes": dict.fromkeys("dr", range(1, 4))}


def _penalty(
    outputs: Callable[[Array], Array], y: Array, shape: tuple[int, ...], keep: Array
) -> Array:
    """Under squared loss, summed over the examples."""

    def loss(multipliers: Array) -> Array:
        return ((outputs(multipliers) - y) ** 2).sum()

    return mean_over_masks(loss, shape, keep=keep) - loss(jnp.ones(shape))


def _head_penalty(x: Array, w: Array, b: Array, y: Array, keep: Array) -> Array:
    return _penalty(lambda xi: x * xi[None] @ w + b[None], y, x.shape[1:], keep) / len(x)


def _weighted_l2(moments: Array, w: Array, keep: Array) -> Array:
    return (1 - keep) / keep * moments @ (w**2).sum(1)


def _layers(
    x: Array, w: Array, b: Array, phi: Callable[[Array], Array] = lambda z: z
) -> Callable[[Array], Array]:
    def outputs(multipliers: Array) -> Array:
        z = x
        for xi, kernel, bias in zip(multipliers, w, b, strict=True):
            z = phi(z) * xi[None] @ kernel + bias[None]
        return z

    return outputs


@identity(x=Real("n", "d"), **_HEAD, **_HEAD_SIZES)
def linear_closed_form(x: Array, w: Array, b: Array, y: Array, keep: Array) -> Sides:
    """The closed form, for all inputs, weights, biases, targets and keeps."""
    return _head_penalty(x, w, b, y, keep), _weighted_l2((x**2).mean(0), w, keep)


@identity(columns=Unit("d", "n"), size=Real(), **_HEAD, **_HEAD_SIZES)
def l2_equal_second_moments(
    columns: Array, size: Array, w: Array, b: Array, y: Array, keep: Array
) -> Sides:
    """R = v·m·‖W‖², for all inputs whose columns have one length."""
    l2 = (1 - keep) / keep * size**2 / len(y) * (w**2).sum()
    return _head_penalty(size * columns.T, w, b, y, keep), l2


@identity(x=Real("n", "d"), **_HEAD, **_HEAD_SIZES)
def gaussian_noise_linear(x: Array, w: Array, b: Array, y: Array, keep: Array) -> Sides:
    """The mean loss is the same under both kinds of noise, for all arguments."""

    def loss(xi: Array) -> Array:
        return ((x * xi[None] @ w + b[None] - y) ** 2).sum()

    normal = symbolic_mean(loss, jnp.full(len(w), keep), normal=True)
    return normal, mean_over_masks(loss, len(w), keep=keep)


@identity(**_HIDDEN, keep=Keep(), **_HIDDEN_SIZES)
def hidden_linear_penalty(x: Array, u: Array, w: Array, y: Array, keep: Array) -> Sides:
    """The sum over units, for all weights, targets and keeps, and all square white inputs."""
    found = _penalty(lambda xi: x @ u * xi[None] @ w, y, (len(w),), keep)
    return found, _weighted_l2((u**2).sum(0), w, keep)


@identity(**_HIDDEN | {"x": Real("d", "d")}, keep=Keep(), **_HIDDEN_SIZES)
def adaptive_rate(x: Array, u: Array, w: Array, y: Array, keep: Array) -> Sides:
    """Two copies of each unit at the adapted keep have the same penalty, for all arguments."""
    hidden, halves = jnp.concatenate([x @ u] * 2, 1), jnp.concatenate([w / 2] * 2)
    doubled = _penalty(lambda xi: hidden * xi[None] @ halves, y, (len(halves),), keep / (2 - keep))
    return doubled, _penalty(lambda xi: x @ u * xi[None] @ w, y, (len(w),), keep)


@identity(x=Real(1, "d"), y=Real(1, "d"), b=Real("layers", "d"), **_LAYERS, **_LAYER_SIZES)
def deep_linear_recursion(x: Array, y: Array, w: Array, b: Array, keep: Array) -> Sides:
    """The recursion, for all inputs, weights, biases, targets and keeps."""
    mean, second = x[0], x.T @ x
    for kernel, bias in zip(w, b, strict=True):
        second = kernel.T @ (second * (1 + (1 - keep) / keep * jnp.eye(len(kernel)))) @ kernel
        shifted = mean @ kernel + bias
        second += jnp.outer(shifted, shifted) - jnp.outer(mean @ kernel, mean @ kernel)
        mean = shifted
    return _penalty(_layers(x, w, b), y, b.shape, keep), jnp.trace(second) - mean @ mean


@identity(x=Real(1, "d"), b=Real("layers", "d"), **_LAYERS, **_LAYER_SIZES)
def inference_gap_linear(x: Array, w: Array, b: Array, keep: Array) -> Sides:
    """The mean output is the single network's, for all inputs, weights, biases and keeps."""
    outputs = _layers(x, w, b)
    return mean_over_masks(outputs, b.shape, keep=keep), outputs(jnp.ones(b.shape))


@identity(**_LAYERS, **_LAYER_SIZES)
def path_regulariser(w: Array, keep: Array) -> Sides:
    """The sum over sets of layers, for all weights and keeps, with the identity as inputs."""
    eye, total = jnp.eye(w.shape[1]), jnp.zeros(())
    for count in range(1, len(w) + 1):
        for layers in combinations(range(len(w)), count):
            stretches = (
                reduce(jnp.matmul, w[a:b], eye) ** 2 for a, b in pairwise((0, *layers, len(w)))
            )
            total += ((1 - keep) / keep) ** count * reduce(jnp.matmul, stretches).sum()
    return _penalty(_layers(eye, w, 0 * w[:, 0]), 0 * eye, w.shape[:2], keep), total


@identity(
    x=Real(low=0),
    y=Real("layers", "d"),
    keep=Keep(),
    sizes=dict.fromkeys(("layers", "d"), range(1, 4)),
)
def relu_penalty_depth(x: Array, y: Array, keep: Array) -> Sides:
    """The exponential formula, for all inputs of at least 0, targets and keeps."""
    depth, width = y.shape
    w = jnp.full((depth, width, width), 1 / width)
    outputs = _layers(jnp.full((1, width), x), w, jnp.zeros(y.shape), jax.nn.relu)
    found = _penalty(lambda xi: outputs(xi)[0, 0], y[0, 0], y.shape, keep)
    return found, x**2 * ((1 + (1 - keep) / keep / width) ** depth - 1)


@identity(x=Real("n"), keep=Keep(), sizes={"n": range(1, 7)})
def variance_shift(x: Array, keep: Array) -> Sides:
    """The shifted variance, for all values and keeps."""
    first, second = mean_over_masks(
        lambda xi: ((xi * x).mean(), ((xi * x) ** 2).mean()), x.shape, keep=keep
    )
    variance = ((x - x.mean()) ** 2).mean()
    return second - first**2, (variance + x.mean() ** 2) / keep - x.mean() ** 2


@identity(
    x=Real("n", "d"),
    gain=Real("d"),
    shift=Real("d"),
    epsilon=Real(low=1e-5, high=1),
    **_HEAD,
    sizes={"n": range(1, 4), "d": range(1, 3), "k": 1},
)
def batch_norm_shrinkage(
    x: Array, gain: Array, shift: Array, epsilon: Array, w: Array, b: Array, y: Array, keep: Array
) -> Sides:
    """The formula, for all inputs, gains, shifts, weights, targets, keeps and ε."""
    centred = x - x.mean(0, keepdims=True)
    variance = (centred**2).mean(0)
    normalised = centred * (gain / jnp.sqrt(variance + epsilon))[None] + shift[None]
    moments = gain**2 * variance / (variance + epsilon) + shift**2
    return _head_penalty(normalised, w, b, y, keep), _weighted_l2(moments, w, keep)


@identity(
    x=Real("n", "d"),
    w=Real("d"),
    best=Real("d"),
    rate=Real(),
    keep=Keep(),
    sizes=dict.fromkeys("nd", range(1, 4)),
)
def descent_mean(x: Array, w: Array, best: Array, rate: Array, keep: Array) -> Sides:
    """One step's contraction of the mean, for all inputs, starts, optima, rates and keeps."""
    gram = x.T @ x / len(x)
    curvature = gram * (1 + (1 - keep) / keep * jnp.eye(len(w)))
    step = mean_over_masks(
        lambda xi: w - rate * xi * (gram @ (xi * w) - curvature @ best), w.shape, keep=keep
    )
    return step - best, (w - best) - rate * curvature @ (w - best)


@identity(
    x=Real("n", "d"),
    w=Real("d"),
    y=Real("n"),
    rate=Real(),
    strength=Real(),
    sizes=dict.fromkeys("nd", range(1, 4)),
)
def l2_update_rule(x: Array, w: Array, y: Array, rate: Array, strength: Array) -> Sides:
    """The rule for a linear model, for all inputs, weights, targets, rates and strengths."""
    slope = jax.grad(lambda w: ((x @ w - y) ** 2).mean() / 2 + strength / len(x) * w @ w / 2)(w)
    return w - rate * slope, (1 - rate * strength / len(x)) * w - rate * x.T @ (x @ w - y) / len(x)


IDENTITIES = {each.name: each for each in list(globals().values()) if isinstance(each, Conjecture)}
