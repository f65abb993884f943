"""The passes over the rows that the Gram method makes: in tiles, or as one fused kernel."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.core.batching import even_size
from jaxblr.core.floats import add_compensated, einsum, join, total
from jaxblr.core.platforms import platform
from jaxblr.core.rows import Rows, shifted
from jaxblr.linalg.kernels.products import (
    Entries,
    Tiling,
    gram_of_columns,
    gram_of_rows,
    sum_each,
    sum_products,
    upper_pairs,
)
from jaxblr.linalg.source import Source, picked
from jaxblr.linalg.triangle import Shifts

# The shifted and weighted columns of [X y]: a list if they are few.
Columns = Array | list[Array]


class Summer(Protocol):
    """Sums over the shifted and weighted rows A = `[X y]` of each of c designs."""

    def gram(self) -> tuple[Float[Array, "c q q"] | Entries, Array, Array]:
        """AᵀA, the number of rows and the sum of their log weights."""

    def cross(self, mix: Float[Array, "c q"]) -> Float[Array, "c q"]:
        """The products of the residuals `A mix` with each column of X, then with themselves."""


def segment(columns: int) -> int:
    """The most rows in one running sum, whose error grows with its length."""
    return max(512, 8 * columns)


def _listed(rows: Rows, shifts: Shifts) -> list[Array]:
    return list(jnp.broadcast_arrays(*rows.shifted_columns(shifts.x), rows.shifted_y(shifts.y)))


def columns_of(rows: Rows, shifts: Shifts) -> Columns:
    """Of tiles, which have one more batch axis than the shifts."""
    shifts = Shifts(*(shift[:, None] for shift in shifts))
    # On a CPU, one pass with a running sum for each product beats a matrix product of few columns.
    narrow = rows.X.shape[-1] <= (8 if rows.X.dtype == jnp.float64 else 6)
    return _listed(rows, shifts) if narrow else rows.columns(*shifts)


class InTiles(NamedTuple):
    """`sum_rows(function, *own)` sums `function(rows, columns, *own)` over each design's tiles.

    Tiles have two batch axes, and `own` are arrays with an entry for each design.
    """

    sum_rows: Callable

    def gram(self) -> tuple[Array, Array, Array]:
        def of_tile(rows: Rows, A: Columns) -> tuple[Array, Array, Array]:
            gram = gram_of_columns(A) if isinstance(A, list) else einsum("cmin,cmjn->cmij", A, A)
            return gram, *rows.totals()

        return jax.tree.map(lambda x: x[:, 0], self.sum_rows(of_tile))

    def cross(self, mix: Array) -> Array:
        def of_tile(_: Rows, A: Columns, mix: Array) -> Array:
            if isinstance(A, list):
                misfit = _mixed(A, mix)
                return jnp.stack(sum_each([x * misfit for x in (*A[:-1], misfit)]), -1)
            misfit = total(A * mix[:, None, :, None], -2)
            return join(total(A * misfit[..., None, :])[..., :-1], total(misfit**2))

        return self.sum_rows(of_tile, mix)[:, 0]


def _mixed(A: list[Array], mix: Array) -> Array:
    return sum((x * mix[:, j, None, None] for j, x in enumerate(A[:-1])), A[-1])


def in_tiles(source: Source, block: int, shifts: Shifts) -> InTiles:
    """Read `block` rows at a time, with their segments along the second batch axis."""
    n, p = source.rows.X.shape[-2:]
    segments = -(-even_size(n, block) // segment(p))

    def cut(part: Array) -> Array:
        return part.reshape(len(part), segments, -1, *part.shape[3:])

    def over_segments[Tree](parts: Tree) -> Tree:
        # Fused with this sum, a matrix product runs several times slower.
        parts = lax.optimization_barrier(parts) if segments > 1 else parts
        return jax.tree.map(lambda part: total(part, 1)[:, None], parts)

    def sum_rows[Tree](function: Callable[..., Tree], *own: Array) -> Tree:
        def of_block(read: Callable[..., Rows]) -> tuple[Tree, Tree]:
            rows = jax.tree.map(cut, read())
            high = over_segments(function(rows, columns_of(rows, shifts), *own))
            return high, jax.tree.map(jnp.zeros_like, high)

        return source.reduce(of_block, lambda a, b: add_compensated(*a, b[0]), block, segments)[0]

    return InTiles(sum_rows)


class Fused(NamedTuple):
    """Read the rows where they lie, and store no copy of them.

    A GPU sums a long row as a tree, so no running sum is long.
    """

    rows: Rows
    shifts: Shifts

    def gram(self) -> tuple[Array | Entries, Array, Array]:
        p = self.rows.X.shape[-1]
        totals = self.rows.totals()
        if p > platform().unrolled_columns:
            return self._tiled(), *totals
        return sum_products(self._columns(), upper_pairs(p + 1), (1,)), *totals

    def _columns(self) -> list[Float[Array, "c n"]]:
        """Taken by stride from flat rows, since XLA would transpose X to slice a short axis."""
        rows, p = self.rows, self.rows.X.shape[-1]

        def column(j: int) -> tuple[Array, Array | None]:
            flat = jax.tree.map(lambda X: X.reshape(len(X), -1), (rows.X, rows.X_low))
            return jax.tree.map(lambda X: lax.slice_in_dim(X, j, None, p, 1), flat)

        (lead, lead_low), *rest = *map(column, range(p)), (rows.y, rows.y_low)
        by = *(self.shifts.x[:, j, None] for j in range(1, p)), self.shifts.y[:, None]
        others = [shifted(x, s, lead, low, lead_low) for (x, low), s in zip(rest, by, strict=True)]
        return list(map(rows.weigh, (lead, *others)))

    def _tiled(self) -> Float[Array, "c q q"]:
        n, p = self.rows.X.shape[-2:]
        tiling, segments = Tiling.of(p), max(2, -(-n // segment(p)))
        used = n - n % (2 * segments)
        sets = max(len(part) for part in jax.tree.leaves(self))
        shape = sets, used // (2 * segments), segments, 2, tiling.width, tiling.width

        def grouped(part: Array) -> Array:
            flat = part.reshape(len(part), -1)[:, : used * (part[0].size // n)]
            return flat.reshape(len(part), *shape[1:4], *part.shape[2:])

        rows = jax.tree.map(grouped, self.rows)

        def spread(part: Array, *axis: int) -> Array:
            return lax.broadcast_in_dim(part, shape, (0, 1, 2, 3, *axis))

        def centred(values: Array, low: Array | None, shift: Array, *axis: int) -> Array:
            """Columns are spread over the threads first. Centred first, they would be stored."""
            lead, lead_low = jax.tree.map(lambda X: X[..., 0], (rows.X, rows.X_low))
            lead, weight, mask, lead_low = jax.tree.map(spread, (lead, *rows[2:4], lead_low))
            values, low = jax.tree.map(lambda part: spread(part, *axis), (values, low))
            shift = lax.broadcast_in_dim(shift, shape, (0, *axis))
            found = shifted(values, shift, lead, low, lead_low)
            return Rows(lead, found, weight, mask).weigh(found)

        def bands(axis: int) -> list[Array]:
            whole = rows.X, rows.X_low, self.shifts.x
            cuts = (partial(_band, start, tiling.width) for start in tiling.starts)
            return [centred(*jax.tree.map(cut, whole), axis) for cut in cuts]

        gram = tiling.gram(bands(4), bands(5), centred(rows.y, rows.y_low, self.shifts.y))
        if used == n:
            return gram
        rest = jax.tree.map(lambda part: picked(part, range(used, n)), self.rows).columns(
            *self.shifts
        )
        return gram + gram_of_rows(rest.mT)

    def cross(self, mix: Array) -> Array:
        *columns, y = self._columns()
        p, misfit = len(columns), sum((x * mix[:, j, None] for j, x in enumerate(columns)), y)
        # The barrier keeps XLA from seeing that these are the same columns, and storing them.
        *columns, _ = self._replace(shifts=lax.optimization_barrier(self.shifts))._columns()
        sums = sum_products([*columns, misfit], [(j, p) for j in range(p + 1)], (1,))
        return jnp.stack(list(sums.values()), -1)


def _band(start: int, width: int, part: Array) -> Array:
    return part[..., start : start + width]
