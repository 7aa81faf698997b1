"""The arithmetic that verdicts are reached in."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from dropreg.core import numerics
from dropreg.core.devices import default_device

_PLATFORMS_WITH_FLOAT64 = "cpu", "gpu", "cuda", "rocm"


def float64_device() -> jax.Device:
    """The default device, or the CPU if that has no native float64, as a TPU has not."""
    device = default_device()
    if device.platform in _PLATFORMS_WITH_FLOAT64:
        return device
    return jax.local_devices(backend="cpu")[0]


@contextmanager
def in_float64(device: jax.Device) -> Iterator[None]:
    """Float64 with full matrix precision. Each thread must enter it for itself."""
    with jax.enable_x64(True), numerics.full_precision(), jax.default_device(device):
        yield
