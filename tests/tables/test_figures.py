"""Plots, and the export to ArviZ."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxblr as blr
from jaxblr.tables import DataWarning, InputError

FORMULA = "y ~ x + z"


def test_the_line_and_its_bands_are_predictions(frame, smf, pyplot):
    panel = blr.fit(FORMULA, frame, by="site").plot("line", x="z", groups="north").axes[0]
    rows, (grid, mean) = frame[frame.site == "north"], panel.lines[0].get_data()
    ols = smf.ols(FORMULA, rows).fit()
    expected = ols.get_prediction(pd.DataFrame({"x": rows.x.median(), "z": grid}))
    np.testing.assert_allclose(mean, expected.predicted_mean, rtol=1e-8)
    predictive, credible, points = panel.collections
    for band, new in ((predictive, True), (credible, False)):
        assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(
            expected.conf_int(obs=new).max()
        )
    adjusted = rows.y + ols.params["x"] * (rows.x.median() - rows.x)
    np.testing.assert_allclose(points.get_offsets(), np.column_stack([rows.z, adjusted]), rtol=1e-8)


def test_coefficients_are_drawn_with_labels_that_stay_text(frame, pyplot, tmp_path):
    frame["site"] = frame.site.map({"north": r"$\nonsense$", "east": "$x$", "south": "<b>"})
    fit = blr.fit(FORMULA, frame, by="site")
    figure = fit.plot("coefficients")
    np.testing.assert_allclose(figure.axes[1].lines[0].get_xdata(), fit.summary()["mean"][1::3])
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(tmp_path / "f.svg")
    page = (tmp_path / "f.svg").read_text("utf-8")
    assert ">$x$<" in page and "&lt;b&gt;" in page


def test_factors_alone_are_drawn_as_coefficients_and_chosen_by_name(frame, pyplot):
    panel = blr.fit("y ~ site", frame).plot(terms="site").axes[0]
    assert [text.get_text() for text in panel.get_yticklabels()] == [
        "site[T.north]",
        "site[T.south]",
    ]


def test_prior_and_posterior_are_their_densities(frame, pyplot):
    prior = blr.nig([0.0, 2, 0], [np.inf, 0.25, 1], 3.0, 3.0)
    intercept, slope, _ = blr.fit(FORMULA, frame, prior=prior).plot("prior").axes
    grid, density = slope.lines[0].get_data()
    np.testing.assert_allclose(density, stats.t.pdf(grid, 6, 2, 0.5), rtol=1e-6)
    assert not intercept.lines and intercept.get_title() == "flat prior"
    x, y = slope.collections[0].get_paths()[0].vertices.T
    assert abs(np.trapezoid(y, x)) == pytest.approx(1, abs=1e-3)


def test_calibration_counts_held_out_rows_inside_their_intervals(frame, smf, pyplot):
    early, late = frame[:50], frame[50:]
    levels, covered = (
        blr.fit(FORMULA, early).plot("calibration", data=late).axes[1].lines[0].get_data()
    )
    lower, upper = (
        smf.ols(FORMULA, early).fit().get_prediction(late).conf_int(True, 1 - levels[60]).T
    )
    assert covered[60] == pytest.approx(late.y.between(lower, upper).mean())


def test_calibration_of_the_fitted_rows_leaves_each_out(smf, pyplot):
    table = pd.read_csv(Path(__file__).parents[2] / "configs" / "data" / "grunfeld.csv")
    figure = blr.fit("invest ~ value + capital", table, by="firm").plot("calibration")
    levels, covered = figure.axes[1].lines[0].get_data()
    fits = (smf.ols("invest ~ value + capital", rows).fit() for _, rows in table.groupby("firm"))
    z = np.concatenate([fit.get_influence().resid_studentized_external for fit in fits])
    np.testing.assert_allclose(
        covered, np.mean(abs(z) <= stats.t.interval(levels[:, None], 16)[1], 1)
    )


def test_a_plot_that_cannot_be_drawn_says_why(frame, pyplot):
    fit = blr.fit(FORMULA, frame, by="site")
    for options, message in [
        ({"kind": "lines"}, "Did you mean 'line'"),
        ({"x": "y"}, "not a numeric predictor"),
        ({"groups": "west"}, "no group 'west'"),
    ]:
        with pytest.raises(InputError, match=message):
            fit.plot(**options)
    with pytest.raises(InputError, match="data="):
        fit.update(frame).plot()


def test_arviz_summary_and_loo_agree_with_the_closed_forms(frame, smf):
    az = pytest.importorskip("arviz")
    frame.loc[4, "x"] = np.nan
    table = pd.concat([frame, frame[:1].assign(site="lonely")], ignore_index=True)
    with pytest.warns(DataWarning, match="left out: 'lonely'"):
        fit = blr.fit(FORMULA, table, by="site", precision="w")
        data = fit.to_arviz()
    assert data.posterior["beta"].dims == ("chain", "draw", "group", "term")
    ours, exact = (
        az.summary(data, var_names=["beta"], round_to=8),
        fit.summary().query("status == 0"),
    )
    gaps = ours["mean"].to_numpy(float) - exact["mean"]
    assert (abs(gaps) < 0.08 * exact["std"]).all()
    rows, expected = frame.dropna(), []
    for at, row in rows.iterrows():
        others = rows[rows.site == row.site].drop(at)
        wls = smf.wls(FORMULA, others, weights=others.w).fit()
        t = wls.get_prediction(rows.loc[[at]], weights=row.w)
        expected.append(stats.t.logpdf(row.y, wls.df_resid, t.predicted_mean, t.se_obs))
    loo = az.loo(data)
    assert list(data.log_likelihood["row"]) == list(rows.index)
    found = loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo
    assert found == pytest.approx(np.sum(expected), abs=0.6)
