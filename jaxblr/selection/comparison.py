"""Score a model by its leave-one-out predictives and its evidence, and compare such scores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from jaxblr.core.batching import aligned, with_rank
from jaxblr.core.floats import diagonal
from jaxblr.core.inputs import batch_shape, check_rows
from jaxblr.core.padding import Data, trimmed
from jaxblr.core.programs import compiled, exportable
from jaxblr.core.rows import Rows
from jaxblr.exact.belief import NIG, examine
from jaxblr.exact.distributions import StudentT
from jaxblr.exact.posterior import evidence_between
from jaxblr.linalg.triangle import in_columns
from jaxblr.selection.leave_one_out import leave_out


@exportable
class LooScore(NamedTuple):
    """How well a model predicts each of its rows from the others."""

    score: Float[Array, "*batch"]
    """The sum of `log_predictive` over the rows that have one."""
    standard_error: Float[Array, "*batch"]
    num_scored: Int[Array, "*batch"]
    num_flagged: Int[Array, "*batch"]
    log_predictive: Float[Array, "*batch n"]
    pit: Float[Array, "*batch n"]
    """Each row's predictive CDF at its response: uniform if the model is calibrated."""
    flagged: Bool[Array, "*batch n"]
    """The rows that are present but have no predictive, such as those of leverage 1."""
    status: Int[Array, "*batch"]
    """The status of the fit to all the rows."""
    log_evidence: Float[Array, "*batch"]
    """As with `allow_improper=True`: under an improper prior, it has an arbitrary constant."""
    improper_part: UInt32[Array, "*batch"]
    """A checksum of what is improper in the prior. Where two agree, those constants cancel."""
    y: Float[Array, "*batch n"]
    """The responses, with NaN for absent rows."""


@exportable
class Comparison(NamedTuple):
    """A table of m models, in the order given. A model whose fit has a status is NaN throughout."""

    score: Float[Array, "*batch m"]
    """The leave-one-out log score, over the rows that all the models predict."""
    standard_error: Float[Array, "*batch m"]
    difference: Float[Array, "*batch m"]
    """The score less the best score."""
    difference_error: Float[Array, "*batch m"]
    log_bayes_factor: Float[Array, "*batch m"]
    """Against the model with the most evidence. NaN unless every pair has a Bayes factor."""
    probability: Float[Array, "*batch m"]
    """The posterior probability, if all the models are equally likely beforehand."""
    pairwise: Float[Array, "*batch m m"]
    """The log Bayes factor of each model against each other, or NaN where it is undefined."""
    num_scored: Int[Array, "*batch"]
    num_flagged: Int[Array, "*batch"]
    """How many rows are left out of every score because some model flags them."""


def loo_score(
    prior: NIG,
    X: Float[ArrayLike, "... n p"],
    y: Float[ArrayLike, "... n"],
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    sigma2: ArrayLike | None = None,
) -> LooScore:
    """The log score Σᵢ log p(yᵢ | the other rows), with √n times the terms' spread as its error.

    Rows that `loo` cannot predict are flagged, counted and left out of the sum.

    >>> from jaxblr import reference_prior
    >>> X, y = [[1, 0], [1, 0], [1, 0], [1, 0], [1, 1]], [1.0, 2.0, 4.0, 3.0, 9.0]
    >>> found = loo_score(reference_prior(2), X, y)
    >>> round(float(found.score), 2), int(found.num_scored), found.flagged.tolist()
    (-8.54, 4, [False, False, False, False, True])
    """
    score, n = leave_out(prior, Data.of(X, y, precision, mask), sigma2, _score)
    by_row = {name: getattr(score, name) for name in ("log_predictive", "pit", "flagged", "y")}
    return score if n is None else score._replace(**trimmed(by_row, n))


