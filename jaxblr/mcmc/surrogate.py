"""A conjugate stand-in for a posterior, from which to propose moves of the coefficients.

Each coefficient's prior is replaced by a mixture of normals, and the likelihood by a normal one.
Given a component for each coefficient the stand-in is normal, as in stochastic search variable
selection (George and McCulloch, 1993). Moves are weighed by the true posterior, so a poor stand-in
costs only time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxblr.core.floats import join, matvec, nonzero
from jaxblr.linalg.kernels.householder import triangularise
from jaxblr.linalg.kernels.substitution import inverse_columns
from jaxblr.mcmc.distributions import Components
from jaxblr.mcmc.frame import Frame
from jaxblr.mcmc.modes import Mode
from jaxblr.mcmc.scouts import prior_components
from jaxblr.mcmc.target import LogDensity, Point

# A component that is not normal becomes this many normals, from its own width up to the data's.
_RUNGS = 6
# Beside the likelihood, a component this many times as narrow is as good as a point.
_SPIKE = 30


class NormalMixture(NamedTuple):
    """Mixtures of normals, with their components along the first axis. Weights may have any sum."""

    log_weight: Float[Array, "components ..."]
    centre: Float[Array, "components ..."]
    width: Float[Array, "components ..."]

    def log_terms(self, x: Float[Array, "... m"]) -> Float[Array, "components ... m"]:
        """The log of each component's part of the density, but for a constant."""
        level = self.log_weight - jnp.log(self.width)
        return (
            level[..., None] - ((x[None] - self.centre[..., None]) / self.width[..., None]) ** 2 / 2
        )

    def times_normal(self, mean: Array, precision: Array) -> "NormalMixture":
        """The posterior after one normal observation."""
        gain = precision * self.width**2
        misfit = precision * (mean - self.centre) ** 2 / (1 + gain)
        return NormalMixture(
            self.log_weight - (jnp.log1p(gain) + misfit) / 2,
            self.centre + (mean - self.centre) * gain / (1 + gain),
            self.width / jnp.sqrt(1 + gain),
        )


def as_normals(target: LogDensity, peaks: Components, span: Float[Array, " p"]) -> NormalMixture:
    """Each coefficient's prior as normals, over a `span` around the target's anchor."""
    prior, base = target.prior.beta, target.anchor.beta
    centre = jnp.where(jnp.isfinite(peaks.width), peaks.centre, base[None])
    far = span[None] + jnp.abs(centre - base[None])
    width = jnp.fmin(peaks.width, 1e3 * far)
    if not prior.is_made_of_normals:
        rungs = np.linspace(0, 1, _RUNGS).astype(base.dtype)[:, None, None]
        width = (width[None] * jnp.maximum(far / width, 4)[None] ** rungs).reshape(-1, len(base))
        centre = jnp.tile(centre, (_RUNGS, 1))
    # Each normal gets the most weight that keeps it under the prior, on its better side.
    z = np.array([0, 0.5, 1, 2], base.dtype)[:, None, None]
    points = centre[None, None] + np.stack([z, -z]) * width[None, None]
    z = (points - centre[None, None]) / width[None, None]
    room = prior.profile(base, points.reshape(-1, len(base))).reshape(points.shape) + z**2 / 2
    room = jnp.nan_to_num(room, nan=-jnp.inf, neginf=-jnp.inf).max(0)
    room = jnp.where(room > -jnp.inf, room, jnp.inf).min(0) + jnp.log(width)
    log_weight = jnp.where(jnp.isfinite(room), room, -jnp.inf)
    return NormalMixture(jnp.fmax(log_weight - log_weight.max(0)[None], -1e4), centre, width)


class Squares(NamedTuple):
    """The likelihood exp(-|factor β - target|² / 2σ²)."""

    factor: Float[Array, "p p"]
    target: Float[Array, " p"]


