"""From a model's jaxpr to a flat graph in which each Bernoulli mask is a named input.

Noise is what depends on the key. Every such draw is either turned into a site or refused, so none
is silently left out. A draw from a constant key is the same on every call, and stays as it is.
"""

import hashlib
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import batching

from dropreg.core.checks import is_traced
from dropreg.models.graph import DROP, Graph, Node, Site

MAX_SCAN_STEPS = 128

_CALLS = {"jit", "remat2", "closed_call", "core_call", "eval_jaxpr"}
_RANDOM = {"random_bits", "random_gamma", "rng_bit_generator", "rng_uniform"}
_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "index"}
_SITE = re.compile(r".*site<(.*?)>(.*)")
# The scopes of einsum, torchax and Equinox.
_LIBRARY = re.compile(r"->|::|^eqx\.")
_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}


def site_scope(name: str) -> AbstractContextManager[Any]:
    """Names the masks that are drawn inside it. Scopes further in add to the name."""
    return jax.named_scope(f"site<{name}>")


_UNSHARED = core.Primitive("dropreg_unshared")
_UNSHARED.def_abstract_eval(lambda key: key)
batching.defvectorized(_UNSHARED)


def unshared(key: Array) -> Array:
    """A key that is new each time that a scan comes by it. It can be traced, but not run."""
    return _UNSHARED.bind(key)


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


def _place(scope: str) -> str:
    """The innermost module's path, and any scopes of the model's own inside it."""
    if not (named := _SITE.match(scope)):
        return scope
    inner = [
        part for part in re.sub(r"\w*\(|\)", "", named[2]).split("/") if not _LIBRARY.search(part)
    ]
    return "/".join(filter(None, [named[1], *inner]))


def _site_name(scope: str) -> str:
    return _place(scope) or "dropout"


def _refuse(scope: str, reason: str) -> NoReturn:
    place = _place(scope) or "the model's top level"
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
        self.keyed: set[int] = set()
        # Dropped units, each with its site and the factor by which its mean has changed.
        self._dropped: dict[int, tuple[int, float]] = {}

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
        if not masks and not self.keyed.isdisjoint(numbers):
            self.keyed.update(outputs)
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
        if equation.primitive is _UNSHARED:
            return self._emit("copy", lambda key: [key], inputs, types, scope)
        draws = _draws(equation) and any(each in self.keyed for each in inputs)
        if kind == "jit" and params["name"] == "_bernoulli" and draws:
            return [self._draw(inputs[0], inputs[1], types[0].shape, scope)]
        if kind in _CALLS:
            return self.inline(params.get("jaxpr") or params["call_jaxpr"], inputs, scope)
        if kind == "scan" and (has_mask or draws):
            return self._unroll(equation, inputs, scope)
        if draws and kind in _RANDOM:
            _refuse(scope, "it is not a mask from jax.random.bernoulli or a dropout layer")
        if draws:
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
        known = all(each in self._numbers for each in inputs)
        if known and kind in ("broadcast_in_dim", "convert_element_type", "stop_gradient"):
            self._numbers[outputs[0]] = self._numbers[inputs[0]]
        elif known and kind in _ARITHMETIC:
            self._numbers[outputs[0]] = _ARITHMETIC[kind](*map(self._numbers.get, inputs))
        if kind == "div" and (divisor := self._numbers.get(inputs[1])):
            self._quotients[outputs[0]] = inputs[0], divisor
            if inputs[0] in self._dropped:
                site, scale = self._dropped[inputs[0]]
                self._check_scale(site, scale / divisor)

    def _check_scale(self, site: int, scale: float) -> None:
        name, keep, *_ = self.sites[site]
        if abs(keep - 0.5) > 1e-3 and abs(scale * (1 - keep) - keep) < 1e-5:
            warnings.warn(
                f"the mask at {name!r} keeps a share of {keep:g}, but the units are divided by "
                f"{1 - keep:g}; jax.random.bernoulli takes the chance to keep, not the rate",
                RuntimeWarning,
                stacklevel=2,
            )

    def _new_site(self, name: str, keep: float, shape: tuple[int, ...]) -> _Mask:
        value = self.new(jax.ShapeDtypeStruct(shape, np.float32))
        self.sites.append(Site(name, keep, shape, value))
        return _Mask(len(self.sites) - 1, value, 1.0)

    def _draw(self, key: int, keep: int, shape: tuple[int, ...], scope: str) -> _Mask:
        if keep not in self._numbers or not 0 < self._numbers[keep] <= 1:
            _refuse(scope, "the probability of a mask must be one Python number in (0, 1]")
        # The shortest decimal undoes the rounding of a rate such as 0.9 to float32.
        probability = float(str(np.dtype(self.types[keep].dtype).type(self._numbers[keep])))
        masks = self._seen.setdefault(("draw", key), {})
        if shape not in masks:
            if masks:
                # Their bits overlap, but in a batch mostly between different examples.
                warnings.warn(
                    f"{_site_name(scope)!r} draws from the same key as a mask of another shape; "
                    "the two are measured as independent",
                    RuntimeWarning,
                    stacklevel=2,
                )
            masks[shape] = self._new_site(_site_name(scope), probability, shape)
        first = self.sites[masks[shape].site]
        if first.keep != probability:
            _refuse(scope, f"it reuses the key of {first.name!r} for another mask; split the key")
        return masks[shape]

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
        (dropped,) = self._emit(DROP, function, (units, mask.value), [type_], scope)
        assert isinstance(dropped, int)
        self._dropped[dropped] = mask.site, scale
        self._check_scale(mask.site, scale)
        return dropped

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
    flattener.keyed.add(inputs[-1])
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
