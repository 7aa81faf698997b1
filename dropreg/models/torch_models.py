"""PyTorch modules, whose operations torchax turns into JAX's. Only they import this file."""

import contextlib
import copy
import random
import warnings
from collections.abc import Iterator, Mapping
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

from dropreg.models.foreign import NO_RATE, Adapter, Mode
from dropreg.models.marks import site_scope
from dropreg.models.torch_recurrent import CELLS, Cell, recur

# Importing torchax turns this off for the whole process.
_fast_attention = torch.backends.mha.get_fastpath_enabled()
import torchax  # noqa: E402

torch.backends.mha.set_fastpath_enabled(_fast_attention)


_DROPOUTS = functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d


def _as_array(tensor: torch.Tensor) -> Array:
    """A copy. Half precision is too coarse for a difference of losses, so it is widened."""
    with torch._C.DisableTorchFunction(), torch.utils._mode_utils.no_dispatch():
        tensor = tensor.detach().cpu()
        if tensor.is_floating_point() and tensor.dtype != torch.float64:
            tensor = tensor.float()
        values = tensor.numpy()
    return jnp.array(values, jax.dtypes.canonicalize_dtype(values.dtype))


def _as_tensor(array: Any) -> torch.Tensor:
    """PyTorch indexes with 64-bit integers."""
    tensor = torch.from_numpy(np.array(array))
    return tensor.long() if tensor.dtype == torch.int32 else tensor


class _Environment(torchax.tensor.Environment):
    """Draws masks as `flatten` knows them, each under the path of the module that asks for it."""

    def __init__(self) -> None:
        super().__init__()
        self.modules: list[tuple[str, nn.Module]] = []
        attend = self._ops[functional.scaled_dot_product_attention].func
        overrides = {
            functional.dropout: self._dropout,
            functional.scaled_dot_product_attention: partial(self._attend, attend),
            torch.ops.aten.native_dropout.default: self._dropout_with_mask,
            torch.ops.aten.bernoulli_.float: self._fill,
        }
        overrides |= {getattr(torch, name): partial(self._recur, CELLS[name]) for name in CELLS}
        for operation, function in overrides.items():
            self.override_op_definition(operation, function)

    def t2j_iso(self, tensors: Any) -> Any:
        """A tensor that the model makes on the CPU is a constant."""

        def wrap(tensor: torch.Tensor) -> Any:
            is_ours = isinstance(tensor, torchax.tensor.Tensor | torchax.view.View)
            return tensor if is_ours else self.j2t_iso(_as_array(tensor))

        return super().t2j_iso(pytree.tree_map_only(torch.Tensor, wrap, tensors))

    def _mask(self, keep: float, like: Array) -> Array:
        name = self.modules[-1][0]
        if not 0 < keep <= 1:
            raise ValueError(f"the rate of {name} must lie in [0, 1), got {1 - keep}")
        with site_scope(name):  # which hides the scopes of torchax
            return jax.random.bernoulli(self.get_and_rotate_prng_key(), keep, like.shape)

    def _dropout(
        self, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Any:
        if not training:
            return input
        units = self.t2j_iso(input)
        dropped = self.j2t_iso(jnp.where(self._mask(1 - p, units), units / (1 - p), 0))
        return input.copy_(dropped) if inplace else dropped

    def _dropout_with_mask(self, input: Any, p: float, training: bool | None) -> tuple[Any, Any]:
        dropped = self._dropout(input, p, training is not False)
        return dropped, self.j2t_iso((self.t2j_iso(dropped) != 0) | (self.t2j_iso(input) == 0))

    def _attend(
        self,
        attend: Any,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0,
        *args: Any,
        **options: Any,
    ) -> Any:
        rate = dropout_p or NO_RATE * self.modules[-1][1].training
        return attend(query, key, value, attn_mask, rate, *args, **options)

    def _recur(self, cell: Cell, input: Any, first: Any, weights: Any, *options: Any) -> Any:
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

    def _fill(self, tensor: Any, p: float = 0.5, **_: Any) -> Any:
        """Every other kind of dropout comes down to this."""
        return tensor.apply_jax_(lambda like: self._mask(p, like).astype(like.dtype))

    @contextlib.contextmanager
    def following(self, module: nn.Module) -> Iterator[None]:
        scopes: list[contextlib.AbstractContextManager[Any]] = []

        def enter(name: str, each: nn.Module, _: Any) -> None:
            self.modules.append((name, each))
            scopes.append(site_scope(name))
            scopes[-1].__enter__()

        def leave(*_: Any) -> None:
            self.modules.pop()
            scopes.pop().__exit__(None, None, None)

        for name, each in module.named_modules():
            each.register_forward_pre_hook(partial(enter, name), prepend=True)
            each.register_forward_hook(leave, always_call=True)
        fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with self, torch.no_grad(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Explicitly requested dtype .*int64")
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)


class _WithoutDropout(torch.overrides.TorchFunctionMode):
    """Evaluation mode does not stop a model that calls a dropout function with its defaults."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        return function(*args, **kwargs or {})


def _random_states() -> Any:
    return torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())


def _twin(module: nn.Module) -> nn.Module:
    """A copy that shares the tensors, so that its modes and hooks are its own."""
    tensors = [*module.parameters(), *module.buffers()]
    for each in module.modules():
        tensors += [value for value in vars(each).values() if isinstance(value, torch.Tensor)]
    return copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})


def _call(module: nn.Module, tensors: Any, inputs: tuple[Any, ...], options: Any) -> Any:
    if isinstance(inputs[-1], Mapping):
        inputs, options = inputs[:-1], {**inputs[-1], **options}
    return torch.func.functional_call(module, tensors, tuple(inputs), options)


class TorchModule(Adapter):
    def __init__(self, module: nn.Module, select: Any) -> None:
        self._module = _twin(module)
        self.predicts_next = type(module).__name__.endswith(("ForCausalLM", "LMHeadModel"))
        self._select: Any = select or (lambda output: getattr(output, "logits", output))

    def arrays(self) -> dict[str, Array]:
        named = [*self._module.named_parameters(), *self._module.named_buffers()]
        return {name: _as_array(tensor) for name, tensor in named}

    def apply(self, mode: Mode, variables: Any, inputs: Any, key: Array, options: Any) -> Any:
        module, environment = _twin(self._module), _Environment()
        if mode.forced:
            module.train()
        for each in module.modules():
            if getattr(each, "track_running_stats", False) or "SpectralNorm" in type(each).__name__:
                each.eval()
            elif isinstance(each, nn.modules.dropout._DropoutNd):
                each.p = each.p or NO_RATE
            elif isinstance(each, nn.MultiheadAttention):
                each.dropout = each.dropout or NO_RATE
        before = _random_states()
        with environment.override_property(prng=key), environment.following(module):
            tensors, inputs = environment.j2t_iso((variables, inputs))
            output = environment.t2j_iso(self._select(_call(module, tensors, inputs, options)))
        if _random_states() != before:
            raise ValueError(
                "cannot measure the model's randomness: it draws numbers on the host, as LayerDrop "
                "does, and those are not masks on its tensors"
            )
        return output

    def reference(self, variables: Any, inputs: Any, options: Any) -> Any:
        # In the types that JAX computes with, as NumPy's float64 would not meet float32 weights.
        inputs = jax.tree.map(jnp.asarray, inputs)
        with torch.no_grad(), _WithoutDropout():
            tensors, inputs = jax.tree.map(_as_tensor, (variables, inputs))
            return self._select(_call(_twin(self._module).eval(), tensors, inputs, options)).numpy()
