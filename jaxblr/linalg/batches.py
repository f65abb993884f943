"""Stack a batch of rows under triangles: a first attempt at all, then remedies for a few.

The first attempt is the quickest method that usually works. It notes what each design still needs,
so that the ordinary path looks for hard data sets once, and so that from Python a remedy is compiled
only when some data set calls for it.
"""

import math
from collections.abc import Callable
from enum import IntFlag
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxblr.core.batching import (
    Selection,
    Shape,
    Window,
    even_size,
    map_windows,
    redo_where,
    revise_where,
    select,
    take,
)
from jaxblr.core.platforms import platform
from jaxblr.core.rows import Rows
from jaxblr.linalg.centring import guess_centre, pilot_size
from jaxblr.linalg.gram import fold_gram, refine
from jaxblr.linalg.merging import merge_triangles
from jaxblr.linalg.orthogonal import fold_qr, qr_block
from jaxblr.linalg.solve import Solution, solve_whole
from jaxblr.linalg.source import Source
from jaxblr.linalg.summing import Fused, Summer, in_tiles, segment
from jaxblr.linalg.triangle import Shifts, Triangle, broadcast, regular

# Up to this many numbers, QR alone is the quickest method to run, and by far to compile.
SMALL = 2**14
# A triangle with this many times the new rows is mid-stream, and takes them without rounding.
_STREAM = 16


class Remedy(IntFlag):
    """What a design needs after the first attempt, in the order in which it is done."""

    REFINE = 1
    """A second pass, over the residuals of a close fit."""
    QR = 2
    """Another factorisation, of columns that are too collinear for a Gram matrix."""
    MERGE = 4
    """The rows were factored alone, and are yet to join a much longer stream."""


class Attempt(NamedTuple):
    triangle: Triangle
    solution: Solution
    needs: Int[Array, "*design"]
    """The sum of each design's `Remedy` codes."""


def _needs(remedy: Remedy, where: Array) -> Array:
    return jnp.where(where, jnp.int8(remedy), jnp.int8(0))


def is_small(base: Triangle, rows: Rows) -> bool:
    (n, p), base = rows.X.shape[-2:], regular(base)
    designs = jnp.broadcast_shapes(base.design_shape, rows.design_shape)
    batch = jnp.broadcast_shapes(base.batch_shape, rows.batch_shape)
    # Each call of LAPACK costs about as much as 64 rows.
    return math.prod(designs) * (n + 64) * p + math.prod(batch) * n <= SMALL


