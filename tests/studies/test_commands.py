import dataclasses
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import metrics
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.utils.estimator_checks import check_estimator

import dropreg
from dropreg import Regularizer, penalty
from dropreg.cli.main import main
from dropreg.studies.predictor import as_predictor
from dropreg.studies.recalibration import fit_recalibration
from dropreg.studies.scores import Classes

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(60, 4)), columns=list("abcd"))
FRAME["kind"] = np.where(FRAME["a"] + 0.3 * RNG.normal(size=60) > 0, "=1+1", "$x^{$")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("data.csv", index=False)
    return "data.csv"


def run(capsys, *words):
    assert main(words) == 0
    return capsys.readouterr().out


@pytest.mark.slow
def test_train_then_predict_and_gap(file, capsys, tmp_path):
    result = json.loads(run(capsys, "train", file, "--target", "kind", "--keep", "0.7", "--json"))
    assert (result["samples"], result["features"], result["out"]) == (60, 4, "dropreg-train-1")
    assert result["accuracy"] == np.trace(result["confusion"]) / 60 > 0.8
    names = {path.name for path in (tmp_path / result["out"]).iterdir()}
    assert names == {"model.npz", "results.json", "out-of-fold.csv", "weights.csv"} | {
        f"{name}.png" for name in ("learning-curves", "confusion", "roc", "weights")
    }

    FRAME[list("dcba")].to_csv("new.csv", index=False)
    table = pd.read_csv(io.StringIO(run(capsys, "predict", result["out"], "new.csv")))
    fitted, x = dropreg.load("dropreg-train-1/model.npz"), FRAME[list("abcd")].to_numpy()
    np.testing.assert_allclose(table["P(=1+1)"], fitted.outputs(x)[:, 0], atol=1e-5)
    assert set(table["class"]) == {"'=1+1", "$x^{$"}
    head, features = fitted.last_layer(x)
    masks = RNG.random((4000, 1, 4)) < 0.7
    z = np.asarray(features) * masks / 0.7 @ head.kernel + head.bias
    assert abs(table["uncertainty"].mean() - (1 / (1 + np.exp(-z))).std(0).mean()) < 0.01

    gap = json.loads(run(capsys, "gap", result["out"], "new.csv", "--json"))
    assert gap["penalty"] == pytest.approx(
        float(penalty.exact(fitted, x, np.ones(60), keep=0.7)), 1e-5
    )
    assert gap["inference_gap"] < 0
    assert "anisotropy" in run(capsys, "gap", result["out"], "new.csv")


@pytest.mark.slow
def test_gap_measures_the_whole_model_against_labels_if_there_are_any(capsys, tmp_path):
    x, y = load_iris(return_X_y=True, as_frame=True)
    names = np.array(["setosa", "versicolor", "virginica"])[y]
    regularizer = dropreg.Regularizer(keep={"hidden_0": 0.6, "hidden_1": 0.9})
    setting = dropreg.Setting(dropreg.MLP((5, 5), 3), regularizer=regularizer, learning_rate=0.1)
    study = dropreg.train(dropreg.read("iris"), model=setting, folds=2)
    study.model.save(model := tmp_path / "model.npz")
    fitted, ids = study.model.fitted, [f"p{row}" for row in range(150)]
    x.assign(id=ids).to_csv(bare := tmp_path / "bare.csv", index=False)
    pd.DataFrame({"id": ids, "target": names})[::-1].to_csv(tmp_path / "labels.csv", index=False)
    x.assign(target=np.where(y == 0, "", names)).to_csv(tmp_path / "part.csv", index=False)

    for words, labels, targets in [
        (["iris"], "file", y),
        ([bare, "--labels", tmp_path / "labels.csv"], "file", y),
        ([tmp_path / "part.csv"], "file", np.where(y == 0, -100, y)),
        ([bare], "predicted", fitted.outputs(x)),
    ]:
        found = json.loads(run(capsys, "gap", *map(str, (model, *words)), "--json"))
        assert (found["labels"], found["keep"]) == (labels, fitted.keep)
        truth = float(penalty.exact(fitted, x, targets))
        assert found["penalty"] == pytest.approx(truth, rel=1e-4)
    assert [layer["layer"] for layer in found["layers"]] == ["hidden_0", "hidden_1"]
    alone = float(penalty.exact(fitted, x, targets, keep={"hidden_0": 1}))
    assert found["layers"][1]["penalty"] == pytest.approx(alone, rel=1e-4)
    assert alone < truth / 2
    text = run(capsys, "gap", str(model), str(bare))
    assert all(words in text for words in ("own predictions", "hidden_1", "interaction"))

    x.assign(target="rose").to_csv(bare, index=False)
    with pytest.raises(ValueError, match="holds 'rose', but the model's classes are 'setosa'"):
        dropreg.gap(model, bare)


def test_a_model_saved_in_the_first_format_still_predicts(tmp_path):
    new = tmp_path / "new.csv"
    new.write_text("colour,size\nRed,9\nblue,1\n")
    predictions = dropreg.predict(Path(__file__).with_name("classifier-v1.npz"), new)
    assert predictions.predicted == ["large", "small"]
    assert predictions.uncertainty.min() > 0


