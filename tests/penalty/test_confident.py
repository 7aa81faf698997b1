"""Error bars on trained, confident models, where a few rare masks carry the penalty."""

import itertools
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from scipy import special, stats
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import dropreg
from dropreg import penalty
from dropreg.routes.entry import NO_TARGETS, check_case
from dropreg.routes.scout import Concern, must_search

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 200)
X, Y = load_wine(return_X_y=True)
X, Y = scale(X).astype("f")[::-3], Y[::-3]
MASKS = np.array(list(itertools.product([0, 1], repeat=16)))


@cache
def network():
    options = {"optimizer": "adam", "learning_rate": 0.02, "epochs": 300}
    regularizer = dropreg.Regularizer(keep=0.95)
    return dropreg.fit(KEY, dropreg.MLP((8, 8), 3), X, Y, regularizer=regularizer, **options)


@pytest.fixture(autouse=True)
def _trained_before_any_tracing():
    network()


def over_masks(function, rows, keep):
    """The mean of a function of the network's log-probabilities, and its clean value."""
    layers = [network().variables["params"][name] for name in ("hidden_0", "hidden_1", "output")]

    def value(xi):
        h = X[rows].astype(float)
        for layer, part in zip(layers, np.split(xi[:, None], 2, -1), strict=False):
            h = part * np.maximum(h @ layer["kernel"] + layer["bias"], 0)
        return function(special.log_softmax(h @ layers[2]["kernel"] + layers[2]["bias"], -1))

    chance = np.where(MASKS, keep, 1 - keep).prod(1)
    return np.tensordot(chance, value(MASKS / keep), 1), value(np.ones((1, 16)))[0]


def true_penalty(rows, keep):
    noisy, clean = over_masks(lambda log_p: -(np.eye(3)[Y[rows]] * log_p).sum(-1), rows, keep)
    return (noisy - clean).mean()


def repeated(function):
    return jax.jit(lambda *arguments: jax.lax.map(lambda key: function(key, *arguments), KEYS))


def coverage(mean, stderr, truth):
    errors = np.asarray(mean, float) - truth
    return np.mean(np.abs(errors) < 1.96 * stderr, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options"),
    [(1, {}), (1, {"rtol": 0.03, "num_samples": 2**14}), (40, {"num_samples": 256})],
    ids=str,
)
def test_a_networks_intervals_cover_and_are_unbiased(size, options):
    def estimate(key, x, y, keep):
        return penalty.monte_carlo(key, network(), x, y, keep=keep, **options)

    job, covered, doubted = repeated(estimate), [], []
    for start, keep in zip(range(0, 20, 4), [0.5, 0.8, 0.95, 0.99, 0.99], strict=True):
        rows = slice(start, start + size)
        found, truth = job(X[rows], Y[rows], keep), true_penalty(rows, keep)
        covered.append(coverage(found.mean, found.stderr, truth))
        doubted.append(1 - found.converged.mean())
        if "rtol" not in options:
            assert abs(found.mean.mean() - truth) < 4.5 * found.mean.std() / len(KEYS) ** 0.5
    assert min(covered) > 0.8
    assert 0.92 < np.mean(covered) < 0.985
    assert np.mean(doubted) < 0.05


def test_plain_sampling_fails_on_those_rows_and_mostly_says_so():
    def estimate(key):
        return penalty.monte_carlo(
            key, network(), X[:1], Y[:1], keep=0.99, variance_reduction=False
        )

    found = repeated(estimate)()
    assert coverage(found.mean, found.stderr, true_penalty(slice(1), 0.99)) < 0.7
    assert found.converged.mean() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["softmax", "sigmoid", "exp"])
