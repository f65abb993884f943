"""Try the places where a regression's posterior has a second mode, if it has one.

A prior at odds with the data can be believed, at the price of a larger σ, for one coefficient or
for all of them. Heavy-tailed errors can disown the rows of high leverage.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxblr.core.floats import einsum, matvec
from jaxblr.mcmc.frame import Frame
from jaxblr.mcmc.lines import Lines, compensated, lines
from jaxblr.mcmc.target import LogDensity

# A point is missed by a frame if the posterior exceeds it there by this much, in logs.
_EXCESS = 4.0
# The share of a coefficient's mass and variance that a frame may miss.
_TOLERATED = 0.02


class Report(NamedTuple):
    """What a frame misses: a promising position, a given other one, or a coefficient's tail."""

    lead: Float[Array, " size"]
    has_lead: Bool[Array, ""]
    misses_other: Bool[Array, ""]
    misses_tail: Bool[Array, ""]
    lines: Lines | None


def scout(target: LogDensity, frame: Frame, other: Array, first: Frame) -> Report:
    """Scout for a target around the origin of its frame. `first` is that of least squares."""
    d, p, prior = len(frame.share), target.beta_size, target.prior.beta
    leads, scanned = [jnp.zeros((d, 1), target.dtype)], None
    if prior.transform is None:
        peak = target.beta_walls.nearest(prior.peak(target.anchor.beta))
        gaps = (peak - frame.origin[:p])[None]
        if not prior.is_log_concave:
            scanned, k = lines(peak, frame, first), 3 * min(32, 4 + 256 // p)
            grid = scanned.place(jnp.asarray((np.arange(k)[:, None] + 0.5) / k, target.dtype))
            gaps = jnp.concatenate([grid, -2 * frame.origin[None, :p], gaps])
        # Each coefficient alone, with the others making up for it; then all at the prior's peak.
        directions = einsum("ik,kj->ij", frame.basis, compensated(frame, p))
        leads.append((directions[:, None] * gaps[None]).reshape(d, -1))
        leads.append(jnp.pad(gaps[-1], (0, d - p))[:, None])
    # Least squares may be a mode, or a saddle with another mode beyond it.
    leads.append((first.origin - frame.origin)[:d, None] * np.array([[1, 2]], target.dtype))
    if frame.has_sigma:
        # As σ grows, the conditional mean moves from the data's fit to the prior's centre.
        wider = jnp.array([0.5, 1, 2, 3, 5, 8], target.dtype)
        leads.append(frame.assemble(frame.conditional(wider)[0], wider)[:d])
    offsets = jnp.concatenate(leads, 1)
    if frame.has_sigma:
        offsets = _with_best_sigma(target, frame, offsets)
    if target.robust is not None and prior.transform is None:
        offsets = jnp.concatenate([offsets, _without_leverage(target, frame)[:, None]], 1)
    offsets = jnp.concatenate([offsets, (other - frame.origin)[:, None]], 1)

    z = frame.backward(offsets)
    height = target.at(offsets) + frame.forward(z)[1]
    height = jnp.where(jnp.isfinite(height), height - height[0], -jnp.inf)
    missed = height + jnp.sum(z**2, 0) / 2 > _EXCESS
    promise = jnp.where(missed, height, -jnp.inf)[:-1]
    lead = frame.origin + offsets[:, jnp.argmax(promise)]
    misses_tail = jnp.zeros((), bool)
    if scanned is not None:
        spread = scanned.width[2:]
        mass = jnp.exp(promise[1 : 1 + k * p].reshape(k, p) - scanned.log_prob(grid)) / spread
        share = (mass * (1 + (grid / spread) ** 2)).mean(0) / math.sqrt(2 * math.pi)
        misses_tail = share.max() > _TOLERATED
    return Report(lead, promise.max() > -15 - d, missed[-1], misses_tail, scanned)


def _with_best_sigma(target: LogDensity, frame: Frame, offsets: Float[Array, "d m"]) -> Array:
    """Give each column the σ that its residuals ask for, relative to the first column's."""
    offsets = jnp.pad(offsets, [(0, 1), (0, 0)])
    squares = target.least_squares.sum_of_squares(
        target.point(frame.origin[:, None] + offsets).beta
    )
    return offsets.at[-1].set(jnp.log(jnp.where(squares[0] > 0, squares / squares[0], 1)) / 2)


def _without_leverage(target: LogDensity, frame: Frame) -> Float[Array, " size"]:
    """The least-squares fit to the rows of less than average leverage."""
    assert target.robust is not None
    p, d, residuals = target.beta_size, len(frame.share), target.anchor.residuals
    X = einsum("np,pd->nd", target.robust.X, frame.basis[:p] * jnp.exp(-target.anchor.log_sigma))
    leverage = jnp.sum(X**2, 1)
    kept = (leverage > 0) & (leverage * target.robust.count <= 1.001 * leverage.sum())
    X = jnp.where(kept[:, None], X, 0)
    gram = einsum("ni,nj->ij", X, X) + 1e-4 * jnp.eye(d, dtype=X.dtype)
    along = jnp.linalg.solve(gram, matvec(X.T, residuals))
    left = jnp.where(kept, jnp.abs(residuals - matvec(X, along)), 0)
    scale = left.sum() / (kept.sum().astype(X.dtype) - p)
    return frame.assemble(along[:, None], jnp.log(scale)[None])[:, 0]
