import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxblr as blr

az = pytest.importorskip("arviz")
from jaxblr.interop.arviz import to_arviz  # noqa: E402


def test_a_batch_of_draws_has_named_dimensions_and_the_likelihood_of_present_rows(rng, x64):
    X, y, precision = rng.normal(size=(3, 4, 2)), rng.normal(size=(3, 4)), rng.uniform(1, 2, 4)
    mask = np.arange(12).reshape(3, 4) != 5
    draws = blr.Params(rng.normal(size=(3, 50, 2)), rng.uniform(1, 2, (3, 50)))
    found = to_arviz(draws, X, y, precision=precision, mask=mask, df=5, terms=["a", "b"])
    beta = found.posterior["beta"]
    assert beta.dims == ("chain", "draw", "batch_0", "term")
    np.testing.assert_array_equal(beta.sel(chain=0, batch_0=2, term="b"), draws.beta[2, :, 1])
    scale = np.sqrt(draws.sigma2[:, 7, None] / precision)
    expected = stats.t.logpdf(y, 5, np.einsum("snp,sp->sn", X, draws.beta[:, 7]), scale)
    np.testing.assert_allclose(found.log_likelihood["y"][0, 7], expected[mask])


def test_chains_keep_their_place(rng):
    X = np.column_stack([np.ones(40), rng.normal(size=40)])
    draws = blr.run_mcmc(jax.random.key(0), blr.independent(), X, X[:, 1] + rng.normal(size=40))
    found = to_arviz(draws)
    np.testing.assert_array_equal(found.posterior["beta"], draws.beta)
    np.testing.assert_allclose(az.ess(found)["beta"], draws.ess_bulk[:2], rtol=0.1)


@pytest.mark.parametrize("learned", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_likelihood_is_the_one_that_was_fitted(rng, learned):
    X, y, df = rng.normal(size=(2, 30, 1)), rng.normal(size=(2, 30)), np.array([2.0, 5.0])
    prior = blr.independent(
        row_precision=blr.student_t_errors(dist.Gamma(2.0, 0.1) if learned else df)
    )
    draws = blr.run_mcmc(jax.random.key(0), prior, X, y, 2, 10, method="independence")
    beta, sigma2 = draws.beta[:, 1, 7], draws.sigma2[:, 1, 7, None]
    df = draws.df[:, 1, 7] if learned else df
    expected = stats.t.logpdf(y, df[:, None], X[..., 0] * beta, np.sqrt(sigma2))
    found = to_arviz(draws, X, y).log_likelihood["y"][1, 7]
    np.testing.assert_allclose(found, expected.ravel(), atol=1e-4)
