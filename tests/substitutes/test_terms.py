"""The oracle is a small network whose masks are arguments, differentiated by plain JAX."""

import dataclasses
import itertools
from functools import cache, partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree
from sklearn.datasets import load_digits, load_wine

import dropreg
from dropreg import penalty, substitutes

KEY, KEEPS = jax.random.key(0), (0.8, 0.7)
VARIANCE = np.repeat([0.25, 3 / 7], 4).astype("f")
X, Y = load_wine(return_X_y=True)
X, Y = ((X - X.mean(0)) / X.std(0)).astype("f")[::6], Y[::6]
LOSSES = {
    ("softmax", "cross_entropy"): lambda z, y: -(y * jax.nn.log_softmax(z)).sum(),
    ("sigmoid", "cross_entropy"): lambda z, y: (jax.nn.softplus(z) - y * z).sum(),
    ("tanh", "squared"): lambda z, y: ((jnp.tanh(z) - y) ** 2).sum(),
}
CROSS_ENTROPY, ONE_HOT = LOSSES["softmax", "cross_entropy"], np.eye(3, dtype="f")[Y]


def logits(w, x, xi):
    hidden = jnp.tanh(x @ w["a"]) * xi[..., :4]
    return (jnp.tanh(hidden @ w["b"]) * xi[..., 4:]) @ w["c"]


def model(w, x, key):
    def noise(name, key, keep):
        with jax.named_scope(name):
            return jax.random.bernoulli(key, keep, (len(x), 4))

    first, second = map(noise, ("one", "two"), jax.random.split(key), KEEPS)
    hidden = jnp.where(first, jnp.tanh(x @ w["a"]) / KEEPS[0], 0)
    return jnp.where(second, jnp.tanh(hidden @ w["b"]) / KEEPS[1], 0) @ w["c"]


@cache
def trained():
    rng = np.random.default_rng(0)
    shapes = {"a": (13, 4), "b": (4, 4), "c": (4, 3)}
    start = {name: rng.normal(size=shape).astype("f") / 3 for name, shape in shapes.items()}
    slope = jax.grad(lambda w: CROSS_ENTROPY(logits(w, X, jnp.ones((1, 8))), ONE_HOT) / len(X))
    return jax.lax.fori_loop(0, 100, lambda _, w: jax.tree.map(jnp.subtract, w, slope(w)), start)


def wine_net(activation="softmax", loss="cross_entropy"):
    return dropreg.from_flax(model, trained(), loss=loss, activation=activation)


def gauss_newton(loss, w, variance=VARIANCE):
    def one(x, y):
        slopes = jax.jacfwd(lambda xi: logits(w, x, xi))(jnp.ones(8))
        hessian = jax.hessian(loss)(logits(w, x, jnp.ones(8)), y)
        return (variance * jnp.diag(slopes.T @ hessian @ slopes)).sum() / 2

    return jax.vmap(one)(X, ONE_HOT).mean()


def draws(term, net, count=2000, **options):
    """Values and gradients in a row, for many keys."""

    def one(key):
        return ravel_pytree(jax.value_and_grad(partial(term, key, **options))(net, X, ONE_HOT))[0]

    return np.asarray(jax.jit(jax.vmap(one))(jax.random.split(KEY, count)), float)


def distance(samples, truth):
    """The largest, in standard errors."""
    error = samples.std(0) / len(samples) ** 0.5 + 1e-5 * np.abs(truth).max() + 1e-9
    return np.abs((samples.mean(0) - truth) / error).max()


@pytest.mark.parametrize("form", LOSSES)
def test_the_explicit_term_and_its_gradient_are_unbiased(form):
    samples = draws(substitutes.explicit, wine_net(*form), tempered=False)
    oracle = jax.jit(jax.value_and_grad(partial(gauss_newton, LOSSES[form])))
    assert distance(samples, ravel_pytree(oracle(trained()))[0]) < 4.5
    assert distance(samples, ravel_pytree(oracle(trained(), VARIANCE * 0.8))[0]) > 10


