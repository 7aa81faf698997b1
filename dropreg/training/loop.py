"""The loop over epochs, on the host, for all cohorts on one split of the data."""

import itertools
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, SupportsFloat

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

from dropreg.core.aliases import PyTree
from dropreg.core.devices import for_thread, on_cpu, replicate
from dropreg.core.progress import progress_bar
from dropreg.training.checkpoint import Checkpoint
from dropreg.training.cohorts import Cohort, Run
from dropreg.training.epoch import (
    RunState,
    as_validation,
    keep_best,
    start_runs,
    train_epochs,
    train_runs,
    validate_runs,
)
from dropreg.training.feeding import Batches
from dropreg.training.fitted import Fitted
from dropreg.training.history import Log
from dropreg.training.solving import solve
from dropreg.training.step import Metrics, State
from dropreg.training.workspace import Outcome, Workspace

# Rows times weights: a call then lasts a fraction of a second on a CPU, so progress still shows.
_WORK_IN_A_CALL, _MOST_EPOCHS_IN_A_CALL = 2**30, 32
Monitor = Callable[[Fitted], Mapping[str, SupportsFloat]]


class Split(NamedTuple):
    """Row numbers. Other rows of the data are neither trained on nor watched."""

    train: np.ndarray
    validation: np.ndarray | None


def _order(run: Run, rows: np.ndarray, epoch: int) -> np.ndarray:
    # On the host, as XLA's sort on a CPU can take longer than the epoch.
    rng = np.random.default_rng([*run.seed, epoch])
    return rng.permutation(rows) if run.setting.shuffle else rows


class Job(NamedTuple):
    cohort: Cohort
    workspace: Workspace
    split: Split
    monitor: Monitor | None = None
    checkpoint: Checkpoint | None = None
    test: np.ndarray | None = None


def _pool(parts: list[tuple[np.int32, Metrics]]) -> dict[str, np.ndarray]:
    """The metrics of an epoch from those of its parts, each with its number of rows."""
    counts, metrics = zip(*jax.device_get(parts), strict=True)
    if len(parts) == 1:
        return dict(metrics[0])
    pooled = {name: np.average([each[name] for each in metrics], 0, counts) for name in metrics[0]}
    pooled |= {name: values for name, values in metrics[0].items() if name == "first_loss"}
    return {name: values.astype(metrics[0][name].dtype) for name, values in pooled.items()}


def _orders(job: Job, epoch: int) -> np.ndarray:
    return np.stack([_order(run, job.split.train, epoch) for run in job.cohort.drivers])


def _streamed_epoch(
    job: Job, state: State, keys: Array, epoch: int, batch_size: int
) -> tuple[State, dict[str, np.ndarray]]:
    cohort, validation, mesh = job.cohort, job.split.validation, job.workspace.mesh
    feed = job.workspace.feed(cohort.path)
    parts: list[tuple[np.int32, Metrics]] = []
    watched: list[tuple[np.int32, Metrics]] = []
    for data, batches in feed.parts(_orders(job, epoch), batch_size):
        jax.block_until_ready(parts[-1:])  # so that parts do not pile up on the device
        state, metrics = train_runs(
            mesh, cohort.recipes, state, keys, np.int32(epoch), data, batches
        )
        parts.append((batches.real_rows, metrics))
    if validation is None:
        return state, _pool(parts)
    for data, batches in feed.parts(validation[None], batch_size):
        jax.block_until_ready(watched[-1:])
        watched.append(
            (batches.real_rows, validate_runs(mesh, cohort.recipes, state.variables, data, batches))
        )
    return state, _pool(parts) | as_validation(_pool(watched))


