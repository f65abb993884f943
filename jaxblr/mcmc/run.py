"""Run chains on a batch of data sets."""

import functools
import math
import operator
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxblr.exact.inputs import check_rows, compiled
from jaxblr.mcmc import sampler
from jaxblr.mcmc.diagnostics import MIN_DRAWS
from jaxblr.mcmc.draws import ChainState, Draws
from jaxblr.mcmc.joint import HierarchicalPrior, Prior
from jaxblr.mcmc.problem import Problem, first_failure, prepare
from jaxblr.mcmc.progress import reporting
from jaxblr.mcmc.sampler import Settings
from jaxblr.numerics.batching import (
    Shape,
    Window,
    chunk_elements,
    even_size,
    map_windows,
    redo_where,
)

Method = Literal["auto", "independence", "hmc", "random_walk"]

# A run that works on this many numbers takes seconds, and is compiled to report its progress.
_LONG = 2**26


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
    state: ChainState | None = None,
    keep_draws: bool = True,
    return_row_precision: bool = False,
    progress: bool | None = None,
) -> Draws:
    """Draw from the posterior of each data set, with no tuning asked of the caller.

    Check `.status`: it is 0 only where R-hat is under 1.01 and there are 400 effective draws, in
    the bulk and in the tails of every parameter. `lasso` and `horseshoe` bring their own Gibbs
    sampler, which is thinned as far as it needs unless `thin` is given.

    Args:
        method: "auto" tries independence proposals, and gives each data set that they do not fit
            Hamiltonian moves, thinned as far as it needs. The others run one kernel as it is.
        num_warmup: Draws to drop. By default 23 for independence proposals, 300 for local moves.
        thin: Steps for each draw. By default 1, or twice the dimension for the random walk.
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
    if not isinstance(prior, HierarchicalPrior) and not isinstance(state, ChainState | None):
        raise TypeError("state must be the .state of an earlier run with this prior")
    settings = Settings(
        state.normals.shape[-1]
        if isinstance(state, ChainState)
        else _count("num_chains", num_chains, 1),
        _count("num_draws", num_draws, MIN_DRAWS),
        None if num_warmup is None else _count("num_warmup", num_warmup, 0),
        None if thin is None else _count("thin", thin, 1),
        method,
        bool(keep_draws),
        bool(return_row_precision),
        state is not None,
    )
    shown = False if isinstance(_probe(key), jax.core.Tracer) else progress
    if isinstance(prior, HierarchicalPrior):
        return prior.run(key, (X, y, precision, mask), state, settings, shown)

    with reporting("sampling", 1, bool(shown)):
        draws, problem = _first_pass(
            key, prior, X, y, precision, mask, state, settings=settings, shown=shown
        )
        # From Python, local moves are compiled and run only if some data set needs them.
        traced = isinstance(draws.status, jax.core.Tracer)
        needed = 1 if traced else int(np.count_nonzero(draws.state.uses_local_moves))
    if method == "independence" or not needed:
        return draws
    with reporting("local moves", -(-needed // _group(draws.status.size)), bool(shown)):
        data = (X, y, precision, mask) if problem.prior.row_precision is not None else (None,) * 4
        draws = _second_pass(key, problem, draws, settings, False if traced else shown, *data)
        return draws if traced else jax.block_until_ready(draws)


@jax.jit
def _probe(key: PRNGKeyArray) -> Array:
    """A tracer under `jit`, and under a `vmap` over keys."""
    return jax.random.key_data(key).sum()


def _count(name: str, value: Any, least: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, and static under jit, not {value!r}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}")
    return count


def rebatch(tree: Any, old: Shape, new: Shape) -> Any:
    return jax.tree.map(lambda x: x.reshape(new + x.shape[len(old) :]), tree)


def with_progress(settings: Settings, shown: bool | None, work: int, share: float) -> Settings:
    """Report progress if asked to, or if the work on one draw of each chain makes a long run."""
    long = work * settings.num_chains * settings.num_draws * (settings.thin or 1) >= _LONG
    return settings._replace(progress=share if (long if shown is None else shown) else 0.0)


def _cost(problem: Problem) -> int:
    rows = 0 if problem.rows is None else problem.rows.y.shape[-1]
    return problem.least_squares.target.shape[-1] + 2 + rows


def each(function: Any, numbers: Array, *rest: Any) -> Any:
    """`vmap`, but for a single data set, whose loops are faster without it."""
    if len(numbers) > 1:
        return jax.vmap(function)(numbers, *rest)
    return rebatch(function(*rebatch((numbers, *rest), (1,), ())), (), (1,))


@compiled("settings", "shown")
def _first_pass(
    key: PRNGKeyArray,
    prior: Prior,
    X: ArrayLike,
    y: ArrayLike,
    precision: ArrayLike | None,
    mask: ArrayLike | None,
    state: ChainState | None,
    settings: Settings,
    shown: bool | None,
) -> tuple[Draws, Problem]:
    problem = prepare(prior, check_rows(X, y, precision, mask))
    batch, total = problem.batch_shape, math.prod(problem.batch_shape)
    if total == 0:
        raise ValueError(f"the batch has shape {batch}, with no data set in it")
    steps = min(settings.num_draws * (settings.thin or 1), 2048)
    # The diagnostics hold several copies of each number.
    limit = chunk_elements() // (4 * settings.num_chains * steps * _cost(problem))
    chunks = -(-total // even_size(total, limit))
    settings = with_progress(settings, shown, total * _cost(problem), 1 / chunks)
    if state is not None and state.status.shape != batch:
        raise ValueError(f"state has batch shape {state.status.shape}, but the data have {batch}")
    states = rebatch(state, batch, (total,))

    def of_set(number: Array, state: ChainState | None) -> Draws:
        target = problem.target(number)
        if state is None:
            state = sampler.start(target, settings)
        elif (len(state.normals), state.normals.dtype) != (target.size, target.dtype):
            raise ValueError("state comes from a run with other parameters or another dtype")
        else:
            codes = target.status, state.status
            state = state._replace(status=first_failure(*((code != 0, code) for code in codes)))
            if settings.method != "auto":
                local = jnp.array(settings.method != "independence")
                state = state._replace(uses_local_moves=local)
        run = functools.partial(sampler.sample_independently, settings=settings)
        arguments = jax.random.fold_in(key, 2 * number), target, state
        if settings.method in ("auto", "independence"):
            return run(*arguments)
        return sampler.pending(jax.eval_shape(run, *arguments), state)

    def of_chunk(sets: Window) -> Draws:
        return each(of_set, sets.indices, jax.tree.map(lambda x: x[sets.indices], states))

    return rebatch(map_windows(of_chunk, total, limit), (total,), batch), problem._replace(
        rows=None
    )


def _group(total: int) -> int:
    """How many data sets make local moves at once. Each waits for the slowest of its group."""
    return 1 if jax.default_backend() == "cpu" else min(total, 1024)


@compiled("settings", "shown")
def _second_pass(
    key: PRNGKeyArray,
    problem: Problem,
    draws: Draws,
    settings: Settings,
    shown: bool | None,
    X: ArrayLike | None,
    y: ArrayLike | None,
    precision: ArrayLike | None,
    mask: ArrayLike | None,
) -> Draws:
    problem = problem._replace(rows=None if X is None else check_rows(X, y, precision, mask))
    batch, total = problem.batch_shape, math.prod(problem.batch_shape)
    settings = with_progress(settings, shown, 256 * total * _cost(problem), 1.0)
    draws = rebatch(draws, batch, (total,))
    first, states = jax.tree.map(lambda x: x[0], draws), draws.state

    def of_set(number: Array, state: ChainState) -> Draws:
        own = jax.random.fold_in(key, 2 * number + 1)
        before = first if total == 1 else sampler.pending(first, state)
        return sampler.sample_locally(own, problem.target(number), before, settings)

    def of_group(numbers: Array) -> Draws:
        return each(of_set, numbers, jax.tree.map(lambda x: x[numbers], states))

    if total == 1:
        return rebatch(of_group(jnp.zeros(1, jnp.int32)), (1,), batch)
    needed = sampler.needs_local_moves(draws)
    return rebatch(redo_where(needed, of_group, draws, _group(total)), (total,), batch)
