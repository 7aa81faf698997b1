"""Exact arithmetic on quotients of polynomials, in which a function's arguments stay symbols."""

import fractions
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from flint import arb, fmpq, fmpq_mpoly, fmpq_mpoly_ctx

from dropreg.claims.arithmetic.interpreter import Interpreter, Value, entrywise
from dropreg.claims.expectation import MEAN, MULTIPLIERS
from dropreg.models.jaxprs import Equation

# For multipliers and square roots, which are made on the way.
_SPARE_SYMBOLS = 64
# In products of terms, a second or so. Each operation also counts as some.
_BUDGET, _OVERHEAD = 30_000_000, 300
_LARGEST_DENOMINATOR, _MOST_TERMS_TO_BOUND = 10**6, 32


class NotRational(Exception):
    pass


class TooLarge(Exception):
    pass


class Quotient:
    """In lowest terms, unless a sum had a common denominator."""

    __slots__ = "field", "over", "under"

    def __init__(
        self, field: "Rationals", over: fmpq_mpoly, under: fmpq_mpoly | None = None
    ) -> None:
        self.field, self.over, self.under = field, over, field.one if under is None else under

    def _times(self, first: fmpq_mpoly, second: fmpq_mpoly) -> fmpq_mpoly:
        self.field.spend(len(first) * len(second))
        return first * second

    def _reduced(self, over: fmpq_mpoly, under: fmpq_mpoly) -> "Quotient":
        if under.is_zero():
            raise NotRational
        if under.is_constant():
            return Quotient(self.field, over / under.leading_coefficient())
        self.field.spend(4 * (len(over) + len(under)) * min(len(over), len(under)))
        common = over.gcd(under) * under.leading_coefficient()
        return Quotient(self.field, over / common, under / common)

    def __add__(self, other: "Quotient") -> "Quotient":
        if self.under == other.under:
            self.field.spend(len(self.over) + len(other.over))
            return Quotient(self.field, self.over + other.over, self.under)
        over = self._times(self.over, other.under) + self._times(other.over, self.under)
        return self._reduced(over, self._times(self.under, other.under))

    def __neg__(self) -> "Quotient":
        return Quotient(self.field, -self.over, self.under)

    def __sub__(self, other: "Quotient") -> "Quotient":
        return self + -other

    def __mul__(self, other: "Quotient") -> "Quotient":
        return self._reduced(
            self._times(self.over, other.over), self._times(self.under, other.under)
        )

    def __truediv__(self, other: "Quotient") -> "Quotient":
        return self * Quotient(self.field, other.under, other.over)

    def __pow__(self, exponent: int) -> "Quotient":
        one = Quotient(self.field, self.field.one)
        return one / self**-exponent if exponent < 0 else math.prod([self] * exponent, start=one)

    def is_zero(self) -> bool:
        return self.over.is_zero()


