"""The chain runner: any kernel, in blocks, keeping the draws or only their running summaries."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxblr.core.batching import even_size, select
from jaxblr.mcmc.diagnostics import Diagnostics, diagnose, error_of_mean
from jaxblr.mcmc.progress import tick

# `advance(key, state, draws)` moves all the chains of one data set. It returns their state, the
# draws with shape (quantities, chains, draws), and a pytree of rates averaged over its steps.
Advance = Callable[[PRNGKeyArray, Any, int], tuple[Any, Array, Any]]

# How many draws of a chain stand for all of them when only summaries are kept.
_SLOTS = 1000


class Schedule(NamedTuple):
    """How many draws to keep and to drop before them, and the most to make at once."""

    num_draws: int
    num_dropped: int
    block: int
    keep_draws: bool = True
    progress: float = 0.0
    """The share of the progress line that this run fills; 0 reports nothing."""


class Record(NamedTuple):
    """What a run leaves. Without `keep_draws`, `draws` is an evenly spaced sample of fixed size."""

    draws: Float[Array, "quantities chains kept"]
    mean: Float[Array, " quantities"]
    std: Float[Array, " quantities"]
    diagnostics: Diagnostics
    rates: Any


def stepwise(
    step: Callable[[Any, Any], tuple[Any, Any]],
    observe: Callable[[Any], Array],
    thin: ArrayLike = 1,
    randomness: Callable[[PRNGKeyArray, int], Any] = jax.random.split,
) -> Advance:
    """Repeat `step(noise, state) -> (state, rates)`, and keep `observe(state)` of every `thin`th.

    `randomness(key, steps)` draws the noise of many steps at once. `thin` may be traced.
    """
    return piecewise(lambda *given: (*step(*given), None), observe, thin, randomness)


def piecewise(
    part: Callable[[Any, Any], tuple[Any, Any, Array | None]],
    observe: Callable[[Any], Array],
    thin: ArrayLike,
    randomness: Callable[[PRNGKeyArray, int], Any],
) -> Advance:
    """`stepwise` for steps that come in parts. Each part also says whether it ended a step.

    The parts run in laps of a fixed length, and only between laps is the end looked for.
    """

    def advance(key: PRNGKeyArray, state: Any, draws: int) -> tuple[Any, Array, Any]:
        every = jnp.asarray(thin, jnp.int32)
        steps = draws * every

        def one(carry: tuple, noise: Any) -> tuple[tuple, None]:
            done, old, kept, sums = carry
            state, rates, ended = part(noise, old)
            if ended is not None:
                state, ended = select(done < steps, state, old), ended & (done < steps)
                rates = select(ended, rates, jax.tree.map(jnp.zeros_like, rates))
            # A slot is written until its last step. Past the end, the last slot gets what it has.
            slot = lax.div(done, jnp.maximum(every, 1))
            kept = lax.dynamic_update_index_in_dim(
                kept, observe(state), slot, 0, allow_negative_indices=False
            )
            done += 1 if ended is None else ended.astype(jnp.int32)
            return (done, state, kept, jax.tree.map(jnp.add, sums, rates)), None

        def lap(carry: tuple) -> tuple:
            noise = randomness(jax.random.fold_in(key, carry[0]), draws)
            return carry[0] + 1, lax.scan(one, carry[1], noise)[0]

        def shapes() -> tuple[Array, Any]:
            return observe(state), part(jax.tree.map(lambda x: x[0], randomness(key, 1)), state)[1]

        seen, sums = jax.tree.map(jnp.zeros_like, jax.eval_shape(shapes))
        start = (
            jnp.int32(0),
            (jnp.int32(0), state, jnp.broadcast_to(seen, (draws, *seen.shape)), sums),
        )
        _, (_, last, kept, sums) = lax.while_loop(lambda carry: carry[1][0] < steps, lap, start)
        rates = jax.tree.map(lambda x: x / steps.astype(x.dtype), sums)
        return last, jnp.moveaxis(kept, 0, -1), rates

    return advance


def run_chains(
    key: PRNGKeyArray, advance: Advance, state: Any, schedule: Schedule
) -> tuple[Any, Record]:
    """Run the chains of one data set, and diagnose them. Returns their final state too."""
    draws, total = schedule.num_draws, schedule.num_draws + schedule.num_dropped
    size = even_size(total, schedule.block)
    blocks = -(-total // size)

    @jax.jit
    def block(state: Any, number: Array) -> tuple[Any, Array, Any]:
        if schedule.progress:
            tick(schedule.progress / blocks)
        return advance(jax.random.fold_in(key, number) if blocks > 1 else key, state, size)

    if not schedule.keep_draws and draws > _SLOTS:
        return _summarise(block, state, blocks, size, draws)
    if blocks == 1:
        state, values, rates = block(state, jnp.int32(0))
    else:

        def keep(state: Any, number: Array) -> tuple[Any, tuple]:
            state, *found = block(state, number)
            return state, tuple(found)

        state, (values, rates) = lax.scan(keep, state, jnp.arange(blocks, dtype=jnp.int32))
        values = jnp.moveaxis(values, 0, -2).reshape(*values.shape[1:-1], -1)
        rates = jax.tree.map(lambda x: x[-((draws - 1) // size + 1) :].mean(0), rates)
    values = values[..., -draws:]
    offsets = values - values[:, :1, :1]
    mean, std = values[:, 0, 0] + offsets.mean((1, 2)), offsets.std((1, 2), ddof=1)
    return state, Record(values, mean, std, diagnose(values, exact_ranks=False), rates)


def _summarise(
    block: Callable, state: Any, blocks: int, size: int, draws: int
) -> tuple[Any, Record]:
    """Keep, for each of a fixed number of stretches of a chain, one draw and two running sums."""
    stretch, kept = -(-draws // _SLOTS), -(-draws // size)
    _, values, rates = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, state, jnp.int32(0)))
    # A stretch that is cut short goes in the last slot, and dropped draws go past the end.
    empty = jnp.zeros((*values.shape[:-1], _SLOTS + 1), values.dtype)

    def fold(number: Array, carry: tuple) -> tuple:
        state, origin, sample, sums, squares, all_rates = carry
        state, values, rates = block(state, number)
        at = number * size + jnp.arange(size, dtype=jnp.int32) - (blocks * size - draws)
        origin = jnp.where(at[0] <= 0, values[:, :1, -1:], origin)
        slot, offsets = jnp.where(at < 0, _SLOTS + 1, at // stretch), values - origin
        return (
            state,
            origin,
            sample.at[..., jnp.where(at % stretch == 0, slot, _SLOTS + 1)].set(values, mode="drop"),
            sums.at[..., slot].add(offsets, mode="drop"),
            squares.at[..., slot].add(offsets**2, mode="drop"),
            jax.tree.map(lambda x, y: x + jnp.where(at[-1] < 0, 0, y) / kept, all_rates, rates),
        )

    start = state, values[:, :1, :1], empty, empty, empty, rates
    state, origin, sample, sums, squares, rates = lax.fori_loop(
        jnp.int32(0), jnp.int32(blocks), fold, start
    )
    count, whole = float(values.shape[1] * draws), draws // stretch
    mean = sums.sum((1, 2)) / count
    std = jnp.sqrt((squares.sum((1, 2)) - count * mean**2) / (count - 1))
    sample = sample[..., :whole]
    found = diagnose(sample, exact_ranks=False)._replace(
        mcse=error_of_mean(sums[..., :whole] / stretch)
    )
    return state, Record(sample, origin[:, 0, 0] + mean, std, found, rates)
