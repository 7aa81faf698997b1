"""A graph while it is being written, with what is known so far of each value."""

import operator
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.typing import ArrayLike

from dropreg.models.graph import Loop, Node
from dropreg.models.jaxprs import CALLS, Equation, ValueType, bind, bodies, fan_in, within

_ON_NUMBERS: dict[str, Callable[..., float | None]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **dict.fromkeys(("convert_element_type", "stop_gradient", "copy"), operator.pos),
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose"), operator.pos),
    "div": lambda over, under: over / under if under else None,
    "sqrt": lambda x: x**0.5 if x >= 0 else None,
    "clamp": lambda low, x, high: min(max(x, low), high),
}
_ON_TRUTHS: dict[str, Callable[..., float | None]] = {"not": operator.not_, "and": min, "or": max}


def is_float(type_: ValueType) -> bool:
    return bool(jnp.issubdtype(type_.dtype, jnp.floating))


def same(array: Array) -> list[Array]:
    return [array]


class Builder:
    """Values are numbered, and an operation goes outside all loops in which it does not change.

    Attributes:
        open: The loops that are being written.
        bodies: The operations outside them, and in each.
        numbers: The values that hold one known number throughout.
        seen: Equal expressions get one value, so that a key that is used twice is recognised.
        keyed, noisy, varying: The values that depend on the key, on a site and on the example.
        unshared: The keys that are new at every step, whatever they hold.
    """

    def __init__(self) -> None:
        self.types: list[ValueType] = []
        self.loops: list[tuple[Loop, ...]] = []
        self.open: tuple[Loop, ...] = ()
        self.bodies: list[list[Node]] = [[]]
        self.makers: dict[int, Node] = {}
        self.constants: dict[int, ArrayLike] = {}
        self.numbers: dict[int, float] = {}
        self.seen: dict[Hashable, Any] = {}
        self.keyed, self.noisy, self.varying, self.unshared = (set[int]() for _ in range(4))

    def new(self, type_: ValueType, loops: tuple[Loop, ...] = ()) -> int:
        self.types.append(type_)
        self.loops.append(loops)
        return len(self.types) - 1

    def is_fixed(self, value: int) -> bool:
        return not any(value in marked for marked in (self.keyed, self.noisy, self.varying))

    def constant(self, value: ArrayLike, type_: ValueType) -> int:
        is_number = not isinstance(value, jax.Array) and np.size(value) == 1
        name = (np.asarray(value).item(), type_) if is_number else id(value)
        if name not in self.seen:
            self.seen[name] = place = self.new(type_)
            self.constants[place] = value
            if is_number:
                # The shortest decimal undoes the rounding of a rate such as 0.9 to float32.
                rounded = type_.dtype == np.float32
                number = np.asarray(value).item()
                self.numbers[place] = float(str(np.float32(number))) if rounded else number
        return self.seen[name]

    def scalar(self, number: float) -> int:
        """It keeps all its digits, and takes the type of whatever array it meets."""
        if (name := ("scalar", number)) not in self.seen:
            self.seen[name] = place = self.new(jax.typeof(float(number)))
            self.constants[place] = self.numbers[place] = float(number)
        return self.seen[name]

    def full(self, type_: ValueType, number: float) -> int:
        if (name := ("full", type_.shape, type_.dtype, number)) not in self.seen:
            fill = partial(jnp.full, type_.shape, number, type_.dtype)
            (self.seen[name],) = self.emit("broadcast_in_dim", lambda: [fill()], [], [type_], "")
            self.numbers[self.seen[name]] = number
        return self.seen[name]

    def emit(
        self,
        kind: str,
        function: Callable[..., Sequence[Array]],
        inputs: Sequence[int],
        types: Iterable[ValueType],
        scope: str,
        steps: Iterable[str] = (),
        depth: int | None = None,
        fan_in: int = 1,
    ) -> list[int]:
        if depth is None:
            depth = max((len(self.loops[each]) for each in inputs), default=0)
        loops = self.open[:depth]
        outputs = tuple(self.new(type_, loops) for type_ in types)
        for marked in self.keyed, self.noisy, self.varying, self.unshared:
            if not marked.isdisjoint(inputs):
                marked.update(outputs)
        names = frozenset(steps or [kind])
        node = Node(kind, function, tuple(inputs), outputs, scope, names, loops, fan_in)
        self.bodies[depth].append(node)
        self.makers.update(dict.fromkeys(outputs, node))
        return list(outputs)

    def compute(self, function: Callable[..., Any], *inputs: int, kind: str = "") -> int:
        """Arithmetic of our own, which is done at once if its operands are known numbers."""
        if all(each in self.numbers for each in inputs):
            return self.scalar(function(*map(self.numbers.get, inputs)))
        if (name := (function, *inputs)) not in self.seen:
            type_ = jax.eval_shape(function, *(self.types[each] for each in inputs))
            kind = kind or function.__name__
            (self.seen[name],) = self.emit(kind, lambda *x: [function(*x)], inputs, [type_], "")
        return self.seen[name]

    def apply(self, equation: Equation, inputs: Sequence[int], scope: str) -> list[int]:
        """One of the model's operations, on any values of the types that it takes."""
        kind, types = equation.primitive.name, [each.aval for each in equation.outvars]
        if kind == "select_n" and inputs[0] in self.numbers:
            return [inputs[1 + int(self.numbers[inputs[0]])]]
        discrete = not any(jnp.issubdtype(each.dtype, jnp.inexact) for each in types)
        name = (kind, str(equation.params), *inputs) if discrete and not bodies(equation) else None
        if name in self.seen:
            return self.seen[name]
        steps = _steps(equation)
        outputs = self.emit(
            "relu" if _is_relu(steps) else kind,
            partial(bind, equation),
            inputs,
            types,
            scope,
            [each.primitive.name for each in steps],
            fan_in=fan_in(equation),
        )
        if outputs and (number := self._number(kind, inputs, types[0])) is not None:
            self.numbers[outputs[0]] = number
        if name:
            self.seen[name] = outputs
        return outputs

    def _number(self, kind: str, inputs: Sequence[int], type_: ValueType) -> float | None:
        known = [self.numbers.get(each) for each in inputs]
        rule = (_ON_TRUTHS.get(kind) if type_.dtype == bool else None) or _ON_NUMBERS.get(kind)
        if rule is None or None in known or (number := rule(*known)) is None:
            return None
        if is_float(type_):
            return number
        return bool(number) if type_.dtype == bool else int(number) if np.isfinite(number) else None

    def unscaled(self, value: int, scale: float) -> tuple[int, float]:
        """The same product, with numbers moved from `value` into `scale` until that is 1."""
        eps = float(jnp.finfo(self.types[value].dtype).eps)
        scale = 1.0 if abs(scale - 1) <= 2 * eps else scale
        if (node := self.makers.get(value)) and node.kind in ("mul", "div", "add", "sub"):
            first, second = node.inputs
            if node.kind in ("mul", "add") and self.numbers.get(second) is None:
                first, second = second, first
            number = self.numbers.get(second)
            if number == (node.kind in ("mul", "div")):  # which changes nothing
                return self.unscaled(first, scale)
            if number and scale != 1 and node.kind in ("mul", "div"):
                return self.unscaled(first, scale * number ** (1 if node.kind == "mul" else -1))
        return value, scale

    def ancestors(self, value: int, ends: Container[int] = ()) -> dict[int, Node | None]:
        """The values that this one is made from, back to any `ends`, each with its maker."""
        found, waiting = dict[int, Node | None](), [value]
        while waiting:
            if (value := waiting.pop()) not in found:
                found[value] = node = None if value in ends else self.makers.get(value)
                waiting += node.inputs if node else ()
        return found


def _steps(equation: Equation) -> list[Equation]:
    if equation.primitive.name != "custom_jvp_call":
        return [equation]
    wrappers = {*CALLS, "custom_jvp_call"}
    return [each for each in within(equation) if each.primitive.name not in wrappers]


def _is_relu(steps: list[Equation]) -> bool:
    if [each.primitive.name for each in steps] != ["max"]:
        return False
    floor = steps[0].invars[1]
    return isinstance(floor, core.Literal) and not np.any(floor.val)
