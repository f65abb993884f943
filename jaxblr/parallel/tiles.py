"""Where groups of unequal size lie among the rows, and how to cut them into tiles."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxblr.core.batching import chunk_elements
from jaxblr.core.memory import host_zeros
from jaxblr.core.padding import Data
from jaxblr.parallel.blocks import block_size

# In numbers read: work too small to weigh against a compilation.
_SMALL = 2**18


class Runs(NamedTuple):
    """Where each group lies once the rows are in `order`, which is None if they are already."""

    order: np.ndarray | None
    group: np.ndarray
    start: np.ndarray
    sizes: np.ndarray

    def locate(self, places: np.ndarray) -> np.ndarray:
        """The rows as given that come at these places in the order."""
        return places if self.order is None else self.order.take(places, mode="clip")

    def tiles(self, members: Any, length: int) -> tuple[np.ndarray, np.ndarray]:
        """`length` rows for each of some runs, and which belong. The rest repeat one that does."""
        steps, sizes = np.arange(length), self.sizes[members, None]
        return self.locate(self.start[members, None] + np.minimum(steps, sizes - 1)), steps < sizes

    def only(self, members: np.ndarray) -> "Runs":
        return Runs(self.order, *(part[members] for part in self[1:]))

    def including_empty(self, count: int) -> "Runs":
        if len(self.group) == count:
            return self
        start, sizes = np.zeros((2, count), np.intp)
        start[self.group], sizes[self.group] = self.start, self.sizes
        return Runs(self.order, np.arange(count), start, sizes)

    def cut(self, length: int) -> tuple["Runs", "Runs"]:
        """The first `length` rows of each run, and its later pieces, grouped by the run's place."""
        over = np.flatnonzero(self.sizes > length)
        extra = (self.sizes[over] - 1) // length
        run = np.repeat(over, extra)
        skip = (np.arange(len(run)) - np.repeat(np.cumsum(extra) - extra, extra) + 1) * length
        rest = np.minimum(self.sizes[run] - skip, length)
        return (
            self._replace(group=np.arange(len(self.sizes)), sizes=np.minimum(self.sizes, length)),
            Runs(self.order, run, self.start[run] + skip, rest),
        )


def gather(rows: Data, places: np.ndarray) -> Data:
    """Some of contiguous rows on the host, in memory that a CPU device can use in place."""

    def of(part: np.ndarray) -> np.ndarray:
        return part.take(places, 0, host_zeros(places.shape + part.shape[1:], part.dtype), "clip")

    return jax.tree.map(of, rows)


def find_runs(group: np.ndarray) -> Runs:
    """The runs of the groups that occur. A negative number is no group."""
    order, start = None, _starts(group)
    if (group[start[1:]] < group[start[:-1]]).any():
        # NumPy sorts values several times faster than it sorts indices.
        bits = len(group).bit_length()
        keys = np.maximum(group.astype(np.int64, copy=False), -1) << bits | np.arange(len(group))
        keys.sort()
        order, group = keys & ((1 << bits) - 1), keys >> bits
        start = _starts(group)
    numbers, sizes = group[start].astype(np.intp), np.diff(start, append=len(group))
    kept = slice(np.searchsorted(numbers, 0), None)
    return Runs(order, numbers[kept], start[kept], sizes[kept])


def _starts(group: np.ndarray) -> np.ndarray:
    new = np.ones(len(group), bool)
    np.not_equal(group[1:], group[:-1], new[1:])
    return np.flatnonzero(new)


class Layout(NamedTuple):
    """Tiles of `length` rows, `size` to a block: one compiled shape."""

    length: int
    size: int


# Every small table has one of these shapes, whatever its number of rows.
SMALL_LAYOUTS = Layout(1024, 1), Layout(128, 16)


def choose_layout(sizes: np.ndarray, p: int, last: Layout | None = None) -> Layout:
    """The cheapest layout for p columns, leaning to the `last` one used."""
    for layout in SMALL_LAYOUTS:
        fits = len(sizes) <= layout.size and sizes.max(initial=0) <= layout.length
        if fits and last in (None, layout) and p <= 30:
            return layout
    distinct, repeats = np.unique(np.maximum(sizes, 1), return_counts=True)

    def later(length: int) -> int:
        return int((distinct - 1) // length @ repeats)

    def cost(layout: Layout) -> int:
        # Besides its rows, a tile is factored and stored, and each later one is merged.
        length, size = layout
        blocks = -(-len(sizes) // size) - (-later(length) // size)
        return (blocks * size * (length + 16 * p) + 64 * p * later(length)) * (p + 1)

    longest = max(4 * p, min(chunk_elements(), 2**20) // (p + 1))
    options = [
        Layout(length, block_size(max(len(sizes), later(length)), (p + 1) * max(length, p)))
        for length in (2**power for power in range(3, longest.bit_length()))
    ]
    least = min(map(cost, options))
    if last and cost(last) <= 3 * least + _SMALL:
        return last
    # With every run in one tile, no merge is compiled.
    whole = [option for option in options if option.length >= max(64, distinct[-1])]
    return min([o for o in whole if cost(o) <= 1.5 * least + _SMALL] or options, key=cost)
