"""Sufficient statistics: O(p²) numbers that stand for any number of rows."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxblr.exact.inputs import batch_shape, check_columns, check_rows, compiled, float_type
from jaxblr.numerics import triangle as triangles
from jaxblr.numerics.absorb import absorb, combine
from jaxblr.numerics.batching import Shape, aligned
from jaxblr.numerics.solve import misfit
from jaxblr.numerics.triangle import Triangle


@jax.tree_util.register_dataclass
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
        return jnp.broadcast_to(self.triangle.sums.count, self.batch_shape)

    @property
    def log_precision(self) -> Float[Array, "*batch"]:
        """Σ log wᵢ over the rows present."""
        return jnp.broadcast_to(self.triangle.sums.log_weight, self.batch_shape)

    @compiled()
    def sum_of_squares(self, beta: Float[ArrayLike, "... p"]) -> Float[Array, "..."]:
        """Σ wᵢ (yᵢ - xᵢᵀβ)², in O(p²)."""
        beta = jnp.asarray(beta, self.triangle.dtype)
        check_columns("beta", beta.shape, self.triangle.columns)
        return jnp.add(*aligned(misfit(self.triangle, beta), self.triangle.sums.residual))

    def __getitem__(self, key: Any) -> "Statistics":
        return Statistics(triangles.index(self.triangle, key))


@compiled()
def compress(
    X: Float[ArrayLike, "... n p"],
    y: Float[ArrayLike, "... n"],
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Statistics:
    """Reduce rows to their `Statistics`."""
    rows = check_rows(X, y, precision, mask)
    return Statistics(absorb(triangles.empty(rows.X.shape[-1], rows.X.dtype), rows, final=True))


@compiled()
def merge(s: Statistics, t: Statistics) -> Statistics:
    """The statistics of two sets of rows together. In a long run, pass the running total first."""
    return Statistics(
        stack(s.triangle, t.triangle, float_type(s.triangle.y_shift, t.triangle.y_shift))
    )


def stack(first: Triangle, second: Triangle, dtype: Any) -> Triangle:
    """Check that two triangles fit together, and combine them in `dtype`."""
    if first.columns != second.columns:
        raise ValueError(f"cannot combine {first.columns} coefficients with {second.columns}")
    batch_shape(first=first.batch_shape, second=second.batch_shape)
    return combine(triangles.astype(first, dtype), triangles.astype(second, dtype))
