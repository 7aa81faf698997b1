"""The diagonal of JᵀHJ anywhere in a network: from its Jacobian, or from random probes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.core import progress
from dropreg.core.blocks import map_rows
from dropreg.core.devices import block_entries
from dropreg.core.masks import as_threefry
from dropreg.core.numerics import matmul, safe_sqrt
from dropreg.models import structure
from dropreg.models.linear import is_linear
from dropreg.models.runner import MAX_JACOBIAN
from dropreg.routes.case import Case

# A large model's Jacobian takes a backward pass for each logit, so more than these are probed.
_FEW_LOGITS = 16
_CONVEX_IN_EACH = [("identity", "squared"), ("sigmoid", "cross_entropy"), ("exp", "poisson")]


def has_derivatives(case: Case) -> bool:
    return is_linear(case.model) or not structure.false_derivative(case.runner.graph)


def check_derivatives(case: Case) -> None:
    if not has_derivatives(case) and (node := structure.false_derivative(case.runner.graph)):
        raise ValueError(
            f"second-order terms need true derivatives, and a {node.kind} follows dropout in "
            f"{node.scope or 'the model'}; use penalty.monte_carlo or mc_dropout"
        )


def jacobian_entries(case: Case) -> int:
    return case.model.num_logits * max(case.model.num_logits, case.model.width)


def jacobian_fits(case: Case) -> bool:
    return jacobian_entries(case) <= MAX_JACOBIAN


def jacobian_is_cheap(case: Case) -> bool:
    return case.model.num_logits <= _FEW_LOGITS if case.model.is_large else jacobian_fits(case)


def _pull_back(example: Case, taps: list[int]) -> Callable[[Array], list[Array]]:
    """From a direction in the logits to its gradient in each site's ξ, and then in each tap."""
    check_derivatives(example)
    runner = example.runner
    shifts = {value: runner.graph.zeros(value) for value in taps}
    z, pull_back = jax.vjp(
        lambda *free: runner.finish(example.frontier, *free), runner.ones(), shifts
    )

    def gradients(direction: Array) -> list[Array]:
        by_site, by_tap = pull_back(direction.reshape(z.shape))
        return [part.ravel().astype(z.dtype) for part in by_site + [by_tap[tap] for tap in taps]]

    return gradients


def jacobians(example: Case, taps: list[int]) -> list[Array]:
    """Of the logits in each site's ξ and then in each tapped value, all (logits, entries)."""
    return jax.vmap(_pull_back(example, taps))(
        jnp.eye(example.clean.size, dtype=example.clean.dtype)
    )


def diagonals(example: Case, taps: list[int]) -> list[Array]:
    """Likewise the diagonal of JᵀHJ, (entries,)."""
    clean = example.clean
    hessian = jax.hessian(lambda z: example.losses(z.reshape(clean.shape))[0])(clean.ravel())
    return [(part * matmul(hessian, part)).sum(0) for part in jacobians(example, taps)]


def directions(case: Case) -> Callable[[Array], list[Array]]:
    """From random signs to two changes in the logits whose outer product has mean H, or one."""
    clean, form = case.clean, (case.objective.activation, case.objective.loss)
    if form == ("softmax", "cross_entropy"):
        root = jnp.exp(jax.nn.log_softmax(clean, axis=1) / 2)

        def one(signs: Array) -> list[Array]:
            # Unlike a label drawn from the model, this moves every class each time.
            step = root * signs
            return [safe_sqrt(case.weights)[:, None] * (step - root**2 * step.sum(1)[:, None])]

        return one

    _, bend = jax.linearize(jax.grad(lambda z: case.losses(z).sum()), clean)
    if form in _CONVEX_IN_EACH:
        return lambda signs: [signs * safe_sqrt(bend(jnp.ones_like(clean)))]
    # Any positive scale is unbiased. The root of the size of H's rows leaves little variance.
    rows = sum(jnp.abs(bend(_signs(key, clean))) for key in jax.random.split(jax.random.key(0), 4))
    scale = jax.lax.stop_gradient(jnp.sqrt(rows + 1e-12 * jnp.max(rows) + 1e-30))
    return lambda signs: [signs * scale, bend(signs / scale)]


def _signs(key: Array, like: Array) -> Array:
    return jax.random.rademacher(key, like.shape, like.dtype)


def key_for(key: Array, row: Array) -> Array:
    """For an example's probes, apart from the masks that the same key draws."""
    return jax.random.fold_in(jax.random.fold_in(as_threefry(key), 2**30), row)


def probe[Result](
    example: Case, taps: list[int], read: Callable[[list[Array]], Result], keys: Array
) -> Result:
    """`read` of an unbiased sample of `diagonals` for each key, stacked."""
    gradients, along = _pull_back(example, taps), directions(example)

    def one(key: Array) -> Result:
        sides = [gradients(direction) for direction in along(_signs(key, example.clean))]
        return read(list(map(jnp.multiply, sides[0], sides[-1])))

    def block(keys: Array) -> Result:
        progress.report(example.model.is_large, "second order", "probes", len(keys))
        return jax.vmap(one)(jax.random.wrap_key_data(keys))

    size = block_entries() // example.model.width
    return map_rows(block, jax.random.key_data(keys), size=size)
