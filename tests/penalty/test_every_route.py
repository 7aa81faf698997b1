"""Every entry point against every kind of model, with seeded options, beside a NumPy oracle."""

import dataclasses
import itertools
from functools import cache

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest

import dropreg
from dropreg import penalty

KEY = jax.random.key(0)
ROWS = 4


@dataclasses.dataclass
class Subject:
    """A model, and its logits in NumPy: from (samples, units) to (samples, n, ..., k)."""

    model: object
    x: np.ndarray
    logits: object
    sites: dict
    kind: tuple
    linear: bool

    @property
    def units(self):
        return sum(np.prod(shape) for shape in self.sites.values())

    @property
    def shape(self):
        return self.logits(np.ones((1, self.units))).shape[1:]


def drop(name, key, h):
    with jax.named_scope(name):
        return jnp.where(jax.random.bernoulli(key, 0.8, h.shape), h / 0.8, 0)


def head(kind, outputs):
    model, x, _ = oracles.random_case(kind, rows=ROWS, width=4, outputs=outputs, scale=1.5)
    logits = lambda xi: (xi[:, None] * x) @ model.kernel + model.bias  # noqa: E731
    return Subject(model, x, logits, {"input": (4,)}, kind, True)


def network():
    rng = np.random.default_rng(1)
    first, second, x = rng.normal(size=(2, 2)), rng.normal(size=(2, 3)), rng.normal(size=(ROWS, 2))

    def function(x, key):
        early, late = jax.random.split(key)
        return drop("late", late, jnp.tanh(drop("early", early, x) @ first)) @ second

    def logits(xi):
        return (np.tanh((xi[:, None, :2] * x) @ first) * xi[:, None, 2:]) @ second

    net = dropreg.from_flax(function, loss="cross_entropy")
    return Subject(net, x, logits, {"early": (2,), "late": (2,)}, SOFTMAX, False)


def tagger(linear):
    """Two positions, which see each other after dropout unless it is `linear`."""
    rng = np.random.default_rng(2)
    kernel, x = rng.normal(size=(2, 3)), rng.normal(size=(ROWS, 2, 2))

    def last(h, xp):
        return (h if linear else xp.tanh(h + h[..., ::-1, :] / 2)) @ kernel

    net = dropreg.from_flax(lambda x, key: last(drop("tokens", key, x), jnp), loss="cross_entropy")
    logits = lambda xi: last(xi.reshape(-1, 1, 2, 2) * x, np)  # noqa: E731
    return Subject(net, x, logits, {"tokens": (2, 2)}, SOFTMAX, linear)


def fitted(hidden):
    rng = np.random.default_rng(3)
    x, y = rng.normal(3, 2, size=(30, 4)), np.arange(30) % 3
    model = dropreg.MLP(hidden, 3) if hidden else dropreg.SoftmaxRegression(3)
    regularizer = dropreg.Regularizer(keep=0.8)
    found = dropreg.fit(KEY, model, x, y, regularizer=regularizer, standardize=True, epochs=2)
    params, scaled = found.variables["params"], ((x - x.mean(0)) / x.std(0))[:ROWS]

    def logits(xi):
        h = scaled if hidden else xi[:, None] * scaled
        for index, part in enumerate(np.split(xi[:, None], len(hidden), -1) if hidden else ()):
            layer = params[f"hidden_{index}"]
            h = part * np.maximum(h @ layer["kernel"] + layer["bias"], 0)
        return h @ params["output"]["kernel"] + params["output"]["bias"]

    sites = {f"hidden_{index}": (width,) for index, width in enumerate(hidden)} or {"input": (4,)}
    return Subject(found, x[:ROWS], logits, sites, SOFTMAX, len(sites) == 1)


