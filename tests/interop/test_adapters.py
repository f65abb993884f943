import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro.distributions import Normal
from numpyro.infer.util import log_density
from scipy import stats

import jaxblr as blr
from jaxblr.interop.blackjax import metropolis
from jaxblr.interop.numpyro_adapters import NormalInverseGamma, collapsed_regression, draw_collapsed
from tests.mcmc.oracles import nuts
from tests.oracles import assert_close, dense_posterior, regression

pytestmark = pytest.mark.slow

PRIOR = np.zeros(2), 4 * np.eye(2), 3.0, 2.0


def assert_draws_match(params, exact):
    spread = np.sqrt(exact.b / (exact.a - 1) * np.diag(exact.V))
    assert np.all(np.abs(np.mean(params.beta, 0) - exact.mean) < 0.15 * spread)
    np.testing.assert_allclose(np.std(params.beta, 0), spread, 0.1)
    np.testing.assert_allclose(np.mean(params.sigma2), exact.b / (exact.a - 1), 0.05)


def test_the_distribution_has_the_density_and_draws_of_its_belief(rng):
    X, y = regression(rng, 23, 2, (3,))
    distribution = NormalInverseGamma(blr.update(blr.nig(*PRIOR), X, y))
    draws = jax.jit(lambda d: d.sample(jax.random.key(0), (2, 2000)))(distribution)
    exact = dense_posterior(*PRIOR, X[1], y[1])
    assert draws.shape == (2, 2000, 3, 3) and distribution.support(draws).all()
    assert_draws_match(distribution.split(draws[1, :, 1]), exact)
    *beta, sigma2 = np.asarray(draws[0, 0, 1], float)
    expected = stats.multivariate_normal(exact.mean, sigma2 * exact.V).logpdf(beta)
    expected += stats.invgamma(exact.a, scale=exact.b).logpdf(sigma2)
    assert_close(distribution.log_prob(draws[0, :2])[0, 1], expected)


def test_nuts_samples_the_distribution_as_a_prior(rng):
    X, y = regression(rng, 23, 2, dtype=np.float32)

    def model():
        beta, sigma2 = NormalInverseGamma.split(
            numpyro.sample("theta", NormalInverseGamma(blr.nig(*PRIOR)))
        )
        numpyro.sample("y", Normal(X @ beta, jnp.sqrt(sigma2)), obs=y)

    found = NormalInverseGamma.split(nuts(model)["theta"])
    assert_draws_match(found, dense_posterior(*PRIOR, X, y))


def test_a_collapsed_site_is_the_evidence_and_can_be_drawn_afterwards(rng):
    X, y = regression(rng, 23, 2, dtype=np.float32)

    def model(y):
        collapsed_regression("fit", blr.nig(*PRIOR), X * numpyro.sample("stretch", Normal()), y)

    evidence = stats.multivariate_t(0 * y, 2 / 3 * (np.eye(23) + 16 * X @ X.T), 6).logpdf(y)
    assert_close(log_density(model, (y,), {}, {"stretch": 2.0})[0], evidence + stats.norm.logpdf(2))
    drawn = draw_collapsed(jax.random.key(0), model, {"stretch": jnp.full(3000, 2.0)}, y)
    assert_draws_match(drawn["fit"], dense_posterior(*PRIOR, 2 * X, y))


@pytest.mark.parametrize("kernel", ["random walk", "independence", "nuts"])
def test_blackjax_runs_our_kernels_and_our_density(kernel, rng):
    blackjax = pytest.importorskip("blackjax")
    X, y = regression(rng, 23, 2)
    density = blr.logdensity(blr.nig(*PRIOR), X, y)
    if kernel == "nuts":
        algorithm = blackjax.nuts(density, 0.1, jnp.ones(3))
    else:
        algorithm = metropolis(
            density, 0.25 if kernel == "random walk" else blr.independence_proposal(density)
        )
    _, (states, infos) = blackjax.util.run_inference_algorithm(
        jax.random.key(0), algorithm, 20_000, initial_position=density.initial_position
    )
    assert 0.1 < infos.acceptance_rate.mean() < 1
    assert_draws_match(density.constrain(states.position), dense_posterior(*PRIOR, X, y))
