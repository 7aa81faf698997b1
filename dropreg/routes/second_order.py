"""Second-order terms by site. A network's are derived in theory/networks.md."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.core import progress
from dropreg.core.blocks import map_rows
from dropreg.core.devices import block_entries
from dropreg.core.estimate import Estimate, Tally
from dropreg.core.masks import as_threefry
from dropreg.core.numerics import matmul, safe_sqrt
from dropreg.models import structure
from dropreg.routes import gauss_newton
from dropreg.routes.case import Case
from dropreg.routes.drift import Readout, drift_terms
from dropreg.routes.expansions import derivative_at_zero, head_gap_terms, loss_term
from dropreg.routes.gauss_newton import check_derivatives, jacobian_entries, jacobian_fits

HESSIANS = ("full", "gauss_newton")
# The most multiplications in a pass for each of one example's units: some minutes on a CPU.
_MOST_WORK = 2**42


def _is_linearised(case: Case, hessian: str = "full") -> bool:
    """Whether the logits count as linear in the masks."""
    if case.is_head or hessian == "gauss_newton":
        return True
    return structure.is_piecewise_linear(case.runner.graph)


def with_total(by_site: Array) -> Array:
    """With their sum as one more entry on the last axis."""
    return jnp.concatenate([by_site, by_site.sum(-1, keepdims=True)], -1)


def site_terms(case: Case, diagonals: list[Array]) -> Array:
    """½·Σ_j v_j·(JᵀHJ)_jj for each site, from diagonals that start with the sites'."""
    parts = zip(case.effective.noise, diagonals, strict=False)
    return case.model.sum_by_name([law.variance.ravel() * diagonal / 2 for law, diagonal in parts])


def _along(example: Case, readout: Readout, linearised: bool, direction: Array) -> Array:
    """Half the readout's second derivative along a direction in the masks."""
    check_derivatives(example)

    def change(noise: Array) -> Array:
        model = example.model
        return model.change(example.x, example.clean, model.split(noise[None, None]))[..., 0]

    def value(change: Array) -> Array:
        return readout(example, example.clean + change)[0]

    if linearised:
        tangent = jax.jvp(change, (jnp.zeros_like(direction),), (direction,))[1]
        return derivative_at_zero(value, tangent, 2) / 2
    return derivative_at_zero(lambda noise: value(change(noise)), direction, 2) / 2


def is_affordable(case: Case, linearised: bool) -> bool:
    return (linearised and jacobian_fits(case)) or case.model.units * case.model.work <= _MOST_WORK


def _unit_by_unit(case: Case, readout: Readout, linearised: bool) -> Array:
    """½·Σ_j v_j·∂²/∂ξ_j² for each example and site: one pass for each unit, in little memory."""
    model, owners, variance = case.model, case.model.site_of_units, case.effective.by_unit.variance
    if not is_affordable(case, linearised):
        raise ValueError(
            f"the exact second-order term takes a pass through the model for each of its "
            f"{model.units:,} dropped units; pass key= to estimate it, with an error bar"
        )
    size = min(model.units, max(block_entries() // model.width, 1), 256)

    def one(example: Case) -> Array:
        def term(unit: Array) -> Array:
            # A unit past the end gets a direction of zeros.
            direction = jax.nn.one_hot(unit, model.units, dtype=model.dtype)
            return variance[unit] * _along(example, readout, linearised, direction)

        def add(total: Array, units: Array) -> tuple[Array, None]:
            progress.report(model.is_large, "second order", "units", size)
            return total.at[owners[units]].add(jax.vmap(term)(units)), None

        chunks = jnp.arange(0, model.units, size)[:, None] + jnp.arange(size)[None]
        drift = drift_terms(example, readout)
        return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), drift, chunks)[0]

    return case.each(one, entries=size * model.width)


def taylor_terms(case: Case, hessian: str = "full") -> Array:
    """Each example's second-order penalty at each site, (n, sites)."""
    if case.is_head:
        return case.total(loss_term(case, 2))[:, None] / 2
    linearised = _is_linearised(case, hessian)
    if not linearised or not jacobian_fits(case):
        return _unit_by_unit(case, Case.losses, linearised)
    return case.each(
        lambda example: (
            site_terms(case, gauss_newton.diagonals(example, []))
            + drift_terms(example, Case.losses)
        ),
        entries=jacobian_entries(case),
    )