def test_a_heads_intervals_cover(activation):
    labels = Y if activation == "softmax" else Y == 1
    fitted = LogisticRegression(alpha=0.01, max_iter=1000).fit(X, labels)
    loss, factor = ("poisson", 0.5) if activation == "exp" else ("cross_entropy", 1)
    head = dropreg.Head(factor * fitted.coef_.T, factor * fitted.intercept_, activation, loss)
    y = np.eye(3)[Y] if activation == "softmax" else 1.0 * labels[:, None]
    job = repeated(lambda key, x, y, keep: penalty.monte_carlo(key, head, x, y, keep=keep))
    covered = []
    for row, keep in zip(range(0, 60, 10), [0.5, 0.9, 0.99] * 2, strict=True):
        case = X[row : row + 1], y[row : row + 1]
        covered.append(coverage(*job(*case, keep)[:2], oracles.penalty(head, *case, keep)))
    assert min(covered) > 0.8
    assert np.mean(covered) > 0.92


@pytest.mark.slow
def test_the_gaps_and_the_table_search_too():
    rows, keep = slice(0, 60, 20), 0.97
    noisy, clean = over_masks(np.exp, rows, keep)
    gaps = repeated(lambda key: dropreg.inference_gap(network(), X[rows], keep=keep, key=key))()
    assert coverage(gaps.gap, gaps.stderr, noisy - clean).min() > 0.8

    truth, arguments = true_penalty(rows, keep), (network(), X[rows], Y[rows])
    split = dropreg.l2_gap(*arguments, keep=keep, key=KEY)
    for found in split, dropreg.by_layer(KEY, *arguments, keep=keep).total:
        assert abs(found.penalty - truth) < 4 * found.stderr < 0.4 * truth


@pytest.mark.slow
@pytest.mark.parametrize("keep", [0.8, 0.97])
def test_mutual_information_and_variance_are_unbiased_at_a_hundred_samples(keep):
    rows = slice(0, 60, 2)
    mean, _ = over_masks(np.exp, rows, keep)
    entropy, _ = over_masks(lambda log_p: -(np.exp(log_p) * log_p).sum(-1), rows, keep)
    variance, _ = over_masks(lambda log_p: (np.exp(log_p) - mean) ** 2, rows, keep)
    found = repeated(lambda key: dropreg.mc_dropout(key, network(), X[rows], keep=keep))()
    information = special.entr(mean).sum(1) - entropy
    assert found.mutual_information.mean() == pytest.approx(information.mean(), rel=0.03)
    assert found.variance.mean() == pytest.approx(variance.mean(), rel=0.05)
    np.testing.assert_allclose(found.mean.sum(-1), 1, atol=0.01)


@pytest.mark.slow
def test_the_search_is_the_same_eagerly_under_vmap_and_on_a_mesh():
    estimate = partial(penalty.monte_carlo, KEY, network(), X[:2], Y[:2])
    mesh = jax.make_mesh((3,), ("data",), devices=jax.devices("cpu"))
    eager = estimate(keep=0.97)
    batched = jax.vmap(lambda keep: estimate(keep=keep))(np.array([0.97, 0.6]))
    for other in batched.mean[0], estimate(keep=0.97, mesh=mesh).mean:
        assert abs(other - eager.mean) < 0.2 * eager.stderr


@pytest.mark.slow
def test_the_gradient_under_tilts_is_unbiased():
    head, x, y = oracles.random_case(("softmax", "cross_entropy"), rows=1, width=8, scale=3)
    head = dropreg.Head(head.kernel, head.bias + 14 * y[0], "softmax", "cross_entropy")
    sampled = jax.grad(
        lambda head: penalty.monte_carlo(KEY, head, x, y, keep=0.9, num_samples=2**15).mean
    )
    expected = jax.grad(penalty.exact)(head, x, y, keep=0.9).kernel
    assert 0 < abs(expected).max() < 1e-2
    np.testing.assert_allclose(
        sampled(head).kernel, expected, atol=0.05 * float(abs(expected).max())
    )


