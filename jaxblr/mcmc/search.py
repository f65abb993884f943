"""Search for the modes of a posterior: fit a frame, scout around it, and fit again from a lead."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxblr.mcmc.fitting import first_frame, judge, refine
from jaxblr.mcmc.frame import Frame
from jaxblr.mcmc.modes import Mode
from jaxblr.mcmc.peaks import peak_widths
from jaxblr.mcmc.scouts import Report, find_landmarks, scout
from jaxblr.mcmc.target import LogDensity


class Fitted(NamedTuple):
    """The frame of the main mode, all the modes that were found, and what that frame misses."""

    frame: Frame
    modes: Float[Array, "modes numbers"]
    has_rival: Bool[Array, ""]
    misses_tail: Bool[Array, ""]
    unsettled: Bool[Array, ""]
    status: Int[Array, ""]


def most_modes(target: LogDensity) -> int:
    """How many to look for. Normal errors and a log-concave prior leave β one mode for each σ."""
    prior = target.prior
    if target.robust is not None or not prior.beta.is_log_concave:
        return 8
    return 1 if prior.knows_sigma else 3


class _Search(NamedTuple):
    table: Array
    best: Array
    attempts: Array
    going: Array
    report: Report


def fit_frame(target: LogDensity) -> Fitted:
    """Fit from least squares, and again from any point that no fit accounts for."""
    target, most = lax.stop_gradient(target), most_modes(target)
    first = first_frame(target)
    marks = find_landmarks(target, first)
    start = Mode(first, first.shift, jnp.full_like(first.shift, -jnp.inf))

    @jax.jit
    def look(best: Array, table: Array, others: Array, tried: Array) -> Report:
        frame = Mode.unpacked(best, first).frame
        return scout(target.around(frame.origin), frame, marks, table, others, tried)

    def attempt(search: _Search) -> _Search:
        number = search.attempts
        found = refine(target, _start_at(target, start, search.report.lead, number > 0))
        # A frame within a few roundings of its centre cannot say how much mass it has.
        spread, eps = jnp.linalg.norm(found.frame.basis, axis=1), jnp.finfo(target.dtype).eps
        resolved = (spread > 8 * eps * jnp.abs(found.frame.origin[: len(spread)])).all()
        log_mass = jnp.where(resolved & (found.log_mass < jnp.inf), found.log_mass, -jnp.inf)
        new, to_beat = found._replace(log_mass=log_mass).packed(), search.best[-1]
        table = lax.dynamic_update_index_in_dim(search.table, new, number, 0)
        best = jnp.where((number == 0) | (log_mass > to_beat), new, search.best)
        report = look(best, table, jnp.where(number > 0, number + 1, 0), search.report.tried)
        # A lead's density only hints at the mass of its mode, so the bar is low at first.
        is_new = (number == 0) | (log_mass > to_beat + 1)
        going = report.promise > jnp.where(is_new, -15, -8) - len(spread)
        return _Search(table, best, number + 1, going & (number + 1 < most), report)

    best, zero = start.packed(), jnp.int32(0)
    table = jnp.tile(best[None], (most, 1))
    blank = jax.tree.map(jnp.zeros_like, look.eval_shape(best, table, zero, jnp.array(False)))
    search = _Search(table, best, zero, jnp.array(True), blank._replace(lead=first.origin))
    table, best, _, _, report = lax.while_loop(lambda search: search.going, attempt, search)
    mode = Mode.unpacked(best, first)
    has_rival, misses_tail, unsettled = report.verdict
    return Fitted(mode.frame, table, has_rival, misses_tail, unsettled, judge(target, mode))


def _start_at(target: LogDensity, start: Mode, lead: Array, narrows: Array) -> Mode:
    """The frame of least squares at a lead, narrowed so as not to smooth a spike away."""
    frame, prior, p = start.frame, target.prior.beta, target.beta_size
    factor = jnp.full_like(frame.share, 1 / 32)
    if not prior.is_log_concave and prior.transform is None:
        beta, slope = target.beta_walls.forward(lead[:p])
        spread = jnp.linalg.norm(frame.basis[:p], axis=1)
        width = peak_widths(functools.partial(prior.profile, beta), beta[None], spread)[0]
        factor = factor.at[:p].min(width * jnp.exp(-slope) / spread)
    factor = jnp.where(narrows, factor, 1)
    basis, inverse = frame.basis * factor[:, None], frame.inverse / factor[None]
    frame = frame._replace(origin=lead, basis=basis, inverse=inverse)
    return Mode(frame, start.log_volume + jnp.log(factor).sum(), start.log_mass)
