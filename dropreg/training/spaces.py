"""The coordinates that training runs in: the inputs' own, or those of their row space.

The second is derived in theory/row-space.md.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import scipy.linalg
from jax import Array

from dropreg.core.aliases import PyTree
from dropreg.core.devices import on_cpu
from dropreg.core.numerics import matmul
from dropreg.networks.network import INPUT, Network, layers_of
from dropreg.networks.regularizer import map_kernels
from dropreg.training.scaling import Scaling, float_type, scale_block, slices
from dropreg.training.setting import Setting

# The Gram matrix of this many rows takes 3.2 GB in float64.
MAX_ROWS = 20_000
# Blocks whose products are summed in float32 before they join the float64 total.
_BLOCKS_IN_A_SUM = 32


def choose_path(setting: Setting, rows: int, features: int) -> tuple[str, str]:
    """Either "row_space" or "direct", and the reason."""
    numbers = setting.numbers()
    first_layers = [layer.name for layer in layers_of(setting.model) if layer.reads_input]
    obstacles = {
        "row_space=False was given": not setting.row_space,
        f"{features} features do not outnumber {rows} rows": features <= rows,
        f"the Gram matrix of more than {MAX_ROWS} rows is too large": rows > MAX_ROWS,
        "only SGD is known to commute with rotations of the input": not (
            setting.solves or setting.optimizer == "sgd"
        ),
        "L1 on the first layer does not commute with rotations of the input": any(
            ("l1", name) in numbers for name in first_layers
        ),
        "input dropout does not commute with rotations of the input": ("keep", INPUT) in numbers,
        "the decoder has an output for each feature": setting.model.reconstructs,
    }
    for reason, applies in obstacles.items():
        if applies:
            return "direct", reason
    return (
        "row_space",
        f"{features} features outnumber {rows} rows, and every update is exact there",
    )


class Direct:
    """The inputs as they are, scaled a batch at a time."""

    def __init__(self, x: np.ndarray, scaling: Scaling | None) -> None:
        self.inputs, self.scaling = x, scaling

    def enter(self, model: Network, variables: PyTree) -> PyTree:
        return variables


def _factor(gram: np.ndarray, rounding: float) -> np.ndarray:
    """A Cholesky factor, after raising the diagonal just past the Gram matrix's rounding error."""
    diagonal = gram.diagonal().copy()
    if not np.isfinite(diagonal).all():
        raise ValueError("x is too large: its squares overflow; pass standardize=True")
    diagonal[diagonal == 0] = diagonal.max() * rounding or 1e-30
    while True:
        np.fill_diagonal(gram, diagonal * (1 + rounding))
        try:
            return scipy.linalg.cholesky(gram, lower=True, check_finite=False)
        except np.linalg.LinAlgError:
            rounding *= 4


def _product(left: Array | np.ndarray, right: Array | np.ndarray) -> np.ndarray:
    return left @ right if isinstance(left, np.ndarray) else np.asarray(matmul(left, right))


def _add_squares(total: Array | np.ndarray | None, block: Array | np.ndarray) -> Array | np.ndarray:
    if not isinstance(block, np.ndarray):
        return matmul(block, block.T) + (0 if total is None else total)
    # BLAS computes one triangle at half the cost; XLA cannot.
    add = scipy.linalg.get_blas_funcs("syrk", dtype=block.dtype)
    return add(1.0, block.T, 1.0, total, trans=True, lower=True, overwrite_c=True)


class RowSpace:
    """Coordinates in an orthonormal basis Q of the rows, and one more for all that is outside it.

    With x·xᵀ = L·Lᵀ the rows' coordinates are L, and Q = xᵀL⁻ᵀ is never formed.
    """

    scaling = None

    def __init__(self, x: np.ndarray, scaling: Scaling | None) -> None:
        self._x, self._scaling, self._dtype = x, scaling, float_type(x)
        self._root = _factor(self._gram(), float(np.finfo(self._dtype).eps))
        self.inputs = np.pad(self._root.astype(self._dtype), [(0, 0), (0, 1)])

    def _blocks(self) -> Iterator[tuple[slice, Array | np.ndarray]]:
        """On an accelerator they stay there, and so do the products with them."""
        for columns in slices(*self._x.shape[::-1]):
            scaling = self._scaling and self._scaling.columns(columns)
            block = scale_block(self._x[:, columns], scaling, self._dtype)
            yield columns, np.asarray(block) if on_cpu() else block

    def _gram(self) -> np.ndarray:
        """At least the lower triangle of x·xᵀ."""
        total, blocks = np.zeros((len(self._x),) * 2, order="F"), self._blocks()
        for _, first in blocks:
            recent = _add_squares(None, first)
            for _, block in itertools.islice(blocks, _BLOCKS_IN_A_SUM - 1):
                recent = _add_squares(recent, block)
            total += np.asarray(recent)
        return total

    def _solve(self, values: np.ndarray, transpose: bool) -> np.ndarray:
        return scipy.linalg.solve_triangular(
            self._root, np.asarray(values, float), trans=transpose, lower=True, check_finite=False
        )

    def _reduce(self, kernel: np.ndarray) -> np.ndarray:
        products = np.zeros((len(self._x), kernel.shape[1]))
        for columns, block in self._blocks() if kernel.any() else ():
            products += _product(block, kernel[columns])
        inside = self._solve(products, transpose=False)
        squared_norms = np.einsum("ij,ij->j", kernel, kernel, dtype=float)
        # The last coordinate also records how far training rescales the unit, so it must not be 0.
        floor = np.finfo(self._dtype).eps * squared_norms
        outside = np.sqrt(np.maximum(squared_norms - (inside**2).sum(0), floor))
        return np.vstack([inside, outside]).astype(self._dtype)

    def _lift(self, kernel: np.ndarray, start: np.ndarray, entered: np.ndarray) -> np.ndarray:
        growth = kernel[-1] / np.where(entered[-1] > 0, entered[-1], 1)
        change = kernel[:-1].astype(float) - growth * entered[:-1].astype(float)
        weights = self._solve(change, transpose=True).astype(self._dtype)
        lifted = start * growth
        for columns, block in self._blocks():
            lifted[columns] += _product(block.T, weights)
        return lifted

    def enter(self, model: Network, variables: PyTree) -> PyTree:
        return _map_first_layers(model, lambda _, kernel: self._reduce(kernel), variables)

    def leave(self, model: Network, variables: PyTree, start: PyTree, entered: PyTree) -> PyTree:
        """Full-size variables, given the full-size `start` and what `enter` made of it."""

        def lift(name: str, kernel: np.ndarray) -> np.ndarray:
            origins = (np.asarray(tree["params"][name]["kernel"]) for tree in (start, entered))
            with np.errstate(all="ignore"):  # a run that diverged is reported as such
                return self._lift(kernel, *origins)

        return _map_first_layers(model, lift, variables)


def _map_first_layers(
    model: Network, function: Callable[[str, np.ndarray], np.ndarray], variables: PyTree
) -> PyTree:
    first = {layer.name for layer in layers_of(model) if layer.reads_input}
    params = map_kernels(
        variables["params"],
        lambda name, kernel: function(name, np.asarray(kernel)) if name in first else kernel,
    )
    return variables | {"params": params}


Space = Direct | RowSpace
