"""Pad small arrays to a few lengths, so that one compiled program serves many numbers of rows."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxblr.core.arrays import as_array, with_all_digits
from jaxblr.core.programs import compiled

# Arrays of up to this many numbers take microseconds, far less than any compilation.
_MOST_NUMBERS = 2**13
_LEAST_ROWS = 32


class Data(NamedTuple):
    """The arguments of `check_rows`."""

    X: Any
    y: Any
    precision: Any = None
    mask: Any = None

    @classmethod
    def of(cls, *arrays: Any) -> "Data":
        return cls(*(None if x is None else as_array(x) for x in arrays))

    def with_all_digits(self) -> "Data":
        return Data(with_all_digits(self.X), with_all_digits(self.y), *self[2:])


def padded_width(columns: int) -> int:
    """Up to 16 columns, one of two widths."""
    return columns if columns > 16 else padded_length(columns, 8)


def padded_length(rows: int, least: int = _LEAST_ROWS) -> int:
    return max(least, 1 << (rows - 1).bit_length())


def _at_hand(array: Any) -> np.ndarray | None:
    """A small real array on the host, if it costs nothing to read and may go to any device."""
    if isinstance(array, jax.Array):
        if array.committed or jax.default_backend() != "cpu":
            return None
    elif not isinstance(array, np.ndarray | int | float):
        return None
    if np.size(array) > _MOST_NUMBERS:
        return None
    array = np.asarray(array)
    return array if array.dtype.kind in "fiub" else None


def zeros_after(array: np.ndarray, axis: int, length: int) -> np.ndarray:
    shape = list(array.shape)
    shape[axis] = length
    whole = np.zeros(shape, array.dtype)
    whole[tuple(map(slice, array.shape))] = array
    return whole


def _pad(array: np.ndarray, axis: int, length: int) -> Any:
    return with_all_digits(zeros_after(array, axis, length))


def padded(data: Data, least: int = 1) -> Data | None:
    """Small data with more rows, that are masked. None unless they have at least `least` rows.

    Shapes that do not fit together also give None, so that the error names them as they were given.
    """
    X, y, precision, mask = parts = [x if x is None else _at_hand(x) for x in data]
    if X is None or X.ndim < 2 or (n := X.shape[-2]) < least:
        return None
    for given, part in zip(data[1:], parts[1:], strict=True):
        if given is not None and (part is None or part.shape[-1:] not in ((n,), ())):
            return None
    if y is not None and y.ndim == 0:
        return None
    length = padded_length(n)

    def per_row(part: np.ndarray) -> np.ndarray:
        return zeros_after(part if part.ndim else np.full(n, part), -1, length)

    return Data(
        _pad(X, -2, length),
        None if y is None else _pad(y, -1, length),
        None if precision is None else per_row(precision),
        _first(n, length) if mask is None else per_row(mask),
    )


@functools.lru_cache(256)
def _first(rows: int, length: int) -> jax.Array:
    return jax.device_put(np.arange(length) < rows)


@compiled("rows", tiny=1024)
def trimmed(arrays: dict[str, Any], rows: int) -> dict[str, Any]:
    """The first `rows` entries on the last axis of each array."""
    return jax.tree.map(lambda x: lax.slice_in_dim(x, 0, rows, axis=-1), arrays)
