"""Laws under which the rare masks that carry a confident example's penalty are common.

A tilt θ weighs each mask by exp(θ·(ξ − 1)). The method is derived in theory/monte-carlo.md.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.activations import lower_tail
from dropreg.core.devices import block_entries
from dropreg.core.noise import Law
from dropreg.routes.case import Case

# The broad tilts raise the count of dropped units by so many of its deviations.
_BROADENINGS = (1.0, 4.0)
BROAD = len(_BROADENINGS)
# No unit's log-odds move by more, so that their exponentials stay finite.
_LARGEST_STEP = 40.0
# A tilt of less divergence than this, in nats, finds nothing that plain masks would not.
_MILD = 1.0
_MOST_ENTRIES = 2**24
_MOST_GROUPS = 4
_LARGEST_ODDS = 3.0
# A large network's margins have heavier tails than their gradients show, so each tilt has copies
# that move its margin by at least so many deviations.
_RUNGS = (2.0, 3.0)


class Tilts(NamedTuple):
    """For each example, the broad tilts and then one for each margin.

    Attributes:
        theta: (n, tilts, units).
        log_norm: log E exp(θ·(ξ − 1)), (n, tilts).
        strong: For those along margins, whether they reach what plain masks hardly would.
    """

    theta: Array
    log_norm: Array
    strong: Array


def _compares_outputs(case: Case, of_loss: bool) -> bool:
    """Whether a class wins by beating the others. A function of the user's may be a softmax."""
    objective = case.objective
    unknown = callable(objective.activation) or (
        of_loss and objective.activation == "identity" and not objective.built_in
    )
    return objective.activation == "softmax" or (unknown and case.model.logit_shape[0] > 1)


def num_candidates(case: Case, of_loss: bool) -> int:
    objective, model = case.objective, case.model
    regresses = objective.activation == "identity" and (objective.built_in or not of_loss)
    if regresses or not model.has_gradient:
        return 0
    positions = math.prod(model.logit_shape[1:])
    return model.num_logits - _compares_outputs(case, of_loss) * positions


def num_groups(case: Case) -> int:
    """Of neighbouring sites, which also get tilts of their own."""
    sites = len(case.model.named_sites)
    return 0 if sites == 1 else min(sites, _MOST_GROUPS)


