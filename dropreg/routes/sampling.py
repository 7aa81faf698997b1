"""The one sampler: the mean of a statistic over masks. See theory/monte-carlo.md."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from dropreg.core.blocks import even_split
from dropreg.core.checks import poison
from dropreg.core.devices import block_entries
from dropreg.core.estimate import Estimate, Tally, Tolerance, average_rounds
from dropreg.core.masks import as_threefry
from dropreg.routes import plans
from dropreg.routes.case import Case
from dropreg.routes.controls import Waves, control_entries, loss_changes
from dropreg.routes.draws import Runs, map_runs, take
from dropreg.routes.plans import Plan
from dropreg.routes.tilts import BROAD, count_margins, find_tilts

_SAMPLES_IN_A_ROUND = 2048
# Runs are shared out within groups of examples, whose state fills this many blocks.
_BLOCKS_IN_A_GROUP = 32
# With fewer samples, a network's pilot costs more than it saves.
_PILOT_NEEDS = 64
# Among more examples than this, some example's masks show what another's miss.
_FEW_EXAMPLES = 32
# An outcome this unlikely must be expected this often, or an error bar would not know of it.
_RARE, _ENOUGH_EVENTS = 0.01, 50


class Statistic(NamedTuple):
    """What is averaged over masks.

    Attributes:
        change: From some examples and the change in their logits to (examples, *shape, samples).
            It is 0 where the logits do not change.
        baseline: What each example's change is measured from, and the size of its rounding error.
        pooled: Whether to average over the examples too.
    """

    change: Callable[[Case, Array], Array]
    baseline: Callable[[Case], tuple[Array, Array]]
    shape: tuple[int, ...]
    pooled: bool


class Effort(NamedTuple):
    """How hard to look for rare masks.

    Attributes:
        margins: The most margins that get a tilt. With none, all masks are plain.
        passes: Through a network, to find each tilt.
        pilot: The masks that a pilot draws under each tilt, or 0 for no pilot. It needs the loss.
    """

    margins: int
    passes: int
    pilot: int = 0


PLAIN, QUICK, THOROUGH = Effort(0, 0), Effort(3, 2), Effort(18, 4)


@jax.custom_jvp
def _without_gradient(keep: Array) -> Array:
    return keep


@_without_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "a gradient in keep through sampled masks would be wrong; "
        "differentiate penalty.exact, penalty.gaussian or penalty.taylor"
    )


def for_sampling(case: Case) -> Case:
    return case.replace(noise=jax.tree.map(_without_gradient, case.noise)).simplest()


def is_noisy(case: Case) -> Array:
    """1 for each example, or 0 if it has no noise: it adds exactly nothing, not rounding error."""
    varies = case.unit_cumulant(2) if case.is_head else case.by_unit.drop[None]
    return jnp.broadcast_to((varies != 0).any(1), (len(case),)).astype(case.clean.dtype)


def fewest_plain_masks(case: Case) -> Array:
    """That it takes to show the noise at all, where keep is near 0 or 1."""
    law = jax.lax.stop_gradient(case.by_unit)
    # A unit that is rarely kept is then huge, and matters most if the next site's is kept too.
    kept = [
        jnp.where((keep < _RARE).any(), jnp.where(keep < _RARE, keep, 0).sum(), 1)
        for keep in case.model.by_site(law.keep)
    ]
    chance, most = jnp.minimum(jnp.stack(kept), 1).prod(), law.drop.max()
    chance *= jnp.where((most > 0) & (most < _RARE), jnp.minimum(law.drop.sum(), 1), 1)
    return jnp.where((chance < 1) & (not law.normal), _ENOUGH_EVENTS / chance, 0)


def _weighted_values(
    statistic: Statistic, plan: Plan, runs: Runs, owners: Array, laws: Array
) -> Array:
    """Samples whose mean over an example's runs is unbiased, (runs, *shape, samples)."""
    case, counts = runs.case, plan.counts[owners]
    if plan.tilts is None:
        return statistic.change(case, case.change(runs.plain()))
    ones = jnp.ones((len(owners), runs.length), case.model.dtype)
    levels = 0 * ones[:, :1] if plan.levels is None else plan.levels[owners]

    def plain() -> tuple[list[Array], Array, Array, Array]:
        return runs.plain(), ones, 0 * ones, ones

    def tilted() -> tuple[list[Array], Array, Array, Array]:
        noises, ratios = runs.tilted(take(plan.tilts, owners), laws)
        shares = counts.astype(ones.dtype) / counts.sum(1, keepdims=True).astype(ones.dtype)
        weights = 1 / (shares[..., None] * ratios).sum(1)
        level = (levels[..., None] * (ratios * weights[:, None] - 1)).sum(1)
        return noises, weights, level, ones

    def faint() -> tuple[list[Array], Array, Array, Array]:
        # The change under a mask that drops nothing would be lost in rounding. It is linear, so it
        # is measured further out and scaled back.
        noises, weights, level, _ = tilted()
        whole = case.model.project(
            jnp.ones((1, 1, case.model.units), ones.dtype),
            [jnp.minimum(each, 0) for each in noises],
        )
        shrink = jnp.where(whole[:, 0] == 0, plans.faintness(case), 1)
        stretch = case.model.split(
            jnp.broadcast_to(1 / shrink[..., None], (*ones.shape, case.model.units))
        )
        return list(map(jnp.multiply, noises, stretch)), weights, level, shrink

    kind = jnp.where(plans.is_faint(case), 2, counts[:, 1:].any().astype(int))
    noises, weights, level, shrink = jax.lax.stop_gradient(
        jax.lax.switch(kind, [plain, tilted, faint])
    )
    change = case.change(noises)
    values = statistic.change(case, change)
    if plan.control is not None:
        # The controls have mean zero, so the gradient is unbiased without them.
        values -= take(plan.control, owners)(noises, jax.lax.stop_gradient(change))
    spread = (slice(None), *(None,) * len(statistic.shape))
    return values * (weights * shrink)[spread] - level[spread]


