import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxblr as blr
from tests.oracles import (
    assert_close,
    assert_same_belief,
    dense_posterior,
    random_prior,
    regression,
)

P = 3


@pytest.mark.parametrize("window", [2, 21, 67, None])
def test_windows_equal_fresh_fits_after_bad_rows_pass(window, rng, strict):
    n, args = 301, random_prior(rng, P)
    X, y = regression(rng, n, P, (2,), centre=3)
    w, mask = rng.uniform(0.5, 2, n), rng.random((2, n)) < 0.9
    X[1, 40, 1], y[1, 90], mask[1, [40, 90]] = 1e15, np.nan, True
    X[~mask] = np.nan
    found = blr.rolling(blr.nig(*args), X, y, window, precision=w, mask=mask)
    mean, b, status = map(np.asarray, (found.mean, found.b, blr.status(found)))
    for k, end in np.ndindex(2, n):
        held = [i for i in range(max(0, end + 1 - (window or n)), end + 1) if mask[k, i]]
        if k == 1 and 90 in held:
            assert status[k, end] == blr.Status.NONFINITE_INPUT
        elif k == 0 or 40 not in held:
            exact = dense_posterior(*args, X[k, held], y[k, held], w[held])
            assert_close(mean[k, end], exact.mean)
            assert_close(b[k, end], exact.b)


def test_rolling_reference_prior_on_calendar_years(rng):
    X = np.column_stack([np.ones(400), 1990 + np.arange(400) / 12]).astype(np.float32)
    y = (X @ [-990, 0.5] + rng.normal(size=400)).astype(np.float32)
    found = blr.rolling(blr.reference_prior(2), X, y, 60)
    assert blr.status(found).tolist() == [blr.Status.IMPROPER] * 2 + [0] * 398
    assert_same_belief(found[-1], dense_posterior(None, None, 0, 0, X[-60:], y[-60:]))


@pytest.mark.parametrize("window", [0, -3, 2.5])
def test_bad_windows_are_refused(window):
    with pytest.raises(ValueError, match="window"):
        blr.rolling(blr.reference_prior(1), np.ones((4, 1)), np.ones(4), window)


def test_log_predictives_sum_to_the_evidence(rng, strict):
    (X, y), (mean, V, a, b) = regression(rng, 70, P), random_prior(rng, P)
    w, mask = rng.uniform(0.5, 2, 70), rng.random(70) < 0.8
    found = blr.log_predictives(
        blr.nig(mean, V, a, b), np.where(mask[:, None], X, np.nan), y, precision=w, mask=mask
    )
    for end in (9, 70):
        Z, kept = X[:end][mask[:end]], np.flatnonzero(mask[:end])
        expected = stats.multivariate_t(
            Z @ mean, b / a * (np.diag(1 / w[kept]) + Z @ V @ Z.T), 2 * a
        )
        assert_close(found[:end].sum(), expected.logpdf(y[kept]))
    assert not np.asarray(found)[~mask].any()


@given(st.floats(0, 1), st.integers(0, 2**32 - 1))
def test_forgetting_weighs_the_rows_down(factor, seed):
    rng = np.random.default_rng(seed)
    (X, y), args = regression(rng, 23, P), random_prior(rng, P)
    prior = blr.nig(*args)
    exact = dense_posterior(*args, X, y, np.full(23, factor))._replace(a=args[2] + factor * 23 / 2)
    assert_same_belief(blr.forget(blr.update(prior, X, y), prior, factor), exact)


def test_a_bad_forgetting_factor_is_a_status():
    prior = blr.nig(np.zeros(P), 1.0, 1.0, 1.0)
    assert blr.status(blr.forget(prior, prior, [0.5, 1.1, -1, np.nan])).tolist() == [0, 2, 2, 2]


def test_a_silent_column_returns_to_its_prior_variance(rng):
    X, y = regression(rng, 10_100, P, dtype=np.float32)
    X[100:, 2] = 0
    prior = blr.nig(np.zeros(P), 4.0, 2.0, 1.0)

    def step(belief, row):
        belief = blr.update(blr.forget(belief, prior, 0.98), *row)
        return belief, belief.V[2, 2]

    _, variances = jax.lax.scan(step, prior, (X[:, None], y[:, None]))
    assert variances[99] < 0.1 and variances.max() <= 4 * (1 + 1e-6)
    assert_close(variances[-1], 4, 1e-6)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(("designs", "responses"), [((), ()), ((2,), (2,)), ((), (2,))])
def test_a_carried_belief_keeps_its_shapes_and_types(rows, designs, responses, dtype, strict):
    prior = blr.nig(
        np.zeros((*responses, P), dtype), np.ones((*designs, P), dtype), 2, 1, diagonal_V=True
    )
    X, y = np.ones((*designs, rows, P), dtype), np.ones((*responses, rows), dtype)
    after = jax.eval_shape(lambda belief: blr.forget(blr.update(belief, X, y), prior, 0.9), prior)
    assert jax.tree.structure(after) == jax.tree.structure(prior)
    for new, old in zip(jax.tree.leaves(after), jax.tree.leaves(prior), strict=True):
        assert (new.shape, new.dtype, new.weak_type) == (old.shape, old.dtype, old.weak_type)
