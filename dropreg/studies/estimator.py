"""A scikit-learn classifier over `fit`."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from dropreg.networks.regularizer import Regularizer
from dropreg.studies.defaults import default_setting
from dropreg.studies.scores import class_logits
from dropreg.training.columns import Columns
from dropreg.training.fitting import sweep
from dropreg.training.scaling import Standardize


class DropoutClassifier(ClassifierMixin, BaseEstimator):
    """A dropreg model with scikit-learn's interface. It standardises, and imputes NaN by the mean.

    Args:
        model: A name that `train` takes.
        keep, l1, l2, max_norm, unit_norm: As in `Regularizer`.
        epochs, learning_rate, batch_size: By default, chosen from the data's shape.
        random_state: A seed.

    Attributes:
        fitted_: The `Fitted` model, for the penalty and gap functions.
    """

    def __init__(
        self,
        model: str = "logistic",
        *,
        keep: float | None = 0.8,
        l1: float | None = None,
        l2: float | None = None,
        max_norm: float | None = None,
        unit_norm: bool | None = None,
        epochs: int | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.model = model
        self.keep = keep
        self.l1 = l1
        self.l2 = l2
        self.max_norm = max_norm
        self.unit_norm = unit_norm
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def fit(self, X: Any, y: Any) -> Self:
        columns = Columns.of(X)
        X, y = validate_data(self, X, y, ensure_all_finite="allow-nan")
        check_classification_targets(y)
        self.classes_, indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y needs at least two classes, but has one class")
        setting = dataclasses.replace(
            default_setting(self.model, len(X), self.n_features_in_, len(self.classes_)),
            regularizer=Regularizer(**self._given("keep", "l1", "l2", "max_norm", "unit_norm")),
            **self._given("epochs", "learning_rate", "batch_size"),
        )
        key = jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))
        scaling = Standardize(missing=np.nan)
        (fitted,) = sweep(key, [setting], X, indices, standardize=scaling, progress=False)
        self.fitted_ = dataclasses.replace(fitted, columns=columns)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, ensure_all_finite="allow-nan")
        return special.softmax(class_logits(np.asarray(self.fitted_.logits(X))), 1)

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]
