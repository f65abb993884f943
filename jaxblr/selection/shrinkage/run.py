"""Run the chains of a batch, and thin each data set as far as it needs."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from jaxblr.exact.inputs import check_rows, compiled
from jaxblr.exact.status import Status
from jaxblr.mcmc.chains import run_chains, stepwise
from jaxblr.mcmc.diagnostics import MIN_ESS
from jaxblr.mcmc.draws import Draws
from jaxblr.mcmc.problem import first_failure
from jaxblr.mcmc.progress import reporting
from jaxblr.mcmc.run import each, rebatch, with_progress
from jaxblr.mcmc.sampler import Settings
from jaxblr.numerics.batching import chunk_elements, even_size, redo_where
from jaxblr.selection.shrinkage import kernel
from jaxblr.selection.shrinkage.design import Design, Original, Problem, prepare
from jaxblr.selection.shrinkage.kernel import Kernel, Walkers
from jaxblr.selection.shrinkage.scales import FAMILIES

if TYPE_CHECKING:
    from jaxblr.selection.shrinkage.priors import ShrinkagePrior

_WARMUP = 300
_FIRST_THINNING = 2
_MAX_THINNING = 128
_ATTEMPTS = 4


class ShrinkageState(NamedTuple):
    """Where the chains stopped and how they were tuned. Give it to `run_mcmc` to go on."""

    walkers: Walkers
    leading: Int[Array, "*batch k"]
    thin: Int[Array, "*batch"]
    """The steps that were made for each draw."""
    status: Int[Array, "*batch"]
    """The status before any draw was made."""


class Plan(NamedTuple):
    """What shapes the program."""

    settings: Settings
    family: str
    order: tuple[int, ...]
    """The columns, with the flat ones first."""
    shown: bool | None


def run(
    key: PRNGKeyArray,
    prior: "ShrinkagePrior",
    data: tuple,
    state: Any,
    settings: Settings,
    shown: bool | None,
) -> Draws:
    """What `run_mcmc` does with a shrinkage prior."""
    if settings.method != "auto":
        raise ValueError(f"the {prior.family} has its own Gibbs sampler: leave method as 'auto'")
    if state is not None:
        if not isinstance(state, ShrinkageState):
            raise TypeError("state must be the .state of an earlier run with this prior")
        settings = settings._replace(num_chains=state.walkers.tau.shape[-1])
    problem, state = _begin(key, prior, *data, state, settings=settings)
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((key, problem, state)))
    if not traced and np.all(problem.lacks_intercept):
        raise ValueError(
            f"column 0 of X is not an intercept. Tell {prior.family}() which columns not to "
            "shrink, as unpenalised=[...] or unpenalised=None, or put a column of ones first."
        )
    p = problem.original.sizes.shape[-1] - 1
    order = tuple(np.concatenate(prior.columns(p)).tolist())
    plan = Plan(settings, prior.family, order, False if traced else shown)
    hopeful = settings.num_chains * settings.num_draws >= 4 * MIN_ESS
    attempts = _ATTEMPTS if hopeful and settings.thin is None and not settings.resumed else 1

    def attempt(number: ArrayLike, carry: tuple[Draws, Array]) -> tuple[Draws, Array]:
        return _attempt(key, problem, *carry, number, plan=plan)

    carry = _blank(problem, state, plan=plan)
    if traced:
        return lax.fori_loop(jnp.int32(0), jnp.int32(attempts), attempt, carry)[0]
    for number in range(attempts):
        groups = -(-np.count_nonzero(carry[1]) // _group(problem, settings))
        if groups:
            with reporting("thinning further" if number else "sampling", groups, bool(shown)):
                carry = jax.block_until_ready(attempt(np.int32(number), carry))
    return carry[0]


@compiled("settings")
def _begin(
    key: PRNGKeyArray,
    prior: "ShrinkagePrior",
    X: ArrayLike,
    y: ArrayLike,
    precision: ArrayLike | None,
    mask: ArrayLike | None,
    state: ShrinkageState | None,
    settings: Settings,
) -> tuple[Problem, ShrinkageState]:
    problem = prepare(prior, check_rows(X, y, precision, mask))
    code = problem.status

    def start(number: Array, design: Design) -> tuple[Walkers, Array]:
        own = jax.random.fold_in(jax.random.fold_in(key, number), _ATTEMPTS)
        walkers = kernel.start(own, design, settings.num_chains)
        return walkers, kernel.leading_columns(design, walkers.activity)

    found = jax.vmap(start)(jnp.arange(code.size, dtype=jnp.int32), problem.design)
    thin = jnp.full_like(code, settings.thin or _FIRST_THINNING)
    fresh = ShrinkageState(*rebatch(found, (code.size,), code.shape), thin, code)
    if state is None:
        return problem, fresh
    if state.status.shape != code.shape:
        raise ValueError(
            f"state has batch shape {state.status.shape}, but the data have {code.shape}"
        )
    old, new = state.walkers.theta, fresh.walkers.theta
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise ValueError("state comes from a run with other parameters or another dtype")
    leading = state.leading if state.leading.shape == fresh.leading.shape else fresh.leading
    code = first_failure((code != 0, code), (state.status != 0, state.status))
    thin = thin if settings.thin else state.thin
    return problem, ShrinkageState(state.walkers, leading, thin, code)


def _work(problem: Problem) -> int:
    """How many numbers a step of one chain works on."""
    rows, p = problem.design.matrix.shape[-2:]
    return (rows + 2) * (p + 2)


def _group(problem: Problem, settings: Settings) -> int:
    """How many data sets run at once. Each waits for the slowest of its group."""
    kept = settings.num_draws if settings.keep_draws else min(settings.num_draws, 1000)
    size = 16 * _work(problem) + kept * (problem.original.sizes.shape[-1] + 1) // 2
    return even_size(problem.status.size, chunk_elements() // (settings.num_chains * size))


def _of_group(
    key: PRNGKeyArray, problem: Problem, states: ShrinkageState, plan: Plan, attempt: Array
) -> Any:
    def of_set(number: Array, *parts: Any) -> Draws:
        own = jax.random.fold_in(jax.random.fold_in(key, number), attempt)
        return _sample(own, *parts, plan=plan)

    parts = problem.design, problem.original, states
    return lambda numbers: each(of_set, numbers, *jax.tree.map(lambda x: x[numbers], parts))


@compiled("plan")
def _blank(problem: Problem, state: ShrinkageState, plan: Plan) -> tuple[Draws, Array]:
    """A result with no draws in it yet, and the thinning of the first attempt."""
    settings, batch, p = plan.settings, problem.status.shape, len(plan.order)

    def blank(*shape: int) -> Array:
        return jnp.full(batch + shape, jnp.nan, problem.design.target.dtype)

    chains = settings.num_chains
    values = blank(p + 2, chains, settings.num_draws if settings.keep_draws else 0)
    found = _as_draws(values, [blank(p + 2)] * 6, blank(chains), state.status, state, plan)
    return found, jnp.where(state.status == 0, state.thin, 0).ravel()


@compiled("plan")
def _attempt(
    key: PRNGKeyArray, problem: Problem, draws: Draws, thin: Array, number: Array, plan: Plan
) -> tuple[Draws, Array]:
    """Sample each data set whose `thin` is not 0, and find the thinning of its next attempt."""
    batch, total = problem.status.shape, problem.status.size
    work = total * _work(problem) * (1 if plan.settings.thin else _FIRST_THINNING)
    plan = plan._replace(settings=with_progress(plan.settings, plan.shown, work, 1.0))
    draws = rebatch(draws, batch, (total,))
    of_group = _of_group(key, problem, draws.state._replace(thin=thin), plan, number)
    draws = redo_where(thin > 0, of_group, draws, _group(problem, plan.settings))
    # Aim at four times the effective draws that convergence asks for.
    ess = jnp.minimum(draws.ess_bulk, draws.ess_tail).min(-1)
    factor = jnp.clip(4 * MIN_ESS / ess, 2, 8)
    more = jnp.minimum(jnp.ceil(thin.astype(ess.dtype) * factor).astype(jnp.int32), _MAX_THINNING)
    hopeful = (draws.status == Status.NOT_CONVERGED) & (more > thin) & (ess > 0)
    return rebatch(draws, (total,), batch), jnp.where(hopeful, more, 0)


def _sample(key: PRNGKeyArray, design: Design, original: Original, state: Any, plan: Plan) -> Draws:
    """Warm up and run the chains of one data set."""
    settings, family, dtype = plan.settings, FAMILIES[plan.family], design.target.dtype
    warmup, back = settings.warmup(_WARMUP), np.argsort(plan.order)
    schedule = settings.schedule(warmup, 8 * len(back))
    schedule = schedule._replace(block=min(schedule.block, max(warmup // 6, 8) if warmup else 50))
    randomness = kernel.randomness(design, family, settings.num_chains)

    def observe(at: Walkers) -> Array:
        return jnp.concatenate([at.gamma, at.sigma[:, None], at.tau[:, None]], 1)

    def advance(key: PRNGKeyArray, carry: tuple, draws: int) -> tuple[tuple, Array, Array]:
        walkers, leading, done = carry
        # Only a block that is dropped whole tunes, and it is not thinned in full.
        tuning, (first, second) = done + draws <= warmup, jax.random.split(key)
        if design.is_wide:
            leading = jnp.where(tuning, kernel.leading_columns(design, walkers.activity), leading)
        rate = jnp.where(tuning, 2 * lax.rsqrt(done.astype(dtype) + 100), 0)
        thin = jnp.where(tuning, (state.thin + 3) // 4, state.thin)
        step = Kernel.build(design, family, leading, rate).step
        walkers, seen, rates = stepwise(step, observe, thin, randomness)(first, walkers, draws)
        seen = seen.transpose(1, 0, 2).reshape(seen.shape[1], -1)
        noise = seen[-2:-1] * jax.random.normal(second, (len(original.top), seen.shape[1]), dtype)
        beta = original.coefficients(seen[:-2], noise)[back]
        values = jnp.concatenate([beta, (original.y_norm * seen[-2:-1]) ** 2, seen[-1:]])
        return (walkers, leading, done + draws), values.reshape(len(values), -1, draws), rates

    first = state.walkers, state.leading, jnp.int32(0)
    (walkers, leading, _), record = run_chains(key, advance, first, schedule)
    rounding = original.rounding(record.mean[np.array(plan.order)])
    precise = jnp.isfinite(record.mean).all() & (rounding <= 0.1 * jnp.sqrt(record.mean[-2]))
    status = first_failure(
        (~precise, Status.IMPRECISE), (~record.diagnostics.converged.all(), Status.NOT_CONVERGED)
    )
    rhat, bulk, tail, mcse = record.diagnostics
    found = record.draws, [record.mean, record.std, mcse, rhat, bulk, tail], record.rates
    found = jax.tree.map(lambda x: jnp.where(precise, x, jnp.nan), found)
    return _as_draws(*found, status, state._replace(walkers=walkers, leading=leading), plan)


def _as_draws(
    values: Array, summaries: list[Array], rates: Array, status: Array, state: Any, plan: Plan
) -> Draws:
    kept: Any = (None,) * 3
    if plan.settings.keep_draws:
        beta = jnp.moveaxis(values[..., :-2, :, :], -3, -1)
        kept = beta, values[..., -2, :, :], values[..., -1, :, :]
    found = kept[0], kept[1], None, None, *summaries, rates, 0 * rates, status, state
    return Draws(*found, global_scale=kept[2])  # type: ignore[misc, arg-type]
