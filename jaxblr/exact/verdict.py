"""The status of a belief."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxblr.core.batching import aligned
from jaxblr.core.status import Status, first_failure
from jaxblr.linalg import triangle as triangles
from jaxblr.linalg.rounding import is_precise
from jaxblr.linalg.solve import Solution, is_singular
from jaxblr.linalg.triangle import Triangle


def verdict(
    triangle: Triangle,
    solution: Solution,
    a: Float[Array, "*#batch"],
    flat: Float[Array, "*#batch"],
    sigma2: Float[Array, "*#batch"] | None,
) -> Int[Array, "*batch"]:
    """The status of a belief with shape `a` and `flat` flat coefficients, given any known σ²."""
    triangle, solution, a, sigma2 = lax.stop_gradient((triangle, solution, a, sigma2))
    a, flat, given, residual, count, log_weight, size, singular = aligned(
        a,
        flat,
        jnp.ones((), triangle.dtype) if sigma2 is None else sigma2,
        triangles.residual(triangle),
        triangles.count(triangle),
        triangles.log_weight(triangle),
        solution.size,
        is_singular(solution.dependence),
    )
    unknown = sigma2 is None
    precise = is_precise(triangle, solution, 2 * a, None if unknown else given)
    return first_failure(
        (jnp.isnan(a) | ~(given > 0) | jnp.isinf(given), Status.BAD_PRIOR),
        (~jnp.isfinite(log_weight), Status.BAD_PRECISION),
        (~jnp.isfinite(residual + size), Status.NONFINITE_INPUT),
        ((singular & (flat > 0)) | (count < flat), Status.IMPROPER),
        (unknown & ((a <= 0) | ((residual == 0) & (count == 0))), Status.IMPROPER),
        (~precise, Status.IMPRECISE),
    )
