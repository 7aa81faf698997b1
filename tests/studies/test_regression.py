import dataclasses
import io
import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge

import dropreg
from dropreg import Regularizer
from dropreg.cli.main import main
from dropreg.studies.scores import Numbers

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 4)) * [1, 100, 0.01, 1] + [0, 500, 0, 0]
Y = 9000 + X @ [30, -0.2, 0, 0] + 5 * RNG.normal(size=120)
FRAME = pd.DataFrame(X, columns=["a", "b", "c", "=d"]).assign(y=Y)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("data.csv", index=False)
    return "data.csv"


def run(capsys, words):
    assert main(words.split()) == 0
    return capsys.readouterr().out


@pytest.mark.slow
def test_train_predict_and_gap_on_a_numeric_target(file, capsys, tmp_path):
    result = json.loads(run(capsys, f"train {file} --target y --l2 0.05 --json --out r"))
    held_out = pd.read_csv("r/out-of-fold.csv")
    assert result["r2"] == pytest.approx(metrics.r2_score(Y, held_out["prediction"]), 1e-4)
    assert result["rmse"] == pytest.approx(
        metrics.root_mean_squared_error(Y, held_out["prediction"]), 1e-4
    )
    assert {"fit.png", "weights.png"} < {path.name for path in (tmp_path / "r").iterdir()}

    def ridge(rows):
        x = (X - X[rows].mean(0)) / X[rows].std(0)
        return Ridge(0.05 * rows.sum()).fit(x[rows], Y[rows]), x

    for fold in range(1, 6):
        model, x = ridge(rows := (held_out["fold"] != fold).to_numpy())
        np.testing.assert_allclose(
            held_out["prediction"][~rows], model.predict(x[~rows]), atol=0.02
        )
    (model, x), weights = ridge(np.ones(120, bool)), pd.read_csv("r/weights.csv")
    assert weights["feature"][:2].tolist() == ["a", "b"]
    weights = weights.set_index("feature").loc[["a", "b", "c", "'=d"]]
    np.testing.assert_allclose(weights["weight"], model.coef_, atol=0.01)
    np.testing.assert_allclose(weights["per_unit"] * X.std(0), model.coef_, atol=0.01)
    assert weights["chosen"].tolist() == [1, 1, 0, 0]

    table = pd.read_csv(io.StringIO(run(capsys, f"predict r {file} --keep 0.8")))
    np.testing.assert_allclose(table["prediction"], model.predict(x), atol=0.02)
    variance = 0.25 * x**2 @ model.coef_**2
    assert np.mean(table["uncertainty"] ** 2) == pytest.approx(variance.mean(), 0.05)
    scored = json.loads(run(capsys, f"predict r {file} --json"))
    assert (scored["scored"], scored["r2"]) == (120, pytest.approx(model.score(x, Y), 1e-4))
    gap = json.loads(run(capsys, f"gap r {file} --keep 0.8 --json"))
    assert gap["penalty"] == pytest.approx(variance.mean(), 1e-3)
    assert abs(gap["l2_gap"]) < 1e-3 * gap["penalty"]


def test_compare_nests_a_numeric_target_and_scales_it_by_training_rows(file, tmp_path):
    data = dropreg.read(file, "y")
    options = {"regularizers": [Regularizer(l2=0.01), Regularizer(l2=3.0)], "folds": 3}
    honest = dropreg.compare(data, **options, epochs=15)
    assert [each.within_noise for each in honest.ranking] == [True, False]
    assert "R²" in repr(honest)
    honest.save(tmp_path / "out")
    first = honest.fold == 0
    changed = dropreg.compare(
        dataclasses.replace(data, y=np.where(first, 50 * Y, Y)), **options, epochs=15
    )
    np.testing.assert_array_equal(honest.logits[first], changed.logits[first])


@pytest.mark.slow
@pytest.mark.parametrize(("model", "least"), [("mlp", 0.9), ("residual-concat", 0.8)])
def test_networks_regress(model, least, file):
    options = {"epochs": 8} if model != "mlp" else {}
    study = dropreg.train(dropreg.read(file, "y"), model, folds=2, **options)
    assert study.scores.r2 > least
    assert dropreg.predict(study.model, file).scores.r2 > least


def test_a_target_far_from_zero_keeps_its_digits(file, tmp_path):
    near = dropreg.train(dropreg.read(file, "y"), folds=2)
    expected = dropreg.predict(near.model, file).predicted
    FRAME.assign(y=1.7e9 + Y).to_csv(file, index=False)
    far = dropreg.train(dropreg.read(file, "y"), folds=2)
    far.model.save(tmp_path / "model.npz")
    assert far.scores.r2 == pytest.approx(near.scores.r2, 1e-5)
    found = dropreg.predict(tmp_path / "model.npz", file).predicted
    np.testing.assert_allclose(np.array(found) - 1.7e9, expected, atol=0.01)


def test_the_interval_of_r2_covers_also_when_rows_come_in_groups():
    rng, groups, covered = np.random.default_rng(0), np.arange(300) // 5, []
    for _ in range(400):
        signal, noise = rng.normal(size=(2, 60))[:, groups]
        found = [Numbers().score(signal[:, None], signal + noise, each) for each in (groups, None)]
        covered.append([low < 0.5 < high for _, (low, high), *_ in found])
    grouped, naive = np.mean(covered, 0)
    assert naive < 0.75 < 0.9 < grouped < 0.99


@pytest.mark.slow
def test_the_regressors_coefficients_are_those_of_ridge():
    x, y = load_diabetes(return_X_y=True, scaled=False)
    model = dropreg.DropoutRegressor(keep=None, l2=0.25).fit(x, y)
    expected = Ridge(0.25 * len(y)).fit(x / x.std(0), y).coef_ / x.std(0)
    np.testing.assert_allclose(model.coef_, expected, rtol=1e-2)
    np.testing.assert_allclose(model.predict(x), x @ model.coef_ + model.intercept_, rtol=1e-4)
    thinned = dropreg.DropoutRegressor(keep=0.8).fit(x, y)
    assert np.abs((thinned.coef_ - expected) * x.std(0)).max() < 0.1 * (expected * x.std(0)).max()
    assert not hasattr(dropreg.DropoutRegressor("mlp", epochs=1).fit(x, y), "coef_")
