"""Laws that hold for any data."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import jaxblr as blr
from tests.oracles import (
    assert_close,
    assert_same_belief,
    dense_posterior,
    random_prior,
    regression,
)

N, P = 12, 3
seeds = st.integers(0, 2**32 - 1)


def problem(seed):
    rng = np.random.default_rng(seed)
    X, y = regression(rng, N, P, centre=rng.choice([0, 5]))
    return random_prior(rng, P), X, y, rng.uniform(0.2, 3, N)


@given(seeds, st.lists(st.integers(0, 2), min_size=N, max_size=N))
def test_any_split_of_the_rows_gives_one_posterior(seed, labels):
    args, X, y, w = problem(seed)
    options = [{"precision": w, "mask": np.equal(labels, k)} for k in range(3)]
    with jax.enable_x64(True):
        prior = stepped = blr.nig(*args)
        for part in options:
            stepped = blr.update(stepped, X, y, **part)
        r, s, t = (blr.compress(X, y, **part) for part in options)
        merged = blr.merge(blr.merge(r, s), t), blr.merge(r, blr.merge(t, s))
        for found in (stepped, *(blr.condition(prior, whole) for whole in merged)):
            assert_same_belief(found, dense_posterior(*args, X, y, w))
        assert merged[0].count == N
        assert_close(merged[0].log_precision, np.log(w).sum())
        assert_close(merged[0].sum_of_squares(args[0]), w @ (y - X @ args[0]) ** 2)


@given(seeds, st.permutations(range(N)))
def test_evidence_is_the_sum_of_predictives_in_any_order(seed, order):
    args, X, y, w = problem(seed)
    with jax.enable_x64(True):
        belief, total = blr.nig(*args), 0.0
        for i in order:
            total += blr.predict(belief, X[[i]], precision=w[[i]]).log_prob(y[i])[0]
            belief = blr.update(belief, X[[i]], y[[i]], precision=w[[i]])
        assert_close(blr.log_evidence(blr.nig(*args), X, y, precision=w), total)
        assert_same_belief(belief, dense_posterior(*args, X, y, w))


@given(seeds, st.lists(st.integers(-25, 25), min_size=P + 1, max_size=P + 1))
def test_units_do_not_matter(seed, powers):
    _, X, y, _ = problem(seed)
    units, unit = 2.0 ** np.array(powers[:P]), 2.0 ** powers[P]
    found = blr.update(blr.reference_prior(P), X * units, y * unit)
    exact = dense_posterior(None, None, 0, 0, X, y)
    assert_close(found.mean * units / unit, exact.mean, 1e-3)
    assert_close(found.b / unit**2, exact.b, 1e-3)
