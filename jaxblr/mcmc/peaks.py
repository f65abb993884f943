"""Find the peaks of a prior that is a plain function, and so has no components to read."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, subjaxprs
from jaxtyping import Array, Float

# The log prior as each coefficient alone takes the values in its column.
Profile = Callable[[Float[Array, "k p"]], Float[Array, "k p"]]

_PEAKS, _MOST_CONSTANTS = 3, 24


def constants(function: Callable[[Array], Any], like: Array, p: int) -> Float[Array, "k p"]:
    """Zero, and the numbers that a function holds, with both signs.

    No search finds a spike of width 1e-9. But the function must hold the spike's place.
    """
    traced = jax.make_jaxpr(function)(like)
    held, pending = list(traced.consts), [traced.jaxpr]
    for jaxpr in pending:
        pending.extend(subjaxprs(jaxpr))
        held += [x.val for step in jaxpr.eqns for x in step.invars if isinstance(x, Literal)]
    rows, numbers = [], {0.0: None}
    for value in (x for x in held if jnp.issubdtype(jnp.result_type(x), jnp.number)):
        if not isinstance(value, jax.Array) and np.ndim(value) == 0:
            numbers[abs(float(value))] = None
        elif np.size(value) <= _MOST_CONSTANTS // 2:
            rows.append(jnp.tile(jnp.asarray(value, like.dtype).reshape(-1, 1), p))
        elif p in np.shape(value):
            by_coefficient = jnp.moveaxis(
                jnp.asarray(value, like.dtype), np.shape(value).index(p), -1
            )
            rows.append(by_coefficient.reshape(-1, p)[: _MOST_CONSTANTS // 2])
    plain = np.tile(np.array([x for x in numbers if x < 1e30], like.dtype)[:, None], p)
    found = jnp.concatenate([plain[:1], *rows, plain[1:]])[:_MOST_CONSTANTS]
    return jnp.concatenate([found, -found[1:]])


def highest_peaks(
    profile: Profile, guesses: Float[Array, "k p"], near: Array, scale: Array, points: int
) -> Float[Array, "peaks p"]:
    """The highest local maxima among some guesses, and on a grid that is dense `near` a point."""
    x = np.linspace(-5, 5, points + 2).astype(near.dtype)[:, None]
    grid, step = near[None] + 2 * scale[None] * np.sinh(x), scale[None] / 8
    heights = profile(jnp.concatenate([guesses, guesses - step, guesses + step, grid]))
    heights = jnp.nan_to_num(heights, nan=-jnp.inf, posinf=-jnp.inf, neginf=-jnp.inf)
    own, left, right, along = jnp.split(heights, np.arange(1, 4) * len(guesses))
    height = jnp.concatenate([own, along[1:-1]])
    sides = jnp.concatenate([jnp.maximum(left, right), jnp.maximum(along[:-2], along[2:])])
    height, places = (
        jnp.where(height > sides, height, -jnp.inf),
        jnp.concatenate([guesses, grid[1:-1]]),
    )
    steps = jnp.concatenate([jnp.broadcast_to(step, guesses.shape), (grid[2:] - grid[:-2]) / 2])

    def take_highest(height: Array, _: None) -> tuple[Array, Array]:
        peak = jnp.take_along_axis(places, jnp.argmax(height, 0)[None], 0)
        return jnp.where(jnp.abs(places - peak) <= steps, -jnp.inf, height), peak[0]

    return lax.scan(take_highest, height, length=_PEAKS)[1]


def peak_widths(profile: Profile, peaks: Float[Array, "k p"], widest: Float[Array, " p"]) -> Array:
    """For each peak, the width of the normal that falls as fast from it; at most `widest`."""
    distances = (0.125 ** np.arange(20)).astype(peaks.dtype)[:, None, None] * widest[None, None]
    tries = jnp.stack([peaks[None] - distances, peaks[None] + distances])
    values = profile(tries.reshape(-1, len(widest))).reshape(tries.shape)
    # The side that falls less counts, so that a bound beside a peak does not pass for its fall.
    fall = profile(peaks)[None] - jnp.nan_to_num(values, nan=-jnp.inf).max(0)
    widths = distances * lax.rsqrt(2 * jnp.minimum(fall, 16))
    nearest = jnp.argmin(jnp.where(fall > 1 / 4, distances, jnp.inf), 0)
    found = jnp.take_along_axis(widths, nearest[None], 0)[0]
    return jnp.where((fall > 1 / 4).any(0), found, widest[None])
