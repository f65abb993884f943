"""Cholesky factors of many small Gram matrices, with their inverses."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.core.floats import diagonal, total, vector_of
from jaxblr.linalg.kernels.products import Entries
from jaxblr.linalg.kernels.substitution import solve_rows, variances


class Factored(NamedTuple):
    """The triangle of `[X y]`, its columns' squared norms, its solution and its `variances`.

    The residual may round to a negative number.
    """

    factor: Float[Array, "c p p"]
    target: Float[Array, "c p"]
    residual: Float[Array, " c"]
    squares: Float[Array, "c q"]
    solution: Float[Array, "c p"]
    variance: Float[Array, "c p"]
    first: Float[Array, " c"]


def by_library(gram: Float[Array, "c q q"], x_shift: Float[Array, "c p"]) -> Factored:
    """LAPACK or cuSOLVER, whose cost for each matrix is mostly overhead if it is small."""
    p = gram.shape[-1] - 1
    factor = lax.linalg.cholesky(gram[:, :p, :p].mT, symmetrize_input=False).mT
    target = solve_rows(factor, gram[:, p:, :p], transpose=True)
    last = jnp.arange(p + 1)[None, :, None] == p
    solved = solve_rows(factor, jnp.where(last, target, jnp.eye(p + 1, p, dtype=gram.dtype)[None]))
    residual = gram[:, p, p] - total(target[:, 0] ** 2)
    spread = variances(solved[:, :p], x_shift[:, None])
    return Factored(factor, target[:, 0], residual, diagonal(gram), solved[:, p], *spread)


def unrolled(gram: Entries, x_shift: Float[Array, "c p"]) -> Factored:
    """Every step written out, so that a GPU thread factors one matrix in its registers."""
    p = x_shift.shape[-1]
    upper: Entries = {}
    inverse: Entries = {}

    def reduced(i: int, j: int) -> Array:
        return gram[i, j] - sum(upper[k, i] * upper[k, j] for k in range(i))

    for i in range(p):
        inverse[i, i] = lax.rsqrt(reduced(i, i))
        upper |= {(i, j): reduced(i, j) * inverse[i, i] for j in range(i, p + 1)}
    # With a last pivot of -1, the last column of the inverse is the solution.
    inverse[p, p] = -jnp.ones_like(gram[p, p])
    for j in range(p + 1):
        for i in reversed(range(j)):
            later = sum(upper[i, k] * inverse[k, j] for k in range(i + 1, j + 1))
            inverse[i, j] = -later * inverse[i, i]
    first = (
        inverse[0, j] - sum(x_shift[..., i] * inverse[i, j] for i in range(1, j + 1))
        for j in range(p)
    )
    zero = jnp.zeros_like(gram[p, p])
    factor = [vector_of(upper.get((i, j), zero) for j in range(p)) for i in range(p)]
    return Factored(
        jnp.concatenate([row[:, None] for row in factor], 1),
        vector_of(upper[i, p] for i in range(p)),
        reduced(p, p),
        vector_of(gram[i, i] for i in range(p + 1)),
        vector_of(inverse[i, p] for i in range(p)),
        vector_of(sum(inverse[i, j] ** 2 for j in range(i, p)) for i in range(p)),  # type: ignore[misc]
        jnp.asarray(sum(part**2 for part in first)),
    )


def by_elimination(gram: Float[Array, "c q q"], x_shift: Float[Array, "c p"]) -> Factored:
    """One elimination for all the matrices, which fill the vector lanes."""
    p = gram.shape[-1] - 1
    gram = lax.optimization_barrier(gram.transpose(1, 2, 0))
    packed = _eliminate(gram)
    pivots = packed.reshape((p + 1) ** 2, -1)[:: p + 2]
    scale = lax.rsqrt(pivots[:p])
    below, identity = jnp.tri(p, k=-1, dtype=bool)[..., None], jnp.eye(p, dtype=gram.dtype)
    inverse = jnp.where(below, packed[:p, :p], identity[..., None]) * scale[:, None]
    factor = jnp.where(below, 0, packed[:p, :p] * scale[:, None])
    parts = (
        factor,
        packed[:p, p] * scale,
        pivots[p],
        gram.reshape((p + 1) ** 2, -1)[:: p + 2],
        -packed[p, :p],
        *variances(inverse, x_shift.T[None], 0),
    )
    return Factored(*(jnp.moveaxis(part, -1, 0) for part in lax.optimization_barrier(parts)))


def _eliminate(gram: Float[Array, "q q c"]) -> Float[Array, "q q c"]:
    """For G = L D Lᵀ, give D Lᵀ on and above the diagonal and L⁻¹ below it.

    The batch is on the last axis, where it fills the vector lanes.
    """
    index = jnp.arange(len(gram), dtype=jnp.int32)[:, None]

    def step(matrix: Array, k: Array) -> tuple[Array, None]:
        row = lax.dynamic_index_in_dim(matrix, k, 0, False, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, k, 0, allow_negative_indices=False)
        multipliers = jnp.where(index > k, row / pivot, 0)
        # The barrier keeps the division out of the loop over the whole matrix.
        multipliers, row = lax.optimization_barrier((multipliers, jnp.where(index == k, 1, row)))
        stale = (index > k)[:, None] & (index == k)[None]
        return jnp.where(stale, 0, matrix) - multipliers[:, None] * row[None], None

    return lax.scan(step, gram, index[:-1, 0])[0]
