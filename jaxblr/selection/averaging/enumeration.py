"""Every subset of columns, a block at a time, and the few that are kept of them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxblr.core.batching import chunk_elements
from jaxblr.core.floats import einsum
from jaxblr.selection.averaging.blocks import normalise, triangle_of, weigh_block
from jaxblr.selection.averaging.subsets import Centred, Layout, Moments, Survey
from jaxblr.selection.averaging.weights import Scorer


def depth(layout: Layout) -> int:
    """How many groups are doubled at once. The others are looped over."""
    fits = chunk_elements() // (2 * len(layout.owner) + 1)
    return min(len(layout.groups), max(fits.bit_length() - 1, 1))


def _bits(numbers: Int[Array, "..."], count: int) -> Bool[Array, "... count"]:
    places = jnp.arange(count, dtype=numbers.dtype).reshape((1,) * numbers.ndim + (count,))
    return (numbers[..., None] >> places) & 1 == 1


def _meets_needs(models: Int[Array, " models"], layout: Layout) -> Any:
    """Whether each model, which has a bit for each group, has all that its groups need."""
    allowed: Any = True
    for group, needed in enumerate(layout.need_matrix):
        if bits := sum(1 << int(other) for other in np.flatnonzero(needed)):
            allowed &= (models & (1 << group) == 0) | (models & bits == bits)
    return allowed


def enumerate_models(
    data: Centred, scorer: Scorer, layout: Layout, num_best: int, num_kept: int
) -> Survey:
    """Survey all the models of one data set."""
    p, dtype = len(layout.owner), data.root.dtype
    inner = depth(layout)
    outer, sizes = len(layout.groups) - inner, layout.sizes
    order = [*layout.always, *(j for g in layout.groups[inner:] + layout.groups[:inner] for j in g)]
    riders = jnp.concatenate([jnp.eye(p, dtype=dtype), data.origin[None]])
    places = np.array([p, *order[::-1]])
    triangle, riders = (
        triangle_of(data.root[:, places]),
        jnp.pad(riders, ((0, 0), (0, 1))).T[places],
    )
    looped = np.repeat(np.arange(outer), sizes[inner:])

    def block(number: Array) -> tuple[Array, Array, Moments, Array]:
        chosen, allowed, log_allowed = _bits(number, outer), True, jnp.zeros((), dtype)
        on = jnp.concatenate([jnp.ones(len(layout.always), bool), chosen[looped]])
        if layout.needs:
            models = (number << inner) + jnp.arange(2**inner, dtype=jnp.int32)
            allowed = _meets_needs(models, layout)
            log_priors = scorer.log_prior[lax.population_count(models)]
            log_allowed = normalise(jnp.where(allowed, log_priors, -jnp.inf))[1]
        count = chosen.sum(dtype=jnp.int32)
        return *weigh_block(
            triangle, riders, on, count, sizes[:inner], scorer, allowed
        ), log_allowed

    numbers = jnp.arange(2**outer, dtype=jnp.int32)
    log_weights, log_totals, parts, log_allowed = lax.map(jax.checkpoint(block), numbers)
    log_allowed = normalise(log_allowed)[1] if layout.needs else log_allowed[0]
    shares, log_total = normalise(log_totals)

    def average(values: Array) -> Array:
        return einsum("b,b...->...", shares, values)

    origin = parts.mean[jnp.argmax(log_totals)]
    mean = origin + average(parts.mean - origin[None])
    inclusion = jnp.concatenate([parts.inclusion, _bits(numbers, outer).astype(dtype)], 1)
    between = average(parts.between + (parts.mean - mean[None]) ** 2)
    moments = Moments(average(inclusion), mean, between, *map(average, parts[3:]))

    log_weights, count = log_weights.ravel(), len(layout.groups)
    best = largest(lax.stop_gradient(log_weights), min(num_best, len(log_weights)))
    if len(log_weights) <= num_kept:
        kept, kept_weight = jnp.arange(2**count, dtype=jnp.int32), normalise(log_weights)[0]
    else:
        kept = systematic(lax.stop_gradient(log_weights - log_total), num_kept)
        kept_weight = jnp.full(num_kept, 1 / num_kept, dtype)
    zeros = jnp.zeros(count, dtype)
    found = _bits(best, count), log_weights[best], _bits(kept, count), kept_weight
    return Survey(
        moments, log_total, log_allowed, *found, zeros, zeros + 1, zeros + jnp.inf, jnp.int32(0)
    )


def _in_rows(values: Array, fill: float, length: int) -> Array:
    padded = jnp.pad(values, (0, -len(values) % length), constant_values=fill)
    return padded.reshape(-1, length)


def largest(values: Float[Array, " n"], count: int) -> Int[Array, " count"]:
    """The places of the largest values, in order. They lie in the rows with the largest maxima."""
    if len(values) <= 64 * count:
        return lax.top_k(values, count)[1]
    rows = _in_rows(values, -jnp.inf, 32)
    chosen = largest(rows.max(1), count)
    at = lax.top_k(rows[chosen].ravel(), count)[1]
    return chosen[at // 32] * 32 + at % 32


def systematic(log_weights: Float[Array, " n"], count: int) -> Int[Array, " count"]:
    """The places at which the running share of the weights passes `count` evenly spaced levels."""
    rows = _in_rows(log_weights, -jnp.inf, 32 if len(log_weights) <= 2**20 else 256)
    masses = jnp.exp(rows).sum(1)
    running = jnp.cumsum(masses)
    levels = (jnp.arange(count, dtype=rows.dtype) + 0.5) / count * running[-1]
    # Rounding may step where there is no weight. The running maximum passes over such places.
    running = lax.cummax(jnp.where(masses > 0, running, 0))
    row = jnp.searchsorted(running, levels).astype(jnp.int32)
    weights = jnp.exp(rows[row])
    inside = lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights, 1), 0), 1)
    left = jnp.clip(levels - (running[row] - masses[row]), 1e-6 * inside[:, -1], inside[:, -1])
    return row * rows.shape[1] + (inside < left[:, None]).sum(1, dtype=jnp.int32)
