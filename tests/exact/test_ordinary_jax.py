"""What works on a few lines of `jax.numpy` works on the exact core."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from scipy import stats

import jaxblr as blr
from tests.oracles import assert_close, assert_same_belief, dense_posterior, regression


def dense_evidence(V, X, y, w=1.0):
    """Under `nig(0, V, 2, 1)`."""
    scale = (np.diag(np.ones(len(y)) / w) + V * X @ X.T) / 2
    return stats.multivariate_t(0 * y, scale, 4).logpdf(y)


@pytest.mark.parametrize(("mapped", "n"), [(0, 6), (1, 6), (1, 3001), (2, 6), (3, 6)])
def test_vmap_over_one_argument_of_the_prior(mapped, n, rng):
    (X, y), values = regression(rng, n, 2), np.array([1.0, 2.0, 300.0])

    def arguments(value):
        mean, V, a, b = (value if k == mapped else 2.0 for k in range(4))
        return mean * np.ones(2), V * np.eye(2), a, b

    found = jax.vmap(lambda value: blr.update(blr.nig(*arguments(value)), X, y))(values)
    for k, value in enumerate(values):
        assert_same_belief(found[k], dense_posterior(*arguments(value), X, y))


def test_vmap_over_g(rng):
    (X, y), g = regression(rng, 9, 2), np.array([1.0, 9.0])
    found = jax.vmap(lambda g: blr.update(blr.g_prior(X, g), X, y).mean)(g)
    assert_close(found, np.outer(g / (1 + g), np.linalg.lstsq(X, y)[0]))


def test_export_with_symbolic_sizes_and_beliefs_as_results(rng):
    pytest.importorskip("flatbuffers")
    prior = blr.nig(np.zeros(2), 3.0, 2.0, 1.0)

    def function(X, y, Z):
        posterior = blr.update(prior, X, y)
        joint = blr.log_joint(blr.Params(jnp.ones(2), 1.0), prior, X, y)
        return posterior, blr.predict(posterior, Z), joint

    shapes = export.symbolic_args_specs(
        (*regression(rng, 5, 2, (2,), "f"), np.ones((3, 2), "f")), ("k, n, 2", "k, n", "m, 2")
    )
    stored = export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(*shapes).serialize()
    for k, n, m in [(1, 3, 1), (3, 5003, 7)]:
        (X, y), Z = regression(rng, n, 2, (k,), "f"), rng.normal(size=(m, 2)).astype("f")
        posterior, predicted, joint = export.deserialize(stored).call(X, y, Z)
        exact = dense_posterior(np.zeros(2), 3 * np.eye(2), 2, 1, X[-1], y[-1])
        assert_same_belief(posterior[-1], exact)
        assert_close(predicted.loc[-1], Z @ exact.mean)
        of_prior = stats.invgamma(2).logpdf(1) + 2 * stats.norm(0, 3**0.5).logpdf(1)
        assert_close(joint[-1], of_prior + stats.norm(X[-1].sum(1)).logpdf(y[-1]).sum())


def test_derivatives_at_the_ends_of_their_ranges():
    # The mean is 7 f / (1 + 5 f) for a factor f, and (6 + w) / (5 + w) for a precision w.
    X, y, prior = jnp.array([[1.0], [2.0]]), jnp.array([1.0, 3.0]), blr.nig([0.0], 1.0, 2.0, 1.0)
    in_factor = jax.grad(lambda f: blr.forget(blr.update(prior, X, y), prior, f).mean[0])
    in_weight = jax.grad(lambda w: blr.update(prior, X, y, precision=jnp.array([w, 1])).mean[0])
    np.testing.assert_allclose(
        [in_factor(1.0), in_factor(0.0), in_weight(0.0)], [7 / 36, 7, -1 / 25], 1e-5
    )


@pytest.mark.parametrize("shared", [True, False])
def test_a_bad_response_leaves_the_gradient_of_the_others_alone(shared, rng):
    X, y = regression(rng, 9, 2)
    both = np.stack([y, np.where(np.arange(9) == 3, np.nan, y)])

    def total(V):
        design = X if shared else np.stack([X, X])
        return jnp.nansum(blr.log_evidence(blr.nig(jnp.zeros(2), V, 2, 1), design, both))

    expected = (dense_evidence(1.501, X, y) - dense_evidence(1.499, X, y)) / 0.002
    assert_close(jax.jit(jax.grad(total))(1.5), expected, 1e-3)


@pytest.mark.parametrize("heavy", [0, 4, 8])
def test_the_gradient_beside_a_row_of_huge_precision(heavy, rng):
    X, y = regression(rng, 9, 3, dtype=np.float32)
    w, prior = np.where(np.arange(9) == heavy, 1e10, 1), blr.nig(np.zeros(3), 1.0, 2, 1)
    found = jax.jit(jax.grad(lambda *data: blr.log_evidence(prior, *data, precision=w), (0, 1)))
    data = np.column_stack([X, y]).astype(float)

    def dense(data):
        return dense_evidence(1, data[:, :3], data[:, 3], w)

    steps = 1e-5 * np.eye(data.size).reshape(-1, *data.shape)
    expected = [(dense(data + h) - dense(data - h)) / 2e-5 for h in steps]
    assert_close(np.column_stack(found(X, y)).ravel(), expected, 2e-3)


def test_no_leaf_goes_stale(rng):
    posterior = blr.update(blr.nig(np.zeros(2), 1.0, 2, 1), *regression(rng, 9, 2))
    gradient = jax.grad(lambda belief: belief.mean.sum())(posterior)
    moved = jax.tree.map(lambda x, slope: x + 0.1 * slope, posterior, gradient)
    assert moved.mean.sum() > posterior.mean.sum() + 0.01
    assert_same_belief(moved, blr.NIG.from_arrays(moved.to_arrays()))
