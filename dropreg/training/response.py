"""Weighting classes and rescaling a numeric target, by the training rows alone."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from dropreg.core.aliases import PyTree
from dropreg.networks.network import OUTPUT

ClassWeight = str | tuple[float, ...] | None


class Weighted(NamedTuple):
    """Targets, with a weight on each row's loss."""

    y: np.ndarray
    weights: np.ndarray


def row_weights(
    class_weight: ClassWeight, y: np.ndarray, rows: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """For all of y, with a mean of 1 over `rows`, where "balanced" classes weigh the same."""
    if class_weight is None:
        return np.ones(len(y))
    if class_weight == "balanced":
        weights = 1 / np.maximum(np.bincount(y[rows], minlength=y.max() + 1), 1)[y]
    else:
        weights = np.array(class_weight)[y]
    return weights / weights[rows].mean()


class TargetScale(NamedTuple):
    """A model trains on (y − offset)/size."""

    offset: float = 0.0
    size: float = 1.0

    def restore(self, outputs: np.ndarray) -> np.ndarray:
        return outputs if self == TargetScale() else self.offset + self.size * outputs.astype(float)

    def fold_into(self, variables: PyTree) -> PyTree:
        """Variables whose outputs are in the target's own unit."""
        if self == TargetScale():
            return variables
        kernel, bias = (variables["params"][OUTPUT][name] for name in ("kernel", "bias"))
        # float32 would round away the spread of a target, such as a time, that lies far from 0.
        dtype = float if abs(self.offset) > 2**12 * self.size else bias.dtype
        layer = {"kernel": kernel * self.size, "bias": self.restore(bias).astype(dtype)}
        return variables | {"params": variables["params"] | {OUTPUT: layer}}


@dataclasses.dataclass(frozen=True)
class Response:
    """What is done to the targets before training."""

    rescale: bool = False
    class_weight: ClassWeight = None

    def fit(self, y: Any, rows: np.ndarray) -> tuple[np.ndarray | Weighted | None, TargetScale]:
        if self.rescale:
            scale = TargetScale(float(y[rows].mean()), float(y[rows].std()) or 1.0)
            return (y - scale.offset) / scale.size, scale
        if self.class_weight is not None:
            return Weighted(y, row_weights(self.class_weight, y, rows)), TargetScale()
        return y, TargetScale()
