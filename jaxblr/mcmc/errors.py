"""The density of an error whose row has an unknown precision, with that precision summed out.

Given β and σ the precisions are independent, so each is a one-dimensional integral:
f(r) = ∫ N(r; 0, 1/τ) p(τ) dτ. The chains never carry them, and they cannot slow the mixing.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxblr.core.batching import Shape, aligned, with_rank
from jaxblr.mcmc.densities import Density, as_density
from jaxblr.mcmc.parameters import is_distribution, is_family
from jaxblr.mcmc.walls import log_bounds, walls
from jaxblr.special import student_t
from jaxblr.special.functions import LOG_2PI
from jaxblr.special.gamma import standard_gamma

# The table covers log(r² τ) from a residual of 1e-4 standard deviations to one of 3e6.
_FIRST, _STEP, _KNOTS = -18.0, 0.0625, 769
_NODES = 1024


class StudentTErrors(NamedTuple):
    """Gamma(ν/2, ν/2) precisions. `df` is ν, or its prior."""

    df: Any


def student_t_errors(df: Any) -> StudentTErrors:
    """A `row_precision` of Gamma(ν/2, ν/2), which gives Student-t errors with ν degrees of freedom.

    `df` is ν, or a prior (a NumPyro distribution or a log density) under which ν is learned.

    >>> student_t_errors(4.0).df
    4.0
    """
    if is_distribution(df) or callable(df) or isinstance(df, Density):
        return StudentTErrors(as_density(df, "df"))
    return StudentTErrors(positive(df, "df"))


def positive(value: Any, name: str, or_zero: bool = False, or_prior: bool = True) -> Any:
    """A known positive quantity. Arrays of JAX are checked on the device, and give a status."""
    if isinstance(value, jax.Array):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "iuf":
        others = ", a NumPyro distribution or a log density" if or_prior else ""
        raise TypeError(f"{name} must be a number{others}, not {value!r}")
    if not (np.isfinite(array) & (array >= 0 if or_zero else array > 0)).all():
        sign = "non-negative" if or_zero else "positive"
        raise ValueError(f"{name} must be {sign} and finite, not {value}")
    return array if array.ndim else float(array)


class GammaMixture(NamedTuple):
    """Errors under Gamma precisions, which are Student-t. `df` is None while it is learned."""

    df: Float[Array, "*batch"] | None
    mean: Float[Array, "*batch"]

    def log_peak(self) -> Float[Array, "*batch"]:
        """log f(0)."""
        assert self.df is not None
        df, mean = aligned(self.df, self.mean)
        return student_t.log_density(jnp.zeros_like(df), df) + jnp.log(mean) / 2

    def sample(self, key: PRNGKeyArray, shape: Shape) -> Array:
        """Precisions of a `shape` that ends with the batch's."""
        assert self.df is not None
        half, mean = (with_rank(x, len(shape)) for x in (self.df / 2, self.mean))
        return standard_gamma(key, half, shape) * mean / half

    def log_shape(self, squares: Float[Array, "n *batch"]) -> Float[Array, "n *batch"]:
        """log f(r) - log f(0), given r²."""
        assert self.df is not None
        squares, df, mean = aligned(squares, self.df, self.mean)
        return -(df + 1) / 2 * jnp.log1p(squares * (mean / df))


class TabulatedMixture(NamedTuple):
    """Errors under any prior on the precisions: a spline of log f in log r², by quadrature."""

    values: Float[Array, "*batch knots"]
    slopes: Float[Array, "*batch knots"]
    peak: Float[Array, "*batch"]
    typical: Float[Array, "*batch"]
    log_nodes: Float[Array, "*batch nodes"]
    cumulative: Float[Array, "*batch nodes"]

    def sample(self, key: PRNGKeyArray, shape: Shape) -> Array:
        uniform = jax.random.uniform(key, shape, self.peak.dtype)
        tables = (with_rank(x, len(shape) + 1) for x in (self.cumulative, self.log_nodes))
        return jnp.exp(jnp.vectorize(jnp.interp, signature="(),(k),(k)->()")(uniform, *tables))

    def log_peak(self) -> Float[Array, "*batch"]:
        return self.peak

    def log_shape(self, squares: Float[Array, "n *batch"]) -> Float[Array, "n *batch"]:
        first = _KNOTS * jnp.arange(self.peak.size, dtype=jnp.int32).reshape(self.peak.shape)
        squares, typical, first = aligned(squares, self.typical, first)
        at = (jnp.log(squares * typical + math.exp(_FIRST)) - _FIRST) / _STEP
        knot = jnp.clip(jnp.floor(jax.lax.stop_gradient(at)), 0, _KNOTS - 2)
        index = first + knot.astype(jnp.int32)
        a, b, da, db = (
            table.ravel().at[index + k].get(mode="clip")
            for table in (self.values, self.slopes)
            for k in (0, 1)
        )
        # Past the table the density goes on as the power law that it has reached.
        t, beyond = jnp.minimum(at - knot, 1), jnp.maximum(at - knot - 1, 0)
        rise = b - a
        return a + t * (da + t * (3 * rise - 2 * da - db + t * (da + db - 2 * rise))) + beyond * db


