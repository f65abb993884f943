"""Pad small arrays to a few lengths, so that one compiled program serves many numbers of rows."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxblr.core.arrays import TwoFloat, as_array, loses_digits, with_all_digits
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


def _pad(array: np.ndarray, axis: int, length: int) -> Any:
    shape = list(array.shape)
    inside = (..., slice(shape[axis]), *[slice(None)] * (-1 - axis))
    shape[axis] = length
    if not loses_digits(array):
        whole = np.zeros(shape, array.dtype)
        whole[inside] = array
        return whole
    return TwoFloat(*(_pad(part, axis, length) for part in with_all_digits(array)))


def padded(data: Data, least: int = 1) -> Data | None:
    """Small data with more rows, of precision zero. None unless they have at least `least` rows.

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
    weights = np.ones(n, np.float32) if precision is None else precision * np.ones(n, np.float32)
    if mask is not None:
        if mask.dtype != bool or weights.ndim > 1 and weights.shape != mask.shape:
            return None
        weights = np.where(mask, weights, 0)
    length = padded_length(n)
    whole = np.zeros((*weights.shape[:-1], length), weights.dtype)
    whole[..., :n] = weights
    return Data(_pad(X, -2, length), None if y is None else _pad(y, -1, length), whole)


@compiled("rows")
def trimmed(arrays: dict[str, Any], rows: int) -> dict[str, Any]:
    """The first `rows` entries on the last axis of each array."""
    return jax.tree.map(lambda x: lax.slice_in_dim(x, 0, rows, axis=-1), arrays)
