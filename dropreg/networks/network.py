"""What all models share: named dense layers with Keras's defaults and dropout at a traced rate."""

import dataclasses
from collections.abc import Mapping
from functools import cache, partial
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dropreg.core.checks import check_count, check_name
from dropreg.core.devices import on_cpu
from dropreg.core.masks import grid_words, keep_threshold
from dropreg.core.objective import Objective

INPUT = "input"
OUTPUT = "output"
_BLOCK = 2048


class Layer(NamedTuple):
    name: str
    hidden: bool
    # The layer, or "input", whose dropped units are all that this one reads; else None.
    source: str | None

    @property
    def reads_input(self) -> bool:
        return self.source == INPUT


class Training(NamedTuple):
    """Turns on dropout and batch statistics.

    Attributes:
        key: The source of the masks.
        keep: By hidden layer's name, or "input", the probability that its units stay.
        mask: Which rows of the batch are real, (n,).
    """

    key: Array
    keep: Mapping[str, Array]
    mask: Array


class Outputs(NamedTuple):
    """The last layer's input and pre-activation, and a joint autoencoder's reconstruction."""

    features: Array
    logits: Array
    reconstruction: Array | None = None


@jax.custom_jvp
def _in_blocks(x: Array, kernel: Array) -> Array:
    """On a CPU, XLA takes a very long product of few rows three times as fast in parts."""
    count = len(kernel) // _BLOCK

    def add(index: Array, total: Array) -> Array:
        part = partial(jax.lax.dynamic_slice_in_dim, start_index=index * _BLOCK, slice_size=_BLOCK)
        return total + part(x, axis=1) @ part(kernel, axis=0)

    return jax.lax.fori_loop(0, count, add, x[:, count * _BLOCK :] @ kernel[count * _BLOCK :])


_in_blocks.defjvps(lambda dx, _, x, kernel: dx @ kernel, lambda dw, _, x, kernel: x @ dw)


def _dot(wiring: "Wiring", x: Array, kernel: Array, *_: object, **__: object) -> Array:
    if wiring.bfloat16:
        return (x.astype(jnp.bfloat16) @ kernel.astype(jnp.bfloat16)).astype(x.dtype)
    # Outside training, the routes must be able to recognise a plain product.
    long = wiring.training and len(kernel) > 16 * _BLOCK and on_cpu()
    return _in_blocks(x, kernel) if long else x @ kernel


@dataclasses.dataclass
class Wiring:
    """Builds a model's layers during one pass, and remembers them."""

    training: Training | None
    bfloat16: bool = False
    layers: list[Layer] = dataclasses.field(default_factory=list)
    dropped: dict[str, Array] = dataclasses.field(default_factory=dict)

    def dropout(self, name: str, x: Array) -> Array:
        self.dropped[name] = self.thin(name, x)
        return self.dropped[name]

    def thin(self, name: str, x: Array) -> Array:
        if self.training is None or name not in self.training.keep:
            return x
        keep = jnp.asarray(self.training.keep[name], x.dtype)
        # Numbered by position, so that a layer's masks do not depend on which others drop.
        words = grid_words(jax.random.fold_in(self.training.key, len(self.layers)), *x.shape)
        return x * jnp.where(words <= keep_threshold(keep, 1 - keep), 1 / keep, 0)

    def dense(self, name: str, x: Array, width: int, hidden: bool = False) -> Array:
        source = next((layer for layer, units in self.dropped.items() if units is x), None)
        self.layers.append(Layer(name, hidden, source))
        glorot = nn.initializers.glorot_uniform()
        layer = nn.Dense(
            width,
            kernel_init=glorot,
            param_dtype=x.dtype,
            dot_general=partial(_dot, self),
            name=name,
        )
        return layer(x)

    def hidden(
        self, name: str, x: Array, width: int, batch_norm: bool = False, skip: Array | None = None
    ) -> Array:
        """Dense, then batch norm, the skip connection, ReLU and dropout."""
        z = self.dense(name, x, width, hidden=True)
        if batch_norm:
            mask = self.training.mask if self.training else None
            z = nn.BatchNorm(
                use_running_average=mask is None,
                momentum=0.99,
                epsilon=1e-3,
                param_dtype=z.dtype,
                use_fast_variance=False,
                force_float32_reductions=False,
                name=f"{name}_norm",
            )(z, mask=None if mask is None else mask[:, None])
        return self.dropout(name, nn.relu(z if skip is None else z + skip))

    def stack(
        self, group: str, x: Array, widths: tuple[int, ...], batch_norm: bool = False
    ) -> Array:
        for index, width in enumerate(widths):
            x = self.hidden(f"{group}_{index}", x, width, batch_norm)
        return x

    def output(self, features: Array, width: int) -> Outputs:
        return Outputs(features, self.dense(OUTPUT, features, width))


class Network(nn.Module):
    """The base of every model. A subclass declares its fields and implements `wire`.

    `model.init(key, x)` and `model.apply(variables, x)`, which gives logits, work as in any Flax
    module.
    """

    # Whether the model rebuilds its input, and whether that is its only target.
    reconstructs: ClassVar[bool] = False
    unsupervised: ClassVar[bool] = False
    # Regularizer fields that belong to the model as published.
    default_regularizer: ClassVar[Mapping[str, object]] = {}

    def __post_init__(self) -> None:
        for field in ("hidden", "encoder"):
            if hasattr(self, field):
                widths = getattr(self, field)
                widths = widths if isinstance(widths, list | tuple) else [widths]
                object.__setattr__(self, field, tuple(check_count(field, w) for w in widths))
        for field in ("outputs", "width", "depth"):
            check_count(field, getattr(self, field, 1))
        check_name("loss", self.objective.loss, ("squared", "cross_entropy", "poisson"))
        super().__post_init__()

    @property
    def objective(self) -> Objective:
        """The activation and loss of the last layer."""
        activation, loss = (
            getattr(self, "output_activation", None),
            getattr(self, "loss", "cross_entropy"),
        )
        return Objective.of(activation, loss, getattr(self, "outputs", 1))

    def wire(self, wiring: Wiring, x: Array) -> Outputs:
        raise NotImplementedError

    @nn.compact
    def forward(self, x: Array, wiring: Wiring) -> Outputs:
        x = jnp.asarray(x)
        x = x if x.dtype == jnp.float64 else x.astype(jnp.float32)
        return self.wire(wiring, wiring.dropout(INPUT, x))

    def __call__(self, x: Array, training: Training | None = None) -> Array:
        return self.forward(x, Wiring(training)).logits


@cache
def layers_of(model: Network) -> tuple[Layer, ...]:
    wiring = Wiring(None)
    jax.eval_shape(
        lambda: model.init(jax.random.key(0), jnp.zeros((1, 1)), wiring, method="forward")
    )
    return tuple(wiring.layers)
