"""Argument checks. Shapes are always checked; values only when they are not traced."""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def check_name(argument: str, name: object, known: Iterable[str]) -> None:
    known = list(known)
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"unknown {argument} {name!r}; choose from {', '.join(known)}")


def check_count(argument: str, value: object, minimum: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(
            f"{argument} must be a Python integer of at least {minimum}, got {value!r}"
        )
    return int(value)


def would_wrap(array: object) -> bool:
    """Whether these are 64-bit integers that JAX, without x64, would cut to other numbers."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu" or not array.size:
        return False
    on_device = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    if on_device.dtype == array.dtype:
        return False
    return bool(array.min() < on_device.min or array.max() > on_device.max)


def as_real_array(argument: str, value: object) -> Array | np.ndarray:
    """Like `as_array`, for numbers that are quantities: those that would wrap become floats."""
    array = as_array(argument, value)
    return array.astype(np.float64) if would_wrap(array) else array


def as_array(argument: str, value: Any) -> Array | np.ndarray:
    """A NumPy or JAX array of real numbers, which stays on the device where it is."""
    if isinstance(value, list | tuple) and any(map(is_traced, jax.tree.leaves(value))):
        value = jnp.asarray(value)
    if hasattr(value, "requires_grad"):  # a PyTorch tensor
        value = value.detach().cpu()
    first = next(iter(value), None) if isinstance(value, list) else None
    in_pairs = isinstance(first, tuple) and len({len(getattr(p, "shape", ())) for p in first}) > 1
    if isinstance(value, Iterator) or in_pairs:
        raise TypeError(f"{argument} must be an array; batches go without y, where y is optional")
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{argument} must hold real numbers, got dtype {array.dtype}")
    return array


def check_inputs(x: object, width: int | None = None, argument: str = "x") -> Array | np.ndarray:
    x = as_real_array(argument, x)
    if x.ndim != 2 or x.shape[1] == 0 or width not in (None, x.shape[1]):
        raise ValueError(f"{argument} must have shape (rows, {width or 'inputs'}), got {x.shape}")
    if x.shape[0] == 0:
        raise ValueError(f"{argument} has no rows")
    return x


def check_finite(argument: str, value: Array | np.ndarray, advice: str = "") -> None:
    if is_traced(value) or not jnp.issubdtype(value.dtype, jnp.floating):
        return
    value = np.asarray(value)
    # The extremes show any NaN or infinity without a copy of the data.
    if not np.isfinite([float(value.min()), float(value.max())]).all():
        index = np.argwhere(~np.isfinite(value))[0].tolist()
        raise ValueError(f"{argument} holds NaN or infinity, first at index {index}{advice}")


def valid_keep(keep: Array | np.ndarray) -> Array | np.ndarray:
    return (keep > 0) & (keep <= 1)


def check_keep(keep: npt.ArrayLike, argument: str = "keep") -> Array | np.ndarray:
    keep = as_real_array(argument, keep)
    if is_traced(keep):
        return keep
    keep = np.asarray(keep, np.float64)
    if not valid_keep(keep).all():
        raise ValueError(
            f"{argument} is the probability that a unit stays and must lie in (0, 1], "
            f"got {keep[~valid_keep(keep)].flat[0]}"
        )
    return keep


def poison[Result](result: Result, valid: jax.Array) -> Result:
    """The result, made NaN unless `valid`."""

    def spoil(leaf: jax.Array) -> jax.Array:
        if leaf.dtype == bool:
            return leaf & valid
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        # A product, not a `where`, so that gradients are NaN too.
        return leaf * jnp.where(valid, 1, jnp.nan).astype(leaf.dtype)

    return jax.tree.map(spoil, result)


def is_key(typed: Array | jax.ShapeDtypeStruct | jax.core.ShapedArray) -> bool:
    return bool(jnp.issubdtype(typed.dtype, jax.dtypes.prng_key))


def check_key(key: jax.Array) -> jax.Array:
    if getattr(key, "dtype", None) == np.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not isinstance(key, jax.Array) or not is_key(key):
        raise TypeError(f"key must come from jax.random.key(seed), got {type(key).__name__}")
    if key.shape:
        raise ValueError(f"key must be a single key, got an array of shape {key.shape}")
    return key
