"""Values, memory and work at the sizes of real models, on trained and confident ones."""

from functools import cache, partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from scipy import special
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import dropreg
from dropreg import penalty

KEY = jax.random.key(0)
SOFTMAX = "softmax", "cross_entropy"


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


def compiled(function, *arguments):
    return jax.jit(function).lower(*arguments).compile()


def test_the_compiler_sums_products_rightly():
    """What jaxlib 0.10.2 to 0.11.2 get wrong."""
    assert jax.jit(lambda: (jnp.ones((1, 9, 768)) @ jnp.ones((768, 768))).mean())() == 768
    x = np.arange(32_769, dtype="f")[:, None] * np.eye(3, dtype="f")[0]
    assert jax.jit(jax.vmap(lambda row: jnp.sum((jnp.eye(3) @ row) ** 2)))(x)[-1] == 2**30


@pytest.mark.parametrize(("tokens", "width", "outputs"), [(128, 16, 32), (9, 768, 40)])
def test_a_per_token_layer(tokens, width, outputs):
    layers = [
        nn.Dropout(0.2, deterministic=True),
        nn.Dense(outputs, use_bias=False),
        lambda h: h.mean(1),
    ]
    x, kernel = normal(3, tokens, width) + 1, normal(width, outputs)
    net = dropreg.from_flax(
        nn.Sequential(layers), {"params": {"layers_1": {"kernel": kernel}}}, loss="squared"
    )
    gap = dropreg.l2_gap(net, x, np.zeros((3, outputs), "f"))
    truth = 0.25 * (x**2).mean((0, 1)) @ (kernel**2).sum(1) / tokens
    assert (gap.strength, gap.penalty) == pytest.approx(
        (0.25 * (x**2).mean() / tokens, truth), 1e-4
    )
    assert gap.l2 + gap.anisotropy == pytest.approx(truth, rel=1e-4)


def test_a_wide_network_beside_plain_numpy():
    first, second, x = normal(768, 512) / 28, normal(512, 10) / 4, normal(33, 768)

    def function(x, key):
        for own, kernel in zip(jax.random.split(key), (first, second), strict=True):
            x = jnp.where(jax.random.bernoulli(own, 0.9, x.shape), x / 0.9, 0) @ kernel
            x = jax.nn.relu(x) if kernel is first else x
        return x

    y, rng = (np.maximum(x @ first, 0) @ second).argmax(1), np.random.default_rng(0)

    def loss(early, late):
        z = np.maximum((x * early) @ first, 0) * late @ second
        return -special.log_softmax(z, 1)[np.arange(33), y].mean()

    masks = lambda width: (rng.random((33, width)) < 0.9) / np.float32(0.9)  # noqa: E731
    samples = np.array([loss(masks(768), masks(512)) for _ in range(600)]) - loss(1, 1)
    net = dropreg.from_flax(function, loss="cross_entropy")
    estimate = penalty.monte_carlo(KEY, net, x, y, num_samples=256)
    error = np.hypot(samples.std() / 600**0.5, estimate.stderr)
    assert abs(estimate.mean - samples.mean()) < 4 * error < 0.1 * samples.mean()

    h = np.maximum(x @ first, 0)
    p, terms = special.softmax(h @ second, 1), penalty.taylor_by_site(net, x, y)
    slopes = x[:, :, None] * (first @ ((h > 0)[:, :, None] * second)), h[:, :, None] * second
    for term, slope in zip(terms.values(), slopes, strict=True):
        centred = slope - (p[:, None] * slope).sum(2, keepdims=True)
        assert term.mean == pytest.approx((p[:, None] * centred**2).sum() / 33 / 18, rel=1e-4)


@pytest.mark.parametrize("margin", [0, 30])
def test_taylor_and_bounds_on_many_classes(margin):
    kernel, x = normal(6, 3000) / 3 + 5, normal(4, 6)
    head = dropreg.Head(kernel, margin * np.eye(3000, dtype="f")[7], *SOFTMAX)
    z = x.astype(float) @ kernel + head.bias
    p, labels = special.softmax(z, 1), z.argmax(1)
    moves = kernel[None].astype(float) - kernel.T[labels, :, None]
    moves -= (p[:, None] * moves).sum(2, keepdims=True)
    expected = (x**2 * (p[:, None] * moves**2).sum(2)).sum(1).mean() / 18
    assert penalty.taylor(head, x, labels, keep=0.9) == pytest.approx(expected, rel=1e-3)

    # With small noise the bounds close in on the third-order expansion, and so check it.
    with jax.enable_x64(True):
        small, y = (
            dropreg.Head(kernel.astype(float) / 3000, head.bias / 6, *SOFTMAX),
            np.eye(3000)[labels],
        )
        lower, upper = penalty.bounds(small, x, labels, keep=0.9)
        truth, taylor = (
            oracles.penalty(small, x, y, 0.9),
            penalty.taylor(small, x, labels, keep=0.9),
        )
    lower, upper = float(lower), float(upper)
    assert lower < truth < upper < 1.05 * lower
    assert (lower + upper) / 2 == pytest.approx(float(taylor), rel=0.02)


