"""The standard Student-t distribution, accurate in float32 for any degrees of freedom.

With w² = ν log(1 + t²/ν), the density of w is a normal one times a slowly varying factor. One
fixed quadrature rule then gives the tail for every ν, with no loop that depends on the data.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri
from jaxtyping import Array

from jaxblr.core.batching import aligned
from jaxblr.special.functions import LOG_2PI, integrate, log_gamma_ratio, newton, polynomial

# The even part of u / (1 - e⁻ᵘ), in powers of u².
_BERNOULLI = (1, 1 / 12, -1 / 720, 1 / 30240, -1 / 1209600, 1 / 47900160)


def _finite(df: Array) -> Array:
    """An infinite df is the normal distribution, and so is this one, to rounding."""
    return jnp.minimum(df, float(jnp.finfo(df.dtype).eps) ** -1.75)


def log_radial_density(squared: Array, df: Array, dimension: int) -> Array:
    """The log density of a standard multivariate t, at a squared distance from its centre."""
    squared, df = aligned(squared, _finite(df))
    constant = log_gamma_ratio(df / 2, jnp.full_like(df, dimension / 2)) - dimension / 2 * LOG_2PI
    return constant - (df + dimension) / 2 * jnp.log1p(squared / df)


def _log_spread(z: Array, df: Array) -> Array:
    """log(1 + z²/ν), even where z² overflows."""
    far = jnp.abs(z) > 1e15
    beyond = 2 * jnp.log(jnp.where(far, jnp.abs(z), 1)) - jnp.log(df)
    return jnp.where(far, jnp.logaddexp(0, beyond), jnp.log1p(jnp.where(far, 0, z) ** 2 / df))


def log_density(z: Array, df: Array) -> Array:
    z, df = aligned(z, _finite(df))
    return log_radial_density(jnp.zeros_like(df), df, 1) - (df + 1) / 2 * _log_spread(z, df)


def _stretch(u: Array) -> Array:
    """The root of u / (1 - e⁻ᵘ), for u ≥ 0."""
    near = u < 0.3
    safe, small = jnp.where(near, 1, u), jnp.where(near, u, 0)
    series = small / 2 + polynomial(_BERNOULLI[: 6 if u.dtype == jnp.float64 else 3], small**2)
    return jnp.sqrt(jnp.where(near, series, safe / (1 - jnp.exp(-safe))))


def _tail(w: Array, df: Array) -> tuple[Array, Array]:
    """The log of the probability beyond w ≥ 0, and that probability over the density at w."""
    count, depth = (40, 76.0) if w.dtype == jnp.float64 else (16, 36.0)
    half, share = depth / 2 / (jnp.sqrt(w**2 + depth) + w), 1 / df

    def density(node: Array) -> Array:
        past = half * (1 + node)
        return jnp.exp(-past * (w + past / 2)) * _stretch((w + past) ** 2 * share)

    area = half * integrate(density, *np.polynomial.legendre.leggauss(count), w.dtype)
    peak = log_radial_density(jnp.zeros_like(df), df, 1)
    return peak - w**2 / 2 + jnp.log(area), area / _stretch(w**2 * share)


def cdf(z: Array, df: Array) -> Array:
    z, df = aligned(z, _finite(df))
    # Written so that the derivative at zero is the density, not that of an absolute value.
    size = jnp.where(z < 0, -z, z)
    near = size**2 < df * float(jnp.finfo(z.dtype).eps) ** 0.5
    small = jnp.where(near, size, 0)
    spread = _log_spread(jnp.where(near | jnp.isinf(z), 1, size), df)
    w = jnp.where(near, small * (1 - small**2 / df / 4), jnp.sqrt(df * spread))
    tail = jnp.where(jnp.isinf(z), 0 * df, jnp.exp(_tail(w, df)[0]))
    return jnp.where(z < 0, tail, 1 - tail)


def _towards(w: Array, goal: Array, df: Array) -> Array:
    log_tail, ratio = _tail(w, df)
    return (log_tail - goal) * ratio


def quantile(q: Array, df: Array) -> Array:
    q, df = aligned(q, _finite(df))
    tail = jnp.where(q < 0.5, q, 1 - q)
    inside = jnp.where(tail == 0, 0.5, tail)
    start = -ndtri(inside) + jnp.zeros_like(df)
    w = newton(_towards, start, jnp.ones((), df.dtype), jnp.log(inside), df)
    # The quadrature is good to rounding, which would leave the median just off zero.
    w -= jnp.where(q == 0.5, lax.stop_gradient(w), 0)
    u = w**2 / df
    size = jnp.where(tail == 0, jnp.inf + df, w * jnp.exp(u / 2) / _stretch(u))
    return jnp.where(q < 0.5, -size, size)
