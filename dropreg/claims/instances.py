"""The heads that claims are tried on: random ones, and ones fitted to real data."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
from sklearn import datasets, linear_model

from dropreg.core.head import Head

Kind = tuple[str, str]

# Widths at which all masks are quick to list.
RANDOM_WIDTH, NARROW_WIDTH = 8, 10
_NARROW_ROWS = 200


@dataclasses.dataclass(frozen=True, eq=False)
class Instance:
    """A head on data, in NumPy float64. `source` is "minimal", "random" or a data set's name."""

    source: str
    head: Head
    x: np.ndarray
    y: np.ndarray
    keep: float
    seed: int = 0

    @property
    def size(self) -> int:
        return self.x.size + self.head.kernel.size

    def __str__(self) -> str:
        shape = "×".join(map(str, (*self.x.shape, self.y.shape[1])))
        return (
            f"{self.source}, {self.head.activation}/{self.head.loss}, {shape}, keep {self.keep:g}"
        )

    def with_arrays(self, x: np.ndarray, kernel: np.ndarray) -> "Instance":
        return dataclasses.replace(self, x=x, head=dataclasses.replace(self.head, kernel=kernel))


def one_unit(activation: str, bias: float, y: float) -> Instance:
    """One example with one input of 1, one weight of 1, and keep ½: z is bias or bias + 2."""
    head = Head(np.ones((1, 1)), np.array([bias], float), activation)
    return Instance("minimal", head, np.ones((1, 1)), np.array([[y]], float), 0.5)


@cache
def _fit(data: str, narrow: bool, activation: str) -> tuple[np.ndarray, ...]:
    """Inputs, targets, kernel and bias of a linear or logistic model of a bundled data set."""
    load = datasets.load_digits if data == "digits" else datasets.load_breast_cancer
    x, labels = load(return_X_y=True)
    x = x[:, x.std(0) > 0]
    x = x / x.max(0)
    if narrow:
        x = x[:, np.sort(np.argsort(-x.std(0))[:NARROW_WIDTH])]
    y = np.eye(10)[labels] if data == "digits" else labels[:, None].astype(float)
    if activation == "identity":
        model = linear_model.Ridge().fit(x, y)
    else:
        model = linear_model.LogisticRegression(solver="newton-cholesky").fit(x, labels)
    rows = slice(_NARROW_ROWS if narrow else None)
    return x[rows], y[rows], np.atleast_2d(model.coef_).T, np.atleast_1d(model.intercept_)


@dataclasses.dataclass
class Instances:
    """One claim's supply of instances, and its budget for sampled witnesses."""

    rng: np.random.Generator
    num_samples: int

    def random(self, kinds: Iterable[Kind]) -> Iterator[Instance]:
        """Twelve heads of each kind, from nearly linear to saturated."""
        rows, outputs, rng = 16, 3, self.rng
        for kind, scale, keep in itertools.product(kinds, (0.1, 1, 5), (0.3, 0.5, 0.8, 0.95)):
            x = rng.normal(rng.normal(size=RANDOM_WIDTH), size=(rows, RANDOM_WIDTH))
            kernel = scale * rng.normal(size=(RANDOM_WIDTH, outputs)) / np.sqrt(RANDOM_WIDTH)
            y = np.eye(outputs)[rng.integers(outputs, size=rows)]
            yield Instance("random", Head(kernel, rng.normal(size=outputs), *kind), x, y, keep)

    def fitted(self, kinds: Iterable[Kind], *, full_width: bool) -> Iterator[Instance]:
        """Heads fitted to digits and breast cancer: on ten inputs, or on all of them."""
        data_sets = {
            "identity": ("digits", "breast cancer"),
            "softmax": ("digits",),
            "sigmoid": ("breast cancer",),
        }
        for (activation, loss), keep in itertools.product(kinds, (0.5, 0.8)):
            for data in data_sets.get(activation, ()):
                x, y, kernel, bias = _fit(data, not full_width, activation)
                seed = int(self.rng.integers(2**31))
                yield Instance(data, Head(kernel, bias, activation, loss), x, y, keep, seed)

    def all(self, kinds: list[Kind], *, full_width: bool = False) -> Iterator[Instance]:
        return itertools.chain(self.random(kinds), self.fitted(kinds, full_width=full_width))
