"""Scans stay loops. Each model is checked against itself written out step by step in Python."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dropreg
from dropreg import penalty

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, Y = RNG.normal(size=(4, 3, 2)), RNG.integers(2, size=4)
WEIGHTS = RNG.normal(size=(3, 2, 2)), RNG.normal(size=(2, 2)), RNG.normal(size=(2, 2))


def python_scan(step, state, xs, reverse=False):
    outputs = {}
    for index in range(len(jax.tree.leaves(xs)[0]))[:: -1 if reverse else 1]:
        state, outputs[index] = step(state, jax.tree.map(lambda x, at=index: x[at], xs))
    return state, jax.tree.map(lambda *ys: jnp.stack(ys), *(outputs[at] for at in sorted(outputs)))


def drop(name, key, h, keep=0.7):
    with jax.named_scope(name):
        return jnp.where(jax.random.bernoulli(key, keep, h.shape), h / keep, 0)


def stack(scan, weights, x, key, phi=jnp.tanh):
    def layer(h, own):
        return drop("layer", own[1], phi(h @ own[0])), None

    return scan(layer, x[:, 0], (weights[0], jax.random.split(key, 3)))[0] @ weights[1]


def residual(scan, weights, x, key):
    def layer(state, kernel):
        h, key = state
        key, own = jax.random.split(key)
        return (h + drop("branch", own, jax.nn.relu(h) @ kernel), key), None

    return scan(layer, (x[:, 0], key), weights[0])[0][0] @ weights[1]


def backwards(scan, weights, x, key):
    """Two masks of one name at each step, and a third that all steps share."""

    def step(state, inputs):
        (h, shared), (x, own) = state, inputs
        first, second = jax.random.split(own)
        h = jnp.tanh(drop("in", first, x) @ weights[1] + drop("tied", shared, h) @ weights[2])
        return (h, shared), drop("in", second, h[:, :1], 0.9)

    shared, key = jax.random.split(key)
    steps = x.swapaxes(0, 1), jax.random.split(key, 3)
    return scan(step, (x[:, 0], shared), steps, reverse=True)[1][..., 0].T @ weights[0][:, 0]


def nested(scan, weights, x, key):
    def outer(h, own):
        def inner(h, index):
            return drop("deep", jax.random.fold_in(own[1], index), jax.nn.relu(h @ own[0]) + h), h

        h, seen = scan(inner, h, jnp.arange(2))
        return h + seen.mean(0), None

    return scan(outer, x[:, 0], (weights[0][:2], jax.random.split(key, 2)))[0] @ weights[1]


def before(scan, weights, x, key):
    def step(h, x):
        return jnp.tanh(x @ weights[1] + h @ weights[2]), None

    return scan(step, x[:, 0] * 0, drop("inputs", key, x).swapaxes(0, 1))[0]


def both(model, loss="cross_entropy"):
    functions = (partial(model, scan) for scan in (jax.lax.scan, python_scan))
    return [dropreg.from_flax(function, WEIGHTS, loss=loss) for function in functions]


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("model", [stack, residual, backwards, nested, before])
def test_a_scan_is_measured_as_its_steps_are(model):
    rolled, written = nets = both(model)
    sites, rng = written.sites(X), np.random.default_rng(0)
    assert rolled.sites(X) == sites
    keep = {name: rng.uniform(0.5, 0.9, sites[name].shape) for name in sorted(sites)[:2]}
    masks = {name: rng.random((4, *sites[name].shape)) < 0.7 for name in list(sites)[::2]}

    def numbers(net):
        terms = penalty.taylor_by_site(net, X, Y, keep=keep)
        table = dropreg.by_layer(KEY, net, X, Y, keep=keep)
        rows = [table.total, *(table.sites[name] for name in sites)]
        return net.logits(X, masks, keep=keep), [terms[name].mean for name in sites], rows

    for found, expected in zip(*map(numbers, nets), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-12)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_formulas_that_go_layer_by_layer_and_gradients():
    linear, y = both(partial(stack, phi=jnp.negative), "squared"), np.eye(2)[Y]
    keep = {"layer#2": 0.4}
    found, expected = (
        float(penalty.exact(net, X, y, keep=keep, noise="gaussian")) for net in linear
    )
    assert found == pytest.approx(expected, rel=1e-10)
    for model in residual, nested:
        found, expected = (float(penalty.gaussian(net, X, Y, num_points=64)) for net in both(model))
        assert found == pytest.approx(expected, rel=1e-6)
    found, expected = (jax.grad(penalty.exact)(net, X, Y).variables for net in both(residual))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-12), found, expected)


class Cell(nn.Module):
    @nn.compact
    def __call__(self, state, x):
        return nn.LSTMCell(8)(state, nn.Dropout(0.2, deterministic=False)(x))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        streams = {"params": False, "dropout": True}
        scan = nn.scan(Cell, variable_broadcast="params", split_rngs=streams, in_axes=1)
        (_, last), _ = scan()((jnp.zeros((len(x), 8)),) * 2, x)
        return 5 * nn.Dense(2)(last)


@pytest.mark.slow
def test_a_long_scan_is_one_site_and_no_more_to_compile():
    model, x = Recurrent(), np.random.default_rng(0).normal(size=(1, 1000, 3)).astype("f")
    variables = model.init({"params": KEY, "dropout": KEY}, x[:, :2])
    net, y = dropreg.from_flax(model, variables, loss="cross_entropy"), np.zeros(1, int)
    assert list(net.sites(x).values()) == [(0.8, (1000, 3))]
    assert len(net.sites(x[:, :128])) == 128

    def sample(x):
        return penalty.monte_carlo(KEY, net, x, y, variance_reduction=False)

    short, long = (str(jax.make_jaxpr(sample)(x[:, :steps])).count("\n") for steps in (6, 1000))
    assert long < 1.2 * short
    z = jax.jit(model.apply)(variables, np.repeat(x, 2000, 0), rngs={"dropout": KEY})
    changes = -jax.nn.log_softmax(z)[:, 0] - net.clean_loss(x, y)
    found = sample(x)
    error = np.hypot(found.stderr, changes.std() / 2000**0.5)
    assert abs(found.mean - changes.mean()) < 4 * error
    assert found.stderr * 32 == pytest.approx(float(changes.std()), rel=0.2)
    with pytest.raises(ValueError, match="a scan of 1000 steps"):
        penalty.gaussian(net, x, y)


def locked(scan, weights, x, key):
    """Each layer has one mask for all steps in time."""

    def step(h, x):
        return stack(scan, weights, (h + x)[:, None], key), None

    return scan(step, x[:, 0], x.swapaxes(0, 1))[0]


def alternating(scan, weights, x, key):
    def step(h, index):
        return jnp.tanh(drop("turn", jax.random.fold_in(key, index % 2), h) @ weights[1]), None

    return scan(step, x[:, 0], jnp.arange(5))[0]


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("model", "masks"), [(locked, 3), (alternating, 2)])
def test_steps_that_share_a_key_share_a_mask(model, masks):
    net = both(model, "squared")[0]
    assert [site.shape for site in net.sites(X).values()] == [(masks, 2)]
    one, clean = partial(model, jax.lax.scan, WEIGHTS, X[:1]), net.logits(X[:1])
    samples = ((jax.vmap(one)(jax.random.split(KEY, 20_000)) - clean) ** 2).sum((1, 2))
    table = dropreg.by_layer(KEY, net, X[:1], clean)
    assert abs(table.total.penalty - samples.mean()) < 4 * samples.std() / 20_000**0.5
    assert table.total.l2 > 0


def test_a_lifted_scan_that_hoists_part_of_a_draw():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, h, _):
            return h + nn.Dropout(0.3, deterministic=False)(nn.Dense(2)(h)), None

    class Step(nn.Module):
        @nn.compact
        def __call__(self, h, x):
            streams = {"params": True, "dropout": True}
            layers = nn.scan(Layer, variable_axes={"params": 0}, split_rngs=streams, length=2)
            return (layers()(h + x, None)[0],) * 2

    streams, x = {"params": False, "dropout": False}, X.astype("f")
    model = nn.scan(Step, variable_broadcast="params", split_rngs=streams, in_axes=1, out_axes=1)()
    variables = model.init({"params": KEY, "dropout": KEY}, x[:, 0], x)
    net = dropreg.from_flax(model, variables, loss="squared", output=lambda pair: pair[0])
    assert list(net.sites((x[:, 0], x)).values()) == [(0.7, (2, 2))]


def test_two_scans_that_would_draw_the_same_masks_are_refused():
    def twice(weights, x, key):
        return stack(jax.lax.scan, weights, x, key) + stack(jax.lax.scan, weights, 2 * x, key)

    with pytest.raises(ValueError, match="reuses the key"):
        dropreg.from_flax(twice, WEIGHTS, loss="squared").sites(X)
