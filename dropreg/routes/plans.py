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
from dropreg.routes.draws import MaskRuns, map_runs, take
from dropreg.routes.tilts import BROAD, Tilts

# A pilot can miss what a law would find, so this share of tilted runs is spread evenly.
_EVEN_SHARE = 0.1
# A unit's rarer outcome must be expected this often for plain masks to do.
_ENOUGH_EVENTS = 20
# The masks in a large network's pilot, for each example.
_GRADIENTS_AT_ONCE, _MOST_GRADIENTS, _MOST_VALUES = 8, 16, 48


class Plan(NamedTuple):
    """For each example.

    Attributes:
        counts: Its runs under the plain law and under each tilt, (n, 1 + tilts).
        control: A function of the noise with mean 0 under the plain law.
        levels: The multiples of each law's density ratio, whose mean is 1, that are a control too.
        deviation: About that of one sample.
    """

    counts: Array
    tilts: Tilts | None = None
    control: Control | None = None
    levels: Array | None = None
    deviation: Array | None = None


def _count_runs(shares: Array, runs: Array) -> Array:
    """Whole runs in these proportions. At least one is plain, which bounds every weight."""
    tilted = jnp.round(jnp.cumsum(shares[:, 1:], 1) * runs[:, None].astype(shares.dtype))
    tilted = jnp.minimum(jax.lax.cummax(jnp.nan_to_num(tilted).astype(int), 1), runs[:, None] - 1)
    return jnp.concatenate([runs[:, None] - tilted[:, -1:], jnp.diff(tilted, axis=1, prepend=0)], 1)


def has_unseen_outcomes(case: Case, masks: int) -> Array:
    """Whether so many plain masks would hardly ever drop some unit, or hardly ever keep it."""
    law = case.by_unit.masks
    rarer = jnp.minimum(law.keep, law.drop)
    return ((rarer > 0) & (rarer < min(_ENOUGH_EVENTS / masks, 0.02))).any()


def _needed(case: Case, tilts: Tilts, samples: int) -> Array:
    """Which tilts reach what so many plain masks hardly would, (n, tilts)."""
    strong = tilts.strong
    broad = (strong.any(1, keepdims=True) & (not case.by_unit.normal)) | has_unseen_outcomes(
        case, samples
    )
    return jnp.concatenate(
        [jnp.repeat(broad, tilts.theta.shape[1] - strong.shape[1], 1), strong], 1
    )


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

    def moment(self, shares: Array) -> Array:
        """The mean square of the weighted values if masks were drawn in these shares instead."""
        return (self.values**2 / self.density(shares)).mean(-1)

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


def controlled_plan(case: Case, key: Array, length: int, runs_each: int, mesh: Mesh | None) -> Plan:
    """For the change in the loss: a plain pilot run fits a control, and shares out the runs."""
    case = jax.lax.stop_gradient(case)
    has_formula = case.is_head and case.separable and case.by_unit.has_formulas
    by_output = controls.fit_by_output(case) if has_formula else None

    def study(runs: MaskRuns, owners: Array) -> tuple[Control, Array, Array]:
        own, noises = runs.case, runs.plain()
        control: Control
        if case.is_head:
            change = own.change(noises)
            control = take(by_output, owners) or controls.fit_quadratic(own, change)
        else:
            control, change = controls.fit_ridge(own, noises)
        changes = loss_changes(own, change)
        return control, changes.std(-1), (changes - control(noises, change)).std(-1)

    examples, cost = jnp.arange(len(case)), 1 if case.is_head else 2
    control, plain, left = map_runs(study, case, key, length, examples, cost=cost, mesh=mesh)
    # A control that plainly adds noise, as on a loss that grows exponentially, is switched off.
    helps = left <= 2 * jnp.maximum(plain, plain.mean()) if case.is_head else left < plain
    deviation = jnp.where(helps, left, plain)
    counts = allocate_runs(deviation, runs_each)[:, None]
    return Plan(counts, None, _only_where(helps, control), None, deviation)


