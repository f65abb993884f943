"""Local moves, Hamiltonian and random-walk, and the warm-up that tunes them.

The chains of one data set are the columns of one matrix, and share their tuning.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxblr.core.batching import aligned, select
from jaxblr.core.floats import diagonal, einsum
from jaxblr.core.platforms import platform
from jaxblr.core.sharding import ignoring_mesh
from jaxblr.linalg.kernels.substitution import solve_rows
from jaxblr.mcmc.chains import Advance, piecewise, stepwise
from jaxblr.mcmc.frame import product
from jaxblr.mcmc.metropolis import MetropolisState, decide, metropolis_init, normals_and_slack

_MAX_LEAPS = 64
_LEAPS_AT_ONCE = 4


class Tuning(NamedTuple):
    """Moves are `step` times `factor` times normals. A Hamiltonian one lasts for `duration`."""

    factor: Float[Array, "size size"]
    step: Float[Array, ""]
    duration: Float[Array, ""]


class Walkers(NamedTuple):
    """The chains' positions, with the log density and, for Hamiltonian moves, its gradient."""

    position: Float[Array, "size chains"]
    logdensity: Float[Array, " chains"]
    gradient: Float[Array, "size chains"] | None


class Rates(NamedTuple):
    """For each chain, the chance of accepting a move, and whether its integrator diverged."""

    acceptance: Float[Array, " chains"]
    divergence: Float[Array, " chains"]


class Trajectory(NamedTuple):
    """A Hamiltonian move under way. The momentum is half a step ahead of the position."""

    start: Walkers
    first_momentum: Float[Array, "size chains"]
    end: Walkers
    momentum: Float[Array, "size chains"]
    step: Float[Array, "1 chains"]
    left: Int[Array, ""]
    """The leapfrog steps still to take."""


class Kernel(NamedTuple):
    """A local move on a log density of columns."""

    density: Callable[[Array], Array]
    hamiltonian: bool

    def first_tuning(self, size: int, dtype: Any) -> Tuning:
        step = 0.8 * size**-0.25 if self.hamiltonian else 2.38 / math.sqrt(size)
        return Tuning(jnp.eye(size, dtype=dtype), *(jnp.array(x, dtype) for x in (step, 1.9)))

    def at(self, position: Array) -> Walkers:
        if not self.hamiltonian:
            return Walkers(position, self.density(position), None)
        value, pull = jax.vjp(self.density, position)
        return Walkers(position, value, pull(jnp.ones_like(value))[0])

    def step(
        self, noise: tuple[Array, Array], old: Walkers, tuning: Tuning
    ) -> tuple[Walkers, Rates]:
        """One whole move."""
        normals, slack = noise
        if not self.hamiltonian:
            new = self.at(old.position + tuning.step * product(tuning.factor, normals[1:]))
            return self._accept(old, new, slack, jnp.zeros_like(slack))
        path = self.set_off(normals, old, tuning)
        path = lax.fori_loop(jnp.int32(0), path.left, lambda _, x: self._leap(x, tuning), path)
        return self._arrive(path, slack, tuning)

    def part_of_step(
        self, noise: tuple[Array, Array], path: Trajectory, tuning: Tuning
    ) -> tuple[Trajectory, Rates]:
        """A fixed number of leapfrog steps of a Hamiltonian move, which is over once none is left.

        A GPU asks the host after each turn of a loop whose length it does not know beforehand.
        """
        normals, slack = noise
        path = select(path.left == 0, self.set_off(normals, path.start, tuning), path)

        def leap(path: Trajectory, _: None) -> tuple[Trajectory, None]:
            return select(path.left > 0, self._leap(path, tuning), path), None

        path = lax.scan(leap, path, length=_LEAPS_AT_ONCE)[0]
        kept, rates = self._arrive(path, slack, tuning)
        return path._replace(start=select(path.left == 0, kept, path.start)), rates

    def set_off(self, normals: Array, start: Walkers, tuning: Tuning) -> Trajectory:
        # Steps of varied length break resonances, and the short ones get through stiff regions.
        step = tuning.step * (0.9 + 0.5 * lax.erf(normals[:1] / math.sqrt(2)))
        leaps = jnp.clip(jnp.ceil(tuning.duration / tuning.step), 1, _MAX_LEAPS).astype(jnp.int32)
        momentum = _kick(normals[1:], start, step / 2, tuning)
        return Trajectory(start, normals[1:], start, momentum, step, leaps)

    def _leap(self, path: Trajectory, tuning: Tuning) -> Trajectory:
        end = self.at(path.end.position + path.step * product(tuning.factor, path.momentum))
        momentum = _kick(path.momentum, end, path.step, tuning)
        return path._replace(end=end, momentum=momentum, left=path.left - 1)

    def _arrive(self, path: Trajectory, slack: Array, tuning: Tuning) -> tuple[Walkers, Rates]:
        last = _kick(path.momentum, path.end, -path.step / 2, tuning)
        kinetic = jnp.sum(path.first_momentum**2 - last**2, 0) / 2
        return self._accept(path.start, path.end, slack, kinetic)

    def _accept(
        self, old: Walkers, new: Walkers, slack: Array, kinetic: Array
    ) -> tuple[Walkers, Rates]:
        info = decide(old.logdensity, new.logdensity, slack, kinetic)
        error = old.logdensity - new.logdensity - kinetic
        diverged = jnp.isfinite(error) & (error > 1000) & self.hamiltonian
        kept = jax.tree.map(lambda a, b: jnp.where(*aligned(info.is_accepted, a, b)), new, old)
        return kept, Rates(info.acceptance_rate, diverged.astype(slack.dtype))


