"""Reading and running the equations of a jaxpr."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core

# A `JaxprEqn`, whose types JAX leaves abstract.
Equation = Any
type ValueType = jax.core.ShapedArray | jax.ShapeDtypeStruct

# Each of these only runs its body.
CALLS = {"jit", "remat2", "closed_call", "core_call", "eval_jaxpr"}


def bodies(equation: Equation) -> list[core.Jaxpr]:
    return list(core.jaxprs_in_params(equation.params))


def within(equation: Equation) -> Iterator[Equation]:
    """The equation itself, and then all those in its bodies, at any depth."""
    yield equation
    for body in bodies(equation):
        for each in body.eqns:
            yield from within(each)


def bind(equation: Equation, *inputs: Array) -> Sequence[Array]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def scan_layout(equation: Equation) -> tuple[int, int]:
    """How many of a scan's inputs are the same at every step, and how many then are its state."""
    body = equation.params["jaxpr"]

    def whole(outer: Sequence[Any], inner: Sequence[ValueType]) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

    carried = whole(equation.outvars, body.out_avals)
    return whole(equation.invars, body.in_avals) - carried, carried


def fan_in(equation: Equation) -> int:
    """How many products are summed for each entry of its result."""
    if equation.primitive.name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        return math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
    if equation.primitive.name == "conv_general_dilated":
        kernel, layout = equation.invars[1].aval, equation.params["dimension_numbers"].rhs_spec
        return kernel.size // kernel.shape[layout[0]]
    return 1
