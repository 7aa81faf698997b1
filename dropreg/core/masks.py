"""The random words behind masks, from few random bits.

Generating random bits costs far more than using them. So the words behind the masks of run i are
u[i, j, s] = (bank[j, s] XOR shift[i, j]) · odd constant, with `bank` and `shift` uniform. Each mask
has exactly the right law, and any two masks are independent, which is all that a mean and its
variance depend on. Given the bank, whole runs are independent and unbiased, so their average is
asymptotically normal. The multiplication only spreads the dependence among triples thinly.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_ODD_MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35], np.uint32)
_LARGEST_WORD = np.uint32(2**32 - 1)


def as_threefry(key: Array) -> Array:
    """A key that gives the same bits under `vmap` as alone, which `rbg` keys do not."""
    words = jax.random.key_data(key)
    key = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
    for word in words[2:]:
        key = jax.random.fold_in(key, word)
    return key


def random_words(key: Array, shape: tuple[int, ...]) -> Array:
    return jax.random.bits(key, shape, jnp.uint32)


def mix_words(bank: Array, shift: Array) -> Array:
    return (bank ^ shift) * _ODD_MULTIPLIERS[0]


def _hash(words: Array) -> Array:
    """The finaliser of MurmurHash3: a bijection in which every bit depends on every other."""
    words = (words ^ (words >> 16)) * _ODD_MULTIPLIERS[1]
    words = (words ^ (words >> 13)) * _ODD_MULTIPLIERS[2]
    return words ^ (words >> 16)


def grid_words(key: Array, rows: int, units: int) -> Array:
    """(rows, units) words from rows + units random ones.

    One word serves a whole row, so without a hash two rows could get nearly the same mask.
    """
    words = random_words(key, (rows + units,))
    return _hash(words[None, rows:] ^ words[:rows, None])


def keep_threshold(keep: Array, drop: Array) -> Array:
    """The largest word that keeps a unit, to float32 precision: the same with and without x64."""
    rarer = jax.lax.stop_gradient(jnp.minimum(keep, drop)).astype(jnp.float32)
    words = jnp.round(rarer * 2.0**32).astype(jnp.uint32)
    return jnp.where(keep < drop, jnp.maximum(words, 1) - 1, _LARGEST_WORD - words)
