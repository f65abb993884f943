import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxblr as blr
from jaxblr.tables import DataWarning, File, InputError, columns, files

pytestmark = pytest.mark.filterwarnings("ignore::jaxblr.tables.DataWarning")
FORMULA = "y ~ x + kind"


def header(text, change):
    first, rest = text.split("\n", 1)
    return f"{change(first)}\n{rest}"


SAVED = {
    "bars": lambda text: text.replace(",", "|"),
    "tabs": lambda text: text.replace(",", "\t"),
    "mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "empty rows": lambda text: text.replace("\n", "\n\n  \n,,,,,,\n", 3) + "\n\n",
    "title": lambda text: "Growth, by site\n\n" + text,
    "separator line": lambda text: "sep=,\n" + text,
    "names": lambda text: header(text, lambda line: line.upper().replace(",", " , ")),
    "spaces": lambda text: text.replace(",", ", "),
    "trailing column": lambda text: text.replace("\n", ",\n"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(frame, same, tmp_path, name):
    path = tmp_path / "table.csv"
    path.write_bytes(SAVED[name](frame.to_csv(index=False, lineterminator="\n")).encode())
    same(blr.fit(FORMULA, path, by="site").summary(), blr.fit(FORMULA, frame, by="site").summary())


def test_other_formats(frame, same, tmp_path):
    expected = blr.fit(FORMULA, frame, by="site").summary()
    frame.to_parquet(tmp_path / "t.parquet")
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(frame.to_csv().encode()))
    for name in ("t.parquet", "t.csv.gz"):
        same(blr.fit(FORMULA, tmp_path / name, by="site").summary(), expected)


@pytest.mark.parametrize(
    ("saved", "message", "mend"),
    [
        ({"sep": ";", "decimal": ","}, "'y', row 2: .* --decimal", {"decimal": ","}),
        ({"sep": ";"}, "decimal point or a thousands mark", {"decimal": "."}),
        ({"encoding": "cp1252"}, "--encoding", {"encoding": "cp1252"}),
        ({"encoding": "utf-16"}, "--encoding", {"encoding": "utf-16"}),
        ({"na_rep": "?"}, r"'x', row 6: '\?' .* --missing", {"missing": ["?"]}),
    ],
)
def test_a_message_names_the_flag_that_mends_it(frame, same, tmp_path, saved, message, mend):
    frame = frame.assign(site=frame.site + "é", x=frame.x.round(1) + 10.001)
    frame["x"] = frame.x.round(3).mask(frame.index == 4)
    frame.to_csv(path := tmp_path / "t.csv", index=False, **saved)
    with pytest.raises(InputError, match=message):
        blr.fit(FORMULA, path, by="site")
    found = blr.fit(FORMULA, File(path, **mend), by="site")
    same(found.summary(), blr.fit(FORMULA, frame, by="site").summary())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("y,x\n", "no rows"),
        ("y,x", "no rows"),
        ("1,2\n3,4\n", "names the column 'y'"),
        ("y,x\n1,2\n\n \n3,oops\n4,5\n", "'x', row 5: 'oops'"),
        ('y,x\n1,"1,234"\n2,"2,345"\n', "'1,234' .* --thousands"),
        ("y,x\n1,$5\n2,$6\n", r"'\$5' is not a number"),
        ("y,x\n1,01/02/2024\n2,03/02/2024\n", "--date-format"),
        ("y,x\n1,2024-01-02\n1,2024-01-03\n2,2024-13-01\n", "row 4: '2024-13-01' is not a date"),
        ("y,x\n1,007\n2,010\n", r"C\(x\)"),
        ("y,x\n1,2\n3,4,5\n", "Row 3 has 3 fields"),
        ('y,x,note\n1,2,"open\n3,4,a\n5,6,b\n', "Row 2 opens a quote"),
        ("name,y,x\na,1,2\nb,3,4\nTotal,4,6\n", "Row 4, 'Total', holds totals"),
        ("y,x,x\n1,2,3\n", "Several columns"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, text, message):
    (path := tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        blr.fit("y ~ x", path)


@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([",.", ".,", ", ", ".'"])
)
def test_numbers_survive_any_marks(cents, marks):
    spelled = [f"{c / 100:,.2f}".translate(str.maketrans(".,", marks)) for c in cents]
    found = columns.numbers(pd.Series(spelled), "number", columns.Style(*marks))
    np.testing.assert_array_equal(found, np.array(cents) / 100)


def test_a_mark_in_the_wrong_place_is_not_dropped():
    for style in (columns.Style(",", "."), columns.Style(",")):
        with pytest.raises(InputError, match=r"'1\.5' is not a number"):
            columns.numbers(pd.Series(["1.5"]), "number", style)


def test_group_labels_are_verbatim_and_missing_values_counted(frame, tmp_path):
    frame["site"] = frame.site.map({"north": "NA", "east": "007", "south": "7"})
    frame.loc[0, "kind"] = "NA"
    frame.to_csv(path := tmp_path / "t.csv")
    with pytest.warns(DataWarning, match="1 in 'kind'"):
        noise = blr.fit(FORMULA, path, by="site").noise()
    assert list(noise.site) == ["007", "7", "NA"] and noise.rows.sum() == 89


@pytest.mark.parametrize("ending", ["csv", "parquet"])
@pytest.mark.parametrize("formula", [FORMULA, "y ~ poly(x, 2)"])
def test_streaming_equals_reading_at_once(frame, same, tmp_path, monkeypatch, ending, formula):
    frame = frame.sort_values(["kind", "site"], ascending=False, ignore_index=True)
    frame.loc[:20, "x"] = np.nan
    getattr(frame, f"to_{ending}")(path := tmp_path / f"t.{ending}")
    monkeypatch.setattr(files, "_BLOCK_BYTES", 256)
    monkeypatch.setattr(files, "_CHUNK_BYTES", 512)
    shares = []
    found = blr.fit(formula, File(path, progress=shares.append), by="site")
    expected = blr.fit(formula, frame, by="site")
    same(found.summary(), expected.summary())
    assert found.notes == expected.notes and len(shares) > 3 and shares[-1] == 1
