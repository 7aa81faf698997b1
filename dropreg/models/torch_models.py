"""PyTorch modules, whose operations torchax turns into JAX's. Only they import this file."""

import contextlib
import copy
import gc
import pickle
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import nn
from torch.nn import functional
from torch.utils import _pytree as pytree

from dropreg.core.aliases import PyTree
from dropreg.models.foreign import NO_RATE, Adapter, Mode
from dropreg.models.layer_drop import ON_THE_HOST, Coins
from dropreg.models.marks import site_scope
from dropreg.models.torch_recurrent import CELLS, Cell, recur

# Importing torchax turns this off for the whole process.
_fast_attention = torch.backends.mha.get_fastpath_enabled()
import torchax  # noqa: E402

torch.backends.mha.set_fastpath_enabled(_fast_attention)


_DROPOUTS = {getattr(functional, name) for name in dir(functional) if "dropout" in name}
_SAMPLERS: dict[Callable[..., torch.Tensor], Callable[..., Array]] = {
    **dict.fromkeys([torch.rand, torch.rand_like], jax.random.uniform),
    **dict.fromkeys([torch.randn, torch.randn_like], jax.random.normal),
}


def _as_array(tensor: torch.Tensor) -> Array:
    """A copy. Half precision is too coarse for a difference of losses, so it is widened."""
    with torch._C.DisableTorchFunction(), torch.utils._mode_utils.no_dispatch():
        tensor = tensor.detach().cpu()
        if tensor.is_floating_point() and tensor.dtype != torch.float64:
            tensor = tensor.float()
        values = tensor.numpy()
    return jnp.array(values, jax.dtypes.canonicalize_dtype(values.dtype))


def _as_tensor(array: Array | np.ndarray) -> torch.Tensor:
    """PyTorch indexes with 64-bit integers."""
    tensor = torch.from_numpy(np.array(array))
    return tensor.long() if tensor.dtype == torch.int32 else tensor


