"""Sufficient statistics: O(p²) numbers that stand for any number of rows."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxblr.core.batching import Shape, aligned
from jaxblr.core.inputs import batch_shape, check_columns, float_type
from jaxblr.core.padding import Data
from jaxblr.core.programs import compiled, exportable
from jaxblr.exact.belief import without_nan
from jaxblr.exact.intake import take_in
from jaxblr.linalg import triangle as triangles
from jaxblr.linalg.absorb import combine
from jaxblr.linalg.solve import misfit
from jaxblr.linalg.triangle import Triangle


@exportable
@dataclass(frozen=True, eq=False)
class Statistics:
    """All that some rows say about (β, σ²). Index it to pick data sets."""

    triangle: Triangle

    @property
    def batch_shape(self) -> Shape:
        return self.triangle.batch_shape

    @property
    def count(self) -> Float[Array, "*batch"]:
        """The number of rows present."""
        return jnp.broadcast_to(triangles.count(self.triangle), self.batch_shape)

    @property
    def log_precision(self) -> Float[Array, "*batch"]:
        """Σ log wᵢ over the rows present."""
        return jnp.broadcast_to(triangles.log_weight(self.triangle), self.batch_shape)

    @compiled()
    def sum_of_squares(self, beta: Float[ArrayLike, "... p"]) -> Float[Array, "..."]:
        """Σ wᵢ (yᵢ - xᵢᵀβ)², in O(p²)."""
        beta = jnp.asarray(beta, self.triangle.dtype)
        check_columns("beta", beta.shape, self.triangle.columns)
        triangle = without_nan(self.triangle)
        squares, residual, usable = aligned(
            misfit(triangle, beta), triangles.residual(triangle), triangles.is_finite(self.triangle)
        )
        return jnp.where(usable, squares + residual, jnp.nan)

    def __getitem__(self, key: Any) -> "Statistics":
        return Statistics(triangles.index(self.triangle, key))


def compress(
    X: Float[ArrayLike, "... n p"],
    y: Float[ArrayLike, "... n"],
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Statistics:
    """Reduce rows to their `Statistics`."""
    return Statistics(take_in(None, Data.of(X, y, precision, mask))[0])


@compiled()
def merge(s: Statistics, t: Statistics) -> Statistics:
    """The statistics of two sets of rows together. In a long run, pass the running total first."""
    return Statistics(stack(s.triangle, t.triangle, float_type(s.count, t.count)))


def stack(first: Triangle, second: Triangle, dtype: Any, worth: Any = None) -> Triangle:
    """Check that two triangles fit together, and combine them in `dtype`."""
    if first.columns != second.columns:
        raise ValueError(f"cannot combine {first.columns} coefficients with {second.columns}")
    batch_shape(first=first.batch_shape, second=second.batch_shape)
    return combine(triangles.astype(first, dtype), triangles.astype(second, dtype), worth)
