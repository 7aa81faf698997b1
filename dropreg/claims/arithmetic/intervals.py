"""A function's true value on one instance, as an interval, in arithmetic of 384 bits.

What has no such arithmetic, as a matrix decomposition or one of the library's own routes, is run in
float64, and its interval is widened by an estimate of its error.
"""

import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import flint
import jax
import jax.numpy as jnp
import numpy as np
from flint import arb

from dropreg.claims.arithmetic.interpreter import (
    Equation,
    Interpreter,
    Value,
    bodies,
    cost,
    entrywise,
    is_abstract,
    is_real,
)
from dropreg.core.numerics import stated_accuracy
from dropreg.models.flatten import bind

_BITS = 384
# A constant such as 1/3 was rounded before it reached us, perhaps more than once.
ROUNDING = 2.0**-49
# An operation that takes more steps than this is left to float64.
MOST_COST = 2_000_000
_NUDGES, _MARGIN, _FLOAT32 = 8, 100, 1e-4
# Intervals that overlap are a tie only if they are narrower than this.
_TIE = 1e-11
# The precision is global.
_LOCK = threading.Lock()


def _larger(x: arb, y: arb) -> arb:
    return x if x >= y else y if y >= x else x.max(y)


def _not_below_zero(x: arb) -> arb:
    return x.nonnegative_part() if x.contains(0) else x


def _divide(x: arb, y: arb) -> arb:
    if y.is_zero() and (x > 0 or x < 0):
        return arb.pos_inf() if x > 0 else arb.neg_inf()
    return x / y


def _log(x: arb) -> arb:
    return arb.neg_inf() if x.is_zero() else x.log()


def _multiply(x: arb, exponent: int) -> arb:
    """Unlike Arb's own power, this takes an interval that holds 0."""
    return (
        _divide(arb(1), _multiply(x, -exponent))
        if exponent < 0
        else math.prod([x] * exponent, start=arb(1))
    )


def _power(x: arb, y: arb) -> arb:
    if y.is_integer() and abs(y) < 100:
        return _multiply(x, int(y.unique_fmpz()))  # type: ignore[arg-type]
    return (x.abs_upper() ** y).union(arb(0)) if x.contains(0) and y > 0 else x**y


def midpoints(values: np.ndarray) -> np.ndarray:
    return entrywise(float, values).astype(float)


def radii(values: np.ndarray) -> np.ndarray:
    return entrywise(lambda x: float(x.rad()), values).astype(float)


def widened(values: np.ndarray, errors: Any) -> np.ndarray:
    return entrywise(lambda x, error: arb(x, error) if math.isfinite(x) else arb(x), values, errors)


def _within(equation: Equation) -> Iterator[Equation]:
    yield equation
    for body in bodies(equation):
        for each in body.eqns:
            yield from _within(each)


def stated_accuracy_within(equation: Equation) -> float:
    return max(stated_accuracy(str(each.source_info.name_stack)) for each in _within(equation))


def _accuracy(equation: Equation) -> float:
    types = (out.aval.dtype for each in _within(equation) for out in each.outvars)
    return max(
        stated_accuracy_within(equation), _FLOAT32 * any(each == np.float32 for each in types)
    )


@lru_cache(256)
def _in_float64(equation: Equation) -> tuple[Callable[..., Any], float]:
    axes = tuple(0 if is_real(each) else None for each in equation.invars)
    return jax.jit(jax.vmap(partial(bind, equation), axes, axis_size=1 + _NUDGES)), _accuracy(
        equation
    )


def is_sealed(equation: Equation) -> bool:
    """Whether it is one of the library's routes, whose series and sums are cut for float64."""
    return equation.params.get("name") in ("_compiled", "_minimiser", "_whole")