class _Group(NamedTuple):
    """Loaded examples with their plan and baseline."""

    case: Case
    plan: Plan
    offset: Array
    rounding: Array


def _draw(
    statistic: Statistic, group: _Group, key: Array, length: int, runs_each: int, mesh: Mesh | None
) -> Tally:
    """One round, for each example."""
    case, plan = group.case, group.plan
    rows, spread = len(case), (slice(None), *(None,) * len(statistic.shape))
    scale = jnp.ones(rows, case.model.dtype) if plan.scale is None else plan.scale
    cells = jnp.repeat(
        jnp.arange(plan.counts.size), plan.counts.ravel(), total_repeat_length=rows * runs_each
    )
    owners, laws = jnp.divmod(cells, plan.counts.shape[1])

    def block(runs: Runs, owners: Array, laws: Array) -> tuple[Array, ...]:
        values = _weighted_values(statistic, plan, runs, owners, laws)
        chex.assert_shape(values, (len(owners), *statistic.shape, length))
        mean = values.mean(-1)
        squares = ((values - mean[..., None]) / scale[owners][spread][..., None]) ** 2
        return mean, squares.sum(-1), squares.max(-1)

    means, squares, peaks = map_runs(block, case, key, length, owners, laws, mesh=mesh)
    by_example: dict[str, Any] = {
        "segment_ids": owners,
        "num_segments": rows,
        "indices_are_sorted": True,
    }
    noisy = is_noisy(case)
    share = (noisy / plan.counts.sum(1).astype(noisy.dtype))[spread]
    unit = share * scale[spread] / math.sqrt(length * (length - 1))
    return Tally.of(
        group.offset + share * jax.ops.segment_sum(means, **by_example),
        unit,
        jax.ops.segment_sum(squares, **by_example),
        jax.ops.segment_max(peaks, **by_example),
        noisy[spread] * group.rounding,
    )


