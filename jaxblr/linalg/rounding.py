"""Whether the floating type can deliver a triangle's solution as accurately as is promised."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxblr.core.batching import aligned
from jaxblr.core.floats import largest, total
from jaxblr.linalg.solve import Solution, is_singular
from jaxblr.linalg.triangle import Triangle, pivots


def is_precise(
    triangle: Triangle, solution: Solution, df: Float[Array, "*batch"], sigma2: Array | None
) -> Bool[Array, "*batch"]:
    """For the coefficients, and the residual sum on `df` degrees of freedom unless σ² is known."""
    info = jnp.finfo(triangle.dtype)
    df, polished, residual, condition, terms, tolerance, size = aligned(
        df, triangle.polished, triangle.sums.residual, solution.condition, *solution[-3:]
    )
    variance = residual / df if sigma2 is None else sigma2
    # Rounding moves the fitted values by `noise`. It also tilts collinear columns towards the
    # residuals, which moves them by `tilt`. A coefficient moves by that many σ, times its own
    # standard deviation. The factors 2 and 8 cover the worst of the measured errors.
    noise = 2 * info.eps * terms
    tilt = 8 * info.eps * condition * jnp.sqrt(residual / jnp.maximum(df, 1))
    # `polish` leaves a share of the tilt, which is as large as the factor's own error.
    moved = jnp.maximum(noise, jnp.where(polished == 1, 2 * info.eps * condition, 1) * tilt)
    mean_ok = (moved**2 <= 0.01 * variance) | (moved <= tolerance)
    mean_ok &= ~is_singular(condition)
    if sigma2 is not None:
        return mean_ok
    scale_ok = 2 * noise * jnp.sqrt(jnp.abs(variance)) + noise**2 <= 0.01 * residual
    scale_ok |= noise <= 32 * info.eps * size
    underflow = (size > 0) & (size**2 * info.eps**2 < info.tiny) & (residual * info.eps < info.tiny)
    return mean_ok & scale_ok & ~underflow


def feels_rounding(triangle: Triangle) -> Bool[Array, "*batch"]:
    """Whether rounding the input to this type, before it was centred, can have changed the fit.

    `is_precise` allows for rounding at the size of the centred columns. This looks at the rest, and
    errs towards yes, since it solves nothing.
    """
    eps, sums = jnp.finfo(triangle.dtype).eps, triangle.sums
    pivot, norms = sums.factor[..., 0, 0], jnp.sqrt(total(sums.factor**2, -2))
    taken = jnp.abs(pivot[..., None] * triangle.x_shift)
    offset = largest(jnp.where(taken == 0, 0, taken / norms))
    condition = largest(jnp.where(norms == 0, 1, norms / pivots(triangle)))
    offset, condition, pivot, count, y_shift, fitted, residual = aligned(
        offset, condition, pivot, sums.count, triangle.y_shift, total(sums.target**2), sums.residual
    )
    blur = eps * jnp.where(offset > 4, offset * condition, 0)
    noise = (eps * pivot * jnp.abs(y_shift) + blur * jnp.sqrt(fitted)) / 2
    moved = (noise**2 * count > 1e-3 * residual) & (noise**2 > (16 * eps) ** 2 * fitted)
    return (blur > 3e-4) | moved
