"""Drawing masks, plain or tilted. They come in *runs* that belong to one example and one law."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from dropreg.core import progress
from dropreg.core.aliases import PyTree
from dropreg.core.blocks import map_rows
from dropreg.core.devices import block_entries
from dropreg.core.masks import mix_words, random_words
from dropreg.core.noise import Law
from dropreg.models.graph import Site
from dropreg.routes.case import Case
from dropreg.routes.tilts import Tilts


@dataclasses.dataclass(frozen=True)
class MaskRuns:
    """The words behind a block of runs. Noise is ξ − 1 by site, laid out for the model."""

    case: Case
    bank: list[Array]
    shifts: Array

    def _words(self) -> list[Array]:
        return list(map(mix_words, self.bank, self.case.model.split(self.shifts[:, None])))

    def _laws(self) -> list[Law]:
        model = self.case.model

        def laid_out(site: Site, law: Law) -> Law:
            if not law.keep.ndim:
                return law
            return law.map(lambda part: model.lay_out(site, part.reshape(1, 1, -1)))

        return list(map(laid_out, model.sites, self.case.noise))

    def plain(self) -> list[Array]:
        return [law.draw(words) for law, words in zip(self._laws(), self._words(), strict=True)]

    def tilted(self, tilts: Tilts, laws: Array) -> tuple[list[Array], Array]:
        """Noise under each run's law, where 0 is the plain one and 1 the first tilt.

        Also gives every law's density over the plain one's, (runs, 1 + tilts, samples).
        """
        model = self.case.model
        theta = jnp.where(laws[:, None] > 0, tilts.theta[jnp.arange(len(laws)), laws - 1], 0)
        parts = zip(self._laws(), model.split(theta[:, None]), strict=True)
        # Or XLA would compute each unit's threshold again for every sample.
        tilted = jax.lax.optimization_barrier([law.tilted(each) for law, each in parts])
        by_site = zip(self._laws(), self._words(), tilted, strict=True)
        noises = [law.draw(*each) for law, *each in by_site]
        exponents = model.project(tilts.theta, noises) - tilts.log_norm[..., None]
        return noises, jnp.exp(jnp.pad(jnp.minimum(exponents, 80), [(0, 0), (1, 0), (0, 0)]))


def mask_run_source(
    case: Case, key: Array, length: int
) -> Callable[[Case, Array | int, int], MaskRuns]:
    """A function from some examples, a number for their block and a count, to so many runs."""
    model = case.model
    bank_key, key = jax.random.split(key)
    bank = model.split(random_words(bank_key, (1, length, model.units)))

    def runs(case: Case, number: Array | int, count: int) -> MaskRuns:
        shifts = random_words(jax.random.fold_in(key, number), (count, model.units))
        return MaskRuns(case, bank, shifts)

    return runs


def map_runs[Result](
    function: Callable[..., Result],
    case: Case,
    key: Array,
    length: int,
    owners: Array,
    *arrays: PyTree,
    cost: int = 1,
    mesh: Mesh | None = None,
    stage: str = "pilot",
    total: int | None = None,
) -> Result:
    """`function(runs, owners, *arrays)` on blocks of runs, one for each entry of `owners`.

    Progress is reported as that of `stage`, which has `total` masks in all.
    """
    source = mask_run_source(case, key, length)

    def block(place: Array, owners: Array, *arrays: PyTree) -> Result:
        progress.report(case.model.is_large, stage, "masks", len(place) * length, total)
        return function(source(case.take(owners), place[0], len(place)), owners, *arrays)

    size = 2 * block_entries() // (cost * length * case.model.width)
    return map_rows(block, jnp.arange(len(owners)), owners, *arrays, size=size, mesh=mesh)


def take[Tree](tree: Tree, examples: Array) -> Tree:
    return jax.tree.map(lambda leaf: leaf[examples], tree)


def is_noisy(case: Case) -> Array:
    """1 for each example, or 0 if it has no noise: it adds exactly nothing, not rounding error."""
    varies = case.unit_cumulant(2) if case.is_head else case.by_unit.drop[None]
    return jnp.broadcast_to((varies != 0).any(1), (len(case),)).astype(case.clean.dtype)
