"""Compiles every route and the training steps for an H100, on a machine that has no GPU.

    pip install --no-deps jax-cuda12-pjrt jax-cuda12-plugin nvidia-cuda-nvcc-cu12
    python compile_for_gpu.py [WORD ...]

The first two must have JAX's version. Words choose the jobs whose names hold them. Nothing runs, so
this shows the compiler's errors and the programs' sizes, but no values or times. The exit status is
1 if a job fails to compile.
"""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import make_single_device_sharding
from timing import print_header, print_row

import dropreg
from dropreg import penalty, substitutes
from dropreg.core import devices
from dropreg.training import loop, solving
from dropreg.training.marginal import as_net

H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 3_350_000_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}
KEY, RNG = jax.random.key(0), np.random.default_rng(0)
# A jitted function, its arguments, and how many of the first are static.
Job = tuple[Any, tuple[Any, ...], int]


def h100() -> Any:
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = f'gpu_device_info {{ {fields} }} platform_name: "CUDA"'
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    return topology.devices[0]


def table(rows: int, features: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    return RNG.standard_normal((rows, features), np.float32), RNG.integers(classes, size=rows)


def routes(title: str, model: Any, x: np.ndarray, y: np.ndarray, *formulas: Any) -> Iterator[Any]:
    def gradient(key: jax.Array, model: Any, x: Any, y: Any, keep: float) -> Any:
        return jax.grad(lambda model: substitutes.loss(key, model, x, y, keep=keep))(model)

    calls: dict[str, Callable[..., Any]] = {
        each.__name__: lambda _, *given, each=each, **keep: each(*given, **keep)
        for each in (*formulas, penalty.taylor, penalty.gaussian, substitutes.l2_strengths)
    }
    calls |= {
        "monte_carlo": penalty.monte_carlo,
        "l2_gap": lambda key, *given, **keep: dropreg.l2_gap(*given, key=key, **keep),
        "inference_gap": lambda key, model, x, _, **keep: dropreg.inference_gap(
            model, x, key=key, **keep
        ),
        "mc_dropout": lambda key, model, x, _, **keep: dropreg.mc_dropout(key, model, x, **keep),
        "gradient of substitutes.loss": gradient,
    }
    for name, call in calls.items():
        job = jax.jit(partial(call, keep=0.8)), (KEY, model, x, y), 0
        yield f"{name}, {title}", lambda job=job: job


def first_call(module: Any, name: str, static: int, train: Callable[[], Any]) -> Job:
    with mock.patch.object(module, name, side_effect=InterruptedError) as spy:
        try:
            train()
        except InterruptedError:
            arguments = spy.call_args.args
    return getattr(module, name), arguments, static


def jobs() -> Iterator[tuple[str, Callable[[], Job]]]:
    logistic = dropreg.Head(table(10_935, 1, 2)[0] / 100, None, "sigmoid", "cross_entropy")
    yield from routes(
        "logistic 604 × 10,935", logistic, *table(604, 10_935, 2), penalty.exact, penalty.bounds
    )
    softmax = dropreg.Head(table(768, 100, 2)[0] / 30, None, "softmax", "cross_entropy")
    yield from routes("softmax 4,096 × 768 × 100", softmax, *table(4096, 768, 100), penalty.bounds)
    mlp, data = dropreg.MLP((256,) * 3, 10), table(1000, 64, 10)
    net = as_net(mlp, mlp.init(KEY, data[0]), None, [f"hidden_{index}" for index in range(3)])
    yield from routes("MLP 256-256-256, 1,000 rows", net, *data)

    dropping, wide = dropreg.Regularizer(keep=0.8, unit_norm=True), table(1000, 20_000, 10)
    sweep = [
        dropreg.Setting(mlp, regularizer=dropreg.Regularizer(l2=k / 1e3)) for k in range(1, 17)
    ]
    for name, train in {
        "MLP": partial(dropreg.fit, KEY, mlp, *data, regularizer=dropping, batch_size=256),
        "MLP under Adam, 20,000 inputs": partial(dropreg.fit, KEY, mlp, *wide, optimizer="adam"),
        "MLP in the row space": partial(dropreg.fit, KEY, mlp, *wide, regularizer=dropping),
        "residual-concat": partial(dropreg.fit, KEY, dropreg.ResidualConcat(outputs=10), *data),
        "a sweep of 16 MLPs": partial(dropreg.sweep, KEY, sweep, *data),
    }.items():
        yield f"epoch, {name}", partial(first_call, loop, "train_epochs", 1, train)
    lasso = {"optimizer": "solve", "regularizer": dropreg.Regularizer(l1=0.01)}
    train = partial(dropreg.fit, KEY, dropreg.SoftmaxRegression(10), *wide, **lasso)
    yield "solver, softmax lasso", partial(first_call, solving, "_solve", 2, train)


def describe(job: Job, device: Any) -> list[str]:
    def placed(leaf: Any) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(
            kind.shape, kind.dtype, sharding=make_single_device_sharding(device)
        )

    (function, arguments, static), start = job, time.perf_counter()
    program = function.lower(
        *arguments[:static], *jax.tree.map(placed, arguments[static:])
    ).compile()
    memory, text = program.memory_analysis(), program.as_text()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    # What a fusion holds is part of its one kernel.
    inner = set(re.findall(r" fusion\(.*?calls=(%[\w.-]+)", text))
    launched = [part for part in text.split("\n\n") if part.split(" ", 1)[0] not in inner]
    kernels = sum(len(re.findall(r" (?:fusion|custom-call)\(", part)) for part in launched)
    counts = kernels, text.count(" while(")
    return [f"{held / 1e6:,.0f}", *map(str, counts), f"{time.perf_counter() - start:.0f}"]


def main(words: list[str]) -> int:
    devices._CPU_ENTRIES = devices._ACCELERATOR_ENTRIES
    device, failures = h100(), 0
    print_header("job", "peak MB", "kernels", "loops", "compile, s")
    for name, make in jobs():
        if all(word in name for word in words):
            try:
                print_row(name, *describe(make(), device))
            except jax.errors.JaxRuntimeError as error:
                failures += 1
                print_row(name, f"failed: {str(error).splitlines()[0][:200]}", "", "", "")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
