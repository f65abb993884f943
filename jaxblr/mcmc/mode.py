"""The posterior mode."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxblr.exact.inputs import compiled
from jaxblr.exact.status import Status
from jaxblr.mcmc.fitting import fit_frame
from jaxblr.mcmc.joint import Prior
from jaxblr.mcmc.problem import first_failure, logdensity
from jaxblr.mcmc.target import LogDensity, over_batch
from jaxblr.numerics.batching import select

# The gain in log density below which the search has converged.
_TOLERANCE = 1e-3


class PosteriorMode(NamedTuple):
    """Where the posterior density is highest, and a status for each data set: 0 when found."""

    beta: Float[Array, "*batch p"]
    sigma2: Float[Array, "*batch"]
    df: Float[Array, "*batch"] | None
    status: Int[Array, "*batch"]


@compiled("max_steps")
def posterior_mode(
    prior: Prior,
    X: Float[ArrayLike, "... n p"],
    y: Float[ArrayLike, "... n"],
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    max_steps: int = 500,
) -> PosteriorMode:
    """The maximum of `log_joint` over (β, σ²), by Optax's L-BFGS in whitened coordinates.

    A mode at a kink or on a bound is approached, not hit: a Laplace prior gives no exact zeros.

    >>> from jaxblr import reference_prior
    >>> mode = posterior_mode(reference_prior(1), jnp.ones((4, 1)), jnp.array([0.0, 1, 2, 5]))
    >>> round(float(mode.beta[0]), 2), round(float(mode.sigma2), 2)
    (2.0, 2.33)
    """
    density = logdensity(prior, X, y, precision=precision, mask=mask)
    return over_batch(lambda one: _climb(one, max_steps), density.batch_shape)(density)


def _climb(target: LogDensity, max_steps: int) -> PosteriorMode:
    import optax

    frame, *_, code = fit_frame(target)
    target = target.around(frame.origin)

    def loss(z: Array) -> Array:
        offsets = frame.forward(z[:, None])[0]
        point = target.point(frame.origin[:, None] + offsets)
        # Without the Jacobians the density is that of (β, σ², ν), whose mode is the one asked for.
        value = target.at(offsets) - point.log_jacobian
        value -= 0 if target.prior.knows_sigma else 2 * point.log_sigma
        value -= 0 if point.log_df is None else point.log_df
        return jnp.where(jnp.isnan(value[0]), jnp.inf, -value[0])

    solver = optax.lbfgs()

    def iterate(carry: tuple) -> tuple:
        z, state, best, least, idle, steps = carry
        value, gradient = jax.value_and_grad(loss)(z)
        idle = jnp.where(value < least - _TOLERANCE / 100, 0, idle + 1)
        best, least = select(value <= least, (z, value), (best, least))
        move, state = solver.update(gradient, state, z, value=value, grad=gradient, value_fn=loss)
        state = jax.tree.map(lambda new, old: new.astype(old.dtype), state, carry[1])
        return z + move.astype(z.dtype), state, best, least, idle, steps + 1

    def going(carry: tuple) -> Array:
        return (carry[4] < 8) & (carry[5] < max_steps) & (code == 0)

    z: Any = jnp.zeros_like(frame.origin)
    with jax.numpy_dtype_promotion("standard"):
        start = z, solver.init(z), z, jnp.full_like(z[0], jnp.inf), jnp.int32(0), jnp.int32(0)
        _, _, z, least, idle, _ = lax.while_loop(going, iterate, start)
    # A kink has no small gradient, so the test is that no short move gains. Nor may σ have run off.
    moves = jnp.concatenate([jnp.eye(len(z), dtype=z.dtype), -jnp.eye(len(z), dtype=z.dtype)])
    gain = least - jax.vmap(loss)(z[None] + 0.05 * moves).min()
    offsets = frame.forward(z[:, None])[0]
    found = (idle >= 8) & (gain < _TOLERANCE)
    point = target.point(frame.origin[:, None] + offsets)
    found &= jnp.abs(point.log_sigma[0] - target.anchor.log_sigma) < 5
    code = first_failure((code != 0, code), (~found, Status.NOT_CONVERGED))
    values = point.beta, target.variance(point), point.df
    beta, sigma2, df = jax.tree.map(lambda x: jnp.where(code == 0, x[..., 0], jnp.nan), values)
    return PosteriorMode(beta, sigma2, df, code)