SOFTMAX = "softmax", "cross_entropy"
SUBJECTS = {
    "sigmoid head": lambda: head(("sigmoid", "cross_entropy"), 1),
    "softmax head": lambda: head(SOFTMAX, 3),
    "tanh head": lambda: head(("tanh", "squared"), 2),
    "network": network,
    "per-token layer": lambda: tagger(True),
    "sequence model": lambda: tagger(False),
    "fitted layer": lambda: fitted(()),
    "fitted network": lambda: fitted((2, 2)),
}


@cache
def subject_named(name):
    return SUBJECTS[name]()


class Draw:
    """Seeded options for a subject, and the truth under them."""

    def __init__(self, name, noise):
        self.subject = subject = subject_named(name)
        rng = np.random.default_rng([list(SUBJECTS).index(name), noise == "gaussian"])
        keeps = {site: rng.uniform(0.85, 0.98, shape) for site, shape in subject.sites.items()}
        self.keep = np.concatenate([each.ravel() for each in keeps.values()])
        self.clean = subject.logits(np.ones((1, subject.units)))[0]
        *entries, outputs = self.clean.shape
        if subject.kind[1] == "squared":
            self.y = self.dense = rng.normal(size=self.clean.shape)
            counted = np.ones(entries)
        else:
            self.y = rng.integers(max(outputs, 2), size=entries)
            self.dense = np.eye(max(outputs, 2))[self.y][..., -outputs:]
            self.y.flat[rng.integers(self.y.size)] = -100
            counted = self.y != -100
        self.weights = rng.uniform(size=entries if noise == "bernoulli" else ROWS)
        shares = (self.weights.T * counted.T).T
        total = shares if self.weights.ndim > 1 else shares.reshape(ROWS, -1).max(1)
        self.shares = shares / total.sum()
        keep = keeps if len(keeps) > 1 else keeps.popitem()[1]
        self.arguments = subject.model, subject.x, self.y
        self.noise = {"keep": keep, "noise": noise}
        self.options = self.noise | {"weights": self.weights}

    def rule(self, keep):
        """Multipliers and their probabilities."""
        if self.noise["noise"] == "bernoulli":
            masks = np.array(list(itertools.product([0, 1], repeat=len(keep))))
            return masks / keep, np.where(masks, keep, 1 - keep).prod(1)
        nodes, mass = np.polynomial.hermite_e.hermegauss(14)
        places = np.array(list(itertools.product(range(14), repeat=len(keep))))
        return 1 + nodes[places] * np.sqrt((1 - keep) / keep), (mass / mass.sum())[places].prod(1)

    def loss(self, xi):
        objective = dropreg.Head(None, None, *self.subject.kind)
        losses = oracles.loss(objective, self.subject.logits(xi), self.dense)
        return np.tensordot(losses, self.shares, self.shares.ndim)

    def outputs(self, xi):
        return oracles.PHI[self.subject.kind[0]](self.subject.logits(xi))

    def change(self, function, keep=None):
        xi, mass = self.rule(self.keep if keep is None else keep)
        return np.tensordot(mass, function(xi), 1) - function(np.ones_like(xi[:1]))[0]

    def second_order(self, function):
        """For each unit."""
        steps = 1e-4 * np.eye(len(self.keep))
        bends = (function(1 + steps) + function(1 - steps) - 2 * function(1 + 0 * steps)) / 1e-8
        return (bends.T * (1 - self.keep) / self.keep / 2).T

    def pooled(self, values):
        return np.tensordot(self.weights / self.weights.sum(), values, self.weights.ndim)


