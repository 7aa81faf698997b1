"""Which features matter in a linear model."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dropreg.data.dataset import Dataset
from dropreg.studies.association import beyond_chance
from dropreg.studies.predictor import Predictor
from dropreg.training.scaling import Standardize

# A fold has chosen a feature whose weight is at least this share of its largest.
CHOSEN = 0.2


def weight_table(
    model: Predictor, data: Dataset, scaler: Standardize, by_fold: Sequence[np.ndarray]
) -> pd.DataFrame:
    """Largest first. `by_fold` holds each fold's coefficients."""
    origin = model.fitted.origin
    x = data.x if origin is None else (data.x - origin).astype(np.float32)
    factor = np.asarray(
        type(scaler)(missing=scaler.missing).fit(x, np.arange(len(x))).factor, float
    )
    deviation = np.divide(1, factor, where=factor > 0, out=0 * factor)[:, None]
    per_unit = np.stack([model.fitted.coefficients()[0], *by_fold])
    outputs = per_unit.shape[2]
    if outputs > 1:  # a weight that all classes share has no effect
        per_unit -= per_unit.mean(2, keepdims=True)
    if outputs == 2:
        per_unit, outputs = 2 * per_unit[..., 1:], 1
    if model.positive == 0:
        per_unit = 0 - per_unit
    weights = per_unit * deviation
    sizes = np.abs(weights[1:])
    # Folds share most of their rows, so a chance pattern is large in all of them.
    y = np.eye(len(data.classes))[data.y][:, -outputs:] if data.classes else data.y[:, None]
    assert model.fitted.scaling is not None
    real = beyond_chance(x, model.fitted.scaling, y, data.groups)
    columns = {
        "feature": np.repeat(np.array(model.inputs, object), outputs),
        "class": np.tile(np.array(model.classes, object), len(factor)) if outputs > 1 else None,
        "weight": weights[0].ravel(),
        "per_unit": per_unit[0].ravel(),
        "chosen": (real & (sizes > CHOSEN * sizes.max(1, keepdims=True))).mean(0).ravel(),
    }
    if len(model.classes) == 2:
        signs = np.sign(weights[0, :, 0]).astype(int) * (-1 if model.positive == 0 else 1)
        columns["favours"] = np.array(["", *model.classes[::-1]], object)[signs]
    table = pd.DataFrame({name: values for name, values in columns.items() if values is not None})
    return table.sort_values("weight", key=abs, ascending=False, kind="stable", ignore_index=True)
