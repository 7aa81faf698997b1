"""The noise that is measured is the noise that the model has."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dropreg
from dropreg import penalty

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(6, 8)).astype("f")


def thinned(key, x, keep, divisor=None):
    return jnp.where(jax.random.bernoulli(key, keep, x.shape), x / (divisor or keep), 0)


def sites(model, variables=None, x=X):
    return dropreg.from_flax(model, variables, loss="squared").sites(x)


def test_a_draw_from_a_constant_key_is_part_of_the_model():
    def kernel():
        first, second = jax.random.split(jax.random.key(3))
        return thinned(first, jax.random.normal(second, (8, 2)), 0.5)

    net = dropreg.from_flax(lambda x, key: thinned(key, x, 0.8) @ kernel(), loss="squared")
    expected = 0.25 * (X**2 @ kernel() ** 2).sum(1).mean()
    assert penalty.exact(net, X, np.zeros((6, 2))) == pytest.approx(float(expected), rel=1e-5)
    with pytest.raises(ValueError, match="no dropout"):
        sites(lambda x, _: x @ kernel())


def test_a_jitted_block_hides_no_site_and_is_left_as_it_was():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.5, deterministic=True)(x)

    jitted = nn.jit(Block)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.1, deterministic=True)(jitted(name="block")(x))

    assert list(sites(Model(), {})) == ["block/Dropout_0", "Dropout_0"]
    np.testing.assert_array_equal(Model().apply({}, X[:1], rngs={"dropout": KEY}), X[:1])


def test_dropout_that_a_module_draws_itself_has_the_modules_path():
    class Block(nn.Module):
        def __call__(self, x):
            return self.scoped(thinned(self.make_rng("dropout"), x, 0.7))

        def scoped(self, x):
            with jax.named_scope("late"):
                return thinned(self.make_rng("dropout"), x, 0.9)

    model = nn.Sequential([Block()])
    assert list(sites(model, {})) == ["layers_0", "layers_0/late"]
    net = dropreg.from_flax(model, {}, loss="squared")
    assert penalty.exact(net, X, X, keep={"layers_0": 1.0}) == 0


@pytest.mark.parametrize(
    "model",
    [
        lambda x, key: thinned(key, x, 0.1, 0.9),
        lambda x, key: x * jax.random.bernoulli(key, 0.1, x.shape).astype("f") / 0.9,
    ],
)
def test_a_rate_in_place_of_a_keep_gets_a_warning(model):
    with pytest.warns(RuntimeWarning, match="chance to keep, not the rate"):
        sites(model)


def test_inputs_by_keyword_or_in_a_named_tuple_and_a_model_that_counts_its_calls():
    class Graph(NamedTuple):
        nodes: jax.Array
        links: jax.Array

    class Model(nn.Module):
        @nn.compact
        def __call__(self, *, graph):
            self.variable("counts", "calls", jnp.zeros, ()).value += 1
            return nn.Dropout(0.2, deterministic=False)(graph.links @ graph.nodes).sum(1)

    graph = Graph(X.reshape(2, 3, 8), np.ones((2, 3, 3), "f"))
    variables = {"counts": {"calls": jnp.zeros(())}}
    net = dropreg.from_flax(Model(), variables, loss="squared")
    np.testing.assert_allclose(net.logits({"graph": graph}), 3 * graph.nodes.sum(1), atol=1e-5)
    assert variables["counts"]["calls"] == 0
    assert list(sites(lambda graph, key: thinned(key, graph.nodes, 0.8), x=graph)) == ["dropout"]