def near(found, stderr, truth):
    np.testing.assert_array_less(abs(found - truth), 4.5 * stderr + 1e-3 * abs(truth) + 1e-12)
    assert np.sum(stderr) < 0.25 * np.sum(abs(truth))


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("noise", ["bernoulli", "gaussian"])
@pytest.mark.parametrize("name", SUBJECTS)
def test_every_entry_point_takes_every_model_and_option(name, noise):
    draw = Draw(name, noise)
    subject, arguments, options = draw.subject, draw.arguments, draw.options
    truth, by_unit = draw.change(draw.loss), draw.second_order(draw.loss)
    sampling = {"num_samples": 2**16}

    if noise == "bernoulli" or subject.kind != SOFTMAX:
        assert penalty.exact(*arguments, **options) == pytest.approx(truth, rel=1e-6)
    else:
        with pytest.raises(ValueError, match="Gaussian noise cannot be enumerated"):
            penalty.exact(*arguments, **options)
    near(*penalty.monte_carlo(KEY, *arguments, **options, **sampling)[:2], truth)
    # The table holds the penalty, by the choice of method, and the second-order terms.
    table = dropreg.by_layer(KEY, *arguments, **options, **sampling)
    near(table.total.penalty, table.total.stderr, truth)
    assert list(table.sites) == list(subject.sites)

    # The two kinds of noise differ in nothing below but the fourth cumulant.
    if subject.linear:
        lower, upper = penalty.bounds(*arguments, **options)
        assert lower <= truth <= upper < lower + 50 * abs(truth)
    else:
        for route in penalty.bounds, penalty.published_eq19:
            with pytest.raises(ValueError, match="linear in the mask"):
                route(*arguments, **options)
    if noise == "gaussian":
        # A network's moments are propagated rightly only to first order in the noise.
        faint = jax.tree.map(lambda keep: 1 / (1 + 1e-6 * (1 / keep - 1)), options["keep"])
        found = penalty.gaussian(*arguments, **options | {"keep": faint})
        assert found == pytest.approx(1e-6 * by_unit.sum(), rel=0.01)
        if subject.linear:
            assert penalty.gaussian(*arguments, **options) == pytest.approx(truth, rel=0.01)
        found = dropreg.mc_dropout(KEY, *arguments[:2], **draw.noise, **sampling)
        mean = draw.change(draw.outputs) + oracles.PHI[subject.kind[0]](draw.clean)
        near(found.mean, np.sqrt(found.variance / 2**16), mean)
        gap = dropreg.inference_gap(*arguments[:2], key=KEY, **options, **sampling)
        near(gap.gap, gap.stderr, draw.pooled(draw.change(draw.outputs)))
        return

    assert penalty.taylor(*arguments, **options) == pytest.approx(by_unit.sum(), rel=1e-4)
    terms = penalty.taylor_by_site(*arguments, **options, key=KEY, num_probes=2000)
    for term, expected in zip(terms.values(), np.split(by_unit, len(terms)), strict=True):
        near(term.mean, term.stderr, expected.sum())
    split = dropreg.l2_gap(*arguments, **options)
    assert (split.penalty, split.l2) == pytest.approx((truth, table.total.l2), rel=1e-6)
    gap, bends = dropreg.inference_gap(*arguments[:2], **options), draw.second_order(draw.outputs)
    np.testing.assert_allclose(gap.gap, draw.pooled(draw.change(draw.outputs)), atol=1e-9)
    np.testing.assert_allclose(gap.taylor, draw.pooled(bends.sum(0)), atol=1e-6)
    assert ((gap.lower <= gap.gap) & (gap.gap <= gap.upper)).all()
    if subject.linear:
        expected = (draw.shares * (bends.sum(0) ** 2).sum(-1)).sum()
        assert penalty.published_eq19(*arguments, **options) == pytest.approx(expected, rel=1e-3)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["softmax head", "sequence model"])
def test_shared_and_given_masks_and_the_clean_loss(name):
    draw = Draw(name, "bernoulli")
    (site,) = draw.subject.sites
    shared = penalty.monte_carlo(
        KEY, *draw.arguments, **draw.options, masks="shared", num_samples=2**14
    )
    near(*shared[:2], draw.change(draw.loss))
    kept, clean = np.random.default_rng(0).random((5, 4)) < 0.7, draw.loss(np.ones((1, 4)))[0]
    masks = {site: kept.reshape(5, *draw.subject.sites[site])}
    given = penalty.monte_carlo(KEY, *draw.arguments, **draw.options, masks=masks)
    assert given.mean == pytest.approx(draw.loss(kept / draw.keep).mean() - clean)
    model, x, y = draw.arguments
    assert model.clean_loss(x, y, weights=draw.weights) == pytest.approx(clean)


