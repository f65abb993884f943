"""A map from standard normals to an approximation of the posterior.

Given σ, a normal prior and a normal likelihood give a normal β with precision A/σ² + P. One basis
makes A and P both diagonal, so that conditional costs O(p²) at every σ. For other models A and P
are fitted. Every kernel works on the normals, where the posterior is close to a unit ball.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.core.floats import einsum


def product(matrix: Float[Array, "i j"], columns: Float[Array, "j m"]) -> Float[Array, "i m"]:
    """`matrix @ columns`, at full precision."""
    return einsum("ij,jm->im", matrix, columns)


class Frame(NamedTuple):
    """Offsets from `origin`, as a function of normals. The last of each is log σ, if it is unknown.

    log σ is `shift + spread z + skew (√(z² + 4) - 2)`. Where that makes 1/σ² grow by a factor of
    1 + g, the coordinate along column j of `basis` has precision q = 1 + g `share`ⱼ and mean
    g `drift`ⱼ / q.
    """

    origin: Float[Array, " size"]
    basis: Float[Array, "d d"]
    inverse: Float[Array, "d d"]
    share: Float[Array, " d"]
    drift: Float[Array, " d"]
    shift: Float[Array, ""]
    spread: Float[Array, ""]
    skew: Float[Array, ""]

    @property
    def has_sigma(self) -> bool:
        return self.origin.shape[-1] > self.share.shape[-1]

    def conditional(self, to_log_sigma: Float[Array, " m"]) -> tuple[Array, Array]:
        """The means and precisions along the basis, given offsets of log σ."""
        # The barrier keeps the exponential out of the loop over the coordinates.
        ratio, share = (
            lax.optimization_barrier(jnp.exp(-2 * to_log_sigma))[None],
            self.share[:, None],
        )
        precision = (1 - share) + share * ratio
        return self.drift[:, None] * (ratio - 1) / precision, precision

    def assemble(self, along: Float[Array, "d m"], to_log_sigma: Float[Array, " m"]) -> Array:
        """Offsets, from coordinates along the basis and offsets of log σ."""
        offsets = product(self.basis, along)
        return jnp.concatenate([offsets, to_log_sigma[None]]) if self.has_sigma else offsets

    def forward(self, z: Float[Array, "size m"]) -> tuple[Float[Array, "size m"], Array]:
        """The offsets, and the log Jacobian of the map less that of the basis."""
        if not self.has_sigma:
            return self.assemble(z, z[0]), jnp.zeros_like(z[0])
        root = jnp.sqrt(z[-1] ** 2 + 4)
        to_log_sigma = self.shift + self.spread * z[-1] + self.skew * (root - 2)
        mean, precision = self.conditional(to_log_sigma)
        slope = self.spread + self.skew * z[-1] / root
        offsets = self.assemble(mean + z[:-1] / jnp.sqrt(precision), to_log_sigma)
        return offsets, jnp.log(slope) - jnp.log(precision).sum(0) / 2

    def backward(self, offsets: Float[Array, "size m"]) -> Float[Array, "size m"]:
        """The normals that give these offsets."""
        along = product(self.inverse, offsets[: len(self.share)])
        if not self.has_sigma:
            return along
        mean, precision = self.conditional(offsets[-1])
        tilt = self.skew / self.spread
        level = (offsets[-1] - self.shift) / self.spread + 2 * tilt
        z = (level - tilt * jnp.sqrt(level**2 + 4 * (1 - tilt**2))) / (1 - tilt**2)
        return jnp.concatenate([(along - mean) * jnp.sqrt(precision), z[None]])

    def centred(self) -> "Frame":
        """The same conditionals, with the origin where the normals are zero."""
        if not self.has_sigma:
            return self
        mean, precision = self.conditional(self.shift[None])
        origin = self.origin + self.assemble(mean, self.shift[None])[:, 0]
        root = jnp.sqrt(precision[:, 0])
        gain = jnp.exp(-2 * self.shift) / root**2
        basis, inverse = self.basis / root[None], self.inverse * root[:, None]
        share, drift = self.share * gain, self.drift * gain / root
        return Frame(origin, basis, inverse, share, drift, 0 * self.shift, self.spread, self.skew)

    def matching(self, values: Array, weights: Array, floor: Array) -> "Frame":
        """The frame whose log σ has three moments of weighted values, each of variance `floor`."""
        mean = jnp.sum(weights * values)
        deviation = jnp.sqrt(jnp.sum(weights * ((values - mean) ** 2 + floor)))
        skewness = jnp.sum(weights * ((values - mean) / deviation) ** 3)
        # For a normal z, √(z² + 4) - 2 has mean 0.217 and variance 0.075, and skews z by 1.16.
        tilt = jnp.clip(skewness / 1.16, -0.75, 0.75)
        spread = deviation / jnp.sqrt(1 + 0.075 * tilt**2)
        return self._replace(shift=mean - 0.217 * tilt * spread, spread=spread, skew=tilt * spread)
