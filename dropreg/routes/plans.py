"""Deciding how many runs each example draws from each law, and with which controls.

A plan comes from masks that are not averaged, or from none, so it adds no bias.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from dropreg.core.estimate import CONTROL_STRENGTH, allocate_runs
from dropreg.core.numerics import matmul
from dropreg.routes import controls
from dropreg.routes.case import Case
from dropreg.routes.controls import Control, loss_changes
from dropreg.routes.draws import Runs, map_runs, take
from dropreg.routes.tilts import BROAD, MILD, Tilts

# A pilot can miss what a law would find, so this share of tilted runs is spread evenly.
_EVEN_SHARE = 0.2
# Tilted runs cost more, and must cut the variance by this factor.
_WORTHWHILE = 1.5
# A unit's rarer outcome must be expected this often for plain masks to do.
_ENOUGH_EVENTS = 20


class Plan(NamedTuple):
    """For each example.

    Attributes:
        counts: Its runs under the plain law and under each tilt, (n, 1 + tilts).
        control: A function of the noise with mean 0 under the plain law.
        levels: The multiples of each law's density ratio, whose mean is 1, that are a control too.
        scale: About the deviation of one sample. Squares are taken in this unit, and stay in range.
    """

    counts: Array
    tilts: Tilts | None = None
    control: Control | None = None
    levels: Array | None = None
    scale: Array | None = None


def _count_runs(shares: Array, runs: Array) -> Array:
    """Whole runs in these proportions. At least one is plain, which bounds every weight."""
    tilted = jnp.round(jnp.cumsum(shares[:, 1:], 1) * runs[:, None].astype(shares.dtype))
    tilted = jnp.minimum(jax.lax.cummax(jnp.nan_to_num(tilted).astype(int), 1), runs[:, None] - 1)
    return jnp.concatenate([runs[:, None] - tilted[:, -1:], jnp.diff(tilted, axis=1, prepend=0)], 1)


def _needed(case: Case, tilts: Tilts, samples: int) -> Array:
    """Which tilts reach what so many plain masks hardly would, (n, tilts)."""
    law, strong = case.by_unit, tilts.divergence[:, BROAD:] > MILD
    rarer = jnp.minimum(law.keep, law.drop)
    unseen = ((rarer > 0) & (rarer * samples < _ENOUGH_EVENTS)).any()
    broad = (strong.any(1, keepdims=True) | unseen) & (not law.normal)
    return jnp.concatenate([jnp.repeat(broad, BROAD, 1), strong], 1)


def even_plan(case: Case, tilts: Tilts, runs_each: int, samples: int) -> Plan:
    """Without a pilot: the tilts that are needed get equal shares, and the plain law a third."""
    needed = _needed(case, tilts, samples).astype(case.model.dtype)
    shares = 2 / 3 * needed / jnp.maximum(needed.sum(1, keepdims=True), 1)
    shares = jnp.concatenate([1 - shares.sum(1, keepdims=True), shares], 1)
    return Plan(_count_runs(shares, jnp.full(len(case), runs_each)), tilts)


class _Pilot(NamedTuple):
    """Samples from a mixture of all the laws, (n, samples), each times its weight.

    `ratios`, (n, laws, samples), are the laws' densities over that mixture's.
    """

    values: Array
    ratios: Array

    def moment(self, shares: Array, values: Array | None = None) -> Array:
        """The mean square of the weighted values if masks were drawn in these shares instead."""
        values = self.values if values is None else values
        return (values**2 / self.density(shares)).mean(-1)

    def density(self, shares: Array) -> Array:
        return (shares[..., None] * self.ratios).sum(1) + 1e-30

    def best_shares(self) -> Array:
        """The moment is convex in the shares, and at its least all laws' slopes are equal."""

        def improve(_: Array, shares: Array) -> Array:
            slopes = (self.ratios * (self.values / self.density(shares))[:, None] ** 2).mean(-1)
            shares *= jnp.sqrt(slopes) + 1e-20
            return shares / shares.sum(1, keepdims=True)

        laws = self.ratios.shape[1]
        return jax.lax.fori_loop(0, 4, improve, jnp.full_like(self.ratios[..., 0], 1 / laws))

    def levels(self, shares: Array) -> Array:
        """Least squares on the density ratios of the laws that will be drawn from."""
        features = jnp.where(shares[..., None] > 0, self.ratios, 0)
        weighted = features / self.density(shares)[:, None]
        gram = matmul(weighted, features.mT)
        gram += jnp.eye(gram.shape[-1], dtype=gram.dtype)[None] * (1e-2 * gram + 1e-6)
        return jnp.linalg.solve(gram, matmul(weighted, self.values[..., None]))[..., 0]


