"""Sizes that are refused before they take memory, and hosts that have no CPU backend."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest

import jaxblr as blr
from jaxblr.core.platforms import running_on
from jaxblr.tables import InputError, blocks

KEY = jax.random.key(0)
X, Y = np.vander(np.arange(8.0), 2, True), np.sin(np.arange(8.0))
TABLE = pd.DataFrame({"x": X[:, 1], "y": Y})


@pytest.mark.parametrize("prior", [blr.independent(), blr.horseshoe()], ids=["flat", "horseshoe"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_draws": 10**9},
        {"num_draws": 10**8},
        {"num_draws": 10**10, "keep_draws": False},
        {"num_chains": 10**9},
        {"num_chains": 10**5, "keep_draws": False},
        {"num_warmup": 10**12},
        {"thin": 10**9},
        {"thin": 10**4, "num_chains": 1000},
    ],
    ids=str,
)
def test_a_run_that_is_too_long(prior, options):
    with pytest.raises(ValueError, match=r"at most|the limit is"):
        blr.run_mcmc(KEY, prior, X, Y, **options)


@pytest.mark.parametrize("name", ["num_draws", "num_chains", "num_kept", "num_best"])
def test_an_average_that_is_too_long(name):
    with pytest.raises(ValueError, match=r"at most|the limit is"):
        blr.average_models(X[:, 1:], Y, method="sample", **{name: 10**8})


@pytest.mark.parametrize("options", [{"draws": 10**9}, {"draws": 10**8}, {"chains": 10**5}])
def test_too_many_draws_for_a_table(options):
    with pytest.raises(InputError, match=r"from 10 to|the limit is"):
        blr.fit("y ~ x", TABLE, prior="horseshoe", **options)


def test_a_design_too_large_to_sample_is_never_made():
    table = pd.DataFrame({"g": np.arange(10**6) % 1000, "y": 0.5})
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="columns to hold in memory"):
            blr.fit("y ~ C(g)", table, prior="horseshoe")
        assert tracemalloc.get_traced_memory()[1] < 2e8
    finally:
        tracemalloc.stop()


def test_without_a_cpu_backend(monkeypatch, capsys):
    devices = jax.local_devices()

    def local_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return devices

    monkeypatch.setattr(jax, "local_devices", local_devices)
    monkeypatch.setattr(jax.debug, "callback", lambda *_: jax.local_devices(backend="cpu"))
    draws = blr.run_mcmc(KEY, blr.independent(), X, Y, 2, 11, progress=True)
    assert np.isfinite(draws.beta).all() and not capsys.readouterr().err
    with running_on("tpu"):
        assert blocks.device() == devices[0]
        slope = blr.fit("y ~ x", TABLE).summary()["mean"][1]
    assert slope == pytest.approx(np.polyfit(X[:, 1], Y, 1)[0])
