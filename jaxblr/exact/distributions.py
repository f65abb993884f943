"""The distributions that exact inference returns. Each is a pytree that can be indexed."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxblr.core.batching import aligned, index_batch
from jaxblr.core.floats import diagonal, einsum, matvec, total
from jaxblr.core.inputs import check_columns, float_type
from jaxblr.core.programs import compiled, exportable
from jaxblr.core.rows import Rows
from jaxblr.linalg.absorb import absorb
from jaxblr.linalg.solve import is_singular, solve, whiten
from jaxblr.linalg.triangle import empty, log_weight, pivots, residual, unit_ridge
from jaxblr.special import gamma, student_t


def _with(value: ArrayLike, *parameters: Array) -> list[Array]:
    return aligned(jnp.asarray(value, parameters[0].dtype), *parameters)


def _variance_ratio(df: Array) -> Array:
    """The variance of a standard t: infinite for 1 < df ≤ 2, and undefined below."""
    return jnp.where(
        df > 2, 1 / (1 - 2 / jnp.where(df > 2, df, 3)), jnp.where(df > 1, jnp.inf, jnp.nan)
    )


def _tail(level: Array) -> Array:
    return jnp.where(level >= 0, (1 - level) / 2, jnp.nan)


@exportable
@dataclass(frozen=True, eq=False)
class StudentT:
    """Student-t marginals. `df` broadcasts against `loc`; where it is infinite they are normal."""

    loc: Float[Array, "..."]
    scale: Float[Array, "..."]
    df: Float[Array, "..."]

    def _standardise(self, x: ArrayLike) -> tuple[Array, Array, Array]:
        x, loc, scale, df = _with(x, *self._parameters())
        return (x - loc) / scale, scale, df

    def _parameters(self) -> list[Array]:
        dtype = float_type(self.loc, self.scale)
        return aligned(*(jnp.asarray(x, dtype) for x in (self.loc, self.scale, self.df)))

    @property
    @compiled()
    def std(self) -> Float[Array, "..."]:
        """The standard deviation, which is not finite for df ≤ 2."""
        _, scale, df = self._parameters()
        return scale * jnp.sqrt(_variance_ratio(df))

    @compiled()
    def log_prob(self, x: ArrayLike) -> Float[Array, "..."]:
        z, scale, df = self._standardise(x)
        return student_t.log_density(z, df) - jnp.log(scale)

    @compiled()
    def cdf(self, x: ArrayLike) -> Float[Array, "..."]:
        z, _, df = self._standardise(x)
        return student_t.cdf(z, df)

    @compiled()
    def quantile(self, q: ArrayLike) -> Float[Array, "..."]:
        q, loc, scale, df = _with(q, *self._parameters())
        return loc + scale * student_t.quantile(q, df)

    @compiled(tiny=64)
    def interval(self, level: ArrayLike = 0.95) -> tuple[Array, Array]:
        """The central interval that has probability `level`, as `(lower, upper)`."""
        level, loc, scale, df = _with(level, *self._parameters())
        reach = -scale * student_t.quantile(_tail(level), df)
        return loc - reach, loc + reach

    def __getitem__(self, key: Any) -> "StudentT":
        parameters = self._parameters()
        shape = jnp.broadcast_shapes(*(x.shape for x in parameters))
        return StudentT(*(index_batch(x, 0, shape, key) for x in parameters))


@exportable
@dataclass(frozen=True, eq=False)
class MultivariateT:
    """A joint Student-t with scale matrix `scale² (diag(noise) + root rootᵀ)`.

    It is held in that form, so m predictions take O(m p) memory until the matrix is asked for.
    """

    loc: Float[Array, "*batch m"]
    df: Float[Array, "*batch"]
    scale: Float[Array, "*batch"]
    root: Float[Array, "*#batch m p"]
    noise: Float[Array, "*#batch m"] | None
    inverse: Float[Array, "*#batch m m"] | None = None
    """The inverse of `root`, where it is known and triangular."""

    @property
    @compiled()
    def scale_matrix(self) -> Float[Array, "*batch m m"]:
        matrix = einsum("...ik,...jk->...ij", self.root, self.root)
        if self.noise is not None:
            noise, identity = aligned(
                self.noise[..., None], jnp.eye(self.loc.shape[-1], dtype=bool)
            )
            matrix = jnp.add(*aligned(matrix, jnp.where(identity, noise, 0)))
        return jnp.multiply(*aligned(matrix, self.scale[..., None, None] ** 2))

    @property
    def covariance(self) -> Float[Array, "*batch m m"]:
        return self.scale_matrix * _variance_ratio(self.df)[..., None, None]

    @compiled()
    def log_prob(self, x: ArrayLike) -> Float[Array, "..."]:
        """The joint log density, or NaN if the scale matrix is singular."""
        x, loc = _with(x, self.loc)
        m, p = self.root.shape[-2:]
        check_columns("x", x.shape, m)
        if self.inverse is not None:
            inverse, gap = aligned(self.inverse, (x - loc)[..., None])
            squares = total(matvec(inverse, gap[..., 0]) ** 2)
            log_root = -total(jnp.log(diagonal(self.inverse)))
        elif self.noise is None:
            # The triangle of the rows of rootᵀ is a square root of the scale matrix.
            rows = Rows(self.root.mT, jnp.zeros(p, x.dtype))
            square = absorb(empty(m, x.dtype), rows, final=True)
            squares = total(whiten(square, (x - loc)[..., None, :])[..., 0, :] ** 2)
            log_root = total(jnp.log(pivots(square)))
            log_root = jnp.where(is_singular(solve(square).dependence), jnp.nan, log_root)
        else:
            # By Woodbury's identity, this is a ridge regression of x - loc on the root.
            ridge = absorb(unit_ridge(p, x.dtype), Rows(self.root, x - loc, 1 / self.noise), True)
            squares = residual(ridge)
            log_root = total(jnp.log(pivots(ridge))) - log_weight(ridge) / 2
        squares, log_root, scale, df = aligned(squares, log_root, self.scale, self.df)
        return (
            student_t.log_radial_density(squares / scale**2, df, m) - log_root - m * jnp.log(scale)
        )

    def __getitem__(self, key: Any) -> "MultivariateT":
        optional = (None if x is None else core for x, core in ((self.noise, 1), (self.inverse, 2)))
        cores = MultivariateT(1, 0, 0, 2, *optional)  # type: ignore[arg-type]
        return jax.tree.map(lambda x, core: index_batch(x, core, self.df.shape, key), self, cores)


@exportable
@dataclass(frozen=True, eq=False)
class InverseGamma:
    """The distribution with density ∝ x^(-a-1) exp(-b/x)."""

    a: Float[Array, "*batch"]
    b: Float[Array, "*batch"]

    @property
    def mean(self) -> Float[Array, "*batch"]:
        """Infinite for a ≤ 1."""
        return self.b / jnp.maximum(self.a - 1, 0)

    @property
    def std(self) -> Float[Array, "*batch"]:
        """Infinite for a ≤ 2."""
        return self.mean / jnp.sqrt(jnp.maximum(self.a - 2, 0))

    @property
    def mode(self) -> Float[Array, "*batch"]:
        return self.b / (self.a + 1)

    @compiled()
    def log_prob(self, x: ArrayLike) -> Float[Array, "..."]:
        x, a, b = _with(x, self.a, self.b)
        inside = jnp.where(x <= 0, 1, x)
        value = gamma.log_density(jnp.log(b / a / inside), a) - jnp.log(inside)
        return jnp.where(x <= 0, -jnp.inf + a, value)

    @compiled()
    def cdf(self, x: ArrayLike) -> Float[Array, "..."]:
        x, a, b = _with(x, self.a, self.b)
        return gamma.survival(jnp.log(b / a / jnp.maximum(x, 0)), a)

    @compiled()
    def quantile(self, q: ArrayLike) -> Float[Array, "..."]:
        q, a, b = _with(q, self.a, self.b)
        return b / a * jnp.exp(-gamma.inverse_survival(q, a))

    @compiled()
    def interval(self, level: ArrayLike = 0.95) -> tuple[Array, Array]:
        """The central interval that has probability `level`, as `(lower, upper)`."""
        tail = _tail(_with(level, self.a)[0])
        lower, upper = self.quantile(jnp.stack([tail, 1 - tail]))
        return lower, upper

    def __getitem__(self, key: Any) -> "InverseGamma":
        return jax.tree.map(lambda x: index_batch(x, 0, self.a.shape, key), self)
