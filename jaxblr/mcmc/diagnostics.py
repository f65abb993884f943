"""Convergence diagnostics, as in Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxblr.core import floats
from jaxblr.core.batching import Shape, batchwise
from jaxblr.core.inputs import float_type
from jaxblr.core.programs import compiled

MAX_RHAT = 1.01
MIN_ESS = 400
MIN_DRAWS = 8
_BINS = 512


class Diagnostics(NamedTuple):
    """For each quantity: rank-normalised split R-hat, effective sample sizes, the mean's error."""

    rhat: Float[Array, "..."]
    ess_bulk: Float[Array, "..."]
    ess_tail: Float[Array, "..."]
    mcse: Float[Array, "..."]

    @property
    def converged(self) -> Bool[Array, "..."]:
        """Whether R-hat is under 1.01, with 400 effective draws in the bulk and in the tails."""
        return (self.rhat < MAX_RHAT) & (self.ess_bulk >= MIN_ESS) & (self.ess_tail >= MIN_ESS)


@compiled("exact_ranks")
def diagnose(draws: Float[ArrayLike, "... chains draws"], exact_ranks: bool = True) -> Diagnostics:
    """Diagnose the chains of each scalar quantity.

    Without `exact_ranks`, ranks come from a histogram of 512 bins instead of a sort, which is what
    `run_mcmc` does: on a CPU the sort takes longer than the sampling. A quantity that never moves
    has an infinite R-hat and no effective draws.

    >>> found = diagnose(jax.random.normal(jax.random.key(0), (4, 1000)))
    >>> bool(found.converged), bool(diagnose(jnp.ones((4, 1000))).converged)
    (True, False)
    """
    x = jnp.asarray(draws, float_type(draws))
    if x.ndim < 2 or x.shape[-1] < MIN_DRAWS:
        raise ValueError(
            f"draws has shape {x.shape}, but must be (..., chains, draws) "
            f"with at least {MIN_DRAWS} draws"
        )
    halves = split(x.reshape(-1, *x.shape[-2:]))
    found = jax.vmap(lambda one: _diagnose(one, _by_sorting if exact_ranks else _by_binning))(
        halves
    )
    return jax.tree.map(lambda part: part.reshape(x.shape[:-2]), found)


def split(x: Float[Array, "... chains draws"]) -> Float[Array, "... halves length"]:
    """Each half of each chain as a chain, without a middle draw."""
    half = x.shape[-1] // 2
    if x.shape[-1] % 2:
        x = jnp.concatenate([x[..., :half], x[..., -half:]], -1)
    return x.reshape(*x.shape[:-2], -1, half)


class _Cells(NamedTuple):
    """Draws placed in ordered cells: by value, and by distance from the median."""

    of_draw: Int[Array, " total"]
    counts: Float[Array, " cells"]
    folded_order: Int[Array, " cells"]


_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _flatten(table: Array, index: Array) -> tuple[Array, Array, Shape]:
    """A batch of tables as one. Under `vmap`, each index would be spelt out in full instead."""
    batch, cells = jnp.broadcast_shapes(table.shape[:-1], index.shape[:-1]), table.shape[-1]
    first = cells * jnp.arange(math.prod(batch), dtype=index.dtype).reshape(*batch, 1)
    return jnp.broadcast_to(table, (*batch, cells)).ravel(), first + index, batch


@batchwise
def _add_at(table: Array, index: Array, weights: Array) -> Array:
    flat, index, batch = _flatten(table, index)
    return flat.at[index].add(weights, **_IN_BOUNDS).reshape(*batch, -1)


def _tally(index: Array, weights: ArrayLike, cells: int, dtype: np.dtype) -> Array:
    return _add_at(jnp.zeros(cells, dtype), index, jnp.atleast_1d(jnp.asarray(weights, dtype)))


@batchwise
def _look_up(table: Array, index: Array) -> Array:
    # Without the barrier, an entry of the table is computed again for each draw that reads it.
    flat, index, _ = _flatten(lax.optimization_barrier(table), index)
    return flat.at[index].get(**_IN_BOUNDS)


