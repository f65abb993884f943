"""Cut groups of unequal size into tiles of one or two lengths, at a cost that follows the rows."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxblr.numerics.batching import chunk_elements
from jaxblr.numerics.memory import device_dtype, host_zeros
from jaxblr.parallel.blocks import block_size

# In numbers read: work too small to weigh against a compilation, and the least that pays for one.
_SMALL, _WORTH_COMPILING = 2**18, 2**26


class Runs(NamedTuple):
    """Where each group lies once the rows are in `order`, which is None if they are already."""

    order: np.ndarray | None
    group: np.ndarray
    start: np.ndarray
    sizes: np.ndarray

    def locate(self, places: np.ndarray) -> np.ndarray:
        """The rows as given that come at these places in the order."""
        return places if self.order is None else self.order[places]

    def arrange(self, values: np.ndarray, spare: int) -> jax.Array:
        """Values for each row on the device, in order, then zeros for at least `spare` rows."""
        n = len(values)
        step = max(4096, 1 << (n + spare).bit_length() >> 3)
        dtype = device_dtype(values)
        placed = host_zeros((-(-(n + spare) // step) * step, *values.shape[1:]), dtype)
        if self.order is None:
            placed[:n] = values
        else:
            values.astype(dtype, copy=False).take(self.order, 0, placed[:n], "clip")
        return jax.device_put(placed)

    def including_empty(self, count: int) -> "Runs":
        if len(self.group) == count:
            return self
        start, sizes = np.zeros((2, count), np.intp)
        start[self.group], sizes[self.group] = self.start, self.sizes
        return Runs(self.order, np.arange(count), start, sizes)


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


class Tiles(NamedTuple):
    """Stretches of arranged rows, each within one run."""

    layout: Layout
    run: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    def places(self, members: Any) -> tuple[np.ndarray, np.ndarray]:
        """The places of some tiles' rows, and which belong. The rest repeat a row that does."""
        at, stop = self.start[members, None] + np.arange(self.layout.length), self.stop[members]
        return np.minimum(at, stop[:, None] - 1), at < stop[:, None]


Layouts = tuple[Layout, Layout]


def choose_layouts(sizes: np.ndarray, p: int, last: Layouts | None = None) -> Layouts:
    """The cheapest short and long layouts for p columns, leaning to the `last` ones used."""
    distinct, repeats = np.unique(np.maximum(sizes, 1), return_counts=True)

    def counts(short: int, long: int) -> tuple[int, int]:
        """How many runs start again in a long tile, and how many later tiles there are."""
        again = repeats[distinct > short].sum() if short < long else 0
        return int(again), int((distinct - 1) // long @ repeats)

    def lay_out(short: int, long: int) -> Layouts:
        first, rest = (
            Layout(length, block_size(count, (p + 1) * max(length, p)))
            for length, count in ((short, len(sizes)), (long, sum(counts(short, long))))
        )
        return (first, rest) if short < long else (max(first, rest),) * 2

    def cost(layouts: Layouts) -> int:
        again, later = counts(*(layout.length for layout in layouts))
        # Besides its rows, a tile is factored and stored, and each later one is merged.
        rows = 64 * p * later
        for count, (length, size) in zip((len(sizes), again + later), layouts, strict=True):
            rows += -(-count // size) * size * (length + 16 * p)
        return rows * (p + 1) + _WORTH_COMPILING * (layouts[0] != layouts[1])

    longest = max(4 * p, min(chunk_elements(), 2**20) // (p + 1))
    lengths = [2**power for power in range(3, longest.bit_length())]
    options = [lay_out(length, length) for length in lengths]
    if min(map(cost, options)) > _WORTH_COMPILING:
        options += itertools.starmap(lay_out, itertools.combinations(lengths, 2))
    least = min(map(cost, options))
    if last and cost(last) <= 3 * least + _SMALL:
        return last
    # With every run in one tile, no merge is compiled.
    whole = [o for o in options if o[0].length >= max(64, distinct[-1])]
    return min([o for o in whole if cost(o) <= 1.5 * least + _SMALL] or options, key=cost)


def cut(runs: Runs, layouts: Layouts) -> tuple[Tiles, Tiles, Tiles]:
    """A short tile of each run; a long one in its place where that holds more; and later tiles.

    Starting a run again costs less than a merge, and leaves the short tiles in the runs' order.
    """
    (short, long), start, stop = layouts, runs.start, runs.start + runs.sizes
    over = np.flatnonzero(runs.sizes > short.length)
    again = over if short.length < long.length else over[:0]
    extra = (runs.sizes[over] - 1) // long.length
    run = np.repeat(over, extra)
    number = np.arange(len(run)) - np.repeat(np.cumsum(extra) - extra, extra) + 1
    return (
        Tiles(short, np.arange(len(stop)), start, stop),
        Tiles(long, again, start[again], stop[again]),
        Tiles(long, run, start[run] + number * long.length, stop[run]),
    )
