"""Saving a run between epochs, so that it can resume to the same result."""

import dataclasses
import json
import time
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.training import storage
from dropreg.training.epoch import Progress
from dropreg.training.history import Log
from dropreg.training.setting import Setting
from dropreg.training.step import Recipe

# Saving takes at most about this share of the time.
_TIME_SHARE = 0.1


def fingerprint(tree: Any) -> int:
    """A checksum of the shapes, types and contents of a tree's arrays."""
    checksum = 0
    for leaf in map(np.asarray, jax.tree.leaves(tree)):
        checksum = zlib.crc32(f"{leaf.shape}{leaf.dtype}".encode(), checksum)
        for rows in np.array_split(np.atleast_1d(leaf), 1 + leaf.nbytes // 2**24):
            checksum = zlib.crc32(rows.tobytes(), checksum)
    return checksum


def describe_optimizer(setting: Setting) -> str | int:
    """Its name; for an optax transformation, which has none, a checksum of the step's program."""
    if isinstance(setting.optimizer, str):
        return setting.optimizer
    recipe = Recipe.of(setting)

    def step(key: Array, x: Array) -> Any:
        y = None if setting.model.unsupervised else jnp.zeros(1, int)
        return recipe.step(key, recipe.start(setting.model.init(key, x)), x, y, jnp.ones(1, bool))

    return zlib.crc32(jax.jit(step).lower(jax.random.key(0), jnp.ones((1, 1))).as_text().encode())


class Checkpoint:
    """One file, tied to one run by `identity`: what the result depends on, by name."""

    def __init__(self, path: storage.PathLike, identity: dict[str, Any]) -> None:
        self._path = Path(path)
        self._identity = json.loads(json.dumps(identity, default=str))
        self._due = 0.0

    def restore(self, progress: Progress, log: Log, epochs: int) -> tuple[Progress, Log]:
        if not self._path.exists():
            return progress, log
        with storage.reading(self._path, "checkpoint") as (header, arrays):
            identity, log = header["identity"], Log(**header["log"])
            saved = [arrays[str(index)] for index in range(len(arrays))]
        names = dict.fromkeys([*self._identity, *identity])
        changed = [name for name in names if identity.get(name) != self._identity.get(name)]
        if log.epochs > epochs:
            changed.append(f"epochs (it has run {log.epochs})")
        if changed:
            raise ValueError(
                f"checkpoint {self._path} belongs to a run that differs in {', '.join(changed)}; "
                "delete it or name another file"
            )
        return jax.device_put(jax.tree.unflatten(jax.tree.structure(progress), saved)), log

    def save(self, progress: Progress, log: Log, last: bool) -> None:
        start = time.monotonic()
        if last or start >= self._due:
            arrays = {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(progress))}
            header = {"identity": self._identity, "log": dataclasses.asdict(log)}
            storage.write(self._path, "checkpoint", header, arrays)
            self._due = start + (time.monotonic() - start) / _TIME_SHARE
