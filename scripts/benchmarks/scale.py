"""Work past one device's memory, in float32, beside the same work from arrays on the device."""

import resource

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks.exact import fit, simulate
from benchmarks.harness import disagreement, once, race, report

import jaxblr as blr


def _compare(case, count, seconds, in_memory, error):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"  {case:34} {seconds:.2f} s | {count / seconds / in_memory:.0%} of the in-memory rate | "
        f"error {error:.0e} | the process has peaked at {peak:.1f} GB"
    )


def rows(small):
    """Rows from an iterator that gives one block again and again, so that the answer is known."""
    n, p = 2**10 if small else 2**22, 8
    X, y = simulate(n, p, "raw")
    prior, exact = blr.reference_prior(p), np.linalg.lstsq(X.astype(float), y.astype(float))[0]
    in_memory = n / race({"": jax.jit(fit)}, prior, jnp.asarray(X), jnp.asarray(y))[""].seconds
    blr.compress_chunks([(X, y)] * 2)
    for blocks in [2] if small else [24, 240]:
        seconds, found = once(blr.compress_chunks, [(X, y)] * blocks)
        error = np.abs(blr.condition(prior, found).mean - exact)[1:].max() / np.abs(exact).max()
        _compare(f"{n * blocks:.1e} rows x {p}", n * blocks, seconds, in_memory, error)


def datasets(small):
    """Data sets from overlapping views of one long table, which take no memory of their own."""
    n, p, most = 50, 4, 100 if small else 10_000_000
    X, y = simulate(most + n, p, "raw")
    X, y = (np.lib.stride_tricks.sliding_window_view(part, n, 0) for part in (X, y))
    X, prior = X.swapaxes(1, 2), blr.reference_prior(p)

    def function(X, y):
        return fit(prior, X, y)

    some = jnp.asarray(X[: most // 50]), jnp.asarray(y[: most // 50])
    in_memory = most // 50 / race({"": jax.jit(function)}, *some)[""].seconds
    for count in [most] if small else [most // 10, most]:
        timing = race({"": lambda *data: blr.map_datasets(function, *data)}, X[:count], y[:count])[
            ""
        ]
        exact = np.linalg.lstsq(X[count - 1].astype(float), y[count - 1].astype(float))[0]
        error = np.abs(timing.result[0][-1] - exact)[1:].max() / np.abs(exact).max()
        _compare(f"{count:.0e} data sets of {n} x {p}", count, timing.seconds, in_memory, error)


def groups(small):
    """Groups with heavy-tailed sizes, beside an even batch of as many groups and rows."""
    for count, n in [(100, 20)] if small else [(1_000_000, 20), (1_000_000, 50)]:
        _groups(count, n, 4)


def _groups(count, n, p):
    rng = np.random.default_rng(0)
    X, y = simulate(count * n, p, "raw")
    # Pareto sizes with no finite variance: most groups are small, and a few are huge.
    shares = rng.pareto(1.3, count) + 1
    group = np.repeat(np.arange(count), 1 + rng.multinomial(count * (n - 1), shares / shares.sum()))
    prior, shuffle = blr.nig(np.zeros(p), 1e4, 1, 1), rng.permutation(len(y))
    even = X.reshape(count, n, p), y.reshape(count, n)
    placed, shuffled = jax.device_put(even), (X[shuffle], y[shuffle], group[shuffle])
    timings = race(
        {
            "sorted": lambda: blr.update_groups(prior, X, y, group),
            "shuffled": lambda: blr.update_groups(prior, *shuffled),
            "from NumPy": lambda: blr.update(prior, *even),
            "on the device": lambda: blr.update(prior, *placed),
        },
        budget=1.5,
    )
    sizes = np.bincount(group)
    for g in (sizes.argmin(), sizes.argmax()):
        A, b = X[group == g].astype(float), y[group == g]
        exact = np.linalg.solve(A.T @ A + 1e-4 * np.eye(p), A.T @ b)
        for order in ("sorted", "shuffled"):
            assert disagreement(timings[order].result[g].mean, exact) < 1e-2
    evens = {f"an even batch {k}": timings[k]._replace(result=None) for k in list(timings)[2:]}
    for order in ("sorted", "shuffled"):
        note = f"median {np.median(sizes):.0f} rows, largest {sizes.max():,}"
        report(
            f"{count} groups of mean {n}, {order}", {"jaxblr": timings[order]} | evens, note=note
        )


JOBS = [rows, datasets, groups]
