"""Differences of log-gamma functions, and root finding for quantiles."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array

LOG_2PI = math.log(2 * math.pi)
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    """Horner's rule, with the constant term first."""
    value = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        value = value * x + coefficient
    return value


def stirling_error(a: Array) -> Array:
    """log Γ(a) less Stirling's formula, (a - ½) log a - a + ½ log 2π."""
    switch = 8 if a.dtype == jnp.float64 else 2
    small, large = jnp.where(a < switch, a, 1), jnp.where(a < switch, switch, a)
    direct = gammaln(small) - (small - 0.5) * jnp.log(small) + small - LOG_2PI / 2
    return jnp.where(a < switch, direct, polynomial(_STIRLING, (1 / large) ** 2) / large)


def log_gamma_ratio(a: Array, step: Array) -> Array:
    """log of Γ(a + step) / (Γ(a) a^step), which tends to zero as a grows."""
    growth = (a + step - 0.5) * jnp.log1p(step / a) - step
    return growth + stirling_error(a + step) - stirling_error(a)


def exp_excess(s: Array) -> Array:
    """eˢ - 1 - s, to full relative precision."""
    near = jnp.abs(s) < 0.5
    small = jnp.where(near, s, 0)
    terms = 15 if s.dtype == jnp.float64 else 8
    series = polynomial(tuple(1 / math.factorial(k + 2) for k in range(terms)), small)
    return jnp.where(near, series * small**2, jnp.expm1(s) - s)


def newton(step: Callable[[Array], Array], start: Array, iterations: int) -> Array:
    """Iterate `x = step(x)` to its fixed point. Derivatives pass through the last two steps only,
    which is exact to third order for Newton's method."""
    rough = lax.fori_loop(
        0, iterations, lambda _, x: lax.stop_gradient(step(x)), lax.stop_gradient(start)
    )
    return lax.fori_loop(0, 2, lambda _, x: step(x), rough)
