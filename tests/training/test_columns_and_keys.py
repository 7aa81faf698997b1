"""A frame's columns are not taken by position, and every kind of key gives the same sweep."""

import jax
import numpy as np
import pandas as pd
import pytest

import dropreg
from dropreg import penalty

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(20, 3)), columns=["age", "dose", "mass"])
Y = pd.DataFrame(RNG.normal(size=(20, 2)), columns=["low", "high"])
TURNED = X[X.columns[::-1]]


def test_frames_with_other_columns_are_refused_everywhere(tmp_path):
    model = dropreg.LinearRegression(2)
    dropreg.fit(KEY, model, X, Y, epochs=1).save(tmp_path / "model")
    fitted = dropreg.load(tmp_path / "model")
    classifier = dropreg.DropoutClassifier(epochs=1).fit(X, Y.low > 0)
    for call in [
        lambda: fitted.predict(TURNED),
        lambda: fitted.last_layer(TURNED),
        lambda: penalty.exact(fitted, TURNED, Y, keep=0.8),
        lambda: dropreg.mc_dropout(KEY, classifier.fitted_, TURNED),
        lambda: dropreg.fit(KEY, model, X, Y, validation=(TURNED, Y)),
        lambda: dropreg.fit(KEY, model, TURNED, Y, init=fitted),
    ]:
        with pytest.raises(ValueError, match="column 0 is 'mass', not 'age'"):
            call()
    with pytest.raises(ValueError, match="column 0 is 'high', not 'low'"):
        penalty.exact(fitted, X, Y[["high", "low"]], keep=0.8)
    for same in TURNED[list(fitted.columns.x)], X.to_numpy(), pd.DataFrame(X.to_numpy()):
        np.testing.assert_array_equal(fitted.predict(same), fitted.predict(X))


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_batched_keys_of_any_kind_act_as_they_do_alone(impl):
    keys, model = (
        jax.random.split(jax.random.key(0, impl=impl), 2),
        dropreg.MLP((8,), 2, loss="squared"),
    )
    options = {"regularizer": dropreg.Regularizer(keep=0.6), "epochs": 2}
    swept = dropreg.sweep(keys, [dropreg.Setting(model, **options)], X, Y)
    alone = dropreg.fit(keys[1], model, X, Y, **options)
    np.testing.assert_allclose(swept[1].history["loss"], alone.history["loss"], rtol=1e-5)

    def sampled(key):
        return dropreg.mc_dropout(key, alone, X[:2]).mean

    np.testing.assert_allclose(jax.vmap(sampled)(keys)[1], sampled(keys[1]), rtol=1e-4)
