"""The answer is that of the arrays as given: float64 with 64-bit mode off, frames and lists."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxblr as blr
from tests.oracles import assert_close, assert_promise, least_squares, regression

PRIOR = blr.reference_prior(2)


def far_from_zero(name, n, rng):
    k, noise = np.arange(n), rng.normal(size=n)
    x, y = {
        "northings": (k, 5_400_000 + 0.001 * k + 0.02 * noise),
        "prices": (np.sin(k), 1_234_567.89 + 0.05 * np.sin(k) + 0.01 * noise),
        "seconds": (1.7e9 + k, 0.01 * k + noise),
    }[name]
    return np.column_stack([np.ones(n), x]), y


WAYS_IN = {
    "update": lambda X, y: blr.update(PRIOR, X, y),
    "lists": lambda X, y: blr.update(PRIOR, X.tolist(), y.tolist()),
    "closed over": lambda X, y: jax.jit(lambda prior: blr.update(prior, X, y))(PRIOR),
    "responses": lambda X, y: blr.update(PRIOR, X, np.stack([y, -y]))[0],
    "halves": lambda X, y: blr.update(blr.update(PRIOR, X[::2], y[::2]), X[1::2], y[1::2]),
    "compress": lambda X, y: blr.condition(PRIOR, blr.compress(X, y)),
    "chunks": lambda X, y: blr.condition(PRIOR, blr.compress_chunks(X, y)),
    "groups": lambda X, y: blr.update_groups(PRIOR, X, y, np.zeros(len(y), int))[0],
    "rolling": lambda X, y: blr.rolling(PRIOR, X, y)[-1],
}


@pytest.mark.parametrize(("way", "n"), [*((way, 200) for way in WAYS_IN), ("update", 20_011)])
def test_the_centre_is_taken_off_before_rounding(way, n, rng):
    for name in ("northings", "prices", "seconds"):
        X, y = far_from_zero(name, n, rng)
        posterior = WAYS_IN[way](X, y)
        assert posterior.dtype == np.float32
        assert_promise(posterior, X, y)


@pytest.mark.parametrize("name", ["northings", "seconds"])
def test_scores_and_predictions_see_the_same_digits(name, rng):
    X, y = far_from_zero(name, 200, rng)
    near_X, near_y = X - [0, X[0, 1]], y - y[0]
    exact = least_squares(near_X, near_y)
    leverage = (near_X @ exact.V * near_X).sum(1)
    residual = near_y - near_X @ exact.mean
    variance = (2 * exact.b - residual**2 / (1 - leverage)) / 197 / (1 - leverage)
    assert_close(blr.loo(PRIOR, X, y).scale, np.sqrt(variance), 1e-3)
    predicted = blr.predict(blr.update(PRIOR, X, y), X)
    assert_close(predicted.scale, np.sqrt(exact.b / exact.a * (1 + leverage)), 1e-3)
    np.testing.assert_allclose(predicted.loc, y - residual, 2e-7, 1e-3)
    left_out = stats.t(197, scale=np.sqrt(variance)).logpdf(residual / (1 - leverage))
    assert_close(blr.loo_score(PRIOR, X, y).log_predictive, left_out, 2e-3)
    assert_close(blr.log_predictives(PRIOR, X, y)[-1], left_out[-1], 2e-3)


def test_masked_arrays_are_refused_in_lists_too(rng):
    X, y = regression(rng, 6, 2)
    masked = np.ma.masked_equal(np.where(np.arange(6) == 2, -999, y), -999)
    for given in (masked, [masked, masked], list(masked)):
        with pytest.raises(TypeError, match="mask="):
            blr.update(PRIOR, X, given)


@pytest.mark.parametrize("types", [("float64", "bool"), ("Float64", "boolean"), ("f4", "Int64")])
def test_frames_of_mixed_and_nullable_types(types, rng):
    pd = pytest.importorskip("pandas")
    X, y = np.column_stack([rng.normal(size=9), np.arange(9) % 2]), rng.normal(size=9)
    frame = pd.DataFrame(X).astype(dict(enumerate(types)))
    posterior = blr.update(PRIOR, frame, pd.Series(y, dtype=types[0]))
    assert_close(posterior.mean, np.linalg.lstsq(X, y)[0])
    assert_close(blr.predict(posterior, frame).loc, X @ np.linalg.lstsq(X, y)[0])
    gaps = frame.astype("Float64").mask(np.eye(9, 2) > 0)
    assert blr.status(blr.update(PRIOR, gaps, y)) == blr.Status.NONFINITE_INPUT


def test_averaging_does_not_take_a_column_far_from_zero_for_a_constant(rng):
    x = rng.normal(size=200)
    X, y = np.stack([1e5 + x, 1e6 + x, 1e9 + x, 1e9 + 0 * x])[..., None], x + rng.normal(size=200)
    found = blr.average_models(X, y, 1e6)
    assert found.status.tolist() == [0, blr.Status.IMPRECISE, blr.Status.IMPRECISE, 0]
    assert_close(found.mean[::3, 0], [np.polyfit(x, y, 1)[0], 0], 1e-3)
