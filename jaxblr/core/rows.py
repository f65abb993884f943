"""Weighted rows, and their columns with a multiple of column 0 taken off."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxblr.core.batching import Shape, with_rank
from jaxblr.core.floats import einsum, join, matvec, nonzero, stack_rows, subtract_multiple


def shifted(
    x: Array, shift: Array, lead: Array, low: Array | None, lead_low: Array | None
) -> Array:
    """`x - shift * lead`, where each of `x` and `lead` may have a low part."""
    found = subtract_multiple(x, shift, lead)
    found = found if low is None else found + low
    return found if lead_low is None else found - shift * lead_low


class Rows(NamedTuple):
    """Rows of `[X y]`. One that is masked or has weight zero is absent, whatever it holds.

    `X_low` and `y_low` are what rounding to float32 took from wider input. They are added back
    once the columns are centred, and so small enough to hold them.
    """

    X: Float[Array, "*#batch n p"]
    y: Float[Array, "*#batch n"]
    weight: Float[Array, "*#batch n"] | None = None
    mask: Bool[Array, "*#batch n"] | None = None
    X_low: Float[Array, "*#batch n p"] | None = None
    y_low: Float[Array, "*#batch n"] | None = None

    @property
    def design_shape(self) -> Shape:
        extras = [part.shape[:-1] for part in (self.weight, self.mask) if part is not None]
        return jnp.broadcast_shapes(self.X.shape[:-2], *extras)

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(self.design_shape, self.y.shape[:-1])

    def map(self, function: Callable[[Any, int], Any]) -> "Rows":
        """Apply `function(part, axis)`, where `axis` is that of the rows, counted from the end."""
        axes = (-2, -1, -1, -1, -2, -1)
        return Rows._make(
            x if x is None else function(x, k) for x, k in zip(self, axes, strict=True)
        )

    def with_batch_rank(self, rank: int) -> "Rows":
        return self.map(lambda part, axis: with_rank(part, rank - axis))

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

    def present(self) -> Bool[Array, "*#batch n"]:
        """Which rows are neither masked nor of weight zero."""
        weights = self.weights()
        return with_rank(jnp.ones(1, bool), self.y.ndim) if weights is None else weights != 0

    def weigh(self, values: Array) -> Array:
        """Scale values of shape `(..., n)` or `(..., n, p)` by the root of their row's weight."""
        weights = self.weights()
        if weights is None:
            return values
        weights = weights[..., None] if values.ndim > weights.ndim else weights
        # Select first, so that what an absent row holds reaches no derivative.
        values = jnp.where(weights == 0, 0, values)
        return values if self.weight is None else values * jnp.sqrt(nonzero(weights))

    def shifted_X(self, x_shift: Array) -> Float[Array, "*batch n p"]:
        """The weighted `X - x_shift * X[:, 0]`."""
        lead, lead_low = jax.tree.map(lambda X: X[..., :1], (self.X, self.X_low))
        return self.weigh(shifted(self.X, x_shift[..., None, :], lead, self.X_low, lead_low))

    def _column(self, j: int) -> tuple[Array, Array | None]:
        return jax.tree.map(lambda X: X[..., j], (self.X, self.X_low))

    def shifted_y(self, y_shift: Array) -> Float[Array, "*batch n"]:
        """The weighted `y - y_shift * X[:, 0]`."""
        lead, lead_low = self._column(0)
        return self.weigh(shifted(self.y, y_shift[..., None], lead, self.y_low, lead_low))

    def shifted_columns(self, x_shift: Array) -> list[Array]:
        """The columns of `shifted_X` one by one, in which form a few of them fuse into one pass."""
        (lead, lead_low), *rest = map(self._column, range(self.X.shape[-1]))
        others = (
            shifted(x, x_shift[..., j, None], lead, low, lead_low)
            for j, (x, low) in enumerate(rest, 1)
        )
        return [self.weigh(column) for column in (lead, *others)]

    def columns(self, x_shift: Array, y_shift: Array) -> Float[Array, "*batch q n"]:
        """The shifted and weighted `[X y]`, transposed so that the work runs along the rows."""
        A, low = stack_rows(self.X.mT, self.y[..., None, :]), None
        if self.X_low is not None or self.y_low is not None:
            X = jnp.zeros_like(self.X) if self.X_low is None else self.X_low
            y = jnp.zeros_like(self.y) if self.y_low is None else self.y_low
            low = stack_rows(X.mT, y[..., None, :])
        lead, lead_low = jax.tree.map(lambda A: A[..., :1, :], (A, low))
        A = shifted(A, join(x_shift, y_shift)[..., None], lead, low, lead_low)
        return jax.tree.map(lambda part: part[..., None, :], self).weigh(A)

    def totals(self) -> tuple[Array, Array]:
        """The number of rows present, and the sum of their log weights: NaN if one is bad."""
        zero = jnp.zeros(self.design_shape, self.X.dtype)
        weights = self.weights()
        if weights is None:
            return zero + jnp.asarray(self.X.shape[-2], zero.dtype), zero
        count = zero + (weights != 0).sum(-1, dtype=jnp.int32).astype(zero.dtype)
        return count, zero if self.weight is None else zero + jnp.log(nonzero(weights)).sum(-1)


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