@pytest.mark.slow
def test_units_that_saturation_hides_from_the_gradient_are_found():
    """Only the loss of three of six units, at any one of three sites, flips the prediction."""

    def function(x, key):
        for own in jax.random.split(key, 3):
            x = jnp.where(jax.random.bernoulli(own, 0.99, x.shape), x / 0.99, 0)
            logit = 10 * (x.sum(1, keepdims=True) - 3.5)
            x = jnp.tanh(logit).repeat(6, 1)
        return logit

    net, x, y = dropreg.from_flax(function, loss="cross_entropy"), np.ones((1, 6), "f"), np.ones(1)
    found = repeated(lambda key: penalty.monte_carlo(key, net, x, y))()
    counts = np.arange(7)
    chance, h = stats.binom(6, 0.99).pmf(counts), np.ones(1)
    for _ in range(3):
        logits = 10 * (np.multiply.outer(h, counts) / 0.99 - 3.5)
        h = np.tanh(logits)
    truth = np.logaddexp(0, -logits[0]) @ chance @ chance @ chance - np.logaddexp(0, -25)
    assert coverage(found.mean, found.stderr, truth) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("num_samples", [2, 32])
def test_too_few_samples_for_a_search_are_not_vouched_for(num_samples):
    with pytest.warns(RuntimeWarning, match="may be too small.*raise num_samples"):
        found = penalty.monte_carlo(
            KEY, *network().last_layer(X[:4]), Y[:4], keep=0.97, num_samples=num_samples
        )
    assert np.isfinite(found.mean)
    assert not found.converged


@pytest.mark.slow
def test_one_confident_row_among_many_easy_ones_gets_its_inference_gap():
    rng = np.random.default_rng(0)
    kernel = rng.normal(size=(16, 3)).astype("f")
    x = (rng.normal(size=(600, 16)) / 30).astype("f")
    x[1] = 1.2 * (kernel[:, 0] - kernel[:, 1:].mean(1))
    head = dropreg.Head(kernel, None, "softmax", "cross_entropy")
    case = check_case(head, x, NO_TARGETS, 0.7)
    assert must_search(case, KEY, 1024, Concern.EVERY_OUTPUT)
    assert not must_search(case.take(slice(2, 12)), KEY, 1024, Concern.EVERY_OUTPUT)


def test_given_masks_of_which_one_carries_the_penalty_are_not_converged():
    head = dropreg.Head(np.array([[8.0], [8.0]]), None, "sigmoid", "cross_entropy")
    kept = np.ones((50, 2), bool)
    kept[0] = False
    with pytest.warns(RuntimeWarning, match="give more of them"):
        found = penalty.monte_carlo(
            KEY, head, np.ones((1, 2)), np.ones(1, int), keep=0.9, masks={"input": kept}
        )
    assert not found.converged


@pytest.mark.slow
def test_a_tolerance_searches_as_its_first_round_needs():
    model = LogisticRegression(alpha=1 / 30).fit(X, Y)
    head = dropreg.Head(model.coef_.T, model.intercept_, "softmax", "cross_entropy")
    sample = partial(penalty.monte_carlo, KEY, head, X[:1], Y[:1], keep=0.99)
    stopped = sample(rtol=0.5)
    assert stopped.num_samples < 1100
    assert stopped.stderr < 2 * sample().stderr


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["poisson", "squared"])
def test_exp_heads_with_heavy_tails(loss):
    rng = np.random.default_rng(0)
    head = dropreg.Head(rng.normal(size=(14, 1)).astype("f") / 2, None, "exp", loss)
    x, y = rng.normal(size=(1, 14)).astype("f"), np.ones((1, 1), "f")
    job = repeated(lambda key, keep: penalty.monte_carlo(key, head, x, y, keep=keep))
    for keep in (0.8, 0.99):
        xi = np.vstack([np.ones(14), MASKS[: 2**14, 2:] / keep])
        z = (xi * x) @ head.kernel[:, 0]
        losses = np.exp(z) - z if loss == "poisson" else (np.exp(z) - 1) ** 2
        truth = np.where(xi[1:] > 0, keep, 1 - keep).prod(1) @ losses[1:] - losses[0]
        found = job(keep)
        assert np.mean(abs(found.mean - truth) < 1.96 * found.stderr) > 0.88
        assert found.converged.mean() > 0.95
