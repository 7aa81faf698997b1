"""The second-order term through Flax's attention, against differences of a NumPy copy."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy import special

import dropreg
from dropreg import penalty

KEEP, TOKENS, HEADS = 0.7, 3, 2


class Block(nn.Module):
    shared: bool

    @nn.compact
    def __call__(self, x, train):
        attention = nn.MultiHeadAttention(
            HEADS, dropout_rate=1 - KEEP, broadcast_dropout=self.shared, name="attention"
        )
        x = x + attention(x, deterministic=not train)
        return nn.Dense(3, name="last")(nn.tanh(x).mean(1))


def logits(params, x, multipliers):
    layers = params["attention"]
    query, key, value = (
        np.einsum("ntd,dhe->nhte", x, layers[name]["kernel"]) + layers[name]["bias"][:, None]
        for name in ("query", "key", "value")
    )
    chances = special.softmax(query @ key.mT / np.sqrt(key.shape[-1]), -1) * multipliers
    mixed = np.einsum("nhte,hed->ntd", chances @ value, layers["out"]["kernel"])
    features = np.tanh(x + mixed + layers["out"]["bias"]).mean(1)
    return features @ params["last"]["kernel"] + params["last"]["bias"]


@pytest.mark.parametrize("shared", [False, True])
def test_taylor_through_attention(shared, x64):
    rng, model = np.random.default_rng(0), Block(shared)
    x, y = rng.normal(size=(5, TOKENS, 4)), rng.integers(3, size=5)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), x.astype("f"), False))
    variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape) * 0.7, shapes)
    shape = 1 if shared else HEADS, TOKENS, TOKENS

    def loss(z):
        return -special.log_softmax(z, 1)[np.arange(len(y)), y].mean()

    step, clean, full, gauss_newton = 1e-4, logits(variables["params"], x, 1), 0, 0
    for unit in np.eye(np.prod(shape)).reshape(-1, *shape):
        up, down = (logits(variables["params"], x, 1 + sign * step * unit) for sign in (1, -1))
        full += loss(up) + loss(down) - 2 * loss(clean)
        along = (up - down) / 2
        gauss_newton += loss(clean + along) + loss(clean - along) - 2 * loss(clean)
    expected = np.array([full, gauss_newton]) / step**2 * (1 - KEEP) / KEEP / 2
    assert abs(expected[0] / expected[1] - 1) > 0.005  # so one form cannot pass for the other

    net = dropreg.from_flax(model, variables, loss="cross_entropy")
    found = [penalty.taylor(net, x, y, hessian=each) for each in ("full", "gauss_newton")]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
