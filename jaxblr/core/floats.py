"""Floating-point building blocks: pinned products, and sums and shifts that keep their digits."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxblr.core.batching import at_most, is_symbolic, with_rank
from jaxblr.core.platforms import platform

# Without this, a float32 product is TF32 on a GPU and bfloat16 on a TPU.
einsum = partial(jnp.einsum, precision="highest")
FEW = 8


def _reduce(pairwise: Callable, whole: Callable, x: Array, axis: int = -1) -> Array:
    # On a CPU a reduction is a call of its own, which a few fused terms beat tenfold.
    if x.shape[axis] == 0 or not at_most(x.shape[axis], max(FEW, platform().unrolled_columns)):
        return whole(x, axis)
    return reduce(pairwise, (lax.index_in_dim(x, k, axis, False) for k in range(x.shape[axis])))


total = jax.jit(partial(_reduce, lax.add, jnp.sum), static_argnums=1)
largest = jax.jit(partial(_reduce, lax.max, jnp.max), static_argnums=1)


def vector_of(entries: Iterable[Array]) -> Array:
    """Stack on a last axis, in the form whose slices XLA traces back to the entries."""
    return jnp.concatenate([x[..., None] for x in jnp.broadcast_arrays(*entries)], -1)


def by_column[Tree](
    function: Callable[..., Tree], *vectors: Float[Array, "... p"], **scalars: Float[Array, "..."]
) -> Tree:
    """`function(is column 0, *vectors, **scalars)`, which treats each column by itself.

    For a few columns on a GPU it is called once for each. A chain of such calls and of `total` and
    `largest` then becomes one kernel, where whole vectors would each be written to memory.
    """
    p, rank = vectors[0].shape[-1], max(vector.ndim for vector in vectors)
    if not at_most(p, platform().unrolled_columns):
        spread = {name: x[..., None] for name, x in scalars.items()}
        return function(with_rank(jnp.arange(p) == 0, rank), *vectors, **spread)
    found = (function(j == 0, *(x[..., j] for x in vectors), **scalars) for j in range(p))
    return jax.tree.map(lambda *parts: vector_of(parts), *found)


def first_row(matrix: Float[Array, "... p q"]) -> Float[Array, "... q"]:
    """Row 0, in the form that `by_column` takes apart at no cost."""
    if not at_most(matrix.shape[-1], platform().unrolled_columns):
        return matrix[..., 0, :]
    return vector_of(matrix[..., 0, j] for j in range(matrix.shape[-1]))


def matvec(matrix: Float[Array, "... m k"], vector: Float[Array, "... k"]) -> Float[Array, "... m"]:
    """Multiply, broadcasting over leading axes without copying a shared matrix."""
    m, k = matrix.shape[-2:]
    if (
        is_symbolic(matrix.size, vector.size)
        or matrix.size // max(m * k, 1) * k < vector.size
        or (m > FEW and FEW < k <= 40)
    ):
        return einsum("...mk,...k->...m", matrix, vector)
    # On a CPU, short rows and long ones run faster as one fused sum than as a batched dot.
    return total(matrix * vector[..., None, :])


def diagonal(matrix: Float[Array, "... p p"]) -> Float[Array, "... p"]:
    """The diagonal as a strided slice, which fuses where a gather does not."""
    p = matrix.shape[-1]
    return matrix.reshape(*matrix.shape[:-2], p * p)[..., :: p + 1]


def add_compensated[Tree](high: Tree, low: Tree, increment: Tree) -> tuple[Tree, Tree]:
    """Add to the unevaluated sums `high + low`, keeping in `low` what `high` cannot hold."""

    def left_out(total: Array, a: Array, b: Array) -> Array:
        taken = total - a
        return (a - (total - taken)) + (b - taken)

    increment = jax.tree.map(jnp.add, increment, low)
    total = jax.tree.map(jnp.add, high, increment)
    return total, jax.tree.map(left_out, total, high, increment)


def add_two_floats(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array]:
    """Add numbers that are each the unevaluated sum of a high and a low part."""
    high, low = add_compensated(a[0], jnp.zeros_like(a[1]), b[0])
    return high, low + (a[1] + b[1])


def exact_sum_of_products(a: Array, b: Array) -> tuple[Array, Array]:
    """Σ a * b over the last axis but one, as a high and a low part, with half again the digits."""
    a_high, b_high = leading_half(a), leading_half(b)
    terms = a_high * b_high, a_high * (b - b_high) + (a - a_high) * b
    return lax.reduce(terms, (np.zeros((), a.dtype),) * 2, add_two_floats, (terms[0].ndim - 2,))


def leading_half(x: Array) -> Array:
    """`x` with the lower half of its significand cleared. The product of two such is exact."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type(bits & -(1 << (info.nmant + 2) // 2), x.dtype)


def subtract_multiple(x: Array, multiple: Array, of: Array) -> Array:
    """`x - multiple * of`, rounded relative to the result, by Dekker's splitting of the product."""
    info, high = jnp.finfo(multiple.dtype), leading_half(of)
    # A GPU stores the result of a bit operation on the multiples, and fuses this one.
    big = lax.reduce_precision(lax.stop_gradient(multiple), info.nexp, (info.nmant - 1) // 2)
    return ((x - big * high) - (multiple - big) * of) - big * (of - high)


def finite(x: Array, otherwise: float = 0) -> Array:
    """`x` with a harmless number in place of NaN and infinity."""
    return jnp.where(jnp.isfinite(x), x, otherwise)


@jax.custom_jvp
def under_derivative[Tree](plain: Tree, harmless: Tree) -> Tree:
    """`plain`, but `harmless` where a derivative is taken. Both must give the same final results.

    Zero times NaN is NaN, so a data set that is masked out at the end would still spoil the
    gradient of whatever it shares with others. Without a derivative, `harmless` is never computed.
    """
    return plain


under_derivative.defjvp(lambda primals, tangents: (primals[1], tangents[1]))


def nonzero(x: Array) -> Array:
    """`x` with ones for zeros: a divisor for a numerator that vanishes with it."""
    return jnp.where(x == 0, 1, x)


def safe_root(x: Array) -> Array:
    """The square root, with a derivative of 0 at 0 instead of infinity."""
    return jnp.where(x == 0, 0, jnp.sqrt(nonzero(x)))


def stack_rows(top: Array, bottom: Array) -> Array:
    """Put one matrix above another, broadcasting the leading axes."""
    shape = jnp.broadcast_shapes(top.shape[:-2], bottom.shape[:-2])
    return jnp.concatenate([jnp.broadcast_to(x, shape + x.shape[-2:]) for x in (top, bottom)], -2)


def join(matrix: Float[Array, "... p"], column: Float[Array, "..."]) -> Float[Array, "... q"]:
    """Append a last column, broadcasting the leading axes."""
    return stack_rows(matrix[..., None], column[..., None, None])[..., 0]
