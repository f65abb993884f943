"""What an H100 would launch, wait for and move. These need the `h100` extra, and no GPU."""

import pytest
from benchmarks import h100

pytest.importorskip("jax_cuda13_plugin")
pytestmark = pytest.mark.optimised


@pytest.mark.parametrize(
    ("of_X", "of_y", "launches", "traffic"),
    [
        ((10**6, 100, 8), (10**6, 100), 40, 1.5),
        ((999_983, 101, 7), (999_983, 101), 40, 1.5),
        ((10**6, 50, 4), (10**6, 50), 40, 1.7),
        ((999_983, 47, 5), (999_983, 47), 40, 1.7),
        ((10**5, 300, 32), (10**5, 300), 60, 4.5),
        ((99_991, 307, 31), (99_991, 307), 60, 4.5),
        ((10**8, 8), (10**8,), 60, 1.5),
        ((99_999_989, 7), (99_999_989,), 60, 1.5),
        ((200, 8), (10**6, 200), 60, 1.5),
        ((203, 7), (999_983, 203), 60, 1.5),
    ],
    ids=str,
)
def test_update(of_X, of_y, launches, traffic):
    found = h100.measure(h100.update, of_X, of_y)
    assert found["launches"] <= launches and found["waits"] <= 2, found
    assert 1 <= found["traffic"] <= traffic and found["scratch"] < 0.5, found


@pytest.mark.parametrize(("n", "p"), [(10**6, 8), (999_983, 7)])
def test_expanding_windows(n, p):
    assert h100.measure(h100.expanding, (n, p), (n,))["launches"] <= 5000


@pytest.mark.parametrize("shape", [(1000, 200, 8), (997, 203, 7)], ids=str)
def test_mcmc(shape):
    found = h100.measure(h100.mcmc, shape, shape[:-1])
    # A wait in a loop over steps would be repeated a thousand times.
    assert found["launches"] <= 2000 and found["most repeated wait"] < 50, found
