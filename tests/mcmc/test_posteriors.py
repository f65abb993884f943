"""`run_mcmc` with its defaults, on posteriors that break samplers, against quadrature."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.tree_util import Partial
from scipy import special, stats

import jaxblr as blr
from jaxblr import Status
from tests.mcmc.oracles import (
    KEY,
    assert_moments,
    cdf_distance,
    columns,
    compilations,
    grid_moments,
    normal_likelihood,
    pick,
    simulate,
)

pytestmark = pytest.mark.slow

N = 60


def normal_cases():
    """Data, then the mean and scale of a normal prior."""
    rng = np.random.default_rng(1)
    u, v, noise = rng.normal(size=(3, N))
    X, year = np.stack([u, v], 1), np.stack([np.ones(N), rng.integers(1990, 2021, N)], 1)
    y, wide = u + v + noise, (0.0, 10.0)
    return {
        "correlated": (np.stack([u, u + 0.045 * v], 1), y, *wide),
        "scales": (X * [1e6, 1e-6], y, 0.0, [1.0, 1e8]),
        "year": (year, 0.1 * year[:, 1] + noise, 0.0, 1000.0),
        "tight and far": (X, y, 20.0, 0.01),
        "a lesser mode at the data": (X, u + v + 0.01 * noise, 30.0, 1.0),
        "repeated column": (np.stack([u, u], 1), y, *wide),
        "one row": (X[:1], y[:1], *wide),
        "no rows": (X[:0], y[:0], 1.0, 2.0),
        "nan": (X, np.where(np.arange(N) == 5, np.nan, y), *wide),
        "bad prior": (X, y, 0.0, -1.0),
        "too few digits": (X, 1e9 * u + noise, 1e9, 1e-3),
    }


def run_normal(cases):
    def padded(x):
        return np.concatenate([x, np.full((N - len(x), *x.shape[1:]), np.nan)])

    X, y, loc, scale = zip(*cases, strict=True)
    mask = np.arange(N) < np.array([len(one) for one in y])[:, None]
    X, y = (np.array([padded(one) for one in x], np.float32) for x in (X, y))
    loc, scale = (np.array([np.broadcast_to(v, 2) for v in x], np.float32) for x in (loc, scale))
    prior = blr.independent(dist.Normal(loc, scale, validate_args=False), dist.HalfNormal(20.0))
    return blr.run_mcmc(KEY, prior, X, y, mask=mask)


@pytest.fixture(scope="module")
def normal_runs():
    cases = normal_cases()
    draws = run_normal(cases.values())
    return {name: pick(draws, k) for k, name in enumerate(cases)}


def normal_posterior(X, y, loc, scale):
    """The moments of (β, σ): β is normal given σ, which is summed over a grid."""
    loc, scale = np.broadcast_to(loc, X.shape[1]), np.broadcast_to(scale, X.shape[1])
    Z, r = X * scale, y - X @ loc
    sigmas, found = np.geomspace(1e-4, 150, 3000), []
    for sigma in sigmas:
        precision = Z.T @ Z / sigma**2 + np.eye(len(loc))
        V = np.linalg.inv(precision)
        m = V @ Z.T @ r / sigma**2
        squares = np.sum((r - Z @ m) ** 2) / sigma**2 + m @ m + (sigma / 20) ** 2
        log_mass = (1 - len(y)) * np.log(sigma) - (np.linalg.slogdet(precision)[1] + squares) / 2
        found.append(
            (log_mass, np.append(loc + scale * m, sigma), np.append(scale**2 * np.diag(V), 0))
        )
    log_mass, means, variances = map(np.array, zip(*found, strict=True))
    weights = np.exp(log_mass - log_mass.max()) / np.exp(log_mass - log_mass.max()).sum()
    mean = weights @ means
    return mean, np.sqrt(weights @ (variances + (means - mean) ** 2))


@pytest.mark.parametrize("name", list(normal_cases())[:8])
def test_normal_prior(name, normal_runs):
    draws = normal_runs[name]
    assert draws.status == 0
    assert_moments(columns(draws), *normal_posterior(*normal_cases()[name]))


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("nan", Status.NONFINITE_INPUT),
        ("bad prior", Status.BAD_PRIOR),
        ("too few digits", Status.IMPRECISE),
    ],
)
def test_what_has_no_answer_is_nan_with_a_status(name, status, normal_runs):
    assert normal_runs[name].status == status
    assert np.isnan(normal_runs[name].beta).all() and np.isnan(normal_runs[name].mean).all()


def test_other_data_and_prior_values_compile_nothing_and_touch_no_neighbour():
    cases = normal_cases()
    before = run_normal(cases.values())
    cases["nan"] = cases["bad prior"] = cases["tight and far"] = cases["scales"]
    with compilations() as seen:
        draws = run_normal(cases.values())
    assert not seen
    for k in (0, 6):
        np.testing.assert_array_equal(draws.beta[k], before.beta[k])


def test_a_positive_prior_given_as_a_function_truncates_the_posterior(rng):
    X, noise = simulate(rng, N, 2)[0], rng.normal(size=N)
    y = np.stack([X @ beta + noise for beta in ([1, 1], [0.1, -0.1], [6, -4])]).astype(np.float32)
    prior = blr.independent(lambda b: jnp.where(b > 0, -b, -jnp.inf), dist.Uniform(0.0, 4.0))
    draws = blr.run_mcmc(KEY, prior, X, y)
    assert not draws.status.any()
    assert draws.beta.min() > 0 and draws.sigma2.max() <= 16
    for k, top in enumerate([(2, 2), (1, 0.8), (7, 0.6)]):

        def posterior(a, b, sigma, k=k):
            return normal_likelihood(X, y[k], (a, b), sigma) - a - b

        truth = grid_moments(posterior, (0, top[0], 120), (0, top[1], 200), (0.4, 4, 200))
        assert_moments(columns(pick(draws, k)), *truth)


@pytest.mark.thorough
def test_a_heavy_tailed_prior_in_conflict(rng, as_on_a_gpu):
    # An accelerator makes the jumps of many data sets at once, and drops those not needed.
    X, y = np.ones((N, 1), np.float32), rng.normal(size=N).astype(np.float32)
    locs, scales = (x.reshape(-1, 1) for x in np.meshgrid(np.linspace(0, 1.6, 9), [0.003, 0.05]))
    df = np.where(np.arange(18) < 5, 1.0, 3.0)[:, None]
    draws = blr.run_mcmc(KEY, blr.independent(dist.StudentT(df, locs, scales)), X, y)
    assert not draws.status.any()
    assert draws.state.misses_tail.any() and draws.state.has_rival.any()
    assert 1 < draws.state.uses_jumps.sum() < 18
    beta, sigma = np.linspace(-1, 2, 6000), np.linspace(0.4, 3.5, 300)
    likelihood = normal_likelihood(X, y, (beta[:, None],), sigma) - np.log(sigma)
    for k, values in enumerate(columns(draws)):
        weights = special.softmax(
            likelihood + stats.t.logpdf(beta[:, None], df[k], locs[k], scales[k])
        )
        assert cdf_distance(values[:, 0], beta, weights.sum(1)) < 0.06
        assert cdf_distance(values[:, 1], sigma, weights.sum(0)) < 0.06


def test_more_columns_than_rows_under_a_laplace_prior(rng):
    X, y = simulate(rng, 5, 12)
    draws = blr.run_mcmc(KEY, blr.independent(dist.Laplace(), dist.Gamma(4.0, 4.0)), X, y)
    # A Laplace prior is a mixture of normals, given whose variances β integrates out.
    variances, sigma = rng.exponential(2, (100_000, 12)), rng.gamma(4, 1 / 4, 100_000)
    cross = variances[:, None] * X
    covariance = cross @ X.T + sigma[:, None, None] ** 2 * np.eye(5)
    inverse = np.linalg.inv(covariance)
    weights = np.exp(-(np.linalg.slogdet(covariance)[1] + inverse @ y @ y) / 2)
    means = np.column_stack([np.einsum("knp,kn->kp", cross, inverse @ y), sigma])
    within = np.pad(variances - np.sum(cross * (inverse @ cross), 1), [(0, 0), (0, 1)])
    mean = np.average(means, 0, weights)
    assert draws.status == 0
    assert_moments(
        columns(draws), mean, np.average(within + (means - mean) ** 2, 0, weights) ** 0.5
    )


def test_robust_errors_disown_a_cluster_of_high_leverage(rng):
    x = np.append(rng.normal(size=N - 8), 12 + rng.normal(size=8) / 10)
    y = np.append(2 * x[:-8], np.full(8, -10.0)) + rng.normal(size=N) / 5
    prior = blr.independent(row_precision=dist.Exponential(1.0))
    draws = blr.run_mcmc(KEY, prior, x[:, None], y, return_row_precision=True)

    def posterior(beta, sigma):
        # Exponential precisions are Gamma(1, 1), which gives 2 degrees of freedom.
        rows = stats.t.logpdf(y, 2, beta[..., None] * x, sigma[..., None])
        return rows.sum(-1) - np.log(sigma)

    assert draws.status == 0
    assert_moments(columns(draws), *grid_moments(posterior, (-2, 3, 600), (0.05, 4, 300)))
    assert draws.row_precision[-8:].max() < 0.01 < draws.row_precision[:-8].min()
    errors = draws.sample_predictive(KEY, np.zeros((1, 1)))[..., 0] / np.sqrt(draws.sigma2)
    assert stats.kstest(errors.ravel(), stats.t(2).cdf).pvalue > 0.001


def student_or_normal(df, loc, scale, x):
    """A flat prior has an infinite scale, and a normal one a huge df."""
    return -(df + 1) / 2 * jnp.log1p(((x - loc) / scale) ** 2 / df)


def published_prior(*parts):
    def values(part):
        df = 1 if "cauchy" in part["family"] else part.get("df", 1e12)
        return df, part.get("loc", 0), part.get("scale", np.inf)

    return Partial(student_or_normal, *np.array([values(part) for part in parts], np.float32).T)


def test_posteriordb(reference_data):
    files = sorted((reference_data / "posteriordb").glob("*.json"))
    assert len(files) == 20
    for file in files:
        model = json.loads(file.read_text())
        table = np.loadtxt(file.with_suffix(".csv"), np.float32, delimiter=",", skiprows=1)
        n, p = table.shape[0], table.shape[1] - 1
        # Masked rows and empty columns give them all one shape, and so one compilation.
        table = np.pad(table, [(0, 5000 - n), (0, 25 - p)])
        beta = published_prior(*model["coef_prior"], *[{"family": "normal", "scale": 1}] * (25 - p))
        prior = blr.independent(beta, published_prior(model["sigma_prior"]))
        draws = blr.run_mcmc(KEY, prior, table[:, 1:], table[:, 0], mask=np.arange(5000) < n)
        assert draws.status == 0, file.name
        values = columns(jax.device_get(draws))[:, [*range(p), -1]]
        assert_moments(values, *(np.array(model["reference"][k]) for k in ("mean", "sd")))
