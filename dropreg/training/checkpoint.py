"""Saving a run between epochs, so that it can resume to the same result."""

import dataclasses
import json
import time
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath

from dropreg.core.aliases import PathLike, PyTree
from dropreg.core.checks import is_key
from dropreg.core.names import by_name, name_of
from dropreg.training import storage
from dropreg.training.epoch import RunState
from dropreg.training.history import Log

# Saving takes at most about this share of the time.
_TIME_SHARE = 0.1


def fingerprint(tree: PyTree) -> int:
    """A checksum of the shapes, types and contents of a tree's arrays."""
    checksum = 0
    for leaf in map(np.asarray, jax.tree.leaves(tree)):
        checksum = zlib.crc32(f"{leaf.shape}{leaf.dtype}".encode(), checksum)
        for rows in np.array_split(np.atleast_1d(leaf), 1 + leaf.nbytes // 2**24):
            checksum = zlib.crc32(rows.tobytes(), checksum)
    return checksum


class Checkpoint:
    """One file, tied to one run by `identity`: what the result depends on, by name."""

    def __init__(self, path: PathLike, identity: dict[str, object]) -> None:
        self._path = Path(path)
        self._identity = json.loads(json.dumps(identity, default=str))
        self._due = 0.0

    def restore(self, run_state: RunState, log: Log, epochs: int) -> tuple[RunState, Log]:
        if not self._path.exists():
            return run_state, log
        fresh = _by_path(run_state)
        with storage.reading(self._path, "checkpoint") as (header, arrays):
            identity, log = header["identity"], Log(**header["log"])
            if "0" in arrays:
                identity, arrays = self._from_version_1(identity, arrays, list(fresh))
        names = dict.fromkeys([*self._identity, *identity])
        changed = [
            name for name in names if not _agree(name, identity.get(name), self._identity.get(name))
        ]
        if not changed and jax.tree.map(np.shape, arrays) != jax.tree.map(np.shape, fresh):
            changed.append("optimizer's state")
        if log.epochs > epochs:
            changed.append(f"epochs (it has run {log.epochs})")
        if changed:
            raise ValueError(
                f"checkpoint {self._path} belongs to a run that differs in {', '.join(changed)}; "
                "delete it or name another file"
            )

        def saved(path: KeyPath, leaf: Array) -> Array:
            values = jnp.asarray(arrays[name_of(path)])
            return jax.random.wrap_key_data(values, dtype=leaf.dtype) if is_key(leaf) else values

        return jax.tree.map_with_path(saved, run_state), log

    def _from_version_1(
        self, identity: dict[str, object], arrays: dict[str, np.ndarray], paths: list[str]
    ) -> tuple[dict[str, object], dict[str, np.ndarray]]:
        """It numbered its arrays, and knew an optax optimiser by a checksum that upgrades break."""
        own = self._identity["optimizer"]
        if isinstance(identity["optimizer"], int) and not isinstance(own, str):
            identity = identity | {"optimizer": own}
        names = {str(index): path for index, path in enumerate(paths)}
        return identity, {names.get(index, index): array for index, array in arrays.items()}

    def save(self, run_state: RunState, log: Log, last: bool) -> None:
        start = time.monotonic()
        if last or start >= self._due:
            header = {"identity": self._identity, "log": dataclasses.asdict(log)}
            storage.write(self._path, "checkpoint", header, _by_path(run_state))
            self._due = start + (time.monotonic() - start) / _TIME_SHARE


def _by_path(run_state: RunState) -> dict[str, Array]:
    named = by_name(run_state).items()
    return {name: jax.random.key_data(leaf) if is_key(leaf) else leaf for name, leaf in named}


def _agree(name: str, saved: object, own: object) -> bool:
    if name == "optimizer" and isinstance(saved, list) and isinstance(own, list):
        return len(saved) == len(own) and np.allclose(saved, own, 1e-3, 1e-30, equal_nan=True)
    return saved == own
