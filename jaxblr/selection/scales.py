"""Evidence-tuned prior variances for one data set: a ridge scale, or a scale for each column."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxblr.core.floats import matvec, nonzero, total
from jaxblr.core.rows import Rows
from jaxblr.linalg import triangle as triangles
from jaxblr.linalg.absorb import absorb
from jaxblr.linalg.triangle import Sums
from jaxblr.special.minimise import minimise


def marginalise(design: Array, target: Array) -> tuple[Array, Array]:
    """For `target ~ N(design u, I)` with standard normal u: ½ log det and the squared distance."""
    prior = triangles.unit_ridge(design.shape[-1], design.dtype)
    ridge = absorb(prior, Rows(design, target), final=True)
    return total(jnp.log(triangles.pivots(ridge))), triangles.residual(ridge)


def _spectrum(design: Float[Array, "p p"], target: Float[Array, " p"]) -> tuple[Array, Array]:
    """The singular values, largest first, and the squares of the target along their vectors."""
    p = len(target)
    if p <= 32:
        vectors, values, _ = jnp.linalg.svd(design, full_matrices=False)
        return values, matvec(vectors.T, target) ** 2
    # CUDA takes larger SVDs one at a time. This matrix has each value twice, once with either sign.
    values, vectors = jnp.linalg.eigh(jnp.pad(design, ((0, p), (p, 0))), "U", False)
    along = matvec(vectors[:p].T, target) ** 2
    return jnp.abs(values[p:][::-1]), along[p:][::-1] + along[:p]


def fit_scales(
    data: Sums, given: Float[Array, " p"], each: bool, standardise: bool, max_steps: int
) -> tuple[Float[Array, " p"], Bool[Array, ""]]:
    """The variances of β/σ that maximise the evidence, with p(σ²) ∝ 1/σ².

    `given` holds the squared norms of the columns before any intercept was taken out of them.
    """
    eps = jnp.finfo(given.dtype).eps
    squares = total(data.factor**2, -2)
    # All that a flat intercept leaves of a constant column is rounding: do not scale that up.
    constant = squares <= (16 * eps) ** 2 * given
    factor = jnp.where(constant[None], 0, data.factor)
    squares = jnp.where(constant, given, squares)
    norms = jnp.sqrt(nonzero(squares if standardise else jnp.full_like(squares, squares.mean())))
    size = nonzero(data.residual + total(data.target**2))
    design, target = factor / norms[None], data.target / jnp.sqrt(size)
    residual, p = jnp.maximum(data.residual / size, eps**2), len(target)

    # In the singular vectors of the design, the evidence of a ridge scale takes O(p).
    values, along = _spectrum(design, target)

    def ridge_loss(log_scale: Array) -> Array:
        spread = 1 + jnp.exp(log_scale) * values**2
        return total(jnp.log(spread)) + data.count * jnp.log(residual + total(along / spread))

    # The evidence can have several peaks, or rise towards either end, so a grid comes first.
    # Its top keeps an interpolating fit within the precision of the type.
    dead = values[-1] < 100 * eps * values[0]
    low, high = -14.0, jnp.where(dead, -1.0, -2.0).astype(size.dtype) * jnp.log(eps)
    grid = low + (high - low) * jnp.linspace(0, 1, 25, dtype=size.dtype)
    best = grid[jnp.argmin(jax.vmap(ridge_loss)(grid))]
    base = ridge_loss(best)

    def bounded_loss(log_scale: Array) -> Array:
        return (ridge_loss(jnp.clip(log_scale, low, high)) - base) / p + level

    # The rounding of the loss grows with the rows, and the line search judges it by the value.
    level = 1 + data.count / p
    best, converged = minimise(bounded_loss, best, max_steps, memory=1)
    variances = jnp.full_like(norms, jnp.exp(jnp.clip(best, low, high)))
    if each:
        # An unneeded column has its optimum at zero, which a root reaches and a log does not.
        # Far from zero the scales act as logs, as they should.
        def each_loss(point: Array) -> Array:
            log_root, distance = marginalise(design * roots(point)[None], target)
            return (2 * log_root + data.count * jnp.log(residual + distance) - base) / p + level

        def roots(point: Array) -> Array:
            return jnp.sinh(jnp.minimum(jnp.abs(point), high / 2))

        start = jnp.arcsinh(jnp.sqrt(jnp.maximum(variances, 1)))
        point, converged = minimise(each_loss, start, max_steps)
        variances = jnp.maximum(roots(point) ** 2, jnp.exp(low))
    return variances / norms**2, converged & (data.count > 0)
