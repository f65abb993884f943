"""The leverages and residuals of the rows that a triangle holds."""

from jaxtyping import Array, Float

from jaxblr.numerics.floats import matvec, total
from jaxblr.numerics.rows import Rows
from jaxblr.numerics.solve import solve_rows
from jaxblr.numerics.triangle import Triangle


def leverages(
    triangle: Triangle, rows: Rows
) -> tuple[Float[Array, "*design n"], Float[Array, "*batch n"]]:
    """Each row's w xᵀ(RᵀR)⁻¹x and weighted residual. All batch ranks must be equal."""
    white = solve_rows(triangle.sums.factor, rows.shifted_X(triangle.x_shift), transpose=True)
    return total(white**2), rows.shifted_y(triangle.y_shift) - matvec(white, triangle.sums.target)