def as_squares(target: LogDensity, point: Point) -> Squares:
    """The likelihood itself if it is normal, and otherwise its quadratic form near one point."""
    if (robust := target.robust) is None:
        return Squares(*target.least_squares[:2])
    beta, p = point.beta[:, 0], len(point.beta)
    weights = robust.precisions(target.anchor, point.beta, point.log_sigma, point.df)[:, 0]
    weights, residuals = jnp.where(robust.present, weights, 0), robust.y - matvec(robust.X, beta)
    # Reweighting overstates the curvature. By Fisher's identity it is the variance of the score.
    score = weights * residuals * jnp.exp(-point.log_sigma[0])
    share = jnp.clip((score**2).sum() / nonzero(weights.sum()), 0.25, 1)
    rows = join(robust.X, residuals / share) * jnp.sqrt(share * weights)[:, None]
    triangle = triangularise(jnp.pad(rows, [(0, max(p + 1 - len(rows), 0)), (0, 0)]))
    return Squares(triangle[:p, :p], triangle[:p, p] + matvec(triangle[:p, :p], beta))


class StandIn(NamedTuple):
    prior: NormalMixture
    likelihoods: Squares
    """One for each mode."""


def stand_in(target: LogDensity, first: Frame, modes: Mode) -> StandIn:
    """For a target anchored at its main mode. `first` is the frame of least squares."""
    p = target.beta_size

    def reach(frame: Frame) -> Float[Array, "... p"]:
        gap = jnp.abs(frame.origin - target.initial_position)[:p]
        return gap + 4 * jnp.linalg.norm(frame.basis[:p], axis=1)

    of_modes = jnp.where(modes.matters[:, None], jax.vmap(reach)(modes.frame), 0).max(0)
    prior = as_normals(target, prior_components(target, first), jnp.maximum(of_modes, reach(first)))
    each = jax.lax.map(lambda at: as_squares(target, target.point(at[:, None])), modes.frame.origin)
    return StandIn(prior, each)


class Conditional(NamedTuple):
    """The stand-in given σ and a component for each coefficient: β = mean + `narrowing` root z.

    A spike is widened in `root` and narrowed again outside it, so that it costs no digits.
    """

    component: Int[Array, " p"]
    centre: Float[Array, " p"]
    width: Float[Array, " p"]
    least_width: Float[Array, " p"]
    root: Float[Array, "p p"]

    @property
    def narrowing(self) -> Float[Array, " p"]:
        return jnp.minimum(self.width / self.least_width, 1)

    def direction(self, j: Array) -> Float[Array, " p"]:
        """How the coefficients follow the jth, but for `narrowing`. Its own prior has no part."""
        return matvec(self.root, self.root[j]) / (self.root[j] ** 2).sum()

    def switched(
        self, j: Array, component: Array, mixture: NormalMixture, precision: Array
    ) -> "Conditional":
        """With another component for coefficient j, to which all else gives this `precision`."""
        centre, width = mixture.centre[component, j], mixture.width[component, j]
        variance = 1 / (precision + jnp.maximum(width, self.least_width[j]) ** -2)
        growth = jnp.sqrt(variance / (self.root[j] ** 2).sum())
        root = self.root + (growth - 1) * self.direction(j)[:, None] * self.root[j][None]
        return Conditional(
            self.component.at[j].set(component),
            self.centre.at[j].set(centre),
            self.width.at[j].set(width),
            self.least_width,
            root.at[j].set(growth * self.root[j]),
        )


def condition(
    squares: Squares, mixture: NormalMixture, component: Array, near: Array
) -> tuple[Conditional, Float[Array, " p"], Float[Array, "p p"]]:
    """For σ = 1: the conditional, its mean, and the inverse of its root. β lies `near` a point."""
    centre, width = (jnp.take_along_axis(x, component[None], 0)[0] for x in mixture[1:])
    widest = mixture.width.max(0)
    least = jnp.minimum(1 / (_SPIKE * jnp.linalg.norm(squares.factor, axis=0)), widest)
    base, widened = jnp.where(width < least, centre, near), jnp.maximum(width, least)
    prior = join(jnp.diag(1 / widened), (centre - base) / widened)
    data = join(squares.factor, squares.target - matvec(squares.factor, base))
    triangle = triangularise(jnp.concatenate([prior, data]))[:-1]
    found = Conditional(component, centre, width, least, inverse_columns(triangle[:, :-1]).T)
    mean = base + found.narrowing**2 * matvec(found.root, triangle[:, -1])
    return found, mean, triangle[:, :-1]


def responsibilities(mixture: NormalMixture, beta: Float[Array, "p m"]) -> Array:
    """The log probability of each component, given its coefficient."""
    return jax.nn.log_softmax(mixture.log_terms(beta), 0)