@cache
def every_gradient():
    """(masks, rows, weights), with each mask's ξ and its chance."""
    kept, keep = np.array(list(itertools.product([0, 1], repeat=8))), np.repeat(KEEPS, 4)

    def gradient(xi, x, y):
        return ravel_pytree(jax.grad(lambda w: CROSS_ENTROPY(logits(w, x, xi), y))(trained()))[0]

    by_row = jax.jit(jax.vmap(lambda xi: jax.vmap(partial(gradient, xi))(X, ONE_HOT)))

    def under(on):
        xi = np.where(on, kept / keep, 1).astype("f")
        return np.asarray(by_row(xi), float), np.where(kept, keep, 1 - keep).prod(1)

    return gradient, under


def test_the_implicit_term_has_mean_zero_and_the_first_order_noise_of_dropout():
    samples = draws(substitutes.implicit, wine_net())
    assert distance(samples, np.zeros(samples.shape[1])) < 4.5
    slopes = jax.vmap(partial(jax.jacfwd(every_gradient()[0]), jnp.ones(8)))(X, ONE_HOT)
    variances = (np.asarray(slopes) ** 2 @ VARIANCE).sum(0) / len(X) ** 2
    np.testing.assert_allclose(samples[:, 1:].var(0), variances, rtol=0.15)


def test_the_loss_is_the_sum_of_its_terms():
    net, arguments = wine_net(), (X, Y)
    terms = [each(KEY, net, *arguments) for each in (substitutes.explicit, substitutes.implicit)]
    found = jax.jit(lambda a: substitutes.loss(KEY, net, *arguments, explicit=a, implicit=0.5))(2.0)
    np.testing.assert_allclose(found, net.clean_loss(X, Y) + 2 * terms[0] + terms[1] / 2, 1e-5)
    with pytest.raises(ValueError, match="implicit must be one number that is not negative"):
        substitutes.loss(KEY, net, X, Y, implicit=-1)
    with pytest.raises(ValueError, match="x holds NaN"):
        substitutes.loss(KEY, net, X * np.nan, Y)


@pytest.mark.slow
def test_gradient_noise_is_that_of_all_masks():
    found, under = dropreg.gradient_noise(KEY, wine_net(), X, Y, batch_size=8), every_gradient()[1]

    def moments(on):
        gradients, chance = under(on)
        means = np.einsum("m,mnw->nw", chance, gradients)
        masks = np.einsum("m,mnw->", chance, (gradients - means) ** 2) / len(X)
        return masks / 8, means.var(0).sum() / 8, (means.mean(0) ** 2).sum()

    first = np.arange(8) < 4
    pairs = [
        *zip((found.total, found.batches, found.signal), moments(True), strict=True),
        (found.sites["one"], moments(first)[0]),
        (found.sites["two"], moments(~first)[0]),
        (found.clean_batches, moments(False)[1]),
    ]
    for estimate, truth in pairs:
        assert abs(estimate.mean - truth) < 3.5 * estimate.stderr
    assert found.total.stderr < 0.1 * found.total.mean
    assert "masks at two" in repr(found)


@pytest.mark.slow
def test_gradient_noise_counts_only_what_is_trained():
    rngs = nnx.Rngs(0)
    norm, dense = nnx.BatchNorm(13, epsilon=0, rngs=rngs), nnx.Linear(13, 3, rngs=rngs)
    norm.scale, norm.bias = (nnx.Variable(each[...]) for each in (norm.scale, norm.bias))
    net = dropreg.from_flax(nnx.Sequential(norm, nnx.Dropout(0.3), dense), loss="cross_entropy")
    head = dropreg.Head(dense.kernel[...], dense.bias[...], "softmax", "cross_entropy")
    found = [dropreg.gradient_noise(KEY, each, X, Y, keep=0.7) for each in (net, head)]
    np.testing.assert_allclose(found[0].total.mean, found[1].total.mean, 1e-4)


