"""The conjugate update, and the evidence that normalises it."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Float

from jaxblr.core.batching import aligned
from jaxblr.core.floats import diagonal, nonzero, total
from jaxblr.core.padding import Data
from jaxblr.core.programs import compiled
from jaxblr.exact.belief import NIG, examine, has_density, log_constant, without_nan
from jaxblr.exact.intake import take_in
from jaxblr.exact.statistics import Statistics, stack
from jaxblr.linalg import triangle as triangles
from jaxblr.special.functions import LOG_2PI, log_gamma_ratio


def update(
    prior: NIG,
    X: Float[ArrayLike, "... n p"],
    y: Float[ArrayLike, "... n"],
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> NIG:
    """The posterior after rows y = Xβ + ε, with εᵢ ~ N(0, σ² / precisionᵢ).

    V* = (V⁻¹ + XᵀWX)⁻¹, μ* = V* (V⁻¹μ + XᵀWy), a* = a + n/2, and b* adds half the least
    penalised sum of squares to b. The result has the floating type of the data.

    >>> from jaxblr import reference_prior
    >>> X, y = [[1, 0], [1, 1], [1, 2], [1, 3]], [1.5, 2.5, 4.5, 7.5]
    >>> [round(float(c), 3) for c in update(reference_prior(2), X, y).mean]
    [1.0, 2.0]
    """
    return take_in(prior, Data.of(X, y, precision, mask))[0]


@compiled(tiny=1024)
def condition(prior: NIG, s: Statistics) -> NIG:
    """The posterior after the rows that `s` stands for."""
    return prior.holding(stack(prior.triangle, s.triangle, s.triangle.dtype))


def log_evidence(
    prior: NIG,
    X: Float[ArrayLike, "... n p"],
    y: Float[ArrayLike, "... n"],
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    sigma2: ArrayLike | None = None,
    allow_improper: bool = False,
) -> Float[Array, "..."]:
    """The log density of y with β, and σ² unless it is given, integrated out.

    An improper prior leaves a constant undefined, so the result is NaN. `allow_improper` takes
    the prior's density to be `prior.log_prob(..., allow_improper=True)`, which suits comparisons
    between models that share their improper parts.
    """
    then = _improper_evidence if allow_improper else _proper_evidence
    return take_in(prior, Data.of(X, y, precision, mask), then, sigma2)[0]


def _evidence(allow_improper: bool, prior: NIG, posterior: NIG, sigma2: Any, *_: Any) -> Array:
    return evidence_between(prior, posterior, sigma2=sigma2, allow_improper=allow_improper)


_proper_evidence, _improper_evidence = partial(_evidence, False), partial(_evidence, True)


@compiled("allow_improper", tiny=1024)
def evidence_between(
    prior: NIG, posterior: NIG, *, sigma2: ArrayLike | None = None, allow_improper: bool = False
) -> Float[Array, "..."]:
    """`log_evidence` of the rows that turned `prior` into `posterior`, without those rows."""
    prior = prior.astype(posterior.dtype)
    before, after = examine(prior, sigma2), examine(posterior, sigma2)
    old = without_nan(prior.triangle)
    gain = triangles.growth(old, without_nan(posterior.triangle))
    pivots, grown = aligned(triangles.pivots(old), diagonal(gain.factor))
    new_direction = jnp.log(jnp.where(pivots == 0, nonzero(grown), 1))
    ratio = grown / nonzero(pivots)
    log_growth = jnp.where(pivots == 0, new_direction, jnp.log1p(jnp.where(ratio > -1, ratio, 0)))
    flat = prior.num_coefficients - log_constant(old)[1]
    known = jnp.asarray(1 if sigma2 is None else sigma2, old.dtype)
    n, log_weight, squares, log_growth, flat, a, b, known, old_status, new_status = aligned(
        gain.count, gain.log_weight, gain.residual, total(log_growth), flat,
        before.a, before.b, known, before.status, after.status,
    )  # fmt: skip
    valid = has_density(old_status, b if sigma2 is None else known, allow_improper)
    valid &= new_status == 0
    # Harmless values stand in for those of a flagged data set, whose gradient would be NaN.
    n, squares, a, b, known = (jnp.where(valid, x, 1) for x in (n - flat, squares, a, b, known))
    value = log_weight / 2 - log_growth - n / 2 * LOG_2PI
    if sigma2 is None:
        value += log_variance_integral(a + flat / 2, b, n / 2, squares / 2)
    else:
        value -= n / 2 * jnp.log(known) + squares / (2 * known)
    return jnp.where(valid, value, jnp.nan)


def log_variance_integral(a: Array, b: Array, to_a: Array, to_b: Array) -> Array:
    """log ∫ (σ²)^(-to_a) exp(-to_b / σ²) against IG(a, b), or its kernel if it is improper."""
    proper = (a > 0) & (b > 0)
    new_a, new_b = a + to_a, b + to_b
    a, b = jnp.where(proper, a, 1), jnp.where(proper, b, 1)
    ratio = log_gamma_ratio(a, jnp.where(proper, to_a, 0))
    normalised = ratio - a * jnp.log1p(to_b / b) - to_a * jnp.log(new_b / a)
    return jnp.where(proper, normalised, gammaln(new_a) - new_a * jnp.log(new_b))
