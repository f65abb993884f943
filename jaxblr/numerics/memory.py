"""How much memory there is, and host arrays that a CPU device can use in place."""

import math
import os
from typing import Any

import jax
import numpy as np

# XLA uses a host array in place only if it starts on a multiple of this many bytes.
_ALIGNMENT = 64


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
    """Refuse a result that cannot fit, before any of it is computed."""
    if needed > available:
        raise MemoryError(
            f"the result would take {needed / 1e9:,.1f} GB, and there are {available / 1e9:,.1f} "
            "GB. Ask for fewer draws, rows or data sets at once, or reduce each data set to a "
            "summary inside jaxblr.map_datasets."
        )


def host_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def host_copy(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    copy = host_zeros(array.shape, dtype or array.dtype)
    copy[...] = array
    return copy


def staged(array: np.ndarray) -> np.ndarray:
    """A large array as a CPU device takes it. NumPy's huge pages make its copy the faster one."""
    if array.nbytes < 2**24 or array.dtype.kind not in "fiub" or jax.default_backend() != "cpu":
        return array
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype and array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0:
        return array
    return host_copy(array, dtype)
