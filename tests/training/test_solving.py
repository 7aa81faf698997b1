"""Solved linear models, against scikit-learn and against their own optimality conditions."""

from functools import cache, partial

import jax
import numpy as np
import pytest
from scipy import special
from sklearn import datasets, linear_model, preprocessing

import dropreg
from dropreg import Regularizer, Setting, penalty
from dropreg.studies import defaults
from dropreg.training.cohorts import Run
from dropreg.training.holdout import hold_out

KEY = jax.random.key(0)
assert_close = partial(np.testing.assert_allclose, atol=3e-3)


def scaled(load):
    x, y = load(return_X_y=True)
    return preprocessing.scale(x), y


@cache
def wide():
    """More inputs matter than the solver's first columns can hold, and they are correlated."""
    rng = np.random.default_rng(0)
    x = preprocessing.scale(rng.normal(size=(30, 1500)) + rng.normal(size=(30, 1)))
    return x, x[:, :5].sum(1) / 3 + rng.normal(size=30) / 3


def solved(model, x, y, *regularizers, **options):
    settings = [Setting(model, regularizer=each, optimizer="solve") for each in regularizers]
    return dropreg.sweep(KEY, settings, x, y, **options)


@pytest.mark.slow
def test_the_lasso_and_the_elastic_net_are_scikit_learns_with_exact_zeros():
    (x, y), pairs = wide(), [(0.5, 0), (0.05, 0), (0.05, 0.01), (0.01, 1.0)]
    fits = solved(dropreg.LinearRegression(), x, y, *(Regularizer(l1=a, l2=b) for a, b in pairs))
    for (l1, l2), fitted in zip(pairs, fits, strict=True):
        alpha = l1 / 2 + l2
        peer = linear_model.ElasticNet(alpha, l1_ratio=l1 / 2 / alpha, tol=1e-10, max_iter=10**5)
        kernel = fitted.coefficients()[0][:, 0]
        assert_close(kernel, peer.fit(x, y).coef_, atol=1e-3)
        assert np.count_nonzero((kernel != 0) != (peer.coef_ != 0)) <= 2
    assert np.count_nonzero(kernel) > 128


@pytest.mark.parametrize("kind", ["logistic", "softmax", "wide", "poisson"])
def test_ridge_is_scikit_learns(kind):
    x, y = scaled(datasets.load_wine if kind == "softmax" else datasets.load_breast_cancer)
    model = dropreg.SoftmaxRegression(3) if kind == "softmax" else dropreg.LogisticRegression()
    if kind == "wide":
        x, y = wide()[0], wide()[1] > 0
    peer = linear_model.LogisticRegression(alpha=0.02 * len(x), tol=1e-10, max_iter=10**4)
    if kind == "poisson":
        model, y = dropreg.MLP((), 1, loss="poisson"), np.round(np.exp(x[:, 0]))
        peer = linear_model.PoissonRegressor(alpha=0.02, tol=1e-10, max_iter=10**4)
    (fitted,) = solved(model, x, y, Regularizer(l2=0.01))
    assert fitted.path == ("row_space" if kind == "wide" else "direct")
    assert_close(fitted.coefficients()[0].T, np.atleast_2d(peer.fit(x, y).coef_))


def test_wide_data_without_a_regulariser_gets_the_smallest_weights():
    x, y = wide()
    (fitted,) = solved(dropreg.LinearRegression(), x, y, Regularizer())
    smallest = linear_model.LinearRegression().fit(x, y).coef_
    assert_close(fitted.coefficients()[0][:, 0], smallest, atol=1e-3 * np.abs(smallest).max())


def test_dropout_under_squared_loss_is_its_weighted_ridge():
    x, y = datasets.load_wine(return_X_y=True)
    x, y = x[:, 1:], x[:, 0]
    (fitted,) = solved(dropreg.LinearRegression(), x, y, Regularizer(keep=0.8, penalty="exact"))
    centred, moments = x - x.mean(0), (x**2).mean(0)
    gram = centred.T @ centred / len(x) + np.diag(moments / 4)
    truth = np.linalg.solve(gram, centred.T @ y / len(x))
    assert_close(fitted.coefficients()[0][:, 0] * moments**0.5, truth * moments**0.5, atol=1e-3)


