"""Which kind of dropout a variate is, and the nodes that make it a site. See theory/networks.md."""

import math
import operator
import warnings
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.noise import SELU_FLOOR, alpha_gain
from dropreg.models.builder import Builder, is_float
from dropreg.models.graph import DROP, SWITCH, Node
from dropreg.models.jaxprs import ValueType
from dropreg.models.marks import site_name
from dropreg.models.structure import KERNELS
from dropreg.models.variates import Draw, Variate, Variates

# Attention takes a logit below this for −∞.
_MASKED_LOGIT = -1e4


class Use(NamedTuple):
    """What an operation makes of a draw. All that the output depends on must agree.

    Attributes:
        kind: "bernoulli", "gaussian", "alpha" or "switch".
        keep: The value that holds the model's own.
        side: For a mask, whether units stay where the uniform behind it is low.
    """

    draw: Draw
    kind: str
    keep: int
    side: bool = True


def drop(scale: float, shape: tuple[int, ...], units: Array, multiplier: Array) -> list[Array]:
    # Half precision would round 1/keep, and so bias it.
    units = jnp.asarray(units)
    dtype = np.float64 if units.dtype == np.float64 else np.float32
    product = units.astype(dtype) * multiplier.astype(dtype)
    return [jnp.broadcast_to(product if scale == 1 else scale * product, shape).astype(units.dtype)]


def _switch(shape: tuple[int, ...], kept: Array, noise: Array, other: Array) -> list[Array]:
    return [jnp.broadcast_to(jnp.where(noise != 0, kept, other), shape)]


def _complement[Number: (float, Array)](chance: Number) -> Number:
    return 1 - chance


def _keep_of_normal[Number: (float, Array)](mean: Number, one_deviation_up: Number) -> Number:
    return mean**2 / (mean**2 + (one_deviation_up - mean) ** 2)


def _times(units: Array, factor: Array) -> Array:
    shape = jnp.broadcast_shapes(units.shape, jnp.shape(factor))
    return drop(1, shape, units, jnp.asarray(factor))[0]


