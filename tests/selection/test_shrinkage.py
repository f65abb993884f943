"""The lasso and the horseshoe against quadrature over the prior scales, NUTS and their priors."""

import functools
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxblr as blr
from jaxblr import Status
from jaxblr.interop import numpyro_models
from jaxblr.selection.shrinkage.scales import FAMILIES as LAWS
from tests.mcmc.oracles import KEY, compilations, least_p_value, nuts, pick

N = 60
FAMILIES = ["horseshoe", pytest.param("lasso", marks=pytest.mark.slow)]
# The density of log λ, where a coefficient in units of σ τ / s is N(0, λ²).
LOCAL = {"horseshoe": lambda x: x / (1 + x**2), "lasso": lambda x: x**2 * np.exp(-(x**2) / 2)}


def case(u, v, y, w=1.0, scale=0.1, a=0.0, b=0.0, first=1.0):
    """An intercept and two columns, in float32 and padded with masked rows of NaN."""

    def padded(x):
        return np.append(x + 0 * u, np.full(N - len(u), np.nan)).astype(np.float32)

    X = np.stack([padded(first), padded(u), padded(v)], 1)
    numbers = map(np.float32, (scale, a, b))
    return X, padded(y), np.nan_to_num(padded(w), nan=1), np.arange(N) < len(u), *numbers


def cases():
    rng = np.random.default_rng(1)
    u, v, noise = rng.normal(size=(3, N))
    y, year = 3 + u + 0.2 * v + noise, rng.integers(1990, 2021, N)
    weights = np.where(np.arange(N) < 5, 0, rng.uniform(5, 50, N))
    good = {
        "plain": case(u, v, y),
        "noise alone": case(u, v, noise),
        "correlated": case(u, u + 0.045 * v, 5 * u + noise),
        "repeated, with a large effect": case(u, -2 * u, 300 * u + noise),
        "scales": case(1e6 * u, 1e-6 * v, y),
        "year": case(year, v, 0.1 * year + noise),
        "little noise": case(u, v, 100 + u + 0.01 * noise),
        "precisions": case(u, v, y, w=weights),
        "two rows": case(u[:2], v[:2], y[:2], a=6.0, b=5.0),
        "exact fit, proper prior": case(u, v, 2 * u, a=2.0, b=1e-3),
        "tight, and overruled": case(u, v, 3 * u + noise, scale=1e-7),
        "tight, and nearly overruled": case(u, v, 0.75 * u + noise, scale=1e-9),
    }
    bad = {
        "nan": (case(u, v, np.where(np.arange(N) == 5, np.nan, y)), Status.NONFINITE_INPUT),
        "negative precision": (case(u, v, y, w=np.sign(u)), Status.BAD_PRECISION),
        "negative scale": (case(u, v, y, scale=-1.0), Status.BAD_PRIOR),
        "no intercept": (case(u, v, y, first=noise), Status.BAD_PRIOR),
        "constant column": (case(u, 0 * v + 3, y), Status.IMPROPER),
        "constant y": (case(u, v, 0 * y + 3), Status.IMPROPER),
        "exact fit": (case(year, v, 2.0 * year), Status.IMPROPER),
        "one row": (case(u[:1], v[:1], y[:1]), Status.IMPROPER),
        "no rows": (case(u[:0], v[:0], y[:0]), Status.IMPROPER),
        "too few digits": (case(u, v, 1e6 * u + noise), Status.IMPRECISE),
    }
    return good, bad


GOOD, BAD = cases()
ALL = GOOD | {name: data for name, (data, _) in BAD.items()}


def run(family, data, key=KEY):
    X, y, w, mask, *numbers = map(jax.numpy.array, zip(*data, strict=True))
    prior = getattr(blr, family)(numbers[0], a=numbers[1], b=numbers[2])
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        return blr.run_mcmc(key, prior, X, y, precision=w, mask=mask, progress=False)


@functools.cache
def runs(family):
    draws = run(family, ALL.values())
    return {name: pick(draws, k) for k, name in enumerate(ALL)}


