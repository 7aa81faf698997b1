"""Evaluating a jaxpr on NumPy arrays whose real entries are Python objects."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.extend import core

from dropreg.models.jaxprs import CALLS, Equation, bind, bodies, scan_layout
from dropreg.models.structure import MOVES

# An array, or None if this arithmetic cannot compute it.
Value = Any

# A guess at the length of a while loop.
_TURNS = 16
_CALLS = CALLS | {"custom_jvp_call", "custom_vjp_call"}
_INDEXING = MOVES | {"gather", "scatter", "dynamic_slice", "dynamic_update_slice", "tile"}
_RING = {"add": operator.add, "add_any": operator.add, "sub": operator.sub, "mul": operator.mul}
_TESTS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "neg": np.negative}


def _broadcast(
    x: np.ndarray, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: object
) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _dot(
    a: np.ndarray, b: np.ndarray, dimension_numbers: jax.lax.DotDimensionNumbers, **_: object
) -> np.ndarray:
    def arranged(
        x: np.ndarray, summed: Sequence[int], batch: Sequence[int]
    ) -> tuple[np.ndarray, list[int]]:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        sizes = [[x.shape[axis] for axis in axes] for axes in (batch, free, summed)]
        return x.transpose(*batch, *free, *summed).reshape(*map(math.prod, sizes)), sizes[1]

    (left, rows), (right, columns) = map(arranged, (a, b), *dimension_numbers)
    batch = [a.shape[axis] for axis in dimension_numbers[1][0]]
    return (left @ right.swapaxes(1, 2)).reshape([*batch, *rows, *columns])


# Alike for any kind of entry, and with nothing to compile.
_ANY_ENTRIES: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "iota": lambda shape, dimension, **_: _broadcast(
        np.arange(shape[dimension]), shape, [dimension]
    ),
    "reduce_sum": lambda x, axes, **_: x.sum(axes),
    "reduce_prod": lambda x, axes, **_: x.prod(axes),
    "reduce_and": lambda x, axes, **_: x.all(axes),
    "reduce_or": lambda x, axes, **_: x.any(axes),
    "cumsum": lambda x, axis, reverse: (
        np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    ),
    "dot_general": _dot,
    "square": lambda x: x * x,
    "stop_gradient": lambda x: x,
}
_ANY_ENTRIES |= {
    name: functools.partial(lambda function, *xs, **_: function(*xs), function)
    for name, function in (_RING | _LOGIC).items()
}
# What is the same on an integer that is a symbol as on a real number.
_POLYNOMIAL = _ANY_ENTRIES.keys() - {"and", "or", "not"} | {"convert_element_type", "integer_pow"}


def is_real(variable: Any) -> bool:
    return bool(jnp.issubdtype(variable.aval.dtype, jnp.floating))


def is_abstract(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def entrywise(function: Callable[..., object], *arrays: object) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def rounds(equation: Equation) -> bool:
    """Whether it narrows a float, or works in fewer bits than the 32 that JAX may pick unasked."""
    given, made = (
        [each.aval.dtype.itemsize for each in variables if is_real(each)]
        for variables in (equation.invars, equation.outvars)
    )
    return min(made, default=8) < max([4, *given])


def _solves_exactly(equation: Equation) -> bool:
    """As `jnp.linalg.solve` does. Another solver may stop early, or read half of the matrix."""
    source = equation.params["jaxprs"].solve.debug_info.func_filename
    return Path(source or "").match("jax/_src/lax/linalg.py")


def cost(equation: Equation) -> int:
    """About the operations on single numbers that it takes."""
    inner = sum(cost(each) for body in bodies(equation) for each in body.eqns)
    sizes = [math.prod(getattr(each.aval, "shape", ())) for each in equation.invars]
    own = max(math.prod(each.aval.shape) for each in (*equation.outvars, *equation.invars))
    if equation.primitive.name == "dot_general":
        own = max(own, math.isqrt(math.prod(sizes) * equation.outvars[0].aval.size))
    turns = _TURNS if equation.primitive.name == "while" else equation.params.get("length", 1)
    return inner * turns if inner else own


class Interpreter[Number]:
    """A subclass says what its numbers are, and what becomes of the operations that it lacks."""

    # Of single numbers, by the name of their primitive.
    functions: dict[str, Callable[..., Any]]

    def number(self, value: float) -> Number | None:
        raise NotImplementedError

    def compare(self, first: Number, second: Number) -> float:
        """A float with the sign of their difference."""
        raise NotImplementedError

    def best_pivot(self, column: Sequence[Number]) -> int:
        raise NotImplementedError

    def otherwise(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        raise NotImplementedError

    def numbers(self, values: npt.ArrayLike) -> Value:
        values = np.asarray(values, float)
        distinct, places = np.unique(values, return_inverse=True)
        return entrywise(self.number, distinct)[places.ravel()].reshape(values.shape)

    def _typed(self, variable: Any, value: Value) -> Value:
        if value is None or jnp.issubdtype(variable.aval.dtype, jax.dtypes.extended):
            return value
        value = np.asarray(value)
        if is_abstract(value):
            return value
        return self.numbers(value) if is_real(variable) else value.astype(variable.aval.dtype)

    def run(self, jaxpr: core.Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        given = zip((*jaxpr.constvars, *jaxpr.invars), (*jaxpr.consts, *inputs), strict=True)
        known = {variable: self._typed(variable, value) for variable, value in given}

        def read(atom: core.Var | core.Literal) -> Value:
            return self._typed(atom, atom.val) if isinstance(atom, core.Literal) else known[atom]

        for equation in (each for each in jaxpr.eqns if each.outvars):
            results = self.apply(equation, list(map(read, equation.invars)))
            known.update(
                zip(equation.outvars, map(self._typed, equation.outvars, results), strict=True)
            )
        return list(map(read, jaxpr.outvars))

    def apply(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.run(params.get("jaxpr") or params["call_jaxpr"], inputs)
        pairs = zip(equation.invars, inputs, strict=True)
        if name not in _POLYNOMIAL and any(is_abstract(v) and not is_real(at) for at, v in pairs):
            return self.otherwise(equation, inputs)
        if name == "scan" and params["length"]:
            return self._scan(equation, inputs)
        if not bodies(equation) and rounds(equation):
            return self.otherwise(equation, inputs)
        if name == "custom_linear_solve":
            return (self._solve if _solves_exactly(equation) else self.otherwise)(equation, inputs)
        if name == "select_n" and inputs[0] is not None:
            chosen = [inputs[1 + case] for case in np.unique(inputs[0].astype(int))]
            if len(chosen) == 1 or all(each is not None for each in inputs):
                return (
                    chosen if len(chosen) == 1 else [np.choose(inputs[0].astype(int), inputs[1:])]
                )
        if any(each is None for each in inputs):
            return self.otherwise(equation, inputs)
        if any(isinstance(each, jax.Array) for each in inputs):  # a key
            return list(bind(equation, *inputs))
        if name == "cond":
            return self.run(params["branches"][int(inputs[0])], inputs[1:])
        if name in _ANY_ENTRIES:
            if any(map(is_abstract, inputs)):
                inputs = [each if is_abstract(each) else self.numbers(each) for each in inputs]
            return [_ANY_ENTRIES[name](*inputs, **params)]
        if not any(map(is_abstract, inputs)):
            return self._on_integers(equation, inputs)
        found = self._on_reals(equation, inputs)
        return self.otherwise(equation, inputs) if found is None else found

    @staticmethod
    def _on_integers(equation: Equation, inputs: list[Value]) -> list[Value]:
        name = equation.primitive.name
        if name == "convert_element_type":
            return inputs
        return [_TESTS[name](*inputs)] if name in _TESTS else list(bind(equation, *inputs))

    def _on_reals(self, equation: Equation, inputs: list[Value]) -> list[Value] | None:
        name, params, gives_reals = (
            equation.primitive.name,
            equation.params,
            is_real(equation.outvars[0]),
        )
        if name in _TESTS:
            return [_TESTS[name](entrywise(self.compare, *inputs).astype(float), 0)]
        if name == "convert_element_type" and equation.outvars[0].aval.dtype == bool:
            return [entrywise(self.compare, *inputs, self.numbers(0)).astype(float) != 0]
        if name in self.functions and (gives_reals or name == "is_finite"):
            found = entrywise(self.functions[name], *inputs)
            return [found if gives_reals else found.astype(bool)]
        if not gives_reals:
            return None
        if name == "convert_element_type":
            return inputs
        if name == "integer_pow":
            return [entrywise(lambda x: self.power(x, params["y"]), *inputs)]
        if name in ("reduce_max", "reduce_min"):
            pairwise, (values,) = np.frompyfunc(self.functions[name[-3:]], 2, 1), inputs
            for axis in sorted(params["axes"], reverse=True):
                values = pairwise.reduce(values, axis)
            return [values]
        return self._move(equation, inputs) if name in _INDEXING else None

    def power(self, x: Any, exponent: int) -> Number:
        return x**exponent

    def _move(self, equation: Equation, inputs: list[Value]) -> list[Value] | None:
        """JAX moves the entries' places, and they are then looked up."""
        fill = equation.params.get("fill_value")
        entries: list[Number | None] = [self.number(math.nan if fill is None else float(fill))]
        places = []
        for variable, value in zip(equation.invars, inputs, strict=True):
            if is_abstract(value) != is_real(variable):
                return None
            if is_abstract(value):
                numbered = np.arange(value.size, dtype=variable.aval.dtype) + len(entries)
                entries += value.flat
                value = numbered.reshape(value.shape)
            places.append(value)
        if fill is not None:
            equation = equation.replace(params=equation.params | {"fill_value": 0})
        table = np.array(entries, object)
        moved = [np.nan_to_num(np.asarray(each)).astype(int) for each in bind(equation, *places)]
        return [table[at] if at.all() or entries[0] is not None else None for at in moved]

    def _scan(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        fixed, carried = scan_layout(equation)
        state, rows = inputs[fixed : fixed + carried], list[list[Value]]()
        order = slice(None, None, -1 if equation.params["reverse"] else 1)
        for step in range(equation.params["length"])[order]:
            slices = [
                None if each is None else each[step, ...] for each in inputs[fixed + carried :]
            ]
            results = self.run(equation.params["jaxpr"], [*inputs[:fixed], *state, *slices])
            state, rows = results[:carried], [*rows, results[carried:]]
        columns = zip(*rows[order], strict=True)
        return state + [None if any(v is None for v in c) else np.stack(c) for c in columns]

    def _solve(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        """Gauss–Jordan elimination on the matrix of the system's own product."""
        count, target = equation.params["const_lengths"].matvec, inputs[-1]
        if len(equation.outvars) > 1 or any(each is None for each in (target, *inputs[:count])):
            return self.otherwise(equation, inputs)
        product, size = equation.params["jaxprs"].matvec, target.size
        basis = self.numbers(np.eye(size)).reshape(size, *target.shape)
        columns = [self.run(product, [*inputs[:count], unit])[0] for unit in basis]
        if any(each is None for each in columns):
            return self.otherwise(equation, inputs)
        rows = np.stack([each.ravel() for each in (*columns, target)], 1)
        for at in range(size):
            pivot = at + self.best_pivot(rows[at:, at].tolist())
            rows[[at, pivot]] = rows[[pivot, at]]
            rows[at] = rows[at] / rows[at, at : at + 1]
            for other in (each for each in range(size) if each != at):
                if not rows[other, at].is_zero():
                    rows[other, at:] -= rows[other, at : at + 1] * rows[at, at:]
        return [rows[:, -1].reshape(target.shape)]
