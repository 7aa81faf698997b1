"""Times whole training jobs beside Keras on JAX, on simulated data. Needs keras.

    python experiments/benchmarks/training.py [JOB ...]

Each side of each job runs in a fresh process, so set-up and compilation count, and imports and
making the data do not. Jobs marked "projected" run a few steps or epochs, and add the rest at the
steady rate that they reached.
"""

import math
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import keras_models
import numpy as np
from keras_models import compiled, keras
from sklearn.model_selection import StratifiedKFold
from timing import at_least, describe_machine, print_header, print_row, seconds

from dropreg import (
    MLP,
    LogisticRegression,
    Regularizer,
    ResidualConcat,
    Setting,
    cross_validate,
    fit,
    sweep,
)

PEOPLE, SNPS, POPULATIONS = 3450, 315_345, 26
PENALTIES = ({}, {"l1": 1e-2}, {"l1": 1e-3}, {"l2": 1e-2}, {"l2": 1e-3})
ANCESTRY = MLP((100, 100), POPULATIONS)


def genotypes(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.integers(3, size=(rows, SNPS), dtype=np.int8), rng.integers(POPULATIONS, size=rows)


def table(rows: int, features: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, features), np.float32)
    return x, (x[:, :10].sum(1) + rng.normal(size=rows) > 0).astype(np.int32)


def project_keras(build: Callable, x: np.ndarray, y: np.ndarray, steps: int) -> float:
    """Set-up and the first step, plus `steps` − 1 at the median rate of one short epoch."""
    marks = []

    def mark(batch: int, logs: dict) -> None:
        jax.block_until_ready(logs)
        marks.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_train_batch_end=mark)
    start = time.perf_counter()
    build().fit(x, y, verbose=0, callbacks=[clock])
    return marks[0] - start + (steps - 1) * float(np.median(np.diff(marks)))


def keras_genotypes(settings: int = 1, optimizer: str = "sgd", l1: float = 0.0) -> float:
    x, y = genotypes(1280)

    def build() -> keras.Model:
        unit = keras.constraints.UnitNorm()
        model = keras_models.mlp(SNPS, (100, 100), POPULATIONS, keep=0.8, l1=l1, constraint=unit)
        return compiled(model, optimizer)

    # Keras gets its inputs already scaled, at no charge.
    scaled = (x - np.float32(1)) * np.float32(1.5**0.5)
    return settings * project_keras(build, scaled, y, 100 * math.ceil(PEOPLE / 32))


def our_genotypes(settings: int) -> float:
    x, y = genotypes(PEOPLE)
    keeps = np.linspace(0.8, 0.5, settings)
    grid = [Setting(ANCESTRY, regularizer=Regularizer(keep=k, unit_norm=True)) for k in keeps]
    return seconds(lambda: len(sweep(jax.random.key(0), grid, x, y, standardize=True)))


def our_direct(optimizer: str = "sgd", l1: float = 0.0) -> float:
    x, y = genotypes(PEOPLE)
    regularizer = Regularizer(keep=0.8, unit_norm=True, l1=l1)
    job = partial(
        fit, jax.random.key(0), ANCESTRY, x, y, regularizer=regularizer, optimizer=optimizer
    )
    one, three = (seconds(lambda n=n: job(epochs=n, standardize=True).path) for n in (1, 3))
    warm_one = seconds(lambda: job(epochs=1, standardize=True).path)
    return one + 99 * (three - warm_one) / 2


def keras_folds(builds: list[Callable], x: np.ndarray, y: np.ndarray, epochs: int) -> float:
    def job() -> None:
        for build in builds:
            for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(x, y):
                model = build()
                model.fit(x[train], y[train], epochs=epochs, verbose=0)
                model(x[test])

    return seconds(job)


def our_folds(settings: list[Setting], x: np.ndarray, y: np.ndarray) -> float:
    return seconds(lambda: len(cross_validate(jax.random.key(0), settings, x, y)))


def keras_logistic() -> float:
    builds = [
        lambda penalty=penalty: compiled(keras_models.mlp(10_935, (), 1, **penalty), "sgd")
        for penalty in PENALTIES
    ]
    return keras_folds(builds, *table(604, 10_935), epochs=100)


def our_logistic() -> float:
    grid = [Setting(LogisticRegression(), regularizer=Regularizer(**each)) for each in PENALTIES]
    return our_folds(grid, *table(604, 10_935))


def keras_pcos() -> float:
    builds = [lambda: compiled(keras_models.residual_concat(41), "adam")]
    return keras_folds(builds, *table(541, 41), epochs=50)


def our_pcos() -> float:
    return our_folds([Setting(ResidualConcat(), optimizer="adam", epochs=50)], *table(541, 41))


def keras_tall() -> float:
    x, y = table(500_000, 100)

    def job() -> None:
        compiled(keras_models.mlp(100, (100,), 1, keep=0.8), "sgd").fit(x, y, epochs=5, verbose=0)

    return seconds(job)


def our_tall() -> float:
    x, y = table(500_000, 100)
    options = {"regularizer": Regularizer(keep=0.8), "epochs": 5}
    return seconds(lambda: fit(jax.random.key(0), MLP((100,), 1), x, y, **options).path)


JOBS = {
    "genotypes": (keras_genotypes, partial(our_genotypes, 1), "Keras"),
    "genotypes-20": (partial(keras_genotypes, 20), partial(our_genotypes, 20), "Keras"),
    "genotypes-l1": (partial(keras_genotypes, l1=1e-4), partial(our_direct, l1=1e-4), "both"),
    "genotypes-adam": (partial(keras_genotypes, 1, "adam"), partial(our_direct, "adam"), "both"),
    "logistic": (keras_logistic, our_logistic, "neither"),
    "pcos": (keras_pcos, our_pcos, "neither"),
    "tall": (keras_tall, our_tall, "neither"),
}
TARGETS = {"genotypes": 50, "genotypes-20": 100, "genotypes-l1": 2.5, "logistic": 15}


def measured(job: Callable[[], float]) -> tuple[float, float, float]:
    """Seconds in all, seconds compiling (summed over threads), and peak memory in GB."""
    compiling = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, took, **_: compiling.append(took) if "backend_compile" in name else None
    )
    return job(), sum(compiling), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def in_fresh_process(job: Callable[[], float]) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measured, job).result()


def main() -> None:
    print(describe_machine("keras"))
    print_header("job", "Keras, s", "dropreg, s", "compiling, s", "peak GB", "gain", "projected")
    for name in sys.argv[1:] or JOBS:
        theirs, ours, projected = JOBS[name]
        (peer, _, _), (took, compiling, memory) = in_fresh_process(theirs), in_fresh_process(ours)
        cells = (f"{value:,.1f}" for value in (peer, took, compiling, memory))
        print_row(name, *cells, at_least(peer / took, TARGETS.get(name, 2)), projected)


if __name__ == "__main__":
    main()
