import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest

import dropreg
from dropreg import penalty

LOGISTIC = [("sigmoid", "cross_entropy"), ("sigmoid", "squared"), ("tanh", "squared")]


@pytest.mark.parametrize("width", [5, 12])
@pytest.mark.parametrize("kind", oracles.KINDS, ids="-".join)
def test_matches_enumeration(kind, width, x64):
    for seed, scale in enumerate([0.1, 1, 3]):
        head, x, y = oracles.random_case(kind, seed, width=width, scale=scale)
        keep = np.random.default_rng(seed).uniform(0.3, 1, width)
        keep[0] = 1
        value = penalty.exact(head, x, y, keep=keep)
        np.testing.assert_allclose(value, oracles.penalty(head, x, y, keep), rtol=1e-10)


def test_the_oracle_tells_keep_from_drop(x64):
    head, x, y = oracles.random_case(("sigmoid", "squared"))
    assert not np.isclose(penalty.exact(head, x, y, keep=0.2), oracles.penalty(head, x, y, 0.8))


@pytest.mark.parametrize(("double", "rtol"), [(True, 1e-9), (False, 1e-3)])
@pytest.mark.parametrize("kind", LOGISTIC, ids="-".join)
def test_saturated_and_faint_heads_keep_their_relative_accuracy(kind, double, rtol):
    for keep in (0.1, 0.8, 1 - 1e-7):
        for deviation, mean in [(25, 20), (1, 20), (3, -15), (7, -30), (1e-6, 2), (0.5, 0)]:
            unit = deviation / np.sqrt(56 * max((1 - keep) / keep, 0.25))
            groups = [(20, float(np.float32(unit))), (4, float(np.float32(-3 * unit)))]
            with jax.enable_x64(double):
                value = penalty.exact(*oracles.grouped_case(kind, groups, mean, 1), keep=keep)
            truth = oracles.grouped_penalty(kind, groups, mean, 1, keep)
            np.testing.assert_allclose(value, truth, rtol, atol=0 if double else 1e-30)


@pytest.mark.parametrize("kind", [*LOGISTIC, ("exp", "poisson")], ids="-".join)
def test_wide_heads_with_small_and_large_terms(kind, x64):
    for small in (1e-3, 0.05, 0.15):
        groups = [(700, small), (3, -2.0)]
        value = penalty.exact(*oracles.grouped_case(kind, groups, 1.5, 1), keep=0.7)
        np.testing.assert_allclose(value, oracles.grouped_penalty(kind, groups, 1.5, 1, 0.7), 1e-9)


@pytest.mark.parametrize("kind", [*LOGISTIC, ("relu", "squared")], ids="-".join)
def test_enumeration_keeps_its_digits_at_the_extremes(kind, x64):
    for weight, mean in [(1e-5, 0.7), (0.3, 25), (1e4, 1e4), (1e4, -1e4)]:
        groups = [(3, weight), (2, -weight / 3)]
        value = penalty.exact(*oracles.grouped_case(kind, groups, mean, 1), keep=0.7)
        np.testing.assert_allclose(value, oracles.grouped_penalty(kind, groups, mean, 1, 0.7), 1e-9)


def test_two_class_softmax_equals_the_sigmoid_when_saturated(x64):
    groups = [(3, 0.4), (2, -0.1)]
    for loss, outputs in [("cross_entropy", 1), ("squared", 2)]:
        head, x, _ = oracles.grouped_case(("sigmoid", loss), groups, 22.0, 1)
        pair = dropreg.Head(np.pad(head.kernel, [(0, 0), (1, 0)]), [0, *head.bias], "softmax", loss)
        truth = outputs * oracles.grouped_penalty(("sigmoid", loss), groups, 22.0, 1, 0.7)
        np.testing.assert_allclose(penalty.exact(pair, x, [1], keep=0.7), truth, rtol=1e-9)


def test_enumerates_twenty_inputs(x64):
    kind, groups = ("relu", "squared"), [(15, 0.3), (5, -0.7)]
    value = penalty.exact(*oracles.grouped_case(kind, groups, 0.4, 1), keep=0.7)
    np.testing.assert_allclose(value, oracles.grouped_penalty(kind, groups, 0.4, 1, 0.7), 1e-10)


@pytest.mark.parametrize("kind", [("sigmoid", "squared"), ("relu", "squared")], ids="-".join)
def test_rows_that_do_not_fill_the_last_block(kind, x64):
    head, x, y = oracles.random_case(kind, rows=301, width=11, outputs=2)
    np.testing.assert_allclose(
        penalty.exact(head, x, y, keep=0.7), oracles.penalty(head, x, y, 0.7), rtol=1e-10
    )


@pytest.mark.slow
def test_functions_as_activation_and_loss(x64):
    head, x, y = oracles.random_case(("softmax", "cross_entropy"))
    own = dropreg.Head(head.kernel, head.bias, jax.nn.softmax, lambda p, y: -y @ jnp.log(p))
    for route, rtol in (penalty.exact, 1e-10), (penalty.taylor, 1e-10), (penalty.gaussian, 2e-3):
        np.testing.assert_allclose(route(own, x, y, keep=0.7), route(head, x, y, keep=0.7), rtol)


@pytest.mark.slow
def test_refuses_what_it_cannot_do_exactly():
    with pytest.raises(ValueError, match=r"25 inputs.*monte_carlo"):
        penalty.exact(*oracles.random_case(("relu", "squared"), width=25), keep=0.8)
    case = oracles.random_case(("sigmoid", "squared"), width=25, scale=1e6)
    with pytest.raises(FloatingPointError, match="monte_carlo"):
        penalty.exact(*case, keep=0.8)
    assert np.isnan(jax.jit(penalty.exact)(*case, keep=0.8))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [("sigmoid", "squared"), ("softmax", "cross_entropy"), ("exp", "poisson")], ids="-".join
)
def test_gradients_match_differences_of_the_oracle(kind, x64):
    head, x, y = oracles.random_case(kind, rows=3, width=11, outputs=2)
    direction, x_direction, _ = oracles.random_case(kind, 1, rows=3, width=11, outputs=2)

    def along(function, t, keep):
        moved = jax.tree.map(lambda start, step: start + t * step, head, direction)
        return function(moved, x + t * x_direction, y, keep=keep)

    gradient = jax.jit(jax.grad(lambda t, keep: along(penalty.exact, t, keep), (0, 1)))
    for keep in (0.7, 1.0):
        steps = 1e-5 * np.eye(2)
        expected = [
            (along(oracles.penalty, t, keep + dk) - along(oracles.penalty, -t, keep - dk)) / 2e-5
            for t, dk in steps
        ]
        np.testing.assert_allclose(gradient(0.0, keep), expected, rtol=1e-6, atol=1e-9)


@pytest.mark.slow
def test_the_integral_has_a_hessian(x64):
    head, x, y = oracles.random_case(("sigmoid", "cross_entropy"), rows=2, width=11, outputs=1)

    def scaled(function, t):
        return function(dataclasses.replace(head, kernel=t * head.kernel), x, y, keep=0.7)

    values = [scaled(oracles.penalty, t) for t in (0.999, 1, 1.001)]
    hessian = jax.jit(jax.hessian(lambda t: scaled(penalty.exact, t)))(1.0)
    np.testing.assert_allclose(hessian, np.diff(values, 2)[0] / 1e-6, rtol=1e-5)