@pytest.mark.parametrize("loss", ["cross_entropy", "squared"])
@pytest.mark.parametrize("route", [penalty.taylor, penalty.bounds])
def test_fifty_thousand_classes_fit_in_200_megabytes(route, loss):
    shapes = [
        jax.ShapeDtypeStruct(*each)
        for each in [((256, 50_000), "f"), ((2000, 256), "f"), ((2000,), "i")]
    ]
    job = compiled(
        lambda w, x, y: route(dropreg.Head(w, None, "softmax", loss), x, y, keep=0.9), *shapes
    )
    assert job.memory_analysis().temp_size_in_bytes < 200e6


def test_nothing_of_rows_by_positions_by_classes_is_held():
    def function(kernel, x, key):
        return jnp.tanh(jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)) @ kernel

    def measure(kernel, x, y):
        net = dropreg.from_flax(function, kernel, loss="cross_entropy")
        return net.clean_loss(x, y), penalty.monte_carlo(KEY, net, x, y, weights=y >= 0)

    shapes = [((8, 2000), "f"), ((20_000, 32, 8), "f"), ((20_000, 32), "i")]
    job = compiled(measure, *(jax.ShapeDtypeStruct(*each) for each in shapes))
    assert job.memory_analysis().temp_size_in_bytes < 0.05 * 4 * 20_000 * 32 * 2000


@cache
def digits_head():
    x, y = load_digits(return_X_y=True)
    model = LogisticRegression(alpha=0.01, max_iter=2000).fit(x / 16, y)
    return model.coef_.T.astype("f"), model.intercept_.astype("f"), (x / 16).astype("f"), y


@pytest.mark.parametrize("loss", ["cross_entropy", "squared"])
def test_gaussian_softmax_is_within_one_percent_on_each_confident_row(loss):
    kernel, bias, x, y = digits_head()
    head, values = dropreg.Head(kernel, bias, "softmax", loss), []
    for row, keep in zip(range(0, 1600, 200), [0.7, 0.9, 0.97, 0.99] * 2, strict=True):
        truth, error = oracles.normal_softmax_penalty(head, x[row], y[row], keep, 2**19)
        found = penalty.gaussian(head, x[row : row + 1], y[row : row + 1], keep=keep)
        assert abs(found - truth) < 0.006 * truth + 3 * error < 0.06 * truth
        values.append(truth)
    assert min(values) < 1e-5 < 0.1 < max(values)


def test_gaussian_on_a_thousand_classes():
    kernel, x = normal(32, 1000) / 3, normal(1, 32)
    head = dropreg.Head(kernel, 24 * np.eye(1000, dtype="f")[5], *SOFTMAX)
    truth, error = oracles.normal_softmax_penalty(head, x[0], 5, 0.5, 2**17)
    assert abs(penalty.gaussian(head, x, [5], keep=0.5) - truth) < 0.006 * truth + 3 * error

    def work(classes):
        job = lambda w: penalty.gaussian(dropreg.Head(w, None, *SOFTMAX), x, [5], keep=0.5)  # noqa: E731
        return compiled(job, normal(32, classes)).cost_analysis()["flops"]

    assert work(800) < 4.5 * work(200)


@pytest.mark.parametrize("shift", [0.0, 8.0, 30.0])
def test_gaussian_of_two_classes_is_that_of_a_sigmoid(shift):
    kernel, x, y = np.full((4, 1), 1.5, "f"), np.ones((1, 4), "f"), np.ones(1, int)
    pair = dropreg.Head(np.hstack([0 * kernel, kernel]), np.array([0, shift]), *SOFTMAX)
    single = dropreg.Head(kernel, np.array([shift]), "sigmoid", "cross_entropy")
    truth = oracles.normal_penalty(single, x, y[:, None], 0.5)
    assert penalty.gaussian(pair, x, y, keep=0.5) == pytest.approx(truth, rel=1e-3)


@pytest.mark.parametrize("model", ["head", "network"])
def test_the_gaps_keep_to_their_budget(model):
    def function(x, key):
        return jnp.tanh(jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x / 0.8, 0)) @ kernel

    kernel, x, y = normal(12, 3), normal(2, 12), np.zeros(2, int)
    model = (
        dropreg.Head(kernel, None, *SOFTMAX)
        if model == "head"
        else dropreg.from_flax(function, loss="cross_entropy")
    )
    for gap in partial(dropreg.l2_gap, model, x, y), partial(dropreg.inference_gap, model, x):
        errors = [gap(keep=0.8, key=KEY, num_samples=count).stderr for count in (255, 256)]
        assert errors[0].all()
        assert not errors[1].any()
