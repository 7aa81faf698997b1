"""The models, training schedules and regularisers to try, chosen without the held-out rows."""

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
from dropreg.training.cohorts import Run
from dropreg.training.scaling import Fenced, Standardize
from dropreg.training.setting import SOLVE, Setting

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
_KEEPS = 0.9, 0.7, 0.5
_L1_SHARES = np.geomspace(0.7, 0.005, 12).tolist()


def name(run: Run) -> str:
    given = run.setting.regularizer.given().items()
    parts = [field if value is True else f"{field} {value}" for field, value in given]
    default = "as published" if run.setting.model.default_regularizer else "none"
    rooted = run.standardize and run.standardize.power != 1
    return (", ".join(parts) or default) + (", √ scaling" if rooted else "")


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


def can_solve(setting: Setting, rows: int, features: int) -> bool:
    """On large data, the passes that a solver needs cost more than a few epochs of SGD."""
    return len(layers_of(setting.model)) == 1 and not _is_large(setting, rows, features)


def _is_large(setting: Setting, rows: int, features: int) -> bool:
    width = setting.model.outputs if len(layers_of(setting.model)) == 1 else 100
    return rows * features * width > _LARGE_PASS


def with_regularizer(
    setting: Setting, regularizer: Regularizer, solve: bool, rows: int, features: int
) -> Setting:
    """Solved, if that is wanted and the problem has an optimum to be found."""
    objective, fields = (
        setting.model.objective,
        {f for f, _ in regularizer.strengths(setting.model)},
    )
    convex = regularizer
    if "keep" in fields and regularizer.penalty is None and objective.loss == "squared":
        convex = dataclasses.replace(regularizer, penalty="exact")
    # Wide classes stay separable under dropout alone, so their optimum lies at infinity.
    endless = objective.classifies and features >= rows and fields == {"keep"}
    if solve and not endless and not Setting(setting.model, regularizer=convex).why_unsolvable():
        return Setting(setting.model, regularizer=convex, optimizer=SOLVE)
    return dataclasses.replace(setting, regularizer=regularizer)


def candidate(
    data: Dataset, base: Run, regularizer: Regularizer, solve: bool, power: float = 1
) -> Run:
    # A rare allele is no wild cell.
    bounded = data.x.dtype == np.int8 or data.features[0].alleles
    scaling = (Standardize if bounded else Fenced)(power=power, missing=data.missing)
    return Run(with_regularizer(base.setting, regularizer, solve, *data.x.shape), base.key, scaling)


def l2_path(data: Dataset) -> list[float]:
    """On standardised inputs, the strength that halves a typical weight is about features/rows."""
    rows, features = data.x.shape
    return [float(f"{features / rows * 10**power:.1g}") for power in np.arange(-3.5, 1, 0.5)]


def _solved_dropout(data: Dataset) -> list[dict[str, Any]]:
    rows, features = data.x.shape
    found: list[dict[str, Any]] = [{"keep": keep} for keep in _KEEPS]
    if data.classes and features >= rows:
        found = [each | {"l2": l2_path(data)[0]} for each in found]  # which gives it an optimum
    else:
        found += [{"l1": share, "keep": 0.8} for share in _L1_SHARES[3:8]]
    return [each | {"penalty": "gaussian" if data.classes else "exact"} for each in found]


def _quick_penalties(data: Dataset, setting: Setting) -> list[str]:
    model, (rows, features) = setting.model, data.x.shape
    if _is_large(setting, rows, features) or getattr(model, "batch_norm", model.reconstructs):
        return []
    few = setting.epochs * rows * model.outputs <= _MANY_LOGITS
    # Under squared loss, a linear model's Taylor term is already exact.
    return ["taylor"] + ["gaussian"] * (few and bool(data.classes or len(layers_of(model)) > 1))


def default_candidates(
    data: Dataset, base: Run, penalties: Sequence[str] | None, solve: bool
) -> list[Run]:
    """No regulariser, and L2, L1 and dropout at several strengths, alone and combined."""
    setting, (rows, features) = base.setting, data.x.shape
    large, solves_dropout = _is_large(setting, rows, features), solve and len(data.classes) < 3
    strengths = l2_path(data) if solve else [1e-3, 1e-2, 1e-1]
    l2s: list[dict[str, Any]] = [{}, *({"l2": l2} for l2 in strengths)]
    sampled: list[dict[str, Any]] = [{"keep": keep} for keep in _KEEPS]
    if len(layers_of(setting.model)) > 1:
        others: list[dict[str, Any]] = [{"l1": 1e-4}, {"keep": 0.8}, {"keep": 0.5}]
        others += [{"keep": 0.5, "max_norm": 1}, {"keep": 0.8, "unit_norm": True}]
        others += [] if large else [{"l1": 1e-3}, {"l1": 1e-2}]
    elif large:
        others = [{"l1": 1e-3}, {"keep": 0.8}]
    elif solve:
        others = [{"l1": share} for share in _L1_SHARES]
        others += [{"l1": share, "l2": 0.03} for share in _L1_SHARES[1::3]]
        others += _solved_dropout(data) if solves_dropout else sampled
    else:
        others = [{"l1": l1} for l1 in (1e-3, 3e-3, 1e-2, 2e-2, 5e-2)] + sampled
        others += [{"l1": l1, "keep": 0.9} for l1 in (1e-2, 2e-2)]
    if penalties is None:
        penalties = [] if solves_dropout else _quick_penalties(data, setting)
    others += [{"keep": 0.8, "penalty": penalty} for penalty in dict.fromkeys(penalties)]

    def make(fields: dict[str, Any], power: float = 1) -> Run:
        made = candidate(data, base, Regularizer(**fields), solve, power)
        return dataclasses.replace(made, relative_l1=solve and "l1" in fields)

    candidates = list(map(make, l2s + others))
    if features > rows:
        # Columns of wide data tend to share a unit, so their spread may say how much they matter.
        candidates += [make(each, power=0.5) for each in l2s]
    return candidates
