"""Arrays in a pytree by their paths, so that trees match whatever their containers are."""

from collections.abc import Container

import jax
import numpy as np
from jax import Array
from jax.tree_util import KeyPath

from dropreg.core.aliases import PyTree


def name_of(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: PyTree, known: Container[str] | None = None) -> dict[str, Array | np.ndarray]:
    """With `known`, only arrays and leaves of those names, not an Equinox module's functions."""
    leaves = {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    return {
        name: leaf
        for name, leaf in leaves.items()
        if known is None or name in known or hasattr(leaf, "shape")
    }
