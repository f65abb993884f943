"""No finite wrong answer, and no refusal of ordinary data."""

import json

import jax
import numpy as np
import pytest
from scipy import linalg

import jaxblr as blr
from tests.oracles import (
    Exact,
    assert_promise,
    dense_posterior,
    precise_posterior,
    regression,
    share_of_promise,
)

pytestmark = pytest.mark.optimised

NIST = "Norris Pontius NoInt1 NoInt2 Filip Longley Wampler1 Wampler2 Wampler3 Wampler4 Wampler5"


def digits(found, certified):
    error = np.max(np.abs(np.asarray(found) - certified) / np.abs(certified))
    return -np.log10(max(error, 1e-16))


@pytest.mark.parametrize("name", NIST.split())
def test_nist_certified_values(name, reference_data, x64):
    certified = json.loads((reference_data / "nist/certified.json").read_text())[name]
    table = np.genfromtxt(reference_data / f"nist/{name}.csv", delimiter=",", names=True)
    y, xs = table["y"], [table[column] for column in table.dtype.names if column != "y"]
    xs = xs if len(xs) > 1 else [xs[0] ** k for k in range(1, certified["degree"] + 1)]
    X = np.column_stack([np.ones(len(y))] * certified["intercept"] + xs)
    found = blr.coefficients(blr.update(blr.reference_prior(X.shape[1]), X, y))

    Q, R = np.linalg.qr(X)
    householder = digits(np.linalg.solve(R, Q.T @ y), certified["beta"])
    assert digits(found.loc, certified["beta"]) >= max(5, min(householder - 1.5, 11))
    if certified["residual_sd"]:
        assert digits(found.scale, certified["beta_sd"]) >= 6
    else:
        assert np.all(found.scale < 1e-8 * np.abs(found.loc))


def awkward_design(rng, n, p, dtype):
    """Any condition number, offset, units and noise, with or without an intercept."""
    reach = -np.log10(np.finfo(dtype).eps) + 1
    log_condition = rng.uniform(0, reach)
    left, right = (np.linalg.qr(rng.normal(size=(size, p)))[0] for size in (n, p))
    spectrum = np.logspace(0, -log_condition, p)
    if rng.random() < 0.5:
        spectrum[:-1] = 1
    X = np.sqrt(n) * left * spectrum @ right.T
    if rng.random() < 0.5:
        X += 10 ** rng.uniform(0, 4) * rng.normal(size=p)
    if rng.random() < 0.7:
        X[:, rng.choice([0, 0, p - 1])] = 1
    beta = rng.normal(size=p) if rng.random() < 0.7 else right[:, -1] * 10**log_condition
    y = X @ beta + 10 ** rng.uniform(-reach, 2) * rng.normal(size=n)
    units = 10 ** rng.uniform(-6, 6, p) if rng.random() < 0.3 else 1
    return (X * units).astype(dtype), y.astype(dtype)


@pytest.mark.parametrize(("n", "p", "ridge"), [(7, 3, 0), (41, 5, 0), (41, 5, 2**-20), (30, 10, 0)])
def test_random_designs_are_right_or_refused(n, p, ridge, dtype, rng):
    X, y = map(np.stack, zip(*(awkward_design(rng, n, p, dtype) for _ in range(80)), strict=True))
    prior = blr.nig(np.zeros(p), 1 / ridge, 1, 0) if ridge else blr.reference_prior(p)
    posterior = blr.update(prior, X, y)
    mean, b, status = map(np.asarray, (posterior.mean, posterior.b, blr.status(posterior)))
    assert np.sum(status == 0) > 20
    assert np.isnan(mean[status != 0]).all() and np.isnan(b[status != 0]).all()
    for k in np.flatnonzero(status == 0):
        assert (
            max(share_of_promise(mean[k], b[k], precise_posterior(X[k], y[k], ridge), X[k], y[k]))
            <= 1
        )


