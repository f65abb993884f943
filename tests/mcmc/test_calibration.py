"""Simulation-based calibration: the rank of a true value among its posterior draws is uniform."""

import numpy as np
import numpyro.distributions as dist
import pytest

import jaxblr as blr
from jaxblr.mcmc import independence
from tests.mcmc.oracles import KEY, least_p_value

pytestmark = pytest.mark.slow

SETS, DRAWS = 1000, 19


def calibration(method, thin, num_warmup, shape=3.0):
    """Few rows and a bounded prior, so that the prior and both Jacobians matter."""
    rng = np.random.default_rng(0)
    beta, sigma = rng.exponential(size=(SETS, 2)), rng.gamma(3, 1 / 3, SETS)
    X = rng.normal(size=(SETS, 4, 2)) + rng.normal(size=(SETS, 4, 1))
    y = (X @ beta[..., None])[..., 0] + sigma[:, None] * rng.normal(size=(SETS, 4))
    prior = blr.independent(dist.Exponential(1.0), dist.Gamma(shape, 3.0))
    options = {"method": method, "thin": thin, "num_warmup": num_warmup, "progress": False}
    draws = blr.run_mcmc(KEY, prior, X, y, 1, DRAWS, **options)
    assert np.isfinite(draws.beta).all()

    def quantities(beta, sigma2):
        misfit = np.sum((y[:, None] - beta @ X.mT) ** 2, -1) / sigma2
        return np.stack([beta[..., 0], beta[..., 1], sigma2, misfit])

    found = quantities(*(np.asarray(x) for x in draws.params))
    return least_p_value(found, quantities(beta[:, None], sigma[:, None] ** 2))


@pytest.mark.parametrize(
    ("method", "thin"), [("independence", 10), ("hmc", 3), ("jumps", 2), ("random_walk", 25)]
)
@pytest.mark.thorough
def test_ranks_are_uniform(method, thin):
    assert calibration(method, thin, 60) > 0.001


def test_ranks_are_not_uniform_without_the_hastings_term(monkeypatch):
    monkeypatch.setattr(independence, "log_proposal", lambda z, _: 0 * z[0])
    # Another warm-up is another program, which leaves the compiled one unspoilt.
    assert calibration("independence", 10, 61) < 1e-6


def test_ranks_are_not_uniform_without_a_jacobian():
    # The Jacobian of log σ is σ. One less in the shape divides it out, and compiles nothing.
    assert calibration("independence", 10, 60, shape=2.0) < 1e-6
