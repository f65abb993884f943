"""The fast way to a triangle: the Gram matrix of centred columns, checked and refined.

A Gram matrix squares the condition number. Centring removes the usual cause of a large one, the
inverse factor measures what is left, and a pass over the residuals restores a close fit. Designs
that are collinear even so are reported, to be done again by QR.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxblr.core.floats import join, largest, matvec, total
from jaxblr.core.platforms import platform
from jaxblr.core.rows import Rows
from jaxblr.linalg.centring import Centre, centred_with
from jaxblr.linalg.kernels import cholesky
from jaxblr.linalg.kernels.products import gram_of_rows
from jaxblr.linalg.kernels.substitution import solve_rows
from jaxblr.linalg.solve import Solution, as_coefficients, assess, shifted_solution
from jaxblr.linalg.summing import Summer
from jaxblr.linalg.triangle import Shifts, Sums, Triangle, reshift, shifts


class Checked(NamedTuple):
    """Triangles with batch axes `(c, 1)`, their solutions, and which need more work."""

    triangle: Triangle
    solution: Solution
    close: Bool[Array, " c"]
    """The residual is so small beside the fit that it has lost its digits: `refine` it."""
    collinear: Bool[Array, " c"]


def _rows_of(triangle: Triangle) -> Array:
    return join(triangle.sums.factor, triangle.sums.target)[:, 0]


def fold_gram(
    base: Triangle, pilot: Rows, centre: Centre, summer: Callable[[Shifts], Summer], run: int
) -> Checked:
    """Stack designs of one response each under `base`.

    `pilot` is a few rows of each, which suggest this `centre`. No running sum of the `summer` has
    more than `run` terms.
    """
    p = base.columns
    # Shifts leave the lower rows of the base alone, so a shared base is multiplied out once.
    lower = gram_of_rows(_rows_of(base)[:, 1:])
    base = centred_with(base, pilot, centre)
    upper = join(base.sums.factor[:, 0, 0], base.sums.target[:, 0, 0])
    gram, count, log_weight = summer(shifts(base)).gram()
    if isinstance(gram, dict):
        gram = {
            (i, j): x + lower[:, i, j] + upper[:, i] * upper[:, j] for (i, j), x in gram.items()
        }
        found = cholesky.unrolled(gram, base.x_shift[:, 0])
    else:
        few = p <= platform().eliminated_columns
        factorise = cholesky.by_elimination if few else cholesky.by_library
        found = factorise(gram + lower + upper[:, None] * upper[..., None], base.x_shift[:, 0])
    factor, target, residual, squares, solution, variance, first = (x[:, None] for x in found)

    # Rounding in the Gram matrix is magnified by the variance inflation factors. These limits
    # allow the loss of three or four digits of the variances and of the residual sum, and keep
    # the solution within a few hundredths of its standard error in float32.
    inflation = variance * squares[..., :p]
    smallest = jnp.finfo(base.dtype).tiny / jnp.finfo(base.dtype).eps
    trusted = (total(inflation) < 2000 + 32 * p) & (total(1 / squares[..., :p]) < 1 / smallest)
    terms = total(solution**2 * squares[..., :p]) + squares[..., p]
    count, before = base.sums.count + count[:, None], base.sums.residual
    magnified = jnp.maximum(3e-5 + 1e-6 * run, 1e-9 * count * largest(inflation))
    close = trusted & (terms * magnified > residual + before)

    log_weight = base.sums.log_weight + log_weight[:, None]
    sums = Sums(factor, target, jnp.maximum(residual, 0) + before, count, log_weight)
    triangle = base._replace(sums=sums, left_out=jax.tree.map(jnp.zeros_like, sums))
    solved = assess(triangle, solution, variance, first, squares[..., :p])
    return Checked(triangle, solved, close[:, 0], ~trusted[:, 0])


def refine(
    base: Triangle, triangle: Triangle, solution: Solution, summer: Callable[[Shifts], Summer]
) -> tuple[Triangle, Solution]:
    """One step of iterative refinement of `fold_gram`'s results, from the residuals of the rows."""
    p, factor = base.columns, triangle.sums.factor[:, 0]
    shifted = shifted_solution(triangle, solution.coefficients)[:, 0]
    mix = join(-shifted, jnp.ones_like(shifted[:, 0]))
    cross = summer(shifts(triangle)).cross(mix)
    upper = _rows_of(reshift(base, *shifts(triangle)))[:, :1]
    for rows in (_rows_of(base)[:, 1:], upper):
        misfit = matvec(rows, mix)
        cross += join(matvec(rows[..., :p].mT, misfit), total(misfit**2))
    step = solve_rows(factor, cross[:, None, :p], transpose=True)
    residual = jnp.maximum(cross[:, None, p] - total(step**2), 0) + base.sums.residual
    sums = triangle.sums._replace(target=matvec(factor, shifted)[:, None] + step, residual=residual)
    better = as_coefficients(shifted[:, None] + solve_rows(factor, step), *shifts(triangle))
    return triangle._replace(sums=sums), solution._replace(coefficients=better)
