"""Monte Carlo. Masks come in *runs* that belong to one example; see theory/monte-carlo.md."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from dropreg.core.blocks import even_split, map_rows
from dropreg.core.checks import is_traced, poison
from dropreg.core.devices import block_entries
from dropreg.core.estimate import (
    Estimate,
    Round,
    Tolerance,
    allocate_runs,
    average_rounds,
    mean_and_variance,
)
from dropreg.core.masks import as_threefry, mix_words, random_words
from dropreg.core.noise import Law
from dropreg.models.graph import Site
from dropreg.models.sites import given_noises
from dropreg.routes import controls
from dropreg.routes.case import Case
from dropreg.routes.controls import Control, Waves, loss_changes

# From some examples and the change in their logits to (examples, ..., samples).
Statistic = Callable[[Case, Array], Array]

_SAMPLES_IN_A_ROUND = 2048
# Runs are shared out within groups of examples, whose state fills this many blocks.
_BLOCKS_IN_A_GROUP = 16
# With fewer samples, a network's pilot costs more than it saves.
_PILOT_NEEDS = 64
# An outcome this unlikely must be expected this often, or an error bar would not know of it.
_RARE, _ENOUGH_EVENTS = 0.01, 50


@jax.custom_jvp
def _without_gradient(keep: Array) -> Array:
    return keep


@_without_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "a gradient in keep through sampled masks would be wrong; "
        "differentiate penalty.exact, penalty.gaussian or penalty.taylor"
    )


def _for_sampling(case: Case) -> Case:
    return case.replace(noise=jax.tree.map(_without_gradient, case.noise)).simplest()


def _is_seen(case: Case, draws: int) -> Array:
    """Whether so many masks would show the noise."""
    law = jax.lax.stop_gradient(case.by_unit)
    # A unit that is rarely kept is then huge, and matters most if the next site's is kept too.
    kept = [
        jnp.where((keep < _RARE).any(), jnp.where(keep < _RARE, keep, 0).sum(), 1)
        for keep in case.model.by_site(law.keep)
    ]
    chance, most = jnp.minimum(jnp.stack(kept), 1).prod(), law.drop.max()
    chance *= jnp.where((most > 0) & (most < _RARE), jnp.minimum(law.drop.sum(), 1), 1)
    return (chance >= 1) | (chance * float(draws) >= _ENOUGH_EVENTS) | law.normal


def why_sampling_fails(case: Case) -> str:
    """What `_is_seen` may object to, or nothing."""
    laws = [law for law in case.noise if not law.normal and not is_traced(law.keep)]
    if not any(law.keep.min() < _RARE or 0 < law.drop.max() < _RARE for law in laws):
        return ""
    return (
        "keep is so near 0 or 1 that the rarer outcome would hardly be drawn, and the error bar "
        "would be wrong; raise num_samples (without rtol or atol), or use penalty.exact"
    )


def _noisy(case: Case) -> Array:
    """1 for each example, or 0 if it has no noise: it adds exactly nothing, not rounding error."""
    varies = case.unit_cumulant(2) if case.is_head else case.by_unit.drop[None]
    return jnp.broadcast_to((varies != 0).any(1), (len(case),)).astype(case.clean.dtype)


@dataclasses.dataclass(frozen=True)
class _Runs:
    """Draws runs of this length."""

    length: int
    mesh: Mesh | None

    def source(self, case: Case, key: Array) -> Callable[[Array | int, int], list[Array]]:
        """A function from a number, and a count of runs, to their ξ − 1 by site."""
        model, (bank_key, shift_key) = case.model, jax.random.split(key)
        bank = model.split(random_words(bank_key, (1, self.length, model.units)))

        def laid_out(site: Site, law: Law) -> Law:
            if not law.keep.ndim:
                return law
            return law.map(lambda part: model.lay_out(site, part.reshape(1, 1, -1)))

        laws = list(map(laid_out, model.sites, case.noise))

        def noises(number: Array | int, runs: int) -> list[Array]:
            own_key = jax.random.fold_in(shift_key, number)
            shifts = model.split(random_words(own_key, (runs, 1, model.units)))
            return [
                law.draw(mix_words(*words)) for law, *words in zip(laws, bank, shifts, strict=True)
            ]

        return noises

    def map(
        self,
        function: Callable[..., Any],
        case: Case,
        key: Array,
        owners: Array,
        extra: Any,
        cost: int = 1,
    ) -> Any:
        """`function(examples, noises, their rows of extra)` for one run of each of `owners`."""
        noises = self.source(case, key)

        def block(place: Array, owners: Array) -> Any:
            own = jax.tree.map(lambda leaf: leaf[owners], extra)
            return function(case.take(owners), noises(place[0], len(place)), own)

        size = block_entries() // (cost * self.length * case.model.width)
        return map_rows(block, jnp.arange(len(owners)), owners, size=size, mesh=self.mesh)


def _pilot(runs: _Runs, case: Case, key: Array) -> tuple[Control, Array]:
    """A control, and the deviation that it leaves in each example, from masks used for no more."""
    case = jax.lax.stop_gradient(case)

    def study(case: Case, noises: list[Array], waves: Waves | None) -> tuple[Control, Array, Array]:
        control: Control
        if case.is_head:
            change = case.change(noises)
            control = waves or controls.fit_quadratic(case, change)
        else:
            control, change = controls.fit_ridge(case, noises)
        changes = loss_changes(case, change)
        return control, changes.std(-1), (changes - control(noises, change)).std(-1)

    waves = controls.fit_waves(case) if case.is_head and case.separable else None
    control, plain, left = runs.map(
        study, case, key, jnp.arange(len(case)), waves, 2 - case.is_head
    )
    # A control that plainly adds noise, as on a loss that grows exponentially, is switched off.
    helps = left <= 2 * jnp.maximum(plain, plain.mean()) if case.is_head else left < plain
    control = jax.tree.map(lambda leaf: jnp.where(helps, leaf.T, 0).T, control)
    return control, jnp.where(helps, left, plain)


class _Group(NamedTuple):
    """Loaded examples, with their controls, each one's count of runs, and each run's example."""

    case: Case
    control: Control | None
    counts: Array
    owners: Array
    offset: Array
    rounding: Array


def sample(
    case: Case,
    key: Array,
    statistic: Statistic,
    baseline: Callable[[Case], tuple[Array, Array]],
    tolerance: Tolerance | None = None,
    *,
    shape: tuple[int, ...],
    num_samples: int,
    pooled: bool,
    piloted: bool = False,
    mesh: Mesh | None = None,
) -> Estimate:
    """The mean of a statistic of this `shape` over masks, for each example or `pooled` over them.

    The statistic is measured from each example's `baseline`, which also gives the size of its
    rounding error. If `piloted`, the statistic is the change in the loss, and a pilot run fits its
    control and shares out the runs.
    """
    case, (pilot_key, key) = _for_sampling(case), jax.random.split(as_threefry(key))
    model = case.model
    longest = 2 * model.longest_run
    if piloted:
        longest = min(model.longest_run, max(num_samples // 4, model.shortest_run))
    count, length = even_split(num_samples, longest)
    runs = _Runs(length, mesh)

    zero = jnp.zeros(shape, model.dtype)
    most = min(
        _SAMPLES_IN_A_ROUND // (1 if tolerance is None else 2) // length,
        block_entries() // zero.size,
    )
    rounds, runs_each = even_split(count, most)
    held = model.held(length) + runs_each * zero.size + piloted * controls.control_entries(case)
    size = _BLOCKS_IN_A_GROUP * block_entries() // held

    def start(case: Case, key: Array) -> _Group:
        (offset, errors), rows = baseline(case), len(case)
        if not piloted:
            owners = jnp.arange(rows * runs_each) // runs_each
            return _Group(case, None, jnp.full(rows, runs_each), owners, offset, errors)
        pilot = _Runs(max(length, model.shortest_run), mesh)
        control, deviation = _pilot(pilot, case, key)
        if isinstance(control, Waves):
            errors += _eps(case) * jnp.abs(control.coefficients).sum((1, 2))
        return _Group(case, control, *allocate_runs(deviation, runs_each), offset, errors)

    def one_block(case: Case, noises: list[Array], control: Control | None) -> tuple[Array, Array]:
        change = case.change(noises)
        values = statistic(case, change)
        chex.assert_shape(values, (len(case), *zero.shape, length))
        if control is not None:
            # The control has mean zero, so the gradient is unbiased without it.
            values -= control(noises, jax.lax.stop_gradient(change))
        return mean_and_variance(values)

    def draw(group: _Group, key: Array) -> Round:
        means, variances = (
            jax.ops.segment_sum(each, group.owners, len(group.case), indices_are_sorted=True)
            for each in runs.map(one_block, group.case, key, group.owners, group.control)
        )
        noisy = _noisy(group.case).reshape(-1, *(1,) * zero.ndim)
        share = noisy / group.counts.astype(noisy.dtype).reshape(noisy.shape)
        return Round(
            group.offset + share * means, share**2 * variances, (noisy * group.rounding) ** 2
        )

    # If one group holds all examples, its pilot serves every round.
    whole = start(case.load(length), pilot_key) if len(case) <= size else None

    def one_round(key: Array) -> Round:
        def anew(case: Case, place: Array) -> Round:
            first, second = jax.random.split(jax.random.fold_in(key, place[0]))
            return draw(start(case, first), second)

        if whole is None:
            found = case.map(anew, jnp.arange(len(case)), size=size, run_length=length)
        else:
            found = poison(draw(whole, key), jnp.isfinite(whole.case.weights).all())
        if not pooled:
            return found
        return Round(found.mean.mean(0), *(part.mean(0) / len(case) for part in found[1:]))

    zeros = zero if pooled else jnp.zeros((len(case), *zero.shape), zero.dtype)
    estimate = average_rounds(key, one_round, zeros, rounds, runs_each * length, tolerance)
    # A tolerance may stop after one round.
    draws = runs_each * length * (rounds if tolerance is None else 1) * (len(case) if pooled else 1)
    return poison(estimate, _is_seen(case, draws))


def _eps(case: Case) -> float:
    return float(jnp.finfo(case.model.dtype).eps)


def _loss_rounding(case: Case, examples: int) -> Array:
    """The size of each example's error from rounding the loss and the logits, among so many."""
    case = jax.lax.stop_gradient(case)
    typical = case.clean + jnp.sqrt(case.cumulant(2)) if case.is_head else case.clean
    slopes = jax.grad(lambda z: case.losses(z).sum())(typical * (1 + _eps(case)))
    errors = jnp.abs(case.losses(case.clean)) + jnp.abs(slopes * typical).reshape(
        len(case), -1
    ).sum(1)
    if case.objective.activation == "softmax":
        # Probabilities near 1 all round the same way, so that error does not average out.
        errors += math.sqrt(examples)
    return _eps(case) * errors


