"""What a run has recorded so far, and whether it should go on."""

import dataclasses
import math
from collections.abc import Mapping
from typing import SupportsFloat

import numpy as np

# A loss this many times the untrained one has blown up, even if it is still finite.
_BLOW_UP = 1e6


def usable(diverged_at: int | None, best_epoch: int | None) -> bool:
    """Whether a run's weights are from before any divergence."""
    return diverged_at is None or best_epoch not in (None, diverged_at)


@dataclasses.dataclass
class Log:
    """One run's metrics by epoch. Epochs count from 1."""

    patience: int | None
    columns: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    untrained_loss: float | None = None
    diverged_at: int | None = None
    best_epoch: int | None = None

    @property
    def epochs(self) -> int:
        return len(self.columns.get("loss", ()))

    @property
    def active(self) -> bool:
        waited = self.epochs - (self.best_epoch or 0)
        return self.diverged_at is None and (self.patience is None or waited < self.patience)

    @property
    def usable(self) -> bool:
        return usable(self.diverged_at, self.best_epoch)

    def record(self, metrics: dict[str, float]) -> None:
        first_loss, checksum = metrics.pop("first_loss"), metrics.pop("checksum")
        if self.untrained_loss is None:
            self.untrained_loss = first_loss
        self.add(metrics)
        if not (
            math.isfinite(checksum) and metrics["loss"] < _BLOW_UP * (1 + abs(self.untrained_loss))
        ):
            self.diverged_at = self.epochs
        if self.patience is not None:
            losses = self.columns["validation_loss"]
            if losses[-1] < (losses[self.best_epoch - 1] if self.best_epoch else math.inf):
                self.best_epoch = self.epochs

    def add(self, metrics: Mapping[str, SupportsFloat]) -> None:
        for name, value in metrics.items():
            self.columns.setdefault(name, []).append(float(value))

    def history(self) -> dict[str, np.ndarray]:
        return {name: np.array(values) for name, values in self.columns.items()}
