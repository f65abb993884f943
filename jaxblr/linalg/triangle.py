"""The upper triangle of `[X y]`, which is all that least squares needs to know of the rows."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxblr.core.batching import Shape, aligned, index_batch, to_rank, with_rank
from jaxblr.core.floats import (
    add_compensated,
    by_column,
    diagonal,
    safe_root,
    subtract_multiple,
    total,
)
from jaxblr.core.programs import exportable


@exportable
class Sums(NamedTuple):
    """A least-squares problem as plain arrays: the parts of a triangle that grow with the rows.

    At coefficients c, the weighted sum of squares is `|factor c - target|² + residual`.
    """

    factor: Float[Array, "*design p p"]
    target: Float[Array, "*batch p"]
    residual: Float[Array, "*batch"]
    count: Float[Array, "*design"]  # type: ignore[assignment]
    log_weight: Float[Array, "*design"]


class Shifts(NamedTuple):
    """The multiples of column 0 that are taken off each column of X, and off y."""

    x: Float[Array, "*design p"]
    y: Float[Array, "*batch"]


@exportable
class Triangle(NamedTuple):
    """The triangle of the columns `X - x_shift * X[:, 0]` and `y - y_shift * X[:, 0]`.

    With an intercept in column 0 the shifts centre the data, which is what lets float32 hold a
    calendar year. They change only row 0 of the triangle and only coefficient 0 of the fit.

    Batch axes broadcast: parts that depend on the design alone are stored once for its responses.
    """

    sums: Sums
    left_out: Sums
    """What rounding has left out of `sums`, so that a long stream does not drift."""
    x_shift: Float[Array, "*design p"]
    y_shift: Float[Array, "*batch"]
    varies: Float[Array, "*design p"]
    """1 where a column has held anything but ones, so that a 0 marks an intercept."""
    polished: Float[Array, "*design"]
    """1 from when `polish` has mended the solution until anything more is stacked on."""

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


def count(triangle: Triangle) -> Float[Array, "*design"]:
    """The number of rows."""
    return triangle.sums.count


def size(triangle: Triangle) -> int:
    """About how many numbers it holds."""
    return 2 * (triangle.sums.factor.size + triangle.sums.target.size)


def log_weight(triangle: Triangle) -> Float[Array, "*design"]:
    """Σ log wᵢ over the rows: NaN if a weight is not valid."""
    return triangle.sums.log_weight


def residual(triangle: Triangle) -> Float[Array, "*batch"]:
    """The least sum of squares."""
    return triangle.sums.residual


def pivots(triangle: Triangle) -> Float[Array, "*design p"]:
    """The diagonal of the factor, whose product is √det XᵀWX. A flat direction has a zero."""
    return diagonal(triangle.sums.factor)


def is_finite(triangle: Triangle) -> Bool[Array, "*batch"]:
    """Whether the rows held no NaN or infinity. Any that did reaches the sums of y."""
    return jnp.isfinite(triangle.sums.residual + total(triangle.sums.target))


def is_empty(triangle: Triangle) -> bool:
    """Whether triangles that are on the host say nothing at all, as a flat prior does."""
    return not any(part.any() for part in triangle.sums)


def shifts(triangle: Triangle) -> Shifts:
    return Shifts(triangle.x_shift, triangle.y_shift)


def in_columns(triangle: Triangle, by: Shifts | None = None) -> Sums:
    """The problem in the columns that are shifted `by` these, or by the triangle's own."""
    return triangle.sums if by is None else reshift(triangle, *by).sums


def as_given(triangle: Triangle) -> Sums:
    """The problem in the columns with no shifts."""
    return in_columns(triangle, Shifts(*map(jnp.zeros_like, shifts(triangle))))


def growth(old: Triangle, new: Triangle) -> Sums:
    """`new` less `old`, which stays accurate when both are far larger. Row 0 ignores the shifts."""

    def gain(*parts: Array) -> Array:
        high, old_high, low, old_low = aligned(*parts)
        return (high - old_high) + (low - old_low)

    return jax.tree.map(gain, new.sums, old.sums, new.left_out, old.left_out)


