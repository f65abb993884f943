"""The safe way to a triangle: QR factorisation, for any rank and any condition number."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxblr.core.batching import Window, is_symbolic, map_windows, take
from jaxblr.core.floats import by_column, einsum, join, stack_rows, total, vector_of
from jaxblr.core.platforms import platform
from jaxblr.core.rows import Rows, shifted
from jaxblr.linalg.centring import (
    centre,
    centre_of_rows,
    centred_with,
    common_shifts,
    guess_centre,
    pilot_size,
)
from jaxblr.linalg.kernels.householder import thin_qr, triangularise
from jaxblr.linalg.merging import merge_triangles, running_totals
from jaxblr.linalg.source import Source
from jaxblr.linalg.triangle import Sums, Triangle, broadcast, reshift

_PILOT = 16


def qr_block(columns: int) -> int:
    """The most rows in one factorisation. The error of its sums grows with their length."""
    return max(4096, 4 * columns)


def fold_qr(base: Triangle, source: Source, room: int) -> Triangle:
    """Stack designs under `base`, factoring each once for all its responses.

    Long designs go in blocks. An accelerator takes as many at once as `room` numbers allow, and
    merges them as a tree: this is the tall-skinny QR of Demmel, Grigori, Hoemmen and Langou.
    """
    responses = max(source.rows.y.shape[len(source.shape)], base.y_shift.shape[1])
    p, limit = base.columns, qr_block(base.columns)

    def factor(base: Triangle, read: Callable[..., Rows]) -> Triangle:
        return fold_block(base, read()) if responses == 1 else _many(base, read, responses, room)

    if source.length <= limit:
        return factor(base, source.read_all)
    nothing = jax.tree.map(lambda part: jnp.zeros_like(part[:1, :1]), base)
    # CUDA factors matrices together only if they have at most 128 rows for each one of them.
    leaf = limit if responses > 1 else limit // 8 + p
    leaves = min(room // (source.count * (p + responses)), source.length) // leaf
    if not platform().parallel or leaves < 2:
        return source.reduce(lambda read: factor(nothing, read), merge_triangles, limit, 1, base)

    def by_tree(read: Callable[..., Rows]) -> Triangle:
        def side_by_side(part: Array) -> Array:
            part = jnp.broadcast_to(part, (source.count, *part.shape[1:]))
            part = part.reshape(*part.shape[:2], leaves, -1, *part.shape[3:])
            return jnp.moveaxis(part, 2, 0).reshape(-1, part.shape[1], *part.shape[3:])

        parts = factor(nothing, lambda *some: jax.tree.map(side_by_side, read(*some)))
        designs = leaves * source.count
        parts = broadcast(parts, (designs, 1), (designs, parts.y_shift.shape[1]))
        parts = jax.tree.map(lambda x: x.reshape(leaves, -1, *x.shape[1:]), parts)
        return jax.tree.map(lambda x: x[-1], running_totals(parts, merge_triangles, True))

    return source.reduce(by_tree, merge_triangles, leaves * leaf, leaves, base)


def fold_block(base: Triangle, rows: Rows) -> Triangle:
    """One factorisation of the rows under `base`, for each response. Batch axes broadcast."""
    base, p = _centred(base, rows), base.columns
    earlier = join(base.sums.factor, base.sums.target)
    R = triangularise(_heavy_first(rows, rows.columns(base.x_shift, base.y_shift).mT, earlier))
    return _finish(base, rows, R[..., :p, :p], R[..., :p, p], R[..., p, p] ** 2)


def _centred(base: Triangle, rows: Rows) -> Triangle:
    """Where all rows weigh the same, a few spaced ones locate their centre."""
    if rows.weights() is not None or is_symbolic(n := rows.X.shape[-2]) or n < 2 * _PILOT:
        return centred_with(base, rows)
    stride = n // _PILOT
    pilot = rows.map(lambda part, axis: lax.slice_in_dim(part, 0, n, stride, part.ndim + axis))
    return centred_with(base, pilot, guess_centre(pilot, stride))


def _heavy_first(rows: Rows, new: Array, earlier: Array) -> Array:
    """Stack the `new` rows on the `earlier` ones of a triangle.

    Reflections blur a light row that stands above heavy ones, so a weak prior goes last. Weights
    can make any row heavy. Zeros on top then make the order immaterial (Björck and Paige, 1992).
    """
    stacked = stack_rows(new, earlier)
    return stacked if rows.weight is None else stack_rows(jnp.zeros_like(earlier), stacked)


def _finish(base: Triangle, rows: Rows, factor: Array, target: Array, residual: Array) -> Triangle:
    (count, log_weight), old = rows.totals(), base.sums
    sums = Sums(
        factor, target, old.residual + residual, old.count + count, old.log_weight + log_weight
    )
    return base._replace(sums=sums, left_out=jax.tree.map(jnp.zeros_like, sums))


def _many(base: Triangle, read: Callable[..., Rows], responses: int, room: int) -> Triangle:
    """Factor each design once, and project all its responses on Q."""
    p, design_rows = base.columns, read(Window(0, 1))
    of_design = centre_of_rows(design_rows)
    centred = centred_with(base, design_rows, of_design)
    x_shift = centred.x_shift
    X, n = design_rows.shifted_X(x_shift), design_rows.X.shape[-2]
    Q, factor = thin_qr(_heavy_first(design_rows, X, centred.sums.factor)[:, 0])
    Q, Q_base = Q[:, -n - p : -p], Q[:, -p:]
    fused = p <= platform().unrolled_columns
    # A few rows that are present locate each response well enough, and save a pass over y.
    lead = jnp.broadcast_to(design_rows.weigh(design_rows.X[..., 0]), (len(Q), 1, n))
    _, best = lax.top_k(jnp.abs(lead), min(pilot_size(design_rows), lead.shape[-1]))

    def pilot(rows: Rows) -> Array:
        parts = jax.tree.map(
            lambda part: jnp.take_along_axis(part, best, -1, mode="clip"),
            (rows.X[..., 0], rows.y, rows.weight, rows.mask),
        )
        return centre_of_rows(Rows(parts[0][..., None], *parts[1:])).y

    def project(window: Window) -> tuple[Array, Array, Array]:
        def cut(leaf: Array) -> Array:
            return take(leaf, leaf.shape[:1], Window(0, len(leaf)), window)

        start, rows = jax.tree.map(cut, base), read(window)
        y_shift = common_shifts(centre(start), of_design._replace(y=pilot(rows))).y
        top = reshift(start, x_shift, y_shift).sums.target
        y = rows.shifted_y(y_shift)
        if fused:
            sums = _fused_projection(rows, y_shift, Q)
            of_top = (
                by_column(lambda _, t, q: t * q, top, Q_base[:, None, :, j]) for j in range(p)
            )
            along = [sums[..., j] + total(products) for j, products in enumerate(of_top)]
            target, squares = vector_of(along), sums[..., p]
        else:
            target = einsum("ckn,cnp->ckp", y, Q) + einsum("ckn,cnp->ckp", top, Q_base)
            squares = total(y**2)
        of_top, fitted = map(total, by_column(lambda _, a, b: (a**2, b**2), top, target))
        squares += of_top
        residual = squares - fitted
        # That difference keeps its digits unless the fit is close.
        close = residual < (5e-4 + 2e-6 * (n + p)) * squares

        def explicit(some: Window) -> Array:
            def of(x: Array) -> Array:
                return take(x, x.shape[:1], Window(0, len(x)), some)

            # Worked out afresh, so that the ordinary path stores nothing for this one.
            shift, own, old = jax.tree.map(of, (y_shift, rows, start))
            blocks = (
                (reshift(old, x_shift, shift).sums.target, Q_base),
                (own.shifted_y(shift) if fused else of(y), Q),
            )
            along = sum(einsum("ckn,cnp->ckp", *pair) for pair in blocks) if fused else of(target)
            misfits = (y - einsum("ckp,cnp->ckn", along, basis) for y, basis in blocks)
            return jnp.asarray(sum(total(misfit**2) for misfit in misfits))

        def again() -> Array:
            return jnp.where(close, map_windows(explicit, window.size, limit, axis=1), residual)

        return target, lax.cond(close.any(), again, lambda: residual), y_shift

    # Fused, the projection stores no copy of y, and needs no chunks.
    limit = room // (len(Q) * (n + p))
    target, residual, y_shift = map_windows(project, responses, responses if fused else limit, 1)
    shifted = centred._replace(y_shift=y_shift)
    return _finish(shifted, design_rows, factor[:, None], target, residual)


def _fused_projection(rows: Rows, y_shift: Array, Q: Array) -> Array:
    """Each shifted response times each column of Q and times itself, with no stored copy of it."""
    n, p = rows.X.shape[-2:]
    shape = *y_shift.shape, p + 1, n

    def spread(part: Array) -> Array:
        return lax.broadcast_in_dim(part, shape, (0, 1, 3))

    lead, lead_low = jax.tree.map(lambda X: X[..., 0], (rows.X, rows.X_low))
    y, low, lead, lead_low, *rest = jax.tree.map(
        spread, (rows.y, rows.y_low, lead, lead_low, *rows[2:4])
    )
    y = shifted(y, lax.broadcast_in_dim(y_shift, shape, (0, 1)), lead, low, lead_low)
    y = Rows(lead, y, *rest).weigh(y)
    other = jnp.pad(Q.mT, ((0, 0), (0, 1), (0, 0)))[:, None]
    other = jnp.where(lax.broadcasted_iota(jnp.int32, shape, 2) == p, y, other)
    # Without the barrier, XLA makes a reduction of its own for each slice that is taken.
    return lax.optimization_barrier((y * other).sum(-1))
