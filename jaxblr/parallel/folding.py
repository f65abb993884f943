"""The triangles of runs of rows that live on the host, from a few compiled programs.

Runs are cut into pieces, and the pieces of a long run are merged in pairs. Each piece is padded to
one tile, unless there are so many that it pays to sum short tiles into them.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxblr.core.batching import chunk_elements
from jaxblr.core.inputs import check_rows
from jaxblr.core.memory import device_dtype
from jaxblr.core.padding import Data, padded_width, zeros_after
from jaxblr.core.programs import compiled
from jaxblr.linalg import triangle as triangles
from jaxblr.linalg.absorb import absorb, absorb_by_qr, combine
from jaxblr.linalg.ragged import MOST_TILES, fold_runs
from jaxblr.linalg.triangle import Triangle
from jaxblr.linalg.widening import narrowed, widened
from jaxblr.parallel.blocks import block_size, blockwise, collect, join, take
from jaxblr.parallel.tiles import SMALL_LAYOUTS, Layout, Runs, choose_layout, gather

# Short tiles take a program of their own, which needs this many runs and numbers to pay.
_MANY_RUNS, _MANY_NUMBERS = 2**11, 2**22
# QR alone takes under a millisecond for this many numbers, and compiles in a fraction of the time.
_FEW_NUMBERS = 2**17


@compiled("by_qr")
def _absorb_whole(base: Triangle, size: Array, *tiles: Any, by_qr: bool) -> Triangle:
    rows = check_rows(*tiles).within(size)
    if by_qr:
        return absorb_by_qr(triangles.with_batch_rank(base, 1), rows)
    return absorb(base, rows, final=True)


@compiled()
def _absorb_short(base: Triangle, owner: Any, size: Any, *tiles: Any) -> tuple[Triangle, Array]:
    return fold_runs(base, check_rows(*tiles), owner, size)


_combine = compiled()(combine)


@functools.cache
def nothing(columns: int, dtype: Any) -> Triangle:
    """The triangle of no rows, on the host."""
    shapes = jax.eval_shape(lambda: triangles.empty(columns, dtype))
    return jax.tree.map(lambda part: np.zeros(part.shape, part.dtype), shapes)


def fold_groups(rows: Data, runs: Runs, base: Triangle, layout: Layout | None = None) -> Triangle:
    """The triangle of each run, under a `base` that is one for all or one for each."""

    def contiguous(part: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(part, None if part.dtype.kind == "f" else device_dtype(part))

    rows, p = jax.tree.map(contiguous, rows), base.columns
    if len(runs.sizes) < _MANY_RUNS or runs.sizes.sum() * p < _MANY_NUMBERS:
        return _in_whole_tiles(rows, runs, base, layout or choose_layout(runs.sizes, p))
    length = max(16, 1 << (2 * p - 1).bit_length())
    # A block has a fixed number of tiles and of pieces, each out of few choices.
    needed = max(
        len(runs.sizes), int((-(-np.minimum(runs.sizes, MOST_TILES * length) // length)).sum())
    )
    room = min(chunk_elements() // (length * (p + 1)), needed)
    layout = Layout(length, max(MOST_TILES, 1 << room.bit_length() >> 1))
    width = layout.size // 16 * -(-16 * len(runs.sizes) // needed)

    def fold(pieces: Runs, base: Triangle) -> Triangle:
        jobs = _short_blocks(rows, pieces, base, layout, width)
        found, trusted = collect(jobs, len(pieces.sizes))
        if len(left := np.flatnonzero(~trusted)):
            again = pieces.only(left)
            own = _own(base, left), choose_layout(again.sizes, p)
            _put(found, left, _in_whole_tiles(rows, again, *own))
        return found

    return _in_pieces(fold, runs, MOST_TILES * length, base)


def _own(base: Triangle, members: np.ndarray) -> Triangle:
    return take(base, members) if base.batch_shape else base


def _in_pieces(
    fold: Callable[[Runs, Triangle], Triangle],
    runs: Runs,
    length: int,
    base: Triangle,
) -> Triangle:
    heads, tails = runs.cut(length)
    whole = fold(heads, base)
    if len(long := np.unique(tails.group)):
        rest = tails.group, fold(tails, nothing(base.columns, base.dtype))
        _put(whole, *merge_by_key(*join([(long, take(whole, long)), rest])))
    return whole


def _in_whole_tiles(rows: Data, runs: Runs, base: Triangle, layout: Layout) -> Triangle:
    def fold(pieces: Runs, base: Triangle) -> Triangle:
        count, p = len(pieces.sizes), base.columns
        by_qr = count * layout.length * (p + 1) <= _FEW_NUMBERS
        width = padded_width(p) if count <= layout.size and layout in SMALL_LAYOUTS else p

        def read(members: np.ndarray) -> tuple:
            places = pieces.locate(pieces.start[members, None] + np.arange(layout.length))
            X, *rest = gather(rows, places)
            X = X if width == p else jax.tree.map(lambda x: zeros_after(x, -1, width), X)
            own = widened(_own(base, members), width)
            return own, pieces.sizes[members].astype(np.int32), X, *rest

        program = functools.partial(_absorb_whole, by_qr=by_qr)
        return narrowed(blockwise(program, count, layout.size, read), p)

    return _in_pieces(fold, runs, layout.length, base)


def _short_blocks(
    rows: Data, pieces: Runs, base: Triangle, layout: Layout, width: int
) -> Iterator[tuple[slice, tuple[Triangle, Array]]]:
    """Start the pieces in their order, as many at once as `width` and the layout's tiles allow."""
    (length, room), count = layout, len(pieces.sizes)
    each = -(-pieces.sizes // length)
    before = np.concatenate([[0], np.cumsum(each)])
    offsets, steps = pieces.start - before[:-1] * length, np.arange(room * length).reshape(room, -1)
    first = 0
    while first < count:
        stop = min(first + width, int(np.searchsorted(before, before[first] + room, "right")) - 1)
        # Spare tiles go to the last piece, whose size leaves them out.
        size, owner = np.zeros(width, np.int32), np.full(room, width - 1, np.int32)
        size[: stop - first] = pieces.sizes[first:stop]
        owner[: before[stop] - before[first]] = np.repeat(np.arange(stop - first), each[first:stop])
        members = np.minimum(np.arange(first, first + width), count - 1)
        places = pieces.locate(steps + (offsets[members] + before[first] * length)[owner, None])
        yield (
            slice(first, stop),
            _absorb_short(_own(base, members), owner, size, *gather(rows, places)),
        )
        first = stop


def merge_by_key(keys: np.ndarray, parts: Triangle) -> tuple[np.ndarray, Triangle]:
    """The distinct keys in order, and the merged triangle of each. `parts` is overwritten."""
    size = block_size(1024, 4 * parts.columns**2)
    live = np.argsort(keys, kind="stable")
    while len(pairs := _pairs(keys[live])):
        first, second = live[pairs], live[pairs + 1]

        def read(members: np.ndarray, first: Any = first, second: Any = second) -> tuple:
            return take(parts, first[members]), take(parts, second[members])

        _put(parts, first, blockwise(_combine, len(pairs), size, read))
        live = np.delete(live, pairs + 1)
    return keys[live], take(parts, live)


def _put(whole: Triangle, places: np.ndarray, parts: Triangle) -> None:
    for into, part in zip(*map(jax.tree.leaves, (whole, parts)), strict=True):
        # Memory that stays zero is never written, and costs nothing.
        if part.any() or into.take(places, 0).any():
            into[places] = part


def _pairs(keys: np.ndarray) -> np.ndarray:
    """The first place of each pair of equal neighbours in sorted keys, no place used twice."""
    rank = np.arange(len(keys)) - np.searchsorted(keys, keys)
    return np.flatnonzero((rank[:-1] % 2 == 0) & (keys[:-1] == keys[1:]))
