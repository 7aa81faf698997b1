"""Nested cross-validation from models that each left out one fold or two.

A model that saw neither fold i nor fold j serves the inner loops of both, so k folds take
k(k + 1)/2 fits, where the usual scheme takes k².
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dropreg.studies.recalibration import Recalibration, fit_recalibration
from dropreg.studies.scores import Classes, Scoring


class Assessment(NamedTuple):
    """One candidate, as the choice among candidates sees it.

    Attributes:
        inner_losses: For each fold, the selection loss on the other folds alone.
        logits: Each row's logits from a procedure that did not see its fold.
        loss: The selection loss on all rows.
        recalibration: What the model of all rows gets, or None.
    """

    inner_losses: list[float]
    logits: np.ndarray
    loss: float
    recalibration: Recalibration | None


def left_out_folds(folds: int, nested: bool) -> list[tuple[int, ...]]:
    pairs = itertools.combinations(range(folds), 2) if nested else ()
    return [*((index,) for index in range(folds)), *pairs]


def assemble(fold: np.ndarray, parts: Sequence[np.ndarray], outer: int | None = None) -> np.ndarray:
    """Each row's logits from the model that left out its fold, and also `outer` if that is given.

    `parts` follow `left_out_folds`.
    """
    logits = np.full((len(fold), parts[0].shape[1]), np.nan)
    for left_out, part in zip(left_out_folds(fold.max() + 1, True), parts, strict=False):
        if len(left_out) == 1 if outer is None else len(left_out) == 2 and outer in left_out:
            logits[np.isin(fold, left_out)] = part
    return logits


def _best_form(
    scoring: Scoring, logits: np.ndarray, y: np.ndarray, fold: np.ndarray
) -> tuple[float, Recalibration | None]:
    """The selection loss of held-out logits, after recalibration if that lowers it."""
    plain = scoring.selection_loss(logits, y)
    # It would undo the classes' weights.
    weighted = isinstance(scoring, Classes) and scoring.class_weight
    if logits.shape[1] <= 2 or weighted or not np.isfinite(plain):
        return plain, None
    corrected = np.empty_like(logits)
    for rows in (fold == index for index in np.unique(fold)):
        corrected[rows] = fit_recalibration(logits[~rows], y[~rows])(logits[rows])
    loss = scoring.selection_loss(corrected, y)
    return (
        (loss, fit_recalibration(logits, y).tempered(logits, y)) if loss < plain else (plain, None)
    )


def assess(
    scoring: Scoring, fold: np.ndarray, y: np.ndarray, parts: Sequence[np.ndarray]
) -> Assessment:
    plain = assemble(fold, parts)
    logits, inner_losses = plain.copy(), []
    for index in np.unique(fold):
        rest = fold != index
        loss, recalibration = _best_form(
            scoring, assemble(fold, parts, index)[rest], y[rest], fold[rest]
        )
        inner_losses.append(loss)
        if recalibration:
            logits[~rest] = recalibration(plain[~rest])
    return Assessment(inner_losses, logits, *_best_form(scoring, plain, y, fold))