def _kick(momentum: Array, walkers: Walkers, time: Array, tuning: Tuning) -> Array:
    assert walkers.gradient is not None
    force = jnp.where(jnp.isfinite(walkers.gradient), walkers.gradient, 0)
    return momentum + time * product(tuning.factor.T, force)


class Adapting(NamedTuple):
    """Chains, their tuning, and how many blocks of draws they have made."""

    walkers: Walkers
    tuning: Tuning
    blocks: Int[Array, ""]


def local_moves(kernel: Kernel, warmup: int, thin: ArrayLike) -> Advance:
    """Advance an `Adapting`, keeping positions. The blocks within the first `warmup` draws tune it.

    The step adapts throughout them, and the covariance after each but the last. Both learn only
    from states that were accepted and from the rate at which that happened.
    """
    goal = 0.85 if kernel.hamiltonian else 0.27

    def observe(state: tuple) -> Array:
        return jnp.stack([x for x in (state[0].position, state[0].gradient) if x is not None])

    def advance(key: PRNGKeyArray, state: Adapting, draws: int) -> tuple[Adapting, Array, Rates]:
        (walkers, tuning, number), windows = state, warmup // draws
        (size, chains), dtype = walkers.position.shape, walkers.position.dtype

        def randomness(key: PRNGKeyArray, steps: int) -> tuple[Array, Array]:
            normals, slack = normals_and_slack(key, (size + 1, steps, chains), dtype)
            return normals.swapaxes(0, 1), slack

        def adapted(step: Array, count: Array, rates: Rates) -> tuple[Array, Array]:
            tuned = step * jnp.exp(2 * (count + 3) ** -0.75 * (rates.acceptance.mean() - goal))
            return jnp.where(number < windows, tuned, step), count + 1

        def move(noise: Any, state: tuple[Walkers, Array, Array]) -> tuple[tuple, Rates]:
            walkers, rates = kernel.step(noise, state[0], tuning._replace(step=state[1]))
            return (walkers, *adapted(*state[1:], rates)), rates

        def part(noise: Any, state: tuple) -> tuple[tuple, Rates, Array]:
            path, rates = kernel.part_of_step(noise, state[3], tuning._replace(step=state[1]))
            rest = select(path.left == 0, adapted(state[1], state[2], rates), state[1:3])
            return (path.start, *rest, path), rates, path.left == 0

        start = walkers, tuning.step, jnp.zeros((), dtype)
        if kernel.hamiltonian and platform().parallel:
            zeros = jnp.zeros_like(walkers.position)
            idle = Trajectory(walkers, zeros, walkers, zeros, zeros[:1], jnp.int32(0))
            found = piecewise(part, observe, thin, randomness)(key, (*start, idle), draws)
        else:
            found = stepwise(move, observe, thin, randomness)(key, start, draws)
        (walkers, step, *_), seen, rates = found
        tuning = tuning._replace(step=step)

        def refit() -> Tuning:
            new = _refit(tuning, *seen)
            if not kernel.hamiltonian:
                new = new._replace(step=kernel.first_tuning(size, dtype).step)
            return select(jnp.isfinite(new.factor).all(), new, tuning)

        if windows > 1:
            tuning = lax.cond(number < windows - 1, refit, lambda: tuning)
        return Adapting(walkers, tuning, number + 1), seen[0], rates

    return advance


