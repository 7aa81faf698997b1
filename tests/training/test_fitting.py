import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import datasets, linear_model

import dropreg
from dropreg import Regularizer, Setting, penalty

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(70, 6)).astype(np.float32)
Y = (X[:, :3] + RNG.normal(size=(70, 3))).argmax(1)
MODEL = dropreg.MLP((8,), 3)


def assert_close(first, second, tolerance=2e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), first, second)


def test_l2_logistic_regression_reaches_scikit_learns_optimum():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    options = {"optimizer": optax.lbfgs(), "batch_size": len(x), "epochs": 60, "standardize": True}
    model = dropreg.LogisticRegression()
    fitted = dropreg.fit(KEY, model, x, y, regularizer=Regularizer(l2=0.01), **options)
    scaled = (x - x.mean(0)) / x.std(0)
    peer = linear_model.LogisticRegression(alpha=0.02 * len(x), tol=1e-10).fit(scaled, y)
    np.testing.assert_allclose(fitted.outputs(x)[:, 0], peer.predict_proba(scaled)[:, 1], atol=2e-3)
    np.testing.assert_array_equal(fitted.predict(x), peer.predict(scaled))


def test_dropout_regression_reaches_the_closed_form_optimum():
    x = (X - X.mean(0)) * np.arange(1, 7) / 3
    y = x @ np.ones(6)
    optimizer = optax.sgd(lambda step: 0.02 * (1 - step.astype(float) / 4000))
    options = {"regularizer": Regularizer(keep=0.7), "epochs": 4000, "batch_size": 70}
    fitted = dropreg.fit(KEY, dropreg.LinearRegression(), x, y, optimizer=optimizer, **options)
    gram = x.T @ x
    expected = np.linalg.solve(gram + 3 / 7 * np.diag(gram.diagonal()), x.T @ y)
    np.testing.assert_allclose(
        fitted.variables["params"]["output"]["kernel"][:, 0], expected, atol=0.04
    )
    assert fitted.predict(x).shape == (70,)
    assert penalty.exact(fitted, x, y, keep=0.7) > 0


@pytest.mark.parametrize("width", [6, 100], ids=["direct", "mixed paths"])
@pytest.mark.parametrize("seeds", [1, 2])
def test_each_member_of_a_sweep_equals_its_own_fit(width, seeds, monkeypatch):
    monkeypatch.setattr("dropreg.training.cohorts.block_entries", lambda: 2500)
    x = np.pad(X, [(0, 0), (0, width - 6)], mode="wrap")
    choices = [
        {"regularizer": Regularizer(keep=0.7, unit_norm=True), "patience": 9},
        {"regularizer": Regularizer(l1=0.01), "momentum": 0.5, "patience": 9},
        {"learning_rate": 2.0 / width**0.5, "patience": 1},
    ]
    keys = jax.random.split(KEY, seeds)
    data = {"x": x[:50], "y": Y[:50], "validation": (x[50:], Y[50:])}
    results = iter(dropreg.sweep(keys, [Setting(MODEL, epochs=6, **c) for c in choices], **data))
    for choice in choices:
        for key in keys:
            swept, alone = next(results), dropreg.fit(key, MODEL, epochs=6, **data, **choice)
            assert_close((swept.variables, swept.history), (alone.variables, alone.history), 2e-4)
            assert (swept.path, swept.best_epoch) == (alone.path, alone.best_epoch)


def test_other_numbers_do_not_compile_again(compilations):
    def grid(scale):
        regularizers = [Regularizer(keep=scale / i, l2=scale * i) for i in (1, 2, 3)]
        return [
            Setting(MODEL, regularizer=r, learning_rate=scale / 9, epochs=2) for r in regularizers
        ]

    dropreg.sweep(KEY, grid(0.9), X, Y)
    compilations.clear()
    dropreg.sweep(jax.random.key(1), grid(0.7), X, Y)
    assert not compilations


def test_early_stopping_returns_the_best_weights():
    options = {"validation": (X[30:], Y[30:]), "learning_rate": 0.5}
    fitted = dropreg.fit(KEY, MODEL, X[:30], Y[:30], epochs=500, patience=4, **options)
    losses = fitted.history["validation_loss"]
    assert len(losses) == fitted.best_epoch + 4 == losses.argmin() + 5 < 500
    head, features = fitted.last_layer(X[30:])
    np.testing.assert_allclose(head.clean_loss(features, Y[30:]), losses.min(), rtol=1e-5)


def test_divergence_is_reported_and_spoils_no_other_run():
    model, y = dropreg.LinearRegression(), X[:, 0]
    settings = [Setting(model, learning_rate=rate, epochs=20) for rate in (0.01, 2.0)]
    with pytest.warns(RuntimeWarning, match=r"diverged in epoch \d+ \(1 of 2 runs"):
        sound, wild = dropreg.sweep(KEY, settings, X, y)
    assert sound.diverged_at is None
    assert wild.diverged_at == len(wild.history["loss"]) < 20
    assert_close(sound.variables, dropreg.fit(KEY, model, X, y, epochs=20).variables)
    with pytest.raises(ValueError, match="diverged in epoch"):
        wild.predict(X)


def test_the_gap_can_be_tracked_during_training():
    def track(model):
        return {"gap": dropreg.l2_gap(model, X, Y, keep=0.8).gap}

    fitted = dropreg.fit(KEY, MODEL, X, Y, epochs=3, monitor=track)
    layers = fitted.variables["params"]
    hidden = np.maximum(X @ layers["hidden_0"]["kernel"] + layers["hidden_0"]["bias"], 0)
    head = dropreg.Head(**layers["output"], activation="softmax", loss="cross_entropy")
    assert len(set(fitted.history["gap"])) == 3
    assert_close(fitted.history["gap"][-1], dropreg.l2_gap(head, hidden, Y, keep=0.8).gap)
    assert dropreg.inference_gap(fitted, X, keep=0.8).gap.shape == (70, 3)