class _Environment(torchax.tensor.Environment):
    """Draws masks as `flatten` knows them, each under the path of the module that asks for it."""

    def __init__(self, coins: Coins) -> None:
        super().__init__()
        self.coins = coins
        self.modules: list[tuple[str, nn.Module]] = []
        attend = self._ops[functional.scaled_dot_product_attention].func
        overrides = {
            functional.dropout: self._dropout,
            functional.scaled_dot_product_attention: partial(self._attend, attend),
            torch.ops.aten.native_dropout.default: self._dropout_with_mask,
            torch.ops.aten.bernoulli_.float: self._fill,
            torch.ops.aten.bernoulli_.Tensor: self._fill,
            torch.ops.aten.normal_.default: self._fill_normal,
            torch.ops.aten.uniform_.default: self._fill_uniform,
            torch.ops.aten.floor_.default: lambda tensor: tensor.apply_jax_(jnp.floor),
        }
        overrides |= {getattr(torch, name): partial(self._recur, CELLS[name]) for name in CELLS}
        for operation, function in overrides.items():
            self.override_op_definition(operation, function)

    def dispatch(
        self,
        func: Callable[..., PyTree],
        types: Sequence[type],
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree] | None,
    ) -> PyTree:
        """What a model draws on the CPU is drawn from the key too."""
        options = kwargs or {}
        if func in (torch.bernoulli, torch.Tensor.bernoulli):
            like, keep = self.t2j_iso((args[0], options.get("p", args[-1])))
            return self.j2t_iso(self._mask(keep, like).astype(like.dtype))
        if func is torch._is_all_true:  # a distribution checks its arguments, which a trace cannot
            return True
        if func not in _SAMPLERS:
            self.coins.note(func)
            return super().dispatch(func, types, args, kwargs)
        first = options["size"] if "size" in options else args[0]
        shape = tuple(getattr(first, "shape", args if isinstance(first, int) else first))
        if func is torch.rand and shape in ((), (1,)) and options.get("device") is None:
            return self.coins.toss()
        return self.j2t_iso(self._draw(_SAMPLERS[func], shape))

    def _draw(self, sampler: Callable[..., Array], shape: tuple[int, ...]) -> Array:
        with site_scope(self.modules[-1][0]):
            return sampler(self.get_and_rotate_prng_key(), shape)

    def t2j_iso(self, tensors: PyTree) -> PyTree:
        """A tensor that the model makes on the CPU is a constant."""

        def wrap(tensor: torch.Tensor) -> torch.Tensor:
            is_ours = isinstance(tensor, torchax.tensor.Tensor | torchax.view.View)
            return tensor if is_ours else self.j2t_iso(_as_array(tensor))

        return super().t2j_iso(pytree.tree_map_only(torch.Tensor, wrap, tensors))

    def _mask(self, keep: float | Array, like: Array) -> Array:
        name = self.modules[-1][0]
        if isinstance(keep, float) and not 0 < keep <= 1:
            raise ValueError(f"the rate of {name} must lie in [0, 1), got {1 - keep}")
        with site_scope(name):  # which hides the scopes of torchax
            return jax.random.bernoulli(self.get_and_rotate_prng_key(), keep, like.shape)

    def _dropout(
        self, input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> torch.Tensor:
        if not training:
            return input
        units = self.t2j_iso(input)
        dropped = self.j2t_iso(jnp.where(self._mask(1 - p, units), units / (1 - p), 0))
        return input.copy_(dropped) if inplace else dropped

    def _dropout_with_mask(
        self, input: torch.Tensor, p: float, training: bool | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        dropped = self._dropout(input, p, training is not False)
        return dropped, self.j2t_iso((self.t2j_iso(dropped) != 0) | (self.t2j_iso(input) == 0))

    def _attend(
        self,
        attend: Callable[..., torch.Tensor],
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0,
        *args: object,
        **options: object,
    ) -> torch.Tensor:
        rate = dropout_p or NO_RATE * self.modules[-1][1].training
        return attend(query, key, value, attn_mask, rate, *args, **options)

    def _recur(
        self,
        cell: Cell,
        input: torch.Tensor,
        first: PyTree,
        weights: Sequence[torch.Tensor],
        *options: Any,
    ) -> tuple[torch.Tensor, ...]:
        if not isinstance(options[0], bool):
            raise ValueError("a PackedSequence's shape depends on its data; pass padded sequences")
        biased, _, rate, training, both_ways, batch_first = options
        x, first, weights = self.t2j_iso((input, pytree.tree_leaves(first), list(weights)))

        def swap(x: Array) -> Array:
            return x.swapaxes(0, 1) if batch_first else x

        def drop(x: Array) -> Array:
            return self.t2j_iso(self._dropout(self.j2t_iso(x), rate, training and rate > 0))

        x, *lasts = recur(cell, drop, swap(x), tuple(first), weights, biased, 1 + both_ways)
        return self.j2t_iso((swap(x), *lasts))

    def _fill(
        self, tensor: torch.Tensor, p: float | torch.Tensor = 0.5, **_: object
    ) -> torch.Tensor:
        """Every other kind of dropout comes down to this."""
        return tensor.apply_jax_(lambda like: self._mask(self.t2j_iso(p), like).astype(like.dtype))

    def _fill_from(
        self, sampler: Callable[..., Array], tensor: torch.Tensor, start: float, scale: float
    ) -> torch.Tensor:
        noise = self._draw(sampler, tuple(tensor.shape))
        return tensor.apply_jax_(lambda like: (start + scale * noise).astype(like.dtype))

    def _fill_normal(
        self, tensor: torch.Tensor, mean: float = 0, std: float = 1, **_: object
    ) -> torch.Tensor:
        return self._fill_from(jax.random.normal, tensor, mean, std)

    def _fill_uniform(
        self, tensor: torch.Tensor, low: float = 0, high: float = 1, **_: object
    ) -> torch.Tensor:
        return self._fill_from(jax.random.uniform, tensor, low, high - low)

    def _skipped(self, rate: float, given: torch.Tensor, output: PyTree) -> PyTree:
        """A module that is skipped passes on its first argument."""
        first, *rest = output if isinstance(output, tuple) else [output]
        if not all(isinstance(each, torch.Tensor) for each in (given, first)):
            raise ValueError(ON_THE_HOST)
        with site_scope(f"{self.modules[-1][0]}.layerdrop"):
            kept = jax.random.bernoulli(self.get_and_rotate_prng_key(), 1 - rate)
        first = self.j2t_iso(jnp.where(kept, *self.t2j_iso((first, given))))
        return (first, *rest) if isinstance(output, tuple) else first

    @contextlib.contextmanager
    def following(self, module: nn.Module) -> Iterator[None]:
        calls: list[tuple[contextlib.AbstractContextManager[None], float]] = []

        def enter(name: str, each: nn.Module, _: object) -> None:
            self.modules.append((name, each))
            calls.append((site_scope(name), self.coins.enter()))
            calls[-1][0].__enter__()

        def leave(
            _: nn.Module, args: tuple[PyTree, ...], kwargs: dict[str, PyTree], output: PyTree
        ) -> PyTree:
            scope, rate = calls.pop()
            if rate and output is not None:
                output = self._skipped(rate, next(iter((*args, *kwargs.values()))), output)
                self.coins.depth -= 1
            self.modules.pop()
            scope.__exit__(None, None, None)
            return output

        for name, each in module.named_modules():
            each.register_forward_pre_hook(partial(enter, name), prepend=True)
            each.register_forward_hook(leave, with_kwargs=True, always_call=True)
        fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with self, torch.no_grad(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Explicitly requested dtype .*int64")
                yield
        except torchax.tensor.OperatorNotFound as error:
            raise ValueError(
                f"cannot measure the model, as torchax cannot translate it: {error}"
            ) from error
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)


class _WithoutDropout(torch.overrides.TorchFunctionMode):
    """Evaluation mode does not stop a model that calls a dropout function with its defaults."""

    def __torch_function__(
        self,
        function: Callable[..., PyTree],
        _: object,
        args: tuple[PyTree, ...] = (),
        kwargs: Any = None,
    ) -> PyTree:
        if function in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def _no_draws_on_the_host() -> Iterator[None]:
    """A model may keep a generator anywhere, so all that exist are watched."""
    kinds = random.Random, np.random.BitGenerator
    generators = [each for each in gc.get_objects() if issubclass(type(each), kinds)]

    def states() -> object:
        return torch.get_rng_state().tolist(), [
            each.getstate() if isinstance(each, random.Random) else pickle.dumps(each.state)
            for each in generators
            if not isinstance(each, random.SystemRandom)
        ]

    before = states()
    yield
    if states() != before:
        raise ValueError(ON_THE_HOST)


def _twin(module: nn.Module) -> nn.Module:
    """A copy that shares the tensors, so that its modes and hooks are its own."""
    tensors = [*module.parameters(), *module.buffers()]
    for each in module.modules():
        tensors += [value for value in vars(each).values() if isinstance(value, torch.Tensor)]
    return copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})


