"""From the same weights and batches, training follows Keras step for step."""

import jax
import keras_models
import numpy as np
import pytest
from keras_models import compiled, keras

import dropreg
from dropreg import Regularizer

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(45, 7)).astype(np.float32)
LABELS = RNG.integers(3, size=45)
KERAS_NAMES = {"gamma": "scale", "beta": "bias", "moving_mean": "mean", "moving_variance": "var"}


@pytest.fixture(autouse=True)
def keras_needs_standard_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


def variables_of(model):
    variables = {}
    for layer in model.layers:
        for weight in layer.weights:
            collection = variables.setdefault("params" if weight.trainable else "batch_stats", {})
            name = KERAS_NAMES.get(weight.name, weight.name)
            collection.setdefault(layer.name, {})[name] = np.array(weight)
    return variables


def decaying_sgd():
    optimizer = keras.optimizers.SGD(0.1, weight_decay=0.3)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def assert_same_variables(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=5e-6), ours, theirs)


@pytest.mark.parametrize(
    ("theirs", "optimizer", "ours"),
    [
        ({"l1": 0.02}, "sgd", {"regularizer": Regularizer(l1=0.02)}),
        ({"l2": 0.05}, "adam", {"regularizer": Regularizer(l2=0.05), "optimizer": "adam"}),
        ({}, decaying_sgd, {"regularizer": Regularizer(weight_decay=0.3), "learning_rate": 0.1}),
        (
            {"constraint": keras.constraints.MaxNorm(0.9)},
            lambda: keras.optimizers.SGD(0.1, momentum=0.9),
            {"regularizer": Regularizer(max_norm=0.9), "learning_rate": 0.1, "momentum": 0.9},
        ),
        (
            {"constraint": keras.constraints.UnitNorm()},
            "sgd",
            {"regularizer": Regularizer(unit_norm=True)},
        ),
        ({"batch_norm": True}, "sgd", {}),
    ],
    ids=["l1", "l2-adam", "weight-decay", "max-norm-momentum", "unit-norm", "batch-norm"],
)
def test_mlp(theirs, optimizer, ours):
    keras.utils.set_random_seed(0)
    peer = keras_models.mlp(7, (6, 5), 3, **theirs)
    compiled(peer, optimizer() if callable(optimizer) else optimizer)
    model = dropreg.MLP((6, 5), 3, batch_norm=theirs.get("batch_norm", False))
    first = variables_of(peer)
    start, step = dropreg.make_step(model, **ours)
    state, losses = start(first), []
    for rows in 3 * [slice(0, 32), slice(32, 45)]:
        state, metrics = step(KEY, state, X[rows], LABELS[rows])
        peer.reset_metrics()
        losses.append(peer.train_on_batch(X[rows], LABELS[rows]))
        np.testing.assert_allclose(
            metrics["loss"] + metrics["l1"] + metrics["l2"], losses[-1], 1e-5
        )
        assert_same_variables(state.variables, variables_of(peer))

    # `fit` pads the short batch, and must still agree.
    fitted = dropreg.fit(KEY, model, X, LABELS, epochs=3, shuffle=False, init=first, **ours)
    assert_same_variables(fitted.variables, variables_of(peer))
    totals = sum(fitted.history[name] for name in ("loss", "l1", "l2"))
    np.testing.assert_allclose(totals, np.reshape(losses, (3, 2)) @ [32 / 45, 13 / 45], rtol=1e-5)
    np.testing.assert_allclose(fitted.logits(X), peer(X), atol=1e-5)


@pytest.mark.parametrize("name", ["residual-concat", "linear"])
def test_binary_and_squared_losses(name):
    keras.utils.set_random_seed(0)
    if name == "linear":
        peer = compiled(keras_models.mlp(7, (), 1), "adam", "mse")
        model, y = dropreg.LinearRegression(), X[:, 0] + 1
    else:
        peer = compiled(keras_models.residual_concat(7, width=8), "adam")
        model, y = dropreg.ResidualConcat(width=8), LABELS % 2
    options = {"epochs": 3, "shuffle": False}
    fitted = dropreg.fit(KEY, model, X, y, optimizer="adam", init=variables_of(peer), **options)
    history = peer.fit(X, y, verbose=0, **options).history
    assert_same_variables(fitted.variables, variables_of(peer))
    totals = sum(fitted.history[name] for name in ("loss", "l1", "l2"))
    np.testing.assert_allclose(totals, history["loss"], rtol=1e-5)
