"""Draw a few tries, and resample among them and the present point."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from jaxblr.mcmc.modes import choose
from jaxblr.mcmc.surrogate import NormalMixture

# The tries of most moves, and of the move of one coefficient.
TRIES, FEW_TRIES = 8, 4
# The share of a coefficient's tries that come from a Cauchy law, in case the stand-in misleads.
_DEFENCE = 0.25


def resample(log_weights: Float[Array, " m"], uniform: Array) -> Array:
    """The number of a try. The first is the present point, which is kept if none has weight."""
    log_weights = jnp.nan_to_num(log_weights, nan=-jnp.inf, neginf=-jnp.inf)
    return choose(jnp.exp(log_weights - log_weights.max()), uniform)


def window(uniform: Array) -> Float[Array, " tries"]:
    """Consecutive whole numbers, rolled so that 0, which is any one of them, comes first."""
    own = jnp.floor(TRIES * uniform)
    return (np.arange(TRIES, dtype=uniform.dtype) + own) % TRIES - own


def try_mixture(
    mixture: NormalMixture, cauchy: tuple[Array, Array], here: Array, uniform: Array
) -> tuple[Array, Array]:
    """`here` and tries from a mixture or a Cauchy law, with their log densities under the two."""
    chances = jnp.nan_to_num(jax.nn.softmax(mixture.log_weight))
    chances = (1 - _DEFENCE) * (0.85 * chances + 0.15 / len(chances))
    part = choose(jnp.pad(chances, (0, 1), constant_values=_DEFENCE), uniform[0])
    own = jnp.minimum(part, len(chances) - 1)
    normal = mixture.centre[own] + mixture.width[own] * ndtri(uniform[1])
    wild = cauchy[0] + cauchy[1] * jnp.tan(math.pi * (uniform[1] - 0.5))
    x = jnp.append(here, jnp.where(part == own, normal, wild))
    terms = mixture._replace(log_weight=jnp.log(chances / math.sqrt(2 * math.pi))).log_terms(x)
    tail = jnp.log(_DEFENCE / math.pi / cauchy[1]) - jnp.log1p(((x - cauchy[0]) / cauchy[1]) ** 2)
    return x, jax.nn.logsumexp(jnp.concatenate([terms, tail[None]]), 0)
