"""Second-order terms by site. A network's are derived in theory/networks.md."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.core.blocks import map_rows
from dropreg.core.devices import block_entries
from dropreg.core.estimate import Estimate, mean_and_variance
from dropreg.core.masks import as_threefry
from dropreg.core.numerics import matmul, safe_sqrt
from dropreg.models import structure
from dropreg.models.runner import MAX_JACOBIAN
from dropreg.routes.case import Case
from dropreg.routes.expansions import derivative_at_zero, head_gap_terms, loss_term

HESSIANS = ("full", "gauss_newton")

# From a case of one example, and its logits, to any array of one row.
Statistic = Callable[[Case, Array], Array]


def _check_derivatives(case: Case) -> None:
    if not case.is_head and (node := structure.false_derivative(case.runner.graph)):
        raise ValueError(
            f"second-order terms need true derivatives, and a {node.kind} follows dropout in "
            f"{node.scope or 'the model'}; use penalty.monte_carlo or mc_dropout"
        )


def _is_linearised(case: Case, hessian: str = "full") -> bool:
    """Whether the logits count as linear in the masks."""
    if case.is_head or hessian == "gauss_newton":
        return True
    return structure.is_piecewise_linear(case.runner.graph)


def jacobians(example: Case, taps: list[int]) -> list[Array]:
    """Of the logits in each site's ξ and then in each tapped value, all (logits, entries)."""
    _check_derivatives(example)
    runner = example.runner
    shifts = {value: runner.graph.zeros(value) for value in taps}
    z, pull_back = jax.vjp(
        lambda *free: runner.finish(example.frontier, *free), runner.ones(), shifts
    )
    by_site, by_tap = jax.vmap(pull_back)(jnp.eye(z.size, dtype=z.dtype).reshape(-1, *z.shape))
    parts = by_site + [by_tap[value] for value in taps]
    return [part.reshape(z.size, -1).astype(z.dtype) for part in parts]


def jacobian_entries(case: Case) -> int:
    return case.model.num_logits * max(case.model.num_logits, case.model.width)


def gauss_newton_diagonals(example: Case, slopes: list[Array]) -> list[Array]:
    """The diagonal of JᵀHJ for each Jacobian."""
    clean = example.clean
    hessian = jax.hessian(lambda z: example.losses(z.reshape(clean.shape))[0])(clean.ravel())
    return [(part * matmul(hessian, part)).sum(0) for part in slopes]


def site_terms(case: Case, diagonals: list[Array]) -> Array:
    """½·Σ_j v_j·(JᵀHJ)_jj for each site, from diagonals that start with the sites'."""
    parts = zip(case.noise, diagonals, strict=False)
    return jnp.stack([(law.variance.ravel() * diagonal).sum() / 2 for law, diagonal in parts])


def _along(example: Case, statistic: Statistic, linearised: bool, direction: Array) -> Array:
    """Half the statistic's second derivative along a direction in the masks."""
    _check_derivatives(example)

    def change(noise: Array) -> Array:
        return example.change(example.model.split(noise[None, None]))[..., 0]

    def value(change: Array) -> Array:
        return statistic(example, example.clean + change)[0]

    if linearised:
        tangent = jax.jvp(change, (jnp.zeros_like(direction),), (direction,))[1]
        return derivative_at_zero(value, tangent, 2) / 2
    return derivative_at_zero(lambda noise: value(change(noise)), direction, 2) / 2


