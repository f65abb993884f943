"""Independence Metropolis-Hastings, with the fitted frame as its proposal."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxblr.core.batching import with_rank
from jaxblr.core.platforms import platform
from jaxblr.mcmc.chains import Advance
from jaxblr.mcmc.metropolis import decide

# This share of the proposals is overdispersed, so that a tail which the frame lacks is visited.
_DEFENCE = 0.04


def dispersion(size: int) -> float:
    """How much wider the overdispersed proposals are: enough to double the typical excursion."""
    return 1 + 2 / math.sqrt(size)


def draw_normals(
    key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any, unsure: int
) -> tuple[Array, Array, Array]:
    """Normals of `shape`, the factors that widen some, and a unit exponential for each column."""
    low = float(np.nextafter(np.array(-1, dtype), np.array(0, dtype)))
    uniform = jax.random.uniform(key, (shape[0] + 2, *shape[1:]), dtype, low, 1)
    rows = with_rank(jnp.arange(shape[0]) >= shape[0] - unsure, len(shape)).T
    wide = rows & (jnp.abs(uniform[-1:]) < _DEFENCE)
    factor = jnp.where(wide, np.array(dispersion(max(unsure, 1)), dtype), 1)
    return math.sqrt(2) * lax.erf_inv(uniform[:-2]), factor, -jnp.log((1 + uniform[-2]) / 2)


def log_proposal(z: Float[Array, "size m"], unsure: int) -> Float[Array, " m"]:
    """The log density, up to a constant, of normals whose last `unsure` are sometimes widened."""
    sure, half = (jnp.sum(part**2, 0) / 2 for part in jnp.split(z, [len(z) - unsure]))
    wide = dispersion(max(unsure, 1))
    odds = math.log(_DEFENCE / (1 - _DEFENCE)) - unsure * math.log(wide)
    return jnp.logaddexp(-half, odds - half / wide**2) - sure


def independence(
    evaluate: Callable[[Array], tuple[Array, Array]], thin: int, unsure: int
) -> Advance:
    """Advance chains whose state is normals of shape `(size, chains)`.

    `evaluate` gives the log density of columns of normals, and the quantities to keep. All the
    proposals of a block are weighed at once; only the choice among them is serial. The last
    `unsure` normals are those for which the frame is not known to be exact.
    """

    def advance(key: PRNGKeyArray, state: Array, draws: int) -> tuple[Array, Array, Array]:
        (size, chains), steps = state.shape, draws * thin
        z, factor, slack = draw_normals(key, (size, chains, steps + 1), state.dtype, unsure)
        numbers = jnp.arange(steps + 1, dtype=jnp.int32)
        # The first column of each chain is where it stands. NaN there asks for a dispersed start.
        start = jnp.where(jnp.isnan(state), dispersion(size) * z[..., 0], state)
        z = lax.optimization_barrier(z * factor).at[..., 0].set(start).reshape(size, -1)
        values, quantities = evaluate(z)
        weights = (values - log_proposal(z, unsure)).reshape(chains, -1).T

        def choose(held: tuple[Array, Array], new: tuple[Array, ...]) -> tuple[tuple, Array]:
            accepted = decide(held[0], new[0], new[2]).is_accepted
            held = jnp.where(accepted, new[0], held[0]), jnp.where(accepted, new[1], held[1])
            return held, held[1]

        first = weights[0], jnp.zeros(chains, jnp.int32)
        # On an accelerator each turn of a loop costs launches, so one turn takes many steps.
        proposals, unroll = (
            (weights[1:], numbers[1:], slack.T[1:]),
            32 if platform().parallel else 1,
        )
        chosen = lax.scan(choose, first, proposals, unroll=unroll)[1].T
        rate = jnp.mean((chosen == numbers[None, 1:]).astype(state.dtype), 1)
        chosen = (
            chosen[:, thin - 1 :: thin] + (steps + 1) * jnp.arange(chains, dtype=jnp.int32)[:, None]
        )

        def pick(row: Array, index: Array) -> Array:
            return row.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

        each = jax.vmap(pick, (0, None))
        return each(z, chosen[:, -1]), each(quantities, chosen), rate

    return advance
