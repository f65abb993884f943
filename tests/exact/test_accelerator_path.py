"""The programs that are made for a GPU keep the promise. Here they run on any device, small."""

import jax
import numpy as np
import pytest

import jaxblr as blr
from jaxblr.core import platforms
from tests.exact.test_accuracy import awkward_design
from tests.oracles import assert_close, assert_promise, least_squares, regression, share_of_promise

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")


def fit(X, y, **options):
    posterior = blr.update(blr.reference_prior(X.shape[-1]), X, y, **options)
    return posterior.mean, posterior.b, blr.status(posterior)


def assert_right_or_refused(found, X, y):
    for mean, b, status, *data in zip(*map(np.asarray, found), X, y, strict=True):
        assert np.isnan(b) == (status != 0)
        assert status or max(share_of_promise(mean, b, least_squares(*data), *data)) <= 1


@pytest.mark.parametrize(
    ("n", "p", "transform"),
    [(41, 4, jax.jit), (301, 3, jax.jit), (67, 13, lambda f: f)],
    ids=["short, in registers", "long, in registers", "in tiles and blocks"],
)
def test_random_designs_are_right_or_refused(n, p, transform, rng):
    X, y = map(np.stack, zip(*(awkward_design(rng, n, p, "f") for _ in range(200)), strict=True))
    X[0], y[0] = regression(rng, n, p, centre=50, noise=0.02)
    X[1, 0, 1] = np.nan
    found = transform(fit)(X, y)
    assert found[2][:2].tolist() == [0, blr.Status.NONFINITE_INPUT] and np.mean(found[2] == 0) > 0.3
    assert_right_or_refused(found, X, y)


@pytest.mark.parametrize("p", [3, 11])
def test_precisions_masks_and_float64_digits(p, rng):
    X, y = regression(rng, 53, p, (101,), centre=1e5, noise=0.01)
    w, mask = rng.uniform(0.5, 2, y.shape), rng.random(y.shape) < 0.8
    X[~mask] = np.nan
    mean, b, status = fit(X, y, precision=w, mask=mask)
    for k in range(0, 101, 10):
        root = np.sqrt(w[k, mask[k]])
        exact = least_squares(X[k, mask[k]] * root[:, None], y[k, mask[k]] * root)
        assert np.all(
            np.abs(mean[k] - exact.mean) < 0.1 * np.sqrt(exact.b / exact.a * np.diag(exact.V))
        )
        assert status[k] == 0 and abs(b[k] / exact.b - 1) < 0.01


def test_a_design_too_wide_for_one_kernel(rng):
    X, y = regression(rng, 211, 41, (5,), "f", centre=50, noise=0.02)
    found = fit(X, y)
    assert not found[2].any()
    assert_right_or_refused(found, X, y)


def test_responses_on_one_design(rng):
    X = np.column_stack([np.ones(150), rng.integers(1990, 2021, 150)]).astype("f")
    noise = np.logspace(-2, 2, 5)[:, None] * rng.normal(size=(5, 150))
    y = (100 + rng.normal(size=(5, 1)) * X[:, 1] + noise).astype("f")
    found = fit(X, y)
    assert not found[2].any()
    assert_right_or_refused(found, [X] * 5, y)


def test_a_tall_collinear_design_is_factored_as_a_tree(rng, monkeypatch):
    # With little room, the rows take several trees.
    monkeypatch.setitem(platforms.PLATFORMS, "gpu", platforms.platform()._replace(chunk=2**15))
    X, y = regression(rng, 20_011, 3, dtype="f", centre=3)
    X[:, 2] = X[:, 1] + 0.003 * X[:, 2]
    assert_promise(blr.update(blr.reference_prior(3), X, y), X, y)


@pytest.mark.parametrize("window", [None, 100])
def test_windows_are_merged_as_a_tree(window, rng):
    X, y = regression(rng, 523, 2, dtype="f", centre=2000)
    mean = blr.rolling(blr.reference_prior(2), X, y, window).mean
    for end in (17, 256, 257, 523):
        rows = slice(max(0, end - (window or end)), end)
        assert_close(mean[end - 1], least_squares(X[rows], y[rows]).mean, 1e-3)
