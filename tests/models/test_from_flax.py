"""Sites are found in all kinds of model, and what cannot be measured is refused by name."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import dropreg
from dropreg import penalty
from dropreg.models.marks import site_scope

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 3, 4)).astype("f")


@pytest.fixture(autouse=True)
def _flax_promotes_types():
    with jax.numpy_dtype_promotion("standard"):
        yield


def random_variables(model, *inputs):
    shapes = jax.eval_shape(lambda: model.init(KEY, *inputs))
    return jax.tree.map(lambda leaf: RNG.uniform(0.1, 0.6, leaf.shape).astype("f"), shapes)


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dropout(0.25, deterministic=False)(nn.tanh(nn.Dense(4)(x))), None


class Mixed(nn.Module):
    widths: list  # cannot be hashed

    @nn.compact
    def __call__(self, x, train=False):
        twice = nn.Dropout(0.2, name="twice")
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(self.widths[0], (2,))(x))
        x = nn.Dropout(0.3, broadcast_dims=(1,), deterministic=not train, name="channels")(x)
        attention = nn.MultiHeadAttention(2, dropout_rate=0.1, name="attention")
        x += twice(attention(x, deterministic=not train), not train)
        x = nn.Dropout(0.5, deterministic=True, name="never")(x)
        if train:
            x = twice(x, False)
        return nn.Dense(2)(nn.Dropout(0.0, name="off")(x.mean(1), not train))


def test_linen_sites_are_found_with_batch_norm_frozen():
    model = Mixed([4])
    variables = random_variables(model, X)
    net = dropreg.from_flax(model, variables, loss="cross_entropy")
    assert net.sites(X) == {
        "channels": (0.7, (1, 4)),
        "attention": (0.9, (1, 3, 3)),
        "twice#1": (0.8, (3, 4)),
        "twice#2": (0.8, (3, 4)),
        "off": (1.0, (4,)),
    }
    np.testing.assert_allclose(net.logits(X), jax.jit(model.apply)(variables, X), rtol=1e-5)
    assert jax.eval_shape(penalty.taylor, net, X, np.zeros(4, int)).shape == ()


def test_channel_dropout_before_a_convolution_matches_enumeration():
    dropout = nn.Dropout(0.3, broadcast_dims=(1,))
    model = nn.Sequential([dropout, nn.Conv(3, (3,)), nn.tanh, nn.Dense(2)])
    variables = random_variables(nn.Sequential([lambda x: x, *model.layers[1:]]), X)
    net, y = dropreg.from_flax(model, variables, loss="cross_entropy"), RNG.integers(2, size=(4, 3))
    masks = np.array(list(itertools.product([0, 1], repeat=4)))
    clean = nn.Sequential([lambda x: x, *model.layers[1:]])
    z = jax.jit(clean.apply)(
        variables, np.concatenate([X[None], X * masks[:, None, None] / 0.7]).astype("f")
    )
    losses = -(np.eye(2)[y] * special.log_softmax(np.asarray(z, float), -1)).sum((2, 3)).mean(1)
    truth = np.where(masks, 0.7, 0.3).prod(1) @ losses[1:] - losses[0]
    estimate = penalty.monte_carlo(KEY, net, X, y)
    assert abs(estimate.mean - truth) < 4 * estimate.stderr < 0.2 * abs(truth)
    with pytest.raises(ValueError, match="layers_0, where units share entries"):
        penalty.gaussian(net, X, y)


@pytest.mark.parametrize(("split", "count"), [(True, 3), (False, 1)])
def test_a_lifted_scan_has_a_site_for_each_step_and_a_key_used_twice_is_one_site(split, count):
    rngs = {"params": True, "dropout": split}
    model = nn.scan(
        nn.remat(Step) if split else Step, variable_axes={"params": 0}, split_rngs=rngs, length=3
    )()
    variables = random_variables(model, X[:, 0], None)

    def function(variables, x, key):
        return model.apply(variables, x, None, rngs={"dropout": key})[0]

    net = dropreg.from_flax(function, variables, loss="squared")
    masks = {name: RNG.random((4, 4)) < 0.75 for name in net.sites(X[:, 0])}
    assert len(masks) == count
    expected, dense = X[:, 0], variables["params"]["Dense_0"]
    for step, mask in enumerate(list(masks.values()) * (3 // count)):
        expected = np.tanh(expected @ dense["kernel"][step] + dense["bias"][step]) * mask / 0.75
    np.testing.assert_allclose(net.logits(X[:, 0], masks), expected, rtol=1e-5)


class Path(nn.Module):
    """Hand-written stochastic depth, on a stream of its own."""

    deterministic: bool

    @nn.compact
    def __call__(self, x, _=None):
        if not self.deterministic:
            x = x * jax.random.bernoulli(self.make_rng("path"), 0.6, (len(x), 1)) / 0.6
        return x if _ is None else (x, None)


def test_a_model_built_for_evaluation_has_all_its_dropout_turned_on():
    model = nn.Sequential([Path(True), nn.Dropout(0.1, deterministic=True)])
    sites = dropreg.from_flax(model, {}, loss="squared").sites(X[:, 0])
    assert list(sites.values()) == [(0.6, (1,)), (0.9, (4,))]
    scan = nn.scan(Path, split_rngs={"params": False, "path": True}, in_axes=1)(False)
    net = dropreg.from_flax(scan, {}, loss="squared", output=lambda pair: pair[0])
    assert len(net.sites((X[:, 0], X))) == 3


def test_a_changed_closure_is_traced_again_and_an_equal_model_is_not_compiled_again(compilations):
    weights, counts = {}, []

    def function(x, key):
        return dropped(x, key) @ weights["kernel"]

    for scale in (1, 10, 10):
        weights["kernel"] = np.full((4, 1), scale, "f")
        found = penalty.exact(dropreg.from_flax(function, loss="squared"), X[:, 0], X[:, 0, 0])
        assert float(found) == pytest.approx(scale**2 * (X[:, 0] ** 2).sum(1).mean() / 4)
        counts.append(len(compilations))
    assert counts[1] == counts[2]


def test_a_bound_module_is_left_as_it_was():
    layer = nn.Dropout(0.2, deterministic=True).bind({})
    net = dropreg.from_flax(lambda x, key: layer(x, rng=key), loss="squared")
    assert (len(net.sites(X)), layer.deterministic) == (1, True)


def test_which_sites_a_keep_reaches():
    def function(x, key):
        for name, rate, own in zip(
            ("drop", "drop_out", "off"), (0.1, 0.2, 0), jax.random.split(key, 3), strict=True
        ):
            with site_scope(name):
                x = x * bernoulli(own, x, 1.0 - rate)
        return x

    net = dropreg.from_flax(function, loss="squared")
    for keep, expected in [({"drop": 0.5}, [0.5, 0.8, 1]), (0.5, [0.5, 0.5, 1])]:
        assert list(dropreg.by_layer(KEY, net, X, X, keep=keep).keep.values()) == expected


def bernoulli(key, x, p=0.8):
    return jax.random.bernoulli(key, p, x.shape)


@pytest.mark.parametrize(
    ("function", "scale"),
    [
        (lambda x, key: jnp.where(bernoulli(key, x), x / 0.8, 0), 1),
        (lambda x, key: x * bernoulli(key, x) / 0.8, 1),
        (lambda x, key: (bernoulli(key, x).astype(x.dtype) / 0.8) * x, 1),
        (lambda x, key: x * bernoulli(key, x), 0.8),  # not inverted: tested with keep·W
    ],
)
def test_the_ways_of_writing_dropout_agree(function, scale):
    net, x = dropreg.from_flax(function, loss="squared"), np.ones((1, 2), "f")
    assert net.sites(x) == {"dropout": (0.8, (2,))}
    found = net.logits(x, {"dropout": [1, 0]}, keep=0.4)
    np.testing.assert_allclose(found, [[scale / 0.4, 0]], rtol=1e-6)


def named(name, function):
    return lambda x, key: jax.named_scope(name)(function)(x, key)


def dropped(x, key):
    return jnp.where(bernoulli(key, x), x / 0.8, 0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, key: x, "has no dropout"),
        (lambda x, key: nn.Dropout(0.0).apply({}, x, True, key), "its rate is 0"),
        (lambda x, key: nn.Dropout(1.0).apply({}, x, True, key), r"must lie in \[0, 1\)"),
        (
            named("jitter", lambda x, key: x + jax.random.normal(key, x.shape)),
            "'jitter'.*draws from normal",
        ),
        (
            named("flip", lambda x, key: jnp.where(bernoulli(key, x), -x, x)),
            "'flip'.*must multiply",
        ),
        (lambda x, key: x * bernoulli(key, x, x.mean()), "a rate that all examples share"),
        (lambda x, key: dropped(x, key) * bernoulli(key, x, 0.5), "reuses the key"),
        (
            lambda x, key: jax.lax.while_loop(
                lambda x: x.sum() > 9, lambda x: named("again", dropped)(x / 2, key), x
            ),
            "'again'.*inside a while",
        ),
        (lambda x, key: jax.lax.stop_gradient(dropped(x, key)), "need true derivatives"),
        (lambda x, key: (dropped(x, key), x), "output=, a function"),
        (lambda x, key: jax.nn.softmax(dropped(x, key)), "return logits"),
        (lambda x, key: dropped(x - x.mean(0), key), "depends on the rest of its batch"),
    ],
)
def test_what_cannot_be_measured_is_refused(function, message):
    net = dropreg.from_flax(function, loss="cross_entropy")
    with pytest.raises((ValueError, TypeError), match=message):
        penalty.taylor(net, X[:, 0], np.zeros(4, int))


def test_bad_arguments_are_named():
    net, x, y = dropreg.from_flax(named("top", dropped), loss="squared"), X[:, 0], X[:, 1]
    with pytest.raises(ValueError, match="unknown site 'to'; choose from top"):
        penalty.exact(net, x, y, keep={"to": 0.5})
    with pytest.raises(ValueError, match=r"must lie in \(0, 1\]"):
        penalty.exact(net, x, y, keep=0)
    with pytest.raises(ValueError, match=r"y has shape \(4, 2\)"):
        penalty.exact(net, x, y[:, :2])
    with pytest.raises(ValueError, match="x holds NaN"):
        penalty.exact(net, x * np.nan, y)
    with pytest.raises(ValueError, match=r"mask of top has shape \(3,\)"):
        net.logits(x, {"top": np.ones(3)})
    with pytest.raises(TypeError, match="needs its variables"):
        dropreg.from_flax(nn.Dense(1), loss="squared")
