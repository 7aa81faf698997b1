"""A linear correction of class logits, fitted to held-out ones.

A model of wide data separates its training rows better than new ones, and by more for similar
classes than for distinct ones. Its logits are then out of balance on new rows.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from dropreg.networks.network import OUTPUT
from dropreg.studies.scores import log_loss
from dropreg.training.fitted import Fitted

_SHRINKAGE = 1e-3


class Recalibration(NamedTuple):
    matrix: np.ndarray
    offset: np.ndarray

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return logits @ self.matrix + self.offset

    def tempered(self, logits: np.ndarray, y: np.ndarray) -> "Recalibration":
        """The same classes, with the confidence that gives the lowest log loss on these rows."""
        corrected = self(logits)
        factor = min(np.geomspace(0.05, 2, 17), key=lambda each: log_loss(each * corrected, y))
        return Recalibration(factor * self.matrix, factor * self.offset)

    def fold_into(self, fitted: Fitted) -> Fitted:
        """The same model, with the correction multiplied into its output layer."""
        params = fitted.variables["params"]
        kernel, bias = params[OUTPUT]["kernel"], params[OUTPUT]["bias"]
        layer = {
            "kernel": (kernel @ self.matrix).astype(kernel.dtype),
            "bias": self(bias).astype(bias.dtype),
        }
        variables = fitted.variables | {"params": params | {OUTPUT: layer}}
        return dataclasses.replace(fitted, variables=variables)


def fit_recalibration(logits: np.ndarray, y: np.ndarray) -> Recalibration:
    """Linear discriminant analysis; no change where that is undefined."""
    identity = np.eye(logits.shape[1])
    counts = np.bincount(y, minlength=len(identity))
    # Logits mean the same after a common shift, so that direction is removed.
    centring = identity - 1 / len(identity)
    means = identity[y].T @ logits @ centring / np.maximum(counts, 1)[:, None]
    residuals = logits @ centring - means[y]
    covariance = residuals.T @ residuals / len(y)
    if counts.min() == 0 or not covariance.trace() > 0:
        return Recalibration(identity, np.zeros(len(identity)))
    covariance += _SHRINKAGE * covariance.diagonal().mean() * identity
    matrix = centring @ np.linalg.solve(covariance, means.T)
    return Recalibration(matrix, np.log(counts / len(y)) - (means * matrix.T).sum(1) / 2)