def sample_penalty(
    case: Case,
    key: Array,
    tolerance: Tolerance | None = None,
    *,
    num_samples: int,
    variance_reduction: bool = True,
    mesh: Mesh | None = None,
) -> Estimate:
    case = case.simplest()
    piloted = variance_reduction and (case.is_head or num_samples >= _PILOT_NEEDS)
    estimate = sample(
        case,
        key,
        loss_changes,
        lambda own: (jnp.zeros(len(own), own.clean.dtype), _loss_rounding(own, len(case))),
        tolerance,
        shape=(),
        num_samples=num_samples,
        pooled=True,
        piloted=piloted,
        mesh=mesh,
    )
    return estimate._replace(stderr=jax.lax.stop_gradient(estimate.stderr))


def _over_batch(
    case: Case, noises: Callable[[Array], list[Array]], length: int, mesh: Mesh | None
) -> tuple[Array, Array]:
    """The change in the mean loss under each of `length` masks, and its squared rounding error."""

    def block(own: Case, rows: Array) -> tuple[Array, Array]:
        noisy = _noisy(own)
        changes = noisy[:, None] * loss_changes(own, own.change(noises(rows)))
        return changes, noisy * _loss_rounding(own, len(case))

    size = block_entries() // (length * case.model.width)
    changes, errors = case.map(block, jnp.arange(len(case)), size=size, mesh=mesh)
    return changes.mean(0), (errors**2).mean() / len(case)


