import jax
import numpy as np
import pytest

import dropreg
from dropreg import Regularizer
from dropreg.networks.network import Training

KEY = jax.random.key(0)


def test_residual_concat_has_the_papers_parameter_counts():
    params = jax.eval_shape(dropreg.ResidualConcat().init, KEY, np.zeros((1, 41)))["params"]

    def count(prefix):
        layers = [layer for name, layer in params.items() if name.startswith(prefix)]
        return sum(leaf.size for leaf in jax.tree.leaves(layers))

    assert (count("left"), count("right"), count("")) == (809_472, 809_472, 1_750_273)


def test_kernels_start_glorot_uniform():
    kernel = dropreg.SoftmaxRegression(100).init(KEY, np.zeros((1, 500)))["params"]["output"][
        "kernel"
    ]
    np.testing.assert_allclose([abs(kernel).max(), kernel.std()], [0.1, 0.1 / 3**0.5], rtol=0.01)


def test_dropout_is_inverted_and_keeps_with_probability_keep():
    variables = {"params": {"output": {"kernel": np.eye(50, dtype="f"), "bias": np.zeros(50, "f")}}}
    training = Training(KEY, {"input": 0.8}, np.ones(400, bool))
    model, x = dropreg.LinearRegression(50), np.ones((400, 50))
    dropped = model.apply(variables, x, training)
    np.testing.assert_allclose(np.unique(dropped), [0, 1.25])
    assert abs((dropped > 0).mean() - 0.8) < 0.01
    np.testing.assert_array_equal(model.apply(variables, x), x)


def test_regularisers_by_layer_and_branch():
    own = Regularizer(
        l2={"right": 0.1, "right_1": 0.2}, keep={"merge": 0.5}, max_norm={"output": 2}
    )
    assert own.strengths(dropreg.ResidualConcat(depth=2)) == {
        ("l1", "left_0"): 1e-4,
        ("l1", "left_1"): 1e-4,
        ("l2", "right_0"): 0.1,
        ("l2", "right_1"): 0.2,
        ("keep", "merge"): 0.5,
        ("max_norm", "output"): 2,
    }
    assert Regularizer(l1=0).strengths(dropreg.L1Network()) == {}
    assert Regularizer(keep=0.8).strengths(dropreg.LogisticRegression()) == {("keep", "input"): 0.8}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Regularizer(keep=0), "keep"),
        (lambda: Regularizer(input_keep=1.5), "input_keep"),
        (lambda: Regularizer(l2=-1), "l2"),
        (lambda: Regularizer(l1={"hidden": np.nan}), "l1"),
        (lambda: Regularizer(max_norm=0), "max_norm"),
        (lambda: Regularizer(l2={"hiden": 1}).strengths(dropreg.MLP((3,), 1)), "'hiden'"),
        (lambda: Regularizer(keep={"output": 0.5}).strengths(dropreg.MLP((3,), 1)), "'output'"),
        (lambda: Regularizer(gamma=1).strengths(dropreg.MLP((3,), 1)), "gamma"),
        (lambda: dropreg.MLP((0,), 1), "hidden"),
        (lambda: dropreg.MLP((3,), 1, loss="mse"), "unknown loss"),
        (lambda: dropreg.SoftmaxRegression(1), "constant on one output"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
