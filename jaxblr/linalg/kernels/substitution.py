"""Solve with upper triangular factors."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.core.batching import aligned
from jaxblr.core.floats import total, vector_of


def solve_rows(
    factor: Float[Array, "... p p"], rows: Float[Array, "... m p"], transpose: bool = False
) -> Float[Array, "... m p"]:
    """Solve `factor x = row`, or `factorᵀ x = row`, for each row. A shared factor is not copied."""
    factor, rows = aligned(factor, rows)
    batch = jnp.broadcast_shapes(factor.shape[:-2], rows.shape[:-2])
    shared = [axis for axis, size in enumerate(factor.shape[:-2]) if size == 1]
    last = list(range(len(batch) - len(shared), len(batch)))
    moved = jnp.moveaxis(jnp.broadcast_to(rows, batch + rows.shape[-2:]), shared, last)
    factor = factor.squeeze(shared)
    flat = moved.reshape(
        *factor.shape[:-2], math.prod(moved.shape[factor.ndim - 2 : -1]), rows.shape[-1]
    )
    # Transposed twice over, the operands are already in LAPACK's column-major order.
    solved = lax.linalg.triangular_solve(
        factor.mT, flat.mT, left_side=True, lower=True, transpose_a=not transpose
    )
    return jnp.moveaxis(solved.mT.reshape(moved.shape), last, shared)


def inverse_columns(factor: Float[Array, "... p p"]) -> Float[Array, "... p p"]:
    """The inverse of a factor, transposed."""
    return solve_rows(factor, jnp.eye(factor.shape[-1], dtype=factor.dtype))


def variances(inverse: Array, x_shift: Array, axis: int = -2) -> tuple[Array, Array]:
    """The diagonal of (XᵀX)⁻¹ for the shifted columns, and its entry 0 for those given.

    The transposed inverse factor lies on `axis` and the next, and `x_shift` broadcasts against it.
    """
    inner = axis + 1
    first = lax.index_in_dim(inverse, 0, inner, False) - total(inverse * x_shift, inner)
    # Fused, the two sums would work the inner one out again for each term of the outer.
    first = lax.optimization_barrier(first)
    return total(inverse**2, axis), total(first**2, inner if axis < 0 else axis)


def back_substitute(factor: Float[Array, "... p p"], target: Float[Array, "... p"]) -> Array:
    """Solve `factor x = target` with every step written out, which on a GPU is one pass."""
    found: list[Array] = []
    for i in reversed(range(target.shape[-1])):
        later = sum(factor[..., i, j] * x for j, x in enumerate(found, i + 1))
        found.insert(0, (target[..., i] - later) / factor[..., i, i])
    return vector_of(found)
