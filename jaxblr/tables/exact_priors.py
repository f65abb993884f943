"""The `NIG` that a conjugate prior stands for, fixed or learned from the statistics."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxblr
from jaxblr.core.padding import padded_width
from jaxblr.core.programs import compiled
from jaxblr.exact import NIG, Statistics, Status, nig
from jaxblr.exact.priors import zellner
from jaxblr.parallel.blocks import join, take
from jaxblr.tables.blocks import blockwise, float64
from jaxblr.tables.conjugate import Conjugate, common_width, per_set, with_columns
from jaxblr.tables.design import Design
from jaxblr.tables.priors import Named, Prior, is_named
from jaxblr.tables.problems import InputError


@compiled(tiny=64)
def _diagonal(mean: Any, variances: Any) -> NIG:
    return nig(mean, variances, 0.0, 0.0, diagonal_V=True).broadcast_to((1,))


@compiled("flat_intercept", tiny=2048)
def _zellner(statistics: Statistics, g: Any, flat_intercept: bool) -> NIG:
    """Zellner's prior. A `g` of 0 stands for the number of rows."""
    g = jnp.where(g > 0, g, jnp.maximum(statistics.count, 1))
    return zellner(statistics, g, 0, 0, flat_intercept, False).broadcast_to(g.shape)


def _tuned_ridge(statistics: Statistics, design: Design) -> tuple[NIG, np.ndarray]:
    if len(design.terms) == design.has_intercept:
        raise InputError("The ridge prior needs a term besides the intercept.")
    tune = functools.partial(jaxblr.fit_prior, kind="ridge", flat_intercept=design.has_intercept)
    return per_set(tune, statistics, lambda sets: (take(statistics, sets),))


def _shared(statistics: Statistics, design: Design, kind: Any) -> tuple[NIG, np.ndarray]:
    """One prior for each response, from all of its groups."""
    responses = len(design.responses)
    if statistics.batch_shape[0] < 2 * responses:
        raise InputError(f"The {kind} prior is learned across groups. Give by, with two or more.")
    with float64():
        each = (take(statistics, slice(k, None, responses)) for k in range(responses))
        found = jax.device_get([jaxblr.fit_prior(own, kind=kind) for own in each])
    return join([take(one, None) for one in found])


def conjugate_posterior(prior: Prior, design: Design, statistics: Statistics) -> Conjugate:
    """The exact posteriors. Where the search for a prior did not converge, they are flagged."""
    if is_named(prior.whole, "pooled", "variance"):
        learned, converged = _shared(statistics, design, prior.whole.name)
    elif is_named(prior.whole, "ridge"):
        learned, converged = _tuned_ridge(statistics, design)
    else:
        return Conjugate.of(_fixed(prior, design, statistics), statistics)
    found = Conjugate.of(learned, statistics)
    failed = (found.status == 0) & ~np.resize(converged, len(found.status))
    return replace(found, status=np.where(failed, Status.NOT_CONVERGED.value, found.status))


def _fixed(prior: Prior, design: Design, statistics: Statistics) -> NIG:
    if isinstance(prior.whole, NIG):
        with float64():
            return jax.device_get(prior.whole.astype(np.float64).broadcast_to((1,)))
    if is_named(prior.whole, "g"):
        shared = (*prior.whole.args, 0.0)[0], design.has_intercept
        wide = with_columns(statistics, common_width(statistics))
        found = per_set(_zellner, wide, lambda sets: (take(wide, sets), *shared))
        return with_columns(found, len(design.terms))
    return _by_column(prior.columns)


@functools.lru_cache(8)
def _by_column(columns: tuple[Named, ...]) -> NIG:
    spare = [(1.0, 0.0)] * (padded_width(len(columns)) - len(columns))
    scale, mean = np.array([(*(part.args or (np.inf,)), 0.0)[:2] for part in columns] + spare).T
    found = blockwise(_diagonal, 1, 1, lambda _: (mean[None], scale[None] ** 2))
    return with_columns(found, len(columns))
