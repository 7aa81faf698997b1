"""The first-order terms of sites whose noise moves their units' mean. See theory/networks.md."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.routes.case import Case

# From a case of one example, and its logits, to any array of one row.
Readout = Callable[[Case, Array], Array]


def drift_terms(example: Case, readout: Readout) -> Array:
    """By named site: each word or layer dropped alone times its rate, or alpha dropout's gain."""
    model, owners, law = example.model, example.model.site_of_units, example.by_unit
    clean = readout(example, example.clean)[0]
    kinds = np.repeat([site.kind for site in model.sites], [site.size for site in model.sites])
    gaining = [at for at, each in enumerate(model.named_sites) if model.sites[each.site].gain]
    moves = [(unit, -1) for unit in np.flatnonzero(kinds == "switch")] + [
        (-1, at) for at in gaining
    ]
    zeros = jnp.zeros((len(model.named_sites), *clean.shape), model.dtype)

    def add(total: Array, move: Array) -> tuple[Array, None]:
        unit, place = move
        noise = -jax.nn.one_hot(unit, model.units, dtype=model.dtype)
        under = model.under(model.by_site(jnp.where(owners == place, law.variance, 0)))
        z = (
            example.clean
            + under.change(example.x, example.clean, model.split(noise[None, None]))[..., 0]
        )
        term = jnp.where(unit < 0, 1, law.drop[unit]) * (readout(example, z)[0] - clean)
        return total.at[jnp.where(unit < 0, place, owners[unit])].add(term), None

    if not moves:
        return zeros
    return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, np.array(moves))[0]
