"""Stack rows or triangles under a triangle: the ways in, which pick the method."""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxblr.core.batching import (
    Shape,
    Window,
    at_most,
    batchwise,
    chunk_elements,
    is_symbolic,
    with_rank,
)
from jaxblr.core.rows import Rows
from jaxblr.linalg.batches import Attempt, Batch, Remedy
from jaxblr.linalg.derivative import Stack, Worth, differentiable
from jaxblr.linalg.merging import fold_few, merge_triangles
from jaxblr.linalg.orthogonal import fold_block, fold_qr, qr_block
from jaxblr.linalg.solve import Solution, solution_shapes, solve_whole, with_batch_axes
from jaxblr.linalg.source import Source
from jaxblr.linalg.triangle import (
    Triangle,
    batch_axes,
    broadcast,
    discount,
    map_parts,
    regular,
    with_batch_rank,
    with_shapes,
)

# Up to this many rows are reflected straight into the triangle.
FEW_ROWS = 4


def absorb(base: Triangle, rows: Rows, final: bool = False) -> Triangle:
    """The triangle of `base` stacked on `rows`. Batch axes broadcast.

    `final` says that this is no step of a stream, so that no care is taken against drift.
    """
    return absorb_and_solve(base, rows, final)[0]


def absorb_and_solve(
    base: Triangle, rows: Rows, final: bool = False
) -> tuple[Triangle, Solution | None]:
    """`absorb`, and the solution if the method finds it on the way. `solve` takes it as `known`."""
    design = jnp.broadcast_shapes(base.design_shape, rows.design_shape)
    batch = jnp.broadcast_shapes(base.batch_shape, rows.batch_shape, design)
    if rows.X.shape[-2] == 0 or 0 in batch:
        return broadcast(base, design, batch), None
    found = _absorber(final)(*_of_one_rank(base, rows))
    return _as_returned(*found, base, rows)


def _of_one_rank(base: Triangle, rows: Rows) -> tuple[Triangle, Rows]:
    rank = max(len(base.batch_shape), len(rows.batch_shape))
    return with_batch_rank(base, rank), rows.with_batch_rank(rank)


def _as_returned(
    triangle: Triangle, solution: Solution | None, base: Triangle, rows: Rows
) -> tuple[Triangle, Solution | None]:
    """Without the axes of length one in front of a design that several responses share."""
    design = max(len(base.design_shape), len(rows.design_shape))
    triangle = with_batch_rank(triangle, len(triangle.batch_shape), design)
    return triangle, solution and with_batch_axes(solution, len(triangle.batch_shape), design)


@cache
def _absorber(final: bool) -> Stack:
    def fold(base: Triangle, rows: Rows) -> tuple[Triangle, Solution]:
        if is_symbolic(*(x.size for x in jax.tree.leaves((base, rows)))):
            return _of_any_size(regular(base), rows)
        batch = Batch(base, rows, final)
        return batch.restore(batch.complete())[:2]

    def shapes(base: Triangle, rows: Rows) -> tuple[Shape, tuple[Triangle, Solution]]:
        design, batch = batch_axes(base, rows.design_shape, rows.batch_shape)
        triangle = with_shapes(base, design, batch)
        return batch, (triangle, solution_shapes(triangle))

    many = batchwise(fold, shapes)

    def stack(base: Triangle, rows: Rows) -> tuple[Triangle, Solution | None]:
        few = at_most(rows.X.shape[-2], FEW_ROWS)
        return (fold_few(base, rows), None) if few else many(base, rows)

    return differentiable(stack)


