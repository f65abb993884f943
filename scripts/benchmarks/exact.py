"""Exact inference. Both sides return the posterior mean and the residual sum of squares."""

import itertools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks.harness import Timing, installed, peak_memory, race, report, run_r
from jax.scipy.linalg import cho_solve, solve_triangular

import jaxblr as blr

KINDS = ("standardised", "raw")


def simulate(n, p, kind, designs=(), responses=None, dtype=np.float32):
    """Standardised columns with R² = 0.5, or an intercept and means of 50 with R² = 0.995."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((*designs, n, p), dtype)
    beta = rng.standard_normal(p, dtype)
    noise = np.linalg.norm(beta)
    if kind == "raw":
        X += 50
        X[..., 0] = 1
        noise = np.linalg.norm(beta[1:]) * dtype(0.07)
    shape = designs if responses is None else (responses,)
    return X, X @ beta + noise * rng.standard_normal((*shape, n), dtype)


def fit(prior, X, y, **options):
    posterior = blr.update(prior, X, y, **options)
    return posterior.mean, 2 * posterior.b


def by_qr(_, X, y):
    R = jnp.linalg.qr(jnp.column_stack([X, y]), mode="r")
    return solve_triangular(R[:-1, :-1], R[:-1, -1]), R[-1, -1] ** 2


def by_normal_equations(_, X, y):
    with jax.default_matmul_precision("highest"):
        cross = X.T @ y
        mean = cho_solve((jnp.linalg.cholesky(X.T @ X), True), cross)
        return mean, y @ y - cross @ mean


def many(small):
    """Many data sets in float32, 80 MB in all."""
    sizes = [
        (21, 2),
        (53, 4),
        (997, 3),
        (101, 8),
        (43, 17),
        (203, 16),
        (997, 15),
        (311, 33),
        (131, 64),
        (997, 63),
    ]
    for n, p in sizes[:1] if small else sizes:
        count = (2_000 if small else 20_000_000) // (n * (p + 1))
        functions = {"jaxblr": jax.jit(fit)} | {
            name: jax.jit(jax.vmap(peer, (None, 0, 0)))
            for name, peer in (("QR", by_qr), ("normal equations", by_normal_equations))
        }
        for kind in KINDS:
            args = blr.reference_prior(p), *map(jnp.asarray, simulate(n, p, kind, (count,)))
            timings, memory = (
                race(functions, *args, budget=0.4),
                peak_memory(jax.jit(blr.update), *args),
            )
            report(f"{count} of {n} x {p}, {kind}", timings, 0.02, ["normal equations"], memory)


def tall(small):
    """One tall data set in float32."""
    for n, p in [(5_003, 3)] if small else [(10_000_019, 16), (1_000_003, 128)]:
        functions = {
            "jaxblr": jax.jit(fit),
            "QR": jax.jit(by_qr),
            "numpy.linalg.lstsq": lambda _, X, y: np.linalg.lstsq(X, y, rcond=1e-12)[:2],
        }
        for kind in KINDS:
            args = blr.reference_prior(p), *map(jnp.asarray, simulate(n, p, kind))
            timings, memory = race(functions, *args), peak_memory(jax.jit(blr.update), *args)
            report(f"{n} x {p}, {kind}", timings, inexact=["QR"], note=memory)


def shared(small):
    """One design and many responses in float32."""

    def by_numpy(_, X, y):
        Q, R = np.linalg.qr(X)
        projected = np.asarray(y) @ Q
        return projected @ np.linalg.inv(R).T, np.sum((np.asarray(y) - projected @ Q.T) ** 2, -1)

    count, functions = 50 if small else 200_003, {"jaxblr": jax.jit(fit), "NumPy QR": by_numpy}
    for kind in KINDS:
        args = blr.reference_prior(8), *map(jnp.asarray, simulate(203, 8, kind, responses=count))
        report(
            f"{count} on 203 x 8, {kind}",
            race(functions, *args),
            note=peak_memory(jax.jit(blr.update), *args),
        )


LIMMA = """
setwd("{folder}")
read <- function(name, columns) matrix(scan(name, quiet=TRUE), ncol=columns, byrow=TRUE)
X <- read("X", {p}); y <- read("y", {n}); w <- read("w", {n})
seconds <- min(replicate(3, system.time(fit <<- lmFit(y, X, weights=w))[["elapsed"]]))
cat(seconds, t(cbind(fit$coefficients, fit$stdev.unscaled * fit$sigma)))
"""


def weighted(small):
    """One design, and responses with their own precisions or masks: means and standard errors."""
    count, n, p, rng = 50 if small else 20_011, 101, 10, np.random.default_rng(1)
    options = {
        "precision": rng.uniform(0.2, 3, (count, n)).astype("f"),
        "mask": rng.random((count, n)) < 0.9,
    }
    for (name, w), kind in ((option, kind) for option in options.items() for kind in KINDS):

        @jax.jit
        def ours(prior, X, y, w, name=name):
            found = blr.coefficients(blr.update(prior, X, y, **{name: w}))
            return found.loc, found.scale

        X, y = simulate(n, p, kind, responses=count)
        args = blr.reference_prior(p), *map(jnp.asarray, (X, y, w))
        timings = race({"jaxblr": ours}, *args)
        with tempfile.TemporaryDirectory() as folder:
            for file, array in (("X", X), ("y", y), ("w", w)):
                np.savetxt(Path(folder, file), array, "%.9g")
            printed = run_r(
                "limma", LIMMA.format(folder=folder, n=n, p=p).strip().replace("\n", "; ")
            )
        if printed:
            seconds, *values = map(float, printed.split())
            timings["limma"] = Timing(
                seconds, seconds, np.hsplit(np.reshape(values, (count, -1)), 2)
            )
        report(f"{count} on {n} x {p}, {name}, {kind}", timings, note=peak_memory(ours, *args))


def double(small):
    """Many data sets in float64 under a proper prior."""
    if not installed("conjugate"):
        return
    from conjugate.distributions import NormalInverseGamma
    from conjugate.models import linear_regression

    def by_loop(_, X, y):
        X, y = np.asarray(X), np.asarray(y)
        prior = NormalInverseGamma(mu=np.zeros(8), delta_inverse=100 * np.eye(8), alpha=2, beta=1)
        found = [linear_regression(X=a, y=b, prior=prior) for a, b in zip(X, y, strict=True)]
        return np.array([one.mu for one in found]), np.array([2 * one.beta for one in found])

    count, places = 20 if small else 10_007, {"JAX arrays": jnp.asarray, "NumPy arrays": np.asarray}
    with jax.enable_x64(True):
        for kind, (place, convert) in itertools.product(KINDS, places.items()):
            data = simulate(101, 8, kind, (count,), dtype=np.float64)
            args = blr.nig(np.zeros(8), 100, 2, 1), *map(convert, data)
            timings = race({"jaxblr": fit, "conjugate-models": by_loop}, *args)
            report(f"{count} of 101 x 8, {kind}, {place}", timings, 1e-5)


def single(small):
    """One small data set from NumPy arrays, with no jit: means and standard errors."""
    if not installed("statsmodels"):
        return
    from statsmodels.api import OLS

    def ours(X, y):
        found = blr.coefficients(blr.update(prior, X, y))
        return found.loc, found.scale

    def by_statsmodels(X, y):
        found = OLS(y, X).fit()
        return found.params, found.bse

    prior = blr.reference_prior(8)
    for kind in KINDS:
        report(
            f"101 x 8, {kind}",
            race({"jaxblr": ours, "statsmodels": by_statsmodels}, *simulate(101, 8, kind)),
        )


def draws(small):
    """Exact draws at p = 8 in float32."""
    count = 20_000 if small else 1_000_003
    posterior = blr.update(blr.reference_prior(8), *simulate(101, 8, "standardised"))

    @jax.jit
    def composed(key, mean, V, a, b):
        first, second = jax.random.split(key)
        sigma2 = b / jax.random.gamma(first, a, (count,))
        spread = jax.random.normal(second, (count, 8)) @ jnp.linalg.cholesky(V).T
        return mean + jnp.sqrt(sigma2)[:, None] * spread, sigma2

    parameters = posterior.mean, posterior.V, posterior.a, posterior.b
    functions = {
        "jaxblr": lambda key: blr.sample(key, posterior, count),
        "jax.random.gamma": lambda key: composed(key, *parameters),
    }
    timings = {
        name: timing._replace(result=[f(x, 0) for x in timing.result for f in (jnp.mean, jnp.std)])
        for name, timing in race(functions, jax.random.key(0)).items()
    }
    report(f"{count} draws", timings, 0.05)


JOBS = [many, tall, shared, weighted, double, single, draws]
