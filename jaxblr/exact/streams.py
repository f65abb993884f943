"""Beliefs that move with a stream of rows: forgetting, and rolling or expanding windows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxblr.core.batching import aligned
from jaxblr.core.inputs import batch_shape, check_columns, check_rows
from jaxblr.core.padding import Data
from jaxblr.core.programs import compiled
from jaxblr.core.rows import Rows
from jaxblr.exact.belief import NIG
from jaxblr.exact.intake import rounding_matters, with_enough_digits
from jaxblr.exact.marginals import prediction_errors
from jaxblr.exact.statistics import stack
from jaxblr.linalg.windows import windows


@compiled()
def forget(nig: NIG, prior: NIG, factor: ArrayLike) -> NIG:
    """The belief with each row so far worth `factor` of what it was, and its prior whole.

    `nig` is a posterior of `prior`, and 0 ≤ factor ≤ 1. The likelihood is raised to that power, so
    rows count for less in the degrees of freedom too, and no variance grows past the prior's.
    """
    factor, prior = jnp.asarray(factor, nig.dtype), prior.astype(nig.dtype)
    batch_shape(belief=nig.batch_shape, prior=prior.batch_shape, factor=factor.shape)
    valid = (factor >= 0) & (factor <= 1)
    factor = jnp.where(valid, factor, 1)
    triangle = stack(nig.triangle, prior.triangle, nig.dtype, (factor, 1 - factor))
    valid, own, given = aligned(valid, nig.initial_a, prior.initial_a)
    return nig.holding(triangle, jnp.where(valid & ~jnp.isnan(given), own, jnp.nan))


def rolling(
    prior: NIG,
    X: Float[ArrayLike, "... n p"],
    y: Float[ArrayLike, "... n"],
    window: int | None = None,
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> NIG:
    """A posterior for each row, from the `window` rows that end there, or from all if it is None.

    The rows become the last batch axis. Early windows hold fewer rows, and a masked row keeps its
    place in a window. No row is ever subtracted, so a bad one spoils only the windows that hold it.
    """
    return with_enough_digits(
        lambda data: _rolling_data(prior, *data, window=window),
        lambda found: rounding_matters(found.triangle, True),
        Data.of(X, y, precision, mask),
    )[0]


@compiled("window")
def _rolling_data(prior: NIG, *data: Any, window: int | None) -> NIG:
    return _rolling(prior, check_rows(*data), window)


def _rolling(prior: NIG, rows: Rows, window: int | None) -> NIG:
    if window is not None and not (float(window).is_integer() and window >= 1):
        raise ValueError(
            f"window must be a whole number of rows, at least 1, or None: not {window}"
        )
    check_columns("X", rows.X.shape, prior.num_coefficients, 2)
    batch = batch_shape(prior=prior.batch_shape, data=rows.batch_shape)
    prior, n = prior.astype(rows.X.dtype).broadcast_to(batch), rows.X.shape[-2]
    each = prior[..., None].broadcast_to((*batch, n))
    if n == 0:
        return each
    function = partial(windows, size=n if window is None else min(int(window), n))
    for _ in batch:
        function = jax.vmap(function)
    rows = jax.tree.map(
        lambda part: jnp.broadcast_to(part, batch + part.shape[len(batch) :]),
        rows.with_batch_rank(len(batch)),
    )
    triangle, solution = function(prior.triangle, rows)
    return each.holding(triangle).remembering(solution)


def log_predictives(
    prior: NIG,
    X: Float[ArrayLike, "... n p"],
    y: Float[ArrayLike, "... n"],
    window: int | None = None,
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    sigma2: ArrayLike | None = None,
) -> Float[Array, "... n"]:
    """The log predictive density of each row given the `window` rows before it, or all of them.

    With no window they sum to `log_evidence`. An absent row gives 0, and a row that meets an
    improper belief gives NaN.
    """
    (values, _), _ = with_enough_digits(
        lambda data: _log_predictives(prior, sigma2, *data, window=window),
        lambda found: found[1],
        Data.of(X, y, precision, mask),
    )
    return values


@compiled("window")
def _log_predictives(
    prior: NIG, sigma2: Any, *data: Any, window: int | None
) -> tuple[Array, Array]:
    rows = check_rows(*data)
    rows, n = rows.with_batch_rank(len(rows.batch_shape)), rows.X.shape[-2]
    earlier = rows.map(lambda part, axis: jnp.roll(part, 1, axis)).only(jnp.arange(n) > 0)
    beliefs, present = _rolling(prior, earlier, window), rows.present()
    if rows.weight is not None:
        rows = rows._replace(weight=jnp.where(present, rows.weight, 1))
    known = None if sigma2 is None else jnp.asarray(sigma2)[..., None]
    errors = prediction_errors(beliefs, rows.map(jnp.expand_dims), known)
    present, value = aligned(present, errors.log_prob(0)[..., 0])
    return jnp.where(present, value, 0), rounding_matters(beliefs.triangle, True)
