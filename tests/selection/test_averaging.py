"""Model averaging against published figures, and against one least-squares fit for each subset."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import jaxblr as blr
from jaxblr.selection.averaging import enumeration
from tests.oracles import assert_close
from tests.selection.subset_oracle import brute_force, errors

N, P = 30, 6


def average(X, y, *args, **options):
    """All the calls with six free columns in one dtype share one compiled program."""
    return blr.average_models(X, y, *args, num_best=2**P, **options)


def simulate(rng, n=N, p=P, noise=1.0):
    X = rng.normal(size=(n, p))
    return X, 2 + X[:, 0] - 0.5 * X[:, -1] + noise * rng.normal(size=n)


def published(folder, name, dtype):
    table = np.genfromtxt(folder / "selection" / f"{name}.csv", delimiter=",", names=True)
    values = np.array(table.tolist(), dtype)
    cases = json.loads((folder / "selection" / f"{name}.json").read_text())
    return values[:, 1:], values[:, 0], list(table.dtype.names[1:]), cases


def run_case(X, y, names, case):
    stated = case["model_prior"]
    prior = {
        "uniform": lambda: "uniform",
        "bernoulli": lambda: blr.Bernoulli(stated["inclusion_probability"]),
        "beta_binomial": lambda: blr.BetaBinomial(stated["a"], stated["b"]),
    }[stated["family"]]()
    always = [names.index(name) for name in case.get("always_included", [])]
    found = average(X, y, case["g"], model_prior=prior, always=always)
    assert found.status == 0 and found.mean.dtype == X.dtype
    return found, np.array([names.index(name) for name in case.get("predictors", [])], int)


def assert_published(X, y, names, case):
    found, at = run_case(X, y, names, case)
    tolerance = 1e-6 if X.dtype == np.float64 else 1e-3
    np.testing.assert_allclose(found.inclusion[at], case.get("pip", []), 0, tolerance)
    np.testing.assert_allclose(found.mean[at], case.get("post_mean", []), tolerance)
    np.testing.assert_allclose(found.std[at], case.get("post_sd", []), tolerance)
    if "mean_model_size" in case:
        digits = len(str(case["mean_model_size"])) - 2
        assert abs(found.size - case["mean_model_size"]) < max(tolerance, 0.5 * 10**-digits)


@pytest.mark.parametrize(
    "name",
    ["uniform", "binomial_size2", "beta_binomial", pytest.param("forced", marks=pytest.mark.slow)],
)
def test_published_attitude(reference_data, dtype, name):
    X, y, names, file = published(reference_data, "attitude", dtype)
    assert_published(X, y, names, file["cases"][name])


def test_published_single_models(reference_data, dtype):
    X, y, names, file = published(reference_data, "attitude", dtype)
    found, constant = average(X, y), (N - 1) / 2 * np.log(N * y.var())
    for case in file["single_models"].values():
        (at,) = np.flatnonzero((found.best_models == np.isin(names, case["predictors"])).all(1))
        assert abs(found.best_log_bayes_factor[at] - constant - case["log_marginal"]) < 1e-4
    full = average(X, y, model_prior=blr.BetaBinomial(1e14, 1e-3))
    case = file["single_models"]["full"]
    np.testing.assert_allclose(
        [full.intercept, *full.mean, *full.std],
        [case["intercept"], *case["post_mean"], *case["post_sd"]],
        1e-6 if dtype == np.float64 else 1e-3,
    )


@pytest.mark.slow
def test_published_growth_enumeration(reference_data, dtype):
    X, y, names, file = published(reference_data, "datafls", dtype)
    assert_published(X, y, names, file["published"]["culture_enumeration"])


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.thorough
def test_published_growth_sampling(reference_data):
    X, y, names, file = published(reference_data, "datafls", np.float32)
    case, long = file["published"]["bric_uniform_bms"], file["computed_here_not_published"]
    found, at = run_case(X, y, names, case)
    np.testing.assert_allclose(found.inclusion[at], case["pip"], 0, 0.05)
    np.testing.assert_allclose(found.std[at], case["post_sd"], 0.1)
    gaps = found.inclusion - np.array(long["bric_uniform"]["pip"])
    scores = gaps / np.hypot(found.mcse, long["bric_uniform"]["mcse"])
    assert 0.4 < np.sqrt(np.mean(scores**2)) < 1.6


def changed(columns=(), values=0.0, noise=1.0, n=N, shift=0.0):
    def make(rng):
        X, y = simulate(rng, n, noise=noise)
        X[:, columns] = values(X) if callable(values) else values
        return X.astype(np.float32), (y + shift).astype(np.float32)

    return make


YEAR = 1990.0 + np.arange(N)
HARD = {
    "repeated": changed([1, 4], lambda X: X[:, [0, 5]] * [1, 3]),
    "constant": changed([2, 3], [7.1, 0]),
    "sum": changed(2, lambda X: X[:, 0] + X[:, 5]),
    "dummies": changed([1, 2, 3], np.eye(3)[np.arange(N) % 3]),
    "year": changed([1, 4], np.column_stack([YEAR, YEAR**2])),
    "units": changed([0, 1, 5], lambda X: X[:, [0, 1, 5]] * [1e6, 1e-6, 1e-6]),
    "collinear": changed(1, lambda X: X[:, 0] + 1e-3 * X[:, 1]),
    "close": changed(noise=0.01, shift=100),
    "exact": changed(noise=0),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_columns_in_float32(rng, name):
    X, y = HARD[name](rng)
    found, exact = average(X, y), brute_force(X, y)
    count = len(exact.best_models)
    assert found.status == 0 and max(errors(found, exact)) < 1e-3
    assert_close(found.best_probability[:count], exact.best_probability)
    assert_close(found.log_bayes_factor, exact.log_bayes_factor)
    assert (found.best_log_bayes_factor[count:] == -np.inf).all()
    assert not found.best_models[count:].any() and not found.best_probability[count:].any()


@pytest.mark.slow
def test_many_rows_keep_their_digits_and_their_rank(rng):
    X, y = changed([1, 2, 3], np.eye(3)[np.arange(50_000) % 3], 0.01, 50_000)(rng)
    found = average(X, y)
    assert found.status == 0 and max(errors(found, brute_force(X, y))) < 0.01


def test_absent_rows_leave_more_columns_than_rows(rng):
    X, y = changed()(rng)
    w, mask = np.float32(rng.uniform(0.5, 2, N)), np.arange(N) < 6
    w[5], X[7], y[8] = 0, np.nan, np.inf
    found, exact = average(X, y, precision=20 * w, mask=mask), brute_force(X[:5], y[:5], w=w[:5])
    assert max(errors(found, exact)) < 1e-3
    assert_close(found.sigma2, 20 * exact.sigma2)


@given(st.integers(0, 2**31), st.permutations(range(P)), st.floats(-6, 6))
def test_order_units_and_origin_do_not_matter(seed, order, power):
    X, y = changed()(np.random.default_rng(seed))
    before = average(X, y)
    after = average(np.float32(10**power) * (X[:, order] + 3), 5 - 2 * y)
    np.testing.assert_allclose(after.inclusion, np.asarray(before.inclusion)[order], 0, 1e-4)
    np.testing.assert_allclose(after.std * 10**power / 2, np.asarray(before.std)[order], 1e-3)


def test_statuses(rng):
    X, y = changed()(rng)
    ones, mask = np.ones(N, np.float32), np.ones(N, bool)
    cases = [
        (blr.Status.NONFINITE_INPUT, {"y": np.where(np.arange(N) == 3, np.nan, y)}),
        (blr.Status.BAD_PRECISION, {"precision": -ones}),
        (blr.Status.IMPROPER, {"y": 3.3 * ones}),
        (blr.Status.IMPROPER, {"mask": np.arange(N) == 0}),
        (blr.Status.IMPROPER, {"mask": ~mask}),
        (blr.Status.BAD_PRIOR, {"g": -1}),
        (blr.Status.BAD_PRIOR, {"model_prior": blr.Bernoulli(1.5)}),
        (blr.Status.BAD_PRIOR, {"model_prior": blr.BetaBinomial(0, 1)}),
        (blr.Status.IMPRECISE, {"y": X[:, 0], "g": 1e30}),
    ]
    for status, change in cases:
        found = average(X, **{"y": y, "precision": ones, "mask": mask, **change})
        assert found.status == status, change
        assert np.isnan([*found.inclusion, *found.mean, *found.std, found.intercept]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"g": "bric"}, "hyper-g"),
        ({"g": np.ones(2), "model_prior": blr.Bernoulli(np.ones(3) / 2)}, "do not broadcast"),
        ({"model_prior": 0.5}, "Bernoulli"),
        ({"always": [P]}, "column numbers"),
        ({"groups": "ab"}, "one label"),
        ({"method": "gibbs"}, "enumerate"),
        ({"num_chains": 1}, "at least 2"),
        ({"X": np.ones((N, 27)), "method": "enumerate"}, "too many"),
        ({"X": np.ones(N)}, "at least one column"),
        ({"y": np.ones((N, 1))}, r"\(30, 1\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        blr.average_models(**{"X": np.ones((N, P)), "y": np.ones(N), **options})


LABELS, GROUPS = list("abbcdbeffg"), [[1, 2, 5], [3], [4], [6], [7, 8], [9]]


def grouped(rng, n=N, noise=1.0):
    """Column 0 is always in, and two groups share a column."""
    X, y = simulate(rng, n, len(LABELS), noise)
    X[:, 8] = X[:, 2]
    return X + 1, y + 0.6 * X[:, 2]


def beta_binomial(k):
    return special.beta(2 + k, 3 + len(GROUPS) - k) / special.beta(2, 3)


OPTIONS = {"always": [0], "groups": LABELS, "model_prior": blr.BetaBinomial(2, 3)}
ORACLE = {"always": [0], "groups": GROUPS, "prior": beta_binomial}


@pytest.mark.slow
def test_a_batch_of_groups_under_hyper_g_predicts(rng, x64, strict, monkeypatch):
    # Small chunks make blocks of models, and several windows of data sets.
    monkeypatch.setattr(enumeration, "chunk_elements", lambda: 21 * 2**5)
    X, y = grouped(rng)
    y, w, new = y + rng.normal(size=(3, N)), rng.uniform(0.5, 2, N), rng.normal(size=(4, 10))
    y[1, 0] = np.nan
    found = blr.average_models(X, y, blr.HyperG(np.array([3, 3, 4])), precision=w, **OPTIONS)
    assert found.status.tolist() == [0, blr.Status.NONFINITE_INPUT, 0]
    law = blr.ModelAverage.from_arrays(jax.device_get(found.to_arrays())).predict(new)
    for k, a in ((0, 3), (2, 4)):
        exact, one = brute_force(X, y[k], a=a, w=w, new=new, **ORACLE), jax.device_get(found)[k]
        assert max(errors(one, exact)) < 1e-6
        assert (one.best_models == exact.best_models[:10]).all()
        assert_close(one.best_log_bayes_factor, exact.best_log_bayes_factor[:10], 1e-6)
        assert_close(law.mean[k], exact.new_mean, 1e-6)
        assert_close(law.std[k], exact.new_std, 1e-6)
    assert np.isnan(law.std[1]).all()


@pytest.mark.slow
def test_predictive_intervals_are_those_of_the_mixture(rng):
    X, y = HARD["repeated"](rng)
    new = np.float32(3 * rng.normal(size=(5, P)))
    law, exact = average(X, y).predict(new), brute_force(X, y, new=new)
    lower, upper = law.interval(0.9)
    np.testing.assert_allclose([exact.cdf(lower), 1 - exact.cdf(upper)], 0.05, 1e-3)
    assert_close(law.log_prob(lower), np.log(exact.pdf(lower)), 1e-3)


def test_the_best_and_the_kept_of_many_models(rng):
    logs = np.where(rng.random(5000) < 0.5, 3 * rng.normal(size=5000), -np.inf).astype(np.float32)
    logs -= special.logsumexp(logs)
    best, kept = jax.jit(lambda x: (enumeration.largest(x, 7), enumeration.systematic(x, 500)))(
        logs
    )
    assert best.tolist() == np.argsort(-logs)[:7].tolist()
    assert np.abs(np.bincount(kept, minlength=5000) - 500 * np.exp(logs)).max() < 1.001
    assert np.isfinite(logs[kept]).all()


@pytest.mark.slow
@pytest.mark.thorough
def test_chains_over_groups_agree_with_enumeration(rng):
    # The close fit of many rows puts a model without its strong column thousands of sd away.
    for n, noise in ((N, 1.0), (50_000, 0.01)):
        X, y = map(np.float32, grouped(rng, n, noise))
        found = blr.average_models(X, y, method="sample", num_draws=400, **OPTIONS)
        exact = brute_force(X, y, **ORACLE)
        assert found.status == 0 and max(errors(found, exact)) < 0.06
        assert (np.abs(found.inclusion - exact.inclusion) < 4 * found.mcse + 1e-5).all()
        assert (found.best_models[0] == exact.best_models[0]).all()
        assert abs(found.best_probability[0] - exact.best_probability[0]) < 0.02


@pytest.mark.slow
def test_gradient_matches_finite_differences(rng, x64):
    X, y = simulate(rng, p=3)
    w, direction = rng.uniform(0.5, 2, N), rng.normal(size=(N, 4))

    def total(function, step, **options):
        data = np.column_stack([X, y]) + step * direction
        found = function(data[:, :-1], data[:, -1], **options)
        return (found.inclusion + found.mean + found.std).sum() + found.log_bayes_factor

    slope = (total(brute_force, 1e-5, w=w) - total(brute_force, -1e-5, w=w)) / 2e-5
    gradient = jax.grad(lambda step: total(blr.average_models, step, precision=w))
    assert_close(jax.jit(gradient)(0.0), slope, 1e-6)
