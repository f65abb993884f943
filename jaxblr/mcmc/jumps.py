"""A kernel for posteriors with several modes, or with a spike beside a shoulder.

Every move draws a few tries, and resamples among them and the present point by their weights, as
in multiple-try Metropolis. There is nothing to tune. A chain's state is the values themselves
(β, log ν, log σ), since any map of them would round away a narrow spike.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, PRNGKeyArray

from jaxblr.core.floats import matvec, nonzero
from jaxblr.mcmc import surrogate
from jaxblr.mcmc.fitting import first_frame
from jaxblr.mcmc.frame import product
from jaxblr.mcmc.modes import Mode, choose
from jaxblr.mcmc.scouts import prior_components
from jaxblr.mcmc.surrogate import Conditional, NormalMixture, Squares, responsibilities
from jaxblr.mcmc.target import LogDensity

# The tries of most moves, and of the move of one coefficient.
_TRIES, _FEW_TRIES = 8, 4
# The share of a coefficient's tries that come from a Cauchy law, in case the stand-in misleads.
_DEFENCE = 0.25

# From columns of coefficients to whole columns of values.
Completion = Callable[[Float[Array, "p m"]], Float[Array, "size m"]]


def _resample(log_weights: Float[Array, " m"], uniform: Array) -> Array:
    """The number of a try. The first is the present point, which is kept if none has weight."""
    log_weights = jnp.nan_to_num(log_weights, nan=-jnp.inf, neginf=-jnp.inf)
    return choose(jnp.exp(log_weights - log_weights.max()), uniform)


def _window(uniform: Array) -> Float[Array, " tries"]:
    """Consecutive whole numbers, rolled so that 0, which is any one of them, comes first."""
    own = jnp.floor(_TRIES * uniform)
    return (np.arange(_TRIES, dtype=uniform.dtype) + own) % _TRIES - own


def _try_mixture(
    mixture: NormalMixture, cauchy: tuple[Array, Array], here: Array, uniform: Array
) -> tuple[Array, Array]:
    """`here` and tries from a mixture or a Cauchy law, with their log densities under the two."""
    chances = jnp.nan_to_num(jax.nn.softmax(mixture.log_weight))
    chances = (1 - _DEFENCE) * (0.85 * chances + 0.15 / len(chances))
    part = choose(jnp.append(chances, _DEFENCE), uniform[0])
    own = jnp.minimum(part, len(chances) - 1)
    normal = mixture.centre[own] + mixture.width[own] * ndtri(uniform[1])
    wild = cauchy[0] + cauchy[1] * jnp.tan(math.pi * (uniform[1] - 0.5))
    x = jnp.append(here, jnp.where(part == own, normal, wild))
    terms = mixture._replace(log_weight=jnp.log(chances / math.sqrt(2 * math.pi))).log_terms(x)
    tail = jnp.log(_DEFENCE / math.pi / cauchy[1]) - jnp.log1p(((x - cauchy[0]) / cauchy[1]) ** 2)
    return x, jax.nn.logsumexp(jnp.concatenate([terms, tail[None]]), 0)


class Jumps(NamedTuple):
    """The kernel for one data set. `target` is anchored at its main mode."""

    target: LogDensity
    modes: Mode
    prior: NormalMixture
    likelihoods: Squares
    """The stand-in at each mode."""

    @classmethod
    def build(cls, target: LogDensity, modes: Mode) -> "Jumps":
        first, p = first_frame(target), target.beta_size
        origin = modes.at(jnp.argmax(modes.log_mass)).frame.origin
        peaks, target = prior_components(target, first), target.around(origin)
        frames = jax.tree.map(
            lambda each, one: jnp.concatenate([each, one[None]]), modes.frame, first
        )
        spans = jnp.abs(frames.origin - origin[None])[:, :p] + 4 * jnp.linalg.norm(
            frames.basis[:, :p], axis=2
        )
        span = jnp.where(jnp.append(modes.matters, True)[:, None], spans, 0).max(0)
        likelihoods = lax.map(
            lambda at: surrogate.as_squares(target, target.point(at[:, None])), modes.frame.origin
        )
        return cls(target, modes.mended(), surrogate.as_normals(target, peaks, span), likelihoods)

    def noise(self, chains: int, key: PRNGKeyArray, steps: int) -> dict[str, Array]:
        """Uniform numbers for each move of each chain."""
        size, p, dtype = self.target.size, self.target.beta_size, self.target.dtype
        shapes = {
            "mode": (size + 3, _TRIES),
            "lines": (size - p + 1, 3),
            "direction": (len(self.modes.frame.share[0]),),
            "scalars": (size - p, 3, _TRIES),
            "choices": (6,),
            "coefficients": (2, p),
            "one by one": (p * (not self.target.prior.beta.is_log_concave), 3, _FEW_TRIES),
        }
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        uniform = jax.random.uniform(
            key, (steps, chains, ends[-1]), dtype, jnp.finfo(dtype).eps / 4
        )
        parts = zip(shapes.items(), jnp.split(uniform, ends[:-1], -1), strict=True)
        return {name: part.reshape(steps, chains, *shape) for (name, shape), part in parts}

    def step(self, uniform: dict[str, Array], values: Float[Array, " size"]) -> tuple[Array, Array]:
        """All the moves of one chain, and whether any changed it."""
        number, start = choose(self.modes.chances, uniform["choices"][0]), values
        values = self._between_modes(uniform["mode"], values)
        values = self._along_lines(uniform["lines"], uniform["direction"], number, values)
        values = self._between_scalar_components(uniform["scalars"], values)
        values = self._coefficients(uniform, number, values)
        return values, (values != start).any().astype(values.dtype)

    def _between_modes(self, uniform: Array, values: Array) -> Array:
        """Tries from the frames of all the modes."""
        target = self.target
        positions = jnp.concatenate(
            [target.position_of(values[:, None]), self.modes.sample(uniform[1:])], 1
        )
        tries, log_jacobian = target.values_at(positions)
        tries = tries.at[:, 0].set(values)
        weights = target.of_values(tries) + log_jacobian - self.modes.log_prob(positions)
        # On a bound a chain has no position, and cannot be proposed. So it does not leave either.
        chosen = jnp.where(
            jnp.isfinite(positions[:, 0]).all(), _resample(weights, uniform[0, 0]), 0
        )
        return tries[:, chosen]

    def _along_lines(self, uniform: Array, noise: Array, number: Array, values: Array) -> Array:
        """Random walks with steps of many sizes: of β in a random direction, then of ν and of σ."""
        target, p, frame = self.target, self.target.beta_size, self.modes.at(number).frame
        along = ndtri(noise)
        if frame.has_sigma:
            along *= lax.rsqrt(frame.conditional(values[-1:] - frame.origin[-1:])[1][:, 0])
        direction = jnp.pad(matvec(frame.basis[:p], along) / math.sqrt(p), (0, target.size - p))
        axes = jnp.eye(target.size, dtype=values.dtype)[p:] * self._scalar_spreads(number)[:, None]

        def walk(values: Array, line: tuple[Array, Array]) -> tuple[Array, None]:
            direction, uniform = line
            steps = _window(uniform[0]) * jnp.exp(3 * uniform[1] - 2)
            tries = values[:, None] + direction[:, None] * steps[None]
            return tries[:, _resample(target.of_values(tries), uniform[2])], None

        return lax.scan(walk, values, (jnp.concatenate([direction[None], axes]), uniform))[0]

    def _scalar_spreads(self, number: Array | int) -> Float[Array, " size-p"]:
        frame, p = self.modes.at(number).frame, self.target.beta_size
        return jnp.append(jnp.linalg.norm(frame.basis[p:], axis=1), frame.spread)[
            : self.target.size - p
        ]

    def _between_scalar_components(self, uniform: Array, values: Array) -> Array:
        """Where the prior of ν or of σ is a mixture, tries from its components."""
        target, p = self.target, self.target.beta_size
        for k, (density, power) in enumerate(target.prior.scalars):
            if density.is_mixture:
                centre, width = (
                    x[:, 0] for x in density.components(*[jnp.ones_like(values[:1])] * 3)
                )
                centre = jnp.maximum(centre, width / 2)
                logs = NormalMixture(
                    0 * centre, jnp.log(centre) / power, width / centre / abs(power)
                )
                cauchy = (
                    target.initial_position[p + k],
                    jnp.maximum(
                        self._scalar_spreads(0)[k], lax.rsqrt(target.least_squares.count + 1)
                    ),
                )
                x, log_density = _try_mixture(logs, cauchy, values[p + k], uniform[k])
                tries = jnp.tile(values[:, None], (1, len(x))).at[p + k].set(x)
                values = tries[
                    :, _resample(target.of_values(tries) - log_density, uniform[k, 2, 0])
                ]
        return values

    def _holding_scalars(self, values: Array, uniform: Array) -> tuple[Completion, Array]:
        """How ν and σ go with moves of β, and a σ that those moves leave alone.

        Half of the time σ follows the size of the residuals, which all but integrates it out.
        """
        target, p = self.target, self.target.beta_size
        log_sigma = target.anchor.log_sigma if target.prior.knows_sigma else values[-1]

        def held(beta: Array) -> Array:
            return jnp.concatenate([beta, jnp.tile(values[p:, None], (1, beta.shape[1]))])

        if target.prior.knows_sigma or target.robust is not None:
            return held, log_sigma

        def log_size(beta: Array) -> Array:
            squares = target.least_squares.sum_of_squares(beta) / nonzero(
                target.least_squares.count
            )
            return jnp.where(
                uniform < 0.5, jnp.log(nonzero(squares)) / 2 - target.anchor.log_sigma, 0
            )

        log_sigma -= log_size(values[:p, None])[0]
        return lambda beta: held(beta).at[-1].set(log_sigma + log_size(beta)), log_sigma

    def _coefficients(self, uniform: dict[str, Array], number: Array, values: Array) -> Array:
        """Draw a component for each coefficient. Move them all together, and then one by one."""
        target, p, choices = self.target, self.target.beta_size, uniform["choices"]
        complete, log_sigma = self._holding_scalars(values, choices[1])
        squares = jax.tree.map(lambda x: x[number] * jnp.exp(-log_sigma), self.likelihoods)
        shares = jnp.exp(responsibilities(self.prior, values[:p, None])[..., 0])
        component = jax.vmap(choose, (1, 0))(shares, uniform["coefficients"][0])
        given, mean, inverse = surrogate.condition(
            squares, self.prior, component, target.anchor.beta
        )

        # The tries lie on an ellipse through the chain, as in elliptical slice sampling.
        angles = 2 * math.pi / _TRIES * _window(choices[2])[None]
        angles *= jnp.minimum(jnp.exp(2 - 5 * choices[3]), 1)
        axis = given.narrowing * matvec(given.root, ndtri(uniform["coefficients"][1]))
        beta = values[:p, None] + (values[:p] - mean)[:, None] * (jnp.cos(angles) - 1)
        beta += axis[:, None] * jnp.sin(angles)
        z = product(inverse, (beta - mean[:, None]) / given.narrowing[:, None])
        tries = complete(beta).at[:, 0].set(values)
        weights = target.of_values(tries) + (z**2).sum(0) / 2
        weights += _own(responsibilities(self.prior, beta), component).sum(0)
        values = tries[:, _resample(weights, choices[4])]
        if target.prior.beta.is_log_concave:
            return values

        def one(carry: tuple[Array, Conditional], at: tuple[Array, Array]) -> tuple[Any, None]:
            return self._one_coefficient(*at, *carry, squares, complete, choices[5] < 0.2), None

        turns = jnp.arange(p, dtype=jnp.int32), uniform["one by one"]
        return lax.scan(one, (values, given), turns)[0][0]

    def _one_coefficient(
        self, j: Array, uniform: Array, values: Array, given: Conditional, squares: Squares,
        complete: Completion, alone: Array,
    ) -> tuple[Array, Conditional]:  # fmt: skip
        """Redraw a coefficient and its component. Unless it is `alone`, the others make up."""
        target, beta = self.target, values[: self.target.beta_size]
        own, mixture = (
            jnp.arange(len(beta), dtype=j.dtype) == j,
            jax.tree.map(lambda x: x[:, j], self.prior),
        )
        direction = jnp.where(own, 1, jnp.where(alone, 0, given.direction(j) * given.narrowing**2))

        # Along the line, all but the coefficient's own prior make one normal observation of it.
        centre = jnp.where(own, target.anchor.beta, given.centre)
        width = jnp.where(own, 4 * mixture.width.max(), given.width)
        slopes = jnp.concatenate([matvec(squares.factor, direction), direction / width])
        gaps = jnp.concatenate(
            [matvec(squares.factor, beta) - squares.target, (beta - centre) / width]
        )
        precision = (slopes**2).sum()
        mean = beta[j] - (slopes * gaps).sum() / precision

        posterior, cauchy = (
            mixture.times_normal(mean, precision),
            (mean, 1.5 * lax.rsqrt(precision)),
        )
        x, log_density = _try_mixture(posterior, cauchy, beta[j], uniform)
        moved = jnp.where(
            own[:, None], x[None], beta[:, None] + direction[:, None] * (x - beta[j])[None]
        )
        tries, shares = complete(moved).at[:, 0].set(values), responsibilities(self.prior, moved)
        weights = target.of_values(tries) - log_density
        weights += jnp.where(own[:, None], 0, _own(shares, given.component)).sum(0)
        chosen = _resample(weights, uniform[2, 0])
        component = choose(jnp.exp(shares[:, j, chosen]), uniform[2, 1])
        rest = jnp.where(jnp.append(jnp.zeros_like(own), own), 0, slopes**2).sum()
        return tries[:, chosen], given.switched(j, component, self.prior, rest)


def _own(values: Float[Array, "components p m"], component: Array) -> Float[Array, "p m"]:
    return jnp.take_along_axis(values, component[None, :, None], 0)[0]
