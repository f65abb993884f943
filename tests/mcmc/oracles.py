"""Simulated data, and posteriors worked out without jaxblr."""

import contextlib

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import stats

from tests.oracles import dense_posterior

KEY = jax.random.key(0)


def approx(expected, **tolerance):
    return pytest.approx(float(expected), **tolerance)


def simulate(rng, n, p, batch=(), dtype=np.float32):
    X = rng.normal(size=(*batch, n, p)) + rng.normal(size=(*batch, n, 1))
    y = (X @ rng.normal(size=(*batch, p, 1)))[..., 0] + rng.normal(size=(*batch, n))
    return X.astype(dtype), y.astype(dtype)


def closed_form(v, a, b, X, y, w=None):
    """The moments of (β, σ²) under NIG(0, vI, a, b), or under the reference prior if v is None."""
    p = X.shape[1]
    beta, V, a, b = dense_posterior(np.zeros(p), v and v * np.eye(p), a, b, X, y, w)
    sigma2 = b / (a - 1)
    return np.append(beta, sigma2), np.append(sigma2 * np.diag(V), sigma2**2 / (a - 2)) ** 0.5


def grid_moments(log_density, *axes):
    """Each argument's mean and standard deviation, by the midpoint rule on (low, high, cells)."""
    points = [np.linspace(low, high, 2 * cells + 1)[1::2] for low, high, cells in axes]
    grids = np.meshgrid(*points, indexing="ij", sparse=True)
    values = log_density(*grids)
    weights = np.exp(values - values.max())
    weights /= weights.sum()
    mean = np.array([np.sum(weights * grid) for grid in grids])
    squares = [np.sum(weights * (grid - m) ** 2) for grid, m in zip(grids, mean, strict=True)]
    return mean, np.sqrt(squares)


def normal_likelihood(X, y, betas, sigma):
    """The log likelihood on a grid of coefficients and σ, up to a constant."""
    X, y = np.asarray(X, float), np.asarray(y, float)
    gram, moment = X.T @ X, X.T @ y
    squares = y @ y - 2 * sum(m * b for m, b in zip(moment, betas, strict=True))
    for (i, j), entry in np.ndenumerate(gram):
        squares = squares + entry * betas[i] * betas[j]
    return -len(y) * np.log(sigma) - squares / (2 * sigma**2)


def columns(draws):
    """The draws of the coefficients and σ, with all chains together."""
    beta, sigma2 = (np.asarray(x, float) for x in draws.params)
    return np.concatenate([beta, np.sqrt(sigma2)[..., None]], -1)


def assert_moments(values, mean, std):
    """Means within 0.1 standard deviations, and standard deviations within 10%."""
    np.testing.assert_allclose((values.mean(-2) - mean) / std, 0, atol=0.1)
    np.testing.assert_allclose(values.std(-2) / std, 1, atol=0.1)


def cdf_distance(values, midpoints, masses):
    """The largest gap between the CDF of some draws and that of masses on a grid."""
    found = np.searchsorted(np.sort(values), (midpoints[1:] + midpoints[:-1]) / 2) / len(values)
    return np.abs(found - np.cumsum(masses)[:-1] / masses.sum()).max()


def least_p_value(draws, truth):
    """Of tests that each true quantity has a uniform rank among its 19 draws, on the last axis."""
    ranks = np.sum(draws < truth, -1)
    return min(stats.chisquare(np.bincount(r // 2, minlength=10)).pvalue for r in ranks)


def nuts(model, *arguments, **options):
    """One long chain of NumPyro's NUTS, as one program instead of hundreds of small ones."""
    kernel = NUTS(model, dense_mass=True, **options)

    def run(key):
        mcmc = MCMC(kernel, num_warmup=1000, num_samples=8000, progress_bar=False)
        mcmc.run(key, *arguments)
        return mcmc.get_samples()

    return jax.device_get(jax.jit(run)(KEY))


def pick(draws, index):
    return jax.tree.map(lambda part: np.asarray(part)[index], draws)


@contextlib.contextmanager
def compilations():
    """A list that gets an entry for each compilation."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
