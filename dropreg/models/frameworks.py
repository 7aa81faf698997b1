"""The ways in for PyTorch, Keras and Equinox. Each framework is imported on first use."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from jax import Array

from dropreg.core.activations import ActivationLike
from dropreg.core.aliases import PyTree
from dropreg.core.losses import LossLike
from dropreg.core.objective import Objective
from dropreg.models.adapters import Forward, frozen
from dropreg.models.foreign import Adapter, check_way_in
from dropreg.models.net import DropoutNet

if TYPE_CHECKING:
    import equinox as eqx
    import keras
    import torch


def _net(
    adapter: Adapter,
    options: Mapping[str, object],
    activation: ActivationLike | None,
    loss: LossLike,
    loss_takes: str | None,
    may_mix: bool = True,
) -> DropoutNet:
    Objective.of(activation, loss, 2, loss_takes)  # checks the names
    forward = Forward(adapter, frozen(options), may_mix=may_mix)
    return DropoutNet(adapter.arrays(), forward, activation, loss, loss_takes)


def from_torch(
    module: "torch.nn.Module",
    *,
    loss: LossLike,
    activation: ActivationLike | None = None,
    loss_takes: str | None = None,
    output: "Callable[[PyTree], torch.Tensor] | None" = None,
    **options: object,
) -> DropoutNet:
    """Makes a PyTorch module measurable, with dropout on and norms frozen. It is not changed.

    Inputs may be tensors, and a mapping gives keyword arguments. On the first batch, the logits are
    checked against PyTorch's own.

    Args:
        module: Its parts keep their modes. If nothing would drop, all its dropout is turned on.
        loss, activation, loss_takes: As for `from_flax`. A function of your own is written in JAX.
        output: Picks the logits; by default, the output's ``.logits`` or else the output itself.
        **options: Keyword arguments for the module.

    Returns:
        A `DropoutNet`, whose `variables` are a copy of the parameters and buffers, by name.

    Example:
        >>> import torch
        >>> from dropreg import from_torch
        >>> layers = torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 3)
        >>> net = from_torch(torch.nn.Sequential(*layers), loss="cross_entropy")
        >>> net.sites(torch.ones(5, 4))
        {'1': DropoutSite(keep=0.8, shape=(8,))}
    """
    check_way_in(module, "from_torch")
    if importlib.util.find_spec("torchax") is None:
        raise ImportError('from_torch needs torchax; in a clone, run: pip install ".[torch]"')
    from dropreg.models.torch_models import TorchModule

    return _net(TorchModule(module, output), options, activation, loss, loss_takes)


def from_keras(
    model: "keras.Layer",
    *,
    loss: LossLike,
    activation: ActivationLike | None = None,
    loss_takes: str | None = None,
    output: Callable[[PyTree], Array] | None = None,
    **options: object,
) -> DropoutNet:
    """Makes a Keras 3 model measurable, with dropout on and norms frozen. It is not changed.

    Under cross-entropy, a last layer's softmax or sigmoid becomes the `activation`.

    Args:
        model: A built model on the JAX backend. Set ``KERAS_BACKEND=jax`` in the environment
            before Keras is imported.
        loss, activation, loss_takes, output: As for `from_flax`.
        **options: Keyword arguments for the model.

    Returns:
        A `DropoutNet`, whose `variables` are a list in the order of the model's own, without its
        random seeds.

    Example:
        >>> import os
        >>> os.environ["KERAS_BACKEND"] = "jax"
        >>> import keras, numpy as np
        >>> from dropreg import from_keras
        >>> layers = keras.layers.Dropout(0.2, name="drop"), keras.layers.Dense(3, "softmax")
        >>> model = keras.Sequential([keras.Input((4,)), *layers])
        >>> from_keras(model, loss="cross_entropy").sites(np.ones((5, 4), "float32"))
        {'drop': DropoutSite(keep=0.8, shape=(4,))}
    """
    check_way_in(model, "from_keras")
    from dropreg.models.keras_models import KerasModel

    adapter = KerasModel(model, output, loss == "cross_entropy" and activation is None)
    return _net(adapter, options, activation or adapter.activation, loss, loss_takes)


def from_equinox(
    model: "eqx.Module",
    state: "eqx.nn.State | None" = None,
    *,
    loss: LossLike,
    activation: ActivationLike | None = None,
    loss_takes: str | None = None,
    output: Callable[[PyTree], Array] | None = None,
    **options: object,
) -> DropoutNet:
    """Makes an Equinox module measurable, with dropout on and norms frozen. It is not changed.

    Args:
        model: It is called on one example, as ``model(x, key=key)``.
        state: With this, it is called as ``model(x, state, key=key)``, and returns its output and a
            state.
        loss, activation, loss_takes, output: As for `from_flax`.
        **options: Keyword arguments for the model.

    Returns:
        A `DropoutNet`, whose `variables` hold the module's arrays.

    Example:
        >>> import equinox as eqx, jax
        >>> from dropreg import from_equinox
        >>> layers = [eqx.nn.Dropout(0.2), eqx.nn.Linear(4, 3, key=jax.random.key(0))]
        >>> net = from_equinox(eqx.nn.Sequential(layers), loss="cross_entropy")
        >>> net.sites(jax.numpy.ones((5, 4)))
        {'layers.0': DropoutSite(keep=0.8, shape=(4,))}
    """
    check_way_in(model, "from_equinox")
    from dropreg.models.equinox_models import EquinoxModel

    adapter = EquinoxModel(model, state, output)
    return _net(adapter, options, activation, loss, loss_takes, may_mix=False)
