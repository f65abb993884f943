import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings

from jaxblr.core.platforms import running_on

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# Tracing makes a great many objects, and collecting among them often is slow.
gc.set_threshold(200_000, 20, 20)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Both precisions, each under the x64 setting that its users have."""
    with jax.enable_x64(request.param == np.float64):
        yield request.param


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(autouse=True)
def little_optimisation(request, monkeypatch):
    """Halve the time that compilation takes, unless a test is about rounding or size."""
    quick = request.node.get_closest_marker("optimised") is None
    if quick:
        monkeypatch.setattr("jaxblr.mcmc.run._SHORT", 0)
        monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture
def as_on_a_gpu():
    """Run the programs that are made for a GPU, on whatever device there is."""
    with running_on("gpu"):
        yield


def _make_four_devices():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="module")
def on_four_devices():
    """Run `function(*args)` in a process that has four virtual devices, in 64-bit mode."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _make_four_devices) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("JAXBLR_REFERENCE_DATA")
    if not folder:
        pytest.skip("set JAXBLR_REFERENCE_DATA to the folder of published data sets")
    assert Path(folder).is_dir(), f"JAXBLR_REFERENCE_DATA is {folder}, which is not a folder"
    return Path(folder)
