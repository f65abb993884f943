"""Find the support of a prior that is a plain function, and so does not declare one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

# Given points of shape (..., p), whether each coordinate is allowed. Where a function cannot tell
# the coordinates apart, all of a point's have the same answer.
Allows = Callable[[Array], Bool[Array, "... p"]]


def point_inside(allows: Allows, near: Float[Array, " p"], scale: Float[Array, " p"]) -> Array:
    """An allowed point, which is `near` if that is allowed."""
    p, dtype = len(near), near.dtype
    steps = np.arange(160)
    steps = (np.sinh(steps / 24) / 8 * (1 - 2 * (steps % 2))).astype(dtype)[:, None]
    signs = np.random.default_rng(0).choice([-1, 1], (32, p)).astype(dtype)
    candidates = jnp.concatenate(
        [
            jnp.stack([near, jnp.maximum(near, scale), jnp.minimum(near, -scale)]),
            near[None] + 8 * steps * scale[None],
            np.tile(steps, p),
            signs * scale[None],
            np.linspace([0.1, -0.1], [0.9, -0.9], p, dtype=dtype).T,
        ]
    )
    return jnp.take_along_axis(candidates, jnp.argmax(allows(candidates), 0)[None], 0)[0]


def box_around(allows: Allows, base: Float[Array, " p"], scale: Float[Array, " p"]) -> Array:
    """The lower and upper bounds of the support, infinite where it has none or is not a box."""
    p, dtype = len(base), base.dtype
    own = np.eye(p, dtype=bool)

    def alone(values: Float[Array, "m p"], others: Float[Array, " p"]) -> Bool[Array, "m p"]:
        """Whether each value is allowed when it replaces one coordinate of `others`."""
        points = jnp.where(own[None], values[:, None, :], others[None, None])
        return (allows(points) & own[None]).any(-1)

    # The outermost allowed probe on each side, so that a gap in the support is not a bound.
    reach = np.append(0, 2.0 ** np.arange(-3, 37)).astype(dtype)
    distances = (np.array([-1, 1], dtype)[:, None] * reach[None])[..., None]
    probes = base[None, None] + distances * scale[None, None]
    allowed = alone(probes.reshape(-1, p), base).reshape(probes.shape)
    last = jnp.max(jnp.where(allowed, np.arange(len(reach), dtype=np.int32)[None, :, None], 0), 1)
    inside, outside = (
        jnp.take_along_axis(probes, (last + k)[:, None], 1, mode="clip")[:, 0] for k in (0, 1)
    )

    def halve(_: Any, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.where(ends[0] * ends[1] < 0, 0, (ends[0] + ends[1]) / 2)
        fits = alone(middle, base)
        return jnp.where(fits, middle, ends[0]), jnp.where(fits, ends[1], middle)

    found = last < len(reach) - 1
    inside, outside = lax.fori_loop(0, jnp.finfo(dtype).nmant + 8, halve, (inside, outside))
    if p > 1:
        # The bounds of a box stay where they are when the other coordinates move to its corners.
        ends = jnp.where(
            found,
            (base[None] + 15 * inside) / 16,
            probes[:, 9] - 2 * np.array([[1], [-1]], dtype) * jnp.abs(base)[None],
        )
        patterns = np.random.default_rng(0).random((6, p)) < np.array([[0], [1], *[[0.5]] * 4])
        margin = (outside - base[None]) / 1024

        def stays(others: Array) -> Array:
            fits = alone(jnp.concatenate([inside - margin, outside + margin]), others)
            return fits[:2] & ~fits[2:]

        found &= jax.vmap(stays)(jnp.where(patterns, ends[:1], ends[1:])).all(0)
    return jnp.where(
        found, jnp.where(inside == 0, 0, outside), np.array([[-np.inf], [np.inf]], dtype)
    )


def explore(
    allows: Allows, bounds: tuple[Any, Any], near: Array, scale: Array
) -> tuple[Array, Any]:
    """An allowed point near `near`, and the declared bounds narrowed to those of the support."""
    base = point_inside(allows, near, scale)
    lower, upper = box_around(allows, base, scale)
    valid = allows(base).all()
    lower, upper = jnp.where(valid, lower, -jnp.inf), jnp.where(valid, upper, jnp.inf)
    if bounds[0] is not None:
        lower = jnp.maximum(lower, jnp.asarray(bounds[0], near.dtype))
    if bounds[1] is not None:
        upper = jnp.minimum(upper, jnp.asarray(bounds[1], near.dtype))
    return base, (lower, upper)