class Spellings:
    """`uses` holds, by value, the use of a draw that made it."""

    def __init__(self, builder: Builder, variates: Variates) -> None:
        self._builder, self._variates = builder, variates
        self.uses: dict[int, Use] = {}

    def settle(self, kind: str, inputs: Sequence[int], output: int, scope: str) -> int:
        """The result of an operation, which no longer depends on the key if it completes a site."""
        variate = self._variates.get(output)
        if variate is None or variate.law == "uniform":
            return output
        operands = list(self._variates.operands(kind, inputs).values())
        if variate.law == "normal":
            found = self._gaussian(kind, inputs, variate, scope)
        else:
            found = self._bernoulli(kind, variate, scope) or self._alpha(variate, scope)
            # One mask may have dropped two sets of units, each where the other stays.
            both = len({each.dropped and each.dropped[0] for each in operands}) > 1
            if found is None and (both or not variate.dropped):
                found = self._choice(variate, scope)
        if found is None and self._builder.varying.issuperset([variate.low, variate.high]):
            # Only an outcome that is constant can still become dropout.
            del self._variates[output]
        return output if found is None else found

    def _keeps(self, variate: Variate, side: bool) -> list[int]:
        """The chance of one outcome, as the mask now lies and as it was drawn."""
        chances = [variate.chance, variate.threshold]
        return chances if side else [self._builder.compute(_complement, each) for each in chances]

    def _emit_drop(
        self, use: Use, units: int, scale: float, noise: int, type_: ValueType, scope: str
    ) -> int:
        function = partial(drop, scale, type_.shape)
        (dropped,) = self._builder.emit(DROP, function, (units, noise), [type_], scope)
        self.uses[dropped] = use
        return dropped

    def _drop(self, variate: Variate, side: bool, kept: int, scope: str) -> tuple[int, float]:
        """A mask is keep·ξ. Also gives the factor by which the units' mean changes, if known."""
        builder, type_ = self._builder, self._builder.types[kept]
        keep, drawn = self._keeps(variate, side)
        if keep in builder.numbers:
            units, scale = builder.unscaled(kept, builder.numbers[keep])
            self._check_scale(variate.draw, builder.numbers[keep], scale)
        else:
            units, scale = builder.compute(_times, kept, keep, kind="mul"), 1.0
        use = Use(variate.draw, "bernoulli", drawn, side)
        return self._emit_drop(use, units, scale, variate.noise, type_, scope), scale

    def _bernoulli(self, kind: str, variate: Variate, scope: str) -> int | None:
        """Units times a mask."""
        builder = self._builder
        zeros = [builder.numbers.get(each) == 0 for each in (variate.low, variate.high)]
        side = zeros[1]
        kept = variate.low if side else variate.high
        if zeros[0] == zeros[1] or not is_float(builder.types[kept]):
            return None
        if variate.dropped == (side, True):
            return None
        if (
            not variate.dropped
            and kind != "select_n"
            and (kept in builder.numbers or kind != "mul")
        ):
            return None  # the mask is only being scaled
        dropped, scale = self._drop(variate, side, kept, scope)
        if variate.dropped == (side, False) and scale != 1:
            return None
        self._variates[dropped] = variate._replace(dropped=(side, scale == 1))
        return dropped

    @staticmethod
    def _check_scale(draw: Draw, keep: float, scale: float) -> None:
        if abs(keep - 0.5) > 1e-3 and abs(scale * (1 - keep) - keep) < 1e-5 * keep:
            warnings.warn(
                f"the mask at {site_name(draw.scope)!r} keeps a share of {keep:g}, but the units "
                f"are divided by {1 - keep:g}; jax.random.bernoulli takes the chance to keep, not "
                "the rate",
                RuntimeWarning,
                stacklevel=2,
            )

    def _alpha(self, variate: Variate, scope: str) -> int | None:
        """A dropped unit's value gives alpha dropout away. It is gain·(floor + ξ·(x − floor))."""
        builder, side = self._builder, variate.high in self._builder.numbers
        kept, other = (variate.low, variate.high)[:: 1 if side else -1]
        if other not in builder.numbers or kept in builder.numbers:
            return None
        keep = builder.numbers.get(drawn := self._keeps(variate, side)[1])
        gain = alpha_gain((1 - keep) / keep) if keep else math.nan
        if not math.isclose(builder.numbers[other], gain * SELU_FLOOR, rel_tol=1e-4):
            return None
        assert keep
        above = builder.compute(operator.sub, kept, builder.scalar(builder.numbers[other]))
        units = builder.compute(_times, above, builder.scalar(keep / gain), kind="mul")
        use, type_ = Use(variate.draw, "alpha", drawn, side), builder.types[kept]
        dropped = self._emit_drop(use, units, 1.0, variate.noise, type_, scope)
        lowered = builder.compute(operator.add, dropped, builder.scalar(SELU_FLOOR))
        result = builder.compute(_times, lowered, variate.gain, kind="mul")
        self._variates[result] = variate._replace(dropped=(side, True))
        return result

    def _gaussian(
        self, kind: str, inputs: Sequence[int], variate: Variate, scope: str
    ) -> int | None:
        """Units times a normal factor whose mean is not 0."""
        builder, type_ = self._builder, self._builder.types[variate.low]
        if variate.low in builder.numbers:
            return None
        factor = next(self._variates[each] for each in inputs if each in self._variates)
        ends = factor.low, factor.high
        if kind != "mul" or not all(map(builder.is_fixed, ends)):
            # As in x + σ·x·noise, both outcomes may be multiples of the same units.
            parts = [self._multiple(each) for each in (variate.low, variate.high)]
            if kind not in ("add", "sub") or parts[0][0] != parts[1][0]:
                return None
            ends = builder.scalar(parts[0][1]), builder.scalar(parts[1][1])
        keep = builder.compute(_keep_of_normal, *ends)
        drawn = math.prod(variate.draw.uniform.shape)
        if keep not in builder.numbers and (factor.moved or builder.types[keep].size != drawn):
            return None  # several deviations may act on one normal
        use = Use(variate.draw, "gaussian", keep)
        return self._emit_drop(use, *builder.unscaled(variate.low, 1), variate.noise, type_, scope)

    def _multiple(self, value: int) -> tuple[int, float]:
        """The value as a number times another, through one sum."""
        builder = self._builder
        value, scale = builder.unscaled(value, math.pi)  # a scale of 1 would end the search
        if (node := builder.makers.get(value)) and node.kind in ("add", "sub"):
            (first, a), (second, b) = (builder.unscaled(each, scale) for each in node.inputs)
            if first == second:
                return first, (a + b if node.kind == "add" else a - b) / math.pi
        return value, scale / math.pi

    def _replaces(self, kept: int, other: int) -> bool:
        """Whether `other` is what is left when `kept` is dropped: a blank, or a layer's input."""
        builder = self._builder
        if builder.is_fixed(kept) or not builder.keyed.isdisjoint([kept, other]):
            return False
        if not is_float(builder.types[kept]):
            is_index = jnp.issubdtype(builder.types[kept].dtype, jnp.integer)
            return is_index and (
                builder.is_fixed(other) or kept in builder.ancestors(other, {kept})
            )
        if builder.is_fixed(other):
            return builder.numbers.get(other, -math.inf) <= _MASKED_LOGIT
        earlier = builder.ancestors(other, builder.numbers)
        between = builder.ancestors(kept, earlier)
        layers = (node for node in between.values() if node and node.kind in (*KERNELS, "scan"))
        return other in between and any(layers)

    def _choice(self, variate: Variate, scope: str) -> int | None:
        """A mask that replaces words or skips a layer."""
        builder, ends = self._builder, [variate.low, variate.high]
        if is_float(builder.types[ends[0]]):
            ends = [self._whole(each) for each in ends]
        side = self._replaces(*ends)
        if not side and not self._replaces(*ends[::-1]):
            return None
        (kept, other), type_ = ends[:: 1 if side else -1], builder.types[variate.low]
        keep, drawn = self._keeps(variate, side)
        if is_float(type_) and (inverted := self._inverted(kept, other, keep)):
            node = builder.makers[kept]
            if node.kind != "add" or set(node.inputs) != {other, inverted}:
                return None
            dropped, _ = self._drop(variate, side, inverted, scope)
            return builder.compute(operator.add, other, dropped)
        switch = partial(_switch, type_.shape)
        (chosen,) = builder.emit(SWITCH, switch, (kept, variate.noise, other), [type_], scope)
        self.uses[chosen] = Use(variate.draw, "switch", drawn, side)
        return chosen

    def _whole(self, value: int) -> int:
        return self._builder.unscaled(value, 1)[0]

    def _inverted(self, kept: int, other: int, keep: int) -> int | None:
        """A value on the way to `kept` that was divided by the keep, as in stochastic depth."""
        builder, number = self._builder, self._builder.numbers.get(keep)
        node = builder.makers.get(kept)
        if number is None:
            last = [each for each in (node.inputs if node else ()) if each != other]
            divided = (
                each for each in last if getattr(builder.makers.get(each), "kind", "") == "div"
            )
            return next(divided, None)
        between = builder.ancestors(kept, builder.ancestors(other))
        divided = (
            value
            for value, node in between.items()
            if node and is_float(builder.types[value]) and not builder.is_fixed(value)
            if number < 1 and builder.unscaled(value, number)[1] == 1
            # The dropout inside a layer is not the layer's own.
            if not any(each.kind == DROP for each in self._users(value, between))
        )
        return next(divided, None)

    @staticmethod
    def _users(value: int, nodes: dict[int, Node | None]) -> list[Node]:
        return [node for node in nodes.values() if node and value in node.inputs]
