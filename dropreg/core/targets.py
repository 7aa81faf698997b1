"""What counts as a target for each loss, and its (n, k) form."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dropreg.core.activations import ActivationLike
from dropreg.core.checks import as_real_array, check_finite, is_traced
from dropreg.core.losses import LossLike


def target_rule(
    y: Any, outputs: int, activation: ActivationLike, loss: LossLike
) -> tuple[Any, str]:
    """Whether every target is valid, and the rule in words. Takes NumPy or traced arrays."""
    if y.ndim == 1:
        top = max(outputs, 2) - 1
        valid = (y >= 0) & (y <= top) & (y % 1 == 0)
        return valid.all(), (
            f"of shape (n,) holds class indices, which must be whole numbers from 0 to {top}; "
            f"other targets need shape (n, {outputs})"
        )
    if loss == "poisson":
        return (y >= 0).all(), "must not be negative under the Poisson loss"
    if loss != "cross_entropy":
        return True, ""
    probabilities = ((y >= 0) & (y <= 1)).all()
    if activation == "softmax":
        return probabilities & (abs(y.sum(1) - 1) < 1e-2).all(), (
            "must hold probabilities that sum to 1 in each row"
        )
    return probabilities, "must lie in [0, 1] under cross-entropy"


def check_targets(
    y: Any, rows: int, outputs: int, activation: ActivationLike, loss: LossLike, argument: str = "y"
) -> Any:
    y = as_real_array(argument, y)
    takes_indices = activation in ("sigmoid", "softmax") or (
        activation != "exp" and not jnp.issubdtype(y.dtype, jnp.floating)
    )
    if y.shape != (rows, outputs) and not (y.shape == (rows,) and takes_indices):
        column = y.shape == (rows,) and outputs == 1
        hint = f"; pass {argument}[:, None]" if column else f", or ({rows},) for class indices"
        raise ValueError(f"{argument} has shape {y.shape} but must be ({rows}, {outputs}){hint}")
    if not is_traced(y):
        check_finite(argument, y)
        valid, rule = target_rule(np.asarray(y, np.float64), outputs, activation, loss)
        if not valid:
            raise ValueError(f"{argument} {rule}")
    return y


def dense_targets(y: Array, outputs: int, activation: ActivationLike, loss: LossLike) -> Array:
    """Floating-point targets as an (n, k) array, all NaN if any of them is invalid."""
    valid, _ = target_rule(y, outputs, activation, loss)
    if y.ndim == 1:
        y = y[:, None] if outputs == 1 else jax.nn.one_hot(y.astype(int), outputs, dtype=y.dtype)
    elif (activation, loss) == ("softmax", "cross_entropy"):
        y = y / y.sum(1, keepdims=True)
    return jnp.where(valid, y, jnp.nan)
