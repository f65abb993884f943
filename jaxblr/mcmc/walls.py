"""A smooth map from the line onto an interval that leaves the inside of the interval alone.

The usual exponential bends a Gaussian likelihood into a banana. This map is the identity a few
`softness` away from the bounds, so a bound costs nothing where the posterior does not meet it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxblr.core.batching import with_rank


class Walls(NamedTuple):
    """u ↦ lower + c softplus((u - lower) / c) - c softplus((u - upper) / c), with softness c."""

    lower: Array | None
    upper: Array | None
    softness: Array

    def change(self, offset: Array, difference: Array) -> Array:
        """The change in the value. With no bound it is the offset, which has more digits."""
        for end, _ in self._sides():
            offset = jnp.where(jnp.isfinite(end), difference, offset)
        return offset

    def _sides(self) -> list[tuple[Array, int]]:
        return [(end, sign) for end, sign in ((self.lower, 1), (self.upper, -1)) if end is not None]

    def forward(self, u: Array) -> tuple[Array, Array]:
        """The value inside the bounds, and the log of its derivative."""
        clipped, excess, log_slope = u, jnp.zeros_like(u), jnp.zeros_like(u)
        for end, sign in self._sides():
            depth = sign * (u - end) / self.softness
            inside = depth >= 0
            tail = jnp.log1p(jnp.exp(jnp.where(inside, -depth, depth)))
            clipped = jnp.where(inside, clipped, end)
            excess += sign * self.softness * tail
            log_slope += jnp.where(inside, 0, depth) - tail
        if self.lower is not None and self.upper is not None:
            log_slope += jnp.log(-jnp.expm1((self.lower - self.upper) / self.softness))
        return clipped + excess, log_slope

    def inverse(self, value: Array) -> Array:
        u = value
        for end, sign in self._sides():
            u += sign * self.softness * jnp.log(-jnp.expm1(sign * (end - value) / self.softness))
        return u

    def nearest(self, value: Array) -> Array:
        """A point of the line that maps to `value`, or just inside the bound that it is beyond."""
        return jnp.clip(value, self.lower, self.upper)

    def position_near(self, value: Array) -> Array:
        """The same, but exact inside the bounds."""
        walls = jax.tree.map(lambda x: with_rank(x, value.ndim), self)
        position = walls.inverse(value)
        return jnp.where(jnp.isfinite(position), position, walls.nearest(value))


def walls(bounds: tuple[Any, Any], softness: Array) -> Walls:
    """Walls with the shape and dtype of `softness`, which a narrow interval reduces."""
    lower, upper = (
        None if end is None else jnp.broadcast_to(jnp.asarray(end, softness.dtype), softness.shape)
        for end in bounds
    )
    if lower is not None and upper is not None:
        softness = jnp.minimum(softness, (upper - lower) / 4)
    return Walls(lower, upper, lax.stop_gradient(softness))


def log_bounds(bounds: tuple[Any, Any], power: int = 1) -> tuple[Any, Any]:
    """The bounds of log x, given those of the positive quantity x^power."""

    def log(end: Any) -> Any:
        if end is None or (isinstance(end, int | float) and end <= 0):
            return None
        return jnp.log(jnp.maximum(end, 0)) / power

    lower, upper = map(log, bounds)
    return (lower, upper) if power > 0 else (upper, lower)