def test_a_model_in_the_first_format_reads_files_as_it_did(tmp_path):
    """Version 0.2.0 saved the model, and gave the probabilities in the file's last column."""
    folder = Path(__file__).parent
    expected = pd.read_csv(folder / "awkward-v1.csv")["chance"]
    as_predictor(folder / "awkward-v1.npz").save(tmp_path / "again.npz")
    for model in folder / "awkward-v1.npz", tmp_path / "again.npz":
        found = dropreg.predict(model, folder / "awkward-v1.csv").probabilities
        np.testing.assert_allclose(found[:, 1], expected, atol=1e-6)
    # In some files, that version took UTF-8 for Windows-1252.
    model = as_predictor(model)
    model.features[0] = model.features[0]._replace(name="AÎ242")
    model.features[4] = model.features[4]._replace(categories=("1.1", "5", "ã©1"))
    found = dropreg.predict(model, folder / "awkward-v1.csv").probabilities
    np.testing.assert_allclose(found[:, 1], expected, atol=1e-6)


def test_earlier_results_are_kept_unless_asked(file, capsys, tmp_path):
    words = "train", file, "--target", "kind", "--epochs", "2"
    for _ in range(2):
        run(capsys, *words)
    saved = tmp_path / "dropreg-train-2" / "results.json"
    before = saved.read_text()
    (tmp_path / "killed" / ".k3j_x9aa").mkdir(parents=True)
    run(capsys, *words, "--out", "killed")
    assert main([*words, "--out", "dropreg-train-2", "--seed", "1"]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert saved.read_text() == before
    run(capsys, *words, "--out", "dropreg-train-2", "--seed", "1", "--overwrite")
    assert json.loads(saved.read_text())["seed"] == 1


@pytest.mark.slow
def test_compare_prints_a_ranking_and_draws_it(capsys, tmp_path):
    text = run(capsys, "compare", "wine", "--folds", "3", "--epochs", "20", "--out", str(tmp_path))
    result = json.loads((tmp_path / "results.json").read_text())
    assert "within noise" in text
    assert (result["nested"], sum(each["picked"] for each in result["ranking"])) == (True, 3)
    assert result["accuracy"] > 0.9
    assert (tmp_path / "comparison.png").stat().st_size > 0


@pytest.mark.parametrize("classes", [2, 3])
def test_nothing_in_a_folds_prediction_sees_that_folds_labels(classes, monkeypatch):
    data, fold = dropreg.read("wine"), np.arange(178) % 3
    data = dataclasses.replace(data, y=data.y % classes, classes=data.classes[:classes])
    monkeypatch.setattr("dropreg.studies.selection.assign_folds", lambda *_: fold)
    options = {
        "regularizers": [Regularizer(l2=l2) for l2 in (0, 0.01, 0.5)],
        "folds": 3,
        "epochs": 20,
    }
    honest = dropreg.compare(data, **options)
    wrong = np.where(fold == 0, (data.y + 1) % classes, data.y)
    changed = dropreg.compare(dataclasses.replace(data, y=wrong), **options)
    np.testing.assert_array_equal(honest.logits[fold == 0], changed.logits[fold == 0])
    assert not np.allclose(honest.logits[fold == 1], changed.logits[fold == 1])
    p = special.softmax(honest.logits, 1)
    area = metrics.roc_auc_score(data.y, p if classes > 2 else p[:, 1], multi_class="ovr")
    assert honest.scores.auc == pytest.approx(area)
    assert honest.scores.log_loss == pytest.approx(metrics.log_loss(data.y, p))


def test_recalibration_is_lda_and_folds_into_the_saved_model():
    data = dropreg.read("wine")
    fitted = dropreg.train(data, folds=3, epochs=2).model.fitted
    logits = np.asarray(fitted.logits(data.x), float)
    recalibration = fit_recalibration(logits, data.y)
    centred = (logits - logits.mean(1, keepdims=True))[:, :2]
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(centred, data.y).predict_proba(centred)
    np.testing.assert_allclose(recalibration.fold_into(fitted).outputs(data.x), expected, atol=0.01)


@pytest.mark.slow
def test_pure_noise_scores_at_chance(tmp_path):
    accuracies = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        np.savez(tmp_path / "noise.npz", x=rng.normal(size=(60, 200)), y=np.arange(60) // 30)
        accuracies.append(
            dropreg.compare(
                dropreg.read(tmp_path / "noise.npz"), folds=3, epochs=10
            ).scores.accuracy
        )
    assert abs(np.mean(accuracies) - 0.5) < 0.08


def test_differences_within_noise():
    def chance(fewer, groups=None):
        first, second = (np.eye(2)[(np.arange(100) < hits) * 1] for hits in (90, 90 - fewer))
        return Classes(["a", "b"]).chance_of_gap(first, second, np.ones(100), groups)

    assert [chance(0), chance(4), chance(7)] == pytest.approx([1, 2 / 2**4, 2 / 2**7])
    assert chance(7, np.arange(100) // 5) == pytest.approx(2 / 2**2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train data.csv", "--target"),
        ("train data.csv --target knd", "did you mean 'kind'"),
        ("train data.csv --target kind --folds 40", "rows for 40 folds"),
        ("train data.csv --target kind --model forest", "unknown model"),
        ("train data.csv --target kind --keep 2", "keep"),
        ("train data.csv --target kind --class-weight 3", "CLASS=WEIGHT"),
        ("train data.csv --target kind --class-weight other=3", "unknown class 'other'"),
        ("train data.csv --target a --class-weight balanced", "is numeric"),
        ("train data.csv --target a --positive 1", "two classes"),
        ("train data.csv --target kind --task regression", "needs numbers"),
        ("compare absent.csv --target kind", "no such file"),
        ("predict absent data.csv", "no model"),
        ("gap data.csv data.csv", "not a dropreg model"),
    ],
)
def test_mistakes_get_one_line(words, message, file, capsys):
    assert main(words.split()) == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("dropreg: ")
    assert message in last


@pytest.mark.parametrize("kind", [dropreg.DropoutClassifier, dropreg.DropoutRegressor])
def test_the_scikit_learn_estimators(kind):
    check_estimator(kind(epochs=30))
