"""Broadcasting, `vmap`, indexing and floating types."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxblr as blr
from tests.oracles import (
    assert_close,
    assert_same_belief,
    dense_posterior,
    least_squares,
    random_prior,
    regression,
)

N, P = 9, 2


@pytest.mark.parametrize(
    ("of_X", "of_y", "of_w", "of_mean", "of_V"),
    [
        ((3,), (3,), (), (), ()),
        ((), (3,), (), (), ()),
        ((), (3,), (3,), (), ()),
        ((), (), (), (3,), ()),
        ((3,), (3,), (), (), (2, 1)),
        ((2, 1), (2, 3), (3,), (), ()),
        ((3,), (2, 3), (), (2, 1), ()),
    ],
)
def test_batch_axes_broadcast(of_X, of_y, of_w, of_mean, of_V, rng, strict):
    X, y, w = (
        rng.normal(size=(*of_X, N, P)),
        rng.normal(size=(*of_y, N)),
        rng.uniform(1, 2, (*of_w, N)),
    )
    mean, V = rng.normal(size=(*of_mean, P)), rng.uniform(1, 2, (*of_V, P))
    posterior = blr.update(blr.nig(mean, V, 2.0, 1.0, diagonal_V=True), X, y, precision=w)
    batch = np.broadcast_shapes(of_X, of_y, of_w, of_mean, of_V)
    found = [np.asarray(x) for x in (posterior.mean, posterior.V, posterior.a, posterior.b)]
    predicted = np.asarray(blr.predict(posterior, X).loc)
    for at in np.ndindex(batch):
        one_X = np.broadcast_to(X, (*batch, N, P))[at]
        one_y, one_w, one_mean, one_V = (
            np.broadcast_to(x, (*batch, x.shape[-1]))[at] for x in (y, w, mean, V)
        )
        exact = dense_posterior(one_mean, np.diag(one_V), 2, 1, one_X, one_y, one_w)
        for part, expected in zip(found, exact, strict=True):
            assert_close(part[at], expected)
        assert_close(predicted[at], one_X @ exact.mean)
    assert_same_belief(posterior[at], exact)
    assert_close(blr.coefficients(posterior)[at].loc, exact.mean)
    assert_close(blr.noise_variance(posterior)[at].b, exact.b)
    assert_close(blr.joint_coefficients(posterior)[at].scale_matrix, exact.b / exact.a * exact.V)


@pytest.mark.parametrize(("count", "n", "p"), [(30_011, 19, 3), (211, 1031, 11), (701, 67, 27)])
def test_batches_of_many_chunks_with_hard_members(count, n, p, rng):
    X, y = regression(rng, n, p, (count,), np.float32, centre=3)
    X[::7, :, 2] = X[::7, :, 1] + 0.01 * X[::7, :, 2]
    mask = rng.random((count, n)) < 0.9
    mean = np.asarray(blr.update(blr.reference_prior(p), X, y, mask=mask).mean)
    for k in [*range(0, count, count // 40), count - 1]:
        assert_close(
            mean[k], dense_posterior(None, None, 0, 0, X[k, mask[k]], y[k, mask[k]]).mean, 2e-3
        )


@pytest.mark.parametrize(("m", "p"), [(301, 11), (3, 11), (40_009, 27)])
def test_predictions_of_few_or_many_raw_rows(m, p, rng):
    X, y = regression(rng, 90, p, centre=2000, dtype=np.float32)
    Z, y = regression(rng, m, p, centre=2000, dtype=np.float32)[0], np.stack([y, y[::-1]])
    found = blr.predict(blr.update(blr.reference_prior(p), X, y), Z)
    for k in range(2):
        exact = least_squares(X, y[k])
        scale = np.sqrt(exact.b / exact.a * (1 + (Z @ exact.V * Z).sum(1)))
        assert_close(found.scale[k], scale)
        assert np.abs((found.loc[k] - Z @ exact.mean) / scale).max() < 0.02


def test_one_design_is_stored_once(rng):
    X, y = regression(rng, 41, 6)[0], rng.normal(size=(50_021, 41))
    posterior = blr.update(blr.reference_prior(6), X, y)
    assert_close(posterior.mean, np.linalg.lstsq(X, y.T)[0].T)
    for belief in (posterior, posterior[:30_000]):
        assert max(leaf.size for leaf in jax.tree.leaves(belief)) <= 6 * len(y)


@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (0, None)])
def test_vmap_equals_a_loop(axes, rng):
    X, y = regression(rng, N, P, (N,))
    X, y = (part if axis == 0 else part[0] for part, axis in zip((X, y), axes, strict=True))
    args = random_prior(rng, P)
    found = jax.jit(jax.vmap(lambda X, y: blr.update(blr.nig(*args), X, y), axes))(X, y)
    means = jax.vmap(lambda belief: belief.mean)(found)
    for k in range(N):
        exact = dense_posterior(
            *args, X if axes[0] is None else X[k], y if axes[1] is None else y[k]
        )
        assert_close(means[k], exact.mean)
        assert_close(found.b[k], exact.b)


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, lambda x: x.astype(bool)])
def test_equal_axes_of_integers_lists_and_booleans(convert, rng):
    X, y = rng.integers(0, 2, (5, 5, 5)), rng.integers(0, 2, (5, 5))
    posterior = blr.update(blr.nig([0] * 5, 1, 1, 1), convert(X), convert(y))
    assert_close(
        posterior.mean,
        [dense_posterior(np.zeros(5), np.eye(5), 1, 1, *d).mean for d in zip(X, y, strict=True)],
    )


def test_the_data_decide_the_floating_type(rng, x64, strict):
    X, y = regression(rng, N, P, centre=30)
    for dtype in (np.float32, np.float64):
        for prior in (
            blr.reference_prior(P),
            blr.nig([0.0, 0.0], 9.0, 2, 1),
            blr.update(blr.reference_prior(P), X, y),
        ):
            posterior = blr.update(prior, X.astype(dtype), y.astype(dtype))
            assert {leaf.dtype for leaf in jax.tree.leaves(posterior)} == {np.dtype(dtype)}
        twice = dense_posterior(None, None, 0, 0, np.tile(X, (2, 1)), np.tile(y, 2))
        assert_close(posterior.mean, twice.mean)
        assert blr.sample(jax.random.key(0), posterior, 2).beta.dtype == dtype
        assert blr.predict(posterior, X).quantile(0.3).dtype == dtype


def test_indexing_stops_at_the_end_and_arrays_round_trip(rng):
    posterior = blr.update(blr.reference_prior(P), *regression(rng, N, P, (3,)))
    assert len(list(posterior)) == 3
    with pytest.raises(IndexError):
        posterior[0, 0]
    assert_close(
        jax.jit(lambda k: posterior[k].mean)(jnp.array([2, 0])), posterior.mean[np.array([2, 0])]
    )
    stored = {name: np.asarray(part) for name, part in posterior.to_arrays().items()}
    assert_same_belief(blr.NIG.from_arrays(stored), posterior)


@pytest.mark.parametrize(("n", "shared"), [(3, False), (13, False), (13, True)])
@pytest.mark.optimised
def test_every_member_of_a_large_batch_keeps_one_shift(n, shared, rng):
    # A shift that the compiler works out twice can round two ways, once in some thousands.
    count = 60_000
    X, _ = regression(rng, n, P, () if shared else (count,), np.float32, centre=3)
    y, w = rng.normal(5, 1, (count, n)).astype("f"), rng.uniform(1, 2, X.shape[:-1]).astype("f")
    prior = blr.nig([1.0, 1.0], 1.0, 1.0, 1.0)
    once = blr.update(prior, X, y, precision=w)
    twice = blr.condition(once, blr.compress(X, y, precision=w))
    weighted = X.astype(float).swapaxes(-1, -2) * w[..., None, :]
    for times, found in ((1, once), (2, twice)):
        exact = np.linalg.solve(
            np.eye(P) + times * weighted @ X, 1 + times * weighted @ y[..., None]
        )
        assert_close(found.mean, exact[..., 0], 2e-5)


def test_arrays_of_format_1_open_and_take_more_rows():
    X = np.column_stack([np.ones(6), np.arange(2001, 2007)])
    y, prior = (
        np.array([11.9, 10.3, 7.8, 6.2, 3.9, 2.1]),
        (np.zeros(2), np.diag([1e30, 10]), 1.5, 1),
    )
    with np.load(Path(__file__).with_name("version_1.npz")) as stored:
        belief = blr.NIG.from_arrays(stored)
        for name, part in stored.items():
            np.testing.assert_array_equal(belief.to_arrays()[name], part)
    assert_same_belief(belief[1], dense_posterior(*prior, X, y))
    assert_same_belief(
        blr.update(belief, X, y)[1], dense_posterior(*prior, np.tile(X, (2, 1)), np.tile(y, 2))
    )
