"""From a model's jaxpr to a flat graph in which each Bernoulli mask is a named input.

Noise is what depends on the key. Every such draw is either turned into a site or refused, so none
is silently left out. A draw from a constant key is the same on every call, and stays as it is.
"""

import hashlib
import itertools
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from dropreg.core.checks import is_traced
from dropreg.models.graph import CARRY, DROP, Graph, Loop, Node, Site
from dropreg.models.marks import SITE_MARK, UNSHARED, refuse, site_name
from dropreg.models.repeats import tie_repeats

_CALLS = {"jit", "remat2", "closed_call", "core_call", "eval_jaxpr"}
_RANDOM = {"random_bits", "random_gamma", "rng_bit_generator", "rng_uniform"}
_RESHAPES = {
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "transpose",
    "slice",
    "index",
    "stack",
    "copy",
}
_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}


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


def bind(equation: Any, *inputs: Array) -> Sequence[Array]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def scan_layout(equation: Any) -> tuple[int, int]:
    """How many of a scan's inputs are the same at every step, and how many then are its state."""
    body = equation.params["jaxpr"]

    def whole(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

    carried = whole(equation.outvars, body.out_avals)
    return whole(equation.invars, body.in_avals) - carried, carried


def _drop(scale: float, shape: tuple[int, ...], units: Array, multiplier: Array) -> list[Array]:
    # Half precision would round 1/keep, and so bias it.
    units = jnp.asarray(units)
    dtype = np.float64 if units.dtype == np.float64 else np.float32
    product = units.astype(dtype) * multiplier.astype(dtype)
    return [jnp.broadcast_to(product if scale == 1 else scale * product, shape).astype(units.dtype)]


class _Flattener:
    def __init__(self) -> None:
        self.types: list[Any] = []
        self.loops: list[tuple[Loop, ...]] = []
        # The loops that are open, and the operations outside them and in each.
        self._open: tuple[Loop, ...] = ()
        self.bodies: list[list[Node]] = [[]]
        self.constants: dict[int, Any] = {}
        self.sites: list[Site] = []
        # Values that hold one known number throughout, and quotients by such numbers.
        self._numbers: dict[int, float] = {}
        self._quotients: dict[int, tuple[int, float]] = {}
        # Equal expressions get one number, so that a key that is used twice is recognised.
        self._seen: dict[Any, Any] = {}
        # By site's value, its key, unless that is new at every step whatever it holds.
        self.keys: dict[int, int] = {}
        self._unshared: set[int] = set()
        self.keyed: set[int] = set()
        self._noisy: set[int] = set()
        # Dropped units, each with its site and the factor by which its mean has changed.
        self._dropped: dict[int, tuple[int, float]] = {}

    def new(self, type_: Any, loops: tuple[Loop, ...] = ()) -> int:
        self.types.append(type_)
        self.loops.append(loops)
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
        depth: int | None = None,
        fan_in: int = 1,
    ) -> list[Value]:
        """By default, an operation goes outside all loops in which its operands do not change."""
        masks = [each for each in inputs if isinstance(each, _Mask)]
        if masks and (kind not in _RESHAPES or len(inputs) > 1):
            refuse(
                self.sites[masks[0].site].name,
                f"its mask goes into {kind}; a mask must multiply the floats that it keeps",
            )
        numbers = tuple(map(_number, inputs))
        if depth is None:
            depth = max((len(self.loops[each]) for each in numbers), default=0)
        loops = self._open[:depth]
        outputs = tuple(self.new(type_, loops) for type_ in types)
        for marked in self.keyed, self._noisy, self._unshared:
            if not marked.isdisjoint(numbers):
                marked.update(outputs)
        names = frozenset(steps or [kind])
        node = Node(kind, function, numbers, outputs, scope, names, loops, fan_in)
        self.bodies[depth].append(node)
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
        if equation.primitive is SITE_MARK:
            mask = self._new_site(params["name"], 1.0, types[0].shape, self._open)
            drop = partial(_drop, 1.0, types[0].shape)
            return self._emit(DROP, drop, (inputs[0], mask.value), types, scope)
        if equation.primitive is UNSHARED:
            fresh = self._emit("copy", _same, inputs, types, scope, depth=len(self._open))
            self._unshared.update(map(_number, fresh))
            return fresh
        draws = _draws(equation) and any(each in self.keyed for each in inputs)
        if kind == "jit" and params["name"] == "_bernoulli" and draws:
            return [
                self._draw(
                    inputs[0], inputs[_place_of_keep(params["jaxpr"])], types[0].shape, scope
                )
            ]
        if kind in _CALLS:
            return self.inline(params.get("jaxpr") or params["call_jaxpr"], inputs, scope)
        noisy = not self._noisy.isdisjoint(map(_number, inputs))
        if kind == "scan" and (noisy or draws) and params["length"]:
            return self._loop(equation, inputs, scope)
        if draws and kind in _RANDOM:
            refuse(scope, "it is not a mask from jax.random.bernoulli or a dropout layer")
        if draws:
            refuse(self._inner_scope(equation, scope), f"it is drawn inside a {kind}")
        if has_mask and (applied := self._apply(kind, inputs, types[0], scope)) is not None:
            return [applied]

        discrete = not has_mask and not any(jnp.issubdtype(t.dtype, jnp.inexact) for t in types)
        name = (kind, str(params), *inputs) if discrete and not _has_body(equation) else object()
        if name not in self._seen:
            function = partial(bind, equation)
            steps = _steps(equation)
            names = [each.primitive.name for each in steps]
            label = "relu" if _is_relu(steps) else kind
            self._seen[name] = self._emit(
                label, function, inputs, types, scope, names, fan_in=_fan_in(equation)
            )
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

    def _new_site(
        self, name: str, keep: float, shape: tuple[int, ...], loops: tuple[Loop, ...]
    ) -> _Mask:
        value = self.new(jax.ShapeDtypeStruct(shape, np.float32), loops)
        self.sites.append(Site(name, keep, shape, value, loops))
        self._noisy.add(value)
        return _Mask(len(self.sites) - 1, value, 1.0)

    def _draw(self, key: int, keep: int, shape: tuple[int, ...], scope: str) -> _Mask:
        if keep not in self._numbers or not 0 < self._numbers[keep] <= 1:
            refuse(scope, "the probability of a mask must be one Python number in (0, 1]")
        # The shortest decimal undoes the rounding of a rate such as 0.9 to float32.
        probability = float(str(np.dtype(self.types[keep].dtype).type(self._numbers[keep])))
        masks = self._seen.setdefault(("draw", key), {})
        if shape not in masks:
            if masks:
                # Their bits overlap, but in a batch mostly between different examples.
                warnings.warn(
                    f"{site_name(scope)!r} draws from the same key as a mask of another shape; "
                    "the two are measured as independent",
                    RuntimeWarning,
                    stacklevel=2,
                )
            masks[shape] = self._new_site(site_name(scope), probability, shape, self.loops[key])
            if key not in self._unshared:
                self.keys[masks[shape].value] = key
        first = self.sites[masks[shape].site]
        if first.keep != probability:
            refuse(scope, f"it reuses the key of {first.name!r} for another mask; split the key")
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

    def _loop(self, equation: Any, inputs: list[Value], scope: str) -> list[Value]:
        body = equation.params["jaxpr"]
        fixed, carried = scan_layout(equation)
        first_sliced = fixed + carried
        states = range(fixed, first_sliced)
        # What a state holds is learnt from a step: it may never change, or come to hold noise.
        changing, keyed, noisy = set(states), set[int](), set[int]()
        while True:
            seen = self._seen.copy()
            loop = Loop(len(self.types), equation.params["length"], equation.params["reverse"])
            self._open += (loop,)
            inner = [
                self._enter(each, body.in_avals[place], place in changing)
                if place in changing or place >= first_sliced
                else each
                for place, each in enumerate(inputs)
            ]
            self.keyed.update(_number(inner[place]) for place in keyed)
            self._noisy.update(_number(inner[place]) for place in noisy)
            self.bodies.append([])
            results = self.inline(body, inner, scope)
            nexts = dict(zip(states, results, strict=False))
            learnt = (
                {place for place in changing if nexts[place] != inner[place]},
                {place for place in changing if _number(nexts[place]) in self.keyed},
                {place for place in changing if _number(nexts[place]) in self._noisy},
            )
            if learnt == (changing, keyed, noisy):
                break
            changing, keyed, noisy = learnt
            self._seen, self._open = seen, self._open[:-1]
            self.bodies.pop()

        depth = len(self._open)
        # Even what does not change is stacked step by step.
        results = [
            self._emit("copy", _same, [each], [type_], scope, depth=depth)[0]
            for each, type_ in zip(results, body.out_avals, strict=True)
        ]
        carries = []
        for place in sorted(changing):
            ends = inputs[place], results[place - states.start]
            if mask := next((each for each in ends if isinstance(each, _Mask)), None):
                refuse(self.sites[mask.site].name, "its mask is passed from step to step of a scan")
            values = tuple(map(_number, ends)), (_number(inner[place]),)
            shift = partial(_earlier, loop.reverse)
            carries.append(Node(CARRY, shift, *values, scope, frozenset([CARRY]), self._open))
        nodes, self._open = self.bodies.pop(), self._open[:-1]
        self.bodies[-1] += carries + nodes

        def leave(place: int, result: Value, type_: Any) -> Value:
            if place < carried and place + states.start not in changing:
                return inputs[place + states.start]
            last = partial(lambda step, array: [array[step]], loop.steps[-1])
            kind, function = ("index", last) if place < carried else ("stack", _same)
            return self._emit(kind, function, [result], [type_], scope, depth=depth - 1)[0]

        types = (each.aval for each in equation.outvars)
        return list(map(leave, itertools.count(), results, types))

    def _enter(self, value: Value, type_: Any, is_state: bool) -> Value:
        """What a scan's input is at one step. An array's slices, stacked, are that array."""
        depth = len(self._open) - 1
        (inner,) = self._emit("index", _same, [value], [type_], "", depth=depth)
        self.loops[_number(inner)] = self._open
        if is_state:
            self.bodies[depth].pop()  # its node is made once the next state is known
        return inner


