"""Groups of unequal size, at a cost that follows their total rows.

Each group is cut into tiles of one length. All tiles are compressed by one compiled program, and
a second merges the tiles of each group in pairs.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxblr.exact import Statistics, compress, merge
from jaxblr.tables.blocks import BLOCK_NUMBERS, block_size, blockwise, join, take
from jaxblr.tables.design import Rows
from jaxblr.tables.problems import MAX_NUMBERS, check_limit
from jaxblr.tables.programs import program

# A block of this many numbers takes far less time to run than another shape takes to compile.
_SMALL = 2**18


class Tiles(NamedTuple):
    """Runs of at most `length` rows, each within one group. `size` tiles make a block."""

    order: np.ndarray
    group: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    length: int
    size: int

    def rows(self, tiles: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """The rows of some tiles, and which of them are not padding."""
        places = self.start[tiles, None] + np.arange(self.length)
        return self.order.take(places, mode="clip"), places < self.stop[tiles, None]


def _by_group(group: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """An order of the rows, and the number, first place and size of each group in it."""
    sizes = np.bincount(group + 1)
    if (group[1:] >= group[:-1]).all():
        order = np.arange(len(group))
    else:
        # NumPy sorts integers of up to 16 bits by radix.
        order = np.argsort((group + 1).astype(np.min_scalar_type(len(sizes))), kind="stable")
    ids = np.flatnonzero(sizes[1:])
    return order, ids, np.cumsum(sizes)[ids], sizes[ids + 1]


def _tile_shape(sizes: np.ndarray, p: int, last: tuple[int, int] | None) -> tuple[int, int]:
    """The tile length and block size that cost least, leaning to those already compiled."""
    distinct, repeats = np.unique(sizes, return_counts=True)

    def shape(length: int) -> tuple[int, int]:
        return length, block_size(count(length), (p + 1) * max(length, p))

    def count(length: int) -> int:
        return int(-(-distinct // length) @ repeats)

    def cost(shape: tuple[int, int]) -> int:
        length, size = shape
        # Besides its rows, a tile is factored, stored and merged.
        return -(-count(length) // size) * size * (length + 12 * p) * (p + 1)

    longest = max(4 * p, BLOCK_NUMBERS // (p + 1))
    shapes = [shape(2**power) for power in range(3, longest.bit_length())]
    least = min(map(cost, shapes))
    if last and cost(last) <= 3 * least + _SMALL:
        return last
    whole = [s for s in shapes if s[0] >= max(64, distinct[-1]) and cost(s) <= 2 * least + _SMALL]
    return min(whole or shapes, key=cost)


def cut(group: np.ndarray, p: int, last: Tiles | None = None) -> Tiles:
    """Tile the rows of p columns whose group is not -1. There must be at least one."""
    order, ids, first, sizes = _by_group(group)
    length, size = _tile_shape(sizes, p, last and (last.length, last.size))
    counts = -(-sizes // length)
    owner = np.repeat(np.arange(len(ids)), counts)
    within = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
    start, stop = first[owner] + within * length, (first + sizes)[owner]
    return Tiles(order, ids[owner], start, stop, length, size)


def gather(values: np.ndarray | None, rows: np.ndarray) -> Any:
    return None if values is None else values.take(rows, axis=0)


@program
def _compress(X: Any, y: Any, precision: Any, mask: Any) -> Statistics:
    return compress(X, y, precision=precision, mask=mask)


_merge = program(merge)


class Accumulator:
    """The statistics of each data set, as rows arrive. Response k of group g is set g K + k."""

    def __init__(self, known: Statistics | None = None) -> None:
        self._parts = [] if known is None else [(np.arange(known.batch_shape[0]), known)]
        self._tiles: Tiles | None = None

    def add(self, rows: Rows) -> None:
        if rows.group.max() < 0:
            return
        p, responses = rows.X.shape[1], len(rows.y)
        numbers = (int(rows.group.max()) + 1) * responses * p * p
        check_limit(numbers, MAX_NUMBERS, "groups × responses × columns²", "Fit it in parts.")
        tiles = self._tiles = cut(rows.group, p, self._tiles)
        for k, (y, present) in enumerate(zip(rows.y, rows.present, strict=True)):

            def read(members: np.ndarray, y: Any = y, present: Any = present) -> tuple:
                at, inside = tiles.rows(members)
                return gather(rows.X, at), y[at], gather(rows.precision, at), inside & present[at]

            found = blockwise(_compress, len(tiles.group), tiles.size, read)
            self._parts.append((tiles.group * responses + k, found))
        # Merging waits until it has as much new to do as old to copy.
        waiting = sum(len(keys) for keys, _ in self._parts[1:])
        if waiting > max(len(self._parts[0][0]), BLOCK_NUMBERS // (p + 2) ** 2):
            self.total()

    def total(self) -> Statistics | None:
        """One member for each data set, in order; None before any row."""
        if not self._parts:
            return None
        keys, statistics = join(self._parts)
        p = statistics.triangle.columns
        size = block_size(1024, 4 * p * p)
        live = np.argsort(keys, kind="stable")
        if len(keys) > keys.max() + 1:
            statistics = jax.tree.map(np.array, statistics)
        while len(pairs := _pairs(keys[live])):
            first, second = live[pairs], live[pairs + 1]

            def read(members: np.ndarray, first: Any = first, second: Any = second) -> tuple:
                return take(statistics, first[members]), take(statistics, second[members])

            merged = blockwise(_merge, len(pairs), size, read)
            for old, new in zip(*map(jax.tree.leaves, (statistics, merged)), strict=True):
                old[first] = new
            live = np.delete(live, pairs + 1)
        self._parts = [(keys[live], take(statistics, live))]
        return self._parts[0][1]


def _pairs(keys: np.ndarray) -> np.ndarray:
    """The first place of each pair of equal neighbours in sorted keys, no place used twice."""
    rank = np.arange(len(keys)) - np.searchsorted(keys, keys)
    return np.flatnonzero((rank[:-1] % 2 == 0) & (keys[:-1] == keys[1:]))


class Padded(NamedTuple):
    """Whole data sets as one batch. `rows` are their places in the table."""

    sets: np.ndarray
    rows: np.ndarray
    X: np.ndarray
    y: np.ndarray
    precision: np.ndarray | None
    mask: np.ndarray


def padded(rows: Rows) -> Iterator[Padded]:
    """Every data set, for methods that need its rows together. Like sizes share a batch."""
    order, ids, first, sizes = _by_group(rows.group)
    responses, left = len(rows.y), np.argsort(-sizes, kind="stable")
    while len(left):
        length = -(-int(sizes[left[0]]) // 8) * 8
        fits = length * np.arange(1, len(left) + 1) <= 3 * np.cumsum(sizes[left]) + 2**13
        batch, left = np.split(left, [max(1, int(fits.sum()))])
        tiles = Tiles(order, ids[batch], first[batch], (first + sizes)[batch], length, len(batch))
        at, inside = tiles.rows(slice(None))
        response = np.repeat(np.arange(responses), len(batch))
        at, inside = np.tile(at, (responses, 1)), np.tile(inside, (responses, 1))
        sets = np.tile(tiles.group, responses) * responses + response
        y, present = (values[response[:, None], at] for values in (rows.y, rows.present))
        yield Padded(sets, at, gather(rows.X, at), y, gather(rows.precision, at), inside & present)