def test_under_dropconnect_each_weight_has_its_own_noise():
    head, y = dropreg.Head(np.zeros((13, 3), "f")), ONE_HOT
    options = {"keep": 0.8, "noise": "dropconnect"}
    found = dropreg.gradient_noise(KEY, head, X, y, batch_size=1, **options).total
    assert abs(found.mean - (X**2).sum(1).mean()) < 3.5 * found.stderr  # 2²·(0.2/0.8)·‖x‖²‖y‖²
    strengths = substitutes.l2_strengths(head, X, y, weighted=True, **options).kernel
    np.testing.assert_allclose(strengths, np.tile((X**2).mean(0)[:, None] / 4, 3), rtol=1e-5)


@pytest.mark.slow
def test_weighted_strengths_are_the_curvature_at_each_weight():
    w, ones = trained(), jnp.ones(8)

    def one(x, y):
        first = jnp.tanh(x @ w["a"])
        second = jnp.tanh(first @ w["b"])
        hessian = jax.hessian(CROSS_ENTROPY)(logits(w, x, ones), y)
        slopes = jax.jacfwd(lambda u: jnp.tanh(u) @ w["c"])(first @ w["b"])
        return {
            "a": 0 * w["a"],
            "b": jnp.outer(VARIANCE[:4] * first**2, jnp.diag(slopes.T @ hessian @ slopes)) / 2,
            "c": jnp.outer(VARIANCE[4:] * second**2, jnp.diag(hessian)) / 2,
        }

    truth = jax.tree.map(lambda each: each.mean(0), jax.vmap(one)(X, ONE_HOT))
    weighted = substitutes.l2_strengths(wine_net(), X, Y, weighted=True)
    plain = substitutes.l2_strengths(wine_net(), [(X[:20], Y[:20]), (X[20:], Y[20:])])
    for name, each in truth.items():
        np.testing.assert_allclose(weighted[name], each, rtol=1e-3)
        np.testing.assert_allclose(plain[name], jnp.full_like(each, each.mean()), rtol=1e-3)
    optimizer = optax.chain(substitutes.add_l2(weighted), optax.sgd(1.0))
    steps, _ = optimizer.update(jax.tree.map(jnp.zeros_like, w), optimizer.init(w), w)
    slopes = jax.grad(lambda net: -substitutes.l2(weighted, net))(wine_net()).variables
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-6), steps, slopes)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        attend = nn.MultiHeadDotProductAttention(2, dropout_rate=0.2, broadcast_dropout=False)
        return x + nn.Dropout(0.1, deterministic=False)(attend(x, deterministic=False)), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Dropout(0.3, deterministic=False)(nn.LayerNorm()(nn.Embed(7, 4)(tokens)))
        streams = {"params": True, "dropout": True}
        x, _ = nn.scan(Block, variable_axes={"params": 0}, split_rngs=streams, length=2)()(x, None)
        return nn.Dense(3)(x)


@pytest.mark.slow
def test_plain_strengths_are_those_of_the_l2_gap_in_a_scanned_transformer():
    rng = np.random.default_rng(0)
    x, y = rng.integers(7, size=(5, 3)), rng.integers(3, size=(5, 3))
    net = dropreg.from_flax(Transformer(), Transformer().init(KEY, x), loss="cross_entropy")
    l2 = substitutes.l2(substitutes.l2_strengths(net, x, y), net)
    np.testing.assert_allclose(l2, dropreg.l2_gap(net, x, y, key=KEY, num_samples=16).l2, 1e-4)


def test_strengths_are_probed_if_there_are_many_logits():
    wide = trained() | {"c": np.random.default_rng(0).normal(size=(4, 70)).astype("f")}
    net = dropreg.from_flax(model, wide, loss="cross_entropy")
    exact, probed = (substitutes.l2_strengths(net, X, Y, key=key) for key in (None, KEY))
    for name in "bc":
        assert 1e-4 < abs(probed[name][0, 0] / exact[name][0, 0] - 1) < 0.2


