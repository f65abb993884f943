"""Orthogonal ways to a triangle, which hold for any rank and any condition number."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.numerics.batching import Window, chunk_elements, map_windows, take, with_rank
from jaxblr.numerics.floats import (
    add_compensated,
    diagonal,
    einsum,
    join,
    largest,
    nonzero,
    stack_rows,
    total,
)
from jaxblr.numerics.rows import Rows, Source
from jaxblr.numerics.triangle import (
    Sums,
    Triangle,
    broadcast,
    centre,
    common_shifts,
    from_sums,
    reshift,
)


@jax.jit
def merge_triangles(first: Triangle, second: Triangle) -> Triangle:
    """Stack two triangles and re-triangularise. `first` keeps what rounding has left out of it."""
    shifts = common_shifts(centre(first), centre(second))
    rest = reshift(second, *shifts).sums
    # Counts past 2^24 are only exact with their low parts.
    first = first._replace(low=first.low._replace(count=first.low.count + second.low.count))
    return _reflect(reshift(first, *shifts), rest)


def fold_few(base: Triangle, rows: Rows) -> Triangle:
    """Stack n rows under a triangle in O(n p²), keeping what rounding leaves out."""
    base = _centred(base, rows)
    X, y = rows.shifted_X(base.x_shift), rows.shifted_y(base.y_shift)
    return _reflect(base, Sums(X, y, jnp.zeros_like(base.y_shift), *rows.totals()))


def _reflect(triangle: Triangle, rows: Sums) -> Triangle:
    """Absorb `rows`, whose factor has any number of rows, with one reflection for each column.

    A row of the triangle changes by an increment that is small when the new rows are, and that is
    accurate relative to its own size. So a million updates round no worse than one.
    """
    triangle = broadcast(triangle, triangle.design_shape, triangle.batch_shape)
    old = triangle.sums
    index = jnp.arange(triangle.columns, dtype=jnp.int32)
    columns = with_rank(index, triangle.x_shift.ndim)

    def step(rest: tuple[Array, Array], at: tuple[Array, ...]) -> tuple[tuple, tuple]:
        (X, y), (k, row, target) = rest, at
        x = lax.dynamic_index_in_dim(X, k, -1, False, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, k, -1, allow_negative_indices=False)
        scale = nonzero(jnp.maximum(largest(jnp.abs(x))[..., None], pivot))
        x, pivot = x / scale, pivot / scale
        squares = total(x * x)[..., None]
        length = nonzero(jnp.sqrt(pivot * pivot + squares))
        growth, x, lever = squares / (length + pivot) / length, x / length, x / (length + pivot)
        to_row = jnp.where(columns >= k, total(x[..., None] * X, -2) - growth * row, 0)
        to_target = total(x * y) - growth[..., 0] * target
        X = X - lever[..., None] * (2 * row + to_row)[..., None, :]
        return (X, y - lever * (2 * target + to_target)[..., None]), (to_row, to_target)

    start = (
        jnp.broadcast_to(rows.factor, triangle.design_shape + rows.factor.shape[-2:]),
        jnp.broadcast_to(rows.target, triangle.batch_shape + rows.target.shape[-1:]),
    )
    by_row = (index, jnp.moveaxis(old.factor, -2, 0), jnp.moveaxis(old.target, -1, 0))
    (_, misfit), (to_factor, to_target) = lax.scan(step, start, by_row)
    increment = rows._replace(
        factor=jnp.moveaxis(to_factor, 0, -2),
        target=jnp.moveaxis(to_target, 0, -1),
        residual=rows.residual + total(misfit**2),
    )
    sums, low = add_compensated(old, triangle.low, increment)
    return from_sums(sums, triangle.x_shift, triangle.y_shift, low)


def fold_qr(base: Triangle, source: Source) -> Triangle:
    """Stack designs under `base` by QR factorisation, once for all the responses of each."""
    responses = max(source.rows.y.shape[len(source.shape)], base.y_shift.shape[1])
    nothing = jax.tree.map(jnp.zeros_like, base)
    limit = qr_block(base.columns)
    on_top = base if source.length <= limit else nothing

    def of_block(read: Callable[..., Rows]) -> Triangle:
        return _one_response(on_top, read()) if responses == 1 else _many(on_top, read, responses)

    return source.reduce(of_block, merge_triangles, limit, initial=base)


def qr_block(columns: int) -> int:
    """The most rows in one factorisation. The error of its sums grows with their length."""
    return max(4096, 4 * columns)


def _with_positive_diagonal(factor: Array, target: Array) -> tuple[Array, Array]:
    flip = diagonal(factor) < 0
    return jnp.where(flip[..., None], -factor, factor), jnp.where(flip, -target, target)


def _finish(base: Triangle, rows: Rows, factor: Array, target: Array, residual: Array) -> Triangle:
    count, log_weight = rows.totals()
    old = base.sums
    sums = Sums(
        *_with_positive_diagonal(factor, target),
        old.residual + residual,
        old.count + count,
        old.log_weight + log_weight,
    )
    return from_sums(sums, base.x_shift, base.y_shift)


def _centred(base: Triangle, rows: Rows) -> Triangle:
    return reshift(base, *common_shifts(centre(base), rows.centre()))


def _one_response(base: Triangle, rows: Rows) -> Triangle:
    base, p = _centred(base, rows), base.columns
    top = join(base.sums.factor, base.sums.target)
    A = stack_rows(top, rows.columns(base.x_shift, base.y_shift).mT)
    R = jnp.triu(jnp.linalg.qr(A, mode="raw")[0].mT[..., : p + 1, :])
    return _finish(base, rows, R[..., :p, :p], R[..., :p, p], R[..., p, p] ** 2)


def _many(base: Triangle, read: Callable[..., Rows], responses: int) -> Triangle:
    p, design_rows = base.columns, read(Window(0, 1))
    of_design, of_base = design_rows.centre(), centre(base)
    x_shift, _ = common_shifts(of_base, of_design)
    top = reshift(base, x_shift, base.y_shift).sums.factor
    Q, factor = _thin_qr(stack_rows(top, design_rows.shifted_X(x_shift))[:, 0])
    # A few rows that are present locate each response well enough, and save a pass over y.
    lead = jnp.broadcast_to(design_rows.weigh(design_rows.X[..., 0]), (len(Q), 1, Q.shape[1] - p))
    _, best = lax.top_k(jnp.abs(lead), min(8, lead.shape[-1]))

    def sample(values: Array) -> Array:
        return jnp.take_along_axis(values, best, -1, mode="clip")

    def pilot(rows: Rows) -> Array:
        few = Rows(sample(rows.X[..., 0])[..., None], *jax.tree.map(sample, rows[1:]))
        return few.centre().y

    def project(window: Window) -> tuple:
        def cut(leaf: Array) -> Array:
            return take(leaf, leaf.shape[:1], Window(0, len(leaf)), window)

        start, rows = jax.tree.map(cut, base), read(window)
        _, y_shift = common_shifts(centre(start), of_design._replace(y=pilot(rows)))
        blocks = (
            (reshift(start, x_shift, y_shift).sums.target, Q[:, :p]),
            (rows.shifted_y(y_shift), Q[:, p:]),
        )
        target = sum(einsum("ckn,cnp->ckp", y, basis) for y, basis in blocks)
        squares = sum(total(y**2) for y, _ in blocks)
        residual = squares - total(target**2)
        # That difference keeps its digits unless the fit is close.
        close = residual < (5e-4 + 2e-6 * Q.shape[1]) * squares

        def explicit() -> Array:
            misfits = (y - einsum("ckp,cnp->ckn", target, basis) for y, basis in blocks)
            return jnp.where(close, sum(total(misfit**2) for misfit in misfits), residual)

        return target, lax.cond(close.any(), explicit, lambda: residual), y_shift

    limit = chunk_elements() // (len(Q) * Q.shape[1])
    target, residual, y_shift = map_windows(project, responses, limit, axis=1)
    shifted = base._replace(x_shift=x_shift, y_shift=y_shift)
    return _finish(shifted, design_rows, factor[:, None], target, residual)


def _thin_qr(A: Float[Array, "c n p"]) -> tuple[Float[Array, "c n p"], Float[Array, "c p p"]]:
    """Q and R. Q is multiplied out here, since CUDA would form it one matrix at a time."""
    n, p = A.shape[-2:]
    packed, tau = jnp.linalg.qr(A, mode="raw")
    identity = jnp.eye(n, p, dtype=A.dtype)[None]
    V = jnp.tril(packed.mT, -1) + identity
    # The reflectors' product is I - V T Vᵀ, where (I + diag(tau) triu(VᵀV, 1)) T = diag(tau).
    coupling = tau[..., None] * jnp.triu(einsum("cni,cnj->cij", V, V), 1)
    weights = lax.linalg.triangular_solve(
        coupling, tau[..., None] * V[:, :p].mT, left_side=True, unit_diagonal=True
    )
    return identity - einsum("cni,cij->cnj", V, weights), jnp.triu(packed.mT[:, :p])
