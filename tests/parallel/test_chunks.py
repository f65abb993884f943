import jax
import numpy as np
import pytest

import jaxblr as blr
from tests.oracles import assert_close, assert_same_belief, dense_posterior, regression

PRIOR = np.zeros(2), np.eye(2), 2.0, 1.0


def fit(key, X, y):
    posterior = blr.update(blr.nig(*PRIOR), X, y)
    return posterior, blr.sample(key, posterior, 3).beta


def test_chunk_size_changes_no_result_and_no_draw(rng, tmp_path):
    X, y = regression(rng, 4, 2, (23,))
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    found = [
        blr.map_datasets(fit, mapped, y, key=jax.random.key(0), memory=m) for m in (6000, None)
    ]
    assert_close(found[0][1], found[1][1], 1e-5)
    assert len(np.unique(found[0][1])) == found[0][1].size
    assert_close(
        found[0][0].mean, [dense_posterior(*PRIOR, *d).mean for d in zip(X, y, strict=True)]
    )


def test_data_sets_from_an_iterator_get_the_same_draws(rng):
    X, y = regression(rng, 4, 2, (23,))
    batches = zip(*(np.split(part, [0, 1, 3, 20]) for part in (X, y)), strict=True)
    streamed = blr.map_datasets(fit, batches, key=jax.random.key(0), memory=6000)
    assert_close(streamed[1], blr.map_datasets(fit, X, y, key=jax.random.key(0), memory=6000)[1])
    assert_same_belief(streamed[0][22], dense_posterior(*PRIOR, X[22], y[22]))


def test_rows_from_arrays_or_an_iterator(rng):
    X, y = regression(rng, 1003, 2, centre=2000)
    w, mask = rng.uniform(1, 2, 1003), rng.random(1003) < 0.9
    X, y[~mask] = X.astype(np.float32), np.nan
    chunks = zip(
        *(np.split(part, [0, 1, 300, 777]) for part in (X, y.astype("f"), w, mask)), strict=True
    )
    exact = dense_posterior(None, None, 0, 0, X[mask], y[mask].astype("f"), w[mask])
    for found in (
        blr.compress_chunks(X, y.astype("f"), precision=w, mask=mask, memory=24_000),
        blr.compress_chunks(chunks, memory=24_000),
    ):
        assert_same_belief(blr.condition(blr.reference_prior(2), found), exact)


def test_an_iterator_may_fill_one_buffer_again(rng):
    X, y = regression(rng, 4, 2, (23,))

    def batches():
        buffers = np.empty_like(X[:1]), np.empty_like(y[:1])
        for buffers[0][0], buffers[1][0] in zip(X, y, strict=True):
            yield buffers

    found = blr.map_datasets(fit, batches(), key=jax.random.key(0), memory=6000)[0]
    assert_close(found.mean, [dense_posterior(*PRIOR, *d).mean for d in zip(X, y, strict=True)])


def test_a_result_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"12,000\.0 GB.*fewer draws"):
        blr.sample(jax.random.key(0), blr.nig(np.zeros((10**5, 2)), 1, 1, 1), 10**7)
    with pytest.raises(MemoryError, match="GB"):
        blr.map_datasets(lambda x: jax.numpy.zeros(10**7), np.broadcast_to(0.0, 10**8))


def test_mismatched_or_missing_input_is_refused():
    with pytest.raises(ValueError, match="first axis"):
        blr.map_datasets(fit, np.ones((3, 4, 2)), np.ones((2, 4)))
    with pytest.raises(ValueError, match="no chunks"):
        blr.compress_chunks(iter([]))
    with pytest.raises(ValueError, match=r"\(4, 2\).*\(5,\)"):
        blr.compress_chunks(np.ones((4, 2)), np.ones(5))
