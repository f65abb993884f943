"""How much memory there is, and host arrays that a CPU device can use in place."""

import math
import os
from typing import Any

import jax
import numpy as np

from jaxblr.core.platforms import platform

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
    if isinstance(needed, int) and needed > available:
        raise MemoryError(
            f"the result would take {needed / 1e9:,.1f} GB, and there are {available / 1e9:,.1f} "
            "GB. Ask for fewer draws, rows or data sets at once, or reduce each data set to a "
            "summary inside jaxblr.map_datasets."
        )


def host_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def host_copy(array: np.ndarray) -> np.ndarray:
    copy = host_zeros(array.shape, device_dtype(array))
    copy[...] = array
    return copy


def device_dtype(array: np.ndarray) -> np.dtype:
    """The type in which JAX holds an array. Integers that it would wrap round become floats."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype != array.dtype and dtype.kind in "iu" and array.size:
        fits = np.iinfo(dtype).min <= array.min() and array.max() <= np.iinfo(dtype).max
        return dtype if fits else np.dtype(np.float32)
    return dtype


def staged(array: np.ndarray) -> np.ndarray:
    """An array as the device takes it. On a CPU, huge pages make NumPy's copy the faster one."""
    if array.dtype.kind not in "fiub":
        return array
    if array.nbytes < 2**24 or not platform().on_host:
        return array.astype(device_dtype(array), copy=False) if array.dtype.kind in "iu" else array
    in_place = array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0
    return array if in_place and device_dtype(array) == array.dtype else host_copy(array)
