"""Stack rows under a triangle: the one way in, which picks the method and has the derivative."""

import math
from functools import cache, partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxblr.numerics.batching import (
    Window,
    batchwise,
    chunk_elements,
    even_size,
    map_windows,
    redo_where,
    select,
    take,
)
from jaxblr.numerics.derivative import Stack, differentiable
from jaxblr.numerics.gram import fold_even, segment
from jaxblr.numerics.householder import fold_few, fold_qr, merge_triangles, qr_block
from jaxblr.numerics.rows import Rows, Source
from jaxblr.numerics.solve import solve
from jaxblr.numerics.triangle import Triangle, broadcast, map_parts, with_batch_rank

# Up to this many rows are reflected straight into the triangle.
_FEW = 4
# A triangle with this many times the new rows is mid-stream, and takes them without rounding.
_STREAM = 16


def absorb(base: Triangle, rows: Rows, final: bool = False) -> Triangle:
    """The triangle of `base` stacked on `rows`. Batch axes broadcast.

    `final` says that this is no step of a stream, so that no care is taken against drift.
    """
    design = jnp.broadcast_shapes(base.design_shape, rows.design_shape)
    batch = jnp.broadcast_shapes(base.batch_shape, rows.batch_shape, design)
    if rows.X.shape[-2] == 0 or 0 in batch:
        return broadcast(base, design, batch)
    rank = len(batch)
    stacked = _absorber(final)(with_batch_rank(base, rank), rows.with_batch_rank(rank))
    return with_batch_rank(stacked, rank, len(design))


def combine(first: Triangle, second: Triangle) -> Triangle:
    """The triangle of two triangles stacked. Batch axes broadcast."""
    design = max(len(first.design_shape), len(second.design_shape))
    rank = max(len(first.batch_shape), len(second.batch_shape))
    stacked = _combine(with_batch_rank(first, rank), with_batch_rank(second, rank))
    return with_batch_rank(stacked, rank, design)


_combine = differentiable(merge_triangles)


@cache
def _absorber(final: bool) -> Stack:
    fold = batchwise(partial(_fold, final=final))
    return differentiable(
        lambda base, rows: (fold_few if rows.X.shape[-2] <= _FEW else fold)(base, rows)
    )


def _fold(base: Triangle, rows: Rows, final: bool) -> Triangle:
    """Reorder the batch axes into designs, then responses, and work through the designs."""
    design = jnp.broadcast_shapes(base.design_shape, rows.design_shape)
    batch = jnp.broadcast_shapes(base.batch_shape, rows.batch_shape, design)
    rank = len(batch)
    order = sorted(range(rank), key=lambda axis: design[axis] == 1)
    own = sum(size != 1 for size in design)
    shape = tuple(design[axis] for axis in order[:own])
    shared = tuple(batch[axis] for axis in order[own:])

    def arrange(leaf: Array) -> Array:
        leaf = leaf.transpose(*order, *range(rank, leaf.ndim))
        lead, core = leaf.shape[:own], leaf.shape[rank:]
        if math.prod(leaf.shape[own:rank]) > 1:
            leaf = jnp.broadcast_to(leaf, lead + shared + core)
        return leaf.reshape(*lead, -1, *core)

    def restore(leaf: Array, _: int, of_design: bool) -> Array:
        leaf = leaf.reshape(shape + ((1,) * len(shared) if of_design else shared) + leaf.shape[2:])
        return leaf.transpose(*map(order.index, range(rank)), *range(rank, leaf.ndim))

    base, rows = jax.tree.map(arrange, (base, rows))
    total, responses = math.prod(shape), math.prod(shared)
    n, p = rows.X.shape[-2:]
    # Elimination needs some dozens of designs at once, so long ones are read in blocks.
    block = even_size(n, max(segment(p), chunk_elements() // ((p + 1) * min(total, 96))))
    if responses > 1:
        block = min(n, qr_block(p))
    limit = chunk_elements() // ((p + responses) * max(block, 2 * p))

    def of_chunk(sets: Window) -> Triangle:
        start = jax.tree.map(lambda leaf: take(leaf, shape, sets), base)
        fold = partial(
            _fold_chunk, source=Source(rows, shape, sets), responses=responses, block=block
        )
        if final:
            return fold(start)
        streaming = start.sums.count[:, 0] >= _STREAM * n
        folded = fold(select(streaming, jax.tree.map(jnp.zeros_like, start), start))
        return lax.cond(
            streaming.any(),
            lambda: select(streaming, merge_triangles(start, folded), folded),
            lambda: folded,
        )

    return map_parts(restore, map_windows(of_chunk, total, limit))


def _fold_chunk(base: Triangle, source: Source, responses: int, block: int) -> Triangle:
    sets = source.sets
    assert isinstance(sets, Window)

    def again(members: Array) -> Triangle:
        some = jax.tree.map(lambda leaf: take(leaf, leaf.shape[:1], members), base)
        return fold_qr(some, source._replace(sets=sets.start + members))

    if responses > 1:
        folded = fold_qr(base, source)
        folded = folded._replace(known=solve(folded))
    else:
        folded, trusted = fold_even(base, source, block)
        folded = redo_where(~trusted, again, folded, -(-sets.size // 32))
    return broadcast(folded, (sets.size, 1), (sets.size, responses))
