"""The tiles in which a large batch of rows is read."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array

from jaxblr.core.batching import Selection, Shape, Window, even_size, take
from jaxblr.core.floats import vector_of
from jaxblr.core.platforms import platform
from jaxblr.core.rows import Rows


def row_major(tile: Array) -> Array:
    """On a GPU, keep a kernel's wish for another layout from transposing the whole input."""
    if not platform().pins_layouts:
        return tile
    return with_layout_constraint(tile, Layout(tuple(range(tile.ndim))))


def picked(part: Array, rows: range) -> Array:
    """Some rows of a part that has one batch axis."""
    if part.ndim < 3 or part.shape[2] > platform().unrolled_columns:
        some = lax.slice_in_dim(part, rows.start, rows.stop, rows.step, 1)
        return row_major(some) if part.ndim == 3 else some
    p, flat = part.shape[2], part.reshape(len(part), -1)
    starts = range(rows.start * p, rows.start * p + p)
    return vector_of(lax.slice_in_dim(flat, k, rows.stop * p, rows.step * p, 1) for k in starts)


class Source(NamedTuple):
    """Some designs of a batch, read on demand so that no copy of them is ever whole.

    The batch axes of `rows` are `shape`, which numbers the designs, then one for their responses.
    """

    rows: Rows
    shape: Shape
    sets: Selection

    @property
    def length(self) -> int:
        return self.rows.X.shape[-2]

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.sets.size

    def read_all(self, responses: Window | None = None) -> Rows:
        return self.read(None, responses)

    def read(self, window: Window | None = None, responses: Window | None = None) -> Rows:
        """A tile, with batch axes for designs and responses."""
        tile = jax.tree.map(lambda x: take(x, self.shape, self.sets, responses, window), self.rows)
        return tile.map(
            lambda x, axis: row_major(x) if axis == -2 and x.size < self.rows.X.size else x
        )

    def whole(self, multiple: int, responses: Window | None = None) -> Rows:
        """Every row, then as many absent ones as make the length a multiple of `multiple`."""
        rows, extra = self.read(None, responses), -self.length % multiple

        def pad(part: Array) -> Array:
            return jnp.pad(part, [(0, extra * (axis == 2)) for axis in range(part.ndim)])

        return jax.tree.map(pad, rows.only(jnp.ones(self.length, bool))) if extra else rows

    def reduce[Tree](
        self,
        function: Callable[[Callable[..., Rows]], Tree],
        combine: Callable[[Tree, Tree], Tree],
        limit: int,
        multiple: int = 1,
        initial: Tree | None = None,
    ) -> Tree:
        """Combine `function(read)` over blocks of about `limit` rows that hold each row once.

        `read(responses=None)` gives the block, whose length is a multiple of `multiple`. The blocks
        are combined into `initial`, if there is one.
        """
        n = self.length
        size = even_size(n, limit)
        size += -size % multiple
        if size >= n:
            whole = function(partial(self.whole, multiple))
            return whole if initial is None else combine(initial, whole)

        @jax.jit
        def block(start: Array) -> Tree:
            # The last block steps back to fit, and masks the rows that it meets again.
            window = Window(jnp.minimum(start, n - size), size)

            def read(responses: Window | None = None) -> Rows:
                rows = self.read(window, responses)
                return rows.only(window.indices >= start) if n % size else rows

            return function(read)

        zeros = jax.tree.map(jnp.zeros_like, block.eval_shape(jnp.int32(0)))
        first = zeros if initial is None else jax.tree.map(jnp.add, zeros, initial)
        starts = jnp.arange(0, n, size, dtype=jnp.int32)
        return lax.scan(lambda whole, at: (combine(whole, block(at)), None), first, starts)[0]
