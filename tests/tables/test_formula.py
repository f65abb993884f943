import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxblr.tables import InputError
from jaxblr.tables.fitting import all_rows, prepare
from jaxblr.tables.formula import parse_formula
from jaxblr.tables.groups import Groups
from jaxblr.tables.problems import Notes


def matrix(formula, data):
    design, source = prepare(formula, data, [], None, Notes())
    return pd.DataFrame(
        all_rows(source, design, Groups([]), Notes(), False).X, columns=design.terms
    )


@pytest.mark.parametrize(
    "code",
    [
        "open('{0}', 'w')",
        "open('{0}', 'w').close()",
        "I(open('{0}', 'w'))",
        "{{open('{0}', 'w')}}",
        "np.save('{0}', x)",
        "x.to_csv('{0}')",
        "scale(x, center=open('{0}', 'w'))",
        "C(x, Treatment(open('{0}', 'w')))",
        "I([open('{0}', 'w') for _ in x])",
        "I((lambda: open('{0}', 'w'))())",
    ],
)
@pytest.mark.parametrize("shape", ["y ~ {}", "{} ~ x"])
def test_code_is_refused_and_never_run(frame, tmp_path, code, shape):
    with pytest.raises(InputError, match="not allowed"):
        matrix(shape.format(code.format(tmp_path / "made")), frame)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x + z", "needs a response"),
        ("y ~ x +", "Cannot read"),
        ("y ~ log(x", "Cannot read"),
        ("y ~ 0", "no terms"),
        ("y ~ x^2", r"I\(x\*\*2\)"),
        ("y ~ I(x^2)", "power with"),
        ("y - v ~ x", "inside I"),
        ("y ~ 2:x", "inside I"),
        ("y ~ x + (1 | site)", "pooled"),
        ("y ~ lgo(x)", "Did you mean 'log'"),
        ("y ~ log(kind)", "'kind', row 0"),
        ("y ~ log(poly(x, 2))", "cannot stand inside"),
        ("y ~ C(site, Treatment('west'))", "names no level"),
        ("y ~ poly(x, 1000000000)", "limit is 100"),
        ("y ~ bs(x, df=1000000000)", "limit is 100"),
        ("y ~ " + "*".join(f"x{n}" for n in range(40)), "limit is 20,000"),
        ("y ~ (x + z + w)**999999999", "limit is 20,000"),
        ("y ~ I(" + "x + " * 300 + "x)", "limit is 200"),
        ("y ~ " + "x + " * 20_000 + "x", "limit is 50,000"),
        ("y ~ C(x):C(z):C(v)", "limit is 2,000"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_and_excess_are_named(frame, formula, message):
    with pytest.raises(InputError, match=message):
        matrix(formula, frame)


def test_a_factor_with_too_many_levels_is_refused():
    data = {"y": np.zeros(3000), "name": [f"n{n}" for n in range(3000)]}
    with pytest.raises(InputError, match="levels in column 'name'"):
        matrix("y ~ name", data)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"xyz~+-*:/()^{}[]`'.,|012 ", "log(", "C(", "%in%"]), max_size=9))
def test_any_text_is_a_formula_or_an_input_error(pieces):
    try:
        formula = parse_formula("y ~ " + "".join(pieces))
    except InputError as error:
        assert str(error)
    else:
        assert [part.label for part in formula.responses] == ["y"]


def test_awkward_names_and_arithmetic():
    x = np.array([1.0, 2.0, 4.0])
    data = {"y": x, "a b": x, "a b c": 2 * x, "Sepal.Length": 3 * x, "log": 4 * x, "1": x}
    formula = "y ~ 0 + {`a b` + `a b c`} + sqrt(Sepal.Length) + log(log) + I(`a b` > 1) + `1`"
    expected = np.column_stack([3 * x, np.sqrt(3 * x), np.log(4 * x), [0, 1, 1], x])
    np.testing.assert_allclose(matrix(formula, data), expected)


def test_a_column_named_1_is_not_the_intercept():
    assert list(matrix("y ~ `1`", {"y": [1, 2], "1": [3, 5]})) == ["Intercept", "1"]


def test_constants_and_levels_come_from_complete_rows():
    data = {"y": [1, 2, 3, None], "x": [1.0, 2.0, 3.0, 100.0], "k": ["b", "c", "b", "a"]}
    found = matrix("y ~ scale(x) + k", data)
    assert list(found) == ["Intercept", "scale(x)", "k[T.c]"]
    np.testing.assert_allclose(found["scale(x)"][:3], [-1, 0, 1])


def test_levels_keep_a_declared_or_numeric_order():
    k = pd.Categorical(["low", "high", "low"], ["low", "unused", "high"])
    found = matrix("y ~ k + C(n)", {"y": [1, 2, 3], "k": k, "n": [10.0, 9.0, 10.0]})
    assert list(found) == ["Intercept", "k[T.high]", "C(n)[T.10]"]
