"""Try the places where a regression's posterior has another mode, if it has one.

A prior at odds with the data can be believed, at the price of a larger σ, for one coefficient or
for all of them. A mixture has a mode for each component. Heavy-tailed errors can disown some rows.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxblr.core.floats import einsum
from jaxblr.mcmc.distributions import Components
from jaxblr.mcmc.fitting import off_centre
from jaxblr.mcmc.frame import Frame
from jaxblr.mcmc.lines import compensated, lines
from jaxblr.mcmc.modes import Mode
from jaxblr.mcmc.subsets import num_without_prior, subset_fits
from jaxblr.mcmc.target import LogDensity

# A point is missed by a frame if the posterior exceeds it there by this much, in logs.
_EXCESS = 4.0
# The share of a coefficient's mass and variance that a frame may miss.
_TOLERATED = 0.02
# A missed point matters if its log density is above this, beside that at the frame's centre.
_NOTICEABLE = -6.0


class Landmarks(NamedTuple):
    """What is known of a posterior before any frame is fitted to it."""

    first: Frame
    """The frame of least squares."""
    peaks: Float[Array, "k p"] | None
    """The centres of the components of each coefficient's prior."""
    fits: Float[Array, "size m"] | None
    """Robust fits to subsets of the rows."""


def prior_components(target: LogDensity, first: Frame) -> Components:
    """Those of each coefficient's prior, as seen from the least-squares frame."""
    p = target.beta_size
    scale = jnp.linalg.norm(first.basis[:p], axis=1)
    return target.prior.beta.components(target.anchor.beta, first.origin[:p], scale)


def find_landmarks(target: LogDensity, first: Frame) -> Landmarks:
    if target.prior.beta.transform is not None:
        return Landmarks(first, None, None)
    peaks = prior_components(target, first)
    has_rows = target.robust is not None and len(target.robust.y) > 0
    fits = subset_fits(target, first, peaks) if has_rows else None
    return Landmarks(first, peaks.centre, fits)


class Report(NamedTuple):
    """What the best frame misses, and the most promising position that no frame accounts for."""

    lead: Float[Array, " size"]
    promise: Float[Array, ""]
    """The log density at the lead, beside that at the centre of the best frame."""
    tried: Bool[Array, " leads"]
    """The places that have been leads, or were close to one."""
    verdict: Bool[Array, "3"]
    """Whether the best frame misses another mode that matters; whether it misses a tail or a spike;
    and whether there is mass that no frame covers and no move of one coefficient leads to."""


