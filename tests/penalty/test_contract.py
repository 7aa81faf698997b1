"""What every route promises: transformations, edge values and errors."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest

import dropreg
from dropreg import penalty

DETERMINISTIC = {
    "exact": penalty.exact,
    "taylor": penalty.taylor,
    "gaussian": penalty.gaussian,
    "bounds": penalty.bounds,
    "published_eq19": penalty.published_eq19,
    "l2_gap": dropreg.l2_gap,
    "inference_gap": lambda head, x, _, keep: dropreg.inference_gap(head, x, keep=keep),
}
ROUTES = DETERMINISTIC | {
    "monte_carlo": lambda *case, keep: penalty.monte_carlo(jax.random.key(0), *case, keep=keep)[:2]
}
SIGMOID = ("sigmoid", "cross_entropy")


@pytest.mark.slow
@pytest.mark.parametrize("name", ROUTES)
def test_eager_calls_compile_once_and_agree_with_vmap(name, compilations):
    route, case = ROUTES[name], oracles.random_case(SIGMOID, width=12)
    first = route(*case, keep=0.6)
    compilations.clear()
    route(*oracles.random_case(SIGMOID, seed=1, width=12), keep=0.9)
    undropped = route(*case, keep=1)
    assert not compilations
    assert not np.any(jax.tree.leaves(undropped))

    keeps = jnp.array([0.6, 1.0, 0.0, 1.5, -0.2, jnp.nan])
    batched = jax.jit(jax.vmap(lambda keep: route(*case, keep=keep)))(keeps)
    chex.assert_trees_all_close(jax.tree.map(lambda a: a[0], batched), first, rtol=2e-3, atol=1e-7)
    for leaf in jax.tree.leaves(batched):
        assert not leaf[1].any()
        assert np.isnan(leaf[2:]).all()


def test_the_compilation_counter_counts(compilations):
    penalty.taylor(*oracles.random_case(SIGMOID, rows=17), keep=0.5)
    assert compilations


@pytest.mark.slow
@pytest.mark.parametrize("kind", oracles.KINDS, ids="-".join)
def test_zero_rows_and_keep_one_give_zero_and_finite_gradients(kind):
    head, x, y = oracles.random_case(kind, rows=2, width=11, outputs=2)
    x[0] = 0
    head = dataclasses.replace(head, bias=np.zeros(2))

    def total(head, x, keep):
        routes = penalty.exact, penalty.taylor, penalty.gaussian, penalty.bounds
        return sum(jax.tree.leaves([route(head, x, y, keep=keep) for route in routes]))

    job = jax.jit(jax.value_and_grad(total, (0, 1, 2)))
    for keep in (0.7, 1.0):
        value, gradients = job(head, x, keep)
        chex.assert_tree_all_finite(gradients)
        assert (value == 0) == (keep == 1)


HEAD, X, Y = oracles.random_case(("softmax", "cross_entropy"))
LINEAR = dropreg.Head(np.ones((6, 1)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keep": 0}, r"keep .* \(0, 1\]"),
        ({"keep": 1.2}, "keep .* got 1.2"),
        ({"keep": np.nan}, "keep"),
        ({"keep": [0.5] * 5}, r"keep must be a scalar or have shape \(6,\)"),
        ({"x": X[:, :5]}, r"x must have shape \(rows, 6\)"),
        ({"x": X[0]}, "x must have shape"),
        ({"x": X[:0], "y": Y[:0]}, "x has no rows"),
        ({"x": np.where(X > 1, np.nan, X)}, "x holds NaN"),
        ({"y": Y[:4]}, "y has shape"),
        ({"y": Y[:, :1]}, "y has shape"),
        ({"y": 2 * Y}, "y must hold probabilities"),
        ({"y": Y * np.nan}, "y holds NaN"),
        ({"y": [0, 1, 2, 3, 0]}, "y .* from 0 to 2"),
        ({"y": [0, 1, 2, -1, 0]}, "y .* from 0 to 2"),
        ({"y": [0, 1, 2, 0.5, 0]}, "y .* whole numbers"),
        ({"head": dropreg.Head(HEAD.kernel), "y": np.ones(5)}, r"y has shape \(5,\)"),
        ({"y": [-100] * 5}, "nothing is left"),
        ({"weights": np.zeros(5)}, "nothing is left"),
        ({"weights": np.ones(4)}, r"weights has shape \(4,\) but must be \(5,\)"),
        ({"weights": [1, 1, 1, 1, -1]}, "weights must not be negative"),
        ({"weights": [1, 1, 1, 1, np.nan]}, "weights holds NaN"),
        ({"noise": "gaussian"}, "Gaussian noise cannot be enumerated"),
        ({"head": dataclasses.replace(HEAD, bias=np.ones(2))}, "bias must have shape"),
        ({"head": dataclasses.replace(HEAD, kernel=np.ones(6))}, "kernel must have shape"),
        ({"head": dataclasses.replace(HEAD, kernel=HEAD.kernel * np.inf)}, "kernel holds NaN"),
        ({"head": dataclasses.replace(LINEAR, activation="softmax")}, "one output"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        penalty.exact(**{"head": HEAD, "x": X, "y": Y, "keep": 0.8} | change)


def test_bad_traced_values_give_nan_in_values_and_gradients():
    job = jax.jit(jax.value_and_grad(penalty.exact))
    labels = np.array([0, 1, 2, 0, 1])
    for x, y, keep in [(X, labels + 1, 0.8), (X, labels, 1.1), (X * np.nan, labels, 0.8)]:
        value, gradient = job(HEAD, x, y, keep=keep)
        assert np.isnan(value)
        assert np.isnan(gradient.kernel).all()


def test_class_indices_equal_dense_targets():
    brier = dataclasses.replace(HEAD, loss="squared")
    both = (penalty.exact(brier, X, y, keep=0.8) for y in (Y.argmax(1), Y))
    np.testing.assert_allclose(*both, rtol=1e-6)
    binary, labels = dataclasses.replace(LINEAR, activation="sigmoid"), np.array([0, 1, 1, 0, 1])
    expected = penalty.exact(binary, X, labels[:, None], keep=0.8)
    for y in (labels, labels.astype(bool), labels.astype(float), labels.tolist()):
        np.testing.assert_allclose(penalty.exact(binary, X, y, keep=0.8), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.int8, bool, jnp.bfloat16, np.float16])
def test_narrow_input_types_are_computed_in_float32(dtype):
    x = np.random.default_rng(0).integers(2, size=(5, 6))
    value = penalty.exact(HEAD, x.astype(dtype), Y, keep=0.8)
    assert value.dtype == np.float32
    np.testing.assert_allclose(value, oracles.penalty(HEAD, x, Y, 0.8), rtol=1e-5)