def test_a_pretrained_encoder_is_reused():
    encoder = dropreg.fit(KEY, dropreg.Autoencoder((8,)), X, optimizer="adam", learning_rate=0.03)
    assert np.mean((encoder.predict(X) - X) ** 2) < 0.05
    fitted = dropreg.fit(KEY, MODEL, X, Y, init=encoder, epochs=1, learning_rate=1e-9)
    assert_close(*(each.variables["params"]["hidden_0"] for each in (fitted, encoder)))
    with pytest.raises(ValueError, match="init has shape"):
        dropreg.fit(KEY, dropreg.MLP((9,), 3), X, Y, init=encoder)


def test_gamma_weighs_the_reconstruction():
    model = dropreg.JointAutoencoder((8,), 3, hidden=(4,))
    settings = [
        Setting(model, regularizer=Regularizer(gamma=g), learning_rate=0.05) for g in (0, 5)
    ]
    without, joint = (each.history["reconstruction"] for each in dropreg.sweep(KEY, settings, X, Y))
    assert joint[-1] < 0.2 * joint[0] < without[-1]


@pytest.mark.parametrize(
    "kind", [dropreg.BasicNetwork, dropreg.L1Network, dropreg.L2Network, dropreg.Concat]
)
def test_the_second_papers_networks_learn(kind):
    history = dropreg.fit(KEY, kind(width=32, depth=2), X, Y == 0, optimizer="adam").history
    assert history["accuracy"][-1] > 0.9
    assert (history["l1"][-1] > 0) == (kind in (dropreg.L1Network, dropreg.Concat))
    assert (history["l2"][-1] > 0) == (kind in (dropreg.L2Network, dropreg.Concat))


def test_scaling_comes_from_training_rows_and_matches_scaling_by_hand():
    genotypes = RNG.integers(3, size=(70, 6)).astype(np.int8)
    genotypes[:50, 0] = 2
    genotypes[::7, 1] = -127
    floats = np.where(genotypes < 0, np.nan, genotypes)
    deviation = np.nanstd(floats[:50], 0)
    by_hand = np.nan_to_num(floats - np.nanmean(floats[:50], 0)) / np.where(
        deviation, deviation, np.inf
    )

    def train(x, standardize):
        options = {"validation": (x[50:], Y[50:]), "standardize": standardize, "epochs": 3}
        fitted = dropreg.fit(KEY, MODEL, x[:50], Y[:50], **options)
        return fitted.history, fitted.logits(x)

    assert_close(train(genotypes, dropreg.Standardize(missing=-127)), train(by_hand, False))
    assert_close(train(floats, dropreg.Standardize(missing=np.nan)), train(by_hand, False))


def test_the_step_is_pure_and_takes_traced_numbers_and_padding():
    model = dropreg.MLP((8,), 3, batch_norm=True)
    variables = model.init(KEY, X)

    def train(l2, x, y, mask=None):
        start, step = dropreg.make_step(model, regularizer=Regularizer(l2=l2))
        return step(KEY, start(variables), x, y, mask)

    padded = (
        np.pad(X, [(0, 2), (0, 0)], constant_values=np.nan),
        np.pad(Y, (0, 2)),
        np.arange(72) < 70,
    )
    states, metrics = jax.jit(jax.vmap(lambda l2: train(l2, *padded)))(jnp.array([0.1, -1]))
    assert_close(jax.tree.map(lambda leaf: leaf[0], (states, metrics)), train(0.1, X, Y))
    assert np.isnan(metrics["loss"][1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.where(X > 2, np.nan, X)}, r"x holds NaN or infinity, first at index \["),
        ({"validation": (X * np.nan, Y)}, "validation x holds NaN"),
        ({"validation": (X[:, :2], Y)}, "validation x must have shape"),
        ({"y": Y + 1}, "y .* from 0 to 2"),
        ({"y": Y[1:]}, "y has shape"),
        ({"y": None}, "needs targets"),
        ({"patience": 3}, "patience needs validation"),
        ({"optimizer": "rmsprop"}, "unknown optimizer"),
        ({"optimizer": "adam", "momentum": 0.9}, "momentum"),
        ({"optimizer": optax.adam(0.1), "learning_rate": 0.1}, "its own learning rate"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"epochs": 0}, "epochs"),
        ({"init": {"params": {"other": {}}}}, "init must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        dropreg.fit(KEY, MODEL, **{"x": X, "y": Y} | change)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_step_on_very_wide_inputs_is_the_gradient_step(outputs):
    """Such inputs are multiplied in blocks, of which the last is short."""
    rng, model = np.random.default_rng(0), dropreg.LinearRegression(outputs)
    x, y = rng.normal(size=(6, 40_001)).astype("f"), rng.normal(size=(6, outputs)).astype("f")
    start, step = dropreg.make_step(model, learning_rate=1e-3)
    variables = model.init(jax.random.key(0), x)
    kernel = np.asarray(variables["params"]["output"]["kernel"], float)
    state, metrics = step(jax.random.key(0), start(variables), x, y)
    errors = x @ kernel - y
    np.testing.assert_allclose(metrics["loss"], (errors**2).sum(1).mean(), rtol=1e-5)
    moved = state.variables["params"]["output"]["kernel"]
    np.testing.assert_allclose(moved, kernel - 2e-3 * x.T @ errors / len(x), atol=1e-7)
