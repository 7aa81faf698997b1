"""A conjecture's hypothesis: which instances meet it, and how far the others are from doing so."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from dropreg.core.aliases import PyTree
from dropreg.models.jaxprs import Equation, bind

# For a condition that gives no hint of how to change it.
_FAR = 1e6
_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "concatenate", "stack", "slice"}


class _Gaps(NamedTuple):
    """How much the numbers in a condition must change for it to be true, and to be false."""

    to_true: Array
    to_false: Array


def _plain(truth: Array) -> _Gaps:
    return _Gaps(jnp.where(truth, 0.0, _FAR), jnp.where(truth, _FAR, 0.0))


def _gaps(
    equation: Equation, inputs: list[Array], known: list[_Gaps | None], truth: Array
) -> _Gaps:
    name, plain = equation.primitive.name, _plain(truth)
    if name in ("lt", "le", "gt", "ge", "eq", "ne") and None in known:
        excess = jnp.asarray(inputs[0], float) - jnp.asarray(inputs[1], float)
        if name in ("eq", "ne"):
            equal = _Gaps(jnp.abs(excess), jnp.where(excess == 0, _FAR, 0.0))
            return equal if name == "eq" else _Gaps(*equal[::-1])
        excess = excess if name[0] == "l" else -excess
        return _Gaps(jax.nn.relu(excess), jax.nn.relu(-excess))
    if not known or any(each is None for each in known):
        return plain
    true, false = zip(*known, strict=True)
    if name in _MOVES:
        return _Gaps(*bind(equation, *true), *bind(equation, *false))
    axes = equation.params.get("axes")
    rules: dict[str, Callable[[], Sequence[Array]]] = {
        "and": lambda: (jnp.add(*true), jnp.minimum(*false)),
        "or": lambda: (jnp.minimum(*true), jnp.add(*false)),
        "not": lambda: (*false, *true),
        "convert_element_type": lambda: (*true, *false),
        "reduce_and": lambda: (true[0].sum(axes), false[0].min(axes, initial=_FAR)),
        "reduce_or": lambda: (true[0].min(axes, initial=_FAR), false[0].sum(axes)),
    }
    return _Gaps(*rules[name]()) if name in rules else plain


def _run(
    jaxpr: core.Jaxpr, inputs: Sequence[tuple[Array, _Gaps | None]]
) -> list[tuple[Array, _Gaps | None]]:
    def given(value: Array) -> tuple[Array, _Gaps | None]:
        return value, _plain(value) if jax.typeof(value).dtype == bool else None

    known = dict(zip(jaxpr.constvars, map(given, jaxpr.consts), strict=True))
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: core.Var | core.Literal) -> tuple[Array, _Gaps | None]:
        return given(atom.val) if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        pairs = list(map(read, equation.invars))
        values, gaps = [value for value, _ in pairs], [gap for _, gap in pairs]
        if equation.primitive.name == "jit":
            results = _run(equation.params["jaxpr"], pairs)
        else:
            results = list(map(given, bind(equation, *values)))
            if len(results) == 1 and results[0][1] is not None:
                results = [(results[0][0], _gaps(equation, values, gaps, results[0][0]))]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


class Assumption:
    """A function of some of the variables that gives conditions, all of which must be true."""

    def __init__(self, function: Callable[..., PyTree], variables: Sequence[str]) -> None:
        if not callable(function):
            raise TypeError("assume must be a function of the variables; text goes in assumptions")
        self._function, self._names = function, list(inspect.signature(function).parameters)
        if unknown := set(self._names) - set(variables):
            raise TypeError(f"assume takes {min(unknown)}, which is not a declared variable")

    def __call__(self, point: Mapping[str, Array | np.ndarray]) -> Array:
        found = self._function(**{name: point[name] for name in self._names})
        conditions = list(map(jnp.asarray, jax.tree.leaves(found)))
        if not conditions or any(each.dtype != bool for each in conditions):
            raise TypeError("assume must give a condition, such as x > 0, or a tuple of them")
        return jnp.stack([each.all() for each in conditions]).all()

    def distance(self, point: Mapping[str, Array | np.ndarray]) -> Array:
        """0 where it is met. It is read off the comparisons in the function, and has a gradient."""
        inputs = [(leaf, None) for leaf in jax.tree.leaves(point)]
        ((_, gaps),) = _run(jax.make_jaxpr(self.__call__)(point), inputs)
        assert gaps is not None
        return gaps.to_true
