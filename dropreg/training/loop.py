"""The loop over epochs, on the host, for all cohorts on one split of the data."""

import dataclasses
import itertools
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from dropreg.core.progress import progress_bar
from dropreg.training.checkpoint import Checkpoint
from dropreg.training.cohorts import Cohort, Run, initial_variables
from dropreg.training.epoch import Batches, Data, run_epoch, start_runs
from dropreg.training.fitted import Fitted, forward
from dropreg.training.history import Log
from dropreg.training.scaling import Scaling, Standardize, float_type
from dropreg.training.spaces import Direct, RowSpace, Space, choose_path

Result = TypeVar("Result")
Monitor = Callable[[Fitted], Mapping[str, Any]]


class Split(NamedTuple):
    """Row numbers. Other rows of the data are neither trained on nor watched."""

    train: np.ndarray
    validation: np.ndarray | None


class Workspace:
    """The data under one scaling, with what runs share: each path's space, and starting weights."""

    def __init__(self, x: Any, y: Any, standardize: Standardize | None, rows: np.ndarray) -> None:
        self.x, self.y = x, jax.device_put(y)
        self._standardize, self._rows = standardize, rows
        self._cache: dict[Any, Any] = {}
        self._lock = threading.RLock()

    def _once(self, name: Any, build: Callable[[], Result]) -> Result:
        with self._lock:
            if name not in self._cache:
                self._cache[name] = build()
            return self._cache[name]

    def release(self) -> None:
        self._cache.clear()

    @property
    def scaling(self) -> Scaling | None:
        if self._standardize is None:
            return None
        return self._once("scaling", partial(self._standardize.fit, self.x, self._rows))

    def space(self, path: str) -> Space:
        kind = RowSpace if path == "row_space" else Direct
        return self._once(path, lambda: kind(self.x, self.scaling))

    def start(self, run: Run, path: str) -> tuple[Any, Any]:
        """A run's initial variables: full-size, and in the space's coordinates."""

        def build() -> tuple[Any, Any]:
            variables = initial_variables(run, self.x.shape[1], float_type(self.x))
            return variables, self.space(path).enter(run.setting.model, variables)

        if path == "direct":  # cheap to make again, and large to hold
            return build()
        return self._once((run.setting.model, run.seed, id(run.setting.init)), build)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A run's variables, still in the coordinates that it trained in."""

    run: Run
    workspace: Workspace
    path: str
    variables: Any
    log: Log

    def logits(self, rows: np.ndarray) -> np.ndarray:
        space = self.workspace.space(self.path)
        inputs = np.asarray(space.inputs)[rows]
        return np.asarray(
            forward(self.run.setting.model, "logits", self.variables, space.scaling, inputs)
        )

    def fitted(self) -> Fitted:
        setting, workspace, variables = self.run.setting, self.workspace, self.variables
        space = workspace.space(self.path)
        if isinstance(space, RowSpace):
            variables = space.leave(setting.model, variables, *workspace.start(self.run, self.path))
        return Fitted(
            setting.model,
            variables,
            workspace.scaling,
            setting.regularizer,
            setting.summary(),
            self.log.history(),
            *choose_path(setting, *workspace.x.shape),
            self.log.diverged_at,
            self.log.best_epoch,
        )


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


def _train(job: Job, bar: tqdm, cancelled: threading.Event) -> list[Outcome]:
    cohort, workspace, split, monitor, checkpoint = job
    setting, total = cohort.runs[0].setting, len(workspace.x)
    space = workspace.space(cohort.path)
    data = Data(space.inputs, workspace.y, space.scaling)
    batch_size = min(setting.batch_size, total)
    validation = None
    if split.validation is not None:
        validation = jax.device_put(Batches.of(split.validation, batch_size, total))
    drivers = cohort.places[:1] if cohort.one_key else cohort.places
    keys = jnp.stack([run.key for run in drivers])

    starts = [workspace.start(run, cohort.path)[1] for run in cohort.places]
    progress = start_runs(cohort.recipes, starts, setting.patience is not None)
    del starts
    logs = [Log(run.setting.patience) for run in cohort.runs]
    if checkpoint:
        progress, logs[0] = checkpoint.restore(progress, logs[0], setting.epochs)

    def outcomes(variables: Any) -> list[Outcome]:
        variables = jax.tree.map(np.array, variables)
        return [
            Outcome(
                run, workspace, cohort.path, jax.tree.map(lambda a, i=index: a[i], variables), log
            )
            for index, (run, log) in enumerate(zip(cohort.runs, logs, strict=True))
        ]

    epoch = logs[0].epochs
    bar.update(epoch * len(logs))
    while epoch < setting.epochs and any(log.active for log in logs) and not cancelled.is_set():
        epoch += 1
        active = np.zeros(cohort.size, bool)
        active[: len(logs)] = [log.active for log in logs]
        rows = np.stack([_order(run, split.train, epoch) for run in drivers])
        order = Batches.of(rows, batch_size, total)
        progress, metrics = run_epoch(
            cohort.recipes, progress, keys, active, order, validation, data, np.int32(epoch)
        )
        columns = {name: np.asarray(values).tolist() for name, values in metrics.items()}
        for index in np.flatnonzero(active):
            logs[index].record({name: values[index] for name, values in columns.items()})
        if monitor and logs[0].diverged_at is None:
            extra = dict(monitor(outcomes(progress.state.variables)[0].fitted()))
            if clashes := extra.keys() & columns.keys():
                raise ValueError(f"monitor must not return the built-in names {sorted(clashes)}")
            logs[0].add(extra)
        if checkpoint:
            checkpoint.save(progress, logs[0], epoch == setting.epochs or not logs[0].active)
        bar.set_postfix_str(f"loss {columns['loss'][0]:.4g}", refresh=False)
        bar.update(len(logs))
    bar.update((setting.epochs - epoch) * len(logs))
    return outcomes(progress.best[0] if progress.best else progress.state.variables)


def run_jobs(
    jobs: Sequence[Job], finish: Callable[[Job, Outcome], Result], progress: bool | None
) -> list[dict[Run, Result]]:
    """Trains each job's cohort, and calls `finish` on each of its runs."""
    x64, cancelled = jax.config.read("jax_enable_x64"), threading.Event()
    diverged: list[int] = []
    expected = Counter(job.workspace for job in jobs)
    finished = {workspace: itertools.count(1) for workspace in expected}

    def work(job: Job) -> dict[Run, Result]:
        with jax.enable_x64(x64):
            outcomes = _train(job, bar, cancelled)
            diverged.extend(each.log.diverged_at for each in outcomes if each.log.diverged_at)
            results = {each.run: finish(job, each) for each in outcomes if not cancelled.is_set()}
        if next(finished[job.workspace]) == expected[job.workspace]:
            job.workspace.release()
        return results

    epochs = sum(run.setting.epochs for job in jobs for run in job.cohort.runs)
    # Steps are too small for XLA to keep a CPU's cores busy, so cohorts run side by side.
    threads = min(len(jobs), os.cpu_count() or 1, 4) if jax.default_backend() == "cpu" else 1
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
    return results
