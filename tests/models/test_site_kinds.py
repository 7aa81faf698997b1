"""The kind of place that `by_layer` gives a site."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import dropreg

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(4, 3)).astype("f")


class Normed(nn.Module):
    skip: bool
    fast_variance: bool

    @nn.compact
    def __call__(self, x):
        stream = nn.tanh(nn.Dense(3)(x))
        h = nn.Dropout(0.2, deterministic=False, name="site")(nn.Dense(3)(stream))
        norm = nn.LayerNorm(use_fast_variance=self.fast_variance)
        return nn.Dense(2)(norm(stream + h if self.skip else h))


@pytest.mark.parametrize("fast_variance", [False, True])
@pytest.mark.parametrize(("skip", "kind"), [(False, "hidden"), (True, "residual")])
def test_a_norm_that_subtracts_the_mean_is_no_residual_sum(skip, kind, fast_variance):
    model = Normed(skip, fast_variance)
    net = dropreg.from_flax(model, model.init({"params": KEY, "dropout": KEY}, X), loss="squared")
    assert dropreg.by_layer(KEY, net, X, np.zeros((4, 2))).places["site"].kind == kind


@pytest.mark.parametrize(("tokens", "kind"), [((), "hidden"), ((5,), "embedding")])
def test_a_first_layer_before_a_norm_is_an_embedding_only_if_it_has_positions(tokens, kind):
    layers = nn.Dense(3), nn.Dropout(0.2, deterministic=False), nn.LayerNorm(), nn.Dense(2)
    model, x = nn.Sequential(layers), np.random.default_rng(0).normal(size=(4, *tokens, 3))
    net = dropreg.from_flax(model, model.init({"params": KEY, "dropout": KEY}, x), loss="squared")
    table = dropreg.by_layer(KEY, net, x, np.zeros((4, *tokens, 2)))
    assert table.places["layers_1"].kind == kind
