"""Chains over subsets of columns, by the weighted tempered Gibbs sampler of Zanella and Roberts.

Every step weighs all the models that differ from the current one by one group, and moves to one.
It leaves even a column that is certain, so that a rival can take its place. Importance weights,
which are bounded, undo that tempering.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxblr.core.floats import nonzero
from jaxblr.core.status import Status, first_failure
from jaxblr.mcmc.chains import Schedule, run_chains, stepwise
from jaxblr.mcmc.diagnostics import MAX_RHAT, MIN_ESS, diagnose
from jaxblr.selection.averaging.enumeration import systematic
from jaxblr.selection.averaging.neighbours import Fit, Walk
from jaxblr.selection.averaging.subsets import Centred, Layout, Moments, Survey
from jaxblr.selection.averaging.weights import Scorer

# The steps whose sums make one draw, and the draws after which a fit is built afresh.
STEPS, _LAP = 32, 4
# An inclusion probability whose standard error is below this needs no other proof.
_SETTLED = 1e-3


class _Draw(NamedTuple):
    """Importance-weighted sums over some steps of a chain, and one model picked by weight."""

    weight: Float[Array, ""]
    inclusion: Float[Array, " groups"]
    mean: Float[Array, " p+1"]
    """Not a sum, but the weighted mean of the coefficients. `between` is their squares about it."""
    between: Float[Array, " p+1"]
    within: Float[Array, " p+1"]
    noise: Float[Array, ""]
    model: Float[Array, " groups"]
    log_weight: Float[Array, ""]


def _step(walk: Walk, fit: Fit, draw: _Draw, uniforms: Array) -> tuple[Fit, _Draw]:
    """One move of one chain."""
    own, shrinkage, others = walk.weigh(fit)
    top = jnp.maximum(own, others.max())
    here, there = jnp.exp(own - top), jnp.exp(others - top)
    inside = jnp.where(fit.model, here, there)
    restless = min(5 / len(there), 0.5)
    rates = jnp.where(others == -jnp.inf, 0, inside + restless * (here + there))
    weight = here / (rates.sum() + restless * here)
    fitted, variance = walk.coefficients(fit)
    whole = draw.weight + weight
    # Welford's update. A draw may start from a model of no weight, far from the mean.
    gap, share = shrinkage.mean * fitted - draw.mean, weight / nonzero(whole)
    picked = uniforms[0] * whole <= weight
    draw = _Draw(
        whole,
        draw.inclusion + weight * inside / nonzero(here + there),
        draw.mean + share * gap,
        draw.between + draw.weight * share * gap**2 + weight * shrinkage.variance * fitted**2,
        draw.within + weight * shrinkage.spread * variance,
        draw.noise + weight * shrinkage.noise,
        jnp.where(picked, fit.model.astype(own.dtype), draw.model),
        jnp.where(picked, own, draw.log_weight),
    )
    # The last choice is to stay, without which the parity of the size would alternate.
    rates = jnp.append(rates, restless * here)
    running = jnp.cumsum(rates)
    group = jnp.argmax((running > uniforms[1] * running[-1]) & (rates > 0)).astype(jnp.int32)
    return walk.flip(fit, jnp.where(rates[group] > 0, group, len(there))), draw


def sample_models(
    key: PRNGKeyArray, data: Centred, scorer: Scorer, layout: Layout, num_best: int, num_kept: int,
    chains: int, draws: int,
) -> Survey:  # fmt: skip
    """Survey the models of one data set with `chains` chains of `draws` draws each."""
    data, scorer = lax.stop_gradient((data, scorer))
    walk, dtype, groups = Walk(data, scorer, layout), data.root.dtype, len(layout.groups)
    p = len(layout.owner)
    lengths = _Draw._make((1, groups, p + 1, p + 1, p + 1, 1, groups, 1))

    def unpack(values: Array) -> _Draw:
        parts = jnp.split(values, np.cumsum(lengths)[:-1])
        return _Draw._make(x[0] if k in (0, 5, 7) else x for k, x in enumerate(parts))

    def run(uniforms: Array, fit: Fit) -> tuple[Fit, Array]:
        """One draw of one chain."""
        start = fit, unpack(jnp.zeros(sum(lengths), dtype))
        (fit, draw), _ = lax.scan(lambda carry, u: (_step(walk, *carry, u), None), start, uniforms)
        return fit, jnp.concatenate([jnp.atleast_1d(part) for part in draw])

    kernel = stepwise(
        lambda uniforms, state: (jax.vmap(run)(uniforms, state[0]), ()),
        lambda state: state[1].T,
        randomness=lambda key, count: jax.random.uniform(key, (count, chains, STEPS, 2), dtype),
    )

    def advance(key: PRNGKeyArray, models: Array, count: int) -> tuple[Array, Array, tuple]:
        # Fits are built from the data at the start of each block, so rounding cannot pile up.
        start = jax.vmap(walk.build)(models), jnp.zeros((chains, sum(lengths)), dtype)
        (fits, _), values, rates = kernel(key, start, count)
        return fits.model, values, rates

    # Chains start from models of every size up to half of what the rows can bear.
    first, second = jax.random.split(key)
    share = jnp.linspace(0, jnp.minimum(1, scorer.half_df / p), chains, dtype=dtype)
    models = jax.random.uniform(first, (chains, groups), dtype) < share[:, None]
    models |= jax.vmap(layout.is_needed)(models)
    dropped = max(draws // 8, -(-(4 * groups + 128) // STEPS))
    record = run_chains(second, advance, models, Schedule(draws, dropped, _LAP))[1]
    found = _summarise(unpack(record.draws), num_best, num_kept)
    if layout.needs:
        found = found._replace(log_allowed=jnp.full_like(found.log_total, jnp.nan))
    deficient, borderline = walk.faults()
    failures = (borderline, Status.IMPRECISE), (deficient, Status.IMPROPER)
    return found._replace(status=first_failure(*failures, (found.status != 0, found.status)))


def _summarise(draws: _Draw, num_best: int, num_kept: int) -> Survey:
    """Estimates and diagnostics from draws whose last axes are (chains, draws)."""
    weight = draws.weight
    whole = weight.sum()

    def average(sums: Array) -> Array:
        return sums.sum((-2, -1)) / whole

    inclusion = average(draws.inclusion)
    origin = draws.mean.reshape(len(draws.mean), -1)[:, jnp.argmax(weight)]
    mean = origin + average(weight[None] * (draws.mean - origin[:, None, None]))
    between = average(draws.between + weight[None] * (draws.mean - mean[:, None, None]) ** 2)
    rest = between, average(draws.within), average(draws.noise)

    # To first order, a ratio of sums errs as the mean of these does.
    errors = (draws.inclusion - inclusion[:, None, None] * weight[None]) / weight.mean()
    found = diagnose(errors, exact_ranks=False)
    by_chain = errors.mean(-1).std(-1, ddof=1) / len(weight) ** 0.5
    mcse = jnp.where(jnp.isfinite(found.mcse), jnp.fmax(found.mcse, by_chain), by_chain)
    moves = jnp.isfinite(found.rhat) | (mcse >= _SETTLED)
    rhat, ess = jnp.where(moves, found.rhat, 1), jnp.where(moves, found.ess_bulk, weight.size)
    converged = ((rhat < MAX_RHAT) & (ess >= MIN_ESS)) | (mcse < _SETTLED)

    models, log_weights = draws.model.reshape(len(inclusion), -1).T > 0, draws.log_weight.ravel()
    shares = weight.ravel() / whole
    log_total, best, best_log_weight = _rank(models, log_weights, shares, num_best)
    kept = models[systematic(jnp.log(shares), num_kept)]
    return Survey(
        Moments(inclusion, mean, *rest), log_total, jnp.zeros_like(whole), best, best_log_weight,
        kept, jnp.full(num_kept, 1 / num_kept, whole.dtype), mcse, rhat, ess,
        first_failure((~converged.all(), Status.NOT_CONVERGED)),
    )  # fmt: skip


def _rank(
    models: Bool[Array, "n groups"], log_weights: Array, shares: Array, count: int
) -> tuple[Array, Array, Array]:
    """The log of the weight of all models, and the best that were seen, with their log weights.

    The models that half of the chains saw have a known weight, and the other half says what share
    of the whole that is (George and McCulloch, 1997).
    """
    n, groups = models.shape
    salts = np.random.default_rng(0).integers(0, 2**32, (2, 1, groups), np.uint32)
    names = jnp.where(models[None], salts, 0).sum(-1, dtype=jnp.uint32)
    first, second, order = lax.sort((*names, jnp.arange(n, dtype=jnp.int32)), num_keys=2)
    new = jnp.append(True, (jnp.diff(first) != 0) | (jnp.diff(second) != 0))
    model = jnp.cumsum(new, dtype=jnp.int32) - 1
    log_weights, shares, early = log_weights[order], shares[order], order < n // 2
    halves = jnp.stack([early, ~early])
    seen = jnp.zeros_like(halves).at[:, model].max(halves)[:, model]
    known = jax.nn.logsumexp(jnp.where(seen & new[None], log_weights[None], -jnp.inf))
    tested = jnp.where(halves[::-1], shares[None], 0)
    share = (jnp.where(seen, tested, 0).sum(1) / tested.sum(1)).sum()
    values, at = lax.top_k(jnp.where(new, log_weights, -jnp.inf), count)
    return jnp.where(share > 0, known - jnp.log(share), jnp.nan), models[order[at]], values
