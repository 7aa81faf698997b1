"""The sets that a conjecture's arguments are drawn from and searched in.

Values have a leading axis over instances.
"""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from dropreg.claims.arithmetic.rationals import Quotient
from dropreg.core.checks import check_count, check_keep

Sizes = Mapping[str, int]
_SMALLEST_SPREAD = 0.02


def by_instance(numbers: np.ndarray, like: np.ndarray) -> np.ndarray:
    """One number for each instance, shaped to meet that instance's entries."""
    return numbers.reshape(-1, *[1] * (like.ndim - 1))


class Real:
    """An array of numbers from `low` to `high`.

    Each axis is a size, or a name. Axes that share a name share a size, which the search varies.

    >>> from dropreg.claims import Real
    >>> Real("d", 1, low=0).shape({"d": 4})
    (4, 1)
    """

    # Whether gradient ascent may move it, without and with sampled masks.
    continuous: ClassVar[bool] = True
    smooth_under_sampling: ClassVar[bool] = True
    # How far rounding may leave its values from a true member of the set.
    error: ClassVar[float] = 0.0

    def __init__(self, *axes: int | str, low: float = -3.0, high: float = 3.0) -> None:
        if not -math.inf < low <= high < math.inf:
            raise ValueError(f"low and high must be finite and in order, got {low} and {high}")
        self.axes = [a if isinstance(a, str) else check_count("an axis's size", a) for a in axes]
        self.low, self.high = low, high

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.axes)

    def describe(self, ordinary: bool) -> str:
        """The set, or that part of it which `draw` reaches."""
        return f"in [{self.low:g}, {self.high:g}]"

    def project(self, values: np.ndarray) -> np.ndarray:
        """The nearest members of the set."""
        return np.clip(values, self.low, self.high) + 0  # which turns −0.0 into 0.0

    def errors(self, values: np.ndarray) -> np.ndarray:
        """That of each entry. A 0 is exact unless rounding mixes the entries."""
        return self.error * np.abs(values)

    def coarse(self, values: np.ndarray) -> np.ndarray:
        """On a grid inside the range, so that what is nearly a zero or a tie is exactly one."""
        if self.low == self.high:
            return values
        step = min(2 ** np.floor(np.log2((self.high - self.low) / 8)), 0.5)
        ends = np.ceil(self.low / step), np.floor(self.high / step)
        return self.project(step * np.clip(np.round(values / step), *ends))

    def relations(self, symbols: np.ndarray, one: Quotient) -> list[np.ndarray]:
        """Arrays of polynomials in one instance's entries that are 0 on the set."""
        return []

    def draw(self, rng: np.random.Generator, count: int, sizes: Sizes) -> np.ndarray:
        """Ordinary values. Half are pulled towards 0, where bounds are often tight."""
        values = rng.uniform(self.low, self.high, (count, *self.shape(sizes)))
        spread = _SMALLEST_SPREAD ** np.maximum(rng.uniform(-1, 1, count), 0)
        anchor = np.clip(0, self.low, self.high)
        return self.project(anchor + (values - anchor) * by_instance(spread, values))

    def landmarks(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Numbers at which theorems break: 0, ±1, halves, the range's ends, and those near them."""
        low, high = self.low, self.high
        anchor, tiny = np.clip(0, low, high), 10 ** rng.uniform(-10, 0, shape) * (high - low)
        sign, uniform = rng.choice([-1, 1], shape), rng.uniform(low, high, shape)
        choices: list[float | np.ndarray] = [
            anchor,
            sign,
            sign,
            low,
            high,
            np.round(2 * uniform) / 2,
            uniform,
        ]
        choices += [anchor + sign * tiny, np.where(sign > 0, low + tiny, high - tiny)]
        return np.clip(np.choose(rng.integers(len(choices), size=shape), choices), low, high)

    def draw_awkward(self, rng: np.random.Generator, count: int, sizes: Sizes) -> np.ndarray:
        """Arrays of a few landmarks: constant, sparse, of two levels, or of mixed signs."""
        shape = count, *self.shape(sizes)
        like = np.empty(shape)

        def chance(values: np.ndarray) -> np.ndarray:
            return rng.random(shape) < by_instance(values, like)

        first, second = (by_instance(self.landmarks(rng, (count,)), like) for _ in range(2))
        second = second * by_instance(rng.random(count) < 0.5, like)
        levels = np.where(chance(rng.uniform(0, 1.3, count)), first, second)
        signed = levels * np.where(chance(rng.choice([0, 0.5], count)), -1, 1)
        sparse = self.draw(rng, count, sizes) * chance(rng.random(count))
        choices = [levels, signed, signed, sparse, self.landmarks(rng, shape)]
        return self.project(np.choose(by_instance(rng.integers(5, size=count), like), choices))


class Keep(Real):
    """The probability that a unit stays: one number, or an array with these axes.

    The range is 0.001 to 0.999 by default. An end that is left out is 0.1 or 0.95 for ordinary
    draws, which are all that a sampled conjecture or an order is tried on.
    """

    smooth_under_sampling = False

    def __init__(
        self, *axes: int | str, low: float | None = None, high: float | None = None
    ) -> None:
        ends = 0.001 if low is None else low, 0.999 if high is None else high
        check_keep(ends, "Keep")
        super().__init__(*axes, low=ends[0], high=ends[1])
        usual = 0.1 if low is None else low, 0.95 if high is None else high
        self._ordinary = usual if usual[0] < usual[1] else ends

    def describe(self, ordinary: bool) -> str:
        return "in [{:g}, {:g}]".format(*self._ordinary if ordinary else (self.low, self.high))

    def draw(self, rng: np.random.Generator, count: int, sizes: Sizes) -> np.ndarray:
        return rng.uniform(*self._ordinary, (count, *self.shape(sizes)))

    def coarse(self, values: np.ndarray) -> np.ndarray:
        return Real(low=self._ordinary[0], high=self._ordinary[1]).coarse(values)

    def landmarks(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        rare = 10 ** rng.uniform(-4, -0.3, shape)
        choices: list[float | np.ndarray] = [
            self.low,
            self.high,
            0.5,
            rare,
            1 - rare,
            rng.random(shape),
        ]
        return self.project(np.choose(rng.integers(len(choices), size=shape), choices))


class Labels(Real):
    """Class indices, from 0 to `classes` − 1."""

    continuous = smooth_under_sampling = False

    def __init__(self, *axes: int | str, classes: int = 2) -> None:
        super().__init__(*axes, low=0, high=check_count("classes", classes) - 1)

    def describe(self, ordinary: bool) -> str:
        return f"among {self.high + 1:g} classes"

    def project(self, values: np.ndarray) -> np.ndarray:
        return np.round(super().project(values)).astype(int)

    def relations(self, symbols: np.ndarray, one: Quotient) -> list[np.ndarray]:
        steps = np.cumsum([one - one, *[one] * int(self.high)])
        return [(symbols[..., None] - steps).prod(-1)]

    def draw(self, rng: np.random.Generator, count: int, sizes: Sizes) -> np.ndarray:
        return rng.integers(int(self.high) + 1, size=(count, *self.shape(sizes)))


class _Constrained(Real):
    error = 1e-14

    def __init__(self, axes: tuple[int | str, ...], low: float, high: float, words: str) -> None:
        if not axes:
            raise ValueError(f"{type(self).__name__} needs an axis")
        super().__init__(*axes, low=low, high=high)
        self._words = words

    def describe(self, ordinary: bool) -> str:
        return self._words

    def draw(self, rng: np.random.Generator, count: int, sizes: Sizes) -> np.ndarray:
        return self.project(rng.normal(size=(count, *self.shape(sizes))))


class Unit(_Constrained):
    """Vectors of length 1, along the last axis."""

    def __init__(self, *axes: int | str) -> None:
        super().__init__(axes, -1, 1, "of length 1")

    def project(self, values: np.ndarray) -> np.ndarray:
        values = np.where(np.abs(values).max(-1, keepdims=True) > 1e-100, values, 1.0)
        return values / np.linalg.norm(values, axis=-1, keepdims=True) + 0

    def relations(self, symbols: np.ndarray, one: Quotient) -> list[np.ndarray]:
        return [(symbols * symbols).sum(-1, keepdims=True) - np.array(one)]


class Simplex(_Constrained):
    """Probabilities that sum to 1 along the last axis."""

    def __init__(self, *axes: int | str) -> None:
        super().__init__(axes, 0, 1, "on the simplex")

    def project(self, values: np.ndarray) -> np.ndarray:
        values = np.where(values.max(-1, keepdims=True) > 0, np.maximum(values, 0), 1.0)
        return values / values.sum(-1, keepdims=True) + 0

    def relations(self, symbols: np.ndarray, one: Quotient) -> list[np.ndarray]:
        return [symbols.sum(-1, keepdims=True) - np.array(one)]

    def draw(self, rng: np.random.Generator, count: int, sizes: Sizes) -> np.ndarray:
        return self.project(rng.exponential(size=(count, *self.shape(sizes))))


class _Matrix(_Constrained):
    def errors(self, values: np.ndarray) -> np.ndarray:
        return np.full(values.shape, self.error * np.abs(values).max())


class Orthogonal(_Matrix):
    """An orthogonal matrix. With two axes, the fewer of its rows and columns are orthonormal."""

    def __init__(self, rows: int | str, columns: int | str | None = None) -> None:
        super().__init__((rows, rows if columns is None else columns), -1, 1, "orthogonal")

    def project(self, values: np.ndarray) -> np.ndarray:
        left, _, right = np.linalg.svd(values, full_matrices=False)
        return np.round(left @ right, 15) + 0

    def relations(self, symbols: np.ndarray, one: Quotient) -> list[np.ndarray]:
        grams = [each.T @ each for each in (symbols, symbols.T) if len(each) >= len(each.T)]
        return [gram - np.where(np.eye(len(gram)), one, one - one) for gram in grams]


class PSD(_Matrix):
    """A symmetric matrix whose eigenvalues lie from `low` to `high`."""

    def __init__(self, axis: int | str, *, low: float = 0.0, high: float = 3.0) -> None:
        if not 0 <= low <= high:
            raise ValueError(f"the eigenvalues need 0 ≤ low ≤ high, got {low} and {high}")
        words = f"symmetric with eigenvalues in [{low:g}, {high:g}]"
        super().__init__((axis, axis), -high, high, words)
        self._least = low

    def project(self, values: np.ndarray) -> np.ndarray:
        values = (values + values.mT) / 2
        spectrum, axes = np.linalg.eigh(values)
        allowed = np.clip(spectrum, self._least, self.high)
        # A member stays exactly as it is, so that its ties and zeros do.
        is_member = np.abs(spectrum - allowed).max(1) <= 1e-15 * allowed.max(1)
        values = np.where(is_member[:, None, None], values, (axes * allowed[:, None]) @ axes.mT)
        return (values + values.mT) / 2 + 0

    def relations(self, symbols: np.ndarray, one: Quotient) -> list[np.ndarray]:
        return [symbols - symbols.T]

    def draw(self, rng: np.random.Generator, count: int, sizes: Sizes) -> np.ndarray:
        axes = np.linalg.qr(rng.normal(size=(count, *self.shape(sizes))))[0]
        spectrum = rng.uniform(self._least, self.high, axes.shape[:2])
        return self.project((axes * spectrum[:, None]) @ axes.mT)

    def draw_awkward(self, rng: np.random.Generator, count: int, sizes: Sizes) -> np.ndarray:
        """Also with eigenvalues that are tied, or at the ends of their range."""
        size = self.shape(sizes)[0]
        spectrum = Real(size, low=self._least, high=self.high).draw_awkward(rng, count, {})
        turned = np.linalg.qr(rng.normal(size=(count, size, size)))[0]
        axes = np.where(rng.random((count, 1, 1)) < 0.5, turned, np.eye(size))
        spectral = self.project((axes * spectrum[:, None]) @ axes.mT)
        return np.where(
            rng.random((count, 1, 1)) < 0.5, spectral, super().draw_awkward(rng, count, sizes)
        )