@compiled()
def _score(found: StudentT, prior: NIG, posterior: NIG, sigma2: Any, *data: Any) -> LooScore:
    rows = check_rows(*data)
    shape, rows = found.loc.shape, rows.with_batch_rank(found.loc.ndim - 1)
    scored = found.scale > 0
    # Harmless values stand in for NaN, which would reach the derivatives of the other rows.
    loc, scale = (jnp.where(scored, x, 1) for x in (found.loc, found.scale))
    safe = StudentT(loc, scale, jnp.where(found.df > 0, found.df, 1))
    terms, flagged = safe.log_prob(0), rows.present() & ~scored
    evidence = evidence_between(prior, posterior, sigma2=sigma2, allow_improper=True)
    return LooScore(
        *_sum_and_error(terms, scored),
        scored.sum(-1, dtype=jnp.int32),
        flagged.sum(-1, dtype=jnp.int32),
        jnp.where(scored, terms, jnp.nan),
        jnp.where(scored, safe.cdf(0), jnp.nan),
        flagged,
        examine(posterior, sigma2).status,
        evidence,
        jnp.broadcast_to(_improper_part(prior, rows, sigma2), shape[:-1]),
        jnp.broadcast_to(jnp.where(rows.present(), rows.y, jnp.nan), shape),
    )


def _sum_and_error(terms: Array, kept: Array) -> tuple[Array, Array]:
    """The sum of the kept terms on the last axis, and its standard error."""
    count = kept.sum(-1, dtype=jnp.int32).astype(terms.dtype)
    whole = jnp.where(kept, terms, 0).sum(-1)
    squares = (jnp.where(kept, terms - (whole / jnp.maximum(count, 1))[..., None], 0) ** 2).sum(-1)
    variance = squares * count / jnp.maximum(count - 1, 1)
    error = jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))
    return jnp.where(count > 0, whole, jnp.nan), jnp.where(count > 1, error, jnp.nan)


def _mix(x: Array, salt: ArrayLike = 1) -> Array:
    """Scramble 32-bit words, or the bits of numbers rounded to float32."""
    if x.dtype != jnp.uint32:
        x = lax.bitcast_convert_type(jnp.where(x == 0, 0, x).astype(jnp.float32), jnp.uint32)
    x = x + jnp.asarray(salt, jnp.uint32) * jnp.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ (x >> 16)) * jnp.uint32(multiplier)
    return x ^ (x >> 16)


def _improper_part(prior: NIG, rows: Rows, sigma2: ArrayLike | None) -> Array:
    """A checksum of the flat columns, in any order, and of an improper law of σ². 0 if proper."""
    prior, rows = lax.stop_gradient((prior, rows))
    found, sums, rank = examine(prior, sigma2), in_columns(prior.triangle), rows.X.ndim - 2
    place = with_rank(jnp.arange(rows.X.shape[-2], dtype=jnp.uint32)[:, None], rank + 2)
    columns = jnp.where(rows.present()[..., None], _mix(rows.X, place), 0).sum(-2, dtype=jnp.uint32)
    flat = with_rank(diagonal(sums.factor) == 0, rank + 1)
    of_columns = jnp.where(flat, _mix(columns), 0).sum(-1, dtype=jnp.uint32)
    of_factor = with_rank(_mix(sums.factor).sum(-2, dtype=jnp.uint32), rank + 1)
    whole = _mix(columns + of_factor).sum(-1, dtype=jnp.uint32)
    a, b, status, count, flats, of_columns, whole = aligned(
        found.a, found.b, found.status, sums.count, flat.sum(-1), of_columns, whole
    )
    a = a + flats.astype(a.dtype) / 2
    of_variance = jnp.where(((a > 0) & (b > 0)) | (sigma2 is not None), 0, _mix(a, _mix(b)))
    # After some rows, what is still flat need not be a column: only the same model shares it.
    return of_columns + of_variance + jnp.where((count > 0) & (status != 0), whole, 0)


