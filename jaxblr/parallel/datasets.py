"""Apply a function to more data sets than one device can hold."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from jaxblr.core.batching import even_size
from jaxblr.core.memory import host_copy, host_memory, require_room, size_of
from jaxblr.parallel.blocks import collect, fetched, join, take
from jaxblr.parallel.placement import chunk_bytes, exchange, local_mesh, own_share, padded, sharded


def map_datasets[Tree](
    function: Callable[..., Tree],
    *arrays: Any,
    key: PRNGKeyArray | None = None,
    memory: int | None = None,
    devices: Sequence[Any] | None = None,
    across_hosts: bool = False,
) -> Tree:
    """`function` of each data set, worked out in chunks on all local devices, as NumPy arrays.

    `function` is written for one data set, and `arrays`, which may be memory maps, hold data sets
    on their first axis. In their place, give one iterator of tuples of such arrays, with any
    numbers of data sets. With a `key`, data set i gets `fold_in(key, i)` as its first argument,
    so that no draw depends on how the work is divided.

    Args:
        memory: About how many bytes each device may use for the inputs and outputs in flight.
        devices: The local devices to use.
        across_hosts: Every process of `jax.distributed` makes this same call, reads its share of
            the arrays, and receives the whole result.
    """
    streamed = len(arrays) == 1 and isinstance(arrays[0], Iterator)
    if streamed and across_hosts:
        raise ValueError("hosts cannot share an iterator: give each its own, without across_hosts")
    batches = filter(_length, arrays[0] if streamed else [arrays])
    if (first := next(batches, None)) is None:
        raise ValueError("there are no data sets: the first axis of the arrays is empty")
    total, mesh = _length(first), local_mesh(devices)
    one = jax.eval_shape(lambda *parts: parts, *(np.asanyarray(x[0]) for x in first))
    result = jax.eval_shape(function, *([] if key is None else [key]), *one)
    require_room(total * size_of(result), host_memory())

    share = own_share(total, across_hosts)
    longest = -(-total // jax.process_count()) if across_hosts else total
    limit = chunk_bytes(memory) // max(1, size_of((one, result)))
    size = mesh.size * even_size(-(-max(longest, 64 * streamed) // mesh.size), limit)
    run = program(function, mesh, None if key is None else jax.random.key_impl(_typed(key)))
    seeds = None if key is None else np.tile(jax.random.key_data(key), (mesh.size, 1))

    def jobs(batches: Iterable[Sequence[Any]]) -> Iterator[tuple[slice, Tree]]:
        for number, chunk in enumerate(_chunks(batches, size)):
            start = number * size
            require_room((start + len(chunk[0])) * size_of(result), host_memory())
            numbers = share.start + np.arange(start, start + size, dtype=np.uint32)
            found = run(seeds, numbers, *(padded(x, size) for x in chunk))
            yield slice(start, start + len(chunk[0])), found

    if streamed:
        found = fetched(jobs(itertools.chain([first], batches)))
        return join([take(part, slice(places.stop - places.start)) for places, part in found])
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), result)
    whole = collect(jobs([[x[share.start : share.stop] for x in first]]), longest, like)
    return take(exchange(whole, across_hosts), slice(total))


def _length(arrays: Sequence[Any]) -> int:
    if not isinstance(arrays, tuple | list):
        raise TypeError(f"each batch must be a tuple of arrays, not a {type(arrays).__name__}")
    if len({np.shape(array)[:1] for array in arrays}) != 1 or not np.ndim(arrays[0]):
        shapes = [np.shape(array) for array in arrays]
        raise ValueError(f"the arrays must share their first axis, and have shapes {shapes}")
    return len(arrays[0])


def _chunks(batches: Iterable[Sequence[Any]], size: int) -> Iterator[list[np.ndarray]]:
    """The same data sets, `size` at a time but for the last few."""
    held: list[list[np.ndarray]] = []
    room = size
    for batch in batches:
        start = 0
        while start < len(batch[0]):
            # A copy, since an iterator may fill the same arrays again while this chunk runs.
            held.append([host_copy(np.asarray(x[start : start + room])) for x in batch])
            start, room = start + room, room - len(held[-1][0])
            if room == 0:
                yield join(held)
                held, room = [], size
    if held:
        yield join(held)


def _typed(key: PRNGKeyArray) -> PRNGKeyArray:
    return (
        key
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        else jax.random.wrap_key_data(key)
    )


@functools.lru_cache(maxsize=16)
def program[Tree](function: Callable[..., Tree], mesh: Mesh, generator: Any) -> Any:
    """The compiled function of each device's key data, the data sets' numbers and their arrays."""

    def of_share(seeds: Array | None, numbers: Array, *arrays: Array) -> Tree:
        if seeds is None:
            return jax.vmap(function)(*arrays)
        key = jax.random.wrap_key_data(seeds[0], impl=generator)
        return jax.vmap(function)(jax.vmap(jax.random.fold_in, (None, 0))(key, numbers), *arrays)

    return sharded(of_share, mesh)
