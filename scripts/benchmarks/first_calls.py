"""How long a new process waits for its first results, after imports and with no cache."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import jaxblr as blr

SETUP = """
import json, time
import jax, jax.numpy as jnp, numpy as np, numpyro.distributions as dist, pandas as pd
import jaxblr as blr
blr.update, blr.run_mcmc, blr.loo, blr.fit, jax.block_until_ready(jnp.zeros(1) + 1)
rng, seconds = np.random.default_rng(0), []

def data(*shape):
    X = rng.normal(size=shape).astype("f")
    return X, X.sum(-1) + rng.normal(size=shape[:-1]).astype("f")

def table(n):
    return pd.DataFrame(rng.normal(size=(n, 4)), columns=list("abcy"))

def intervals(X, y):
    return blr.coefficients(blr.update(blr.reference_prior(X.shape[-1]), X, y)).interval(0.95)

def normal_equations(X, y):
    return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(X.T @ X), True), y @ X)

mapped = jax.jit(jax.vmap(normal_equations))

def summary(formula, frame):
    return blr.fit(formula, frame).summary()

def compare(frame):
    return blr.compare([blr.fit(f"y ~ {x}", frame, prior="g") for x in ("a", "a + b", "a + b + c")])

def chains(key, X, y):
    return blr.run_mcmc(key, blr.independent(beta=dist.Laplace(0.0, 1.0)), X, y).mean

def timed(function, *args):
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    seconds.append(time.perf_counter() - start)
"""
# Each job is a new process, whose calls are made in order.
CALLS = [
    {"normal equations, jitted and vmapped": "mapped, *map(jnp.asarray, data(22002, 101, 8))"},
    {
        "intervals of one 101 x 8": "intervals, *data(101, 8)",
        "  then of 117 rows": "intervals, *data(117, 8)",
    },
    {"intervals of 22002 of 101 x 8": "intervals, *data(22002, 101, 8)"},
    {
        "fit and summary of 100 rows": "summary, 'y ~ a', table(100)",
        "  then a second formula": "summary, 'y ~ a + b * c', table(100)",
        "  then 937 rows": "summary, 'y ~ a', table(937)",
    },
    {"compare three models, with their fits": "compare, table(100)"},
    {"run_mcmc on 200 x 8": "chains, jax.random.key(0), *data(200, 8)"},
    {"run_mcmc under jit": "jax.jit(chains), jax.random.key(0), *data(200, 8)"},
]


def cold(small):
    """The least of three new processes."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    for calls in CALLS[:1] if small else CALLS:
        steps = [
            SETUP,
            *(f"timed({call})" for call in calls.values()),
            "print(json.dumps(seconds))",
        ]
        command = [sys.executable, "-c", "\n".join(steps)]
        runs = [subprocess.check_output(command, env=environment) for _ in range(1 if small else 3)]
        for name, *seconds in zip(calls, *map(json.loads, runs), strict=True):
            print(f"  {name:40} {min(seconds):.2f} s", flush=True)


def shapes(small):
    """What one process holds after `update`, `loo` and `predict` on many different shapes."""
    rng, most = np.random.default_rng(0), 0
    for k in range(3 if small else 1000):
        # One in ten is a batch that is too large to pad.
        n, p = 30 + k, rng.integers(1, 9)
        X = rng.normal(size=(*[300] * (k % 10 == 9), n, p)).astype("f")
        y, prior = X.sum(-1) + rng.normal(size=X.shape[:-1]).astype("f"), blr.reference_prior(p)
        jax.block_until_ready((blr.predict(blr.update(prior, X, y), X), blr.loo(prior, X, y)))
        most = max(most, len(Path("/proc/self/maps").read_text().splitlines()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"  {k + 1} shapes: at most {most:,} memory maps and {peak:.2f} GB")


def lengths(small):
    """What one process holds after fits, with `loo_score`, of tables of random lengths."""
    rng, total = np.random.default_rng(0), 3 if small else 500
    for k in range(1, total + 1):
        n = int(10 ** rng.uniform(1.3, 5))
        blr.fit("y ~ a + b", dict(zip("aby", rng.normal(size=(3, n)), strict=True))).loo_score()
        if k % 100 == 0 or k == total:
            print(
                f"  {k} tables: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"
            )


JOBS = [cold, shapes, lengths]
