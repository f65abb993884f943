"""The fitted values and leverages of rows under a triangle, in memory that does not grow with p."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.core.batching import (
    Window,
    at_most,
    chunk_elements,
    is_symbolic,
    map_windows,
    with_rank,
)
from jaxblr.core.floats import diagonal, einsum, matvec, total
from jaxblr.core.rows import Rows
from jaxblr.linalg.kernels.substitution import inverse_columns, solve_rows
from jaxblr.linalg.solve import shifted_solution
from jaxblr.linalg.triangle import Triangle, in_columns, shifts

# Up to this many columns, substitution written out in full is one pass over the rows.
_UNROLLED = 24


def project(
    triangle: Triangle, beta: Float[Array, "*batch p"], rows: Rows
) -> tuple[Float[Array, "*design n"], Float[Array, "*batch n"]]:
    """Each row's w xᵀ(RᵀR)⁻¹x, and its weighted fitted value in the shifted columns.

    `beta` is the triangle's solution, and `rows.y` is not read. All batch ranks must be equal.
    """
    factor, (n, p) = triangle.sums.factor, rows.X.shape[-2:]
    designs = math.prod(jnp.broadcast_shapes(triangle.design_shape, rows.design_shape))
    shifted = shifted_solution(triangle, beta)
    if at_most(p, _UNROLLED) and not at_most(designs * n, p**3 // 8 - 1):
        return _substitute(factor, shifted, rows, triangle.x_shift)
    inverse = inverse_columns(factor) if at_most(8 * p, n) else None

    def of_window(window: Window) -> tuple[Array, Array]:
        some = rows.map(
            lambda part, axis: lax.dynamic_slice_in_dim(part, *window, part.ndim + axis)
        )
        X = some.shifted_X(triangle.x_shift)
        if inverse is None:
            return total(solve_rows(factor, X, transpose=True) ** 2), matvec(X, shifted)
        # Fused with the sum after it, a matrix product runs several times slower.
        white = lax.optimization_barrier(einsum("...kp,...np->...kn", inverse, X))
        return total(white**2, -2), matvec(X, shifted)

    size = designs * p
    limit = n if is_symbolic(size) else max(8 * p, chunk_elements() // max(1, size))
    return map_windows(of_window, n, limit, axis=rows.X.ndim - 2)


def predictions(
    triangle: Triangle, beta: Float[Array, "*batch p"], rows: Rows
) -> tuple[Float[Array, "*design n"], Float[Array, "*batch n"]]:
    """Each row's xᵀ(RᵀR)⁻¹x, and its fitted value."""
    variance, fitted = project(triangle, beta, rows)
    return variance, fitted + triangle.y_shift[..., None] * rows.X[..., 0]


def leverages(
    triangle: Triangle, beta: Float[Array, "*batch p"], rows: Rows
) -> tuple[Float[Array, "*design n"], Float[Array, "*batch n"]]:
    """Each row's leverage and weighted residual."""
    leverage, fitted = project(triangle, beta, rows)
    return leverage, rows.shifted_y(triangle.y_shift) - fitted


def complements(
    triangle: Triangle, base: Triangle, rows: Rows
) -> tuple[Float[Array, "*design n"], Float[Array, "*design n"], Float[Array, "*batch n"]]:
    """1 - leverage in two parts, and the residuals, for `triangle` = `base` stacked on `rows`.

    It takes O(n (n + p) p), and suits designs so wide that 1 - leverage is small and would cancel.
    It is the sum of squares of a row of I - H, where H is the hat matrix of the whole stack, and
    the parts are those of `rows` and of `base`. An error in the factor moves it to second order.
    """
    factor, prior = triangle.sums.factor, in_columns(base, shifts(triangle))
    X, y = rows.shifted_X(triangle.x_shift), rows.shifted_y(triangle.y_shift)
    influence = solve_rows(factor, solve_rows(factor, X, transpose=True))
    beta = solve_rows(factor, triangle.sums.target[..., None, :])[..., 0, :]
    identity = with_rank(jnp.eye(X.shape[-2], dtype=X.dtype), X.ndim)
    hat = (einsum("...ip,...jp->...ij", influence, block) for block in (X, prior.factor))
    of_rows, of_prior = lax.optimization_barrier(tuple(hat))
    of_rows = identity - of_rows
    residual = matvec(of_rows, y - matvec(X, beta))
    residual -= matvec(of_prior, prior.target - matvec(prior.factor, beta))
    return total(of_rows**2), total(of_prior**2), residual


def _substitute(factor: Array, shifted: Array, rows: Rows, x_shift: Array) -> tuple[Array, Array]:
    columns = rows.shifted_columns(x_shift)
    scale = 1 / diagonal(factor)
    white: list[Array] = []
    for j, column in enumerate(columns):
        known = sum(done * factor[..., k, j, None] for k, done in enumerate(white))
        white.append((column - known) * scale[..., j, None])
    if shifted.shape[:-1] == factor.shape[:-2]:
        fitted = sum(column * shifted[..., j, None] for j, column in enumerate(columns))
    else:
        fitted = matvec(rows.shifted_X(x_shift), shifted)
    return jnp.asarray(sum(part**2 for part in white)), jnp.asarray(fitted)