def test_the_oracle_sees_weights_ignored_labels_and_each_units_keep():
    draw = Draw("sequence model", "bernoulli")
    truth = draw.change(draw.loss)
    assert draw.change(draw.loss, draw.keep[::-1]) != pytest.approx(truth, rel=0.01)
    for shares in draw.weights, 1.0 * (draw.y >= 0):
        draw.shares = shares / shares.sum()
        assert draw.change(draw.loss) != pytest.approx(truth, rel=0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_padding_changes_neither_the_penalty_nor_its_l2_match():
    layers = [nn.Dropout(0.2, deterministic=True), nn.Dense(4), nn.tanh, nn.Dense(3)]
    rng, model = np.random.default_rng(0), nn.Sequential(layers)
    x, y = rng.normal(size=(3, 3, 2)), rng.integers(3, size=(3, 3))
    x[:, 2] *= 50
    variables = jax.tree.map(np.float64, model.init(KEY, x.astype("f")))
    net = dropreg.from_flax(model, variables, loss="cross_entropy")
    real = np.broadcast_to([True, True, False], y.shape)
    short = np.array(dropreg.l2_gap(net, x[:, :2], y[:, :2]))
    np.testing.assert_allclose(dropreg.l2_gap(net, x, np.where(real, y, -100)), short)
    np.testing.assert_allclose(dropreg.l2_gap(net, x, y, weights=real), short / 2)
    np.testing.assert_allclose(dropreg.l2_gap(net, x, y, weights=real + 1e-12), short / 2, 1e-6)


def test_a_deep_linear_network_takes_weights_and_a_keep_for_each_unit():
    rng = np.random.default_rng(0)
    first, second, x = (rng.normal(size=shape).astype("f") for shape in [(2, 2), (2, 3), (4, 2, 2)])

    def function(x, key):
        early, late = jax.random.split(key)
        return drop("late", late, drop("early", early, x) @ first) @ second

    keep, weights = rng.uniform(0.3, 0.9, (2, 2)), rng.uniform(size=(4, 2))
    masks = np.array(list(itertools.product([0, 1], repeat=8))).reshape(-1, 2, 1, 2, 2)
    chance = np.where(masks, keep[:, None, None], 1 - keep[:, None, None]).prod((1, 2, 3, 4))
    z = ((masks[:, 0] / keep[0] * x) @ first * masks[:, 1] / keep[1]) @ second
    variances = np.tensordot(chance, ((z - x @ first @ second) ** 2).sum(-1), 1)
    net, options = dropreg.from_flax(function, loss="squared"), {"weights": weights}
    for noise in "bernoulli", "gaussian":
        options |= {"keep": {"early": keep[0], "late": keep[1]}, "noise": noise}
        found = penalty.exact(net, x, np.zeros((4, 2, 3)), **options)
        assert found == pytest.approx(np.average(variances, weights=weights), rel=1e-5)
    with pytest.raises(ValueError, match="mapping from sites"):
        penalty.exact(net, x, np.zeros((4, 2, 3)), keep=keep[0])


def test_traced_weights_and_ignored_labels():
    head, x, y = oracles.random_case(SOFTMAX)
    labels, job = y.argmax(1), jax.jit(lambda y, w: penalty.exact(head, x, y, keep=0.7, weights=w))
    expected = oracles.penalty(head, x[[0, 2, 2, 3]], y[[0, 2, 2, 3]], 0.7)
    found = job(np.where(np.arange(5) == 1, -100, labels), np.array([1, 5, 2, 1, 0]))
    assert found == pytest.approx(expected, rel=1e-5)
    assert np.isnan([job(labels, weights) for weights in (np.zeros(5), np.arange(-1.0, 4))]).all()
