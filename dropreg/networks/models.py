"""The models of Soumare et al. (2021) and Gupta et al. (2022)."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from dropreg.networks.network import Network, Outputs, Wiring

# Gupta et al. do not state their strengths.
_STRENGTH = 1e-4


class MLP(Network):
    """ReLU layers hidden_0, hidden_1, ... and a layer named output.

    Attributes:
        hidden: The hidden layers' widths.
        outputs: 1 for two classes, else the number of classes or of regression targets.
        batch_norm: Normalise before each ReLU.
        loss: "cross_entropy", "squared" or "poisson".
        output_activation: By default sigmoid or softmax, identity, or exp, as the loss suggests.
    """

    hidden: tuple[int, ...]
    outputs: int
    batch_norm: bool = False
    loss: str = "cross_entropy"
    output_activation: str | None = None

    def wire(self, wiring: Wiring, x: Array) -> Outputs:
        return wiring.output(wiring.stack("hidden", x, self.hidden, self.batch_norm), self.outputs)


class _Regression(Network):
    outputs: int = 1

    def wire(self, wiring: Wiring, x: Array) -> Outputs:
        return wiring.output(x, self.outputs)


class LinearRegression(_Regression):
    """One layer under squared loss."""

    loss: ClassVar[str] = "squared"


class LogisticRegression(_Regression):
    """One sigmoid layer under cross-entropy. Several outputs are independent labels."""

    output_activation: ClassVar[str] = "sigmoid"


class SoftmaxRegression(_Regression):
    """One softmax layer under cross-entropy, with an output for each class."""

    output_activation: ClassVar[str] = "softmax"


def _decode(wiring: Wiring, code: Array, encoder: tuple[int, ...], inputs: int) -> Outputs:
    features = wiring.stack("decoder", code, encoder[-2::-1])
    return Outputs(features, wiring.dense("reconstruction", features, inputs))


class Autoencoder(Network):
    """An encoder with an MLP's layer names, and its mirror image, under mean squared error.

    Its layers are hidden_0, ..., decoder_0, ... and reconstruction. Fit it without targets,
    then pass it as `init` to reuse the encoder in a classifier.
    """

    hidden: tuple[int, ...]

    loss: ClassVar[str] = "squared"
    reconstructs: ClassVar[bool] = True
    unsupervised: ClassVar[bool] = True

    def wire(self, wiring: Wiring, x: Array) -> Outputs:
        return _decode(wiring, wiring.stack("hidden", x, self.hidden), self.hidden, x.shape[-1])


class JointAutoencoder(Network):
    """A classifier and a decoder on one encoder; `Regularizer.gamma` weighs the reconstruction.

    The encoder's layers are hidden_0, ..., and the classifier's own are classifier_0, ...
    """

    encoder: tuple[int, ...]
    outputs: int
    hidden: tuple[int, ...] = ()
    loss: str = "cross_entropy"

    reconstructs: ClassVar[bool] = True
    default_regularizer: ClassVar[Mapping[str, object]] = {"gamma": 1.0}

    def wire(self, wiring: Wiring, x: Array) -> Outputs:
        code = wiring.stack("hidden", x, self.encoder)
        result = wiring.output(wiring.stack("classifier", code, self.hidden), self.outputs)
        return result._replace(
            reconstruction=_decode(wiring, code, self.encoder, x.shape[-1]).logits
        )


class BasicNetwork(Network):
    """Gupta et al.'s starting point: `depth` ReLU layers of one width, and no regulariser."""

    width: int = 512
    depth: int = 4
    outputs: int = 1
    # Checkpoints know a model by its repr, which in format version 1 had no loss.
    loss: str = dataclasses.field(default="cross_entropy", repr=False)

    batch_norm: ClassVar[bool] = False

    def branch(self, wiring: Wiring, group: str, x: Array) -> Array:
        return wiring.stack(group, x, (self.width,) * self.depth, self.batch_norm)

    def wire(self, wiring: Wiring, x: Array) -> Outputs:
        return wiring.output(self.branch(wiring, "hidden", x), self.outputs)


class L1Network(BasicNetwork):
    """The basic network with batch norm, and L1 of 1e-4 on its hidden layers."""

    batch_norm: ClassVar[bool] = True
    default_regularizer: ClassVar[Mapping[str, object]] = {"l1": {"hidden": _STRENGTH}}


class L2Network(BasicNetwork):
    """The basic network with batch norm, and L2 of 1e-4 on its hidden layers."""

    batch_norm: ClassVar[bool] = True
    default_regularizer: ClassVar[Mapping[str, object]] = {"l2": {"hidden": _STRENGTH}}


class Concat(BasicNetwork):
    """The L1 network (left_0, ...) beside the L2 network (right_0, ...), under one output."""

    batch_norm: ClassVar[bool] = True
    default_regularizer: ClassVar[Mapping[str, object]] = {
        "l1": {"left": _STRENGTH},
        "l2": {"right": _STRENGTH},
    }

    def branches(self, wiring: Wiring, x: Array) -> Array:
        return jnp.concatenate([self.branch(wiring, side, x) for side in ("left", "right")], -1)

    def wire(self, wiring: Wiring, x: Array) -> Outputs:
        return wiring.output(self.branches(wiring, x), self.outputs)


class ResidualConcat(Concat):
    """`Concat` with a skip in place of batch norm, and a layer of 128 units named merge.

    In each branch, the first layer's output is added before the last layer's ReLU.
    """

    batch_norm: ClassVar[bool] = False

    def branch(self, wiring: Wiring, group: str, x: Array) -> Array:
        x = first = wiring.hidden(f"{group}_0", x, self.width)
        for index in range(1, self.depth):
            skip = first if index == self.depth - 1 else None
            x = wiring.hidden(f"{group}_{index}", x, self.width, skip=skip)
        return x

    def wire(self, wiring: Wiring, x: Array) -> Outputs:
        return wiring.output(wiring.hidden("merge", self.branches(wiring, x), 128), self.outputs)


MODELS: dict[str, type[Network]] = {
    model.__name__: model
    for model in (
        MLP,
        LinearRegression,
        LogisticRegression,
        SoftmaxRegression,
        Autoencoder,
        JointAutoencoder,
        BasicNetwork,
        L1Network,
        L2Network,
        Concat,
        ResidualConcat,
    )
}
