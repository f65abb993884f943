"""The one table of what differs between a CPU, a GPU and a TPU, and which row of it applies."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax

Result = TypeVar("Result")


class Platform(NamedTuple):
    """How to shape the work for one kind of device."""

    chunk: int
    """How many numbers to work on at once: a cache's worth on a CPU, far more elsewhere."""
    transfer: int
    """How many bytes to send from the host at once."""
    on_host: bool
    """Whether the device's memory is the host's, so that reading an array costs nothing."""
    parallel: bool
    """Whether a serial step costs a launch, so that trees beat loops despite their extra work."""
    fused_columns: int
    """Up to this many columns, one kernel centres the rows and sums their products."""
    unrolled_columns: int
    """Up to this many columns, small algebra is written out entry by entry, for a thread's registers."""
    eliminated_columns: int
    """Up to this many, one elimination runs on all data sets at once. Beyond, a library's does."""
    has_float64: bool


PLATFORMS = {
    "cpu": Platform(2**20, 2**24, True, False, 0, 0, 40, True),
    "gpu": Platform(2**26, 2**28, False, True, 64, 10, 0, True),
    "tpu": Platform(2**26, 2**28, False, True, 0, 0, 40, False),
}

running_on = jax.make_user_context(None)
"""`with running_on("gpu")` traces that platform's programs. It is a part of `jit`'s cache key."""


def platform_name(*arrays: Any) -> str:
    """Where work on these concrete arrays will run; with none, where work runs by default."""
    if running_on.value is not None:
        return running_on.value
    for array in arrays:
        if isinstance(array, jax.Array) and array.committed:
            return next(iter(array.devices())).platform
    device = jax.config.jax_default_device
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def platform() -> Platform:
    """The row for the program that is being traced. An unknown accelerator is taken for a GPU."""
    return PLATFORMS.get(platform_name(), PLATFORMS["gpu"])


def on_its_platform(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`, traced for whichever platform it is compiled for.

    Inside a caller's `jit`, arrays do not say where they live. Every version is then traced, and
    lowering keeps one.
    """
    if running_on.value is not None:
        return function(*args)

    def version(name: str, *args: Any) -> Result:
        with running_on(name):
            return function(*args)

    # Tracing takes time, so a TPU's version is left out unless this process could use it.
    names = ["cpu", "tpu"] if jax.default_backend() == "tpu" else ["cpu"]
    versions = {name: partial(version, name) for name in names}
    return lax.platform_dependent(*args, default=partial(version, "gpu"), **versions)
