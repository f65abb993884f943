"""The Gibbs kernel as a sampler for `run_mcmc`: its start, its warm-up and its draws."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxblr.core.batching import Shape
from jaxblr.core.status import Status, first_failure
from jaxblr.mcmc.chains import Record, run_chains, stepwise
from jaxblr.mcmc.diagnostics import Diagnostics
from jaxblr.mcmc.draws import Draws
from jaxblr.mcmc.interface import Pace, Sampler, Settings, report, resume
from jaxblr.selection.shrinkage import kernel
from jaxblr.selection.shrinkage.design import Design, Original, Problem
from jaxblr.selection.shrinkage.kernel import Kernel, Walkers
from jaxblr.selection.shrinkage.scales import FAMILIES

if TYPE_CHECKING:
    from jaxblr.selection.shrinkage.priors import ShrinkagePrior

_WARMUP = 300


class ShrinkageState(NamedTuple):
    """Where the chains stopped and how they were tuned. Give it to `run_mcmc` to go on."""

    walkers: Walkers
    extra_thinning: Int[Array, "*batch"]
    """The factor by which a data set that mixed slowly was thinned beyond `thin`."""
    status: Int[Array, "*batch"]
    """The status before any draw was made."""

    @property
    def position(self) -> Float[Array, "*batch shrunk chains"]:
        return self.walkers.gamma.mT


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Gibbs(Sampler):
    """The sampler for `lasso` and `horseshoe`."""

    problem: Problem
    prior: "ShrinkagePrior"
    pace = Pace("sampling", 2, in_unison=True, attempts=4, most_thinning=64, worst_rhat=math.inf)

    @property
    def batch_shape(self) -> Shape:
        return self.problem.status.shape

    @property
    def cost(self) -> int:
        rows, p = self.problem.design.matrix.shape[-2:]
        return (rows + 2) * (p + 2)

    @property
    def order(self) -> np.ndarray:
        """The columns, with the flat ones first."""
        return np.concatenate(self.prior.columns(self.problem.original.sizes.shape[-1] - 1))

    def complain(self) -> None:
        if np.all(self.problem.lacks_intercept):
            raise ValueError(
                f"column 0 of X is not an intercept. Tell {self.prior.family}() which columns not "
                "to shrink, as unpenalised=[...] or unpenalised=None, or put an intercept first."
            )

    def _member(self, key: Array, number: Array, use: Any) -> tuple[Array, Design, Original]:
        """One data set, and its key for each `use`."""
        design, original = jax.tree.map(lambda x: x[number], self.problem[:2])
        return jax.random.fold_in(jax.random.fold_in(key, number), use), design, original

    def begin(self, key: PRNGKeyArray, number: Array, state: Any, settings: Settings) -> Draws:
        key, design, _ = self._member(key, number, self.pace.attempts)
        code, chains, p = self.problem.status.ravel()[number], settings.num_chains, len(self.order)
        if state is None:
            walkers = kernel.start(key, design, FAMILIES[self.prior.family], chains)
            state = ShrinkageState(walkers, jnp.int32(1), code)
        else:
            state = resume(state, len(design.unit), design.unit.dtype, code)

        def blank(*shape: int) -> Array:
            return jnp.full(shape, jnp.nan, design.unit.dtype)

        values, each = blank(p + 2, chains, settings.num_draws), blank(p + 2)
        record = Record(values, each, each, Diagnostics(*[each] * 4), blank(chains))
        return self._report(record, jnp.array(False), state.status, state, settings)

    def sample(
        self, key: PRNGKeyArray, number: Array, attempt: Array, state: Any, settings: Settings
    ) -> Draws:
        key, design, original = self._member(key, number, attempt)
        family, dtype = FAMILIES[self.prior.family], design.target.dtype
        warmup, back = settings.warmup(_WARMUP), np.argsort(self.order)
        thin = (settings.thin or self.pace.steps) * state.extra_thinning

        def observe(at: Walkers) -> Array:
            return jnp.concatenate([at.gamma, at.sigma[:, None], at.tau[:, None]], 1)

        def advance(key: PRNGKeyArray, carry: tuple, draws: int) -> tuple[tuple, Array, Array]:
            (walkers, done), (first, second) = carry, jax.random.split(key)
            # Only a block that is dropped whole tunes, and it is not thinned in full.
            tuning = done + draws <= warmup
            rate = jnp.where(tuning, 2 * lax.rsqrt(done.astype(dtype) + 100), 0)
            own = Kernel.build(design, family, walkers.activity, rate)
            randomness = functools.partial(own.noise, settings.num_chains)
            move = stepwise(own.step, observe, jnp.where(tuning, (thin + 3) // 4, thin), randomness)
            walkers, seen, rates = move(first, walkers, draws)
            seen = seen.transpose(1, 0, 2).reshape(seen.shape[1], -1)
            gamma, sigma, tau = seen[:-2], seen[-2:-1], seen[-1:]
            noise = sigma * jax.random.normal(second, (len(original.top), seen.shape[1]), dtype)
            beta = original.coefficients(gamma, noise)[back]
            values = jnp.concatenate([beta, (original.y_norm * sigma) ** 2, tau])
            return (walkers, done + draws), values.reshape(len(values), -1, draws), rates

        schedule = settings.schedule(warmup, 8 * len(back), tunes=True)
        (walkers, _), record = run_chains(key, advance, (state.walkers, jnp.int32(0)), schedule)
        rounding = original.rounding(record.mean[self.order])
        precise = jnp.isfinite(record.mean).all() & (rounding <= 0.1 * jnp.sqrt(record.mean[-2]))
        converged = record.diagnostics.converged.all()
        status = first_failure((~precise, Status.IMPRECISE), (~converged, Status.NOT_CONVERGED))
        return self._report(record, precise, status, state._replace(walkers=walkers), settings)

    def _report(
        self, record: Record, usable: Array, status: Array, state: Any, settings: Settings
    ) -> Draws:
        record, p = record._replace(rates=(record.rates, 0 * record.rates)), len(self.order)
        return report(record, p, usable, status, state, settings.keep_draws, "global_scale")
