"""Following random bits through a model, until they are a mask or a normal factor.

No sampler is known by its name. What is computed from a draw is also computed at two fixed
outcomes of it, and those two values say what the draw does, however it is spelled.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.models.builder import Builder, is_float
from dropreg.models.jaxprs import Equation, ValueType, bind

_MOVES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev", "copy"),
    *("split", "unstack", "dynamic_slice", "gather", "tile"),
}
_AFFINE = {"add", "sub", "mul", "div", "neg", "convert_element_type", "stop_gradient"}
_COMPARISONS = {"lt", "le", "gt", "ge"}
_ON_MASKS = _AFFINE | _COMPARISONS | {"eq", "ne", "not", "and", "or", "select_n", "clamp"}
_TO_UNIFORM = "or", "shift_right_logical", "convert_element_type"


class Draw(NamedTuple):
    """Random bits, of the type `uniform` once they are a number. `noise` will hold their ξ."""

    key: int
    noise: int
    gain: int
    uniform: ValueType
    scope: str


class Variate(NamedTuple):
    """A value that is an entrywise function of one draw.

    Attributes:
        law: "uniform" or "normal" if it is affine in such a variate; or "mask".
        low, high: The value where that variate is 0, and where it is 1. For a mask, where the
            uniform behind it lies below a threshold, and where above.
        noise, gain: The draw's, moved as its entries have been.
        chance, threshold: For a mask, that of `low`: moved likewise, and as it was drawn.
        moved: Whether the entries have left their places in the draw.
        dropped: If units are dropped already, whether they stay under `low`, and their mean is 1.
    """

    draw: Draw
    law: str
    low: int
    high: int
    noise: int
    gain: int
    chance: int
    threshold: int
    moved: bool = False
    dropped: tuple[bool, bool] | None = None


def _share_below[Number: (float, Array)](low: Number, threshold: Number, spread: Number) -> Number:
    return (threshold - low) / spread


class Variates(dict[int, Variate]):
    """By value. Each method gives the variate that an operation makes, or None."""

    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self._builder = builder
        # By value, `high` less `low`, which is known even where they are arrays.
        self._spreads: dict[int, float] = {}

    def _new_draw(self, bits: int, key: int, type_: ValueType, scope: str) -> Draw:
        builder = self._builder
        if (name := ("draw", bits)) not in builder.seen:
            mask = jax.ShapeDtypeStruct(type_.shape, np.float32)
            noise, gain = (builder.new(mask, builder.loops[key]) for _ in range(2))
            builder.noisy.add(noise)
            builder.seen[name] = Draw(key, noise, gain, type_, scope)
        return builder.seen[name]

    def _uniform(self, draw: Draw, type_: ValueType, low: float, spread: float) -> Variate:
        low_end, high_end = (self._builder.full(type_, end) for end in (low, low + spread))
        unknown = self._builder.scalar(0)
        return Variate(draw, "uniform", low_end, high_end, draw.noise, draw.gain, unknown, unknown)

    def start(self, words: int, output: int) -> None:
        """Random bits under the exponent of 1 make a float that is uniform between 1 and 2."""
        builder, steps, type_ = self._builder, [], self._builder.types[output]
        while (node := builder.makers.get(words)) and node.kind in _TO_UNIFORM:
            words = node.inputs[0]
            steps.append(node.kind)
        if node and node.kind == "random_bits" and tuple(steps[:2]) == _TO_UNIFORM[:2]:
            draw = self._new_draw(words, node.inputs[0], type_, node.scope)
            self[output], self._spreads[output] = self._uniform(draw, type_, 1, 1), 1

    def move(self, value: int, output: int, function: Callable[[int, ValueType], int]) -> None:
        """Follows entries to new places, given `function(array, its type afterwards)`."""
        builder, variate = self._builder, self.get(value)
        if variate is None or variate.dropped:
            return
        before, after = builder.types[value].shape, builder.types[output].shape

        def moved(part: int) -> int:
            dtype = builder.types[part].dtype
            type_ = jax.ShapeDtypeStruct(after, dtype)
            if part in builder.numbers:
                return builder.full(type_, builder.numbers[part])
            if builder.types[part].shape != before:
                whole = jax.ShapeDtypeStruct(before, dtype)
                (part,) = builder.emit(
                    "broadcast_in_dim", partial(_fill, before), [part], [whole], ""
                )
            return function(part, type_)

        names = "low", "high", "noise", "gain", "chance"
        parts: dict[str, Any] = {name: moved(getattr(variate, name)) for name in names}
        added = len(after) - len(before)
        stays = not after or (added > 0 and after == (1,) * added + before)
        self[output] = variate._replace(moved=variate.moved or not stays, **parts)
        if value in self._spreads:
            self._spreads[output] = self._spreads[value]

    def _rearrange(self, equation: Equation, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        builder, kind = self._builder, equation.primitive.name

        def function(place: int, part: int, type_: ValueType) -> int:
            # Equal moves of one mask must be known as equal.
            name = kind, str(equation.params), place, part, *inputs[1:]
            if name not in builder.seen:
                one = partial(_one_result, equation, place)
                (builder.seen[name],) = builder.emit(kind, one, [part, *inputs[1:]], [type_], "")
            return builder.seen[name]

        if all(map(builder.is_fixed, inputs[1:])):
            for place, output in enumerate(outputs):
                self.move(inputs[0], output, partial(function, place))

    def operands(self, kind: str, inputs: Sequence[int]) -> dict[int, Variate]:
        """By value. Units that were dropped count as any others when a mask meets them."""
        found = {value: self[value] for value in inputs if value in self}
        fresh = {value: each for value, each in found.items() if not each.dropped}
        apart = len({each.noise for each in found.values()}) > 1
        return fresh if fresh and (apart or kind in ("mul", "select_n")) else found

    def follow(self, equation: Equation, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Notes the variates among the results of an operation."""
        kind = equation.primitive.name
        if kind == "bitcast_convert_type" and inputs[0] in self._builder.keyed:
            return self.start(inputs[0], outputs[0])
        if not (operands := self.operands(kind, inputs)):
            return None
        if kind in _MOVES:
            return self._rearrange(equation, inputs, outputs)
        first = next(iter(operands.values()))
        if first.law == "uniform":
            found = self._from_uniform(equation, inputs, outputs[0])
        elif len({(each.noise, each.threshold, each.law) for each in operands.values()}) > 1:
            found = None
        elif first.law == "normal":
            linear = len(operands) == 1 and not (kind == "div" and inputs[1] in operands)
            linear &= kind in _AFFINE and len(set(inputs)) == len(inputs)
            linear &= is_float(self._builder.types[outputs[0]])
            found = self._at_outcomes(equation, inputs, operands) if linear else None
        else:
            usable = kind in (_AFFINE if first.dropped else _ON_MASKS)
            found = self._at_outcomes(equation, inputs, operands) if usable else None
        if found:
            self[outputs[0]] = found
        return None

    def _at_outcomes(
        self, equation: Equation, inputs: Sequence[int], operands: dict[int, Variate]
    ) -> Variate:
        builder, kind = self._builder, equation.primitive.name

        def at(end: str) -> int:
            given = [getattr(operands[each], end) if each in operands else each for each in inputs]
            numbers = [builder.numbers.get(each) for each in given]
            # The model's own values may be infinite, but a unit that is dropped is 0 regardless.
            vanishes = {"mul": 0 in numbers, "and": 0 in numbers, "div": numbers[0] == 0}
            type_ = equation.outvars[0].aval
            if kind == "sub" and is_float(type_):
                vanishes[kind] = len({builder.unscaled(each, 1) for each in given}) == 1
            if vanishes.get(kind):
                return builder.full(type_, 0)
            return builder.apply(equation, given, "")[0]

        variates = list(operands.values())
        first = next((each for each in variates if each.dropped), variates[0])
        return first._replace(low=at("low"), high=at("high"))

    def _from_uniform(
        self, equation: Equation, inputs: Sequence[int], output: int
    ) -> Variate | None:
        builder, kind = self._builder, equation.primitive.name
        own = [each for each in inputs if each in self._spreads]
        if len(own) == 2 and kind in _COMPARISONS:
            return self._precisely(kind, inputs, output)
        others = [each for each in inputs if each not in own]
        if len(own) != 1 or not all(map(builder.is_fixed, others)):
            return None
        variate, spread, is_first = self[own[0]], self._spreads[own[0]], inputs[0] == own[0]
        low = builder.numbers.get(variate.low)
        other = builder.numbers.get(others[0]) if others else None
        type_ = builder.types[output]
        if kind in _COMPARISONS:
            below = (kind[0] == "l") == is_first
            return self._mask(variate, spread, others[0], type_, below, not below)
        if kind in ("floor", "ceil") or (kind == "convert_element_type" and not is_float(type_)):
            step = 0 if kind == "ceil" else 1
            fits = spread == 1 and type_.dtype != bool and (low is None or step - 1 <= low <= step)
            return self._mask(variate, 1, builder.scalar(step), type_, 0, 1) if fits else None
        if kind == "erf_inv" and low is not None and max(abs(low + 1), abs(spread - 2)) < 0.01:
            ends = (builder.full(type_, end) for end in (0, math.sqrt(0.5)))
            return variate._replace(law="normal", low=next(ends), high=next(ends))
        if kind == "max" and other is not None and other == low and spread > 0:
            self._spreads[output] = spread
            return variate
        factor = {
            **dict.fromkeys(_AFFINE, 1),
            "sub": 1 if is_first else -1,
            "neg": -1,
            "mul": other,
            "div": 1 / other if other and is_first else None,
        }.get(kind)
        if not factor:
            return None
        self._spreads[output] = spread * factor
        return self._at_outcomes(equation, inputs, {own[0]: variate})

    def _precisely(self, kind: str, inputs: Sequence[int], output: int) -> Variate | None:
        """For a very small chance, JAX lets a second uniform fill in the last digits of one."""
        fine, coarse = sorted(inputs, key=lambda each: abs(self._spreads[each]))
        builder, variate, spread = self._builder, self[coarse], self._spreads[coarse]
        if abs(self._spreads[fine] / spread) > 1e-6 or self[fine].draw != variate.draw:
            return None
        key, scope, type_ = variate.draw.key, variate.draw.scope, builder.types[coarse]
        draw = self._new_draw(output, key, type_, scope)
        whole = variate._replace(draw=draw, noise=draw.noise, gain=draw.gain, moved=False)
        below = (kind[0] == "l") == (inputs[0] == coarse)
        return self._mask(whole, spread, self[fine].low, builder.types[output], below, not below)

    def _mask(
        self,
        variate: Variate,
        spread: float,
        threshold: int,
        type_: ValueType,
        below: int,
        above: int,
    ) -> Variate | None:
        builder, uniform = self._builder, variate.draw.uniform
        chance = builder.compute(_share_below, variate.low, threshold, builder.scalar(spread))
        if chance in builder.numbers:
            # In half precision a uniform has few values, so the model's real rate is rounded.
            levels, number = 2 ** jnp.finfo(uniform.dtype).nmant, builder.numbers[chance]
            if levels < 2**20:
                number = math.ceil(float(np.asarray(number, uniform.dtype)) * levels) / levels
            chance = builder.scalar(min(max(number, 0), 1))
        elif variate.moved or math.prod(type_.shape) != math.prod(uniform.shape):
            return None  # several thresholds may act on one uniform
        low, high = (builder.full(type_, end) for end in (below, above)[:: 1 if spread > 0 else -1])
        return variate._replace(law="mask", low=low, high=high, chance=chance, threshold=chance)


def _fill(shape: tuple[int, ...], array: jax.Array) -> list[jax.Array]:
    return [jnp.broadcast_to(array, shape)]


def _one_result(equation: Equation, place: int, *inputs: jax.Array) -> list[jax.Array]:
    return [bind(equation, *inputs)[place]]
