"""What a belief says about coefficients, contrasts, new responses and the noise."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxblr.exact.belief import NIG, Examined, covariance_root, examine
from jaxblr.exact.distributions import InverseGamma, MultivariateT, StudentT
from jaxblr.exact.inputs import batch_shape, check_columns, compiled, per_row
from jaxblr.numerics.batching import aligned, with_rank
from jaxblr.numerics.leverage import project
from jaxblr.numerics.rows import Rows
from jaxblr.numerics.solve import whiten
from jaxblr.numerics.triangle import as_given, with_batch_rank


def noise_scale(found: Examined, sigma2: ArrayLike | None) -> tuple[Array, Array]:
    """The scale and degrees of freedom that σ² gives a marginal: NaN for a flagged data set."""
    if sigma2 is None:
        variance, df = found.b / found.a, 2 * found.a
    else:
        variance = jnp.asarray(sigma2, found.a.dtype)
        df = jnp.full_like(found.a, jnp.inf)
    answered, variance, df = aligned(found.status == 0, variance, df)
    return jnp.where(answered, jnp.sqrt(variance), jnp.nan), jnp.where(answered, df, jnp.nan)


def _marginals(loc: Array, root_variance: Array, scale: Array, df: Array) -> StudentT:
    loc, root_variance, scale, df = aligned(loc, root_variance, scale[..., None], df[..., None])
    scale = scale * root_variance
    return StudentT(jnp.where(jnp.isnan(scale), jnp.nan, loc), scale, df)


def _joint(loc: Array, root: Array, noise: Array | None, scale: Array, df: Array) -> MultivariateT:
    flagged, loc = aligned(jnp.isnan(scale)[..., None], loc)
    loc = jnp.where(flagged, jnp.nan, loc)
    batch = jnp.broadcast_shapes(loc.shape[:-1], () if noise is None else noise.shape[:-1])
    loc = jnp.broadcast_to(loc, batch + loc.shape[-1:])
    return MultivariateT(
        loc, jnp.broadcast_to(df, batch), jnp.broadcast_to(scale, batch), root, noise
    )


def _moments(nig: NIG, found: Examined, name: str, rows: ArrayLike) -> tuple[Array, Array, Array]:
    """The rows once checked, the mean of `rows β`, and the diagonal of `rows V rowsᵀ`."""
    rows = jnp.asarray(rows, nig.dtype)
    check_columns(name, rows.shape, nig.num_coefficients, 2)
    rank = len(batch_shape(**{"belief": nig.batch_shape, name: rows.shape[:-2]}))
    triangle, rows = with_batch_rank(nig.triangle, rank), with_rank(rows, rank + 2)
    variance, fitted = project(triangle, found.solution.coefficients, Rows(rows, rows[..., 0]))
    return rows, fitted + triangle.y_shift[..., None] * rows[..., 0], variance


def noise_of_rows(X: Array, precision: ArrayLike | None) -> Float[Array, "... m"]:
    """The relative variance of each new row: NaN where its precision is not valid."""
    precision = per_row("precision", jnp.asarray(1 if precision is None else precision, X.dtype), X)
    return jnp.where(precision >= 0, 1 / precision, jnp.nan)


@compiled()
def coefficients(nig: NIG, *, sigma2: ArrayLike | None = None) -> StudentT:
    """The marginal of each coefficient: t on 2a degrees of freedom, with scale² (b/a) Vⱼⱼ."""
    found = examine(nig, sigma2)
    return _marginals(*found.solution[:2], *noise_scale(found, sigma2))


@compiled()
def contrast(
    nig: NIG, C: Float[ArrayLike, "... m p"], *, sigma2: ArrayLike | None = None
) -> StudentT:
    """The marginal of each entry of Cβ. With rows of a design as C, this is the fitted mean."""
    if jnp.ndim(C) == 1:
        return contrast(nig, jnp.asarray(C)[None], sigma2=sigma2)[..., 0]
    found = examine(nig, sigma2)
    _, loc, variance = _moments(nig, found, "C", C)
    return _marginals(loc, jnp.sqrt(variance), *noise_scale(found, sigma2))


@compiled()
def predict(
    nig: NIG,
    X: Float[ArrayLike, "... m p"],
    *,
    precision: ArrayLike | None = None,
    sigma2: ArrayLike | None = None,
) -> StudentT:
    """The marginal of a new response at each row x: t with scale² (b/a) (1/precision + xᵀVx)."""
    found = examine(nig, sigma2)
    X, loc, variance = _moments(nig, found, "X", X)
    variance = jnp.add(*aligned(variance, noise_of_rows(X, precision)))
    return _marginals(loc, jnp.sqrt(variance), *noise_scale(found, sigma2))


@compiled()
def joint_coefficients(nig: NIG, *, sigma2: ArrayLike | None = None) -> MultivariateT:
    """The joint distribution of β."""
    found = examine(nig, sigma2)
    loc, root = found.solution.coefficients, covariance_root(nig).mT
    joint = _joint(loc, root, None, *noise_scale(found, sigma2))
    given = as_given(with_batch_rank(nig.triangle, len(nig.batch_shape)))
    return dataclasses.replace(joint, inverse=given.factor)


@compiled()
def joint_contrast(
    nig: NIG, C: Float[ArrayLike, "... m p"], *, sigma2: ArrayLike | None = None
) -> MultivariateT:
    """The joint distribution of Cβ."""
    found = examine(nig, sigma2)
    C, loc, _ = _moments(nig, found, "C", C)
    return _joint(loc, whiten(nig.triangle, C), None, *noise_scale(found, sigma2))


@compiled()
def joint_predict(
    nig: NIG,
    X: Float[ArrayLike, "... m p"],
    *,
    precision: ArrayLike | None = None,
    sigma2: ArrayLike | None = None,
) -> MultivariateT:
    """The joint distribution of new responses at the rows of X."""
    found = examine(nig, sigma2)
    X, loc, _ = _moments(nig, found, "X", X)
    noise = noise_of_rows(X, precision)
    return _joint(loc, whiten(nig.triangle, X), noise, *noise_scale(found, sigma2))


@compiled()
def noise_variance(nig: NIG) -> InverseGamma:
    """The marginal of σ²."""
    found = examine(nig)
    return InverseGamma(*(jnp.where(found.status == 0, x, jnp.nan) for x in (found.a, found.b)))