def test_logistic_dropout_meets_the_optimality_conditions_of_the_gaussian_route():
    x, y = scaled(datasets.load_breast_cancer)
    regularizer = Regularizer(keep=0.7, l1=0.01, penalty="gaussian")
    head, _ = solved(dropreg.LogisticRegression(), x, y, regularizer)[0].last_layer(x)

    def violation(keep):
        slope = jax.grad(lambda h: h.clean_loss(x, y) + penalty.gaussian(h, x, y, keep=keep))(head)
        beyond = np.abs(slope.kernel + 0.01 * np.sign(head.kernel)) - 0.01 * (head.kernel == 0)
        return float(beyond.max())

    assert violation(0.7) < 5e-5 < 2e-3 < violation(0.5)
    assert 0 < np.count_nonzero(head.kernel) < 30


def test_validation_rows_are_watched_and_not_fitted():
    (x, y), model = scaled(datasets.load_breast_cancer), dropreg.LogisticRegression()
    alone, watched = (
        solved(model, x[:400], y[:400], Regularizer(l2=0.01), validation=each)[0]
        for each in (None, (x[400:], 1 - y[400:]))
    )
    assert_close(watched.coefficients()[0], alone.coefficients()[0])
    margins = np.asarray(alone.logits(x[400:]))[:, 0] * (1 - 2 * y[400:])
    assert_close(watched.history["validation_loss"][-1], -special.log_expit(margins).mean())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (dropreg.MLP((3,), 1), {}, "is for linear"),
        (dropreg.LogisticRegression(), {"max_norm": 1}, "only l1, l2 and keep"),
        (dropreg.LogisticRegression(), {"keep": 0.8}, "draws no masks"),
        (dropreg.SoftmaxRegression(3), {"keep": 0.8, "penalty": "taylor"}, "among .'exact'"),
    ],
)
def test_what_is_not_convex_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        Setting(model, regularizer=Regularizer(**options), optimizer="solve")


@pytest.mark.slow
def test_wide_classes_are_solved_under_dropout_only_if_that_has_an_optimum():
    setting = Setting(dropreg.LogisticRegression())

    def solves(features, **more):
        regularizer = Regularizer(keep=0.8, penalty="gaussian", **more)
        return defaults.with_regularizer(setting, regularizer, True, 30, features).solves

    assert [solves(10), solves(100), solves(100, l2=0.1)] == [True, False, True]


def test_runs_under_two_powers_get_what_each_would_alone():
    x, y = wide()
    x, fold = x * np.geomspace(0.1, 10, 1500), np.arange(30) % 2
    setting = Setting(
        dropreg.LinearRegression(), regularizer=Regularizer(l2=1.0), optimizer="solve"
    )
    runs = [Run(setting, KEY, dropreg.Standardize(power=power)) for power in (1, 0.5)]
    together, alone = (
        hold_out(each, x, y, fold, [(0,), (1,)], curves=False, progress=False)
        for each in (runs, runs[1:])
    )
    for first, second, expected in zip(*together, alone[0], strict=True):
        np.testing.assert_array_equal(second.logits, expected.logits)
        assert np.abs(first.logits - second.logits).max() > 0.01


def test_the_default_model_finds_a_weak_direction_and_is_not_sure_of_noise(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 1)) + rng.normal(size=(100, 3)) / 30
    np.savez(tmp_path / "weak.npz", x=x, y=x[:, 0] - x[:, 1])
    assert dropreg.train(dropreg.read(tmp_path / "weak.npz", "y")).scores.r2 > 0.99
    np.savez(tmp_path / "noise.npz", x=wide()[0], y=np.arange(30) % 2)
    assert dropreg.train(dropreg.read(tmp_path / "noise.npz", "y")).scores.log_loss < 0.8


def test_scalings_that_mark_missing_values_by_nan_are_equal():
    """Or `compare` would scale and solve each candidate alone."""
    assert len({dropreg.Standardize(missing=float("nan")) for _ in range(2)}) == 1
    assert dropreg.Standardize(missing=np.nan) != dropreg.Standardize()
