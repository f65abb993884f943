"""The posterior as a density on an unconstrained space."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, ArrayLike, Float, Int

from jaxblr.core.batching import Shape
from jaxblr.exact.belief import Params
from jaxblr.mcmc.likelihood import Anchor, Gaussian, Robust
from jaxblr.mcmc.priors import IndependentPrior
from jaxblr.mcmc.walls import Walls


class Point(NamedTuple):
    """The parameters at m positions, and the log Jacobian of the map to (β, log ν, log σ)."""

    beta: Float[Array, "p m"]
    log_df: Float[Array, " m"] | None
    log_sigma: Float[Array, " m"]
    log_jacobian: Float[Array, " m"]

    @property
    def df(self) -> Float[Array, " m"] | None:
        return None if self.log_df is None else jnp.exp(self.log_df)


@register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LogDensity:
    """The log posterior of a position, up to a constant. Build it with `logdensity`.

    A position is a vector: the coefficients, then log ν if it is learned, then log σ unless it is
    known. Near the bounds of a prior it differs from them, by a smooth map onto the support.

    The methods take positions of shape `(*batch, ..., size)`. It is a pytree, so it can be indexed
    by data set, mapped over by `vmap`, and passed to a compiled function.
    """

    prior: IndependentPrior
    least_squares: Gaussian
    robust: Robust | None
    beta_walls: Walls
    df_walls: Walls
    sigma_walls: Walls
    anchor: Anchor
    initial_position: Float[Array, "*batch size"]
    """A point of the support, at the least-squares fit where there is one."""
    status: Int[Array, "*batch"]
    """Not 0 where the data or the prior are not valid. The density is NaN there."""

    @property
    def batch_shape(self) -> Shape:
        return self.status.shape

    @property
    def size(self) -> int:
        """The length of a position."""
        return self.initial_position.shape[-1]

    @property
    def dtype(self) -> jnp.dtype:
        return self.initial_position.dtype

    @jax.jit
    def __call__(self, position: Float[ArrayLike, "... size"]) -> Float[Array, "..."]:
        def value(one: LogDensity, columns: Array) -> Array:
            found = one.at(columns - one.initial_position[:, None], columns)
            return jnp.where(one.status == 0, found, jnp.nan)

        return self._apply(value, position, self.size)

    @jax.jit
    def constrain(self, position: Float[ArrayLike, "... size"]) -> Params:
        """The values of (β, σ²) at a position."""

        def params(one: LogDensity, columns: Array) -> Params:
            point = one.point(columns)
            return Params(point.beta.T, one.variance(point))

        return self._apply(params, position, self.size)

    @jax.jit
    def df(self, position: Float[ArrayLike, "... size"]) -> Float[Array, "..."] | None:
        """The errors' degrees of freedom at a position, if they are learned."""
        return self._apply(lambda one, columns: one.point(columns).df, position, self.size)

    def unconstrain(self, params: Params, df: ArrayLike | None = None) -> Float[Array, "... size"]:
        """The position of (β, σ²), and of the degrees of freedom if they are learned."""
        if (df is None) != (self.prior.df is None):
            raise ValueError("df must be given if the prior learns it, and only then")
        beta = jnp.asarray(params[0], self.dtype)
        rest = [1 if df is None else df, 1 if self.prior.knows_sigma else params[1]]
        rest = [jnp.broadcast_to(jnp.asarray(x, self.dtype), beta.shape[:-1]) for x in rest]

        def position(one: LogDensity, columns: Array) -> Array:
            transform, beta = one.prior.beta.transform, columns[:-2]
            return one.join(
                _by_column(one.beta_walls).inverse(beta)
                if transform is None
                else transform.inv(beta.T).T,
                one.df_walls.inverse(jnp.log(columns[-2])),
                one.sigma_walls.inverse(jnp.log(columns[-1]) / 2),
            ).T

        values = jnp.concatenate([beta, jnp.stack(rest, -1)], -1)
        return self._apply(position, values, self.least_squares.target.shape[-1] + 2)

    def __getitem__(self, key: Any) -> "LogDensity":
        return jax.tree.map(lambda leaf: leaf[key], self)

    def _apply(self, function: Callable[..., Any], position: ArrayLike, size: int) -> Any:
        position, batch = jnp.asarray(position, self.dtype), self.batch_shape
        if position.shape[-1:] != (size,) or position.shape[:-1][: len(batch)] != batch:
            wanted = ", ".join(map(str, (*batch, "...", size)))
            raise ValueError(f"expected an array of shape ({wanted}), not {position.shape}")

        def of_one(one: LogDensity, x: Array) -> Any:
            found = function(one, x.reshape(-1, size).T)
            return jax.tree.map(lambda part: part.reshape(x.shape[:-1] + part.shape[1:]), found)

        return over_batch(of_one, batch)(self, position)

    # The rest is for one data set, with positions as columns: on a CPU they fill the vector lanes.

    @property
    def likelihood(self) -> Gaussian | Robust:
        return self.least_squares if self.robust is None else self.robust

    @property
    def beta_size(self) -> int:
        return self.size - (self.prior.df is not None) - (not self.prior.knows_sigma)

    def join(self, beta: Array, log_df: Array, log_sigma: Array) -> Array:
        """Stack the parts that a position has."""
        rest = [log_df] * (self.prior.df is not None) + [log_sigma] * (not self.prior.knows_sigma)
        return jnp.concatenate([beta, *(part[None] for part in rest)])

    def point(self, positions: Float[Array, "size m"]) -> Point:
        prior, free = self.prior, positions[: self.beta_size]
        if (transform := prior.beta.transform) is None:
            beta, log_slopes = _by_column(self.beta_walls).forward(free)
            log_jacobian = log_slopes.sum(0)
        else:
            with jax.numpy_rank_promotion("allow"):
                beta = transform(free.T).T
                log_jacobian = transform.log_abs_det_jacobian(free.T, beta.T)
        log_df = None
        if prior.df is not None:
            log_df, log_slope = self.df_walls.forward(positions[self.beta_size])
            log_jacobian += log_slope
        if prior.knows_sigma:
            log_sigma = jnp.broadcast_to(jnp.log(prior.noise) / prior.power, log_jacobian.shape)
            return Point(beta, log_df, log_sigma, log_jacobian)
        log_sigma, log_slope = self.sigma_walls.forward(positions[-1])
        return Point(beta, log_df, log_sigma, log_jacobian + log_slope)

    def variance(self, point: Point) -> Float[Array, " m"]:
        if self.prior.knows_sigma:
            return jnp.broadcast_to(
                self.prior.noise ** (2 / self.prior.power), point.log_sigma.shape
            )
        return jnp.exp(2 * point.log_sigma)

    def around(self, origin: Float[Array, " size"]) -> "LogDensity":
        """The same density, less a constant, for offsets from `origin`."""
        point = jax.tree.map(lambda part: part[..., 0], self.point(origin[:, None]))
        anchor = self.likelihood.anchor(point.beta, point.log_sigma, point.df)
        return dataclasses.replace(self, anchor=anchor, initial_position=origin)

    def log_prior(self, point: Point) -> Float[Array, " m"]:
        value = point.log_jacobian + self.prior.beta.log_prob(point.beta.T)
        if self.prior.df is not None and point.log_df is not None:
            value += self.prior.df.log_prob(jnp.exp(point.log_df)) + point.log_df
        if not self.prior.knows_sigma:
            value += self.prior.log_prob_of_log_sigma(point.log_sigma)
        return value

    def at(self, offsets: Float[Array, "size m"], positions: Array | None = None) -> Array:
        """The density at offsets from `initial_position`, less the anchor's `level`."""
        positions = self.initial_position[:, None] + offsets if positions is None else positions
        return self.at_point(offsets, self.point(positions))

    def at_point(self, offsets: Float[Array, "size m"], point: Point) -> Float[Array, " m"]:
        anchor, prior = self.anchor, self.prior
        to_beta, to_log_sigma = point.beta - anchor.beta[:, None], jnp.zeros_like(point.log_sigma)
        if prior.beta.transform is None:
            to_beta = _by_column(self.beta_walls).change(offsets[: self.beta_size], to_beta)
        if not prior.knows_sigma:
            to_log_sigma = self.sigma_walls.change(offsets[-1], point.log_sigma - anchor.log_sigma)
        change = self.likelihood.change(anchor, to_beta, to_log_sigma, point.df)  # type: ignore[arg-type]
        return change + self.log_prior(point)

    # Where the support is a box, a point also has values: (β, log ν, log σ) with no map at all.

    def values_at(self, positions: Float[Array, "size m"]) -> tuple[Array, Float[Array, " m"]]:
        """The values at positions, and the log Jacobian of that map."""
        point = self.point(positions)
        return self.join(point.beta, point.log_df, point.log_sigma), point.log_jacobian  # type: ignore[arg-type]

    def position_of(self, values: Float[Array, "size m"]) -> Float[Array, "size m"]:
        p = self.beta_size
        scalars = (
            self.df_walls.inverse(values[min(p, self.size - 1)]),
            self.sigma_walls.inverse(values[-1]),
        )
        return self.join(_by_column(self.beta_walls).inverse(values[:p]), *scalars)

    def unmapped(self) -> "LogDensity":
        """The same, with values for positions. Its density is -inf outside the support."""
        names, anchor = ("beta_walls", "df_walls", "sigma_walls"), self.anchor
        bare: Any = {name: Walls(None, None, getattr(self, name).softness) for name in names}
        origin = self.join(
            anchor.beta, jnp.log(1.0 if anchor.df is None else anchor.df), anchor.log_sigma
        )
        return dataclasses.replace(self, initial_position=origin, **bare)

    def of_values(self, values: Float[Array, "size m"]) -> Float[Array, " m"]:
        bare = self.unmapped()
        return bare.at(values - bare.initial_position[:, None], values)


def _by_column(walls: Walls) -> Walls:
    return jax.tree.map(lambda part: part[:, None], walls)


def over_batch(function: Callable[..., Any], batch: Shape) -> Callable[..., Any]:
    """Map a function of one data set over leading batch axes."""
    for _ in batch:
        function = jax.vmap(function)
    return function
