"""scikit-learn estimators over `fit`."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, Self

import jax
import numpy as np
import numpy.typing as npt
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from dropreg.networks.regularizer import Regularizer
from dropreg.studies.defaults import can_solve, default_setting, with_regularizer
from dropreg.studies.scores import class_logits, class_weights
from dropreg.training.cohorts import Run
from dropreg.training.columns import Columns
from dropreg.training.fitting import fit_run
from dropreg.training.response import Response
from dropreg.training.scaling import Fenced, Standardize


class _Estimator(BaseEstimator):
    def __init__(
        self,
        model: str = "linear",
        *,
        keep: float | None = 0.8,
        l1: float | None = None,
        l2: float | None = None,
        max_norm: float | None = None,
        unit_norm: bool | None = None,
        epochs: int | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _fit(
        self, X: np.ndarray, y: np.ndarray, columns: Columns, classes: int, response: Response
    ) -> Self:
        schedule = self._given("epochs", "learning_rate", "batch_size")
        setting = dataclasses.replace(
            default_setting(self.model, len(X), X.shape[1], classes), **schedule
        )
        setting = with_regularizer(
            setting,
            Regularizer(**self._given("keep", "l1", "l2", "max_norm", "unit_norm")),
            not schedule and can_solve(setting, *X.shape),
            *X.shape,
        )
        key = jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))
        scaler = (Standardize if X.dtype.itemsize == 1 else Fenced)(missing=np.nan)
        fitted = fit_run(Run(setting, key, scaler), X, y, response, progress=False)
        self.fitted_ = dataclasses.replace(fitted, columns=columns)
        return self

    def _logits(self, X: npt.ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, ensure_all_finite="allow-nan")
        return self.fitted_.host_logits(X)

    def _coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self)
        try:
            return self.fitted_.coefficients()
        except ValueError as error:  # scikit-learn asks with `hasattr`
            raise AttributeError(str(error)) from error


class DropoutRegressor(RegressorMixin, _Estimator):
    """A dropreg model with scikit-learn's interface, which trains as `train` does.

    It standardises the inputs and the target, pulls in wild cells, and imputes NaN by the mean.

    Args:
        model: A name that `train` takes.
        keep, l1, l2, max_norm, unit_norm: As in `Regularizer`.
        epochs, learning_rate, batch_size: Any of them makes a linear model train by SGD.
        random_state: A seed.

    Attributes:
        fitted_: The `Fitted` model, for the penalty and gap functions.
        coef_, intercept_: A linear model's, in the units of X and y.
    """

    def fit(self, X: npt.ArrayLike, y: npt.ArrayLike) -> Self:
        columns = Columns.of(X)
        X, y = validate_data(self, X, y, ensure_all_finite="allow-nan", y_numeric=True)
        return self._fit(X, y.astype(float), columns, 0, Response(rescale=True))

    def predict(self, X: npt.ArrayLike) -> np.ndarray:
        return self._logits(X)[:, 0]

    @property
    def coef_(self) -> np.ndarray:
        return self._coefficients()[0][:, 0]

    @property
    def intercept_(self) -> float:
        return float(self._coefficients()[1][0])


class DropoutClassifier(ClassifierMixin, _Estimator):
    """Like `DropoutRegressor`, for classes.

    `class_weight` is "balanced", or a mapping from some classes to the weights of their rows.
    `coef_` has one row for two classes, and otherwise one for each.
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
        class_weight: str | Mapping[Hashable, float] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        super().__init__(
            model,
            keep=keep,
            l1=l1,
            l2=l2,
            max_norm=max_norm,
            unit_norm=unit_norm,
            epochs=epochs,
            learning_rate=learning_rate,
            batch_size=batch_size,
            random_state=random_state,
        )
        self.class_weight = class_weight

    def fit(self, X: npt.ArrayLike, y: npt.ArrayLike) -> Self:
        columns = Columns.of(X)
        X, y = validate_data(self, X, y, ensure_all_finite="allow-nan")
        check_classification_targets(y)
        self.classes_, indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y needs at least two classes, but has one class")
        response = Response(class_weight=class_weights(self.classes_, self.class_weight))
        return self._fit(X, indices, columns, len(self.classes_), response)

    def predict_proba(self, X: npt.ArrayLike) -> np.ndarray:
        return special.softmax(class_logits(self._logits(X)), 1)

    def predict(self, X: npt.ArrayLike) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    @property
    def coef_(self) -> np.ndarray:
        return self._coefficients()[0].T

    @property
    def intercept_(self) -> np.ndarray:
        return self._coefficients()[1]
