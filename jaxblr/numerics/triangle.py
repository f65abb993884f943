"""The upper triangle of `[X y]`, which is all that least squares needs to know of the rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.numerics.batching import Shape, index_batch, with_rank
from jaxblr.numerics.floats import add_compensated, leading_half, nonzero, subtract_multiple


class Sums(NamedTuple):
    """The parts of a triangle that grow with the rows.

    For shifted coefficients c, the weighted sum of squares is `|factor c - target|² + residual`.
    """

    factor: Float[Array, "*design p p"]
    target: Float[Array, "*batch p"]
    residual: Float[Array, "*batch"]
    count: Float[Array, "*design"]  # type: ignore[assignment]
    log_weight: Float[Array, "*design"]


class Solution(NamedTuple):
    """The least-squares solution in the columns as given, and its sensitivity to rounding."""

    coefficients: Float[Array, "*batch p"]
    root_variance: Float[Array, "*design p"]
    """The root of the diagonal of (XᵀX)⁻¹."""
    collinearity: Float[Array, "*design"]
    """The root of the largest variance inflation factor of the columns as given."""
    condition: Float[Array, "*design"]
    """The same for the shifted columns. It is at least 1, so 0 marks a solution not yet found."""
    terms: Float[Array, "*batch"]
    """The size of what cancels in the residuals, whose rounding is what moves the fit."""
    largest_term: Float[Array, "*batch"]
    """The largest norm of a column as given times its coefficient."""


class Triangle(NamedTuple):
    """The triangle of the columns `X - x_shift * X[:, 0]` and `y - y_shift * X[:, 0]`.

    With an intercept in column 0 the shifts centre the data, which is what lets float32 hold a
    calendar year. They change only row 0 of the triangle and only coefficient 0 of the fit. Each
    is a `leading_half`, so applying it is exact.

    `low` is what rounding has left out of `sums`, so that a long stream does not drift.

    `known` is the solution where the factorisation gave it on the way, and otherwise zeros.

    Batch axes broadcast: parts that depend on the design alone are stored once for its responses.
    """

    sums: Sums
    low: Sums
    x_shift: Float[Array, "*design p"]
    y_shift: Float[Array, "*batch"]
    known: Solution

    @property
    def columns(self) -> int:
        return self.x_shift.shape[-1]

    @property
    def dtype(self) -> jnp.dtype:
        return self.x_shift.dtype

    @property
    def design_shape(self) -> Shape:
        return self.x_shift.shape[:-1]

    @property
    def batch_shape(self) -> Shape:
        return self.y_shift.shape


def _layout(factor: Any, target: Any, residual: Any, count: Any, x_shift: Any) -> Triangle:
    sums = Sums(factor, target, residual, count, count)
    known = Solution(target, x_shift, count, count, residual, residual)
    return Triangle(sums, sums, x_shift, residual, known)


_CORE_RANK = _layout(2, 1, 0, 0, 1)
_OF_DESIGN = _layout(True, False, False, True, True)


def map_parts(function: Callable[[Array, int, bool], Array], triangle: Triangle) -> Triangle:
    """Apply `function(part, number of axes after the batch, whether it is the design's)`."""
    return jax.tree.map(function, triangle, _CORE_RANK, _OF_DESIGN)


def with_batch_rank(triangle: Triangle, rank: int, design_rank: int | None = None) -> Triangle:
    """Set the number of batch axes, by adding or dropping leading axes of length one."""

    def fit(part: Array, core: int, of_design: bool) -> Array:
        axes = core + (design_rank if of_design and design_rank is not None else rank)
        return with_rank(part.reshape(part.shape[max(part.ndim - axes, 0) :]), axes)

    return map_parts(fit, triangle)


def broadcast(triangle: Triangle, design: Shape, batch: Shape) -> Triangle:
    """Broadcast the design's parts to `design` and the others to `batch`."""

    def spread(part: Array, core: int, of_design: bool) -> Array:
        shape = design if of_design else batch
        return jnp.broadcast_to(part, shape + part.shape[part.ndim - core :])

    return map_parts(spread, triangle)


def from_sums(sums: Sums, x_shift: Array, y_shift: Array, low: Sums | None = None) -> Triangle:
    """A triangle that is not yet solved. By default, rounding has left nothing out of it."""
    blank = _layout(sums.factor, sums.target, sums.residual, sums.count, x_shift)
    blank = jax.tree.map(jnp.zeros_like, blank)
    return Triangle(sums, blank.low if low is None else low, x_shift, y_shift, blank.known)


def unshifted(factor: Array, target: Array, residual: Array) -> Triangle:
    """A triangle that counts no rows, in the columns as given."""
    zero = jnp.zeros(factor.shape[:-2], factor.dtype)
    sums = Sums(factor, target, residual, zero, zero)
    return from_sums(sums, jnp.zeros(factor.shape[:-1], factor.dtype), jnp.zeros_like(residual))


def empty(columns: int, dtype: Any) -> Triangle:
    """The triangle of no rows."""
    return unshifted(*(jnp.zeros((columns,) * rank, dtype) for rank in (2, 1, 0)))