class Batch:
    """The work of one call, with the batch axes put in order: the designs, then their responses.

    `final` says that this is no step of a stream. All arrays have the same number of batch axes.
    """

    def __init__(self, base: Triangle, rows: Rows, final: bool) -> None:
        base, self.final, self.small = regular(base), final, is_small(base, rows)
        design = jnp.broadcast_shapes(base.design_shape, rows.design_shape)
        batch = jnp.broadcast_shapes(base.batch_shape, rows.batch_shape, design)
        self._order = sorted(range(len(batch)), key=lambda axis: design[axis] == 1)
        own = sum(size != 1 for size in design)
        self.shape: Shape = tuple(design[axis] for axis in self._order[:own])
        self._shared = tuple(batch[axis] for axis in self._order[own:])
        self.base, self.rows = jax.tree.map(self._arrange, (base, rows))
        self.designs, self.responses = math.prod(self.shape), math.prod(self._shared)
        self.n, self.p = rows.X.shape[-2:]
        self.by_gram = self.responses == 1 and not self.small
        # Only a small share of a large input is ever copied at once.
        numbers = self.designs * self.n * (self.p + self.responses)
        self.room = min(platform().chunk, max(2**20, numbers // 16))

    def _arrange(self, leaf: Array) -> Array:
        rank, own = len(self._order), len(self.shape)
        leaf = leaf.transpose(*self._order, *range(rank, leaf.ndim))
        lead, core = leaf.shape[:own], leaf.shape[rank:]
        if math.prod(leaf.shape[own:rank]) > 1:
            leaf = jnp.broadcast_to(leaf, lead + self._shared + core)
        return leaf.reshape(*lead, math.prod(leaf.shape[own:rank]), *core)

    def flatten(self, attempt: Attempt) -> Attempt:
        """A result with two batch axes: the designs and their responses."""

        def flat(leaf: Array) -> Array:
            leaf = self._arrange(leaf)
            return leaf.reshape(self.designs, *leaf.shape[len(self.shape) :])

        return jax.tree.map(flat, attempt)

    def restore(self, attempt: Attempt) -> Attempt:
        """A flat result, with the caller's batch axes."""
        rank = len(self._order)

        def whole(leaf: Array) -> Array:
            shared = self._shared if leaf.shape[1] > 1 else (1,) * len(self._shared)
            leaf = leaf.reshape(self.shape + shared + leaf.shape[2:])
            return leaf.transpose(*map(self._order.index, range(rank)), *range(rank, leaf.ndim))

        return jax.tree.map(whole, attempt)

    def _base(self, sets: Selection) -> Triangle:
        return jax.tree.map(lambda leaf: take(leaf, self.shape, sets), self.base)

    def _start(self, sets: Selection) -> tuple[Triangle, Array]:
        """What the rows are stacked under, and where that is nothing, since they join a stream."""
        base = self._base(sets)
        if self.final:
            return base, jnp.zeros((1, 1), bool)
        streaming = base.sums.count >= _STREAM * self.n
        return select(streaming, jax.tree.map(jnp.zeros_like, base), base), streaming

    def _tile(self) -> tuple[int, int]:
        """How many rows to read at once, and of how many designs."""
        n, p = self.n, self.p
        # Elimination needs some dozens of designs at once, so long ones are read in blocks.
        block = even_size(n, max(segment(p), self.room // ((p + 1) * min(self.designs, 96))))
        if not self.by_gram:
            block = min(n, qr_block(p))
        return block, self.room // ((p + self.responses) * max(block, 2 * p))

    def _in_tiles(self, sets: Window) -> Callable[[Shifts], Summer]:
        return partial(in_tiles, Source(self.rows, self.shape, sets), self._tile()[0])

    def _whole(self, sets: Selection, triangle: Triangle, solution: Solution | None = None) -> Any:
        triangle = broadcast(triangle, (sets.size, 1), (sets.size, self.responses))
        return triangle, solve_whole(triangle) if solution is None else solution

    def attempt(self) -> Attempt:
        fused = self.by_gram and self.p <= platform().fused_columns and self.n >= 8

        def of_chunk(sets: Window) -> Attempt:
            (base, streaming), source = self._start(sets), Source(self.rows, self.shape, sets)
            needs = jnp.broadcast_to(_needs(Remedy.MERGE, streaming), (sets.size, 1))
            if not self.by_gram:
                return Attempt(*self._whole(sets, fold_qr(base, source, self.room)), needs)
            rows, stride = source.read(), -(-self.n // pilot_size(self.rows))
            pilot = jax.tree.map(lambda part: lax.slice_in_dim(part, 0, None, stride, 2), rows)
            summer = partial(Fused, rows) if fused else self._in_tiles(sets)
            run = min(self.n, segment(self.p))
            found = fold_gram(base, pilot, guess_centre(pilot, stride), summer, run)
            needs |= (_needs(Remedy.REFINE, found.close) | _needs(Remedy.QR, found.collinear))[
                :, None
            ]
            return Attempt(*self._whole(sets, *found[:2]), needs)

        return map_windows(of_chunk, self.designs, self.designs if fused else self._tile()[1])

    def remedies(self) -> list[Remedy]:
        """Those that the first attempt may call for."""
        return [Remedy.REFINE, Remedy.QR] * self.by_gram + [Remedy.MERGE] * (not self.final)

    def mend(self, attempt: Attempt, remedy: Remedy) -> Attempt:
        """Apply a remedy to each design that needs it."""
        needed, results = attempt.needs[:, 0] & jnp.int8(remedy) != 0, attempt[:2]
        limit = max(1, self._tile()[1])

        def refined(sets: Window, old: tuple[Triangle, Solution]) -> tuple[Triangle, Solution]:
            return refine(self._start(sets)[0], *old, self._in_tiles(sets))

        def by_qr(sets: Array) -> tuple[Triangle, Solution]:
            source = Source(self.rows, self.shape, sets)
            return self._whole(sets, fold_qr(self._start(sets)[0], source, self.room))

        def merged(sets: Window, old: tuple[Triangle, Solution]) -> tuple[Triangle, Solution]:
            return self._whole(sets, merge_triangles(self._base(sets), old[0]))

        if remedy is Remedy.QR:
            group = -(-min(self.designs, 8 * limit) // 32)
            results = redo_where(needed, by_qr, results, group)
        else:
            revise = refined if remedy is Remedy.REFINE else merged
            results = revise_where(needed, revise, results, limit)
        return Attempt(*results, attempt.needs & jnp.int8(~remedy & 7))

    def complete(self) -> Attempt:
        """The first attempt and every remedy, with one look at whether any is needed."""

        def mend_all(attempt: Attempt) -> Attempt:
            for remedy in self.remedies():
                attempt = self.mend(attempt, remedy)
            return attempt

        first = self.attempt()
        if len(self.remedies()) < 2:
            return mend_all(first)
        # This runs at most once. Unlike a branch, a loop leaves its results where they are.
        return lax.while_loop(lambda attempt: attempt.needs.any(), mend_all, first)
