"""The Gaussian part of a step: given the scales, integrate the coefficients out or draw them."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.core.batching import batchwise, select, with_rank
from jaxblr.core.floats import diagonal, einsum, join, matvec, stack_rows
from jaxblr.linalg.kernels.substitution import solve_rows

# The most that rounding may add to a log determinant before Cholesky gives way to QR.
_TOLERANCE = 0.004


def _factor(gram: Array, root: Callable[..., Array], *parts: Array) -> Float[Array, "... k k"]:
    """The upper triangle of `gram` = AᵀA, or of A = `root(*parts)` where the pivots cancel.

    The scales have heavy tails, so any step may need that, and few do.
    """

    @batchwise
    def repair(factor: Array, poor: Array, *parts: Array) -> Array:
        shape = jnp.broadcast_shapes(poor.shape, *(x.shape[: poor.ndim] for x in parts))
        factor = jnp.broadcast_to(factor, shape + factor.shape[-2:])

        def by_qr() -> Array:
            upper = jnp.linalg.qr(root(*parts), mode="r")
            return select(poor, upper * jnp.sign(diagonal(upper))[..., None], factor)

        return lax.cond(poor.any(), by_qr, lambda: factor)

    factor = lax.linalg.cholesky(gram.mT, symmetrize_input=False).mT
    loss = jnp.finfo(gram.dtype).eps * jnp.sum(diagonal(gram) / diagonal(factor) ** 2, -1)
    return repair(factor, ~(loss < _TOLERANCE), *parts)


def _identity(like: Array) -> Array:
    return with_rank(jnp.eye(like.shape[-1], dtype=like.dtype), like.ndim)


class Ridge(NamedTuple):
    """A ridge regression, factored in units of θ, as a change from the present coefficients.

    The change is of the order of σ however well the rows are fitted, so nothing cancels.
    """

    factor: Float[Array, "... k k"]
    target: Float[Array, "... k"]
    squares: Float[Array, "..."]
    """The least penalised sum of squares."""

    def change(self, theta: Array, noise: Array) -> Float[Array, "... k"]:
        """The change that makes a draw of the coefficients, given N(0, σ²) noise."""
        return theta * solve_rows(self.factor, (self.target + noise)[..., None, :])[..., 0, :]


def ridge(
    matrix: Float[Array, "... r k"],
    gram: Float[Array, "... k k"],
    residual: Float[Array, "... r"],
    present: Float[Array, "... k"],
    theta: Float[Array, "... k"],
    far: bool = False,
) -> Ridge:
    """Factor I + Θ `gram` Θ, given the `residual` that the `present` coefficients leave.

    If they may be `far` from the best, the least sum of squares is not found by a subtraction.
    """
    rank, pull = theta.ndim, -present / theta
    matrix, gram = with_rank(matrix, rank + 1), with_rank(gram, rank + 1)
    border = theta * matvec(matrix.mT, residual) + pull
    whole = jnp.sum(residual**2, -1) + jnp.sum(pull**2, -1)
    inner = gram * theta[..., None] * theta[..., None, :] + _identity(gram)
    # The last pivot is not used: a corner that is too large keeps it positive.
    corner = join(border, 2 * whole + jnp.finfo(theta.dtype).eps ** 2)
    bordered = stack_rows(join(inner, border), corner[..., None, :])

    def root(matrix: Array, residual: Array, theta: Array, pull: Array) -> Array:
        data = join(matrix * theta[..., None, :], residual)
        return stack_rows(data, join(_identity(matrix), pull))

    factor = _factor(bordered, root, matrix, residual, theta, pull)
    factor, target = factor[..., :-1, :-1], factor[..., :-1, -1]
    if far:
        best = solve_rows(factor, target[..., None, :])[..., 0, :]
        residual -= matvec(matrix, theta * best)
        return Ridge(factor, target, jnp.sum(residual**2, -1) + jnp.sum((best - pull) ** 2, -1))
    least = jnp.maximum(whole - jnp.sum(target**2, -1), jnp.finfo(theta.dtype).eps * whole)
    return Ridge(factor, target, least)


def row_factor(
    matrix: Float[Array, "n p"], theta: Float[Array, "chains p"], by: Float[Array, "k chains"]
) -> Float[Array, "k chains n n"]:
    """The upper triangles of I + X (`by` Θ)² Xᵀ, from one product of O(n²p) for each chain."""
    scaled = lax.optimization_barrier(matrix[None] * (theta**2)[:, None])
    products = lax.optimization_barrier(einsum("cip,jp->cij", scaled, matrix))
    gram = (by**2)[..., None, None] * products[None]

    def root(matrix: Array, theta: Array, by: Array) -> Array:
        return stack_rows(matrix.mT * (by[..., None] * theta)[..., None], _identity(matrix.mT))

    return _factor(gram + _identity(gram), root, matrix[None, None], theta[None], by)


def draw_wide(
    matrix: Float[Array, "n p"],
    factor: Float[Array, "chains n n"],
    theta: Float[Array, "chains p"],
    target: Float[Array, "chains n"],
    noise: tuple[Float[Array, "chains p"], Float[Array, "chains n"]],
) -> Float[Array, "chains p"]:
    """Coefficients from N(0, σ²) noise in O(np), as in Bhattacharya et al. (2016).

    A draw from the prior is moved until it fits. The second move mends the rounding of the first.
    """
    gamma, errors = theta * noise[0], noise[1]
    for _ in range(2):
        misfit = target - einsum("np,cp->cn", matrix, gamma) - errors
        move = solve_rows(factor, solve_rows(factor, misfit[:, None], transpose=True))[:, 0]
        gamma, errors = gamma + theta**2 * einsum("np,cn->cp", matrix, move), errors + move
    return gamma
