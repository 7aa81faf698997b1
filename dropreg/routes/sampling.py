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

from dropreg.core.blocks import ceil_div, even_split
from dropreg.core.checks import poison
from dropreg.core.devices import block_entries
from dropreg.core.estimate import Estimate, Tally, Tolerance, average_rounds
from dropreg.core.masks import as_threefry
from dropreg.core.numerics import safe_sqrt
from dropreg.models.linear import is_linear
from dropreg.routes import plans
from dropreg.routes.case import Case, Search
from dropreg.routes.controls import Growth, Waves, control_entries, loss_changes
from dropreg.routes.draws import MaskRuns, is_noisy, map_runs, take
from dropreg.routes.plans import Plan
from dropreg.routes.scout import Concern, must_search, surely_drawn
from dropreg.routes.tilts import count_laws, count_margins, find_tilts, num_candidates

_SAMPLES_IN_A_ROUND = 2048
# Runs are shared out within groups of examples, whose state fills this many blocks.
_BLOCKS_IN_A_GROUP = 16
# Or, in a large model, this many entries.
_LARGE_GROUP = 2**26
# With fewer samples, a network's pilot costs more than it saves.
_PILOT_NEEDS = 64
# Up to so many examples, the search is more thorough: no other example makes up for a miss.
_FEW_EXAMPLES, _NARROW = 32, 32
# A search cannot vouch for its error bar with fewer than this.
_SAMPLES_FOR_A_LAW = 8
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
    concern: Concern


class Effort(NamedTuple):
    """How hard to work, if rare masks must be searched for.

    Attributes:
        margins: The most tilts that follow a margin.
        passes: Through a network, to find each.
        pilot: The masks that a pilot draws under each law, or 0 for no pilot. It needs the loss.
        grouped: Whether each group of sites gets a broad tilt.
    """

    margins: int
    passes: int
    pilot: int = 0
    grouped: bool = True


def for_sampling(case: Case) -> Case:
    return case.replace(noise=tuple(law.for_sampling() for law in case.noise)).simplest()


def fewest_plain_masks(case: Case) -> Array:
    """How many it takes to show the noise at all, where keep is near 0 or 1."""
    law = jax.lax.stop_gradient(case.by_unit).masks
    # A unit that is rarely kept is then huge, and matters most if the next site's is kept too.
    kept = [
        jnp.where((keep < _RARE).any(), jnp.where(keep < _RARE, keep, 0).sum(), 1)
        for keep in case.model.by_site(law.keep)
    ]
    chance, most = jnp.minimum(jnp.stack(kept), 1).prod(), law.drop.max()
    chance *= jnp.where((most > 0) & (most < _RARE), jnp.minimum(law.drop.sum(), 1), 1)
    return jnp.where(chance < 1, _ENOUGH_EVENTS / chance, 0)


def _samples(
    statistic: Statistic, plan: Plan, runs: MaskRuns, owners: Array, laws: Array
) -> tuple[Array, Array, Array]:
    """Samples that are unbiased over an example's runs: of the statistic, its square, and 1."""
    case, model = runs.case, runs.case.model
    weights = jnp.ones((len(owners), 1), model.dtype)
    level: float | Array = 0
    if plan.tilts is None:
        noises = runs.plain()
    else:
        noises, ratios = runs.tilted(take(plan.tilts, owners), laws)
        counts = plan.counts[owners].astype(model.dtype)
        weights = counts.sum(1, keepdims=True) / (counts[..., None] * ratios).sum(1)
        if plan.levels is not None:
            level = (plan.levels[owners, :, None] * (ratios * weights[:, None] - 1)).sum(1)
    weights = weights.reshape(len(owners), *(1,) * len(statistic.shape), -1)
    if case.search == Search.FAINT:
        # Near a keep of 1, a mask that drops nothing moves the logits by less than their rounding
        # error. That change is linear, so it is measured further out and scaled back.
        ones = jnp.ones((len(owners), 1, model.units), model.dtype)
        whole = model.project(ones, noises) > case.by_unit.variance.sum() - 0.5
        shrink = jnp.where(whole, plans.faintness(case), 1)
        change = case.change(list(map(jnp.multiply, noises, model.split(ones / shrink.mT))))
        values = statistic.change(case, change) * shrink.reshape(weights.shape)
        change *= shrink.reshape(len(owners), *(1,) * len(model.logit_shape), -1)
    else:
        change = case.change(noises)
        values = statistic.change(case, change)
    squares = weights * values**2
    if plan.control is not None:
        # The controls have mean zero, so the gradient is unbiased without them.
        values -= take(plan.control, owners)(noises, jax.lax.stop_gradient(change))
    return values * weights - level, squares, weights