def _covariance(columns: Float[Array, "size m"], worth: float) -> Float[Array, "size size"]:
    """The second moments, with the correlations shrunk as far as `worth` independent draws need."""
    size, m = columns.shape
    moments, trust = einsum("im,jm->ij", columns, columns) / m, worth / (worth + size)
    return trust * moments + (1 - trust) * jnp.diag(diagonal(moments))


def _refit(tuning: Tuning, positions: Array, gradients: Array | None = None) -> Tuning:
    """Refit the factor to the covariance C of the positions, and G of the gradients if given.

    The geometric mean of C and G⁻¹ is exact for a normal target from very few draws, and
    otherwise lies between the target's widest and its stiffest scale.
    """
    size, chains, draws = positions.shape
    identity = jnp.eye(size, dtype=positions.dtype)

    def centred(x: Array) -> Array:
        return (x - x.mean(-1, keepdims=True)).reshape(size, -1)

    worth = chains * draws / (2 if gradients is not None else 4)
    whitened = solve_rows(tuning.factor.T, centred(positions).T, transpose=True).T
    root = jnp.linalg.cholesky(_covariance(whitened, worth) + 1e-3 * tuning.step**2 * identity)
    if gradients is None:
        return tuning._replace(factor=product(tuning.factor, root))
    forces = _covariance(product(tuning.factor.T, centred(gradients)), worth)
    # By the Cramér-Rao bound these are at least 1, but for noise and for walls that exert no force.
    stiffness, axes = jnp.linalg.eigh(product(root.T, product(forces, root)))
    shrink = jnp.maximum(stiffness, 0.5) ** -0.25
    root = product(root, axes * shrink[None])
    factor = product(tuning.factor, jnp.linalg.cholesky(product(root, root.T)))
    return Tuning(
        factor, tuning.step, 1.9 * jnp.clip(jnp.sqrt(jnp.mean(shrink[-2:] ** -2)) / 1.2, 1, 4)
    )


def adapt_random_walk(
    key: PRNGKeyArray,
    position: Any,
    logdensity_fn: Callable[[Any], Array],
    num_steps: int | None = None,
) -> tuple[MetropolisState, Float[Array, "d d"]]:
    """Warm up one chain. Returns its state and a lower factor to give to `metropolis_step`.

    The scale is tuned to accept about a quarter of the steps, and the covariance to that of the
    chain. By default it takes 3,000 steps for each dimension.

    >>> _, factor = adapt_random_walk(jax.random.key(0), jnp.zeros(1), lambda x: -50 * x[0] ** 2)
    >>> bool(0.2 < factor[0, 0] < 0.8)
    True
    """
    flat, unravel = ravel_pytree(metropolis_init(position, logdensity_fn).position)
    steps, thin = 3000 * len(flat) if num_steps is None else num_steps, len(flat)
    if steps < 48 * thin:
        raise ValueError(f"num_steps must be at least {48 * thin} here, not {steps}")
    # What the density closes over may be sharded, and so must become an argument.
    traced = jax.make_jaxpr(lambda x: jnp.asarray(logdensity_fn(unravel(x)), flat.dtype))(flat)

    def warm_up(key: PRNGKeyArray, flat: Array, closed_over: list) -> tuple[Array, Array]:
        def density(x: Array) -> Array:
            return jax.core.eval_jaxpr(traced.jaxpr, closed_over, x[:, 0])[0][None]

        kernel, draws = Kernel(density, False), steps // (12 * thin)
        advance, tuning = (
            local_moves(kernel, 12 * draws, thin),
            kernel.first_tuning(thin, flat.dtype),
        )
        start, keys = (
            Adapting(kernel.at(flat[:, None]), tuning, jnp.int32(0)),
            jax.random.split(key, 12),
        )
        end, _ = lax.scan(lambda at, key: (advance(key, at, draws)[0], None), start, keys)
        return end.walkers.position[:, 0], end.tuning.step * end.tuning.factor

    flat, factor = ignoring_mesh(warm_up, key, flat, list(traced.consts))
    return metropolis_init(unravel(flat), logdensity_fn), factor