def _site_by_site(example: Case, key: Array, linearised: bool, num_probes: int) -> Array:
    """(sites, probes), by Hutchinson's estimator with signs on one site at a time."""
    model, owners = example.model, example.model.site_of_units
    # Each site's mean variance stays outside the root, which has no gradient at a keep of 1.
    scales = jnp.stack(
        [site.of(example.effective.noise).variance.mean() for site in model.named_sites]
    )
    scale = scales[owners]
    lengths = safe_sqrt(
        jnp.where(scale > 0, example.effective.by_unit.variance / jnp.where(scale > 0, scale, 1), 1)
    )

    def probe(index: Array) -> Array:
        signs = jax.random.rademacher(jax.random.fold_in(key, index), (model.units,), model.dtype)
        direction = jnp.where(owners == index // num_probes, signs * lengths, 0)
        return _along(example, Case.losses, linearised, direction)

    indices = jnp.arange(len(scales) * num_probes)
    terms = map_rows(jax.vmap(probe), indices, size=block_entries() // model.width)
    return scales[:, None] * terms.reshape(-1, num_probes)


def _all_sites_at_once(example: Case, key: Array, linearised: bool, num_probes: int) -> Array:
    """Likewise, but each probe serves every site. Gauss–Newton's part is probed in the logits."""
    runner, (first, second) = example.runner, jax.random.split(key, (2, num_probes))
    read = partial(site_terms, example)
    if gauss_newton.jacobian_is_cheap(example):
        terms = jnp.tile(read(gauss_newton.diagonals(example, [])), (num_probes, 1))
    else:
        terms = gauss_newton.probe(example, [], read, first)
    if linearised:
        return terms.T
    slope = jax.grad(lambda z: example.losses(z)[0])(example.clean)[0]
    gradient = jax.grad(lambda ones: (slope * runner.finish(example.frontier, ones)).sum())

    def rest(key: Array) -> Array:
        progress.report(True, "second order", "probes", 1)
        every = jax.random.rademacher(key, (runner.units,), runner.dtype)
        signs = runner.by_site(jnp.where(example.by_unit.drop > 0, every, 0))
        shaped = [part.reshape(site.shape) for part, site in zip(signs, runner.sites, strict=True)]
        _, bends = jax.jvp(gradient, (runner.ones(),), (shaped,))
        return read([sign * bend.ravel() for sign, bend in zip(signs, bends, strict=True)])

    return (terms + jax.lax.map(rest, second)).T


def probed_taylor(case: Case, key: Array, *, hessian: str, num_probes: int) -> Estimate:
    """Each site's second-order penalty, and last their sum."""
    model, linearised, key = case.model, _is_linearised(case, hessian), as_threefry(key)
    shares = model.is_large
    probes = _all_sites_at_once if shares else _site_by_site

    def one(example: Case, row: Array) -> Tally:
        terms = probes(example, jax.random.fold_in(key, row), linearised, num_probes)
        return Tally.of(with_total(terms.T + drift_terms(example, Case.losses)[None]).T)

    entries = num_probes * model.width * (1 if shares else len(model.named_sites))
    tally = case.map(
        lambda block, rows: block.each(one, rows, entries=entries), jnp.arange(len(case))
    ).pooled()
    ones = jnp.ones(len(tally.mean), int)
    return Estimate(tally.mean, tally.stderr, num_probes * ones, ones > 0)


def gaps_are_affordable(case: Case) -> bool:
    return case.is_head or is_affordable(case, _is_linearised(case))


def probed_gaps(
    case: Case, key: Array, num_probes: int, pool: Callable[[Case, Array], Array], pooled: bool
) -> tuple[Array, Array]:
    """`pool` of `gap_terms`, with its standard error, from random signs on all units."""
    lengths, linearised = safe_sqrt(case.effective.by_unit.variance), _is_linearised(case)

    def one(example: Case, row: Array) -> Tally:
        def probe(key: Array) -> Array:
            progress.report(case.model.is_large, "second order", "probes", 1)
            signs = jax.random.rademacher(key, lengths.shape, lengths.dtype)
            gap = drift + _along(example, Case.outputs, linearised, signs * lengths)
            return pool(example, gap[None])[0]

        drift = drift_terms(example, Case.outputs).sum(0)
        keys = jax.random.split(gauss_newton.key_for(key, row), num_probes)
        return Tally.of(jnp.moveaxis(jax.lax.map(probe, keys), 0, -1))

    tally = case.map(
        lambda block, rows: block.each(one, rows, entries=num_probes * case.model.width),
        jnp.arange(len(case)),
    )
    tally = tally.pooled() if pooled else tally
    return tally.mean, tally.stderr


def gap_terms(case: Case) -> Array:
    """The inference gap to second order, (n, k, *positions)."""
    if case.is_head:
        return case.by_position(head_gap_terms)
    linearised = _is_linearised(case)
    if not linearised or not jacobian_fits(case):
        return _unit_by_unit(case, Case.outputs, linearised).sum(1)

    def one(example: Case) -> Array:
        slopes, clean = jnp.concatenate(gauss_newton.jacobians(example, []), 1), example.clean
        covariance = matmul(slopes * case.effective.by_unit.variance[None], slopes.T)

        def mixed(first: Array, second: Array) -> Array:
            def slope(z: Array) -> Array:
                return jax.jvp(case.outputs, (z,), (first.reshape(z.shape),))[1]

            return jax.jvp(slope, (clean,), (second.reshape(clean.shape),))[1][0]

        bends = jax.vmap(mixed)(jnp.eye(clean.size, dtype=clean.dtype), covariance)
        return bends.sum(0) / 2 + drift_terms(example, Case.outputs).sum(0)

    return case.each(one, entries=jacobian_entries(case))
