import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def frame():
    """Three groups of unequal size, in no order. Tests keep to few shapes, which compile slowly."""
    rng = np.random.default_rng(1)
    n = 90
    table = pd.DataFrame(
        {
            "site": rng.choice(["north", "east", "south"], n, p=[0.45, 0.3, 0.25]),
            "kind": rng.choice(["a", "b"], n),
            "x": rng.normal(5, 2, n).round(3),
            "z": rng.uniform(1, 9, n).round(3),
            "w": rng.uniform(0.5, 2, n).round(2),
        }
    )
    table["y"] = (1 + 2 * table.x - 0.5 * table.z + rng.normal(size=n)).round(4)
    table["v"] = (3 - table.x + rng.normal(size=n)).round(4)
    return table


@pytest.fixture
def smf():
    return pytest.importorskip("statsmodels.formula.api")


@pytest.fixture
def pyplot():
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")


@pytest.fixture
def same():
    def check(found, expected):
        pd.testing.assert_frame_equal(found, expected, rtol=1e-9, atol=1e-11)

    return check
