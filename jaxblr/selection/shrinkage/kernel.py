"""One step of all the chains of a data set: a partly collapsed Gibbs sampler.

1. With σ and the coefficients integrated out, τ moves and the scales θ with it, or two rival
   columns exchange their scales.
2. σ, then the coefficients, are drawn given the scales.
3. Each local scale moves given its coefficient.

A wide design is split in two. The bulk of its columns is integrated out through an n × n matrix,
which leaves a small regression on the leading ones. Those hold the large scales, which would spoil
that matrix, and the doubtful effects, which mix slowest. So they repeat 2 and 3 on their own.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxblr.core.floats import diagonal, einsum, matvec, stack_rows
from jaxblr.linalg.kernels.substitution import solve_rows
from jaxblr.selection.shrinkage import rivals
from jaxblr.selection.shrinkage.design import Design
from jaxblr.selection.shrinkage.gaussian import Ridge, draw_wide, ridge, row_factor
from jaxblr.selection.shrinkage.scales import (
    Family,
    global_log_prior,
    laplace_global,
    open_uniform,
)
from jaxblr.special.gamma import standard_gamma

_ACCEPTANCE = 0.42
_LONGEST = 4
# A θ as small as this takes about its inverse in steps to grow, and as long to return.
_TIGHT = 1e-3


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
    pair: Array | None
    thresholds: Array
    chi2: Array
    leading: Array
    leading_local: Any
    bulk: Any
    local: Any
    gamma: Array | None


def start(key: PRNGKeyArray, design: Design, family: Family, chains: int) -> Walkers:
    """Dispersed scales, at which every column is in play: a small scale is slow to grow.

    A very tight prior makes a second mode at its own scales. Every other chain starts there, in the
    columns for which the data do not rule that out. The lasso lets no column leave it alone.
    """
    (rows, p), dtype = design.matrix.shape, design.matrix.dtype
    z = jax.random.normal(key, (chains, p + 1), dtype)
    level = jnp.sqrt((design.df + 1) / p) * jnp.exp(z[:, 0] / 2)
    tau = level / jnp.exp(jnp.log(design.unit).mean())
    explained, own = matvec(design.matrix.T, design.target) ** 2, design.scale * design.unit
    doubtful = (own < _TIGHT) & (-design.df / 2 * jnp.log1p(-explained) < 10 - jnp.log(own))
    doubtful &= doubtful.all() | (not family.is_laplace)
    tight = (jnp.arange(chains) % 2 == 1)[:, None] & doubtful[None]
    theta = jnp.where(tight, own[None], level[:, None]) * jnp.exp(z[:, 1:] / 2)
    tau = jnp.where(tight.any(1), design.scale, tau)
    return Walkers(0 * theta, theta, 1 + 0 * tau, tau, 0 * tau - 0.7, jnp.log1p(explained * rows))


class Kernel(NamedTuple):
    """`step` for a block of steps, within which the leading columns and the rate of tuning hold."""

    design: Design
    family: Family
    rate: Float[Array, ""]
    leading: Int[Array, " k"] | slice
    columns: Float[Array, "rows k"]
    gram: Float[Array, "k k"]
    chances: Float[Array, "k k"] | None

    @classmethod
    def build(cls, design: Design, family: Family, activity: Array, rate: Array) -> "Kernel":
        own = rivals.leading_columns(design.matrix, activity) if design.is_wide else slice(None)
        columns = design.matrix[:, own]
        gram = einsum("ri,rj->ij", columns, columns)
        # Given σ and τ, a Laplace prior leaves one mode.
        chances = None if family.is_laplace else rivals.chances(gram, activity[own])
        return cls(design, family, rate, own, columns, gram, chances)

    def noise(self, chains: int, key: PRNGKeyArray, steps: int) -> Noise:
        """The random numbers of many steps."""
        design, family, k = self.design, self.family, len(self.gram)
        keys = jax.random.split(key, 10)
        (rows, p), dtype, wide = design.matrix.shape, design.matrix.dtype, design.is_wide
        inner, shape = family.inner_steps if wide else 0, (steps, chains)

        def normal(number: int, *shape: int) -> Array:
            return jax.random.normal(keys[number], (steps, *shape), dtype)

        # A step that is seldom near zero explores faster than a normal one.
        z = normal(0, 2, chains)
        return Noise(
            jnp.sign(z[:, 0]) * jnp.exp(0.4 * z[:, 1]),
            None if self.chances is None else rivals.draw_pairs(keys[1], self.chances, shape),
            jnp.log(open_uniform(keys[2], (steps, 2, chains), dtype)),
            2 * standard_gamma(keys[3], design.df / 2, (steps, inner + 1, chains)),
            normal(4, inner + 1, chains, k),
            family.noise(keys[5], (steps, inner, chains, k), dtype) if inner else None,
            (normal(6, chains, p), normal(7, chains, rows)) if wide else None,
            family.noise(keys[8], (*shape, p), dtype),
            standard_gamma(keys[9], jnp.asarray(p, dtype), shape) if family.is_laplace else None,
        )

    def _propose(self, noise: Noise, at: Walkers) -> tuple[Array, Array, Array]:
        """The step of log τ, the leading θ, and the log of their prior ratio and Jacobian."""
        theta, base = at.theta[:, self.leading], self._base(at.tau, self.leading)
        step = jnp.clip(jnp.exp(at.log_step) * noise.step, -_LONGEST, _LONGEST)
        if noise.pair is not None:
            step = jnp.where(noise.pair[:, 0] == noise.pair[:, 1], step, 0)
        moved, gains = self.family.follow(theta, theta / base, step[:, None])
        if noise.pair is None:
            return step, moved, gains.sum(-1)
        moved, gain = rivals.exchange(noise.pair, moved, base)
        return step, moved, gain + gains.sum(-1)

    def step(self, noise: Noise, at: Walkers) -> tuple[Walkers, Array]:
        """The new state, and the probability with which each chain took its proposal."""
        design, wide, own = self.design, self.design.is_wide, self.leading
        gamma, theta = at.gamma[:, own], at.theta[:, own]

        # Axis 0 holds the present scales and the proposed ones, which are factored in one call.
        step, moved, gain = self._propose(noise, at)
        by = jnp.stack([jnp.ones_like(step), jnp.exp(step)])
        # A coefficient far outside its proposed prior is no point from which to measure a change.
        gamma = jnp.stack([gamma, jnp.where(moved < theta * math.exp(-_LONGEST - 1), 0, gamma)])
        theta, tau = jnp.stack([theta, moved]), by * at.tau[None]
        residual = design.target[None, None] - einsum("rk,sck->scr", self.columns, gamma)
        columns, gram, pivots = self.columns, self.gram, []
        if wide:
            bulk = at.theta.at[:, own].set(0)
            factor = row_factor(design.matrix, bulk, by)
            whitened = solve_rows(factor, stack_rows(columns.T, residual[..., None, :]), True)
            columns, residual = whitened[..., :-1, :].mT, whitened[..., -1, :]
            gram, pivots = einsum("...ri,...rj->...ij", columns, columns), [diagonal(factor)]
        fit = ridge(columns, gram, residual, gamma, theta, far=noise.pair is not None)

        old, new = fit.squares
        gain -= design.df / 2 * jnp.log1p((new - old) / (design.rest + old))
        gain += jnp.subtract(*global_log_prior(tau, design.scale)[::-1])
        gain -= sum(jnp.log(d[1] / d[0]).sum(-1) for d in [diagonal(fit.factor), *pivots])
        gain = jnp.where(jnp.isnan(gain), -jnp.inf, gain)
        accept, acceptance = noise.thresholds[0] < gain, jnp.exp(jnp.minimum(gain, 0))

        def chosen(x: Array) -> Array:
            return jnp.where(accept.reshape(-1, *[1] * (x.ndim - 2)), x[1], x[0])

        fit, gamma, theta, tau = jax.tree.map(chosen, (fit, gamma, theta, tau))
        sigma, change = self._draw(fit, theta, noise.chi2[0], noise.leading[0])
        if wide:
            small = jax.tree.map(chosen, (columns, gram, residual))
            sigma, change, theta = self._repeat(noise, small, gamma, tau, (sigma, change, theta))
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
        theta = self._local(noise.local, gamma, sigma, theta, self._base(tau, slice(None)))
        activity = at.activity
        if wide:
            activity += jnp.where(self.rate > 0, jnp.log1p(theta**2).mean(0) - activity, 0) / 200
        rate = jnp.where(step == 0, 0, self.rate)
        log_step = jnp.minimum(at.log_step + rate * (acceptance - _ACCEPTANCE), 1)
        return Walkers(gamma, theta, sigma, tau, log_step, activity), acceptance

    def _base(self, tau: Array, columns: Array | slice) -> Array:
        """θ / λ."""
        return tau[:, None] * self.design.unit[columns][None]

    def _draw(self, fit: Ridge, theta: Array, chi2: Array, normals: Array) -> tuple[Array, Array]:
        sigma = jnp.sqrt((self.design.rest + fit.squares) / chi2)
        return sigma, fit.change(theta, sigma[:, None] * normals)

    def _local(self, noise: Any, gamma: Array, sigma: Array, theta: Array, base: Array) -> Array:
        size = jnp.abs(gamma) / (sigma[:, None] * base)
        return base * self.family.update(noise, size, theta / base)

    def _repeat(
        self,
        noise: Noise,
        small: tuple[Array, Array, Array],
        gamma: Array,
        tau: Array,
        first: tuple[Array, Array, Array],
    ) -> tuple[Array, Array, Array]:
        """Move σ and the leading columns, with the bulk still integrated out."""
        if noise.leading_local is None:
            return first
        (columns, gram, residual), base = small, self._base(tau, self.leading)

        def again(carry: tuple[Array, Array, Array], noise: tuple) -> tuple[tuple, None]:
            sigma, change, theta = carry
            theta = self._local(noise[0], gamma + change, sigma, theta, base)
            fit = ridge(columns, gram, residual - matvec(columns, change), gamma + change, theta)
            sigma, more = self._draw(fit, theta, *noise[1:])
            return (sigma, change + more, theta), None

        return lax.scan(again, first, (noise.leading_local, noise.chi2[1:], noise.leading[1:]))[0]
