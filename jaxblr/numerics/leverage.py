"""The fitted values and leverages of rows under a triangle, in memory that does not grow with p."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.numerics.batching import Window, chunk_elements, map_windows, with_rank
from jaxblr.numerics.floats import diagonal, einsum, matvec, total
from jaxblr.numerics.rows import Rows
from jaxblr.numerics.solve import inverse_columns, solve, solve_rows
from jaxblr.numerics.triangle import Triangle, is_first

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
    shifted = _shifted(triangle, with_rank(beta, triangle.sums.target.ndim))
    if p <= _UNROLLED and designs * n >= p**3 // 8:
        return _substitute(factor, shifted, rows, triangle.x_shift)
    inverse = inverse_columns(factor) if n >= 8 * p else None

    def of_window(window: Window) -> tuple[Array, Array]:
        axis = rows.X.ndim - 2
        some = jax.tree.map(lambda part: lax.dynamic_slice_in_dim(part, *window, axis), rows)
        X = some.shifted_X(triangle.x_shift)
        if inverse is None:
            return total(solve_rows(factor, X, transpose=True) ** 2), matvec(X, shifted)
        # Fused with the sum after it, a matrix product runs several times slower.
        white = lax.optimization_barrier(einsum("...kp,...np->...kn", inverse, X))
        return total(white**2, -2), matvec(X, shifted)

    limit = max(8 * p, chunk_elements() // max(1, designs * p))
    return map_windows(of_window, n, limit, axis=rows.X.ndim - 2)


def leverages(
    triangle: Triangle, rows: Rows
) -> tuple[Float[Array, "*design n"], Float[Array, "*batch n"]]:
    """Each row's leverage and weighted residual."""
    leverage, fitted = project(triangle, solve(triangle).coefficients, rows)
    return leverage, rows.shifted_y(triangle.y_shift) - fitted


def _shifted(triangle: Triangle, beta: Array) -> Float[Array, "*batch p"]:
    """Shifts change coefficient 0 alone, which row 0 of the triangle gives back."""
    row = triangle.sums.factor[..., 0, :]
    others = jnp.where(is_first(beta), 0, beta)
    first = (triangle.sums.target[..., 0] - total(row * others)) / row[..., 0]
    return jnp.where(is_first(beta), first[..., None], beta)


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
