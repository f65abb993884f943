"""Compress more rows than one device can hold."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxblr.core.batching import aligned
from jaxblr.core.inputs import check_rows
from jaxblr.core.memory import host_copy, size_of
from jaxblr.core.padding import Data
from jaxblr.exact.intake import rounding_matters, with_enough_digits
from jaxblr.exact.statistics import Statistics, compress, merge
from jaxblr.parallel.placement import chunk_bytes, exchange, local_mesh, own_share, padded, sharded


def compress_chunks(
    X: Any,
    y: Any = None,
    *,
    precision: Any = None,
    mask: Any = None,
    memory: int | None = None,
    devices: Sequence[Any] | None = None,
    across_hosts: bool = False,
) -> Statistics:
    """`compress`, in bounded memory and on all local devices, which exchange triangles only once.

    Give arrays or memory maps, or in place of them one iterable of `(X, y)`, `(X, y, precision)`
    or `(X, y, precision, mask)` with any numbers of rows.

    Args:
        memory: About how many bytes each device may use for the rows in flight.
        devices: The local devices to use.
        across_hosts: Every process of `jax.distributed` makes this call and receives the whole
            result. Each reads its share of the same arrays, or all of an iterable of its own.
    """
    if y is None and (hasattr(X, "shape") or precision is not None or mask is not None):
        raise ValueError("give either the arrays X and y, or one iterable of chunks alone")
    mesh = local_mesh(devices)
    chunks = map(on_host, X if y is None else [(X, y, precision, mask)])
    total = None
    for piece, counts in _pieces(
        chunks, mesh.size, chunk_bytes(memory), across_hosts and y is not None
    ):
        run = functools.partial(_compress_piece, mesh, counts)
        part, _ = with_enough_digits(run, lambda s: rounding_matters(s.triangle), piece, send=False)
        # Waiting for the total so far keeps the reader from running ahead of the devices.
        total = part if total is None else _merger(mesh)(jax.block_until_ready(total), part)
    if total is None:
        raise ValueError("the iterable gave no chunks")
    total = exchange(total, across_hosts)
    parts = (jax.tree.map(lambda x, k=k: x[k], total) for k in range(total.batch_shape[0]))
    return jax.tree.map(jnp.asarray, functools.reduce(merge, parts))


def on_host(chunk: Sequence[Any]) -> Data:
    """A chunk whose shapes are checked, and none of whose rows are read yet."""
    rows = jax.tree.map(np.asarray, Data.of(*chunk))
    shapes = Data(*jax.eval_shape(check_rows, *rows)[:4])
    return jax.tree.map(lambda part, like: np.broadcast_to(part, like.shape), rows, shapes)


def _pieces(
    chunks: Iterable[Data], devices: int, budget: int, shared: bool
) -> Iterator[tuple[Data, Any]]:
    """Rows with a first axis for the devices, in few shapes, and how many each device has."""
    for rows in chunks:
        n = rows.X.shape[-2]
        share = own_share(n, shared)
        most = 1 << max(0, (budget * n // max(1, size_of(rows))).bit_length() - 1)
        for start in share[:: most * devices] or [share.stop]:
            count, length = min(most * devices, share.stop - start), most
            while length // 16 * devices >= max(count, 64):
                length //= 16

            cut = functools.partial(_cut, slice(start, start + count), devices, length)
            piece = Data(cut(-2, rows.X), *jax.tree.map(functools.partial(cut, -1), rows[1:]))
            yield piece, (count - length * np.arange(devices)).astype(np.int32)


def _cut(rows: slice, devices: int, length: int, axis: int, part: Any) -> Any:
    axis += part.ndim
    some = padded(part[(slice(None),) * axis + (rows,)], devices * length, axis)
    shape = (*part.shape[:axis], devices, length, *part.shape[axis + 1 :])
    return np.moveaxis(some.reshape(shape), axis, 0)


def _compress_piece(mesh: Mesh, counts: np.ndarray, piece: Data) -> Statistics:
    # A copy, since an iterator may fill the same arrays again while this piece runs.
    return _compressor(mesh)(jax.tree.map(host_copy, piece), counts)


@functools.cache
def _compressor(mesh: Mesh) -> Any:
    def of_share(rows: Data, count: Array) -> Statistics:
        real = jnp.arange(check_rows(*rows).X.shape[-2], dtype=jnp.int32) < count
        mask = real if rows.mask is None else jnp.logical_and(*aligned(rows.mask, real))
        return compress(rows.X, rows.y, precision=rows.precision, mask=mask)

    return sharded(jax.vmap(of_share), mesh)


@functools.cache
def _merger(mesh: Mesh) -> Any:
    return sharded(jax.vmap(merge), mesh)
