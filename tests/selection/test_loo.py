"""Leave-one-out predictives against n refits, and the comparison of models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxblr as blr
from tests.oracles import assert_close, dense_posterior, least_squares, random_prior, regression

B, N, P = 6, 14, 3


def refits(X, y, prior=(None, None, 0, 0), w=None):
    """The location, scale and df of each row, by fitting the others in float64."""
    X, y, found = X.astype(float), y.astype(float), []
    for i in range(len(y)):
        rest = np.arange(len(y)) != i
        if w is None and prior[1] is None:
            fit = least_squares(X[rest], y[rest])
        else:
            fit = dense_posterior(*prior, X[rest], y[rest], None if w is None else w[rest])
        variance = fit.b / fit.a * ((1 if w is None else 1 / w[i]) + X[i] @ fit.V @ X[i])
        found.append((X[i] @ fit.mean, np.sqrt(variance), 2 * fit.a))
    return np.transpose(found)


def assert_refits(found, expected, tolerance):
    loc, scale, df = expected
    np.testing.assert_array_less(np.abs(found.loc - loc) / scale, tolerance)
    np.testing.assert_allclose(found.scale, scale, rtol=tolerance)
    np.testing.assert_allclose(np.broadcast_to(found.df, df.shape), df)


def scored(X, y):
    return blr.loo_score(blr.reference_prior(P), X, y)


@pytest.mark.slow
def test_equals_refits_with_a_prior_precisions_and_a_mask(rng, x64, strict):
    X, y = regression(rng, N, P)
    y = y + rng.normal(size=(2, N))
    y[1, 5] = 1e9
    prior, w, mask = random_prior(rng, P), rng.uniform(0.5, 3, N), np.arange(N) != 2
    X[2], y[:, 2], w[3] = np.nan, np.inf, 0
    found, kept = blr.loo(blr.nig(*prior), X, y, precision=w, mask=mask), mask & (w > 0)
    for k in range(2):
        assert_refits(found[k, kept], refits(X[kept], y[k, kept], prior, w[kept]), 1e-9)
    assert np.isnan(found.loc[:, ~kept]).all()


@pytest.mark.slow
def test_hard_rows_in_float32(rng):
    X, y = regression(rng, N, P, (B,), np.float32)
    y[0, 3] = 1e7
    X[1, 4, 1] = 3e4
    X[2, :, 1] = 1990 + 2 * np.arange(N)
    X[3, 7, 2], y[3, 7], y[3, 1] = 500, -4e4, 300
    X[4, :, 2] = np.arange(N) == 9
    X[5, 0, 1] = np.nan
    found, score = blr.loo(blr.reference_prior(P), X, y), scored(X, y)
    for k in range(4):
        assert_refits(found[k], refits(X[k], y[k]), 5e-3)
    others = np.arange(N) != 9
    assert_refits(found[4, others], refits(X[4, others, :2], y[4, others]), 2e-3)
    assert np.isnan([found.loc[4, 9], found.scale[4, 9], score.pit[4, 9], score.score[5]]).all()
    assert score.num_flagged.tolist() == [0, 0, 0, 0, 1, N]
    assert score.status.tolist() == [0] * 5 + [blr.Status.NONFINITE_INPUT]
    assert_close(score.score[4], np.nansum(score.log_predictive[4]))


@pytest.mark.slow
@given(st.integers(0, 2**31), st.floats(0, 6), st.floats(0, 3))
def test_a_row_does_not_inform_its_own_predictive(seed, size, reach):
    X, y = regression(np.random.default_rng(seed), N, P, (B,), np.float32)
    X[:, 0, 1] *= 10**reach
    before = blr.loo(blr.reference_prior(P), X, y)[:, 0]
    y[:, 0] += 10**size
    after = blr.loo(blr.reference_prior(P), X, y)[:, 0]
    assert_refits(after, (before.loc, before.scale, np.full(B, N - P - 1)), 2e-3)


@pytest.mark.slow
def test_more_columns_than_rows_and_a_known_variance(rng):
    X, y = regression(rng, 7, 12, dtype=np.float32)
    V = np.float32([1, 300, 1e6])[:, None, None] * np.eye(12, dtype=np.float32)
    found = blr.loo(blr.nig(np.zeros(12), V, 2, 1), X, y, sigma2=0.5)
    inverse = np.linalg.inv(np.eye(7) + X.astype(float) @ V @ X.T.astype(float))
    slack = np.diagonal(inverse, 0, 1, 2)
    exact = y - inverse @ y / slack, np.sqrt(0.5 / slack), np.full((3, 7), np.inf)
    assert_refits(found, exact, 2e-3)


@pytest.mark.slow
def test_hard_rows_of_a_wide_design_in_float32(rng, strict):
    X, y = regression(rng, N, 10, (B,), np.float32)
    w, mask = np.float32(rng.uniform(0.5, 3, N)), np.arange(N) != 2
    y[0, 3], X[1, 4, 1], X[2, :, 1] = 1e7, 3e4, 1990 + 2 * np.arange(N)
    X[3, :, 1], X[4, :, 2], X[:, 2] = X[3, :, 3] + 0.02 * X[3, :, 1], np.arange(N) == 9, np.nan
    found = blr.loo(blr.reference_prior(10), X, y, precision=w, mask=mask)
    for k in (0, 1, 2, 3, 5):
        assert_refits(found[k, mask], refits(X[k, mask], y[k, mask], w=w[mask]), 5e-3)
    assert np.flatnonzero(np.isnan(found.scale[4])).tolist() == [2, 9]


@pytest.mark.slow
def test_score_and_comparison_match_scipy(rng):
    X, y = regression(rng, N, P, (B,), np.float32)
    other = X.copy()
    other[..., 2] = rng.normal(size=(B, N))
    other[1, :, 2] = np.arange(N) == 4
    first, second = scored(X, y), scored(other, y)
    laws = [stats.t(df, loc, scale) for loc, scale, df in (refits(Z[0], y[0]) for Z in (X, other))]
    terms = np.array([law.logpdf(y[0]) for law in laws])
    assert_close(first.pit[0], laws[0].cdf(y[0]))
    assert_close(first.standard_error[0], np.sqrt(N) * terms[0].std(ddof=1))

    table, gaps = blr.compare_models([first, second]), terms - terms[terms.sum(1).argmax()]
    assert_close(table.score[0], terms.sum(1))
    assert_close(table.difference[0], gaps.sum(1))
    assert_close(table.difference_error[0], np.sqrt(N) * gaps.std(1, ddof=1))
    assert (table.num_scored[1], table.num_flagged[1]) == (N - 1, 1)
    assert_close(table.score[1, 0], first.score[1] - first.log_predictive[1, 4])
    assert np.isnan(table.log_bayes_factor).all()


@pytest.mark.slow
def test_bayes_factors_need_the_same_improper_parts(rng):
    X, y = regression(rng, N, P, (B,), np.float32)

    def score(V, a=0.0, b=0.0, X=X):
        return blr.loo_score(blr.nig(np.zeros(P), np.array(V, float), a, b), X, y)

    proper = [score([1, 1, v], 2, 1) for v in (1, 9)]
    laws = [
        stats.multivariate_t(None, (np.eye(N) + X[0] * [1, 1, v] @ X[0].T) / 2, 4) for v in (1, 9)
    ]
    gap = laws[0].logpdf(y[0]) - laws[1].logpdf(y[0])
    assert_close(blr.compare_models(proper).probability[0, 0], 1 / (1 + np.exp(-gap)))

    flat = [score([np.inf, 1, 1]), score([9, 9, np.inf], X=X[..., ::-1])]
    vague = [score([1e6, v, v], -0.5) for v in (1, 9)]
    limit = blr.compare_models(vague).log_bayes_factor
    assert_close(blr.compare_models(flat).log_bayes_factor, limit, 1e-3)
    for stranger in (proper[0], vague[0], score([1, np.inf, 1]), score([np.inf, 1, 1], 0, 1)):
        table = blr.compare_models([*flat, stranger])
        assert np.isnan(table.probability).all() and np.isfinite(table.score).all()
        assert (
            np.isfinite(table.pairwise[:, 0, 1]).all() and np.isnan(table.pairwise[:, 0, 2]).all()
        )


@pytest.mark.slow
def test_different_rows_are_refused(rng):
    X, y = regression(rng, N, P, (B,), np.float32)
    changed = y.copy()
    changed[2, 5] += 1
    scores = [scored(X, y), scored(X, changed)]
    with pytest.raises(ValueError, match="row 5 of model 1"):
        blr.compare_models(scores)
    with pytest.raises(ValueError, match="numbers of rows"):
        blr.compare_models([scores[0], scores[0]._replace(y=y[:, 1:])])
    with pytest.raises(TypeError, match="loo_score"):
        blr.compare_models(scores[0])
    assert np.isnan(jax.jit(blr.compare_models)(scores).score).all(1).tolist() == [
        k == 2 for k in range(B)
    ]


@pytest.mark.slow
def test_gradient_under_vmap_passes_a_flagged_row(rng, x64):
    X, y = regression(rng, N, P, (2,))
    X[0, :, 2] = np.arange(N) == 9
    X[1, 3, 1] = 200

    def total(y):
        def one(X, y):
            found = blr.loo(blr.reference_prior(P), X, y)
            return jnp.nansum(found.loc + found.scale)

        return jax.vmap(one)(X, y).sum()

    direction, both = rng.normal(size=y.shape), jax.jit(jax.value_and_grad(total))
    slope = (both(y + 1e-5 * direction)[0] - both(y - 1e-5 * direction)[0]) / 2e-5
    assert_close(np.sum(both(y)[1] * direction), slope, 1e-6)
