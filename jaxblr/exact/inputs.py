"""The one place where arguments become arrays, and where their shapes and types are checked."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxblr.numerics.batching import Shape
from jaxblr.numerics.memory import device_memory, require_room, size_of, staged
from jaxblr.numerics.rows import Rows

Function = TypeVar("Function", bound=Callable[..., Any])


def _array(value: Any) -> Any:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("JAX ignores the mask of a masked array: pass its data, and `mask=`")
    if isinstance(value, np.ndarray):
        return staged(value)
    if isinstance(value, jax.Array):
        return value
    if type(value) in (list, tuple, range):
        return jnp.asarray(value)
    return staged(np.asarray(value)) if hasattr(value, "__array__") else value


def compiled(*static: str, **jit_options: Any) -> Callable[[Function], Function]:
    """`jit`, with lists and data frames taken as arrays instead of as trees of numbers.

    A result that is too large for the devices is refused while tracing.
    """

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def measured(*args: Any, **options: Any) -> Any:
            result = function(*args, **options)
            require_room(size_of(result), device_memory())
            return result

        jitted = jax.jit(measured, static_argnames=static, **jit_options)
        names = function.__code__.co_varnames

        def convert(name: str, value: Any) -> Any:
            return value if name in static else _array(value)

        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            named = {name: convert(name, value) for name, value in options.items()}
            return jitted(*map(convert, names + ("",) * len(args), args), **named)

        return cast(Function, call)

    return decorate


def float_type(*values: Any) -> jnp.dtype:
    """The widest floating type among the values, and at least float32."""
    arrays = [jnp.asarray(value) for value in values if value is not None]
    if any(jnp.iscomplexobj(array) for array in arrays):
        raise ValueError("the inputs must be real, not complex")
    floats = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating) and not x.weak_type]
    if not floats:
        return jnp.zeros(()).dtype
    return jnp.dtype(jnp.float64 if any(x.dtype == jnp.float64 for x in floats) else jnp.float32)


def batch_shape(**shapes: Shape) -> Shape:
    """Broadcast named batch shapes, or say which do not fit."""
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"these batch shapes do not broadcast: {listed}") from None


def check_columns(name: str, shape: Shape, columns: int, rank: int = 1) -> None:
    """Require at least `rank` axes, and one entry on the last for each coefficient."""
    if len(shape) < rank or shape[-1] != columns:
        wanted = f"(..., {'m, ' * (rank - 1)}{columns})"
        raise ValueError(f"{name} has shape {shape}, but {columns} coefficients need {wanted}")


def per_row(name: str, value: Array, X: Array) -> Array:
    """Require one entry for each row of X. A scalar stands for all of them."""
    n = X.shape[-2]
    if value.ndim == 0 and name != "y":
        return jnp.broadcast_to(value, (n,))
    if value.shape[-1:] != (n,):
        raise ValueError(
            f"X has shape {X.shape} and {name} has shape {value.shape}, but {name} must be "
            f"(..., {n}): one entry for each row on its last axis, with any batch axes first"
        )
    return value


def check_rows(X: Any, y: Any, precision: Any = None, mask: Any = None) -> Rows:
    """Data as `Rows` in one floating type."""
    dtype = float_type(X, y)
    X, y = jnp.asarray(X, dtype), jnp.asarray(y, dtype)
    if X.ndim < 2 or X.shape[-1] == 0:
        raise ValueError(
            f"X has shape {X.shape} and y has shape {y.shape}, but X must be (..., n, p) with at "
            "least one column: write one column as X[:, None] and one row as X[None]"
        )
    given = {"y": per_row("y", y, X)}
    if precision is not None:
        given["precision"] = per_row("precision", jnp.asarray(precision, dtype), X)
    if mask is not None:
        given["mask"] = per_row("mask", jnp.asarray(mask), X).astype(bool)
    batch_shape(X=X.shape[:-2], **{name: x.shape[:-1] for name, x in given.items()})
    return Rows(X, y, given.get("precision"), given.get("mask"))