def _of_any_size(base: Triangle, rows: Rows) -> tuple[Triangle, Solution]:
    """For `jax.export` with symbolic sizes, which no choice of method can depend on."""
    n, block = rows.X.shape[-2], qr_block(base.columns)
    size = jax.core.min_dim(n, block)
    design = jnp.broadcast_shapes(base.design_shape, rows.design_shape)
    batch = jnp.broadcast_shapes(base.batch_shape, rows.batch_shape, design)
    nothing = jax.tree.map(jnp.zeros_like, base)
    shared = tuple(slice(1) if length == 1 else slice(None) for length in design)

    def add(number: Array, total: Triangle) -> Triangle:
        # The last block steps back to fit, and masks the rows that it meets again.
        first = number * block
        window = Window(jnp.minimum(first, jnp.asarray(n - size, first.dtype)), size)
        some = rows.map(
            lambda part, axis: lax.dynamic_slice_in_dim(part, *window, part.ndim + axis)
        )
        part = fold_block(nothing, some.only(window.indices >= first))
        # Every response of a design has found the same factor.
        part = map_parts(lambda x, _, of_design: x[shared] if of_design else x, part)
        return merge_triangles(total, part)

    blocks = jnp.asarray((n + block - 1) // block, jnp.int32)
    triangle = lax.fori_loop(jnp.int32(0), blocks, add, broadcast(base, design, batch))
    return triangle, solve_whole(triangle)


class Staged(NamedTuple):
    """`absorb_and_solve` part of the way. `pending` is the sum of the remedies that any needs."""

    triangle: Triangle
    solution: Solution | None
    needs: Int[Array, "*design"] | None
    pending: Int[Array, ""] | None


def begin(base: Triangle, rows: Rows, final: bool) -> Staged:
    """The first attempt alone, for a caller in Python who can look at what is `pending`."""
    base_, rows_ = _of_one_rank(base, rows)
    if rows.X.shape[-2] <= FEW_ROWS or 0 in (*base.batch_shape, *rows.batch_shape):
        return Staged(*absorb_and_solve(base, rows, final), None, None)
    batch = Batch(base_, rows_, final)
    triangle, solution, needs = batch.restore(batch.attempt())
    pending = lax.reduce_or(needs, tuple(range(needs.ndim)))
    return Staged(*_as_returned(triangle, solution, base, rows), needs, pending)


def resume(base: Triangle, rows: Rows, final: bool, staged: Staged, remedy: Remedy) -> Staged:
    """Apply one remedy to what `begin` gave for the same arguments."""
    batch, rank = Batch(*_of_one_rank(base, rows), final), len(staged.triangle.batch_shape)
    assert staged.solution is not None and staged.needs is not None
    parts = with_batch_rank(staged.triangle, rank), with_batch_axes(staged.solution, rank, rank)
    found = batch.restore(batch.mend(batch.flatten(Attempt(*parts, staged.needs)), remedy))
    # A stream is rarely read at each step, so it is solved only when it is.
    solution = None if remedy is Remedy.MERGE else found.solution
    return Staged(*_as_returned(found.triangle, solution, base, rows), found.needs, staged.pending)


def absorb_by_qr(base: Triangle, rows: Rows) -> Triangle:
    """`absorb` for one batch axis, by the one method that takes any rows. It compiles quickly."""
    count = max(len(base.y_shift), *rows.batch_shape)
    base, rows = jax.tree.map(lambda leaf: leaf[:, None], (base, rows))
    source = Source(rows, (count,), Window(0, count))
    found = fold_qr(broadcast(base, (count, 1), (count, 1)), source, chunk_elements())
    return jax.tree.map(lambda leaf: leaf[:, 0], found)


def combine(
    first: Triangle, second: Triangle, worth: tuple[Float[Array, "..."], ...] | None = None
) -> Triangle:
    """The triangle of two triangles stacked. Batch axes broadcast.

    With `worth`, the rows of each count that many times, from 0 to 1.
    """
    extra = [x.ndim for x in worth or ()]
    design = max(len(first.design_shape), len(second.design_shape), *extra)
    rank = max(len(first.batch_shape), len(second.batch_shape), *extra)
    parts = [with_batch_rank(part, rank) for part in (first, second)]
    if worth is not None:
        parts = [Worth(part, with_rank(x, rank)) for part, x in zip(parts, worth, strict=True)]  # type: ignore[misc]
    return with_batch_rank(_combine(*parts)[0], rank, design)


@differentiable
def _combine(*parts: Triangle | Worth) -> tuple[Triangle, None]:
    return merge_triangles(*(discount(*x) if isinstance(x, Worth) else x for x in parts)), None
