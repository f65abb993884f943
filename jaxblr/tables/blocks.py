"""Where tables are computed, and in which precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from jaxblr.core.platforms import host_device, platform
from jaxblr.parallel import blocks


def device() -> Any:
    """JAX's default device. A TPU only emulates float64, so the CPU stands in if JAX has it."""
    return (None if platform().has_float64 else host_device()) or jax.local_devices()[0]


@contextmanager
def float64() -> Iterator[None]:
    """Work in float64 without changing the caller's settings."""
    chosen = jax.config.jax_default_device if platform().has_float64 else device()
    with jax.enable_x64(True), jax.default_device(chosen):
        yield


blockwise = float64()(blocks.blockwise)
