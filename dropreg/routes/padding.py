"""Padding batches to a few shapes, so that few programs are compiled for a data set."""

import jax
import numpy as np

from dropreg.core.checks import is_traced
from dropreg.models.net import DropoutNet, check_examples
from dropreg.models.sites import KeepLike
from dropreg.routes.case import Case

Shape = tuple[int, ...]
Inputs = tuple[object, ...]


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _pad(array: np.ndarray, shape: Shape, mode: str = "constant") -> np.ndarray:
    widths = [(0, new - old) for new, old in zip(shape, array.shape, strict=True)]
    return np.pad(array, widths, mode)


def _corner(array: np.ndarray, shape: Shape) -> np.ndarray:
    return array[tuple(map(slice, shape))]


def _ignores_length(net: DropoutNet, x: Inputs, padded: Inputs) -> bool:
    """Whether dropout changes the real positions' logits alike with padding and without."""
    rows, rng = len(jax.tree.leaves(x)[0]), np.random.default_rng(0)
    sites, larger = net.sites(x), net.sites(padded)
    if not sites.keys() <= larger.keys():
        return False
    masks = {name: rng.random((rows, *site.shape)) < 0.7 for name, site in larger.items()}
    own = {name: _corner(masks[name], (rows, *site.shape)) for name, site in sites.items()}
    expected = np.asarray(net.logits(x, own, keep=dict.fromkeys(sites, 0.7)))
    found, clean = (
        _corner(
            np.asarray(net.logits(padded, each, keep=dict.fromkeys(larger, 0.7))), expected.shape
        )
        for each in (masks, None)
    )
    return bool(np.abs(found - expected).max() < 1e-4 * np.abs(found - clean).max())


def _ignores_contents(net: DropoutNet, x: Inputs, padded: Inputs, positions: Shape) -> bool:
    """Whether the real positions' logits stay exactly as they are when the padding is noise."""
    rng = np.random.default_rng(0)

    def scrambled(real: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        real = np.asarray(real)
        if np.isin(real, (0, 1)).all():  # an attention mask
            return zeros
        noise = rng.choice(real.ravel(), zeros.shape) * (10 if real.dtype.kind == "f" else 1)
        _corner(noise, real.shape)[...] = real
        return noise

    found, noisy = (
        np.asarray(net.logits(each)) for each in (padded, jax.tree.map(scrambled, x, padded))
    )
    real = len(found), *positions
    # A table of positions that has run out gives NaN.
    return np.isfinite(found).all() and np.array_equal(_corner(found, real), _corner(noisy, real))


class Padder:
    """Rows are repeated with no weight. Other axes get zeros, if the model is shown to ignore them.

    An axis is padded, to a power of two, once its size has differed from the first batch's.
    """

    def __init__(self, noise: str | None) -> None:
        self._noise = noise
        self._rows, self._first = 0, list[Shape]()
        self._varying: set[tuple[int, int]] = set()
        # Whether the model ignores padding, by the axes that have it.
        self._ignored: dict[frozenset[tuple[int, int]], bool] = {}

    def __call__(self, model: object, x: object, keep: KeepLike, case: Case) -> Case:
        if any(map(is_traced, jax.tree.leaves(case))):
            return case
        if isinstance(model, DropoutNet):
            case = self._lengthen(model, check_examples(x), keep, case)
        self._rows = self._rows or len(case)
        rows = self._rows if len(case) <= self._rows else _power_of_two(len(case))
        if rows == len(case):
            return case
        weights = _pad(case.weights * (rows / len(case)), (rows, *case.weights.shape[1:]))
        repeated = jax.tree.map(lambda leaf: _pad(leaf, (rows, *leaf.shape[1:]), "edge"), case.rows)
        return case.replace(**repeated | {"weights": weights})

    def _lengthen(self, net: DropoutNet, x: Inputs, keep: KeepLike, case: Case) -> Case:
        leaves, structure = jax.tree.flatten(x)
        shapes = [leaf.shape for leaf in leaves]
        self._first = self._first or shapes
        if list(map(len, shapes)) != list(map(len, self._first)):
            return case
        for place, (shape, first) in enumerate(zip(shapes, self._first, strict=True)):
            self._varying |= {(place, a) for a in range(1, len(shape)) if shape[a] != first[a]}
            sizes = (
                _power_of_two(size) if (place, axis) in self._varying else size
                for axis, size in enumerate(shape)
            )
            leaves[place] = _pad(leaves[place], tuple(sizes))
        axes = frozenset((at, a) for at, a in self._varying if leaves[at].shape[a] != shapes[at][a])
        if not axes or not self._ignored.get(axes, True):
            return case
        padded = jax.tree.unflatten(structure, leaves)
        try:
            model, inputs, _ = net.bind(padded)
            laws = model.laws(keep, self._noise)
            if axes not in self._ignored:
                self._ignored[axes] = _ignores_length(net, x, padded)
        except (ValueError, TypeError, IndexError, RuntimeError):
            return case  # the model does not take that length
        positions = model.logit_shape[1:]
        real = case.model.logit_shape[1:]
        self._ignored[axes] = self._ignored[axes] and _ignores_contents(net, x, padded, real)
        if not self._ignored[axes]:
            return case
        y = _pad(case.y, (*case.y.shape[:2], *positions), "edge")
        weights = _pad(case.weights, (len(case), *positions))
        return case.replace(model=model, noise=laws, x=inputs, y=y, weights=weights)
