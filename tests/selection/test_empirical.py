import numpy as np
import pytest
from scipy import optimize, stats

import jaxblr as blr
from tests.oracles import assert_close, regression

pytestmark = pytest.mark.slow


def test_ridge_finds_the_ratio_of_scikit_learn(dtype):
    datasets, models = (
        pytest.importorskip(f"sklearn.{name}") for name in ("datasets", "linear_model")
    )
    X, y = datasets.load_diabetes(return_X_y=True)
    y = y - y.mean()
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    theirs = models.BayesianRidge(fit_intercept=False, tol=1e-10, **flat).fit(X, y)
    prior, converged = blr.fit_prior(X, y)
    assert converged
    assert_close(
        np.diag(prior.V),
        np.full(10, theirs.alpha_ / theirs.lambda_),
        5e-3 if dtype == np.float32 else 1e-5,
    )


def dense_evidence(X, y, variances):
    """With a flat intercept and p(σ²) ∝ 1/σ², up to a constant."""
    basis = np.linalg.svd(X[:, :1])[0][:, 1:]
    Z, r = basis.T @ X[:, 1:], basis.T @ y
    spread = np.eye(len(r)) + Z * variances @ Z.T
    return -(np.linalg.slogdet(spread)[1] + len(r) * np.log(r @ np.linalg.solve(spread, r))) / 2


@pytest.mark.parametrize(
    ("kind", "n", "p"), [("ridge", 40, 5), ("columns", 40, 5), ("ridge", 12, 37)]
)
def test_scales_are_a_maximum_whatever_the_units(kind, n, p, rng):
    X, y = regression(rng, n, p, (4,), centre=20)
    X[0, :, 3], y[1], X[3, 2, 1] = rng.normal(size=n), rng.normal(size=n), np.nan
    prior, converged = blr.fit_prior(X, y, kind=kind, flat_intercept=True)
    assert converged.tolist() == [True, True, True, False]
    variances = np.diagonal(prior.to_arrays()["factor"], 0, 1, 2)[:, 1:].astype(float) ** -2
    for k in range(3):
        moves = np.ones((1, p - 1)) if kind == "ridge" else np.eye(p - 1)
        others = [
            dense_evidence(X[k], y[k], variances[k] * f**move)
            for move in moves
            for f in (0.01, 0.7, 1.4, 100)
        ]
        assert dense_evidence(X[k], y[k], variances[k]) > max(others) - 5e-3
    units = 10.0 ** rng.uniform(-4, 4, p)
    other = blr.fit_prior(X * units, 1e3 * y, kind=kind, flat_intercept=True).prior
    fitted = blr.predict(blr.update(prior, X, y), X).loc[:3]
    assert_close(
        blr.predict(blr.update(other, X * units, 1e3 * y), X * units).loc[:3] / 1e3, fitted, 5e-3
    )


def test_a_constant_column_beside_a_flat_intercept_changes_no_fit(rng):
    X, y = regression(rng, 40, 5, (4,))
    X[..., 4] = np.array([0, 0.1, 7.3, -1e3])[:, None]
    X[..., :4], y[:] = X[0, :, :4], y[0]
    prior, converged = blr.fit_prior(X, y, kind="ridge", flat_intercept=True)
    fitted = blr.predict(blr.update(prior, X, y), X).loc
    assert converged.all()
    assert_close(fitted, np.tile(fitted[0], (4, 1)), 1e-3)


def simulate_groups(rng, count, n):
    mean, V, a, b = (
        np.array([-90.0, 2.0, -1.0]),
        np.array([[2, 0, 0.3], [0, 0.01, 0], [0.3, 0, 0.5]]),
        4.0,
        6.0,
    )
    sigma = np.sqrt(b / rng.gamma(a, size=(count, 1)))
    beta = mean + sigma * rng.multivariate_normal(np.zeros(3), V, count)
    X = regression(rng, n, 3, (count,))[0] * [1, 5, 1]
    return (
        (mean, V, a, b),
        X,
        np.einsum("gnp,gp->gn", X, beta) + sigma * rng.normal(size=(count, n)),
    )


