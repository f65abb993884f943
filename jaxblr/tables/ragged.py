"""The rows of a table by data set: as running statistics, or whole in padded batches."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxblr.core.batching import chunk_elements
from jaxblr.core.padding import Data, padded_length
from jaxblr.exact import Statistics
from jaxblr.parallel.blocks import join, take
from jaxblr.parallel.folding import fold_groups, merge_by_key, nothing
from jaxblr.parallel.tiles import Layout, choose_layout, find_runs
from jaxblr.tables.blocks import float64
from jaxblr.tables.design import Rows
from jaxblr.tables.problems import MAX_NUMBERS, check_limit


class Accumulator:
    """The statistics of each data set, as rows arrive. Response k of group g is set g K + k."""

    def __init__(self, known: Statistics | None = None) -> None:
        self._parts = [] if known is None else [(np.arange(known.batch_shape[0]), known.triangle)]
        self._layout: Layout | None = None

    @float64()
    def add(self, rows: Rows) -> None:
        if rows.group.max() < 0:
            return
        p, responses = rows.X.shape[1], len(rows.y)
        numbers = (int(rows.group.max()) + 1) * responses * p * p
        check_limit(numbers, MAX_NUMBERS, "groups × responses × columns²", "Fit it in parts.")
        runs = find_runs(rows.group)
        self._layout = choose_layout(runs.sizes, p, self._layout)
        X = np.ascontiguousarray(rows.X)
        for k, (y, present) in enumerate(zip(rows.y, rows.present, strict=True)):
            own = Data(X, y, rows.precision, present)
            found = fold_groups(own, runs, nothing(p, X.dtype), self._layout)
            self._parts.append((runs.group * responses + k, found))
        # Merging waits until it has as much new to do as old to copy.
        waiting = sum(len(keys) for keys, _ in self._parts[1:])
        if waiting > max(len(self._parts[0][0]), chunk_elements() // (p + 2) ** 2):
            self.total()

    @float64()
    def total(self) -> Statistics | None:
        """One member for each data set, in order; None before any row."""
        if len(self._parts) > 1:
            self._parts = [merge_by_key(*join(self._parts))]
        return Statistics(self._parts[0][1]) if self._parts else None


def tiled(sets: np.ndarray, length: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Rows in tiles of one length: the data set of each, and its rows, filled up by repeats."""
    runs = find_runs(sets)
    length = length or padded_length(-(-len(sets) // len(runs.sizes)), 1)
    pieces = [
        (runs.group[some.group], some.tiles(slice(None), length)[0]) for some in runs.cut(length)
    ]
    return join(pieces)


class Padded(NamedTuple):
    """Whole data sets as one batch. `rows` are their places in the table."""

    sets: np.ndarray
    rows: np.ndarray
    X: np.ndarray
    y: np.ndarray
    precision: np.ndarray | None
    mask: np.ndarray


def _one_of_few(rows: int, least: int, sets: int, width: int) -> int:
    """A length to pad to. Spare rows cost milliseconds, and a program for a new length seconds."""
    if sets == 1:
        for length in (2**7, 2**10, 2**13, 2**16, 2**19):
            if rows <= length <= 2**22 // width:
                return length
    unit = padded_length(rows, least) // (1 if rows <= 2**12 else 4)
    return -(-rows // unit) * unit


def padded(rows: Rows, least: int = 1, few: int = 0) -> Iterator[Padded]:
    """Every data set, for methods that need its rows together. Like sizes share a batch.

    None is padded to fewer than `least` rows. With `few`, they are padded to one of a few lengths
    of at least that many, so that a few programs serve every length.
    """
    runs, responses = find_runs(rows.group), len(rows.y)
    sizes = runs.sizes
    left = np.argsort(-sizes, kind="stable")
    while len(left):
        length = max(int(sizes[left[0]]), least)
        length = (
            _one_of_few(length, few, len(sizes), rows.X.shape[1] * responses)
            if few
            else -(-length // 8) * 8
        )
        fits = length * np.arange(1, len(left) + 1) <= 3 * np.cumsum(sizes[left]) + 2**13
        batch, left = np.split(left, [max(1, int(fits.sum()))])
        at, inside = runs.tiles(np.tile(batch, responses), length)
        response = np.repeat(np.arange(responses), len(batch))
        sets = np.tile(runs.group[batch], responses) * responses + response
        y, present = (values[response[:, None], at] for values in (rows.y, rows.present))
        X, precision = take((rows.X, rows.precision), at)
        yield Padded(sets, at, X, y, precision, inside & present)
