"""Numbers in the training data that may be no measurements: codes for missing values, and typos."""

import numpy as np

from dropreg.data.cells import parse, some
from dropreg.data.dataset import Dataset
from dropreg.training.scaling import Fenced, tame_range

_REPEATED = [float(digit * length) for digit in "789" for length in range(2, 8)] + [99.9, 999.9]
_CODES = np.array([-9, *_REPEATED, *np.negative(_REPEATED)])
# Fewer such cells in a feature are pulled in, like any other wild cell.
_RECURRING = 3


def _code(values: np.ndarray, fewest: int, allowed: list[float]) -> tuple[str, int] | None:
    """A usual code that lies far from the other values, or alone below 0, and its count."""
    coded = np.isin(values, _CODES.astype(values.dtype))
    rest = values[~coded & (values == values)]
    if not len(rest) or rest.min() == rest.max():
        return None
    low, high = tame_range(np.array([[rest.min()], [rest.max()]]))[:, 0]
    for value, count in zip(*np.unique(values[coded], return_counts=True), strict=True):
        far = not low <= value <= high or (value < 0 <= rest.min() and count >= _RECURRING)
        if far and count >= fewest and float(text := f"{value:.7g}") not in allowed:
            return text, int(count)
    return None


def check_codes(data: Dataset) -> None:
    """Asks whether a value such as −999 is missing. Many of them would pass for the usual range."""
    allowed = [parse(text, data.dialect)[0] for text in data.dialect.not_missing]
    y = np.array([parse(name, data.dialect)[0] for name in data.classes] or data.y, float)
    found = [(data.target, _code(y[data.y] if data.classes else y, 1, allowed))]
    if data.x.dtype != np.int8:
        inputs = [name for feature in data.features for name in feature.inputs]
        ends = np.stack([np.fmin.reduce(data.x), np.fmax.reduce(data.x)])
        for column in np.flatnonzero(np.isin(ends, _CODES.astype(ends.dtype)).any(0)):
            found.append((inputs[column], _code(data.x[:, column], _RECURRING, allowed)))
    if codes := [(name, *code) for name, code in found if code]:
        value = codes[0][1]
        names, _, counts = zip(*(each for each in codes if each[1] == value), strict=True)
        raise ValueError(
            f"does {value} mark a missing value? It lies far from the rest in {sum(counts)} of the "
            f"cells of {some(names)}. Give --missing {value}, or --not-missing {value}"
        )


def wild_targets(data: Dataset) -> list[str]:
    """A note on numeric targets far beyond the rest, which nothing pulls in."""
    if data.classes:
        return []
    # Each value counts once, so that a mistake stands out however often it was made.
    values = np.unique(data.y - (middle := np.median(data.y)))
    low, high = tame_range(Fenced().ranges(values[:, None], np.arange(len(values)))[1]) + middle
    rows = np.flatnonzero(((data.y < low) | (data.y > high)) & (low < high))
    rows = rows[np.argsort(-abs(data.y[rows] - middle), kind="stable")]
    samples = range(1, len(data.y) + 1) if data.ids is None else data.ids
    cells = [f"{data.y[row]:.10g} in sample {str(samples[row])!r}" for row in rows[:5]]
    more = f", and {len(rows) - 5} more" if len(rows) > 5 else ""
    note = (
        f"the target {data.target!r} has values far beyond the rest, which sway the fit and the "
        f"scores: {', '.join(cells)}{more}. If they are mistakes, correct them or leave them blank"
    )
    return [note] if cells else []
