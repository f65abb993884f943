import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxblr as blr
from jaxblr.parallel import folding
from jaxblr.parallel.tiles import choose_layout, find_runs
from tests.oracles import assert_close, assert_promise, dense_posterior, regression


@pytest.fixture(params=["whole", "short"])
def tiles(request, monkeypatch):
    if request.param == "short":
        monkeypatch.setattr(folding, "_MANY_RUNS", 0)
        monkeypatch.setattr(folding, "_MANY_NUMBERS", 0)


@given(st.lists(st.integers(-2, 6), max_size=200), st.sampled_from([1, 8, 64]), st.booleans())
def test_tiles_hold_each_row_once_in_its_own_group(group, length, in_order):
    group = np.array(sorted(group) if in_order else group, int)
    heads, tails = find_runs(group).including_empty(8).cut(length)
    seen = []
    for pieces in (heads, tails):
        rows, inside = pieces.tiles(slice(None), length)
        assert (group[rows[inside]] == pieces.group[np.nonzero(inside)[0]]).all()
        seen += list(rows[inside])
    assert sorted(seen) == list(np.flatnonzero(group >= 0))
    assert list(heads.group) == list(range(8))


def test_the_work_follows_the_total_rows(rng):
    sizes = (6 * rng.pareto(1.1, 500_000) + 1).astype(int)
    length = choose_layout(sizes, 4).length
    pieces = find_runs(np.repeat(np.arange(len(sizes)), sizes)).cut(length)
    assert sum(len(some.sizes) for some in pieces) * length < 5 * sizes.sum()


def test_no_rows_leave_every_prior():
    found = blr.update_groups(blr.nig([3.0], 1, 2, 1), np.ones((0, 1)), [], np.ones(0, int), 2)
    assert found.mean.tolist() == [[3], [3]]


def test_each_group_gets_its_own_posterior(rng, tiles):
    sizes = [3, 0, 1, 9000, 40, *rng.integers(1, 9, 995)]
    group = rng.permutation(np.repeat(np.arange(-1, 1000), [5, *sizes]))
    X, y = regression(rng, len(group), 2, dtype=np.float32, centre=3)
    w, mask = rng.uniform(1, 2, len(y)).astype("f"), rng.random(len(y)) < 0.9
    y[~mask | (group < 0)], y[np.flatnonzero(mask & (group == 4))[0]] = np.nan, np.inf
    means = rng.normal(size=(1001, 2))
    for mean in (means[0], means):
        prior = blr.nig(mean, 4.0, 2, 1)
        found = blr.update_groups(prior, X, y, group, 1001, precision=w, mask=mask)
        assert list(np.flatnonzero(blr.status(found))) == [4]
        mean, parts = np.broadcast_to(mean, means.shape), (found.mean, found.a, found.b)
        for g in (0, 1, 2, 3, 5, 999, 1000):
            own = mask & (group == g)
            exact = dense_posterior(mean[g], 4 * np.eye(2), 2, 1, X[own], y[own], w[own])
            for part, expected in zip(parts, (exact.mean, exact.a, exact.b), strict=True):
                assert_close(np.asarray(part)[g], expected, 1e-3)


def test_compressed_groups_keep_the_promise_on_calendar_years(rng, tiles):
    group = np.repeat(np.arange(300), [50_000, *rng.integers(10, 60, 299)])
    X = np.column_stack([np.ones(len(group)), rng.integers(1990, 2021, len(group))]).astype("f")
    y = (X @ [-990, 0.5] + 0.05 * rng.normal(size=len(group))).astype("f")
    found = blr.condition(blr.reference_prior(2), blr.compress_groups(X, y, group))
    for g in (0, 1, 299):
        assert_promise(found[g], X[group == g], y[group == g])


@pytest.mark.parametrize("tiles", ["short"], indirect=True)
def test_wide_groups_with_close_fits_keep_the_promise(rng, tiles):
    group = np.repeat(np.arange(100), [2000, *rng.integers(30, 200, 99)])
    X, y = regression(rng, len(group), 9, dtype=np.float32, centre=50, noise=0.01)
    found = blr.update_groups(blr.reference_prior(9), X, y, group)
    for g in (0, 1, 99):
        assert_promise(found[g], X[group == g], y[group == g])


@pytest.mark.parametrize(
    ("group", "count", "error", "message"),
    [
        ([0.0, 1.0, 1.0], None, ValueError, "integers"),
        ([0, 1], None, ValueError, r"\(2,\)"),
        ([0, 1, 2], 2, ValueError, "reach 2"),
        ([0, 1, 10**13], None, MemoryError, "GB"),
    ],
)
def test_bad_groups_are_refused(group, count, error, message):
    with pytest.raises(error, match=message):
        blr.update_groups(blr.reference_prior(1), np.ones((3, 1)), np.ones(3), group, count)
