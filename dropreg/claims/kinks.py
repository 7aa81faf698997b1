"""Finding the instances at which a conjecture's function changes branch as t reaches 0."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from dropreg.claims.arithmetic import intervals
from dropreg.claims.arithmetic.interpreter import is_real
from dropreg.claims.space import SearchSpace
from dropreg.claims.trials import Points, Trial, count, take
from dropreg.core.aliases import PyTree
from dropreg.models.jaxprs import CALLS, Equation, bind, scan_layout, within

# In two rounds, as a share of the first interval cannot name every float within it.
_HALVINGS = 40, 24
# Not 0, by which the sides may divide.
_T = 2.0**-100
# The assumption must hold throughout this distance from a kink.
_MARGIN = 1e-9

# Which branch an operation on real numbers takes, from its inputs and parameters.
_BRANCHES: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("abs", "sign"), lambda x, **_: jnp.sign(x)),
    **dict.fromkeys(("max", "min", "lt", "le", "gt", "ge"), lambda x, y, **_: jnp.sign(x - y)),
    **dict.fromkeys(("floor", "ceil"), lambda x, **_: jnp.floor(x)),
    "round": lambda x, **_: jnp.round(x),
    "clamp": lambda low, x, high: jnp.sign(x - low) + jnp.sign(x - high),
    "reduce_max": lambda x, axes, **_: x == x.max(axes, keepdims=True),
    "reduce_min": lambda x, axes, **_: x == x.min(axes, keepdims=True),
    "sort": lambda x, *_, dimension, **__: jnp.argsort(x, dimension),
    "top_k": lambda x, **_: jnp.argsort(x),
}


def _branches(equation: Equation) -> bool:
    return equation.primitive.name in _BRANCHES and is_real(equation.invars[0])


def _run(jaxpr: core.Jaxpr, inputs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Its results, and the branches that were taken."""
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*jaxpr.consts, *inputs), strict=True))
    taken: list[Array] = []

    def read(atom: core.Var | core.Literal) -> Array:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        name, params, values = (
            equation.primitive.name,
            equation.params,
            [*map(read, equation.invars)],
        )
        if name in CALLS | {"custom_jvp_call", "custom_vjp_call"}:
            results, inner = _run(params.get("jaxpr") or params["call_jaxpr"], values)
        elif name == "scan":
            results, inner = _scan(equation, values)
        else:
            results = [*bind(equation, *values)]
            inner = [_BRANCHES[name](*values, **params)] if _branches(equation) else []
        taken += inner
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)], taken


def _scan(equation: Equation, inputs: list[Array]) -> tuple[list[Array], list[Array]]:
    params, (fixed, carried) = equation.params, scan_layout(equation)

    def step(state: list[Array], slices: list[Array]) -> tuple[list[Array], PyTree]:
        results, taken = _run(params["jaxpr"], [*inputs[:fixed], *state, *slices])
        return results[:carried], (results[carried:], taken)

    state, rest = inputs[fixed : fixed + carried], inputs[fixed + carried :]
    state, (rows, taken) = jax.lax.scan(step, state, rest, params["length"], params["reverse"])
    return [*state, *rows], taken


@partial(jax.jit, static_argnums=0)
@partial(jax.vmap, in_axes=(None, 0))
def _pattern(trial: Trial, point: dict[str, Array]) -> Array:
    point = point | {"t": jnp.asarray(_T)}
    _, taken = _run(jax.make_jaxpr(trial.sides)(point, None), jax.tree.leaves(point))
    columns = [jnp.ravel(each).astype(float) for each in taken]
    return jnp.nan_to_num(jnp.concatenate([jnp.zeros(1), *columns]))


def _surely_meets(trial: Trial, point: Points) -> bool:
    """An assumption such as x ≠ 0 is there to leave a kink out, and rounding can slip past it."""
    assert trial.assumption is not None
    arrays = take(point, 0)
    inputs = [(np.asarray(arrays[name]), _MARGIN) for name in sorted(arrays)]
    return all(intervals.enclose(jax.make_jaxpr(trial.assumption)(arrays), inputs, bool))


def _bisect(
    space: SearchSpace, starts: Points, ends: Points, halvings: int
) -> tuple[Points, Points]:
    first = np.asarray(_pattern(space.trial, starts))
    low, high = np.zeros(len(first)), np.ones(len(first))
    for _ in range(halvings):
        middle = (low + high) / 2
        same = (
            np.asarray(_pattern(space.trial, space.between(starts, ends, middle))) == first
        ).all(1)
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    return space.between(starts, ends, low), space.between(starts, ends, high)


def brackets(space: SearchSpace, starts: Points) -> tuple[Points, Points] | None:
    """Pairs that only rounding separates, with a change of branch between them."""
    trial, number = space.trial, count(starts)
    (whole,) = trial.traced(starts | {"t": np.ones(number)}).sealed.eqns
    if not any(map(_branches, within(whole))):
        return None
    near, far = starts, take(starts, np.roll(np.arange(number), 1))
    for halvings in _HALVINGS:
        near, far = _bisect(space, near, far, halvings)
    differ = (np.asarray(_pattern(trial, near)) != np.asarray(_pattern(trial, far))).any(1)
    rows = np.flatnonzero(differ & space.allows(near) & space.allows(far))
    if trial.assumption:
        rows = rows[[_surely_meets(trial, take(near, [row])) for row in rows]]
    return (take(near, rows), take(far, rows)) if len(rows) else None
