"""The joint density of the data and the parameters."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxblr.core.batching import aligned, with_rank
from jaxblr.core.inputs import batch_shape, check_columns, check_rows
from jaxblr.core.programs import compiled
from jaxblr.core.rows import Rows, residuals
from jaxblr.exact.belief import NIG, Params
from jaxblr.mcmc.errors import mixture
from jaxblr.mcmc.priors import IndependentPrior
from jaxblr.special.functions import LOG_2PI

Prior = NIG | IndependentPrior


class HierarchicalPrior(ABC):
    """A prior with unknowns of its own, which brings the kernel that `run_mcmc` runs for it."""

    state_type: ClassVar[type]

    @abstractmethod
    def sampler(self, rows: Rows, method: str) -> Any:
        """The `interface.Sampler` of these rows."""


def check_prior(prior: Any, rows: Rows) -> Prior:
    """The prior in the floating type of the rows, once it is known to fit them."""
    if isinstance(prior, NIG):
        check_columns("X", rows.X.shape, prior.num_coefficients, 2)
    elif isinstance(prior, IndependentPrior):
        prior.check_columns(rows.X.shape[-1])
    elif isinstance(prior, HierarchicalPrior):
        raise TypeError(
            "this prior has unknown scales, so it has no density of (beta, sigma2) alone and no "
            "useful mode. Use run_mcmc, or its model in jaxblr.interop.numpyro_models."
        )
    else:
        raise TypeError(
            f"the prior must come from nig() or independent(), not be a {type(prior).__name__}"
        )
    batch_shape(prior=prior.batch_shape, data=rows.batch_shape)
    return prior.astype(rows.X.dtype)


@compiled()
def log_joint(
    params: Params,
    prior: Prior,
    X: Float[ArrayLike, "... n p"],
    y: Float[ArrayLike, "... n"],
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    df: ArrayLike | None = None,
) -> Float[Array, "..."]:
    """log p(y, β, σ²) = log p(y | β, σ²) + log p(β, σ²), with every constant that the prior has.

    The batch axes of the parameters, the prior and the data broadcast. Unknown row precisions are
    integrated out. If their degrees of freedom are learned, `df` gives the value, and the density
    is of that too. If σ is known, `params.sigma2` is not read, and the density is of (y, β).

    >>> from jaxblr import Params, nig
    >>> at = Params(jnp.array([0.5]), 1.0)
    >>> round(float(log_joint(at, nig([0.0], 1.0, 1.0, 1.0), [[1.0]], [0.5])), 3)
    -2.963
    """
    rows = check_rows(X, y, precision, mask)
    prior, dtype = check_prior(prior, rows), rows.X.dtype
    general = prior if isinstance(prior, IndependentPrior) else None
    if (df is None) != (general is None or general.df is None):
        raise ValueError("df must be given if the prior learns it, and only then")
    beta = jnp.asarray(params[0], dtype)
    check_columns("beta", beta.shape, rows.X.shape[-1])
    known = general is not None and general.knows_sigma
    sigma2 = general.noise ** (2 / general.power) if general and known else params[1]
    sigma2, nu = jnp.asarray(sigma2, dtype), jnp.asarray(1 if df is None else df, dtype)
    batch = batch_shape(
        beta=beta.shape[:-1],
        sigma2=sigma2.shape,
        df=nu.shape,
        prior=prior.batch_shape,
        data=rows.batch_shape,
    )
    beta, rows = with_rank(beta, len(batch) + 1), rows.with_batch_rank(len(batch))
    sigma2, nu = (with_rank(x, len(batch)) for x in (sigma2, nu))
    outside = (sigma2 <= 0) | (nu <= 0)
    sigma2, nu = jnp.where(sigma2 <= 0, 1, sigma2), jnp.where(nu <= 0, 1, nu)

    count, log_weight = rows.totals()
    squares = residuals(rows, beta) ** 2 / sigma2[..., None]
    terms = [log_weight / 2 - count / 2 * jnp.log(sigma2)]
    if general is None or general.row_precision is None:
        terms += [-squares.sum(-1) / 2, -count / 2 * LOG_2PI]
    else:
        errors = mixture(general.row_precision, dtype)
        if general.df is not None:
            errors = errors._replace(df=nu)  # type: ignore[call-arg]
            terms.append(general.df.log_prob(nu))
        terms.append(errors.log_shape(jnp.moveaxis(squares, -1, 0)).sum(0))
        terms.append(jnp.multiply(*aligned(count, errors.log_peak())))

    if isinstance(prior, NIG):
        terms.append(prior.log_prob(Params(beta, sigma2), allow_improper=True))
    else:
        terms.append(prior.beta.log_prob(beta))
        if not known:
            log_sigma2 = jnp.log(sigma2)
            terms += [prior.log_prob_of_log_sigma(log_sigma2 / 2), -log_sigma2 - math.log(2)]
    return jnp.broadcast_to(jnp.where(outside, -jnp.inf, sum(aligned(*terms))), batch)
