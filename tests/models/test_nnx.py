import jax
import numpy as np
import pytest
from flax import nnx

import dropreg

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(4, 3, 4)).astype("f")


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            2, 4, dropout_rate=0.2, decode=False, keep_rngs=False, rngs=rngs
        )
        self.drop = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x, rngs=None):
        x = self.drop(self.norm(x))
        return self.drop(x + self.attention(x, rngs=rngs)).mean(1)


@pytest.mark.slow
@jax.numpy_dtype_promotion("standard")
def test_nnx_matches_its_own_sampling_and_is_not_changed():
    model = nnx.jit(lambda: Block(nnx.Rngs(0)))()
    model.eval()
    before = repr(model)
    net = dropreg.from_flax(model, loss="squared")
    assert list(net.sites(X)) == ["drop#1", "attention", "drop#2"]
    found = dropreg.mc_dropout(KEY, net, X, num_samples=20_000)
    assert (repr(model), type(model.drop)) == (before, nnx.Dropout)
    assert found.entropy is None

    model.set_attributes(deterministic=False)
    own = nnx.jit(lambda model: model(np.tile(X[:1], (20_000, 1, 1)), nnx.Rngs(1)))
    model.attention.broadcast_dropout = False
    net = dropreg.from_flax(model, loss="squared")
    samples = np.asarray(own(model))
    found = dropreg.mc_dropout(KEY, net, X[:1], num_samples=20_000)
    assert (abs(found.mean[0] - samples.mean(0)) < 5 * samples.std(0) / 100).all()
    np.testing.assert_allclose(found.variance[0], samples.var(0), rtol=0.08)


def test_stacked_nnx_layers_and_equal_streams():
    class Stack(nnx.Module):
        def __init__(self):
            self.drops = nnx.vmap(lambda key: nnx.Dropout(0.1, rngs=nnx.Rngs(key)))(
                jax.random.split(KEY)
            )

        def __call__(self, x):
            return nnx.scan(lambda x, drop: drop(x), out_axes=nnx.Carry)(x, self.drops)

    assert list(dropreg.from_flax(Stack(), loss="squared").sites(X)) == ["drops#1", "drops#2"]
    twins = nnx.Sequential(*(nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2)))
    net = dropreg.from_flax(twins, loss="squared")
    found = dropreg.mc_dropout(KEY, net, np.ones((1, 3), "f"), num_samples=4000)
    # One mask twice gives 0 or 4, as the model itself does; two masks would have a mean of 1.
    assert abs(found.mean - np.asarray(twins(np.ones(4000, "f"))).mean()).max() < 0.2
    assert (len(net.sites(X)), round(float(found.mean.mean()))) == (1, 2)


def test_equal_streams_with_masks_of_other_shapes():
    first, second = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    model = nnx.Sequential(first, nnx.Linear(4, 2, rngs=nnx.Rngs(0)), second)
    with pytest.warns(RuntimeWarning, match="measured as independent"):
        assert len(dropreg.from_flax(model, loss="squared").sites(X)) == 2


def test_a_part_that_alone_is_in_evaluation_mode_stays_off():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Dropout(0.3, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
    model.layers[0].eval()
    assert list(dropreg.from_flax(model, loss="squared").sites(X)) == ["layers/1"]
    model.eval()
    assert list(dropreg.from_flax(model, loss="squared").sites(X)) == ["layers/0", "layers/1"]


def test_stacked_layers_without_keys_draw_their_own_masks():
    class Stack(nnx.Module):
        def __init__(self):
            self.drop = nnx.Dropout(0.3)

        def __call__(self, x):
            return jax.lax.scan(lambda x, _: (self.drop(x), None), x, length=3)[0]

    assert len(dropreg.from_flax(Stack(), loss="squared").sites(X)) == 3
