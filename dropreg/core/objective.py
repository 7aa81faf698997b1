"""What is made of a model's logits: an activation, and a loss against targets."""

import dataclasses
from functools import cached_property

import jax
import jax.numpy as jnp
from jax import Array

from dropreg.core.activations import Activation, ActivationLike, get_activation
from dropreg.core.checks import check_name
from dropreg.core.losses import Loss, LossLike, get_loss


@dataclasses.dataclass(frozen=True)
class Objective:
    """Logits are (examples, outputs, ...). Targets are alike, or integers (examples, 1, ...).

    `loss_takes` says in which form a loss of the user's takes a class: "indices" or "one_hot".
    """

    activation: ActivationLike
    loss: LossLike
    loss_takes: str | None = None

    def __post_init__(self) -> None:
        get_loss(self.activation, self.loss)
        if self.loss_takes is not None:
            check_name("loss_takes", self.loss_takes, ("indices", "one_hot"))
            if not callable(self.loss):
                raise ValueError("loss_takes describes a loss function of your own")

    @staticmethod
    def of(
        activation: ActivationLike | None,
        loss: LossLike,
        outputs: int,
        loss_takes: str | None = None,
    ) -> "Objective":
        """For so many outputs, and by default with the activation that the loss suggests."""
        if activation is None and loss == "cross_entropy":
            activation = "sigmoid" if outputs == 1 else "softmax"
        if activation == "softmax" and outputs == 1:
            raise ValueError("activation='softmax' is constant on one output; use 'sigmoid'")
        return Objective(
            activation or ("exp" if loss == "poisson" else "identity"), loss, loss_takes
        )

    @cached_property
    def phi(self) -> Activation:
        return get_activation(self.activation)

    @cached_property
    def _terms(self) -> Loss:
        if callable(loss := self.loss) and self.loss_takes == "indices":
            return get_loss(self.activation, lambda output, y: loss(output, y[0]))
        return get_loss(self.activation, self.loss)

    @property
    def separable(self) -> bool:
        """Whether the loss has a term for each output, which depends on that output alone."""
        return self._terms.separable

    @property
    def built_in(self) -> bool:
        return not callable(self.activation) and not callable(self.loss)

    @property
    def classifies(self) -> bool:
        """Whether the outputs are probabilities."""
        return self.activation in ("sigmoid", "softmax")

    def dense(self, y: Array, z: Array) -> Array:
        """Targets in the form that the loss takes, with as many axes as the logits `z`."""
        y = y.reshape(y.shape + (1,) * (z.ndim - y.ndim))
        if jnp.issubdtype(y.dtype, jnp.floating) or self.loss_takes == "indices":
            return y
        return jax.nn.one_hot(y[:, 0], z.shape[1], dtype=z.dtype, axis=1)

    def value(self, z: Array, y: Array) -> Array:
        """f(z), as terms to be summed over the second axis."""
        return self._terms.value(z, self.dense(y, z))

    def remainder(self, mean: Array, noise: Array, y: Array) -> Array:
        """f(μ + Δ) − f(μ) − f′(μ)Δ likewise, without the rounding error of subtracting."""
        return self._terms.remainder(mean, noise, self.dense(y, noise))
