"""A few plain masks, which are not averaged, tell whether rare ones must be searched for."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.checks import is_traced
from dropreg.core.estimate import Tolerance
from dropreg.core.masks import as_threefry
from dropreg.routes.case import Case, Search
from dropreg.routes.controls import loss_changes
from dropreg.routes.draws import MaskRuns, is_noisy, map_runs
from dropreg.routes.entry import call_route
from dropreg.routes.plans import faintness, has_unseen_outcomes
from dropreg.routes.tilts import num_candidates

_LENGTH, _PIECE, _MOST_ROWS = 32, 4, 256
# Tails are heavy where one mask of a run carries more of its variance than this.
_HEAVY = 0.45
# A loss that varies less is a confident one, beside which one flipped prediction is large.
_CALM = 0.02
# With this many times the scout's masks, whatever it saw at all will be drawn often.
_AMPLE = 128
_FIRST_ROUND, _SHORTEST_ROUND = 1024, 32
# Some seconds on a CPU.
_WORK_IN_A_ROUND = 2**40


class Concern(enum.Enum):
    """What must come out right."""

    MEAN_LOSS = enum.auto()
    # Those that vary most, as in a mean over examples.
    OUTPUTS = enum.auto()
    EVERY_OUTPUT = enum.auto()


def surely_drawn(case: Case, num_samples: int, tolerance: Tolerance | None) -> int:
    """A tolerance may stop the sampling after its first round."""
    if tolerance is None:
        return num_samples
    first = _FIRST_ROUND
    if case.model.is_large:
        # A search must be worth its pilot.
        fewest = _SHORTEST_ROUND * (4 if case.search else 1)
        first = min(first, max(_WORK_IN_A_ROUND // (case.model.work * len(case)), fewest))
    return min(num_samples, first)


def must_search(case: Case, key: Array, num_samples: int, concern: Concern) -> Array:
    """A `Search`, from a sixteenth as many masks as will be drawn, or fewer."""
    case, total, of_loss = jax.lax.stop_gradient(case), len(case), concern is Concern.MEAN_LOSS
    count = min(max(total * num_samples // (16 * _LENGTH), 1), _MOST_ROWS)
    rows = np.linspace(0, total - 1, min(count, total, max(case.model.rows_at_once, 1))).astype(int)
    case = case.take(rows).simplest().load()

    def values(runs: MaskRuns, _: Array) -> Array:
        own, change = runs.case, runs.case.change(runs.plain())
        return loss_changes(own, change) if of_loss else own.outputs(own.clean[..., None] + change)

    def moments(values: Array) -> tuple[Array, Array, Array]:
        squares = (values - values.mean(-1, keepdims=True)) ** 2
        return squares.sum(-1), squares.max(-1), (squares**2).sum(-1)

    owners, masks = jnp.arange(count) % len(rows), count * _LENGTH
    key = jax.random.fold_in(as_threefry(key), 2)
    if of_loss and case.model.is_large:  # whose runs must be short to fit in memory
        owners = jnp.repeat(owners, _LENGTH // _PIECE)
        pieces = map_runs(values, case, key, _PIECE, owners, stage="scouting")
        second, peak, fourth = moments(pieces.reshape(count, _LENGTH))
    else:
        second, peak, fourth = map_runs(
            lambda *run: moments(values(*run)), case, key, _LENGTH, owners
        )
    # How many masks carry the variance; NaN if its square underflows.
    carriers = second.sum() ** 2 / fourth.sum()
    if of_loss and total * num_samples >= _AMPLE * masks:
        needed = ~(carriers > 4)
    else:
        needed = ~(carriers > min(30, masks / 16)) | (peak.sum() > _HEAVY * second.sum())
    if of_loss:
        # In a mean over many tokens, one flipped prediction is small too.
        flip = case.weights.reshape(len(case), -1).max(1).mean() if case.model.is_large else 1
        needed |= second.sum() < masks * (_CALM * flip) ** 2
    elif concern is Concern.EVERY_OUTPUT:
        # One confident example is enough, and it may be among those that were not tried.
        unseen = len(rows) < total and num_candidates(case, of_loss) > 0
        needed |= unseen | (peak >= 0.6 * second).any()
    needed &= is_noisy(case).any()
    needed |= has_unseen_outcomes(case, num_samples * (total if of_loss else 1))
    return jnp.where(faintness(case) < 1, Search.FAINT, needed.astype(int))


_must_search = jax.jit(must_search, static_argnums=(2, 3))


def call_sampled[Result](
    route: Callable[..., Result],
    case: Case,
    key: Array,
    *tolerance: Tolerance | None,
    concern: Concern,
    num_samples: int,
    **static: Any,
) -> Result:
    """Like `call_route`. If the scout can answer first, only one sampler is compiled."""
    if not any(map(is_traced, jax.tree.leaves((case, key)))):
        fewest = surely_drawn(case, num_samples, next(iter(tolerance), None))
        search = _must_search(case, key, fewest, concern)
        case = case if is_traced(search) else case.replace(search=Search(int(search)))
    return call_route(route, case, key, *tolerance, num_samples=num_samples, **static)
