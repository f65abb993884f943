"""Columns that can stand in for one another, as repeats or the levels of a factor do.

The horseshoe gives a large effect to one of them, so the posterior has a mode for each choice, and
the Gibbs steps seldom cross. Exchanging two prior scales, with the coefficients integrated out,
does. What is chosen here is fixed after warm-up, so that the exchange is a symmetric proposal.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxblr.core.floats import diagonal, einsum
from jaxblr.linalg.kernels.substitution import inverse_columns

# The squared correlation above which two columns are rivals.
_ALIKE = 0.8
_MOST_LEADING = 24


def leading_columns(matrix: Float[Array, "n p"], activity: Float[Array, " p"]) -> Int[Array, " k"]:
    """The most active columns of a wide design, a third of which may give way to their rivals."""
    k = min(_MOST_LEADING, len(matrix))
    levels, most = lax.top_k(activity, k - k // 3)
    alike = einsum("nj,np->jp", matrix[:, most], matrix) ** 2 > _ALIKE
    score = jnp.maximum(activity, jnp.where(alike, levels[:, None], 0).max(0))
    return lax.top_k(score.at[most].set(jnp.inf), k)[1]


def chances(gram: Float[Array, "k k"], activity: Float[Array, " k"]) -> Float[Array, "k k"]:
    """How often to exchange each pair. Entry (0, 0), which changes nothing, has half or more."""
    precision = 1 / jnp.clip(jnp.expm1(activity), 0.1, 1000)
    root = inverse_columns(jnp.linalg.cholesky(gram + jnp.diag(precision)).T)
    covariance = einsum("ki,kj->ij", root, root)
    variance = diagonal(covariance)
    # The Gram matrix of a pair, given the other columns, is its posterior less its prior precision.
    left = variance[None] - precision[:, None] * (jnp.outer(variance, variance) - covariance**2)
    alike = jnp.fmax(gram**2, covariance**2 / (left * left.T))
    active = jnp.clip(jnp.maximum(activity[None], activity[:, None]) - 2, 0, 1)
    weights = jnp.triu(jnp.clip((alike - _ALIKE) / (1 - _ALIKE), 0, 1) * active, 1)
    weights /= 2 * jnp.maximum(weights.sum(), 1)
    return weights.at[0, 0].set(1 - weights.sum())


def draw_pairs(key: PRNGKeyArray, chances: Array, shape: tuple[int, ...]) -> Int[Array, "... 2"]:
    """Pairs of columns, with these `chances`."""
    sums = jnp.cumsum(chances.ravel())
    found = jnp.searchsorted(sums, sums[-1] * jax.random.uniform(key, shape, sums.dtype))
    return jnp.stack(jnp.divmod(found, len(chances)), -1)


def exchange(
    pair: Int[Array, "chains 2"], theta: Float[Array, "chains k"], base: Float[Array, "chains k"]
) -> tuple[Float[Array, "chains k"], Float[Array, " chains"]]:
    """Exchange two θ of each chain. Also the log of the prior ratio, if θ / `base` is Cauchy."""
    at = jnp.arange(len(pair), dtype=pair.dtype)[:, None], pair
    old, new, base = theta[at], theta[at][:, ::-1], base[at]
    gain = jnp.log((base**2 + old**2) / (base**2 + new**2))
    return theta.at[at].set(new), gain[:, 0] + gain[:, 1]
