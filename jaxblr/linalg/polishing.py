"""Mend the solution of collinear columns, by iterative refinement in twice the precision.

Rounding tilts such columns towards the residuals, so QR alone misses the solution by about the
condition number times eps, in standard deviations. The product Xᵀr of the columns as given with the
residuals measures that miss, if none of its digits is lost (Björck, 1967).
"""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxblr.core.batching import Window, map_windows, take
from jaxblr.core.floats import add_two_floats, exact_sum_of_products, join, matvec, total
from jaxblr.core.rows import Rows
from jaxblr.linalg.solve import Solution, is_singular, shifted_solution, stepped
from jaxblr.linalg.source import Source
from jaxblr.linalg.triangle import Triangle, as_given, in_columns, shifts


def needs_polish(base: Triangle, solution: Solution) -> Bool[Array, "*design"]:
    """Where it helps. A base that holds rows has a tilt of its own, which nothing can measure."""
    tilted = solution.condition * jnp.finfo(base.dtype).eps > 1 / 200
    return tilted & ~is_singular(solution.condition) & (base.sums.count == 0)


def polish(
    base: Triangle, source: Source, triangle: Triangle, solution: Solution, room: int
) -> tuple[Triangle, Solution]:
    """The `triangle` of `source` under `base`, and its `solution`, both made better."""
    x_shift, shifted = triangle.x_shift, shifted_solution(triangle, solution.coefficients)
    prior = in_columns(base, shifts(triangle))
    prior_misfit, prior_rows = prior.target - matvec(prior.factor, shifted), as_given(base).factor
    block = max(1, min(source.length, room // (source.count * base.columns)))

    def products(responses: Window) -> Array:
        """Xᵀr, then rᵀr, where r is the residuals of the rows and of the prior."""
        beta, y_shift, misfit = (
            take(x, x.shape[:1], Window(0, len(x)), responses)
            for x in (shifted, triangle.y_shift, prior_misfit)
        )

        def of_block(read: Callable[..., Rows]) -> tuple[Array, Array]:
            rows = read(responses)
            r = rows.shifted_y(y_shift) - matvec(rows.shifted_X(x_shift), beta)
            present, weighted = rows.present()[..., None], rows.weigh(r)[..., None]
            high, low = exact_sum_of_products(jnp.where(present, rows.X, 0), weighted)
            if rows.X_low is not None:
                low += total(jnp.where(present, rows.X_low, 0) * weighted, -2)
            return join(high, total(r**2)), join(low, 0 * high[..., 0])

        high, low = exact_sum_of_products(prior_rows, misfit[..., None])
        of_prior = join(high, total(misfit**2)), join(low, 0 * high[..., 0])
        return jnp.add(*source.reduce(of_block, add_two_floats, block, 1, of_prior))

    limit = room // (source.count * base.columns * block)
    cross = map_windows(products, shifted.shape[1], limit, axis=1)
    cross = join(cross[..., :-1] - x_shift * cross[..., :1], cross[..., -1])
    mended = triangle._replace(polished=jnp.ones_like(triangle.polished))
    return stepped(mended, solution, shifted, cross, base.sums.residual)
