"""The posterior mode."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, ArrayLike, Float, Int

from jaxblr.core.floats import einsum, matvec
from jaxblr.core.programs import compiled
from jaxblr.core.status import Status, first_failure
from jaxblr.mcmc.joint import Prior
from jaxblr.mcmc.problem import logdensity
from jaxblr.mcmc.search import fit_frame
from jaxblr.mcmc.target import LogDensity, over_batch
from jaxblr.special.minimise import descend

# The gain in log density below which the search has converged.
_TOLERANCE = 1e-4
_MAX_ROUNDS = 50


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

    Searches along each parameter alternate with it, since it stalls where a prior has a kink.
    A mode at a kink or on a bound is approached, not hit: a Laplace prior gives no exact zeros.

    >>> from jaxblr import reference_prior
    >>> mode = posterior_mode(reference_prior(1), jnp.ones((4, 1)), jnp.array([0.0, 1, 2, 5]))
    >>> round(float(mode.beta[0]), 2), round(float(mode.sigma2), 2)
    (2.0, 2.33)
    """
    density = logdensity(prior, X, y, precision=precision, mask=mask)
    return over_batch(lambda one: _climb(one, max_steps), density.batch_shape)(density)


def _climb(target: LogDensity, max_steps: int) -> PosteriorMode:
    frame, *_, code = fit_frame(target)
    target, size = target.around(frame.origin), target.size

    def loss(offsets: Float[Array, "size m"]) -> Float[Array, " m"]:
        point = target.point(frame.origin[:, None] + offsets)
        # Without the Jacobians the density is that of (β, σ², ν), whose mode is the one asked for.
        value = target.at(offsets) - point.log_jacobian
        value -= 0 if target.prior.knows_sigma else 2 * point.log_sigma
        value -= 0 if point.log_df is None else point.log_df
        return jnp.where(jnp.isnan(value), jnp.inf, -value)

    basis, inverse = frame.basis, frame.inverse
    if frame.has_sigma:
        basis, inverse = block_diag(basis, frame.spread), block_diag(inverse, 1 / frame.spread)
    units = jnp.diag(1 / jnp.linalg.norm(inverse, axis=0))

    def round_(carry: tuple) -> tuple:
        x, least, _, rounds = carry
        x, kinked = _sweep(loss, x, units)
        # L-BFGS stalls at a kink, so it moves only in the directions that keep to those reached.
        rows = jnp.where(kinked[:, None], basis / jnp.linalg.norm(basis, axis=1)[:, None], 0)
        gram = einsum("ik,jk->ij", rows, rows) + jnp.diag(jnp.where(kinked, 1e-6, 1 + 0 * x))
        free = basis - einsum("ik,lk,lj->ij", basis, rows, jnp.linalg.solve(gram, rows))
        free = jnp.where(kinked[:, None], 0, free)

        def along(z: Array) -> Array:
            return loss((x + matvec(free, z))[:, None])[0]

        z, value = descend(along, 0 * x, max_steps, _TOLERANCE / 10)
        return x + matvec(free, z), value, least - value, rounds + 1

    def going(carry: tuple[Array, ...]) -> Array:
        return (carry[2] > _TOLERANCE) & (carry[3] < _MAX_ROUNDS) & (code == 0)

    unknown = jnp.full_like(frame.shift, jnp.inf)
    start = jnp.zeros(size, target.dtype), unknown, unknown, jnp.int32(0)
    x, _, gain, _ = lax.while_loop(going, round_, start)
    point = target.point((frame.origin + x)[:, None])
    # Where the rows can be fitted exactly, the density grows without bound as σ falls.
    found = (gain <= _TOLERANCE) & (jnp.abs(point.log_sigma[0] - target.anchor.log_sigma) < 5)
    code = first_failure((code != 0, code), (~found, Status.NOT_CONVERGED))
    values = point.beta, target.variance(point), point.df
    beta, sigma2, df = jax.tree.map(lambda x: jnp.where(code == 0, x[..., 0], jnp.nan), values)
    return PosteriorMode(beta, sigma2, df, code)


def _sweep(loss: Callable[[Array], Array], x: Array, units: Array) -> tuple[Array, Array]:
    """Minimise along each of `units` in turn, on finer and finer grids. Say which end at a kink."""
    grid = jnp.linspace(-2, 2, 33, dtype=x.dtype)

    def along(x: Array, unit: Array) -> tuple[Array, Array]:
        def zoom(x: Array, width: Array) -> tuple[Array, Array]:
            tries = x[:, None] + unit[:, None] * (width * grid)[None]
            return tries[:, jnp.argmin(loss(tries))], width

        x = lax.scan(zoom, x, 16.0 ** -jnp.arange(4, dtype=x.dtype))[0]
        values = loss(x[:, None] + unit[:, None] * jnp.array([[-0.02, 0, 0.02]], x.dtype))
        return x, values[0] - 2 * values[1] + values[2] > 5 * 0.02**2

    return lax.scan(along, x, units)
