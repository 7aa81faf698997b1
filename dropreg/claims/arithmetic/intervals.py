"""A function's true value on one instance, as an interval, in arithmetic of 384 bits.

What has no such arithmetic, as a matrix decomposition or one of the library's own routes, is run in
float64, and its interval is widened by an estimate of its error.
"""

import math
import operator
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import flint
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from flint import arb
from jax import Array
from jax.extend import core

from dropreg.claims.arithmetic.interpreter import (
    Interpreter,
    Value,
    cost,
    entrywise,
    is_abstract,
    is_real,
    rounds,
)
from dropreg.core.numerics import stated_accuracy
from dropreg.models.jaxprs import Equation, bind, bodies, within

_BITS = 384
# So many halvings of 1 give a number beside 0, at which even a logarithm is huge.
_BESIDE = 2**100
# A constant such as 1/3 was rounded before it reached us, perhaps more than once.
ROUNDING = 2.0**-49
# An operation that takes more steps than this is left to float64.
MOST_COST = 2_000_000
_NUDGES, _MARGIN, _FLOAT32, _UNDERFLOW = 8, 100, 1e-4, 1e-300
# Intervals that overlap are a tie only if they are narrower than this.
_TIE, _RIGOROUS_TIE = 1e-11, 1e-100
# The precision is global.
_LOCK = threading.Lock()


class NotRigorous(Exception):
    pass


@jax.jit
def anywhere_within(error: Array) -> Array:
    """Zeros, to add to a result. In interval arithmetic they have this radius."""
    return jnp.zeros_like(error)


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


def midpoints(values: np.ndarray) -> np.ndarray:
    return entrywise(float, values).astype(float)


def radii(values: np.ndarray) -> np.ndarray:
    return entrywise(lambda x: float(x.rad()), values).astype(float)


def widened(values: np.ndarray, errors: float | np.ndarray) -> np.ndarray:
    return entrywise(lambda x, error: arb(x, error) if math.isfinite(x) else arb(x), values, errors)


def stated_accuracy_within(equation: Equation) -> float:
    return max(stated_accuracy(str(each.source_info.name_stack)) for each in within(equation))


def has_float32(equation: Equation) -> bool:
    return any(out.aval.dtype == np.float32 for each in within(equation) for out in each.outvars)


def narrows(equation: Equation) -> bool:
    """Whether a cast within it throws digits away, other than those of a Python number."""
    return any(
        each.primitive.name == "convert_element_type"
        and is_real(each.invars[0])
        and not each.invars[0].aval.weak_type
        and rounds(each)
        for each in within(equation)
    )


def divides_in_float32(equation: Equation) -> bool:
    """Without having been asked to, as in a mean of booleans."""
    divisions = (each for each in within(equation) if each.primitive.name == "div")
    return any(map(has_float32, divisions)) and not (is_sealed(equation) or narrows(equation))


def _accuracy(equation: Equation) -> float:
    return max(stated_accuracy_within(equation), _FLOAT32 * has_float32(equation))


@lru_cache(256)
def _in_float64(equation: Equation) -> tuple[Callable[..., Sequence[Array]], float]:
    axes = tuple(0 if is_real(each) else None for each in equation.invars)
    return jax.jit(jax.vmap(partial(bind, equation), axes, axis_size=1 + _NUDGES)), _accuracy(
        equation
    )


def is_sealed(equation: Equation) -> bool:
    """Whether it is one of the library's routes, whose series and sums are cut for float64."""
    return equation.params.get("name") in ("_compiled", "_minimiser", "_whole")