def _epochs(
    job: Job, state: State, keys: Array, first: int, most: int
) -> tuple[State, list[dict[str, np.ndarray]]]:
    """One epoch, or several if they are small, with the metrics of each."""
    cohort, validation, rows = job.cohort, job.split.validation, len(job.workspace.x)
    feed, size = job.workspace.feed(cohort.path), min(cohort.runs[0].setting.batch_size, rows)
    if feed.streams:
        state, metrics = _streamed_epoch(job, state, keys, first, size)
        return state, [metrics]
    # Each row also costs some work that does not grow with the model.
    work = rows * (sum(leaf.size for leaf in jax.tree.leaves(state.variables)) + 2**10)
    room = min(max(_WORK_IN_A_CALL // work, 1), _MOST_EPOCHS_IN_A_CALL)
    count = min(room, most)
    every = [Batches.of(_orders(job, first + index), size, rows) for index in range(count)]
    orders = np.zeros((room, *every[0].rows.shape), np.int32)
    orders[:count] = [each.rows for each in every]
    state, table = train_epochs(
        job.workspace.mesh,
        cohort.recipes,
        state,
        keys,
        np.array([first, first + count], np.int32),
        feed.data,
        every[0]._replace(rows=orders),
        None if validation is None else Batches.of(validation[None], size, rows),
    )
    table = jax.device_get(table)
    return state, [{name: each[index] for name, each in table.items()} for index in range(count)]


def _train(job: Job, bar: tqdm, cancelled: threading.Event) -> list[Outcome]:
    cohort, workspace, _, monitor, checkpoint, _ = job
    setting, mesh = cohort.runs[0].setting, workspace.mesh
    if setting.solves:
        if monitor or checkpoint or mesh:
            raise ValueError("optimizer='solve' takes no monitor, checkpoint or mesh")
        solved = solve(cohort, workspace, *job.split)
        bar.update(setting.epochs * len(solved))
        return solved
    keys = jnp.stack([run.key for run in cohort.drivers])
    starts = [workspace.start(run, cohort.path)[1] for run in cohort.places]
    run_state = start_runs(mesh, cohort.recipes, starts, setting.patience is not None)
    del starts
    logs = [Log(run.setting.patience) for run in cohort.runs]
    if checkpoint:
        run_state, logs[0] = checkpoint.restore(run_state, logs[0], setting.epochs)

    def outcomes(variables: PyTree) -> list[Outcome]:
        variables = jax.tree.map(np.array, replicate(variables, mesh))
        return [
            Outcome(
                run, workspace, cohort.path, jax.tree.map(lambda a, i=index: a[i], variables), log
            )
            for index, (run, log) in enumerate(zip(cohort.runs, logs, strict=True))
        ]

    epoch = logs[0].epochs
    bar.update(epoch * len(logs))
    while epoch < setting.epochs and any(log.active for log in logs) and not cancelled.is_set():
        # These need the weights after each epoch.
        most = 1 if monitor or checkpoint or setting.patience else setting.epochs - epoch
        state, tables = _epochs(job, run_state.state, keys, epoch + 1, most)
        best, epoch = run_state.best, epoch + len(tables)
        if best is not None:
            active = np.zeros(cohort.size, bool)
            active[: len(logs)] = [log.active for log in logs]
            best = keep_best(best, state.variables, tables[0]["validation_loss"], active)
        run_state = RunState(state, best)
        for metrics in tables:
            columns = {name: values.tolist() for name, values in metrics.items()}
            for index, log in enumerate(logs):
                if log.active:
                    log.record({name: values[index] for name, values in columns.items()})
        if monitor and logs[0].diverged_at is None:
            extra = dict(monitor(outcomes(run_state.state.variables)[0].fitted()))
            if clashes := extra.keys() & columns.keys():
                raise ValueError(f"monitor must not return the built-in names {sorted(clashes)}")
            logs[0].add(extra)
        if checkpoint:
            checkpoint.save(run_state, logs[0], epoch == setting.epochs or not logs[0].active)
        bar.set_postfix_str(f"loss {columns['loss'][0]:.4g}", refresh=False)
        bar.update(len(tables) * len(logs))
    bar.update((setting.epochs - epoch) * len(logs))
    return outcomes(run_state.best[0] if run_state.best else run_state.state.variables)


def run_jobs[Result](
    jobs: Sequence[Job], finish: Callable[[Job, Outcome], Result], progress: bool | None
) -> dict[Run, list[Result]]:
    """Trains each job's cohort, and gives what `finish` makes of each run, in the jobs' order."""
    cancelled = threading.Event()
    diverged: list[int] = []
    expected = Counter(job.workspace for job in jobs)
    finished = {workspace: itertools.count(1) for workspace in expected}

    @for_thread
    def work(job: Job) -> dict[Run, Result]:
        outcomes = _train(job, bar, cancelled)
        diverged.extend(each.log.diverged_at for each in outcomes if each.log.diverged_at)
        results = {each.run: finish(job, each) for each in outcomes if not cancelled.is_set()}
        if next(finished[job.workspace]) == expected[job.workspace]:
            job.workspace.release()
        return results

    epochs = sum(run.setting.epochs for job in jobs for run in job.cohort.runs)
    # Steps are too small for XLA to keep a CPU's cores busy, so cohorts run side by side.
    side_by_side = on_cpu() and jobs[0].workspace.mesh is None
    threads = min(len(jobs), os.cpu_count() or 1, 4) if side_by_side else 1
    with (
        progress_bar(progress, total=epochs, unit="epoch") as bar,
        ThreadPoolExecutor(threads) as pool,
    ):
        try:
            results = list(map(work, jobs) if threads == 1 else pool.map(work, jobs))
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)
    if diverged:
        warnings.warn(
            f"training diverged in epoch {', '.join(map(str, sorted(set(diverged))))} "
            f"({len(diverged)} of {sum(map(len, results))} runs); lower learning_rate or "
            "standardize the inputs",
            RuntimeWarning,
            stacklevel=3,
        )
    by_run: dict[Run, list[Result]] = {}
    for run, result in itertools.chain.from_iterable(each.items() for each in results):
        by_run.setdefault(run, []).append(result)
    return by_run
