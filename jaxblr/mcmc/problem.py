"""From a prior and a batch of data sets to the posterior density of each."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, Int

from jaxblr.core.batching import Shape
from jaxblr.core.floats import diagonal, matvec, nonzero
from jaxblr.core.inputs import check_rows
from jaxblr.core.programs import compiled
from jaxblr.core.rows import Rows
from jaxblr.core.status import Status, first_failure
from jaxblr.exact.belief import NIG, examine, shape_parameter
from jaxblr.exact.posterior import update
from jaxblr.exact.statistics import compress
from jaxblr.linalg import triangle as triangles
from jaxblr.linalg.kernels.substitution import inverse_columns
from jaxblr.mcmc.densities import Density
from jaxblr.mcmc.errors import mixture
from jaxblr.mcmc.joint import Prior, check_prior
from jaxblr.mcmc.likelihood import Gaussian, Robust
from jaxblr.mcmc.parameters import Index, member
from jaxblr.mcmc.priors import IndependentPrior, independent
from jaxblr.mcmc.separate import Separate
from jaxblr.mcmc.support import Allows, explore
from jaxblr.mcmc.target import LogDensity, over_batch
from jaxblr.mcmc.walls import Walls, log_bounds, walls


class Problem(NamedTuple):
    """A batch, compressed. The parts broadcast, so what the data sets share is stored once."""

    prior: IndependentPrior
    least_squares: Gaussian
    rows: Rows | None
    status: Int[Array, "*batch"]

    @property
    def batch_shape(self) -> Shape:
        return self.status.shape

    def target(self, number: Int[Array, ""]) -> LogDensity:
        """The posterior of one data set, numbered as if the batch were flat."""
        index: Index = jnp.unravel_index(number, self.batch_shape) if self.batch_shape else ()

        def pick(parts: Any, *cores: int) -> list[Any]:
            return [
                x if x is None else member(x, k, index) for x, k in zip(parts, cores, strict=True)
            ]

        prior, squares = self.prior.member(index), Gaussian(*pick(self.least_squares, 2, 1, 0, 0))
        robust = None
        if self.rows is not None and prior.row_precision is not None:
            rows = self.rows.map(lambda part, axis: member(part, -axis, index))
            errors = mixture(prior.row_precision, rows.X.dtype)
            present = rows.weigh(jnp.ones_like(rows.y)) != 0
            robust = Robust(rows.weigh(rows.X), rows.weigh(rows.y), present, squares.count, errors)
        return _start(prior, squares, robust, member(self.status, 0, index))


def prepare(prior: Prior, rows: Rows) -> Problem:
    """Compress the rows. A conjugate prior goes into their triangle, and leaves a flat one."""
    prior, options = check_prior(prior, rows), {"precision": rows.weight, "mask": rows.mask}
    if isinstance(prior, NIG):
        posterior = update(prior, rows.X, rows.y, **options)
        triangle, code = posterior.triangle, examine(posterior).status
        count = 2 * shape_parameter(posterior) + triangle.columns
        prior = independent()
    else:
        triangle = compress(rows.X, rows.y, **options).triangle
        count = triangles.count(triangle)
        batch = jnp.broadcast_shapes(prior.batch_shape, triangle.batch_shape)
        code = first_failure(
            (
                jnp.broadcast_to(~jnp.isfinite(triangles.log_weight(triangle)), batch),
                Status.BAD_PRECISION,
            ),
            (jnp.broadcast_to(~triangles.is_finite(triangle), batch), Status.NONFINITE_INPUT),
        )
    sums = triangles.as_given(triangle)
    squares = Gaussian(sums.factor, sums.target, sums.residual, count)
    return Problem(prior, squares, None if prior.row_precision is None else rows, code)


class Guess(NamedTuple):
    """A rough fit that exists for any design. β has covariance σ² `basis` `basis`ᵀ."""

    beta: Float[Array, " p"]
    log_sigma: Float[Array, ""]
    basis: Float[Array, "p p"]
    inverse: Float[Array, "p p"]
    deficient: Array


def guess(squares: Gaussian) -> Guess:
    """Least squares, or zero for a design that does not determine it."""
    factor, p = squares.factor, len(squares.target)
    eps, norms = jnp.finfo(factor.dtype).eps, nonzero(jnp.linalg.norm(factor, axis=0))
    deficient = (diagonal(factor) <= 16 * eps * norms).any()
    unusable = deficient | (squares.count <= p)
    inverse = jnp.where(unusable, jnp.diag(norms), factor)
    basis = inverse_columns(inverse).T
    whole = jnp.sum(squares.target**2)
    variance = jnp.where(
        unusable,
        (whole + squares.residual) / nonzero(squares.count),
        (squares.residual + (16 * eps) ** 2 * whole) / (squares.count - p),
    )
    beta = jnp.where(unusable, 0, matvec(basis, squares.target))
    return Guess(beta, jnp.log(nonzero(variance)) / 2, basis, inverse, deficient)


def _out_of_gaps(density: Density | Separate, value: Float[Array, " p"]) -> Array:
    """A value, or the centre of the nearest component if a mixture rules the value out."""
    centres = lax.stop_gradient(density.components(value, value, value).centre)
    nearest = jnp.argmin(jnp.abs(centres - value[None]), 0)
    return jnp.where(
        density.allows(value), value, jnp.take_along_axis(centres, nearest[None], 0)[0]
    )


def _place(
    density: Density | Separate, allows: Allows, bounds: Any, near: Array, scale: Array
) -> tuple[Array, Walls]:
    """A start for a block of parameters of about this scale, and the walls of its support."""
    near = walls(bounds, scale).nearest(near)
    if not density.hides_support:
        return near, walls(bounds, scale / 4)
    near, bounds = lax.stop_gradient(explore(allows, bounds, near, scale))
    return near, walls(bounds, scale / 4)


def _place_log(density: Density, power: int, near: Array, scale: Array) -> tuple[Array, Walls]:
    """The same for log x, where the density is of x^`power`."""
    bounds = log_bounds(density.bounds(), power)
    if density.may_have_gaps:
        near = jnp.log(_out_of_gaps(density, jnp.exp(power * near)[None])[0]) / power

    def allows(u: Array) -> Array:
        # Where the exponential would overflow, there is no bound that matters.
        return density.allows(jnp.exp(jnp.clip(power * u, -40, 40)))

    found = _place(density, allows, bounds, near[None], scale[None])
    return jax.tree.map(lambda part: part[0], found)


def _start(
    prior: IndependentPrior, squares: Gaussian, robust: Robust | None, code: Array
) -> LogDensity:
    rough = guess(lax.stop_gradient(squares))
    one = jnp.ones_like(rough.log_sigma)
    sigma_walls = df_walls = Walls(None, None, one)
    if prior.knows_sigma:
        log_sigma = lax.stop_gradient(jnp.log(prior.noise) / prior.power)
    else:
        scale = lax.rsqrt(lax.stop_gradient(squares.count) / 2 + 1)
        log_sigma, sigma_walls = _place_log(prior.noise, prior.power, rough.log_sigma, scale)
    log_df = math.log(6) * one
    if prior.df is not None:
        log_df, df_walls = _place_log(prior.df, 1, log_df, one)
    spread = jnp.exp(log_sigma) * jnp.linalg.norm(rough.basis, axis=1)
    beta = _out_of_gaps(prior.beta, rough.beta) if prior.beta.may_have_gaps else rough.beta
    beta, beta_walls = _place(prior.beta, prior.beta.allows, prior.beta.bounds(), beta, spread)
    if prior.beta.transform is not None:
        beta = jnp.zeros(prior.beta.transform.inverse_shape(beta.shape), beta.dtype)

    invalid = jnp.zeros((), bool)
    for leaf in jax.tree.leaves(prior, lambda node: isinstance(node, Partial)):
        invalid |= False if isinstance(leaf, Partial) else jnp.isnan(leaf).any()
    code = first_failure((invalid, Status.BAD_PRIOR), (code != 0, code))
    blank: Any = None
    target = LogDensity(
        prior, squares, robust, beta_walls, df_walls, sigma_walls, blank, blank, code
    )
    origin = lax.stop_gradient(target.join(beta, log_df, log_sigma))
    return dataclasses.replace(target, initial_position=origin).around(origin)


@compiled()
def logdensity(
    prior: Prior,
    X: Float[ArrayLike, "... n p"],
    y: Float[ArrayLike, "... n"],
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> LogDensity:
    """The log posterior on an unconstrained space, Jacobian included, up to a constant.

    The rows are compressed here, so a call costs O(p²). Unknown row precisions are integrated out,
    and a call then costs O(np). The result is what `metropolis_step`, BlackJAX and Optax take.

    >>> density = logdensity(independent(), [[1.0], [1.0], [1.0]], [1.0, 2.0, 6.0])
    >>> round(float(density.constrain(density.initial_position).beta[0]), 3)
    3.0
    """
    problem = prepare(prior, check_rows(X, y, precision, mask))
    batch = problem.batch_shape
    numbers = jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(batch)
    return over_batch(problem.target, batch)(numbers)