def _call(
    module: nn.Module, tensors: PyTree, inputs: tuple[PyTree, ...], options: dict[str, object]
) -> PyTree:
    if isinstance(inputs[-1], Mapping):
        inputs, options = inputs[:-1], {**inputs[-1], **options}
    return torch.func.functional_call(module, tensors, tuple(inputs), options)


class TorchModule(Adapter):
    def __init__(self, module: nn.Module, select: Callable[[PyTree], torch.Tensor] | None) -> None:
        self._module = _twin(module)
        self.predicts_next = type(module).__name__.endswith(("ForCausalLM", "LMHeadModel"))
        self._select: Callable[[PyTree], torch.Tensor] = select or (
            lambda output: getattr(output, "logits", output)
        )

    def arrays(self) -> dict[str, Array]:
        named = [*self._module.named_parameters(), *self._module.named_buffers()]
        return {name: _as_array(tensor) for name, tensor in named}

    def trainable(self, variables: PyTree) -> list[bool]:
        learned = {name for name, each in self._module.named_parameters() if each.requires_grad}
        return [name in learned for name in sorted(variables)]

    def apply(
        self,
        mode: Mode,
        variables: PyTree,
        inputs: tuple[PyTree, ...],
        key: Array,
        options: dict[str, object],
    ) -> Array:
        def run(coins: Coins) -> Array:
            module, environment = self._prepared(mode), _Environment(coins)
            with (
                _no_draws_on_the_host(),
                environment.override_property(prng=key),
                environment.following(module),
            ):
                tensors, given = environment.j2t_iso((variables, inputs))
                return environment.t2j_iso(self._select(_call(module, tensors, given, options)))

        never, always = Coins(False), Coins(True)
        output = run(never)
        if never.any:
            run(always)
        if never.rate or (never.any and never.others != always.others):
            raise ValueError(ON_THE_HOST)
        return output

    def _prepared(self, mode: Mode) -> nn.Module:
        module = _twin(self._module)
        if mode.forced:
            module.train()
        for each in module.modules():
            if getattr(each, "track_running_stats", False) or "SpectralNorm" in type(each).__name__:
                each.eval()
            elif isinstance(each, nn.modules.dropout._DropoutNd):
                each.p = each.p or NO_RATE
            elif isinstance(each, nn.MultiheadAttention):
                each.dropout = each.dropout or NO_RATE
        return module

    def reference(
        self, variables: PyTree, inputs: tuple[PyTree, ...], options: dict[str, object]
    ) -> np.ndarray:
        # In the types that JAX computes with, as NumPy's float64 would not meet float32 weights.
        inputs = jax.tree.map(jnp.asarray, inputs)
        with torch.no_grad(), _WithoutDropout(), torch.random.fork_rng([]):
            tensors, inputs = jax.tree.map(_as_tensor, (variables, inputs))
            return self._select(_call(_twin(self._module).eval(), tensors, inputs, options)).numpy()
