"""Choose the shifts: where rows and triangles are centred, and which columns are intercepts."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.core.batching import at_most
from jaxblr.core.floats import FEW, by_column, einsum, finite, join, largest, nonzero, total
from jaxblr.core.platforms import platform
from jaxblr.core.rows import Rows
from jaxblr.linalg.triangle import Shifts, Triangle, is_first, reshift


class Centre(NamedTuple):
    """The projections of the other columns on column 0, whose squared norm is `weight`."""

    weight: Float[Array, "*design"]
    x: Float[Array, "*design p"]
    y: Float[Array, "*batch"]


def centre(triangle: Triangle) -> Centre:
    """Where the rows of a triangle are centred."""
    row = triangle.sums.factor[..., 0, :]
    pivot = nonzero(row[..., 0])
    return Centre(
        row[..., 0] ** 2,
        by_column(lambda _, shift, x, by: shift + x / by, triangle.x_shift, row, by=pivot),
        triangle.y_shift + triangle.sums.target[..., 0] / pivot,
    )


def centre_of_rows(rows: Rows) -> Centre:
    lead = rows.weigh(rows.X[..., 0])
    if not at_most(rows.X.shape[-2], FEW) and rows.X.shape[:-1] == rows.y.shape:
        # Summed as distances from row 0, a column far from zero is centred to its last digit.
        A, anchored = join(rows.X, rows.y), (rows.X[..., 0, 0] == 1) & rows.present()[..., 0]
        anchor = jnp.where(anchored[..., None] & ~is_first(A[..., 0, :]), A[..., 0, :], 0)
        # One product compiles in a fraction of the time that three sums take.
        sums = einsum("...n,...nq->...q", lead, rows.weigh(A - anchor[..., None, :] * A[..., :1]))
        means = anchor + sums / nonzero(sums[..., :1])
        return Centre(sums[..., 0], means[..., :-1], means[..., -1])
    weight = total(lead * lead)

    def along(_: Any, x: Array, lead: Array, weight: Array) -> Array:
        return total(rows.weigh(x) * lead, rows.y.ndim - 1) / nonzero(weight)

    x = by_column(along, rows.X, lead=lead, weight=weight)
    return Centre(weight, x, along(False, rows.y, lead, weight))


def pilot_size(rows: Rows) -> int:
    """How many spaced rows locate the centre well enough."""
    return (
        8 if rows.mask is not None else 2 if platform().parallel and rows.X.shape[-2] < 256 else 4
    )


def guess_centre(rows: Rows, stride: Array | int) -> Centre:
    """The centre of every `stride`-th row, where column 0 looks like an intercept; else zero."""
    found = centre_of_rows(rows)
    ones = rows.weigh(jnp.ones_like(rows.X[..., 0]))
    along = total(ones * rows.weigh(rows.X[..., 0]))
    level = along**2 > 0.95 * total(ones**2) * found.weight
    return Centre(
        found.weight * jnp.asarray(stride, ones.dtype),
        by_column(lambda _, x, kept: jnp.where(kept, x, 0), found.x, kept=level),
        jnp.where(level, found.y, 0),
    )


def varying_columns(rows: Rows) -> Float[Array, "*design p"]:
    """1 for each column that holds anything but ones in a row that is present."""
    axis, dtype = rows.y.ndim - 1, rows.X.dtype
    varies = by_column(
        lambda _, x, kept: largest((x != 1) & kept, axis), rows.X, kept=rows.present()
    )
    # Without the barrier, each later user would go back to the rows.
    return by_column(lambda _, x: lax.optimization_barrier(x).astype(dtype), varies)


def centred_with(base: Triangle, rows: Rows, where: Centre | None = None) -> Triangle:
    """`base` under the shifts that suit it together with `rows`, whose centre may be given."""
    moved = reshift(base, *common_shifts(centre(base), where or centre_of_rows(rows)))
    return moved._replace(
        varies=by_column(lambda _, *x: jnp.maximum(*x), base.varies, varying_columns(rows)),
        polished=jnp.zeros_like(base.polished),
    )


def common_shifts(first: Centre, second: Centre) -> Shifts:
    """The shifts that leave the columns of two stacked sets of rows as short as can be."""
    share = second.weight / nonzero(first.weight + second.weight)

    def mean(is_lead: Any, a: Array, b: Array, share: Array) -> Array:
        found = _settled(lax.stop_gradient(finite(a * (1 - share) + b * share)))
        return jnp.where(is_lead, 0, found)

    x = by_column(mean, first.x, second.x, share=share)
    return Shifts(x, mean(False, first.y, second.y, share))


def _settled(shift: Array) -> Array:
    """Make sure that a finite shift is worked out only once.

    Any shifts will do, but all their users must see the same ones. XLA copies cheap arithmetic
    into each user, where it may round differently. On a CPU, it need not respect a barrier;
    it cannot copy across a loop, which here never runs.
    """
    return lax.platform_dependent(
        shift,
        cpu=partial(lax.while_loop, lambda shift: jnp.isnan(shift.ravel()[0]), jnp.zeros_like),
        default=lax.optimization_barrier,
    )
