"""Each result of the model against SciPy, statsmodels or its dense definition."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import integrate, stats

import jaxblr as blr
from tests.oracles import (
    assert_close,
    assert_same_belief,
    dense_posterior,
    random_prior,
    regression,
)

N, P = 23, 3


@pytest.fixture
def case(rng, dtype, strict):
    """A dense prior, weighted rows, and both posteriors."""
    X, y = regression(rng, N, P, dtype=dtype, centre=2)
    w, args = rng.uniform(0.2, 3, N).astype(dtype), random_prior(rng, P)
    prior = blr.nig(*args)
    return (
        args,
        prior,
        X,
        y,
        w,
        blr.update(prior, X, y, precision=w),
        dense_posterior(*args, X, y, w),
    )


def nig_density(belief, beta, sigma2):
    mean, V, a, b = belief
    return stats.multivariate_normal(mean, sigma2 * V).logpdf(beta) + stats.invgamma(
        a, scale=b
    ).logpdf(sigma2)


def test_prior_gives_back_its_parameters_and_density(case):
    args, prior = case[:2]
    for found, given in zip((prior.mean, prior.V, prior.a, prior.b), args, strict=True):
        assert_close(found, given)
    beta = np.array([0.3, -1.0, 2.0])
    assert_close(prior.log_prob(blr.Params(beta, 0.7)), nig_density(args, beta, 0.7))
    assert prior.log_prob(blr.Params(beta, -1.0)) == -np.inf
    mean, V, a, b = args
    expected = stats.multivariate_t(mean, b / a * V, df=2 * a).logpdf(beta)
    assert_close(blr.joint_coefficients(prior).log_prob(beta), expected)


def test_posterior_and_its_marginals(case, dtype):
    (mean, V, _, b), _, X, y, w, posterior, exact = case
    assert posterior.mean.dtype == dtype
    assert_same_belief(posterior, exact)
    gap = y - X @ mean
    assert_close(
        posterior.b, b + gap @ np.linalg.solve(np.diag(1 / w) + X @ V @ X.T, gap) / 2, 1e-5
    )
    scale = exact.b / exact.a * exact.V
    marginal = stats.t(2 * exact.a, exact.mean, np.sqrt(np.diag(scale)))
    assert_close(blr.coefficients(posterior).interval(0.9), marginal.interval(0.9))
    assert_close(blr.coefficients(posterior).std, marginal.std())
    assert_close(blr.joint_coefficients(posterior).covariance, scale * exact.a / (exact.a - 1))
    variance, expected = blr.noise_variance(posterior), stats.invgamma(exact.a, scale=exact.b)
    assert_close(variance.interval(0.9), expected.interval(0.9))
    assert_close([variance.mean, variance.std], [expected.mean(), expected.std()])
    assert_close(
        [variance.cdf(1.1), variance.log_prob(1.1)], [expected.cdf(1.1), expected.logpdf(1.1)]
    )


def test_evidence_normalises_the_joint_density(case):
    args, prior, X, y, w, posterior, _ = case
    mean, V, a, b = args
    spread = np.diag(1 / w.astype(float)) + X @ V @ X.T
    evidence = blr.log_evidence(prior, X, y, precision=w)
    assert_close(evidence, stats.multivariate_t(X @ mean, b / a * spread, df=2 * a).logpdf(y))
    given = blr.log_evidence(prior, X, y, precision=w, sigma2=0.8)
    assert_close(given, stats.multivariate_normal(X @ mean, 0.8 * spread).logpdf(y))
    beta = np.array([0.3, -1.0, 2.0])
    joint = (
        nig_density(args, beta, 1.3)
        + stats.norm(X @ beta, np.sqrt(1.3 / w.astype(float))).logpdf(y).sum()
    )
    assert_close(posterior.log_prob(blr.Params(beta, 1.3)), joint - float(evidence))


def test_predictions_and_contrasts(case, rng):
    *_, posterior, exact = case
    Z, u, new = rng.normal(size=(2, P)), np.array([0.5, 4.0]), rng.normal(size=2)
    loc, of_beta = Z @ exact.mean, Z @ exact.V @ Z.T
    for marginal, joint, options, spread in (
        (blr.predict, blr.joint_predict, {"precision": u}, of_beta + np.diag(1 / u)),
        (blr.contrast, blr.joint_contrast, {}, of_beta),
    ):
        scale = exact.b / exact.a * spread
        expected = stats.t(2 * exact.a, loc, np.sqrt(np.diag(scale)))
        assert_close(marginal(posterior, Z, **options).log_prob(new), expected.logpdf(new))
        expected = stats.multivariate_t(loc, scale, df=2 * exact.a)
        assert_close(joint(posterior, Z, **options).log_prob(new), expected.logpdf(new))
        assert_close(joint(posterior, Z, **options).scale_matrix, scale)
        normal = stats.norm(loc, np.sqrt(0.8 * np.diag(spread)))
        assert_close(
            marginal(posterior, Z, sigma2=0.8, **options).interval(0.9), normal.interval(0.9)
        )
        normal = stats.multivariate_normal(loc, 0.8 * spread)
        assert_close(joint(posterior, Z, sigma2=0.8, **options).log_prob(new), normal.logpdf(new))
    assert_close(blr.contrast(posterior, Z[0]).loc, loc[0])


def test_draws_follow_their_marginals(case, rng):
    *_, posterior, exact = case
    Z = rng.normal(size=(2, P))
    draws = blr.sample(jax.random.key(0), posterior, 40_000)
    y = blr.sample_predictive(jax.random.key(1), draws, Z, precision=4.0)
    assert draws.beta.shape == (40_000, P) and y.shape == (40_000, 2)
    assert stats.kstest(draws.sigma2, stats.invgamma(exact.a, scale=exact.b).cdf).pvalue > 1e-3
    gap = np.asarray(draws.beta) - exact.mean
    distance = np.sum(gap @ np.linalg.inv(exact.V) * gap, -1) / np.asarray(draws.sigma2)
    assert stats.kstest(distance, stats.chi2(P).cdf).pvalue > 1e-3
    scale = np.sqrt(exact.b / exact.a * (0.25 + Z[0] @ exact.V @ Z[0]))
    assert stats.kstest(y[:, 0], stats.t(2 * exact.a, Z[0] @ exact.mean, scale).cdf).pvalue > 1e-3
    assert_close(blr.sample(jax.random.key(0), posterior, 2, sigma2=0.8).sigma2, [0.8, 0.8])


def test_reference_prior_gives_classical_intervals(case):
    _, _, X, y, w, _, _ = case
    classical = sm.WLS(y.astype(float), X.astype(float), w.astype(float)).fit()
    for factor in (1, 20):
        posterior = blr.update(blr.reference_prior(P), X, y, precision=factor * w)
        assert_close(blr.coefficients(posterior).interval(0.95), classical.conf_int().T)
        assert 2 * posterior.a == N - P
        expected = classical.get_prediction(X.astype(float), weights=w.astype(float)).conf_int(
            obs=True
        )
        assert_close(blr.predict(posterior, X, precision=factor * w).interval(0.95), expected.T)


def test_g_prior_shrinks_least_squares(case):
    _, _, X, y, *_ = case
    prior, least = blr.g_prior(X, 7.0), dense_posterior(None, None, 0, 0, X, y)
    assert_close(prior.V, 7 * least.V)
    assert_close(blr.update(prior, X, y).mean, 7 / 8 * least.mean)
    assert blr.status(blr.g_prior(X[:, [0, 1, 1]], 7.0)) == blr.Status.BAD_PRIOR


def test_improper_evidence_integrates_the_unnormalised_prior(x64, rng):
    X, y = regression(rng, 9, 1)
    prior = blr.reference_prior(1)
    assert np.isnan(blr.log_evidence(prior, X, y))
    assert np.isnan(prior.log_prob(blr.Params([0.4], 2.0)))
    assert_close(prior.log_prob(blr.Params([0.4], 2.0), allow_improper=True), -np.log(2))

    def given(sigma2):
        return np.exp(-np.sum((y - y.mean()) ** 2) / 2 / sigma2) / (2 * np.pi * sigma2) ** 4 / 3

    total = integrate.quad(lambda s: given(np.exp(s)), -10, 15, epsabs=0)[0]
    assert_close(blr.log_evidence(prior, X, y, allow_improper=True), np.log(total), 1e-8)
    assert_close(blr.log_evidence(prior, X, y, sigma2=2.0, allow_improper=True), np.log(given(2)))


@pytest.mark.parametrize("as_matrix", [False, True])
def test_flat_intercept_ignores_a_shift_of_x(as_matrix, rng, dtype):
    x, y = rng.integers(-40, 40, N) / 8, rng.normal(size=N).astype(dtype)
    V = np.array([np.inf, 2.0])
    prior = blr.nig(np.zeros(2), np.diag(V) if as_matrix else V, 2.0, 1.0)
    grid = np.round(x.mean() * 64) / 64 + np.array([-1, 0, 1])
    slope_variance = 1 / (0.5 + np.sum((x - x.mean()) ** 2))
    for shift in (0, 2000):
        posterior = blr.update(prior, np.column_stack([np.ones(N), x + shift]).astype(dtype), y)
        found = blr.predict(posterior, np.column_stack([np.ones(3), grid + shift]), sigma2=1.0)
        assert_close(found.scale**2, 1 + 1 / N + slope_variance * (grid - x.mean()) ** 2, 1e-6)
        assert np.argmin(found.scale) == 1 and posterior.a == 2 + (N - 1) / 2


@pytest.mark.parametrize("n", [3, 7])
def test_more_columns_than_rows(n, rng, dtype):
    X, y = regression(rng, n, 12, dtype=dtype)
    X[:, 5] = 0
    posterior = blr.update(blr.nig(np.ones(12), 3.0, 2.0, 1.0), X, y)
    assert_same_belief(posterior, dense_posterior(np.ones(12), 3 * np.eye(12), 2, 1, X, y))
    assert_close(posterior.V[5, 5], 3)


def test_evidence_of_one_row_after_a_million(rng):
    X, y = regression(rng, 1_000_003, 2, dtype=np.float32)
    belief = blr.update(blr.reference_prior(2), X, y)
    exact, z = dense_posterior(None, None, 0, 0, X, y), np.array([1.0, 0.5])
    expected = stats.t(
        2 * exact.a, z @ exact.mean, np.sqrt(exact.b / exact.a * (1 + z @ exact.V @ z))
    )
    assert_close(blr.log_evidence(belief, z[None], [0.3]), expected.logpdf(0.3), 1e-5)