def test_alpha_dropout_is_matched_by_the_variance_that_it_adds():
    floor, w = -1.7580993, trained()
    gain = (0.7 + floor**2 * 0.21) ** -0.5

    def alpha(w, x, key):
        hidden = jnp.tanh(x @ w["a"])
        kept = jnp.where(jax.random.bernoulli(key, 0.7, hidden.shape), hidden, floor)
        return gain * (kept - 0.3 * floor) @ w["c"]

    net = dropreg.from_flax(alpha, w, loss="squared")
    variances = gain**2 * 0.21 * ((np.tanh(X @ w["a"]) - floor) ** 2).mean(0)
    found = substitutes.l2_strengths(net, X, ONE_HOT, weighted=True)
    np.testing.assert_allclose(found["c"][:, 0], variances, 1e-4)
    np.testing.assert_allclose(
        penalty.taylor(net, X, ONE_HOT), penalty.exact(net, X, ONE_HOT), 1e-4
    )


@pytest.mark.slow
def test_a_mask_that_the_batch_shares_does_not_average_out(monkeypatch):
    w, x, y = trained(), X[:1].repeat(2, 0), ONE_HOT[:1].repeat(2, 0)

    def masked(w, x, mask):
        return (jnp.tanh(x @ w["a"]) * mask) @ w["c"]

    def shared(w, x, key):
        return masked(w, x, jax.random.bernoulli(key, 0.7, (4,)).astype("f") / 0.7)

    def gradient(mask):
        return ravel_pytree(jax.grad(lambda w: ((masked(w, x, mask) - y) ** 2).sum() / 2)(w))[0]

    masks = np.array(list(itertools.product([0, 1], repeat=4)), "f")
    chances, gradients = (
        np.where(masks, 0.7, 0.3).prod(1),
        np.asarray(jax.vmap(gradient)(masks / 0.7)),
    )
    truth = chances @ ((gradients - chances @ gradients) ** 2).sum(1)
    first_order = (jax.jacfwd(gradient)(jnp.ones(4)) ** 2).sum() * 3 / 7
    monkeypatch.setattr(
        "dropreg.routes.one_probe.BATCH_ENTRIES", 256
    )  # a batch takes several parts
    found = dropreg.gradient_noise(KEY, dropreg.from_flax(shared, w, loss="squared"), x, y)
    for estimate, expected in (found.total, truth), (found.implicit, first_order):
        assert abs(estimate.mean - expected) < 4 * estimate.stderr < 0.2 * expected


def test_one_loop_trains_the_parameters_of_a_model_with_other_state():
    rngs = nnx.Rngs(0)
    layers = nnx.BatchNorm(13, rngs=rngs), nnx.Dropout(0.3, rngs=rngs), nnx.Linear(13, 3, rngs=rngs)
    net = dropreg.from_flax(model := nnx.Sequential(*layers), loss="cross_entropy")
    strengths, params = substitutes.l2_strengths(net, X, Y), net.parameters
    optimizer = optax.chain(substitutes.add_l2(strengths), optax.sgd(0.5))
    gradients = jax.grad(lambda p: substitutes.loss(KEY, net.with_variables(p), X, Y))(params)
    updates, _ = optimizer.update(gradients, optimizer.init(params), params)
    after = net.with_variables(optax.apply_updates(params, updates))
    assert after.clean_loss(X, Y) < net.clean_loss(X, Y) / 2
    assert after.variables["layers"][0]["var"][...].tolist() == [1] * 13
    assert (
        substitutes.l2(strengths, nnx.state(model, nnx.Param)) == substitutes.l2(strengths, net) > 0
    )
    with pytest.raises(ValueError, match="these lack"):
        net.with_variables({})


def test_plain_numbers_among_the_variables_count():
    net = dropreg.from_flax(model, trained() | {"gain": 1.0}, loss="squared")
    assert net.with_variables(trained() | {"gain": 3.0}).variables["gain"] == 3
    assert substitutes.l2({"gain": 0.5, "other": 1.0}, {"gain": 3.0, "function": abs}) == 4.5


def test_a_site_that_no_l2_matches_is_named():
    def normed(w, x, key):
        return model(w | {"c": w["c"] / jnp.linalg.norm(w["c"])}, x, key)

    with pytest.warns(RuntimeWarning, match="no L2 on the model's weights matches 'two'"):
        found = substitutes.l2_strengths(dropreg.from_flax(normed, trained(), loss="squared"), X, Y)
    assert [bool(found[name].any()) for name in "abc"] == [False, True, False]


