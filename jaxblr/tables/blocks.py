"""Where tables are computed, and in which precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from jaxblr.parallel import blocks


def device() -> Any:
    """JAX's default device, unless that is a TPU with no float64."""
    return jax.local_devices(backend="cpu" if jax.default_backend() == "tpu" else None)[0]


@contextmanager
def float64() -> Iterator[None]:
    """Work in float64 without changing the caller's settings."""
    chosen = device() if jax.default_backend() == "tpu" else jax.config.jax_default_device
    with jax.enable_x64(True), jax.default_device(chosen):
        yield


blockwise = float64()(blocks.blockwise)
