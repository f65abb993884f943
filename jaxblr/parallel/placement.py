"""Which host and which device does which part of the work."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from jaxblr.core.platforms import platform


def local_mesh(devices: Sequence[Any] | None) -> Mesh:
    return Mesh(np.array(jax.local_devices() if devices is None else list(devices)), ("part",))


def sharded[Tree](function: Callable[..., Tree], mesh: Mesh) -> Callable[..., Tree]:
    """Compile `function` to run on each device's share of the first axis, with no communication."""
    spec = PartitionSpec("part")
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    )


def chunk_bytes(memory: int | None) -> int:
    """The size of one device's chunk. Two are in flight, each with its working space."""
    if memory is None:
        return platform().transfer
    if memory <= 0:
        raise ValueError(f"memory is a number of bytes, and must be positive, not {memory}")
    return int(memory) // 4


def own_share(total: int, across_hosts: bool) -> range:
    """This process's part of `range(total)`. Every part but the last ones has the same length."""
    count, index = (jax.process_count(), jax.process_index()) if across_hosts else (1, 0)
    size = -(-total // count)
    return range(total)[index * size : (index + 1) * size]


def exchange[Tree](tree: Tree, across_hosts: bool) -> Tree:
    """Join every process's arrays, which have equal shapes, along the first axis."""
    tree = jax.device_get(tree)
    return multihost_utils.process_allgather(tree, tiled=True) if across_hosts else tree


def padded(array: Any, length: int, axis: int = 0) -> np.ndarray:
    """Repeat the last entry up to `length`, so that padding is as easy to work on as the data."""
    array = np.asarray(array)
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, length - array.shape[axis]
    return np.pad(array, widths, "edge" if array.size else "constant") if widths[axis][1] else array
