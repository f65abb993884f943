"""A block of subsets of columns, by doubling a stack of partial fits one group at a time.

A partial fit is the triangle of what a model leaves of y and of the columns yet to be decided, with
the next of them last. Leaving that column out drops it, and taking it in is a chain of Givens
rotations. No Gram matrix is formed, so a close fit or a collinear pair keeps its digits. With each
column rides a column of the identity and its entry in the origin, which turn into coefficients.

The barriers keep XLA from fusing a sum with what comes before or after it, which is slow on a CPU.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Bool, Float, Int

from jaxblr.core.floats import einsum, nonzero
from jaxblr.selection.averaging.subsets import Moments, is_deficient
from jaxblr.selection.averaging.weights import Scorer

# The fits of this many last columns, which are most of all the fits, are never stored.
_TAIL = 3


class _Fits(NamedTuple):
    """Partial fits, along the last axis."""

    triangle: Float[Array, "c c fits"]
    riders: Float[Array, "c p+1 fits"]
    inflation: Float[Array, " fits"]
    """The sum of the variance inflation factors of the columns that are in."""

    def without(self, count: int) -> "_Fits":
        c = len(self.triangle) - count
        return _Fits(self.triangle[:c, :c], self.riders[:c], self.inflation)


# What a column adds to the diagonal of (XᵀX)⁻¹ is the square of its rider, times this factor.
_Share = tuple[Float[Array, "p+1 fits"], Float[Array, " fits"]]


def _least(x: Array) -> float:
    """A norm that is added to every column. It is below their rounding, and no pivot is zero."""
    return float(jnp.finfo(x.dtype).eps) / 8


def triangle_of(columns: Float[Array, "q c"]) -> Float[Array, "c c"]:
    """By modified Gram-Schmidt, whose derivative is finite whatever the rank."""
    identity = jnp.eye(columns.shape[1], dtype=columns.dtype)

    def step(left: Array, place: Array) -> tuple[Array, Array]:
        unit = left[:, place, None] * lax.rsqrt((left[:, place] ** 2).sum())
        row = (unit * left).sum(0)
        return left - unit * row[None], row

    start = jnp.concatenate([columns, _least(columns) * identity])
    return jnp.triu(lax.scan(step, start, jnp.arange(len(identity), dtype=jnp.int32))[1])


def _enter(fits: _Fits, place: Array | int, on: Array | bool = True) -> tuple[_Fits, _Share]:
    """Project the column at `place` out of those before it, if it is `on`."""
    triangle, rider, c = fits.triangle, fits.riders[place], len(fits.triangle)
    column = triangle[:, place]
    # The products with the column from each row down give all the rotations at once.
    from_row = np.triu(np.ones((c + 1, c), triangle.dtype))
    products = barrier(einsum("ik,kjf->ijf", from_row, barrier(triangle * column[:, None])))
    squares = products[:, place] + _least(triangle) ** 2
    added = jnp.where(on, barrier((rider**2).sum(0)) / squares[0], 0)
    inverse = jnp.where(on & ~is_deficient(added), 1 / squares[0], 0)
    scale = lax.rsqrt(squares[:-1] * squares[1:])
    cosine, sine, along = barrier(
        (squares[1:] * scale, column * scale, products[0] * inverse[None])
    )
    rotated = cosine[:, None] * triangle - sine[:, None] * products[1:]
    riders = fits.riders - along[:, None] * rider[None]
    return _Fits(jnp.where(on, rotated, triangle), riders, fits.inflation + added), (rider, inverse)


def _enter_last(fits: _Fits, count: int) -> tuple[_Fits, list[_Share]]:
    shares = []
    for _ in range(count):
        fits, share = _enter(fits, -1)
        fits = fits.without(1)
        shares.append(share)
    return fits, shares


def _side_by_side(first: Array, second: Array) -> Array:
    """Concatenation on the last axis, in the form that fuses best."""
    is_second = (np.arange(2) == 1).reshape((1,) * (first.ndim - 1) + (2, 1))
    both = jnp.where(is_second, second[..., None, :], first[..., None, :])
    return barrier(both.reshape(*first.shape[:-1], -1))


def _sum_over_fits(terms: list[Float[Array, "p+1 fits"]]) -> Float[Array, " p+1"]:
    return barrier(sum(terms[1:], terms[0])).sum(1)


def weigh_block(
    triangle: Float[Array, "p+1 p+1"],
    riders: Float[Array, "p+1 p+1"],
    on: Bool[Array, " fixed"],
    count: Int[Array, ""],
    sizes: np.ndarray,
    scorer: Scorer,
    allowed: Bool[Array, " models"] | bool,
) -> tuple[Float[Array, " models"], Float[Array, ""], Moments]:
    """All models whose last columns, read backwards, are as `on` says, with `count` free groups in.

    `sizes` are those of the groups that come next, and a model's number has a bit for each. Returns
    the log weights, the log of their sum, and the moments given that one of these models holds.
    """

    def decide(carry: tuple[_Fits, Array], at: tuple[Array, Array]) -> tuple[tuple, None]:
        fits, (rider, inverse) = _enter(carry[0], *at)
        return (fits, carry[1] + rider**2 * inverse[None]), None

    fits = _Fits(triangle[..., None], riders[..., None], jnp.zeros(1, triangle.dtype))
    steps = len(triangle) - 1 - jnp.arange(len(on), dtype=jnp.int32), on
    (fits, variance), _ = lax.scan(decide, (fits, jnp.zeros_like(fits.riders[0])), steps)
    fits, levels = fits.without(len(on)), []
    stored = int((np.cumsum(sizes[::-1]) > _TAIL).sum())
    for size in sizes[:stored]:
        taken, shares = _enter_last(fits, size)
        fits = jax.tree.map(_side_by_side, fits.without(size), taken)
        levels.append([shares])
    leaves = [fits]
    for size in sizes[stored:]:
        entered = [_enter_last(leaf, size) for leaf in leaves]
        leaves = [leaf.without(size) for leaf in leaves] + [leaf for leaf, _ in entered]
        levels.append([shares for _, shares in entered])

    excess = jnp.concatenate([leaf.triangle[0, 0] ** 2 for leaf in leaves])
    excess, inflation = barrier((excess, jnp.concatenate([leaf.inflation for leaf in leaves])))
    bits = (np.arange(len(excess))[:, None] >> np.arange(len(sizes))) & 1
    columns, groups = (bits @ sizes).astype(np.int32), bits.sum(1, dtype=np.int32)
    log_weights, shrinkage = scorer(excess, on.sum(dtype=jnp.int32) + columns, count + groups)
    log_weights = barrier(jnp.where(allowed & ~is_deficient(inflation), log_weights, -jnp.inf))
    weights, log_total = normalise(log_weights)
    weights, spread, noise = barrier(
        (weights, weights * shrinkage.spread, weights * shrinkage.noise)
    )

    inclusion, within = _fold(levels, jnp.stack([weights, spread]), variance[:, 0])
    fitted = [leaf.riders[0] for leaf in leaves]
    mean, between = _mean_and_variance(fitted, weights, shrinkage.mean, shrinkage.variance)
    return log_weights, log_total, Moments(inclusion, mean, between, within, noise.sum())


def _fold(
    levels: list[list[list[_Share]]], masses: Float[Array, "2 models"], variance: Array
) -> tuple[Array, Array]:
    """Undo the doubling. The first masses give inclusion, and the second weigh the variances."""
    inclusion: list[Array] = []
    within = jnp.zeros_like(variance)
    for branches in reversed(levels):
        without, with_it = jnp.split(masses, 2, 1)
        masses = without + with_it
        inclusion.insert(0, with_it[0].sum())
        parts = zip(branches, jnp.split(with_it[1:], len(branches), 1), strict=True)
        within += _sum_over_fits(
            [rider**2 * (mass * inverse[None]) for some, mass in parts for rider, inverse in some]
        )
    return jnp.array(inclusion, variance.dtype), within + variance * masses[1, 0]


def _mean_and_variance(
    fitted: list[Float[Array, "p+1 fits"]], weights: Array, shrunk: Array, variance: Array
) -> tuple[Array, Array]:
    """Of the shrunken coefficients. `fitted` is minus least squares; the rest are by model."""

    def by_leaf(x: Array) -> list[Array]:
        return jnp.split(x[None], len(fitted), 1) if x.ndim else [x] * len(fitted)

    # Measured from the best model, the sums keep their digits beside a large mean.
    best = jnp.argmax(weights == weights.max())
    leaf, place = jnp.divmod(best, fitted[0].shape[1])
    origin = jnp.stack([x[:, place] for x in fitted])[leaf]
    origin = lax.stop_gradient(origin * (shrunk[best] if shrunk.ndim else shrunk))
    gaps, squares = [], []
    for x, weight, s, v in zip(fitted, *map(by_leaf, (weights, shrunk, variance)), strict=True):
        gap = x * s - origin[:, None]
        gaps.append(weight * gap)
        squares.append(weight * (gap**2 + x**2 * v if v.ndim else gap**2))
    first = _sum_over_fits(gaps)
    return -(origin + first), jnp.maximum(_sum_over_fits(squares) - first**2, 0)


def normalise(log_weights: Array) -> tuple[Array, Array]:
    """Weights that sum to one, or zeros if there are none, and the log of their sum before."""
    top = lax.stop_gradient(log_weights.max())
    weights = barrier(jnp.exp(log_weights - jnp.where(top == -jnp.inf, 0, top)))
    whole = nonzero(weights.sum())
    return weights * (1 / whole), top + jnp.log(whole)
