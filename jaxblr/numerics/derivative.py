"""The derivative of a triangle with respect to the rows stacked into it.

It needs only the finished factor to be invertible. The rows themselves may have dead or repeated
columns, or be fewer than the columns, where the derivative of their own QR factors does not exist.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxblr.numerics.floats import einsum, largest, matvec, stack_rows, total
from jaxblr.numerics.rows import Rows
from jaxblr.numerics.solve import inverse_columns, is_singular
from jaxblr.numerics.triangle import Sums, Triangle, as_given, reshift

Stack = Callable[[Triangle, Any], Triangle]


def differentiable(stack: Stack) -> Stack:
    """Give derivatives of every order to a function that stacks a triangle on rows or another."""
    wrapped = jax.custom_jvp(stack)

    @wrapped.defjvp
    def rule(primals: tuple, tangents: tuple) -> tuple[Triangle, Triangle]:
        out = wrapped(*primals)
        blocks = [
            (_shifted(out, block), jax.jvp(_as_given, (block,), (change,))[1])
            for block, change in zip(primals, tangents, strict=True)
        ]
        return out, jax.tree.map(jnp.zeros_like, out)._replace(sums=_tangent(out, blocks))

    return wrapped


def _shifted(like: Triangle, block: Triangle | Rows) -> tuple[Array, Array]:
    if isinstance(block, Rows):
        return block.shifted_X(like.x_shift), block.shifted_y(like.y_shift)
    return reshift(block, like.x_shift, like.y_shift).sums[:2]


def _as_given(block: Triangle | Rows) -> Sums:
    if isinstance(block, Rows):
        count, log_weight = block.totals()
        return Sums(block.weigh(block.X), block.weigh(block.y), 0 * count, count, log_weight)
    return jax.tree.map(jnp.add, as_given(block), block.low)


def _tangent(out: Triangle, blocks: list[tuple[tuple[Array, Array], Sums]]) -> Sums:
    factor, z = out.sums[:2]
    inverse = inverse_columns(factor).mT
    condition = jnp.sqrt(largest(total(factor**2, -2) * total(inverse**2)))
    inverse = jnp.where(is_singular(condition)[..., None, None], jnp.nan, inverse)
    solution = matvec(inverse, z)

    # All that the rows add is Xᵀ dX, Xᵀ dy, yᵀ dX and yᵀ dy. Taking those first, and shifting them
    # afterwards, keeps every other step independent of n.
    zero = jax.tree.map(jnp.zeros_like, out.sums)
    (X_dX, X_dy, y_dy, count, log_weight), y_dX = zero, zero.target
    for (X, y), change in blocks:
        if X.shape[:-1] == y.shape:
            # One product leaves reverse mode one array of the size of X to write.
            both = einsum("...in,...nj->...ij", stack_rows(X.mT, y[..., None, :]), change.factor)
            X_dX, y_dX = X_dX + both[..., :-1, :], y_dX + both[..., -1, :]
        else:
            X_dX += einsum("...ni,...nj->...ij", X, change.factor)
            y_dX += einsum("...n,...nj->...j", y, change.factor)
        X_dy += matvec(X.mT, change.target)
        y_dy += total(y * change.target) + change.residual / 2
        count += change.count
        log_weight += change.log_weight
    r_dX, r_dy = y_dX - matvec(X_dX.mT, solution), y_dy - total(X_dy * solution)
    X_dy -= X_dX[..., 0] * out.y_shift[..., None]
    r_dy -= r_dX[..., 0] * out.y_shift
    X_dX -= X_dX[..., :1] * out.x_shift[..., None, :]
    r_dX -= r_dX[..., :1] * out.x_shift

    # dR R⁻¹ is upper triangular, and has the same symmetric part as R⁻ᵀ Xᵀ dX R⁻¹.
    turn = einsum("...ki,...kj->...ij", inverse, einsum("...ik,...kj->...ij", X_dX, inverse))
    turn = jnp.triu(turn) + jnp.triu(turn.mT, 1)
    target = matvec(inverse.mT, X_dy - matvec(X_dX, solution) + r_dX) + matvec(turn, z)
    residual = 2 * (r_dy - total(r_dX * solution))
    return Sums(einsum("...ik,...kj->...ij", turn, factor), target, residual, count, log_weight)
