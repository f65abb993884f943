"""Apply a function to more data sets than one device can hold."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from jaxblr.numerics.batching import Tree, even_size
from jaxblr.numerics.memory import host_memory, require_room, size_of
from jaxblr.parallel.placement import chunk_bytes, exchange, local_mesh, own_share, padded, sharded


def map_datasets(
    function: Callable[..., Tree],
    *arrays: Any,
    key: PRNGKeyArray | None = None,
    memory: int | None = None,
    devices: Sequence[Any] | None = None,
    across_hosts: bool = False,
) -> Tree:
    """`function` of each data set, worked out in chunks on all local devices, as NumPy arrays.

    `function` is written for one data set, and `arrays`, which may be memory maps, hold data sets
    on their first axis. With a `key`, data set i gets `fold_in(key, i)` as its first argument, so
    that no draw depends on how the work is divided.

    Args:
        memory: About how many bytes each device may use for the inputs and outputs in flight.
        devices: The local devices to use.
        across_hosts: Every process of `jax.distributed` makes this same call, reads its share of
            the arrays, and receives the whole result.
    """
    lengths = {len(array) for array in arrays}
    if len(lengths) != 1 or 0 in lengths:
        shapes = [np.shape(array) for array in arrays]
        raise ValueError(f"the arrays need one first axis that is not empty, not shapes {shapes}")
    (total,), mesh = lengths, local_mesh(devices)
    one = jax.eval_shape(lambda *first: first, *(np.asanyarray(x[0]) for x in arrays))
    result = jax.eval_shape(function, *([] if key is None else [key]), *one)
    require_room(total * size_of(result), host_memory())

    share = own_share(total, across_hosts)
    longest = -(-total // jax.process_count()) if across_hosts else total
    limit = chunk_bytes(memory) // max(1, size_of((one, result)))
    size = mesh.size * even_size(-(-longest // mesh.size), limit)
    whole = jax.tree.map(lambda x: np.zeros((longest, *x.shape), x.dtype), result)
    run = program(function, mesh, None if key is None else jax.random.key_impl(_typed(key)))
    seeds = None if key is None else np.tile(jax.random.key_data(key), (mesh.size, 1))

    def store(start: int, stop: int, parts: Tree) -> None:
        for into, part in zip(jax.tree.leaves(whole), jax.tree.leaves(parts), strict=True):
            into[start - share.start : stop - share.start] = np.asarray(part)[: stop - start]

    # Each chunk is read while the one before it runs.
    running: list[tuple] = []
    for start in share[::size]:
        stop = min(start + size, share.stop)
        numbers = np.arange(start, start + size, dtype=np.uint32)
        running.append(
            (start, stop, run(seeds, numbers, *(padded(x[start:stop], size) for x in arrays)))
        )
        if len(running) > 1:
            store(*running.pop(0))
    for last in running:
        store(*last)
    return jax.tree.map(lambda x: x[:total], exchange(whole, across_hosts))


def _typed(key: PRNGKeyArray) -> PRNGKeyArray:
    return (
        key
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        else jax.random.wrap_key_data(key)
    )


@functools.lru_cache(maxsize=16)
def program(function: Callable[..., Tree], mesh: Mesh, generator: Any) -> Any:
    """The compiled function of each device's key data, the data sets' numbers and their arrays."""

    def of_share(seeds: Array | None, numbers: Array, *arrays: Array) -> Tree:
        if seeds is None:
            return jax.vmap(function)(*arrays)
        key = jax.random.wrap_key_data(seeds[0], impl=generator)
        return jax.vmap(function)(jax.vmap(jax.random.fold_in, (None, 0))(key, numbers), *arrays)

    return sharded(of_share, mesh)
