"""Getting an epoch's rows to the device: all at once, or in parts if they would not fit."""

from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from dropreg.core.aliases import PyTree
from dropreg.core.blocks import ceil_div
from dropreg.core.devices import device_memory, replicate
from dropreg.training.scaling import Scaling

# A CPU reads the host's memory, but larger inputs are not worth a second copy, or may be on disk.
_CPU_RESIDENT_BYTES = 2**31
# One part is filled while the one before it is trained on.
_PARTS_IN_RESIDENCE = 4


class TrainingArrays(NamedTuple):
    x: Array | np.ndarray
    y: PyTree
    scaling: Scaling | None


class Batches(NamedTuple):
    """Row numbers, (orders, capacity, batch size), of which the first `real_rows` count.

    The capacity fits all rows of the data, so that every fold runs the same program. `first_step`
    is the place of the first batch in its epoch.
    """

    rows: Array | np.ndarray
    real_rows: np.int32 | Array
    first_step: np.int32 | Array

    @staticmethod
    def of(rows: np.ndarray, size: int, total: int, first_step: int = 0) -> "Batches":
        count = rows.shape[1]
        # Padding repeats a real row, so that it is finite whenever the batch is.
        padding = [(0, 0), (0, ceil_div(total, size) * size - count)]
        padded = np.pad(rows.astype(np.int32), padding, mode="edge")
        return Batches(padded.reshape(len(rows), -1, size), np.int32(count), np.int32(first_step))


def resident_bytes() -> int:
    """The most data to hold on the device. The rest is for weights and temporaries."""
    memory = device_memory()
    return memory // 4 if memory else _CPU_RESIDENT_BYTES


class Feed:
    """Inputs, targets and scaling, on the device if they fit, and otherwise on the host."""

    def __init__(
        self, x: np.ndarray, y: PyTree, scaling: Scaling | None, mesh: Mesh | None
    ) -> None:
        self.streams, self._mesh = x.nbytes > resident_bytes(), mesh
        self.data = (
            TrainingArrays(x, y, scaling)
            if self.streams
            else self._place(TrainingArrays(x, y, scaling))
        )

    def _place(self, data: TrainingArrays) -> TrainingArrays:
        return replicate(data, self._mesh) if self._mesh else jax.device_put(data)

    def parts(
        self, orders: np.ndarray, batch_size: int
    ) -> Iterator[tuple[TrainingArrays, Batches]]:
        """For data that streams: the rows in `orders`, in whole batches but for the last."""
        x, y, scaling = self.data
        room = resident_bytes() // (_PARTS_IN_RESIDENCE * x[0].nbytes * len(orders))
        size = min(max(room // batch_size, 1), ceil_div(orders.shape[1], batch_size)) * batch_size
        places = np.arange(len(orders) * size).reshape(len(orders), size)
        for start in range(0, orders.shape[1], size):
            real = orders[:, start : start + size]
            rows = np.pad(real, [(0, 0), (0, size - real.shape[1])], mode="edge").ravel()
            part = TrainingArrays(x[rows], jax.tree.map(itemgetter(rows), y), scaling)
            batches = Batches.of(places[:, : real.shape[1]], batch_size, size, start // batch_size)
            yield self._place(part), batches
