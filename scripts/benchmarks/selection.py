"""Leave-one-out beside `update`, and model averaging in float64 beside R's BMS.

BMS also supplies the growth data of Fernandez, Ley and Steel: 72 countries and 41 columns.
"""

import io
import resource
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks.exact import simulate
from benchmarks.harness import Timing, once, race, report, run_r

import jaxblr as blr


def from_bms(code):
    """The table of numbers that R code leaves in `out`."""
    text = run_r("BMS", f"data(datafls); {code}; write.table(out, row.names=F, col.names=F)")
    return None if text is None else np.loadtxt(io.StringIO(text))


@cache
def growth():
    table = from_bms("out <- datafls")
    return None if table is None else (table[:, 1:], table[:, 0])


def run_bms(columns, options, runs=1):
    """For each run: its seconds, and its inclusion probabilities, means and deviations."""
    found = from_bms(
        f"set.seed(0); out <- t(replicate({runs}, {{ seconds <- system.time(fit <- bms("
        f"datafls[, 1:{columns + 1}], g=1681, mprior='uniform', user.int=F, {options}))[[3]]; "
        "c(seconds, coef(fit, order.by.pip=F)[, 1:3]) }))"
    ).reshape(runs, -1)
    return found[:, 0], found[:, 1:].reshape(runs, 3, columns)


def average(X, y, **options):
    found = blr.average_models(X, y, 1681, **options)
    return found.inclusion, found.mean, found.std


def enumeration(small):
    """All subsets of the first columns, with means and deviations. BMS's rate is taken at 18."""
    if growth() is None:
        return
    (X, y), sizes = growth(), [8] if small else [18, 21, 24]
    (seconds,), (theirs,) = run_bms(sizes[0], "mcmc='enumerate', nmodel=0")
    rate = 2 ** sizes[0] / seconds
    for p in sizes:
        with jax.enable_x64(True):
            timings = race({"jaxblr": average}, X[:, :p], y)
        peer = Timing(2**p / rate, 0, tuple(theirs) if p == sizes[0] else None)
        note = (
            f"{2**p / timings['jaxblr'].seconds:,.0f} models/s against {rate:,.0f} | the process "
            f"has peaked at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"
        )
        report(f"{p} columns", timings | {"BMS": peer}, 1e-6, note=note)


def sampling(small):
    """All 41 columns. BMS's time is scaled to the same variance of the inclusion probabilities."""
    if growth() is None:
        return
    runs, draws, steps = (2, 40, 2000) if small else (8, 500, 30_000)
    with jax.enable_x64(True):
        function = partial(average, *growth(), num_draws=draws)
        calls = [once(partial(function, key=jax.random.key(k))) for k in range(runs + 1)]
    ours = np.array([found[0] for _, found in calls])
    timings = {"jaxblr": Timing(np.median([t for t, _ in calls[1:]]), calls[0][0], ours.mean(0))}
    variance = ours.var(0, ddof=1).mean()
    for sampler in ("bd", "rev.jump"):
        # A long run would not notice its burn-in, so that share of the time is not counted.
        seconds, theirs = run_bms(41, f"mcmc='{sampler}', burn=1000, iter={steps}, nmodel=0", runs)
        cost = np.median(seconds) * steps / (steps + 1000) * theirs[:, 0].var(0, ddof=1).mean()
        timings[f"BMS {sampler}"] = Timing(cost / variance, 0, theirs[:, 0].mean(0))
    note = f"root mean square error {variance**0.5:.4f} over {runs + 1} runs"
    report("72 x 41", timings, 1 if small else 0.06, note=note)


def leave_one_out(small):
    """`loo` in float32. A ratio of 0.33 means three times the time of `update`."""
    cases = [
        (50, 4, (), None),
        (50, 4, (100_000,), None),
        (145, 13, (3_000,), None),
        (500, 64, (200,), None),
        (2_000_000, 8, (), None),
        (100_000, 100, (), None),
        (100, 500, (), None),
        (200, 8, (), 50_000),
    ]
    for n, p, designs, responses in [(30, 3, (5,), None)] if small else cases:
        X, y = map(jnp.asarray, simulate(n, p, "raw", designs, responses))
        ridge = float(n < p)
        prior = blr.nig(np.zeros(p), 1.0, 2, 1) if ridge else blr.reference_prior(p)
        timings = race({"jaxblr": blr.loo, "update": blr.update}, prior, X, y)
        A, b = (np.asarray(x.reshape(-1, *x.shape[-k:])[-1], float) for x, k in ((X, 2), (y, 1)))
        others = np.vstack([A[:-1], ridge * np.eye(p)]), np.append(b[:-1], np.zeros(p))
        found, exact = timings["jaxblr"].result, A[-1] @ np.linalg.lstsq(*others)[0]
        assert abs(found.loc.ravel()[-1] - exact) < 1e-2 * found.scale.ravel()[-1]
        case = f"{responses or np.prod(designs, dtype=int)}{' responses' * bool(responses)}"
        timings["update"] = timings["update"]._replace(result=None)
        report(f"{case} of {n} x {p}", timings)


JOBS = [enumeration, sampling, leave_one_out]