def collinear_design(rng, n, p):
    """Columns of any scale, of which one is a total or a copy of others, or two are dummies."""
    X = rng.lognormal(size=(n, p)) * 10 ** rng.uniform(0, 4)
    last = X[:, -3] + X[:, -2], X[:, -2], 1 - np.arange(n) % 2
    X[:, -1] = last[kind := rng.integers(3)]
    X[:, -2] = 1 - X[:, -1] if kind == 2 else X[:, -2]
    X[:, 0] = 1
    fitted = X @ rng.normal(size=p)
    y = fitted + fitted.std() * 10 ** rng.uniform(-2, 1) * rng.normal(size=n)
    return X.astype(np.float32), y.astype(np.float32)


def ridge_by_qr(X, y, V, dtype):
    """The posterior of NIG(0, V, 1, 0), by LAPACK's QR in this type."""
    p = X.shape[1]
    rows = np.vstack([np.column_stack([X, y]), np.eye(p, p + 1) / np.sqrt(V)]).astype(dtype)
    R = linalg.qr(rows, mode="r")[0]
    root = linalg.solve_triangular(R[:p, :p], np.eye(p, dtype=dtype))
    return Exact(root @ R[:p, p], root @ root.T, len(y) / 2 + 1, R[p, p] ** 2 / 2)


@pytest.mark.parametrize(("n", "p"), [(41, 5), (503, 12)])
def test_a_proper_prior_is_rarely_refused_where_float32_qr_is_right(n, p, rng):
    X, y = map(np.stack, zip(*(collinear_design(rng, n, p) for _ in range(400)), strict=True))
    V = 4.0 ** rng.integers(-2, 10, len(y))
    posterior = blr.update(blr.nig(np.zeros(p), V[:, None], 1, 0, diagonal_V=True), X, y)
    mean, b, refused = np.asarray(posterior.mean), np.asarray(posterior.b), []
    for k in range(len(y)):
        exact, by_qr = (ridge_by_qr(X[k], y[k], V[k], dtype) for dtype in (float, np.float32))
        if np.all(
            np.abs(by_qr.mean - exact.mean) < 0.03 * np.sqrt(exact.b / exact.a * np.diag(exact.V))
        ):
            refused.append(np.isnan(b[k]))
        assert np.isnan(b[k]) or max(share_of_promise(mean[k], b[k], exact, X[k], y[k])) <= 1
    assert 200 < len(refused) < 400 and np.mean(refused) <= 0.1


def test_a_wide_design_is_answered_under_a_weak_prior(rng):
    X, y = 100 * rng.normal(size=(30, 60)).astype("f"), rng.normal(size=30).astype("f")
    posterior = blr.update(blr.nig(np.zeros(60), 1e4, 1, 1), X, y)
    exact = dense_posterior(np.zeros(60), 1e4 * np.eye(60), 1, 1, X, y)
    assert max(share_of_promise(posterior.mean, posterior.b, exact, X, y)) <= 1
    np.testing.assert_allclose(np.diag(posterior.V), np.diag(exact.V), 1e-3)


@pytest.mark.parametrize(
    ("designs", "responses", "jit"), [(1, 1, False), (2, 9, True), (23, 1, True)]
)
def test_two_incomes_and_their_total(designs, responses, jit, rng):
    """Float32 QR alone is up to 0.15 standard deviations off here."""
    incomes = rng.normal(50_000, 20_000, (designs, 1, 701, 2)).round()
    X = np.concatenate([incomes[..., :1] ** 0, incomes, incomes.sum(-1, keepdims=True)], -1)
    y = (X[..., 1] / 20_000 + rng.normal(size=(designs, responses, 701))).astype("f")
    w = rng.choice([0, 0.5, 1.5], 701).astype("f")
    X[..., w == 0, :] = np.nan
    prior = blr.nig(np.zeros(4), 1.0, 1, 0)
    transform = jax.jit if jit else lambda f: f
    mean = transform(lambda X, y: blr.update(prior, X, y, precision=w).mean)(X.astype("f"), y)
    for i, j in np.ndindex(designs, responses):
        root = np.sqrt(w[w > 0].astype(float))
        exact = ridge_by_qr(X[i, 0, w > 0] * root[:, None], y[i, j, w > 0] * root, 1, float)
        spread = np.sqrt(exact.b / exact.a * np.diag(exact.V))
        assert np.all(np.abs(mean[i, j] - exact.mean) < 0.02 * spread)


