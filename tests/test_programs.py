"""Few programs are compiled, and only so many are kept."""

import gc

import jax
import jax.extend
import numpy as np
import pytest

import jaxblr as blr
from jaxblr.core import programs
from tests.oracles import assert_close, regression


@pytest.fixture
def compilations():
    seen = []

    def note(event, *_, **__):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)


def test_one_program_serves_many_lengths(compilations, rng):
    prior = blr.reference_prior(3)
    for n in range(64, 32, -1):
        X, y = regression(rng, n, 3)
        assert_close(blr.update(prior, X, y).mean, np.linalg.lstsq(X, y)[0])
        if n == 64:
            compilations.clear()
    assert not compilations


def test_a_table_of_another_length_compiles_nothing(compilations, rng):
    pd = pytest.importorskip("pandas")
    for n in (100, 37, 937):
        compilations.clear()
        frame = pd.DataFrame(rng.normal(size=(n, 2)), columns=["x", "y"])
        found = blr.fit("y ~ x", frame).summary()["mean"]
        assert_close(found, np.polyfit(frame.x, frame.y, 1)[::-1])
        assert n == 100 or not compilations


def test_programs_are_released_past_the_limit(monkeypatch):
    monkeypatch.setattr(programs, "_operations", type(programs._operations)())
    monkeypatch.setattr(programs, "_MOST_OPERATIONS", 500)
    double, backend = programs.compiled()(lambda x: 2 * x), jax.extend.backend.get_backend()
    before = len(backend.live_executables())
    for n in range(1, 60):
        assert np.asarray(double(np.ones(n))).sum() == 2 * n
    gc.collect()
    assert len(backend.live_executables()) <= before + 10
