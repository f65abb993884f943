"""The one place where the shapes and types of arguments are checked."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxblr.core.arrays import TwoFloat
from jaxblr.core.batching import Shape
from jaxblr.core.rows import Rows


def _high(value: Any) -> Any:
    return value.high if isinstance(value, TwoFloat) else value


def two_floats(value: Any, dtype: jnp.dtype) -> tuple[Array, Array | None]:
    """An array in a floating type, and what that leaves out of it: None if that is surely 0."""
    given = jnp.asarray(_high(value))
    high = given.astype(dtype)
    if isinstance(value, TwoFloat):
        return high, jnp.asarray(value.low, dtype)
    if jnp.issubdtype(given.dtype, jnp.signedinteger) and given.itemsize >= 4 == high.itemsize:
        return high, (given - high.astype(given.dtype)).astype(dtype)
    return high, None


def float_type(*values: Any) -> jnp.dtype:
    """The widest floating type among the values, and at least float32."""
    arrays = [jnp.asarray(_high(value)) for value in values if value is not None]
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
    (X, X_low), (y, y_low) = two_floats(X, dtype), two_floats(y, dtype)
    if X.ndim < 2 or X.shape[-1] == 0:
        raise ValueError(
            f"X has shape {X.shape} and y has shape {y.shape}, but X must be (..., n, p) with at "
            "least one column: write one column as X[:, None] and one row as X[None]"
        )
    given = {"y": per_row("y", y, X)}
    if precision is not None:
        given["precision"] = per_row("precision", jnp.asarray(precision, dtype), X)
    if mask is not None:
        # A missing entry in a column of Booleans arrives as NaN, and is false, as pandas takes it.
        mask = per_row("mask", jnp.asarray(mask), X)
        given["mask"] = mask if mask.dtype == bool else (mask != 0) & (mask == mask)
    batch_shape(X=X.shape[:-2], **{name: x.shape[:-1] for name, x in given.items()})
    return Rows(X, y, given.get("precision"), given.get("mask"), X_low, y_low)
