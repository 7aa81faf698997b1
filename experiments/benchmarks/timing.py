"""Timing helpers shared by the benchmarks."""

import os
import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import jax


def seconds(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - start


def cold_and_warm(job: Callable[[], Any], repeats: int = 3) -> tuple[float, float]:
    """The first call, which compiles, and the fastest of the later ones."""
    return seconds(job), min(seconds(job) for _ in range(repeats))


def describe_machine(*packages: str) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", *packages))
    return (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores; {versions}"
    )


def torch_device() -> str:
    """The GPU that JAX uses, if this build of PyTorch can use it too."""
    import torch

    return "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


def at_least(value: float, target: float | None, unit: str = "×") -> str:
    """A figure beside the project's target for it."""
    return _beside(value, target, unit, target is None or value >= target)


def at_most(value: float, target: float | None, unit: str = "×") -> str:
    return _beside(value, target, unit, target is None or value <= target)


def _beside(value: float, target: float | None, unit: str, met: bool) -> str:
    note = f" (target {target}{unit}{'' if met else ', MISSED'})"
    return f"{value:,.{1 + (value < 1)}f}{unit}" + note * (target is not None)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
