"""Cut groups of unequal size into tiles of one or two lengths, at a cost that follows the rows."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxblr.numerics.batching import chunk_elements
from jaxblr.parallel.blocks import block_size
from jaxblr.parallel.placement import padded

# In numbers read: work too small to weigh against a compilation, and the least that pays for one.
_SMALL, _WORTH_COMPILING = 2**18, 2**26


class Runs(NamedTuple):
    """Where each group lies once the rows are in `order`, which is None if they are already."""

    order: np.ndarray | None
    group: np.ndarray
    start: np.ndarray
    sizes: np.ndarray

    def arrange(self, values: Any) -> Any:
        """Values for each row, with each group's together."""
        return values if values is None or self.order is None else values.take(self.order, 0)

    def including_empty(self, count: int) -> "Runs":
        start, sizes = np.zeros((2, count), np.intp)
        start[self.group], sizes[self.group] = self.start, self.sizes
        return Runs(self.order, np.arange(count), start, sizes)


def find_runs(group: np.ndarray) -> Runs:
    """The runs of the groups that occur. A negative number is no group."""
    order, n = None, len(group)
    if (group[1:] < group[:-1]).any():
        # NumPy sorts values several times faster than it sorts indices.
        bits = n.bit_length()
        keys = np.maximum(group.astype(np.int64), -1) << bits | np.arange(n)
        keys.sort()
        order, group = keys & ((1 << bits) - 1), keys >> bits
    start = np.flatnonzero(np.append(n > 0, group[1:] != group[:-1]))
    kept = slice(np.searchsorted(group[start], 0), None)
    return Runs(
        order, group[start][kept].astype(np.intp), start[kept], np.diff(start, append=n)[kept]
    )


class Layout(NamedTuple):
    """Tiles of `length` rows, `size` to a block: one compiled shape."""

    length: int
    size: int


class Tiles(NamedTuple):
    """Stretches of arranged rows, each within one run."""

    layout: Layout
    run: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    def read(self, members: Any, *columns: Any) -> list[Any]:
        """The rows of some tiles from each array, then which of those rows belong."""
        length = self.layout.length
        n = max(len(columns[0]), length)
        corner = np.minimum(self.start[members], n - length)

        def windows(values: np.ndarray) -> np.ndarray:
            return np.moveaxis(sliding_window_view(padded(values, n), length, 0), -1, 1)[corner]

        first, last = (
            np.minimum(edge[members] - corner, length).astype(np.int32)[:, None]
            for edge in (self.start, self.stop)
        )
        places = np.arange(length, dtype=np.int32)
        inside = (places >= first) & (places < last)
        return [*(None if values is None else windows(values) for values in columns), inside]


def choose_layouts(sizes: np.ndarray, p: int, last: tuple[Layout, ...] = ()) -> tuple[Layout, ...]:
    """The layouts that cost least for runs of p columns, leaning to those already compiled."""
    distinct, repeats = np.unique(np.maximum(sizes, 1), return_counts=True)

    def counts(lengths: tuple[int, ...]) -> list[int]:
        short = distinct <= (lengths[0] if lengths[1:] else 0)
        found = repeats[short].sum(), -(-distinct[~short] // lengths[-1]) @ repeats[~short]
        return list(map(int, found[-len(lengths) :]))

    def lay_out(lengths: tuple[int, ...]) -> tuple[Layout, ...]:
        pairs = zip(lengths, counts(lengths), strict=True)
        return tuple(Layout(n, block_size(count, (p + 1) * max(n, p))) for n, count in pairs)

    def cost(layouts: tuple[Layout, ...]) -> int:
        tiles = counts(tuple(layout.length for layout in layouts))
        # Besides its rows, a tile is factored and stored, and all but a run's first are merged.
        rows = 32 * p * (sum(tiles) - len(sizes))
        for count, (length, size) in zip(tiles, layouts, strict=True):
            rows += -(-count // size) * size * (length + 16 * p)
        return rows * (p + 1) + _WORTH_COMPILING * (len(layouts) - 1)

    longest = max(4 * p, min(chunk_elements(), 2**20) // (p + 1))
    lengths = [2**power for power in range(3, longest.bit_length())]
    options = [lay_out((length,)) for length in lengths]
    if min(map(cost, options)) > _WORTH_COMPILING:
        options += map(lay_out, itertools.combinations(lengths, 2))
    least = min(map(cost, options))
    if last and cost(last) <= 3 * least + _SMALL:
        return last
    # With every run in one tile, no merge is compiled.
    whole = [o for o in options if o[-1].length >= max(64, distinct[-1]) and not o[1:]]
    return min([o for o in whole if cost(o) <= 1.5 * least + _SMALL] or options, key=cost)


def cut(runs: Runs, layouts: tuple[Layout, ...]) -> tuple[list[Tiles], Tiles]:
    """The first tile of each run, in the shortest layout that holds it; and all the later tiles."""
    start, stop, longest = runs.start, runs.start + runs.sizes, layouts[-1]
    short = runs.sizes <= (layouts[0].length if layouts[1:] else -1)
    classes = np.flatnonzero(short), np.flatnonzero(~short)
    heads = [
        Tiles(layout, run, start[run], stop[run])
        for layout, run in zip((layouts[0], longest), classes, strict=True)
    ]
    extra = np.maximum(runs.sizes - 1, 0) // longest.length
    run = np.repeat(np.arange(len(extra)), extra)
    number = np.arange(len(run)) - (np.cumsum(extra) - extra)[run] + 1
    tails = Tiles(longest, run, start[run] + number * longest.length, stop[run])
    return heads, tails
