"""Matching L2 inside a transformer, and the methods for large models, on one that is small."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dropreg
from dropreg import penalty
from dropreg.models import masked

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
WIDTH, WORDS, LENGTH = 6, 20, 4
SHAPES = {
    "words": (WORDS, WIDTH),
    "qkv": (WIDTH, 3 * WIDTH),
    "out": (WIDTH, WIDTH),
    "gain": (WIDTH,),
    "head": (WIDTH, WORDS),
}
WEIGHTS = {name: RNG.normal(size=shape).astype("f") / 1.5 for name, shape in SHAPES.items()}
KEEP = {"embedded": 0.9, "attention": 0.8, "branch": 0.7, "normed": 0.85, "bent": 0.75, "last": 0.6}
X, Y = RNG.integers(WORDS, size=(2, 3, LENGTH))
SHARES = RNG.uniform(size=Y.shape)


def transformer(weights, tokens, drop, tap=lambda name, value: value):
    h = tap("embedded", drop("embedded", weights["words"][tokens]))
    q, k, v = jnp.split(tap("inputs", jnp.tanh(h)) @ weights["qkv"], 3, -1)
    attention = drop("attention", tap("chances", jax.nn.softmax(q @ k.mT / 3)))
    mixed = tap("attention", attention @ v)
    h += tap("branch", drop("branch", mixed @ weights["out"] + 0.1))
    normed = tap("standard", jax.nn.standardize(h))
    h = tap("normed", drop("normed", normed * weights["gain"][None, None] + 0.1))
    h += drop("bent", jnp.tanh(h))
    return tap("last", drop("last", tap("features", jnp.tanh(h))) @ weights["head"])


def under_dropout(weights, tokens, key, keep=KEEP):
    def drop(name, h):
        with jax.named_scope(name):
            own = jax.random.fold_in(key, list(KEEP).index(name))
            return jnp.where(jax.random.bernoulli(own, keep[name], h.shape), h / keep[name], 0)

    return transformer(weights, tokens, drop)


def loss(z):
    terms = -jnp.take_along_axis(jax.nn.log_softmax(z), Y[..., None], -1)[..., 0]
    return (terms * SHARES.astype("f")).sum() / np.float32(SHARES.sum())


def net_of(**options):
    return dropreg.from_flax(under_dropout, WEIGHTS, **{"loss": "cross_entropy"} | options)


@pytest.fixture
def large(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(masked, "LARGE", 1)
    yield
    jax.clear_caches()


@pytest.fixture(scope="module")
def exact():
    return dropreg.by_layer(KEY, net_of(), X, Y, weights=SHARES, num_samples=16384)


@pytest.mark.slow
def test_each_site_is_matched_as_the_theory_says(exact):
    seen = {}
    z = transformer(WEIGHTS, X, lambda _, h: h, lambda name, value: seen.setdefault(name, value))
    hessian = np.asarray(jax.hessian(loss)(z)).reshape(z.size, z.size)

    def curvature(at):
        def logits(shift):
            tap = lambda name, value: value + shift if name == at else value  # noqa: E731
            return transformer(WEIGHTS, X, lambda _, h: h, tap).ravel()

        slopes = np.asarray(jax.jacfwd(logits)(0 * seen[at])).reshape(z.size, -1)
        return (slopes * (hessian @ slopes)).sum(0).reshape(seen[at].shape)

    def energy(name):
        return (np.asarray(seen[name]) ** 2).sum(-1, keepdims=True)

    # By site: its weights, and the mean square of the dropped units if each weight's were 1.
    expected = {
        "embedded": ("embedding", WEIGHTS["words"], 1),
        "attention": (
            "values",
            WEIGHTS["qkv"][:, -WIDTH:],
            seen["chances"] ** 2 @ energy("inputs"),
        ),
        "branch": ("writer", WEIGHTS["out"], energy("attention")),
        "normed": ("gain", WEIGHTS["gain"], seen["standard"] ** 2),
        "last": ("reader", WEIGHTS["head"], energy("features")),
    }
    for name, (match, kernel, squares) in expected.items():
        strength = (1 / KEEP[name] - 1) / 2 * float((curvature(name) * squares).sum()) / kernel.size
        row = exact.sites[name]
        assert exact.places[name].match == match
        assert (row.strength, row.l2) == pytest.approx(
            (strength, strength * (kernel**2).sum()), 1e-3
        )
    assert np.isnan(exact.sites["bent"].strength)
    assert "none: no kernel reads" in repr(exact)
    norm = sum((kernel**2).sum() for _, kernel, _ in expected.values())
    assert exact.total.strength == pytest.approx(exact.total.l2 / norm, rel=1e-4)


def test_a_match_is_the_second_order_penalty_averaged_over_the_weights_signs():
    """Under squared loss, and with linear layers, the Hessian does not depend on those signs."""
    rng = np.random.default_rng(0)
    x, ends = rng.normal(size=(5, 3, 2)).astype("f"), rng.normal(size=(3, 3)).astype("f")

    def writer(kernel, x, key):
        h = 2 * (x @ kernel)
        return (jnp.where(jax.random.bernoulli(key, 0.7, h.shape), h, 0) + x).mT @ ends

    signs = 2.0 * np.array(list(np.ndindex(2, 2, 2, 2)), "f").reshape(-1, 2, 2) - 1
    nets = [dropreg.from_flax(writer, 1.5 * each, loss="squared") for each in signs]
    y = np.zeros((5, 2, 3))
    mean = np.mean([penalty.exact(net, x, y) for net in nets])
    gap = dropreg.l2_gap(nets[0], x, y)
    assert gap.l2 == pytest.approx(mean, rel=1e-5)
    assert gap.l2 != pytest.approx(float(gap.penalty), rel=0.01)


@pytest.mark.parametrize("pooled", [False, True])
def test_a_broadcast_mask_and_a_pooled_site_are_matched(pooled):
    dropout = nn.Dropout(0.2, broadcast_dims=(1,), deterministic=False)
    after = (lambda h: h.mean(1)) if pooled else lambda h: nn.tanh(h)[:, 0]
    model = nn.Sequential([nn.Embed(WORDS, 4), dropout, after, nn.Dense(2)])
    variables = model.init({"params": KEY, "dropout": KEY}, X)
    net = dropreg.from_flax(model, variables, loss="squared")
    table = dropreg.by_layer(KEY, net, X, np.zeros((3, 2)))
    words, kernel = (np.asarray(leaf) for leaf in jax.tree.leaves(variables) if leaf.ndim == 2)
    if pooled:
        strength = 0.25 * (words[X] ** 2).sum((1, 2)).mean() / LENGTH**2 / 4
    else:
        slopes = (1 - np.tanh(words[X[:, 0]]) ** 2) ** 2
        strength = 0.25 * (slopes @ (kernel**2).sum(1)).mean() / words.size
    assert table.places["layers_1"].match == ("reader" if pooled else "embedding")
    assert table.total.strength == pytest.approx(strength, rel=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("large")
def test_a_confident_examples_rare_masks_are_found_at_each_site():
    rng = np.random.default_rng(0)
    first, second = 1.3 * np.abs(rng.normal(size=(2, 12))).astype("f")

    def model(x, key):
        masks = [jax.random.bernoulli(own, 0.9, x.shape) for own in jax.random.split(key)]
        return (jnp.where(masks[0], x, 0) @ first + jnp.where(masks[1], x, 0) @ second) / 0.9 - 14

    x, y, net = (
        np.ones((1, 12), "f"),
        np.ones(1, int),
        dropreg.from_flax(model, loss="cross_entropy"),
    )
    truths = [penalty.exact(net, x, y, keep={f"dropout#{off}": 1}) for off in (2, 1)]
    tables = [
        dropreg.by_layer(key, net, x, y, num_samples=1024) for key in jax.random.split(KEY, 50)
    ]
    rows = np.array([[row[:2] for row in table.sites.values()] for table in tables])
    assert (np.abs(rows[..., 0] - np.array(truths)) < 1.96 * rows[..., 1]).mean(0).min() >= 0.8


def test_groups_and_the_frame(exact):
    frame, kinds = exact.to_frame(), exact.group("kind")
    assert list(frame.kind) == [
        "embedding",
        "attention",
        "residual",
        "hidden",
        "residual",
        "hidden",
    ]
    sums = frame.groupby("kind", sort=False)[["penalty", "second_order", "l2"]].sum()
    np.testing.assert_allclose(kinds.to_frame()[sums.columns], sums)
    assert kinds.interaction == pytest.approx(exact.interaction)
    assert kinds.sites["residual"].strength == pytest.approx(exact.sites["branch"].strength)
    assert exact.group(lambda _: "one").sites["one"].strength == pytest.approx(exact.total.strength)
    assert len(kinds.figure().axes[0].patches) == 6
    with pytest.raises(ValueError, match="unknown grouping 'layer'"):
        exact.group("layer")


@pytest.mark.slow
@pytest.mark.usefixtures("large")
def test_a_large_models_table_is_unbiased_with_honest_error_bars(exact, capsys):
    def plain(keep):
        losses = jax.vmap(lambda key: loss(under_dropout(WEIGHTS, X, key, keep)))
        losses = jax.jit(losses)(jax.random.split(KEY, 40_000))
        return losses.mean() - loss(transformer(WEIGHTS, X, lambda _, h: h)), losses.std() / 200

    truth, error = plain(dict.fromkeys(KEEP, 1.0) | {"attention": KEEP["attention"]})
    row = exact.sites["attention"]
    assert abs(row.penalty - truth) < 4 * np.hypot(row.stderr, error)

    def numbers(table):
        return np.array([*table.sites.values(), table.total])

    net, options = net_of(), {"weights": SHARES, "num_samples": 512}
    keys, truth = jax.random.split(KEY, 40), numbers(exact)
    tables = np.array([numbers(dropreg.by_layer(key, net, X, Y, **options)) for key in keys])
    for value, stderr in (0, 1), (2, 5), (4, 6):
        errors = tables[..., value] - truth[:, value]
        own = np.hypot(tables[..., stderr], truth[:, stderr])
        assert (np.abs(errors) <= 1.96 * own).mean() > 0.9 > (np.abs(errors) <= own).mean()
        bias = np.hypot(errors.std(0) / len(keys) ** 0.5, truth[:, stderr])
        assert (np.abs(errors.mean(0)) <= 4 * bias).all()
    table = dropreg.by_layer(KEY, net, X, Y, **options, progress=True)
    assert repr(table).split("\n")[0].count("±") == 3
    assert "compiling" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"loss": "squared", "activation": "softmax"}],
    ids=["cross-entropy", "an indefinite Hessian"],
)
def test_probes_that_serve_all_sites(options, request):
    net, weights = net_of(**options), {"weights": SHARES}
    truths = penalty.taylor_by_site(net, X, Y, **weights)
    total = sum(float(each.mean) for each in truths.values())
    size = max(abs(each.mean) for each in truths.values())
    request.getfixturevalue("large")
    found = penalty.taylor_by_site(net, X, Y, **weights, key=KEY, num_probes=4000)
    for name, truth in truths.items():
        assert abs(found[name].mean - truth.mean) < 4 * found[name].stderr < 0.2 * size
    found = penalty.taylor(net, X, Y, **weights, key=KEY, num_probes=4000)
    assert abs(found.mean - total) < 4 * found.stderr < 0.2 * size


def test_what_would_take_hours_is_refused_before_anything_runs(compilations):
    def model(kernel, x, key):
        h = jnp.tanh(jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0))
        return h @ kernel

    x, y = np.ones((1, 128, 64), "f"), np.zeros((1, 128), int)
    net = dropreg.from_flax(model, np.ones((64, 50_000), "f"), loss="cross_entropy")
    with pytest.raises(ValueError, match="pass key="):
        penalty.taylor(net, x, y)
    with pytest.raises(ValueError, match="pass key="):
        dropreg.l2_gap(net, x, y)
    assert not compilations


@pytest.mark.slow
def test_the_inference_gaps_second_order_term_is_probed_if_it_must_be(monkeypatch):
    truth = dropreg.inference_gap(net_of(), X, key=KEY, num_samples=4096).taylor
    monkeypatch.setattr("dropreg.routes.second_order._MOST_WORK", 0)
    found = dropreg.inference_gap(net_of(), X, key=KEY, num_samples=4097)
    assert np.mean(np.abs(found.taylor - truth) < 1.96 * found.taylor_stderr) > 0.85
    assert np.corrcoef(found.taylor.ravel(), truth.ravel())[0, 1] > 0.5
