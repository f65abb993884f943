"""The least-squares solution of a triangle, with measures of how far rounding can have moved it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.core.batching import (
    Shape,
    Window,
    aligned,
    at_most,
    batchwise,
    chunk_elements,
    is_symbolic,
    map_windows,
    take,
    to_rank,
    with_rank,
)
from jaxblr.core.floats import by_column, finite, first_row, largest, matvec, stack_rows, total
from jaxblr.core.platforms import platform
from jaxblr.linalg.kernels.substitution import (
    back_substitute,
    inverse_columns,
    solve_rows,
    variances,
)
from jaxblr.linalg.triangle import (
    Triangle,
    batch_axes,
    is_first,
    regular,
    shift_rows,
    with_batch_rank,
    with_shapes,
)


class Solution(NamedTuple):
    """The least-squares solution in the columns as given, and its sensitivity to rounding."""

    coefficients: Float[Array, "*batch p"]
    root_variance: Float[Array, "*design p"]
    """The root of the diagonal of (XᵀX)⁻¹."""
    condition: Float[Array, "*design"]
    """The root of the largest variance inflation factor of the shifted columns."""
    dependence: Float[Array, "*design"]
    """The same for the columns as given, unless shifting leaves them clearly independent."""
    terms: Float[Array, "*batch"]
    """The size of what cancels in the residuals, whose rounding is what moves the fit."""
    tolerance: Float[Array, "*batch"]
    """How far the fitted values may be off, for four digits of the centred fit's largest term."""
    size: Float[Array, "*batch"]
    """About the norm of the fitted y as given. It is not finite if a row was not."""


def is_singular(condition: Array) -> Array:
    """Whether columns with this condition number are dependent, as far as rounding can tell."""
    return ~(condition * jnp.finfo(condition.dtype).eps < 1 / 16)


def unshift(shifted: Float[Array, "... p"], x_shift: Float[Array, "... p"]) -> Array:
    """Map a change in the shifted coefficients to one in the coefficients as given."""
    shifted, x_shift = aligned(shifted, x_shift)
    moved = total(shifted * x_shift)[..., None]
    return shifted - jnp.where(is_first(shifted), moved, 0)


def as_coefficients(shifted: Float[Array, "... p"], x_shift: Array, y_shift: Array) -> Array:
    """The coefficients as given, from those of the shifted columns."""
    moved = y_shift - total(by_column(lambda _, c, shift: c * shift, shifted, x_shift))
    return by_column(lambda first, c, moved: jnp.where(first, c + moved, c), shifted, moved=moved)


def shifted_solution(triangle: Triangle, beta: Array) -> Float[Array, "*batch p"]:
    """The triangle's solution `beta` in its shifted columns. Row 0 gives coefficient 0 back."""
    row, beta = triangle.sums.factor[..., 0, :], with_rank(beta, triangle.sums.target.ndim)
    others = jnp.where(is_first(beta), 0, beta)
    first = (triangle.sums.target[..., 0] - total(row * others)) / row[..., 0]
    return jnp.where(is_first(beta), first[..., None], beta)


def stepped(
    triangle: Triangle, solution: Solution, shifted: Array, cross: Array, earlier: Array
) -> tuple[Triangle, Solution]:
    """After one step of iterative refinement from the `shifted` solution, with residuals r.

    `cross` is Xᵀr followed by rᵀr, and `earlier` is the part of the residual sum that r leaves out.
    """
    factor = triangle.sums.factor
    step = solve_rows(factor, cross[..., None, :-1], transpose=True)[..., 0, :]
    residual = jnp.maximum(cross[..., -1] - total(step**2), 0) + earlier
    sums = triangle.sums._replace(target=matvec(factor, shifted) + step, residual=residual)
    shifted += solve_rows(factor, step[..., None, :])[..., 0, :]
    better = as_coefficients(shifted, triangle.x_shift, triangle.y_shift)
    return triangle._replace(sums=sums), solution._replace(coefficients=better)


def whiten(triangle: Triangle, rows: Float[Array, "... m p"]) -> Float[Array, "... m p"]:
    """Rows in the columns as given, times the inverse of the factor."""
    rows, x_shift = aligned(rows, triangle.x_shift[..., None, :])
    return solve_rows(triangle.sums.factor, shift_rows(rows, x_shift[..., 0, :]), transpose=True)