def calibrated_plan(
    case: Case, key: Array, samples: int, runs_each: int, mesh: Mesh | None
) -> Plan:
    """Likewise for a large network: some masks give slopes, and fresh ones the slopes' worth."""
    case, (first, second) = jax.lax.stop_gradient(case), jax.random.split(key)
    length, examples = min(case.model.longest_run, _GRADIENTS_AT_ONCE), jnp.arange(len(case))
    variances = [
        jnp.broadcast_to(law.variance, (1, *site.shape))
        for law, site in zip(case.noise, case.model.sites, strict=True)
    ]

    def gradients(runs: MaskRuns, _: Array) -> list[Array]:
        slopes = jax.grad(lambda noises: loss_changes(runs.case, runs.case.change(noises)).sum())
        return [each.mean(1) for each in slopes(runs.plain())]

    def add(index: Array, slopes: list[Array]) -> list[Array]:
        own = jax.random.fold_in(first, index)
        found = map_runs(gradients, case, own, length, examples, cost=2, mesh=mesh)
        return [slope + each / count for slope, each in zip(slopes, found, strict=True)]

    count = min(max(samples // (32 * length), 1), _MOST_GRADIENTS // length)
    zeros = [jnp.zeros((len(case), *site.shape), case.model.dtype) for site in case.model.sites]
    parts = controls.outliers(jax.lax.fori_loop(0, count, add, zeros), variances)

    def study(runs: MaskRuns, owners: Array) -> tuple[Array, Array]:
        noises = runs.plain()
        sums = jnp.stack([controls.dot(take(part, owners), noises) for part in parts], 1)
        return loss_changes(runs.case, runs.case.change(noises)), sums

    each = min(max(samples // (16 * length), 8 // length), _MOST_VALUES // length)
    changes, sums = map_runs(study, case, second, length, jnp.repeat(examples, each), mesh=mesh)
    changes = changes.reshape(len(case), -1)
    sums = sums.reshape(len(case), each, 2, length).swapaxes(1, 2).reshape(len(case), 2, -1)
    control, left = controls.calibrate_ridge(parts, variances, sums, changes)
    helps = left < 1.2 * changes.std(-1)
    deviation = jnp.where(helps, left, changes.std(-1))
    counts = allocate_runs(deviation, runs_each)[:, None]
    return Plan(counts, None, _only_where(helps, control), None, deviation)


def _only_where(helps: Array, control: Control) -> Control:
    return jax.tree.map(lambda leaf: jnp.where(helps, leaf.T, 0).T, control)


def tilted_plan(
    case: Case,
    plain: Plan,
    tilts: Tilts,
    key: Array,
    length: int,
    runs_each: int,
    mesh: Mesh | None,
) -> Plan:
    """Extends a controlled plan: a short pilot run under each law tells what each is worth."""
    case, control = jax.lax.stop_gradient(case), plain.control
    rows, laws = len(case), 1 + tilts.theta.shape[1]
    assert control is not None
    assert plain.deviation is not None

    def study(runs: MaskRuns, owners: Array, laws: Array) -> tuple[Array, Array]:
        noises, ratios = runs.tilted(take(tilts, owners), laws)
        change = runs.case.change(noises)
        changes = loss_changes(runs.case, change)
        values = jnp.stack([changes, changes - take(control, owners)(noises, change)], 1)
        return values, ratios / ratios.mean(1, keepdims=True)

    cells = jnp.divmod(jnp.arange(rows * laws), laws)
    values, ratios = (
        jnp.moveaxis(each.reshape(rows, laws, -1, length), 1, 2).reshape(rows, -1, laws * length)
        for each in map_runs(study, case, key, length, *cells, mesh=mesh)
    )
    # Without the control and with it: their levels, and the weighted rest in units of its largest.
    weights = ratios[:, :1]
    level = (values * weights).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)
    rest = (values - level) * weights
    size = jnp.abs(rest).max(-1, keepdims=True) + 1e-36
    spread = size[..., 0] * (rest / size).std(-1)
    # A control that was fitted to a rare mask adds noise to all the others. Under faint noise,
    # the rounding of waves would be as large as the penalty.
    usable = (faintness(case) == 1) | (not isinstance(control, controls.Waves | controls.Growth))
    helps = usable & (spread[:, 1] < spread[:, 0])
    level, rest, size = (
        jnp.where(helps[:, None], each[:, 1], each[:, 0]) for each in (level, rest / size, size)
    )

    pilot = _Pilot(jnp.nan_to_num(rest), ratios)
    shares = (1 - _EVEN_SHARE) * pilot.best_shares() + _EVEN_SHARE / laws
    if case.model.is_large:  # whose pilot is too short to be trusted with more than half
        steady = (jnp.arange(laws) == 0) | (jnp.arange(laws) > BROAD)
        shares = (shares + (steady.astype(shares.dtype) / (laws - BROAD))[None]) / 2
    deviation = size[:, 0] * jnp.sqrt(pilot.moment(shares))
    # An example that lacked a law would miss the same masks as the others that are like it.
    each = int(runs_each >= laws)
    need = jnp.maximum(deviation, jnp.minimum(plain.deviation / 2, 2 * deviation))
    runs = allocate_runs(need, runs_each, fewest=laws if each else 1)
    counts = _count_runs(shares, runs - each * (laws - 1)).at[:, 1:].add(each)
    levels = size * pilot.levels(counts.astype(rest.dtype) / runs[:, None].astype(rest.dtype))
    levels = CONTROL_STRENGTH * levels.at[:, :1].add(level)
    levels = jnp.where(jnp.isfinite(levels), levels, 0)
    return Plan(counts, tilts, _only_where(helps, control), levels, deviation)


def faintness(case: Case) -> Array:
    """How far a mask that drops nothing moves the units, over the least that survives rounding."""
    law = jax.lax.stop_gradient(case.by_unit)
    most = law.variance.max() / float(jnp.finfo(case.model.dtype).eps) ** 0.5
    # With Gaussian noise or alpha dropout's gain, no outcome leaves the units as they were.
    still = (law.drop == law.masks.drop).all() & (not any(site.gain for site in case.model.sites))
    return jnp.where((most > 0) & still, jnp.minimum(most, 1), 1)