def piloted_plan(
    case: Case,
    tilts: Tilts,
    key: Array,
    *,
    lengths: tuple[int, int],
    runs_each: int,
    thorough: bool,
    mesh: Mesh | None,
) -> Plan:
    """For the change in the loss. `lengths` are those of the plain pilot run and of each tilt's."""
    case, (plain_key, tilted_key) = jax.lax.stop_gradient(case), jax.random.split(key)
    rows, laws = len(case), 1 + tilts.theta.shape[1]
    waves = controls.fit_waves(case) if case.is_head and case.separable else None

    def plain_run(runs: Runs, owners: Array) -> tuple[Control, tuple[Array, ...]]:
        noises, ratios = runs.tilted(take(tilts, owners), jnp.zeros_like(owners))
        control: Control
        if case.is_head:
            change = runs.case.change(noises)
            control = take(waves, owners) or controls.fit_quadratic(runs.case, change)
        else:
            control, change = controls.fit_ridge(runs.case, noises)
        return control, (loss_changes(runs.case, change), control(noises, change), ratios)

    def tilted_run(runs: Runs, owners: Array, laws: Array) -> tuple[Array, ...]:
        noises, ratios = runs.tilted(take(tilts, owners), laws)
        change = runs.case.change(noises)
        return loss_changes(runs.case, change), take(control, owners)(noises, change), ratios

    examples, places = jnp.arange(rows), jnp.arange(rows * (laws - 1))
    cost = 1 if case.is_head else 2
    control, plain = map_runs(
        plain_run, case, plain_key, lengths[0], examples, cost=cost, mesh=mesh
    )
    owners, tilted_laws = places // (laws - 1), 1 + places % (laws - 1)
    tilted = map_runs(tilted_run, case, tilted_key, lengths[1], owners, tilted_laws, mesh=mesh)

    def joined(plain: Array, tilted: Array) -> Array:
        tilted = jnp.moveaxis(tilted.reshape(rows, laws - 1, *tilted.shape[1:]), 1, -2)
        return jnp.concatenate([plain, tilted.reshape(*plain.shape[:-1], -1)], -1)

    changes, controlled, ratios = map(joined, plain, tilted)
    drawn = jnp.array([lengths[0]] + [lengths[1]] * (laws - 1), ratios.dtype) / changes.shape[-1]
    ratios /= (drawn[None, :, None] * ratios).sum(1, keepdims=True)

    def centred(values: Array) -> tuple[Array, Array, Array]:
        """Their level on plain masks, and the weighted rest in units of its largest, and that."""
        level = values[:, : lengths[0]].mean(1, keepdims=True)
        rest = jnp.where(ratios[:, 0] > 0, (values - level) * ratios[:, 0], 0)
        size = jnp.abs(rest).max(1, keepdims=True) + 1e-36
        return level, rest / size, size

    # A control that adds noise, as one that was fitted to a rare mask does, is switched off.
    without, with_control = centred(changes), centred(changes - controlled)
    spreads = [size[:, 0] * rest.std(1) for _, rest, size in (without, with_control)]
    helps = (spreads[1] < spreads[0]) & ~is_faint(case)
    control = jax.tree.map(lambda leaf: jnp.where(helps, leaf.T, 0).T, control)
    level, rest, size = (
        jnp.where(helps[:, None], *pair) for pair in zip(with_control, without, strict=True)
    )

    pilot, only_plain = _Pilot(rest, ratios), jax.nn.one_hot(0 * examples, laws, dtype=rest.dtype)
    shares = (1 - _EVEN_SHARE) * pilot.best_shares() + _EVEN_SHARE / laws
    tilting = pilot.moment(only_plain) > _WORTHWHILE * pilot.moment(shares)
    if thorough:
        tilting |= _needed(case, tilts, runs_each * lengths[0]).any(1)
    shares = jnp.where(tilting[:, None], shares, only_plain)
    deviation = size[:, 0] * jnp.sqrt(pilot.moment(shares))
    counts = _count_runs(shares, allocate_runs(deviation, runs_each))
    levels = size * pilot.levels(
        counts.astype(rest.dtype) / counts.sum(1, keepdims=True).astype(rest.dtype)
    )
    levels = jnp.nan_to_num(CONTROL_STRENGTH * (levels + level * only_plain), posinf=0, neginf=0)
    return Plan(
        counts, tilts, control, levels, jnp.where(deviation < jnp.inf, deviation + 1e-30, 1)
    )


def faintness(case: Case) -> Array:
    """How far a mask that drops nothing moves the units, over the least that survives rounding."""
    law = jax.lax.stop_gradient(case.by_unit)
    most = law.variance.max() / float(jnp.finfo(case.model.dtype).eps) ** 0.5
    return jnp.where((most > 0) & (not law.normal), jnp.minimum(most, 1), 1)


def is_faint(case: Case) -> Array:
    return faintness(case) < 1
