"""The options of `run_mcmc`, its behaviour under JAX's transformations, and the posterior mode."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats

import jaxblr as blr
from jaxblr import Status
from tests.mcmc.oracles import KEY, assert_moments, closed_form, simulate

LAPLACE = blr.independent(dist.Laplace(), dist.HalfNormal(5.0))


def test_conjugate_prior_under_jit_and_vmap_with_an_improper_member(rng, strict):
    (X, y), w = simulate(rng, 30, 2, (3,)), rng.uniform(0.5, 2, 30)
    X[2, :, 1] = X[2, :, 0]
    prior = blr.reference_prior(2)
    run = jax.jit(jax.vmap(lambda key, X, y: blr.run_mcmc(key, prior, X, y, precision=w)))
    draws = jax.device_get(run(jax.random.split(KEY, 3), X, y))
    assert draws.status.tolist() == [0, 0, Status.IMPROPER]
    assert draws.beta.shape == (3, 4, 1000, 2) and draws.sigma2.shape == (3, 4, 1000)
    for k in range(2):
        values = np.column_stack([part[k] for part in draws.params])
        assert_moments(values, *closed_form(None, 0, 0, X[k], y[k], w))
        np.testing.assert_allclose(draws.mean[k], values.mean(0, float), rtol=1e-4)
        np.testing.assert_allclose(draws.std[k], values.std(0, float), rtol=1e-3)


@pytest.mark.slow
def test_known_sigma_in_float64_and_going_on_from_the_final_state(rng, x64):
    X, y = simulate(rng, 30, 2, dtype=np.float64)
    prior = blr.independent(dist.Normal(1.0, 0.3), sigma=2.0)
    first = blr.run_mcmc(KEY, prior, X, y, num_draws=50, method="random_walk")
    assert first.status == Status.NOT_CONVERGED and np.isfinite(first.beta).all()
    more = blr.run_mcmc(
        jax.random.key(1), prior, X, y, num_draws=3000, method="random_walk", state=first.state
    )
    jax.tree.map(np.testing.assert_array_equal, first.state.tuning, more.state.tuning)
    assert more.status == 0 and more.beta.dtype == np.float64 and (more.sigma2 == 4).all()
    V = np.linalg.inv(X.T @ X / 4 + np.eye(2) / 0.09)
    assert_moments(np.asarray(more.params.beta), V @ (X.T @ y / 4 + 1 / 0.09), np.diag(V) ** 0.5)


def test_summaries_alone_with_progress(rng, capsys):
    (X, y), prior = simulate(rng, 30, 2), blr.nig(np.zeros(2), 1.0, 3.0, 2.0)
    draws = blr.run_mcmc(KEY, prior, X, y, 2, 50_001, thin=2, keep_draws=False, progress=True)
    mean, std = closed_form(1.0, 3.0, 2.0, X, y)
    assert draws.status == 0 and draws.beta is None
    assert (np.abs(draws.mean - mean) < 4 * draws.mcse).all()
    np.testing.assert_allclose(draws.mcse, std / 100_000**0.5, rtol=0.15)
    np.testing.assert_allclose(draws.std, std, rtol=0.02)
    shown = [int(percent) for percent in re.findall(r"(\d+)%", capsys.readouterr().err)]
    assert len(shown) > 5 and shown == sorted(shown) and shown[-1] == 100


def lowered(prior, **options):
    X, y = simulate(np.random.default_rng(0), 30, 2)
    run = jax.jit(functools.partial(blr.run_mcmc, **options))
    return run.trace(KEY, prior, X, y).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
def test_no_array_grows_with_the_draws_when_only_summaries_are_kept():
    text = lowered(LAPLACE, num_draws=10**8, keep_draws=False)
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
    assert max(np.prod([int(k) for k in shape[:-1].split("x")]) for shape in shapes) < 10**6


@pytest.mark.slow
@pytest.mark.parametrize("mixed", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_float32_program_has_no_float64_and_pins_its_products(x64, mixed):
    errors, first = blr.student_t_errors(dist.Gamma(2.0, 0.1)), dist.HalfNormal()
    if mixed:
        shifted = dist.TransformedDistribution(first, dist.transforms.AffineTransform(1.0, 2.0))
        halves = dist.Categorical(np.full(2, 0.5, np.float32))
        first = dist.MixtureGeneral(halves, [first, shifted], support=dist.constraints.positive)
    prior = blr.independent([first, lambda b: -b * b], first if mixed else None, errors)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        text = lowered(prior)
    lines = text.splitlines()
    assert all("HIGHEST" in line for line in lines if "dot_general" in line)
    # Under x64 a Python number is a float64 scalar until it is converted.
    assert not [
        line
        for line in lines
        if re.search(r"\dxf64", line) and "convert" not in line and "stablehlo." in line
    ]


def test_independence_proposal_in_metropolis_step(rng):
    (X, y), prior = simulate(rng, 30, 2), blr.nig(np.zeros(2), 0.1, 3.0, 2.0)
    density = blr.logdensity(prior, X, y)
    proposal = blr.independence_proposal(density)

    def move(state, key):
        state, info = blr.metropolis_step(key, state, density, proposal)
        return state, (state.position, info.acceptance_rate)

    start = blr.metropolis_init(density.initial_position, density)
    positions, rates = jax.lax.scan(move, start, jax.random.split(KEY, 5000))[1]
    assert rates.mean() > 0.9
    assert_moments(np.column_stack(density.constrain(positions)), *closed_form(0.1, 3.0, 2.0, X, y))


@pytest.mark.slow
def test_mode_agrees_with_scipy_and_flags_a_bad_member(rng):
    X, y = simulate(rng, 30, 3, (3,))
    y[1] = y[1] / 20
    y[2, 0] = np.nan
    mode = blr.posterior_mode(blr.independent(dist.Laplace(0.0, 0.1), dist.HalfNormal(5.0)), X, y)
    assert mode.status.tolist() == [0, 0, Status.NONFINITE_INPUT] and np.isnan(mode.beta[2]).all()
    for k in range(2):

        def loss(x, k=k):
            rows = stats.norm.logpdf(y[k], X[k] @ x[:3], np.exp(x[3])).sum()
            return 10 * np.abs(x[:3]).sum() + np.exp(2 * x[3]) / 50 + x[3] - rows

        best = optimize.minimize(loss, np.full(4, 0.1), method="Powell", tol=1e-10)
        found = np.append(mode.beta[k], np.log(mode.sigma2[k]) / 2)
        assert loss(found) < best.fun + 0.002


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"method": "nuts"}, ValueError, "method"),
        ({"num_draws": 2}, ValueError, "num_draws"),
        ({"num_chains": 2.5}, TypeError, "num_chains"),
        ({"thin": 0}, ValueError, "thin"),
        ({"return_row_precision": True}, ValueError, "row_precision"),
        ({"state": 3}, TypeError, "state"),
        ({"mask": np.ones(4, bool)}, ValueError, "mask"),
    ],
)
def test_bad_options_are_named(options, error, words):
    with pytest.raises(error, match=words):
        blr.run_mcmc(KEY, LAPLACE, jnp.ones((5, 1)), jnp.ones(5), **options)
