"""Back-substitution in a triangle, with an estimate of how far rounding can have moved it."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.numerics.batching import (
    Window,
    aligned,
    batchwise,
    chunk_elements,
    map_windows,
    select,
    take,
    with_rank,
)
from jaxblr.numerics.floats import largest, matvec, stack_rows, total
from jaxblr.numerics.triangle import Solution, Triangle, is_first, shift_rows, with_batch_rank


def solve_rows(
    factor: Float[Array, "... p p"], rows: Float[Array, "... m p"], transpose: bool = False
) -> Float[Array, "... m p"]:
    """Solve `factor x = row`, or `factorᵀ x = row`, for each row. A shared factor is not copied."""
    factor, rows = aligned(factor, rows)
    batch = jnp.broadcast_shapes(factor.shape[:-2], rows.shape[:-2])
    shared = [axis for axis, size in enumerate(factor.shape[:-2]) if size == 1]
    last = list(range(len(batch) - len(shared), len(batch)))
    moved = jnp.moveaxis(jnp.broadcast_to(rows, batch + rows.shape[-2:]), shared, last)
    factor = factor.squeeze(shared)
    flat = moved.reshape(
        *factor.shape[:-2], math.prod(moved.shape[factor.ndim - 2 : -1]), rows.shape[-1]
    )
    # Transposed twice over, the operands are already in LAPACK's column-major order.
    solved = lax.linalg.triangular_solve(
        factor.mT, flat.mT, left_side=True, lower=True, transpose_a=not transpose
    )
    return jnp.moveaxis(solved.mT.reshape(moved.shape), last, shared)


def inverse_columns(factor: Float[Array, "... p p"]) -> Float[Array, "... p p"]:
    """The inverse of a factor, transposed."""
    return solve_rows(factor, jnp.eye(factor.shape[-1], dtype=factor.dtype))


def whiten(triangle: Triangle, rows: Float[Array, "... m p"]) -> Float[Array, "... m p"]:
    """Rows in the columns as given, times the inverse of the factor."""
    rows, x_shift = aligned(rows, triangle.x_shift[..., None, :])
    return solve_rows(triangle.sums.factor, shift_rows(rows, x_shift[..., 0, :]), transpose=True)


def misfit(triangle: Triangle, coefficients: Float[Array, "... p"]) -> Float[Array, "..."]:
    """How far the sum of squares at these coefficients exceeds its least value."""
    rank = max(len(triangle.batch_shape), coefficients.ndim - 1)
    triangle, beta = with_batch_rank(triangle, rank), with_rank(coefficients, rank + 1)
    first = (beta[..., 0] - triangle.y_shift) + total(beta * triangle.x_shift)
    shifted = jnp.where(is_first(beta), first[..., None], beta)
    return total((matvec(triangle.sums.factor, shifted) - triangle.sums.target) ** 2)


def is_singular(condition: Array) -> Array:
    """Whether columns with this condition number are dependent, as far as rounding can tell."""
    return ~(condition * jnp.finfo(condition.dtype).eps < 1 / 16)


def unshift(shifted: Float[Array, "... p"], x_shift: Float[Array, "... p"]) -> Array:
    """Map a change in the shifted coefficients to one in the coefficients as given."""
    shifted, x_shift = aligned(shifted, x_shift)
    moved = total(shifted * x_shift)[..., None]
    return shifted - jnp.where(is_first(shifted), moved, 0)


def solve(triangle: Triangle) -> Solution:
    """Solve every triangle of a batch."""
    padded = with_batch_rank(triangle, len(triangle.batch_shape))
    parts = padded.sums.factor, padded.sums.target, padded.x_shift, padded.y_shift
    found = _solve(lax.stop_gradient(padded.known), *parts)
    return jax.tree.map(lambda part, like: part.reshape(like.shape), found, triangle.known)


def variances(inverse: Array, x_shift: Array, axis: int = -2) -> tuple[Array, Array]:
    """The diagonal of (XᵀX)⁻¹ for the shifted columns, and its entry 0 for those given.

    The transposed inverse factor lies on `axis` and the next, and `x_shift` broadcasts against it.
    """
    inner = axis + 1
    first = lax.index_in_dim(inverse, 0, inner, False) - total(inverse * x_shift, inner)
    # Fused, the two sums would work the inner one out again for each term of the outer.
    first = lax.optimization_barrier(first)
    return total(inverse**2, axis), total(first**2, inner if axis < 0 else axis)


def assess(
    shifted: Float[Array, "... p"],
    variance: Float[Array, "... p"],
    first: Float[Array, "..."],
    squares: Float[Array, "... p"],
    row: Float[Array, "... p"],
    target: Float[Array, "... p"],
    x_shift: Float[Array, "... p"],
    y_shift: Float[Array, "..."],
) -> Solution:
    """Finish a shifted solution, given the factor's `variances`, column squares and row 0."""
    coefficients = unshift(shifted, x_shift) + jnp.where(is_first(target), y_shift[..., None], 0)
    root_variance = jnp.sqrt(jnp.where(is_first(variance), first[..., None], variance))
    # Only row 0 of the factor differs between the shifted columns and those given.
    given = jnp.sqrt(jnp.abs(squares - row**2) + (row + row[..., :1] * x_shift) ** 2)
    sensitivity = (
        largest(given * root_variance),
        jnp.sqrt(largest(squares * variance)),
        jnp.sqrt(total(shifted**2 * squares + target**2)),
        largest(given * jnp.abs(coefficients)),
    )
    return Solution(coefficients, root_variance, *lax.stop_gradient(sensitivity))


def _solve_whole(factor: Array, target: Array, x_shift: Array, y_shift: Array) -> Solution:
    if factor.shape[:-1] == target.shape:
        # One call, since JAX 0.10 can hang when batched LAPACK calls run side by side.
        identity = jnp.eye(factor.shape[-1], dtype=factor.dtype)
        solved = solve_rows(factor, stack_rows(identity, target[..., None, :]))
        inverse, shifted = solved[..., :-1, :], solved[..., -1, :]
    else:
        inverse = inverse_columns(factor)
        shifted = solve_rows(factor, target[..., None, :])[..., 0, :]
    squares, row = total(factor**2, -2), factor[..., 0, :]
    spread = variances(inverse, x_shift[..., None, :])
    return assess(shifted, *spread, squares, row, target, x_shift, y_shift)


def _where_missing(function: Callable[[], Solution], known: Solution) -> Solution:
    missing = known.condition == 0
    return lax.cond(missing.any(), lambda: select(missing, function(), known), lambda: known)


@jax.custom_jvp
@batchwise
def _solve(known: Solution, *parts: Array) -> Solution:
    found = jax.eval_shape(_solve_whole, *parts)
    known = jax.tree.map(lambda part, like: jnp.broadcast_to(part, like.shape), known, found)
    batch, size = known.terms.shape, known.terms.size
    limit = chunk_elements() // (4 * known.coefficients.shape[-1] ** 2)
    if known.condition.shape != batch or size <= max(limit, 1):
        return _where_missing(lambda: _solve_whole(*parts), known)

    def of_chunk(sets: Window) -> Solution:
        some, old = jax.tree.map(lambda x: take(x, batch, sets), (parts, known))
        return _where_missing(lambda: _solve_whole(*some), old)

    def in_chunks() -> Solution:
        found = map_windows(of_chunk, size, limit)
        return jax.tree.map(lambda part: part.reshape(batch + part.shape[1:]), found)

    return _where_missing(in_chunks, known)


@_solve.defjvp
def _solve_jvp(primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    return _solve(*primals), jax.jvp(_solve_whole, primals[1:], tangents[1:])[1]
