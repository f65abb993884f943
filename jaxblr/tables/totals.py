"""Notice a row that sums or averages the others. It would pass for one more observation."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxblr.tables.problems import InputError

# A total stands first, among the last few rows, or under the first block of rows.
_HEAD, _TAIL = 1000, 3
# How unlikely a match must be by chance: for a row that dwarfs the others, and for any.
_UNLIKELY, _VERY_UNLIKELY = 5e-3, 1e-6


class _Suspects(NamedTuple):
    """Rows, each with the sum and the number of the rows that it might stand for."""

    label: np.ndarray
    value: np.ndarray
    total: np.ndarray
    count: np.ndarray  # type: ignore[assignment]


class Totals:
    """Running sums of a table's columns of numbers, and the few rows that might repeat them."""

    def __init__(self) -> None:
        self._head: _Suspects | None = None
        self._tail: list[_Suspects] = []
        self._sum, self._count = np.zeros(1), 0

    def add(self, numbers: Mapping[str, np.ndarray], used: np.ndarray, index: pd.Index) -> None:
        """Take the next rows. Only those that are `used` can do harm, but all count in a sum."""
        if not numbers:
            return
        each = list(numbers.values())

        def part(rows: slice | np.ndarray) -> np.ndarray:
            values = np.stack([column[rows] for column in each], 1)
            return np.where(np.isfinite(values), values, 0)

        sums = np.array([column.sum() for column in each])
        sums = sums if np.isfinite(sums).all() else part(slice(None)).sum(0)
        self._sum, self._count = self._sum + sums, self._count + len(used)
        if self._head is None:
            values = part(slice(_HEAD))
            counts = np.where(used[:_HEAD], np.arange(len(values)), -1)
            self._head = _Suspects(index[:_HEAD], values, values.cumsum(0) - values, counts)
        start = max(len(used) - _HEAD, 0)
        if len(last := start + np.flatnonzero(used[start:])[-_TAIL:]):
            values = part(slice(last[0], None))
            after, own = values[::-1].cumsum(0)[::-1], last - last[0]
            labels, counts = (
                np.array([index[at] for at in last], object),
                self._count - len(used) + last,
            )
            self._tail = [
                *self._tail[-1:],
                _Suspects(labels, values[own], self._sum - after[own], counts),
            ]

    def check(self) -> None:
        """Refuse the table if one of those rows is made of the others."""
        if (head := self._head) is None:
            return
        count = np.where(head.count[:1] < 0, -1, self._count - 1)
        first = _Suspects(head.label, head.value[:1], (self._sum - head.value[0])[None], count)
        for suspects in (first, *self._tail):
            # Beside subtotals, a grand total is half of what the other rows add up to.
            each = 1 / np.maximum(suspects.count, 1)[:, None]
            for share, what in ((1, "totals"), (0.5, "totals"), (each, "means")):
                _check(suspects._replace(total=suspects.total * share), head.value, what, True)
        _check(head, head.value, "totals", False)


def _check(suspects: _Suspects, sample: np.ndarray, what: str, closes: bool) -> None:
    gaps = np.abs(suspects.total - suspects.value)
    near = gaps < 0.01 * np.abs(suspects.value)
    if not near.any():
        return
    for k in np.flatnonzero((2 * near.sum(1) >= near.shape[1]) & (suspects.count >= 2)):
        value, count = suspects.value[k], suspects.count[k]
        others = sample[(sample != value[None]).any(1)][:count]
        if len(others) < 2:
            continue
        step = _resolution(np.vstack([others[:100], value]))
        # Each figure may have been rounded after it was added up.
        matched = near[k] & (gaps[k] <= step * (0.5 + np.sqrt(count) * (what == "totals")))
        terms = np.count_nonzero(others, 0)
        matched &= (terms >= 2) & (np.ptp(others, axis=0) > 0)
        # In a series that doubles, each value is about the sum of those before it.
        matched &= (np.abs(2 * others.max(0) - value) > 0.02 * np.abs(value)) | (count < 5)
        if 2 * matched.sum() < len(value):
            continue
        reach = np.abs(value) if what == "totals" else others.std(0)
        chance = np.minimum((2 * gaps[k] + step)[matched] / reach[matched], 1).prod()
        dwarfs = (np.abs(value) > 1.5 * np.abs(others).max(0))[matched].any()
        signs = chance < _UNLIKELY, terms[matched].sum() >= 8
        is_plain = dwarfs and (any(signs) if closes else all(signs) and matched.sum() > 1)
        # One regular column, such as 1, 2, 3, makes sums by itself.
        is_exact = 2 * matched.sum() > len(value) and chance < _VERY_UNLIKELY / (
            1 if closes else count
        )
        if is_plain or is_exact:
            raise InputError(
                f"Row {suspects.label[k]} holds the {what} of other rows, and is not data. Remove "
                "it; or, if that is chance, move it to the middle of the table."
            )


def _resolution(values: np.ndarray) -> np.ndarray:
    """For each column, the last decimal place that it uses, down to about a float32's."""
    steps = 10.0 ** -np.arange(10)[:, None, None]
    fits = (np.abs(values[None] / steps - np.rint(values[None] / steps)) < 1e-4).all(1)
    finest = 1e-7 * np.abs(values).max(0)
    return np.maximum(np.where(fits, steps[:, 0], 0).max(0), finest)
