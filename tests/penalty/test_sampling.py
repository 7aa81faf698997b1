import dataclasses
from functools import partial

import jax
import numpy as np
import oracles
import pytest

import dropreg
from dropreg import penalty

KEY = jax.random.key(0)
SIGMOID, SOFTMAX = ("sigmoid", "cross_entropy"), ("softmax", "cross_entropy")


@partial(jax.jit, static_argnames="options")
def many(head, x, y, keep, options):
    def estimate(key):
        return penalty.monte_carlo(key, head, x, y, keep=keep, **dict(options))

    return jax.lax.map(estimate, jax.random.split(KEY, 1000))


def assert_calibrated(estimates, truth):
    errors = np.asarray(estimates.mean, float) - truth
    assert 0.92 <= np.mean(np.abs(errors) < 1.96 * estimates.stderr) <= 0.98
    assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(len(errors))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "reduced"),
    [
        (SIGMOID, False),
        (SIGMOID, True),
        (SOFTMAX, True),
        (("identity", "squared"), True),
        (("tanh", "squared"), True),
        (("relu", "squared"), True),
    ],
    ids=str,
)
def test_unbiased_with_honest_error_bars(kind, reduced):
    options = ("num_samples", 256), ("variance_reduction", reduced)
    for scale, keep in [(0.5, 0.8), (1, 0.3), (4, 0.9), (4, np.linspace(0.4, 1, 8))]:
        case = oracles.random_case(kind, rows=8, width=8, outputs=2, scale=scale)
        keep = np.broadcast_to(keep, 8)
        assert_calibrated(many(*case, keep, options), oracles.penalty(*case, keep))


def test_error_bars_allow_for_identical_examples():
    head, x, y = oracles.random_case(SIGMOID, rows=1, width=4, outputs=1)
    options = ("num_samples", 64), ("variance_reduction", False)
    estimates = many(head, x.repeat(300, 0), y.repeat(300, 0), 0.7, options)
    assert_calibrated(estimates, oracles.penalty(head, x, y, 0.7))


@pytest.mark.slow
@pytest.mark.parametrize("reduced", [False, True])
def test_gaussian_noise(reduced):
    case = oracles.random_case(("relu", "squared"), scale=2)
    options = ("num_samples", 256), ("noise", "gaussian"), ("variance_reduction", reduced)
    assert_calibrated(many(*case, 0.7, options), oracles.normal_penalty(*case, 0.7))


@pytest.mark.slow
def test_rounding_neither_biases_nor_hides():
    x = np.ones((1, 1))
    confident = dropreg.Head(x, [14.0], *SIGMOID)
    estimate = penalty.monte_carlo(KEY, confident, x, [1], keep=0.5, variance_reduction=False)
    assert abs(estimate.mean - np.exp(-15) * (np.cosh(1) - 1)) < 4 * estimate.stderr < 1e-7
    distant = penalty.monte_carlo(KEY, dropreg.Head(0.02 * x, [1e6]), x, 1e6 * x, keep=0.5)
    assert abs(distant.mean - 0.02**2) < 2 * distant.stderr


@pytest.mark.slow
def test_samples_to_a_tolerance():
    case = oracles.random_case(SOFTMAX, scale=3)
    estimates = many(*case, 0.7, (("rtol", 2e-3),))
    assert estimates.converged.all()
    assert estimates.num_samples.min() > 1024
    assert (estimates.stderr <= 2e-3 * estimates.mean).all()
    assert_calibrated(estimates, oracles.penalty(*case, 0.7))


def test_says_when_the_tolerance_is_out_of_reach():
    with pytest.warns(RuntimeWarning, match="not reached in 128 samples"):
        estimate = penalty.monte_carlo(
            KEY, *oracles.random_case(SOFTMAX), keep=0.7, rtol=1e-6, num_samples=128
        )
    assert not estimate.converged


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "gain"), [(SIGMOID, 1000), (SOFTMAX, 5)], ids=str)
def test_variance_reduction_reduces_variance(kind, gain):
    case = oracles.random_case(kind, rows=40, width=200, scale=3)
    reduced = penalty.monte_carlo(KEY, *case, keep=0.7)
    plain = penalty.monte_carlo(KEY, *case, keep=0.7, variance_reduction=False)
    assert plain.stderr**2 > gain * reduced.stderr**2
    assert abs(plain.mean - reduced.mean) < 4 * plain.stderr


def test_memory_does_not_grow_with_the_sample_count():
    case = oracles.random_case(SIGMOID, rows=50)

    def memory(count):
        job = jax.jit(partial(penalty.monte_carlo, num_samples=count, variance_reduction=False))
        return job.lower(KEY, *case, keep=0.8).compile().memory_analysis().temp_size_in_bytes

    assert memory(2**24) <= 1.01 * memory(2**12)


@pytest.mark.slow
def test_gradient_is_unbiased_in_the_weights_and_refused_in_keep():
    head, x, y = oracles.random_case(SOFTMAX)

    def sampled(head, keep):
        return penalty.monte_carlo(KEY, head, x, y, keep=keep, num_samples=2**17).mean

    expected = jax.grad(penalty.exact)(head, x, y, keep=0.7).kernel
    np.testing.assert_allclose(jax.grad(sampled)(head, 0.7).kernel, expected, atol=3e-3)
    with pytest.raises(TypeError, match="gradient in keep"):
        jax.grad(sampled, 1)(head, 0.7)


def test_functions_of_the_users_own():
    head, x, y = oracles.random_case(("tanh", "squared"))
    own = dataclasses.replace(head, activation=jax.nn.tanh, loss=lambda out, y: (out - y) ** 2)
    estimate = penalty.monte_carlo(KEY, own, x, y, keep=0.7)
    assert abs(estimate.mean - oracles.penalty(head, x, y, 0.7)) < 4 * estimate.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_samples": 1}, "num_samples"),
        ({"num_samples": 1e3}, "num_samples"),
        ({"rtol": 0}, "rtol"),
        ({"atol": -1}, "atol"),
        ({"noise": "uniform"}, "unknown noise"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        penalty.monte_carlo(KEY, *oracles.random_case(SIGMOID), keep=0.8, **options)


def test_a_seed_is_not_a_key():
    with pytest.raises(TypeError, match=r"jax\.random\.key"):
        penalty.monte_carlo(0, *oracles.random_case(SIGMOID), keep=0.8)
