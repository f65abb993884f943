import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxblr as blr
from jaxblr.tables import DataWarning, InputError, design

BOUNDS = ["mean", "lower", "upper"]


def classical(result):
    return np.column_stack([result.params, result.conf_int()])


@pytest.mark.filterwarnings("error::jaxblr.tables.DataWarning")
def test_groups_match_statsmodels_in_float64(frame, smf):
    summary = blr.fit("y ~ x + z", frame, by="site").summary()
    assert list(summary) == ["site", "term", "mean", "std", "lower", "upper", "status"]
    assert list(summary.site.unique()) == ["east", "north", "south"]
    assert not summary.status.any() and not jax.config.jax_enable_x64
    for site, rows in frame.groupby("site"):
        theirs, ours = smf.ols("y ~ x + z", rows).fit(), summary[summary.site == site]
        np.testing.assert_allclose(ours[BOUNDS], classical(theirs), rtol=1e-9)
        df = theirs.df_resid
        np.testing.assert_allclose(ours["std"], theirs.bse * np.sqrt(df / (df - 2)), rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "formula", "by", "flagged"),
    [
        ("gapminder", "lifeExp ~ year + np.log(gdpPercap)", "country", 0),
        ("penguins", "body_mass_g ~ sex + flipper_length_mm", "species", 0),
        ("radon_mn", "log_radon ~ floor_measure", "county_idx", None),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_published_tables(reference_data, smf, name, formula, by, flagged):
    path = reference_data / "tables" / f"{name}.csv"
    summary = blr.fit(formula, path, by=by).summary()
    groups = pd.read_csv(path).groupby(by)
    assert summary[by].nunique() == len(groups)
    for label, rows in groups:
        ours, theirs = summary[summary[by] == str(label)], smf.ols(formula, rows).fit()
        hopeless = theirs.df_resid == 0 or theirs.model.rank < len(ours)
        assert ours.status.any() == hopeless and not (hopeless and flagged == 0)
        if hopeless:
            assert ours[BOUNDS].isna().all(axis=None)
        else:
            np.testing.assert_allclose(ours[BOUNDS], classical(theirs), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ site",
        "y ~ 0 + site",
        "y ~ x:kind",
        "y ~ C(site, Treatment('south'))",
        "y ~ C(site, Sum)",
        "np.log(y + 20) ~ I(x**2) + np.sqrt(z)",
        "y ~ center(x) + I(x / z)",
        "y ~ bs(x, df=3) - 1",
    ],
)
def test_formulas_match_statsmodels(frame, smf, formula):
    fit, theirs = blr.fit(formula, frame), smf.ols(formula, frame).fit()
    np.testing.assert_allclose(fit.summary()[BOUNDS], classical(theirs), rtol=1e-8)
    new = frame.iloc[:7]
    ours, expected = fit.predict(new, 0.9), theirs.get_prediction(new).summary_frame(0.1)
    ours = ours[["mean", "mean_lower", "mean_upper", "lower", "upper"]]
    np.testing.assert_allclose(ours, expected.drop(columns="mean_se"), rtol=1e-8)


def test_precisions_several_by_columns_and_responses(frame, smf):
    frame.loc[3, "v"] = np.nan
    with pytest.warns(DataWarning, match=r"1 row with missing values left out \(1 in 'v'\)"):
        fit = blr.fit("y + v ~ x + z", frame, by=["site", "kind"], precision="w")
    summary, predicted = fit.summary(), fit.predict(frame)
    assert len(summary) == 6 * 2 * 3
    for (site, kind, response), ours in summary.groupby(["site", "kind", "response"]):
        rows = frame[(frame.site == site) & (frame.kind == kind)].dropna(subset=response)
        theirs = smf.wls(f"{response} ~ x + z", rows, weights=rows.w).fit()
        np.testing.assert_allclose(ours[BOUNDS], classical(theirs), rtol=1e-8)
        upper = theirs.get_prediction().conf_int(obs=True)[:, 1]
        np.testing.assert_allclose(predicted.loc[rows.index, f"{response}_upper"], upper, rtol=1e-8)