class _Group(NamedTuple):
    """Loaded examples with their plan and baseline."""

    case: Case
    plan: Plan
    offset: Array
    rounding: Array


def _draw(
    statistic: Statistic,
    group: _Group,
    key: Array,
    length: int,
    runs_each: int,
    mesh: Mesh | None,
    total: int | None,
) -> Tally:
    """One round, for each example, out of `total` masks in all."""
    case, plan = group.case, group.plan
    rows, spread = len(case), (slice(None), *(None,) * len(statistic.shape))
    # In this unit, squares stay in range.
    scale = jnp.ones(rows, case.model.dtype)
    if plan.deviation is not None:
        scale = jnp.where(jnp.isfinite(plan.deviation), plan.deviation + 1e-14, scale)
    cells = jnp.repeat(
        jnp.arange(plan.counts.size), plan.counts.ravel(), total_repeat_length=rows * runs_each
    )
    owners, laws = jnp.divmod(cells, plan.counts.shape[1])

    def block(runs: MaskRuns, owners: Array, laws: Array) -> tuple[Array, ...]:
        values, raw_squares, weights = _samples(statistic, plan, runs, owners, laws)
        chex.assert_shape(values, (len(owners), *statistic.shape, length))
        mean = values.mean(-1)
        squares = ((values - mean[..., None]) / scale[owners][spread][..., None]) ** 2
        return mean, raw_squares.mean(-1), weights.mean(-1), squares.sum(-1), squares.max(-1)

    *sums, peaks = map_runs(
        block, case, key, length, owners, laws, mesh=mesh, stage="sampling", total=total
    )
    by_example: dict[str, Any] = {"num_segments": rows, "indices_are_sorted": True}
    summed, square, mass, squares = (
        jax.ops.segment_sum(each, owners, **by_example) for each in sums
    )
    noisy, runs = is_noisy(case)[spread], plan.counts.sum(1).astype(summed.dtype)[spread]
    unit = noisy * scale[spread] / (runs * math.sqrt(length * (length - 1)))
    peak = unit * safe_sqrt(jax.ops.segment_max(peaks, owners, **by_example))
    variance = (square / mass - (summed / mass) ** 2) / (1 - 1 / (runs * length))
    # Where most units drop, even typical outputs are far from the clean ones, and a prediction
    # would take on all the noise in the weights' sum.
    normalised = (case.by_unit.keep.min() < 0.5) & (statistic.concern is Concern.OUTPUTS)
    mean = summed / jnp.where(normalised, mass, runs)
    return Tally(
        group.offset + noisy * mean,
        unit * safe_sqrt(squares),
        peak,
        noisy * group.rounding,
        noisy * variance,
    )


