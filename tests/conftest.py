import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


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


@pytest.fixture
def unoptimised(monkeypatch):
    """Halve the time that compilation takes, for tests of logic and not of rounding or size."""
    monkeypatch.setattr("jaxblr.mcmc.run._SHORT", 0)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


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
