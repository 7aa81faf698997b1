"""The models, training schedules and regularisers to try, chosen from the data's shape alone."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dropreg.core.checks import check_name
from dropreg.data.dataset import Dataset
from dropreg.networks import models
from dropreg.networks.network import layers_of
from dropreg.networks.regularizer import Regularizer
from dropreg.training.scaling import Fenced, Standardize
from dropreg.training.setting import Setting

_NETWORKS = {
    "basic": models.BasicNetwork,
    "l1": models.L1Network,
    "l2": models.L2Network,
    "concat": models.Concat,
    "residual-concat": models.ResidualConcat,
}
MODEL_NAMES = ("logistic", "linear", "mlp", *_NETWORKS)

# Past this many multiplications for one pass over the data, fewer candidates are tried.
_LARGE_PASS = 2e8
# The Gaussian penalty takes a quadrature for each logit. Past this many in a fit it is not tried.
_MANY_LOGITS = 150_000


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    """A way to get from raw inputs to a model."""

    setting: Setting
    standardize: Standardize

    @property
    def name(self) -> str:
        given = self.setting.regularizer.given().items()
        parts = [field if value is True else f"{field} {value}" for field, value in given]
        default = "as published" if self.setting.model.default_regularizer else "none"
        return (", ".join(parts) or default) + (
            "" if self.standardize.power == 1 else ", √ scaling"
        )


def default_setting(model: str, rows: int, features: int, classes: int) -> Setting:
    """No `classes` means a numeric target, for which "logistic" and "linear" alike are linear."""
    check_name("model", model, MODEL_NAMES)
    outputs, loss = classes if classes > 2 else 1, "cross_entropy" if classes else "squared"
    if model in _NETWORKS:
        return Setting(_NETWORKS[model](outputs=outputs, loss=loss), optimizer="adam", epochs=50)

    # Small batches are safe when the rows can be fitted exactly, since the noise then dies out.
    # Not so under squared loss, whose gradient has no bound: a few large rows make it diverge.
    batch_size = 32 if features > rows and classes else 256 if model == "mlp" else 1024
    epochs = min(
        max(math.ceil(600 / math.ceil(rows / batch_size)), 30 if rows < 20_000 else 5), 200
    )
    # On standardised inputs the curvature is d/2 at most, and 2d under squared loss. Momentum 0.9
    # allows 3.8/curvature.
    options: dict[str, Any] = {"momentum": 0.9, "batch_size": batch_size, "epochs": epochs}
    rate = (4 if classes else 0.5) / features
    if model == "mlp":
        rate = min(rate, 0.03 if classes else 0.01)
        if features > rows and not classes:
            # Weights of the usual size would add as much noise as the target has spread.
            small = np.random.default_rng(0).normal(0, 0.1 / features**0.5, (features, 100))
            options["init"] = {"params": {"hidden_0": {"kernel": small.astype(np.float32)}}}
        return Setting(models.MLP((100,), outputs, loss=loss), learning_rate=rate, **options)
    kinds = {0: models.LinearRegression, 2: models.LogisticRegression}
    kind = kinds.get(classes, models.SoftmaxRegression)
    # Random weights would linger as noise in every direction that the rows do not span.
    zeros = {"params": {"output": {"kernel": np.zeros((features, outputs), np.float32)}}}
    return Setting(kind(outputs), learning_rate=rate, init=zeros, **options)


def candidate(
    data: Dataset, setting: Setting, regularizer: Regularizer, power: float = 1
) -> Candidate:
    # A rare allele is no wild cell.
    bounded = data.x.dtype == np.int8 or data.features[0].alleles
    scaling = (Standardize if bounded else Fenced)(power=power, missing=data.missing)
    return Candidate(dataclasses.replace(setting, regularizer=regularizer), scaling)


def default_candidates(
    data: Dataset, setting: Setting, penalties: Sequence[str] | None
) -> list[Candidate]:
    """No regulariser, and L2, L1 and dropout at several strengths, alone and combined."""
    rows, features = data.x.shape
    linear = len(layers_of(setting.model)) == 1
    large = rows * features * (setting.model.outputs if linear else 100) > _LARGE_PASS
    l2s: list[dict[str, Any]] = [{}, {"l2": 1e-3}, {"l2": 1e-2}, {"l2": 1e-1}]
    if not linear:
        others: list[dict[str, Any]] = [{"l1": 1e-4}, {"keep": 0.8}, {"keep": 0.5}]
        others += [{"keep": 0.5, "max_norm": 2}, {"keep": 0.8, "unit_norm": True}]
        others += [] if large else [{"l1": 1e-3}, {"l1": 1e-2}]
    elif large:
        others = [{"l1": 1e-3}, {"keep": 0.8}]
    else:
        others = [{"l1": l1} for l1 in (1e-3, 3e-3, 1e-2, 2e-2, 5e-2)]
        others += [{"keep": keep} for keep in (0.9, 0.7, 0.5)]
        others += [{"l1": l1, "keep": 0.9} for l1 in (1e-2, 2e-2)]
    if penalties is None:
        possible = not (large or getattr(setting.model, "batch_norm", setting.model.reconstructs))
        few = setting.epochs * rows * setting.model.outputs <= _MANY_LOGITS
        # Under squared loss, a linear model's Taylor term is already exact.
        few &= bool(data.classes) or not linear
        penalties = ["taylor"] * possible + ["gaussian"] * (possible and few)
    others += [{"keep": 0.8, "penalty": penalty} for penalty in dict.fromkeys(penalties)]
    candidates = [candidate(data, setting, Regularizer(**each)) for each in l2s + others]
    if features > rows:
        # Columns of wide data tend to share a unit, so their spread may say how much they matter.
        candidates += [candidate(data, setting, Regularizer(**each), power=0.5) for each in l2s]
    return candidates
