"""Exact leave-one-out predictives, from one fit."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxblr.exact.belief import NIG, examine
from jaxblr.exact.distributions import StudentT
from jaxblr.exact.inputs import check_rows, compiled
from jaxblr.exact.marginals import predict
from jaxblr.exact.posterior import update
from jaxblr.numerics.batching import Window, batchwise, chunk_elements, map_windows, take, with_rank
from jaxblr.numerics.floats import einsum, matvec, total
from jaxblr.numerics.householder import fold_qr
from jaxblr.numerics.leverage import leverages
from jaxblr.numerics.rows import Rows, Source
from jaxblr.numerics.solve import solve_rows
from jaxblr.numerics.triangle import broadcast, reshift, with_batch_rank

# In place of a scale, this marks a row that must be fitted again.
_REFIT = -1.0


class _Fit(NamedTuple):
    """A prior, rows, their posterior and any known σ², all with the same number of batch axes."""

    prior: NIG
    rows: Rows
    posterior: NIG
    sigma2: Array | None


@compiled()
def loo(
    prior: NIG,
    X: Float[ArrayLike, "... n p"],
    y: Float[ArrayLike, "... n"],
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    sigma2: ArrayLike | None = None,
) -> StudentT:
    """The predictive of each row given all the others, as n refits would give it.

    With leverage h = w xᵀV*x and residual e = y - xᵀμ*, it is t on ν = 2a* - 1 degrees of freedom,
    with location y - e / (1 - h) and scale² (2b* - w e² / (1 - h)) / (ν w (1 - h)). The few rows
    for which those differences cancel are fitted again instead. With n ≤ 2p, where most would,
    1 - h and e come from sums that do not.

    A row without which the posterior is improper, as at leverage 1, is NaN. So is an absent row.

    >>> from jaxblr import reference_prior
    >>> X, y = [[1], [1], [1], [1]], [1.0, 2.0, 3.0, 10.0]
    >>> [round(float(mean), 3) for mean in loo(reference_prior(1), X, y).loc]
    [5.0, 4.667, 4.333, 2.0]
    """
    posterior = update(prior, X, y, precision=precision, mask=mask)
    return leave_out(prior, check_rows(X, y, precision, mask), posterior, sigma2)


def leave_out(prior: NIG, rows: Rows, posterior: NIG, sigma2: ArrayLike | None) -> StudentT:
    """`loo`, given the posterior of all the rows."""
    found = examine(posterior, sigma2)
    rank, dtype = found.status.ndim, posterior.dtype
    posterior = posterior.holding(posterior.triangle._replace(known=found.solution))

    def lifted(nig: NIG) -> NIG:
        rest = (with_rank(part, rank) for part in (nig.initial_a, nig.flat))
        return NIG(with_batch_rank(nig.triangle, rank), *rest)

    known = None if sigma2 is None else with_rank(jnp.asarray(sigma2, dtype), rank)
    fit = _Fit(lifted(prior.astype(dtype)), rows.with_batch_rank(rank), lifted(posterior), known)
    df = with_rank(2 * found.a - 1 if sigma2 is None else jnp.full_like(found.a, jnp.inf), rank)
    return StudentT(
        *_predictives(fit), jnp.where((found.status == 0) & (df > 0), df, jnp.nan)[..., None]
    )


def present(rows: Rows) -> Bool[Array, "... n"]:
    """Which rows are neither masked nor of precision zero."""
    weights = rows.weights()
    return with_rank(jnp.ones(1, bool), rows.y.ndim) if weights is None else weights != 0


def _from_leverages(fit: _Fit, condition: Array, floor: float) -> tuple[Array, Array, Array]:
    """Each row's 1 - h, its weighted residual, and the least 1 - h that keeps enough digits."""
    leverage, residual = leverages(fit.posterior.triangle, fit.rows)
    return 1 - leverage, residual, 2e5 * floor * jnp.finfo(leverage.dtype).eps * condition**2


def _from_complements(fit: _Fit, condition: Array, floor: float) -> tuple[Array, Array, Array]:
    """The same in O(n (n + p) p), for designs so wide that 1 - h is small and would cancel.

    It is the sum of squares of a row of I - H, where H is the hat matrix of the rows stacked on
    the prior's. An error in the factor moves that sum only to second order.
    """
    triangle, rows = fit.posterior.triangle, fit.rows
    factor, prior = (
        triangle.sums.factor,
        reshift(fit.prior.triangle, triangle.x_shift, triangle.y_shift).sums,
    )
    X, y = rows.shifted_X(triangle.x_shift), rows.shifted_y(triangle.y_shift)
    influence = solve_rows(factor, solve_rows(factor, X, transpose=True))
    beta = solve_rows(factor, triangle.sums.target[..., None, :])[..., 0, :]
    identity = with_rank(jnp.eye(X.shape[-2], dtype=X.dtype), X.ndim)
    hat = (einsum("...ip,...jp->...ij", influence, block) for block in (X, prior.factor))
    of_rows, of_prior = lax.optimization_barrier(tuple(hat))
    of_rows = identity - of_rows
    residual = matvec(of_rows, y - matvec(X, beta))
    residual -= matvec(of_prior, prior.target - matvec(prior.factor, beta))
    squares = total(of_rows**2)
    error = condition * (jnp.sqrt(squares) + 1e3 * jnp.finfo(X.dtype).eps * condition)
    return squares + total(of_prior**2), residual, lax.stop_gradient(floor * error / 30)