@pytest.mark.slow
def test_skipped_layers_are_sampled():
    def skipping(w, x, key):
        hidden = jnp.tanh(x @ w["a"])
        kept = jax.random.bernoulli(key, 0.7)
        return jax.lax.cond(kept, lambda: jnp.tanh(hidden @ w["b"]), lambda: hidden) @ w["c"]

    net = dropreg.from_flax(skipping, trained(), loss="cross_entropy")
    truth = ravel_pytree(jax.value_and_grad(penalty.exact)(net, X, ONE_HOT))[0]
    assert distance(draws(substitutes.explicit, net), truth) < 4.5


def test_the_tempered_term_follows_the_penalty_where_the_plain_one_does_not():
    rng = np.random.default_rng(0)
    x, y, kernel = rng.normal(size=(200, 13)), np.zeros(200, int), rng.normal(size=(13, 1))

    def ratios(scale):
        head = dropreg.Head(scale * kernel, None, "sigmoid", "cross_entropy")
        terms = [substitutes.explicit(KEY, head, x, y, keep=0.1, tempered=t) for t in (False, True)]
        return np.array(terms) / penalty.exact(head, x, y, keep=0.1)

    np.testing.assert_allclose(ratios(0.01), 1, atol=0.01)
    for scale in 1, 3, 10:
        plain, tempered = ratios(scale)
        assert 0.7 < tempered < 1.4 < 2 < plain


def test_a_tempered_term_never_takes_a_squared_loss_out_of_its_range():
    x = np.linspace(-1, 1, 41, dtype="f")[:, None, None]

    def totals(tempered):
        head = dropreg.Head(np.full((1, 1), 9.0), None, "sigmoid", "squared")
        options = {"keep": 0.02, "implicit": 0, "tempered": tempered}
        return jax.vmap(lambda x: substitutes.loss(KEY, head, x, [1.0], **options))(x)

    assert totals(False).min() < -1 < 0 <= totals(True).min() < totals(True).max() < 2
    assert totals(False).max() > 2


@pytest.mark.parametrize("name", ["taylor", "explicit", "explicit+implicit", "weighted_l2"])
def test_training_does_not_collapse_under_strong_dropout(name):
    x, y = load_digits(return_X_y=True)
    options = {"learning_rate": 0.01, "momentum": 0.9, "epochs": 60, "standardize": True}
    regularizer = dropreg.Regularizer(keep=0.3, penalty=name)
    model = dropreg.SoftmaxRegression(10)
    fitted = dropreg.fit(KEY, model, x[::2], y[::2], regularizer=regularizer, **options)
    assert (fitted.predict(x[1::2]) == y[1::2]).mean() > 0.88


@pytest.mark.parametrize("name", ["explicit", "matched_l2", "weighted_l2"])
def test_a_regularizer_takes_the_step_of_the_public_term(name):
    """With one output, a probe has no noise."""
    y, model = (Y > 0).astype("f"), dropreg.MLP((6, 5), 1)
    regularizer = dropreg.Regularizer(keep=0.7, penalty=name)
    fitted = dropreg.fit(KEY, model, X, y, epochs=3)
    start, step = dropreg.make_step(model, regularizer=regularizer, learning_rate=1.0)
    stepped = step(KEY, start(fitted.variables), X, y)[0].variables

    def loss(variables):
        clean = optax.sigmoid_binary_cross_entropy(model.apply(variables, X)[:, 0], y).mean()
        if name == "explicit":
            moved = dataclasses.replace(fitted, variables=variables)
            return clean + substitutes.explicit(KEY, moved, X, y, keep=0.7)
        found = substitutes.l2_strengths(fitted, X, y, keep=0.7, weighted=name == "weighted_l2")
        return clean + substitutes.l2(found, variables)

    expected = jax.tree.map(jnp.subtract, fitted.variables, jax.grad(loss)(fitted.variables))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), stepped, expected)
