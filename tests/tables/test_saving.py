import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxblr as blr
from jaxblr.tables import InputError

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("formula", "prior"),
    [
        ("y ~ poly(x, 2)", "reference"),
        ("y ~ 0 + bs(x, df=3, extrapolation='extend')", {"*": "ridge(3)"}),
        ("y + v ~ scale(x) + kind", "g"),
        ("y ~ . - v - kind - w", blr.nig([0.0, 0, 0], 2.0, 1.0, 1.0)),
    ],
    ids=["poly", "spline", "two responses", "dot"],
)
def test_a_loaded_fit_predicts_and_updates_as_the_original(frame, same, tmp_path, formula, prior):
    fit = blr.fit(formula, frame[:60], by="site", prior=prior)
    fit.save(tmp_path / "fit")
    loaded, more = blr.load(tmp_path / "fit"), frame[60:].replace("east", "west")
    same(loaded.summary(), fit.summary())
    same(pickle.loads(pickle.dumps(fit)).summary(), fit.summary())
    same(loaded.predict(frame), fit.predict(frame))
    same(loaded.update(more).summary(), fit.update(more).summary())


def test_a_version_1_file_loads(smf):
    """The file is a fit of the first 15 years, by firm."""
    table = pd.read_csv(HERE.parents[1] / "configs" / "data" / "grunfeld.csv")
    table["half"] = np.where(table.year % 2, "odd", "even")
    early, late = table[table.year < 1950], table[table.year >= 1950]
    fit = blr.load(HERE / "version_1.jaxblr")
    for ours, rows in ((fit, early), (fit.update(late), table)):
        theirs = smf.ols("invest ~ value + half", rows[rows.firm == "IBM"]).fit()
        expected = theirs.get_prediction(new := late[late.firm == "IBM"]).conf_int(obs=True)
        np.testing.assert_allclose(ours.predict(new)[["lower", "upper"]], expected, rtol=1e-8)


X, Y = np.arange(1.0, 7), [2.1, 3.9, 6.2, 7.8, 10.3, 11.9]


def test_a_version_1_file_takes_durations_and_days_and_is_saved_anew(tmp_path):
    """The file is a fit of `y ~ x + x*x`, which `fit` now refuses, with x in minutes."""
    blr.load(HERE / "version_1_durations.jaxblr").save(tmp_path / "fit")
    for x in (pd.to_timedelta(X, "min"), X / 1440):
        found = blr.load(tmp_path / "fit").predict({"x": x})["mean"]
        np.testing.assert_allclose(found, np.polyval(np.polyfit(X, Y, 1), X))


@pytest.mark.filterwarnings("ignore::jaxblr.tables.DataWarning")
def test_a_version_2_file_loads(tmp_path):
    """The file is a cubic spline, from a file with decimal commas whose y at x = 7 is -999."""
    (path := tmp_path / "t.csv").write_text("x;z\n2,5;0\n7;0\n-999;0\n")
    found = blr.load(HERE / "version_2.jaxblr").predict(path)["mean"]
    np.testing.assert_allclose(found, np.polyval(np.polyfit(X, Y, 3), [2.5, 7, np.nan]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade jaxblr"),
        ({"formula": "invest ~ open('made', 'w')"}, "not allowed"),
        ({"formula": "invest ~ half"}, "does not give its terms"),
        ({"groups": [["IBM"]]}, "has shape"),
        ({"levels": None}, "damaged"),
    ],
)
def test_a_changed_file_is_refused(tmp_path, change, message):
    with (
        zipfile.ZipFile(HERE / "version_1.jaxblr") as old,
        zipfile.ZipFile(tmp_path / "f", "w") as new,
    ):
        for name in old.namelist():
            content = old.read(name)
            new.writestr(
                name, json.dumps(json.loads(content) | change) if "json" in name else content
            )
    with pytest.raises(InputError, match=message):
        blr.load(tmp_path / "f")


def test_a_cut_file_is_refused(tmp_path):
    (tmp_path / "f").write_bytes((HERE / "version_1.jaxblr").read_bytes()[:3000])
    with pytest.raises(InputError, match="not a saved fit"):
        blr.load(tmp_path / "f")


def test_a_failed_save_leaves_the_old_file(frame, tmp_path, monkeypatch):
    def full(*args, **options):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "fit").write_text("old")
    monkeypatch.setattr(np, "save", full)
    with pytest.raises(InputError, match="No space"):
        blr.fit("y ~ x + z", frame).save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
