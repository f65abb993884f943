"""The derivative of a triangle with respect to the rows stacked into it.

It needs only the finished factor to be invertible. The rows themselves may have dead or repeated
columns, or be fewer than the columns, where the derivative of their own QR factors does not exist.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxblr.numerics.floats import einsum, largest, matvec, total
from jaxblr.numerics.rows import Rows
from jaxblr.numerics.solve import inverse_columns, is_singular
from jaxblr.numerics.triangle import Sums, Triangle, reshift

Stack = Callable[[Triangle, Any], Triangle]


def differentiable(stack: Stack) -> Stack:
    """Give derivatives of every order to a function that stacks a triangle on rows or another."""
    wrapped = jax.custom_jvp(stack)

    @wrapped.defjvp
    def rule(primals: tuple, tangents: tuple) -> tuple[Triangle, Triangle]:
        out = wrapped(*primals)
        shifts = lax.stop_gradient((out.x_shift, out.y_shift))
        blocks = [
            jax.jvp(partial(_as_rows, *shifts), (x,), (dx,))
            for x, dx in zip(primals, tangents, strict=True)
        ]
        return out, jax.tree.map(jnp.zeros_like, out)._replace(sums=_tangent(out.sums, blocks))

    return wrapped


def _as_rows(x_shift: Array, y_shift: Array, block: Triangle | Rows) -> Sums:
    if isinstance(block, Rows):
        X, y = block.shifted_X(x_shift), block.shifted_y(y_shift)
        return Sums(X, y, jnp.zeros_like(y_shift), *block.totals())
    return jax.tree.map(jnp.add, reshift(block, x_shift, y_shift).sums, block.low)


def _tangent(out: Sums, blocks: list[tuple[Sums, Sums]]) -> Sums:
    inverse = inverse_columns(out.factor).mT
    condition = jnp.sqrt(largest(total(out.factor**2, -2) * total(inverse**2)))
    inverse = jnp.where(is_singular(condition)[..., None, None], jnp.nan, inverse)
    solution = matvec(inverse, out.target)
    turn, target, residual, count, log_weight = jax.tree.map(jnp.zeros_like, out)
    for rows, change in blocks:
        Q = einsum("...ni,...ij->...nj", rows.factor, inverse)
        misfit = rows.target - matvec(rows.factor, solution)
        moved = change.target - matvec(change.factor, solution)
        turn += einsum("...ni,...nj->...ij", Q, change.factor)
        target += matvec(Q.mT, moved) + matvec(inverse.mT, matvec(change.factor.mT, misfit))
        residual += change.residual + 2 * total(misfit * moved)
        count += change.count
        log_weight += change.log_weight
    # dR R⁻¹ is upper triangular, and has the same symmetric part as Qᵀ dX R⁻¹.
    turn = einsum("...ik,...kj->...ij", turn, inverse)
    turn = jnp.triu(turn) + jnp.triu(turn.mT, 1)
    factor = einsum("...ik,...kj->...ij", turn, out.factor)
    return Sums(factor, target + matvec(turn, out.target), residual, count, log_weight)
