import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxblr as blr
from jaxblr.special.gamma import standard_gamma

LEVELS = np.array([1e-12, 1e-5, 0.025, 0.3, 0.4999, 0.5, 0.8, 0.999])


def test_student_t_agrees_with_scipy(dtype):
    df = np.array([1, 1.5, 2, 3.9, 4.1, 7, 30, 1e3, 1e6, 1e8, np.inf], dtype)[:, None]
    z, q = np.array([-9, -3, -0.7, -1e-4, 0, 0.02, 1, 6], dtype), LEVELS.astype(dtype)
    ours, theirs = blr.StudentT(dtype(0), dtype(1), df), stats.t(df.astype(float))
    rtol = 2e-5 if dtype == np.float32 else 1e-10
    assert_allclose(ours.log_prob(z), theirs.logpdf(z.astype(float)), rtol)
    assert_allclose(ours.cdf(z), theirs.cdf(z.astype(float)), rtol)
    assert_allclose(ours.quantile(q), theirs.ppf(q.astype(float)), rtol, rtol / 10)


def test_student_t_at_its_edges():
    t = blr.StudentT(np.zeros(3), np.ones(3), np.array([1.0, 2.0, 5.0]))
    assert np.isfinite(t.std).tolist() == [False, False, True]
    assert np.isfinite(t.interval(0.99)).all()
    assert (t.cdf(-np.inf) == 0).all() and (t.cdf(np.inf) == 1).all()
    assert (t.quantile(0) == -np.inf).all() and (t.quantile(1) == np.inf).all()
    assert np.isnan([t.quantile(1.5), t.cdf(np.nan), *t.interval(95), *t.interval(-0.5)]).all()
    assert_allclose(t[0].cdf(-1e30), 1e-30 / np.pi, 1e-4)
    assert_allclose(jax.grad(t[2].cdf)(0.0), stats.t(5).pdf(0), 1e-4)
    assert_allclose(jax.grad(t[2].quantile)(0.9), 1 / stats.t(5).pdf(stats.t(5).ppf(0.9)), 1e-4)


def test_inverse_gamma_agrees_with_scipy(dtype):
    a = np.array([0.2, 0.5, 1, 2.5, 40, 1e3, 1e5], dtype)[:, None]
    ours, theirs = blr.InverseGamma(a, a), stats.invgamma(a.astype(float), scale=a.astype(float))
    q = LEVELS.astype(dtype)
    x = theirs.ppf(q.astype(float)).astype(dtype)
    single = dtype == np.float32
    assert_allclose(ours.quantile(q), x, 2e-4 if single else 1e-9)
    assert_allclose(ours.cdf(x), theirs.cdf(x.astype(float)), 1e-3 if single else 1e-9)
    assert_allclose(ours.log_prob(x), theirs.logpdf(x.astype(float)), 1e-4, 1e-4)


def test_many_values_at_once_agree_with_scipy(rng, x64):
    shape, q = np.exp(rng.uniform(-1, 12, 1000)), rng.uniform(0, 1, 1000) ** 4
    for ours, theirs in (
        (blr.StudentT(0.0, 1.0, shape), stats.t(shape)),
        (blr.InverseGamma(shape, shape), stats.invgamma(shape, scale=shape)),
    ):
        assert_allclose(ours.quantile(q), theirs.ppf(q), 1e-8)


def test_a_quantile_has_higher_derivatives(x64):
    def theirs(df):
        return stats.t(df).ppf(0.9)

    curvature = jax.jit(jax.hessian(lambda df: blr.StudentT(0.0, 1.0, df).quantile(0.9)))(4.0)
    assert_allclose(curvature, (theirs(4.001) - 2 * theirs(4) + theirs(3.999)) / 1e-6, 1e-4)


def test_inverse_gamma_with_a_huge_shape():
    expected = stats.invgamma(5e7, scale=5e7).interval(0.95)
    assert_allclose(
        blr.InverseGamma(np.float32(5e7), np.float32(5e7)).interval(0.95), expected, 3e-7
    )


@pytest.mark.parametrize("a", [0.3, 1.0, 3.5, 1e4, 5e6])
def test_gamma_draws_are_exact(a):
    draws = jax.jit(standard_gamma, static_argnums=2)(jax.random.key(1), np.float32(a), (400_000,))
    assert stats.kstest(np.asarray(draws, float), stats.gamma(a).cdf).pvalue > 1e-3
