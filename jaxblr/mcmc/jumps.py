"""A kernel for posteriors with several modes, or with a spike beside a shoulder.

Every move draws a few tries, and resamples among them and the present point by their weights, as
in multiple-try Metropolis. There is nothing to tune. A chain's state is the values themselves
(β, log ν, log σ), since any map of them would round away a narrow spike.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, PRNGKeyArray

from jaxblr.core.floats import matvec
from jaxblr.mcmc import surrogate
from jaxblr.mcmc.coefficient_moves import CoefficientMoves
from jaxblr.mcmc.fitting import first_frame
from jaxblr.mcmc.modes import Mode, choose
from jaxblr.mcmc.surrogate import NormalMixture, StandIn
from jaxblr.mcmc.target import LogDensity
from jaxblr.mcmc.tries import FEW_TRIES, TRIES, resample, try_mixture, window


class Jumps(NamedTuple):
    """The kernel for one data set. `target` is anchored at its main mode."""

    target: LogDensity
    modes: Mode
    stand_in: StandIn | None
    """None where the prior has no spikes, so that the frames of the modes are enough."""

    @classmethod
    def build(cls, target: LogDensity, modes: Mode) -> "Jumps":
        prior, main = target.prior, target.around(modes.at(jnp.argmax(modes.log_mass)).frame.origin)
        if prior.beta.is_log_concave and not any(part.is_mixture for part, _ in prior.scalars):
            return cls(main, modes.mended(), None)
        return cls(main, modes.mended(), surrogate.stand_in(main, first_frame(target), modes))

    def noise(self, chains: int, key: PRNGKeyArray, steps: int) -> dict[str, Array]:
        """Uniform numbers for each move of each chain."""
        size, p, dtype = self.target.size, self.target.beta_size, self.target.dtype
        shapes = {
            "mode": (size + 3, TRIES),
            "lines": (size - p + 1, 3),
            "direction": (len(self.modes.frame.share[0]),),
            "scalars": (size - p, 3, TRIES),
            "choices": (6,),
            "coefficients": (2, p),
            "one by one": (p * (not self.target.prior.beta.is_log_concave), 3, FEW_TRIES),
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
        if self.stand_in is not None:
            likelihood = jax.tree.map(lambda x: x[number], self.stand_in.likelihoods)
            moves = CoefficientMoves(self.target, self.stand_in.prior, likelihood)
            values = moves.step(uniform, values)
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
        chosen = jnp.where(jnp.isfinite(positions[:, 0]).all(), resample(weights, uniform[0, 0]), 0)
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
            steps = window(uniform[0]) * jnp.exp(3 * uniform[1] - 2)
            tries = values[:, None] + direction[:, None] * steps[None]
            return tries[:, resample(target.of_values(tries), uniform[2])], None

        return lax.scan(walk, values, (jnp.concatenate([direction[None], axes]), uniform))[0]

    def _scalar_spreads(self, number: Array | int) -> Float[Array, " size-p"]:
        frame, p = self.modes.at(number).frame, self.target.beta_size
        spreads = jnp.append(jnp.linalg.norm(frame.basis[p:], axis=1), frame.spread)
        return spreads[: self.target.size - p]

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
                x, log_density = try_mixture(logs, cauchy, values[p + k], uniform[k])
                tries = jnp.tile(values[:, None], (1, len(x))).at[p + k].set(x)
                values = tries[:, resample(target.of_values(tries) - log_density, uniform[k, 2, 0])]
        return values
