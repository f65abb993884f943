"""Sample one data set: independence proposals first, and local moves where they do badly."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxblr.exact.status import Status
from jaxblr.mcmc.chains import Record, Schedule, run_chains
from jaxblr.mcmc.diagnostics import MIN_ESS, Diagnostics
from jaxblr.mcmc.draws import ChainState, Draws
from jaxblr.mcmc.fitting import fit_frame
from jaxblr.mcmc.frame import Frame
from jaxblr.mcmc.independence import dispersion, independence
from jaxblr.mcmc.lines import Jump
from jaxblr.mcmc.local import Adapting, Kernel, Rates, local_moves
from jaxblr.mcmc.problem import first_failure
from jaxblr.mcmc.target import LogDensity
from jaxblr.numerics.batching import chunk_elements, even_size

_MAX_DIVERGENCE = 0.02
_MAX_EXTRA_THINNING = 32
_ATTEMPTS = 3


class Settings(NamedTuple):
    """The arguments of `run_mcmc` that shape the program."""

    num_chains: int
    num_draws: int
    num_warmup: int | None
    thin: int | None
    method: str
    keep_draws: bool
    row_precision: bool
    resumed: bool
    progress: float = 0.0

    def thinning(self, size: int) -> int:
        return self.thin or (2 * size + 2 if self.method == "random_walk" else 1)

    def warmup(self, default: int) -> int:
        return 0 if self.resumed else default if self.num_warmup is None else self.num_warmup

    def schedule(self, dropped: int, numbers_a_step: int) -> Schedule:
        block = max(8, min(2048, chunk_elements() // (self.num_chains * numbers_a_step)))
        return Schedule(self.num_draws, dropped, block, self.keep_draws, self.progress)


def step_cost(target: LogDensity) -> int:
    """How many numbers one evaluation of the density works on."""
    return target.size + (0 if target.robust is None else target.robust.y.shape[-1])


def _evaluate(target: LogDensity, frame: Frame, z: Array) -> tuple[Array, Array]:
    """The log density of columns of normals, and the quantities there."""
    offsets, log_jacobian = frame.forward(z)
    point = target.point(frame.origin[:, None] + offsets)
    rest = [] if target.prior.knows_sigma else [target.variance(point)]
    rest += [] if point.df is None else [point.df]
    return target.at(offsets) + log_jacobian, jnp.concatenate(
        [point.beta, *(x[None] for x in rest)]
    )


def start(target: LogDensity, settings: Settings) -> ChainState:
    """Fit the frame. Normals of NaN stand for a dispersed start that is yet to be drawn."""
    fitted = fit_frame(target)
    in_rival = fitted.has_rival & (jnp.arange(settings.num_chains) % 2 == 1)
    kernel = Kernel(target.at, settings.method != "random_walk")
    return ChainState(
        fitted.frame,
        kernel.first_tuning(target.size, target.dtype),
        fitted.lines,
        jnp.where(in_rival[None], fitted.rival[:, None], jnp.nan),
        jnp.array(settings.method in ("hmc", "random_walk")),
        jnp.int32(1),
        fitted.has_rival,
        fitted.misses_tail,
        fitted.status,
    )


def sample_independently(
    key: PRNGKeyArray, target: LogDensity, state: ChainState, settings: Settings
) -> Draws:
    """Run the independence sampler, and mark the state if local moves should replace it."""
    target, thin = target.around(state.frame.origin), settings.thinning(target.size)
    # A normal prior makes the frame's conditional of β exact, and only σ needs any defence.
    exact = target.robust is None and target.prior.beta.is_normal
    unsure = int(state.frame.has_sigma) if exact else target.size
    advance = independence(lambda z: _evaluate(target, state.frame, z), thin, unsure)
    schedule = settings.schedule(settings.warmup(23), thin * step_cost(target))
    normals, record = run_chains(key, advance, state.normals, schedule)
    record = record._replace(rates=Rates(record.rates, jnp.zeros_like(record.rates)))
    draws = _report(target, state._replace(normals=normals), record, settings)
    if settings.method != "auto":
        return draws
    local = state.uses_local_moves
    if not settings.resumed:
        # A chain that lingers anywhere shows that the proposal has too little mass there.
        kept = record.draws[0].size
        local = state.has_rival | state.misses_tail | (record.rates.acceptance.mean() < 0.4)
        local |= _least_ess(draws) < 0.15 * kept
        local |= (draws.status != 0) & _could_converge(settings)
        local &= state.status == 0
    normals = jnp.where(local, state.normals, normals)
    return draws._replace(state=state._replace(normals=normals, uses_local_moves=local))


def pending(like: Draws, state: ChainState) -> Draws:
    """A result with no draws in it yet."""
    empty: Any = None
    blank = jax.tree.map(
        lambda x: jnp.full(x.shape, jnp.nan, x.dtype), like._replace(status=empty, state=empty)
    )
    return blank._replace(status=state.status, state=state)


def _least_ess(draws: Draws) -> Array:
    return jnp.minimum(draws.ess_bulk, draws.ess_tail).min()


def _could_converge(settings: Settings) -> bool:
    return settings.num_chains * settings.num_draws >= 4 * MIN_ESS


def sample_locally(
    key: PRNGKeyArray, target: LogDensity, before: Draws, settings: Settings
) -> Draws:
    """Warm up and run a local kernel. By default, thin further while that promises to converge."""
    frame = before.state.frame
    target, thin = target.around(frame.origin), settings.thinning(target.size)
    density, lines = jax.jit(lambda z: _evaluate(target, frame, z)[0]), before.state.lines
    hamiltonian = settings.method != "random_walk"
    jump = Jump(lines, frame, density) if hamiltonian and lines is not None else None
    kernel = Kernel(density, hamiltonian, jump)
    keys, warmup = jax.random.split(key, _ATTEMPTS + 1), settings.warmup(300)
    normals = _disperse(keys[0], kernel, before.state.normals)
    before = before._replace(state=before.state._replace(normals=normals))
    # The warm-up is the first six blocks, so that the kernel is compiled once.
    schedule = settings.schedule(warmup, 4 * target.size)
    schedule = schedule._replace(block=min(schedule.block, max(warmup // 6, 8) if warmup else 50))

    def attempt(carry: tuple[Draws, Array, Array]) -> tuple[Draws, Array, Array]:
        draws, extra, number = carry
        move = local_moves(kernel, warmup, thin * extra)

        def advance(key: PRNGKeyArray, at: Adapting, draws: int) -> tuple[Adapting, Array, Rates]:
            at, z, rates = move(key, at, draws)
            quantities = _evaluate(target, frame, z.reshape(len(z), -1))[1]
            return at, quantities.reshape(-1, *z.shape[1:]), rates

        at = Adapting(kernel.at(draws.state.normals), draws.state.tuning, jnp.int32(0))
        at, record = run_chains(keys[number + 1], advance, at, schedule)
        state = draws.state._replace(
            tuning=at.tuning, normals=at.walkers.position, extra_thinning=extra
        )
        draws = _report(target, state, record, settings)
        # Aim at four times the effective draws that convergence asks for. Stuck chains are let be.
        ess = _least_ess(draws)
        more = extra * jnp.clip(4 * MIN_ESS / ess, 2, 8).astype(jnp.int32)
        hopeful = (draws.status != 0) & (more <= _MAX_EXTRA_THINNING) & (number + 1 < _ATTEMPTS)
        hopeful &= (draws.rhat.max() < 1.3) & _could_converge(settings)
        retry = settings.method == "auto" and not settings.resumed
        return draws, jnp.where(hopeful & retry, more, 0), number + 1

    first = (
        before,
        jnp.where(needs_local_moves(before), before.state.extra_thinning, 0),
        jnp.int32(0),
    )
    return lax.while_loop(lambda carry: carry[1] > 0, attempt, first)[0]


def needs_local_moves(draws: Draws) -> Array:
    return draws.state.uses_local_moves & (draws.state.status == 0)


def _disperse(key: PRNGKeyArray, kernel: Kernel, normals: Array) -> Array:
    """Fill in the starts that are NaN, drawing them in as far as the support needs."""
    size, chains = normals.shape
    z = dispersion(size) * jax.random.normal(key, (size, 8, chains), normals.dtype)
    z *= jnp.array([1, 1, 1, 0.5, 0.5, 0.25, 0.1, 0], z.dtype)[None, :, None]
    values = kernel.density(z.reshape(size, -1)).reshape(8, chains)
    # Far up a steep wall no step can be integrated, and the chain would never leave.
    usable = values >= values[-1:] - 20 - 4 * size
    chosen = jnp.take_along_axis(z, jnp.argmax(usable, 0)[None, None], 1)[:, 0]
    return jnp.where(jnp.isnan(normals), chosen, normals)


def _report(target: LogDensity, state: ChainState, record: Record, settings: Settings) -> Draws:
    p, prior = len(target.anchor.beta), target.prior
    converged = record.diagnostics.converged.all()
    converged &= record.rates.divergence.mean() <= _MAX_DIVERGENCE
    converged &= ~state.misses_tail | (state.uses_local_moves & (settings.method != "random_walk"))
    converged &= ~state.has_rival | (settings.num_chains > 1)
    values, summaries = record.draws, [record.mean, record.std, *record.diagnostics]
    if prior.knows_sigma:
        known, total = prior.noise ** (2 / prior.power), values[0].size
        fixed = [known, 0, *Diagnostics(1, total, total, 0)]  # type: ignore[arg-type]
        summaries = [_insert(x, p, value) for x, value in zip(summaries, fixed, strict=True)]
        values = _insert(values, p, known)
    df = None if prior.df is None else values[-1]
    scores = _row_precision(target, values) if settings.row_precision else None
    kept = (jnp.moveaxis(values[:p], 0, -1), values[p], df) if settings.keep_draws else (None,) * 3
    mean, std, rhat, bulk, tail, mcse = summaries
    found = (*kept, scores, mean, std, mcse, rhat, bulk, tail, *record.rates)
    found = jax.tree.map(lambda x: jnp.where(state.status == 0, x, jnp.nan), found)
    status = first_failure((state.status != 0, state.status), (~converged, Status.NOT_CONVERGED))
    errors = None if target.robust is None else target.robust.errors
    return Draws(*found, status, state, errors)  # type: ignore[call-arg, arg-type]


def _insert(x: Array, at: int, value: Any) -> Array:
    return jnp.concatenate([x[:at], jnp.full_like(x[:1], value), x[at:]])


def _row_precision(target: LogDensity, values: Array) -> Array:
    """The mean over the draws of E[τᵢ given the parameters], and NaN for an absent row."""
    robust, p = target.robust, len(target.anchor.beta)
    assert robust is not None
    columns = values.reshape(len(values), -1)
    total = columns.shape[1]
    size = even_size(total, chunk_elements() // step_cost(target))

    def add(number: Array, sums: Array) -> Array:
        some = lax.dynamic_slice_in_dim(columns, number * size, size, 1)
        df = None if target.prior.df is None else some[-1]
        return sums + robust.precisions(target.anchor, some[:p], jnp.log(some[p]) / 2, df).mean(1)

    blocks = -(-total // size)
    means = lax.fori_loop(0, blocks, add, jnp.zeros_like(robust.y)) / blocks
    return jnp.where(robust.present, means, jnp.nan)
