"""From a model's jaxpr to a flat graph in which each Bernoulli mask is a named input.

Every draw of random bits is either turned into a site or refused, so none is silently left out.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from dropreg.core.checks import is_traced
from dropreg.models.graph import DROP, Graph, Node, Site

MAX_SCAN_STEPS = 128

_CALLS = {"jit", "remat2", "closed_call", "core_call", "eval_jaxpr"}
_RANDOM = {"random_bits", "random_gamma", "rng_bit_generator", "rng_uniform"}
_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "index"}
_SITE = re.compile(r".*site<(.*?)>")


def site_scope(name: str) -> AbstractContextManager[Any]:
    """Names the masks that are drawn inside it."""
    return jax.named_scope(f"site<{name}>")


_SITE_MARK = core.Primitive("dropreg_site")
_SITE_MARK.def_abstract_eval(lambda units, *, name: units)


def mark_site(name: str, units: Array) -> Array:
    """Makes these units a site, whose own keep is 1. The mark can be traced, but not run."""
    return _SITE_MARK.bind(units, name=name)


class _Mask(NamedTuple):
    """A mask on its way to what it multiplies. It stands for scale·keep·ξ, with ξ in `value`."""

    site: int
    value: int
    scale: float


Value = int | _Mask


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        yield from _inner_equations(equation)


def _inner_equations(equation: Any) -> Iterator[Any]:
    for jaxpr in core.jaxprs_in_params(equation.params):
        yield from _equations(jaxpr)


def _draws(equation: Any) -> bool:
    return any(each.primitive.name in _RANDOM for each in (equation, *_inner_equations(equation)))


def _bind(equation: Any, *inputs: Array) -> Sequence[Array]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def _drop(scale: float, shape: tuple[int, ...], units: Array, multiplier: Array) -> list[Array]:
    # Half precision would round 1/keep, and so bias it.
    units = jnp.asarray(units)
    dtype = np.float64 if units.dtype == np.float64 else np.float32
    product = units.astype(dtype) * multiplier.astype(dtype)
    return [jnp.broadcast_to(product if scale == 1 else scale * product, shape).astype(units.dtype)]


def _site_name(scope: str) -> str:
    named = _SITE.match(scope)
    return (named[1] if named else scope) or "dropout"


def _refuse(scope: str, reason: str) -> NoReturn:
    named = _SITE.match(scope)
    place = (named[1] if named else scope) or "the model's top level"
    raise ValueError(f"cannot measure the randomness at {place!r}: {reason}")


class _Flattener:
    def __init__(self) -> None:
        self.types: list[Any] = []
        self.nodes: list[Node] = []
        self.constants: dict[int, Any] = {}
        self.sites: list[Site] = []
        # Values that hold one known number throughout, and quotients by such numbers.
        self._numbers: dict[int, float] = {}
        self._quotients: dict[int, tuple[int, float]] = {}
        # Equal expressions get one number, so that a key that is used twice is recognised.
        self._seen: dict[Any, Any] = {}

    def new(self, type_: Any) -> int:
        self.types.append(type_)
        return len(self.types) - 1

    def _constant(self, value: Any, type_: Any) -> int:
        is_number = not isinstance(value, jax.Array) and np.size(value) == 1
        name = (np.asarray(value).item(), type_) if is_number else id(value)
        if name not in self._seen:
            self._seen[name] = number = self.new(type_)
            self.constants[number] = value
            if is_number:
                self._numbers[number] = np.asarray(value).item()
        return self._seen[name]

    def _emit(
        self,
        kind: str,
        function: Callable[..., Any],
        inputs: Any,
        types: Any,
        scope: str,
        steps: Any = (),
    ) -> list[Value]:
        masks = [each for each in inputs if isinstance(each, _Mask)]
        if masks and (kind not in _RESHAPES or len(inputs) > 1):
            _refuse(
                self.sites[masks[0].site].name,
                f"its mask goes into {kind}; a mask must multiply the floats that it keeps",
            )
        numbers = tuple(each.value if isinstance(each, _Mask) else each for each in inputs)
        outputs = tuple(map(self.new, types))
        self.nodes.append(Node(kind, function, numbers, outputs, scope, frozenset(steps or [kind])))
        return [masks[0]._replace(value=outputs[0])] if masks else list(outputs)

    def inline(self, jaxpr: Any, inputs: Sequence[Value], scope: str) -> list[Value]:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        known: dict[Any, Value] = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, const in zip(jaxpr.constvars, consts, strict=True):
            known[variable] = self._constant(const, variable.aval)

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, core.Literal)
            return self._constant(atom.val, atom.aval) if is_literal else known[atom]

        for equation in jaxpr.eqns:
            inner = "/".join(filter(None, [scope, str(equation.source_info.name_stack)]))
            results = self._visit(equation, [read(atom) for atom in equation.invars], inner)
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _visit(self, equation: Any, inputs: list[Any], scope: str) -> list[Value]:
        kind, params = equation.primitive.name, equation.params
        types = [variable.aval for variable in equation.outvars]
        has_mask = any(isinstance(each, _Mask) for each in inputs)
        if equation.primitive is _SITE_MARK:
            mask = self._new_site(params["name"], 1.0, types[0].shape)
            drop = partial(_drop, 1.0, types[0].shape)
            return self._emit(DROP, drop, (inputs[0], mask.value), types, scope)
        if kind == "jit" and params["name"] == "_bernoulli" and _draws(equation):
            return [self._draw(inputs[0], inputs[1], types[0].shape, scope)]
        if kind in _CALLS:
            return self.inline(params.get("jaxpr") or params["call_jaxpr"], inputs, scope)
        if kind == "scan" and (has_mask or _draws(equation)):
            return self._unroll(equation, inputs, scope)
        if kind in _RANDOM:
            _refuse(scope, "it is not a mask from jax.random.bernoulli or a Flax Dropout layer")
        if _draws(equation):
            _refuse(self._inner_scope(equation, scope), f"it is drawn inside a {kind}")
        if has_mask and (applied := self._apply(kind, inputs, types[0], scope)) is not None:
            return [applied]

        discrete = not has_mask and not any(jnp.issubdtype(t.dtype, jnp.inexact) for t in types)
        name = (kind, str(params), *inputs) if discrete and not _has_body(equation) else object()
        if name not in self._seen:
            function = partial(_bind, equation)
            steps = _steps(equation)
            names = [each.primitive.name for each in steps]
            label = "relu" if _is_relu(steps) else kind
            self._seen[name] = self._emit(label, function, inputs, types, scope, names)
            self._note_numbers(kind, inputs, self._seen[name])
        return self._seen[name]

    @staticmethod
    def _inner_scope(equation: Any, scope: str) -> str:
        drawing = next(each for each in _inner_equations(equation) if _draws(each))
        return "/".join(filter(None, [scope, str(drawing.source_info.name_stack)]))

    def _note_numbers(self, kind: str, inputs: list[Any], outputs: list[Any]) -> None:
        if kind in ("broadcast_in_dim", "convert_element_type") and inputs[0] in self._numbers:
            self._numbers[outputs[0]] = self._numbers[inputs[0]]
        if kind == "div" and self._numbers.get(inputs[1]):
            self._quotients[outputs[0]] = inputs[0], self._numbers[inputs[1]]

    def _new_site(self, name: str, keep: float, shape: tuple[int, ...]) -> _Mask:
        value = self.new(jax.ShapeDtypeStruct(shape, np.float32))
        self.sites.append(Site(name, keep, shape, value))
        return _Mask(len(self.sites) - 1, value, 1.0)

    def _draw(self, key: int, keep: int, shape: tuple[int, ...], scope: str) -> _Mask:
        if keep not in self._numbers or not 0 < self._numbers[keep] <= 1:
            _refuse(scope, "the probability of a mask must be one Python number in (0, 1]")
        # The shortest decimal undoes the rounding of a rate such as 0.9 to float32.
        probability = float(str(np.dtype(self.types[keep].dtype).type(self._numbers[keep])))
        if ("draw", key) not in self._seen:
            self._seen["draw", key] = self._new_site(_site_name(scope), probability, shape)
        mask = self._seen["draw", key]
        first = self.sites[mask.site]
        if (first.keep, first.drawn_shape) != (probability, shape):
            _refuse(scope, f"it reuses the key of {first.name!r} for another mask; split the key")
        return mask

    def _apply(self, kind: str, inputs: list[Any], type_: Any, scope: str) -> Value | None:
        """The result of an operation that scales a mask or drops units with it."""
        if kind == "mul" and not isinstance(inputs[0], _Mask):
            inputs = inputs[::-1]
        mask, *others = inputs
        if not isinstance(mask, _Mask) or any(isinstance(each, _Mask) for each in others):
            return None
        if kind == "convert_element_type":
            return mask if mask.scale == 1 or jnp.issubdtype(type_.dtype, jnp.floating) else None
        number = kind in ("mul", "div") and self._numbers.get(others[0])
        if number and self.types[mask.value].shape == type_.shape:
            return mask._replace(scale=mask.scale * (number if kind == "mul" else 1 / number))
        selects = kind == "select_n" and len(others) == 2 and self._numbers.get(others[0]) == 0
        if not (kind == "mul" or selects) or not jnp.issubdtype(type_.dtype, jnp.floating):
            return None
        units, divisor = self._quotients.get(others[-1], (others[-1], 1.0))
        scale = mask.scale * self.sites[mask.site].keep / divisor
        scale = 1.0 if abs(scale - 1) <= jnp.finfo(type_.dtype).eps else scale
        function = partial(_drop, scale, type_.shape)
        return self._emit(DROP, function, (units, mask.value), [type_], scope)[0]

    def _unroll(self, equation: Any, inputs: list[Value], scope: str) -> list[Value]:
        body, steps = equation.params["jaxpr"], equation.params["length"]
        if not 0 < steps <= MAX_SCAN_STEPS:
            _refuse(
                self._inner_scope(equation, scope) if _draws(equation) else scope,
                f"it is inside a scan of {steps} steps, and the limit is {MAX_SCAN_STEPS}",
            )

        def whole(outer: Any, inner: Any) -> int:
            """How many values pass between the scan and its body without a leading axis."""
            return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

        carried = whole(equation.outvars, body.out_avals)
        first_sliced = whole(equation.invars, body.in_avals)
        fixed, carry = (
            inputs[: first_sliced - carried],
            inputs[first_sliced - carried : first_sliced],
        )
        rows = {}
        for step in range(steps)[:: -1 if equation.params["reverse"] else 1]:
            index = partial(lambda step, array: [array[step]], step)
            slices = [
                self._emit("index", index, [each], [type_], scope)[0]
                for each, type_ in list(zip(inputs, body.in_avals, strict=True))[first_sliced:]
            ]
            results = self.inline(body, [*fixed, *carry, *slices], scope)
            carry, rows[step] = results[:carried], results[carried:]
        columns = zip(*(rows[step] for step in range(steps)), strict=True)
        return carry + [
            self._emit("stack", lambda *parts: [jnp.stack(parts)], column, [each.aval], scope)[0]
            for column, each in zip(columns, equation.outvars[carried:], strict=True)
        ]


def _has_body(equation: Any) -> bool:
    return next(_inner_equations(equation), None) is not None


def _steps(equation: Any) -> list[Any]:
    if equation.primitive.name != "custom_jvp_call":
        return [equation]
    wrappers = {*_CALLS, "custom_jvp_call"}
    return [each for each in _inner_equations(equation) if each.primitive.name not in wrappers]


def _is_relu(steps: list[Any]) -> bool:
    if [each.primitive.name for each in steps] != ["max"]:
        return False
    floor = steps[0].invars[1]
    return isinstance(floor, core.Literal) and not np.any(floor.val)


def flatten(jaxpr: Any, num_weights: int) -> Graph:
    """`jaxpr` takes the weights, the inputs and last a key, and gives one array."""
    flattener = _Flattener()
    inputs = [flattener.new(type_) for type_ in jaxpr.in_avals]
    (output,) = flattener.inline(jaxpr, inputs, "")
    if isinstance(output, _Mask):
        raise ValueError("the model's output is a mask")
    weights, examples = inputs[:num_weights], inputs[num_weights:-1]
    identity = (
        str(jaxpr),
        tuple(flattener.sites),
        tuple(map(_checksum, flattener.constants.values())),
    )
    return Graph(
        flattener.nodes,
        flattener.types,
        flattener.constants,
        weights,
        examples,
        flattener.sites,
        output,
        identity,
    )


def _checksum(constant: Any) -> object:
    """Of a constant's contents, which a printed jaxpr leaves out."""
    if is_traced(constant) or jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key):
        return object()
    return hashlib.sha1(np.asarray(constant).tobytes(), usedforsecurity=False).digest()
