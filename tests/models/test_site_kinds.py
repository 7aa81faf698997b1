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
