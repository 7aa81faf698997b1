"""A data set in batches gives what it gives whole."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest

import dropreg
from dropreg import penalty

KEY = jax.random.key(0)
HEAD, X, Y = oracles.random_case(("softmax", "cross_entropy"), rows=23)
CUTS = [slice(0, 6), slice(6, 12), slice(12, 21), slice(21, 23)]


@pytest.mark.parametrize(
    "route",
    [penalty.exact, penalty.taylor, penalty.bounds, penalty.taylor_by_site, dropreg.l2_gap],
)
def test_weighted_batches_of_any_size(route):
    labels, weights = Y.argmax(1), np.linspace(1, 2, 23) * np.repeat([1, 0, 9], [6, 6, 11])
    labels[13] = -100
    found = route(HEAD, ((X[cut], labels[cut], weights[cut]) for cut in CUTS), keep=0.7)
    expected = route(HEAD, X, labels, weights=weights, keep=0.7)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected), rtol=1e-4)


@pytest.mark.slow
def test_error_bars_and_gradients_over_batches():
    batches, truth = [[X[cut], Y[cut]] for cut in CUTS], oracles.penalty(HEAD, X, Y, 0.7)
    keys = jax.random.split(KEY, 100)
    found = [penalty.monte_carlo(key, HEAD, batches, keep=0.7, num_samples=128) for key in keys]
    mean, stderr, count, converged = np.array(found).T
    assert 0.75 < np.std((mean - truth) / stderr) < 1.2
    assert (set(count), converged.all()) == ({128}, True)
    whole, parts = (
        jax.grad(penalty.exact)(HEAD, *data, keep=0.7).kernel for data in [(X, Y), (batches,)]
    )
    np.testing.assert_allclose(parts, whole, atol=1e-6)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


def sequence_model(pool):
    def model(kernel, x, key):
        h = jnp.tanh(x + 0.5)
        h = jnp.where(jax.random.bernoulli(key, 0.8, h.shape), h / 0.8, 0)
        return pool(jnp.tanh(h @ kernel))

    return dropreg.from_flax(model, normal(2, 3), loss="cross_entropy")


@pytest.mark.slow
@pytest.mark.parametrize("causal", [True, False])
def test_lengths_are_padded_only_if_the_model_ignores_padding(causal, compilations):
    net = sequence_model((lambda h: h.cumsum(1)) if causal else lambda h: h.max(1))
    batches = [
        (
            normal(3, length, 2),
            normal(*(3, length)[: 1 + causal], 3).argmax(-1),
        )
        for length in (range(32, 16, -1) if causal else (4, 3, 5))
    ]
    found = penalty.taylor(net, iter(batches))
    count = len(compilations)
    assert found == pytest.approx(np.mean([penalty.taylor(net, *b) for b in batches]), rel=1e-5)
    if causal:
        assert count < len(batches) / 2 < len(compilations) - count


@pytest.mark.slow
@pytest.mark.parametrize("pool", [lambda h: h.mean(1) + 2000, lambda h: h.max(1)])
def test_padding_that_hardly_shows_in_a_long_batch_is_not_trusted_in_a_short_one(pool):
    net = sequence_model(pool)
    batches = [(normal(2, length, 2), np.arange(2)) for length in (64, 63, 3)]
    expected = np.mean([penalty.taylor(net, *batch, hessian="gauss_newton") for batch in batches])
    assert penalty.taylor(net, batches, hessian="gauss_newton") == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_table_over_sequences_whose_steps_are_sites():
    def model(x, key):
        def step(h, inputs):
            h = jnp.tanh(h + inputs[0])
            return jnp.where(jax.random.bernoulli(inputs[1], 0.8, h.shape), h / 0.8, 0), None

        return jax.lax.scan(
            step, 0 * x[:, 0], (x.swapaxes(0, 1), jax.random.split(key, x.shape[1]))
        )[0]

    net = dropreg.from_flax(model, loss="cross_entropy")
    batches = [(normal(2, length, 2), np.arange(2)) for length in (2, 3)]
    table = dropreg.by_layer(KEY, net, batches)
    short, long = (dropreg.by_layer(KEY, net, *batch) for batch in batches)
    assert list(table.sites) == list(long.sites)
    assert table.sites["dropout#3"].penalty == pytest.approx(long.sites["dropout#3"].penalty / 2)
    assert penalty.exact(net, batches, keep={"dropout#3": 0.5}) != penalty.exact(net, batches)
    with pytest.raises(ValueError, match="no batch is long enough"):
        penalty.exact(net, batches, keep={"dropout#4": 0.5})
    assert table.total.penalty == pytest.approx((short.total.penalty + long.total.penalty) / 2)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (X, {}, "y is missing"),
        (iter([]), {}, "runs only once"),
        ([{"x": X}], {}, "batch 0 is a dict"),
        ([(X, Y), (X, Y[:2])], {}, "y has shape(.|\n)*batch 1"),
        ([(X, Y)], {"weights": np.ones(23)}, "its own weights"),
        ([(X, Y)], {"rtol": 0.1}, "read once"),
    ],
    ids=range(6),
)
def test_bad_batches(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        penalty.monte_carlo(KEY, HEAD, data, keep=0.7, **options)
