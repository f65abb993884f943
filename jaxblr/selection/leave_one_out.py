"""Exact leave-one-out predictives, from one fit."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxblr.core.batching import (
    Shape,
    Window,
    at_most,
    batchwise,
    chunk_elements,
    is_symbolic,
    map_windows,
    take,
    with_rank,
)
from jaxblr.core.floats import finite, under_derivative
from jaxblr.core.inputs import check_rows
from jaxblr.core.padding import Data, padded, padded_length, trimmed
from jaxblr.core.programs import compiled, from_python
from jaxblr.core.rows import Rows
from jaxblr.exact.belief import NIG, Examined, examine, without_nan
from jaxblr.exact.distributions import StudentT
from jaxblr.exact.intake import is_split, take_in
from jaxblr.exact.marginals import prediction_errors
from jaxblr.linalg.absorb import FEW_ROWS, absorb_by_qr
from jaxblr.linalg.leverage import complements, leverages
from jaxblr.linalg.solve import Solution, solve, with_batch_axes
from jaxblr.linalg.triangle import with_batch_rank

# In place of a scale, this marks a row that must be fitted again.
_REFIT = -1.0


class _Fit(NamedTuple):
    """A prior, rows, their posterior, its solution and any known σ², all of one batch rank."""

    prior: NIG
    rows: Rows
    posterior: NIG
    solution: Solution
    sigma2: Array | None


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
    found, n = leave_out(prior, Data.of(X, y, precision, mask), sigma2)
    if n is None:
        return found
    return StudentT(**trimmed({"loc": found.loc, "scale": found.scale}, n), df=found.df)


def leave_out(prior: NIG, data: Data, sigma2: Any, score: Any = None) -> tuple[Any, int | None]:
    """`loo`, and the number of rows if they have been padded.

    With `score`, the result is `score(errors, prior, posterior, sigma2, *data)`, where the errors
    are the predictives less y, which keeps the digits of a large y.
    """
    n, p = (0, 0, *np.shape(data.X))[-2:]
    # Padding would hide that a design is wide.
    least = n + 1 if is_symbolic(n, p) else max(2 * p, FEW_ROWS) + 1
    staged, as_errors = from_python() and not is_split(prior, data), score is not None
    small = staged and padded(data, least)
    given = n if small and padded_length(n) != n else None
    if small:
        (found, marked), _ = take_in(prior, data, _all_at_once(score), sigma2, least)
        if not np.asarray(marked):
            return found, given
    posterior, used = take_in(prior, data, least=least)
    parts = prior, posterior, sigma2, *used
    found, marked = _leave_out(*parts, as_errors=as_errors, refit=not staged)
    if staged and np.asarray(marked):
        found = _refit_marked(found, *parts, as_errors=as_errors)
    return score(found, *parts) if score else found, given


@cache
def _all_at_once(score: Any) -> Callable[..., tuple]:
    """For small data, whose time goes to starting programs. It leaves marked rows as they are."""

    def then(*parts: Any) -> tuple:
        found, marked = _leave_out(*parts, as_errors=score is not None, refit=False)
        return score(found, *parts) if score else found, marked

    return then


def _fit(prior: NIG, posterior: NIG, sigma2: Any, data: tuple) -> tuple[_Fit, Examined]:
    found, rows = examine(posterior, sigma2), check_rows(*data)
    rank, dtype = found.status.ndim, posterior.dtype

    def lifted(nig: NIG) -> NIG:
        rest = (with_rank(part, rank) for part in (nig.initial_a, nig.flat))
        return NIG(with_batch_rank(nig.triangle, rank), *rest)

    solution = with_batch_axes(solve(posterior.triangle, posterior.memo), rank, rank)
    known = None if sigma2 is None else with_rank(jnp.asarray(sigma2, dtype), rank)
    parts = lifted(prior.astype(dtype)), rows.with_batch_rank(rank), lifted(posterior)
    return _Fit(*parts, solution, known), found


@compiled("as_errors", "refit")
def _leave_out(
    prior: NIG, posterior: NIG, sigma2: Any, *data: Any, as_errors: bool, refit: bool
) -> tuple[StudentT, Bool[Array, ""]]:
    """The predictives, and whether any is marked to be fitted again."""
    fit, found = _fit(prior, posterior, sigma2, data)
    df = 2 * found.a - 1 if sigma2 is None else jnp.full_like(found.a, jnp.inf)
    df = jnp.where((found.status == 0) & (with_rank(df, found.status.ndim) > 0), df, jnp.nan)
    loc, scale, marked = _predictives(as_errors, refit)(fit)
    return StudentT(loc, scale, df[..., None]), marked.any()


@compiled("as_errors", donate_argnames="found")
def _refit_marked(
    found: StudentT, prior: NIG, posterior: NIG, sigma2: Any, *data: Any, as_errors: bool
) -> StudentT:
    fit, shape = _fit(prior, posterior, sigma2, data)[0], found.loc.shape
    loc, scale = (x.reshape(-1, shape[-1]) for x in (found.loc, found.scale))
    loc, scale = _refit(fit, as_errors, shape[:-1], (scale < 0).any(-1), loc, scale)
    return StudentT(loc.reshape(shape), scale.reshape(shape), found.df)


def _cleared(rows: Rows) -> Rows:
    """Without NaN or negative weights, which give their data set a status anyway."""
    weight = None if rows.weight is None else jnp.abs(rows.weight)
    return rows._replace(weight=weight).map(lambda x, _: x if x.dtype == bool else finite(x))


def _downdate(fit: _Fit, as_errors: bool, floor: float) -> tuple[Array, Array]:
    """Locations and scales from the one fit. Rows that keep too few digits are marked `_REFIT`.

    `floor` is the least share of a number that may be left by a difference of exact terms.
    """
    rows, (n, p) = fit.rows, fit.rows.X.shape[-2:]
    rows = under_derivative(rows, _cleared(rows))
    found = examine(fit.posterior.remembering(fit.solution), fit.sigma2)
    eps = jnp.finfo(rows.X.dtype).eps
    condition, terms = (x[..., None] for x in (found.solution.condition, found.solution.terms))
    # `slack` is 1 - h, and `least` the smallest value of it that keeps enough digits.
    if at_most(n, 2 * p):
        own, of_prior, residual = complements(found.triangle, without_nan(fit.prior.triangle), rows)
        slack, error = own + of_prior, condition * (jnp.sqrt(own) + 1e3 * eps * condition)
        least = lax.stop_gradient(jnp.clip(floor * error / 30, floor * slack, 0.25))
    else:
        leverage, residual = leverages(found.triangle, found.solution.coefficients, rows)
        slack, least = 1 - leverage, jnp.clip(2e5 * floor * eps * condition**2, floor, 0.25)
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
    answered &= rows.present()
    spread = 1 if rows.weight is None else lax.rsqrt(jnp.where(rows.present(), rows.weight, 1))
    scale = jnp.sqrt(jnp.where(answered & ~fragile, variance, 1) * inflation) * spread
    loc = jnp.where(answered, (0 if as_errors else rows.y) - residual * inflation * spread, jnp.nan)
    return loc, jnp.where(answered, jnp.where(fragile, _REFIT, scale), jnp.nan)


def _refit(
    fit: _Fit, as_errors: bool, batch: tuple[int, ...], left: Array, loc: Array, scale: Array
) -> tuple[Array, Array]:
    """Fit again without each marked row, one row of a few of the data sets `left` at a time."""
    count, (n, p) = left.shape[0], fit.rows.X.shape[-2:]
    room = 1 if is_symbolic(count, n) else min(count // 8, chunk_elements() // (4 * (n + p) * p))
    group = max(1, room)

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
        rest = rows._replace(mask=rows.present() & others)
        posterior = prior.holding(absorb_by_qr(prior.triangle, rest))
        own = rows.map(lambda x, axis: jnp.take_along_axis(x, row[..., *[None] * (-1 - axis)], 1))
        # The error from zero is the prediction, whose digits an outlying y would swamp.
        own = own if as_errors else own._replace(y=jnp.zeros_like(own.y), y_low=None)
        found, at = prediction_errors(posterior, own, sigma2), (into[:, None], row)
        return (
            left.at[into].set((marked & others).any(-1), mode="drop"),
            loc.at[at].set(found.loc, mode="drop"),
            scale.at[at].set(found.scale, mode="drop"),
        )

    return lax.while_loop(lambda carry: carry[0].any(), step, (left, loc, scale))[1:]


def _shapes(fit: _Fit) -> tuple[Shape, Any]:
    """Of the batch, and of what `_predictives` gives."""
    batch = jnp.broadcast_shapes(*(x.shape[: fit.rows.y.ndim - 1] for x in jax.tree.leaves(fit)))
    of_rows = jax.ShapeDtypeStruct((*batch, fit.rows.X.shape[-2]), fit.rows.X.dtype)
    return batch, (of_rows, of_rows, jax.ShapeDtypeStruct(batch, bool))


@cache
def _predictives(as_errors: bool, refit: bool) -> Callable[[_Fit], tuple[Array, Array, Array]]:
    """Gives locations, scales, and the data sets in which the one fit marked a row."""

    def of_batch(fit: _Fit) -> tuple[Array, Array, Array]:
        floor, (n, p) = float(jnp.finfo(fit.posterior.dtype).eps) ** 0.2, fit.rows.X.shape[-2:]
        batch = _shapes(fit)[0]
        if 0 in (*batch, n):
            return jax.tree.map(jnp.zeros_like, _shapes(fit)[1])

        def of_chunk(sets: Window) -> tuple[Array, Array, Array]:
            some = jax.tree.map(lambda leaf: take(leaf, batch, sets), fit)
            loc, scale = _downdate(lax.optimization_barrier(some), as_errors, floor)
            loc, scale = (jnp.broadcast_to(x, (sets.size, n)) for x in (loc, scale))
            return (lax.optimization_barrier(scale) < 0).any(-1), loc, scale

        own = 1 if math.prod(fit.posterior.triangle.design_shape) == 1 else p
        limit = 4 * chunk_elements() // (n * (own + 3))
        marked, loc, scale = map_windows(of_chunk, math.prod(batch), limit)
        if refit:
            loc, scale = _refit(fit, as_errors, batch, marked, loc, scale)
        return loc.reshape(*batch, n), scale.reshape(*batch, n), marked.reshape(batch)

    predictives = jax.custom_jvp(batchwise(of_batch, _shapes))

    @predictives.defjvp
    def rule(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        """The derivative of the one-fit formula: NaN for a row where that keeps no digits."""
        floor, found = (
            float(jnp.finfo(primals[0].posterior.dtype).eps) ** 0.55,
            predictives(*primals),
        )
        downdate = partial(_downdate, as_errors=as_errors, floor=floor)
        (_, scale), changes = jax.jvp(downdate, primals, tangents)
        absent = jnp.isnan(found[1])
        kept = jnp.where((scale < 0) & ~absent, jnp.nan, jnp.ones_like(scale))
        changes = [jnp.where(absent, 0, change * kept) for change in changes]
        return found, (*changes, np.zeros(found[2].shape, jax.dtypes.float0))

    return predictives
