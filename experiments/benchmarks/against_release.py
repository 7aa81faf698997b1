"""Squared error × time on single rows of confident models, beside an earlier release.

    git worktree add ../release 47c0e08
    python against_release.py ../release

Each release runs in a process of its own, on the same weights, rows and keys.
"""

import os
import pickle
import subprocess
import sys
import time
import warnings
from operator import attrgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np
from confident_models import confident_models
from error_bars import KEEPS, true_penalty
from timing import at_least, describe_machine, print_header, print_row

import dropreg

KEYS = list(jax.random.split(jax.random.key(0), 100))
ROWS = [
    (keep, slice(row, row + 1)) for i, keep in enumerate(KEEPS) for row in range(4 * i, 4 * i + 4)
]


def portable(model: Any) -> tuple[str, tuple[Any, ...]]:
    """The name and arguments of a function that every release has, and that gives the model."""
    if isinstance(model, dropreg.Head):
        return "Head", (model.kernel, model.bias, model.activation, model.loss)
    if isinstance(model, dropreg.Fitted):
        header, arrays = model.pack()
        return "Fitted.unpack", (header | {"columns": ()}, jax.device_get(arrays))
    return "from_flax", (model.forward.model, jax.device_get(model.variables))


def costs(name: str, arguments: Any, x: Any, y: Any, truths: list[float]) -> list[float]:
    options = {"loss": "cross_entropy"} if name == "from_flax" else {}
    model, found = attrgetter(name)(dropreg)(*arguments, **options), []
    for (keep, row), truth in zip(ROWS, truths, strict=True):
        errors, times = [], []
        for key in KEYS:
            start = time.perf_counter()
            estimate = dropreg.penalty.monte_carlo(key, model, x[row], y[row], keep=keep)
            errors.append(float(estimate.mean) - truth)
            times.append(time.perf_counter() - start)
        found.append(np.mean(np.square(errors)) * np.median(times))
    return found


def in_checkout(checkout: Path, job: Any) -> np.ndarray:
    done = subprocess.run(
        [sys.executable, __file__],
        input=pickle.dumps(job),
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(checkout)},
        check=True,
    )
    return np.array(pickle.loads(done.stdout))


def compare(release: Path) -> None:
    print(describe_machine())
    print_header("model", *(f"median gain, keep {keep}" for keep in KEEPS))
    gains = []
    for case in confident_models(1):
        truths = [true_penalty(case, case.x[row], case.y[row], keep)[0] for keep, row in ROWS]
        job = *portable(case.model), case.x, case.y, truths
        gains.append((in_checkout(release, job) / costs(*job)).reshape(len(KEEPS), -1))
        print_row(case.name, *(f"{gain:,.1f}×" for gain in np.median(gains[-1], 1)))
    print_row("all", *(f"{gain:,.1f}×" for gain in np.median(gains, (0, 2))))
    print(f"The median over all rows is {at_least(np.median(gains), 20)}.")


if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)
    if sys.argv[1:]:
        compare(Path(sys.argv[1]).absolute())
    else:
        pickle.dump(costs(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