def _by_sorting(x: Float[Array, " total"]) -> _Cells:
    ordered, total = jnp.sort(x), len(x)
    index = jnp.minimum(jnp.searchsorted(ordered, x), total - 1)
    distance = jnp.abs(ordered - (ordered[(total - 1) // 2] + ordered[total // 2]) / 2)
    folded = jnp.minimum(jnp.searchsorted(jnp.sort(distance), distance), total - 1)
    return _Cells(index, _tally(index, 1, total, x.dtype), folded)


def _by_binning(x: Float[Array, " total"]) -> _Cells:
    """Seven quantiles of a small sample cut the line in eight, and each part has as many bins."""
    sample = x[len(x) // 128 :: max(len(x) // 63, 1)]
    below = jnp.mean((sample[:, None] > sample[None]).astype(x.dtype), 1)
    levels = np.array([0.02, 0.1, 0.27, 0.5, 0.73, 0.89, 0.96], x.dtype)
    knots = jnp.max(jnp.where(below[None] <= levels[:, None], sample[None], -jnp.inf), 1)
    gaps = jnp.maximum(knots[1:] - knots[:-1], jnp.finfo(x.dtype).tiny)
    knots, gaps, rates = lax.optimization_barrier((knots, gaps, 1 / gaps))

    def squash(t: Array) -> Array:
        return 1 - 1 / (1 + jnp.maximum(t, 0))

    def cell(share: Array) -> Array:
        return jnp.clip((_BINS * share).astype(jnp.int32), 0, _BINS - 1)

    place = 1 - squash((knots[0] - x) * rates[0]) + squash((x - knots[-1]) * rates[-1])
    place += sum(jnp.clip((x - knots[k]) * rates[k], 0, 1) for k in range(6))
    index = cell(place / 8)
    counts = _tally(index, 1, _BINS, x.dtype)

    t = (np.arange(_BINS // 8) + 0.5) / (_BINS // 8)
    along = np.stack([1 - 1 / t, *[t] * 6, t / (1 - t)]).astype(x.dtype)
    middles = jnp.pad(knots, (1, 0), "edge")[:, None] + jnp.pad(gaps, 1, "edge")[:, None] * along
    middles = middles.ravel()
    median = jnp.min(jnp.where(jnp.cumsum(counts) >= len(x) / 2, middles, jnp.inf))
    return _Cells(index, counts, cell(squash(jnp.abs(middles - median) / gaps[2:4].sum())))


def _normal_scores(counts: Array, total: int) -> Array:
    rank = lax.optimization_barrier(jnp.cumsum(counts) - (counts - 1) / 2)
    limit = 1 - 1.25 / (total + 0.25)
    return math.sqrt(2) * lax.erf_inv(
        jnp.clip((2 * rank - total - 1) / (total + 0.25), -limit, limit)
    )


def _diagnose(x: Float[Array, "halves length"], rank: Callable[[Array], _Cells]) -> Diagnostics:
    total = x.size
    index, counts, folded_order = rank(x.ravel())
    folded_counts = _tally(folded_order, counts, len(counts), x.dtype)
    folded = _look_up(_look_up(_normal_scores(folded_counts, total), folded_order), index)
    bulk = _look_up(_normal_scores(counts, total), index)
    below = jnp.cumsum(counts) - counts
    # A spike can put a quantile in the last cell, and its tail is then that cell.
    ends = [jnp.sum(below <= q * (total - 1), dtype=jnp.int32) for q in (0.05, 0.95)]
    tails = [index < jnp.minimum(end, jnp.sum(below < total, dtype=jnp.int32) - 1) for end in ends]
    parts = bulk, x - x[0, 0], *tails
    series = jnp.stack([part.astype(x.dtype).reshape(x.shape) for part in parts])
    sizes, pooled, within = _sizes(series)
    folded_pooled, folded_within = _variances(folded.reshape(x.shape))[1:]
    rhat = jnp.sqrt(jnp.fmax(pooled[0] / within[0], folded_pooled / folded_within))
    # A chain that stands still has ties, which can leave its ranks looking well mixed.
    moves = (x[:, 1:] != x[:, :-1]).any(-1).all() & jnp.isfinite(pooled[1])
    sizes = jnp.where(moves, sizes, 0)
    mcse = jnp.sqrt(jnp.var(series[1], ddof=1) / sizes[1])
    return Diagnostics(jnp.where(moves, rhat, jnp.inf), sizes[0], sizes[2:].min(), mcse)


def _variances(x: Float[Array, "... halves length"]) -> tuple[Array, Array, Array]:
    """The centred chains, the pooled estimate of the variance, and the mean variance within."""
    means, length = x.mean(-1), x.shape[-1]
    centred = x - means[..., None]
    within = jnp.mean(centred**2, (-2, -1))
    return centred, within + jnp.var(means, -1, ddof=1), within * length / (length - 1)


def _sizes(x: Float[Array, "... halves length"]) -> tuple[Array, Array, Array]:
    """Effective sample sizes by Geyer's initial monotone sequence, then the two variances."""
    halves, length = x.shape[-2:]
    centred, pooled, within = _variances(x)
    padded = 1 << (2 * length - 1).bit_length()
    spectrum = jnp.fft.rfft(centred, padded)
    power = floats.total(spectrum * spectrum.conj(), -2)
    covariance = jnp.fft.irfft(power, padded)[..., :length] / (halves * length)
    count = (length - 1) // 2
    rho = (
        (1 - (within[..., None] - covariance[..., : 2 * count]) / pooled[..., None])
        .at[..., 0]
        .set(1)
    )
    even, pairs = rho[..., 0::2], rho[..., 0::2] + rho[..., 1::2]
    lags = np.arange(count, dtype=np.int32).reshape((1,) * (pairs.ndim - 1) + (-1,))
    end = jnp.min(jnp.where(pairs > 0, count - 1, lags), -1, keepdims=True)
    terms = jnp.where(lags < end, 2 * lax.cummin(pairs, pairs.ndim - 1), 0)
    time = jnp.sum(terms + jnp.where(lags == end, jnp.maximum(even, 0), 0), -1) - 1
    sizes = halves * length / jnp.maximum(time, 1 / math.log10(halves * length))
    return jnp.where(pooled > 0, sizes, 0), pooled, within


def error_of_mean(x: Float[Array, "... chains draws"]) -> Float[Array, "..."]:
    """The Monte Carlo standard error of the mean."""
    return jnp.sqrt(jnp.var(x, (-2, -1), ddof=1) / _sizes(split(x))[0])
