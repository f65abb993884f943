"""Which rows and columns count, and what a fit remembers of them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxblr as blr
from jaxblr.tables import DataWarning, File, InputError
from jaxblr.tables.totals import Totals

pytestmark = pytest.mark.filterwarnings("ignore::jaxblr.tables.DataWarning")
X, Y = np.arange(1.0, 7), np.array([2.1, 3.9, 6.2, 7.8, 10.3, 11.9])
SLOPE = pytest.approx(np.polyfit(X, Y, 1)[0])
TABLE = pd.DataFrame({"x": X, "y": Y})
IDS = [11, 12, 14, 13, 16, 15]


def slopes(*args, **options):
    return blr.fit(*args, **options).summary()["mean"].tolist()[1:]


def test_a_dot_leaves_out_an_index(tmp_path):
    named, shuffled = TABLE.set_axis(pd.Index(IDS, name="id")), TABLE.iloc[[3, 1, 0, 5, 2, 4]]
    shuffled.to_parquet(tmp_path / "shuffled.parquet")
    named.to_parquet(tmp_path / "named.parquet")
    shuffled.to_csv(tmp_path / "t.csv")
    frames = named, pa.table(named), pa.table(shuffled), pd.read_csv(tmp_path / "t.csv")
    for data in (*frames, *tmp_path.iterdir()):
        assert slopes("y ~ .", data) == [SLOPE]
    assert blr.fit("y ~ . + id", named).terms == ["Intercept", "x", "id"]


def test_a_name_that_is_removed_is_matched_or_refused():
    assert slopes("y ~ . - ID", TABLE.assign(id=IDS)) == [SLOPE]
    for formula in ("y ~ . - idd", "y ~ x + id - ID", "y ~ x - id"):
        with pytest.raises(InputError, match=r"no column 'idd'|which it lacks"):
            blr.fit(formula, TABLE.assign(id=IDS))


@pytest.mark.parametrize(
    "terms", ["1/x", "(x-1)**2", "(x+1)^2", "x + x*x", "x:x", "x*z*x", "(x - 1)*z", "x/1"]
)
def test_arithmetic_that_would_vanish_gets_advice(terms):
    with pytest.raises(InputError, match=r"I\("):
        blr.fit(f"y ~ {terms}", TABLE.assign(z=IDS))


@pytest.mark.parametrize("terms", ["x/z - 1", "(x + z)**2", "x*z - x:z", "(x + z)*x"])
def test_the_algebra_of_terms_is_left_alone(terms, smf):
    table = TABLE.assign(z=IDS)
    expected = smf.ols(f"y ~ {terms}", table).fit().params
    found = blr.fit(f"y ~ {terms}", table).summary()["mean"]
    np.testing.assert_allclose(np.sort(found), np.sort(expected), rtol=1e-7)


@pytest.mark.parametrize("formula", ["y ~ y + x", "log(y) ~ x:y", "y + x ~ x"])
def test_a_response_is_not_its_own_predictor(formula):
    with pytest.raises(InputError, match="among its own predictors"):
        blr.fit(formula, TABLE)


@pytest.mark.parametrize("absent", [{"w": 0.0, "y": 5.0}, {"w": 1.0, "y": np.nan}])
@pytest.mark.parametrize("terms", ["scale(x)", "bs(x, df=3, extrapolation='raise')", "x + k"])
def test_an_absent_row_sets_no_constant_and_no_level(same, absent, terms):
    table = TABLE.assign(w=1.0, k=list("ababba"))
    more = pd.concat([table, pd.DataFrame([{"x": 999, "k": "c"} | absent])])
    fits = [blr.fit(f"y ~ {terms}", data, precision="w") for data in (more, table)]
    same(*(fit.summary() for fit in fits))
    same(*(fit.loo_score() for fit in fits))
    assert slopes("y ~ scale(x)", more, precision="w")[0] / X.std(ddof=1) == SLOPE


def test_a_spline_predicts_its_own_table_and_no_further():
    table = pd.DataFrame({"x": np.arange(1.0, 11), "y": [*np.log(np.arange(1, 10)), np.nan]})
    fit, cubic = blr.fit("y ~ bs(x, df=3)", table), np.polyfit(table.x[:9], table.y[:9], 3)
    np.testing.assert_allclose(fit.predict(table)["mean"], np.polyval(cubic, table.x))
    with pytest.raises(InputError, match="range, 1 to 10"):
        fit.predict({"x": [11]})


@pytest.mark.parametrize("baseline", ["-1", "0.0", "0", "-1.0"])
def test_a_baseline_is_matched_as_a_number(baseline, tmp_path):
    table = TABLE.assign(t=[-1.0, 0, 1] * 2)
    table.to_csv(tmp_path / "t.csv")
    for data in (table, tmp_path / "t.csv"):
        intercept = blr.fit(f"y ~ C(t, Treatment({baseline}))", data).summary()["mean"][0]
        assert intercept == pytest.approx(Y[table.t == float(baseline)].mean())


def test_a_missing_code_is_matched_as_a_number(tmp_path):
    text = TABLE.to_csv(index=False) + "7,-200\n8,-200.0\n-2.0e+02,3\n"
    (tmp_path / "t.csv").write_text(text)
    pd.read_csv(tmp_path / "t.csv").to_parquet(tmp_path / "t.parquet")
    (tmp_path / "comma.csv").write_text(text.replace(",", ";").replace(".", ","))
    for name, decimal in (("t.csv", None), ("t.parquet", None), ("comma.csv", ",")):
        assert slopes("y ~ x", File(tmp_path / name, decimal=decimal, missing="-200")) == [SLOPE]


def test_a_saved_fit_remembers_how_its_file_was_read(tmp_path):
    rows = [f"{k}.050;{y}".replace(f"{y}", f"{y}".replace(".", ",")) for k, y in enumerate(Y, 1)]
    (path := tmp_path / "t.csv").write_text("\n".join(["x;y", *rows, "-999;1"]))
    blr.fit("y ~ x", File(path, decimal=",", thousands=".", missing="-999")).save(tmp_path / "fit")
    fit, line = blr.load(tmp_path / "fit"), np.polyval(np.polyfit(X, Y, 1), X)
    with pytest.warns(DataWarning, match="--decimal ',' --thousands '.' --missing '-999'"):
        np.testing.assert_allclose(fit.predict(path)["mean"], [*line, np.nan])
    assert fit.update(path).noise()["rows"][0] == 12
    path.write_text("x\n1050.0\n")
    assert fit.predict(File(path, decimal="."))["mean"].item() == pytest.approx(line[0])


@pytest.mark.parametrize(
    "lines",
    [
        *(f"{{}}{label},21,42.2\n" for label in ("Sum", "All", "Gesamt", "")),
        "{}Sum,21,42.2\nSource: a survey,,\n",
        "{}Sum,21,42.2\nMean,3.5,7.03\n",
        "{}Sum,21,42.3\n",
        "{}Sum,3.5,42.2\n",
        "Sum,21,42.2\n{}",
        "{}All,3.5,7.033333\n",
        "{0}North,21,42.2\n{0}South,21,42.2\nBoth,42,84.4\n",
    ],
)
def test_a_row_of_sums_is_told_by_its_arithmetic(lines, tmp_path):
    rows = TABLE.to_csv(header=False)
    (path := tmp_path / "t.csv").write_text("name,x,y\n" + lines.format(rows))
    for data in (path, pd.read_csv(path)):
        with pytest.raises(InputError, match=r"Row \d+ holds the (totals|means) of other rows"):
            blr.fit("y ~ x", data)
    assert blr.fit("y ~ x", TABLE).predict(path)["mean"].notna().sum() > 6


def test_a_row_called_total_may_be_data(tmp_path):
    TABLE.set_axis([*"abcde", "Total"]).to_csv(tmp_path / "t.csv")
    assert slopes("y ~ x", tmp_path / "t.csv") == [SLOPE]


@pytest.mark.parametrize("x", [2.0 ** np.arange(14), np.arange(4.0), np.arange(1, 6) / 7])
def test_a_regular_series_is_no_total(x):
    assert slopes("y ~ x", {"x": x, "y": 3 * x + (x.max() < 1)}) == [pytest.approx(3)]


def is_refused(values, chunk):
    totals = Totals()
    for start in range(0, len(values), chunk):
        some = values[start : start + chunk]
        totals.add(list(some.T), np.ones(len(some), bool), pd.RangeIndex(len(some)))
    try:
        totals.check()
    except InputError:
        return True
    return False


@settings(max_examples=300)
@given(st.integers(0, 10**6), st.integers(10, 3000), st.integers(2, 4), st.integers(0, 3))
def test_only_a_table_with_its_total_is_refused(seed, n, p, decimals):
    rng = np.random.default_rng(seed)
    values = rng.standard_t(4, (n, p)) * 10 ** rng.uniform(0.3, 2, p) + rng.choice([0, 0, 50], p)
    assert not is_refused(values.round(decimals), 700)
    values = np.abs(values) + 10
    assert is_refused(np.vstack([values, values.sum(0)]).round(decimals), 700)


def test_two_digit_years_that_could_be_in_either_century(tmp_path):
    for first, path in ((60, tmp_path / "a.csv"), (94, tmp_path / "b.csv")):
        TABLE.assign(x=[f"01/01/{(first + 2 * k) % 100:02}" for k in range(6)]).to_csv(path)
    with pytest.raises(InputError, match="in 1960 or in 2060"):
        blr.fit("y ~ x", File(tmp_path / "a.csv", date_format="%d/%m/%y"))
    daily = slopes("y ~ x", File(tmp_path / "b.csv", date_format="%d/%m/%y"))[0]
    assert daily * 730.5 == pytest.approx(1.994, abs=0.002)


@pytest.mark.parametrize("form", ["%b-%d-%Y", "%b %Y", "%b-%y", "%A, %B %d, %Y"])
def test_a_date_with_a_month_name_is_no_factor(form, tmp_path):
    dates = pd.date_range("2020-01-01", periods=6, freq="MS")
    TABLE.assign(x=dates.strftime(form), k=["Site 2020", "Market 1"] * 3).to_csv(tmp_path / "t.csv")
    with pytest.raises(InputError, match="--date-format"):
        blr.fit("y ~ x", tmp_path / "t.csv")
    expected = np.polyfit((dates - dates[0]).days, Y, 1)[0]
    assert slopes("y ~ x", File(tmp_path / "t.csv", date_format=form)) == [pytest.approx(expected)]
    assert len(slopes("y ~ k", tmp_path / "t.csv")) == 1


def test_an_instant_is_one_label_in_any_time_zone():
    noon = pd.Timestamp("2020-01-01 12:00", tz="UTC")
    fit = blr.fit("y ~ x", TABLE[:3].assign(at=noon), by="at")
    later = TABLE[3:].assign(at=noon.tz_convert("Asia/Tokyo"))
    assert fit.update(later).summary()["mean"].tolist()[1:] == [SLOPE]
    assert fit.predict(later)["mean"].notna().all()


def test_durations_and_numbers_are_not_mixed():
    minutes = TABLE.assign(x=pd.to_timedelta(X, "min"))
    found = blr.fit("y ~ x", minutes).predict({"x": pd.to_timedelta([300], "s")})["mean"]
    assert found.item() == pytest.approx(np.polyval(np.polyfit(X, Y, 1), 5))
    for fitted, other in ((minutes, TABLE), (TABLE, minutes)):
        with pytest.raises(InputError, match="unlike the column that was fitted"):
            blr.fit("y ~ x", fitted).predict(other)


def test_a_fit_knows_its_rows(tmp_path, same):
    table = pd.concat([TABLE.assign(g="a"), TABLE.assign(g="b", y=Y**2)])
    table.to_csv(path := tmp_path / "t.csv")
    fit = blr.fit("y ~ x", path, by="g")
    score = fit.loo_score()
    table.to_csv(path, float_format="%.17e")
    same(fit.loo_score(), score)
    same(fit.loo_score(table[::-1]), score)
    for other in (table.assign(y=table.y + 0.01), table.assign(g=table.g[::-1].to_numpy())):
        other.to_csv(path)
        for use in (fit.loo_score, fit.rows):
            with pytest.raises(InputError, match="has changed since it was fitted"):
                use()
        with pytest.raises(InputError, match="the very rows"):
            fit.loo_score(other)


def test_text_in_many_pieces_is_joined(monkeypatch, rng):
    long = pd.DataFrame(rng.normal(size=(6, 300))).add_prefix("gene").assign(x=X).melt("x")
    long["variable"] = pd.concat([long.variable[k : k + 6] for k in range(0, 1800, 6)])
    pieces, factorize = [], pd.factorize
    monkeypatch.setattr(
        pd,
        "factorize",
        lambda x: pieces.append(pa.chunked_array(pa.array(x)).num_chunks) or factorize(x),
    )
    assert len(blr.fit("value ~ x", long, by="variable").noise()) == 300 and pieces == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: blr.fit("y ~ lag(x)", t), "The choices are"),
        (lambda t: blr.fit("y ~ pi", t), "The choices are"),
        (lambda t: blr.fit("y ~ x", t, by="g").predict(t.assign(g=99)), "The choices are"),
        (lambda t: blr.fit("y ~ sqtr(x)", t), "Did you mean 'sqrt'"),
        (lambda t: blr.fit("J-D ~ x", t), "backticks"),
        (lambda t: blr.fit("y ~ J-D", t), "backticks"),
        (lambda t: blr.fit("y ~ x", t, precision=t.cpi), "name of a column, not a Series"),
        (lambda t: blr.fit("y ~ x", t, by=t.g), "name of a column, not a Series"),
    ],
)
def test_advice_is_no_wild_guess(call, message):
    with pytest.raises(InputError, match=message):
        call(TABLE.assign(cpi=1.0, g=9, **{"J-D": X}))
