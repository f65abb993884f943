"""Simulation-based calibration: the rank of a true value among its posterior draws is uniform."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxblr as blr
from jaxblr.mcmc import independence
from tests.mcmc.oracles import KEY

pytestmark = pytest.mark.slow

SETS, DRAWS = 1000, 19


def least_p_value(method, thin, num_warmup):
    """Few rows and a bounded prior, so that the prior and both Jacobians matter."""
    rng = np.random.default_rng(0)
    beta, sigma = rng.exponential(size=(SETS, 2)), rng.gamma(3, 1 / 3, SETS)
    X = rng.normal(size=(SETS, 4, 2)) + rng.normal(size=(SETS, 4, 1))
    y = (X @ beta[..., None])[..., 0] + sigma[:, None] * rng.normal(size=(SETS, 4))
    prior = blr.independent(dist.Exponential(1.0), dist.Gamma(3.0, 3.0))
    options = {"method": method, "thin": thin, "num_warmup": num_warmup, "progress": False}
    draws = blr.run_mcmc(KEY, prior, X, y, 1, DRAWS, **options)
    assert np.isfinite(draws.beta).all()

    def quantities(beta, sigma2):
        misfit = np.sum((y[:, None] - beta @ X.mT) ** 2, -1) / sigma2
        return np.stack([beta[..., 0], beta[..., 1], sigma2, misfit])

    found = quantities(*(np.asarray(x) for x in draws.params))
    ranks = np.sum(found < quantities(beta[:, None], sigma[:, None] ** 2), -1)
    return min(stats.chisquare(np.bincount(r // 2, minlength=10)).pvalue for r in ranks)


@pytest.mark.parametrize(
    ("method", "thin"), [("independence", 40), ("hmc", 3), ("random_walk", 40)]
)
def test_ranks_are_uniform(method, thin):
    assert least_p_value(method, thin, 60) > 0.001


def test_ranks_are_not_uniform_without_the_hastings_term(monkeypatch):
    monkeypatch.setattr(independence, "log_proposal", lambda z, _: 0 * z[0])
    # Another warm-up is another program, which leaves the compiled one unspoilt.
    assert least_p_value("independence", 40, 61) < 1e-6


def test_ranks_are_not_uniform_without_a_jacobian(monkeypatch):
    original = blr.IndependentPrior.log_prob_of_log_sigma
    monkeypatch.setattr(
        blr.IndependentPrior, "log_prob_of_log_sigma", lambda self, s: original(self, s) - s
    )
    assert least_p_value("independence", 40, 62) < 1e-6
