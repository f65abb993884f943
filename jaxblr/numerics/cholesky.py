"""Cholesky factors of many small Gram matrices, with their inverses."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.numerics.floats import diagonal, total
from jaxblr.numerics.solve import solve_rows

# LAPACK takes one matrix at a time. Up to this size its overhead outweighs its arithmetic.
_SMALL = 24


class Factored(NamedTuple):
    """The triangle of `[X y]`, the transposed inverse of its factor, and its solution."""

    factor: Float[Array, "c p p"]
    target: Float[Array, "c p"]
    residual: Float[Array, " c"]
    inverse: Float[Array, "c p p"]
    solution: Float[Array, "c p"]


def factorise(gram: Float[Array, "c q q"]) -> Factored:
    """Factor the Gram matrices of `[X y]`. The residual may round to a negative number."""
    p = gram.shape[-1] - 1
    identity = jnp.eye(p, dtype=gram.dtype)[None]
    if p > _SMALL:
        factor = lax.linalg.cholesky(gram[:, :p, :p].mT, symmetrize_input=False).mT
        target = solve_rows(factor, gram[:, p:, :p], transpose=True)
        solved = solve_rows(
            factor,
            jnp.where(
                jnp.arange(p + 1)[None, :, None] == p,
                target,
                jnp.eye(p + 1, p, dtype=gram.dtype)[None],
            ),
        )
        residual = gram[:, p, p] - total(target[:, 0] ** 2)
        return Factored(factor, target[:, 0], residual, solved[:, :p], solved[:, p])
    packed = _eliminate(gram)
    pivots = diagonal(packed)
    scale = lax.rsqrt(pivots[:, :p, None])
    below = jnp.tri(p, k=-1, dtype=bool)[None]
    return Factored(
        jnp.where(below, 0, packed[:, :p, :p] * scale),
        packed[:, :p, p] * scale[..., 0],
        pivots[:, p],
        jnp.where(below, packed[:, :p, :p], identity) * scale,
        -packed[:, p, :p],
    )


def _eliminate(gram: Float[Array, "c q q"]) -> Float[Array, "c q q"]:
    """For G = L D Lᵀ, give D Lᵀ on and above the diagonal and L⁻¹ below it.

    The batch goes on the last axis, where it fills the vector lanes.
    """
    index = jnp.arange(gram.shape[-1], dtype=jnp.int32)[:, None]

    def step(matrix: Array, k: Array) -> tuple[Array, None]:
        row = lax.dynamic_index_in_dim(matrix, k, 0, False, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, k, 0, allow_negative_indices=False)
        multipliers = jnp.where(index > k, row / pivot, 0)
        # The barrier keeps the division out of the loop over the whole matrix.
        multipliers, row = lax.optimization_barrier((multipliers, jnp.where(index == k, 1, row)))
        stale = (index > k)[:, None] & (index == k)[None]
        return jnp.where(stale, 0, matrix) - multipliers[:, None] * row[None], None

    return lax.scan(step, gram.transpose(1, 2, 0), index[:-1, 0])[0].transpose(2, 0, 1)
