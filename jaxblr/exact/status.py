"""Why a data set has no answer, and the test that decides it."""

from enum import IntEnum
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxblr.numerics.batching import aligned
from jaxblr.numerics.floats import largest
from jaxblr.numerics.solve import is_singular
from jaxblr.numerics.triangle import Solution, Triangle


class Status(IntEnum):
    """The outcome for one data set. `Status(int(code)).message` gives the cause and the remedy."""

    OK = 0
    NONFINITE_INPUT = 1
    BAD_PRIOR = 2
    BAD_PRECISION = 3
    IMPROPER = 4
    IMPRECISE = 5
    NOT_CONVERGED = 6

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "All is well.",
    Status.NONFINITE_INPUT: (
        "X or y holds NaN, infinity, or a value whose square overflows. "
        "Mask those rows, or rescale."
    ),
    Status.BAD_PRIOR: (
        "The prior is not valid. Give a finite mean, a symmetric positive definite V, a finite a "
        "and b >= 0; a known sigma2 must be positive."
    ),
    Status.BAD_PRECISION: (
        "A precision is negative, infinite or NaN. Correct it, or set it to 0 to drop the row."
    ),
    Status.IMPROPER: (
        "The posterior is improper: there are too few rows, or a column is constant, repeated or "
        "within rounding of a combination of others. Add rows, drop the column or use a proper "
        "prior."
    ),
    Status.IMPRECISE: (
        "The floating-point type has too few digits for these data. Use float64, put an intercept "
        "in the first column, or rescale or drop nearly collinear columns."
    ),
    Status.NOT_CONVERGED: (
        "The iterations did not converge. Run more of them, or check that the posterior is proper."
    ),
}


def first_failure(*failures: tuple[ArrayLike, Any]) -> Int[Array, "..."]:
    """The code that goes with the first condition that holds, or 0."""
    code = jnp.zeros((), jnp.int32)
    for failed, status in reversed(failures):
        holds, new, old = aligned(jnp.asarray(failed), jnp.int32(status), code)
        code = jnp.where(holds, new, old)
    return code


def diagnose(
    triangle: Triangle,
    solution: Solution,
    a: Float[Array, "*#batch"],
    flat: Float[Array, "*#batch"],
    sigma2: Float[Array, "*#batch"] | None,
) -> Int[Array, "*batch"]:
    """The status of a belief with shape `a` and `flat` flat coefficients, given any known σ²."""
    triangle, solution = lax.stop_gradient((triangle, solution))
    sums, info = triangle.sums, jnp.finfo(triangle.dtype)
    lifted = (
        sums.target[..., 0]
        + aligned(sums.factor[..., 0, 0], triangle.y_shift)[0] * triangle.y_shift
    )
    size = jnp.maximum(jnp.abs(lifted), largest(jnp.abs(sums.target)))
    given = jnp.ones((), triangle.dtype) if sigma2 is None else sigma2
    a, flat, given, residual, count, log_weight, size, collinearity, condition, terms, biggest = (
        aligned(a, flat, given, *sums[2:], size, *solution[2:])
    )
    unknown = sigma2 is None
    variance = residual / (2 * a) if unknown else given

    # `noise` bounds the rounding of the fitted values. A coefficient moves by that many σ, times
    # its own standard deviation. The factor 2 covers the worst of the measured errors.
    noise = 2 * info.eps * terms
    mean_ok = (noise**2 <= 0.01 * variance) | (noise * collinearity <= 1e-4 * biggest)
    scale_ok = 2 * noise * jnp.sqrt(jnp.abs(variance)) + noise**2 <= 0.01 * residual
    scale_ok |= noise <= 32 * info.eps * size
    underflow = (size > 0) & (size**2 * info.eps**2 < info.tiny) & (residual * info.eps < info.tiny)
    precise = (
        mean_ok & (condition * info.eps < 1 / 200) & (~underflow & scale_ok if unknown else True)
    )

    singular = is_singular(collinearity)
    return first_failure(
        (jnp.isnan(a) | ~(given > 0) | jnp.isinf(given), Status.BAD_PRIOR),
        (~jnp.isfinite(log_weight), Status.BAD_PRECISION),
        (~jnp.isfinite(residual + size), Status.NONFINITE_INPUT),
        ((singular & (flat > 0)) | (count < flat), Status.IMPROPER),
        (unknown & ((a <= 0) | ((residual == 0) & (count == 0))), Status.IMPROPER),
        (singular | ~precise, Status.IMPRECISE),
    )