def covariance_root(triangle: Triangle) -> Float[Array, "*design p p"]:
    """A matrix S with SᵀS = (XᵀWX)⁻¹, for the columns as given."""
    return unshift(inverse_columns(triangle.sums.factor), triangle.x_shift[..., None, :])


def misfit(triangle: Triangle, coefficients: Float[Array, "... p"]) -> Float[Array, "..."]:
    """How far the sum of squares at these coefficients exceeds its least value."""
    rank = max(len(triangle.batch_shape), coefficients.ndim - 1)
    triangle, beta = with_batch_rank(triangle, rank), with_rank(coefficients, rank + 1)
    first = (beta[..., 0] - triangle.y_shift) + total(beta * triangle.x_shift)
    shifted = jnp.where(is_first(beta), first[..., None], beta)
    return total((matvec(triangle.sums.factor, shifted) - triangle.sums.target) ** 2)


def assess(
    triangle: Triangle,
    shifted: Float[Array, "*batch p"],
    variance: Float[Array, "*design p"],
    first: Float[Array, "*design"],
    squares: Float[Array, "*design p"],
) -> Solution:
    """Finish a shifted solution, given the factor's `variances` and its columns' squared norms."""
    coefficients = as_coefficients(shifted, triangle.x_shift, triangle.y_shift)
    root_variance = by_column(
        lambda at, x, own: jnp.sqrt(jnp.where(at, own, x)), variance, own=first
    )
    parts = triangle, shifted, variance, squares, coefficients, root_variance
    return Solution(coefficients, root_variance, *_sensitivity(*lax.stop_gradient(parts)))


def _sensitivity(
    triangle: Triangle,
    shifted: Array,
    variance: Array,
    squares: Array,
    coefficients: Array,
    root_variance: Array,
) -> tuple[Array, ...]:
    eps, sums = jnp.finfo(triangle.dtype).eps, triangle.sums
    row = first_row(sums.factor)
    pivot, y_taken = row[..., 0], row[..., 0] * triangle.y_shift
    ones = by_column(lambda _, varies, n: (varies == 0) & (n > 0), triangle.varies, n=sums.count)
    leads = ones[..., 0]

    def of_design(_: Any, *column: Array, pivot: Array, leads: Array, anywhere: Array) -> tuple:
        row, shift, squares, variance, root_variance, ones = column
        # Only row 0 of the factor differs between the shifted columns and those given.
        below, taken = jnp.abs(squares - row**2), pivot * shift
        given = jnp.sqrt(below + (row + taken) ** 2)
        # With an intercept further on, 1 / `root_variance` bounds the centred norm from below.
        centred = jnp.where(leads, jnp.sqrt(below), jnp.where(anywhere, 1 / root_variance, given))
        # A shift is within rounding of the centre at best, so a constant column leaves that much.
        inflation = (squares + (eps * taken) ** 2) * variance
        return given * root_variance, inflation, jnp.where(ones, 0, centred), jnp.abs(taken)

    def of_fit(first: Any, *column: Array, y_taken: Array) -> tuple:
        c, beta, target, squares, centred, taken = column
        given = jnp.abs(jnp.where(first, target + y_taken, target))
        return c**2 * squares + target**2, centred * jnp.abs(beta), taken * jnp.abs(beta), given

    parts = row, triangle.x_shift, squares, variance, root_variance, ones
    collinearity, inflation, *norms = by_column(
        of_design, *parts, pivot=pivot, leads=leads, anywhere=largest(ones)
    )
    fit = shifted, coefficients, sums.target, squares, *norms
    terms, centred_terms, taken_terms, sizes = by_column(of_fit, *fit, y_taken=y_taken)
    collinearity, condition = largest(collinearity), jnp.sqrt(largest(inflation))
    dependence = jnp.where(condition < 30, condition, jnp.maximum(collinearity, condition))

    # An error e in the fitted values moves a coefficient by at most e times its `root_variance`.
    # An intercept in column 0 is allowed its own rounding too, and no error matters that is a
    # hundred thousand times below the rounding of y.
    allowed, level = 1e-4 * largest(centred_terms), jnp.abs(y_taken) + total(taken_terms)
    of_intercept = (allowed + 8 * eps * level) / (pivot * root_variance[..., 0])
    of_slopes = (allowed + 64 * eps**2 * level) / condition
    tolerance = jnp.where(leads, jnp.minimum(of_slopes, of_intercept), allowed / collinearity)
    return condition, dependence, jnp.sqrt(total(terms)), tolerance, largest(sizes)


