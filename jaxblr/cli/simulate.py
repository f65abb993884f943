"""A batch of simulated data sets: how fast they are fitted, and whether the intervals hold."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import pandas as pd

from jaxblr import exact
from jaxblr.cli import terminal
from jaxblr.cli.config import Simulate
from jaxblr.core.batching import even_size
from jaxblr.tables import InputError
from jaxblr.tables.problems import MAX_COLUMNS, MAX_NUMBERS, check_limit
from jaxblr.tables.reports import checked_level

_BATCH_NUMBERS = 2**24


def simulate(options: Simulate, seed: int) -> pd.DataFrame:
    """Draw parameters from a prior and data from them, so that coverage should equal the level."""
    total, n, p = options.data_sets, options.rows, options.columns
    if min(total, n, p) < 1:
        raise InputError("data_sets, rows and columns must each be at least 1.")
    check_limit(p, MAX_COLUMNS, "columns", "Simulate fewer.")
    check_limit(n * p, MAX_NUMBERS, "rows × columns in one data set", "Simulate fewer.")
    level, size = checked_level(options.level), even_size(total, _BATCH_NUMBERS // (p * (n + p)))

    @jax.jit
    def draw(key: Any, prior: exact.NIG) -> tuple[Any, Any, Any]:
        of_truth, of_X, of_y = jax.random.split(key, 3)
        truth = exact.sample(of_truth, prior, size)
        X = jax.random.normal(of_X, (size, n, p)).at[..., 0].set(1)
        one_each = jax.tree.map(lambda part: part[:, None], truth)
        return truth.beta, X, exact.sample_predictive(of_y, one_each, X)[:, 0]

    @jax.jit
    def fit(prior: exact.NIG, X: Any, y: Any) -> tuple[exact.StudentT, Any]:
        posterior = exact.update(prior, X, y)
        return exact.coefficients(posterior), exact.status(posterior)

    @jax.jit
    def score(t: exact.StudentT, status: Any, beta: Any, wanted: Any) -> tuple[Any, Any]:
        (lower, upper), counted = t.interval(level), jnp.arange(size) < wanted
        inside = (lower <= beta) & (beta <= upper) & counted[:, None]
        return inside.sum(), ((status != 0) & counted).sum()

    covered = flagged = 0
    seconds, first_call, starts = 0.0, 0.0, range(0, total, size)
    with jax.enable_x64(options.dtype == "float64"), terminal.progress("Simulating") as progress:
        prior = exact.nig(jnp.zeros(p), 1.0, 3.0, 2.0)
        for start in starts:
            key = jax.random.fold_in(jax.random.key(seed), start // size)
            beta, X, y = jax.block_until_ready(draw(key, prior))
            if not start:
                first_call = _timed(fit, prior, X, y)[1]
            found, elapsed = _timed(fit, prior, X, y)
            inside, failed = score(*found, beta, min(size, total - start))
            covered, flagged = covered + int(inside), flagged + int(failed)
            seconds += elapsed
            if progress:
                progress((start + size) / (size * len(starts)))
    found = {
        "data_sets": total,
        "rows": n,
        "columns": p,
        "dtype": options.dtype,
        "first_call_seconds": first_call,
        "fits_per_second": round(size * len(starts) / seconds),
        "level": level,
        "coverage": covered / (total * p),
        "flagged": flagged,
    }
    return pd.DataFrame([found])


def _timed(function: Any, *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(function(*arguments)), time.perf_counter() - start
