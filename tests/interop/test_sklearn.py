import pickle

import numpy as np
import pytest

pytest.importorskip("sklearn")
from sklearn.datasets import load_diabetes
from sklearn.linear_model import BayesianRidge, Ridge
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxblr.interop.sklearn import BayesianRegressor

pytestmark = pytest.mark.slow

X, y = load_diabetes(return_X_y=True)


@parametrize_with_checks([BayesianRegressor()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("intercept", [True, False])
def test_a_given_alpha_is_ridge(rng, intercept):
    weight = rng.uniform(0, 3, len(y))
    ours = BayesianRegressor(0.3, fit_intercept=intercept).fit(X + 1, y, weight)
    theirs = Ridge(0.3, fit_intercept=intercept).fit(X + 1, y, weight)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, rtol=1e-8)
    assert ours.intercept_ == pytest.approx(theirs.intercept_)


def test_the_default_is_tuned_and_ignores_units_and_constant_columns():
    ours = BayesianRegressor().fit(X, y)
    np.testing.assert_allclose(ours.coef_, BayesianRidge().fit(X, y).coef_, atol=0.5)
    other = np.column_stack([(X + 7) * np.logspace(-5, 5, 10), np.full(len(y), 0.1)])
    found = BayesianRegressor().fit(other, y).predict(other, return_std=True)
    np.testing.assert_allclose(found, ours.predict(X, return_std=True), rtol=1e-5)


def test_std_includes_the_intercept():
    sm = pytest.importorskip("statsmodels.api")
    theirs = sm.OLS(y[:20], sm.add_constant(X[:20])).fit().get_prediction(sm.add_constant(X))
    std = BayesianRegressor(0).fit(X[:20], y[:20]).predict(X, return_std=True)[1]
    np.testing.assert_allclose(std, theirs.se_obs * np.sqrt(9 / 7), rtol=1e-8)


def test_weights_are_repeats_and_parts_make_the_whole(rng):
    weight = rng.integers(0, 2, len(y)) * 2
    weight[0] = 1
    whole = BayesianRegressor().fit(X.repeat(weight, 0), y.repeat(weight))
    model = BayesianRegressor()
    for rows in np.split(np.arange(len(y)), [1, 5, 200]):
        model = pickle.loads(pickle.dumps(model.partial_fit(X[rows], y[rows], weight[rows])))
    expected = whole.predict(X, return_std=True)
    np.testing.assert_allclose(model.predict(X, return_std=True), expected, rtol=1e-5)


def test_more_columns_than_rows(rng):
    wide = rng.normal(size=(400, 3)) @ rng.normal(size=(3, 30)) + 0.1 * rng.normal(size=(400, 30))
    target = wide[:, :5].sum(1) + 0.3 * rng.normal(size=400)
    model = BayesianRegressor().fit(wide[:20], target[:20])
    mean, std = model.predict(wide[20:], return_std=True)
    assert model.score(wide[20:], target[20:]) > 0.95
    assert np.mean(abs(mean - target[20:]) < 2 * std) > 0.8


def test_what_has_no_answer_is_refused():
    with pytest.raises(ValueError, match="improper"):
        BayesianRegressor(0).fit(X[:5], y[:5])
    with pytest.raises(ValueError, match="no negative entry"):
        BayesianRegressor().fit(X, y, -np.ones(len(y)))
    with pytest.raises(ValueError, match="alpha must be"):
        BayesianRegressor(-1).fit(X, y)


@pytest.mark.parametrize("total", [1, 1.5, 19])
def test_weights_that_are_shares_are_relative(total):
    x = np.arange(20.0)[:, None]
    target = 2 * x[:, 0] + (-1) ** np.arange(20)
    plain = BayesianRegressor().fit(x, target)
    model = BayesianRegressor().fit(x, target, np.full(20, total / 20))
    assert model.coef_[0] == pytest.approx(2, abs=0.03)
    np.testing.assert_allclose(model.predict(x, True), plain.predict(x, True), rtol=1e-5)
    assert model.noise_variance_ == pytest.approx(plain.noise_variance_, rel=1e-5)


@pytest.mark.parametrize("first", [1, 2, 50])
def test_a_pickle_holds_no_row(rng, first):
    rows = rng.normal(size=(60, 4))
    model = BayesianRegressor()
    for some in np.split(rows, [first]):
        model.partial_fit(some[:, 1:], some[:, 0])
    stored = pickle.dumps(model)
    assert not any(value.tobytes()[1:] in stored for value in rows.ravel())
