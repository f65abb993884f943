"""What differs between the priors: the law of the local scales, and the moves that suit it.

θ = τ λ `unit` is a coefficient's prior standard deviation over that of its least-squares estimate.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxblr.core.batching import Shape
from jaxblr.core.floats import nonzero

# About here, a coefficient passes from being set by its prior to being set by the data.
_KNEE = 2.0


class Family(NamedTuple):
    """A law of λ, where a coefficient in units of σ τ is N(0, λ²)."""

    default_scale: Callable[[Array, Array], Array]
    """The prior median of τ, from the number of rows and the columns' norms."""
    noise: Callable[[PRNGKeyArray, Shape, jnp.dtype], tuple[Array, Array]]
    update: Callable[[tuple[Array, Array], Array, Array], Array]
    """A new λ from `noise`, the size of the coefficient and the old λ."""
    follow: Callable[[Array, Array, Array], tuple[Array, Array]]
    """Move θ with log τ, given θ, λ and the step. Also the log of the prior ratio and Jacobian."""
    is_laplace: bool
    inner_steps: int
    """How many more moves the leading columns of a wide design make in each step."""


def global_log_prior(tau: Array, scale: Array) -> Array:
    """The density of log τ, where τ is half-Cauchy."""
    u = jnp.log(tau / scale)
    return -jnp.logaddexp(u, -u)


def open_uniform(key: PRNGKeyArray, shape: Shape, dtype: jnp.dtype) -> Array:
    """Uniform draws that are neither 0 nor 1."""
    return jax.random.uniform(key, shape, dtype) + jnp.finfo(dtype).eps / 2


def _cauchy_noise(key: PRNGKeyArray, shape: Shape, dtype: jnp.dtype) -> tuple[Array, Array]:
    first, second = open_uniform(key, (2, *shape), dtype)
    return first, second


def _cauchy_update(noise: tuple[Array, Array], size: Array, local: Array) -> Array:
    """An independence move that is accepted more than four times in five, whatever the size.

    With m = size²/2 and x = m/λ², g = 1 - exp(-x) has density ∝ 1/(m + x) on (0, 1). The proposal
    is ∝ 1/(m + g). The usual slice and inverse-gamma updates only creep when m is small.
    """
    m = jnp.maximum(size**2 / 2, 1e-30)
    old = m / local**2
    g = m * jnp.expm1(noise[0] * jnp.log1p(1 / m))
    new = -jnp.log1p(-g)
    accept = noise[1] * (m - jnp.expm1(-old)) / (m + old) < (m + g) / (m + new)
    return jnp.where(accept & (new > 0), jnp.sqrt(m) * lax.rsqrt(new), local)


def _cauchy_follow(theta: Array, local: Array, step: Array) -> tuple[Array, Array]:
    """Scale exp(θ / knee) - 1, so that a small θ follows τ and a large one stays.

    The data fix the large θ, and the prior fixes the small λ. Holding either all θ or all λ
    leaves τ little room.
    """
    shift = jnp.log1p(-jnp.expm1(step) * jnp.expm1(-theta / _KNEE))
    moved = theta + _KNEE * shift
    new = local * (moved / theta) * jnp.exp(-step)
    return moved, jnp.log((1 + local**2) / (1 + new**2)) - shift


def _laplace_noise(key: PRNGKeyArray, shape: Shape, dtype: jnp.dtype) -> tuple[Array, Array]:
    first, second = jax.random.split(key)
    return jax.random.normal(first, shape, dtype) ** 2 / 2, open_uniform(second, shape, dtype)


def _laplace_update(noise: tuple[Array, Array], size: Array, local: Array) -> Array:
    """An exact draw: 1/λ² is inverse Gaussian. Neither root is found by a subtraction."""
    half, uniform = noise
    root = size + half + jnp.sqrt(half * (2 * size + half))
    new = jnp.where(uniform * (root + size) < root, jnp.sqrt(root), size * lax.rsqrt(root))
    return jnp.where(new > 0, new, local)


def _laplace_follow(theta: Array, local: Array, step: Array) -> tuple[Array, Array]:
    return theta * jnp.exp(step), jnp.zeros_like(local)


def laplace_global(
    gamma: Array, threshold: Array, tau: Array, sizes: Float[Array, "... p"], scale: Array
) -> Array:
    """Move τ given Laplace coefficients of these sizes, by a proposal that omits only its prior."""
    new = sizes.sum(-1) / gamma
    gain = global_log_prior(new, scale) - global_log_prior(tau, scale)
    return jnp.where(threshold < gain, new, tau)


FAMILIES = {
    "horseshoe": Family(
        lambda _, norms: 1 / nonzero(jnp.linalg.norm(norms)),
        *(_cauchy_noise, _cauchy_update, _cauchy_follow),
        is_laplace=False,
        inner_steps=8,
    ),
    "lasso": Family(
        lambda count, norms: jnp.sqrt(count) / nonzero(jnp.linalg.norm(norms)),
        *(_laplace_noise, _laplace_update, _laplace_follow),
        is_laplace=True,
        inner_steps=0,
    ),
}