def sample(
    case: Case,
    key: Array,
    statistic: Statistic,
    effort: Effort,
    tolerance: Tolerance | None = None,
    *,
    num_samples: int,
    of_loss: bool = False,
    mesh: Mesh | None = None,
) -> Estimate:
    """The mean of a statistic over masks, with its standard error."""
    case, (plan_key, key) = for_sampling(case), jax.random.split(as_threefry(key))
    model, entries = case.model, math.prod(statistic.shape)
    margins = count_margins(case, effort.margins, of_loss)
    laws = 1 + BROAD + margins if effort.margins else 1

    # Every law needs a run, unless a pilot moves runs to the examples that need them.
    in_a_round = min(num_samples, _SAMPLES_IN_A_ROUND // (1 if tolerance is None else 2))
    fewest_runs = 1 if laws == 1 else 4 if effort.pilot and len(case) > _FEW_EXAMPLES else 2 * laws
    longest = model.longest_run * (2 if laws == 1 else 1)
    count, length = even_split(num_samples, min(longest, max(in_a_round // fewest_runs, 8)))
    rounds, runs_each = even_split(
        count, min(in_a_round // length + 1, max(block_entries() // entries, laws))
    )
    held = model.held(length) + runs_each * entries + laws * model.units
    size = (
        _BLOCKS_IN_A_GROUP
        * block_entries()
        // (held + bool(effort.pilot) * (control_entries(case) + 256 * laws))
    )

    def start(case: Case, key: Array) -> _Group:
        offset, rounding = statistic.baseline(case)
        if laws == 1:
            return _Group(case, Plan(jnp.full((len(case), 1), runs_each)), offset, rounding)
        tilts = find_tilts(case, margins, effort.passes, of_loss)
        if not effort.pilot:
            plan = plans.even_plan(case, tilts, runs_each, num_samples)
        else:
            lengths = (
                min(model.longest_run, max(num_samples // 4, model.shortest_run)),
                effort.pilot,
            )
            thorough = effort.margins == THOROUGH.margins
            plan = plans.piloted_plan(
                case, tilts, key, lengths=lengths, runs_each=runs_each, thorough=thorough, mesh=mesh
            )
        if isinstance(plan.control, Waves):
            rounding += _eps(case) * jnp.abs(plan.control.coefficients).sum((1, 2))
        return _Group(case, plan, offset, rounding * plans.faintness(case))

    draw = partial(_draw, statistic, length=length, runs_each=runs_each, mesh=mesh)
    # If one group holds all examples, its plan serves every round.
    whole = start(case.load(length), plan_key) if len(case) <= size else None

    def one_round(key: Array) -> Tally:
        def anew(case: Case, place: Array) -> Tally:
            first, second = jax.random.split(jax.random.fold_in(key, place[0]))
            return draw(start(case, first), second)

        if whole is None:
            found = case.map(anew, jnp.arange(len(case)), size=size, run_length=length)
        else:
            found = poison(draw(whole, key), jnp.isfinite(whole.case.weights).all())
        return found.pooled() if statistic.pooled else found

    zero = jnp.zeros(
        statistic.shape if statistic.pooled else (len(case), *statistic.shape), model.dtype
    )
    tilting = min(laws, runs_each) > BROAD
    fewest = 0 if tilting else fewest_plain_masks(case) / (len(case) if statistic.pooled else 1)
    return average_rounds(key, one_round, zero, rounds, runs_each * length, tolerance, fewest)


def _eps(case: Case) -> float:
    return float(jnp.finfo(case.model.dtype).eps)


def loss_rounding(case: Case) -> Array:
    """The size of each example's error from rounding the loss and the logits."""
    case = jax.lax.stop_gradient(case)
    slopes = jax.grad(lambda z: case.losses(z).sum())(case.clean * (1 + _eps(case)))
    moved = jnp.where(case.weights[:, None] != 0, jnp.abs(slopes * case.clean), 0)
    moved = moved.reshape(len(case), -1).sum(1)
    return _eps(case) * (jnp.abs(case.losses(case.clean)) + moved)


_LOSS = Statistic(loss_changes, lambda case: (0 * is_noisy(case), loss_rounding(case)), (), True)


def sample_penalty(
    case: Case,
    key: Array,
    tolerance: Tolerance | None = None,
    *,
    num_samples: int,
    variance_reduction: bool = True,
    mesh: Mesh | None = None,
) -> Estimate:
    case, few = case.simplest(), len(case) <= _FEW_EXAMPLES
    effort = PLAIN if not variance_reduction else THOROUGH if few else QUICK
    if variance_reduction and (case.is_head or num_samples >= _PILOT_NEEDS):
        effort = effort._replace(pilot=16 if few or case.is_head else 8)
    options: dict[str, Any] = {"num_samples": num_samples, "of_loss": True, "mesh": mesh}
    estimate = sample(case, key, _LOSS, effort, tolerance, **options)
    return estimate._replace(stderr=jax.lax.stop_gradient(estimate.stderr))
