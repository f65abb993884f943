"""Stack a batch of rows under triangles: a first attempt at all, then remedies for a few.

The first attempt is the quickest method that usually works. It notes what each design still needs,
so that the ordinary path looks for hard data sets once, and so that from Python a remedy is
compiled only when some data set calls for it.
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
from jaxblr.linalg.polishing import needs_polish, polish
from jaxblr.linalg.solve import Solution, solve_whole
from jaxblr.linalg.source import Source, picked
from jaxblr.linalg.summing import Fused, Summer, in_tiles, segment
from jaxblr.linalg.triangle import Shifts, Triangle, batch_axes, broadcast, regular

# Up to this many numbers, QR alone is the quickest method to run, and by far to compile.
SMALL = 2**14
# A triangle with this many times the new rows is mid-stream, and takes them without rounding.
_STREAM = 16
# With at most this many rows, storing the factor is a large share of a fused update.
_SHORT = 256
# Under `jit`, the mere chance of polishing costs a pass over the results of every response.
_MOST_POLISHED = 2**14


class Remedy(IntFlag):
    """What a design needs after the first attempt, in the order in which it is done."""

    REFINE = 1
    """A second pass, over the residuals of a close fit."""
    QR = 2
    """QR, and polishing if need be, for columns that were too collinear for the first method."""
    MERGE = 4
    """The rows were factored alone, and are yet to join a much longer stream."""


class Attempt(NamedTuple):
    triangle: Triangle
    solution: Solution
    needs: Int[Array, "*design"]
    """The sum of each design's `Remedy` codes."""


def _needs(remedy: Remedy, where: Array) -> Array:
    return jnp.where(where, jnp.int8(remedy), jnp.int8(0))


def is_mid_stream(count: Any, rows: int) -> Any:
    """Where a triangle holds so many more rows than are to come that merging them needs care."""
    return count >= _STREAM * rows