class Intervals(Interpreter):
    """`unsure` is set once a comparison could not be decided."""

    def __init__(self) -> None:
        self.unsure, self._rng = False, np.random.default_rng(0)
        named: tuple[str, ...] = (
            "exp",
            "expm1",
            "log1p",
            "tanh",
            "sin",
            "cos",
            "tan",
            "erf",
            "erfc",
            "lgamma",
        )
        named += ("sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh", "digamma")
        self.functions = {name: operator.methodcaller(name) for name in named} | {
            "div": _divide,
            "log": _log,
            "pow": _power,
            "abs": abs,
            "max": _larger,
            "min": lambda x, y: -_larger(-x, -y),
            "sqrt": lambda x: _not_below_zero(x).sqrt(),
            "rsqrt": lambda x: _divide(arb(1), x.sqrt()),
            "logistic": lambda x: 1 / (1 + (-x).exp()),
            "sign": lambda x: arb(self.compare(x, arb(0))),
            "floor": self._floor,
            "ceil": lambda x: -self._floor(-x),
            "is_finite": lambda x: x.is_finite(),
        }

    power = staticmethod(_multiply)

    def number(self, value: float) -> arb:
        is_short = not math.isfinite(value) or (math.frexp(value)[0] * 2**32).is_integer()
        return arb(value) if is_short else arb(value, abs(value) * ROUNDING)

    def compare(self, first: arb, second: arb) -> float:
        if first is second and first.is_finite():  # as in a test for NaN
            return 0
        if first < second or first > second:
            return -1 if first < second else 1
        if first.is_nan() or second.is_nan():
            return math.nan
        self.unsure |= float(first.rad() + second.rad()) > _TIE * max(abs(float(first)), 1)
        return 0

    def _floor(self, x: arb) -> arb:
        nearest = (x.mid() + 0.5).floor()
        return nearest - (self.compare(x, nearest) < 0)

    def best_pivot(self, column: Sequence[arb]) -> int:
        return int(np.argmax([abs(float(each)) for each in column]))

    def apply(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        name = equation.primitive.name
        if any(map(is_abstract, inputs)):
            is_call = bodies(equation) and name != "scan"
            if is_sealed(equation) or (not is_call and cost(equation) > MOST_COST):
                return self.otherwise(equation, inputs)
        return super().apply(equation, inputs)

    @np.errstate(all="ignore")
    def otherwise(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        function, accuracy = _in_float64(equation)

        def nudged(variable: Any, value: Value) -> Any:
            if not is_real(variable):
                return value
            centre, shares = midpoints(value), self._rng.uniform(-1, 1, (1 + _NUDGES, *value.shape))
            shares[0] = 0
            # Towards 0, so that a keep stays below 1.
            moved = centre * (1 - np.abs(shares) * (ROUNDING + accuracy / _MARGIN))
            spread = radii(value)
            self.unsure |= bool((spread > 1e-3 * np.abs(centre).max(initial=1)).any())
            return (moved + shares * spread).astype(variable.aval.dtype)

        results = []
        for variable, values in zip(
            equation.outvars, function(*map(nudged, equation.invars, inputs)), strict=True
        ):
            if not is_real(variable):
                self.unsure |= bool(jnp.issubdtype(values.dtype, jnp.complexfloating))
                results.append(values[0])
                continue
            values = np.asarray(values, float)
            moves = np.fmax.reduce(np.abs(values - values[:1]), 0)
            errors = _MARGIN * moves + (accuracy + _MARGIN * ROUNDING) * np.abs(values[0])
            if not is_sealed(equation):  # a decomposition errs in proportion to its largest entry
                errors += (
                    _MARGIN
                    * ROUNDING
                    * np.abs(np.nan_to_num(values[0], posinf=0, neginf=0)).max(initial=0)
                )
            results.append(widened(values[0], errors))
        return results


def enclose(
    jaxpr: Any, inputs: Sequence[tuple[np.ndarray, float]], finish: Callable[..., Any]
) -> tuple[Any, bool]:
    """`finish` of the results on values with these errors, and whether that can be trusted."""
    with _LOCK, flint.ctx.workprec(_BITS):
        interpreter = Intervals()
        # An instance is the decimals that are printed for it.
        arrays = [
            entrywise(lambda x, error: arb(repr(x)) + arb(0, error), x, error)
            if x.dtype.kind == "f"
            else x
            for x, error in inputs
        ]
        return finish(*interpreter.run(jaxpr, arrays)), not interpreter.unsure
