"""Householder reflections, which triangularise rows of any rank and any condition number."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.core.batching import with_rank
from jaxblr.core.floats import diagonal, einsum, largest, nonzero, total


def triangularise(A: Float[Array, "... n q"]) -> Float[Array, "... q q"]:
    """The R of a QR factorisation, for n ≥ q, with no negative number on its diagonal."""
    R = jnp.triu(jnp.linalg.qr(A, mode="raw")[0].mT[..., : A.shape[-1], :])
    return jnp.where(diagonal(R)[..., None] < 0, -R, R)


def thin_qr(A: Float[Array, "c n p"]) -> tuple[Float[Array, "c n p"], Float[Array, "c p p"]]:
    """Q and that R. Q is multiplied out here, since CUDA would form it one matrix at a time."""
    n, p = A.shape[-2:]
    packed, tau = jnp.linalg.qr(A, mode="raw")
    identity = jnp.eye(n, p, dtype=A.dtype)[None]
    V = jnp.tril(packed.mT, -1) + identity
    # The reflectors' product is I - V T Vᵀ, where (I + diag(tau) triu(VᵀV, 1)) T = diag(tau).
    coupling = tau[..., None] * jnp.triu(einsum("cni,cnj->cij", V, V), 1)
    weights = lax.linalg.triangular_solve(
        coupling, tau[..., None] * V[:, :p].mT, left_side=True, unit_diagonal=True
    )
    Q, R = identity - einsum("cni,cij->cnj", V, weights), jnp.triu(packed.mT[:, :p])
    flip = diagonal(R) < 0
    return jnp.where(flip[:, None], -Q, Q), jnp.where(flip[..., None], -R, R)


def rank_update(
    factor: Float[Array, "*design p p"],
    target: Float[Array, "*batch p"],
    X: Float[Array, "*design n p"],
    y: Float[Array, "*batch n"],
) -> tuple[Float[Array, "*design p p"], Float[Array, "*batch p"], Float[Array, "*batch"]]:
    """What n more rows add to a triangle's factor, target and residual, in O(n p²).

    There is one reflection for each column. An increment is small when the new rows are, and is
    accurate relative to its own size. So a million updates round no worse than one.
    """
    index = jnp.arange(factor.shape[-1], dtype=jnp.int32)
    columns = with_rank(index, factor.ndim - 1)

    def step(rest: tuple[Array, Array], at: tuple[Array, ...]) -> tuple[tuple, tuple]:
        (X, y), (k, row, target) = rest, at
        x = lax.dynamic_index_in_dim(X, k, -1, False, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, k, -1, allow_negative_indices=False)
        scale = nonzero(jnp.maximum(largest(jnp.abs(x))[..., None], pivot))
        x, pivot = x / scale, pivot / scale
        squares = total(x * x)[..., None]
        length = nonzero(jnp.sqrt(pivot * pivot + squares))
        growth, x, lever = squares / (length + pivot) / length, x / length, x / (length + pivot)
        to_row = jnp.where(columns >= k, total(x[..., None] * X, -2) - growth * row, 0)
        to_target = total(x * y) - growth[..., 0] * target
        X = X - lever[..., None] * (2 * row + to_row)[..., None, :]
        return (X, y - lever * (2 * target + to_target)[..., None]), (to_row, to_target)

    by_row = (index, jnp.moveaxis(factor, -2, 0), jnp.moveaxis(target, -1, 0))
    (_, misfit), (to_factor, to_target) = lax.scan(step, (X, y), by_row)
    return jnp.moveaxis(to_factor, 0, -2), jnp.moveaxis(to_target, 0, -1), total(misfit**2)
