"""Weighted rows, and the tiles in which a large batch of them is read."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxblr.numerics.batching import Selection, Shape, Tree, Window, even_size, take, with_rank
from jaxblr.numerics.floats import (
    einsum,
    join,
    matvec,
    nonzero,
    stack_rows,
    subtract_multiple,
    total,
)
from jaxblr.numerics.triangle import Centre, shift_rows


class Rows(NamedTuple):
    """Rows of `[X y]`. One that is masked or has weight zero is absent, whatever it holds."""

    X: Float[Array, "*#batch n p"]
    y: Float[Array, "*#batch n"]
    weight: Float[Array, "*#batch n"] | None = None
    mask: Bool[Array, "*#batch n"] | None = None

    @property
    def design_shape(self) -> Shape:
        extras = [part.shape[:-1] for part in (self.weight, self.mask) if part is not None]
        return jnp.broadcast_shapes(self.X.shape[:-2], *extras)

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(self.design_shape, self.y.shape[:-1])

    def with_batch_rank(self, rank: int) -> "Rows":
        rest = jax.tree.map(lambda part: with_rank(part, rank + 1), self[1:])
        return Rows(with_rank(self.X, rank + 2), *rest)

    def only(self, kept: Bool[Array, " n"]) -> "Rows":
        """Mask all but the rows that are `kept`."""
        kept = with_rank(kept, self.X.ndim - 1)
        return self._replace(mask=kept if self.mask is None else self.mask & kept)

    def within(self, count: Int[Array, " c"]) -> "Rows":
        """Mask all but the first `count` rows of each of c data sets."""
        inside = jnp.arange(self.X.shape[-2], dtype=count.dtype)[None] < count[:, None]
        return self._replace(mask=inside if self.mask is None else inside & self.mask)

    def weights(self) -> Array | None:
        """The weight of each row, zero where it is masked; None if all are one."""
        if self.mask is None:
            return self.weight
        one = jnp.ones((), self.X.dtype)
        return jnp.where(self.mask, one if self.weight is None else self.weight, 0)

    def weigh(self, values: Array) -> Array:
        """Scale values of shape `(..., n)` or `(..., n, p)` by the root of their row's weight."""
        weights = self.weights()
        if weights is None:
            return values
        weights = weights[..., None] if values.ndim > weights.ndim else weights
        # Select first, so that what an absent row holds reaches no derivative.
        values = jnp.where(weights == 0, 0, values)
        return values if self.weight is None else values * jnp.sqrt(nonzero(weights))

    def shifted_X(self, x_shift: Array) -> Array:
        return self.weigh(shift_rows(self.X, x_shift))

    def shifted_columns(self, x_shift: Array) -> list[Array]:
        """The columns of `shifted_X` one by one, in which form a few of them fuse into one pass."""
        lead, *rest = (self.X[..., j] for j in range(self.X.shape[-1]))
        shifted = (subtract_multiple(x, x_shift[..., j, None], lead) for j, x in enumerate(rest, 1))
        return [self.weigh(column) for column in (lead, *shifted)]

    def shifted_y(self, y_shift: Array) -> Array:
        return self.weigh(subtract_multiple(self.y, y_shift[..., None], self.X[..., 0]))

    def columns(self, x_shift: Array, y_shift: Array) -> Float[Array, "*batch q n"]:
        """The shifted and weighted `[X y]`, transposed so that the work runs along the rows."""
        A = stack_rows(self.X.mT, self.y[..., None, :])
        A = subtract_multiple(A, join(x_shift, y_shift)[..., None], A[..., :1, :])
        return jax.tree.map(lambda part: part[..., None, :], self).weigh(A)

    def totals(self) -> tuple[Array, Array]:
        """The number of rows present, and the sum of their log weights: NaN if one is bad."""
        zero = jnp.zeros(self.design_shape, self.X.dtype)
        weights = self.weights()
        if weights is None:
            return zero + self.X.shape[-2], zero
        count = zero + (weights != 0).sum(-1, dtype=jnp.int32).astype(zero.dtype)
        return count, zero if self.weight is None else zero + jnp.log(nonzero(weights)).sum(-1)

    def centre(self) -> Centre:
        """Where the rows are centred."""
        X = self.weigh(self.X)
        lead = X[..., 0]
        weight = total(lead * lead)
        lead = lax.optimization_barrier(lead / nonzero(weight)[..., None])
        return Centre(weight, total(X * lead[..., None], -2), total(self.weigh(self.y) * lead))


@jax.custom_jvp
def residuals(rows: Rows, beta: Float[Array, "... p"]) -> Float[Array, "... n"]:
    """The weighted y - Xβ. Only its derivative needs absent rows cleared out of X."""
    return rows.weigh(rows.y - matvec(rows.X, beta))


@residuals.defjvp
def _residuals_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    def cleared(rows: Rows, beta: Array) -> Array:
        # Under `vmap` over chains, this and its transpose stay matrix products.
        return rows.weigh(rows.y) - einsum("...np,...p->...n", rows.weigh(rows.X), beta)

    return jax.jvp(cleared, primals, tangents)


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

    def read(self, window: Window | None = None, responses: Window | None = None) -> Rows:
        """A tile, with batch axes for designs and responses."""
        return jax.tree.map(
            lambda part: take(part, self.shape, self.sets, responses, window), self.rows
        )

    def whole(self, multiple: int, responses: Window | None = None) -> Rows:
        """Every row, then as many absent ones as make the length a multiple of `multiple`."""
        rows, extra = self.read(None, responses), -self.length % multiple

        def pad(part: Array) -> Array:
            return jnp.pad(part, [(0, extra * (axis == 2)) for axis in range(part.ndim)])

        return jax.tree.map(pad, rows.only(jnp.ones(self.length, bool))) if extra else rows

    def reduce(
        self,
        function: Callable[[Callable[..., Rows]], Tree],
        combine: Callable[[Tree, Tree], Tree],
        limit: int,
        multiple: int = 1,
        initial: Tree | None = None,
    ) -> Tree:
        """Combine `function(read)` over blocks of about `limit` rows that hold each row once.

        `read(responses=None)` gives the block, whose length is a multiple of `multiple`. If there
        are several blocks, they are combined into `initial`, or else into zeros.
        """
        n = self.length
        size = even_size(n, limit)
        size += -size % multiple
        if size >= n:
            return function(partial(self.whole, multiple))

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
