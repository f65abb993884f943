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

from jaxblr.core.floats import by_column, join, largest, matvec, total
from jaxblr.core.platforms import platform
from jaxblr.core.rows import Rows
from jaxblr.linalg.centring import Centre, centred_with
from jaxblr.linalg.kernels import cholesky
from jaxblr.linalg.kernels.products import gram_of_rows
from jaxblr.linalg.solve import Solution, assess, shifted_solution, stepped
from jaxblr.linalg.summing import Summer
from jaxblr.linalg.triangle import Shifts, Sums, Triangle, shifted_row, shifts


class Checked(NamedTuple):
    """Triangles with one batch axis, their solutions, and which need more work."""

    triangle: Triangle
    solution: Solution
    close: Bool[Array, " c"]
    """The residual is so small beside the fit that it has lost its digits: `refine` it."""
    collinear: Bool[Array, " c"]


def _rows_of(triangle: Triangle) -> Array:
    return join(triangle.sums.factor, triangle.sums.target)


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
    old, base = base, centred_with(base, pilot, centre)
    row, first_target = shifted_row(old, *shifts(base))
    gram, count, log_weight = summer(shifts(base)).gram()
    if isinstance(gram, dict):
        top = [*(row[..., j] for j in range(p)), first_target]
        gram = {(i, j): x + lower[:, i, j] + top[i] * top[j] for (i, j), x in gram.items()}
        found = cholesky.unrolled(gram, base.x_shift)
    else:
        upper, few = join(row, first_target), p <= platform().eliminated_columns
        factorise = cholesky.by_elimination if few else cholesky.by_library
        factorise = cholesky.in_blocks if p <= platform().fused_columns else factorise
        found = factorise(gram + lower + upper[:, None] * upper[..., None], base.x_shift)
    factor, target, residual, squares, solution, variance, first = found
    squares, of_y = squares[..., :p], squares[..., p]
    inflation, terms, reciprocal = by_column(
        lambda _, x, v, c: (v * x, c**2 * x, 1 / x), squares, variance, solution
    )

    # Rounding in the Gram matrix is magnified by the variance inflation factors. These limits
    # allow the loss of three or four digits of the variances and of the residual sum, and keep
    # the solution within a few hundredths of its standard error in float32.
    smallest = jnp.finfo(base.dtype).tiny / jnp.finfo(base.dtype).eps
    trusted = (total(inflation) < 2000 + 32 * p) & (total(reciprocal) < 1 / smallest)
    count, before = base.sums.count + count, base.sums.residual
    magnified = jnp.maximum(3e-5 + 1e-6 * run, 1e-9 * count * largest(inflation))
    close = trusted & ((total(terms) + of_y) * magnified > residual + before)

    log_weight = base.sums.log_weight + log_weight
    sums = Sums(factor, target, jnp.maximum(residual, 0) + before, count, log_weight)
    triangle = base._replace(sums=sums, left_out=jax.tree.map(jnp.zeros_like, sums))
    solved = assess(triangle, solution, variance, first, squares)
    return Checked(triangle, solved, close, ~trusted)


def refine(
    base: Triangle, triangle: Triangle, solution: Solution, summer: Callable[[Shifts], Summer]
) -> tuple[Triangle, Solution]:
    """One step of iterative refinement of `fold_gram`'s results, from the residuals of the rows."""
    shifted = shifted_solution(triangle, solution.coefficients)
    mix = join(-shifted, jnp.ones_like(shifted[:, 0]))
    cross = summer(shifts(triangle)).cross(mix)
    upper = join(*shifted_row(base, *shifts(triangle)))[:, None]
    for rows in (_rows_of(base)[:, 1:], upper):
        misfit = matvec(rows, mix)
        cross += join(matvec(rows[..., :-1].mT, misfit), total(misfit**2))
    return stepped(triangle, solution, shifted, cross, base.sums.residual)
