"""The fitted frame, as a proposal for `metropolis_step`."""

from typing import NamedTuple

from jaxtyping import Array, Float, PRNGKeyArray

from jaxblr.core.programs import compiled
from jaxblr.mcmc.frame import Frame
from jaxblr.mcmc.independence import draw_normals, log_proposal
from jaxblr.mcmc.search import fit_frame
from jaxblr.mcmc.target import LogDensity, over_batch


class IndependenceProposal(NamedTuple):
    """A proposal that ignores where the chain is. Build it with `independence_proposal`."""

    frame: Frame

    def sample(self, key: PRNGKeyArray, position: Array) -> Float[Array, " size"]:
        origin = self.frame.origin
        z, factor, _ = draw_normals(key, (len(origin), 1), origin.dtype, len(origin))
        return origin + self.frame.forward(z * factor)[0][:, 0]

    def log_prob(self, proposed: Float[Array, " size"], position: Array) -> Float[Array, ""]:
        z = self.frame.backward((proposed - self.frame.origin)[:, None])
        return (log_proposal(z, len(z)) - self.frame.forward(z)[1])[0]


@compiled()
def independence_proposal(density: LogDensity) -> IndependenceProposal:
    """A proposal for `metropolis_step`: the conjugate posterior with the prior taken in.

    Alone it is fast where it fits, and sticks where it does not. `run_mcmc` checks which.

    >>> import jax, jax.numpy as jnp
    >>> from jaxblr import independent, logdensity, metropolis_init, metropolis_step
    >>> density = logdensity(independent(), jnp.ones((50, 1)), jnp.linspace(0, 1, 50))
    >>> state = metropolis_init(density.initial_position, density)
    >>> _, info = metropolis_step(jax.random.key(0), state, density, independence_proposal(density))
    >>> bool(info.acceptance_rate > 0.5)
    True
    """
    return IndependenceProposal(
        over_batch(lambda one: fit_frame(one).frame, density.batch_shape)(density)
    )
