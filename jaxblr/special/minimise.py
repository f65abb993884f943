"""Minimise with Optax's L-BFGS, under `jit` and `vmap`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from jaxblr.core.batching import select

Loss = Callable[[Any], Array]


class _Search(NamedTuple):
    point: Float[Array, " size"]
    value: Float[Array, ""]
    gradient: Float[Array, " size"]
    best: tuple[Float[Array, " size"], Float[Array, ""]]
    """The point of least loss so far, and that loss."""
    idle: Int[Array, ""]
    """How many steps in a row have gained too little."""
    steps: Int[Array, ""]


def minimise(
    loss: Loss, start: Any, max_steps: int, memory: int = 10
) -> tuple[Any, Bool[Array, ""]]:
    """Minimise a smooth loss of order one until its gradient is small. NaN has not converged."""
    point, unravel = ravel_pytree(start)
    eps = float(jnp.finfo(point.dtype).eps)
    tolerance = max(3 * eps**0.5, 1e-6)

    def stops(at: _Search) -> Array:
        return ~(jnp.abs(at.gradient).max() > tolerance)

    # Near the minimum the loss is level to rounding, and the line search must go by the slope.
    found = _lbfgs(lambda x: loss(unravel(x)), point, stops, max_steps, memory, 15, 100 * eps, 0.0)
    level = jnp.abs(found.gradient).max() <= tolerance
    return unravel(found.point), jnp.isfinite(found.value) & level


def descend(
    loss: Loss, start: Float[Array, " size"], max_steps: int, least_gain: float
) -> tuple[Float[Array, " size"], Float[Array, ""]]:
    """The best point that is reached before the gains stop, and its loss, which may have kinks."""
    return _lbfgs(loss, start, lambda at: at.idle >= 4, max_steps, 10, 20, 1e-6, least_gain).best


def _lbfgs(
    loss: Loss,
    point: Float[Array, " size"],
    stops: Callable[[_Search], Array],
    max_steps: int,
    memory: int,
    line_steps: int,
    rounding: float,
    least_gain: float,
) -> _Search:
    import optax

    search = optax.scale_by_zoom_linesearch(
        line_steps, approx_dec_rtol=rounding, initial_guess_strategy="one"
    )
    solver = optax.lbfgs(memory_size=memory, linesearch=search)

    def step(carry: tuple[_Search, Any]) -> tuple[_Search, Any]:
        at, state = carry
        move, new = solver.update(
            at.gradient, state, at.point, value=at.value, grad=at.gradient, value_fn=loss
        )
        new = jax.tree.map(lambda a, b: a.astype(b.dtype), new, state)
        point = at.point + move.astype(at.point.dtype)
        value, gradient = (optax.tree_utils.tree_get(new, name) for name in ("value", "grad"))
        idle = jnp.where(value < at.best[1] - least_gain, 0, at.idle + 1)
        best = select(value <= at.best[1], (point, value), at.best)
        return _Search(point, value, gradient, best, idle, at.steps + 1), new

    def going(carry: tuple[_Search, Any]) -> Array:
        return ~stops(carry[0]) & (carry[0].steps < max_steps)

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        value, gradient = jax.value_and_grad(loss)(point)
        first = _Search(point, value, gradient, (point, value), jnp.int32(0), jnp.int32(0))
        return lax.while_loop(going, step, (first, solver.init(point)))[0]
