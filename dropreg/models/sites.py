"""From what users say about sites, by name, to a law or a mask for each."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from dropreg.core.checks import as_real_array, check_keep, check_name, is_traced
from dropreg.core.noise import LAWS, Bernoulli, Law
from dropreg.models.graph import Site

KeepLike = ArrayLike | Mapping[str, ArrayLike] | None

# For a head, masks on its kernel in place of its inputs.
DROPCONNECT = "dropconnect"
# A longer scan is one site, as nobody would read a row for each step.
MAX_NAMED_STEPS = 128


class NamedSite(NamedTuple):
    """A site as users know it: the graph's `site`, or one `step` of that."""

    name: str
    site: int
    step: int | None
    keep: float
    shape: tuple[int, ...]

    def of(self, laws: Sequence[Law]) -> Law:
        whole = self.step is None or not laws[self.site].keep.ndim
        return laws[self.site].map(lambda part: part if whole else part[self.step])


@lru_cache(maxsize=64)
def name_sites(sites: tuple[Site, ...]) -> list[NamedSite]:
    """In the order in which their masks are drawn. Those of one name are numbered."""
    timed = []
    for index, site in enumerate(sites):
        if not site.loops or any(loop.length > MAX_NAMED_STEPS for loop in site.loops):
            start = site.loops[0].start if site.loops else site.value
            timed.append(([start, 0, site.value], NamedSite("", index, None, 0, site.shape)))
            continue
        places = itertools.product(*(range(loop.length) for loop in site.loops))
        for step, place in enumerate(places):
            turns = (
                (loop.start, loop.steps.index(at))
                for loop, at in zip(site.loops, place, strict=True)
            )
            time = [*itertools.chain(*turns), site.value]
            timed.append((time, NamedSite("", index, step, 0, site.shape[1:])))
    counts, seen, named = Counter(sites[each.site].name for _, each in timed), Counter[str](), []
    for _, each in sorted(timed, key=lambda pair: pair[0]):
        name, keep, *_ = sites[each.site]
        seen[name] += 1
        named.append(
            each._replace(
                name=name + f"#{seen[name]}" * (counts[name] > 1 or each.step is not None),
                keep=keep,
            )
        )
    return named


def places(sites: Sequence[Site]) -> list[np.ndarray]:
    """For each site, the places among the named ones of its equal parts, in their order."""
    named = name_sites(tuple(sites))
    order = sorted(range(len(named)), key=lambda place: (named[place].site, named[place].step))
    groups = itertools.groupby(order, lambda place: named[place].site)
    return [np.array(list(group)) for _, group in groups]


def select_sites(keep: Mapping[str, ArrayLike], names: list[str]) -> dict[str, ArrayLike]:
    """Each key names a site, a module of sites or a numbered series; the longer key wins."""
    selected: dict[str, ArrayLike] = {}
    for key in sorted(keep, key=lambda key: len(str(key))):
        start = re.escape(str(key))
        group = [name for name in names if re.match(start + "($|[/#.])", name)]
        group = group or [name for name in names if re.match(start + r"_\d", name)]
        if not group:
            check_name("site", key, names)
        selected |= dict.fromkeys(group, keep[key])
    return selected


def for_all(names: list[str], keep: ArrayLike) -> dict[str, ArrayLike]:
    """One keep for several sites. An array could mean one for each of them, or for each unit."""
    if len(names) > 1 and check_keep(keep).ndim:
        raise ValueError(
            f"keep must be one number, or a mapping from sites ({', '.join(names)}) to a number "
            "or an array for their units"
        )
    return dict.fromkeys(names, keep)


def named_keeps(
    sites: Sequence[Site], own: Sequence[float | Array]
) -> dict[str, float | Array | np.ndarray]:
    """From a keep for each site to one for each name, as a number if its units share it."""

    def part(site: NamedSite) -> float | Array | np.ndarray:
        keep = own[site.site]
        if isinstance(keep, float):
            return keep
        keep = keep if site.step is None or not keep.ndim else keep[site.step]
        if is_traced(keep):
            return keep
        # The shortest decimals undo the rounding of rates such as 0.9 to float32.
        values, places = np.unique(keep, return_inverse=True)
        values = values.astype(str).astype(float)
        return values.item() if len(values) == 1 else values[places].reshape(keep.shape)

    return {site.name: part(site) for site in name_sites(tuple(sites))}


