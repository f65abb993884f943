"""The fast way to a triangle: the Gram matrix of centred columns, checked and refined.

A Gram matrix squares the condition number. Centring removes the usual cause of a large one, the
inverse factor measures what is left, and a pass over the residuals restores a close fit. Designs
that are collinear even so are reported as untrusted.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxblr.numerics.batching import Tree, even_size, select
from jaxblr.numerics.cholesky import factorise
from jaxblr.numerics.floats import (
    add_compensated,
    einsum,
    join,
    largest,
    matvec,
    total,
)
from jaxblr.numerics.rows import Rows, Source
from jaxblr.numerics.solve import assess, solve_rows
from jaxblr.numerics.triangle import (
    Centre,
    Sums,
    Triangle,
    centre,
    common_shifts,
    from_sums,
    reshift,
)

# The shifted and weighted columns of [X y]: a list if they are few.
Columns = Array | list[Array]


def _is_narrow(X: Array) -> bool:
    """Whether one pass with a running sum for each product beats a matrix product."""
    return X.shape[-1] <= (8 if X.dtype == jnp.float64 else 6)


def fold_even(base: Triangle, source: Source, block: int) -> tuple[Triangle, Bool[Array, " c"]]:
    """`fold_gram` for designs of one length, read `block` rows at a time."""
    stride = -(-source.length // pilot_size(source.rows))
    pilot = guess_centre(jax.tree.map(lambda part: part[:, :, ::stride], source.read()), stride)
    run = min(source.length, segment(base.columns))
    return fold_gram(base, pilot, partial(_row_summer, source, block), run)


def fold_gram(
    base: Triangle, pilot: Centre, summer: Callable[[Array, Array], Callable], run: int
) -> tuple[Triangle, Bool[Array, " c"]]:
    """Stack designs of one response each under `base`, and say which results to trust.

    `summer(*shifts)(function, *own)` sums `function(rows, columns, *own)` over each design's rows,
    in running sums of at most `run` terms. `own` are arrays with an entry for each design.
    """
    p = base.columns
    # Shifts leave the lower rows of the base alone, so a shared base is multiplied out once.
    lower = join(base.sums.factor, base.sums.target)[:, 0, 1:]
    base = reshift(base, *common_shifts(centre(base), pilot))
    upper = join(base.sums.factor[:, 0, 0], base.sums.target[:, 0, 0])
    shifts = base.x_shift, base.y_shift
    sum_rows = summer(*shifts)
    gram, count, log_weight = sum_rows(lambda rows, A: (_gram(A), *rows.totals()))
    gram = gram[:, 0] + _products(lower) + upper[:, None] * upper[..., None]
    factor, target, residual, squares, solution, variance, first = factorise(
        gram, base.x_shift[:, 0]
    )

    # Rounding in the Gram matrix is magnified by the variance inflation factors. These limits
    # allow the loss of three or four digits of the variances and of the residual sum, and keep
    # the solution within a few hundredths of its standard error in float32.
    inflation = variance * squares[:, :p]
    smallest = jnp.finfo(gram.dtype).tiny / jnp.finfo(gram.dtype).eps
    trusted = (total(inflation) < 2000 + 32 * p) & (total(1 / squares[:, :p]) < 1 / smallest)
    terms = total(solution**2 * squares[:, :p]) + squares[:, p]
    count, before = base.sums.count + count, base.sums.residual[:, 0]
    of_residual = 3e-5 + 1e-6 * run
    magnified = jnp.maximum(of_residual, 1e-9 * count[:, 0] * largest(inflation))
    close = trusted & (terms * magnified > residual + before)

    def refine() -> tuple[Array, ...]:
        mix = join(-solution, jnp.ones_like(residual))
        cross = sum_rows(lambda _, A, mix: _cross(A, mix), mix)[:, 0]
        for rows in (lower, upper[:, None]):
            misfit = matvec(rows, mix)
            cross += join(matvec(rows[..., :p].mT, misfit), total(misfit**2))
        step = solve_rows(factor, cross[:, None, :p], transpose=True)[:, 0]
        better = (
            matvec(factor, solution) + step,
            cross[:, p] - total(step**2),
            solution + solve_rows(factor, step[:, None])[:, 0],
        )
        return select(close, better, (target, residual, solution))

    target, residual, solution = lax.cond(close.any(), refine, lambda: (target, residual, solution))
    known = assess(
        solution, variance, first, squares[:, :p], factor[:, 0], target, *(s[:, 0] for s in shifts)
    )
    parts = (factor, target, jnp.maximum(residual, 0) + before), known
    parts, known = jax.tree.map(lambda part: part[:, None], parts)
    sums = Sums._make((*parts, count, base.sums.log_weight + log_weight))
    return from_sums(sums, *shifts)._replace(known=known), trusted


def pilot_size(rows: Rows) -> int:
    """How many spaced rows locate the centre well enough."""
    return 4 if rows.mask is None else 8


def guess_centre(rows: Rows, stride: Array | int) -> Centre:
    """The centre of every `stride`-th row, where column 0 looks like an intercept; else zero."""
    found = rows.centre()
    ones = rows.weigh(jnp.ones_like(rows.X[..., 0]))
    along = total(ones * rows.weigh(rows.X[..., 0]))
    level = along**2 > 0.95 * total(ones**2) * found.weight
    return Centre(
        found.weight * jnp.asarray(stride, ones.dtype),
        jnp.where(level[..., None], found.x, 0),
        jnp.where(level, found.y, 0),
    )


def segment(columns: int) -> int:
    """The most rows in one running sum, whose error grows with its length."""
    return max(512, 8 * columns)


def _row_summer(source: Source, block: int, x_shift: Array, y_shift: Array) -> Callable:
    """Make a function that sums `function(rows, columns)` over segments of the rows.

    Segments lie along the second batch axis.
    """
    n, p = source.rows.X.shape[-2:]
    segments = -(-even_size(n, block) // segment(p))

    def cut(part: Array) -> Array:
        return part.reshape(len(part), segments, -1, *part.shape[3:])

    def prepare(read: Callable[..., Rows]) -> tuple[Rows, Columns]:
        rows = jax.tree.map(cut, read())
        return rows, columns_of(rows, x_shift, y_shift)

    def over_segments(parts: Tree) -> Tree:
        # Fused with this sum, a matrix product runs several times slower.
        parts = lax.optimization_barrier(parts) if segments > 1 else parts
        return jax.tree.map(lambda part: total(part, 1)[:, None], parts)

    if block >= n and not _is_narrow(source.rows.X):
        # One tile holds everything, so a second pass can use it again.
        tile = prepare(partial(source.whole, segments))
        return lambda function, *own: over_segments(function(*tile, *own))

    def sum_rows(function: Callable[..., Tree], *own: Array) -> Tree:
        def of_block(read: Callable[..., Rows]) -> tuple[Tree, Tree]:
            high = over_segments(function(*prepare(read), *own))
            return high, jax.tree.map(jnp.zeros_like, high)

        return source.reduce(of_block, lambda a, b: add_compensated(*a, b[0]), block, segments)[0]

    return sum_rows


def columns_of(rows: Rows, x_shift: Array, y_shift: Array) -> Columns:
    if not _is_narrow(rows.X):
        return rows.columns(x_shift, y_shift)
    return list(jnp.broadcast_arrays(*rows.shifted_columns(x_shift), rows.shifted_y(y_shift)))


def _sum_each(terms: list[Array]) -> Array:
    """Sum several arrays over their last axis in one pass, and stack the sums."""
    zeros = [np.zeros((), terms[0].dtype)] * len(terms)
    sums = lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), (terms[0].ndim - 1,))
    return jnp.stack(sums)


def _products(rows: Float[Array, "c k q"]) -> Float[Array, "c q q"]:
    if rows.shape[1] <= 8:
        return total(rows[..., None] * rows[:, :, None], 1)
    return einsum("cki,ckj->cij", rows, rows)


def _gram(A: Columns) -> Float[Array, "c m q q"]:
    if not isinstance(A, list):
        return einsum("cmin,cmjn->cmij", A, A)
    upper = np.triu_indices(len(A))
    sums = _sum_each([A[i] * A[j] for i, j in zip(*upper, strict=True)])
    position = np.zeros((len(A), len(A)), np.int32)
    position[upper] = position[upper[::-1]] = np.arange(len(sums))
    return sums[position].transpose(2, 3, 0, 1)


def _cross(A: Columns, mix: Float[Array, "c q"]) -> Float[Array, "c m q"]:
    """The products of the residuals `A mix` with each column of X, then with themselves."""
    if not isinstance(A, list):
        misfit = total(A * mix[:, None, :, None], -2)
        return join(total(A * misfit[..., None, :])[..., :-1], total(misfit**2))
    misfit = sum((x * mix[:, j, None, None] for j, x in enumerate(A[:-1])), A[-1])
    return _sum_each([column * misfit for column in (*A[:-1], misfit)]).transpose(1, 2, 0)
