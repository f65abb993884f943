"""Priors on g and over models, and the posterior weight that they give a subset of columns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxblr.core.batching import aligned, with_rank
from jaxblr.core.inputs import batch_shape
from jaxblr.core.programs import compiled
from jaxblr.selection.averaging.subsets import Centred


class HyperG(NamedTuple):
    """The prior on g with density (a - 2)/2 (1 + g)^(-a/2), for a > 2."""

    a: ArrayLike = 3.0


class Bernoulli(NamedTuple):
    """The prior over models in which each free column, or group, is in with this probability."""

    probability: ArrayLike = 0.5


class BetaBinomial(NamedTuple):
    """A Bernoulli prior whose probability is Beta(a, b). By default, all sizes are as likely."""

    a: ArrayLike = 1.0
    b: ArrayLike = 1.0


@compiled("groups", "dtype")
def log_size_prior(
    prior: Bernoulli | BetaBinomial, groups: int, dtype: np.dtype
) -> Float[Array, "*batch groups+1"]:
    """The log prior of one model with each number of free groups in. NaN if it is not valid."""
    given = {name: jnp.asarray(part, dtype) for name, part in prior._asdict().items()}
    batch_shape(**{f"model_prior.{name}": part.shape for name, part in given.items()})
    k, a, *rest = aligned(jnp.arange(groups, dtype=dtype), *(x[..., None] for x in given.values()))
    factors = (
        (a + k, rest[0] + k, a + rest[0] + k) if rest else (a + 0 * k, 1 - a + 0 * k, 1 + 0 * k)
    )
    ins, outs, alls = (
        jnp.pad(jnp.cumsum(jnp.log(x), -1), [(0, 0)] * (x.ndim - 1) + [(1, 0)]) for x in factors
    )
    value = ins + outs[..., ::-1] - alls[..., -1:]
    return jnp.where(jnp.isfinite(value).all(-1, keepdims=True), value, jnp.nan)


class Shrinkage(NamedTuple):
    """Given a model, with s = g / (1 + g): the mean of s, its variance, and two means of σ²."""

    mean: Array
    variance: Array
    noise: Array
    """The mean of 1 - s R², which is σ² (n - 3) in the units of `Centred`."""
    spread: Array
    """The mean of s (1 - s R²), which scales (XᵀX)⁻¹ in the same way."""


class Scorer(NamedTuple):
    """Weighs a model of one data set by its size and `excess`, the squares it leaves in `root`.

    Log weights are relative to a model that leaves none. So those that matter stay small, and
    keep their digits however many rows there are.
    """

    half_df: Float[Array, ""]
    residual: Float[Array, ""]
    explained: Float[Array, ""]
    g: Float[Array, ""] | HyperG
    log_prior: Float[Array, " groups+1"]
    table: Float[Array, "3 sizes knots"] | None = None

    @property
    def floor(self) -> Array:
        """The part of 1 - R² + 1/g that no model can remove."""
        if isinstance(self.g, HyperG):
            return jnp.maximum(self.residual, jnp.finfo(self.residual.dtype).eps ** 2)
        return self.residual + 1 / self.g

    @property
    def log_null(self) -> Array:
        """What to take off a log weight to leave the log prior and the log Bayes factor."""
        return -self.half_df * jnp.log1p(self.explained / self.floor)

    def __call__(self, excess: Array, columns: Array, groups: Array) -> tuple[Array, Shrinkage]:
        k = columns.astype(excess.dtype)
        log_weight = self.log_prior[groups] - self.half_df * jnp.log1p(excess / self.floor)
        left, fitted = self.residual + excess, jnp.maximum(self.explained - excess, 0)
        if isinstance(self.g, HyperG):
            ratio = fitted / (self.floor + excess)
            if self.table is None:
                penalty, lost, variance = _integrate(ratio, k, self.half_df, jnp.asarray(self.g.a))
            else:
                place = jnp.log1p(self.half_df * ratio) / _reach(self)
                penalty, lost, variance = _interpolate(self.table, columns, place)
            mean = 1 - lost
        else:
            penalty, lost, mean = (
                -k / 2 * jnp.log1p(self.g),
                1 / (1 + self.g),
                self.g / (1 + self.g),
            )
            variance = jnp.zeros_like(mean)
        noise = left + lost * fitted
        shrinkage = Shrinkage(mean, variance, noise, mean * noise - variance * fitted)
        return jnp.where(k <= 2 * self.half_df, log_weight + penalty, -jnp.inf), shrinkage


def make_scorer(data: Centred, g: Array | HyperG, log_prior: Array, uses: int) -> Scorer:
    """The `Scorer` of one data set, with a table if it will be used for enough models."""
    scorer = Scorer(
        (data.count - 1) / 2, data.residual, (data.root[:, -1] ** 2).sum(), g, log_prior
    )
    dtype, sizes = data.root.dtype, min(data.root.shape[0], data.root.shape[1] - 1) + 1
    knots = 1024 if dtype == jnp.float64 else 192
    if not isinstance(g, HyperG) or uses <= 2 * sizes * knots:
        return scorer
    ratio = jnp.expm1(jnp.linspace(0, _reach(scorer), knots, dtype=dtype)) / scorer.half_df
    table = lax.map(
        lambda k: jnp.stack(_integrate(ratio, k, scorer.half_df, jnp.asarray(g.a))),
        jnp.arange(sizes, dtype=dtype),
    )
    return scorer._replace(table=table.swapaxes(0, 1))


def _reach(scorer: Scorer) -> Array:
    return jnp.log(2 + scorer.half_df * scorer.explained / scorer.floor)


def _interpolate(table: Array, row: Int[Array, "..."], place: Array) -> list[Array]:
    """Cubic interpolation along the last axis of each table, which spans 0 ≤ place ≤ 1."""
    _, rows, knots = table.shape
    x = place * (knots - 1)
    first = jnp.clip(x.astype(jnp.int32) - 1, 0, knots - 4)
    t, at = x - first.astype(x.dtype), jnp.minimum(row, rows - 1) * knots + first
    # Newton's form, since differences of neighbours lose none of a large value's digits.
    found = []
    for values in table.reshape(len(table), -1):
        a, b, c, d = (values.at[at + k].get(mode="clip") for k in range(4))
        third = (d - a) / 3 - (c - b)
        found.append(a + t * ((b - a) + (t - 1) / 2 * ((c - b) - (b - a) + (t - 2) * third)))
    return found


def _integrate(ratio: Array, k: Array, m: Array, a: Array) -> tuple[Array, Array, Array]:
    """With u = 1 / (1 + g): the log prior mean of u^(k/2) (1 + u ratio)^-m, and u's moments then.

    `ratio` is R² / (1 - R²). This is the trapezoid rule in log g, stretched about the one mode.
    """
    ratio, k = aligned(ratio, k)
    power = (jnp.maximum(k, 1) + a) / 2
    # The mode is a root of (power - 1) g² - b g - (1 + ratio).
    b = (m + 1 - power) * ratio + 2 - power
    size = jnp.maximum(jnp.abs(b), 1)
    both = jnp.abs(b) + size * jnp.sqrt(
        (b / size) ** 2 + 4 * (power - 1) * (1 + ratio) / size / size
    )
    mode = lax.stop_gradient(jnp.where(b > 0, both / (2 * power - 2), 2 * (1 + ratio) / both))

    def log_density(g: Array) -> Array:
        return -power[None] * jnp.log1p(g) - m * jnp.log1p(ratio[None] / (1 + g))

    # The integrand is flat for 1 < g < ratio if the model leaves few degrees of freedom.
    u, v = mode / (1 + mode), mode / (1 + ratio + mode)
    curvature = power * u * (1 - u) + m * ratio / (1 + mode) * v * (1 - u - v)
    width = lax.stop_gradient(lax.rsqrt(jnp.maximum(curvature, 1e-2)))
    nodes, span = (128, 64.0) if ratio.dtype == jnp.float64 else (48, 28.0)
    end = jnp.arcsinh(span / (2 * width))
    x = end[None] * with_rank(jnp.asarray(np.linspace(-1, 1, nodes), ratio.dtype), end.ndim + 1).T
    away = 2 * width[None] * jnp.sinh(x)
    g = mode[None] * jnp.exp(away)
    peak = log_density(mode[None])
    terms = jnp.exp(away + log_density(g) - peak) * jnp.cosh(x)
    whole, lost = terms.sum(0), 1 / (1 + g)
    mean = (terms * lost).sum(0) / whole
    variance = (terms * (lost - mean[None]) ** 2).sum(0) / whole
    log_mean = peak[0] + jnp.log(mode) + jnp.log(whole * width * end * 2 * (a - 2) / (nodes - 1))
    # With no columns the ratio is 0 and the integral is 1, but its tail may be too long to sum.
    return jax.tree.map(lambda x: jnp.where(k == 0, 0, x), (log_mean, mean, variance))
