import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxblr as blr
from jaxblr.tables import DataWarning, File, InputError, columns, delimited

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
    "rows end in a separator": lambda text: header(text.replace("\n", ",\n"), lambda x: x[:-1]),
    "the header ends in one": lambda text: header(text, lambda line: line + ","),
    "single spaces": lambda text: text.replace(",", " "),
    "aligned": lambda text: "\n".join(
        "".join(f"{x:>9}" for x in row.split(",")) for row in text.split("\n")
    ),
    "R's write.table": lambda text: "".join(
        f'"{k}" ' * bool(k) + row.replace(",", " ") for k, row in enumerate(text.splitlines(True))
    ),
    "a note of two lines": lambda text: header(
        text.replace("\n", ',"1, 2,\nor 3"\n'), lambda x: x.replace('"1, 2,', "note")
    ).replace('\nor 3"', "", 1),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(frame, same, tmp_path, name):
    path = tmp_path / "table.csv"
    path.write_bytes(SAVED[name](frame.to_csv(index=False, lineterminator="\n")).encode())
    same(blr.fit(FORMULA, path, by="site").summary(), blr.fit(FORMULA, frame, by="site").summary())


@pytest.mark.parametrize(
    "ending", ["parquet", "dta", "csv.gz", "csv.xz", "csv.bz2", "zip", "csv.lz4"]
)
def test_other_formats(frame, same, tmp_path, ending):
    path = tmp_path / f"t.{ending}"
    if ending == "csv.lz4":
        with pa.output_stream(path) as stream:
            stream.write(frame.to_csv().encode())
    else:
        {"parquet": frame.to_parquet, "dta": frame.to_stata}.get(ending, frame.to_csv)(path)
    same(blr.fit(FORMULA, path, by="site").summary(), blr.fit(FORMULA, frame, by="site").summary())
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(InputError, match="Cannot read") as error:
        blr.fit(FORMULA, path, by="site")
    assert "encoding" not in str(error.value)


def test_bytes_in_parquet_are_text_or_are_named(frame, same, tmp_path):
    frame.assign(kind=frame.kind.str.encode("utf-8"), blob=b"\xff").to_parquet(
        path := tmp_path / "t.pq"
    )
    same(blr.fit(FORMULA, path, by="site").summary(), blr.fit(FORMULA, frame, by="site").summary())
    with pytest.raises(InputError, match="'blob' holds bytes"):
        blr.fit("y ~ blob", path)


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
        ('note,y,x\n",1,2\n",3,4\na,5,7\n', "Row 2 opens a quote"),
        ('note,y,x\n"6 pipe,1,2\nb,2,5\n12" pipe,3,4\na,5,7\n', "Row 2 opens a quote"),
        ('y,note,x\n1,",2\n3,",4\n5,a,7\n', "Row 2 opens a quote"),
        ('note y x\n"6 1 2\n12"  3 4\na   5 7\n', "opens a quote"),
        ("y,x\n4,2,5\n7,3,1\n9,6,5\n", "Row 2 has 3 fields"),
        ("y    x\n1    2\n3\n", "Row 3 has 1 field"),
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
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 256)
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 512)
    shares = []
    found = blr.fit(formula, File(path, progress=shares.append), by="site")
    expected = blr.fit(formula, frame, by="site")
    same(found.summary(), expected.summary())
    assert found.notes == expected.notes and len(shares) > 3 and shares[-1] == 1
