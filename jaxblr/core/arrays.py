"""From what users hold, such as lists, data frames and float64, to arrays that a device takes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxblr.core.memory import staged


def as_array(value: Any) -> Any:
    """A NumPy or JAX array with the digits that `value` has. Other objects stay as they are."""
    if type(value) is np.ndarray or isinstance(value, jax.Array):
        return value.astype(float) if value.dtype == object else value
    is_list = type(value) in (list, tuple, range)
    if not (is_list or hasattr(value, "__array__")):
        return value
    kinds = set(map(type, jax.tree.leaves(value))) if is_list else {type(value)}
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        raise TypeError("JAX ignores the mask of a masked array: pass its data, and `mask=`")
    if any(issubclass(kind, jax.Array | jax.core.Tracer) for kind in kinds):
        return jnp.asarray(value)
    array = np.asarray(value)
    # Frames of mixed or nullable types give objects. Their own cast turns missing values into NaN.
    return np.asarray(array if is_list or array.dtype != object else value.astype(float)).astype(
        float if array.dtype == object else array.dtype, copy=False
    )


def for_device(value: Any) -> Any:
    """`as_array`, in the type and the memory in which a device takes it fastest."""
    if value is None:
        return None
    value = as_array(value)
    return staged(value) if type(value) is np.ndarray else value


class TwoFloat(NamedTuple):
    """Numbers as the sum of two float32 arrays, which holds nearly all the digits of a float64."""

    high: Float[Array, "..."]
    low: Float[Array, "..."]


def loses_digits(value: Any) -> bool:
    """Whether JAX would round this array on its way to the device."""
    return type(value) is np.ndarray and value.itemsize == 8 and not jax.config.jax_enable_x64


def with_all_digits(value: Any) -> Any:
    """A `TwoFloat` for a real array that `loses_digits`, and anything else as it is."""
    if not loses_digits(value) or value.dtype.kind not in "fiu":
        return value
    with np.errstate(invalid="ignore", over="ignore"):
        high = value.astype(np.float32)
        return TwoFloat(high, (value - high).astype(np.float32))
