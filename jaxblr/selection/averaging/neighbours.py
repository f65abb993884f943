"""The fit of one subset of columns, kept in a form that weighs its neighbours and moves to one.

This is the sweep operator with square roots. A column that is out is held as its residual from
the model, and one that is in as its dual, the vector whose product with y is its coefficient.
Sums of squares come from those vectors, and are never downdated.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Bool, Float, Int

from jaxblr.core.floats import einsum, nonzero
from jaxblr.selection.averaging.subsets import Centred, Layout, is_deficient
from jaxblr.selection.averaging.weights import Scorer, Shrinkage

# Rounding builds up between fresh fits, so a pivot under this many ε of its column counts as zero.
_NOISE = 400


def _products(vector: Float[Array, " q"], vectors: Float[Array, "q c"]) -> Float[Array, " c"]:
    # On a CPU, a sum is several times slower if XLA fuses it with what comes before or after.
    return barrier(einsum("q,qc->c", barrier(vector), vectors))


class Fit(NamedTuple):
    """Positions are the p columns, then y, which is always out, and the origin, always in."""

    model: Bool[Array, " groups"]
    vectors: Float[Array, "q p+2"]
    cross: Float[Array, "p+2 p+2"]
    """Between a position that is in and one that is out, the coefficient of the first."""


class Walk(NamedTuple):
    """What is fixed while a chain moves over the models of one data set."""

    data: Centred
    scorer: Scorer
    layout: Layout

    def _inside(self, model: Array) -> Bool[Array, " p+2"]:
        return jnp.append(self.layout.per_column(model), jnp.array([False, True]))

    def _is_zero(self, square: Array, column: Array | np.ndarray) -> Array:
        """Whether a residual with this square leaves nothing of a column."""
        centred = (self.data.root**2).sum(0)[column]
        floor = (_NOISE * jnp.finfo(square.dtype).eps) ** 2 * centred
        return is_deficient(2 / square) | (square <= floor)

    def _sweep(self, fit: Fit, inside: Array, j: Array, on: Array) -> Fit:
        """Move column j in or out, if `on`."""
        vectors, cross = fit.vectors, fit.cross
        v, leaving, here = vectors[:, j], inside[j], jnp.arange(len(inside), dtype=j.dtype) == j
        inverse = jnp.where(on, 1 / nonzero((v**2).sum()), 0)
        products = _products(v, vectors)
        row = jnp.where(inside == leaving, jnp.where(leaving, -products, products), cross[j])
        sign = jnp.where(leaving, -inverse, inverse)
        here &= on
        # Column j is replaced, not corrected: the difference would cancel.
        step = jnp.where(here, -inverse, row * sign)
        row = jnp.where(here, jnp.where(leaving, 1, -jnp.ones_like(sign)), row)
        kept, v, step, row, scaled = barrier(((~here).astype(v.dtype), v, step, row, row * sign))
        vectors = vectors * kept[None] - v[:, None] * step[None]
        cross = cross * kept[None] * kept[:, None] - row[:, None] * scaled[None]
        return Fit(fit.model, vectors, cross)

    def flip(self, fit: Fit, group: Int[Array, ""]) -> Fit:
        """Move a group in or out. The number after the last group leaves the fit as it is."""
        sizes, inside = self.layout.sizes, self._inside(fit.model)
        members = np.full((len(sizes) + 1, sizes.max()), -1, np.int32)
        for row, columns in zip(members, self.layout.groups, strict=False):
            row[: len(columns)] = columns

        def one(carry: tuple[Fit, Array], j: Array) -> tuple[tuple[Fit, Array], None]:
            fit, inside = carry
            moved = inside ^ (jnp.arange(len(inside), dtype=j.dtype) == j)
            return (self._sweep(fit, inside, jnp.maximum(j, 0), j >= 0), moved), None

        (fit, _), _ = lax.scan(one, (fit, inside), jnp.asarray(members)[group])
        return fit._replace(model=fit.model ^ (jnp.arange(len(sizes), dtype=group.dtype) == group))

    def _grow(self, wanted: Bool[Array, " p"]) -> tuple[Fit, Array]:
        """Add columns to the empty model but for those that leave nothing. Gives the pivots."""
        root, p = self.data.root, len(wanted)
        origin = -jnp.pad(self.data.origin, (0, 2))
        last = jnp.arange(p + 2) == p + 1
        cross = jnp.where(last[None], origin[:, None], jnp.where(last[:, None], origin[None], 0))
        first = np.isin(np.arange(p), self.layout.always)
        order = jnp.argsort(jnp.where(first, 0, 2 - wanted.astype(jnp.int32))).astype(jnp.int32)

        def add(k: Array, carry: tuple[Fit, Array, Array]) -> tuple[Fit, Array, Array]:
            fit, inside, pivots = carry
            j = order[k]
            square = (fit.vectors[:, j] ** 2).sum()
            on = ~self._is_zero(square, j)
            return self._sweep(fit, inside, j, on), inside.at[j].set(on), pivots.at[j].set(square)

        empty = Fit(wanted, jnp.pad(root, ((0, 0), (0, 1))), cross)
        start = empty, last, jnp.ones(p, root.dtype)
        fit, inside, pivots = lax.fori_loop(jnp.int32(0), wanted.sum(dtype=jnp.int32), add, start)
        return fit._replace(model=inside[:p]), pivots

    def build(self, model: Bool[Array, " groups"]) -> Fit:
        """The fit of a model, less any group that would make it rank-deficient."""
        owner, groups = self.layout.owner, len(model)

        def attempt(carry: tuple[Fit, Array]) -> tuple[Fit, Array]:
            model = carry[0].model
            fit = self._grow(self.layout.per_column(model))[0]
            whole = jnp.ones(groups + 1, bool).at[owner].min(fit.model)[:-1]
            whole &= ~self.layout.lacks_need(whole)
            return fit._replace(model=whole), (self.layout.per_column(whole) < fit.model).any()

        q, size = len(self.data.root), len(owner) + 2
        blank = (jnp.zeros((rows, size), self.data.root.dtype) for rows in (q, size))
        return lax.while_loop(lambda c: c[1], attempt, (Fit(model, *blank), jnp.array(True)))[0]

    def faults(self) -> tuple[Array, Array]:
        """Whether no model has full rank, and whether a sound one may be taken for deficient."""
        p = len(self.layout.owner)
        fit, pivots = self._grow(jnp.ones(p, bool))
        lost = ~fit.model & ~is_deficient(64 / pivots)
        always = fit.model[np.array(self.layout.always, np.int32)]
        return ~always.all(), lost.any() & (self.data.count > p + 1)

    def coefficients(self, fit: Fit) -> tuple[Array, Array]:
        """Least squares and the diagonal of (XᵀX)⁻¹: for each slope, and then at the origin."""
        p, inside = len(self.layout.owner), self._inside(fit.model)
        parts = (jnp.where(inside, x, 0) for x in (fit.cross[p], (fit.vectors**2).sum(0)))
        fitted, variance = (jnp.append(x[:p], x[p + 1]) for x in parts)
        return fitted, variance

    def weigh(self, fit: Fit) -> tuple[Array, Shrinkage, Float[Array, " groups"]]:
        """The model's log weight and shrinkage, and its log weight with each group flipped."""
        layout, p, sizes = self.layout, len(self.layout.owner), self.layout.sizes
        residual, fitted = fit.vectors[:, p], fit.cross[p]
        excess, places, results = (residual**2).sum(), [], []
        for size in np.unique(sizes):
            (which,) = np.nonzero(sizes == size)
            members = np.array([layout.groups[k] for k in which], np.int32).T
            places.append(which)
            results.append(self._flipped(fit.vectors, residual, fitted, members))
        order = np.argsort(np.concatenate(places))
        dropped, added, zero = (jnp.concatenate(x)[order] for x in zip(*results, strict=True))
        change = jnp.append(jnp.where(fit.model, -1, jnp.ones_like(sizes)), jnp.int32(0))
        columns = len(layout.always) + jnp.where(fit.model, sizes, 0).sum(dtype=jnp.int32)
        log_weights, shrinkage = self.scorer(
            jnp.append(jnp.where(fit.model, excess + dropped, added), excess),
            columns + change * np.append(sizes, np.int32(0)),
            fit.model.sum(dtype=jnp.int32) + change,
        )
        own = Shrinkage(*(part.ravel()[-1] for part in shrinkage))
        barred = jnp.where(
            fit.model, layout.is_needed(fit.model), zero | layout.lacks_need(fit.model)
        )
        return log_weights[-1], own, jnp.where(barred, -jnp.inf, log_weights[:-1])

    def _flipped(
        self, vectors: Array, residual: Array, fitted: Array, members: np.ndarray
    ) -> tuple[Array, Array, Array]:
        """For groups of one size: the squares that dropping adds, those that adding leaves, and
        whether adding makes the model deficient."""

        def one(carry: tuple, at: tuple) -> tuple[tuple, tuple]:
            block, fitted, left = carry
            v, own = block[:, at[0]], fitted[at[0]]
            square = (v**2).sum(0)
            inverse = 1 / nonzero(square)
            along = (block * v[:, None]).sum(0) * inverse[None]
            left = left - v * ((v * left).sum(0) * inverse)[None]
            carry = block - v[:, None] * along[None], fitted - own[None] * along, left
            return carry, (own**2 * inverse, self._is_zero(square, at[1]))

        size = len(members)
        if size == 1:
            # Working on every position costs less than picking some out first.
            square = (vectors**2).sum(0)
            inverse = 1 / nonzero(square)
            along = barrier(_products(residual, vectors) * inverse)
            left = barrier(barrier((residual[:, None] - vectors * along[None]) ** 2).sum(0))
            dropped, left, square = (x[members[0]] for x in (fitted**2 * inverse, left, square))
            return dropped, left, self._is_zero(square, members[0])
        block = vectors[:, members]
        start: tuple = (
            block,
            fitted[members],
            jnp.broadcast_to(residual[:, None], block[:, 0].shape),
        )
        (*_, left), (dropped, zero) = lax.scan(one, start, (jnp.arange(size), members))
        return dropped.sum(0), (left**2).sum(0), zero.any(0)
