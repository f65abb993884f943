"""Posteriors with several modes: spikes, gaps, and clusters of outliers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import quadrature_sweep
from scipy import special, stats

import jaxblr as blr
from jaxblr import Status
from jaxblr.mcmc import search
from tests.mcmc.oracles import KEY, cdf_distance, columns, normal_likelihood

pytestmark = pytest.mark.slow


def two_normals(loc, scale, share=0.5):
    mixing = dist.Categorical(np.array([share, 1 - share]))
    return dist.MixtureSameFamily(mixing, dist.Normal(np.array(loc), np.array(scale)))


@pytest.mark.thorough
def test_a_spike_of_any_width_has_its_weight(rng):
    x = rng.normal(size=30)
    y = 0.2 * x + rng.normal(size=30)
    spikes = np.array([(0, 1e-3), (0, 1e-6), (0, 1e-15), (0.3, 1e-3), (0.25, 1e-10)])
    loc, scale = (
        np.stack([part, 0 * part + slab], -1)[:, None]
        for part, slab in zip(spikes.T, (0, 3), strict=True)
    )
    draws = blr.run_mcmc(KEY, blr.independent(two_normals(loc, scale)), x[:, None], y)
    assert not draws.status.any()

    def likelihood(beta):
        return (np.sum((y - np.multiply.outer(beta, x)) ** 2, -1) / 30) ** -15

    grid = np.linspace(-3, 3, 6001)
    slab = np.trapezoid(likelihood(grid) * stats.norm.pdf(grid, 0, 3), grid)
    for beta, (at, width) in zip(np.asarray(draws.beta), spikes, strict=True):
        inside = np.abs(beta - at) <= 5 * width
        assert inside.mean() == pytest.approx(likelihood(at) / (likelihood(at) + slab), abs=0.05)
        assert at or beta[inside].std() == pytest.approx(width, rel=0.1)


@pytest.mark.thorough
def test_jumps_go_on_from_the_final_state(rng):
    X, y, prior = (
        np.ones((20, 1)),
        rng.normal(size=20),
        blr.independent(two_normals([0.0, 0.0], [1e-9, 3.0])),
    )
    first = blr.run_mcmc(KEY, prior, X, y)
    more = blr.run_mcmc(jax.random.key(1), prior, X, y, state=first.state)
    assert more.status == 0 and more.state.uses_jumps
    shares = [np.mean(np.abs(draws.beta) < 1e-8) for draws in (first, more)]
    assert shares[1] == pytest.approx(shares[0], abs=0.04) and shares[0] > 0.1


@pytest.mark.thorough
@pytest.mark.optimised
def test_a_spike_and_a_slab_on_each_of_50_coefficients(rng):
    """Blocks of five correlated columns are orthogonal, so each block's 32 models can be summed."""
    basis = np.linalg.qr(rng.normal(size=(80, 50)))[0].reshape(80, 10, 5)
    X = 9 * (basis + 0.6 * basis.sum(-1, keepdims=True))
    y = X.reshape(80, 50) @ (0.3 * (rng.random(50) < 0.3)) + rng.normal(size=80)
    prior = blr.independent(two_normals([0.0, 0.0], [1e-6, 1.0], 0.7), sigma=1.0)
    draws = blr.run_mcmc(KEY, prior, X.reshape(80, 50), y)
    models, expected = np.array(list(itertools.product([False, True], repeat=5))), []
    for block in X.transpose(1, 0, 2):
        laws = [
            stats.multivariate_normal(cov=np.eye(80) + block[:, m] @ block[:, m].T) for m in models
        ]
        logs = [law.logpdf(y) for law in laws] + models.sum(1) * np.log(0.3 / 0.7)
        expected.extend(special.softmax(logs) @ models)
    assert draws.status == 0
    np.testing.assert_allclose((np.abs(draws.params.beta) > 1e-5).mean(0), expected, atol=0.06)


@pytest.mark.thorough
def test_a_mixture_on_sigma_has_its_weight(rng):
    X, y = np.ones((20, 1)), rng.normal(size=20)
    draws = blr.run_mcmc(
        KEY, blr.independent(sigma=two_normals([1.0, 0.0], [1e-4, 3.0], 0.1)), X, y
    )
    sigma = np.append(1, np.linspace(0.2, 4, 2000))
    likelihood = sigma**-19 * np.exp(-20 * y.var() / 2 / sigma**2)
    slab = np.trapezoid(0.9 * likelihood[1:] * stats.norm.pdf(sigma[1:], 0, 3), sigma[1:])
    expected = 0.1 * likelihood[0] / (0.1 * likelihood[0] + slab)
    assert draws.status == 0
    assert np.mean(np.abs(np.sqrt(draws.sigma2) - 1) < 5e-4) == pytest.approx(expected, abs=0.05)