def test_contrast_probability_and_noise(frame, smf):
    fit, theirs = blr.fit("y ~ x + z", frame), smf.ols("y ~ x + z", frame).fit()
    found, test = fit.contrast({"x": 1, "z": 4}), theirs.t_test("x + 4 * z = 0")
    assert list(found.contrast) == ["x + 4 z"]
    np.testing.assert_allclose(found[["lower", "upper"]], test.conf_int(), rtol=1e-8)
    assert found.probability_positive[0] == pytest.approx(stats.t.cdf(test.tvalue, 87).item())
    expected = stats.t.cdf(theirs.tvalues, 87)
    np.testing.assert_allclose(fit.probability_positive().probability, expected, rtol=1e-7)
    sigma = np.sqrt(theirs.ssr / stats.chi2.ppf([0.5, 0.975, 0.025], 87))
    np.testing.assert_allclose(fit.noise().iloc[0], [90, *sigma, 0], rtol=1e-7)
    with pytest.raises(InputError, match="Did you mean 'Intercept'"):
        fit.contrast({"intercept": 1})


def test_polars_and_dicts_give_what_pandas_gives(frame, same):
    pl = pytest.importorskip("polars")
    frame["site"] = frame.site.map({"east": 2**60 + 1, "north": 2**60 + 2, "south": 3})
    frame.loc[0, "x"] = np.nan
    columns = frame.to_dict("list")
    with pytest.warns(DataWarning, match="1 in 'x'"):
        expected = blr.fit("y ~ x + kind", frame, by="site").summary()
        for data in (
            columns,
            pl.DataFrame(columns),
            pl.DataFrame(columns).cast({"kind": pl.Categorical}),
        ):
            same(blr.fit("y ~ x + kind", data, by="site").summary(), expected)
    assert list(expected.site.unique()) == [3, 2**60 + 1, 2**60 + 2]


def test_dot_takes_the_other_columns(frame, same):
    found = blr.fit("y ~ . - v - kind", frame, by="site", precision="w")
    same(found.summary(), blr.fit("y ~ x + z", frame, by="site", precision="w").summary())


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(order=st.permutations(range(90)), cut=st.integers(1, 89))
@pytest.mark.filterwarnings("ignore::jaxblr.tables.DataWarning")
def test_updating_in_any_order_equals_one_fit(frame, same, order, cut):
    first = blr.fit("y ~ x + z", frame.iloc[order[:cut]], by="site")
    before = first.summary()
    both = first.update(frame.iloc[order[cut:]])
    same(both.summary(), blr.fit("y ~ x + z", frame, by="site").summary())
    same(first.summary(), before)


def test_one_huge_group_among_small_ones(rng, monkeypatch):
    group = rng.permutation(np.append(np.repeat(np.arange(1, 3001), 10), np.zeros(100_000, int)))
    monkeypatch.setattr(design, "_MATRIX_SIZE", 150_000)
    X = np.column_stack([np.ones(len(group)), rng.normal(size=(len(group), 2))])
    y = X @ [1, 2, 3] + rng.normal(size=len(group))
    fit = blr.fit("y ~ x + z", {"g": group, "x": X[:, 1], "z": X[:, 2], "y": y}, by="g")
    means = fit.summary()["mean"].to_numpy().reshape(-1, 3)
    for g in (0, 1, 1500, 3000):
        np.testing.assert_allclose(means[g], np.linalg.lstsq(X[group == g], y[group == g])[0], 1e-9)
    assert list(fit.noise().rows[:2]) == [100_000, 10]


def test_hopeless_groups_are_flagged_and_the_others_fitted(frame, same):
    extra = frame.iloc[:12].assign(site=["one"] + ["constant"] * 8 + ["empty"] * 3)
    extra.loc[extra.site == "constant", "x"] = 0.1
    extra.loc[extra.site == "empty", "y"] = np.nan
    with pytest.warns(DataWarning) as caught:
        fit = blr.fit("y ~ x + z", pd.concat([frame, extra]), by="site")
    assert "('constant', 'empty', 'one')" in str(caught[-1].message)
    assert list(fit.flagged().rows) == [8, 0, 1] and "Add rows" in fit.flagged().message.iloc[0]
    good = fit.summary().query("status == 0").reset_index(drop=True)
    same(good, blr.fit("y ~ x + z", frame, by="site").summary())


