"""Scores of two classes, wild cells, and new files that must fit the model."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import dropreg
from dropreg.cli.main import main
from dropreg.studies.scores import Classes

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 8))
ILL = X[:, 0] - X[:, 1] / 2 + RNG.normal(size=200) > 1.7
FRAME = pd.DataFrame(8 + X).add_prefix("g").assign(dx=np.where(ILL, "case", "control"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="module")
def saved(folder):
    def saved(frame, name="new.csv"):
        frame.to_csv(folder / name, index=False)
        return folder / name

    return saved


@pytest.fixture(scope="module")
def study(saved):
    return dropreg.train(dropreg.read(saved(FRAME), "dx"))


def test_scores_of_two_classes(study):
    table, scores = study.out_of_fold, study.scores
    called = table["class"] == "case"
    assert (scores.positive, scores.sensitivity) == ("case", called[ILL].mean())
    assert scores.specificity == pytest.approx(1 - called[~ILL].mean())
    assert scores.auc == pytest.approx(metrics.roc_auc_score(ILL, table["P(case)"]))
    hits = stats.binomtest(int((called == ILL).sum()), 200)
    assert scores.accuracy_interval == pytest.approx(tuple(hits.proportion_ci(method="wilson")))
    assert f"finds only {called[ILL].sum()} of the {ILL.sum()} rows of 'case'" in repr(study)
    favours = study.weights.set_index("feature")["favours"]
    assert (favours.index[0], favours["g0"], favours["g1"]) == ("g0", "case", "control")


def test_copies_of_rows_do_not_narrow_the_interval(study):
    outputs, y, scoring = study.logits, study.data.y, Classes(study.data.classes)
    rows = np.repeat(np.arange(200), 4)
    copied = scoring.score(outputs[rows], y[rows], rows).accuracy_interval
    assert copied == pytest.approx(study.scores.accuracy_interval)


@pytest.mark.parametrize("class_weight", ["balanced", {"case": 4}])
def test_class_weights_are_scikit_learns(class_weight, study):
    x, y = (X - X.mean(0)) / X.std(0), FRAME["dx"]
    total = 200 if class_weight == "balanced" else 200 + 3 * ILL.sum()
    expected = LogisticRegression(C=1 / (0.02 * total), class_weight=class_weight, tol=1e-8).fit(
        x, y
    )
    model = dropreg.DropoutClassifier(keep=None, l2=0.01, class_weight=class_weight).fit(x, y)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=2e-3)
    np.testing.assert_allclose(model.intercept_, expected.intercept_, atol=2e-3)
    weighted = dropreg.train(study.data, class_weight=class_weight)
    np.testing.assert_allclose(
        weighted.model.fitted.outputs(8 + X)[:, 0], expected.predict_proba(x)[:, 1], atol=2e-3
    )
    assert weighted.scores.sensitivity > study.scores.sensitivity + 0.15


def test_weights_of_several_classes_and_of_wide_data(saved):
    rng, y = np.random.default_rng(1), np.arange(60) % 3
    x = rng.normal(size=(60, 150)) + 4 * np.eye(150)[y]
    frame = pd.DataFrame(x * np.geomspace(0.01, 100, 150)).add_prefix("g").assign(y=y)
    study = dropreg.train(dropreg.read(saved(frame), "y"), folds=3)
    top = study.weights[:3].sort_values("feature")
    assert study.model.fitted.path == "row_space"
    assert top[["feature", "class", "chosen"]].to_numpy().tolist() == [
        [f"g{i}", str(i), 1] for i in range(3)
    ]
    kernel, bias = study.model.fitted.coefficients()
    expected = special.softmax(study.data.x @ kernel + bias, 1)
    np.testing.assert_allclose(study.model.fitted.outputs(study.data.x), expected, atol=1e-5)


def test_predict_scores_the_rows_that_have_labels(study, saved, folder, capsys):
    study.model.save(folder / "model.npz")
    frame = FRAME.assign(id=[f"p{i}" for i in range(200)])
    labels = saved(frame[["id", "dx"]][:49:-1], "labels.csv")
    words = "predict", folder / "model.npz", saved(frame.drop(columns="dx")), "--labels", labels
    assert main([*map(str, words), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    called = np.array([row["class"] for row in found["predictions"]])
    assert (found["scored"], found["accuracy"]) == (150, np.mean((called == FRAME["dx"])[50:]))
    one = dropreg.predict(study.model, saved(FRAME[:1]))
    assert (one.scores.auc, one.scores.sensitivity) == (None, None)
    other = dropreg.predict(study.model, saved(FRAME.assign(dx="pending")))
    assert other.scores is None
    assert "'pending'" in other.notes[-1]


@pytest.mark.parametrize("rows", [1, 200])
def test_logged_and_unlogged_columns_are_told_apart(rows, study, saved):
    linear = (2 ** FRAME.iloc[:, :8]).assign(dx=FRAME["dx"])
    unlogged = dropreg.train(dropreg.read(saved(linear), "dx")).model
    for model, frame in (study.model, linear), (unlogged, FRAME):
        with pytest.raises(ValueError, match=r"columns are on another scale .*'g0'"):
            dropreg.predict(model, saved(frame[:rows]))
    assert len(dropreg.predict(unlogged, saved(FRAME[:rows]), any_scale=True).ids) == rows


@pytest.mark.parametrize("factor", [1000, 2.2, 0.01])
def test_one_column_in_another_unit(factor, study, saved):
    with pytest.raises(ValueError, match=r"1 columns .*\('g3'\)"):
        dropreg.gap(study.model, saved(FRAME.assign(g3=factor * FRAME["g3"])[:5]))


def test_new_rows_from_the_same_source_are_never_refused(study, saved):
    rng = np.random.default_rng(2)
    for rows in [1, 1, 1, 2, 3, 3, 10, 10] * 4:
        frame = pd.DataFrame(8 + rng.normal(size=(rows, 8))).add_prefix("g")
        assert dropreg.predict(study.model, saved(frame)).notes == []


def test_a_few_rows_of_a_skewed_column_are_not_another_scale(saved):
    frame = FRAME.assign(g7=np.exp(3 * X[:, 7]))
    model = dropreg.train(dropreg.read(saved(frame), "dx")).model
    for start in range(0, 200, 10):
        assert dropreg.predict(model, saved(frame[start : start + 10])).scored == 10


@pytest.mark.parametrize(("cells", "rows"), [("", 10), ("8.1 mg/dL", 1)])
def test_a_column_without_numbers_is_as_good_as_absent(cells, rows, study, saved):
    path = saved(FRAME.assign(g0=cells)[:rows])
    with pytest.raises(ValueError, match=r"'g0' holds .* --allow-missing"):
        dropreg.predict(study.model, path)
    assert dropreg.predict(study.model, path, allow_missing=True).scored == rows


def test_wild_cells_are_named_and_do_not_ruin_a_model(study, saved):
    frame = FRAME.copy()
    frame.loc[[3, 50], "g0"] = 8000, 9000
    wild = dropreg.train(dropreg.read(saved(frame), "dx"))
    assert "'g0' is 9000 in sample '51', 'g0' is 8000 in sample '4'" in wild.notes[0]
    assert wild.scores.auc > study.scores.auc - 0.06
    assert wild.scores.log_loss < 0.6
    assert "'g0' is 8000" in dropreg.predict(study.model, saved(frame[3:4])).notes[0]


@pytest.mark.parametrize(("offset", "size"), [(1.7e9, 1), (0, 1e-25), (0, 1e25)])
def test_columns_of_any_size_give_the_same_model(offset, size, study, saved):
    frame = FRAME.assign(g0=offset + size * X[:, 0])
    other = dropreg.train(dropreg.read(saved(frame), "dx"))
    np.testing.assert_allclose(other.logits, study.logits, atol=1e-3)
    np.testing.assert_allclose(other.weights["weight"], study.weights["weight"], atol=1e-3)
    expected = dropreg.predict(study.model, saved(FRAME[:1])).probabilities
    np.testing.assert_allclose(
        dropreg.predict(other.model, saved(frame[:1])).probabilities, expected, atol=1e-3
    )
