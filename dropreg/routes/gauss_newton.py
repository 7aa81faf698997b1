"""The diagonal of JᵀHJ anywhere in a network: from its Jacobian, or from random probes."""

from collections.abc import Callable
from typing import Any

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


def check_derivatives(case: Case) -> None:
    if not is_linear(case.model) and (node := structure.false_derivative(case.runner.graph)):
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


def _directions(example: Case) -> Callable[[Array], list[Array]]:
    """From a key to two changes in the logits whose outer product has mean H, or one for both."""
    clean, objective = example.clean, example.objective

    def signs(key: Array) -> Array:
        return jax.random.rademacher(key, clean.shape, clean.dtype)

    if (objective.activation, objective.loss) == ("softmax", "cross_entropy"):
        root = jnp.exp(jax.nn.log_softmax(clean, axis=1) / 2)

        def one(key: Array) -> list[Array]:
            # Unlike a label drawn from the model, this moves every class each time.
            step = root * signs(key)
            return [safe_sqrt(example.weights)[:, None] * (step - root**2 * step.sum(1)[:, None])]

        return one

    _, bend = jax.linearize(jax.grad(lambda z: example.losses(z)[0]), clean)
    # Any positive scale is unbiased. The root of the size of H's rows leaves little variance.
    rows = sum(jnp.abs(bend(signs(key))) for key in jax.random.split(jax.random.key(0), 4))
    scale = jax.lax.stop_gradient(jnp.sqrt(rows + 1e-12 * jnp.max(rows) + 1e-30))
    return lambda key: [signs(key) * scale, bend(signs(key) / scale)]


def key_for(key: Array, row: Array) -> Array:
    """For an example's probes, apart from the masks that the same key draws."""
    return jax.random.fold_in(jax.random.fold_in(as_threefry(key), 2**30), row)


def probe(example: Case, taps: list[int], read: Callable[[list[Array]], Any], keys: Array) -> Any:
    """`read` of an unbiased sample of `diagonals` for each key, stacked."""
    gradients, directions = _pull_back(example, taps), _directions(example)

    def one(key: Array) -> Any:
        sides = [gradients(direction) for direction in directions(key)]
        return read(list(map(jnp.multiply, sides[0], sides[-1])))

    def block(keys: Array) -> Any:
        progress.report(example.model.is_large, "second order", "probes", len(keys))
        return jax.vmap(one)(jax.random.wrap_key_data(keys))

    size = block_entries() // example.model.width
    return map_rows(block, jax.random.key_data(keys), size=size)