def _unit_by_unit(case: Case, statistic: Statistic, linearised: bool) -> Array:
    """½·Σ_j v_j·∂²/∂ξ_j² for each example and site: one pass for each unit, in little memory."""
    model, owners, variance = case.model, case.model.site_of_units, case.by_unit.variance
    size = min(model.units, max(block_entries() // model.width, 1), 256)

    def one(example: Case) -> Array:
        def term(unit: Array) -> Array:
            # A unit past the end gets a direction of zeros.
            direction = jax.nn.one_hot(unit, model.units, dtype=model.dtype)
            return variance[unit] * _along(example, statistic, linearised, direction)

        def add(total: Array, units: Array) -> tuple[Array, None]:
            return total.at[owners[units]].add(jax.vmap(term)(units)), None

        chunks = jnp.arange(0, model.units, size)[:, None] + jnp.arange(size)[None]
        shape = jax.eval_shape(statistic, example, example.clean).shape[1:]
        zeros = jnp.zeros((len(model.sites), *shape), model.dtype)
        return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, chunks)[0]

    return case.each(one, entries=size * model.width)


def taylor_terms(case: Case, hessian: str = "full") -> Array:
    """Each example's second-order penalty at each site, (n, sites)."""
    if case.is_head:
        return case.total(loss_term(case, 2))[:, None] / 2
    linearised = _is_linearised(case, hessian)
    if not linearised or jacobian_entries(case) > MAX_JACOBIAN:
        return _unit_by_unit(case, Case.losses, linearised)
    return case.each(
        lambda example: site_terms(case, gauss_newton_diagonals(example, jacobians(example, []))),
        entries=jacobian_entries(case),
    )


def probed_taylor(case: Case, key: Array, *, hessian: str, num_probes: int) -> Estimate:
    """Each site's second-order penalty, by Hutchinson's estimator with independent signs."""
    model, linearised, key = case.model, _is_linearised(case, hessian), as_threefry(key)
    sites, owners = len(model.sites), case.model.site_of_units
    size = min(sites * num_probes, max(block_entries() // model.width, 1))
    # Each site's mean variance stays outside the root, which has no gradient at a keep of 1.
    scales = jnp.stack([law.variance.mean() for law in case.noise])
    scale = scales[owners]
    lengths = safe_sqrt(
        jnp.where(scale > 0, case.by_unit.variance / jnp.where(scale > 0, scale, 1), 1)
    )

    def one(example: Case, row: Array) -> tuple[Array, Array]:
        def probe(index: Array) -> Array:
            own_key = jax.random.fold_in(jax.random.fold_in(key, row), index)
            signs = jax.random.rademacher(own_key, (model.units,), model.dtype)
            direction = jnp.where(owners == index // num_probes, signs * lengths, 0)
            return _along(example, Case.losses, linearised, direction)

        terms = map_rows(jax.vmap(probe), jnp.arange(sites * num_probes), size=size)
        return mean_and_variance(scales[:, None] * terms.reshape(sites, num_probes))

    means, variances = case.map(
        lambda block, rows: block.each(one, rows, entries=size * model.width), jnp.arange(len(case))
    )
    stderr = jnp.sqrt(jax.lax.stop_gradient(variances).mean(0) / len(case))
    return Estimate(means.mean(0), stderr, jnp.full(sites, num_probes), jnp.full(sites, True))


def gap_terms(case: Case) -> Array:
    """The inference gap to second order, (n, k, *positions)."""
    if case.is_head:
        return case.by_position(head_gap_terms)
    linearised = _is_linearised(case)
    if not linearised or jacobian_entries(case) > MAX_JACOBIAN:
        return _unit_by_unit(case, Case.outputs, linearised).sum(1)

    def one(example: Case) -> Array:
        slopes, clean = jnp.concatenate(jacobians(example, []), 1), example.clean
        covariance = matmul(slopes * case.by_unit.variance[None], slopes.T)

        def mixed(first: Array, second: Array) -> Array:
            def slope(z: Array) -> Array:
                return jax.jvp(case.outputs, (z,), (first.reshape(z.shape),))[1]

            return jax.jvp(slope, (clean,), (second.reshape(clean.shape),))[1][0]

        return jax.vmap(mixed)(jnp.eye(clean.size, dtype=clean.dtype), covariance).sum(0) / 2

    return case.each(one, entries=jacobian_entries(case))
