"""From a prior and a batch of data sets to the posterior density of each."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, Int

from jaxblr.exact.belief import NIG, examine, shape_parameter
from jaxblr.exact.inputs import check_rows, compiled
from jaxblr.exact.posterior import update
from jaxblr.exact.statistics import compress
from jaxblr.exact.status import Status
from jaxblr.mcmc.densities import Index, member
from jaxblr.mcmc.errors import mixture
from jaxblr.mcmc.joint import Prior, check_prior
from jaxblr.mcmc.likelihood import Gaussian, Robust
from jaxblr.mcmc.priors import IndependentPrior, flat, independent, scale_invariant
from jaxblr.mcmc.target import LogDensity, over_batch
from jaxblr.mcmc.walls import log_bounds, walls
from jaxblr.numerics.batching import Shape
from jaxblr.numerics.floats import diagonal, matvec, nonzero
from jaxblr.numerics.rows import Rows
from jaxblr.numerics.solve import inverse_columns
from jaxblr.numerics.triangle import reshift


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
            rows = Rows(*pick(self.rows, 2, 1, 1, 1))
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
        sums, count = triangle.sums, triangle.sums.count
        batch = jnp.broadcast_shapes(prior.batch_shape, triangle.batch_shape)
        finite = jnp.isfinite(sums.residual + sums.target.sum(-1))
        code = first_failure(
            (jnp.broadcast_to(~jnp.isfinite(sums.log_weight), batch), Status.BAD_PRECISION),
            (jnp.broadcast_to(~finite, batch), Status.NONFINITE_INPUT),
        )
    with jax.numpy_rank_promotion("allow"):
        sums = reshift(triangle, *map(jnp.zeros_like, (triangle.x_shift, triangle.y_shift))).sums
    squares = Gaussian(sums.factor, sums.target, sums.residual, count)
    return Problem(prior, squares, None if prior.row_precision is None else rows, code)


def first_failure(*failures: tuple[Array, Any]) -> Int[Array, "..."]:
    """The code that goes with the first condition that holds, or 0."""
    code = jnp.zeros((), jnp.int32)
    for failed, status in reversed(failures):
        code = jnp.where(failed, jnp.int32(status), code)
    return code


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


def _start(
    prior: IndependentPrior, squares: Gaussian, robust: Robust | None, code: Array
) -> LogDensity:
    rough = guess(jax.lax.stop_gradient(squares))
    log_sigma, one = rough.log_sigma, jnp.ones_like(rough.log_sigma)
    if prior.knows_sigma:
        log_sigma, sigma_bounds = jnp.log(prior.noise) / prior.power, (None, None)
    else:
        sigma_bounds = log_bounds(prior.noise.bounds(), prior.power)
    sigma_walls = walls(sigma_bounds, jax.lax.rsqrt(8 * squares.count + 8))
    log_sigma = sigma_walls.nearest(log_sigma)
    df_walls = walls((None, None) if prior.df is None else log_bounds(prior.df.bounds()), one / 4)
    spread = jnp.exp(log_sigma) * jnp.linalg.norm(rough.basis, axis=1)
    beta_walls = walls(prior.beta.bounds(), spread / 4)
    beta = beta_walls.nearest(rough.beta)
    if prior.beta.transform is not None:
        beta = jnp.zeros(prior.beta.transform.inverse_shape(beta.shape), beta.dtype)

    invalid = jnp.zeros((), bool)
    for leaf in jax.tree.leaves(prior, lambda node: isinstance(node, Partial)):
        invalid |= False if isinstance(leaf, Partial) else jnp.isnan(leaf).any()
    code = first_failure((invalid, Status.BAD_PRIOR), (code != 0, code))
    target = LogDensity(prior, squares, robust, beta_walls, df_walls, sigma_walls, None, None, code)  # type: ignore[arg-type]
    origin = jax.lax.stop_gradient(
        target.join(beta, df_walls.nearest(math.log(6) * one), log_sigma)
    )
    target = dataclasses.replace(target, initial_position=origin)
    functions = jax.tree.leaves(prior, lambda node: isinstance(node, Partial))
    if any(isinstance(f, Partial) and f.func not in (flat, scale_invariant) for f in functions):
        origin = jax.lax.stop_gradient(_inside_support(target, spread[: len(beta)]))
    return target.around(origin)


def _inside_support(target: LogDensity, spread: Array) -> Array:
    """A position that a function does not rule out, found one block of parameters at a time."""
    position, prior, d = target.initial_position, target.prior, target.beta_size

    def first_finite(candidates: Array, values: Array) -> Array:
        return candidates[jnp.argmax(jnp.isfinite(values))]

    beta, one = position[:d], jnp.ones_like(spread)
    if prior.beta.transform is None:
        others = [jnp.maximum(beta, spread), jnp.minimum(beta, -spread), 0 * one]
        betas = jnp.stack([beta, *others, *(k * one for k in (1e-3, -1e-3, 0.5, -0.5, 5.0, -5.0))])
        values = prior.beta.log_prob(jax.vmap(target.beta_walls.forward)(betas)[0])
        beta = first_finite(betas, values)
    steps = jnp.arange(96, dtype=position.dtype)
    steps = (steps / 24) ** 2 * (1 - 2 * (steps % 2))
    log_df, log_sigma = position[min(d, len(position) - 1)], position[-1]
    if prior.df is not None:
        values = prior.df.log_prob(jnp.exp(target.df_walls.forward(log_df + steps)[0]))
        log_df = first_finite(log_df + steps, values)
    if not prior.knows_sigma:
        values = prior.log_prob_of_log_sigma(target.sigma_walls.forward(log_sigma + steps)[0])
        log_sigma = first_finite(log_sigma + steps, values)
    return target.join(beta, log_df, log_sigma)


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
