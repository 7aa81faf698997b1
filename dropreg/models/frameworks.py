"""The ways in for PyTorch, Keras and Equinox. Each framework is imported on first use."""

import importlib.util
from collections.abc import Callable
from typing import Any

from dropreg.core.activations import ActivationLike
from dropreg.core.losses import LossLike
from dropreg.core.objective import Objective
from dropreg.models.adapters import Forward, frozen
from dropreg.models.foreign import check_way_in
from dropreg.models.net import DropoutNet


def _net(
    adapter: Any,
    options: Any,
    activation: Any,
    loss: LossLike,
    loss_takes: str | None,
    may_mix: bool = True,
) -> DropoutNet:
    Objective.of(activation, loss, 2, loss_takes)  # checks the names
    forward = Forward(adapter, frozen(options), may_mix=may_mix)
    return DropoutNet(adapter.arrays(), forward, activation, loss, loss_takes)


def from_torch(
    module: Any,
    *,
    loss: LossLike,
    activation: ActivationLike | None = None,
    loss_takes: str | None = None,
    output: Callable[[Any], Any] | None = None,
    **options: Any,
) -> DropoutNet:
    """Makes a PyTorch module measurable, with dropout on and norms frozen. It is not changed.

    Inputs may be tensors, and a mapping gives keyword arguments. On the first batch, the logits are
    checked against PyTorch's own.

    Args:
        module: Its parts keep their modes. If nothing would drop, all its dropout is turned on.
        loss, activation, loss_takes: As for `from_flax`. A function of your own is written in JAX.
        output: Picks the logits; by default, the output's `.logits` or else the output itself.
        **options: Keyword arguments for the module.

    Returns:
        A `DropoutNet`, whose `variables` are a copy of the parameters and buffers, by name.
    """
    check_way_in(module, "from_torch")
    if importlib.util.find_spec("torchax") is None:
        raise ImportError('from_torch needs torchax; in a clone, run: pip install ".[torch]"')
    from dropreg.models.torch_models import TorchModule

    return _net(TorchModule(module, output), options, activation, loss, loss_takes)


def from_keras(
    model: Any,
    *,
    loss: LossLike,
    activation: ActivationLike | None = None,
    loss_takes: str | None = None,
    output: Callable[[Any], Any] | None = None,
    **options: Any,
) -> DropoutNet:
    """Makes a built Keras 3 model on JAX measurable. Arguments are those of `from_torch`.

    Under cross-entropy, a last layer's softmax or sigmoid becomes the `activation`.
    """
    check_way_in(model, "from_keras")
    from dropreg.models.keras_models import KerasModel

    adapter = KerasModel(model, output, loss == "cross_entropy" and activation is None)
    return _net(adapter, options, activation or adapter.activation, loss, loss_takes)


def from_equinox(
    model: Any,
    state: Any = None,
    *,
    loss: LossLike,
    activation: ActivationLike | None = None,
    loss_takes: str | None = None,
    output: Callable[[Any], Any] | None = None,
    **options: Any,
) -> DropoutNet:
    """Makes an Equinox module measurable. Other arguments are those of `from_torch`.

    It is called on one example as `model(x, key=key)`. With a `state`, it is called as
    `model(x, state, key=key)`, and returns its output and a state.
    """
    check_way_in(model, "from_equinox")
    from dropreg.models.equinox_models import EquinoxModel

    adapter = EquinoxModel(model, state, output)
    return _net(adapter, options, activation, loss, loss_takes, may_mix=False)