class Batch:
    """The work of one call, with the batch axes put in order: the designs, then their responses.

    `final` says that this is no step of a stream. All arrays have the same number of batch axes.
    """

    def __init__(self, base: Triangle, rows: Rows, final: bool) -> None:
        design, batch = batch_axes(base, rows.design_shape, rows.batch_shape)
        base, self.final = regular(base), final
        self._order = sorted(range(len(batch)), key=lambda axis: design[axis] == 1)
        own = sum(size != 1 for size in design)
        self.shape: Shape = tuple(design[axis] for axis in self._order[:own])
        self._shared = tuple(batch[axis] for axis in self._order[own:])
        self.base, self.rows = jax.tree.map(self._arrange, (base, rows))
        self.designs, self.responses = math.prod(self.shape), math.prod(self._shared)
        self.n, self.p = rows.X.shape[-2:]
        # Each call of LAPACK costs about as much as 64 rows.
        small = self.designs * ((self.n + 64) * self.p + self.n) <= SMALL
        self.by_gram = self.responses == 1 and not small
        self.fused = self.by_gram and self.p <= platform().fused_columns and self.n >= 8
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
        streaming = is_mid_stream(base.sums.count, self.n)
        return select(streaming, jax.tree.map(jnp.zeros_like, base), base), streaming

    def _tile(self) -> tuple[int, int]:
        """How many rows to read at once, and of how many designs."""
        n, p = self.n, self.p
        # Elimination needs some dozens of designs at once, so long ones are read in blocks.
        block = even_size(n, max(segment(p), self.room // ((p + 1) * min(self.designs, 96))))
        if not self.by_gram:
            block = min(n, qr_block(p))
        return block, self.room // ((p + self.responses) * max(block, 2 * p))

    def _summer(self, sets: Window, fused: bool) -> Callable[[Shifts], Summer]:
        source = Source(self.rows, self.shape, sets)
        return (
            partial(Fused, _single(source.read()))
            if fused
            else partial(in_tiles, source, self._tile()[0])
        )

    def _whole(self, sets: Selection, triangle: Triangle, solution: Solution | None = None) -> Any:
        triangle = broadcast(triangle, (sets.size, 1), (sets.size, self.responses))
        return triangle, solve_whole(triangle) if solution is None else solution

    def attempt(self) -> Attempt:
        def of_chunk(sets: Window) -> Attempt:
            (base, streaming), source = self._start(sets), Source(self.rows, self.shape, sets)
            needs = jnp.broadcast_to(_needs(Remedy.MERGE, streaming), (sets.size, 1))
            if not self.by_gram:
                triangle, solution = self._whole(sets, fold_qr(base, source, self.room))
                needs |= _needs(Remedy.QR, needs_polish(self._base(sets), solution))
                return Attempt(triangle, solution, needs)
            rows, stride = source.read(), -(-self.n // pilot_size(self.rows))
            pilot = jax.tree.map(partial(picked, rows=range(0, self.n, stride)), _single(rows))
            run = min(self.n, segment(self.p))
            found = fold_gram(
                _single(base),
                pilot,
                guess_centre(pilot, stride),
                self._summer(sets, self.fused),
                run,
            )
            hard = _needs(Remedy.REFINE, found.close) | _needs(Remedy.QR, found.collinear)
            needs |= hard[:, None]
            triangle, solution = self._whole(sets, *_with_response(found[:2]))
            return Attempt(triangle, solution, needs)

        return map_windows(of_chunk, self.designs, self.designs if self.fused else self._tile()[1])

    def mend(self, attempt: Attempt, remedy: Remedy, polishing: bool = True) -> Attempt:
        """Apply a remedy to each design that needs it."""
        needed, limit = attempt.needs[:, 0] & jnp.int8(remedy) != 0, max(1, self._tile()[1])
        needs = attempt.needs & jnp.int8(~remedy)
        if remedy is Remedy.MERGE:
            return Attempt(*self._merge(attempt[:2], limit), needs)
        fused = self.fused and self.p <= platform().unrolled_columns

        def refined(sets: Window, old: tuple[Triangle, Solution]) -> tuple[Triangle, Solution]:
            base, triangle, solution = _single((self._start(sets)[0], *old))
            return _with_response(refine(base, triangle, solution, self._summer(sets, fused)))

        results = _changing(attempt.triangle), attempt.solution
        if remedy is Remedy.QR:
            results = redo_where(needed, partial(self._by_qr, polishing), results, self._group)
        else:
            results = revise_where(needed, refined, results, self.designs if fused else limit)
        return Attempt(_restored(results[0], attempt.triangle), results[1], needs)

    def _merge(self, results: tuple[Triangle, Solution], limit: int) -> tuple[Triangle, Solution]:
        def merged(sets: Window, old: tuple[Triangle, Solution]) -> tuple[Triangle, Solution]:
            return self._whole(sets, merge_triangles(self._base(sets), old[0]))

        # Read from the base, this is a constant for a constant prior, and XLA drops the loop.
        return revise_where(self._start(Window(0, self.designs))[1][:, 0], merged, results, limit)

    def _by_qr(self, polishing: bool, sets: Array) -> tuple[Triangle, Solution]:
        base, source = self._base(sets), Source(self.rows, self.shape, sets)
        triangle, solution = self._whole(sets, fold_qr(self._start(sets)[0], source, self.room))
        results, tilted = (_changing(triangle), solution), needs_polish(base, solution)

        def polished() -> tuple[Triangle, Solution]:
            return select(tilted, polish(base, source, *results, self.room), results)

        return lax.cond(tilted.any(), polished, lambda: results) if polishing else results

    @property
    def _group(self) -> int:
        """How many hard designs to factor at once."""
        return -(-min(self.designs, 8 * max(1, self._tile()[1])) // 32)

    def _polished(self, attempt: Attempt) -> Attempt:
        """An attempt by QR, polished where it needs that. A step of a stream solves nothing."""
        base = self._base(Window(0, self.designs))

        def tilted() -> Array:
            one = jax.tree.map(lambda leaf: leaf[:, :1], attempt.triangle)
            return needs_polish(base, solve_whole(one))[:, 0]

        def better(sets: Window, old: tuple[Triangle, Solution]) -> tuple[Triangle, Solution]:
            source = Source(self.rows, self.shape, sets)
            return polish(self._base(sets), source, old[0], solve_whole(old[0]), self.room)

        fresh = (base.sums.count == 0).any()
        needed = lax.cond(fresh, tilted, lambda: jnp.zeros(self.designs, bool))
        results = revise_where(needed, better, attempt[:2], max(1, self._tile()[1]))
        return Attempt(*results, attempt.needs)

    def complete(self) -> Attempt:
        """The first attempt and every remedy, with one look for hard designs, one for streams.

        Only `update` comes here with work that is not `final`, and only its results are polished.
        """

        def mend_hard(attempt: Attempt) -> Attempt:
            return self.mend(self.mend(attempt, Remedy.REFINE), Remedy.QR, not self.final)

        def any_hard(attempt: Attempt) -> Array:
            return (attempt.needs & jnp.int8(Remedy.REFINE | Remedy.QR)).any()

        found = first = self.attempt()
        if self.fused and self.n <= _SHORT:
            # QR reads none of the first results, so those that the caller drops are never stored.
            hard = _needs(Remedy.QR, first.needs & jnp.int8(Remedy.REFINE | Remedy.QR) != 0)
            found = self.mend(first._replace(needs=hard), Remedy.QR, not self.final)
        elif self.by_gram:
            # This runs at most once. Unlike a branch, a loop leaves its results where they are.
            found = lax.while_loop(
                any_hard, mend_hard, first._replace(triangle=_changing(first[0]))
            )
            found = found._replace(triangle=_restored(found.triangle, first.triangle))
        elif not self.final and self.responses <= _MOST_POLISHED:
            found = self._polished(found)
        return found if self.final else self.mend(found, Remedy.MERGE)


def _single[Tree](tree: Tree) -> Tree:
    """Without the axis of the responses, of which each design has one."""
    return jax.tree.map(lambda leaf: leaf[:, 0], tree)


def _with_response[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[:, None], tree)


def _changing(triangle: Triangle) -> Triangle:
    """Without the parts that a second factorisation leaves alone, which a loop would store."""
    return triangle._replace(left_out=None, varies=None)  # type: ignore[arg-type]


def _restored(changed: Triangle, old: Triangle) -> Triangle:
    return changed._replace(left_out=old.left_out, varies=old.varies)