def _downdate(fit: _Fit, floor: float) -> tuple[Array, Array]:
    """Locations and scales from the one fit. Rows that keep too few digits are marked `_REFIT`.

    `floor` is the least share of a number that may be left by a difference of exact terms.
    """
    rows, (n, p) = fit.rows, fit.rows.X.shape[-2:]
    found, eps = examine(fit.posterior, fit.sigma2), jnp.finfo(rows.X.dtype).eps
    condition, terms = (x[..., None] for x in (found.solution.condition, found.solution.terms))
    if 0 < n <= 2 * p:
        slack, residual, least = _from_complements(fit, condition, floor)
        least = jnp.clip(least, floor * slack, 0.25)
    else:
        slack, residual, least = _from_leverages(fit, condition, floor)
        least = jnp.clip(least, floor, 0.25)
    # Without the barrier, each result below would work these out again.
    slack, residual, least, terms, status, a, b = lax.optimization_barrier(
        (slack, residual, least, terms, found.status, found.a, found.b)
    )
    fragile, answered = ~(slack > least), status[..., None] == 0
    inflation = 1 / jnp.where(fragile, 1, slack)
    if fit.sigma2 is None:
        squares, df = 2 * b[..., None], 2 * a[..., None] - 1
        lost = residual**2 * inflation
        # The closer the fit, the fewer digits b has to spare.
        spare = jnp.minimum(5e4 * floor * eps * terms**2, squares / 2)
        cancels = ((squares - lost) * slack < least * squares) | (squares - lost < spare)
        # In an exact fit, a residual is rounding, and says nothing of its row.
        fragile |= cancels & (lost > (4 * eps * terms) ** 2)
        answered &= df > 0
        variance = jnp.maximum(squares - lost, 0) * (1 / jnp.where(answered, df, 1))
    else:
        variance = fit.sigma2[..., None]
    answered &= present(rows)
    spread = 1 if rows.weight is None else lax.rsqrt(jnp.where(present(rows), rows.weight, 1))
    scale = jnp.sqrt(jnp.where(answered & ~fragile, variance, 1) * inflation) * spread
    loc = jnp.where(answered, rows.y - residual * inflation * spread, jnp.nan)
    return loc, jnp.where(answered, jnp.where(fragile, _REFIT, scale), jnp.nan)


def _refit(
    fit: _Fit, batch: tuple[int, ...], left: Array, loc: Array, scale: Array
) -> tuple[Array, Array]:
    """Fit again without each marked row, one row of a few of the data sets `left` at a time."""
    count, (n, p) = len(left), fit.rows.X.shape[-2:]
    group = max(1, min(count // 8, chunk_elements() // (4 * (n + p) * p)))

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        left, loc, scale = carry
        (into,) = jnp.nonzero(left, size=group, fill_value=count)
        sets = jnp.minimum(into, count - 1).astype(jnp.int32)
        prior, rows, sigma2 = jax.tree.map(
            lambda leaf: take(leaf, batch, sets), (fit.prior, fit.rows, fit.sigma2)
        )
        marked = scale[sets] < 0
        row = jnp.argmax(marked, -1)[:, None]
        others = jnp.arange(n, dtype=row.dtype)[None] != row
        # Of the ways to a triangle, QR alone takes any rows, and it compiles in a third the time.
        given = prior.triangle, rows._replace(mask=present(rows) & others)
        base, rest = jax.tree.map(lambda leaf: leaf[:, None], given)
        triangle = fold_qr(
            broadcast(base, (group, 1), (group, 1)), Source(rest, (group,), Window(0, group))
        )
        posterior = prior.holding(jax.tree.map(lambda leaf: leaf[:, 0], triangle))
        weight = None if rows.weight is None else jnp.take_along_axis(rows.weight, row, 1)
        x = jnp.take_along_axis(rows.X, row[..., None], 1)
        found, at = predict(posterior, x, precision=weight, sigma2=sigma2), (into[:, None], row)
        return (
            left.at[into].set((marked & others).any(-1), mode="drop"),
            loc.at[at].set(found.loc, mode="drop"),
            scale.at[at].set(found.scale, mode="drop"),
        )

    return lax.while_loop(lambda carry: carry[0].any(), step, (left, loc, scale))[1:]


@jax.custom_jvp
@batchwise
def _predictives(fit: _Fit) -> tuple[Array, Array]:
    floor = float(jnp.finfo(fit.posterior.dtype).eps) ** 0.2
    known = () if fit.sigma2 is None else fit.sigma2.shape
    batch, (n, p) = jnp.broadcast_shapes(fit.posterior.batch_shape, known), fit.rows.X.shape[-2:]
    if 0 in (*batch, n):
        return (jnp.zeros((*batch, n), fit.rows.X.dtype),) * 2

    def of_chunk(sets: Window) -> tuple[Array, Array, Array]:
        some = jax.tree.map(lambda leaf: take(leaf, batch, sets), fit)
        loc, scale = _downdate(lax.optimization_barrier(some), floor)
        loc, scale = (jnp.broadcast_to(x, (sets.size, n)) for x in (loc, scale))
        return (lax.optimization_barrier(scale) < 0).any(-1), loc, scale

    own = 1 if math.prod(fit.posterior.triangle.design_shape) == 1 else p
    found = map_windows(of_chunk, math.prod(batch), 4 * chunk_elements() // (n * (own + 3)))
    loc, scale = _refit(fit, batch, *found)
    return loc.reshape(*batch, n), scale.reshape(*batch, n)


@_predictives.defjvp
def _predictives_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """The derivative of the one-fit formula, which is NaN for a row where it keeps no digits."""
    floor = float(jnp.finfo(primals[0].posterior.dtype).eps) ** 0.55
    found = _predictives(*primals)
    (_, scale), changes = jax.jvp(lambda fit: _downdate(fit, floor), primals, tangents)
    factor = jnp.where(jnp.isnan(found[1]), 0, jnp.where(scale < 0, jnp.nan, jnp.ones_like(scale)))
    return found, tuple(change * factor for change in changes)
