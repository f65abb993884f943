"""The modes of a posterior, each with its own frame, as a mixture to propose from."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from jaxblr.mcmc.frame import Frame
from jaxblr.mcmc.independence import dispersion

# A mode with less than this log share of the mass of the largest is left out.
NEGLIGIBLE = -9.0
# The chances that a proposal is as wide as its frame, overdispersed, or overdispersed twice over.
_WIDENED = np.array([0.55, 0.3, 0.15])


class Mode(NamedTuple):
    """A fitted frame, the log determinant of its basis, and the log mass that it accounts for.

    With a leading axis it is several modes. A place that holds none has a mass of zero.
    """

    frame: Frame
    log_volume: Float[Array, "*modes"]
    log_mass: Float[Array, "*modes"]

    def at(self, number: Array | int) -> "Mode":
        return jax.tree.map(lambda x: x[number], self)

    def packed(self) -> Float[Array, " numbers"]:
        """One mode as a vector. A table of those compiles to far fewer kernels than its parts."""
        return jnp.concatenate([part.ravel() for part in jax.tree.leaves(self)])

    @classmethod
    def unpacked(cls, table: Float[Array, "*modes numbers"], like: Frame) -> "Mode":
        parts, structure = jax.tree.flatten(cls(like, like.shift, like.shift))
        ends = np.cumsum([part.size for part in parts])
        shaped = (
            table[..., end - part.size : end].reshape(table.shape[:-1] + part.shape)
            for part, end in zip(parts, ends, strict=True)
        )
        return jax.tree.unflatten(structure, shaped)

    def mended(self) -> "Mode":
        """With the inverse of each basis and its volume worked out afresh.

        The fit updates all three apart, and they drift as it narrows onto a spike.
        """
        spread = jnp.linalg.norm(self.frame.basis, axis=-1, keepdims=True)
        unit = self.frame.basis / spread
        log_volume = jnp.linalg.slogdet(unit)[1] + jnp.log(spread).sum((-2, -1))
        return Mode(
            self.frame._replace(inverse=jnp.linalg.inv(unit) / spread.mT), log_volume, self.log_mass
        )

    @property
    def matters(self) -> Array:
        return self.log_mass >= self.log_mass.max() + NEGLIGIBLE

    @property
    def chances(self) -> Float[Array, " modes"]:
        """How often to propose each. The masses are estimates, so a part is shared out evenly."""
        even = self.matters.astype(self.log_mass.dtype)
        return 0.6 * jnp.nan_to_num(jax.nn.softmax(self.log_mass)) + 0.4 * even / even.sum()

    def starts(self, chains: int) -> Float[Array, "size chains"]:
        """The centres of the modes that matter, dealt out from the largest down."""
        turn = jnp.arange(chains, dtype=jnp.int32) % jnp.maximum(
            self.matters.sum(dtype=jnp.int32), 1
        )
        return self.frame.origin[jnp.argsort(-self.log_mass)[turn]].T

    def sample(self, uniform: Float[Array, "size+2 m"]) -> Float[Array, "size m"]:
        """Positions from the mixture."""
        size = len(uniform) - 2
        widths = jnp.asarray(_widths(size), uniform.dtype)
        z = (
            ndtri(uniform[2:])
            * widths[choose(jnp.asarray(_WIDENED, uniform.dtype), uniform[1])][None]
        )
        each = jax.vmap(lambda frame: frame.origin[:, None] + frame.forward(z)[0])(self.frame)
        return jnp.take_along_axis(each, choose(self.chances, uniform[0])[None, None], 0)[0]

    def log_prob(self, positions: Float[Array, "size m"]) -> Float[Array, " m"]:
        """The log density of the mixture, but for a constant."""
        size = len(positions)
        widths = _widths(size)[:, None]
        levels = (np.log(_WIDENED)[:, None] - size * np.log(widths)).astype(positions.dtype)

        def of_mode(mode: Mode, chance: Array) -> Array:
            z = mode.frame.backward(positions - mode.frame.origin[:, None])
            terms = levels - (z**2).sum(0)[None] / (2 * widths**2).astype(z.dtype)
            terms += (jnp.log(chance) - mode.log_volume - mode.frame.forward(z)[1])[None]
            return jnp.where(jnp.isnan(terms), -math.inf, terms)

        return jax.nn.logsumexp(jax.vmap(of_mode)(self, self.chances), (0, 1))


def _widths(size: int) -> np.ndarray:
    return dispersion(size) ** np.array([0, 0.6, 1.6])


def choose(weights: Float[Array, " k"], uniform: Float[Array, "..."]) -> Array:
    """For each uniform number, an index drawn in proportion to the weights; 0 if there are none."""
    passed = jnp.cumsum(weights)
    levels = uniform[..., None] * passed[-1]
    return jnp.argmax(passed.reshape((1,) * uniform.ndim + (-1,)) > levels, -1)
