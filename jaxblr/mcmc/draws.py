"""What a run returns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxblr.exact.belief import Params
from jaxblr.exact.sampling import sample_predictive
from jaxblr.mcmc.errors import Mixture
from jaxblr.mcmc.frame import Frame
from jaxblr.mcmc.local import Tuning


class ChainState(NamedTuple):
    """Where the chains stopped and how they were tuned. Give it to `run_mcmc` to go on."""

    frame: Frame
    tuning: Tuning
    modes: Float[Array, "*batch modes numbers"]
    """The frame of each mode that was found, packed into a row."""
    normals: Float[Array, "*batch size chains"]
    values: Float[Array, "*batch size chains"]
    """(β, log ν, log σ) where the chains that jump stopped; NaN before they start."""
    uses_local_moves: Bool[Array, "*batch"]
    """Whether independence proposals were replaced, by local moves or by jumps."""
    uses_jumps: Bool[Array, "*batch"]
    extra_thinning: Int[Array, "*batch"]
    """The factor by which a data set that mixed slowly was thinned beyond `thin`."""
    has_rival: Bool[Array, "*batch"]
    """Whether the posterior has other modes that matter."""
    misses_tail: Bool[Array, "*batch"]
    """Whether independence proposals would leave some of the posterior unvisited."""
    unsettled: Bool[Array, "*batch"]
    """Whether the search left a mode unfitted, so that no chain can be trusted to weigh it."""
    status: Int[Array, "*batch"]
    """The status before any draw was made."""

    @property
    def position(self) -> Float[Array, "*batch size chains"]:
        return self.normals


class Draws(NamedTuple):
    """Posterior draws, their summaries, and a status for each data set: 0 when converged.

    The summaries have one entry for each coefficient, then σ², then ν or the global scale if it is
    learned. With `keep_draws=False`, `beta`, `sigma2`, `df` and `global_scale` are None.
    """

    beta: Float[Array, "*batch chains draws p"]
    sigma2: Float[Array, "*batch chains draws"]
    df: Float[Array, "*batch chains draws"] | None
    """The errors' degrees of freedom, if they are learned."""
    row_precision: Float[Array, "*batch n"] | None
    """On request, the posterior mean of each row's unknown precision. An outlier's is small."""
    mean: Float[Array, "*batch quantities"]
    std: Float[Array, "*batch quantities"]
    mcse: Float[Array, "*batch quantities"]
    rhat: Float[Array, "*batch quantities"]
    ess_bulk: Float[Array, "*batch quantities"]
    ess_tail: Float[Array, "*batch quantities"]
    acceptance_rate: Float[Array, "*batch chains"]
    divergence_rate: Float[Array, "*batch chains"]
    status: Int[Array, "*batch"]
    state: Any
    """A `ChainState`, or the like of it from `lasso` and `horseshoe`."""
    errors: Mixture | None = None
    """The law of the unknown row precisions, if there are any."""
    global_scale: Float[Array, "*batch chains draws"] | None = None
    """The global scale τ of `lasso` or `horseshoe`."""

    @property
    def params(self) -> Params:
        """The draws of all the chains together, shaped as `sample` gives them."""
        if self.beta is None:
            raise ValueError("this run kept no draws: call run_mcmc with keep_draws=True")
        sigma2 = jnp.reshape(self.sigma2, (*self.status.shape, -1))
        return Params(jnp.reshape(self.beta, (*sigma2.shape, -1)), sigma2)

    def sample_predictive(
        self,
        key: PRNGKeyArray,
        X: Float[ArrayLike, "... m p"],
        *,
        precision: ArrayLike | None = None,
    ) -> Float[Array, "... chains draws m"]:
        """A new response at each row of X for each draw, with the errors of the model that ran."""
        beta, sigma2 = self.params
        if self.errors is None:
            y = sample_predictive(key, Params(beta, sigma2), X, precision=precision)
        else:
            first, second = jax.random.split(key)
            noise = sample_predictive(first, Params(0 * beta, sigma2), X, precision=precision)
            (*batch, draws, m), errors = noise.shape, self.errors
            if self.df is not None:
                df = jnp.broadcast_to(self.df.reshape(sigma2.shape), (*batch, draws))
                errors = errors._replace(df=jnp.moveaxis(df, -1, 0))  # type: ignore[call-arg]
            tau = jnp.moveaxis(errors.sample(second, (m, draws, *batch)), (0, 1), (-1, -2))
            mean = sample_predictive(first, Params(beta, 0 * sigma2), X)
            y = jnp.broadcast_to(mean, noise.shape) + noise / jnp.sqrt(tau)
        return y.reshape(*y.shape[:-2], *self.sigma2.shape[-2:], y.shape[-1])
