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
from jaxblr.numerics.batching import batchwise, chunk_elements, take, with_rank
from jaxblr.numerics.leverage import leverages
from jaxblr.numerics.rows import Rows
from jaxblr.numerics.triangle import with_batch_rank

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
    for which those differences cancel are fitted again instead.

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


def _downdate(fit: _Fit, floor: float) -> tuple[Array, Array]:
    """Locations and scales from the one fit. Rows that keep too few digits are marked `_REFIT`.

    `floor` is the least share of 1 - h and of b that may be left in a well-conditioned design.
    """
    rows, triangle = fit.rows, fit.posterior.triangle
    found, eps = examine(fit.posterior, fit.sigma2), jnp.finfo(triangle.dtype).eps
    leverage, residual = leverages(triangle, rows)
    condition, terms = (x[..., None] for x in (found.solution.condition, found.solution.terms))
    least = jnp.clip(2e5 * floor * eps * condition**2, floor, 0.25)
    slack, answered = 1 - leverage, found.status[..., None] == 0
    fragile = slack < least
    inflation = 1 / jnp.where(fragile, 1, slack)
    if fit.sigma2 is None:
        squares, df = 2 * found.b[..., None], 2 * found.a[..., None] - 1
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


def _refit(fit: _Fit, loc: Array, scale: Array) -> tuple[Array, Array]:
    """Fit again without each marked row, one row of a few data sets at a time."""
    batch, (n, p) = loc.shape[:-1], fit.rows.X.shape[-2:]
    count = math.prod(batch)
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
        posterior = update(
            prior, rows.X, rows.y, precision=rows.weight, mask=present(rows) & others
        )
        weight = None if rows.weight is None else jnp.take_along_axis(rows.weight, row, 1)
        x = jnp.take_along_axis(rows.X, row[..., None], 1)
        found, at = predict(posterior, x, precision=weight, sigma2=sigma2), (into[:, None], row)
        return (
            left.at[into].set((marked & others).any(-1), mode="drop"),
            loc.at[at].set(found.loc, mode="drop"),
            scale.at[at].set(found.scale, mode="drop"),
        )

    loc, scale = loc.reshape(count, n), scale.reshape(count, n)
    _, loc, scale = lax.while_loop(lambda c: c[0].any(), step, ((scale < 0).any(-1), loc, scale))
    return loc.reshape(*batch, n), scale.reshape(*batch, n)


@jax.custom_jvp
@batchwise
def _predictives(fit: _Fit) -> tuple[Array, Array]:
    loc, scale = _downdate(fit, float(jnp.finfo(fit.posterior.dtype).eps) ** 0.2)
    return _refit(fit, loc, scale) if loc.size else (loc, scale)


@_predictives.defjvp
def _predictives_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """The derivative of the one-fit formula, which is NaN for a row where it keeps no digits."""
    floor = float(jnp.finfo(primals[0].posterior.dtype).eps) ** 0.55
    found = _predictives(*primals)
    (_, scale), changes = jax.jvp(lambda fit: _downdate(fit, floor), primals, tangents)
    factor = jnp.where(jnp.isnan(found[1]), 0, jnp.where(scale < 0, jnp.nan, jnp.ones_like(scale)))
    return found, tuple(change * factor for change in changes)
