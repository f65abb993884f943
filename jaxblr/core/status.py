"""Why a data set has no answer."""

from enum import IntEnum
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from jaxblr.core.batching import aligned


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
