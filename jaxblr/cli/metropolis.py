"""Random-walk Metropolis on a model that has an exact answer, to set the two side by side."""

import jax
import pandas as pd

from jaxblr.tables import Fit, InputError
from jaxblr.tables.blocks import float64
from jaxblr.tables.conjugate import Conjugate
from jaxblr.tables.fitting import Sampling
from jaxblr.tables.sampled import run


def beside_metropolis(fit: Fit, summary: pd.DataFrame, sampling: Sampling) -> pd.DataFrame:
    """The summary, with each coefficient's mean, spread and diagnostics from the chains."""
    if not isinstance(fit.posterior, Conjugate) or fit.posterior.prior.batch_shape != (1,):
        raise InputError("[metropolis] needs an exact model whose groups all have one prior.")
    with float64():
        key, prior = jax.random.key(sampling.seed), fit.posterior.prior
        found = run(key, prior, fit.rows(), sampling.chains, sampling.draws, method="random_walk")
    return summary.assign(
        metropolis_mean=found["beta"].mean(axis=(1, 2)).ravel(),
        metropolis_std=found["beta"].std(axis=(1, 2), ddof=1).ravel(),
        rhat=found["rhat"].ravel(),
        ess=found["ess"].round().ravel(),
        metropolis_status=found["status"].repeat(len(fit.terms)),
    )
