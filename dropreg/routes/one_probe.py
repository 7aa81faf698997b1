"""Dropout's explicit and implicit terms for a training step. See theory/substitutes.md.

A batch goes through the model once, and each term takes one backward pass from there.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.core.blocks import map_rows
from dropreg.core.masks import as_threefry, grid_words
from dropreg.core.numerics import safe_sqrt
from dropreg.routes import gauss_newton
from dropreg.routes.case import Case
from dropreg.routes.second_order import taylor_terms
from dropreg.routes.tempering import temper

# Gradients go through each block again, so a training batch should be one block.
BATCH_ENTRIES = 2**26


class Terms(NamedTuple):
    """Of each example. The compiler drops the passes of those that are not used."""

    clean: Array
    explicit: Array
    implicit: Array


def _signs(words: Array, dtype: jnp.dtype) -> Array:
    return jnp.where(words >> 31 == 0, 1, -1).astype(dtype)


def site_words(case: Case, key: Array, batch_key: Array) -> list[Array]:
    """Random words for each site's units. At shared sites, all rows get the batch's."""
    model, rows, shared = case.model, len(case), case.shared
    words = model.by_site(grid_words(key, rows, model.units))
    common = model.by_site(grid_words(batch_key, 1, model.units)) if shared else []
    return [common[at].repeat(rows, 0) if at in shared else own for at, own in enumerate(words)]


def _terms(case: Case, key: Array, tempered: bool, batch_key: Array) -> Terms:
    model, rows, (for_logits, for_units) = case.model, len(case), jax.random.split(key)
    words = site_words(case, for_units, batch_key)
    laws = [
        law.over(site.shape).map(lambda part: part[None])
        for site, law in zip(model.sites, case.noise, strict=True)
    ]
    # A dropped word or layer is no small change, so those sites are sampled as they are.
    smooth = [site.kind != "switch" for site in model.sites]
    zeros = [jnp.zeros(each.shape, model.dtype) for each in words]
    start = [
        zero if is_smooth else law.for_sampling().draw(own)
        for zero, is_smooth, law, own in zip(zeros, smooth, laws, words, strict=True)
    ]
    z, pull_back = jax.vjp(case.logits, start)
    at_start = case.load() if case.is_head else case.replace(clean=z)
    flat = at_start.positions_as_rows()

    def by_site(direction: Array) -> list[tuple[Array, Array, Array]]:
        direction = jnp.moveaxis(direction.reshape(rows, *z.shape[2:], -1), -1, 1)
        parts = zip(*pull_back(direction), laws, words, smooth, strict=True)
        return [(slope, law.variance, own) for slope, law, own, wanted in parts if wanted]

    second_order = jnp.zeros(rows, model.dtype)
    if case.is_head:
        second_order = taylor_terms(at_start)[:, 0]
    else:
        signs = _signs(grid_words(for_logits, *flat.clean.shape), z.dtype)
        sides = [by_site(each) for each in gauss_newton.directions(flat)(signs)]
        for (left, variance, _), (right, *_) in zip(sides[0], sides[-1], strict=True):
            second_order += (variance * left * right).sum(1) / 2
    explicit = temper(at_start, second_order) if tempered else second_order

    implicit = jnp.zeros(rows, model.dtype)
    for slope, variance, own in by_site(jax.grad(lambda z: flat.losses(z).sum())(flat.clean)):
        implicit += (slope * safe_sqrt(variance) * _signs(own, z.dtype)).sum(1)

    clean = flat.losses(flat.clean).reshape(rows, -1).sum(1)
    if any(site.drifts for site in model.sites):
        quiet = case.replace(noise=tuple(law.off() for law in case.noise))
        drifted, clean = clean, case.losses(quiet.logits(zeros))
        explicit += drifted - clean
    return Terms(clean, explicit, implicit)


def terms(case: Case, key: Array, tempered: bool = True, batch_key: Array | None = None) -> Terms:
    """Shared sites have one mask for the batch, from `batch_key` if this is only a part of it."""
    gauss_newton.check_derivatives(case)
    common = jax.random.fold_in(as_threefry(key), len(case)) if batch_key is None else batch_key

    def block(rows: dict[str, Array], numbers: Array) -> Terms:
        own = jax.random.fold_in(as_threefry(key), numbers[0])
        return _terms(case.replace(**rows), own, tempered, common)

    size = BATCH_ENTRIES // case.model.width
    return map_rows(block, case.rows, jnp.arange(len(case)), size=size)