def ordinary(name, rng, n):
    x, noise = rng.normal(size=(2, n))
    year = rng.integers(1990, 2021, n).astype(float)
    recent, seconds = np.sort(year) // 10 + 1820, 1.7e9 + np.sort(rng.uniform(0, 3e6, n))
    return {
        "year": (year, 0.5 * year - 990 + noise),
        "year, exact fit": (year, 0.5 * year - 990),
        "four sorted years": (recent, 3 * recent + 0.01 * noise),
        "time stamps": (seconds, 1e-6 * (seconds - 1.7e9) + noise),
        "little noise": (x, 100 + x + 0.01 * noise),
        "rare dummy": (1.0 * (np.arange(n) % 50 == 7), 100 + 0.01 * noise),
        "tiny units": (1e-12 * x, x + noise),
        "huge units": (1e12 * x, x + noise),
        "exact fit": (x, 2 - 3 * x),
        "constant response": (x, np.full(n, 0.1)),
    }[name]


@pytest.mark.parametrize("n", [211, 1_000_003])
@pytest.mark.parametrize(
    "name",
    [
        *("year", "year, exact fit", "four sorted years", "time stamps", "little noise"),
        *("rare dummy", "tiny units", "huge units", "exact fit", "constant response"),
    ],
)
def test_ordinary_data_are_answered_in_float32(name, n, rng):
    x, y = ordinary(name, rng, n)
    X, y = np.column_stack([np.ones(n), x]).astype(np.float32), y.astype(np.float32)
    posterior = blr.update(blr.reference_prior(2), X, y)
    assert blr.status(posterior) == 0 and posterior.b >= 0
    assert_promise(posterior, X, y)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [1, 2, 3, 0]], ids=["intercept first", "last"])
def test_millions_of_rows_far_from_zero(order, rng):
    X, y = regression(rng, 4_000_000, 4, dtype=np.float32, centre=10)
    assert_promise(blr.update(blr.reference_prior(4), X[:, order], y), X[:, order], y)


@pytest.mark.parametrize(("n", "p"), [(997, 13), (5003, 40), (2500, 1000)])
def test_close_fits_of_wide_raw_designs(n, p, rng):
    X, y = regression(rng, n, p, dtype=np.float32, centre=50, noise=0.02)
    assert_promise(blr.update(blr.reference_prior(p), X, y), X, y)


@pytest.mark.parametrize("n", [150, 20_011])
def test_shared_design_far_from_zero(n, rng):
    year = rng.integers(1990, 2021, n)
    X = np.column_stack([np.ones(n), year]).astype(np.float32)
    y = (100 + rng.normal(size=(3, 1)) * year + 0.01 * rng.normal(size=(3, n))).astype(np.float32)
    posterior = blr.update(blr.reference_prior(2), X, y)
    for k in range(3):
        assert_promise(posterior[k], X, y[k])


@pytest.mark.parametrize("rows", [1, 20])
def test_a_million_rows_in_small_updates_do_not_drift(rows, rng):
    n = 1_000_000
    X = np.column_stack([np.ones(n), np.linspace(1990, 2020, n), rng.normal(size=n)])
    X, y = X.astype(np.float32), (X @ [-900, 0.5, 2] + 0.05 * rng.normal(size=n)).astype(np.float32)
    posterior, _ = jax.lax.scan(
        lambda belief, chunk: (blr.update(belief, *chunk), None),
        blr.reference_prior(3),
        (X.reshape(-1, rows, 3), y.reshape(-1, rows)),
    )
    assert_promise(posterior, X, y)


@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_values_past_the_range_of_float32_are_refused(scale, rng):
    X, y = regression(rng, 211, 2, dtype=np.float32)
    for data in ((X, y * np.float32(scale)), (X * np.float32([1, scale]), y)):
        posterior = blr.update(blr.reference_prior(2), *data)
        assert blr.status(posterior) != 0 and np.isnan(posterior.mean).all()
