import jax
import numpy as np
import pytest

import dropreg
from dropreg import Regularizer, Setting
from dropreg.training.cross_validation import assign_folds

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, Y = RNG.normal(3, 2, size=(53, 80)), (np.arange(53) % 3 == 0).astype(int)
MODEL = dropreg.LogisticRegression()


@pytest.mark.parametrize("standardize", [False, True])
def test_each_fold_equals_a_fit_on_the_other_rows(standardize):
    choices = [{"regularizer": Regularizer(l2=0.1)}, {"regularizer": Regularizer(l1=0.1)}]
    settings = [Setting(MODEL, epochs=3, learning_rate=0.003, **choice) for choice in choices]
    results = dropreg.cross_validate(
        KEY, settings, X, Y, folds=3, standardize=standardize, curves=True
    )
    assert [result.path for result in results] == ["row_space", "direct"]
    for choice, result in zip(choices, results, strict=True):
        assert np.ptp(np.bincount(result.fold[Y == 1])) <= 1
        for fold in range(3):
            test = result.fold == fold
            options = choice | {"epochs": 3, "learning_rate": 0.003, "standardize": standardize}
            alone = dropreg.fit(KEY, MODEL, X[~test], Y[~test], **options)
            np.testing.assert_allclose(result.outputs[test], alone.outputs(X[test]), atol=1e-4)
            assert result.accuracy[fold] == np.mean(np.asarray(alone.predict(X[test])) == Y[test])
            curve = result.histories[fold]["validation_loss"]
            np.testing.assert_allclose(curve[-1], result.loss[fold], rtol=1e-4)


def test_groups_stay_whole_and_early_stopping_never_sees_held_out_targets():
    groups, y = np.arange(53) // 3, X[:, 0].copy()
    settings = [Setting(dropreg.LinearRegression(), patience=2, epochs=30, learning_rate=0.003)]

    def validate(y):
        return dropreg.cross_validate(KEY, settings, X, y, groups=groups, standardize=True)[0]

    first = validate(y)
    assert all(len(set(first.fold[groups == group])) == 1 for group in groups)
    assert first.accuracy is None
    held_out = first.fold == 0
    second = validate(np.where(held_out, -y, y))
    np.testing.assert_array_equal(first.outputs[held_out], second.outputs[held_out])
    assert not np.allclose(first.outputs[~held_out], second.outputs[~held_out])


def test_a_diverged_fold_scores_nan():
    settings = [Setting(dropreg.LinearRegression(), learning_rate=1.0, epochs=5)]
    with pytest.warns(RuntimeWarning, match="diverged"):
        (result,) = dropreg.cross_validate(KEY, settings, X, X[:, 0])
    assert np.isnan(result.loss).all()
    assert all(result.diverged_at)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"folds": 1}, "folds"),
        ({"folds": 20}, "class 1 has only 18 rows for 20 folds"),
        ({"groups": np.arange(53) % 2}, "at least 5 groups"),
        ({"groups": [1, 2]}, "groups must have shape"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        dropreg.cross_validate(KEY, [Setting(MODEL)], X, Y, **change)


def test_folds_of_groups_are_stratified():
    groups = np.arange(200) // 2
    classes = (np.random.default_rng(0).permutation(100) < 20)[groups]
    assert np.bincount(assign_folds(0, 200, 5, classes, groups), classes).tolist() == [8] * 5
