"""Search for the modes of a posterior: fit a frame, scout around it, and fit again from a lead."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxblr.mcmc.fitting import first_frame, judge, refine
from jaxblr.mcmc.frame import Frame
from jaxblr.mcmc.modes import Mode
from jaxblr.mcmc.peaks import peak_widths
from jaxblr.mcmc.scouts import Report, find_landmarks, scout
from jaxblr.mcmc.target import LogDensity


class Fitted(NamedTuple):
    """The frame of the main mode, all the modes that were found, and what that frame misses."""

    frame: Frame
    modes: Mode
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
    start: Mode
    modes: Mode
    attempts: Array
    going: Array
    report: Report


def fit_frame(target: LogDensity) -> Fitted:
    """Fit from least squares, and again from any point that no fit accounts for."""
    target, most = lax.stop_gradient(target), most_modes(target)
    first = first_frame(target)
    marks = find_landmarks(target, first)
    start = Mode(first, first.shift, jnp.full_like(first.shift, -jnp.inf))
    modes = jax.tree.map(lambda x: jnp.broadcast_to(x, (most, *x.shape)), start)

    @jax.jit
    def look(frame: Frame, modes: Mode, others: Array, tried: Array) -> Report:
        return scout(target.around(frame.origin), frame, marks, modes, others, tried)

    def attempt(search: _Search) -> _Search:
        found, number = refine(target, search.start), search.attempts
        # A frame within a few roundings of its centre cannot say how much mass it has.
        spread, eps = jnp.linalg.norm(found.frame.basis, axis=1), jnp.finfo(target.dtype).eps
        resolved = (spread > 8 * eps * jnp.abs(found.frame.origin[: len(spread)])).all()
        usable = resolved & (found.log_mass < jnp.inf)
        found = found._replace(log_mass=jnp.where(usable, found.log_mass, -jnp.inf))
        modes = jax.tree.map(lambda each, one: each.at[number].set(one), search.modes, found)
        best = modes.at(jnp.argmax(modes.log_mass))
        report = look(best.frame, modes, number + (number > 0), search.report.tried)
        # A lead's density only hints at the mass of its mode, so the bar is low at first.
        is_new = (number == 0) | (found.log_mass > search.modes.log_mass.max() + 1)
        going = report.promise > jnp.where(is_new, -15, -8) - len(spread)
        going &= number + 1 < most
        again = _narrow(target, start, report.lead)
        return _Search(again, modes, number + 1, going, report)

    blank = look.eval_shape(first, modes, jnp.int32(0), jnp.array(False))
    search = _Search(
        start, modes, jnp.int32(0), jnp.array(True), jax.tree.map(jnp.zeros_like, blank)
    )
    _, modes, _, _, report = lax.while_loop(lambda search: search.going, attempt, search)
    best = modes.at(jnp.argmax(modes.log_mass))
    has_rival = (report.misses_mode & modes.matters & (modes.log_mass > -jnp.inf)).any()
    return Fitted(
        best.frame, modes, has_rival, report.misses_tail, report.unsettled, judge(target, best)
    )


def _narrow(target: LogDensity, start: Mode, lead: Array) -> Mode:
    """The frame of least squares at a lead, narrowed so as not to smooth a spike away."""
    frame, prior, p = start.frame, target.prior.beta, target.beta_size
    factor = jnp.full_like(frame.share, 1 / 32)
    if not prior.is_log_concave and prior.transform is None:
        beta, slope = target.beta_walls.forward(lead[:p])
        spread = jnp.linalg.norm(frame.basis[:p], axis=1)
        width = peak_widths(functools.partial(prior.profile, beta), beta[None], spread)[0]
        factor = factor.at[:p].min(width * jnp.exp(-slope) / spread)
    basis, inverse = frame.basis * factor[:, None], frame.inverse / factor[None]
    frame = frame._replace(origin=lead, basis=basis, inverse=inverse)
    return Mode(frame, start.log_volume + jnp.log(factor).sum(), start.log_mass)
