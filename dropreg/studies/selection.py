"""`train` and `compare`: honest scores by cross-validation, then a model of all the data."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from dropreg.core.checks import check_count
from dropreg.data.dataset import Dataset
from dropreg.networks.regularizer import Regularizer
from dropreg.studies import defaults
from dropreg.studies.classifier import Classifier
from dropreg.studies.defaults import Candidate
from dropreg.studies.nesting import assemble, assess, left_out_folds
from dropreg.studies.scores import score, within_noise
from dropreg.studies.study import Ranked, Study
from dropreg.training.cohorts import make_runs
from dropreg.training.columns import Columns
from dropreg.training.cross_validation import assign_folds
from dropreg.training.fitting import check_data, sweep
from dropreg.training.holdout import HeldOut, Trial, hold_out
from dropreg.training.setting import Setting


def _cross_validate(
    data: Dataset,
    candidates: list[Candidate],
    folds: int,
    nested: bool,
    seed: int,
    progress: bool | None,
) -> tuple[np.ndarray, list[list[HeldOut]]]:
    """Each row's fold and, by candidate, the results in the order of `left_out_folds`."""
    check_count("seed", seed, minimum=0)
    check_count("folds", folds, minimum=3 if nested else 2)
    fold = assign_folds(seed, len(data.y), folds, np.array(data.classes)[data.y], data.groups)
    runs = make_runs([jax.random.key(seed)], [each.setting for each in candidates])
    x, y = check_data(runs, data.x, data.y, candidates[0].standardize)
    trials = []
    for left_out in left_out_folds(folds, nested):
        test = np.isin(fold, left_out)
        trials.append(Trial(np.flatnonzero(~test), np.flatnonzero(test), len(left_out) == 1))
    return fold, hold_out(runs, [each.standardize for each in candidates], x, y, trials, progress)


def _conclude(
    data: Dataset,
    chosen: Candidate,
    logits: np.ndarray,
    results: list[HeldOut],
    seed: int,
    progress: bool | None,
) -> Study:
    if not np.isfinite(logits).all():
        raise ValueError("training diverged, so there is no score; lower the learning rate")
    key, scaling = jax.random.key(seed), chosen.standardize
    (fitted,) = sweep(key, [chosen.setting], data.x, data.y, standardize=scaling, progress=progress)
    if not any(feature.categories or feature.alleles for feature in data.features):
        names = tuple(feature.name for feature in data.features)
        fitted = dataclasses.replace(fitted, columns=Columns(names))
    model = Classifier(fitted, data.features, data.classes, data.target)
    histories = [result.log.history() for result in results]
    return Study(data, model, chosen.name, logits, score(logits, data.y), histories, seed)


def _setting(data: Dataset, model: str | Setting, options: dict[str, Any]) -> Setting:
    shape = *data.x.shape, len(data.classes)
    setting = model if isinstance(model, Setting) else defaults.default_setting(model, *shape)
    if setting.patience or "patience" in options:
        raise ValueError("patience needs a validation set; use cross_validate or fit")
    return dataclasses.replace(setting, **options)


def train(
    data: Dataset,
    model: str | Setting = "logistic",
    *,
    folds: int = 5,
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Cross-validates one model, then fits it to all the data.

    Args:
        data: From `read`.
        model: "logistic", "mlp", "basic", "l1", "l2", "concat", "residual-concat", or a `Setting`.
        folds: How many stratified folds.
        seed: Sets the folds, weights and masks.
        progress: Show a bar; by default, only on a terminal.
        **options: Fields of `Setting` to change. Without a regularizer, "logistic" has L2 of 0.01
            and "mlp" has keep 0.8.
    """
    usual = {"logistic": Regularizer(l2=0.01), "mlp": Regularizer(keep=0.8)}
    if isinstance(model, str) and model in usual:
        options.setdefault("regularizer", usual[model])
    setting = _setting(data, model, options)
    chosen = defaults.candidate(data, setting, setting.regularizer)
    fold, (results,) = _cross_validate(data, [chosen], folds, False, seed, progress)
    logits = assemble(fold, [result.logits for result in results])
    return _conclude(data, chosen, logits, results, seed, progress)


def compare(
    data: Dataset,
    model: str | Setting = "logistic",
    *,
    regularizers: Sequence[Regularizer] | None = None,
    penalties: Sequence[str] | None = None,
    folds: int = 5,
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Ranks regularisers, picks one, and scores the picking by nested cross-validation.

    For each fold, the choice is made by cross-validation over the other folds alone. Arguments are
    those of `train`; `regularizers` replaces the default candidates. Among those, `penalties`
    names the routes to try in place of sampled masks; by default, the ones that are quick.
    """
    if "regularizer" in options or (regularizers is not None and not regularizers):
        raise ValueError("compare takes regularizers=, a list of at least one Regularizer")
    if isinstance(penalties, str) or (regularizers and penalties):
        raise ValueError("penalties is a list, and applies only to the default candidates")
    setting = _setting(data, model, options)
    candidates = [defaults.candidate(data, setting, each) for each in regularizers or ()]
    candidates = candidates or defaults.default_candidates(data, setting, penalties)
    fold, results = _cross_validate(data, candidates, folds, True, seed, progress)
    assessed = [assess(fold, data.y, [result.logits for result in each]) for each in results]
    picks = np.argmin([each.inner_losses for each in assessed], axis=0)
    nested = np.stack([each.logits for each in assessed])[picks[fold], np.arange(len(fold))]

    order = np.argsort([each.loss for each in assessed], kind="stable")
    best = order[0]
    study = _conclude(data, candidates[best], nested, results[best][:folds], seed, progress)
    sound = [index for index in order if np.isfinite(assessed[index].loss)]
    hits = [each.logits.argmax(1) == data.y for each in assessed]
    ranking = [
        Ranked(
            candidates[index].name + (", recalibrated" if assessed[index].recalibration else ""),
            score(assessed[index].logits, data.y),
            assessed[index].loss,
            int((picks == index).sum()),
            within_noise(hits[best], hits[index], max(len(sound) - 1, 1)),
        )
        for index in sound
    ]
    saved = study.model
    if recalibration := assessed[best].recalibration:
        saved = dataclasses.replace(saved, fitted=recalibration.fold_into(saved.fitted))
    diverged = [candidates[index].name for index in order[len(sound) :]]
    return dataclasses.replace(
        study, model=saved, chosen=ranking[0].name, ranking=ranking, diverged=diverged
    )
