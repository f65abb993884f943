"""Beliefs that move with a stream of rows: forgetting, and rolling or expanding windows."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxblr.exact.belief import NIG
from jaxblr.exact.inputs import batch_shape, check_columns, check_rows, compiled
from jaxblr.exact.marginals import predict
from jaxblr.exact.statistics import stack
from jaxblr.numerics.batching import aligned
from jaxblr.numerics.rows import Rows
from jaxblr.numerics.triangle import discount
from jaxblr.numerics.windows import windows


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
    parts = discount(nig.triangle, factor), discount(prior.triangle, 1 - factor)
    triangle = stack(*parts, nig.dtype)
    valid, own, given = aligned(valid, nig.initial_a, prior.initial_a)
    return nig.holding(triangle, jnp.where(valid & ~jnp.isnan(given), own, jnp.nan))


@compiled("window")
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
    return _rolling(prior, check_rows(X, y, precision, mask), window)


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
    return each.holding(function(prior.triangle, rows))


@compiled("window")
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
    rows = check_rows(X, y, precision, mask)
    n = rows.X.shape[-2]
    earlier = Rows(jnp.roll(rows.X, 1, -2), *jax.tree.map(lambda x: jnp.roll(x, 1, -1), rows[1:]))
    earlier = earlier.with_batch_rank(len(rows.batch_shape)).only(jnp.arange(n) > 0)
    beliefs = _rolling(prior, earlier, window)
    weights = rows.weights()
    weights = jnp.ones(n, rows.X.dtype) if weights is None else weights
    absent, y, weights, lead = aligned(weights == 0, rows.y, weights, rows.X[..., 0])
    found = predict(
        beliefs,
        jnp.where(absent[..., None], 0, rows.X.reshape(*lead.shape, -1))[..., None, :],
        precision=jnp.where(absent, 1, weights)[..., None],
        sigma2=None if sigma2 is None else jnp.asarray(sigma2)[..., None],
    )
    absent, value = aligned(absent, found.log_prob(jnp.where(absent, 0, y)[..., None])[..., 0])
    return jnp.where(absent, 0, value)