def probabilities(family, at, X, y, w, mask, scale, a, b):
    """The posterior CDF of each of (β, σ², τ). Given each τ λⱼ on a grid, the rest is conjugate."""
    X, y, w = (np.asarray(x, float)[mask & (w > 0)] for x in (X, y, w))
    spread = np.sqrt(w @ (X[:, 1:] - w @ X[:, 1:] / w.sum()) ** 2 / len(y))
    grid = np.exp(np.arange(np.log(scale) - 10, 14, 0.25))
    rows = np.zeros((len(grid), len(grid), 6, 4))
    upper = np.linalg.qr(np.sqrt(w)[:, None] * np.column_stack([X, y]), mode="r")
    rows[..., : len(upper), :] = upper
    rows[..., 4, 1], rows[..., 5, 2] = spread[0] / grid[:, None], spread[1] / grid
    upper = np.linalg.qr(rows, mode="r")
    inverse, squares = np.linalg.inv(upper[..., :3, :3]), upper[..., 3, 3] ** 2 + 2 * b
    df = len(y) - 1 + 2 * a
    log_mass = np.log(np.abs(np.linalg.det(inverse)) / np.outer(grid, grid))
    log_mass -= df / 2 * np.log(squares)
    likelihood = np.exp(log_mass - log_mass.max())
    local, tau = LOCAL[family](grid / grid[:, None]), LOCAL["horseshoe"](grid / scale)
    weights = (likelihood * (local.T * tau @ local)).ravel()
    keep = weights > 1e-5 * weights.max()
    inverse, target = inverse.reshape(-1, 3, 3)[keep], upper[..., :3, 3].reshape(-1, 3, 1)[keep]
    squares = squares.reshape(-1, 1, 1)[keep]
    widths = np.sqrt(squares / df * np.sum(inverse**2, -1, keepdims=True))
    below = stats.t.cdf(at[:3], df, inverse @ target, widths), stats.chi2.sf(squares / at[3], df)
    tau *= np.sum(local @ likelihood * local, 1)
    return np.vstack(
        [
            np.average(np.concatenate(below, 1), 0, weights[keep]),
            np.interp(np.log(at[4]), np.log(grid), (tau.cumsum() - tau / 2) / tau.sum()),
        ]
    )


def miss(family, draws, data):
    """How far the probability below a quantile of the draws is from its level, at worst."""
    values = np.column_stack([*draws.params, draws.global_scale.ravel()]).astype(float)
    levels = np.array([0.03, 0.25, 0.5, 0.75, 0.97])
    found = probabilities(family, np.quantile(values, levels, 0).T, *data)
    return np.max(np.abs(found - levels) / np.sqrt(levels * (1 - levels)))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", GOOD)
def test_posterior(family, name):
    # Quantiles, since a coefficient that the rows do not determine has no variance.
    draws = runs(family)[name]
    if name != "tight, and nearly overruled" or draws.status != Status.NOT_CONVERGED:
        assert draws.status == 0 and miss(family, draws, GOOD[name]) < 0.12


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", BAD)
def test_what_has_no_answer_is_nan_with_a_status(family, name):
    draws = runs(family)[name]
    assert draws.status == BAD[name][1]
    assert all(np.isnan(x).all() for x in (draws.beta, draws.global_scale, draws.mean))


def test_other_data_and_prior_values_compile_nothing_and_touch_no_neighbour():
    before = runs("horseshoe")
    with compilations() as seen:
        draws = run("horseshoe", [GOOD["plain"]] * len(ALL))
    assert not seen
    np.testing.assert_array_equal(draws.beta[0], before["plain"].beta)
    assert not np.array_equal(draws.beta[0], draws.beta[1])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["horseshoe", "lasso"])
