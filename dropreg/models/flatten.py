"""From a model's jaxpr to a flat graph in which the noise of each site is a named input.

Noise is what depends on the key. Whatever still does, once all dropout has been turned into sites,
is refused, so none is silently left out. A draw from a constant key is the same on every call, and
stays as it is.
"""

import hashlib
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.typing import ArrayLike

from dropreg.core.checks import is_key, is_traced
from dropreg.models.builder import Builder, same
from dropreg.models.graph import CARRY, DROP, Graph, Loop, Node, Site, at_step, needed
from dropreg.models.jaxprs import CALLS, Equation, ValueType, bodies, scan_layout, within
from dropreg.models.marks import SITE_MARK, UNSHARED, refuse, site_name
from dropreg.models.repeats import tie_repeats
from dropreg.models.spellings import Spellings, Use, drop
from dropreg.models.variates import Draw, Variates


def _draws(equation: Equation) -> bool:
    return any(each.primitive.name.startswith("random") for each in within(equation))


class _Flattener:
    def __init__(self) -> None:
        self.builder = Builder()
        self._variates = Variates(self.builder)
        self._spellings = Spellings(self.builder, self._variates)
        # For errors: by value, the sampler of JAX's that gave it, or where it is drawn.
        self._samplers: dict[int, str] = {}
        self._hidden: dict[int, str] = {}

    def inline(self, jaxpr: Any, inputs: Sequence[int], scope: str) -> list[int]:
        known: dict[core.Var, int] = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, const in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            known[variable] = self.builder.constant(const, variable.aval)

        def read(atom: Any) -> int:
            is_literal = isinstance(atom, core.Literal)
            return self.builder.constant(atom.val, atom.aval) if is_literal else known[atom]

        for equation in jaxpr.eqns:
            inner = _scope_of(equation, scope)
            results = self._visit(equation, [read(atom) for atom in equation.invars], inner)
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _visit(self, equation: Equation, inputs: list[int], scope: str) -> list[int]:
        builder, kind, params = self.builder, equation.primitive.name, equation.params
        types = [variable.aval for variable in equation.outvars]
        if equation.primitive is SITE_MARK:
            return [self._mark(params["name"], inputs[0], types[0], scope)]
        if equation.primitive is UNSHARED:
            fresh = builder.emit("copy", same, inputs, types, scope, depth=len(builder.open))
            builder.unshared.update(fresh)
            return fresh
        keyed = [each for each in inputs if each in builder.keyed]
        if kind in CALLS:
            results = self.inline(params.get("jaxpr") or params["call_jaxpr"], inputs, scope)
            if any(is_key(builder.types[each]) for each in keyed):
                name = params.get("name", "")
                self._samplers.update(dict.fromkeys(results * name.startswith("_"), name[1:]))
            return results
        if kind == "scan" and params["length"] and (keyed or builder.noisy.intersection(inputs)):
            return self._loop(equation, inputs, scope)
        if kind == "cond" and keyed:
            return self._branches(params["branches"], inputs, scope)
        outputs = builder.apply(equation, inputs, scope)
        if keyed and bodies(equation):
            inner = (each for body in bodies(equation) for each in body.eqns if _draws(each))
            if drawing := next(inner, None):
                self._hidden.update(dict.fromkeys(outputs, _scope_of(drawing, scope)))
        if not outputs or outputs[0] in inputs:
            return outputs
        self._variates.follow(equation, inputs, outputs)
        return [self._spellings.settle(kind, inputs, outputs[0], scope), *outputs[1:]]

    def _mark(self, name: str, units: int, type_: ValueType, scope: str) -> int:
        builder = self.builder
        noise = builder.new(jax.ShapeDtypeStruct(type_.shape, np.float32), builder.open)
        builder.noisy.add(noise)
        function = partial(drop, 1.0, type_.shape)
        (dropped,) = builder.emit(DROP, function, (units, noise), [type_], scope)
        draw = Draw(noise, noise, noise, type_, name)
        builder.unshared.add(noise)
        self._spellings.uses[dropped] = Use(draw, "bernoulli", builder.scalar(1))
        return dropped

    def _branches(self, branches: Sequence[core.Jaxpr], inputs: list[int], scope: str) -> list[int]:
        """All are computed, as they would be under `vmap`, and one is selected."""
        which, *operands = inputs
        if which in self.builder.numbers:
            return self.inline(branches[int(self.builder.numbers[which])], operands, scope)

        def select(*options: int) -> int:
            if len(set(options)) == 1:
                return options[0]
            values = which, *options
            selection = jax.make_jaxpr(jax.lax.select_n)(*(self.builder.types[v] for v in values))
            return self.inline(selection, values, scope)[0]

        return list(map(select, *(self.inline(branch, operands, scope) for branch in branches)))

    def _loop(self, equation: Equation, inputs: list[int], scope: str) -> list[int]:
        builder, body = self.builder, equation.params["jaxpr"]
        fixed, carried = scan_layout(equation)
        first_sliced = fixed + carried
        states, marks = range(fixed, first_sliced), (builder.keyed, builder.noisy, builder.varying)
        # What a state holds is learnt from a step: it may never change, or come to hold noise.
        known = [set(states), set[int](), set[int](), set[int]()]
        while True:
            seen, changing = builder.seen.copy(), known[0]
            loop = Loop(len(builder.types), equation.params["length"], equation.params["reverse"])
            builder.open += (loop,)
            inner = [
                self._enter(each, body.in_avals[place], place in changing)
                if place in changing or place >= first_sliced
                else each
                for place, each in enumerate(inputs)
            ]
            for marked, places in zip(marks, known[1:], strict=True):
                marked.update(inner[place] for place in places)
            builder.bodies.append([])
            results = self.inline(body, inner, scope)
            nexts = dict(zip(states, results, strict=False))
            learnt = [{place for place in changing if nexts[place] != inner[place]}]
            learnt += [{place for place in changing if nexts[place] in each} for each in marks]
            if learnt == known:
                break
            known, builder.seen, builder.open = learnt, seen, builder.open[:-1]
            builder.bodies.pop()

        depth = len(builder.open)
        # Even what does not change is stacked step by step.
        results = [
            self._move("copy", same, each, type_, scope, depth)
            for each, type_ in zip(results, body.out_avals, strict=True)
        ]
        carries = []
        for place in sorted(changing):
            values = (inputs[place], results[place - states.start]), (inner[place],)
            shift = partial(_earlier, loop.reverse)
            carries.append(Node(CARRY, shift, *values, scope, frozenset([CARRY]), builder.open))
        nodes, builder.open = builder.bodies.pop(), builder.open[:-1]
        builder.bodies[-1] += carries + nodes

        def leave(place: int, result: int, type_: ValueType) -> int:
            if place < carried and place + states.start not in changing:
                return inputs[place + states.start]
            last = partial(at_step, loop.steps[-1])
            kind, function = ("index", last) if place < carried else ("stack", same)
            return self._move(kind, function, result, type_, scope, depth - 1)

        types = (each.aval for each in equation.outvars)
        return list(map(leave, itertools.count(), results, types))

    def _move(
        self,
        kind: str,
        function: Callable[..., Sequence[Array]],
        value: int,
        type_: ValueType,
        scope: str,
        depth: int,
    ) -> int:
        def move(value: int, type_: ValueType) -> int:
            return self.builder.emit(kind, function, [value], [type_], scope, depth=depth)[0]

        self._variates.move(value, moved := move(value, type_), move)
        return moved

    def _enter(self, value: int, type_: ValueType, is_state: bool) -> int:
        """What a scan's input is at one step. An array's slices, stacked, are that array."""
        builder, depth = self.builder, len(self.builder.open) - 1

        def enter(value: int, type_: ValueType) -> int:
            (inner,) = builder.emit("index", same, [value], [type_], "", depth=depth)
            builder.loops[inner] = builder.open
            return inner

        inner = enter(value, type_)
        if is_state:
            builder.bodies[depth].pop()  # its node is made once the next state is known
        else:
            self._variates.move(value, inner, enter)
        return inner

    def refuse_randomness(self, nodes: list[Node]) -> NoReturn:
        """Names the last of the draws that the output still depends on."""
        builder = self.builder
        for node in reversed(nodes):
            made, given = node.outputs[0], builder.keyed.intersection(node.inputs)
            masks = [self._variates[each] for each in given if each in self._variates]
            if made in self._hidden:
                refuse(self._hidden[made], f"it is drawn inside a {node.kind}")
            if masks and masks[0].law == "mask" and made not in self._variates:
                refuse(
                    masks[0].draw.scope,
                    f"its mask goes into {node.kind}; a mask must multiply the units that it "
                    "keeps, replace words, or skip a layer",
                )
            sampled = made in self._samplers or any(is_key(builder.types[v]) for v in given)
            if sampled and given and getattr(self._variates.get(made), "law", "") != "mask":
                refuse(
                    node.scope,
                    f"it draws from {self._samplers.get(made, node.kind)}, and that is neither a "
                    "mask nor a normal factor on its units, at a rate that all examples share",
                )
        raise ValueError("the model's output is a mask")

    def sites(self, nodes: list[Node]) -> dict[Site, Draw]:
        """In the order in which they are drawn."""
        uses: dict[Draw, Use] = {}
        for use in filter(None, (self._spellings.uses.get(node.outputs[0]) for node in nodes)):
            keep = self.builder.numbers.get(use.keep)
            if keep is not None:
                if use.kind == "gaussian" and use.draw.uniform.dtype != np.float64:
                    keep = 1 - float(f"{1 - keep:.6g}")  # its deviation was rounded to float32
                use = use._replace(keep=self.builder.scalar(float(f"{keep:.15g}")))
            if uses.setdefault(use.draw, use) != use:
                refuse(use.draw.scope, "it reuses the key of one mask for another; split the key")
        keys = [draw.key for draw in uses]
        if shared := next((draw for draw in reversed(uses) if keys.count(draw.key) > 1), None):
            # Their bits overlap, but in a batch mostly between different examples.
            warnings.warn(
                f"{site_name(shared.scope)!r} draws from the same key as a mask of another shape; "
                "the two are measured as independent",
                RuntimeWarning,
                stacklevel=2,
            )
        return {self._site(uses[draw]): draw for draw in sorted(uses, key=lambda each: each.noise)}

    def _site(self, use: Use) -> Site:
        draw, keep = use.draw, self.builder.numbers.get(use.keep)
        if keep is not None and not 0 < keep <= 1:
            refuse(draw.scope, f"it keeps a share of {keep:g}, which must lie in (0, 1]")
        if len(self.builder.loops[use.keep]) > len(self.builder.loops[draw.noise]):
            refuse(draw.scope, "it reuses the key of one step at another rate; split the key")
        return Site(
            site_name(draw.scope),
            math.nan if keep is None else keep,
            draw.uniform.shape,
            draw.noise,
            self.builder.loops[draw.noise],
            use.kind,
            use.keep if keep is None else None,
            draw.gain if use.kind == "alpha" else None,
        )


