"""Scan along one coefficient at every scale at once.

A prior that is not log-concave can give a coefficient a spike at the prior's peak and a shoulder a
thousand times as wide. A frame covers only one of them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.mcmc.frame import Frame


class Lines(NamedTuple):
    """For each coefficient, an even mixture of three laws `centre + width sinh(x)`, |x| < `reach`.

    They lie around the prior's peak, the least-squares estimate and the centre of the frame.
    Values are offsets from the origin of the frame.
    """

    centre: Float[Array, "3 p"]
    width: Float[Array, "3 p"]
    reach: Float[Array, "3 p"]

    def place(self, uniform: Float[Array, "k p"]) -> Float[Array, "k p"]:
        part = jnp.minimum(jnp.floor(3 * uniform), 2)
        centre, width, reach = (
            jnp.where(part == 0, x[:1], jnp.where(part == 1, x[1:2], x[2:])) for x in self
        )
        return centre + width * jnp.sinh(reach * (2 * (3 * uniform - part) - 1))

    def log_prob(self, values: Float[Array, "k p"]) -> Float[Array, "k p"]:
        centre, width, reach = (x[:, None] for x in self)
        t = (values[None] - centre) / width
        density = jnp.where(jnp.abs(t) <= jnp.sinh(reach), lax.rsqrt(1 + t * t), 0)
        return jnp.log((density / (6 * reach * width)).sum(0) + jnp.finfo(t.dtype).tiny)


def lines(peak: Float[Array, " p"], frame: Frame, least_squares: Frame) -> Lines:
    p = len(peak)
    fitted, wide = (jnp.linalg.norm(one.basis[:p], axis=1) for one in (frame, least_squares))
    centre = jnp.stack([peak, least_squares.origin[:p], frame.origin[:p]]) - frame.origin[None, :p]
    span = jnp.abs(centre).max(0) + 6 * jnp.maximum(fitted, wide)
    width = jnp.stack([jnp.minimum(fitted, wide) / 200, wide, fitted])
    return Lines(centre, width, jnp.arcsinh(jnp.stack([span, 6 * wide, span]) / width))


def compensated(frame: Frame, p: int) -> Float[Array, "d p"]:
    """Along the basis, the shortest moves that add one to a coefficient: the others make up."""
    rows = frame.basis[:p]
    return (rows / jnp.sum(rows**2, 1, keepdims=True)).T
