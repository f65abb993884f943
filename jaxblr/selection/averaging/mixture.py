"""The predictive distributions of a list of models, and their mixture."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt8

from jaxblr.core.batching import select
from jaxblr.core.floats import einsum, join
from jaxblr.exact.distributions import StudentT
from jaxblr.linalg.kernels.substitution import solve_rows
from jaxblr.selection.averaging.blocks import triangle_of
from jaxblr.selection.averaging.subsets import Centred
from jaxblr.selection.averaging.weights import HyperG, Shrinkage, make_scorer
from jaxblr.special import student_t


class Mixture(NamedTuple):
    """For each of m rows, a mixture of Student-t distributions that has mean zero."""

    weight: Float[Array, " kept"]
    loc: Float[Array, "m kept"]
    scale: Float[Array, "m kept"]
    df: Float[Array, ""]

    def _average(self, values: Array) -> Array:
        return einsum("...k,k->...", values, self.weight)

    def _standardise(self, x: Float[Array, "c m"]) -> Float[Array, "c m kept"]:
        return (x[..., None] - self.loc[None]) / self.scale[None]

    @property
    def std(self) -> Float[Array, " m"]:
        unit = StudentT(jnp.zeros_like(self.df), jnp.ones_like(self.df), self.df).std
        return jnp.sqrt(self._average(self.loc**2) + unit**2 * self._average(self.scale**2))

    def log_prob(self, x: Float[Array, "c m"]) -> Array:
        terms = student_t.log_density(self._standardise(x), self.df) - jnp.log(self.scale)[None]
        return jax.nn.logsumexp(terms, -1, self.weight[None, None])

    def cdf(self, x: Float[Array, "c m"]) -> Array:
        return self._average(student_t.cdf(self._standardise(x), self.df))

    def quantile(self, q: Float[Array, "c m"]) -> Array:
        """Newton's method on the log of the nearer tail, kept inside a bracket."""
        side, tail = jnp.where(q > 0.5, -1, jnp.ones_like(q)), jnp.minimum(q, 1 - q)
        inside = jnp.where(tail > 0, tail, 0.5)
        unit = student_t.quantile(inside, self.df)
        own = side[..., None] * self.loc[None] + self.scale[None] * unit[..., None]
        tolerance = jnp.finfo(q.dtype).eps ** 0.5 * jnp.sqrt(self._average(self.scale**2))[None]

        def newton(law: Mixture, x: Array) -> tuple[Array, Array]:
            z = side[..., None] * law._standardise(side * x)
            below = law._average(student_t.cdf(z, law.df))
            density = law._average(jnp.exp(student_t.log_density(z, law.df)) / law.scale[None])
            return x - jnp.log(below / inside) * below / density, below < inside

        def step(carry: tuple) -> tuple:
            x, low, high, going, count = carry
            guess, short = newton(fixed, x)
            low, high = jnp.where(short, x, low), jnp.where(short, high, x)
            sound = (guess >= low) & (guess <= high)
            new = jnp.where(going, jnp.where(sound, guess, (low + high) / 2), x)
            return new, low, high, going & (jnp.abs(new - x) > tolerance), count + 1

        start = self._average(own), own.min(-1), own.max(-1), jnp.ones(q.shape, bool), 0
        fixed, start = lax.stop_gradient((self, start))
        x = lax.while_loop(lambda c: c[3].any() & (c[4] < 100), step, start)[0]
        x = _with_slope(self, side * x, q)
        return jnp.where(tail > 0, x, jnp.where(tail == 0, -side * jnp.inf, jnp.nan))


@jax.custom_jvp
def _with_slope(law: Mixture, x: Array, q: Array) -> Array:
    """A quantile x that has been found, with its implicit derivative."""
    return x


@_with_slope.defjvp
def _with_slope_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    law, x, _ = primals
    change = jax.jvp(lambda law: law.cdf(x), (law,), tangents[:1])[1]
    return x, (tangents[2] - change) * jnp.exp(-law.log_prob(x))


class Models(NamedTuple):
    """Fitted models, each with its own columns first."""

    data: Centred
    weight: Float[Array, " kept"]
    columns: Int[Array, "kept k"]
    """Which column is in each place; p where a place is empty."""
    inverse: Float[Array, "kept k k"]
    target: Float[Array, "kept k"]
    shrinkage: Shrinkage

    def at(self, rows: Float[Array, "m p"], noise: Float[Array, " m"]) -> Mixture:
        """The mixture at centred rows whose noise has this relative variance."""
        data, df, s = self.data, self.data.count - 1, self.shrinkage
        scaled = jnp.pad(rows / data.norms[None, :-1], ((0, 0), (0, 1))).T
        white = einsum("kij,kjm->kim", self.inverse, scaled[self.columns])
        fitted, leverage = (white * self.target[..., None]).sum(1).T, (white**2).sum(1).T
        loc = fitted * s.mean[None]
        square = (noise[:, None] + 1 / data.weight) * s.noise[None] + leverage * s.spread[None]
        # A prior on g spreads each component. It stays a t, with its variance made right.
        square += fitted**2 * s.variance[None] * jnp.maximum(df - 2, 0)
        loc -= einsum("mk,k->m", loc, self.weight)[:, None]
        unit = data.norms[-1]
        return Mixture(self.weight, unit * loc, unit * jnp.sqrt(square / df), df)


def fit_models(
    data: Centred, packed: UInt8[Array, "kept bytes"], weight: Array, g: Array, hyper_a: Array
) -> Models:
    """Fit the kept models of one data set, under the hyper-g prior if g is NaN."""
    q, p = data.root.shape[0], data.root.shape[1] - 1
    k = min(q, p)
    models = (jnp.unpackbits(packed, -1, p) > 0) & (weight > 0)[:, None]
    size = models.sum(-1, dtype=jnp.int32)
    order = jnp.argsort(~models, -1)[:, :k].astype(jnp.int32)
    used = jnp.arange(k, dtype=jnp.int32)[None] < size[:, None]
    stacked = join(data.root.T[order].mT, data.root[None, :, p])
    whole = jax.vmap(triangle_of)(stacked)
    target = jnp.where(used, whole[:, :k, k], 0)
    excess = jnp.where(used, 0, whole[:, :k, k] ** 2).sum(-1) + whole[:, k, k] ** 2
    identity = jnp.eye(k, dtype=whole.dtype)[None]
    inverse = solve_rows(jnp.where(used[:, None], whole[:, :k, :k], identity), identity)

    def shrinkage(prior: Array | HyperG) -> Shrinkage:
        found = make_scorer(data, prior, jnp.zeros(1, g.dtype), 0)(excess, size, 0 * size)[1]
        return Shrinkage(*jnp.broadcast_arrays(*found))

    fixed = ~jnp.isnan(g)
    both = shrinkage(jnp.where(fixed, g, 1)), shrinkage(HyperG(jnp.where(fixed, 3, hyper_a)))
    return Models(data, weight, jnp.where(used, order, p), inverse, target, select(fixed, *both))
