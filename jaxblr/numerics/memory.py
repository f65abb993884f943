"""Refuse a result that cannot fit, before any of it is computed."""

import math
import os
from typing import Any

import jax


def host_memory() -> float:
    """The physical memory of this machine in bytes; unbounded where the system does not say."""
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def device_memory() -> float:
    """The bytes that all of JAX's devices hold together."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit * jax.device_count() if limit else host_memory() * jax.process_count()


def size_of(tree: Any) -> int:
    """The bytes in the arrays, or in the shapes of arrays, of a pytree."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in arrays)


def require_room(needed: int, available: float) -> None:
    if needed > available:
        raise MemoryError(
            f"the result would take {needed / 1e9:,.1f} GB, and there are {available / 1e9:,.1f} "
            "GB. Ask for fewer draws, rows or data sets at once, or reduce each data set to a "
            "summary inside jaxblr.map_datasets."
        )