def from_sums(sums: Sums, by: Shifts | None = None) -> Triangle:
    """The triangle of a problem in columns that are shifted `by` these, or as given."""
    zeros = jnp.zeros_like(sums.factor[..., 0])
    x_shift, y_shift = (zeros, jnp.zeros_like(sums.residual)) if by is None else by
    left_out = jax.tree.map(jnp.zeros_like, sums)
    return Triangle(sums, left_out, x_shift, y_shift, zeros, zeros[..., 0])


def from_factor(
    factor: Float[Array, "*design p p"],
    target: Float[Array, "*batch p"],
    residual: Float[Array, "*batch"],
    by: Shifts | None = None,
) -> Triangle:
    """A triangle that counts no rows, as that of a prior does."""
    zero = jnp.zeros(factor.shape[:-2], factor.dtype)
    return from_sums(Sums(factor, target, residual, zero, zero), by)


def empty(columns: int, dtype: Any) -> Triangle:
    """The triangle of no rows."""
    factor, target, residual = (jnp.zeros((columns,) * rank, dtype) for rank in (2, 1, 0))
    return from_factor(factor, target, residual)


def unit_ridge(columns: int, dtype: Any) -> Triangle:
    """The triangle of a standard normal prior."""
    zeros = jnp.zeros(columns, dtype)
    return from_factor(jnp.eye(columns, dtype=dtype), zeros, zeros[0])


def recounted(triangle: Triangle, rows: Float[Array, "*design"]) -> Triangle:
    """The same with weights taken as frequencies, which add up to this many `rows`."""
    return triangle._replace(sums=triangle.sums._replace(count=rows, log_weight=0 * rows))


OPTIONAL = ("varies", "polished")


def to_arrays(triangle: Triangle) -> dict[str, Array]:
    """The arrays of the stored format, whose names never change."""
    low = {f"{name}_low": part for name, part in triangle.left_out._asdict().items()}
    rest = {name: getattr(triangle, name) for name in Triangle._fields[2:]}
    return triangle.sums._asdict() | low | rest


def from_arrays(arrays: Mapping[str, ArrayLike]) -> Triangle:
    """The triangle that `to_arrays` stored. `OPTIONAL` arrays that it lacks claim nothing."""

    def read(*names: str) -> list[Array]:
        return [jnp.asarray(arrays[name]) for name in names]

    sums, low = (Sums(*read(*(name + end for name in Sums._fields))) for end in ("", "_low"))
    x_shift, y_shift = read("x_shift", "y_shift")
    (varies,) = read("varies") if "varies" in arrays else [jnp.ones_like(x_shift)]
    (polished,) = read("polished") if "polished" in arrays else [jnp.zeros_like(sums.count)]
    return Triangle(sums, low, x_shift, y_shift, varies, polished)


def _layout(factor: Any, target: Any, residual: Any, count: Any, x_shift: Any) -> Triangle:
    sums = Sums(factor, target, residual, count, count)
    return Triangle(sums, sums, x_shift, residual, x_shift, count)


_CORE_RANK = _layout(2, 1, 0, 0, 1)
_OF_DESIGN = _layout(True, False, False, True, True)


def map_parts(function: Callable[[Array, int, bool], Array], triangle: Triangle) -> Triangle:
    """Apply `function(part, number of axes after the batch, whether it is the design's)`."""
    return jax.tree.map(function, triangle, _CORE_RANK, _OF_DESIGN)


def with_batch_rank(triangle: Triangle, rank: int, design_rank: int | None = None) -> Triangle:
    """Set the number of batch axes, by adding or dropping leading axes of length one."""

    def fit(part: Array, core: int, of_design: bool) -> Array:
        return to_rank(
            part, core + (design_rank if of_design and design_rank is not None else rank)
        )

    return map_parts(fit, triangle)


def broadcast(triangle: Triangle, design: Shape, batch: Shape) -> Triangle:
    """Broadcast the design's parts to `design` and the others to `batch`."""

    def spread(part: Array, core: int, of_design: bool) -> Array:
        shape = (design if of_design else batch) + part.shape[part.ndim - core :]
        return (
            part
            if isinstance(part, Array) and part.shape == shape
            else jnp.broadcast_to(part, shape)
        )

    return map_parts(spread, triangle)


