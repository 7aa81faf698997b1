"""Targets and weights as people write them, and the one form in which routes take them."""

import dataclasses
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from dropreg.core.checks import as_real_array, check_finite, is_traced
from dropreg.core.objective import Objective

# The class index that leaves its position out, as in PyTorch.
IGNORED = -100


class NothingToMeasure(ValueError):
    pass


class Targets(NamedTuple):
    """
    Attributes:
        objective: With `loss_takes` settled.
        y: Values, (n, k, *positions), or class indices, (n, 1, *positions).
        weights: (n, *positions), such that the result is the mean over examples of the weighted
            sum over positions. They are NaN if a traced target or weight is not valid.
    """

    objective: Objective
    y: Array | np.ndarray
    weights: Array | np.ndarray


def weigh(terms: Array, weights: Array) -> Array:
    """(n, terms, *positions, ...) times the weights. What has none may have overflowed."""
    weights = weights.reshape(len(terms), 1, *weights.shape[1:])
    weights = weights.reshape(weights.shape + (1,) * (terms.ndim - weights.ndim))
    return jnp.where((weights != 0) | jnp.isfinite(terms), terms, 0) * weights


def weighted_total(terms: Array, weights: Array) -> Array:
    """From (n, terms, *positions, ...) to (n, ...)."""
    return weigh(terms.sum(1, keepdims=True), weights).sum(range(1, weights.ndim + 1))


def _runs_on(objective: Objective, outputs: int, dtype: DTypeLike, y: jax.ShapeDtypeStruct) -> bool:
    assert callable(objective.loss)
    try:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            jax.eval_shape(objective.loss, jax.ShapeDtypeStruct((outputs,), dtype), y)
    except (TypeError, ValueError, IndexError, AssertionError):
        return False
    return True


def _settle_loss(objective: Objective, outputs: int, dtype: DTypeLike) -> Objective:
    """A loss for one form of label often runs on the other, so only a failure to run can tell."""
    index, listed, one_hot = (
        _runs_on(objective, outputs, dtype, jax.ShapeDtypeStruct(*form))
        for form in (((), np.int32), ((1,), np.int32), ((outputs,), dtype))
    )
    if not one_hot:
        return dataclasses.replace(objective, loss_takes="indices")
    # A single output's class is 0 or 1 in either form.
    if outputs > 1 and (index or listed):
        raise ValueError(
            "y holds class indices, and your loss runs both on an index and on a one-hot row; say "
            "which it is written for with loss_takes='indices' or loss_takes='one_hot'"
        )
    return objective


def _rule(
    objective: Objective, y: Array | np.ndarray, outputs: int, indices: bool
) -> tuple[bool | Array, str]:
    """Whether every target is valid, and the rule in words."""
    if indices:
        top = max(outputs, 2) - 1
        return ((y >= 0) & (y <= top) & (y % 1 == 0)).all(), (
            f"holds class indices, which must be whole numbers from 0 to {top}; other targets "
            f"need a last axis of {outputs}"
        )
    if objective.loss == "poisson":
        return (y >= 0).all(), "must not be negative under the Poisson loss"
    if objective.loss != "cross_entropy":
        return True, ""
    probabilities = ((y >= 0) & (y <= 1)).all()
    if objective.activation == "softmax":
        return probabilities & (abs(y.sum(-1) - 1) < 1e-2).all(), (
            "must hold probabilities that sum to 1 in each row"
        )
    return probabilities, "must lie in [0, 1] under cross-entropy"


def _shares(
    xp: ModuleType, weights: ArrayLike | None, counted: Array | np.ndarray
) -> Array | np.ndarray:
    """Weights in the form of `Targets`, given which positions are counted, as 0 or 1."""
    rows = len(counted)
    weights = np.ones(rows) if weights is None else as_real_array("weights", weights)
    if weights.shape not in ((rows,), counted.shape):
        by_position = f", or {counted.shape} for each position" * (counted.ndim > 1)
        raise ValueError(f"weights has shape {weights.shape} but must be ({rows},){by_position}")
    check_finite("weights", weights)
    if not is_traced(weights) and (np.asarray(weights) < 0).any():
        raise ValueError("weights must not be negative")
    weights = xp.asarray(weights).astype(counted.dtype)
    shares = (weights.T[(None,) * (counted.ndim - weights.ndim)] * counted.T).T
    # An example with no position left is not one of those that are averaged.
    total = (shares if weights.ndim > 1 else shares.reshape(rows, -1).max(1)).sum()
    if xp is np and not total:
        raise NothingToMeasure(
            f"nothing is left to measure: every weight is 0 or its class {IGNORED}"
        )
    return xp.where((weights >= 0).all(), shares * (rows / total), np.nan)


def check_targets(
    objective: Objective,
    y: ArrayLike,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    weights: ArrayLike | None = None,
    argument: str = "y",
    may_ignore: bool = True,
) -> Targets:
    """For outputs of this `shape`, (n, *positions, k). Only traced arguments are given to JAX."""
    y, outputs = as_real_array(argument, y), shape[-1]
    whole, own = not jnp.issubdtype(y.dtype, jnp.floating), callable(objective.loss)
    column = outputs == 1 and y.shape == shape
    y = y[..., 0] if whole and column else y
    flat = y.shape == shape[:-1]
    if flat and own and not objective.loss_takes and (whole or objective.classifies):
        objective = _settle_loss(objective, outputs, dtype)
    labelled = objective.classifies or objective.loss_takes is not None
    takes_flat = labelled or outputs == 1 or (whole and objective.activation != "exp")
    if y.shape != shape and not (flat and takes_flat):
        raise ValueError(
            f"{argument} has shape {y.shape} but must be {shape}, or {shape[:-1]} for class indices"
        )
    if objective.loss_takes == "indices" and not flat:
        raise ValueError(f"the loss takes class indices, so {argument} must be {shape[:-1]}")
    check_finite(argument, y)
    xp: ModuleType = jnp if any(map(is_traced, jax.tree.leaves((y, weights)))) else np
    concrete = not is_traced(y)
    y = (np.asarray(y) if concrete else y).astype(dtype)

    classes = flat and (labelled or outputs > 1)
    ignored = (y == IGNORED) if classes and may_ignore else np.zeros(shape[:-1], bool)
    if classes:
        y = (np if concrete else jnp).where(ignored, 0, y)
    # A single output's target may be any value that its loss takes, unless it can only be a class.
    indices = flat and (outputs > 1 or objective.loss_takes == "indices")
    binary = classes and not (column or own) and (whole or not may_ignore)
    valid, rule = _rule(objective, y, outputs, indices or binary)
    if flat and whole and own and not classes:
        valid = (y != IGNORED).all()
        rule = f"holds {IGNORED}; pass loss_takes='indices' to leave that out, or floats to keep it"
    if concrete and not valid:
        raise ValueError(f"{argument} {rule}")

    if flat:
        y = y[:, None].astype(np.int32 if indices else dtype)
    else:
        y = (np if concrete else jnp).moveaxis(y, -1, 1)
        if (objective.activation, objective.loss) == ("softmax", "cross_entropy"):
            y = y / y.sum(1, keepdims=True)
    shares = _shares(xp, weights, xp.asarray(~ignored).astype(float if xp is np else dtype))
    valid &= concrete or jnp.isfinite(y).all()
    return Targets(objective, y, xp.where(valid, shares, np.nan).astype(dtype))
