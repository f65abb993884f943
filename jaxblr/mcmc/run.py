"""Run a sampler on a batch of data sets, and thin each as far as it needs."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxblr.core import limits
from jaxblr.core.batching import (
    Shape,
    Window,
    chunk_elements,
    even_size,
    map_windows,
    one_at_a_time,
    redo_where,
)
from jaxblr.core.inputs import check_rows
from jaxblr.core.limits import check_count
from jaxblr.core.platforms import host_device, platform
from jaxblr.core.programs import compiled
from jaxblr.core.status import Status
from jaxblr.mcmc.diagnostics import MIN_DRAWS, MIN_ESS
from jaxblr.mcmc.draws import ChainState, Draws
from jaxblr.mcmc.interface import Pace, Sampler, Settings, least_ess
from jaxblr.mcmc.joint import HierarchicalPrior, Prior
from jaxblr.mcmc.problem import prepare
from jaxblr.mcmc.progress import reporting
from jaxblr.mcmc.sampler import Metropolis

Method = Literal["auto", "independence", "hmc", "jumps", "random_walk"]

# A run that works on this many numbers takes seconds, and is compiled to report its progress.
_LONG = 2**26
# With at most this many numbers in the data and steps in the chains, a run takes milliseconds.
_SHORT = 2**13


def run_mcmc(
    key: PRNGKeyArray,
    prior: Prior | HierarchicalPrior,
    X: Float[ArrayLike, "... n p"],
    y: Float[ArrayLike, "... n"],
    num_chains: int = 4,
    num_draws: int = 1000,
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    method: Method = "auto",
    num_warmup: int | None = None,
    thin: int | None = None,
    state: Any = None,
    keep_draws: bool = True,
    return_row_precision: bool = False,
    progress: bool | None = None,
) -> Draws:
    """Draw from the posterior of each data set, with no tuning asked of the caller.

    Check `.status`: it is 0 only where R-hat is under 1.01 and there are 400 effective draws, in
    the bulk and in the tails of every parameter. `lasso` and `horseshoe` bring their own Gibbs
    sampler, which is thinned as far as it needs.

    Args:
        method: "auto" tries independence proposals, and gives each data set that they do not fit
            Hamiltonian moves, or jumps if it has several modes, thinned as far as it needs. The
            others run one kernel as it is, but that "hmc" too jumps where there are modes.
        num_warmup: Draws to drop. By default 23 for independence proposals, 100 for jumps and
            300 otherwise.
        thin: The least steps for each draw. By default 1, but 2 for the Gibbs sampler and twice
            the dimension for the random walk.
        state: The `.state` of a run with the same model and method, to go on with no warm-up.
        keep_draws: False keeps only summaries, in memory that does not grow with `num_draws`.
        return_row_precision: Give each row's posterior mean precision, as an outlier score.
        progress: By default, a long run outside `jit` shows its progress on standard error.

    >>> from jaxblr import independent
    >>> X = jnp.stack([jnp.ones(100), jnp.linspace(-1, 1, 100)], 1)
    >>> y = 2 * X[:, 1] + 0.1 * jax.random.normal(jax.random.key(0), (100,))
    >>> draws = run_mcmc(jax.random.key(1), independent(beta=lambda b: -jnp.abs(b)), X, y)
    >>> draws.beta.shape, int(draws.status), round(float(draws.mean[1]), 1)
    ((4, 1000, 2), 0, 2.0)
    """
    if method not in get_args(Method):
        raise ValueError(f"method must be one of {get_args(Method)}, not {method!r}")
    if return_row_precision and getattr(prior, "row_precision", None) is None:
        raise ValueError("return_row_precision needs a prior with unknown row_precision")
    if state is not None and type(state) is not getattr(prior, "state_type", ChainState):
        raise TypeError("state must be the .state of an earlier run with this prior")
    settings = Settings(
        check_count("num_chains", num_chains, 1, limits.MAX_CHAINS)
        if state is None
        else state.position.shape[-1],
        check_count("num_draws", num_draws, MIN_DRAWS, limits.MAX_DRAWS),
        None if num_warmup is None else check_count("num_warmup", num_warmup, 0, limits.MAX_DRAWS),
        None if thin is None else check_count("thin", thin, 1, limits.MAX_THIN),
        method,
        bool(keep_draws),
        bool(return_row_precision),
        state is not None,
    )
    staged = isinstance(_probe(key), jax.core.Tracer)
    shown, data = False if staged else progress, (X, y, precision, mask)
    steps = settings.num_chains * settings.num_draws * (settings.thin or 1)
    short = not staged and max(np.size(X), np.size(y), steps) <= _SHORT
    short &= platform().on_host
    with reporting("sampling", 1, bool(shown)):
        first = _program(_first_pass, short)
        main, draws, extras = first(key, prior, *data, state, settings, shown)
        traced = isinstance(extras, jax.core.Tracer)
        if not traced:
            extras = np.asarray(extras)
            main.complain()
    if method == "independence":
        return draws
    rows = (None,) * 4 if getattr(prior, "row_precision", None) is None else data
    if traced:
        return _remaining_passes(key, main, draws, extras, settings, *rows)

    # From Python, the later passes are compiled and run only if some data set needs them.
    for number, sampler in enumerate(main.in_turn()):
        label, attempt = sampler.pace.label, np.int32(0)
        while needed := int(np.count_nonzero(extras[number])):
            with reporting(label, -(-needed // _group(sampler, draws, settings)), bool(shown)):
                again = _program(_next_pass, short)
                given = draws, extras[number:], attempt, settings, shown
                draws, later, attempt = again(key, sampler, *given, *rows)
                extras, label = np.concatenate([extras[:number], later]), "thinning further"
    return draws


@functools.cache
def _program(function: Callable[..., Any], short: bool) -> Callable[..., Any]:
    """A pass, compiled. On a CPU, LLVM's higher levels cost a short run seconds and gain nothing.

    JAX takes such options only for an outermost `jit`.
    """
    options = {"xla_backend_optimization_level": 1} if short else None
    return compiled("settings", "shown", compiler_options=options)(function)


@jax.jit
def _probe(key: PRNGKeyArray) -> Array:
    """A tracer under `jit`, and under a `vmap` over keys."""
    return jax.random.key_data(key).sum()


def _rebatch(tree: Any, old: Shape, new: Shape) -> Any:
    return jax.tree.map(lambda x: x.reshape(new + x.shape[len(old) :]), tree)


def _with_progress(settings: Settings, shown: bool | None, work: int, share: float) -> Settings:
    """Report progress if asked to, or if the work on one draw of each chain makes a long run."""
    long = work * settings.num_chains * settings.num_draws * (settings.thin or 1) >= _LONG
    # Compiled code reports through a callback, which JAX runs on its CPU backend.
    reports = (long if shown is None else shown) and host_device() is not None
    return settings._replace(progress=share if reports else 0.0)


def _each(function: Any, numbers: Array, states: Any) -> Any:
    """`vmap` over some data sets, but for a single one, whose loops are faster without it."""
    arguments = numbers, jax.tree.map(lambda x: x[numbers], states)
    if len(numbers) > 1:
        return jax.vmap(function)(*arguments)
    return _rebatch(function(*_rebatch(arguments, (1,), ())), (), (1,))


def _first_pass(
    key: PRNGKeyArray,
    prior: Prior | HierarchicalPrior,
    X: ArrayLike,
    y: ArrayLike,
    precision: ArrayLike | None,
    mask: ArrayLike | None,
    state: Any,
    settings: Settings,
    shown: bool | None,
) -> tuple[Sampler, Draws, Int[Array, "samplers total"]]:
    """Begin every data set. Gives its extra thinning under each sampler: 0 if it needs none."""
    rows = check_rows(X, y, precision, mask)
    n, p = rows.X.shape[-2:]
    sizes = settings.num_chains, settings.num_kept, settings.thinning(p + 2)
    limits.check_run(*sizes, p + 2, p * min(n, p))
    if isinstance(prior, HierarchicalPrior):
        sampler = prior.sampler(rows, settings.method)
    else:
        sampler = Metropolis(prepare(prior, rows))
    batch, total = sampler.batch_shape, math.prod(sampler.batch_shape)
    if total == 0:
        raise ValueError(f"the batch has shape {batch}, with no data set in it")
    if state is not None and state.status.shape != batch:
        raise ValueError(f"state has batch shape {state.status.shape}, but the data have {batch}")
    steps = min(settings.num_draws * (settings.thin or 1), 2048)
    # The diagnostics hold several copies of each number.
    limit = chunk_elements() // (4 * settings.num_chains * steps * sampler.cost)
    chunks = -(-total // even_size(total, limit))
    settings = _with_progress(settings, shown, total * sampler.cost, 1 / chunks)
    states = _rebatch(state, batch, (total,))

    def of_chunk(sets: Window) -> Draws:
        return _each(lambda *own: sampler.begin(key, *own, settings), sets.indices, states)

    draws, sampler = map_windows(of_chunk, total, limit), sampler.holding(None)
    state = draws.state
    extras = [jnp.where(one.takes(state), state.extra_thinning, 0) for one in sampler.in_turn()]
    return sampler, _rebatch(draws, (total,), batch), jnp.stack(extras)


def _in_unison(sampler: Sampler) -> bool:
    """Whether later passes gain by running many data sets at once."""
    return platform().parallel or sampler.pace.in_unison


def _group(sampler: Sampler, draws: Draws, settings: Settings) -> int:
    """How many data sets a later pass runs at once. Each waits for the slowest of its group."""
    if not _in_unison(sampler):
        return 1
    numbers = settings.num_chains * (
        16 * sampler.cost + settings.num_kept * draws.mean.shape[-1] // 2
    )
    return even_size(draws.status.size, min(1024, chunk_elements() // numbers))


def _next_pass(
    key: PRNGKeyArray,
    sampler: Sampler,
    draws: Draws,
    extras: Int[Array, "samplers total"],
    attempt: Int[Array, ""],
    settings: Settings,
    shown: bool | None,
    X: ArrayLike | None,
    y: ArrayLike | None,
    precision: ArrayLike | None,
    mask: ArrayLike | None,
) -> tuple[Draws, Int[Array, "samplers total"], Int[Array, ""]]:
    """Sample each data set whose first `extras` is not 0, and find those of the passes to come."""
    group, pace, extra = _group(sampler, draws, settings), sampler.pace, extras[0]
    sampler = sampler.holding(None if X is None else check_rows(X, y, precision, mask))
    batch, total = sampler.batch_shape, len(extra)
    settings = _with_progress(settings, shown, pace.steps * total * sampler.cost, 1.0)
    draws = _rebatch(draws, batch, (total,))
    # The data sets that only fill a group make no steps.
    states = draws.state._replace(extra_thinning=extra)

    def of_set(number: Array, state: Any) -> Draws:
        return sampler.sample(key, number, attempt, state, settings)

    filler = jnp.argmin(extra).astype(jnp.int32)
    draws = redo_where(extra > 0, lambda sets: _each(of_set, sets, states), draws, group, filler)
    retries = settings.retries & (attempt + 1 < pace.attempts)
    extras = extras.at[0].set(jnp.where(retries, _further(draws, extra, pace), 0))
    for fallback in sampler.in_turn()[1:]:
        handed_over = fallback.takes(draws.state).astype(jnp.int32)
        extras = extras.at[1].set(jnp.where(extra > 0, handed_over, extras[1]))
    return _rebatch(draws, (total,), batch), extras, attempt + 1


@compiled("settings")
def _remaining_passes(
    key: PRNGKeyArray,
    main: Sampler,
    draws: Draws,
    extras: Array,
    settings: Settings,
    *rows: Any,
) -> Draws:
    """All later passes as loops, for a caller who cannot look at which are needed."""

    def again(sampler: Sampler, carry: tuple) -> tuple:
        draws, extras, attempt = carry
        return _next_pass(key, sampler, draws, extras, attempt, settings, False, *rows)

    def remaining() -> Draws:
        found, later = draws, extras
        for sampler in main.in_turn():
            start, step = (found, later, jnp.int32(0)), functools.partial(again, sampler)
            found, later, _ = lax.while_loop(lambda carry: carry[1][0].any(), step, start)
            later = later[1:]
        return found

    if _in_unison(main):
        return remaining()
    return one_at_a_time(lambda: lax.cond(extras.any(), remaining, lambda: draws))


def _further(draws: Draws, extra: Array, pace: Pace) -> Int[Array, " total"]:
    """The thinning that promises four times the effective draws that convergence asks for."""
    more = extra * jnp.clip(4 * MIN_ESS / least_ess(draws), 2, 8).astype(jnp.int32)
    more = jnp.minimum(more, pace.most_thinning)
    hopeful = (draws.status == Status.NOT_CONVERGED) & (draws.rhat.max(-1) < pace.worst_rhat)
    return jnp.where(hopeful & (more > extra), more, 0)
