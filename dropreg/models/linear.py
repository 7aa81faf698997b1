"""Models whose logits are linear in one mask. They have formulas that no network has."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.aliases import PyTree
from dropreg.core.numerics import jacobian, matmul
from dropreg.models import structure
from dropreg.models.graph import Site
from dropreg.models.masked import MaskedModel
from dropreg.models.runner import MAX_JACOBIAN, Runner


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Linear(MaskedModel):
    """A kernel, (d, k, *positions), and a bias. Loading gives the (n, d) units that drop."""

    kernel: Array | np.ndarray
    bias: Any = None
    shortest_run = 64

    @property
    def sites(self) -> Sequence[Site]:
        return [Site("input", math.nan, (1, len(self.kernel)), 0)]

    @property
    def logit_shape(self) -> tuple[int, ...]:
        return self.kernel.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.kernel.dtype

    @property
    def width(self) -> int:
        return max(self.kernel.shape)

    @property
    def longest_run(self) -> int:
        return 128

    def held(self, run_length: int = 0) -> int:
        return self.num_logits

    def load(self, x: PyTree, run_length: int = 0) -> tuple[Array, Array]:
        x = jnp.asarray(x, self.dtype)
        return x, matmul(x, self.kernel) + self.bias.reshape(1, -1)

    def lay_out(self, site: Site, values: Array) -> Array:
        return values.mT

    def change(self, loaded: Array, clean: Array, noises: Sequence[Array]) -> Array:
        (noise,), kernel = noises, self.kernel.T[None]
        if kernel.shape[1] > noise.shape[2]:
            return matmul(kernel, loaded[:, :, None] * noise)
        return matmul(loaded[:, None, :] * kernel, noise)

    def project(self, directions: Array, noises: Sequence[Array]) -> Array:
        return matmul(directions, *noises)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Connections(Linear):
    """DropConnect: each weight has a copy of its input, which feeds one output alone."""

    @property
    def sites(self) -> Sequence[Site]:
        entries, outputs = self.kernel.shape
        return [Site("kernel", math.nan, (1, entries // outputs, outputs), 0)]

    @property
    def pattern(self) -> np.ndarray:
        """1 at the entries of the kernel that are weights."""
        entries, outputs = self.kernel.shape
        return np.tile(np.eye(outputs, dtype=self.dtype), (entries // outputs, 1))

    def held(self, run_length: int = 0) -> int:
        return len(self.kernel)

    def load(self, x: PyTree, run_length: int = 0) -> tuple[Array, Array]:
        return super().load(jnp.repeat(x, self.kernel.shape[1], 1))


def connections(model: MaskedModel) -> Connections:
    if not isinstance(model, Linear):
        raise ValueError("noise='dropconnect' is for a Head; a network must mask its own weights")
    outputs = model.kernel.shape[1]
    if model.kernel.size * outputs > MAX_JACOBIAN:
        raise ValueError(
            f"noise='dropconnect' takes at most {MAX_JACOBIAN:,} weights × outputs; for a larger "
            "head, give from_flax a function that masks the kernel"
        )
    apart = model.kernel[:, :, None] * np.eye(outputs, dtype=model.dtype)[None]
    return Connections(apart.reshape(-1, outputs), model.bias)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _LastLayers(Linear):
    """All that follows a network's only site, as one kernel."""

    network: Any = None

    @property
    def sites(self) -> Sequence[Site]:
        return self.network.sites

    def held(self, run_length: int = 0) -> int:
        return self.num_logits + len(self.kernel) * bool(structure.connecting(self.network.graph))

    def load(self, x: PyTree, run_length: int = 0) -> tuple[Array, Array]:
        network: Runner = self.network
        graph = network.graph
        (dropped,), product = structure.drops(graph)[0].outputs, structure.connecting(graph)

        def one(example: list[Array]) -> tuple[Array, Array]:
            known = network.known(network.prepare(example), network.ones())
            units, output = graph.run(known, [dropped, graph.output])
            if product:  # each weight is a unit together with the input that it meets
                units *= jax.grad(
                    lambda weights: graph.run(known | {dropped: weights}, product.outputs)[0].sum()
                )(units)
            return units.ravel().astype(self.dtype), network.arrange(output)

        return network.map_examples(one, x)


def is_linear(model: MaskedModel) -> bool:
    if not isinstance(model, Runner):
        return True
    small = model.units * model.num_logits <= MAX_JACOBIAN
    graph = model.graph
    return (
        small
        and len(model.sites) == 1
        and structure.is_deep_linear(graph, structure.connecting(graph))
    )


def as_linear(model: MaskedModel) -> Linear:
    """For a model that `is_linear`."""
    if isinstance(model, Linear):
        return model
    assert isinstance(model, Runner)
    graph = model.graph
    (value,) = structure.drops(graph)[0].outputs
    # The map is the same for every example, so ones can stand for one.
    frontier = [graph.zeros(each) + 1 for each in graph.frontier]
    slopes = jacobian(
        lambda shift: model.finish(frontier, model.ones(), {value: shift}),
        graph.zeros(value),
        model.num_logits,
    )
    kernel = jnp.moveaxis(slopes.reshape(*model.logit_shape, -1), -1, 0)
    return _LastLayers(kernel.astype(model.dtype), network=model)
