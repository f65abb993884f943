"""Add a triangle, or a few rows, to a triangle, keeping what rounding leaves out."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxblr.core.batching import select
from jaxblr.core.floats import add_compensated
from jaxblr.core.rows import Rows
from jaxblr.linalg.centring import centre, centred_with, common_shifts
from jaxblr.linalg.kernels.householder import rank_update
from jaxblr.linalg.triangle import Sums, Triangle, broadcast, reshift


@jax.jit
def merge_triangles(first: Triangle, second: Triangle) -> Triangle:
    """Stack two triangles and re-triangularise. `first` keeps what rounding has left out of it."""
    shifts = common_shifts(centre(first), centre(second))
    # Counts past 2^24 are only exact with their low parts.
    left_out = first.left_out._replace(count=first.left_out.count + second.left_out.count)
    varies, polished = jnp.maximum(first.varies, second.varies), jnp.zeros_like(first.polished)
    first = first._replace(left_out=left_out, varies=varies, polished=polished)
    return _add(reshift(first, *shifts), reshift(second, *shifts).sums)


def fold_few(base: Triangle, rows: Rows) -> Triangle:
    """Stack n rows under a triangle in O(n p²)."""
    base = centred_with(base, rows)
    X, y = rows.shifted_X(base.x_shift), rows.shifted_y(base.y_shift)
    return _add(base, Sums(X, y, jnp.zeros_like(base.y_shift), *rows.totals()))


def _add(triangle: Triangle, rows: Sums) -> Triangle:
    """Absorb `rows`, which are under the same shifts, and whose factor has any number of rows."""
    triangle = broadcast(triangle, triangle.design_shape, triangle.batch_shape)
    factor, target, residual = rank_update(
        triangle.sums.factor,
        triangle.sums.target,
        jnp.broadcast_to(rows.factor, triangle.design_shape + rows.factor.shape[-2:]),
        jnp.broadcast_to(rows.target, triangle.batch_shape + rows.target.shape[-1:]),
    )
    increment = rows._replace(factor=factor, target=target, residual=rows.residual + residual)
    sums, left_out = add_compensated(triangle.sums, triangle.left_out, increment)
    return triangle._replace(sums=sums, left_out=left_out)


def running_totals(
    parts: Triangle, merge: Callable[[Triangle, Triangle], Triangle], as_tree: bool
) -> Triangle:
    """Each triangle on the first axis merged with all before it.

    The tree is Hillis and Steele's scan. It takes log₂ m steps for m triangles, on all at once.
    """
    count = len(parts.y_shift)
    if not as_tree:
        nothing = jax.tree.map(lambda x: jnp.zeros_like(x[0]), parts)
        return lax.scan(lambda total, part: (merge(total, part),) * 2, nothing, parts)[1]

    def double(step: Array, totals: Triangle) -> Triangle:
        before = jnp.arange(count, dtype=jnp.int32) - (1 << step)
        earlier = jax.tree.map(lambda x: x[jnp.maximum(before, 0)], totals)
        return select(before >= 0, merge(earlier, totals), totals)

    return lax.scan(
        lambda totals, step: (double(step, totals), None),
        parts,
        jnp.arange((count - 1).bit_length(), dtype=jnp.int32),
    )[0]