def _average(
    case: Case,
    key: Array,
    statistic: Statistic,
    effort: Effort,
    tolerance: Tolerance | None,
    how: Search,
    *,
    num_samples: int,
    mesh: Mesh | None,
) -> tuple[Estimate, Tally]:
    case, search = case.replace(search=how), how > Search.NONE
    model, entries = case.model, math.prod(statistic.shape)
    of_loss = statistic.concern is Concern.MEAN_LOSS
    (plan_key, key), margins = jax.random.split(key), count_margins(case, effort.margins, of_loss)
    laws = count_laws(case, margins, effort.grouped, of_loss) if search else 1

    surely = surely_drawn(case, num_samples, tolerance)
    in_a_round = min(surely, _SAMPLES_IN_A_ROUND)
    pilot_length = min(model.longest_run, max(num_samples // 4, model.shortest_run))
    longest = pilot_length if effort.pilot else 2 * model.longest_run
    if search:
        # Every law needs a run, and as many again are shared out unless that makes them too short.
        unshared = 0 if effort.pilot else min(in_a_round // laws, 20)
        longest = min(longest, max(in_a_round // (2 * laws), unshared, 4))
        longest -= longest % 16 if longest > 32 else 0  # whole vectors are much faster
    count, length = even_split(num_samples, longest)
    fitting = max(block_entries() // entries, laws)
    rounds, runs_each = even_split(count, min(ceil_div(in_a_round, length), fitting))
    held = model.held(length) + runs_each * entries + bool(effort.pilot) * control_entries(case)
    held += search * laws * (model.units + laws * effort.pilot)
    size = max(_BLOCKS_IN_A_GROUP * block_entries(), model.is_large * _LARGE_GROUP) // held

    def start(case: Case, key: Array) -> _Group:
        (offset, rounding), keys = case.map(statistic.baseline), jax.random.split(key)
        plan = Plan(jnp.full((len(case), 1), runs_each))
        if effort.pilot and model.is_large:
            plan = plans.calibrated_plan(case, keys[0], surely, runs_each, mesh)
        elif effort.pilot:
            plan = plans.controlled_plan(case, keys[0], pilot_length, runs_each, mesh)
        if search:
            tilts = find_tilts(case, margins, effort.passes, effort.grouped, of_loss)
            rounding *= plans.faintness(case)
            if effort.pilot:
                plan = plans.tilted_plan(case, plan, tilts, keys[1], effort.pilot, runs_each, mesh)
            else:
                plan = plans.even_plan(case, tilts, runs_each, surely)
        if isinstance(plan.control, Waves | Growth):
            rounding += _eps(case) * jnp.abs(plan.control.coefficients).sum((1, 2))
        return _Group(case, plan, offset, rounding)

    total = None if tolerance else len(case) * rounds * runs_each * length
    draw = partial(_draw, statistic, length=length, runs_each=runs_each, mesh=mesh, total=total)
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

    copies = len(case) if statistic.pooled else 1
    fewest: float | Array = (
        _SAMPLES_FOR_A_LAW * laws if search else fewest_plain_masks(case) / copies
    )
    lacks_tilts = statistic.concern is Concern.EVERY_OUTPUT and margins < num_candidates(
        case, False
    )
    if search and lacks_tilts:
        fewest = jnp.inf
    zero = jnp.zeros((len(case), *statistic.shape)[statistic.pooled :], model.dtype)
    return average_rounds(key, one_round, zero, rounds, runs_each * length, tolerance, fewest)


def sample(
    case: Case,
    key: Array,
    statistic: Statistic,
    effort: Effort,
    tolerance: Tolerance | None = None,
    *,
    num_samples: int,
    mesh: Mesh | None = None,
) -> tuple[Estimate, Tally]:
    """The mean of a statistic over masks, and the tally behind it."""
    arguments = for_sampling(case), as_threefry(key), statistic, effort, tolerance
    average = partial(_average, *arguments, num_samples=num_samples, mesh=mesh)
    if case.search is not None:
        return average(case.search)
    search = must_search(case, key, surely_drawn(case, num_samples, tolerance), statistic.concern)
    return jax.lax.cond(search > 0, partial(average, Search.FAINT), partial(average, Search.NONE))


def _eps(case: Case) -> float:
    return float(jnp.finfo(case.model.dtype).eps)


def loss_rounding(case: Case) -> Array:
    """The size of each example's error from rounding the loss and the logits."""
    case = jax.lax.stop_gradient(case)
    slopes = jax.grad(lambda z: case.losses(z).sum())(case.clean * (1 + _eps(case)))
    moved = jnp.where(case.weights[:, None] != 0, jnp.abs(slopes * case.clean), 0)
    moved = moved.reshape(len(case), -1).sum(1)
    return _eps(case) * (jnp.abs(case.losses(case.clean)) + moved)


def _loss_baseline(case: Case) -> tuple[Array, Array]:
    return jnp.zeros(len(case), case.model.dtype), loss_rounding(case)


def sample_penalty(
    case: Case,
    key: Array,
    tolerance: Tolerance | None = None,
    *,
    num_samples: int,
    variance_reduction: bool = True,
    mesh: Mesh | None = None,
) -> Estimate:
    effort = Effort(4, 1, 16) if is_linear(case.model) else Effort(8, 3, 8)
    if case.model.is_large:
        effort = Effort(1, 3, 16, grouped=False)
    elif len(case) <= _FEW_EXAMPLES:
        # Among few units, single masks matter, and a longer pilot finds them at little cost.
        effort = Effort(18, 4, 64 if case.model.width <= _NARROW and not case.is_head else 16)
    if not variance_reduction:
        case, effort = case.replace(search=Search.NONE), effort._replace(pilot=0)
    elif num_samples < _PILOT_NEEDS and not is_linear(case.model):
        effort = Effort(2, 2, grouped=False)
    loss = Statistic(loss_changes, _loss_baseline, (), True, Concern.MEAN_LOSS)
    estimate, _ = sample(case, key, loss, effort, tolerance, num_samples=num_samples, mesh=mesh)
    return estimate._replace(stderr=jax.lax.stop_gradient(estimate.stderr))
