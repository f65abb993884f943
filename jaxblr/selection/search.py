"""Minimise a smooth function of order one, and say whether that worked."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool


def minimise(
    loss: Callable[[Any], Array], start: Any, max_steps: int, memory: int = 10
) -> tuple[Any, Bool[Array, ""]]:
    """Run Optax's L-BFGS until the gradient is small. A NaN loss has not converged."""
    import optax

    point, unravel = ravel_pytree(start)
    eps = float(jnp.finfo(point.dtype).eps)
    tolerance = max(3 * eps**0.5, 1e-6)

    def flat_loss(point: Array) -> Array:
        return loss(unravel(point))

    # Near the minimum the loss is level to rounding, and the line search must go by the slope.
    search = optax.scale_by_zoom_linesearch(
        15, approx_dec_rtol=100 * eps, initial_guess_strategy="one"
    )
    solver = optax.lbfgs(memory_size=memory, linesearch=search)

    def step(carry: tuple) -> tuple:
        point, state, value, gradient, steps = carry
        move, new = solver.update(
            gradient, state, point, value=value, grad=gradient, value_fn=flat_loss
        )
        new = jax.tree.map(lambda a, b: a.astype(b.dtype), new, state)
        found = (optax.tree_utils.tree_get(new, name) for name in ("value", "grad"))
        return point + move.astype(point.dtype), new, *found, steps + 1

    def going(carry: tuple) -> Array:
        return (jnp.abs(carry[3]).max() > tolerance) & (carry[4] < max_steps)

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        first = point, solver.init(point), *jax.value_and_grad(flat_loss)(point), jnp.int32(0)
        point, _, value, gradient, _ = lax.while_loop(going, step, first)
    return unravel(point), jnp.isfinite(value) & (jnp.abs(gradient).max() <= tolerance)
