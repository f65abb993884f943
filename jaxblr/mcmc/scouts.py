"""Try the places where a regression's posterior has a second mode, if it has one.

A prior at odds with the data can be believed, at the price of a larger σ, for one coefficient or
for all of them. Heavy-tailed errors can disown the rows of high leverage.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxblr.mcmc.frame import Frame
from jaxblr.mcmc.target import LogDensity
from jaxblr.numerics.floats import einsum, matvec

# A point is missed by a frame if the posterior exceeds it there by this much, in logs.
_EXCESS = 4.0


class Report(NamedTuple):
    """The most promising position that a frame misses, and whether it misses a given other one."""

    lead: Float[Array, " size"]
    has_lead: Bool[Array, ""]
    misses_other: Bool[Array, ""]


def scout(target: LogDensity, frame: Frame, other: Array, first: Frame) -> Report:
    """Scout for a target around the origin of its frame. `first` is that of least squares."""
    d = len(frame.share)
    # Least squares may be a mode, or a saddle with another mode beyond it.
    leads = [(first.origin - frame.origin)[:d, None] * np.array([[1, 2]], target.dtype)]
    if target.prior.beta.transform is None:
        leads.append(_towards_prior(target, frame, first))
    if frame.has_sigma:
        # As σ grows, the conditional mean moves from the data's fit to the prior's centre.
        wider = jnp.array([0.5, 1, 2, 3, 5, 8], target.dtype)
        leads.append(frame.assemble(frame.conditional(wider)[0], wider)[:d])
    offsets = jnp.concatenate([jnp.zeros_like(leads[0][:, :1]), *leads], 1)
    if frame.has_sigma:
        offsets = jnp.concatenate([offsets, jnp.zeros_like(offsets[:1])])
        squares = target.least_squares.sum_of_squares(
            target.point(frame.origin[:, None] + offsets).beta
        )
        offsets = offsets.at[-1].set(jnp.log(squares / squares[0]) / 2).at[-1, 0].set(0)
    if target.robust is not None and target.prior.beta.transform is None:
        offsets = jnp.concatenate([offsets, _without_leverage(target, frame)[:, None]], 1)
    offsets = jnp.concatenate([offsets, (other - frame.origin)[:, None]], 1)

    z = frame.backward(offsets)
    height = target.at(offsets) + frame.forward(z)[1]
    height = jnp.where(jnp.isfinite(height), height - height[0], -jnp.inf)
    missed = height + jnp.sum(z**2, 0) / 2 > _EXCESS
    promise = jnp.where(missed, height, -jnp.inf)[:-1]
    lead = frame.origin + offsets[:, jnp.argmax(promise)]
    return Report(lead, promise.max() > -15 - d, missed[-1])


def _towards_prior(target: LogDensity, frame: Frame, first: Frame) -> Float[Array, "d m"]:
    """All coefficients at the prior's peak, then each alone with the others making up for it."""
    p, prior = target.beta_size, target.prior.beta
    here, rows = frame.origin[:p], frame.basis[:p]
    values = [prior.peak(target.anchor.beta)[None]]
    if prior.may_have_modes:
        # Such a prior is scanned over what the data allow, and outwards from the present fit.
        x = np.linspace(-1, 1, min(48, 2 + 1024 // p), dtype=target.dtype)[:, None]
        values += [
            -here[None],
            first.origin[None, :p]
            + np.sinh(2.5 * x) * jnp.linalg.norm(first.basis[:p], axis=1)[None],
            here[None] + 4 * np.sinh(4 * x) * jnp.linalg.norm(rows, axis=1)[None],
        ]
    gaps = jax.vmap(target.beta_walls.nearest)(jnp.concatenate(values)) - here[None]
    directions = einsum("ik,jk->ij", frame.basis, rows / jnp.sum(rows**2, 1, keepdims=True))
    each = (directions[:, None] * gaps[None]).reshape(len(directions), -1)
    return jnp.concatenate([jnp.pad(gaps[0], (0, len(directions) - p))[:, None], each], 1)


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
