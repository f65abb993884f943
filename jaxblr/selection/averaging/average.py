"""Bayesian model averaging over subsets of columns, under Zellner's g-prior."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxblr.core.batching import Window, chunk_elements, map_windows, take, with_rank
from jaxblr.core.inputs import batch_shape, check_rows
from jaxblr.core.limits import MAX_CHAINS, MAX_DRAWS, check_count, check_run
from jaxblr.core.padding import Data
from jaxblr.core.programs import compiled
from jaxblr.core.status import Status, first_failure
from jaxblr.mcmc.diagnostics import MIN_DRAWS
from jaxblr.selection.averaging.enumeration import depth, enumerate_models
from jaxblr.selection.averaging.jumps import STEPS, sample_models
from jaxblr.selection.averaging.result import ModelAverage
from jaxblr.selection.averaging.subsets import (
    Centred,
    Layout,
    Survey,
    centre_rows,
    make_layout,
)
from jaxblr.selection.averaging.weights import (
    Bernoulli,
    BetaBinomial,
    HyperG,
    Scorer,
    log_size_prior,
    make_scorer,
)

# The most free groups that are enumerated unasked, and on request.
_USUAL, _MOST = 25, 26
_MODEL_PRIORS = {"uniform": Bernoulli(), "beta-binomial": BetaBinomial()}


class _Plan(NamedTuple):
    layout: Layout
    num_best: int
    num_kept: int
    num_chains: int
    """0 to enumerate."""
    num_draws: int


def average_models(
    X: Float[ArrayLike, "... n p"],
    y: Float[ArrayLike, "... n"],
    g: ArrayLike | HyperG | Literal["hyper-g"] | None = None,
    *,
    model_prior: Bernoulli | BetaBinomial | Literal["uniform", "beta-binomial"] = "uniform",
    always: Sequence[int] | Sequence[bool] | None = None,
    groups: Sequence[Hashable] | None = None,
    requires: Mapping[Any, Collection[Hashable]] | None = None,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    method: Literal["auto", "enumerate", "sample"] = "auto",
    key: PRNGKeyArray | None = None,
    num_chains: int = 8,
    num_draws: int = 1000,
    num_best: int = 10,
    num_kept: int = 1024,
) -> ModelAverage:
    """Average over all regressions of y on a flat intercept and a subset of the columns of X.

    The k centred columns of a model have the prior N(0, g σ² (XᵀWX)⁻¹), and p(σ²) ∝ 1/σ². Its
    Bayes factor against the intercept alone is (1 + g)^(-k/2) (1 - R² g / (1 + g))^(-(n-1)/2).
    A subset without full rank has no weight.

    `g` is a number, by default the number of rows, or a `HyperG` prior. `always` names columns
    that are in every model. `groups` has a label for each column; equal labels enter and leave
    together, and count once in `model_prior`. `requires` maps a column or label to those without
    which it cannot be in, as an interaction needs its main effects; `model_prior` is then
    renormalised over the models that remain. Under `jit`, all three must be constants.

    Up to 25 free groups are enumerated. Beyond that, chains run from `key`, by default a fixed
    one, and the result carries no derivatives. `num_kept` models stand for all in predictions.

    >>> X = [[0, 1], [1, 0], [2, 0], [3, 1], [4, 1], [5, 0], [6, 1], [7, 0]]
    >>> found = average_models(X, [0.1, 1.2, 1.9, 3.2, 3.9, 5.1, 6.0, 6.8])
    >>> [round(float(share), 2) for share in found.inclusion], found.best_models[0].tolist()
    ([1.0, 0.25], [True, False])
    """
    shape = np.shape(X)
    if len(shape) < 2 or shape[-1] == 0:
        check_rows(X, y)
    layout = make_layout(shape[-1], always, groups, requires)
    if isinstance(g, str):
        if g != "hyper-g":
            raise ValueError(f'g must be a number, "hyper-g" or a HyperG, not {g!r}')
        g = HyperG()
    prior = _MODEL_PRIORS.get(model_prior) if isinstance(model_prior, str) else model_prior
    if not isinstance(prior, Bernoulli | BetaBinomial):
        raise ValueError(
            'model_prior must be "uniform", "beta-binomial", a Bernoulli or a BetaBinomial, '
            f"not {model_prior!r}"
        )
    if method not in ("auto", "enumerate", "sample"):
        raise ValueError(f'method must be "auto", "enumerate" or "sample", not {method!r}')
    free = len(layout.groups)
    if method == "enumerate" and free > _MOST:
        raise ValueError(
            f"{free} free columns or groups are too many to enumerate: the most is {_MOST}. "
            'Use method="sample", or put more columns in `always`'
        )
    num_best, num_kept = (
        check_count(name, count, 1, 10**5)
        for name, count in (("num_best", num_best), ("num_kept", num_kept))
    )
    num_chains = check_count("num_chains", num_chains, 2, MAX_CHAINS)
    num_draws = check_count("num_draws", num_draws, MIN_DRAWS, MAX_DRAWS)
    samples = free > (0 if method == "sample" else _USUAL) and method != "enumerate"
    if samples:
        check_run(num_chains, num_draws, 1, shape[-1] + free, 2 * shape[-1] ** 2)
    num_best = min(num_best, 2**free, num_chains * num_draws if samples else num_best)
    # The costly program comes last, and serves any rows, precisions, masks and prior over models.
    data, status = _centre(*Data.of(X, y, precision, mask).with_all_digits())
    dtype = data.root.dtype
    g = data.count if g is None else g
    g = HyperG(jnp.asarray(g.a, dtype)) if isinstance(g, HyperG) else jnp.asarray(g, dtype)
    log_prior = log_size_prior(prior, free, dtype)
    if not samples:
        key, num_chains, num_draws = None, 0, 0
    plan = _Plan(layout, num_best, num_kept, num_chains, num_draws)
    return _average(key, data, status, g, log_prior, plan=plan)


@compiled()
def _centre(X: Any, y: Any, precision: Any, mask: Any) -> tuple[Centred, Array]:
    return centre_rows(check_rows(X, y, precision, mask))


@compiled("plan")
def _average(
    key: PRNGKeyArray | None, data: Centred, status: Array, g: Any, log_prior: Array, plan: _Plan
) -> ModelAverage:
    shapes = {"g": jax.tree.leaves(g)[0].shape, "model_prior": log_prior.shape[:-1]}
    batch = batch_shape(data=status.shape, **shapes)
    rank, count = len(batch), math.prod(batch)
    parts = (
        jax.tree.map(lambda x: with_rank(x, x.ndim + rank - status.ndim), (data, status)),
        (jax.tree.map(lambda x: with_rank(x, rank), g), with_rank(log_prior, rank + 1)),
    )
    key = jax.random.key(0) if key is None else key

    def one(number: Array, data: tuple[Centred, Array], priors: tuple[Any, Array]) -> ModelAverage:
        return _average_one(jax.random.fold_in(key, number), *data, *priors, plan)

    if not batch:
        return one(jnp.int32(0), *parts)

    def chunk(sets: Window) -> ModelAverage:
        def read(x: Array) -> Array:
            some = take(x, batch, sets) if count else jnp.zeros((0, *x.shape[rank:]), x.dtype)
            return jnp.broadcast_to(some, (sets.size, *x.shape[rank:]))

        return jax.vmap(one)(sets.indices, *jax.tree.map(read, parts))

    p = len(plan.layout.owner)
    size = plan.num_chains * p * p or (2 * p + 1) * max(2 ** depth(plan.layout), p)
    found = map_windows(chunk, count, chunk_elements() // size)
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), found)


def _average_one(
    key: PRNGKeyArray, data: Centred, status: Array, g: Any, log_prior: Array, plan: _Plan
) -> ModelAverage:
    free = len(plan.layout.groups)
    sizes = plan.layout, plan.num_best, plan.num_kept
    if plan.num_chains:
        scorer = make_scorer(data, g, log_prior, plan.num_chains * plan.num_draws * STEPS * free)
        found = sample_models(key, data, scorer, *sizes, plan.num_chains, plan.num_draws)
    else:
        scorer = make_scorer(data, g, log_prior, 2**free)
        found = enumerate_models(data, scorer, *sizes)
    above = jnp.asarray(g.a) - 2 if isinstance(g, HyperG) else g
    valid = (((above > 0) & (above < jnp.inf)) | (data.count == 0)) & ~jnp.isnan(log_prior[0])
    status = first_failure(
        (~valid, Status.BAD_PRIOR),
        (status != 0, status),
        ((found.status != 0) & (found.status != Status.NOT_CONVERGED.value), found.status),
        (found.best_log_weight[0] == -jnp.inf, Status.IMPROPER),
        (~_is_precise(data, found), Status.IMPRECISE),
        (found.status != 0, found.status),
    )
    return _report(data, scorer, plan.layout, found, status)


def _is_precise(data: Centred, found: Survey) -> Array:
    """The tests of `status`, for the models that carry the weight."""
    moments, eps = found.moments, jnp.finfo(data.root.dtype).eps
    squares = (data.root[:, :-1] ** 2).sum(0)
    terms = 1 + (squares * (moments.mean**2 + moments.between)[:-1]).sum()
    inflation = (squares * moments.within[:-1]).max() / moments.noise
    quiet = (2 * eps) ** 2 * terms <= 0.01 * moments.noise / data.count
    return quiet & (inflation * eps**2 < 1 / 200**2)


def _report(
    data: Centred, scorer: Scorer, layout: Layout, found: Survey, status: Array
) -> ModelAverage:
    """A survey in the units and the columns as given."""
    moments, unit = found.moments, data.norms[-1]
    units = unit / jnp.append(data.norms[:-1], jnp.sqrt(data.weight))
    # With three rows or fewer, a coefficient that can be in has no finite variance.
    per_df = 1 / jnp.maximum(data.count - 3, 0)
    within = moments.within.at[-1].add(moments.noise)
    variance = moments.between + within * jnp.where(within == 0, 0, per_df)
    std = units * jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))
    mean, answered = units * moments.mean, (status == 0) | (status == Status.NOT_CONVERGED.value)
    exists = answered & (found.best_log_weight > -jnp.inf)
    log_prior = scorer.log_prior[found.best.sum(-1)]
    numbers = {
        "inclusion": layout.per_column(jnp.minimum(moments.inclusion, 1)),
        "mean": mean[:-1],
        "std": std[:-1],
        "intercept": data.shift[-1] + (data.offset[-1] + mean[-1]),
        "intercept_std": std[-1],
        "sigma2": unit**2 * moments.noise * per_df,
        "log_bayes_factor": found.log_total - found.log_allowed - scorer.log_null,
        "best_probability": jnp.minimum(jnp.exp(found.best_log_weight - found.log_total), 1),
        "best_log_bayes_factor": found.best_log_weight - log_prior - scorer.log_null,
        "mcse": layout.per_column(found.mcse, 0),
        "rhat": layout.per_column(found.rhat, 1),
        "ess": layout.per_column(found.ess, jnp.inf),
        "kept_weight": found.kept_weight,
    }
    nothing = jnp.full_like(unit, jnp.nan)
    return ModelAverage(
        **{name: jnp.where(answered, value, jnp.nan) for name, value in numbers.items()},
        best_models=layout.per_column(found.best) & exists[:, None],
        status=status,
        data=data,
        kept_models=jnp.packbits(layout.per_column(found.kept), -1),
        g=nothing if isinstance(scorer.g, HyperG) else scorer.g,
        hyper_a=jnp.asarray(scorer.g.a) if isinstance(scorer.g, HyperG) else nothing,
    )