class Intervals(Interpreter[arb]):
    """`unsure` is set once a comparison could not be decided.

    If `rigorous`, a division by 0 is undefined, and leaving float64's range in an operation that
    is run in float64 raises NotRigorous.
    """

    def __init__(self, rigorous: bool) -> None:
        self.unsure, self._rigorous, self._rng = False, rigorous, np.random.default_rng(0)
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
            "pow": self._pow,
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
        if rigorous:
            self.functions |= {"div": operator.truediv, "rsqrt": lambda x: 1 / x.sqrt()}

    def power(self, x: arb, exponent: int) -> arb:
        """Unlike Arb's own power, this takes an interval that holds 0."""
        positive = math.prod([x] * abs(exponent), start=arb(1))
        return self.functions["div"](arb(1), positive) if exponent < 0 else positive

    def _pow(self, x: arb, y: arb) -> arb:
        if y.is_integer() and abs(y) < 100:
            return self.power(x, int(y.unique_fmpz()))  # type: ignore[arg-type]
        return (x.abs_upper() ** y).union(arb(0)) if x.contains(0) and y > 0 else x**y

    def numbers(self, values: npt.ArrayLike) -> Value:
        if (values := np.asarray(values)).dtype != np.float32:
            return super().numbers(values)
        is_short = (np.frexp(values)[0] * 2**12 % 1 == 0) | (values == np.round(values))
        return widened(values.astype(float), np.where(is_short, 0, np.abs(values) * 2.0**-22))

    def number(self, value: float) -> arb:
        is_short = not math.isfinite(value) or (math.frexp(value)[0] * 2**32).is_integer()
        return arb(value) if is_short else arb(value, abs(value) * ROUNDING)

    def compare(self, first: arb, second: arb) -> float:
        if first is second and (first.is_finite() or first > 0 or first < 0):  # a test for NaN
            return 0
        if first < second or first > second:
            return -1 if first < second else 1
        if first.is_nan() or second.is_nan():
            self.unsure |= self._rigorous  # it may stand for a number that is not known
            return math.nan
        size = abs(float(first))
        widest = _RIGOROUS_TIE * size if self._rigorous else _TIE * max(size, 1)
        self.unsure |= float(first.rad() + second.rad()) > widest
        return 0

    def _floor(self, x: arb) -> arb:
        nearest = (x.mid() + 0.5).floor()
        return nearest - (self.compare(x, nearest) < 0)

    def best_pivot(self, column: Sequence[arb]) -> int:
        return int(np.argmax([abs(float(each)) for each in column]))

    def apply(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        name = equation.primitive.name
        if equation.params.get("name") == "anywhere_within":
            return [entrywise(lambda error: arb(0, error.abs_upper()), *inputs)]
        if any(map(is_abstract, inputs)):
            is_call = bodies(equation) and name != "scan"
            if is_sealed(equation) or (not is_call and cost(equation) > MOST_COST):
                return self.otherwise(equation, inputs)
        return super().apply(equation, inputs)

    @np.errstate(all="ignore")
    def otherwise(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        given = [x for each in inputs if is_abstract(each) for x in each.flat]
        if self._rigorous and not all(x.is_zero() or _UNDERFLOW < abs(x) < 1e300 for x in given):
            raise NotRigorous
        function, accuracy = _in_float64(equation)
        # In float64, an error that it states for itself would be lost.
        self.unsure |= any(e.params.get("name") == "anywhere_within" for e in within(equation))

        def nudged(variable: Any, value: Value) -> np.ndarray:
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
                self.unsure |= self._rigorous and bool((values != values[:1]).any())
                results.append(values[0])
                continue
            values = np.asarray(values, float)
            if self._rigorous and not np.isfinite(values).all():
                raise NotRigorous
            moves = np.fmax.reduce(np.abs(values - values[:1]), 0)
            errors = _MARGIN * moves + (accuracy + _MARGIN * ROUNDING) * np.abs(values[0])
            errors += _UNDERFLOW * bool(bodies(equation))
            if not is_sealed(equation):  # a decomposition errs in proportion to its largest entry
                errors += (
                    _MARGIN
                    * ROUNDING
                    * np.abs(np.nan_to_num(values[0], posinf=0, neginf=0)).max(initial=0)
                )
            results.append(widened(values[0], errors))
        return results


def enclose[Result](
    jaxpr: core.Jaxpr,
    inputs: Sequence[tuple[np.ndarray, float | np.ndarray]],
    finish: Callable[..., Result],
    rigorous: bool = False,
    leanings: Sequence[np.ndarray] | None = None,
) -> tuple[Result, bool]:
    """`finish` of the results on values with these errors, and whether that can be trusted.

    Args:
        leanings: For each input, −1, 0 or 1: the way to move it, by far less than any float.
    """
    with _LOCK, flint.ctx.workprec(_BITS):
        interpreter = Intervals(rigorous)

        def number(x: float, error: float, leaning: float) -> arb:
            # An instance is the decimals that are printed for it.
            return arb(repr(x)) + arb(0, error) + leaning * arb(2) ** -_BESIDE

        arrays = [
            entrywise(number, x, error, leaning) if x.dtype.kind == "f" else x
            for (x, error), leaning in zip(inputs, leanings or [0] * len(inputs), strict=True)
        ]
        return finish(*interpreter.run(jaxpr, arrays)), not interpreter.unsure
