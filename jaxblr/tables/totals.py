"""Notice a row that sums or averages the others. It would pass for one more observation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxblr.tables.problems import InputError

# A total stands first, among the last few rows, or under the first block of rows.
_HEAD, _TAIL = 1000, 3
# How unlikely a match must be by chance: for a row that dwarfs the others, and for any.
_UNLIKELY, _VERY_UNLIKELY = 5e-3, 1e-6


class _Suspects(NamedTuple):
    """Rows, each with the sum and the number of the rows that it might stand for."""

    label: Callable[[int], Any]
    value: Float[np.ndarray, "columns rows"]
    total: Float[np.ndarray, "columns rows"]
    terms: Int[np.ndarray, " rows"]


class Totals:
    """Running sums of a table's columns of numbers, and the few rows that might repeat them."""

    def __init__(self) -> None:
        self._head: _Suspects | None = None
        self._tail: list[_Suspects] = []
        self._sum, self._count = np.zeros((1, 1)), 0

    def add(self, columns: Sequence[np.ndarray], used: np.ndarray, index: pd.Index) -> None:
        """Take the next rows. Only those that are `used` can do harm, but all count in a sum."""
        if not columns:
            return

        def part(rows: slice) -> np.ndarray:
            values = np.array([column[rows] for column in columns])
            return np.where(np.isfinite(values), values, 0)

        sums = np.array([column.sum() for column in columns])
        sums = sums if np.isfinite(sums).all() else part(slice(None)).sum(1)
        self._sum, self._count = self._sum + sums[:, None], self._count + len(used)
        if self._head is None:
            values = part(slice(_HEAD))
            terms = np.where(used[:_HEAD], np.arange(values.shape[1]), -1)
            self._head = _Suspects(index.__getitem__, values, values.cumsum(1) - values, terms)
        start = max(len(used) - _HEAD, 0)
        if len(last := start + np.flatnonzero(used[start:])[-_TAIL:]):
            values, own = part(slice(last[0], None)), last - last[0]
            before = self._sum - values[:, ::-1].cumsum(1)[:, ::-1][:, own]
            terms = self._count - len(used) + last
            tail = _Suspects(lambda k: index[last[k]], values[:, own], before, terms)
            self._tail = [*self._tail[-1:], tail]

    def check(self) -> None:
        """Refuse the table if one of those rows is made of the others."""
        if (head := self._head) is None:
            return
        top, terms = head.value[:, :1], np.where(head.terms[:1] < 0, -1, self._count - 1)
        for rows in (_Suspects(head.label, top, self._sum - top, terms), *self._tail, head):
            wholes = [("totals", rows.total)]
            if rows is not head:
                # Beside subtotals, a grand total is half of what the other rows add up to.
                wholes += [
                    ("totals", rows.total / 2),
                    ("means", rows.total / np.maximum(rows.terms, 1)),
                ]
            gaps = np.abs(np.array([whole for _, whole in wholes]) - rows.value)
            near = gaps < 0.03 * np.abs(rows.value)
            for way, k in zip(*np.nonzero(2 * near.sum(1) >= len(top)), strict=True):
                gap, what = np.where(near[way, :, k], gaps[way, :, k], np.inf), wholes[way][0]
                if _is_no_chance(
                    rows.value[:, k], gap, rows.terms[k], head.value.T, what, rows is not head
                ):
                    raise InputError(
                        f"Row {rows.label(k)} holds the {what} of other rows, and is not data. "
                        "Remove it; or, if that is chance, move it to the middle of the table."
                    )


def _is_no_chance(
    value: np.ndarray, gap: np.ndarray, count: int, sample: np.ndarray, what: str, closes: bool
) -> bool:
    """Whether a row that is within `gap` of the totals or means of `count` rows must hold them."""
    others = sample[(sample != value[None]).any(1)][: max(count, 0)]
    if len(others) < 2:
        return False
    step, terms = _resolution(np.vstack([others[:100], value])), np.count_nonzero(others, 0)
    # Each figure may have been rounded after it was added up.
    matched = gap <= step * (0.5 + (np.sqrt(count) + count / 10) * (what == "totals"))
    matched &= (terms >= 2) & (np.ptp(others, axis=0) > 0)
    # In a series that doubles, each value is about the sum of those before it.
    halves = np.abs(np.sort(others, 0)[-2:] * [[4], [2]] - value) <= 0.02 * np.abs(value)
    matched &= ~halves.all(0) | (count < 5)
    if 2 * matched.sum() < len(value):
        return False
    reach = np.abs(value) if what == "totals" else others.std(0)
    chance = np.minimum((2 * gap + step)[matched] / reach[matched], 1).prod()
    excess = (np.abs(value)[matched] / np.abs(others).max(0)[matched]).max()
    signs = chance < _UNLIKELY, matched.sum() > 1 and terms[matched].sum() >= 8
    # One true row can equal all the others together in one column, but hardly in every one.
    is_whole = (matched | (np.abs(value - others.mean(0)) <= step)).all()
    if excess > 2.5 and is_whole and (any(signs) if closes else all(signs)):
        return True
    if closes and excess > 1.2 and chance < _UNLIKELY / 50 and (is_whole or count > 5):
        return True
    # One regular column, such as 1, 2, 3, makes sums by itself.
    return 2 * matched.sum() > len(value) and chance < _VERY_UNLIKELY / (1 if closes else count)


def _resolution(values: np.ndarray) -> np.ndarray:
    """For each column, the last decimal place that it uses, down to about a float32's."""
    steps = 10.0 ** -np.arange(10)[:, None, None]
    fits = (np.abs(values[None] / steps - np.rint(values[None] / steps)) < 1e-4).all(1)
    finest = 1e-7 * np.abs(values).max(0)
    return np.maximum(np.where(fits, steps[:, 0], 0).max(0), finest)
