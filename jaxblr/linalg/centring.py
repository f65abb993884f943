"""Choose the shifts: where rows and triangles are centred, and which columns are intercepts."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.core.floats import finite, nonzero, total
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
        triangle.x_shift + row / pivot[..., None],
        triangle.y_shift + triangle.sums.target[..., 0] / pivot,
    )


def centre_of_rows(rows: Rows) -> Centre:
    X = rows.weigh(rows.X)
    lead = X[..., 0]
    weight = total(lead * lead)
    lead = lead / nonzero(weight)[..., None]
    # A CPU would divide again for each column, and on a GPU that is cheaper than a stored copy.
    lead = lead if platform().parallel else lax.optimization_barrier(lead)
    return Centre(weight, total(X * lead[..., None], -2), total(rows.weigh(rows.y) * lead))


def pilot_size(rows: Rows) -> int:
    """How many spaced rows locate the centre well enough."""
    return 4 if rows.mask is None else 8


def guess_centre(rows: Rows, stride: Array | int) -> Centre:
    """The centre of every `stride`-th row, where column 0 looks like an intercept; else zero."""
    found = centre_of_rows(rows)
    ones = rows.weigh(jnp.ones_like(rows.X[..., 0]))
    along = total(ones * rows.weigh(rows.X[..., 0]))
    level = along**2 > 0.95 * total(ones**2) * found.weight
    return Centre(
        found.weight * jnp.asarray(stride, ones.dtype),
        jnp.where(level[..., None], found.x, 0),
        jnp.where(level, found.y, 0),
    )


def varying_columns(rows: Rows) -> Float[Array, "*design p"]:
    """1 for each column that holds anything but ones in a row that is present."""
    others = ((rows.X != 1) & rows.present()[..., None]).astype(rows.X.dtype)
    return jnp.minimum(total(others, -2), 1)


def centred_with(base: Triangle, rows: Rows, where: Centre | None = None) -> Triangle:
    """`base` under the shifts that suit it together with `rows`, whose centre may be given."""
    moved = reshift(base, *common_shifts(centre(base), where or centre_of_rows(rows)))
    return moved._replace(varies=jnp.maximum(base.varies, varying_columns(rows)))


def common_shifts(first: Centre, second: Centre) -> Shifts:
    """The shifts that leave the columns of two stacked sets of rows as short as can be."""
    share = second.weight / nonzero(first.weight + second.weight)
    x = first.x * (1 - share[..., None]) + second.x * share[..., None]
    means = Shifts(jnp.where(is_first(x), 0, x), first.y * (1 - share) + second.y * share)
    return _settle(lax.stop_gradient(means))


def _settle(shifts: Shifts) -> Shifts:
    """Put zeros for what is not finite, and make sure that the values are worked out only once.

    Any shifts will do, but all their users must see the same ones. XLA copies cheap arithmetic
    into each user, where it may round differently. On a CPU, JAX 0.10 does so even across a
    barrier; it cannot across a loop, which here almost never runs.
    """
    cleared = partial(jax.tree.map, finite)

    def unfinished(shifts: Shifts) -> Array:
        return ~(jnp.isfinite(shifts.x).all() & jnp.isfinite(shifts.y).all())

    return lax.platform_dependent(
        shifts,
        cpu=partial(lax.while_loop, unfinished, cleared),
        default=lambda shifts: lax.optimization_barrier(cleared(shifts)),
    )
