"""Cholesky factors of many small Gram matrices, with their inverses."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxblr.core.batching import even_size
from jaxblr.core.floats import diagonal, total, vector_of
from jaxblr.linalg.kernels.products import Entries, upper_pairs
from jaxblr.linalg.kernels.substitution import solve_rows, variances

# The most columns that `in_blocks` eliminates at once.
_BLOCK = 8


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


def _unrolled(gram: Entries, pivots: int, columns: int) -> tuple[Entries, Entries]:
    """The first rows of a Cholesky factor, and the inverse of their square part."""
    upper: Entries = {}
    inverse: Entries = {}
    for i in range(pivots):
        row = [
            gram[i, j] - sum(upper[k, i] * upper[k, j] for k in range(i)) for j in range(i, columns)
        ]
        inverse[i, i] = lax.rsqrt(row[0])
        upper |= {(i, j): x * inverse[i, i] for j, x in enumerate(row, i)}
    for j in range(pivots):
        for i in reversed(range(j)):
            later = sum(upper[i, k] * inverse[k, j] for k in range(i + 1, j + 1))
            inverse[i, j] = -later * inverse[i, i]
    return upper, inverse


def _matrix(entries: Entries, size: int) -> Float[Array, "c size size"]:
    zero = jnp.zeros_like(entries[0, 0])
    rows = (vector_of(entries.get((i, j), zero) for j in range(size)) for i in range(size))
    return jnp.concatenate([row[:, None] for row in rows], 1)


def unrolled(gram: Entries, x_shift: Float[Array, "c p"]) -> Factored:
    """Every step written out, so that a GPU thread factors one matrix in its registers."""
    p = x_shift.shape[-1]
    upper, inverse = _unrolled(gram, p, p + 1)
    solution: list[Array] = []
    for i in reversed(range(p)):
        later = sum(upper[i, j] * x for j, x in enumerate(solution, i + 1))
        solution.insert(0, (upper[i, p] - later) * inverse[i, i])
    first = (
        inverse[0, j] - sum(x_shift[..., i] * inverse[i, j] for i in range(1, j + 1))
        for j in range(p)
    )
    return Factored(
        _matrix(upper, p),
        vector_of(upper[i, p] for i in range(p)),
        gram[p, p] - sum(upper[i, p] ** 2 for i in range(p)),
        vector_of(gram[i, i] for i in range(p + 1)),
        vector_of(solution),
        vector_of(jnp.asarray(sum(inverse[i, j] ** 2 for j in range(i, p))) for i in range(p)),
        jnp.asarray(sum(part**2 for part in first)),
    )


def in_blocks(gram: Float[Array, "c q q"], x_shift: Float[Array, "c p"]) -> Factored:
    """Eliminate several columns in each pass over the matrices, for a GPU.

    The columns that are done make room for the inverse, as in `_eliminate`.
    """
    gram = lax.optimization_barrier(gram)
    p, rest, panels, corners = x_shift.shape[-1], gram, [], []
    size = even_size(p, _BLOCK)
    for start in range(0, p, size):
        k = min(size, p - start)
        own = (start <= np.arange(p + 1)) & (np.arange(p + 1) < start + k)
        entries = {(i, j): rest[:, i, start + j] for i, j in upper_pairs(k)}
        corner, inverse = lax.optimization_barrier(
            tuple(_matrix(part, k) for part in _unrolled(entries, k, k))
        )
        rows = jnp.where(own[None, None], np.eye(k, p + 1, start, gram.dtype)[None], rest[:, :k])
        panel = lax.optimization_barrier(total(inverse[..., None] * rows[:, :, None], 1))
        taken = total(panel[:, :, start + k :, None] * panel[:, :, None], 1)
        rest = lax.optimization_barrier(jnp.where(own[None, None], 0, rest[:, k:]) - taken)
        panels.append(panel)
        corners.append(jnp.pad(corner, ((0, 0), (0, 0), (start, p - start - k))))
    whole, block = jnp.concatenate(panels, 1), np.arange(p) // size
    later = (block[None] > block[:, None])[None]
    factor = jnp.where(later, whole[..., :p], jnp.concatenate(corners, 1))
    spread = variances(jnp.where(later, 0, whole[..., :p]), x_shift[:, None])
    return Factored(factor, whole[..., p], rest[:, 0, p], diagonal(gram), -rest[:, 0, :p], *spread)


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