def solve_whole(triangle: Triangle) -> Solution:
    """Solve triangles whose parts all have the same number of batch axes, with no chunks."""
    factor, target = triangle.sums[:2]
    if factor.shape[:-1] == target.shape:
        # One call, whose cost for a small factor is mostly overhead.
        identity = jnp.eye(factor.shape[-1], dtype=factor.dtype)
        solved = solve_rows(factor, stack_rows(identity, target[..., None, :]))
        inverse, shifted = solved[..., :-1, :], solved[..., -1, :]
    else:
        inverse = inverse_columns(factor)
        if triangle.columns <= platform().unrolled_columns:
            shifted = back_substitute(factor, target)
        else:
            shifted = solve_rows(factor, target[..., None, :])[..., 0, :]
    return _assessed(triangle, inverse, shifted)


def _assessed(triangle: Triangle, inverse: Array, shifted: Array) -> Solution:
    spread = variances(inverse, triangle.x_shift[..., None, :])
    return assess(triangle, shifted, *spread, total(triangle.sums.factor**2, -2))


def solve(triangle: Triangle, known: Solution | None = None) -> Solution:
    """Solve every triangle of a batch. To a solution that is `known`, this adds the derivative."""
    rank = len(triangle.batch_shape)
    if known is not None:
        known = lax.stop_gradient(known)
    found = _solve(with_batch_rank(triangle, rank), known)
    return with_batch_axes(found, rank, len(triangle.design_shape))


def solution_shapes(triangle: Triangle) -> Solution:
    """The shapes and types of a triangle's solution, with no values."""
    sums = triangle.sums
    like = sums.target, triangle.x_shift, *[sums.count] * 2, *[sums.residual] * 3
    return Solution(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like))  # type: ignore[arg-type]


def with_batch_axes(solution: Solution, rank: int, design_rank: int) -> Solution:
    """Set the number of batch axes, by adding or dropping leading axes of length one."""
    axes = rank + 1, design_rank + 1, design_rank, design_rank, rank, rank, rank
    return Solution(*map(to_rank, solution, axes))


@jax.custom_jvp
def _solve(triangle: Triangle, known: Solution | None) -> Solution:
    return _solve_in_chunks(triangle) if known is None else known


@_solve.defjvp
def _solve_jvp(primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    found = _solve(*primals)
    singular = is_singular(lax.stop_gradient(found.condition))

    def by_inverse(triangle: Triangle) -> Solution:
        # What belongs to the design must not touch y, or `vmap` over y would map its tangent alone.
        triangle = harmless(triangle, singular)
        inverse = inverse_columns(triangle.sums.factor)
        return _assessed(triangle, inverse, matvec(inverse.mT, triangle.sums.target))

    change = jax.jvp(by_inverse, primals[:1], tangents[:1])[1]
    return found, jax.tree.map(lambda x, like: x.reshape(like.shape), change, found)


def harmless(triangle: Triangle, singular: Array | None = None) -> Triangle:
    """A triangle with no NaN, and an invertible factor for the designs that are `singular`."""
    triangle = jax.tree.map(finite, triangle)
    if singular is None:
        return triangle
    identity = jnp.eye(triangle.columns, dtype=triangle.dtype)
    factor = jnp.where(*aligned(singular[..., None, None], identity, triangle.sums.factor))
    return triangle._replace(sums=triangle.sums._replace(factor=factor))


def _in_chunks(triangle: Triangle) -> Solution:
    triangle = regular(triangle)
    batch, size = triangle.batch_shape, triangle.y_shift.size
    if is_symbolic(size, triangle.columns) or triangle.design_shape != batch:
        return solve_whole(triangle)
    limit = chunk_elements() // (4 * triangle.columns**2)
    if at_most(size, max(limit, 1)):
        return solve_whole(triangle)

    def of_chunk(sets: Window) -> Solution:
        return solve_whole(jax.tree.map(lambda x: take(x, batch, sets), triangle))

    found = map_windows(of_chunk, size, limit)
    return jax.tree.map(lambda part: part.reshape(batch + part.shape[1:]), found)


def _shapes(triangle: Triangle) -> tuple[Shape, Solution]:
    design, batch = batch_axes(triangle)
    return batch, solution_shapes(with_shapes(triangle, design, batch))


_solve_in_chunks = batchwise(_in_chunks, _shapes)
