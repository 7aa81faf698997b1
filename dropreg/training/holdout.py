"""Training on some rows and predicting others, with nothing fitted to the latter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dropreg.training.cohorts import Run, make_cohorts
from dropreg.training.history import Log
from dropreg.training.loop import Job, Split, run_jobs
from dropreg.training.response import Response
from dropreg.training.scaling import Standardize
from dropreg.training.workspace import Outcome, Workspace


class Trial(NamedTuple):
    """Row numbers. With `curves`, the test rows are also measured after each epoch."""

    train: np.ndarray
    test: np.ndarray
    curves: bool


class HeldOut(NamedTuple):
    """A run's logits on a trial's test rows, NaN if it diverged, and any coefficients asked for."""

    logits: np.ndarray
    log: Log
    path: str
    coefficients: np.ndarray | None


def hold_out(
    runs: Sequence[Run],
    scalers: Sequence[Standardize | None],
    x: np.ndarray,
    y: Any,
    trials: Sequence[Trial],
    progress: bool | None,
    stopping_split: Callable[[np.ndarray], Split] | None = None,
    response: Response | None = None,
    coefficients: bool = False,
) -> list[list[HeldOut]]:
    """Each run, under its scaler, on each trial. Runs with `patience` need a `stopping_split`.

    With `coefficients`, linear models give theirs on the trials that have curves.
    """
    jobs = []
    for scaler in dict.fromkeys(scalers):
        cohorts = make_cohorts(
            [run for run, own in zip(runs, scalers, strict=True) if own == scaler], *x.shape
        )
        for index, (train, test, curves) in enumerate(trials):
            # Without scaling, one row space serves every trial: it is only a change of basis.
            if scaler or response or index == 0:
                workspace = Workspace(x, y, scaler, train, response=response)
            for cohort in cohorts:
                split = Split(train, test if curves else None)
                if stopping_split and cohort.runs[0].setting.patience:
                    split = stopping_split(train)
                jobs.append(Job(cohort, workspace, split, test=test))
    largest = max(len(trial.test) for trial in trials)

    def finish(job: Job, outcome: Outcome) -> HeldOut:
        # Padded to the largest trial, so that all share one compiled program.
        rows = np.asarray(job.test)
        logits = outcome.logits(np.resize(rows, largest))[: len(rows)]
        if not outcome.log.usable:
            return HeldOut(logits * np.nan, outcome.log, outcome.path, None)
        wanted = coefficients and job.split.validation is not None
        kernel = outcome.fitted().coefficients()[0] if wanted else None
        return HeldOut(logits, outcome.log, outcome.path, kernel)

    results = run_jobs(jobs, finish, progress)
    return [results[run] for run in runs]