def sample_shared(
    case: Case,
    key: Array,
    tolerance: Tolerance | None = None,
    *,
    num_samples: int,
    mesh: Mesh | None = None,
) -> Estimate:
    """Each mask serves all examples, so the error comes from the variance of their mean loss."""
    case = _for_sampling(case)
    rounds, length = even_split(num_samples, case.model.longest_run)

    def one_round(key: Array) -> Round:
        noises = _Runs(length, None).source(case, key)(0, 1)
        changes, rounding = _over_batch(case, lambda _: noises, length, mesh)
        mean, variance = mean_and_variance(changes)
        seen = _is_seen(case, length * (rounds if tolerance is None else 1))
        return poison(Round(mean, jax.lax.stop_gradient(variance), rounding), seen)

    zero = jnp.zeros((), case.model.dtype)
    return average_rounds(as_threefry(key), one_round, zero, rounds, length, tolerance)


def average_given(case: Case, masks: dict[int, Array]) -> Estimate:
    """The mean over a leading axis of given masks, taken as independent."""
    case = _for_sampling(case)
    model = case.model

    def under(masks: dict[int, Array]) -> tuple[Array, Array]:
        return _over_batch(
            case,
            lambda rows: model.split(given_noises(model.sites, case.noise, masks, rows)),
            1,
            None,
        )

    changes, rounding = jax.lax.map(under, masks)
    mean, variance = mean_and_variance(changes[:, 0])
    stderr = jnp.sqrt(jax.lax.stop_gradient(variance) + rounding[0])
    return Estimate(mean, stderr, jnp.array(len(changes)), jnp.array(True))
