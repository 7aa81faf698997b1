"""Training on some rows and predicting others, with nothing fitted to the latter."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from dropreg.training.cohorts import Run, make_cohorts
from dropreg.training.history import Log
from dropreg.training.loop import Job, Split, run_jobs
from dropreg.training.response import Response
from dropreg.training.workspace import Outcome, Workspace


class HeldOut(NamedTuple):
    """A run's logits on the rows left out, NaN if it diverged, and any coefficients asked for."""

    logits: np.ndarray
    log: Log
    path: str
    coefficients: np.ndarray | None


def hold_out(
    runs: Sequence[Run],
    x: np.ndarray,
    y: np.ndarray,
    fold: np.ndarray,
    left_out: Sequence[tuple[int, ...]],
    *,
    curves: bool,
    progress: bool | None,
    stopping_split: Callable[[np.ndarray], Split] | None = None,
    response: Response | None = None,
    coefficients: bool = False,
) -> list[list[HeldOut]]:
    """Each run without each set of folds. Runs with `patience` need a `stopping_split`.

    Where one fold is left out, `curves` measures it after each epoch. With `coefficients`, linear
    models also give theirs there.
    """
    tests, jobs = [np.isin(fold, folds) for folds in left_out], []
    firsts: dict[Hashable, Workspace] = {}
    for scaler in dict.fromkeys(run.standardize for run in runs):
        cohorts = make_cohorts([run for run in runs if run.standardize == scaler], *x.shape)
        for folds, is_test in zip(left_out, tests, strict=True):
            train, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
            # Without scaling, one row space serves every split: it is only a change of basis.
            if scaler or response or folds == left_out[0]:
                kind = folds, scaler and dataclasses.replace(scaler, power=1)
                workspace = Workspace(
                    x, y, scaler, train, response=response, sibling=firsts.get(kind)
                )
                firsts.setdefault(kind, workspace)
            for cohort in cohorts:
                split = Split(train, test if curves and len(folds) == 1 else None)
                if stopping_split and cohort.runs[0].setting.patience:
                    split = stopping_split(train)
                jobs.append(Job(cohort, workspace, split, test=test))
    largest = max(each.sum() for each in tests)

    def finish(job: Job, outcome: Outcome) -> HeldOut:
        # Padded to the largest split, so that all share one compiled program.
        rows = np.asarray(job.test)
        logits = outcome.logits(np.resize(rows, largest))[: len(rows)]
        if not outcome.log.usable:
            return HeldOut(logits * np.nan, outcome.log, outcome.path, None)
        wanted = coefficients and job.split.validation is not None
        kernel = outcome.fitted().coefficients()[0] if wanted else None
        return HeldOut(logits, outcome.log, outcome.path, kernel)

    results = run_jobs(jobs, finish, progress)
    return [results[run] for run in runs]
