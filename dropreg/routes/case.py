"""The record that every route takes."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from dropreg.core.aliases import PyTree
from dropreg.core.blocks import map_rows
from dropreg.core.checks import poison
from dropreg.core.devices import block_entries
from dropreg.core.noise import Law, alpha_gain, in_a_row
from dropreg.core.numerics import matmul
from dropreg.core.objective import Objective
from dropreg.core.targets import weighted_total
from dropreg.models.linear import Linear, as_linear, is_linear
from dropreg.models.masked import MaskedModel
from dropreg.models.runner import Runner
from dropreg.models.sites import only
from dropreg.models.unrolling import has_short_loops, unrolled


class Search(enum.IntEnum):
    NONE = 0
    TILTS = 1
    # Also takes care of noise so faint that rounding would hide it.
    FAINT = 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Case:
    """A model on data, under noise, with an objective.

    Formulas take a case that is *loaded*: a block of examples that has been through the model once.

    Attributes:
        noise: A law for each site.
        x: The model's inputs. Once loaded, all that masks do not change: for a head, its units.
        y, weights: As in `Targets`.
        clean: Once loaded, the logits without dropout, (n, k, *positions).
        search: How sampling searches for rare masks, if that was settled before compiling.
        shared: The sites that have one mask for a whole batch. Only gradients depend on that.
    """

    model: MaskedModel
    noise: tuple[Law, ...]
    objective: Objective = dataclasses.field(metadata={"static": True})
    x: PyTree
    y: Array | np.ndarray
    weights: Array | np.ndarray
    clean: Any = None
    search: Search | None = dataclasses.field(default=None, metadata={"static": True})
    shared: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    def replace(self, **fields: Any) -> "Case":
        return dataclasses.replace(self, **fields)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def rows(self) -> dict[str, PyTree]:
        """The fields that have a row for each example."""
        return {name: getattr(self, name) for name in ("x", "y", "weights", "clean")}

    def take(self, examples: Array | np.ndarray | slice | None) -> "Case":
        return self.replace(**jax.tree.map(lambda leaf: leaf[examples], self.rows))

    def load(self, run_length: int = 0) -> "Case":
        if self.clean is not None:
            return self
        x, clean = self.model.load(self.x, run_length)
        chex.assert_shape(clean, (len(self), *self.model.logit_shape))
        chex.assert_shape(self.weights, (len(self), *self.model.logit_shape[1:]))
        chex.assert_type([clean, self.weights], self.model.dtype)
        # Not every formula reads the logits, but none is right if they are not finite.
        weights = poison(self.weights, jnp.isfinite(clean).all())
        return self.replace(x=x, clean=clean, weights=weights)

    def map[Result](
        self,
        function: Callable[..., Result],
        *arrays: PyTree,
        size: int | None = None,
        run_length: int = 0,
        mesh: Mesh | None = None,
    ) -> Result:
        """`function(loaded case, *rows of arrays)` on blocks of at most `size` examples."""

        def block(rows: dict[str, PyTree], *arrays: PyTree) -> Result:
            case = self.replace(**rows).load(run_length)
            return poison(function(case, *arrays), jnp.isfinite(case.weights).all())

        size = self.model.rows_at_once if size is None else size
        return map_rows(block, self.rows, *arrays, size=size, mesh=mesh)

    def each[Result](
        self, function: Callable[..., Result], *arrays: PyTree, entries: int
    ) -> Result:
        """Stacks `function` of a loaded case's single examples, each of which needs `entries`."""

        def one(rows: dict[str, PyTree], *arrays: PyTree) -> Result:
            return function(self.replace(**rows).take(None), *arrays)

        return map_rows(jax.vmap(one), self.rows, *arrays, size=block_entries() // entries)

    def total(self, terms: Array) -> Array:
        """Each example's weighted sum: from (n, terms, *positions, ...) to (n, ...)."""
        return weighted_total(terms, self.weights)

    def losses(self, z: Array) -> Array:
        return self.total(self.objective.value(z, self.y))

    def positions_as_rows(self) -> "Case":
        """For work on the logits alone, which is far quicker with the outputs on the last axis."""
        y, clean = (
            jnp.moveaxis(each, 1, -1).reshape(-1, each.shape[1]) for each in (self.y, self.clean)
        )
        return self.replace(x=None, y=y, weights=self.weights.ravel(), clean=clean)

    def outputs(self, z: Array) -> Array:
        return self.objective.phi.value(z)

    def change(self, noises: list[Array]) -> Array:
        """The logits' change, (n, k, *positions, samples), under laid-out ξ − 1."""
        return self.model.under([law.variance for law in self.noise]).change(
            self.x, self.clean, noises
        )

    def logits(self, noises: list[Array]) -> Array:
        """In one pass over all rows, under each site's ξ − 1, (n, entries)."""
        if self.is_head:
            case = self.load()
            return case.clean + matmul(case.x * noises[0], self.kernel)
        runner = self.runner.under([law.variance for law in self.noise])
        multipliers = [1 + noise for noise in noises]
        return jax.vmap(lambda x, own: runner.finish(runner.prepare(x), own))(self.x, multipliers)

    @property
    def effective(self) -> "Case":
        """For formulas that run the model without alpha dropout's gain, which shrinks its noise."""

        def shrunk(law: Law) -> Law:
            drop = law.drop * alpha_gain(law.variance) ** 2
            return type(law)(law.keep / (law.keep + drop), drop / (law.keep + drop))

        parts = zip(self.model.sites, self.noise, strict=True)
        return self.replace(noise=tuple(shrunk(law) if site.gain else law for site, law in parts))

    @property
    def by_unit(self) -> Law:
        """The law of all units in a row, (units,)."""
        parts = zip(self.model.sites, self.noise, strict=True)
        return in_a_row([law.over(site.shape) for site, law in parts])

    def only(self, on: np.ndarray) -> "Case":
        """With noise at these named sites alone."""
        return self.replace(noise=only(self.model.sites, self.noise, on))

    def as_linear(self) -> "Case":
        """Before loading: a network whose logits are linear in one mask becomes a kernel."""
        return self.replace(model=as_linear(self.model)) if is_linear(self.model) else self

    def simplest(self) -> "Case":
        """Likewise, unless that kernel would be repeated over positions."""
        return self if self.model.logit_shape[1:] else self.as_linear()

    # For a network.

    @property
    def runner(self) -> Runner:
        assert isinstance(self.model, Runner)
        return self.model

    def unrolled(self) -> "Case":
        """Before loading: with a site for each name, and no loops, unless one is too long."""
        if self.is_head or not has_short_loops(self.runner.graph):
            return self
        model = dataclasses.replace(self.runner, graph=unrolled(self.runner.graph))
        return self.replace(
            model=model, noise=tuple(s.of(self.noise) for s in self.model.named_sites)
        )

    @property
    def frontier(self) -> list[Array]:
        """Of the first example."""
        return [leaf[0] for leaf in self.x.frontier]

    # For a head.

    @property
    def is_head(self) -> bool:
        return isinstance(self.model, Linear)

    @property
    def kernel(self) -> Array:
        assert isinstance(self.model, Linear)
        return self.model.kernel

    @property
    def dense_y(self) -> Array:
        return self.objective.dense(self.y, self.clean)

    @property
    def separable(self) -> bool:
        return self.objective.separable or self.model.logit_shape[0] == 1

    def unit_cumulant(self, order: int) -> Array:
        """The second, third or fourth cumulant of each dropped unit, (n, d)."""
        return self.x**order * self.by_unit.cumulant(order)[None]

    def cumulant(self, order: int) -> Array:
        """Likewise of each logit, (n, k)."""
        return matmul(self.x**order, self.by_unit.cumulant(order)[:, None] * self.kernel**order)

    def covariance(self) -> Array:
        """Of the logits, (n, k, k)."""
        return matmul(self.unit_cumulant(2)[:, None] * self.kernel.T[None], self.kernel[None])

    def by_position[Result](self, formula: Callable[["Case"], Result]) -> Result:
        """A formula for a (d, k) kernel at each position, as (n, terms, *positions)."""
        positions = self.clean.shape[2:]
        if not positions:
            return formula(self)

        def one(arrays: tuple[Array, ...]) -> Result:
            kernel, clean, y = arrays
            ones = jnp.ones(len(self), clean.dtype)
            return formula(
                Case(Linear(kernel), (self.by_unit,), self.objective, self.x, y, ones, clean)
            )

        arrays = (each.reshape(*each.shape[:2], -1) for each in (self.kernel, self.clean, self.y))
        results = jax.lax.map(one, tuple(jnp.moveaxis(each, -1, 0) for each in arrays))
        return jax.tree.map(
            lambda leaf: jnp.moveaxis(leaf, 0, -1).reshape(*leaf.shape[1:], *positions), results
        )
