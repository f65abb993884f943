"""Time this checkout beside an earlier commit, warm, to find what has become slower.

python scripts/compare_revision.py COMMIT [PATTERN]

Each version has a process of its own, and the two take turns. PATTERN picks cases by name.
"""

import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
SETUP = """
import jax, jax.numpy as jnp, numpy as np, numpyro.distributions as dist, pandas as pd
import jaxblr as blr
from jaxblr.interop.sklearn import BayesianRegressor
jax.clear_caches()
rng, key = np.random.default_rng(0), jax.random.key(0)

def data(*shape, centre=0, noise=3):
    X = rng.standard_normal(shape, "f") + centre
    X[..., 0] = 1
    y = X.sum(-1) + noise * rng.standard_normal(shape[:-1], "f")
    return blr.nig(np.zeros(shape[-1]), 1e4, 2, 1), jnp.asarray(X), jnp.asarray(y)

def table(n, groups):
    frame = pd.DataFrame(rng.normal(size=(n, 3)), columns=list("aby"))
    return frame.assign(g=rng.integers(0, groups, n))

def fit(*args, **options):
    posterior = blr.update(*args, **options)
    return posterior.mean, posterior.b

jitted = jax.jit(fit)
mapped = jax.jit(lambda P, X, y: jax.vmap(blr.update, (None, 0, 0))(P, X, y).mean)
slope = jax.jit(jax.grad(lambda *args: blr.log_evidence(*args).sum(), 1))
stream = jax.jit(lambda P, *d: jax.lax.scan(lambda b, d: (blr.update(b, *d), 0), P, d)[0].mean)
laplace = lambda scale: blr.independent(beta=dist.Laplace(0.0, scale))
"""
FIT, JIT = "fit(P, X, y)", "jitted(P, X, y)"
FITTED, HOST = "Q = blr.update(P, X, y)", "X, y = np.asarray(X), np.asarray(y)"
COLLINEAR = "X = X.at[..., 2].set(X[..., 1] + 0.003 * X[..., 2])"
BATCH, WIDE, CLOSE = "22002, 101, 8", "1891, 311, 33", ", centre=50, noise=0.01"
SIZES = ["317460, 21, 2", "75471, 53, 4", "5015, 997, 3", BATCH, "5795, 203, 16", WIDE]
SIZES += ["2348, 131, 64", "2000000, 16", "200000, 128", "101, 8", "20, 50, 4", "1500, 8"]
READERS = ["blr.predict(Q, X)", "blr.sample(key, Q, 10)", "blr.coefficients(Q).interval(0.9)"]
READERS += ["Q.mean", "blr.forget(Q, P, 0.9).mean", "blr.log_evidence(P, X, y)", "blr.loo(P, X, y)"]
# The arguments of `data`, any more preparation, and the call that is timed.
CASES = [
    *((size, "", JIT) for size in (*SIZES, BATCH + CLOSE, WIDE + CLOSE)),
    *((size, "", FIT) for size in (BATCH, WIDE, BATCH + CLOSE, "1500, 8", "5000, 8")),
    *((size, COLLINEAR, FIT) for size in (BATCH, WIDE)),
    (BATCH, f"{COLLINEAR}; w = 1 + y * y", "fit(P, X, y, precision=w)"),
    (BATCH, "kept = y > -3", "fit(P, X, y, mask=kept)"),
    (BATCH, "X, y = np.float64(X), np.float64(y)", FIT),
    (BATCH, "", "mapped(P, X, y)"),
    (BATCH, "", "blr.compress(X, y)"),
    *((BATCH, FITTED, call) for call in READERS),
    *(("101, 8", f"{HOST}; {FITTED}", call) for call in (FIT, "fit(Q, X[:1], y[:1])", *READERS)),
    ("75471, 50, 4", "", "blr.loo(P, X, y)"),
    ("5000, 400, 8", f"{FITTED}; X, y = X[:, :20], y[:, :20]", "fit(Q, X, y)"),
    *((size, "", "slope(P, X, y)") for size in ("2003, 200, 16", "211, 50, 128", "200, 4")),
    *(("203, 8", "y = data(200003, 203, 1)[2]", call) for call in (FIT, JIT)),
    *((f"5000, {rows}, 8", "", "stream(P, X, y)") for rows in (1, 20)),
    *(("50021, 8", "", f"blr.rolling(P, X, y, {window}).mean") for window in (251, None)),
    ("2000000, 4", f"{HOST}; g = np.arange(len(y)) // 37", "blr.update_groups(P, X, y, g).mean"),
    ("8000000, 8", HOST, "blr.compress_chunks(X, y)"),
    *(
        (size, "P = laplace(1.0)", "blr.run_mcmc(key, P, X, y)")
        for size in ("200, 8", "64, 200, 8")
    ),
    ("200, 8", "P = laplace(0.01)", "blr.run_mcmc(key, P, X, y)"),
    *(
        ("200, 8", f"P = blr.independent({prior})", "blr.run_mcmc(key, P, X, y)")
        for prior in (
            "dist.StudentT(3.0)",
            "lambda b: -abs(b)",
            "row_precision=blr.student_t_errors(4.0)",
        )
    ),
    ("200, 50", "P = blr.horseshoe()", "blr.run_mcmc(key, P, X, y)"),
    ("5000, 101, 8", "", "blr.fit_prior(X, y)"),
    ("72, 17", "X = X[:, 1:]", "blr.average_models(X, y)"),
    ("1, 1", "F = table(939, 1)", "blr.fit('y ~ a + b', F).summary()"),
    *(
        ("1, 1", f"F = table({size})", "blr.fit('y ~ a + b', F, by='g').summary()")
        for size in ("21409, 709", "1000000, 10000")
    ),
    *(
        ("1, 1", f"F = table({n}, 1); Q = blr.fit('y ~ a + b', F)", "Q.predict(F)")
        for n in (4000, 500000)
    ),
    *(
        (size, HOST, "BayesianRegressor().fit(X, y).predict(X)")
        for size in ("442, 9", "300000, 20")
    ),
]
names = {}


def prepare(folder, size, more, call):
    sys.path.insert(0, folder)
    exec(f"{SETUP}\nP, X, y = data({size})\n{more}", names)
    exec(f"run = lambda: jax.block_until_ready({call})\nrun(), run()", names)
    assert names["blr"].__file__.startswith(folder)


def best_time():
    times = []
    while sum(times) < 0.12:
        start = time.perf_counter()
        names["run"]()
        times.append(time.perf_counter() - start)
    return min(times)


def main(commit, pattern=""):
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", commit, "jaxblr"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        spawn = multiprocessing.get_context("spawn")
        workers = {folder: ProcessPoolExecutor(1, spawn) for folder in (old, str(ROOT))}
        for case in CASES:
            if not re.search(pattern, name := " | ".join(filter(None, case))):
                continue
            for ready in [pool.submit(prepare, folder, *case) for folder, pool in workers.items()]:
                ready.result()
            turns = [
                [pool.submit(best_time).result() for pool in workers.values()] for _ in range(6)
            ]
            before, now = map(min, zip(*turns, strict=True))
            print(f"{now / before:.2f} x {before * 1e3:8.3f} ms  {name}", flush=True)
        for pool in workers.values():
            pool.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
