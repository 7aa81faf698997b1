"""Which features go with the target more closely than the best of so many noise features would."""

import numpy as np
from scipy import sparse, stats

from dropreg.training.scaling import Scaling, scale_block, slices

_LEVEL = 0.05
# Up to so many features, each is also tested with the others held fixed.
_JOINTLY = 1000


def _scores(
    x: np.ndarray, y: np.ndarray, noise: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """|x·y| in standard errors, (features, outputs). Each group counts as one observation."""
    if groups is None:
        variance = (x**2).T @ noise**2
    else:
        sums = (sparse.csr_array((each, (groups, np.arange(len(x))))) @ x for each in noise.T)
        variance = np.stack([(each**2).sum(0) for each in sums], 1)
    # That estimate is far too low for a rare allele that happens to miss a rare class.
    variance = np.maximum(variance, np.outer((x**2).sum(0), (noise**2).mean(0)))
    return abs(x.T @ y) / np.sqrt(variance + 1e-30)


def beyond_chance(
    x: np.ndarray, scaling: Scaling, y: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """By feature and column of y. On noise, any of them is true in at most 5% of data sets."""

    def inputs(block: slice) -> np.ndarray:
        return np.asarray(scale_block(x[:, block], scaling.columns(block), np.float32))

    y = ((y - y.mean(0)) / np.maximum(y.std(0), 1e-300)).astype(np.float32)
    groups = None if groups is None else np.unique(groups, return_inverse=True)[1]
    units, features = len(x) if groups is None else groups.max() + 1, x.shape[1]
    # Half for each of the two tests, and half again for each sign.
    tail = _LEVEL / (4 * features * y.shape[1])
    alone = [_scores(inputs(block), y, y, groups) for block in slices(features, len(x))]
    found = np.concatenate(alone) > stats.norm.isf(tail)
    if features <= min(_JOINTLY, units / 2 - 1):
        scaled, spare = inputs(slice(None)).astype(float), units - features - 1
        # Each column of this is the part of a feature that the others do not explain.
        own = scaled @ np.linalg.pinv(scaled.T @ scaled, 1e-9, hermitian=True)
        # Residuals are enlarged to about what they would be on held-out rows.
        noise = (y - scaled @ (own.T @ y)) * units / spare
        found |= _scores(own, y, noise, groups) > stats.t.isf(tail, spare)
    return found
