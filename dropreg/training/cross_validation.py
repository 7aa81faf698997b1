"""Cross-validation of many settings, with nothing fitted to the held-out rows."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from sklearn import model_selection

from dropreg.core.checks import check_count, check_key
from dropreg.core.objective import Objective
from dropreg.training.cohorts import Run
from dropreg.training.fitted import class_indices
from dropreg.training.fitting import check_data, check_settings, check_standardize
from dropreg.training.holdout import HeldOut, hold_out
from dropreg.training.loop import Split
from dropreg.training.scaling import Standardize
from dropreg.training.setting import Setting
from dropreg.training.step import model_targets

# Early stopping watches one part in this many of each fold's training rows.
_STOPPING_PARTS = 5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """One setting's results on held-out rows. What a diverged fold would have given is NaN.

    Attributes:
        setting: The setting.
        fold: The fold in which each row was held out, (n,).
        outputs: Each row's probabilities or regression values from that fold's model, (n, k).
        loss: The mean held-out data loss of each fold.
        accuracy: Likewise, for classifiers; else None.
        histories: Each fold's training history.
        diverged_at: For each fold, the epoch or None.
        path: "row_space" or "direct".
    """

    setting: Setting
    fold: np.ndarray
    outputs: np.ndarray
    loss: np.ndarray
    accuracy: np.ndarray | None
    histories: list[dict[str, np.ndarray]]
    diverged_at: list[int | None]
    path: str

    def __repr__(self) -> str:
        accuracy = "" if self.accuracy is None else f", accuracy {self.accuracy.mean():.4f}"
        return f"<CrossValidation: {len(self.loss)} folds, loss {self.loss.mean():.4g}{accuracy}>"


def assign_folds(
    seed: int, rows: int, folds: int, classes: np.ndarray | None, groups: np.ndarray | None
) -> np.ndarray:
    """A fold for each row, balancing the classes and keeping each group whole."""
    check_count("folds", folds, minimum=2)
    units, name = (rows, "rows") if groups is None else (len(np.unique(groups)), "groups")
    if units < folds:
        raise ValueError(f"{folds} folds need at least {folds} {name}, but there are {units}")
    if classes is not None:
        labels, counts = np.unique(classes, return_counts=True)
        if counts.min() < folds:
            raise ValueError(
                f"class {labels[counts.argmin()].item()!r} has only {counts.min()} rows for "
                f"{folds} folds"
            )
    kind = ("" if classes is None else "Stratified") + ("" if groups is None else "Group") + "KFold"
    splitter = getattr(model_selection, kind)(folds, shuffle=True, random_state=seed)
    fold = np.empty(rows, int)
    for index, (_, held_out) in enumerate(splitter.split(fold, classes, groups)):
        fold[held_out] = index
    if len(np.unique(fold)) < folds:
        raise ValueError(f"the groups are too uneven to fill {folds} folds")
    return fold


def cross_validate(
    key: Array,
    settings: Iterable[Setting],
    x: ArrayLike,
    y: ArrayLike,
    *,
    folds: int = 5,
    groups: ArrayLike | None = None,
    standardize: bool | Standardize = False,
    curves: bool = False,
    progress: bool | None = None,
) -> list[CrossValidation]:
    """Trains each setting on each fold, and scores it on the rows that were held out.

    Folds are stratified for classifiers. Scaling is fitted to each fold's training rows, and early
    stopping watches a fifth of them. The best of these scores is optimistic, as it is a maximum.

    Args:
        key, settings, x, y, standardize, progress: As for `sweep`, with a single key.
        folds: How many.
        groups: A label for each row, such as a family. Rows that share one stay in the same fold.
        curves: Also measure the held-out rows after each epoch, for the histories.

    Returns:
        A `CrossValidation` for each setting, in order.

    Example:
        >>> import jax, numpy as np
        >>> from dropreg import LogisticRegression, Setting, cross_validate
        >>> x = np.concatenate([np.linspace(-2, -1, 20), np.linspace(1, 2, 20)])[:, None]
        >>> setting = Setting(LogisticRegression(), learning_rate=1.0, epochs=10)
        >>> (result,) = cross_validate(jax.random.key(0), [setting], x, x[:, 0] > 0, folds=2)
        >>> result.accuracy.tolist()
        [1.0, 1.0]
    """
    key, scaler = check_key(key), check_standardize(standardize)
    runs = [Run(setting, key, scaler) for setting in check_settings(settings)]
    inputs, targets = check_data(runs, x, y)
    if targets is None:
        raise ValueError("y: cross-validation needs targets")
    if groups is not None and np.shape(groups) != (len(inputs),):
        raise ValueError(f"groups must have shape ({len(inputs)},), got {np.shape(groups)}")
    classes = _classes(runs[0].setting, targets)
    group_labels = None if groups is None else np.asarray(groups)
    seed = int(np.random.default_rng(runs[0].seed).integers(2**31))
    fold = assign_folds(seed, len(inputs), folds, classes, group_labels)

    def stopping_split(train: np.ndarray) -> Split:
        subsets = (None if each is None else each[train] for each in (classes, group_labels))
        watched = assign_folds(seed, len(train), _STOPPING_PARTS, *subsets) == 0
        return Split(train[~watched], train[watched])

    options: dict[str, Any] = {"curves": curves, "progress": progress}
    alone = [(index,) for index in range(folds)]
    results = hold_out(runs, inputs, targets, fold, alone, stopping_split=stopping_split, **options)
    return [
        _summarise(run.setting, fold, targets, each)
        for run, each in zip(runs, results, strict=True)
    ]


def _classes(setting: Setting, y: np.ndarray) -> np.ndarray | None:
    if not setting.model.objective.classifies:
        return None
    if y.ndim == 1:
        return y.astype(int)
    single_label = setting.model.objective.activation == "softmax" or y.shape[1] == 1
    return class_indices(setting.model, y - 0.5) if single_label else None


@jax.jit(static_argnums=0)
def _score(objective: Objective, logits: Array, y: Array) -> tuple[Array, Array, Array]:
    y = objective.dense(y, logits)
    return objective.phi.value(logits), objective.value(logits, y).sum(1), y


def _summarise(
    setting: Setting, fold: np.ndarray, y: np.ndarray, parts: list[HeldOut]
) -> CrossValidation:
    model = setting.model
    fold_logits, logs, paths, _ = zip(*parts, strict=True)
    logits = np.empty((len(fold), model.outputs), fold_logits[0].dtype)
    for index, values in enumerate(fold_logits):
        logits[fold == index] = values
    outputs, losses, dense = jax.device_get(
        _score(model.objective, logits, model_targets(model, y, len(y), logits.dtype).y)
    )

    def by_fold(values: np.ndarray) -> np.ndarray:
        return np.bincount(fold, np.where(np.isnan(losses), np.nan, values)) / np.bincount(fold)

    hits = class_indices(model, logits) == class_indices(model, dense - 0.5)
    return CrossValidation(
        setting,
        fold,
        outputs,
        by_fold(losses),
        by_fold(hits.reshape(len(y), -1).mean(1)) if model.objective.classifies else None,
        [log.history() for log in logs],
        [log.diverged_at for log in logs],
        paths[0],
    )