def compare_models(scores: Sequence[LooScore]) -> Comparison:
    """Compare the `loo_score` of several models of the same responses.

    The error of a difference comes from the differences row by row. A Bayes factor is defined if
    both priors are proper, or improper in the same way: flat on the same columns, with the same
    law for σ². Otherwise it is NaN.

    Models of different rows raise `ValueError`; under `jit`, such a data set is NaN throughout.

    >>> from jaxblr import reference_prior
    >>> X, y = jnp.vander(jnp.arange(6.0), 2, True), [0.1, 1.2, 1.9, 3.2, 3.9, 5.1]
    >>> table = compare_models([loo_score(reference_prior(p), X[:, :p], y) for p in (1, 2)])
    >>> int(table.score.argmax()), bool(jnp.isnan(table.log_bayes_factor).all())
    (1, True)
    """
    if not isinstance(scores, Sequence) or not all(isinstance(s, LooScore) for s in scores):
        raise TypeError("compare_models takes a list that holds the `loo_score` of each model")
    if not scores:
        raise ValueError("compare_models needs at least one model")
    remedy = "Fit every model to the same responses in the same order, with the same rows left out"
    lengths = [s.y.shape[-1] for s in scores]
    if len(set(lengths)) > 1:
        raise ValueError(
            f"the models were fitted to different numbers of rows, {lengths}. {remedy}"
        )
    batch_shape(**{f"model {k}": s.score.shape for k, s in enumerate(scores)})
    table, differs = _compare(*scores)
    if not isinstance(differs, jax.core.Tracer) and np.asarray(differs).any():
        *_, model, row = (int(k) for k in jnp.argwhere(differs, size=1)[0])
        raise ValueError(
            f"the models were fitted to different rows: row {row} of model {model} is not that "
            f"of model 0. {remedy}"
        )
    return table


@compiled(tiny=4096)
def _compare(*scores: LooScore) -> tuple[Comparison, Bool[Array, "*batch m n"]]:
    batch = jnp.broadcast_shapes(*(s.score.shape for s in scores))
    dtype = max((s.score.dtype for s in scores), key=lambda dtype: dtype.itemsize)
    coarsest = min((s.score.dtype for s in scores), key=lambda dtype: dtype.itemsize)

    def stack(name: str, dtype: jnp.dtype | None = None) -> Array:
        parts = ((jnp.asarray(getattr(s, name), dtype), s.score.ndim) for s in scores)
        return jnp.stack([jnp.broadcast_to(x, batch + x.shape[k:]) for x, k in parts], len(batch))

    y, terms = stack("y", coarsest), stack("log_predictive", dtype)
    differs = (y != y[..., :1, :]) & ~(jnp.isnan(y) & jnp.isnan(y[..., :1, :]))
    fitted = (stack("status") == 0) & ~differs.any((-2, -1))[..., None]
    # A model that predicts no row at all would otherwise leave nothing to compare.
    predicts = fitted & (stack("num_scored") > 0)
    flagged = (stack("flagged") & predicts[..., None]).any(-2, keepdims=True)
    kept = ~flagged & ~jnp.isnan(terms) & predicts[..., None]
    score, error = _sum_and_error(terms, kept)
    best = jnp.argmax(jnp.where(jnp.isnan(score), -jnp.inf, score), -1)[..., None, None]
    differences = _sum_and_error(terms - jnp.take_along_axis(terms, best, -2), kept)

    evidence, part = stack("log_evidence", dtype), stack("improper_part")
    both = fitted[..., None] & fitted[..., None, :]
    shared = part[..., None] == part[..., None, :]
    defined = fitted & (shared | ~both).all((-2, -1))[..., None]
    gaps = jnp.where(fitted, evidence, -jnp.inf)
    gaps -= gaps.max(-1, keepdims=True)
    table = Comparison(
        score,
        error,
        *differences,
        jnp.where(defined, gaps, jnp.nan),
        jnp.where(defined, jax.nn.softmax(gaps), jnp.nan),
        jnp.where(both & shared, evidence[..., None] - evidence[..., None, :], jnp.nan),
        kept.any(-2).sum(-1, dtype=jnp.int32),
        flagged.sum((-2, -1), dtype=jnp.int32),
    )
    return table, differs
