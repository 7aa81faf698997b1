"""`fit` and `sweep`."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from dropreg.core.aliases import PathLike
from dropreg.core.checks import check_inputs, check_key
from dropreg.core.devices import check_mesh
from dropreg.networks.models import BasicNetwork
from dropreg.networks.network import Network
from dropreg.training.checkpoint import Checkpoint, fingerprint
from dropreg.training.cohorts import Run, make_cohorts
from dropreg.training.columns import Columns
from dropreg.training.fitted import Fitted
from dropreg.training.loop import Job, Monitor, Split, run_jobs
from dropreg.training.optimizers import behaviour
from dropreg.training.response import Response
from dropreg.training.scaling import Standardize, check_values
from dropreg.training.setting import Setting
from dropreg.training.step import check_model_targets
from dropreg.training.workspace import Outcome, Workspace

Validation = tuple[ArrayLike, ArrayLike | None]


def fit(
    key: Array,
    model: Network,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    validation: Validation | None = None,
    standardize: bool | Standardize = False,
    monitor: Monitor | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
    **options: Any,
) -> Fitted:
    """Trains a model.

    Args:
        key: Sets the initial weights, the order of rows and the masks.
        model: One of dropreg's models.
        x: Inputs, (n, d). They stay in their own type, so int8 genotypes take a byte each.
        y: Class indices, (n,), or targets, (n, k). None for an `Autoencoder`.
        validation: Held-out (x, y), measured after each epoch.
        standardize: Centre and scale inputs by the training rows, now and when predicting.
        monitor: Called after each epoch with the model so far; the numbers in the mapping that it
            returns are added to the history.
        checkpoint: A file to save to between epochs, and to resume from if it exists.
        progress: Show a bar; by default, only on a terminal.
        mesh: Devices to spread each batch over. The result is the same up to rounding.
        **options: Fields of `Setting`, such as regularizer, optimizer, learning_rate and epochs.

    Returns:
        A `Fitted` model, which predicts, can be saved, and goes into the penalty functions.

    Example:
        >>> import jax, numpy as np
        >>> from dropreg import LogisticRegression, fit
        >>> x = np.linspace(-1, 1, 40)[:, None]
        >>> fitted = fit(jax.random.key(0), LogisticRegression(), x, x[:, 0] > 0, learning_rate=1.0)
        >>> fitted.predict([[-0.5], [0.5]]).tolist()
        [0, 1]
    """
    run = Run(Setting(model, **options), check_key(key), check_standardize(standardize))
    (job,) = _jobs([run], x, y, validation, check_mesh(mesh))
    if checkpoint is not None:
        summary = {name: value for name, value in run.setting.summary().items() if name != "epochs"}
        identity = summary | {
            "key": run.seed,
            "model": repr(model),
            "regularizer": sorted(run.setting.regularizer.strengths(model).items()),
            "init": fingerprint(getattr(run.setting.init, "variables", run.setting.init)),
            "data": fingerprint((job.workspace.x, jax.device_put(job.workspace.y), job.split)),
            "standardize": run.standardize,
            "penalty": run.setting.regularizer.penalty,
            "path": job.cohort.path,
        }
        if not isinstance(run.setting.optimizer, str):
            shapes = jax.eval_shape(model.init, key, np.ones((1, 1), np.float32))["params"]
            identity["optimizer"] = behaviour(run.setting.optimizer, shapes)
        if isinstance(model, BasicNetwork) and not model.objective.classifies:
            identity["loss"] = model.loss
        job = job._replace(checkpoint=Checkpoint(checkpoint, identity))
    jobs = [job._replace(monitor=monitor)]
    return run_jobs(jobs, lambda _, outcome: outcome.fitted(), progress)[run][0]


def sweep(
    key: Array,
    settings: Iterable[Setting],
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    validation: Validation | None = None,
    standardize: bool | Standardize = False,
    progress: bool | None = None,
    mesh: Mesh | None = None,
) -> list[Fitted]:
    """Trains many settings side by side. Each result equals its own `fit`, up to rounding.

    Args:
        key: One key for all settings, or an array of keys to try each setting under.
        settings: Those that differ only in numbers share one compiled program.
        x, y, validation, standardize, progress: As for `fit`.
        mesh: Devices to spread the runs over.

    Returns:
        A `Fitted` for each setting, in order. With several keys, each setting's are adjacent.

    Example:
        >>> import jax, numpy as np
        >>> from dropreg import LinearRegression, Regularizer, Setting, sweep
        >>> x = np.linspace(-1, 1, 40)[:, None]
        >>> settings = [
        ...     Setting(LinearRegression(), regularizer=Regularizer(l2=l2), optimizer="solve")
        ...     for l2 in (0.0, np.mean(x**2))
        ... ]
        >>> results = sweep(jax.random.key(0), settings, x, 2 * x)
        >>> [round(each.coefficients()[0].item(), 3) for each in results]
        [2.0, 1.0]
    """
    several = np.ndim(key) > (1 if getattr(key, "dtype", None) == np.uint32 else 0)
    keys, scaler = list(map(check_key, key if several else [key])), check_standardize(standardize)
    runs = [Run(setting, each, scaler) for setting in check_settings(settings) for each in keys]
    jobs = _jobs(runs, x, y, validation, check_mesh(mesh))
    results = run_jobs(jobs, lambda _, outcome: outcome.fitted(), progress)
    return [results[run][0] for run in runs]


def fit_run(
    run: Run,
    x: ArrayLike,
    y: ArrayLike | None,
    response: Response,
    progress: bool | None,
    tried: Sequence[Run] = (),
) -> Fitted:
    """If it was solved among those `tried`, it is so again, since that program is compiled."""
    together = run.setting.solves and run in tried
    runs = [each for each in tried if each.standardize == run.standardize] if together else [run]
    jobs = [job for job in _jobs(runs, x, y, None, None, response) if run in job.cohort.runs]

    def finish(_: Job, outcome: Outcome) -> Any:
        return outcome.fitted() if outcome.run is run else None

    return run_jobs(jobs, finish, progress)[run][0]


def check_settings(settings: Iterable[Setting]) -> list[Setting]:
    listed = list(settings) if isinstance(settings, Iterable) else []
    if not listed or not all(isinstance(setting, Setting) for setting in listed):
        raise TypeError("settings must be a list of at least one dropreg.Setting")
    return listed


def check_standardize(standardize: bool | Standardize) -> Standardize | None:
    if isinstance(standardize, Standardize):
        return standardize
    if not isinstance(standardize, bool):
        raise TypeError(f"standardize must be a bool or a dropreg.Standardize, got {standardize!r}")
    return Standardize() if standardize else None


def check_data(
    runs: list[Run], x: ArrayLike, y: ArrayLike | None, prefix: str = ""
) -> tuple[np.ndarray, np.ndarray | None]:
    standardize = runs[0].standardize
    for run in runs:
        if isinstance(run.setting.init, Fitted):
            run.setting.init.columns.check(x)
    x = np.asarray(check_inputs(x, argument=f"{prefix}x"))
    check_values(f"{prefix}x", x, standardize.code if standardize else None)
    for model in {run.setting.model for run in runs}:
        y = check_model_targets(model, y, len(x), f"{prefix}y")
    return x, None if y is None else np.asarray(y)


def _jobs(
    runs: list[Run],
    x: ArrayLike,
    y: ArrayLike | None,
    validation: Validation | None,
    mesh: Mesh | None,
    response: Response | None = None,
) -> list[Job]:
    columns = Columns.of(x, y)
    x, y = check_data(runs, x, y)
    split = Split(np.arange(len(x)), None)
    if validation is not None:
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise TypeError("validation must be a pair (x, y)")
        columns.check(*validation)
        check_inputs(validation[0], x.shape[1], "validation x")
        more_x, more_y = check_data(runs, *validation, "validation ")
        if np.shape(y)[1:] != np.shape(more_y)[1:]:
            raise ValueError(f"validation y has shape {np.shape(more_y)}, unlike y's {np.shape(y)}")
        split = split._replace(validation=np.arange(len(x), len(x) + len(more_x)))
        x, y = jax.tree.map(lambda *parts: np.concatenate(parts), (x, y), (more_x, more_y))
    elif any(run.setting.patience for run in runs):
        raise ValueError("patience needs validation=(x, y)")
    workspace = Workspace(x, y, runs[0].standardize, split.train, mesh, columns, response)
    return [
        Job(cohort, workspace, split) for cohort in make_cohorts(runs, len(x), x.shape[1], mesh)
    ]
