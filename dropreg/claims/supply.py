"""Where the catalogue's instances come from: random draws, bundled data, or the user's data."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from dropreg.claims.instances import Instance, model

if TYPE_CHECKING:
    from dropreg.data.dataset import Dataset

Kind = tuple[str, str]

# Widths at which all masks are quick to list.
RANDOM_WIDTH, NARROW_WIDTH = 8, 10
_NARROW_ROWS = 200
# How much of a user's data is used, which bounds the time of the sampled witnesses.
_MAX_ROWS, _MAX_COLUMNS = 1000, 256
_LARGEST_NEWTON_FIT = 1000
_KEEPS, _DATA_KEEPS = (0.3, 0.5, 0.8, 0.95), (0.5, 0.8)


@dataclasses.dataclass(frozen=True, eq=False)
class ScaledRows:
    """Labelled rows whose columns all vary, scaled into [−1, 1] and not centred."""

    name: str
    x: np.ndarray
    labels: np.ndarray


def _sample(name: str, x: np.ndarray, labels: np.ndarray) -> ScaledRows:
    x = x[:, np.ptp(x, axis=0) > 0]
    return ScaledRows(name, x / np.abs(x).max(0), np.unique(labels, return_inverse=True)[1])


@cache
def _bundled() -> tuple[ScaledRows, ...]:
    from sklearn import datasets  # slow to import, and conjectures do not need it

    return (
        _sample("digits", *datasets.load_digits(return_X_y=True)),
        _sample("breast cancer", *datasets.load_breast_cancer(return_X_y=True)),
    )


def scaled_rows(data: "Dataset", seed: int) -> ScaledRows:
    """A random part of the user's data, with missing values at their column's mean."""
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(data.x))[:_MAX_ROWS]
    columns = np.sort(rng.permutation(data.x.shape[1])[: 16 * _MAX_COLUMNS])
    x = data.x[np.ix_(rows, columns)].astype(float)
    x = np.ma.masked_where(np.isnan(x) | (x == data.missing), x)
    x = np.where(np.ma.getmaskarray(x), np.ma.filled(x.mean(0), 0), x.data)
    varying = np.flatnonzero(np.ptp(x, axis=0) > 0)
    # The claims' heads classify, so a numeric target is split at its mean.
    y = data.y[rows] if data.classes else (data.y[rows] > data.y[rows].mean()).astype(int)
    if not len(varying) or len(set(y)) < 2:
        raise ValueError(f"{data.source} needs a target and a feature that vary")
    return _sample("your data", x[:, np.sort(rng.permutation(varying)[:_MAX_COLUMNS])], y)


def _most_varying(x: np.ndarray, count: int) -> np.ndarray:
    chosen = np.sort(np.argsort(-x.std(0))[:count])
    return x[:, chosen[np.ptp(x[:, chosen], axis=0) > 0]]


@lru_cache(32)
def _fit(sample: ScaledRows, narrow: bool, activation: str) -> tuple[np.ndarray, ...]:
    """Inputs, targets, kernel and bias of a linear or logistic model."""
    from sklearn import linear_model

    x = _most_varying(sample.x, NARROW_WIDTH) if narrow else sample.x
    labels = np.minimum(sample.labels, 1) if activation == "sigmoid" else sample.labels
    classes = labels.max() + 1
    y = np.eye(classes)[labels] if classes > 2 else labels[:, None].astype(float)
    if activation == "identity":
        fitted = linear_model.Ridge().fit(x, y)
    else:
        solver = "newton-cholesky" if classes * x.shape[1] <= _LARGEST_NEWTON_FIT else "newton-cg"
        fitted = linear_model.LogisticRegression(solver=solver).fit(x, labels)
    rows = slice(_NARROW_ROWS if narrow else None)
    return x[rows], y[rows], np.atleast_2d(fitted.coef_).T, np.atleast_1d(fitted.intercept_)


@dataclasses.dataclass
class Supply:
    """One claim's source of instances. Given `data`, it yields only those built on that."""

    rng: np.random.Generator
    num_samples: int
    data: ScaledRows | None = None

    def synthetic(self, instances: Iterable[Instance]) -> Iterable[Instance]:
        return () if self.data else instances

    def _samples(self, activation: str) -> list[ScaledRows]:
        """The data sets that a head with this activation is fitted to."""
        samples = [self.data] if self.data else list(_bundled())
        binary = [each for each in samples if each.labels.max() == 1]
        several = [each for each in samples if each not in binary]
        return {"identity": samples, "softmax": several, "sigmoid": binary or samples}.get(
            activation, []
        )

    def random(self, kinds: Iterable[Kind]) -> Iterator[Instance]:
        """Twelve heads of each kind, from nearly linear to saturated."""
        rows, outputs, rng = 16, 3, self.rng
        for kind, scale, keep in itertools.product(() if self.data else kinds, (0.1, 1, 5), _KEEPS):
            x = rng.normal(rng.normal(size=RANDOM_WIDTH), size=(rows, RANDOM_WIDTH))
            kernel = scale * rng.normal(size=(RANDOM_WIDTH, outputs)) / np.sqrt(RANDOM_WIDTH)
            y = np.eye(outputs)[rng.integers(outputs, size=rows)]
            yield model("random", x, y, [(kernel, rng.normal(size=outputs))], keep, *kind)

    def fitted(self, kinds: Iterable[Kind], *, full_width: bool = False) -> Iterator[Instance]:
        """Heads fitted to real data: on ten inputs, or on all of them."""
        for (activation, loss), keep in itertools.product(kinds, _DATA_KEEPS):
            for sample in self._samples(activation):
                x, y, kernel, bias = _fit(sample, not full_width, activation)
                yield model(sample.name, x, y, [(kernel, bias)], keep, activation, loss)

    def heads(self, kinds: list[Kind], *, full_width: bool = False) -> Iterator[Instance]:
        return itertools.chain(self.random(kinds), self.fitted(kinds, full_width=full_width))

    def networks(
        self,
        kind: Kind,
        widths: tuple[int, ...],
        *,
        rows: int = 16,
        keeps: Iterable[float] = _KEEPS,
    ) -> Iterator[Instance]:
        """Random weights of these widths, on random rows and on a few rows of real data."""
        rng, outputs = self.rng, widths[-1]

        def network(source: str, x: np.ndarray, labels: np.ndarray, keep: float) -> Instance:
            shapes = itertools.pairwise((x.shape[1], *widths[1:]))
            layers = [(rng.normal(size=(d, k)) / d**0.5, rng.normal(size=k) / 2) for d, k in shapes]
            return model(source, x, np.eye(outputs)[labels % outputs], layers, keep, *kind)

        for keep in () if self.data else keeps:
            x = rng.normal(rng.normal(size=widths[0]) / 2, size=(rows, widths[0]))
            yield network("random", x, rng.integers(outputs, size=rows), keep)
        for sample, keep in itertools.product(self._samples("identity"), _DATA_KEEPS):
            chosen = rng.permutation(len(sample.x))[:rows]
            x = _most_varying(sample.x[chosen], widths[0])
            if x.size:
                yield network(sample.name, x / np.sqrt((x**2).mean(0)), sample.labels[chosen], keep)