Mixture = GammaMixture | TabulatedMixture


def mixture(prior: Density | StudentTErrors, dtype: Any) -> Mixture:
    """The error density under a prior on the precisions that is already in `dtype`."""
    if isinstance(prior, StudentTErrors):
        df = None if isinstance(prior.df, Density) else prior.df
        return GammaMixture(df, jnp.ones((), dtype))
    if is_family(prior.source, "Gamma", "Chi2"):
        shape, rate = aligned(prior.source.concentration, prior.source.rate)
        return GammaMixture(2 * shape, shape / rate)
    batch = prior.batch_shape
    if not batch:
        return _tabulate(prior, dtype)
    index = jnp.unravel_index(jnp.arange(math.prod(batch), dtype=jnp.int32), batch)
    tables = jax.lax.map(lambda at: _tabulate(prior.member(at), dtype), index)
    return jax.tree.map(lambda part: part.reshape(batch + part.shape[1:]), tables)


def _tabulate(prior: Density, dtype: Any) -> TabulatedMixture:
    inside = walls(log_bounds(prior.bounds()), jnp.ones((), dtype))

    def weigh(u: Array) -> tuple[Array, Array]:
        log_tau, log_slope = inside.forward(u)
        value = prior.log_prob(jnp.exp(log_tau)) + log_tau + log_slope
        return log_tau, jnp.where(jnp.isnan(value), -jnp.inf, value)

    # A survey finds the bulk of the prior. The nodes are dense there, and reach far into its tails.
    survey = jnp.linspace(-30, 30, 4 * _NODES, dtype=dtype)
    share = jax.lax.stop_gradient(jax.nn.softmax(weigh(survey)[1]))
    centre = jnp.sum(share * survey)
    width = jnp.sqrt(jnp.sum(share * (survey - centre) ** 2) + (15 / _NODES) ** 2 / 4)
    centres, widths = centre[None], width[None]
    if prior.is_mixture:
        # A narrow component gets nodes of its own.
        at, spread = jax.lax.stop_gradient(prior.components(*[jnp.ones(1, dtype)] * 3))
        at = jnp.maximum(at, spread / 2)[:, 0]
        centres = jnp.append(centres, inside.position_near(jnp.log(at)))
        widths = jnp.append(widths, jnp.clip(spread[:, 0] / at, 1e-5, 1))
    steps = 2 * jnp.arcsinh(40 / widths) / _NODES
    x = steps[:, None] * (jnp.arange(_NODES, dtype=dtype) - (_NODES - 1) / 2)[None]
    nodes = (centres[:, None] + widths[:, None] * jnp.sinh(x)).ravel()
    nodes = jnp.sort(nodes) if prior.is_mixture else nodes
    log_tau, log_weight = weigh(nodes)
    # Each node stands for as much of the line as all the nodes together leave to it.
    spacing = steps[:, None] * jnp.hypot(widths[:, None], nodes[None] - centres[:, None])
    log_weight -= jnp.log((1 / spacing).sum(0))
    share = jax.nn.softmax(log_weight)
    log_weight += (log_tau - LOG_2PI) / 2

    log_typical = jax.lax.stop_gradient(inside.forward(centre)[0])
    knots = jnp.exp(_FIRST + _STEP * jnp.arange(_KNOTS, dtype=dtype))[:, None]
    tau = jnp.exp(log_tau - log_typical)[None]
    terms = log_weight[None] - (knots - knots[:1]) * tau / 2
    values = jax.nn.logsumexp(terms, -1)
    slopes = -_STEP / 2 * knots[:, 0] * jnp.sum(jax.nn.softmax(terms, -1) * tau, -1)
    prior_cdf = log_tau, jnp.cumsum(share) - share / 2
    return TabulatedMixture(values - values[0], slopes, values[0], jnp.exp(log_typical), *prior_cdf)


def expected_precision(errors: Mixture, squares: Array) -> Array:
    """E[τ given r], which is -2 d log f / d r²."""
    return -2 * jax.jvp(errors.log_shape, (squares,), (jnp.ones_like(squares),))[1]
