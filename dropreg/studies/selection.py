"""`train` and `compare`: honest scores by cross-validation, then a model of all the data."""

import dataclasses
import itertools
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
from dropreg.studies.scores import class_logits, score, selection_loss, within_noise
from dropreg.studies.study import Ranked, Study
from dropreg.training.cohorts import make_runs
from dropreg.training.cross_validation import assign_folds
from dropreg.training.fitting import check_data, sweep
from dropreg.training.holdout import HeldOut, Trial, hold_out
from dropreg.training.setting import Setting


def _folds(data: Dataset, folds: int, seed: int, fewest: int) -> np.ndarray:
    check_count("seed", seed, minimum=0)
    check_count("folds", folds, minimum=fewest)
    return assign_folds(seed, len(data.y), folds, np.array(data.classes)[data.y], data.groups)


def _try_out(
    data: Dataset,
    candidates: list[Candidate],
    held_out: list[np.ndarray],
    watched: int,
    seed: int,
    progress: bool | None,
) -> list[list[HeldOut]]:
    """By candidate, the result on each set of held-out rows; the first `watched` get curves."""
    runs = make_runs([jax.random.key(seed)], [each.setting for each in candidates])
    x, y = check_data(runs, data.x, data.y, candidates[0].standardize)
    trials = [
        Trial(np.flatnonzero(~rows), np.flatnonzero(rows), index < watched)
        for index, rows in enumerate(held_out)
    ]
    return hold_out(runs, [each.standardize for each in candidates], x, y, trials, progress)


def _assemble(held_out: Sequence[np.ndarray], results: Sequence[HeldOut]) -> np.ndarray:
    """Logits for each row and class, from the model that did not see that row."""
    parts = [class_logits(result.logits) for result in results]
    logits = np.full((len(held_out[0]), parts[0].shape[1]), np.nan)
    for rows, part in zip(held_out, parts, strict=True):
        logits[rows] = part
    return logits


def _finish(
    data: Dataset,
    chosen: Candidate,
    logits: np.ndarray,
    results: list[HeldOut],
    seed: int,
    progress: bool | None,
    **comparison: Any,
) -> Study:
    if not np.isfinite(logits).all():
        raise ValueError("training diverged, so there is no score; lower the learning rate")
    key, scaling = jax.random.key(seed), chosen.standardize
    (fitted,) = sweep(key, [chosen.setting], data.x, data.y, standardize=scaling, progress=progress)
    model = Classifier(fitted, data.features, data.classes, data.target)
    histories = [result.log.history() for result in results]
    return Study(
        data, model, chosen.name, logits, score(logits, data.y), histories, seed, **comparison
    )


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
    fold = _folds(data, folds, seed, fewest=2)
    held_out = [fold == index for index in range(folds)]
    chosen = defaults.candidate(data, setting, setting.regularizer)
    (results,) = _try_out(data, [chosen], held_out, folds, seed, progress)
    return _finish(data, chosen, _assemble(held_out, results), results, seed, progress)


def compare(
    data: Dataset,
    model: str | Setting = "logistic",
    *,
    regularizers: Sequence[Regularizer] | None = None,
    folds: int = 5,
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Ranks regularisers, picks one, and scores the picking by nested cross-validation.

    For each fold, the choice is made by cross-validation over the other folds alone. Arguments are
    those of `train`; `regularizers` replaces the default candidates.
    """
    if "regularizer" in options or (regularizers is not None and not regularizers):
        raise ValueError("compare takes regularizers=, a list of at least one Regularizer")
    setting = _setting(data, model, options)
    candidates = [defaults.candidate(data, setting, each) for each in regularizers or ()]
    candidates = candidates or defaults.default_candidates(data, setting)
    fold = _folds(data, folds, seed, fewest=3)

    # A model that saw neither fold i nor fold j serves the inner loops of both.
    singles = [fold == index for index in range(folds)]
    pairs = list(itertools.combinations(range(folds), 2))
    held_out = singles + [singles[first] | singles[second] for first, second in pairs]
    results = _try_out(data, candidates, held_out, folds, seed, progress)
    outer = [_assemble(singles, each[:folds]) for each in results]

    picks, nested = [], np.empty_like(outer[0])
    for index, test in enumerate(singles):
        inner = [folds + place for place, pair in enumerate(pairs) if index in pair]
        losses = [
            selection_loss(
                _assemble([held_out[i] for i in inner], [each[i] for i in inner])[~test],
                data.y[~test],
            )
            for each in results
        ]
        picks.append(int(np.argmin(losses)))
        nested[test] = outer[picks[-1]][test]

    losses = [selection_loss(logits, data.y) for logits in outer]
    order = [index for index in np.argsort(losses, kind="stable") if np.isfinite(losses[index])]
    if not order:
        raise ValueError("every candidate diverged; lower the learning rate")
    hits = [logits.argmax(1) == data.y for logits in outer]
    ranking = [
        Ranked(
            candidates[index].name,
            score(outer[index], data.y),
            losses[index],
            picks.count(index),
            within_noise(hits[order[0]], hits[index], max(len(order) - 1, 1)),
        )
        for index in order
    ]
    diverged = [each.name for index, each in enumerate(candidates) if index not in order]
    best = order[0]
    return _finish(
        data,
        candidates[best],
        nested,
        results[best][:folds],
        seed,
        progress,
        ranking=ranking,
        diverged=diverged,
    )
