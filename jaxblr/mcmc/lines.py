"""Search along one coefficient at every scale at once.

A prior that is not log-concave can give a coefficient a spike at the prior's peak and a shoulder a
thousand times as wide. No normal proposal covers both, and no local move crosses between them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtr
from jaxtyping import Array, Float

from jaxblr.core.floats import einsum
from jaxblr.mcmc.frame import Frame

_TRIES = 12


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


class Jump(NamedTuple):
    """Redraw some coefficients, one at a time, by resampling tries against the present value."""

    lines: Lines
    frame: Frame
    density: Callable[[Array], Array]

    @property
    def noise_size(self) -> int:
        """How many normals each chain needs for one call."""
        return -(-self.lines.centre.shape[1] // 4) * (_TRIES + 2)

    def __call__(self, normals: Array, z: Float[Array, "size chains"]) -> Array:
        uniforms = ndtr(normals).reshape(-1, _TRIES + 2, z.shape[1])
        return lax.scan(lambda z, uniform: (self._once(uniform, z), None), z, uniforms)[0]

    def _once(self, uniform: Array, z: Array) -> Array:
        frame, p = self.frame, self.lines.centre.shape[1]
        # A coefficient moves alone or with the others making up for it, with σ held.
        choice = jnp.minimum((2 * p * uniform[0]).astype(jnp.int32), 2 * p - 1)
        direction = jnp.concatenate([compensated(frame, p), frame.inverse[:, :p]], 1)[:, choice]
        offsets = frame.forward(z)[0]
        if frame.has_sigma:
            direction *= jnp.sqrt(frame.conditional(offsets[-1])[1])
            direction = jnp.pad(direction, [(0, 1), (0, 0)])
        own = jax.tree.map(lambda x: x[:, choice % p], self.lines)
        here = jnp.take_along_axis(offsets, choice[None] % p, 0)
        values = jnp.concatenate([here, own.place(uniform[2:])])
        tries = z[:, None] + einsum("ic,kc->ikc", direction, values - here)
        weights = self.density(tries.reshape(len(z), -1)).reshape(values.shape)
        weights = jnp.where(jnp.isfinite(weights), weights - own.log_prob(values), -jnp.inf)
        passed = jnp.cumsum(jax.nn.softmax(weights, 0), 0)
        chosen = jnp.argmax(passed > uniform[1:2] * passed[-1:], 0)
        return jnp.take_along_axis(tries, chosen[None, None], 1)[:, 0]
