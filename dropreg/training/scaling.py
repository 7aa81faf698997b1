"""Centring and scaling, applied a block at a time so that inputs can stay one byte each."""

import dataclasses
import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dropreg.core.blocks import even_split
from dropreg.core.checks import check_finite, is_traced
from dropreg.core.numerics import matmul

# Entries that are converted to floating point at once.
_BLOCK_ENTRIES = 2**21
# A cell is wild so many times its column's usual range beyond it: 16 deviations, if that is normal.
_WILD = 3


def slices(length: int, other: int) -> list[slice]:
    """Blocks along one axis of a matrix whose other axis has length `other`."""
    _, size = even_split(length, _BLOCK_ENTRIES // other)
    return [slice(start, start + size) for start in range(0, length, size)]


def float_type(x: Array | np.ndarray) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if x.dtype == np.float64 else "f"))


def _is_missing(x: Array | np.ndarray, missing: str | int | None) -> Array | np.ndarray:
    return x != x if missing == "nan" else x == missing


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scaling:
    """(x − offset)·factor for each column, with missing entries at 0, which is their mean.

    With a `fence`, (2, d), x is first clipped to it. `usual` is then each column's usual range.
    """

    offset: Array | np.ndarray
    factor: Array | np.ndarray
    missing: str | int | None = dataclasses.field(default=None, metadata={"static": True})
    fence: Array | np.ndarray | None = None
    usual: Array | np.ndarray | None = None

    def columns(self, block: slice) -> "Scaling":
        return jax.tree.map(lambda part: part[..., block], self)


class ColumnSummary(NamedTuple):
    """What a scaling of any power needs to know of each column in the training rows."""

    mean: np.ndarray
    deviation: np.ndarray
    fence: np.ndarray | None
    usual: np.ndarray | None


def scale(x: Array, scaling: Scaling | None, dtype: DTypeLike) -> Array:
    if scaling is None:
        return x.astype(dtype)
    scaled = x.astype(dtype)
    if scaling.fence is not None:
        scaled = jnp.clip(scaled, *scaling.fence[:, None].astype(dtype))
    scaled = (scaled - scaling.offset[None].astype(dtype)) * scaling.factor[None].astype(dtype)
    return (
        scaled if scaling.missing is None else jnp.where(_is_missing(x, scaling.missing), 0, scaled)
    )


scale_block = jax.jit(scale, static_argnums=2)


