"""One Metropolis-Hastings step of one chain."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxblr.core.batching import select
from jaxblr.core.floats import matvec


class MetropolisState(NamedTuple):
    """Where a chain is, and the log density there."""

    position: Any
    logdensity: Float[Array, ""]


class MetropolisInfo(NamedTuple):
    """The probability that a step had of being accepted, and whether it was."""

    acceptance_rate: Float[Array, ""]
    is_accepted: Bool[Array, ""]


@runtime_checkable
class Proposal(Protocol):
    """A proposal Q that brings its own Hastings term."""

    def sample(self, key: PRNGKeyArray, position: Any) -> Any:
        """Draw from Q(· given `position`)."""

    def log_prob(self, proposed: Any, position: Any) -> Array:
        """log Q(`proposed` given `position`), up to a constant that depends on neither."""


def metropolis_init(position: Any, logdensity_fn: Callable[[Any], Array]) -> MetropolisState:
    """The state of a chain at `position`, which is an array or a pytree of arrays."""

    def as_float(leaf: ArrayLike) -> Array:
        return jnp.asarray(leaf, jnp.result_type(leaf, float))

    if isinstance(position, list) and all(isinstance(x, int | float) for x in position):
        position = jnp.asarray(position)
    position = jax.tree.map(as_float, position)
    value = as_float(logdensity_fn(position))
    if value.shape:
        raise ValueError(
            f"logdensity_fn must return a scalar, not shape {value.shape}. "
            "A step is for one chain: use jax.vmap for several."
        )
    return MetropolisState(position, value)


def metropolis_step(
    key: PRNGKeyArray,
    state: MetropolisState,
    logdensity_fn: Callable[[Any], Array],
    proposal: ArrayLike | Proposal,
) -> tuple[MetropolisState, MetropolisInfo]:
    """Propose θ′, and accept it with probability min(1, π(θ′)Q(θ | θ′) / π(θ)Q(θ′ | θ)).

    `proposal` is a `Proposal`, or the scale of a Gaussian random walk on the flattened position:
    a scalar, a vector of standard deviations, or the lower Cholesky factor of a covariance.
    A proposal whose log density is NaN or infinite is rejected.

    >>> normal = lambda x: -0.5 * jnp.sum(x**2)
    >>> state = metropolis_init(jnp.zeros(2), normal)
    >>> state, info = metropolis_step(jax.random.key(0), state, normal, 1.5)
    >>> bool(state.logdensity == normal(state.position))
    True
    """
    flat, unravel = ravel_pytree(state.position)
    if isinstance(proposal, Proposal):
        move_key, accept_key = jax.random.split(key)
        proposed = unravel(
            ravel_pytree(proposal.sample(move_key, state.position))[0].astype(flat.dtype)
        )
        hastings = jnp.sum(
            proposal.log_prob(state.position, proposed)
            - proposal.log_prob(proposed, state.position)
        )
        slack = jax.random.exponential(accept_key, dtype=flat.dtype)
    else:
        noise, slack = normals_and_slack(key, flat.shape, flat.dtype)
        proposed = unravel(flat + _scaled(jnp.asarray(proposal, flat.dtype), noise))
        hastings = jnp.zeros((), flat.dtype)
    value = jnp.asarray(logdensity_fn(proposed), state.logdensity.dtype)
    info = decide(state.logdensity, value, slack, hastings)
    return select(info.is_accepted, MetropolisState(proposed, value), state), info


def normals_and_slack(key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> tuple[Array, Array]:
    """Normals of `shape` and unit exponentials of `shape[1:]`, from one call of the generator."""
    normals = jax.random.normal(key, (shape[0] + 2, *shape[1:]), dtype)
    return normals[2:], (normals[0] ** 2 + normals[1] ** 2) / 2


def decide(old: Array, new: Array, slack: Array, hastings: ArrayLike = 0.0) -> MetropolisInfo:
    """The Metropolis-Hastings rule, for log densities and a unit exponential `slack`."""
    # A chain that starts outside the support takes the first proposal inside it.
    ratio = new - jnp.where(jnp.isnan(old), -jnp.inf, old) + jnp.asarray(hastings, new.dtype)
    ratio = jnp.where(jnp.isfinite(new) & ~jnp.isnan(ratio), ratio, -jnp.inf)
    return MetropolisInfo(jnp.exp(jnp.minimum(ratio, 0)), ratio > -slack.astype(new.dtype))


def _scaled(scale: Array, noise: Float[Array, " d"]) -> Float[Array, " d"]:
    d = len(noise)
    if scale.shape not in [(), (d,), (d, d)]:
        raise ValueError(
            f"a random walk in {d} dimensions takes a scale of shape (), ({d},) or ({d}, {d}), "
            f"not {scale.shape}"
        )
    return matvec(scale, noise) if scale.ndim == 2 else scale * noise