@pytest.mark.thorough
def test_pooled_recovers_a_known_prior_in_any_units(rng, strict):
    (mean, V, a, b), X, y = simulate_groups(rng, 10_000, 8)
    mask = np.arange(8) < rng.integers(0, 9, (10_000, 1))
    X[0, 0, 0], mask[0] = np.nan, True
    prior, converged = blr.fit_prior(X, y, mask=mask)
    spread = np.sqrt(np.diag(V))
    assert converged
    assert np.abs((np.asarray(prior.mean) - mean) / spread).max() < 0.1
    assert np.abs((np.asarray(prior.V) - V) / np.outer(spread, spread)).max() < 0.12
    np.testing.assert_allclose([prior.a, prior.b], [a, b], 0.12)
    units = np.array([1, 1e-4, 1e3])
    other = blr.fit_prior(X * units, 1e3 * y, mask=mask).prior
    assert_close(np.asarray(other.mean) * units / 1e3, prior.mean, 1e-3)
    assert_close(np.diag(other.V) * units**2, np.diag(prior.V), 0.02)


@pytest.mark.thorough
def test_pooled_with_a_flat_intercept_for_each_outer_member(rng):
    (mean, _, a, b), X, y = simulate_groups(rng, 4_000, 8)
    X, y = X.reshape(2, -1, 8, 3), (y + 1e3 * rng.normal(size=(4_000, 1))).reshape(2, -1, 8)
    prior, converged = blr.fit_prior(X, y, flat_intercept=True)
    assert converged.tolist() == [True, True]
    posterior = blr.update(prior, X, y)
    np.testing.assert_allclose(posterior.mean[..., 1:].mean(1), [mean[1:]] * 2, atol=0.08)
    np.testing.assert_allclose(posterior.b.mean(1) / (posterior.a.mean(1) - 1), b / (a - 1), 0.1)


def test_variance_prior_is_the_maximum_likelihood_f_distribution(rng):
    X = regression(rng, 9, 3)[0]
    y = np.sqrt(0.03 / rng.gamma(3, size=(3_000, 1))) * rng.normal(size=(3_000, 9)) + X @ [5, 1, 2]
    variances = np.linalg.lstsq(X, y.T)[1] / 6

    def loss(point):
        return -stats.f(6, 2 * np.exp(point[0]), scale=np.exp(point[1])).logpdf(variances).sum()

    a, scale = np.exp(optimize.minimize(loss, [1, -4], method="Nelder-Mead").x)
    prior, converged = blr.fit_prior(blr.compress(X, y), kind="variance")
    posterior = blr.update(prior, X, y)
    assert converged
    assert_close(posterior.b / posterior.a, (a * scale + 3 * variances) / (a + 3), 5e-3)


@pytest.mark.thorough
def test_pooling_beats_separate_and_complete_fits_on_radon(reference_data):
    county, floor, _, radon = np.loadtxt(
        reference_data / "tables/radon_mn.csv", delimiter=",", skiprows=1
    ).T
    X = np.column_stack([np.ones(len(floor)), floor])
    member = county == np.unique(county)[:, None]
    held = np.random.default_rng(0).permutation(len(floor)) % 10 == np.arange(10)[:, None, None]
    fitted = blr.fit_prior(X, radon, mask=member & ~held)
    assert fitted.converged.all()

    def scores(prior, mask):
        posterior = blr.update(prior, X, radon, mask=mask)
        return np.where(member & held, blr.predict(posterior, X).log_prob(radon), 0).sum((0, 1))

    pooled = scores(fitted.prior, member & ~held)
    separate, complete = (
        scores(blr.reference_prior(2), (m & ~held)) for m in (member, member | True)
    )
    answered = np.isfinite(separate)
    assert np.isfinite(blr.update(fitted.prior, X, radon, mask=member).mean).all()
    assert pooled.sum() > complete.sum() and pooled[answered].sum() > separate[answered].sum()


@pytest.mark.parametrize(
    "options", [{"kind": "lasso"}, {"kind": "pooled"}, {"flat_intercept": True}]
)
def test_requests_that_make_no_sense_are_refused(options):
    with pytest.raises(ValueError, match=r"kind|several|no scale"):
        blr.fit_prior(np.ones((5, 1)), np.arange(5.0), **options)
