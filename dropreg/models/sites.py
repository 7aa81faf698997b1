"""From what users say about sites, by name, to a law or a mask for each."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dropreg.core.checks import as_real_array, check_keep, check_name, is_traced
from dropreg.core.noise import LAWS, Law
from dropreg.models.graph import Site

Keep = ArrayLike | Mapping[str, ArrayLike] | None


def select_sites(keep: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Each key names a site, a module of sites or a numbered series; the longer key wins."""
    selected: dict[str, Any] = {}
    for key in sorted(keep, key=lambda key: len(str(key))):
        start = re.escape(str(key))
        group = [name for name in names if re.match(start + "($|[/#.])", name)]
        group = group or [name for name in names if re.match(start + r"_\d", name)]
        if not group:
            check_name("site", key, names)
        selected |= dict.fromkeys(group, keep[key])
    return selected


def for_all(names: list[str], keep: Any) -> dict[str, Any]:
    """One keep for several sites. An array could mean one for each of them, or for each unit."""
    if len(names) > 1 and check_keep(keep).ndim:
        raise ValueError(
            f"keep must be one number, or a mapping from sites ({', '.join(names)}) to a number "
            "or an array for their units"
        )
    return dict.fromkeys(names, keep)


def site_laws(sites: Sequence[Site], keep: Keep, noise: str, dtype: Any) -> tuple[Law, ...]:
    """Each site's law, whose keep is a scalar or has the shape of its mask."""
    check_name("noise", noise, LAWS)
    keeps: dict[str, Any] = {site.name: site.keep for site in sites}
    names = list(keeps)
    if keep is None:
        if math.isnan(sites[0].keep):
            raise TypeError("a Head has no rate of its own; pass keep=")
        if set(keeps.values()) == {1}:
            raise ValueError(
                f"the model has no dropout: its rate is 0 at {', '.join(names)}; pass keep="
            )
    elif isinstance(keep, Mapping):
        keeps |= select_sites(keep, names)
    else:
        keeps |= for_all([name for name in names if keeps[name] < 1] or names, keep)

    def law(site: Site) -> Law:
        keep = check_keep(keeps[site.name])
        if keep.shape != site.shape[max(len(site.shape) - keep.ndim, 0) :]:
            raise ValueError(
                f"keep must be a scalar or have shape {site.shape} at the site {site.name!r}, "
                f"got {keep.shape}"
            )
        xp = jnp if is_traced(keep) else np
        keep = keep if keep.dtype == np.float64 else keep.astype(dtype)
        keep = xp.broadcast_to(keep, site.shape) if keep.ndim else keep
        return LAWS[noise](xp.asarray(keep, dtype), xp.asarray(1 - keep, dtype))

    return tuple(map(law, sites))


def check_masks(
    sites: Sequence[Site], masks: Mapping[str, Any], rows: int, samples: bool
) -> dict[int, Any]:
    """By site's position, masks as (n or 1, *shape), behind an axis of samples if there is one."""
    positions = {site.name: index for index, site in enumerate(sites)}
    checked = {}
    for name, mask in masks.items():
        check_name("site", name, positions)
        mask, shape = as_real_array(f"the mask of {name}", mask), sites[positions[name]].shape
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
    parts = []
    for index, (site, law) in enumerate(zip(sites, laws, strict=True)):
        noise = jnp.zeros((len(rows), *site.shape), law.keep.dtype)
        if index in masks:
            kept = masks[index].at[rows].get(mode="clip").astype(bool)
            noise = jnp.where(kept, jnp.broadcast_to(law.variance, kept.shape), -1)
        parts.append(noise.reshape(len(rows), 1, -1))
    return jnp.concatenate(parts, -1)
