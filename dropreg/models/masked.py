"""The form in which any model enters a compiled program: with its masks as inputs."""

import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dropreg.core.aliases import PyTree
from dropreg.core.blocks import map_rows
from dropreg.core.checks import is_traced, poison
from dropreg.core.devices import block_entries
from dropreg.core.noise import Law
from dropreg.core.objective import Objective
from dropreg.core.targets import Targets, check_targets, weighted_total
from dropreg.models.graph import Site
from dropreg.models.sites import KeepLike, NamedSite, name_sites, places, site_laws

# The work of a pass that takes about a millisecond on a CPU.
LARGE = 2**27
MIXES = (
    "the model's output for an example depends on the rest of its batch, as under batch "
    "statistics; only Flax's own BatchNorm is frozen for you"
)


class MaskedModel:
    """Logits are (examples, outputs, *positions), with any samples on a further, last axis."""

    # Masks come in runs for one example. Shorter ones than this are much slower for each mask.
    shortest_run: ClassVar[int]

    @property
    def sites(self) -> Sequence[Site]:
        raise NotImplementedError

    @property
    def logit_shape(self) -> tuple[int, ...]:
        """Of one example."""
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The most entries in an array that one example needs under one mask."""
        raise NotImplementedError

    @property
    def longest_run(self) -> int:
        raise NotImplementedError

    def own_keeps(self) -> list[float | Array]:
        """For each site, a number or an array of its shape."""
        return [site.keep for site in self.sites]

    def laws(self, keep: KeepLike, noise: str | None = None) -> tuple[Law, ...]:
        """Of its sites, which by default have their own keeps and their own kinds of noise."""
        return site_laws(self.sites, self.own_keeps(), keep, noise, self.dtype)

    def under(self, variances: Sequence[Array]) -> Self:
        """The model while its sites' ξ have these variances, on which alpha dropout depends."""
        return self

    def held(self, run_length: int = 0) -> int:
        """The entries that `load` makes for each example."""
        raise NotImplementedError

    def load(self, x: PyTree, run_length: int = 0) -> tuple[PyTree, Array]:
        """For some examples, all that masks do not change, and the logits without dropout."""
        raise NotImplementedError

    def lay_out(self, site: Site, values: Array) -> Array:
        """From (examples, samples, site's entries) to the layout that `change` is fastest on."""
        raise NotImplementedError

    def change(self, loaded: PyTree, clean: Array, noises: Sequence[Array]) -> Array:
        """The logits less `clean`, given each site's ξ − 1. One example's noise can serve all."""
        raise NotImplementedError

    def project(self, directions: Array, noises: Sequence[Array]) -> Array:
        """The noise along (examples, directions, units), as (examples, directions, samples)."""
        raise NotImplementedError

    @property
    def work(self) -> int:
        """About the multiplications for one example under one mask, if it is a network."""
        return 0

    @property
    def is_large(self) -> bool:
        """Then passes through the model are all that takes time, and are spent with care."""
        return self.work >= LARGE

    @property
    def has_gradient(self) -> bool:
        """In the masks."""
        return True

    def mixes_examples(self, x: PyTree) -> Array:
        """Whether an example's output changes with its neighbours, which no route allows for."""
        return jnp.array(False)

    @property
    def units(self) -> int:
        """The entries in all of one example's masks."""
        return sum(site.size for site in self.sites)

    @property
    def named_sites(self) -> list[NamedSite]:
        return name_sites(tuple(self.sites))

    @property
    def site_of_units(self) -> Array:
        """Each unit's place among the named sites."""
        parts = zip(self.sites, places(self.sites), strict=True)
        return jnp.concatenate([jnp.repeat(each, site.size // len(each)) for site, each in parts])

    def sum_by_name(self, by_site: Sequence[Array]) -> Array:
        """From values for each site's units, or for each of its steps, to (named sites,)."""
        parts = zip(by_site, order := places(self.sites), strict=True)
        sums = jnp.concatenate([values.reshape(len(each), -1).sum(1) for values, each in parts])
        return sums[np.argsort(np.concatenate(order))]

    @property
    def num_logits(self) -> int:
        return math.prod(self.logit_shape)

    @property
    def rows_at_once(self) -> int:
        """How many examples to load together, so that all their logits are never held."""
        return 4 * block_entries() // self.held()

    def by_site(self, values: Array) -> list[Array]:
        """Splits a last axis of all units."""
        return jnp.split(values, np.cumsum([site.size for site in self.sites])[:-1], -1)

    def split(self, values: Array) -> list[Array]:
        """From (examples, samples, units) to each site's part, laid out."""
        return list(map(self.lay_out, self.sites, self.by_site(values)))


class BoundModel(NamedTuple):
    """A user's model, checked against its inputs."""

    model: MaskedModel
    x: PyTree
    objective: Objective

    @property
    def rows(self) -> int:
        return len(jax.tree.leaves(self.x)[0])

    def targets(self, y: ArrayLike, weights: ArrayLike | None) -> Targets:
        outputs, *positions = self.model.logit_shape
        shape = self.rows, *positions, outputs
        return check_targets(self.objective, y, shape, self.model.dtype, weights)

    def clean_loss(self, y: ArrayLike, weights: ArrayLike | None) -> Array:
        objective, y, weights = self.targets(y, weights)
        return unmixed(*_clean_loss(objective, self.model, self.x, y, weights))


def unmixed(result: Array, mixes: Array) -> Array:
    if not is_traced(mixes) and mixes:
        raise ValueError(MIXES)
    return result


@partial(jax.jit, static_argnums=0)
def _clean_loss(
    objective: Objective, model: MaskedModel, x: PyTree, y: Array, weights: Array
) -> tuple[Array, Array]:
    def losses(x: PyTree, y: Array, weights: Array) -> Array:
        return weighted_total(objective.value(model.load(x)[1], y), weights)

    mixes = model.mixes_examples(x)
    return poison(map_rows(losses, x, y, weights, size=model.rows_at_once).mean(), ~mixes), mixes