def site_laws(
    sites: Sequence[Site],
    own: Sequence[float | Array],
    keep: KeepLike,
    noise: str | None,
    dtype: DTypeLike,
) -> tuple[Law, ...]:
    """Each site's law, whose keep is a scalar or has the shape of its mask."""
    if noise is not None:
        check_name("noise", noise, [*LAWS, DROPCONNECT])
    named, keeps = name_sites(tuple(sites)), named_keeps(sites, own)
    names = list(keeps)

    def drops(name: str) -> bool:
        return is_traced(keeps[name]) or not np.all(np.equal(keeps[name], 1))

    if keep is None:
        if sites[0].rate is None and math.isnan(sites[0].keep):
            raise TypeError("a Head has no rate of its own; pass keep=")
        if not any(map(drops, names)):
            raise ValueError(
                f"the model has no dropout: its rate is 0 at {', '.join(names)}; pass keep="
            )
    elif isinstance(keep, Mapping):
        keeps |= select_sites(keep, names)
    else:
        keeps |= for_all(list(filter(drops, names)) or names, keep)

    def checked(site: NamedSite) -> Array | np.ndarray:
        keep = check_keep(keeps[site.name])
        if keep.shape != site.shape[max(len(site.shape) - keep.ndim, 0) :]:
            raise ValueError(
                f"keep must be a scalar or have shape {site.shape} at the site {site.name!r}, "
                f"got {keep.shape}"
            )
        return keep if keep.dtype == np.float64 else keep.astype(dtype)

    def law(site: Site, places: np.ndarray) -> Law:
        steps = [named[place] for place in places]
        alike = all(keeps[step.name] is keeps[steps[0].name] for step in steps)
        parts = [checked(step) for step in (steps[:1] if alike else steps)]
        xp = jnp if any(map(is_traced, parts)) else np

        def joined(parts: list[Array | np.ndarray]) -> Array | np.ndarray:
            if alike and not parts[0].ndim:
                return xp.asarray(parts[0], dtype)
            parts = [xp.broadcast_to(xp.asarray(part, dtype), steps[0].shape) for part in parts]
            return xp.broadcast_to(parts[0] if alike else xp.stack(parts), site.shape)

        kind = LAWS.get(noise or site.kind, Bernoulli)
        if site.kind == "switch" and kind is not Bernoulli:
            if dropping := next((step.name for step in steps if drops(step.name)), None):
                raise ValueError(
                    f"{dropping!r} replaces words or skips a layer, which has no {noise} form; "
                    "give that site a keep of 1"
                )
            kind = Bernoulli
        return kind(joined(parts), joined([1 - part for part in parts]))

    return tuple(map(law, sites, places(sites)))


def only(sites: Sequence[Site], laws: Sequence[Law], on: np.ndarray) -> tuple[Law, ...]:
    """With noise at these named sites alone. The laws' shapes do not depend on which."""

    def part(law: Law, site: Site, places: np.ndarray) -> Law:
        acts = on[places].reshape(-1, *[1] * len(site.shape[1:]))
        acts = np.broadcast_to(acts, site.shape) if len(places) > 1 else acts.item()
        numbers: ModuleType = jnp if is_traced(law.keep) else np
        return jax.tree.map(partial(numbers.where, acts), law, law.off())

    return tuple(map(part, laws, sites, places(sites)))


def check_masks(
    sites: Sequence[Site], masks: Mapping[str, ArrayLike], rows: int, samples: bool
) -> dict[int, Array | np.ndarray]:
    """By named site's place, masks as (n or 1, *shape), behind any axis of samples."""
    named = name_sites(tuple(sites))
    positions = {site.name: place for place, site in enumerate(named)}
    checked = {}
    for name, mask in masks.items():
        check_name("site", name, positions)
        mask, shape = as_real_array(f"the mask of {name}", mask), named[positions[name]].shape
        leading = mask.shape[: int(samples)]
        if mask.shape[int(samples) :] not in (shape, (1, *shape), (rows, *shape)):
            raise ValueError(
                f"the mask of {name} has shape {mask.shape} but must be {(rows, *shape)}, or "
                f"{shape} for all examples" + ", behind an axis of samples" * samples
            )
        if not is_traced(mask) and not np.isin(mask, (0, 1)).all():
            raise ValueError(f"the mask of {name} must hold only 0 and 1, or booleans")
        checked[positions[name]] = mask.reshape(*leading, -1, *shape)
    return checked


def given_noises(
    sites: Sequence[Site], laws: Sequence[Law], masks: Mapping[int, jax.Array], rows: jax.Array
) -> jax.Array:
    """ξ − 1 for some rows, (rows, 1, units), under masks from `check_masks`."""
    parts, named = [], name_sites(tuple(sites))
    for place in np.concatenate(places(sites)).tolist():
        law = named[place].of(laws)
        noise = jnp.zeros((len(rows), *named[place].shape), law.keep.dtype)
        if place in masks:
            kept = masks[place].at[rows].get(mode="clip").astype(bool)
            noise = jnp.where(kept, jnp.broadcast_to(law.variance, kept.shape), -1)
        parts.append(noise.reshape(len(rows), 1, -1))
    return jnp.concatenate(parts, -1)