def test_an_undefined_transform_flags_only_its_group(frame):
    frame.loc[5, "z"] = 0
    with pytest.warns(DataWarning) as caught:
        fit = blr.fit("y ~ x + scale(log(z))", frame, by="site")
    assert "in row 5" in str(caught[0].message)
    assert list(fit.flagged().site) == [frame.site[5]]


def test_predictions_keep_their_rows_and_name_what_is_unseen(frame):
    fit = blr.fit("y ~ x + kind", frame, by="site")
    new = pd.DataFrame({"site": ["east", None, "east"], "kind": "b", "x": [1, 2, None]}, [7, 7, 2])
    with pytest.warns(DataWarning, match="2 rows with missing values predicted as NaN"):
        found = fit.predict(new)
    assert list(found.index) == [7, 7, 2] and list(found["mean"].isna()) == [False, True, True]
    assert fit.predict(new[:0]).shape == (0, 7)
    with pytest.raises(InputError, match="'kind', row 7: 'c' is not a level"):
        fit.predict(new.assign(kind="c"))
    with pytest.raises(InputError, match=r"no group 'eats'.*'east'"):
        fit.predict(new.assign(site="eats"))


def test_dates_and_time_stamps_are_accurate(frame, smf):
    seconds = np.arange(90) * 600
    expected = smf.ols("y ~ t + x", frame.assign(t=seconds)).fit().params["t"]
    stamps = pd.to_datetime(1_700_000_000 + seconds, unit="s")
    for t, unit in [(1_700_000_000 + seconds, 1), (stamps, 86400), (stamps.astype(str), 86400)]:
        slope = blr.fit("y ~ t + x", frame.assign(t=t)).summary()["mean"][1]
        assert slope / unit == pytest.approx(expected, rel=1e-8)


def test_labels_are_kept_whole(frame):
    frame["site"] = frame.site.map({"north": "NA", "east": "007", "south": "7"})
    frame.loc[frame.index[frame.site == "NA"][0], "site"] = " NA "
    frame["kind"] = frame.kind.map({"a": "A", "b": "__other__"})
    with pytest.warns(DataWarning, match="only in spacing"):
        fit = blr.fit("y ~ x + kind", frame.rename(columns={"site": "status"}), by="status")
    assert list(fit.noise().by_status) == ["007", "7", "NA"] and fit.noise().rows.sum() == 90
    assert fit.terms == ["Intercept", "x", "kind[T.__other__]"]


def test_labels_stay_text_when_shown(frame):
    frame["site"] = frame.site.map({"north": "<b>", "east": "\x1b[31m[red]", "south": "$x$"})
    fit = blr.fit("y ~ x + z", frame, by="site")
    assert "\x1b" not in repr(fit) and r"\x1b[31m[red]" in repr(fit) and "3 groups" in repr(fit)
    page = fit._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page and "$x$" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "sites"}, "Did you mean 'site'"),
        ({"by": "x"}, "constant in each group"),
        ({"by": ["site", "site"]}, "each column once"),
        ({"precision": "kind"}, "'kind', row 0"),
        ({"data": [1, 2]}, "must be a data frame"),
        ({"data": {"y": [], "x": []}}, "has no values"),
        ({"data": {"y": [1, None], "x": [None, 1]}}, "No row can be fitted"),
        ({"data": {"y": [1, 2, 3], "x": [1, "2,5", 3]}}, "'x', row 1: '2,5' is not a number"),
        ({"data": {"y": [1, 2, 3], "x": ["a"] * 3}}, "one level"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_arguments_are_named(frame, options, message):
    with pytest.raises(InputError, match=message):
        blr.fit(**{"formula": "y ~ x", "data": frame} | options)
