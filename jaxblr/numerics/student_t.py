"""The standard Student-t distribution, accurate in float32 for any degrees of freedom.

With w² = ν log(1 + t²/ν), the density of w is a normal one times a slowly varying factor. One
fixed quadrature rule then gives the tail for every ν, with no loop that depends on the data.
"""

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array

from jaxblr.numerics.batching import aligned, with_rank
from jaxblr.numerics.special import LOG_2PI, log_gamma_ratio, newton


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
    near = u < float(jnp.finfo(u.dtype).eps) ** (1 / 3)
    safe = jnp.where(near, 1, u)
    small = jnp.where(near, u, 0)
    return jnp.sqrt(jnp.where(near, 1 + small / 2 + small**2 / 12, safe / -jnp.expm1(-safe)))


def _tail(w: Array, df: Array) -> tuple[Array, Array]:
    """The log of the probability beyond w ≥ 0, and that probability over the density at w."""
    count, depth = (40, 76.0) if w.dtype == jnp.float64 else (16, 36.0)
    nodes, weights = (
        with_rank(jnp.asarray(x, w.dtype), w.ndim + 1)
        for x in np.polynomial.legendre.leggauss(count)
    )
    half = (depth / 2 / (jnp.sqrt(w**2 + depth) + w))[..., None]
    past, start = half * (1 + nodes), w[..., None]
    values = jnp.exp(-past * (start + past / 2)) * _stretch((start + past) ** 2 / df[..., None])
    area = (half * weights * values).sum(-1)
    peak = log_radial_density(jnp.zeros_like(df), df, 1)
    return peak - w**2 / 2 + jnp.log(area), area / _stretch(w**2 / df)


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


def quantile(q: Array, df: Array) -> Array:
    q, df = aligned(q, _finite(df))
    tail = jnp.where(q < 0.5, q, 1 - q)
    inside = jnp.where(tail == 0, 0.5, tail)
    centre = _tail(jnp.zeros_like(df), df)[0]

    def step(w: Array) -> Array:
        log_tail, ratio = _tail(w, df)
        return w + (log_tail - centre - jnp.log(2 * inside)) * ratio

    start = -ndtri(inside) + jnp.zeros_like(df)
    w = newton(step, start, 4 if q.dtype == jnp.float64 else 2)
    u = w**2 / df
    size = jnp.where(tail == 0, jnp.inf + df, w * jnp.exp(u / 2) / _stretch(u))
    return jnp.where(q < 0.5, -size, size)
