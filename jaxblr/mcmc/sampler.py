"""Sample one data set: independence proposals first, then local moves or jumps if need be."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import register_dataclass
from jaxtyping import Array, PRNGKeyArray

from jaxblr.core.batching import Shape, chunk_elements, even_size, with_rank
from jaxblr.core.rows import Rows
from jaxblr.core.status import Status, first_failure
from jaxblr.mcmc.chains import Record, run_chains, stepwise
from jaxblr.mcmc.diagnostics import Diagnostics
from jaxblr.mcmc.draws import ChainState, Draws
from jaxblr.mcmc.frame import Frame
from jaxblr.mcmc.independence import dispersion, independence
from jaxblr.mcmc.interface import Pace, Sampler, Settings, least_ess, report, resume
from jaxblr.mcmc.jumps import Jumps
from jaxblr.mcmc.local import Adapting, Kernel, Rates, Walkers, local_moves
from jaxblr.mcmc.modes import Mode
from jaxblr.mcmc.priors import IndependentPrior
from jaxblr.mcmc.problem import Problem
from jaxblr.mcmc.search import fit_frame
from jaxblr.mcmc.target import LogDensity, Point

_MAX_DIVERGENCE = 0.02
# With this few rows, heavy tails give every exact fit to some of them a funnel with real mass.
_FEW_ROWS = 12


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Metropolis(Sampler):
    """The sampler for a prior that has a density of (β, σ²)."""

    problem: Problem
    pace = Pace("local moves", 256, in_unison=False, attempts=3, most_thinning=32, worst_rhat=1.3)

    @property
    def batch_shape(self) -> Shape:
        return self.problem.batch_shape

    @property
    def cost(self) -> int:
        rows = 0 if self.problem.rows is None else self.problem.rows.y.shape[-1]
        return self.problem.least_squares.target.shape[-1] + 2 + rows

    def holding(self, rows: Rows | None) -> Sampler:
        return type(self)(self.problem._replace(rows=rows))

    def takes(self, state: Any) -> Array:
        return state.uses_local_moves & ~state.uses_jumps & (state.status == 0)

    def in_turn(self) -> list[Sampler]:
        return [self, Jumping(self.problem)] if _can_jump(self.problem.prior) else [self]

    def begin(self, key: PRNGKeyArray, number: Array, state: Any, settings: Settings) -> Draws:
        target = self.problem.target(number)
        if state is None:
            state = _begin(target, settings)
        else:
            state = resume(state, target.size, target.dtype, target.status)
            if settings.method != "auto":
                local = jnp.array(settings.method != "independence")
                jumps = state.uses_jumps & (settings.method in ("hmc", "jumps"))
                state = state._replace(uses_local_moves=local, uses_jumps=jumps)
        run = functools.partial(_sample_independently, settings=settings)
        arguments = jax.random.fold_in(key, 2 * number), target, state
        if settings.method in ("auto", "independence"):
            return run(*arguments)
        return _pending(jax.eval_shape(run, *arguments), state)

    def sample(
        self, key: PRNGKeyArray, number: Array, attempt: Array, state: Any, settings: Settings
    ) -> Draws:
        key = jax.random.fold_in(key, 2 * number + 1)
        keys = jax.random.fold_in(key, 0), jax.random.fold_in(key, attempt + 1)
        return _sample_locally(keys, self.problem.target(number), state, settings)


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Jumping(Metropolis):
    """The sampler for the data sets that have several modes, or that defeat local moves."""

    pace = Pace("jumps", 256, in_unison=False, attempts=3, most_thinning=32, worst_rhat=1.5)

    def takes(self, state: Any) -> Array:
        return state.uses_jumps & (state.status == 0)

    def in_turn(self) -> list[Sampler]:
        return [self]

    def sample(
        self, key: PRNGKeyArray, number: Array, attempt: Array, state: Any, settings: Settings
    ) -> Draws:
        key = jax.random.fold_in(jax.random.fold_in(key, 2 * number + 1), attempt + 100)
        return _sample_by_jumps(key, self.problem.target(number), state, settings)


def _can_jump(prior: IndependentPrior) -> bool:
    """Jumps need a box for a support, and are of no use if the posterior is sure to be simple."""
    simple = prior.beta.is_log_concave and prior.row_precision is None
    if simple and (prior.knows_sigma or (prior.beta.is_flat and prior.noise.is_scale_invariant)):
        return False
    return prior.beta.transform is None


def _step_cost(target: LogDensity) -> int:
    """How many numbers one evaluation of the density works on."""
    return target.size + (0 if target.robust is None else target.robust.y.shape[-1])


def _evaluate(target: LogDensity, frame: Frame, z: Array) -> tuple[Array, Array]:
    """The log density of columns of normals, and the quantities there."""
    offsets, log_jacobian = frame.forward(z)
    return target.at(offsets) + log_jacobian, _quantities(
        target, target.point(frame.origin[:, None] + offsets)
    )


def _quantities(target: LogDensity, point: Point) -> Array:
    rest = [] if target.prior.knows_sigma else [target.variance(point)]
    rest += [] if point.df is None else [point.df]
    return jnp.concatenate([point.beta, *(x[None] for x in rest)])


def _begin(target: LogDensity, settings: Settings) -> ChainState:
    """Fit the frame. Normals of NaN stand for a dispersed start that is yet to be drawn."""
    fitted, method = fit_frame(target), settings.method
    frame, kernel = fitted.frame, Kernel(target.at, method != "random_walk")
    unknown = jnp.full((target.size, settings.num_chains), jnp.nan, target.dtype)
    # The scouts look neither for the components of a prior on σ or ν, nor for the edges of a gap.
    unscouted = any(part.is_mixture for part, _ in target.prior.scalars)
    misses_tail = fitted.misses_tail | unscouted | target.prior.beta.may_have_gaps
    jumps = (fitted.has_rival | misses_tail) & (method in ("auto", "hmc")) | (method == "jumps")
    if target.robust is not None and method == "auto":
        jumps |= (target.robust.count > target.beta_size) & (target.robust.count <= _FEW_ROWS)
    return ChainState(
        frame,
        kernel.first_tuning(target.size, target.dtype),
        fitted.modes,
        normals=unknown,
        values=unknown,
        uses_local_moves=jnp.array(method not in ("auto", "independence")),
        uses_jumps=jumps & _can_jump(target.prior),
        extra_thinning=jnp.int32(1),
        has_rival=fitted.has_rival,
        misses_tail=misses_tail,
        unsettled=fitted.unsettled,
        status=fitted.status,
    )


def _sample_independently(
    key: PRNGKeyArray, target: LogDensity, state: ChainState, settings: Settings
) -> Draws:
    """Run the independence sampler, and mark the state if local moves should replace it."""
    target, thin = target.around(state.frame.origin), settings.thinning(target.size)
    # A normal prior makes the frame's conditional of β exact, and only σ needs any defence.
    exact = target.robust is None and target.prior.beta.is_normal
    unsure = int(state.frame.has_sigma) if exact else target.size
    advance = independence(lambda z: _evaluate(target, state.frame, z), thin, unsure)
    schedule = settings.schedule(settings.warmup(23), thin * _step_cost(target))
    normals, record = run_chains(key, advance, state.normals, schedule)
    record = record._replace(rates=Rates(record.rates, jnp.zeros_like(record.rates)))
    draws = _report(target, state._replace(normals=normals), record, settings)
    if settings.method != "auto":
        return draws
    local = state.uses_local_moves
    if not settings.resumed:
        # A chain that lingers anywhere shows that the proposal has too little mass there.
        kept = record.draws[0].size
        local = (
            state.has_rival
            | state.misses_tail
            | state.uses_jumps
            | (record.rates.acceptance.mean() < 0.4)
        )
        local |= least_ess(draws) < 0.15 * kept
        local |= (draws.status != 0) & settings.could_converge
        local &= state.status == 0
        if target.prior.beta.is_mixture and _can_jump(target.prior):
            # Local moves seldom step from one component to another, and would not show it.
            state = state._replace(uses_jumps=local)
    normals = jnp.where(local, state.normals, normals)
    return draws._replace(state=state._replace(normals=normals, uses_local_moves=local))


def _pending(like: Draws, state: ChainState) -> Draws:
    """A result with no draws in it yet."""
    empty: Any = None
    blank = jax.tree.map(
        lambda x: jnp.full(x.shape, jnp.nan, x.dtype), like._replace(status=empty, state=empty)
    )
    return blank._replace(status=state.status, state=state)


def _sample_locally(
    keys: tuple[Array, Array], target: LogDensity, state: ChainState, settings: Settings
) -> Draws:
    """Warm up and run a local kernel."""
    frame, warmup = state.frame, settings.warmup(300)
    target, thin = target.around(frame.origin), settings.thinning(target.size)
    density = jax.jit(lambda z: _evaluate(target, frame, z)[0])
    kernel = Kernel(density, settings.method != "random_walk")
    move = local_moves(kernel, warmup, thin * state.extra_thinning)

    def advance(key: PRNGKeyArray, at: Adapting, draws: int) -> tuple[Adapting, Array, Rates]:
        at, z, rates = move(key, at, draws)
        quantities = _evaluate(target, frame, z.reshape(len(z), -1))[1]
        return at, quantities.reshape(-1, *z.shape[1:]), rates

    at = Adapting(_disperse(keys[0], kernel, state.normals), state.tuning, jnp.int32(0))
    schedule = settings.schedule(warmup, 4 * target.size, tunes=True)
    at, record = run_chains(keys[1], advance, at, schedule)
    state = state._replace(tuning=at.tuning, normals=at.walkers.position)
    draws = _report(target, state, record, settings)
    hands_over = settings.retries and _can_jump(target.prior)
    return draws._replace(state=state._replace(uses_jumps=(draws.status != 0) & hands_over))


def _sample_by_jumps(
    key: PRNGKeyArray, target: LogDensity, state: ChainState, settings: Settings
) -> Draws:
    """Run the kernel of `jumps`, with the chains shared out among the modes."""
    modes = Mode.unpacked(state.modes, state.frame)
    kernel, chains = Jumps.build(target, modes), settings.num_chains
    target, p = kernel.target, target.beta_size
    move = stepwise(
        jax.vmap(kernel.step),
        jnp.transpose,
        settings.thinning(target.size) * state.extra_thinning,
        functools.partial(kernel.noise, chains),
    )

    def advance(key: PRNGKeyArray, at: Array, draws: int) -> tuple[Array, Array, Rates]:
        at, seen, moved = move(key, at, draws)
        point = target.unmapped().point(seen.reshape(target.size, -1))
        return at, _quantities(target, point).reshape(seen.shape), Rates(moved, 0 * moved)

    fresh = target.values_at(modes.starts(chains))[0]
    start = jnp.where(jnp.isnan(state.values), fresh, state.values)
    schedule = settings.schedule(settings.warmup(100), 64 * (p + 4))
    at, record = run_chains(key, advance, start.T, schedule)
    return _report(target, state._replace(values=at.T), record, settings, jumps=True)


def _disperse(key: PRNGKeyArray, kernel: Kernel, normals: Array) -> Walkers:
    """Fill in the starts that are NaN, drawing them in as far as the support needs."""
    size, reach = len(normals), np.array([1, 1, 1, 0.5, 0.5, 0.25, 0.1, 0], normals.dtype)
    z = jax.random.normal(key, (len(reach), *normals.shape), normals.dtype)
    z *= dispersion(size) * reach[:, None, None]
    # One at a time they have the shape of a step, whose compiled parts they share.
    tries = lax.map(kernel.at, jnp.where(jnp.isnan(normals)[None], z, normals[None]))
    # Far up a steep wall no step can be integrated, and the chain would never leave.
    chosen = jnp.argmax(tries.logdensity >= tries.logdensity[-1:] - 20 - 4 * size, 0)
    return jax.tree.map(lambda x: jnp.take_along_axis(x, with_rank(chosen, x.ndim), 0)[0], tries)


def _report(
    target: LogDensity, state: ChainState, record: Record, settings: Settings, jumps: bool = False
) -> Draws:
    p, prior = len(target.anchor.beta), target.prior
    converged = record.diagnostics.converged.all() & ~state.unsettled
    converged &= record.rates.divergence.mean() <= _MAX_DIVERGENCE
    # No diagnostic sees mass that no chain visits. Only jumps reach it, from starts in each mode.
    converged &= ~state.misses_tail | jumps
    converged &= ~state.has_rival | (jumps and settings.num_chains > 1)
    if prior.knows_sigma:
        known, total = prior.noise ** (2 / prior.power), record.draws[0].size
        fixed = known, known, 0, Diagnostics(1, total, total, 0)  # type: ignore[arg-type]
        found = jax.tree.map(lambda x, value: _insert(x, p, value), record[:-1], fixed)
        record = Record._make((*found, record.rates))
    usable = state.status == 0
    status = first_failure((~usable, state.status), (~converged, Status.NOT_CONVERGED))
    draws = report(record, p, usable, status, state, settings.keep_draws, "df")
    if settings.row_precision:
        scores = _row_precision(target, record.draws)
        draws = draws._replace(row_precision=jnp.where(usable, scores, jnp.nan))
    return draws._replace(errors=None if target.robust is None else target.robust.errors)


def _insert(x: Array, at: int, value: Any) -> Array:
    return jnp.concatenate([x[:at], jnp.full_like(x[:1], value), x[at:]])


def _row_precision(target: LogDensity, values: Array) -> Array:
    """The mean over the draws of E[τᵢ given the parameters], and NaN for an absent row."""
    robust, p = target.robust, len(target.anchor.beta)
    assert robust is not None
    columns = values.reshape(len(values), -1)
    total = columns.shape[1]
    size = even_size(total, chunk_elements() // _step_cost(target))

    def add(number: Array, sums: Array) -> Array:
        some = lax.dynamic_slice_in_dim(columns, number * size, size, 1)
        df = None if target.prior.df is None else some[-1]
        return sums + robust.precisions(target.anchor, some[:p], jnp.log(some[p]) / 2, df).mean(1)

    blocks = -(-total // size)
    means = lax.fori_loop(0, blocks, add, jnp.zeros_like(robust.y)) / blocks
    return jnp.where(robust.present, means, jnp.nan)