class Rationals(Interpreter[Quotient]):
    """What is not rational gives None, which spoils only the results that depend on it."""

    def __init__(self, symbols: int) -> None:
        context = fmpq_mpoly_ctx.get(("x", symbols + _SPARE_SYMBOLS), "lex")
        self.one, self._generators = context.constant(1), context.gens()
        self._free = list(range(len(self._generators)))
        self._ranges: dict[int, tuple[float, float]] = {}
        self._multipliers: dict[int, tuple[Quotient, bool]] = {}
        self._roots: list[tuple[Quotient, Quotient]] = []
        # Polynomials that are 0 on every instance.
        self.relations: list[fmpq_mpoly] = []
        self._left, self._weight = _BUDGET, 1 + len(self._generators) // 64
        self.functions = {
            "div": operator.truediv,
            "max": self._larger,
            "min": lambda x, y: -self._larger(-x, -y),
            "abs": lambda x: self._larger(x, -x),
            "pow": self._power,
            "sqrt": self._root,
            "rsqrt": lambda x: self._root(x) ** -1,
            "is_finite": lambda _: True,
        }

    def spend(self, work: int) -> None:
        self._left -= _OVERHEAD + work * self._weight
        if self._left < 0:
            raise TooLarge

    def symbol(self, low: float, high: float) -> Quotient:
        if low == high:
            return self.number(low)
        if not self._free:
            raise TooLarge
        # The last made comes first in the order of terms, so that a root's square is reduced.
        self._ranges[index := self._free.pop()] = low, high
        return Quotient(self, self._generators[index])

    def number(self, value: float) -> Any:
        """A float stands for the simple fraction that rounds to it, if there is one."""
        if not math.isfinite(value):
            return None
        exact = fractions.Fraction(value)
        simple = exact.limit_denominator(_LARGEST_DENOMINATOR)
        meant = simple if abs(simple - exact) <= abs(exact) * 2.0**-50 else exact
        return Quotient(self, self.one * fmpq(meant.numerator, meant.denominator))

    def numbers(self, values: npt.ArrayLike) -> Value:
        return super().numbers(values) if np.isfinite(values).all() else None

    def _sign(self, polynomial: fmpq_mpoly, strict: bool) -> int:
        """On the whole of the ranges. Unless `strict`, the value may also be 0."""
        used = np.flatnonzero(polynomial.degrees()).tolist()
        signs = {1 if each > 0 else -1 for each in polynomial.coeffs()}
        if len(signs) == 1 and all(self._ranges[at][0] > -(not strict) * 5e-324 for at in used):
            return signs.pop()
        if len(polynomial) <= _MOST_TERMS_TO_BOUND:
            boxes = {at: arb(self._ranges[at][0]).union(arb(self._ranges[at][1])) for at in used}
            value = sum(
                math.prod((boxes[at] for at in used for _ in range(powers[at])), start=arb(factor))
                for powers, factor in polynomial.terms()
            )
            if value > 0 or value < 0:
                return 1 if value > 0 else -1
        raise NotRational

    def compare(self, first: Quotient, second: Quotient, strict: bool = True) -> float:
        gap = first - second
        return 0 if gap.is_zero() else self._sign(gap.over, strict) * self._sign(gap.under, True)

    def _larger(self, first: Quotient, second: Quotient) -> Quotient:
        return first if self.compare(first, second, strict=False) >= 0 else second

    def _power(self, base: Quotient, exponent: Quotient) -> Quotient:
        if exponent.over.is_constant() and exponent.under.is_one():
            twice = 2 * sum(exponent.over.coeffs(), fmpq(0))
            if twice.q == 1:
                return (
                    self._root(base) ** int(twice.p) if twice.p % 2 else base ** int(twice.p // 2)
                )
        raise NotRational

    def _root(self, square: Quotient) -> Quotient:
        """A new symbol, of which only its square is known."""
        if any(
            part.degrees()[at] > 0
            for at in self._multipliers
            for part in (square.over, square.under)
        ):
            raise NotRational
        for known, root in self._roots:
            if (known - square).is_zero():
                return root
        root = self.symbol(0, math.inf)
        self._roots.append((square, root))
        self.relations.insert(0, (root * root - square).over)
        return root

    def best_pivot(self, column: Sequence[Quotient]) -> int:
        return int(np.argmin([len(each.over) or math.inf for each in column]))

    def _multiplier(self, keep: Quotient, normal: bool) -> Quotient:
        symbol = self.symbol(-math.inf if normal else 0, math.inf)
        self._multipliers[symbol.over.degrees().index(1)] = keep, normal
        return symbol

    def _mean(self, value: Quotient, index: int) -> Quotient:
        """Over one multiplier, whose powers have known means."""
        (keep, normal), rest = self._multipliers[index], value.over
        if value.under.degrees()[index] > 0:
            raise NotRational
        one = Quotient(self, self.one)
        moments, total = [one, one], Quotient(self, 0 * rest)
        for power in range(rest.degrees()[index] + 1):
            if power > 1:
                spread = self.number(power - 1) * (one / keep - one) * moments[-2]
                moments.append(moments[-1] + spread if normal else moments[-1] / keep)
            self.spend(len(rest))
            total += Quotient(self, rest.subs({index: 0})) * moments[power]
            rest = rest.derivative(index) / (power + 1)
        return total / Quotient(self, value.under)

    def _means(self, multipliers: np.ndarray, values: list[Value]) -> list[Value]:
        for index in (each.over.degrees().index(1) for each in multipliers.flat):
            mean: Callable[[Quotient], Quotient] = lambda value: self._mean(value, index)  # noqa: B023, E731
            values = [entrywise(mean, each) for each in values]
            del self._multipliers[index]
            self._free.append(index)
        return values

    def apply(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        self.spend(0)
        try:
            if all(each is not None for each in inputs):
                if equation.primitive is MULTIPLIERS:
                    return [entrywise(self._multiplier, *inputs, equation.params["normal"])]
                if equation.primitive is MEAN:
                    return self._means(inputs[0], inputs[1:])
            return super().apply(equation, inputs)
        except NotRational:
            return self.otherwise(equation, inputs)

    def otherwise(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        return [None] * len(equation.outvars)

    def vanishes(self, value: Quotient) -> bool:
        """Whether it is 0, given the relations. That they do not show it proves nothing."""
        rest, before = value.over, None
        while rest != before:
            before = rest
            for relation in self.relations:
                self.spend(len(rest) * len(relation))
                rest = rest % relation
        return rest.is_zero()