def find_origin(x: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """What to subtract on the host from columns, such as times, that float32 would flatten."""
    if x.dtype.itemsize < 4 or x.dtype == float_type(x):
        return None
    ends = [
        [extreme.reduce(x[rows, columns]) for extreme in (np.fmin, np.fmax)]
        for columns in slices(x.shape[1], len(rows))
    ]
    low, high = np.concatenate(ends, 1, dtype=float)
    flattened = (low < high) & (np.abs(low) > 2**16 * (high - low))
    return np.where(flattened, low, 0) if flattened.any() else None


def check_values(argument: str, x: Array | np.ndarray, missing: str | int | None) -> None:
    """Refuses infinities, and NaN unless it marks a missing entry."""
    if missing != "nan" or is_traced(x):
        advice = "; to impute NaN, fit with standardize=dropreg.Standardize(missing=np.nan)"
        check_finite(argument, x, advice)
    elif any(np.isinf(x[rows]).any() for rows in slices(*x.shape)):
        raise ValueError(f"{argument} holds infinity")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Standardize:
    """Centre each column and divide it by a power of its deviation, both from training rows only.

    Attributes:
        power: 1 gives each column unit variance, and 0 keeps their relative sizes. The mean
            variance over columns is 1 either way.
        missing: NaN, or an integer code such as −127. Such entries get their column's mean.
    """

    power: float = 1.0
    missing: float | None = dataclasses.field(default=None, compare=False)
    # `missing` in a form that equals itself, as NaN does not. Runs with equal scalings share work.
    code: str | int | None = dataclasses.field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if not 0 <= self.power <= 1:
            raise ValueError(f"power must lie in [0, 1], got {self.power}")
        if self.missing is not None and not (math.isnan(self.missing) or self.missing % 1 == 0):
            raise ValueError(f"missing must be NaN or a whole number, got {self.missing}")
        if self.missing is not None:
            code = "nan" if math.isnan(self.missing) else int(self.missing)
            object.__setattr__(self, "code", code)

    def ranges(
        self, x: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The fence and the usual range, if any."""
        return None, None

    def fit(self, x: np.ndarray, rows: np.ndarray) -> Scaling:
        return self.scaling(self.summarise(x, rows))

    def summarise(self, x: np.ndarray, rows: np.ndarray) -> ColumnSummary:
        weights = np.bincount(rows, minlength=len(x)).astype(float_type(x))
        fence, usual = self.ranges(x, rows)
        blocks = [
            jax.device_get(
                _moments(
                    x[:, columns] if fence is None else x[:, columns].clip(*fence[:, columns]),
                    weights,
                    self.code,
                )
            )
            for columns in slices(x.shape[1], len(x))
        ]
        mean, deviation = np.concatenate(blocks, axis=1)
        return ColumnSummary(mean, deviation, fence, usual)

    def scaling(self, summary: ColumnSummary) -> Scaling:
        mean, deviation, fence, usual = summary
        # A column that never varies in training must not act when it does later.
        factor = np.where(deviation > 0, np.where(deviation > 0, deviation, 1) ** -self.power, 0)
        if (deviation > 0).any():
            factor /= np.sqrt(np.mean((deviation * factor)[deviation > 0] ** 2))
        return Scaling(mean, factor, self.code, fence, usual)


def tame_range(usual: np.ndarray) -> np.ndarray:
    """Beyond this, (2, d), a cell is wild."""
    low, high = usual.astype(float)
    return usual + _WILD * np.outer([-1, 1], high - low)


def _trimmed(
    ordered: np.ndarray, last: np.ndarray, below: int | np.ndarray, above: int | np.ndarray
) -> np.ndarray:
    """The ends of sorted rows, without so many values at each."""
    return np.nan_to_num(ordered[np.arange(len(last)), np.stack([below, last - above])])


class Fenced(Standardize):
    """Also pulls in wild cells, such as a slipped decimal point. Missing entries must be NaN.

    A column's usual range leaves out its highest and lowest 1%, and at least two values of each.
    Wild cells among the training rows go to the column's last tame value, so that they have no more
    leverage than it has. In other columns, new values stop where they would become wild.
    """

    def ranges(
        self, x: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        parts, dtype = [], float_type(x)
        largest = float(np.finfo(dtype).max)
        for columns in slices(x.shape[1], len(rows)):
            ordered = np.ascontiguousarray(x[rows, columns].T, dtype)
            ordered.sort()
            last = (len(rows) - 1 - np.isnan(ordered).sum(1)).clip(0)
            trimmed = partial(_trimmed, ordered, last)

            few = (last // 100).clip(2, last // 10)
            usual, ends = trimmed(few, few), trimmed(0 * few, 0)
            usual = np.where(usual[0] < usual[1], usual, ends)
            tame = tame_range(usual).clip(-largest, largest).astype(dtype)
            # Few columns have wild cells, and their ends show which.
            wild = np.zeros(tame.shape, int)
            some = (ends[0] < tame[0]) | (ends[1] > tame[1])
            low, high = tame[:, some, None]
            wild[:, some] = (ordered[some] < low).sum(1), (ordered[some] > high).sum(1)
            parts.append([np.where(wild > 0, trimmed(*wild), tame), usual])
        return tuple(np.concatenate(parts, 2))


@partial(jax.jit, static_argnums=2)
def _moments(x: Array, weights: Array, missing: str | int | None) -> Array:
    counted = jnp.broadcast_to(weights[:, None] > 0, x.shape)
    if missing is not None:
        counted &= ~_is_missing(x, missing)
    values = x.astype(weights.dtype)
    # Measured from one of its own values, a constant column has a deviation of exactly 0.
    anchor = jnp.where(counted, values, -jnp.inf).max(0, keepdims=True)
    count = jnp.maximum(matmul(weights, counted.astype(weights.dtype)), 1)
    values = jnp.where(counted, values - anchor, 0)
    # In a power of two near the column's range, squares neither overflow nor vanish.
    unit = jnp.ldexp(jnp.ones_like(count), jnp.frexp(values.min(0))[1].clip(-120, 120))
    values /= unit[None]
    shift = matmul(weights, values) / count
    variance = matmul(weights, jnp.where(counted, values - shift[None], 0) ** 2) / count
    mean = jnp.nan_to_num(anchor[0], neginf=0) + unit * shift
    return jnp.stack([mean, unit * jnp.sqrt(variance)])
