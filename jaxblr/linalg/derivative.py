"""The derivative of a triangle with respect to the rows stacked into it.

It needs only the finished factor to be invertible. The rows themselves may have dead or repeated
columns, or be fewer than the columns, where the derivative of their own QR factors does not exist.
It is taken from the change in AᵀWA, where A = `[X y]`, so it holds at a weight of zero too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.core.batching import with_rank
from jaxblr.core.floats import einsum, finite, largest, matvec, total
from jaxblr.core.rows import Rows
from jaxblr.linalg.kernels.substitution import inverse_columns
from jaxblr.linalg.solve import harmless, is_singular
from jaxblr.linalg.triangle import Shifts, Sums, Triangle, as_given, in_columns, shifts

# It gives a triangle, and something that carries no derivative.
Stack = Callable[..., tuple[Triangle, Any]]


class Worth(NamedTuple):
    """A triangle whose rows each count `worth` times."""

    triangle: Triangle
    worth: Float[Array, "*#design"]


class _Block(NamedTuple):
    """Shifted rows with their weights apart, and the changes in all three and in the totals."""

    X: Float[Array, "*design n p"]
    y: Float[Array, "*batch n"]
    weight: Float[Array, "*design #n"] | None
    change: Sums
    """Of the columns as given, which are its `factor` and `target`."""
    weight_change: Float[Array, "*design #n"] | None


def differentiable(stack: Stack) -> Stack:
    """Give derivatives of every order to a function that stacks rows and triangles.

    No tangent may depend on an input that its value does not, or `vmap` gives the two different
    shapes. So the factor's tangent never touches y.
    """
    wrapped = jax.custom_jvp(stack)

    @wrapped.defjvp
    def rule(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        out = wrapped(*primals)
        triangle = harmless(out[0])
        blocks = [_block(shifts(triangle), *pair) for pair in zip(primals, tangents, strict=True)]
        zeros = jax.tree.map(jnp.zeros_like, out)
        return out, (zeros[0]._replace(sums=_tangent(triangle, blocks)), zeros[1])

    return wrapped


def _block(by: Shifts, given: Triangle | Worth | Rows, tangent: Any) -> _Block:
    """NaN is cleared out, since it would spread to what its data set shares with others."""

    def parts(given: Triangle | Worth | Rows) -> tuple[Sums, Array | None]:
        if isinstance(given, Rows):
            weights, bare = given.weights(), given._replace(weight=None)
            weights = None if weights is None else jnp.where(weights >= 0, finite(weights), 0)
            count, log_weight = given._replace(weight=weights).totals()
            sums = Sums(bare.weigh(given.X), bare.weigh(given.y), 0 * count, count, log_weight)
            return sums, None if given.weight is None else weights
        if isinstance(given, Triangle):
            given = harmless(given)
            return jax.tree.map(jnp.add, as_given(given), given.left_out), None
        sums, worth = parts(given.triangle)[0], given.worth
        return Sums(*sums[:2], *(worth * part for part in sums[2:])), worth[..., None]

    (_, weight), (change, weight_change) = jax.jvp(parts, (given,), (tangent,))
    if isinstance(given, Rows):
        bare = given._replace(weight=None)
        X, y = bare.shifted_X(by.x), bare.shifted_y(by.y)
    else:
        X, y = in_columns(harmless(given if isinstance(given, Triangle) else given[0]), by)[:2]
    return _Block(finite(X), finite(y), weight, change, weight_change)


def _products(X: Array, y: Array, dX: Array, dy: Array) -> tuple[Array, Array, Array, Array]:
    """Xᵀ dX, Xᵀ dy, yᵀ dX and yᵀ dy."""
    X_dX = einsum("...ni,...nj->...ij", X, dX)
    if X.shape[:-1] == y.shape:
        # In reverse mode this becomes an outer product, which fuses where a matrix product cannot.
        y_dX = total(y[..., None] * dX, -2)
    else:
        y_dX = einsum("...n,...nj->...j", y, dX)
    return X_dX, matvec(X.mT, dy), y_dX, total(y * dy)


def _added(parts: Any) -> Any:
    return jax.tree.map(lambda *terms: sum(terms), *parts)


def _of_plain_rows(out: Triangle, inverse: Array, solution: Array, blocks: list[_Block]) -> tuple:
    """`_products` of Q = X R⁻¹ and the residuals. Only those of X and y take time in n."""
    X_dX, X_dy, y_dX, y_dy = _added(_products(b.X, b.y, *b.change[:2]) for b in blocks)
    r_dX, r_dy = y_dX - matvec(X_dX.mT, solution), y_dy - total(X_dy * solution)
    X_dy -= X_dX[..., 0] * out.y_shift[..., None]
    r_dy -= r_dX[..., 0] * out.y_shift
    X_dX -= X_dX[..., :1] * out.x_shift[..., None, :]
    r_dX -= r_dX[..., :1] * out.x_shift
    return einsum("...ki,...kj->...ij", inverse, X_dX), matvec(inverse.mT, X_dy), r_dX, r_dy


def _of_weighted_rows(
    out: Triangle, inverse: Array, solution: Array, blocks: list[_Block]
) -> tuple:
    """The same where weights may differ by many powers of ten.

    A heavy row's entries in Q and in the residuals are tiny differences of large numbers. One step
    of Gram-Schmidt, which changes nothing in exact arithmetic, gives them their digits back.
    """
    weights = [jnp.ones_like(b.X[..., 0]) if b.weight is None else b.weight for b in blocks]
    Qs = [einsum("...np,...pk->...nk", b.X, inverse) for b in blocks]
    rs = [b.y - matvec(b.X, solution) for b in blocks]
    overlap, along = lax.stop_gradient(
        _added(
            (einsum("...ni,...nj->...ij", Q * w[..., None], Q), matvec(Q.mT, w * r))
            for Q, r, w in zip(Qs, rs, weights, strict=True)
        )
    )

    def of_block(block: _Block, Q: Array, r: Array, w: Array) -> tuple:
        dX, dy = block.change[:2]
        dy = w * (dy - dX[..., 0] * out.y_shift[..., None])
        dX = w[..., None] * (dX - dX[..., :1] * out.x_shift[..., None, :])
        if block.weight_change is not None:
            dX += block.weight_change[..., None] / 2 * block.X
            dy += block.weight_change / 2 * block.y
        mended = Q - einsum("...ni,...ij->...nj", Q, jnp.triu(overlap, 1))
        return _products(mended, r - matvec(Q, along), dX, dy)

    return _added(map(of_block, blocks, Qs, rs, weights))


def _tangent(out: Triangle, blocks: list[_Block]) -> Sums:
    factor, z = out.sums[:2]
    identity = with_rank(jnp.eye(out.columns, dtype=out.dtype), factor.ndim)
    inverse = inverse_columns(factor).mT
    singular = is_singular(jnp.sqrt(largest(total(factor**2, -2) * total(inverse**2))))
    factor, inverse = (jnp.where(singular[..., None, None], identity, x) for x in (factor, inverse))
    solution = matvec(inverse, z)
    weighted = any(block.weight is not None for block in blocks)
    products = _of_weighted_rows if weighted else _of_plain_rows
    Q_dX, Q_dy, r_dX, r_dy = products(out, inverse, solution, blocks)
    residual, count, log_weight = _added(block.change[2:] for block in blocks)

    # dR R⁻¹ is upper triangular, and has the same symmetric part as Qᵀ dX R⁻¹.
    turn = einsum("...ik,...kj->...ij", Q_dX, inverse)
    turn = jnp.triu(turn) + jnp.triu(turn.mT, 1)
    target = Q_dy - matvec(Q_dX, solution) + matvec(inverse.mT, r_dX) + matvec(turn, z)
    residual += 2 * (r_dy - total(r_dX * solution))
    change = Sums(
        _unbounded(singular[..., None, None], einsum("...ik,...kj->...ij", turn, factor)),
        _unbounded(singular[..., None], target),
        _unbounded(singular, residual),
        count,
        log_weight,
    )
    return jax.tree.map(lambda x, like: jnp.broadcast_to(x, like.shape), change, out.sums)


def _unbounded(singular: Array, change: Array) -> Array:
    """A singular triangle has no derivative: overflow there, unless the change is exactly zero.

    NaN would also spoil the gradient of a loss that leaves this data set out.
    """
    huge = jnp.where(singular, jnp.finfo(change.dtype).max, jnp.ones((), change.dtype))
    return change * huge * lax.optimization_barrier(huge)
