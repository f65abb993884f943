"""Find the peaks of a prior that is a plain function, and so has no components to read."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

# The log prior as each coefficient alone takes the values in its column.
Profile = Callable[[Float[Array, "k p"]], Float[Array, "k p"]]


def sharp_peaks(
    profile: Profile, guess: Float[Array, " p"], near: Array, reach: Array, points: int
) -> Float[Array, "4 p"]:
    """The peaks by a `guess` and by zero, and the two sharpest within `reach` of `near`.

    People put spikes at round numbers, so the search is over a grid of those.
    """
    dtype = near.dtype
    most = points / (2 * reach)
    decade = 10 ** jnp.floor(jnp.log10(most))
    per_unit = decade * jnp.where(
        most >= 5 * decade, 5, jnp.where(most >= 2 * decade, 2, 1)
    ).astype(dtype)
    steps = (np.arange(points) - points // 2).astype(dtype)[:, None]
    grid = (jnp.round(near * per_unit)[None] + steps) / per_unit[None]
    values = profile(grid)
    bend = jnp.nan_to_num(2 * values[1:-1] - values[:-2] - values[2:], nan=-jnp.inf, posinf=0)
    first = jnp.argmax(bend, 0)[None]
    apart = jnp.abs(np.arange(points - 2, dtype=first.dtype)[:, None] - first) > 2
    second = jnp.argmax(jnp.where(apart, bend, -jnp.inf), 0)[None]
    sharpest = jnp.take_along_axis(grid[1:-1], jnp.concatenate([first, second]), 0)

    def climb(peaks: Array, step: Array) -> tuple[Array, None]:
        moves = np.array([0, -1, 1], dtype)[:, None, None] * (step / per_unit)[None, None]
        tries = peaks[None] + moves
        heights = profile(tries.reshape(-1, len(near))).reshape(tries.shape)
        best = jnp.argmax(jnp.nan_to_num(heights, nan=-jnp.inf), 0)
        return jnp.take_along_axis(tries, best[None], 0)[0], None

    start = jnp.concatenate([guess[None], jnp.zeros_like(guess)[None], sharpest])
    return lax.scan(climb, start, (0.5 ** np.arange(1, 5)).astype(dtype))[0]


def peak_widths(profile: Profile, peaks: Float[Array, "k p"], widest: Float[Array, " p"]) -> Array:
    """For each peak, the width of the normal that falls as fast from it; at most `widest`."""
    distances = (0.25 ** np.arange(32)).astype(peaks.dtype)[:, None, None] * widest[None, None]
    tries = jnp.stack([peaks[None] - distances, peaks[None] + distances])
    values = profile(tries.reshape(-1, len(widest))).reshape(tries.shape)
    # The side that falls less counts, so that a bound beside a peak does not pass for its fall.
    fall = profile(peaks)[None] - jnp.nan_to_num(values, nan=-jnp.inf).max(0)
    widths = distances * lax.rsqrt(2 * jnp.minimum(fall, 8))
    nearest = jnp.argmin(jnp.where(fall > 1 / 4, distances, jnp.inf), 0)
    found = jnp.take_along_axis(widths, nearest[None], 0)[0]
    return jnp.where((fall > 1 / 4).any(0), found, widest[None])
