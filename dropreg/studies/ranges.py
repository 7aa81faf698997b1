"""Holding new values against the ranges that a model was trained on."""

from collections.abc import Sequence

import numpy as np

from dropreg.data.cells import some
from dropreg.studies.predictor import Predictor
from dropreg.training.scaling import slices, tame_range

# So many values can show that one column is off, and so many columns that a single row is.
_SOME_ROWS, _SOME_COLUMNS = 3, 5


def _usual(model: Predictor) -> np.ndarray | None:
    """Each column's usual range in the file's own units, or NaN if it never varied."""
    scaling, origin = model.fitted.scaling, model.fitted.origin
    if scaling is None or scaling.usual is None:
        return None
    usual = np.asarray(scaling.usual, float) + (0 if origin is None else origin)
    return np.where(usual[0] < usual[1], usual, np.nan)


def wild_cells(
    model: Predictor, x: np.ndarray, ids: Sequence[str] | np.ndarray | None
) -> list[str]:
    """A note on the cells that the model pulls in, the wildest first."""
    if (usual := _usual(model)) is None:
        return []
    lowest, highest = tame_range(usual)
    rows, columns = np.nonzero((x < lowest) | (x > highest))
    low, high = usual[:, columns]
    worst = np.argsort(-np.abs(x[rows, columns] - (low + high) / 2) / (high - low))[:5]
    names, samples = model.inputs, range(1, len(x) + 1) if ids is None else ids
    cells = [
        f"{names[column]!r} is {x[row, column]:g} in sample {str(samples[row])!r}"
        for row, column in zip(rows[worst], columns[worst], strict=True)
    ]
    more = f", and {len(rows) - 5} more" if len(rows) > 5 else ""
    note = (
        f"{len(rows)} cells lie far beyond the rest, and were pulled in: {', '.join(cells)}{more}"
    )
    return [note] if cells else []


def check_scale(model: Predictor, x: np.ndarray) -> None:
    """Refuses columns in another unit, or logged where the model's were not, or the reverse."""
    if (usual := _usual(model)) is None:
        return
    counts, middle, highest, distinct = np.empty((4, x.shape[1]))
    for columns in slices(*x.shape[::-1]):
        ordered = np.sort(x[:, columns].T)
        counts[columns] = known = (~np.isnan(ordered)).sum(1)
        below, above, highest[columns] = (
            ordered[np.arange(len(ordered)), np.maximum(at, 0)]
            for at in ((known - 1) // 2, known // 2, known - 1)
        )
        middle[columns] = (below + above) / 2
        distinct[columns] = 1 + (np.diff(ordered) > 0).sum(1)
    judged = np.flatnonzero(np.isfinite(usual[0]) & (counts > 0))
    (low, high), middle = usual[:, judged], middle[judged]
    width = high - low

    def beyond(widths: float, factor: float) -> np.ndarray:
        outside = (middle < low - widths * width) | (middle > high + widths * width)
        return outside | ((low > 0) & (middle < low / factor))

    # A skewed column, such as a town's size, has most of its values at the bottom anyway.
    squeezed = (distinct[judged] >= 10) & (abs(highest[judged]) < high / 30) & (low <= high / 30)
    even = np.asarray(model.fitted.scaling.offset)[judged] > low + width / 5  # type: ignore[union-attr]
    shifted = beyond(0.5, 2) | (squeezed & (squeezed.sum() > 0.8 * len(judged)))
    far = (beyond(1, 5) & (counts[judged] >= _SOME_ROWS)) | (squeezed & even)
    if shifted.sum() >= max(len(judged) / 2, _SOME_COLUMNS):
        far = shifted
    # Among thousands of probes, a few always differ between batches.
    if far.sum() > len(judged) // 100:
        inputs, first = model.inputs, np.argmax(far)
        names = [inputs[column] for column in judged[far]]
        raise ValueError(
            f"{len(names)} columns are on another scale than in training ({some(names)}): "
            f"{names[0]!r} is typically {middle[first]:.4g} here, but ran from "
            f"{low[first]:.4g} to {high[first]:.4g}. "
            "Check units and logarithms, or give --any-scale"
        )
