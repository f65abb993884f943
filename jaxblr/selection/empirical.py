"""Empirical Bayes: the prior that maximises the evidence."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxblr.core.programs import compiled, exportable
from jaxblr.exact.belief import NIG
from jaxblr.exact.priors import nig
from jaxblr.exact.statistics import Statistics, compress
from jaxblr.linalg import triangle as triangles
from jaxblr.linalg.triangle import Triangle
from jaxblr.selection.pooling import drop_intercept, fit_noise, fit_pooled
from jaxblr.selection.scales import fit_scales

Kind = Literal["ridge", "columns", "pooled", "variance"]


@exportable
class FittedPrior(NamedTuple):
    """A prior, and for each fit whether the search for it converged."""

    prior: NIG
    converged: Bool[Array, "..."]


def fit_prior(
    X: Float[ArrayLike, "... n p"] | Statistics,
    y: Float[ArrayLike, "... n"] | None = None,
    *,
    kind: Kind | None = None,
    flat_intercept: bool = False,
    standardise: bool = True,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    max_steps: int = 300,
) -> FittedPrior:
    """The prior that maximises the evidence of rows, or of their `Statistics`.

    Two kinds fit each data set by itself, with mean zero and p(σ²) ∝ 1/σ²: "ridge" learns one
    scale and "columns" one for each column. Two learn one prior for all the data sets on the last
    batch axis: "pooled" the whole of it, and "variance" only a and b, with β flat. The default is
    "pooled" for a batch and "ridge" for one data set.

    `flat_intercept` leaves coefficient 0 flat. A ridge scale applies to columns of equal norm
    unless `standardise` is false. The result carries no derivatives.
    """
    if isinstance(X, Statistics) and y is precision is mask is None:
        data = X
    elif not isinstance(X, Statistics) and y is not None:
        data = compress(X, y, precision=precision, mask=mask)
    else:
        raise ValueError("give either X and y, or their Statistics alone")
    return _fit_prior(data, kind, flat_intercept, standardise, max_steps)


@compiled("kind", "flat_intercept", "standardise", "max_steps")
def _fit_prior(
    data: Statistics, kind: Kind | None, flat_intercept: bool, standardise: bool, max_steps: int
) -> FittedPrior:
    triangle, batch = lax.stop_gradient(data.triangle), data.batch_shape
    kind = kind or ("pooled" if batch else "ridge")
    shared = kind in ("pooled", "variance")
    if not shared and kind not in ("ridge", "columns"):
        raise ValueError(f'kind must be "ridge", "columns", "pooled" or "variance", not {kind!r}')
    if shared and (not batch or batch[-1] < 2):
        raise ValueError(f"a {kind} prior needs several data sets, but the batch shape is {batch}")
    if flat_intercept and triangle.columns == 1 and kind != "variance":
        raise ValueError("with one column and a flat intercept, there is no scale left to fit")

    def fit(one: Triangle) -> tuple[NIG, Array]:
        if kind == "variance":
            return fit_noise(one, max_steps)
        if kind == "pooled":
            return fit_pooled(one, flat_intercept, max_steps)
        sums = triangles.as_given(one)
        given = (sums.factor**2).sum(-2)[int(flat_intercept) :]
        sums = drop_intercept(sums) if flat_intercept else sums
        V, converged = fit_scales(sums, given, kind == "columns", standardise, max_steps)
        V = jnp.pad(V, (int(flat_intercept), 0), constant_values=jnp.inf)
        return nig(jnp.zeros_like(V), V, 0, 0), converged & jnp.isfinite(sums.log_weight)

    outer = batch[:-1] if shared else batch
    if outer:
        triangle = triangles.broadcast(triangle, batch, batch)
    for _ in outer:
        fit = jax.vmap(fit)
    prior, converged = fit(triangle)
    # An axis of length one lets each shared prior broadcast against its own data sets.
    return FittedPrior(prior[..., None] if shared and outer else prior, converged)
