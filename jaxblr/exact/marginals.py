"""What a belief says about coefficients, contrasts, new responses and the noise."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxblr.core.arrays import as_array, loses_digits
from jaxblr.core.batching import aligned
from jaxblr.core.floats import finite, safe_root, under_derivative
from jaxblr.core.inputs import batch_shape, check_columns, per_row, two_floats
from jaxblr.core.padding import Data, padded, trimmed
from jaxblr.core.programs import compiled, from_python
from jaxblr.core.rows import Rows
from jaxblr.exact.belief import NIG, Examined, examine
from jaxblr.exact.distributions import InverseGamma, MultivariateT, StudentT
from jaxblr.exact.intake import rounding_matters
from jaxblr.linalg.leverage import leverages, predictions
from jaxblr.linalg.solve import covariance_root, whiten
from jaxblr.linalg.triangle import as_given, with_batch_rank


class Noise(NamedTuple):
    """The scale and degrees of freedom that σ² gives a marginal. They are 1 unless `answered`."""

    scale: Float[Array, "*batch"]
    df: Float[Array, "*batch"]
    answered: Bool[Array, "*batch"]


def noise_scale(found: Examined, sigma2: ArrayLike | None) -> Noise:
    given = found.b if sigma2 is None else jnp.asarray(sigma2, found.a.dtype)
    answered, given, a = aligned(found.status == 0, given, found.a)
    given, a = jnp.where(answered, given, 1), jnp.where(answered, a, 1)
    variance, df = (given / a, 2 * a) if sigma2 is None else (given, jnp.full_like(a, jnp.inf))
    return Noise(safe_root(variance), df, answered)


def _marginals(loc: Array, spread: Array, noise: Noise, valid: ArrayLike = True) -> StudentT:
    """`spread` is the scale over σ, and `valid` marks the rows that have one."""
    loc, spread, valid, scale, df, answered = aligned(
        loc, spread, jnp.asarray(valid), *(part[..., None] for part in noise)
    )
    loc, scale = (jnp.where(answered & valid, x, jnp.nan) for x in (loc, scale * spread))
    return StudentT(loc, scale, jnp.where(answered, df, jnp.nan))


def _joint(loc: Array, spread: Array, of_rows: Array | None, noise: Noise) -> MultivariateT:
    answered, loc = aligned(noise.answered[..., None], loc)
    loc = jnp.where(answered, loc, jnp.nan)
    batch = jnp.broadcast_shapes(loc.shape[:-1], () if of_rows is None else of_rows.shape[:-1])
    scale, df = (jnp.broadcast_to(jnp.where(noise.answered, x, jnp.nan), batch) for x in noise[:2])
    return MultivariateT(jnp.broadcast_to(loc, batch + loc.shape[-1:]), df, scale, spread, of_rows)


def _new_rows(nig: NIG, name: str, given: Any) -> Rows:
    """Rows with no response, checked, and with as many batch axes as they and the belief have."""
    X, low = two_floats(given, nig.dtype)
    check_columns(name, X.shape, nig.num_coefficients, 2)
    rank = len(batch_shape(**{"belief": nig.batch_shape, name: X.shape[:-2]}))
    return Rows(X, X[..., 0], X_low=low).with_batch_rank(rank)


def _moments(found: Examined, rows: Rows, project: Callable = predictions) -> tuple[Array, ...]:
    """The mean of `rows β` and the diagonal of `rows V rowsᵀ`; and which rows hold no NaN."""
    triangle = with_batch_rank(found.triangle, rows.X.ndim - 2)
    spoilt = (~jnp.isfinite(rows.X).all(-1) | ~jnp.isfinite(rows.y)).astype(rows.X.dtype)
    # The compiler drops this, but `vmap` sees that both alternatives depend on the rows.
    zeros = jnp.where(False, spoilt, 0)
    rows, spoilt, _ = under_derivative(
        (rows, zeros, found.b), (jax.tree.map(finite, rows), spoilt, found.b)
    )
    variance, loc = project(triangle, found.solution.coefficients, rows)
    return loc, variance, spoilt == 0


def _predictive(
    found: Examined, rows: Rows, noise: Array | None, sigma2: Any, project: Callable = predictions
) -> StudentT:
    loc, variance, valid = _moments(found, rows, project)
    if noise is not None:
        variance, noise, valid = aligned(variance, noise, valid)
        variance, valid = variance + jnp.where(noise >= 0, noise, 0), valid & (noise >= 0)
    return _marginals(loc, safe_root(variance), noise_scale(found, sigma2), valid)


def prediction_errors(nig: NIG, rows: Rows, sigma2: ArrayLike | None) -> StudentT:
    """`predict` for rows that are present, less their y, which keeps its digits for a large y."""
    noise = noise_of_rows(rows.X, rows.weight)
    rank = max(len(nig.batch_shape), len(rows.batch_shape))
    rows = rows._replace(weight=None, mask=None).with_batch_rank(rank)
    found = _predictive(examine(nig, sigma2), rows, noise, sigma2, leverages)
    return StudentT(-found.loc, found.scale, found.df)


def _at_rows(program: Callable[..., StudentT], nig: NIG, data: Data, sigma2: Any) -> StudentT:
    """Run a program of new rows: padded if they are few, and with all the digits that matter."""
    if from_python() and (small := padded(data)):
        found = program(nig, small.X, small.precision, sigma2)
        cut = trimmed({"loc": found.loc, "scale": found.scale}, data.X.shape[-2])
        return StudentT(**cut, df=found.df)
    if loses_digits(data.X) and (not from_python() or rounding_matters(nig.triangle)):
        data = data.with_all_digits()
    return program(nig, data.X, data.precision, sigma2)


def noise_of_rows(X: Array, precision: ArrayLike | None) -> Float[Array, "... m"]:
    """The relative variance of each new row: NaN where its precision is not valid."""
    precision = per_row("precision", jnp.asarray(1 if precision is None else precision, X.dtype), X)
    return jnp.where(precision >= 0, 1 / precision, jnp.nan)


@compiled(tiny=1024)
def coefficients(nig: NIG, *, sigma2: ArrayLike | None = None) -> StudentT:
    """The marginal of each coefficient: t on 2a degrees of freedom, with scale² (b/a) Vⱼⱼ."""
    found = examine(nig, sigma2)
    return _marginals(*found.solution[:2], noise_scale(found, sigma2))


def contrast(
    nig: NIG, C: Float[ArrayLike, "... m p"], *, sigma2: ArrayLike | None = None
) -> StudentT:
    """The marginal of each entry of Cβ. With rows of a design as C, this is the fitted mean."""
    if np.ndim(C := as_array(C)) == 1:
        return contrast(nig, C[None], sigma2=sigma2)[..., 0]
    return _at_rows(_contrast, nig, Data(C, None), sigma2)


@compiled()
def _contrast(nig: NIG, C: Any, _: Any, sigma2: ArrayLike | None) -> StudentT:
    return _predictive(examine(nig, sigma2), _new_rows(nig, "C", C), None, sigma2)


def predict(
    nig: NIG,
    X: Float[ArrayLike, "... m p"],
    *,
    precision: ArrayLike | None = None,
    sigma2: ArrayLike | None = None,
) -> StudentT:
    """The marginal of a new response at each row x: t with scale² (b/a) (1/precision + xᵀVx)."""
    return _at_rows(_predict, nig, Data.of(X, None, precision), sigma2)


@compiled()
def _predict(nig: NIG, X: Any, precision: Any, sigma2: ArrayLike | None) -> StudentT:
    rows = _new_rows(nig, "X", X)
    return _predictive(examine(nig, sigma2), rows, noise_of_rows(rows.X, precision), sigma2)


@compiled()
def joint_coefficients(nig: NIG, *, sigma2: ArrayLike | None = None) -> MultivariateT:
    """The joint distribution of β."""
    found = examine(nig, sigma2)
    loc, spread = found.solution.coefficients, covariance_root(found.triangle).mT
    joint = _joint(loc, spread, None, noise_scale(found, sigma2))
    given = as_given(with_batch_rank(found.triangle, len(nig.batch_shape)))
    return dataclasses.replace(joint, inverse=given.factor)


@compiled()
def joint_contrast(
    nig: NIG, C: Float[ArrayLike, "... m p"], *, sigma2: ArrayLike | None = None
) -> MultivariateT:
    """The joint distribution of Cβ."""
    found, rows = examine(nig, sigma2), _new_rows(nig, "C", C)
    return _joint_at(found, rows, None, sigma2)


def _joint_at(found: Examined, rows: Rows, noise: Array | None, sigma2: Any) -> MultivariateT:
    loc, _, valid = _moments(found, rows)
    loc, spread = jnp.where(valid, loc, jnp.nan), whiten(found.triangle, rows.X)
    return _joint(loc, spread, noise, noise_scale(found, sigma2))


@compiled()
def joint_predict(
    nig: NIG,
    X: Float[ArrayLike, "... m p"],
    *,
    precision: ArrayLike | None = None,
    sigma2: ArrayLike | None = None,
) -> MultivariateT:
    """The joint distribution of new responses at the rows of X."""
    found, rows = examine(nig, sigma2), _new_rows(nig, "X", X)
    return _joint_at(found, rows, noise_of_rows(rows.X, precision), sigma2)


@compiled(tiny=1024)
def noise_variance(nig: NIG) -> InverseGamma:
    """The marginal of σ²."""
    found = examine(nig)
    return InverseGamma(*(jnp.where(found.status == 0, x, jnp.nan) for x in (found.a, found.b)))