def test_a_mixture_on_the_row_precisions_is_a_contaminated_normal():
    parts = dist.LogNormal(np.log([1.0, 0.01]), np.array([1e-4, 1e-3]))
    errors = dist.MixtureSameFamily(dist.Categorical(np.array([0.9, 0.1])), parts)
    y = np.array([0.0, 0.7, 3.0, 20.0])
    prior = blr.independent(sigma=1.0, row_precision=errors)
    found = blr.log_joint(blr.Params(np.zeros(1), 1.0), prior, np.ones((4, 1, 1)), y[:, None])
    expected = np.log(0.9 * stats.norm.pdf(y) + 0.1 * stats.norm.pdf(y, 0, 10))
    np.testing.assert_allclose(found, expected, atol=3e-3)


@pytest.mark.thorough
def test_a_function_with_a_gap(rng):
    X, y = np.ones((30, 1)), rng.normal(size=30)
    y = (y - y.mean())[None] + np.array([[0.0], [0.02], [0.04]])
    prior = blr.independent(lambda b: jnp.where(jnp.abs(b) > 0.7, 0.0, -jnp.inf).sum())
    draws = blr.run_mcmc(KEY, prior, X, y)
    beta, sigma = np.linspace(-3, 3, 6000), np.linspace(0.4, 4, 300)
    assert not draws.status.any()
    for own, values in zip(y, columns(draws), strict=True):
        weights = special.softmax(
            normal_likelihood(X, own, (beta[:, None],), sigma) - np.log(sigma)
        )
        assert cdf_distance(values[:, 0], beta, weights.sum(1) * (np.abs(beta) > 0.7)) < 0.06


def clustered(rng, n, p, share):
    X, bad = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))]), int(share * n)
    y = X[:, 1] + rng.normal(size=n)
    X[:bad, 1:] = 6 * np.eye(p - 1)[0] + 0.1 * rng.normal(size=(bad, p - 1))
    y[:bad] = -12 + 0.3 * rng.normal(size=bad)
    return X, y


def cauchy_cdfs(X, y):
    flat = [(1, 1, stats.uniform(-1e6, 2e6))]
    fits = [np.array([0.0, 1.0]), np.linalg.lstsq(X, y)[0]]
    return quadrature_sweep.true_cdfs(quadrature_sweep.Problem(None, flat, np.inf, 1.0, X, y, fits))


CAUCHY = blr.independent(row_precision=blr.student_t_errors(1.0))


@pytest.mark.thorough
def test_a_cluster_of_outliers_and_the_clean_rows_each_have_their_weight(rng):
    X, y = map(
        np.array, zip(*(clustered(rng, 40, 2, k / 40) for k in (8, 9, 10, 12) * 2), strict=True)
    )
    draws = blr.run_mcmc(KEY, CAUCHY, X, y)
    clean = (draws.params.beta[..., 1] > 0).mean(-1)
    assert not draws.status.any() and ((clean > 0.05) & (clean < 0.95)).any()
    for k in range(8):
        one = draws._replace(beta=draws.beta[k], sigma2=draws.sigma2[k], status=draws.status[k])
        assert quadrature_sweep.distance(one, cauchy_cdfs(X[k], y[k])) < 0.06


@pytest.mark.thorough
def test_the_clean_fit_is_found_among_many_columns(rng):
    X, y = map(np.array, zip(*(clustered(rng, 400, 15, 0.1) for _ in range(4)), strict=True))
    draws = blr.run_mcmc(KEY, CAUCHY, X, y)
    assert (np.linalg.lstsq(X[0], y[0])[0][1] < -0.5) and not draws.status.any()
    np.testing.assert_allclose(draws.mean[:, 1], 1, atol=0.3)


@pytest.mark.thorough
def test_a_mode_that_is_left_unfitted_is_flagged(rng, monkeypatch):
    monkeypatch.setattr(search, "most_modes", lambda _: 1)
    # Another number of rows is another program, which leaves the compiled one unspoilt.
    draws = blr.run_mcmc(KEY, CAUCHY, *clustered(rng, 41, 2, 0.13))
    assert draws.state.unsettled and draws.status == Status.NOT_CONVERGED


@pytest.mark.parametrize(
    "pattern",
    [
        "mixture prior, t errors, p = 1",
        pytest.param("(cauchy|function) prior, normal errors, p = 2", marks=pytest.mark.thorough),
    ],
)
def test_a_part_of_the_sweep(pattern):
    share, worst = quadrature_sweep.sweep(20, 7, pattern)
    assert share >= 0.95 and worst < 0.1