def astype(triangle: Triangle, dtype: Any) -> Triangle:
    """The same triangle in another precision."""
    if triangle.dtype == dtype:
        return triangle
    # The shifts must be exact in the narrower of the two types.
    shifts = (leading_half(s.astype(jnp.float32)) for s in (triangle.x_shift, triangle.y_shift))
    moved = reshift(triangle, *(s.astype(triangle.dtype) for s in shifts))
    whole = jax.tree.map(jnp.add, moved.sums, moved.low)
    high = jax.tree.map(lambda x: x.astype(dtype), whole)
    low = jax.tree.map(
        lambda a, b, c: (a - c.astype(a.dtype)).astype(dtype) + b.astype(dtype),
        moved.sums,
        moved.low,
        high,
    )
    return from_sums(high, moved.x_shift.astype(dtype), moved.y_shift.astype(dtype), low)


def index(triangle: Triangle, key: Any) -> Triangle:
    """Index the batch axes. A design that all members share stays stored once."""
    batch = triangle.batch_shape
    if math.prod(triangle.design_shape) == 1:
        triangle = with_batch_rank(triangle, len(batch), 0)

    def pick(part: Array, core: int, of_design: bool) -> Array:
        return (
            part
            if of_design and part.ndim == core and batch
            else index_batch(part, core, batch, key)
        )

    return map_parts(pick, triangle)


def is_first(like: Array) -> Array:
    """True at position 0 of the last axis, with the rank of `like`."""
    return with_rank(jnp.arange(like.shape[-1]) == 0, like.ndim)


def shift_rows(X: Float[Array, "... n p"], x_shift: Float[Array, "... p"]) -> Array:
    """Rows in shifted columns."""
    return subtract_multiple(X, x_shift[..., None, :], X[..., :1])


def reshift(triangle: Triangle, x_shift: Array, y_shift: Array) -> Triangle:
    """The same rows under other shifts."""
    sums = triangle.sums
    pivot = sums.factor[..., 0, :1]
    first = is_first(sums.target)
    row = pivot * (triangle.x_shift - x_shift)
    factor = sums.factor + jnp.where(is_first(row)[..., None], row[..., None, :], 0)
    target = sums.target + jnp.where(first, pivot * (triangle.y_shift - y_shift)[..., None], 0)
    return from_sums(sums._replace(factor=factor, target=target), x_shift, y_shift, triangle.low)


def as_given(triangle: Triangle) -> Sums:
    """The sums of the columns with no shifts."""
    return reshift(
        triangle, *(jnp.zeros_like(s) for s in (triangle.x_shift, triangle.y_shift))
    ).sums


def discount(triangle: Triangle, worth: Float[Array, "..."]) -> Triangle:
    """The triangle with every row counted `worth` times, for 0 ≤ worth ≤ 1."""
    design, batch = (
        jnp.broadcast_shapes(s, worth.shape) for s in (triangle.design_shape, triangle.batch_shape)
    )
    triangle = broadcast(triangle, design, batch)
    root = jnp.where(worth == 0, 0, jnp.sqrt(nonzero(worth)))
    # Near 1, take the small loss off instead, so that its rounding does not pile up.
    near = worth > 0.5
    keep, lose = jnp.where(near, 1, worth), jnp.where(near, worth - 1, 0)
    keep_root, lose_root = jnp.where(near, 1, root), lose / (1 + root)

    def scale(sums: Sums, of_roots: Array, of_squares: Array) -> Sums:
        by = of_roots[..., None, None], of_roots[..., None], *[of_squares] * 3
        return Sums(*(part * with_rank(x, part.ndim) for part, x in zip(sums, by, strict=True)))

    high, low = scale(triangle.sums, keep_root, keep), scale(triangle.low, root, worth)
    high, low = add_compensated(high, low, scale(triangle.sums, lose_root, lose))
    return from_sums(high, triangle.x_shift, triangle.y_shift, low)


class Centre(NamedTuple):
    """The projections of the other columns on column 0, whose squared norm is `weight`."""

    weight: Float[Array, "*design"]
    x: Float[Array, "*design p"]
    y: Float[Array, "*batch"]


def centre(triangle: Triangle) -> Centre:
    """Where the rows of a triangle are centred."""
    row = triangle.sums.factor[..., 0, :]
    pivot = nonzero(row[..., 0])
    return Centre(
        row[..., 0] ** 2,
        triangle.x_shift + row / pivot[..., None],
        triangle.y_shift + triangle.sums.target[..., 0] / pivot,
    )


def common_shifts(first: Centre, second: Centre) -> tuple[Array, Array]:
    """The shifts that leave the columns of two stacked sets of rows as short as can be."""
    share = second.weight / nonzero(first.weight + second.weight)
    x = first.x * (1 - share[..., None]) + second.x * share[..., None]
    means = jnp.where(is_first(x), 0, x), first.y * (1 - share) + second.y * share
    x_shift, y_shift = map(leading_half, _settle(lax.stop_gradient(means)))
    return x_shift, y_shift


def _settle(values: tuple[Array, Array]) -> tuple[Array, Array]:
    """Put zeros for what is not finite, and make sure that the values are worked out only once.

    Any shifts will do, but all their users must see the same ones. XLA copies cheap arithmetic
    into each user, where it may round differently. On a CPU, JAX 0.10 does so even across a
    barrier; it cannot across a loop, which here almost never runs.
    """

    def finite(values: tuple[Array, Array]) -> tuple[Array, Array]:
        return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), values)

    def unfinished(values: tuple[Array, Array]) -> Array:
        return ~(jnp.isfinite(values[0]).all() & jnp.isfinite(values[1]).all())

    return lax.platform_dependent(
        values,
        cpu=partial(lax.while_loop, unfinished, finite),
        default=lambda values: lax.optimization_barrier(finite(values)),
    )
