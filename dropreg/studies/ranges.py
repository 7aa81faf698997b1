"""Holding new values against the ranges that a model was trained on."""

from collections.abc import Sequence

import numpy as np

from dropreg.data.cells import some
from dropreg.studies.predictor import Predictor
from dropreg.training.scaling import slices, tame_range

# So many values can show that one column is off, and so many columns that a single row is.
_SOME_ROWS, _SOME_COLUMNS = 3, 5
# A cell is unusual so many times its column's usual range beyond it: 6 deviations, if normal.
_UNUSUAL = 0.75
# Among so many probes some always have long tails, so only whole rows are judged.
_WIDE = 1000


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


def _recoded(x: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Which columns held two codes, such as 0 and 1, and now hold the next or the previous two."""
    low, high = usual
    fits = [((x == low + step) | (x == high + step) | (x != x)).all(0) for step in (-1, 1)]
    return (high - low == 1) & (fits[0] | fits[1]) & ((x < low) | (x > high)).any(0)


def unusual_cells(
    model: Predictor, x: np.ndarray, ids: Sequence[str], any_scale: bool
) -> list[str]:
    """Notes on cells that are unusual but not wild, or an error if a column has many.

    A column's middle does not show codes that were shifted, or some rows in another unit.
    """
    if (usual := _usual(model)) is None:
        return []
    (low, high), (lowest, highest) = usual, tame_range(usual)
    margin, judged = _UNUSUAL * (high - low), np.isfinite(low).sum()
    # A smaller unit brings values near 0, which is seldom many ranges away.
    floor = np.where(low > (high - low) / 3, np.maximum(low - margin, low / 3), low - margin)
    odd = (x < floor) | (x > high + margin)
    counts, known = odd.sum(0), np.maximum((x == x).sum(0), 1)
    # The long tail of a skewed column holds a few such cells anyway.
    centre, outside = _centre(model, usual), ((x < low) | (x > high)).sum(0)
    many = ((centre > 0.2) | (outside >= known / 3)) & (counts >= np.maximum(known / 10, 3))
    recoded = _recoded(x, usual)
    refused = (many & (counts >= 5)) | (recoded & (known >= 5))
    most = (centre > 0.2) & (counts >= known / 2)
    noted = odd & (many | most | recoded | ((x > 0) & (x < low / 3)))
    noted &= (x >= lowest) & (x <= highest)  # the others are named as wild

    def describe(found: np.ndarray, cells: np.ndarray) -> str:
        columns, inputs = np.flatnonzero(found), model.inputs
        first = columns[np.argmax((counts / known)[columns])]
        row = int(cells[:, first].argmax())
        return (
            f"values lie well outside their range in training in "
            f"{some(inputs[column] for column in columns)}: {inputs[first]!r} ran from "
            f"{low[first]:.4g} to {high[first]:.4g}, but is {x[row, first]:.4g} in sample "
            f"{ids[row]!r} ({counts[first]} of {known[first]} samples). Check units and codes"
        )

    if judged < _WIDE and refused.any() and not any_scale:
        raise ValueError(f"{describe(refused, odd)}, or give --any-scale")
    notes = [describe(noted.any(0), noted)] if judged < _WIDE and noted.any() else []
    if len(rows := np.flatnonzero(odd.sum(1) >= max(judged / 4, 3))):
        notes.append(
            f"a quarter or more of the values lie well outside their range in training in sample "
            f"{some(ids[row] for row in rows.tolist())}, so do not trust what is predicted there"
        )
    return notes


def _centre(model: Predictor, usual: np.ndarray) -> np.ndarray:
    """Where each column's mean lay in its usual range: 0.5 if symmetric, and near 0 if skewed."""
    fitted = model.fitted
    assert fitted.scaling is not None
    means = np.asarray(fitted.scaling.offset) + (0 if fitted.origin is None else fitted.origin)
    return (means - usual[0]) / (usual[1] - usual[0])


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
    even = _centre(model, usual)[judged] > 0.2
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
