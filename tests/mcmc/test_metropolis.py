from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxblr as blr
from tests.mcmc.oracles import KEY


def normal(x):
    return -jnp.sum(x**2) / 2


def walk(key, start, density, proposal, steps):
    def move(state, key):
        state, info = blr.metropolis_step(key, state, density, proposal)
        return state, (state.position, info)

    return jax.lax.scan(move, blr.metropolis_init(start, density), jax.random.split(key, steps))[1]


def test_acceptance_rate_on_a_normal_is_the_known_one(dtype, strict):
    positions, info = walk(KEY, jnp.zeros((), dtype), normal, 2.0, 40_000)
    assert positions.dtype == info.acceptance_rate.dtype == dtype
    # A step of s on a unit normal is accepted at the rate (2/π) atan(2/s).
    assert np.mean(info.acceptance_rate) == pytest.approx(0.5, abs=0.01)
    assert np.mean(np.asarray(info.is_accepted)) == pytest.approx(0.5, abs=0.01)
    assert stats.kstest(positions[::20], "norm").pvalue > 0.001


@pytest.mark.parametrize("scale", [0.5, [0.5, 2.0], [[0.5, 0.0], [1.0, 2.0]]])
def test_a_scale_gives_its_covariance(scale):
    positions, _ = walk(KEY, jnp.zeros(2), lambda x: 0.0, scale, 20_000)
    factor = np.array(scale) if np.ndim(scale) == 2 else np.eye(2) * scale
    np.testing.assert_allclose(np.cov(np.diff(positions, axis=0).T), factor @ factor.T, 0.05, 0.02)


class Multiplicative(NamedTuple):
    scale: float

    def sample(self, key, position):
        return position * jnp.exp(self.scale * jax.random.normal(key))

    def log_prob(self, proposed, position):
        return -jnp.log(proposed) - jnp.log(proposed / position) ** 2 / (2 * self.scale**2)


def test_hastings_term_corrects_an_asymmetric_proposal():
    positions, _ = walk(KEY, 1.0, lambda x: 2 * jnp.log(x) - x, Multiplicative(1.2), 30_000)
    assert stats.kstest(positions[::15], stats.gamma(3).cdf).pvalue > 0.001


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_density_that_is_not_finite_is_rejected(bad):
    def density(x):
        return jnp.where(x < 0, bad, -x)

    positions, info = walk(KEY, 1.0, density, 2.0, 20_000)
    assert positions.min() >= 0 and np.isfinite(info.acceptance_rate).all()
    assert positions.mean() == pytest.approx(1, abs=0.08)


def test_a_chain_leaves_a_start_outside_the_support():
    positions, _ = walk(KEY, -0.5, lambda x: jnp.log(x) - x, 1.0, 100)
    assert positions[-1] > 0


def test_a_position_may_be_a_pytree_and_keeps_its_types():
    start = {"a": jnp.zeros(2), "b": 1}
    traces = []

    def density(x):
        traces.append(None)
        return normal(x["a"]) + normal(x["b"] - 3)

    positions, _ = walk(KEY, start, density, 1.3, 10_000)
    assert len(traces) == 2
    assert positions["a"].shape == (10_000, 2)
    assert positions["b"].mean() == pytest.approx(3, abs=0.15)


def test_wrong_shapes_are_named():
    state = blr.metropolis_init([0.0, 0.0], normal)
    with pytest.raises(ValueError, match=r"\(3,\)"):
        blr.metropolis_step(KEY, state, normal, jnp.ones(3))
    with pytest.raises(ValueError, match="scalar"):
        blr.metropolis_init(jnp.zeros(2), lambda x: x)


def test_adaptation_finds_scale_and_correlation_despite_nan():
    covariance = np.array([[1e-6, 0.999e-1], [0.999e-1, 1e4]])
    whiten = np.linalg.inv(np.linalg.cholesky(covariance))

    def density(x):
        z = whiten @ x
        return jnp.where(z[0] > 3, jnp.nan, normal(z))

    state, factor = jax.jit(blr.adapt_random_walk, static_argnums=2)(KEY, jnp.zeros(2), density)
    assert factor[0, 1] == 0
    scales = np.linalg.svd(whiten @ factor, compute_uv=False)
    assert scales.min() > 1.2 and scales.max() < 3.2
    assert 0.15 < walk(KEY, state.position, density, factor, 4000)[1].acceptance_rate.mean() < 0.4
