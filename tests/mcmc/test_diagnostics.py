import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import jaxblr as blr
from tests.mcmc.oracles import approx


def autoregressive(rng, rho, shape=(4, 1001)):
    return signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], rng.normal(size=shape))


def chains(rng):
    ar = [autoregressive(rng, rho) for rho in (0, 0.5, 0.9, -0.4)]
    apart, wider = np.arange(4)[:, None] / 4, 1 + np.arange(4)[:, None]
    sticky = np.repeat(ar[0], 3, 1)[:, :1001]
    return np.stack([*ar, ar[0] + apart, ar[1] * wider, ar[0] / ar[1], np.exp(2 * ar[1]), sticky])


@pytest.mark.parametrize(("exact", "tolerance"), [(True, 1e-3), (False, 0.05)])
def test_agrees_with_arviz(exact, tolerance, rng, dtype, strict):
    arviz = pytest.importorskip("arviz")
    x = chains(rng)[..., :1000].astype(dtype)
    found = blr.diagnose(x, exact_ranks=exact)
    assert found.rhat.dtype == dtype
    for k, one in enumerate(x.astype(float)):
        tail = min(arviz.ess(one, method="quantile", prob=q) for q in (0.05, 0.95))
        assert found.rhat[k] == approx(arviz.rhat(one), abs=tolerance / 25)
        assert found.ess_bulk[k] == approx(arviz.ess(one, method="bulk"), rel=tolerance)
        assert found.ess_tail[k] == approx(tail, rel=2 * tolerance)
        assert found.mcse[k] == approx(arviz.mcse(one, method="mean"), rel=2e-3)


@pytest.mark.parametrize("exact", [True, False])
def test_effective_size_of_an_autoregression(exact, rng):
    found = blr.diagnose(autoregressive(rng, 0.6, (4, 20_000)), exact_ranks=exact)
    assert found.ess_bulk == approx(80_000 * 0.4 / 1.6, rel=0.08)
    assert found.mcse == approx(20_000**-0.5, rel=0.05)
    assert found.converged


@pytest.mark.parametrize("exact", [True, False])
def test_chains_that_stand_still_or_apart_are_flagged(exact, rng):
    x = np.tile(autoregressive(rng, 0), (5, 1, 1))
    x[0], x[1], x[2, 0], x[3, 1, 7] = 2.5, np.arange(4)[:, None], 0.0, np.nan
    x[4, :2] += 1e6
    found = blr.diagnose(x, exact_ranks=exact)
    assert not found.converged.any()
    assert (found.ess_bulk < 20).all() and (found.rhat > 1.5).all()


@given(st.integers(0, 2**31), st.floats(-100, 100), st.floats(-6, 6))
def test_units_do_not_matter(seed, shift, log_scale):
    x = autoregressive(np.random.default_rng(seed), 0.5)
    found = blr.diagnose(np.stack([x, (x + shift) * 10**log_scale]), exact_ranks=False)
    assert found.ess_bulk[1] == approx(found.ess_bulk[0], rel=0.01)
    assert found.mcse[1] == approx(found.mcse[0] * 10**log_scale, rel=0.01)


def test_too_few_draws_are_refused():
    with pytest.raises(ValueError, match="chains, draws"):
        blr.diagnose(np.zeros(100))
