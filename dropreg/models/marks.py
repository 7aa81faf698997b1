"""What is put into a model's trace to name its sites, and how those names are read back."""

import re
from contextlib import AbstractContextManager
from typing import NoReturn

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import batching

_SITE = re.compile(r".*site<(.*?)>(.*)")
# The scopes of einsum, torchax and Equinox.
_LIBRARY = re.compile(r"->|::|^eqx\.")


def site_scope(name: str) -> AbstractContextManager[None]:
    """Names the masks that are drawn inside it. Scopes further in add to the name."""
    return jax.named_scope(f"site<{name}>")


UNSHARED = core.Primitive("dropreg_unshared")
UNSHARED.def_abstract_eval(lambda key: key)
batching.defvectorized(UNSHARED)


def unshared(key: Array) -> Array:
    """A key that is new each time that a scan comes by it. It can be traced, but not run."""
    return UNSHARED.bind(key)


SITE_MARK = core.Primitive("dropreg_site")
SITE_MARK.def_abstract_eval(lambda units, *, name: units)


def mark_site(name: str, units: Array) -> Array:
    """Makes these units a site, whose own keep is 1. The mark can be traced, but not run."""
    return SITE_MARK.bind(units, name=name)


def _place(scope: str) -> str:
    """The innermost module's path, and any scopes of the model's own inside it."""
    if not (named := _SITE.match(scope)):
        return scope
    inner = [
        part for part in re.sub(r"\w*\(|\)", "", named[2]).split("/") if not _LIBRARY.search(part)
    ]
    return "/".join(filter(None, [named[1], *inner]))


def site_name(scope: str) -> str:
    return _place(scope) or "dropout"


def refuse(scope: str, reason: str) -> NoReturn:
    place = _place(scope) or "the model's top level"
    raise ValueError(f"cannot measure the randomness at {place!r}: {reason}")