def _leads(target: LogDensity, frame: Frame, marks: Landmarks) -> tuple[Array, np.ndarray, Any]:
    """Positions to try and the kind of each; and the law and the grid of any scan."""
    d, p, scan = len(frame.share), target.beta_size, None
    origin = frame.origin[:d, None]
    leads = {"centre": origin + off_centre(target, frame)[:d, None]}
    if marks.peaks is not None:
        peaks = values = target.beta_walls.position_near(marks.peaks)
        if not target.prior.beta.is_log_concave:
            law, k = lines(peaks[0], frame, marks.first), 3 * min(32, 4 + 256 // p)
            scan = law, law.place(jnp.asarray((np.arange(k)[:, None] + 0.5) / k, target.dtype))
            centre = frame.origin[None, :p]
            values = jnp.concatenate([peaks, centre + scan[1], -centre])
        moved = _one_by_one(frame, values)
        leads["one peak"], leads["scan"] = moved[:, : peaks.size], moved[:, peaks.size :]
        leads["all peaks"] = jnp.concatenate([peaks.T, jnp.tile(origin[p:], (1, len(peaks)))])
    # Least squares may be a mode, or a saddle with another mode beyond it.
    gap = marks.first.origin[:d, None] - origin
    leads["least squares"] = origin + gap * np.array([[1, 2]], target.dtype)
    if frame.has_sigma:
        # As σ grows, the conditional mean moves from the data's fit to the prior's centre.
        wider = jnp.array([0.5, 1, 2, 3, 5, 8], target.dtype)
        leads["wider"] = origin + frame.assemble(frame.conditional(wider)[0], wider)[:d]
    positions = jnp.concatenate(list(leads.values()), 1)
    if frame.has_sigma:
        positions = _with_best_sigma(target, frame, positions)
    if marks.fits is not None:
        alone = num_without_prior(p)
        leads["rows alone"], leads["rows and prior"] = marks.fits[:, :alone], marks.fits[:, alone:]
        positions = jnp.concatenate([positions, marks.fits], 1)
    return positions, np.repeat(list(leads), [x.shape[1] for x in leads.values()]), scan


def scout(
    target: LogDensity,
    frame: Frame,
    marks: Landmarks,
    table: Float[Array, "modes numbers"],
    others: Int[Array, ""],
    tried: Array,
) -> Report:
    """Scout around the best frame, for a target anchored there. `table` has `others` to heed."""
    p, prior, modes = target.beta_size, target.prior.beta, Mode.unpacked(table, frame)
    positions, kind, scan = _leads(target, frame, marks)
    centres = jax.vmap(lambda one: one.origin + off_centre(target, one))(modes.frame).T
    positions, kind = (
        jnp.concatenate([positions, centres], 1),
        np.append(kind, ["mode"] * len(table)),
    )
    point = target.point(positions)
    if scan is not None and marks.peaks is not None:
        # Near a bound, the way from a peak to its position and back may round off a spike.
        for position, value in zip(
            target.beta_walls.position_near(marks.peaks), marks.peaks, strict=True
        ):
            beta = jnp.where(positions[:p] == position[:, None], value[:, None], point.beta)
            point = point._replace(beta=beta)
    values = target.at_point(positions - frame.origin[:, None], point)

    def seen_from(frame: Frame, centre: Array) -> tuple[Array, Array, Array]:
        """Each position's normals, its log density beside the centre's, and if it is missed."""
        z = frame.backward(positions - frame.origin[:, None])
        height = (
            values
            - centre
            + frame.forward(z)[1]
            - (jnp.log(frame.spread) if frame.has_sigma else 0)
        )
        height = jnp.where(jnp.isfinite(height), height, -jnp.inf)
        return z, height, height + jnp.sum(z**2, 0) / 2 > _EXCESS

    def also_missed(number: Array, so_far: Array) -> Array:
        other = Mode.unpacked(table[number], frame).frame
        return so_far & (seen_from(other, values[-len(table) :][number])[2] | ~matters[number])

    matters = modes.matters & (modes.log_mass > -jnp.inf)
    z, height, missed = seen_from(frame, values[0])
    unexplained = missed & (kind != "mode")
    if target.robust is not None or scan is not None:
        unexplained = lax.fori_loop(jnp.int32(0), others, also_missed, unexplained)
    promise = jnp.where(unexplained & ~tried, height, -jnp.inf)
    best = jnp.argmax(promise)
    close = ((z - z[:, best, None]) ** 2).sum(0) <= 0.02 * (z[:, best] ** 2).sum()

    telling = ["rows alone", "rows and prior"] + ["one peak", "all peaks"] * (scan is not None)
    misses_tail = missed & (height > _NOTICEABLE) & np.isin(kind, telling)
    stray = (~tried & (kind == "rows alone")) | (
        kind == "all peaks"
    ) & prior.is_joint & prior.is_mixture
    rivals = missed & jnp.pad(matters, (len(kind) - len(table), 0))
    verdict = jnp.stack([rivals, misses_tail, stray & unexplained & (height > -2)]).any(1)
    if scan is not None and marks.peaks is not None:
        (law, grid), first = scan, 1 + marks.peaks.size
        along = jnp.where(missed, height, -jnp.inf)[first : first + grid.size].reshape(grid.shape)
        mass = jnp.exp(along - law.log_prob(grid)) / law.width[2:]
        share = (mass * (1 + (grid / law.width[2:]) ** 2)).mean(0) / math.sqrt(2 * math.pi)
        spikes = (height[1:first].reshape(-1, p) > _NOTICEABLE) & _are_sharp(
            target, frame, marks.peaks
        )
        verdict |= ((share > _TOLERATED) | spikes.any(0)).any() & (np.arange(3) == 1)
    return Report(positions[:, best], promise[best], tried | close, verdict)


def _are_sharp(target: LogDensity, frame: Frame, peaks: Float[Array, "k p"]) -> Bool[Array, "k p"]:
    """Whether each peak of the prior is too narrow for a local move to step onto."""
    p = peaks.shape[1]
    steps = (
        np.array([0, -0.3, 0.3], peaks.dtype)[:, None, None]
        * jnp.linalg.norm(frame.basis[:p], axis=1)[None, None]
    )
    heights = target.prior.beta.profile(target.anchor.beta, (peaks[None] + steps).reshape(-1, p))
    top, *sides = heights.reshape(3, -1, p)
    return top - jnp.fmax(*sides) > 0.7


def _one_by_one(frame: Frame, values: Float[Array, "k p"]) -> Float[Array, "d k*p"]:
    """Each coefficient at each of its values in turn, with the others making up for it."""
    d, p = len(frame.share), values.shape[1]
    directions = einsum("ik,kj->ij", frame.basis, compensated(frame, p))
    moved = (
        frame.origin[:d, None, None] + directions[:, None] * (values - frame.origin[None, :p])[None]
    )
    # The coefficient itself is not rounded, since its prior may have a spike there.
    return jnp.where(np.eye(d, p, dtype=bool)[:, None], values[None], moved).reshape(d, -1)


def _with_best_sigma(target: LogDensity, frame: Frame, positions: Float[Array, "d m"]) -> Array:
    """Give each column the σ that its residuals ask for, relative to the first column's."""
    positions = jnp.pad(positions, [(0, 1), (0, 0)])
    squares = target.least_squares.sum_of_squares(target.point(positions).beta)
    growth = jnp.where(squares[0] > 0, squares / squares[0], 1)
    return positions.at[-1].set(frame.origin[-1] + jnp.log(growth) / 2)
