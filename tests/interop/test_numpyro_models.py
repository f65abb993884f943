import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import stats
from statsmodels.datasets import stackloss

import jaxblr as blr
from jaxblr.interop.numpyro_models import independent_model, nig_model
from tests.mcmc.oracles import KEY, approx, assert_moments, closed_form, nuts, simulate

pytestmark = pytest.mark.slow

BETA = np.array([0.3, 0.5])


@pytest.mark.parametrize(
    ("model", "prior", "sites", "jacobian"),
    [
        (nig_model, lambda: blr.nig(np.ones(2), np.eye(2) + 1, 2.0, 3.0), {}, 1),
        (nig_model, lambda: blr.reference_prior(2), {}, 1),
        (
            independent_model,
            lambda: blr.independent(dist.Laplace(), dist.HalfNormal(2.0)),
            {"sigma": 2.0},
            4,
        ),
        (
            independent_model,
            lambda: blr.independent(
                [dist.HalfNormal(), lambda b: -(b**2)], noise_precision=dist.Gamma(2.0, 1.0)
            ),
            {"beta[0]": 0.3, "beta[1]": 0.5, "noise_precision": 0.25},
            16,
        ),
        (
            independent_model,
            lambda: blr.independent(sigma=2.0, row_precision=blr.student_t_errors(dist.Chi2(4.0))),
            {"df": 3.0},
            1,
        ),
    ],
)
def test_log_joint_is_the_log_density_of_the_model(model, prior, sites, jacobian, rng, x64):
    X, y = simulate(rng, 10, 2, dtype=np.float64)
    options = {"precision": rng.uniform(0.5, 2, 10), "mask": np.arange(10) != 3}
    X[3], y[3] = np.nan, np.nan
    theirs, _ = log_density(model, (prior(), X, y), options, {"beta": BETA, "sigma2": 4.0} | sites)
    ours = blr.log_joint(blr.Params(BETA, 4.0), prior(), X, y, df=sites.get("df"), **options)
    assert ours + np.log(jacobian) == approx(theirs, rel=1e-8)


def test_other_row_precisions_are_sites(rng, x64):
    (X, y), tau = simulate(rng, 10, 2, dtype=np.float64), rng.uniform(0.5, 2, 10)
    prior = blr.independent(sigma=2.0, row_precision=dist.LogNormal())
    found, _ = log_density(
        independent_model, (prior, X, y), {}, {"beta": BETA, "row_precision": tau}
    )
    expected = stats.norm.logpdf(y, X @ BETA, 2 / np.sqrt(tau)) + stats.lognorm.logpdf(tau, 1)
    assert found == approx(expected.sum())


def test_without_y_the_model_draws_from_the_prior_predictive():
    prior = blr.nig(np.ones(2), 2.0, 3.0, 2.0)
    y = Predictive(nig_model, num_samples=2000)(KEY, prior, np.ones((1, 2)))["y"][:, 0]
    assert stats.kstest(y, stats.t(6, 2, np.sqrt(5 * 2 / 3)).cdf).pvalue > 0.001


def test_nuts_the_random_walk_and_the_closed_form_agree(rng):
    (X, y), prior = simulate(rng, 40, 2, (3,)), blr.nig(np.zeros(2), 2.0, 3.0, 2.0)
    mean, std = np.stack([closed_form(2.0, 3.0, 2.0, X[k], y[k]) for k in range(3)], 1)

    found = nuts(nig_model, prior, X[0], y[0])
    assert_moments(np.column_stack([found["beta"], found["sigma2"]]), mean[0], std[0])

    def chain(key, X, y):
        def density(params):
            return blr.log_joint(params, prior, X, y)

        def move(state, key):
            state, _ = blr.metropolis_step(key, state, density, 0.2)
            return state, jnp.hstack(state.position)

        start = blr.metropolis_init(blr.Params(jnp.zeros(2), 1.0), density)
        return jax.lax.scan(move, start, jax.random.split(key, 10_000))[1][500:]

    walks = jax.vmap(jax.vmap(chain, (0, None, None)))(jax.random.split(KEY, (3, 4)), X, y)
    assert_moments(
        np.asarray(walks).reshape(3, -1, 3).swapaxes(0, 1).reshape(-1, 9), mean.ravel(), std.ravel()
    )


@pytest.mark.thorough
def test_student_t_regression_on_stackloss_agrees_with_nuts():
    table = stackloss.load_pandas()
    X, y = np.column_stack([np.ones(21), table.exog]), table.endog.to_numpy()
    errors = blr.student_t_errors(dist.Gamma(2.0, 0.1))
    prior = blr.independent(dist.Normal(0.0, 100.0), dist.HalfCauchy(5.0), errors)
    draws = blr.run_mcmc(KEY, prior, X, y, num_draws=2000, return_row_precision=True)
    found = nuts(independent_model, prior, X, y)
    theirs = np.column_stack([found["beta"], np.log(found["sigma2"]), np.log(found["df"])])
    ours = np.column_stack(
        [draws.params.beta, np.log(draws.params.sigma2), np.log(draws.df.ravel())]
    )
    assert draws.status == 0
    assert_moments(ours, theirs.mean(0), theirs.std(0))

    df, squares = found["df"][:, None], (y - found["beta"] @ X.T) ** 2 / found["sigma2"][:, None]
    np.testing.assert_allclose(draws.row_precision, ((df + 1) / (df + squares)).mean(0), atol=0.03)
    assert np.argmin(draws.row_precision) == 20
    errors = draws.sample_predictive(KEY, np.zeros((1, 4)))[..., 0] / np.sqrt(draws.sigma2)
    assert stats.kstest(stats.t.cdf(errors, draws.df).ravel(), "uniform").pvalue > 0.001