def _number(value: Value) -> int:
    return value.value if isinstance(value, _Mask) else value


def _same(array: Array) -> list[Array]:
    return [array]


def _earlier(reverse: bool, first: Array, later: Array) -> list[Array]:
    """A loop's state before each step, from that after each."""
    first = jnp.asarray(first)[None]
    return [jnp.concatenate([later[1:], first] if reverse else [first, later[:-1]])]


def _place_of_keep(bernoulli: Any) -> int:
    """Among the inputs of a draw, to which a lifted scan can add constants that it has hoisted."""
    jaxpr = bernoulli.jaxpr
    makers = {variable: each for each in jaxpr.eqns for variable in each.outvars}
    variable = next((each.invars[1] for each in jaxpr.eqns if each.primitive.name == "lt"), None)
    while isinstance(variable, core.Var) and variable in makers and makers[variable].invars:
        variable = makers[variable].invars[0]
    return next((place for place, each in enumerate(jaxpr.invars) if each is variable), 1)


def _fan_in(equation: Any) -> int:
    if equation.primitive.name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        return math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
    if equation.primitive.name == "conv_general_dilated":
        kernel, layout = equation.invars[1].aval, equation.params["dimension_numbers"].rhs_spec
        return kernel.size // kernel.shape[layout[0]]
    return 1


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
    types = [
        jax.ShapeDtypeStruct((*(loop.length for loop in loops), *type_.shape), type_.dtype)
        if loops
        else type_
        for type_, loops in zip(flattener.types, flattener.loops, strict=True)
    ]
    nodes, loops, sites = flattener.bodies[0], flattener.loops, flattener.sites
    parts = types, loops, flattener.constants, weights, examples
    graph = Graph(nodes, *parts, sites, output, identity)
    keyed = [site for site in graph.sites if site.value in flattener.keys]
    if not any(site.loops for site in keyed):
        return graph
    keys = tuple(flattener.keys[site.value] for site in keyed)
    reading = Node("keys", _same, keys, (-1,), "", frozenset())
    for site, shape, node in tie_repeats(
        Graph([*nodes, reading], *parts, [], -1, None), inputs[-1], keyed
    ):
        sites[sites.index(site)] = Site(site.name, site.keep, (1, *shape), len(types))
        nodes = [node._replace(inputs=(len(types),)), *nodes]
        types.append(jax.ShapeDtypeStruct((1, *shape), np.float32))
        loops.append(())
    return Graph(nodes, *parts, sites, output, identity)


def _checksum(constant: Any) -> object:
    """Of a constant's contents, which a printed jaxpr leaves out."""
    if is_traced(constant) or jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key):
        return object()
    return hashlib.sha1(np.asarray(constant).tobytes(), usedforsecurity=False).digest()
