"""A user's loss gets labels in the form that it was written for, or the user is asked."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest

import dropreg
from dropreg import penalty

HEAD, X, Y = oracles.random_case(("softmax", "cross_entropy"))
LABELS, TRUTH = Y.argmax(1), oracles.penalty(HEAD, X, Y, 0.7)
LOSSES = {
    "indexing": (lambda z, y: -jax.nn.log_softmax(z)[y], None),
    "optax, indices": (optax.softmax_cross_entropy_with_integer_labels, None),
    "a product": (lambda z, y: -y @ jax.nn.log_softmax(z), None),
    "a cast": (lambda z, y: -jax.nn.log_softmax(z)[y.astype(int)], "indices"),
    "its own one-hot": (lambda z, y: -jax.nn.one_hot(y, 3) * jax.nn.log_softmax(z), "indices"),
    "a sum": (lambda z, y: -jnp.sum(y * jax.nn.log_softmax(z)), "one_hot"),
}


@pytest.mark.filterwarnings("ignore:jax.nn.one_hot input should be integer")
@pytest.mark.parametrize(("loss", "form"), LOSSES.values(), ids=LOSSES)
def test_either_form_gives_the_right_number(loss, form):
    head = dropreg.Head(HEAD.kernel, HEAD.bias, loss=loss, loss_takes=form)
    assert penalty.exact(head, X, LABELS, keep=0.7) == pytest.approx(TRUTH, rel=1e-4)
    assert head.clean_loss(X, LABELS) == pytest.approx(float(HEAD.clean_loss(X, Y)), rel=1e-5)
    if form:
        with pytest.raises(ValueError, match="loss_takes='indices' or loss_takes='one_hot'"):
            penalty.exact(dropreg.Head(HEAD.kernel, loss=loss), X, LABELS, keep=0.7)


@pytest.mark.slow
def test_a_network_and_its_sampler_pass_indices_too():
    def function(x, key):
        kept = jax.random.bernoulli(key, 0.7, x.shape)
        return jax.nn.leaky_relu(jnp.where(kept, x / 0.7, 0), 1.0) @ HEAD.kernel + HEAD.bias

    net = dropreg.from_flax(function, loss=LOSSES["a cast"][0], loss_takes="indices")
    estimate = penalty.monte_carlo(jax.random.key(0), net, X, LABELS)
    assert abs(estimate.mean - TRUTH) < 4 * estimate.stderr < 0.1 * TRUTH
    with pytest.raises(ValueError, match="takes class indices"):
        penalty.exact(net, X, Y)


def test_minus_one_hundred_is_a_value_in_regression_and_never_guessed():
    kernel, x, y = np.ones((1, 1)), np.ones((2, 1)), np.array([-100, 1])
    assert dropreg.Head(kernel).clean_loss(x, y) == pytest.approx(101**2 / 2)
    with pytest.raises(ValueError, match="y holds -100"):
        dropreg.Head(kernel, loss=lambda z, y: abs(z - y)).clean_loss(x, y)
    own = dropreg.Head(kernel, loss=lambda z, y: abs(z - y))
    assert np.isnan(jax.jit(own.clean_loss)(x, y[:, None]))
    binary = dropreg.Head(kernel, None, "sigmoid", lambda p, y: -jnp.log(jnp.append(1 - p, p)[y]))
    assert binary.clean_loss(x, y[:, None]) == pytest.approx(np.log1p(np.exp(-1)), rel=1e-5)


def test_a_single_output_still_takes_any_target_that_its_loss_does():
    kernel, x, p = np.ones((1, 1)), np.ones((2, 1)), 1 / (1 + np.exp(-1))
    signs = dropreg.Head(kernel, None, "sigmoid", lambda output, y: -y * output)
    assert signs.clean_loss(x, np.array([[-1], [3]])) == pytest.approx(-p)
    squared = dropreg.Head(kernel, None, "sigmoid")
    assert squared.clean_loss(x, np.full(2, 0.5)) == pytest.approx((p - 0.5) ** 2, rel=1e-5)
    with pytest.raises(ValueError, match="from 0 to 1"):
        squared.clean_loss(x, np.array([1, 2]))
