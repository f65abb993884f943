"""Differences of log-gamma functions, and the quadrature and root finding behind quantiles."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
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
    return jnp.where(near, series * small**2, jnp.exp(s) - (1 + s))


def integrate(
    integrand: Callable[[Array], Array], nodes: np.ndarray, weights: np.ndarray, dtype: jnp.dtype
) -> Array:
    """Σ weight * integrand(node), where a node is a scalar and the integrand any array.

    Few values take all the nodes at once. Many take them in turn, which keeps them in the cache.
    """
    rule = jnp.asarray(nodes, dtype), jnp.asarray(weights, dtype)
    like = jax.eval_shape(integrand, rule[0][0])
    if like.size * len(nodes) <= 2**13:
        return jax.vmap(lambda node, weight: weight * integrand(node))(*rule).sum(0)

    def add(area: Array, at: tuple[Array, Array]) -> tuple[Array, None]:
        return area + at[1] * integrand(at[0]), None

    return lax.scan(jax.checkpoint(add), jnp.zeros_like(like), rule, unroll=4)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def newton(move: Callable[..., Array], start: Array, unit: Array, *parameters: Array) -> Array:
    """Add Newton's `move(x, *parameters)` to each x until what is left of it is rounding.

    `unit` is the distance over which the slope changes by about its own size.
    """
    tolerance = unit * float(jnp.finfo(start.dtype).eps) ** 0.5

    def step(carry: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        x, moving, count = carry
        change = jnp.where(moving, move(x, *parameters), 0)
        return x + change, jnp.abs(change) > tolerance, count + 1

    first = start, jnp.ones_like(start, bool), 0
    return lax.while_loop(lambda carry: carry[1].any() & (carry[2] < 16), step, first)[0]


@newton.defjvp
def _newton_jvp(move: Callable[..., Array], primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """At a root, the move follows the parameters exactly as the root does."""
    root = newton(move, *primals)
    return root, jax.jvp(partial(move, root), primals[2:], tangents[2:])[1]
