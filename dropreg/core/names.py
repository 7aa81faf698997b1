"""Arrays in a pytree by their paths, so that trees match whatever their containers are."""

from collections.abc import Container
from typing import Any

import jax


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: Any, known: Container[str] | None = None) -> dict[str, Any]:
    """With `known`, only arrays and leaves of those names, not an Equinox module's functions."""
    leaves = {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    return {
        name: leaf
        for name, leaf in leaves.items()
        if known is None or name in known or hasattr(leaf, "shape")
    }
