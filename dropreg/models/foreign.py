"""What the adapters of other frameworks than Flax have in common."""

import sys
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from dropreg.core.aliases import PyTree
from dropreg.core.checks import is_traced

# A rate of exactly 0 draws no mask, and the site could then not be given another. This one rounds
# to a keep of 1.
NO_RATE = sys.float_info.min

_WAYS_IN = {
    "from_flax": [("flax.linen", "Module"), ("flax.nnx", "Module")],
    # A Keras layer on PyTorch is also a PyTorch module.
    "from_keras": [("keras", "Layer")],
    "from_torch": [("torch.nn", "Module")],
    "from_equinox": [("equinox", "Module")],
}


class Mode(NamedTuple):
    """How to call a model.

    Attributes:
        forced: Put every submodule in training mode, and not only the model itself.
        streams: The names of the random streams to give a Linen model.
    """

    forced: bool
    streams: tuple[str, ...]


class Adapter:
    """A model without its arrays. Each instance is a static argument of its own."""

    def apply(
        self,
        mode: Mode,
        variables: PyTree,
        inputs: tuple[PyTree, ...],
        key: Array,
        options: dict[str, object],
    ) -> Array:
        """With dropout on and norms frozen. All noise is drawn from the key."""
        raise NotImplementedError

    def reference(
        self, variables: PyTree, inputs: tuple[PyTree, ...], options: dict[str, object]
    ) -> Array | np.ndarray | None:
        """What the framework itself gives without dropout, or None if it cannot turn that off."""
        raise NotImplementedError

    def arrays(self) -> PyTree:
        """The model's variables, as they are now."""
        raise NotImplementedError

    def trainable(self, variables: PyTree) -> list[bool]:
        """Whether the framework would train each leaf."""
        raise NotImplementedError


def is_instance(value: object, module: str, kind: str) -> bool:
    """The module is not imported to find out."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def way_in(model: object) -> str | None:
    """The function that takes this model."""
    for name, kinds in _WAYS_IN.items():
        if any(is_instance(model, *kind) for kind in kinds):
            return name
    return None


def check_way_in(model: object, name: str, takes_functions: bool = False) -> None:
    found = way_in(model)
    if found not in (name, None):
        raise TypeError(f"this {type(model).__name__} is for dropreg.{found}, not {name}")
    if found is None and not takes_functions:
        raise TypeError(f"{name} takes a model of that framework, got {type(model).__name__}")


def same_states(states: list[PyTree]) -> list[int]:
    """For each random state, the place of the first that equals it, and so draws its masks."""
    if any(map(is_traced, jax.tree.leaves(states))):
        return list(range(len(states)))
    contents = [[np.asarray(leaf).tolist() for leaf in jax.tree.leaves(each)] for each in states]
    return list(map(contents.index, contents))
