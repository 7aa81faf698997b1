"""Masks that are not drawn for one example: those that all share, and those that a user gives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from dropreg.core.blocks import even_split
from dropreg.core.devices import block_entries
from dropreg.core.estimate import Estimate, Tally, Tolerance, average_rounds
from dropreg.core.masks import as_threefry
from dropreg.models.sites import given_noises
from dropreg.routes.case import Case
from dropreg.routes.controls import loss_changes
from dropreg.routes.draws import is_noisy, mask_run_source
from dropreg.routes.sampling import fewest_plain_masks, for_sampling, loss_rounding


def _over_batch(
    case: Case, noises: Callable[[Array], list[Array]], length: int, mesh: Mesh | None
) -> tuple[Array, Array]:
    """The change in the mean loss under each of `length` masks, and its rounding error."""

    def block(case: Case, rows: Array) -> tuple[Array, Array]:
        noisy = is_noisy(case)
        changes = loss_changes(case, case.change(noises(rows)))
        return noisy[:, None] * changes, noisy * loss_rounding(case)

    size = block_entries() // (length * case.model.width)
    changes, errors = case.map(block, jnp.arange(len(case)), size=size, mesh=mesh)
    return changes.mean(0), jnp.linalg.norm(errors) / len(case)


def _tally(changes: Array, rounding: Array) -> Tally:
    return Tally.of(changes)._replace(rounding=rounding)


def sample_shared(
    case: Case,
    key: Array,
    tolerance: Tolerance | None = None,
    *,
    num_samples: int,
    mesh: Mesh | None = None,
) -> Estimate:
    """Each mask serves all examples, so the error comes from the variance of their mean loss."""
    case = for_sampling(case)
    rounds, length = even_split(num_samples, case.model.longest_run)

    def one_round(key: Array) -> Tally:
        noises = mask_run_source(case, key, length)(case, 0, 1).plain()
        return _tally(*_over_batch(case, lambda _: noises, length, mesh))

    zero = jnp.zeros((), case.model.dtype)
    fewest = fewest_plain_masks(case)
    return average_rounds(as_threefry(key), one_round, zero, rounds, length, tolerance, fewest)[0]


def average_given(case: Case, masks: dict[int, Array]) -> Estimate:
    """The mean over a leading axis of given masks, taken as independent."""
    case = for_sampling(case)
    model = case.model

    def under(masks: dict[int, Array]) -> tuple[Array, Array]:
        def noises(rows: Array) -> list[Array]:
            return model.split(given_noises(model.sites, case.noise, masks, rows))

        return _over_batch(case, noises, 1, None)

    changes, rounding = jax.lax.map(under, masks)
    tally = _tally(changes[:, 0], rounding[0])
    stderr = jnp.hypot(tally.error, tally.rounding)
    return Estimate(tally.mean, stderr, jnp.array(len(changes)), tally.vouched)
