"""Each fault has its own status or error, and touches no other data set."""

import numpy as np
import pytest

import jaxblr as blr
from jaxblr import Status
from tests.oracles import (
    assert_close,
    assert_same_belief,
    dense_posterior,
    random_prior,
    regression,
)

N, P = 23, 3


@pytest.mark.parametrize("how", ["mask", "precision"])
@pytest.mark.parametrize("n", [3, N])
def test_absent_rows_have_no_effect(how, n, rng):
    (X, y), args = regression(rng, n, P), random_prior(rng, P)
    prior, kept = blr.nig(*args), np.arange(n) % 3 > 0
    X[0, 0], X[~kept, 1], y[~kept] = np.nan, np.inf, np.nan
    options = {how: kept if how == "mask" else 1.0 * kept}
    assert_same_belief(blr.update(prior, X, y, **options), dense_posterior(*args, X[kept], y[kept]))
    assert_close(
        blr.log_evidence(prior, X, y, **options), blr.log_evidence(prior, X[kept], y[kept])
    )


def test_no_rows_leave_the_prior(rng):
    (X, y), prior = regression(rng, N, P), blr.nig(*random_prior(rng, P))
    for data, mask in (((X[:0], y[:0]), None), ((X, y), np.zeros(N, bool))):
        assert_same_belief(blr.update(prior, *data, mask=mask), prior)
        assert abs(blr.log_evidence(prior, *data, mask=mask)) < 1e-5
    assert blr.update(prior, X[None][:0], y[None][:0]).mean.shape == (0, P)


def test_each_fault_is_named_and_stays_in_its_data_set(rng, dtype):
    X, y = regression(rng, N, P, (10,), dtype, centre=20)
    w, prior = np.ones((10, N), dtype), blr.reference_prior(P)
    clean = blr.update(prior, X, y, precision=w)
    X[1, 4, 1], y[2, 0], w[3, 5], w[4, 5], w[5, P:] = np.nan, np.inf, -1, np.nan, 0
    X[6, :, 2], X[7, :, 2] = 0.3 * X[6, :, 1], 7.3
    X[8, :, 1] -= 20
    X[8, :, 2] = X[8, :, 1] + 60 * np.finfo(dtype).eps * rng.normal(size=N)
    y[8] += 1e3 * (X[8, :, 2] - X[8, :, 1]) / np.finfo(dtype).eps
    posterior = blr.update(prior, X, y, precision=w)
    assert [Status(int(code)).name for code in blr.status(posterior)] == [
        *("OK", "NONFINITE_INPUT", "NONFINITE_INPUT", "BAD_PRECISION", "BAD_PRECISION"),
        *("IMPROPER", "IMPROPER", "IMPROPER", "IMPRECISE", "OK"),
    ]
    np.testing.assert_array_equal(posterior.mean[::9], clean.mean[::9])
    results = posterior.mean, posterior.V, posterior.b, *blr.predict(posterior, X[0]).interval(0.9)
    assert all(np.isnan(x[1:9]).all() and np.isfinite(x[::9]).all() for x in results)


def test_a_bad_response_leaves_its_design_to_the_others(rng):
    X, y = regression(rng, N, P)[0], rng.normal(size=(3, N))
    y[1, 3] = np.nan
    posterior = blr.update(blr.reference_prior(P), X, y)
    assert blr.status(posterior).tolist() == [0, Status.NONFINITE_INPUT, 0]
    assert_close(posterior.mean[::2], np.linalg.lstsq(X, y[::2].T)[0].T)


@pytest.mark.parametrize("first", [2, 3, 8])
def test_further_rows_make_an_improper_posterior_proper(first, rng):
    X, y = regression(rng, N, P)
    if first > P:
        X[:first, 2] = X[:first, 1]
    early = blr.update(blr.reference_prior(P), X[:first], y[:first])
    assert blr.status(early) == Status.IMPROPER and np.isnan(early.mean).all()
    assert_same_belief(
        blr.update(early, X[first:], y[first:]), dense_posterior(None, None, 0, 0, X, y)
    )


@pytest.mark.parametrize(
    "change",
    [
        {"V": [[1, 2, 0], [2, 1, 0], [0, 0, 1]]},
        {"V": [[1, 0.5, 0], [0, 1, 0], [0, 0, 1]]},
        {"V": np.outer([0.1, 0.7, 1.3], [0.1, 0.7, 1.3]) + np.diag([0, 0, 1])},
        {"V": [1, 0, 1]},
        {"V": -1.0},
        {"mean": [0, np.nan, 0]},
        {"a": np.nan},
        {"b": -1.0},
    ],
)
def test_a_bad_prior_is_a_status(change, rng):
    prior = blr.nig(**{"mean": np.zeros(P), "V": 1.0, "a": 1.0, "b": 1.0} | change)
    X, y = regression(rng, N, P)
    posterior = blr.update(prior, X, y)
    assert blr.status(prior) == blr.status(posterior) == Status.BAD_PRIOR
    assert np.isnan(posterior.mean).all() and np.isnan(blr.log_evidence(prior, X, y))


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ((5, 3), (5, 1), r"\(5, 3\).*\(5, 1\)"),
        ((5,), (5,), r"X\[:, None\]"),
        ((5, 2), (5,), "3 coefficients"),
        ((2, 5, 3), (4, 5), r"X \(2,\), y \(4,\)"),
    ],
)
def test_shape_errors_name_the_shapes(X, y, message):
    with pytest.raises(ValueError, match=message):
        blr.update(blr.reference_prior(3), np.ones(X), np.ones(y))


def test_masked_arrays_are_refused_instead_of_misread():
    with pytest.raises(TypeError, match="mask="):
        blr.update(blr.reference_prior(1), np.ones((2, 1)), np.ma.masked_equal([1.0, -99], -99))


def test_every_status_has_its_own_message():
    assert len({status.message for status in Status}) == len(Status)


def test_integers_past_32_bits_do_not_wrap_round(rng):
    cents = rng.integers(0, 10**12, 40)
    X, y = np.column_stack([np.ones(40, int), cents]), 3 * cents + rng.integers(0, 10**9, 40)
    prior = blr.reference_prior(2)
    for found in (blr.update(prior, X, y), blr.condition(prior, blr.compress_chunks(X, y))):
        assert abs(found.mean[1] - 3) < 0.01
