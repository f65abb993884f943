"""Derivatives against finite differences, with respect to data, precisions and prior at once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import stats

import jaxblr as blr
from jaxblr.special.gamma import standard_gamma
from tests.oracles import assert_close, regression

pytestmark = pytest.mark.slow

P = 3


def everything(X, y, w, mean, root, a, b, mask=None):
    prior = blr.nig(mean, root @ root.T, a, b)
    options = {"precision": w, "mask": mask}
    posterior = blr.update(prior, X, y, **options)
    return (
        posterior.mean,
        posterior.b,
        blr.evidence_between(prior, posterior),
        blr.predict(posterior, jnp.ones((1, P))).log_prob(0.3),
        blr.log_joint(blr.Params(jnp.ones(P), 0.7), prior, X, y, **options),
        blr.sample(jax.random.key(0), posterior, 2, sigma2=b).beta,
    )


def arguments(rng, X, y):
    return (
        X,
        y,
        rng.uniform(1, 2, y.shape),
        rng.normal(size=P),
        np.eye(P) + 0.2,
        np.float64(2.5),
        np.float64(1.5),
    )


def awkward_batch(rng):
    """Ordinary, a dead column, a repeated one, orthogonal ones, and n < p with NaN masked out."""
    X, y = regression(rng, 6, P, (5,))
    X[1, :, 0], X[2, :, 2], X[3] = 0, X[2, :, 1], np.eye(6, P)
    mask = np.ones((5, 6), bool)
    X[4, 2:], y[4, 2:], mask[4, 2:] = np.nan, np.nan, False
    return X, y, mask


@pytest.mark.thorough
def test_second_order_in_both_modes_on_awkward_designs(x64, rng):
    X, y, mask = awkward_batch(rng)
    args = arguments(rng, X, y)
    direction = tuple(rng.normal(size=np.shape(x)) for x in args)
    weights = jax.tree.map(
        lambda x: rng.normal(size=x.shape), jax.eval_shape(everything, *args, mask)
    )

    def scalar(args):
        return sum(map(jnp.vdot, everything(*args, mask), weights))

    @jax.jit
    def both_modes(args):
        return scalar(args), jax.grad(scalar)(args), jax.jvp(scalar, (args,), (direction,))[1]

    # One more derivative of the value and of each first derivative covers the second order.
    check_grads(both_modes, (args,), 1, ["fwd"], eps=1e-6, atol=1e-5, rtol=1e-5)
    value, gradient, slope = both_modes(args)
    assert np.isfinite(value)
    assert_close(sum(map(np.vdot, gradient, direction)), slope)


def test_reverse_over_reverse(x64, rng):
    prior = blr.nig(np.zeros(P), 2.0, 2.0, 1.0)
    evidence = jax.jit(lambda X, y: blr.log_evidence(prior, X, y))
    check_grads(evidence, regression(rng, 2, P), 2, ["rev"], eps=1e-6, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("n", "responses"), [(2, ()), (6, (2,))], ids=["few rows", "shared design"]
)
@pytest.mark.thorough
def test_other_paths(n, responses, x64, rng):
    args = arguments(rng, regression(rng, n, P)[0], rng.normal(size=(*responses, n)))
    args = (*args[:2], np.ones(n), *args[3:])
    check_grads(jax.jit(everything), args, 1, ["rev"], eps=1e-6)


def test_vmapped_float32_gradient_of_the_evidence(rng, strict):
    X, y, mask = awkward_batch(rng)
    prior = blr.nig(np.zeros(P), [2.0, 3.0, 4.0], 2.0, 1.0)
    found = jax.jit(jax.vmap(jax.grad(lambda X, y, m: blr.log_evidence(prior, X, y, mask=m))))(
        X, y, mask
    )
    for k in range(5):
        Z, r = X[k, mask[k]], y[k, mask[k]]

        def dense(Z, r=r):
            return stats.multivariate_t(
                0 * r, (np.eye(len(r)) + Z * [2, 3, 4] @ Z.T) / 2, 4
            ).logpdf(r)

        steps = 1e-6 * np.eye(Z.size).reshape(-1, *Z.shape)
        expected = np.zeros((6, P))
        expected[mask[k]] = np.reshape(
            [(dense(Z + h) - dense(Z - h)) / 2e-6 for h in steps], Z.shape
        )
        assert_close(found[k], expected)


@pytest.mark.thorough
def test_partly_flat_priors_merges_and_streams(x64, rng):
    X, y = regression(rng, 50, 2)

    def function(X, y, scale, factor):
        prior = blr.nig(jnp.zeros(2), jnp.array([jnp.inf, scale]), 2.0, 1.0)
        merged = blr.merge(blr.compress(X[:4], y[:4]), blr.compress(X[4:8], y[4:8]))
        belief = blr.forget(blr.condition(prior, merged), prior, factor)
        return blr.coefficients(belief).interval(0.9), blr.rolling(prior, X, y, 48).mean

    check_grads(jax.jit(function), (X, y, 2.0, 0.7), 1, ["rev"], eps=1e-6)


def test_a_singular_summary_has_no_finite_wrong_derivative(rng):
    X, y = regression(rng, 6, P)
    X[:, 2] = X[:, 1]
    prior = blr.nig(np.zeros(P), 1.0, 1.0, 1.0)
    assert np.isnan(jax.grad(lambda X: blr.condition(prior, blr.compress(X, y)).b)(X)).all()


@pytest.mark.parametrize("a", [1.5, 40.0])
def test_gamma_draws_move_with_their_quantiles(a, x64):
    def draw(a):
        return standard_gamma(jax.random.key(0), a, (20,))

    draws, h = draw(jnp.asarray(a)), 1e-3 * a
    low, high = (stats.gamma(a + s).ppf(stats.gamma(a).cdf(draws)) for s in (-h, h))
    assert_close(jax.jacfwd(draw)(a), (high - low) / (2 * h), 1e-5)
    assert_close(jax.jacfwd(jax.jacfwd(draw))(a), (high - 2 * draws + low) / h**2, 1e-4)


def test_draws_with_an_unknown_variance(x64, rng):
    def function(X, y, b):
        return blr.sample(
            jax.random.key(0), blr.update(blr.nig(jnp.zeros(P), 2.0, 2.0, b), X, y), 3
        )

    check_grads(
        jax.jit(function), (*regression(rng, 4, P), 1.5), 2, ["fwd"], eps=1e-6, atol=1e-5, rtol=1e-5
    )
