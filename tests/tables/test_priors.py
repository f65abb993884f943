import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxblr as blr
from jaxblr.tables import InputError
from jaxblr.tables.sampled import Sampled

pytestmark = [
    pytest.mark.filterwarnings("ignore::jaxblr.tables.DataWarning"),
]
FORMULA = "y ~ x + z"


def design(rows):
    return np.column_stack([np.ones(len(rows)), rows.x, rows.z])


def test_ridge_by_term_is_the_dense_formula(frame):
    fit = blr.fit(FORMULA, frame, prior={"*": "ridge(0.1)", "z": "ridge(0.05, -1)"})
    X, penalty = design(frame), np.diag([0, 100, 400])
    expected = np.linalg.solve(X.T @ X + penalty, X.T @ frame.y + penalty @ [0, 0, -1])
    np.testing.assert_allclose(fit.summary()["mean"], expected, rtol=1e-9)


def test_an_nig_has_the_evidence_of_a_multivariate_t(frame):
    fit = blr.fit(FORMULA, frame, by="site", prior=blr.nig([1.0, 0, 0], 4.0, 3.0, 2.0))
    for found, (_, rows) in zip(fit.evidence().log_evidence, frame.groupby("site"), strict=True):
        X = design(rows)
        law = stats.multivariate_t(X[:, 0], 2 / 3 * (np.eye(len(X)) + 4 * X @ X.T), 6)
        assert found == pytest.approx(law.logpdf(rows.y), rel=1e-6)


def test_the_g_prior_has_zellners_means_and_bayes_factor(frame, smf):
    fit, ols = blr.fit(FORMULA, frame, prior="g"), smf.ols(FORMULA, frame).fit()
    np.testing.assert_allclose(fit.summary()["mean"][1:], ols.params[1:] * 90 / 91, rtol=1e-9)
    found = fit.evidence().log_evidence - blr.fit("y ~ 1", frame, prior="g").evidence().log_evidence
    expected = 87 / 2 * np.log(91) - 89 / 2 * np.log(1 + 90 * (1 - ols.rsquared))
    assert found[0] == pytest.approx(expected, rel=1e-9)
    with pytest.raises(InputError, match="allow_improper"):
        blr.fit(FORMULA, frame).evidence()


def test_tuned_ridge_has_the_most_evidence(frame):
    formula = "y ~ scale(x) + scale(z)"
    best = blr.fit(formula, frame, prior="ridge").evidence().log_evidence[0]
    fixed = [blr.fit(formula, frame, prior=f"ridge({s})") for s in np.geomspace(1, 10, 15)]
    assert 0 <= best - max(fit.evidence().log_evidence[0] for fit in fixed) < 0.02


@pytest.mark.slow
@pytest.mark.thorough
def test_pooling_fits_tiny_groups_and_beats_separate_fits(rng):
    slopes, group = rng.normal(2, 0.3, 200), np.repeat(np.arange(200), rng.integers(1, 8, 200))
    x = rng.normal(size=len(group))
    table = pd.DataFrame({"g": group, "x": x, "y": slopes[group] * x + rng.normal(size=len(x))})
    table["mirror"] = 5 - table.y
    pooled = blr.fit("y + mirror ~ x", table, by="g", prior="pooled").summary().query("term == 'x'")
    means = pooled["mean"].to_numpy().reshape(-1, 2)
    separate = blr.fit("y ~ x", table, by="g").summary().query("term == 'x'")["mean"]
    assert not pooled.status.any()
    assert np.std(means[:, 0] - slopes) < min(0.31, np.nanstd(separate - slopes) / 2)
    np.testing.assert_allclose(means[:, 1], -means[:, 0], rtol=1e-3)


def test_the_variance_prior_moderates_as_limma_does(frame, smf):
    fit = blr.fit(FORMULA, frame, by="site", prior="variance")
    stored = fit.posterior.prior.to_arrays()
    a, b = stored["initial_a"][0] + 1.5, stored["residual"][0] / 2
    for site, rows in frame.groupby("site"):
        ols, found = smf.ols(FORMULA, rows).fit(), fit.summary().query(f"site == '{site}'")
        df = 2 * a + ols.df_resid
        reach = stats.t.ppf(0.975, df) * ols.bse * np.sqrt((2 * b + ols.ssr) / df / ols.scale)
        np.testing.assert_allclose(found.upper, ols.params + reach, rtol=1e-7)
    assert a > 1 and 0.5 < b / a < 2


@pytest.mark.thorough
def test_mcmc_under_vague_priors_gives_the_exact_results(frame, tmp_path, same):
    frame.loc[0, "y"] = np.nan
    options = {"by": "site", "precision": "w"}
    vague = {"*": "normal(0, 1e3)", "z": lambda slope: -(slope**2) / 2e6}
    fit, exact = (blr.fit(FORMULA, frame, prior=p, **options) for p in (vague, "flat"))
    for view in (lambda f: f.summary(), lambda f: f.contrast({"x": 1}), lambda f: f.predict(frame)):
        found, expected = view(fit), view(exact)
        for name in ("mean", "std", "lower", "upper"):
            assert (abs(found[name] - expected[name]) < 0.25 * expected["std"]).all()
    np.testing.assert_allclose(fit.noise().iloc[:, 1:], exact.noise().iloc[:, 1:], rtol=0.05)
    chances = [f.probability_positive().probability for f in (fit, exact)]
    np.testing.assert_allclose(*chances, atol=0.04)

    fit.save(tmp_path / "fit")
    blr.load(tmp_path / "fit").save(tmp_path / "again")
    loaded = blr.load(tmp_path / "again")
    same(loaded.predict(frame), fit.predict(frame))
    with pytest.raises(InputError, match="holds no rows"):
        loaded.update(frame)
    same(fit.update(frame.iloc[:1]).summary(), fit.summary())


def test_predictions_from_draws_have_t_errors_and_none_if_flagged():
    ones, zeros = np.ones((2, 4, 10_000)), np.zeros(2)
    draws = Sampled(3 * ones[..., None], 4 * ones, 5 * ones, zeros, zeros, np.array([0, 6]), zeros)
    found = draws.predict(np.array([1, 0]), np.full((2, 1), 2.0), np.full(2, 0.25), 0.9)
    law = stats.t(5, 6, 4)
    values = np.array([found[name] for name in ("mean", "std", "upper")])
    np.testing.assert_allclose(values[:, 1], [6, law.std(), law.ppf(0.95)], rtol=0.02)
    assert np.isnan(values[:, 0]).all() and np.isnan(draws.linear(None, 0.9)["mean"][1]).all()
    draws.df[0, 0] = 7
    np.testing.assert_array_equal(draws.noise(0.9)["df"], [5, np.nan])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": "laplace"}, r"as laplace\(mean, scale\)"),
        ({"prior": "normal(0, -1)"}, "positive"),
        ({"prior": "normal(0, print(1))"}, "with numbers"),
        ({"prior": {"xx": "flat"}}, "Did you mean 'x'"),
        ({"prior": {"x": "pooled"}}, "whole model"),
        ({"prior": {"x": 3}}, "must be a name"),
        ({"prior": {"x": "ridge(1)", "z": "laplace(0, 1)"}}, "scaled by σ"),
        ({"prior": "pooled"}, "across groups"),
        ({"prior": "g", "errors": "student_t"}, "normal errors"),
        ({"errors": "student"}, "Did you mean 'student_t'"),
        ({"errors": "student_t", "draws": 10**9}, "limit"),
    ],
)
def test_bad_priors_are_named(frame, options, message):
    with pytest.raises(InputError, match=message):
        blr.fit(FORMULA, frame, **options)
