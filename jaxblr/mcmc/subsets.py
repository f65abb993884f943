"""Robust fits from many starts, as in FAST-S (Salibian-Barrera and Yohai, 2006).

Heavy-tailed errors can disown any set of rows, and each set that they might is a mode of the
posterior. A fit to a few rows that happen to be clean lies in the basin of the clean mode, and a
few steps of iteratively reweighted least squares take it to the bottom.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxblr.core.batching import chunk_elements
from jaxblr.core.floats import diagonal, einsum, join, matvec, nonzero
from jaxblr.mcmc.distributions import Components
from jaxblr.mcmc.errors import expected_precision
from jaxblr.mcmc.frame import Frame, product
from jaxblr.mcmc.target import LogDensity

_STEPS = 5
# Where ν is learned, the modes that differ from least squares have about this one.
_LOW_DF = 1.5


def num_starts(p: int) -> int:
    """Each costs O(np²), and together they cost a small share of the sampling."""
    return 4 * min(max(500 // (p * p + 60), 2), 8)


def num_without_prior(p: int) -> int:
    """How many of the fits, which come first, are to the rows alone."""
    return 3 * num_starts(p) // 4


def subset_fits(target: LogDensity, first: Frame, peaks: Components) -> Float[Array, "size m"]:
    """Positions at which different sets of rows are fitted. `first` is the least-squares frame."""
    robust, anchor, p = target.robust, target.anchor, target.beta_size
    assert robust is not None
    errors = robust.errors_at(None if anchor.df is None else jnp.full_like(anchor.df, _LOW_DF))
    # In the coordinates of the frame the columns are orthonormal, so Gram matrices do little harm.
    basis, residuals = first.basis[:p, :p], anchor.residuals
    X = product(robust.X, basis * jnp.exp(-anchor.log_sigma))
    spread, identity = jnp.linalg.norm(basis, axis=1), jnp.eye(p, dtype=X.dtype)
    unit, spare = 2 * math.pi * jnp.exp(2 * errors.log_peak()), jnp.maximum(robust.count - p, 1)

    def fit(start: tuple[Array, Array, Array]) -> Array:
        subset, centre, width = start
        rows = basis / jnp.maximum(width, spread / 300)[:, None]
        prior_gram = product(rows.T, rows)
        prior_moment = matvec(rows.T, (centre - anchor.beta) / jnp.maximum(width, spread / 300))

        def step(number: Array, carry: tuple) -> tuple:
            weights, _, variance = carry
            weighted = X * weights[:, None]
            gram = product(weighted.T, X)
            # A little ridge leaves at least squares whatever the rows do not determine.
            gram += 1e-6 * diagonal(gram).max() * identity + variance * prior_gram
            along = _solve(gram, matvec(weighted.T, residuals) + variance * prior_moment)
            squares = (residuals - matvec(X, along)) ** 2
            if target.prior.knows_sigma:
                variance = jnp.ones_like(variance)
            else:
                # The first scale is a mean of low power, which outliers hardly move. Then comes EM.
                typical = (jnp.sqrt(jnp.sqrt(jnp.sqrt(squares))).sum() / spare) ** 8 * unit
                variance = jnp.where(number == 0, typical, (weights * squares).sum() / spare)
            return expected_precision(errors, squares / variance), along, variance

        begin = subset.astype(X.dtype), jnp.zeros_like(spread), jnp.full((), 0.01, X.dtype)
        _, along, variance = lax.fori_loop(jnp.int32(0), jnp.int32(_STEPS), step, begin)
        beta = jnp.where(width < spread / 300, centre, anchor.beta + matvec(basis, along))
        return target.join(
            target.beta_walls.position_near(beta),
            target.df_walls.nearest(jnp.full_like(variance, math.log(_LOW_DF))),
            target.sigma_walls.nearest(anchor.log_sigma + jnp.log(variance) / 2),
        )

    starts = _subsets(X, robust.present), *_priors(peaks, p)
    at_once = max(chunk_elements() // max(X.size, 1), 1)
    return lax.map(
        fit, starts, batch_size=0 if at_once >= num_starts(p) else _divisor(p, at_once)
    ).T


def _solve(gram: Float[Array, "p p"], moment: Float[Array, " p"]) -> Float[Array, " p"]:
    """By Gauss-Jordan elimination, which works on all starts at once where LAPACK would not."""

    def eliminate(k: Array, rows: Array) -> Array:
        pivot = rows[k] / rows[k, k]
        is_pivot = jnp.arange(len(rows), dtype=k.dtype)[:, None] == k
        return jnp.where(is_pivot, pivot[None], rows - rows[:, k, None] * pivot[None])

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(gram)), eliminate, join(gram, moment))[:, -1]


def _divisor(p: int, limit: int) -> int:
    """A batch size that leaves no remainder, which would be compiled a second time."""
    return max(k for k in range(1, limit + 1) if num_starts(p) % k == 0)


def _priors(peaks: Components, p: int) -> Components:
    """For each start, the normal that stands for each coefficient's prior: none, or a component."""
    rng, m = np.random.default_rng(0), num_starts(p)
    which = rng.integers(len(peaks.centre), size=(m, p), dtype=np.int32)
    number = np.arange(m)[:, None]
    held = (number >= num_without_prior(p)) & ((number % 2 == 1) | (rng.random((m, p)) < 0.5))
    centre, width = (jnp.take_along_axis(x, which, 0) for x in peaks)
    return Components(centre, jnp.where(held, width, jnp.inf))


def _subsets(X: Float[Array, "n p"], present: Bool[Array, " n"]) -> Bool[Array, "m n"]:
    """Sets of p random rows; and, since few of those are clean if p is large, sets of most rows."""
    p, rng = X.shape[1], np.random.default_rng(0)
    large = 6
    rank, count = jnp.cumsum(present, dtype=jnp.int32) - 1, present.sum(dtype=X.dtype)

    def random_rows(*shape: int) -> Array:
        picked = (rng.random(shape).astype(X.dtype) * count).astype(jnp.int32)
        return (picked[..., None] == rank[None, None]).any(1) & present[None]

    small = random_rows(num_starts(p) - large - 1, p)
    centred = jnp.where(present[:, None], X - X.sum(0, keepdims=True) / nonzero(count), 0)

    def towards_skew(_: Array, scores: Array) -> Array:
        """A cluster skews the rows in its direction, and this power iteration turns to that."""
        scores = einsum("mj,nj->mn", einsum("mn,nj->mj", scores**2, centred), centred)
        return scores / nonzero(jnp.abs(scores).max(1, keepdims=True))

    seeds = random_rows(large, 1).astype(X.dtype)
    scores = lax.fori_loop(jnp.int32(0), jnp.int32(5), towards_skew, seeds)
    leverage = (X**2).sum(1)
    ordinary = leverage * count <= 1.001 * leverage.sum()
    # The fits that heed the prior come last, and get some of each kind too.
    kinds = ordinary[None], scores[1:] <= 0, small, scores[:1] <= 0
    return jnp.concatenate(kinds) & present[None]