def batch_axes(triangle: Triangle, design: Shape = (), batch: Shape = ()) -> tuple[Shape, Shape]:
    """What the design's parts broadcast to, with `design`; and all parts, with `batch` too."""
    shapes = {True: [design], False: [batch]}
    for part, core, kind in zip(
        *map(jax.tree.leaves, (triangle, _CORE_RANK, _OF_DESIGN)), strict=True
    ):
        shapes[kind].append(part.shape[: part.ndim - core])
    design = jnp.broadcast_shapes(*shapes[True])
    return design, jnp.broadcast_shapes(design, *shapes[False])


def regular(triangle: Triangle) -> Triangle:
    """One shape for the design's parts and one for the others. `vmap` may map only some of them."""
    return broadcast(triangle, *batch_axes(triangle))


def with_shapes(triangle: Triangle, design: Shape, batch: Shape) -> Triangle:
    """The shapes and types that `broadcast` would give, with no values."""

    def shape(part: Array, core: int, of_design: bool) -> Any:
        lead = design if of_design else batch
        return jax.ShapeDtypeStruct(lead + part.shape[part.ndim - core :], part.dtype)

    return map_parts(shape, triangle)


def astype(triangle: Triangle, dtype: Any) -> Triangle:
    """The same triangle in another precision."""
    if triangle.dtype == dtype:
        return triangle
    # The shifts must be exact in the narrower of the two types.
    exact = (jax.lax.reduce_precision(shift, 8, 23) for shift in shifts(triangle))
    moved = reshift(triangle, *exact)
    whole = jax.tree.map(jnp.add, moved.sums, moved.left_out)
    rounded = jax.tree.map(lambda x: x.astype(dtype), moved._replace(sums=whole))
    left_out = jax.tree.map(
        lambda a, b, c: (a - c.astype(a.dtype)).astype(dtype) + b.astype(dtype),
        moved.sums,
        moved.left_out,
        rounded.sums,
    )
    return rounded._replace(left_out=left_out)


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


def shifted_row(triangle: Triangle, x_shift: Array, y_shift: Array) -> tuple[Array, Array]:
    """Row 0 of the factor, and entry 0 of the target, under other shifts."""
    row = triangle.sums.factor[..., 0, :]
    moved = jnp.multiply(*aligned(row[..., 0], triangle.y_shift - y_shift))
    parts = row, triangle.x_shift, x_shift
    row = by_column(
        lambda _, x, old, new, pivot: x + pivot * (old - new), *parts, pivot=row[..., 0]
    )
    return row, triangle.sums.target[..., 0] + moved


def reshift(triangle: Triangle, x_shift: Array, y_shift: Array) -> Triangle:
    """The same rows under other shifts."""
    sums, (row, first) = triangle.sums, shifted_row(triangle, x_shift, y_shift)
    factor = jnp.where(is_first(row)[..., None], row[..., None, :], sums.factor)
    target = by_column(lambda at, x, own: jnp.where(at, own, x), sums.target, own=first)
    sums = sums._replace(factor=factor, target=target)
    return triangle._replace(sums=sums, x_shift=x_shift, y_shift=y_shift)


def discount(triangle: Triangle, worth: Float[Array, "..."]) -> Triangle:
    """The triangle with every row counted `worth` times, for 0 ≤ worth ≤ 1."""
    design, batch = (
        jnp.broadcast_shapes(s, worth.shape) for s in (triangle.design_shape, triangle.batch_shape)
    )
    triangle = broadcast(triangle, design, batch)
    root = safe_root(worth)
    # Near 1, take the small loss off instead, so that its rounding does not pile up.
    near = worth > 0.5
    keep, lose = jnp.where(near, 1, worth), jnp.where(near, worth - 1, 0)
    keep_root, lose_root = jnp.where(near, 1, root), lose / (1 + root)

    def scale(sums: Sums, of_roots: Array, of_squares: Array) -> Sums:
        by = of_roots[..., None, None], of_roots[..., None], *[of_squares] * 3
        return Sums(*(part * with_rank(x, part.ndim) for part, x in zip(sums, by, strict=True)))

    high, low = scale(triangle.sums, keep_root, keep), scale(triangle.left_out, root, worth)
    high, low = add_compensated(high, low, scale(triangle.sums, lose_root, lose))
    return triangle._replace(sums=high, left_out=low)
