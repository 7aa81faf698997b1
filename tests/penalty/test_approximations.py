import dataclasses

import jax
import numpy as np
import oracles
import pytest

import dropreg
from dropreg import penalty

SMOOTH = [kind for kind in oracles.KINDS if kind[0] not in ("identity", "relu")]
SEPARABLE = [kind for kind in oracles.KINDS if kind[0] != "softmax"]


@pytest.mark.parametrize("kind", oracles.KINDS, ids="-".join)
def test_taylor_matches_second_differences(kind, x64):
    head, x, y = oracles.random_case(kind)
    keep, mean, step = np.linspace(0.4, 0.9, 6), x @ head.kernel + head.bias, 1e-4
    moves = step * x.T[:, :, None] * head.kernel[:, None]
    losses = [oracles.loss(head, mean + sign * moves, y) for sign in (-1, 0, 1)]
    expected = ((1 - keep) / keep @ np.diff(losses, 2, axis=0)[0]).mean() / (2 * step**2)
    np.testing.assert_allclose(penalty.taylor(head, x, y, keep=keep), expected, rtol=1e-5)


def test_published_term_is_the_squared_taylor_gap_and_no_bound(x64):
    head, x, y = oracles.random_case(("sigmoid", "squared"), scale=0.5)
    p = head(x)
    expected = ((p * (1 - p) * (1 - 2 * p) * (x**2 @ head.kernel**2) / 4 / 2) ** 2).sum(1).mean()
    np.testing.assert_allclose(penalty.published_eq19(head, x, y, keep=0.8), expected, rtol=1e-12)
    assert oracles.penalty(head, x, np.asarray(p), 0.8) > 10 * expected


@pytest.mark.parametrize("kind", SEPARABLE, ids="-".join)
def test_gaussian_matches_a_fine_grid(kind, x64):
    for scale in (0.1, 1) if kind[0] == "exp" else (0.1, 2, 40):
        case = oracles.random_case(kind, scale=scale)
        expected = oracles.normal_penalty(*case, 0.7)
        np.testing.assert_allclose(penalty.gaussian(*case, keep=0.7), expected, rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["cross_entropy", "squared"])
@pytest.mark.parametrize("width", [2, 30])
def test_gaussian_softmax_matches_normal_multipliers(loss, width):
    head, x, y = oracles.random_case(("softmax", loss), width=width, outputs=5, scale=2)
    noise = np.random.default_rng(1).normal(0, 1, (200_000, 1, width))
    changes = [
        oracles.loss(head, ((1 + sign * noise) * x) @ head.kernel + head.bias, y).mean()
        for sign in (-1, 0, 1)
    ]
    expected = np.diff(changes, 2)[0] / 2
    np.testing.assert_allclose(penalty.gaussian(head, x, y, keep=0.5), expected, 0.01, 5e-4)


@pytest.mark.parametrize("kind", oracles.KINDS, ids="-".join)
def test_bounds_hold_on_many_random_heads(kind, x64):
    rng = np.random.default_rng(0)
    for seed in range(300):
        outputs = 2 if kind[0] == "softmax" else 1
        scale = 10 ** rng.uniform(-2, 0.3 if kind[0] == "exp" else 2)
        head, x, y = oracles.random_case(kind, seed, 1, 3, outputs, scale)
        if kind[1] == "squared":
            y = y * rng.choice([1, 5, -2])
        keep = rng.uniform(0.1, 1, 3)
        lower, upper = penalty.bounds(head, x, y, keep=keep)
        truth = oracles.penalty(head, x, y, keep)
        slack = 1e-12 * (1 + abs(truth))
        assert -np.inf < lower - slack <= truth <= upper + slack < np.inf


@pytest.mark.parametrize("kind", [*SMOOTH, ("relu", "squared")], ids="-".join)
def test_bounds_close_in(kind, x64):
    head, x, y = oracles.random_case(kind)
    small = dataclasses.replace(head, kernel=head.kernel / 1000)
    lower, upper = penalty.bounds(small, x, y, keep=0.7)
    assert upper - lower < 1e-2 * abs(oracles.penalty(small, x, y, 0.7))


def test_bounds_survive_opposite_extreme_scales():
    head = dropreg.Head(np.array([[4e9]]), np.array([-0.4]), "sigmoid", "cross_entropy")
    x, y = np.array([[1e-10]]), np.ones((1, 1))
    lower, upper = penalty.bounds(head, x, y, keep=0.99)
    assert lower <= oracles.penalty(head, x, y, 0.99) <= upper


def test_bounds_refuse_unknown_functions():
    head = dropreg.Head(np.ones((2, 1)), None, jax.nn.gelu)
    with pytest.raises(ValueError, match="built-in"):
        penalty.bounds(head, np.ones((1, 2)), np.ones((1, 1)), keep=0.8)


@pytest.mark.slow
@pytest.mark.parametrize("route", [penalty.taylor, penalty.gaussian, penalty.bounds])
@pytest.mark.parametrize("kind", [("tanh", "squared"), ("softmax", "cross_entropy")], ids="-".join)
def test_gradients_match_differences(route, kind, x64):
    head, x, y = oracles.random_case(kind)

    @jax.jit
    def value(point):
        scaled = dataclasses.replace(head, kernel=point[0] * head.kernel)
        return jax.tree.leaves(route(scaled, x, y, keep=point[1]))[-1]

    point = np.array([1.0, 0.7])
    expected = [(value(point + step) - value(point - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    # The rule for coupled outputs holds its points still in a gradient.
    rtol = 1e-3 if (route, kind[0]) == (penalty.gaussian, "softmax") else 1e-5
    np.testing.assert_allclose(jax.grad(value)(point), expected, rtol)
