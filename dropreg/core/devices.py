"""Sizes that suit the device, and spreading work over a mesh by JAX's own sharding.

Sharding only says where parts of an array live, so results equal one device's up to rounding.
"""

from collections.abc import Callable

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from dropreg.core.checks import is_traced

# Entries in a loop's largest array: few enough for a CPU's cache, enough to fill an accelerator.
_CPU_ENTRIES, _ACCELERATOR_ENTRIES = 2**19, 2**25
_AXIS = "devices"


def default_device() -> jax.Device:
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def for_thread[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    """With this thread's precision and device, which another thread would not inherit."""
    x64, device = jax.config.read("jax_enable_x64"), default_device()

    def call(*arguments: P.args, **options: P.kwargs) -> Result:
        with jax.enable_x64(x64), jax.default_device(device):
            return function(*arguments, **options)

    return call


def on_cpu() -> bool:
    return default_device().platform == "cpu"


def block_entries() -> int:
    return _CPU_ENTRIES if on_cpu() else _ACCELERATOR_ENTRIES


def device_memory() -> int | None:
    """In bytes; None for a CPU."""
    return (default_device().memory_stats() or {}).get("bytes_limit")


def check_mesh(mesh: Mesh | None) -> Mesh | None:
    """The same devices along one axis, over which the compiler may place arrays."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh; got {mesh!r}")
    if not jax.sharding.get_abstract_mesh().empty:
        raise ValueError("mesh= places the work itself, so make this call outside jax.set_mesh")
    return Mesh(mesh.devices.ravel(), (_AXIS,), axis_types=(AxisType.Auto,))


def spread[Tree](tree: Tree, mesh: Mesh | None) -> Tree:
    """Inside `jit`, splits each array's first axis over the devices, evenly or not."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec(_AXIS)))


def replicate[Tree](tree: Tree, mesh: Mesh | None) -> Tree:
    """Puts a whole copy of each array on every device, where every process can read it."""
    if mesh is None:
        return tree
    everywhere = NamedSharding(mesh, PartitionSpec())
    if any(map(is_traced, jax.tree.leaves(tree))):
        return jax.lax.with_sharding_constraint(tree, everywhere)
    return jax.jit(_same, out_shardings=everywhere)(tree)


def _same[Tree](tree: Tree) -> Tree:
    return tree
