"""Sums over rows of the products of columns, which make up a Gram matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxblr.core.floats import FEW, einsum, total

Pairs = Sequence[tuple[int, int]]
# The entries of small matrices one by one, each as a vector over the data sets.
Entries = dict[tuple[int, int], Array]


def upper_pairs(size: int) -> list[tuple[int, int]]:
    return [(i, j) for i in range(size) for j in range(i, size)]


def sum_each(terms: list[Array]) -> list[Array]:
    """Sum several arrays over their last axis in one pass."""
    zeros = [np.zeros((), terms[0].dtype)] * len(terms)
    return lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), (terms[0].ndim - 1,))


def gram_of_rows(rows: Float[Array, "c k q"]) -> Float[Array, "c q q"]:
    if rows.shape[1] <= FEW:
        return total(rows[..., None] * rows[:, :, None], 1)
    return einsum("cki,ckj->cij", rows, rows)


def gram_of_columns(columns: list[Float[Array, "c m n"]]) -> Float[Array, "c m q q"]:
    """For a few columns on a CPU, where running sums in one pass beat a matrix product."""
    pairs = upper_pairs(len(columns))
    sums = jnp.stack(sum_each([columns[i] * columns[j] for i, j in pairs]))
    return sums[_symmetric_places(len(columns))].transpose(2, 3, 0, 1)


def _symmetric_places(size: int) -> np.ndarray:
    """For each entry of a symmetric matrix, its place among the `upper_pairs`."""
    upper, places = np.triu_indices(size), np.zeros((size, size), np.int32)
    places[upper] = places[upper[::-1]] = np.arange(len(upper[0]))
    return places


def sum_products(columns: list[Array], pairs: Pairs, axes: tuple[int, ...]) -> Entries:
    """Σ columns[i] * columns[j] over `axes` for each pair, as one kernel on a GPU.

    XLA stores a centred column if several products read it. So the products are taken inside the
    reduction, and each column is read once. A partial result is a row `a` that is not multiplied
    out yet and sums `S`, and stands for `S + a aᵀ`. Any order of reduction keeps that meaning.
    """
    k = len(columns)

    def multiply_out(sums: Sequence[Array], row: Sequence[Array]) -> list[Array]:
        return [part + row[i] * row[j] for part, (i, j) in zip(sums, pairs, strict=True)]

    def combine(first: list[Array], second: list[Array]) -> list[Array]:
        return [*first[:k], *multiply_out(list(map(lax.add, first[k:], second[k:])), second)]

    columns = list(jnp.broadcast_arrays(*columns))
    operands = columns + [jnp.zeros_like(columns[0])] * len(pairs)
    found = lax.reduce(operands, [np.zeros((), columns[0].dtype)] * len(operands), combine, axes)
    return dict(zip(pairs, multiply_out(found[k:], found), strict=True))


class Tiling(NamedTuple):
    """How GPU threads share the Gram matrix of `[X y]` when one thread's registers cannot hold it.

    X is cut into `bands` of `width` columns. Thread (a, b) takes column a of each band, column b of
    each band, and y, and sums their products. The last band steps back to fit.
    """

    columns: int
    width: int
    bands: int

    @classmethod
    def of(cls, columns: int) -> "Tiling":
        width = max(2, -(-columns // 8))
        return cls(columns, width, -(-columns // width))

    @property
    def starts(self) -> list[int]:
        return [min(k * self.width, self.columns - self.width) for k in range(self.bands)]

    def gram(self, left: list[Array], right: list[Array], y: Array) -> Float[Array, "c q q"]:
        """From each band as `(c, rows, segments, 2, a, b)`, with its columns on axis a or on b.

        Rows lie on two axes that are apart. XLA then gives each thread a plain loop over them.
        """
        k, p = self.bands, self.columns
        pairs = [(i, k + j) for i, j in upper_pairs(k)] + [(i, 2 * k) for i in (*range(k), 2 * k)]
        sums = sum_products([*left, *right, y], pairs, (1, 3))
        flat = jnp.stack(list(sums.values()), 2).sum(1).reshape(len(y), -1)
        column = [start + np.arange(self.width) for start in self.starts]
        column = [*column, *column, np.full(self.width, p)]
        places, numbers = np.zeros((p + 1, p + 1), np.int32), np.arange(flat.shape[1])
        for (i, j), own in zip(pairs, numbers.reshape(-1, self.width, self.width), strict=True):
            places[np.ix_(column[i], column[j])] = own
            places[np.ix_(column[j], column[i])] = own.T
        return flat.at[:, places].get(mode="promise_in_bounds")
