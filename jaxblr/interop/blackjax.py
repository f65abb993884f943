"""jaxblr's kernels in the shape that BlackJAX's loops expect. BlackJAX itself is not needed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jaxtyping import Array, ArrayLike

from jaxblr.mcmc import MetropolisState, Proposal, metropolis_init, metropolis_step


class SamplingAlgorithm(NamedTuple):
    """`init(position, rng_key=None)` gives a state, and `step(key, state)` a state and its info."""

    init: Callable
    step: Callable


def metropolis(
    logdensity_fn: Callable[[Any], Array], proposal: ArrayLike | Proposal
) -> SamplingAlgorithm:
    """`metropolis_step` with this density and proposal, as a BlackJAX sampling algorithm."""

    def init(position: Any, rng_key: Any = None) -> MetropolisState:
        return metropolis_init(position, logdensity_fn)

    return SamplingAlgorithm(
        init, partial(metropolis_step, logdensity_fn=logdensity_fn, proposal=proposal)
    )
