"""The numbers that a claim is tried on."""

import dataclasses
from typing import Any

import numpy as np
import numpy.typing as npt

from dropreg.models.head import Head

KernelAndBias = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Instance:
    """Named NumPy arrays. The catalogue's are a head or a small network, with its data.

    Attributes:
        source: "minimal", "random", a data set's name, or the stage of a search.
        arrays: x, y, kernel and bias; kernel_2 and bias_2 for a second layer; and so on.
        keep: None where the claim has no dropout, or has it among its arrays.
        activation: A head's, or that of a network's hidden layers.
        seed, num_samples: For a witness that samples.
    """

    source: str
    arrays: dict[str, np.ndarray]
    keep: Any = None
    activation: str = "identity"
    loss: str = "squared"
    seed: int = 0
    num_samples: int = 0

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    @property
    def x(self) -> np.ndarray:
        return self["x"]

    @property
    def y(self) -> np.ndarray:
        return self["y"]

    @property
    def head(self) -> Head:
        return Head(self["kernel"], self["bias"], self.activation, self.loss)

    @property
    def layers(self) -> list[KernelAndBias]:
        names = [name for name in self.arrays if name.startswith("kernel")]
        return [(self[name], self[name.replace("kernel", "bias")]) for name in names]

    @property
    def noise_variance(self) -> float:
        """v, the variance of a multiplier."""
        return (1 - self.keep) / self.keep

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays.values())

    def with_arrays(self, **arrays: npt.ArrayLike) -> "Instance":
        arrays = {name: np.asarray(value, float) for name, value in arrays.items()}
        return dataclasses.replace(self, arrays=self.arrays | arrays)

    def __str__(self) -> str:
        if self.keep is None:
            shapes = {name: "×".join(map(str, each.shape)) for name, each in self.arrays.items()}
            shown = [f"{name} {shape}" for name, shape in shapes.items() if shape][:3]
            return ", ".join([self.source, *shown])
        shape = "×".join(map(str, (*self.x.shape, *(w.shape[1] for w, _ in self.layers))))
        return f"{self.source}, {self.activation}/{self.loss}, {shape}, keep {self.keep:g}"


def model(
    source: str,
    x: npt.ArrayLike,
    y: npt.ArrayLike,
    layers: list[tuple[npt.ArrayLike, npt.ArrayLike]],
    keep: float | None,
    *kind: str,
) -> Instance:
    """A head or a network from (kernel, bias) pairs. `kind` is the activation and the loss."""
    arrays = {"x": x}
    for depth, (kernel, bias) in enumerate(layers, 1):
        suffix = f"_{depth}" if depth > 1 else ""
        arrays |= {f"kernel{suffix}": kernel, f"bias{suffix}": bias}
    fields = dict(zip(("activation", "loss"), kind, strict=False))
    return Instance(source, {}, keep, **fields).with_arrays(**arrays, y=y)  # type: ignore[arg-type]


def one_unit(
    activation: str, bias: float, y: float, *, loss: str = "squared", keep: float = 0.5
) -> Instance:
    """One example with one input of 1 and one weight of 1. At keep ½, z is bias or bias + 2."""
    return model("minimal", [[1]], [[y]], [([[1]], [bias])], keep, activation, loss)


def chain_of_two(activation: str, bias: float, y: float) -> Instance:
    """`one_unit`, followed by a second weight of 1."""
    return one_unit(activation, bias, y).with_arrays(kernel_2=[[1]], bias_2=[0])
