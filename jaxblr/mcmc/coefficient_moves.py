"""Moves of the coefficients among the components of their prior, proposed from a stand-in."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from jaxblr.core.floats import matvec, nonzero
from jaxblr.mcmc import surrogate
from jaxblr.mcmc.frame import product
from jaxblr.mcmc.modes import choose
from jaxblr.mcmc.surrogate import Conditional, NormalMixture, Squares, responsibilities
from jaxblr.mcmc.target import LogDensity
from jaxblr.mcmc.tries import TRIES, resample, try_mixture, window

# From columns of coefficients to whole columns of values.
Completion = Callable[[Float[Array, "p m"]], Float[Array, "size m"]]


class CoefficientMoves(NamedTuple):
    """A collapsed Gibbs sweep over the stand-in, with each move corrected to the posterior."""

    target: LogDensity
    prior: NormalMixture
    likelihood: Squares

    def _holding_scalars(self, values: Array, uniform: Array) -> tuple[Completion, Array]:
        """How ν and σ go with moves of β, and a σ that those moves leave alone.

        Half of the time σ follows the size of the residuals, which all but integrates it out.
        """
        target, p = self.target, self.target.beta_size
        log_sigma = target.anchor.log_sigma if target.prior.knows_sigma else values[-1]

        def held(beta: Array) -> Array:
            return jnp.concatenate([beta, jnp.tile(values[p:, None], (1, beta.shape[1]))])

        if target.prior.knows_sigma or target.robust is not None:
            return held, log_sigma

        def log_size(beta: Array) -> Array:
            squares = target.least_squares.sum_of_squares(beta) / nonzero(
                target.least_squares.count
            )
            return jnp.where(
                uniform < 0.5, jnp.log(nonzero(squares)) / 2 - target.anchor.log_sigma, 0
            )

        log_sigma -= log_size(values[:p, None])[0]
        return lambda beta: held(beta).at[-1].set(log_sigma + log_size(beta)), log_sigma

    def step(self, uniform: dict[str, Array], values: Array) -> Array:
        """Draw a component for each coefficient. Move them all together, and then one by one."""
        target, p, choices = self.target, self.target.beta_size, uniform["choices"]
        complete, log_sigma = self._holding_scalars(values, choices[1])
        squares = jax.tree.map(lambda x: x * jnp.exp(-log_sigma), self.likelihood)
        shares = jnp.exp(responsibilities(self.prior, values[:p, None])[..., 0])
        component = jax.vmap(choose, (1, 0))(shares, uniform["coefficients"][0])
        given, mean, inverse = surrogate.condition(
            squares, self.prior, component, target.anchor.beta
        )

        # The tries lie on an ellipse through the chain, as in elliptical slice sampling.
        angles = 2 * math.pi / TRIES * window(choices[2])[None]
        angles *= jnp.minimum(jnp.exp(2 - 5 * choices[3]), 1)
        axis = given.narrowing * matvec(given.root, ndtri(uniform["coefficients"][1]))
        beta = values[:p, None] + (values[:p] - mean)[:, None] * (jnp.cos(angles) - 1)
        beta += axis[:, None] * jnp.sin(angles)
        z = product(inverse, (beta - mean[:, None]) / given.narrowing[:, None])
        tries = complete(beta).at[:, 0].set(values)
        weights = target.of_values(tries) + (z**2).sum(0) / 2
        weights += _own(responsibilities(self.prior, beta), component).sum(0)
        values = tries[:, resample(weights, choices[4])]
        if target.prior.beta.is_log_concave:
            return values

        def one(carry: tuple[Array, Conditional], at: tuple[Array, Array]) -> tuple[Any, None]:
            return self._one_coefficient(*at, *carry, squares, complete, choices[5] < 0.2), None

        turns = jnp.arange(p, dtype=jnp.int32), uniform["one by one"]
        return lax.scan(one, (values, given), turns)[0][0]

    def _one_coefficient(
        self, j: Array, uniform: Array, values: Array, given: Conditional, squares: Squares,
        complete: Completion, alone: Array,
    ) -> tuple[Array, Conditional]:  # fmt: skip
        """Redraw a coefficient and its component. Unless it is `alone`, the others make up."""
        target, beta = self.target, values[: self.target.beta_size]
        own, mixture = (
            jnp.arange(len(beta), dtype=j.dtype) == j,
            jax.tree.map(lambda x: x[:, j], self.prior),
        )
        direction = jnp.where(own, 1, jnp.where(alone, 0, given.direction(j) * given.narrowing**2))

        # Along the line, all but the coefficient's own prior make one normal observation of it.
        centre = jnp.where(own, target.anchor.beta, given.centre)
        width = jnp.where(own, 4 * mixture.width.max(), given.width)
        slopes = jnp.concatenate([matvec(squares.factor, direction), direction / width])
        gaps = jnp.concatenate(
            [matvec(squares.factor, beta) - squares.target, (beta - centre) / width]
        )
        precision = (slopes**2).sum()
        mean = beta[j] - (slopes * gaps).sum() / precision

        posterior, cauchy = (
            mixture.times_normal(mean, precision),
            (mean, 1.5 * lax.rsqrt(precision)),
        )
        x, log_density = try_mixture(posterior, cauchy, beta[j], uniform)
        moved = jnp.where(
            own[:, None], x[None], beta[:, None] + direction[:, None] * (x - beta[j])[None]
        )
        tries, shares = complete(moved).at[:, 0].set(values), responsibilities(self.prior, moved)
        weights = target.of_values(tries) - log_density
        weights += jnp.where(own[:, None], 0, _own(shares, given.component)).sum(0)
        chosen = resample(weights, uniform[2, 0])
        component = choose(jnp.exp(shares[:, j, chosen]), uniform[2, 1])
        rest = jnp.where(jnp.append(jnp.zeros_like(own), own), 0, slopes**2).sum()
        return tries[:, chosen], given.switched(j, component, self.prior, rest)


def _own(values: Float[Array, "components p m"], component: Array) -> Float[Array, "p m"]:
    return jnp.take_along_axis(values, component[None, :, None], 0)[0]
