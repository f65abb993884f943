"""One step of all the chains of a data set: a partly collapsed Gibbs sampler.

1. τ moves, and the scales θ with it, with σ and the coefficients integrated out.
2. σ, then the coefficients, are drawn given the scales.
3. Each local scale moves given its coefficient.

A wide design is split in two. The bulk of its columns is integrated out through an n × n matrix,
which leaves a small regression on the leading ones. Those hold the large scales, which would spoil
that matrix, and the doubtful effects, which mix slowest. So they repeat 2 and 3 on their own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxblr.numerics.floats import diagonal, einsum, matvec, stack_rows
from jaxblr.numerics.gamma import standard_gamma
from jaxblr.numerics.solve import solve_rows
from jaxblr.selection.shrinkage.design import Design
from jaxblr.selection.shrinkage.gaussian import Ridge, draw_wide, ridge, row_factor
from jaxblr.selection.shrinkage.scales import (
    Family,
    global_log_prior,
    laplace_global,
    open_uniform,
)

_MOST_LEADING = 24
_ACCEPTANCE = 0.42


class Walkers(NamedTuple):
    """Where the chains are, in the units of a `Design`, and what tunes them."""

    gamma: Float[Array, "chains p"]
    theta: Float[Array, "chains p"]
    sigma: Float[Array, " chains"]
    tau: Float[Array, " chains"]
    log_step: Float[Array, " chains"]
    activity: Float[Array, " p"]
    """The average of log(1 + θ²) in warm-up, which chooses the leading columns of a wide design."""


class Noise(NamedTuple):
    """The random numbers of a step. Those of σ and of the leading columns have one row a draw."""

    step: Array
    thresholds: Array
    chi2: Array
    leading: Array
    leading_local: Any
    bulk: Any
    local: Any
    gamma: Array | None


def start(key: PRNGKeyArray, design: Design, chains: int) -> Walkers:
    """Dispersed scales, at which every column is in play: a small scale is slow to grow."""
    (rows, p), dtype = design.matrix.shape, design.matrix.dtype
    z = jax.random.normal(key, (chains, p + 1), dtype)
    level = jnp.sqrt((design.df + 1) / p) * jnp.exp(z[:, 0] / 2)
    theta = level[:, None] * jnp.exp(z[:, 1:] / 2)
    tau = level / jnp.exp(jnp.log(design.unit).mean())
    activity = matvec(design.matrix.T, design.target) ** 2 * rows
    return Walkers(0 * theta, theta, 1 + 0 * tau, tau, 0 * tau - 0.7, jnp.log1p(activity))


def randomness(design: Design, family: Family, chains: int) -> Callable[[PRNGKeyArray, int], Noise]:
    """A function that draws the noise of many steps."""
    (rows, p), dtype, wide = design.matrix.shape, design.matrix.dtype, design.is_wide
    inner, k = (family.inner_steps, min(_MOST_LEADING, rows)) if wide else (0, p)

    def draw(key: PRNGKeyArray, steps: int) -> Noise:
        keys = iter(jax.random.split(key, 9))

        def normal(*shape: int) -> Array:
            return jax.random.normal(next(keys), (steps, *shape), dtype)

        # A step that is seldom near zero explores faster than a normal one.
        z = normal(2, chains)
        shape = jnp.asarray(p, dtype)
        return Noise(
            jnp.sign(z[:, 0]) * jnp.exp(0.4 * z[:, 1]),
            jnp.log(open_uniform(next(keys), (steps, 2, chains), dtype)),
            2 * standard_gamma(next(keys), design.df / 2, (steps, inner + 1, chains)),
            normal(inner + 1, chains, k),
            family.noise(next(keys), (steps, inner, chains, k), dtype) if inner else None,
            (normal(chains, p), normal(chains, rows)) if wide else None,
            family.noise(next(keys), (steps, chains, p), dtype),
            standard_gamma(next(keys), shape, (steps, chains)) if family.is_laplace else None,
        )

    return draw


class Kernel(NamedTuple):
    """`step` for a block of steps, within which the leading columns and the rate of tuning hold."""

    design: Design
    family: Family
    leading: Int[Array, " k"] | slice
    rate: Float[Array, ""]
    columns: Float[Array, "rows k"]
    gram: Float[Array, "k k"] | None

    @classmethod
    def build(cls, design: Design, family: Family, activity: Array, rate: Array) -> "Kernel":
        if design.is_wide:
            leading = lax.top_k(activity, min(_MOST_LEADING, len(design.matrix)))[1]
            return cls(design, family, leading, rate, design.matrix[:, leading], None)
        gram = einsum("ri,rj->ij", design.matrix, design.matrix)
        return cls(design, family, slice(None), rate, design.matrix, gram)

    def step(self, noise: Noise, at: Walkers) -> tuple[Walkers, Array]:
        """The new state, and the probability with which each chain's τ moved."""
        design, wide, own = self.design, self.design.is_wide, self.leading
        gamma, theta, unit = at.gamma[:, own], at.theta[:, own], design.unit[own][None]

        # Axis 0 holds the present scales and the proposed ones, which are factored in one call.
        step = jnp.clip(jnp.exp(at.log_step) * noise.step, -4, 4)
        by = jnp.stack([jnp.ones_like(step), jnp.exp(step)])
        moved, gain = self.family.follow(theta, theta / (at.tau[:, None] * unit), step[:, None])
        theta, tau = jnp.stack([theta, moved]), by * at.tau[None]
        residual = design.target[None] - einsum("rk,ck->cr", self.columns, gamma)
        columns, gram, residual, pivots = self.columns, self.gram, residual[None], []
        if gram is None:
            bulk = at.theta.at[:, own].set(0)
            factor = row_factor(design.matrix, bulk, by)
            whitened = solve_rows(factor, stack_rows(columns.T, residual[..., None, :]), True)
            columns, residual = whitened[..., :-1, :].mT, whitened[..., -1, :]
            gram, pivots = einsum("...ri,...rj->...ij", columns, columns), [diagonal(factor)]
        fit = ridge(columns, gram, residual, gamma[None], theta)

        old, new = fit.squares
        gain = gain.sum(-1) - design.df / 2 * jnp.log1p((new - old) / (design.rest + old))
        gain += jnp.subtract(*global_log_prior(tau, design.scale)[::-1])
        gain -= sum(jnp.log(d[1] / d[0]).sum(-1) for d in [diagonal(fit.factor), *pivots])
        gain = jnp.where(jnp.isnan(gain), -jnp.inf, gain)
        accept, acceptance = noise.thresholds[0] < gain, jnp.exp(jnp.minimum(gain, 0))

        def chosen(x: Array) -> Array:
            return jnp.where(accept.reshape(-1, *[1] * (x.ndim - 2)), x[1], x[0])

        fit, theta, tau = jax.tree.map(chosen, (fit, theta, tau))
        sigma, change = self._draw(fit, theta, noise.chi2[0], noise.leading[0])
        if wide:
            small = jax.tree.map(chosen, (columns, gram, residual))
            sigma, change, theta = self._repeat(noise, *small, gamma, tau, (sigma, change, theta))
            gamma, bulk = gamma + change, bulk * chosen(by)[:, None]
            left = design.target[None] - einsum("rk,ck->cr", self.columns, gamma)
            scaled = sigma[:, None] * noise.bulk[0], sigma[:, None] * noise.bulk[1]
            others = draw_wide(design.matrix, chosen(factor), bulk, left, scaled)
            gamma, theta = others.at[:, own].set(gamma), bulk.at[:, own].set(theta)
        else:
            gamma = gamma + change

        if noise.gamma is not None:
            sizes = jnp.abs(gamma) / (sigma[:, None] * design.unit[None])
            tau = laplace_global(noise.gamma, noise.thresholds[1], tau, sizes, design.scale)
        theta = self._local(noise.local, gamma, sigma, theta, tau[:, None] * design.unit[None])
        activity = at.activity
        if wide:
            activity += jnp.where(self.rate > 0, jnp.log1p(theta**2).mean(0) - activity, 0) / 200
        log_step = jnp.minimum(at.log_step + self.rate * (acceptance - _ACCEPTANCE), 1)
        return Walkers(gamma, theta, sigma, tau, log_step, activity), acceptance

    def _draw(self, fit: Ridge, theta: Array, chi2: Array, normals: Array) -> tuple[Array, Array]:
        sigma = jnp.sqrt((self.design.rest + fit.squares) / chi2)
        return sigma, fit.change(theta, sigma[:, None] * normals)

    def _local(self, noise: Any, gamma: Array, sigma: Array, theta: Array, base: Array) -> Array:
        size = jnp.abs(gamma) / (sigma[:, None] * base)
        return base * self.family.update(noise, size, theta / base)

    def _repeat(
        self,
        noise: Noise,
        columns: Array,
        gram: Array,
        residual: Array,
        gamma: Array,
        tau: Array,
        first: tuple[Array, Array, Array],
    ) -> tuple[Array, Array, Array]:
        """Move σ and the leading columns, with the bulk still integrated out."""
        if noise.leading_local is None:
            return first
        base = tau[:, None] * self.design.unit[self.leading][None]

        def again(carry: tuple[Array, Array, Array], noise: tuple) -> tuple[tuple, None]:
            sigma, change, theta = carry
            theta = self._local(noise[0], gamma + change, sigma, theta, base)
            fit = ridge(columns, gram, residual - matvec(columns, change), gamma + change, theta)
            sigma, more = self._draw(fit, theta, *noise[1:])
            return (sigma, change + more, theta), None

        return lax.scan(again, first, (noise.leading_local, noise.chi2[1:], noise.leading[1:]))[0]
