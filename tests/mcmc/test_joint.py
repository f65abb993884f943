"""`log_joint`, `logdensity` and the priors that they take."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy import integrate, stats

import jaxblr as blr
from jaxblr.mcmc.walls import walls
from tests.mcmc.oracles import approx, simulate

BETA, SIGMA = np.array([0.3, 0.5, 0.2]), 1.3
AT = blr.Params(BETA, SIGMA**2)
# The density of σ, as one of σ².
OF_SIGMA = -np.log(2 * SIGMA)


@pytest.fixture
def data(rng, x64):
    return simulate(rng, 12, 3, dtype=np.float64)


def test_nig_joint_is_its_definition(rng, dtype, strict):
    X, y = simulate(rng, 12, 3, dtype=dtype)
    w, V = rng.uniform(0.5, 2, 12), np.eye(3) + 0.5
    expected = (
        stats.norm.logpdf(y, X @ BETA, SIGMA / np.sqrt(w)).sum()
        + stats.multivariate_normal.logpdf(BETA, np.ones(3), SIGMA**2 * V)
        + stats.invgamma.logpdf(SIGMA**2, 2.5, scale=1.5)
    )
    found = blr.log_joint(AT, blr.nig(np.ones(3), V, 2.5, 1.5), X, y, precision=w)
    assert found.dtype == dtype
    assert found == approx(expected, rel=100 * float(np.finfo(dtype).eps))


@given(st.integers(0, 2**31), st.floats(0.05, 20))
def test_joint_less_evidence_is_the_posterior(seed, sigma2):
    rng = np.random.default_rng(seed)
    with jax.enable_x64(True):
        X, y = simulate(rng, 12, 3, dtype=np.float64)
        prior, at = blr.nig(np.ones(3), 2.0, 2.0, 1.0), blr.Params(rng.normal(size=3), sigma2)
        found = blr.log_joint(at, prior, X, y) - blr.log_evidence(prior, X, y)
        assert found == approx(blr.update(prior, X, y).log_prob(at), rel=1e-9, abs=1e-9)


PRIORS = {
    "shared": (
        lambda: blr.independent(dist.Laplace(0.0, 2.0), dist.HalfNormal(3.0)),
        stats.laplace.logpdf(BETA, 0, 2).sum() + stats.halfnorm.logpdf(SIGMA, 0, 3) + OF_SIGMA,
    ),
    "list": (
        lambda: blr.independent(
            [dist.Gamma(2.0, 1.0), lambda b: -b * b, dist.Gamma(3.0, 1.0)],
            sigma2=dist.InverseGamma(2.0, 3.0),
        ),
        stats.gamma.logpdf(BETA[::2], [2, 3]).sum() - 0.25 + stats.invgamma.logpdf(1.69, 2, 0, 3),
    ),
    "joint": (
        lambda: blr.independent(
            dist.MultivariateNormal(np.ones(3), np.eye(3) + 1), noise_precision=dist.Gamma(2.0, 3.0)
        ),
        stats.multivariate_normal.logpdf(BETA, np.ones(3), np.eye(3) + 1)
        + stats.invgamma.logpdf(1.69, 2, 0, 3),
    ),
    "simplex": (
        lambda: blr.independent(dist.Dirichlet(np.full(3, 2.0)), dist.Uniform(1.0, 4.0)),
        stats.dirichlet.logpdf(BETA, np.full(3, 2)) - np.log(3) + OF_SIGMA,
    ),
    "functions": (
        lambda: blr.independent(blr.bounded(lambda b: -b, 0.0, 1.0), lambda s: 0.0),
        -1 + OF_SIGMA,
    ),
    "known": (lambda: blr.independent(sigma=SIGMA), 0.0),
}


@pytest.mark.parametrize("name", PRIORS)
def test_priors_and_the_jacobian(name, data):
    (X, y), prior = data, PRIORS[name][0]()
    expected = stats.norm.logpdf(y, X @ BETA, SIGMA).sum() + PRIORS[name][1]
    assert blr.log_joint(AT, prior, X, y) == approx(expected, rel=1e-10)

    density = blr.logdensity(prior, X, y)
    position = density.unconstrain(AT)
    np.testing.assert_allclose(np.hstack(density.constrain(position)), np.hstack(AT), rtol=1e-9)

    def free(position):
        beta, sigma2 = density.constrain(position)
        return jnp.hstack([beta[: 2 if name == "simplex" else 3], sigma2])[: density.size]

    @jax.jit
    def constant(position):
        jacobian = jnp.linalg.slogdet(jax.jacfwd(free)(position))[1]
        return (
            density(position) - blr.log_joint(density.constrain(position), prior, X, y) - jacobian
        )

    assert constant(position) == approx(constant(density.initial_position - 0.1), abs=1e-7)


def test_outside_the_support_is_minus_infinity(data):
    prior = PRIORS["functions"][0]()
    assert blr.log_joint(blr.Params(-BETA, 1.0), prior, *data) == -np.inf
    assert blr.log_joint(blr.Params(BETA, -1.0), prior, *data) == -np.inf
    assert blr.log_joint(blr.Params(BETA, 25.0), PRIORS["simplex"][0](), *data) == -np.inf


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dist.Gamma(2.0, 3.0), stats.gamma(2, scale=1 / 3)),
        (blr.student_t_errors(3.0), stats.gamma(1.5, scale=1 / 1.5)),
        (dist.LogNormal(0.5, 1.0), stats.lognorm(1, scale=np.exp(0.5))),
        (dist.LogNormal(0.0, 0.02), stats.lognorm(0.02)),
        (dist.Uniform(0.1, 2.0), stats.uniform(0.1, 1.9)),
        (dist.HalfCauchy(1.0), stats.halfcauchy()),
    ],
)
def test_row_precisions_are_integrated_out(ours, theirs, x64):
    residuals = np.array([0, 0.01, 0.5, 2, 9])

    def integral(r):
        def integrand(u):
            return stats.norm.pdf(r, 0, np.exp(-u / 2)) * theirs.pdf(np.exp(u)) * np.exp(u)

        u = np.linspace(*np.log(theirs.ppf([1e-15, 1 - 1e-15])), 20_001)
        return integrate.simpson(integrand(u), x=u)

    prior = blr.independent(sigma=1.0, row_precision=ours)
    found = blr.log_joint(blr.Params(np.zeros(1), 1.0), prior, np.ones((1, 1)), residuals[:, None])
    np.testing.assert_allclose(found, np.log([integral(r) for r in residuals]), atol=1e-4)


def test_learned_df_enters_with_its_prior(data):
    X, y = data
    prior = blr.independent(sigma=SIGMA, row_precision=blr.student_t_errors(dist.Exponential(0.1)))
    expected = stats.t.logpdf(y, 5, X @ BETA, SIGMA).sum() + stats.expon.logpdf(5, 0, 10)
    assert blr.log_joint(AT, prior, X, y, df=5.0) == approx(expected, rel=1e-10)
    with pytest.raises(ValueError, match="df"):
        blr.log_joint(AT, prior, X, y)


def batched_priors(v):
    """Priors that differ with v, which is a number or has one entry for each data set."""
    column, mixing = np.asarray(v)[..., None], dist.Categorical(np.array([0.2, 0.3, 0.5]))
    return [
        blr.independent(dist.Uniform(-4 * column, 4 * column), dist.HalfNormal(v)),
        blr.independent(
            [dist.TruncatedNormal(v, 2.0, low=-v), dist.Normal(v, 1.0), dist.Normal(0.0, 1.0)],
            v,
            dist.LogNormal(0.0, v),
        ),
        blr.independent(
            dist.MultivariateNormal(column * np.ones(3), np.eye(3) + 1),
            dist.MixtureSameFamily(mixing, dist.Exponential(column * np.arange(1.0, 4))),
            blr.student_t_errors(4 * v),
        ),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("which", range(3))
def test_a_batch_of_priors_equals_a_loop_when_all_sizes_are_equal(which, rng, x64):
    (X, y), values = simulate(rng, 3, 3, (3,), np.float64), np.array([0.5, 1.0, 2.0])
    prior, at = batched_priors(values)[which], blr.Params(np.tile(BETA, (3, 1)), np.full(3, 1.69))
    joint, density = blr.log_joint(at, prior, X, y), blr.logdensity(prior, X, y)
    found = density(density.initial_position + 0.1)
    for k, value in enumerate(values):
        prior = batched_priors(value)[which]
        assert joint[k] == approx(blr.log_joint(AT, prior, X[k], y[k]), rel=1e-9)
        one = blr.logdensity(prior, X[k], y[k])
        assert found[k] == approx(one(one.initial_position + 0.1), rel=1e-7)


@pytest.mark.parametrize("robust", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_masked_nan_reaches_no_derivative(robust, data):
    X, y = data
    mask = np.arange(12) != 4

    @jax.jit
    def value(X, y, w, scale):
        prior = blr.nig(jnp.zeros(3), scale, 2.0, scale)
        if robust:
            prior = blr.independent(dist.Normal(0.0, scale), row_precision=dist.Gamma(scale, 2.0))
        return blr.log_joint(AT, prior, X, y, precision=w, mask=mask)

    arguments = X, y, np.linspace(1, 2, 12), np.float64(1.5)
    check_grads(value, arguments, 2, modes=["rev"], eps=1e-6)
    holed = [
        np.where(mask[:, None], X, np.nan),
        *(np.where(mask, x, np.nan) for x in arguments[1:3]),
    ]
    second = jax.jit(jax.hessian(value, (0, 1, 2, 3)))
    jax.tree.map(np.testing.assert_array_equal, second(*holed, arguments[3]), second(*arguments))


def test_density_keeps_its_digits_with_a_million_rows(rng):
    X = np.stack([np.ones(10**6), rng.integers(1990, 2021, 10**6)], 1).astype(np.float32)
    y = (0.01 * X[:, 1] + rng.normal(size=10**6)).astype(np.float32)
    density = blr.logdensity(blr.independent(), X, y)
    positions = density.initial_position + np.float32([[0, 0, 0], [0.4, -2e-4, 0], [0, 0, 2e-3]])
    exact = np.asarray(positions, float)
    squares = np.sum((y[:, None] - X.astype(float) @ exact[:, :2].T) ** 2, 0)
    exact = -len(y) * exact[:, 2] - squares / 2 * np.exp(-2 * exact[:, 2])
    np.testing.assert_allclose(np.diff(density(positions)), np.diff(exact), atol=0.03)
    assert max(leaf.size for leaf in jax.tree.leaves(density)) <= 4


@pytest.mark.parametrize(
    ("function", "lower", "upper"),
    [
        (lambda b: jnp.log(b) - b, [0, 0, 0], [np.inf] * 3),
        (lambda b: jnp.where(jnp.all(jnp.abs(b - 7) < 2), 0.0, -jnp.inf), [5] * 3, [9] * 3),
        (lambda b: jnp.where(jnp.abs(b) > 1, 0.0, -jnp.inf), [-np.inf] * 3, [np.inf] * 3),
        (lambda b: jnp.where(b[0] < b[1], 0.0, -jnp.inf), [-np.inf] * 3, [np.inf] * 3),
    ],
    ids=["positive", "box", "gap", "ordered"],
)
def test_the_support_of_a_function_is_found_only_if_it_is_a_box(function, lower, upper, data):
    density = blr.logdensity(blr.independent(function), *data)
    assert np.isfinite(density(density.initial_position))
    np.testing.assert_allclose(density.beta_walls[:2], [lower, upper], atol=1e-9)


@given(st.floats(-5, 5), st.floats(0.01, 10), st.floats(0.01, 3), st.floats(-8, 8))
def test_walls_are_a_bijection_with_the_slope_that_they_state(lower, width, softness, depth):
    with jax.enable_x64(True):
        box = walls((lower, lower + width), jnp.array(softness))
        u = lower + depth * box.softness
        (value, log_slope), (slope, _) = jax.jvp(box.forward, (u,), (jnp.ones_like(u),))
        assert lower < value < lower + width
        assert box.inverse(value) == approx(u, abs=1e-7)
        assert np.log(slope) == approx(log_slope, abs=1e-9)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"sigma": 1.0, "sigma2": 1.0}, ValueError, "one prior"),
        ({"sigma": -1.0}, ValueError, "positive"),
        ({"beta": 3.0}, TypeError, "log density"),
        ({"beta": dist.Normal}, TypeError, "log density"),
        ({"beta": dist.Poisson(1.0)}, ValueError, "continuous"),
        ({"beta": [dist.Normal()] * 2}, ValueError, "3 columns"),
        ({"beta": dist.Normal(np.zeros(5))}, ValueError, "3 columns"),
        ({"row_precision": np.ones(12)}, TypeError, "precision="),
    ],
)
def test_bad_priors_are_explained(options, error, words, data):
    with pytest.raises(error, match=words):
        blr.logdensity(blr.independent(**options), *data)