def _scope_of(equation: Equation, scope: str) -> str:
    return "/".join(filter(None, [scope, str(equation.source_info.name_stack)]))


def _earlier(reverse: bool, first: Array, later: Array) -> list[Array]:
    """A loop's state before each step, from that after each."""
    first = jnp.asarray(first)[None]
    return [jnp.concatenate([later[1:], first] if reverse else [first, later[:-1]])]


def flatten(jaxpr: core.Jaxpr, num_weights: int) -> Graph:
    """`jaxpr` takes the weights, the inputs and last a key, and gives one array."""
    flattener = _Flattener()
    builder = flattener.builder
    inputs = [builder.new(type_) for type_ in jaxpr.in_avals]
    weights, examples = inputs[:num_weights], inputs[num_weights:-1]
    builder.keyed.add(inputs[-1])
    builder.varying.update(examples)
    (output,) = flattener.inline(jaxpr, inputs, "")
    nodes, loops = builder.bodies[0], builder.loops
    if output in builder.keyed:
        flattener.refuse_randomness(needed(nodes, [output]))
    draws = flattener.sites(needed(nodes, [output]))
    sites = list(draws)
    identity = str(jaxpr), tuple(sites), tuple(map(_checksum, builder.constants.values()))
    types = [
        jax.ShapeDtypeStruct((*(loop.length for loop in own), *type_.shape), type_.dtype)
        if own
        else type_
        for type_, own in zip(builder.types, loops, strict=True)
    ]
    gains = [site.gain for site in sites if site.gain is not None]
    constants = builder.constants | {each: np.ones(types[each].shape, np.float32) for each in gains}
    parts = types, loops, constants, weights, examples
    keyed = [site for site in sites if draws[site].key not in builder.unshared]
    if any(site.loops for site in keyed):
        keys = tuple(draws[site].key for site in keyed)
        reading = Node("keys", same, keys, (-1,), "", frozenset())
        for site, shape, node in tie_repeats(
            Graph([*nodes, reading], *parts, [], -1, None), inputs[-1], keyed
        ):
            tied = site._replace(drawn_shape=(1, *shape), value=len(types), loops=())
            sites[sites.index(site)] = tied
            nodes = [node._replace(inputs=(len(types),)), *nodes]
            types.append(jax.ShapeDtypeStruct((1, *shape), np.float32))
            loops.append(())
    return Graph(nodes, *parts, sites, output, identity)


def _checksum(constant: ArrayLike) -> object:
    """Of a constant's contents, which a printed jaxpr leaves out."""
    if is_traced(constant) or is_key(jax.typeof(constant)):
        return object()
    return hashlib.sha1(np.asarray(constant).tobytes(), usedforsecurity=False).digest()
