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
from dropreg.studies.association import beyond_chance
from dropreg.studies.scores import Classes
from dropreg.studies.suspects import check_codes, wild_targets
from dropreg.training.scaling import Standardize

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
    expected = LogisticRegression(alpha=0.02 * total, class_weight=class_weight, tol=1e-8).fit(x, y)
    model = dropreg.DropoutClassifier(keep=None, l2=0.01, class_weight=class_weight).fit(x, y)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=2e-3)
    np.testing.assert_allclose(model.intercept_, expected.intercept_, atol=2e-3)
    weighted = dropreg.train(
        study.data, class_weight=class_weight, regularizer=dropreg.Regularizer(l2=0.01)
    )
    np.testing.assert_allclose(
        weighted.model.fitted.outputs(8 + X)[:, 0], expected.predict_proba(x)[:, 1], atol=2e-3
    )
    assert weighted.scores.sensitivity > study.scores.sensitivity + 0.15


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("column", "code", "cells"),
    [("g0", -999, 1), ("g1", -999, 60), ("g1", 999.9, 3), ("flag", 99, 9), ("income", -9, 9)],
)
def test_a_code_for_missing_values_is_a_question(column, code, cells, saved):
    frame = FRAME.assign(
        flag=1 * (X[:, 2] > 0), income=np.exp(8 + X[:, 3]), age=99 - FRAME.index % 60
    )
    check_codes(dropreg.read(saved(frame), "g0"))
    frame.loc[: cells - 1, column] = code
    with pytest.raises(ValueError, match=rf"{cells} of the cells of '{column}'.*--missing {code},"):
        dropreg.train(dropreg.read(path := saved(frame), "g0"))
    for answer in "missing", "not_missing":
        check_codes(dropreg.read(path, "g0", **{answer: str(code)}))


def test_wild_targets_are_named(saved):
    frame = FRAME.assign(g0=1.7e9 + X[:, 0])
    assert wild_targets(dropreg.read(saved(frame), "g0")) == []
    frame = FRAME.copy()
    frame.loc[[3, 50], "g0"] = 812, -500
    (note,) = dropreg.train(dropreg.read(saved(frame), "g0")).notes
    assert "812 in sample '4', -500 in sample '51'" in note


def test_shifted_codes_and_some_rows_in_another_unit(saved):
    frame = FRAME.assign(g5=1 * (X[:, 5] > 1.4), g6=100 + 20 * X[:, 6], g7=np.exp(1 + X[:, 7]))
    model = dropreg.train(dropreg.read(saved(frame), "dx")).model

    def notes(new, **options):
        return " ".join(dropreg.predict(model, saved(new), **options).notes)

    def mixed(rows):
        return frame.assign(g6=frame["g6"] / np.where(frame.index < rows, 18, 1))

    assert notes(frame) == notes(frame[:1]) == ""
    changed = frame.assign(g5=frame["g5"] + 1), mixed(30), frame.assign(g7=10 * frame["g7"])
    for name, new in zip(["g5", "g6", "g7"], changed, strict=True):
        with pytest.raises(ValueError, match=rf"outside their range .*'{name}'.*--any-scale"):
            notes(new)
        assert f"'{name}' ran from" in notes(new, any_scale=True)
    assert "in sample '1' (1 of 200 samples)" in notes(mixed(1))
    assert "'g0' ran from" in notes(frame[:1].assign(g0=16))
    frame.loc[6, ["g0", "g1", "g2"]] *= 2.2
    assert "in sample '7', so do not trust" in notes(frame)


def test_weights_are_those_of_the_positive_class(study):
    other = dropreg.train(study.data, positive="control")
    for each, name, sign in (study, "case", 1), (other, "control", -1):
        first = each.weights.iloc[0]
        assert (np.sign(first["weight"]), np.sign(first["per_unit"])) == (sign, sign)
        assert (first["feature"], first["favours"]) == ("g0", "case")
        picture = each._pictures()["weights.png"]
        assert f"log-odds of '{name}'" in picture.axes[0].get_xlabel()
        assert picture.legends[0].texts[1].get_text() == f"a higher value favours dx = {name}"


@pytest.mark.parametrize("features", [8, 150])
def test_noise_is_not_chosen(features, saved):
    frame = pd.DataFrame(np.random.default_rng(1).normal(size=(60, features))).add_prefix("g")
    study = dropreg.train(dropreg.read(saved(frame.assign(y=np.arange(60) % 2)), "y"), folds=3)
    assert study.weights["chosen"].max() == 0
    # The wide draw happens to score above chance, and still has no chosen feature.
    title = study._pictures()["weights.png"].get_suptitle()
    assert ("may be noise" in title) == ("not clearly better" in str(study)) == (features == 8)


def associated(x, y, groups=None):
    x = x.astype(np.float32)
    return beyond_chance(x, Standardize().fit(x, np.arange(len(x))), y[:, None], groups)[:, 0]


@pytest.mark.parametrize("kind", ["narrow", "wide", "people"])
def test_noise_seldom_passes_for_an_association(kind):
    rng, person = np.random.default_rng(0), np.arange(200) // (5 if kind == "people" else 1)
    groups, width = person if kind == "people" else None, 300 if kind == "wide" else 10
    draws = (rng.normal(size=(200, 1 + width))[person] for _ in range(200))
    assert np.mean([associated(x[:, 1:], x[:, 0], groups).any() for x in draws]) <= 0.05


def test_effects_within_people_or_behind_another_feature_are_found():
    after = np.arange(200) % 2
    found = associated(X + np.outer(after, np.arange(8) == 0), after, np.arange(200) // 2)
    assert np.flatnonzero(found).tolist() == [0]
    x = np.column_stack([X[:, 0], X[:, 0] + X[:, 1] / 10, X[:, 2]])
    assert associated(x, X[:, 1] + X[:, 3] / 2).tolist() == [True, True, False]