def count_margins(case: Case, most: int, of_loss: bool) -> int:
    """How many tilts follow a margin."""
    fitting = max(_MOST_ENTRIES // max(case.model.units, case.model.num_logits) - BROAD, 1)
    return min(num_candidates(case, of_loss) * (1 + num_groups(case)), most, fitting)


def _has_ladder(case: Case, of_loss: bool) -> bool:
    return of_loss and case.model.is_large


def count_laws(case: Case, margins: int, grouped: bool, of_loss: bool) -> int:
    """The plain one and all tilts."""
    copies = 1 + len(_RUNGS) * _has_ladder(case, of_loss)
    return 1 + BROAD + grouped * num_groups(case) + margins * copies


def _group_units(case: Case) -> Array:
    """Which units each group holds, (groups, units)."""
    groups, sites = max(num_groups(case), 1), len(case.model.named_sites)
    return jnp.arange(groups)[:, None] == (case.model.site_of_units * groups // sites)[None]


def _is_top(clean: Array) -> Array:
    return jax.nn.one_hot(clean.argmax(1), clean.shape[1], dtype=bool, axis=1)


def _margins(case: Case, z: Array, of_loss: bool) -> Array:
    """(n, logits, samples): negative without dropout, and 0 where a prediction flips."""
    clean = case.clean[..., None]
    if _compares_outputs(case, of_loss) and not of_loss:
        # A probability is large only where its class beats all the others.
        z = jax.nn.log_softmax(z, axis=1) + math.log(2)
    elif _compares_outputs(case, of_loss):
        z -= jnp.where(_is_top(clean), z, 0).sum(1, keepdims=True)
    elif case.objective.activation != "exp":
        z *= lower_tail(clean) * (2 if case.objective.activation == "tanh" else 1)
    return z.reshape(len(z), -1, z.shape[-1])


def _choose_margins(case: Case, count: int, of_loss: bool) -> Array:
    """Weights on the margins, (n, logits, count): the closest ones, and last all that remain."""
    scores = _margins(case, case.clean[..., None], of_loss)[..., 0]
    left_out = jnp.broadcast_to(case.weights[:, None] == 0, case.clean.shape)
    if _compares_outputs(case, of_loss):
        left_out |= _is_top(case.clean)
    scores = jnp.where(left_out.reshape(scores.shape), -1e30, scores)
    _, closest = jax.lax.top_k(scores, count)
    chosen = jax.nn.one_hot(closest, scores.shape[1], dtype=scores.dtype, axis=1)
    if count == num_candidates(case, of_loss):
        return chosen
    rest = jnp.where(chosen[..., :-1].any(-1), -1e30, scores)
    return chosen.at[..., -1].set(jax.nn.softmax(rest / 2))


def _to_boundary(law: Law, slopes: Array, offsets: Array, steepness: float) -> Array:
    """The tilt along `slopes` under which the margin offset + slopes·(ξ − 1) has mean 0.

    It stops at `steepness`: a loss that grows like e^(steepness·margin) has its mass there.
    """
    slopes = jnp.where(law.drop > 0, slopes, 0)
    steps = jnp.abs(slopes) / law.keep
    most = jnp.minimum(steepness, _LARGEST_STEP / (steps.max(-1) + 1e-30))

    def halve(index: Array, log_size: Array) -> Array:
        theta = (most * jnp.exp2(log_size))[..., None] * slopes
        short = offsets + (slopes * law.tilted_mean(theta)).sum(-1) < 0
        step = jnp.exp2(1 - index.astype(slopes.dtype))
        return log_size + jnp.where(short, step, -step)

    log_size = jax.lax.fori_loop(0, 6, halve, jnp.full_like(offsets, -4 + 2**-4))
    return (most * jnp.exp2(log_size))[..., None] * slopes


def _margin_tilts(case: Case, count: int, passes: int, of_loss: bool) -> Array:
    """Each pass takes the margins as linear around the mean mask of the last pass's tilts."""
    model, activation = case.model, case.objective.activation
    law = case.by_unit.map(lambda part: part[None, None])
    # Sites' effects do not add up, so the likeliest flips often come from one group of sites alone.
    split = min(2 * num_groups(case), count // 2) if of_loss else 0
    whole, groups = min(count - split, num_candidates(case, of_loss)), max(num_groups(case), 1)
    margin, group = np.divmod(np.arange(count - whole), groups)
    chosen = _choose_margins(case, whole, of_loss)[..., np.concatenate([np.arange(whole), margin])]
    acts = jnp.pad(_group_units(case)[group], [(whole, 0), (0, 0)], constant_values=True)[None]
    steepness = 2.0 if of_loss and case.objective.loss == "squared" else 1.0
    steepness = jnp.inf if activation == "relu" else steepness

    def margins(noise: Array) -> tuple[Array, Array]:
        z = case.clean[..., None] + case.change(model.split(noise))
        values = (chosen * _margins(case, z, of_loss)).sum(1)
        return values.sum(), values

    def improve(index: Array | int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        theta, slopes = state
        noise = law.tilted_mean(theta)
        gradient, values = jax.grad(margins, has_aux=True)(noise)
        gradient = jnp.where(acts & jnp.isfinite(gradient), gradient, 0)
        # A mean over the passes keeps the units that mattered on the way, and that a ReLU then hid.
        slopes += (gradient - slopes) / jnp.asarray(index + 1, noise.dtype)
        offsets = values - (slopes * noise).sum(-1) - (jnp.inf if activation == "exp" else 0)
        return _to_boundary(law, slopes, offsets, steepness), slopes

    zeros = jnp.zeros((len(case), count, model.units), model.dtype)
    start = zeros
    if len(group):
        # Saturated units show a gradient only once many of the group's units are gone.
        start = zeros.at[:, whole:].add(_broad_tilts(case, True)[None, BROAD + group])
    if passes == 1 or (case.is_head and of_loss):
        theta = improve(0, (start, zeros))[0]
    else:
        theta = jax.lax.fori_loop(0, passes, improve, (start, zeros))[0]
    if _has_ladder(case, of_loss):
        reach = jnp.sqrt((law.variance * theta**2).sum(-1, keepdims=True)) + 1e-30
        rungs = (theta * jnp.maximum(rung / reach, rung / _RUNGS[0] * 1.4) for rung in _RUNGS)
        theta = jnp.concatenate([theta, *rungs], 1)
    return theta if case.is_head else moderated(law, theta)


def moderated(law: Law, theta: Array) -> Array:
    """A network's gradient is only a guide, so no unit is made certain to drop, or to stay."""
    least = jnp.minimum(jnp.log(law.variance / _LARGEST_ODDS), 0).clip(-_LARGEST_STEP)
    most = jnp.maximum(jnp.log(law.variance * _LARGEST_ODDS), 1)
    clipped = jnp.clip(theta, least * law.keep, most * law.keep)
    return jnp.where(law.drop == law.masks.drop, clipped, theta)


def _broad_tilts(case: Case, grouped: bool) -> Array:
    """(tilts, units). They need no gradient, which saturated units would hide from a margin."""
    law, model = case.by_unit.masks.map(jnp.atleast_2d), case.model
    acts, sizes = jnp.ones((BROAD, model.units), bool), list(_BROADENINGS)
    if grouped and num_groups(case):
        acts, sizes = jnp.vstack([acts, _group_units(case)]), sizes + sizes[-1:] * num_groups(case)
    seldom_kept = law.keep < 0.5
    # Nothing passes a site until it keeps a unit, so each site's rare keeps count apart.
    by_site = model.by_site(jnp.where(seldom_kept, law.keep, 0))
    keeps = jnp.concatenate([jnp.full_like(each, each.sum()) for each in by_site], 1)
    drops = jnp.where(acts & ~seldom_kept, law.drop, 0).sum(1, keepdims=True)
    expected = jnp.where(seldom_kept, keeps, drops)
    extra = jnp.array(sizes, model.dtype)[:, None] * jnp.sqrt(1 + expected)
    steps = jnp.minimum(jnp.log1p(extra / expected), _LARGEST_STEP)
    theta = steps * jnp.where(seldom_kept, law.keep, -law.keep)
    return jnp.where(acts & (law.drop > 0), theta, 0)


def find_tilts(case: Case, margins: int, passes: int, grouped: bool, of_loss: bool) -> Tilts:
    """For a loaded case. No mask is drawn, so the tilts cannot bias what is sampled under them."""
    case = jax.lax.stop_gradient(case)
    law, broad = case.by_unit.map(lambda part: part[None, None]), _broad_tilts(case, grouped)[None]

    def measured(theta: Array) -> Tilts:
        log_norm = law.cgf(theta).sum(-1)
        divergence = (theta * law.tilted_mean(theta)).sum(-1) - log_norm
        return Tilts(theta, log_norm, divergence > _MILD)

    shared = jax.tree.map(lambda part: jnp.repeat(part, len(case), 0), measured(broad))
    shared = shared._replace(strong=shared.strong[:, :0])
    if not margins:
        return shared
    own = case.map(
        lambda block: measured(_margin_tilts(block, margins, passes, of_loss)),
        size=block_entries() // (2 * margins * case.model.width),
    )
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), shared, own)
