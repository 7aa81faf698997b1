"""A new noise law or activation is measured rightly or refused, and never taken for another."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import dropreg
from dropreg import penalty
from dropreg.core import activations, noise

KEY, KEEP = jax.random.key(0), 0.7
X, Y, KERNEL = np.ones((1, 2)), np.zeros((1, 1)), np.array([[2.0], [-1.5]])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Signs(noise.Law):
    """ξ − 1 is plus or minus its deviation."""

    @property
    def step(self):
        return jnp.sqrt(self.variance)

    def cumulant(self, order):
        return {2: self.variance, 3: 0 * self.variance, 4: -2 * self.variance**2}[order]

    def draw(self, words, tilted=None):
        uniform = (words >> 8).astype(self.keep.dtype) / 2**24
        return jnp.where(uniform < (0.5 if tilted is None else tilted), self.step, -self.step)

    def tilted(self, theta):
        return jax.nn.sigmoid(2 * self.step * theta)

    def tilted_mean(self, theta):
        return self.step * jnp.tanh(self.step * theta)

    def cgf(self, theta):
        return jnp.logaddexp(self.step * theta, -self.step * theta) - float(np.log(2))


@pytest.mark.parametrize(("name", "phi"), [("sigmoid", special.expit), ("exp", np.exp)])
def test_a_new_law(name, phi, monkeypatch):
    monkeypatch.setitem(noise.LAWS, "signs", Signs)
    head, options = dropreg.Head(KERNEL, None, name), {"keep": KEEP, "noise": "signs"}
    multipliers = 1 + np.sqrt(1 / KEEP - 1) * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    truth = np.mean(phi(multipliers @ KERNEL) ** 2) - phi(KERNEL.sum()) ** 2
    found = penalty.monte_carlo(KEY, head, X, Y, num_samples=2**15, **options)
    assert abs(found.mean - truth) < 4 * found.stderr < 0.2 * abs(truth)
    for route in penalty.exact, penalty.bounds:
        with pytest.raises(ValueError, match="noise"):
            route(head, X, Y, **options)
    assert dropreg.inference_gap(head, X, key=KEY, **options).upper == np.inf


def test_a_new_activation(monkeypatch):
    remainder = partial(activations.plain_remainder, jax.nn.softplus)
    added = activations.Activation(jax.nn.softplus, remainder, True)
    monkeypatch.setitem(activations.ACTIVATIONS, "softplus", added)
    head, masks = dropreg.Head(KERNEL, None, "softplus"), np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    chances = np.where(masks, KEEP, 1 - KEEP).prod(1)
    truth = (
        chances @ np.logaddexp(0, masks / KEEP @ KERNEL) ** 2 - np.logaddexp(0, KERNEL.sum()) ** 2
    )
    np.testing.assert_allclose(penalty.exact(head, X, Y, keep=KEEP), truth[0], rtol=1e-5)
    with pytest.raises(ValueError, match="no bounds are proven"):
        penalty.bounds(head, X, Y, keep=KEEP)
    assert dropreg.inference_gap(head, X, keep=KEEP).upper == np.inf
