"""Where tables are computed, and in which precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from jaxblr.core.platforms import platform
from jaxblr.parallel import blocks


def device() -> Any:
    """JAX's default device, unless that is a TPU with no float64."""
    return jax.local_devices(backend=None if platform().has_float64 else "cpu")[0]


@contextmanager
def float64() -> Iterator[None]:
    """Work in float64 without changing the caller's settings."""
    chosen = jax.config.jax_default_device if platform().has_float64 else device()
    with jax.enable_x64(True), jax.default_device(chosen):
        yield


blockwise = float64()(blocks.blockwise)
