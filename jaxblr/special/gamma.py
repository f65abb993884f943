"""The unit gamma distribution, in s = log(x / a), where a large shape a costs no digits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import digamma, ndtri
from jaxtyping import Array, PRNGKeyArray

from jaxblr.core.batching import Shape, aligned, with_rank
from jaxblr.special.functions import LOG_2PI, exp_excess, integrate, newton, stirling_error


def log_density(s: Array, a: Array) -> Array:
    """The log density of s."""
    return (jnp.log(a) - LOG_2PI) / 2 - stirling_error(a) - a * exp_excess(s)


def _outward(s: Array, a: Array, offset: Array | None = None) -> Array:
    """The probability beyond s, away from the mode, over the density at s.

    With an `offset`, each step from s counts `offset + step` times. The rule is double-exponential.
    """
    spacing = 0.07 if s.dtype == jnp.float64 else 0.2
    t = np.arange(-3.6, 5.5, spacing)
    reach = np.exp(t - np.exp(-t))
    slope, curvature = a * jnp.expm1(s), a * jnp.exp(s)
    width = lax.stop_gradient(1 / (jnp.abs(slope) + jnp.sqrt(curvature)))
    signed = jnp.where(s > 0, width, -width)

    def density(node: Array) -> Array:
        step = jnp.minimum(signed * node, 30)
        value = jnp.exp(-slope * step - curvature * exp_excess(step))
        return value if offset is None else value * (offset + step)

    return width * integrate(density, reach, spacing * reach * (1 + np.exp(-t)), s.dtype)


def _log_tail(s: Array, a: Array, upper: Array) -> Array:
    """The log of the probability above s, or below it."""
    outer = jnp.log(_outward(s, a)) + log_density(s, a)
    return jnp.where(upper == (s > 0), outer, jnp.log1p(-jnp.exp(outer)))


def survival(s: Array, a: Array) -> Array:
    """The probability above s."""
    s, a = aligned(s, a)
    found = jnp.exp(_log_tail(jnp.clip(s, -1e4, 40), a, jnp.ones((), bool)))
    return jnp.where(s == -jnp.inf, 1 + 0 * a, found)


def _towards(s: Array, goal: Array, a: Array, upper: Array) -> Array:
    log_tail = _log_tail(s, a, upper)
    move = (log_tail - goal) * jnp.exp(log_tail - log_density(s, a))
    return jnp.where(upper, move, -move)


def inverse_survival(q: Array, a: Array) -> Array:
    """The s that has probability q above it."""
    q, a = jnp.broadcast_arrays(*aligned(q, a))
    upper = q < 0.5
    tail = jnp.where(upper, q, 1 - q)
    inside = jnp.where(tail == 0, 0.5, tail)
    # The log of either tail is concave, so the steps are monotone from a start too far out.
    z = jnp.abs(ndtri(inside)) / jnp.sqrt(a)
    outside = jnp.where(upper, jnp.log1p(z + z**2 / 2), -z - z**2 / 2)
    # Where it holds, Wilson and Hilferty's cube is closer.
    root = (jnp.where(upper, z, -z) - 1 / (3 * a)) / 3
    start = jnp.where((a > 1) & (root > -0.5), 3 * jnp.log1p(root), outside)
    s = newton(_towards, start, lax.rsqrt(1 + a), jnp.log(inside), a, upper)
    return jnp.where(tail == 0, jnp.where(upper, jnp.inf, -jnp.inf) + a, s)


def standard_gamma(key: PRNGKeyArray, a: Array, shape: Shape) -> Array:
    """Exact gamma draws of a shape `a` that broadcasts to `shape`; NaN unless a > 0.

    This is Marsaglia and Tsang's rejection method, run on whole arrays instead of a loop for
    each draw. Derivatives with respect to `a` hold each draw's quantile fixed.
    """
    a = with_rank(jnp.where(a > 0, a, jnp.nan), len(shape))
    key, boost_key = jax.random.split(key)
    # Below one, Gamma(a) is Gamma(a + 1) times a uniform to the power 1 / a.
    raised = jnp.where(a < 1, a + 1, a)
    draws = _follow_shape(_reject(key, lax.stop_gradient(raised), shape), raised)

    def boost() -> Array:
        power = jax.random.exponential(boost_key, shape, a.dtype) / a
        return jnp.where(a < 1, draws * jnp.exp(-power), draws)

    return lax.cond((a < 1).any(), boost, lambda: draws)


def _reject(key: PRNGKeyArray, a: Array, shape: Shape) -> Array:
    d = a - 1 / 3

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        key, draws = carry
        key, normal_key, uniform_key = jax.random.split(key, 3)
        z = jax.random.normal(normal_key, shape, a.dtype)
        t = z * lax.rsqrt(9 * d)
        # log of (acceptance probability) = 3 d (log(1 + t) - t + t²/2 - t³/3)
        series = -(t**4) * (1 / 4 - t * (1 / 5 - t * (1 / 6 - t * (1 / 7 - t / 8))))
        direct = jnp.log1p(t) - t * (1 - t * (1 / 2 - t / 3))
        bound = (
            3 * d * jnp.where(jnp.abs(t) < float(jnp.finfo(a.dtype).eps) ** (1 / 8), series, direct)
        )
        rejected = (t <= -1) | (-jax.random.exponential(uniform_key, shape, a.dtype) > bound)
        return key, jnp.where((draws < 0) & ~rejected, d + d * t * (3 + t * (3 + t)), draws)

    pending = jnp.full(shape, -1, a.dtype)
    return lax.while_loop(lambda carry: (carry[1] < 0).any(), attempt, (key, pending))[1]


@jax.custom_jvp
def _follow_shape(draws: Array, a: Array) -> Array:
    return draws


@_follow_shape.defjvp
def _follow_shape_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    draws, a = _follow_shape(*primals), primals[1]
    s = jnp.log(draws / a)
    # The score of a is log x - ψ(a). Its integral over either tail moves the quantile.
    score = _outward(s, a, s + jnp.log(a) - digamma(a))
    return draws, draws * jnp.where(s > 0, score, -score) * tangents[1]