@pytest.mark.thorough
def test_agrees_with_nuts_on_the_reference_model(family):
    X, y, w, mask, scale, *_ = GOOD["precisions"]
    model = functools.partial(getattr(numpyro_models, f"{family}_model"), precision=w, mask=mask)
    found = nuts(model, getattr(blr, family)(scale), X, y, target_accept_prob=0.95)
    theirs = np.column_stack([found[name] for name in ("beta", "sigma2", "global_scale")])
    draws = runs(family)["precisions"]
    ours = np.column_stack([*draws.params, draws.global_scale.ravel()])
    assert stats.ks_2samp(ours, theirs).statistic.max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flat", "options"),
    [("horseshoe", 0, {}), ("lasso", 3, {"unpenalised": 3, "standardise": False})],
)
@pytest.mark.thorough
def test_calibration_with_more_columns_than_rows(family, flat, options, rng):
    sets, n, p, scale = 400, 6, 10, 0.3
    X = rng.normal(size=(sets, n, p)) + rng.normal(size=(sets, n, 1))
    X[..., 0], X[..., 2] = 1, X[..., 1] + rng.normal(size=(sets, n)) / 10
    sigma2, tau = 2 / rng.gamma(3, size=sets), scale * np.abs(rng.standard_cauchy(sets))
    z = rng.laplace(size=(sets, p))
    if family == "horseshoe":
        z = rng.normal(size=(sets, p)) * rng.standard_cauchy((sets, p))
        z[:, 1:] /= X[..., 1:].std(1)
    beta = (sigma2**0.5 * tau)[:, None] * z
    # Under a flat prior, the rank of any value is uniform.
    beta[:, flat] = 5
    y = (X @ beta[..., None])[..., 0] + sigma2[:, None] ** 0.5 * rng.normal(size=(sets, n))

    def quantities(beta, sigma2, tau):
        misfit = np.sum((y[:, None] - beta @ X.mT) ** 2, -1) / sigma2
        return np.stack([*np.moveaxis(beta, -1, 0), sigma2, tau, misfit])

    def p_value(scale):
        prior = getattr(blr, family)(scale, a=3.0, b=2.0, **options)
        draws = blr.run_mcmc(KEY, prior, X, y, 1, 19, thin=12, num_warmup=48, progress=False)
        usable = np.asarray(draws.status) == Status.NOT_CONVERGED
        assert usable.mean() > 0.99
        found = quantities(*(np.asarray(x)[:, 0] for x in (*draws[:2], draws.global_scale)))
        truth = quantities(beta[:, None], sigma2[:, None], tau[:, None])
        return least_p_value(found[:, usable], truth[:, usable])

    assert p_value(scale) > 0.001
    # The test has the power to tell a wrong prior. The cheaper kernel shows that for both.
    assert family == "horseshoe" or p_value(4 * scale) < 1e-6


def test_a_wide_design_makes_nothing_of_size_p_by_p():
    n, p = 30, 5000
    X = np.ones((n, p), np.float32)
    run = jax.jit(functools.partial(blr.run_mcmc, num_chains=1, num_draws=8))
    traced = run.trace(KEY, blr.horseshoe(), X, X[:, 0])
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    for shape in set(re.findall(r"tensor<((?:\d+x)+)", text)):
        assert sum(int(size) > p - 2 for size in shape[:-1].split("x")) <= 1, shape
    assert all("HIGHEST" in line for line in text.splitlines() if "dot_general" in line)


@given(st.floats(-8, 8), st.floats(-8, 8), st.floats(-4, 4))
def test_a_move_of_the_global_scale_is_reversible_with_its_stated_gain(log_theta, log_tau, step):
    with jax.enable_x64(True):
        theta, tau, follow = np.exp(log_theta), np.exp(log_tau), LAWS["horseshoe"].follow
        (moved, gain), (slope, _) = jax.jvp(lambda x: follow(x, x / tau, step), (theta,), (1.0,))
        back = follow(moved, moved / (tau * np.exp(step)), -step)[0]
        new, old = stats.halfcauchy.logpdf([moved, theta], 0, [tau * np.exp(step), tau])
        assert float(back) == pytest.approx(theta, rel=1e-8)
        assert float(gain) == pytest.approx(new - old + np.log(slope), abs=1e-8)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"scale": 0.0}, ValueError, "positive"),
        ({"a": -1.0}, ValueError, "non-negative"),
        ({"b": "1"}, TypeError, "number"),
        ({"unpenalised": [True, False]}, TypeError, "column numbers"),
        ({"unpenalised": 2}, ValueError, "2 columns"),
        ({"unpenalised": [0, -1]}, ValueError, "nothing to shrink"),
    ],
)
def test_bad_arguments_are_named(options, error, words):
    with pytest.raises(error, match=words):
        blr.run_mcmc(KEY, blr.lasso(**options), np.ones((5, 2)), np.ones(5))


def test_a_missing_intercept_and_a_request_for_a_density_are_explained():
    with pytest.raises(ValueError, match="not an intercept"):
        run("horseshoe", [ALL["no intercept"]] * len(ALL))
    with pytest.raises(TypeError, match="Use run_mcmc"):
        blr.logdensity(blr.horseshoe(), np.ones((5, 2)), np.ones(5))
