"""Every way to write dropout, against the model's own sampling."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import random

import dropreg
from dropreg import penalty

KEY, RNG = random.key(0), np.random.default_rng(0)
X, Y = RNG.normal(size=(3, 5)).astype("f"), np.array([0, 2, 1])
W = {name: RNG.normal(size=shape).astype("f") for name, shape in [("a", (5, 5)), ("b", (5, 3))]}
FLOOR = -1.7580993408473766


def mask(key, h, chance, **options):
    return random.bernoulli(key, chance, h.shape, **options).astype(h.dtype)


def uniform(key, h):
    return random.uniform(key, h.shape)


def gains(keep):
    scale = (keep + FLOOR**2 * keep * (1 - keep)) ** -0.5
    return scale, -scale * FLOOR * (1 - keep)


def alpha_by_selection(h, key, keep):
    scale, shift = gains(keep)
    return scale * jnp.where(uniform(key, h) >= 1 - keep, h, FLOOR) + shift


def alpha_by_arithmetic(h, key, keep):
    (scale, shift), kept = gains(keep), mask(key, h, keep)
    return (h * kept + FLOOR * (1 - kept)) * scale + shift


def branch(h):
    return jnp.tanh(h @ W["a"])


def by_row(key, h, keep):
    return random.bernoulli(key, keep, (len(h), 1))


def mixing(h, key, keep):
    skips = by_row(key, h, 1 - keep).astype(h.dtype)
    return skips * h + (1 - skips) * (h + branch(h))


def deviation(keep):
    return ((1 - keep) / keep) ** 0.5


UNITS = {
    "uniform": lambda h, k, p: h * (uniform(k, h) < p).astype("f") / p,
    "above the rate": lambda h, k, p: jnp.where(uniform(k, h) > 1 - p, h / p, 0),
    "floor": lambda h, k, p: h / p * jnp.floor(p + uniform(k, h)),
    "ceil": lambda h, k, p: jnp.ceil(uniform(k, h) - (1 - p)) * h * (1 / p),
    "complement": lambda h, k, p: h * ((1 - mask(k, h, 1 - p)) / p),
    "marks the dropped": lambda h, k, p: jnp.where(random.bernoulli(k, 1 - p, h.shape), 0, h / p),
    "negated": lambda h, k, p: jnp.where(~random.bernoulli(k, 1 - p, h.shape), h, 0) / p,
    "subtracted": lambda h, k, p: (h - h * mask(k, h, 1 - p)) / p,
    "precise": lambda h, k, p: h * mask(k, h, p, mode="high") / p,
    "in a cond": lambda h, k, p: jax.lax.cond(
        jnp.isfinite(h).all(), lambda: h * mask(k, h, p) / p, lambda: h
    ),
}
OTHERS = {
    "gaussian": lambda h, k, p: h * (1 + deviation(p) * random.normal(k, h.shape)),
    "gaussian sum": lambda h, k, p: h + deviation(p) * h * random.normal(k, h.shape),
    "alpha": alpha_by_selection,
    "alpha by arithmetic": alpha_by_arithmetic,
}
LAYERS = {
    "stochastic depth": lambda h, k, p: h + by_row(k, h, p).astype("f") * branch(h) / p,
    "inverted choice": lambda h, k, p: jnp.where(by_row(k, h, p), h + branch(h) / p, h),
    "layer drop": lambda h, k, p: jnp.where(by_row(k, h, p), h + branch(h), h),
    "layer drop, mixed": mixing,
    "layer drop in a cond": lambda h, k, p: jax.lax.cond(
        random.uniform(k) < 1 - p, lambda h: h, lambda h: h + branch(h), h
    ),
}


def model(spelling, keep):
    return lambda w, x, key: spelling(jnp.tanh(x @ w["a"]), key, keep) @ w["b"]


def losses(logits, y=Y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def assert_is_sampled(found, function, variables=W, x=X, y=Y, clean=0.0):
    """The model itself, under 200,000 keys."""
    draw = jax.jit(jax.vmap(lambda key: losses(function(variables, x, key), y)))
    samples = np.asarray(draw(random.split(KEY, 200_000)), float) - clean
    mean, stderr = found[:2] if isinstance(found, tuple) else (found, 0)
    error = np.hypot(stderr, samples.std() / len(samples) ** 0.5)
    assert abs(mean - samples.mean()) < 4 * error < abs(samples.mean()) / 4


def as_net(function, variables=W):
    return dropreg.from_flax(function, variables, loss="cross_entropy")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*UNITS, *OTHERS, *LAYERS])
def test_a_spelling_is_a_site_that_keep_controls(name):
    spelling, hidden = (UNITS | OTHERS | LAYERS)[name], jnp.tanh(X @ W["a"])
    net = as_net(model(spelling, 0.8))
    (site,) = net.sites(X).values()
    assert site.keep == pytest.approx(0.8, rel=1e-6)
    clean = (hidden + branch(hidden) * float(name in LAYERS)) @ W["b"]
    np.testing.assert_allclose(net.logits(X), clean, atol=1e-5)
    for keep in None, 0.6:
        found = dropreg.l2_gap(net, X, Y, keep=keep, key=KEY, num_samples=20_000)
        own = model(spelling, keep or 0.8)
        assert_is_sampled((found.penalty, found.stderr), own, clean=losses(clean))


@pytest.mark.parametrize("name", [name for name in UNITS if name != "in a cond"])
def test_every_spelling_of_a_mask_has_a_heads_formulas(name):
    head = dropreg.Head(W["b"], None, "softmax", "cross_entropy")
    expected = penalty.bounds(head, jnp.tanh(X @ W["a"]), Y, keep=0.8)
    found = penalty.bounds(as_net(model(UNITS[name], 0.8)), X, Y)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_a_uniform_in_half_precision_has_its_rounded_rate():
    def spelling(h, key, keep):
        return jnp.where(random.uniform(key, h.shape, jnp.bfloat16) < keep, h / keep, 0)

    share = (random.uniform(KEY, (10**6,), jnp.bfloat16) < 0.7).mean()
    assert as_net(model(spelling, 0.7)).sites(X)["dropout"].keep == pytest.approx(
        float(share), abs=1.5e-3
    )


KEEPS = np.linspace(0.5, 0.9, 5, dtype="f")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["uniform", "floor", "complement", "gaussian"])
def test_each_unit_may_have_its_own_rate(name):
    function = model((UNITS | OTHERS)[name], KEEPS[None])
    net = as_net(function)
    np.testing.assert_allclose(net.sites(X)["dropout"].keep, KEEPS, rtol=1e-6)
    clean = losses(jnp.tanh(X @ W["a"]) @ W["b"])
    assert_is_sampled(penalty.monte_carlo(KEY, net, X, Y), function, clean=clean)
    expected = penalty.taylor(as_net(model(UNITS["uniform"], 0.8)), X, Y, keep=0.7)
    assert penalty.taylor(net, X, Y, keep=0.7) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.slow
def test_a_learned_rate_has_a_gradient_in_the_formulas_and_none_through_masks():
    def learned(w, x, key):
        return model(UNITS["uniform"], jax.nn.sigmoid(w["odds"]))(w, x, key)

    def value(odds, route=penalty.exact):
        return route(as_net(learned, W | {"odds": odds}), X, Y)

    def fixed(odds):
        return penalty.exact(as_net(model(UNITS["uniform"], 0.5)), X, Y, keep=jax.nn.sigmoid(odds))

    np.testing.assert_allclose(*(jax.value_and_grad(f)(1.0) for f in (value, fixed)), rtol=1e-4)
    with pytest.raises(TypeError, match="gradient in keep"):
        jax.grad(value)(1.0, lambda *case: penalty.monte_carlo(KEY, *case).mean)


@pytest.mark.parametrize("name", ["stochastic depth", "inverted choice", "layer drop in a cond"])
def test_a_scanned_stack_may_drop_its_layers_at_growing_rates(name):
    def stack(w, x, key, keeps=KEEPS[:1:-1]):
        def step(h, given):
            return LAYERS[name](h, *given), None

        return jax.lax.scan(step, x, (random.split(key, 3), keeps))[0] @ w["b"]

    net, clean = as_net(stack), stack(W, X, KEY, np.ones(3, "f"))
    assert [site.keep for site in net.sites(X).values()] == pytest.approx([0.9, 0.8, 0.7])
    np.testing.assert_allclose(net.logits(X), clean, atol=1e-5)
    assert_is_sampled(penalty.exact(net, X, Y), stack, clean=losses(clean))


TOKENS, TABLE = np.array([[3, 1, 4], [2, 5, 0], [4, 4, 2]]), RNG.normal(size=(6, 5)).astype("f")
WORDS = {
    "unknown": lambda ids, k, p: jnp.where(random.bernoulli(k, 1 - p, ids.shape), 1, ids),
    "zeroed": lambda ids, k, p: ids * random.bernoulli(k, p, ids.shape).astype(int),
    "not padding": lambda ids, k, p: jnp.where((uniform(k, ids) > p) & (ids != 0), 1, ids),
}


def reader(spelling, keep):
    def function(w, ids, key):
        first, second, third = random.split(key, 3)
        with jax.named_scope("words"):
            h = jnp.asarray(TABLE)[spelling(ids, first, keep)].mean(1)
        with jax.named_scope("normal"):
            h = OTHERS["gaussian"](h, second, 0.9 if keep < 1 else 1.0)
        with jax.named_scope("alpha"):
            return alpha_by_selection(branch(h), third, 0.95 if keep < 1 else 1.0) @ w["b"]

    return function


@pytest.mark.slow
@pytest.mark.parametrize("name", WORDS)
def test_word_dropout_beside_other_laws(name):
    net, clean = as_net(reader(WORDS[name], 0.7)), losses(reader(WORDS[name], 1.0)(W, TOKENS, KEY))
    assert {n: s.keep for n, s in net.sites(TOKENS).items()} == pytest.approx(
        {"words": 0.7, "normal": 0.9, "alpha": 0.95}
    )
    found = penalty.monte_carlo(KEY, net, TOKENS, Y, num_samples=8192)
    assert_is_sampled(found, reader(WORDS[name], 0.7), x=TOKENS, clean=clean)


@pytest.mark.slow
def test_the_table_and_the_expansion_take_every_kind():
    net = as_net(reader(WORDS["unknown"], 0.7))
    table = dropreg.by_layer(KEY, net, TOKENS, Y, keep=0.99, num_samples=2**15)
    assert [place[1:3] for place in table.places.values()] == [
        ("word", "none"),
        ("embedding", "reader"),
        ("hidden", "reader"),
    ]
    for name, term in penalty.taylor_by_site(net, TOKENS, Y, keep=0.99).items():
        # Alpha dropout's jumps are not small, so its expansion holds only under Gaussian noise.
        if name != "alpha":
            assert term.mean == pytest.approx(table.sites[name].penalty, rel=0.08)
    faint = {"keep": {"words": 1.0, "normal": 1.0, "alpha": 0.998}, "noise": "gaussian"}
    sampled = penalty.monte_carlo(KEY, net, TOKENS, Y, num_samples=2**14, **faint)
    assert penalty.taylor(net, TOKENS, Y, **faint) == pytest.approx(float(sampled.mean), rel=0.03)
    with pytest.raises(ValueError, match=r"'words'.*no gaussian form"):
        penalty.taylor(net, TOKENS, Y, noise="gaussian")


@pytest.mark.slow
@pytest.mark.parametrize("pair", [("softmax", "cross_entropy"), ("tanh", "squared")])
def test_dropconnect_on_a_head_is_the_sum_over_all_masks_of_its_kernel(pair, x64):
    kernel, x, y = W["b"][:3].astype(float) / 2, X[:, :3].astype(float), np.eye(3)
    head = dropreg.Head(kernel, None, *pair)

    def loss(z):
        terms = (np.tanh(z) - y) ** 2 if pair[0] == "tanh" else -y * jax.nn.log_softmax(z)
        return np.sum(terms, -1).mean(-1)

    masks = np.array(list(itertools.product([0, 1], repeat=9))).reshape(-1, 3, 3)
    chances = np.where(masks, 0.8, 0.2).prod((1, 2))
    truth = float(chances @ loss(x @ (masks * kernel / 0.8)) - loss(x @ kernel))
    net = dropreg.from_flax(
        lambda w, x, key: x @ (w * mask(key, w, 0.8) / 0.8),
        kernel,
        activation=pair[0],
        loss=pair[1],
    )
    for each, options in (head, {"keep": 0.8, "noise": "dropconnect"}), (net, {}):
        assert penalty.exact(each, x, y, **options) == pytest.approx(truth, rel=1e-9)
        assert penalty.taylor(each, x, y, **options) == pytest.approx(truth, rel=0.25)
        lower, upper = penalty.bounds(each, x, y, **options)
        assert lower <= truth <= upper
        if pair[0] == "tanh":  # whose outputs are separate, so that dropout is the same
            np.testing.assert_allclose((lower, upper), penalty.bounds(head, x, y, keep=0.8))
        else:
            assert upper < lower + 1
    if pair[0] == "softmax":  # whose outputs are coupled, so that dropout differs
        assert penalty.exact(head, x, y, keep=0.8) != pytest.approx(truth, rel=0.02)


def test_a_heads_formulas_hold_under_its_own_gaussian_noise():
    def function(w, x, key):
        return OTHERS["gaussian"](x, key, 0.8) @ w["b"][:, :1]

    net, y = as_net(function), Y % 2
    spread = np.sqrt(0.25 * X**2 @ W["b"][:, :1] ** 2)
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    z = X @ W["b"][:, :1]
    truth = ((np.logaddexp(0, z + spread * nodes) - np.logaddexp(0, z)) @ weights).mean()
    truth /= weights.sum()
    assert penalty.exact(net, X, y) == pytest.approx(truth, rel=1e-4)
    lower, upper = penalty.bounds(net, X, y)
    assert lower <= truth <= upper


@pytest.mark.parametrize(
    ("noise", "name"),
    [
        (lambda h, k: h * random.poisson(k, 1.0, h.shape).astype("f"), "poisson"),
        (lambda h, k: h * random.gamma(k, 1.0, h.shape), "gamma"),
        (lambda h, k: h * (1 + random.truncated_normal(k, -1, 1, h.shape)), "truncated_normal"),
        (lambda h, k: h * random.uniform(k, h.shape, minval=0.5, maxval=1.5), "uniform"),
        (lambda h, k: h * random.normal(k, h.shape), "normal"),
        (lambda h, k: h * jnp.exp(random.normal(k, h.shape)), "normal"),
        (lambda h, k: random.permutation(k, h, 1), "random_bits"),
        (lambda h, k: h * random.key_data(k)[0].astype("f"), "random_unwrap"),
        (lambda h, k: h * mask(k, h, 0.8).mean(), "goes into reduce_sum"),
        (lambda h, k: jnp.where(random.bernoulli(k, 0.8, h.shape), h, -3), "goes into"),
    ],
)
def test_other_randomness_is_refused_by_name(noise, name):
    def function(w, x, key):
        with jax.named_scope("odd"):
            return noise(x, key) @ w["b"]

    with pytest.raises(ValueError, match=f"'odd'.*{name}"):
        as_net(function).sites(X)
