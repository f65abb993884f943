"""Each closed-form function at random sizes, ranked against the fastest thing written by hand.

A case draws its batch, rows, columns, type, kind of columns, kind of arrays and mask, and the way
that jaxblr is called. The peers are jitted JAX on the same arrays, and NumPy on NumPy arrays.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks import by_hand
from benchmarks.exact import KINDS, simulate
from benchmarks.harness import Timing, disagreement, race

import jaxblr as blr

SEED, DRAWS = 0, 100
WAYS = {"Python": lambda f: f, "jit": jax.jit, "vmap": lambda f: jax.jit(jax.vmap(f))}


class Case(NamedTuple):
    sets: int
    n: int
    p: int
    dtype: type
    kind: str
    arrays: str
    masked: bool
    way: str

    def __str__(self):
        size = f"{self.sets} of {self.n} x {self.p}"
        rest = np.dtype(self.dtype).name, self.kind, self.arrays, *["mask"] * self.masked, self.way
        return ", ".join((size, *rest))


def draw_case(rng, way, digits):
    """A case of about 10^digits numbers."""
    p = int(np.exp(rng.uniform(np.log(2), np.log(min(100, 10 ** (digits / 2) / 2)))))
    rows = max(2 * p, 10**digits / (p + 1))
    n = int(np.exp(rng.uniform(np.log(2 * p + 4), np.log(rows + 5))))
    dtype, kind, arrays = (
        options[rng.integers(2)] for options in ((np.float32, np.float64), KINDS, ("NumPy", "JAX"))
    )
    return Case(max(1, int(rows / n)), n, p, dtype, kind, arrays, rng.random() < 0.3, way)


def mean_and_b(posterior):
    return posterior.mean, posterior.b


def loc_and_scale(t):
    return t.loc, t.scale


def jobs(p, dtype):
    """For each job: jaxblr's function and the names of its inputs, then the same for its peers."""
    prior, key = blr.nig(np.zeros(p, dtype), 1, 1, 1), jax.random.key(0)
    data, partial = ("X", "y", "mask"), functools.partial

    def on_data(function, *peers):
        return lambda X, y, mask: function(X, y, mask=mask), data, peers, data

    def updated(X, y, mask):
        return blr.update(prior, X, y, mask=mask)

    def in_halves(*halves):
        parts = (blr.compress(X, y, mask=mask) for X, y, mask in halves)
        return mean_and_b(blr.condition(prior, blr.merge(*parts)))

    solvers, t = (by_hand.normal_equations, by_hand.qr), ("loc", "scale", "df", "y")
    return {
        "update": on_data(lambda *a, mask: mean_and_b(updated(*a, mask)), *solvers),
        "compress, merge, condition": (in_halves, ("first", "second"), solvers, data),
        "log_evidence": on_data(partial(blr.log_evidence, prior), by_hand.evidence),
        "update, coefficients, interval": on_data(
            lambda *a, mask: blr.coefficients(updated(*a, mask)).interval(), by_hand.intervals
        ),
        "predict": (
            lambda nig, X: loc_and_scale(blr.predict(nig, X)),
            ("nig", "X"),
            [partial(by_hand.marginals, noise=1)],
            ("belief", "X"),
        ),
        "joint_coefficients, log_prob": (
            lambda nig, beta: blr.joint_coefficients(nig).log_prob(beta),
            ("nig", "beta"),
            [by_hand.log_density],
            ("belief", "beta"),
        ),
        "noise_variance, interval": (
            lambda nig: blr.noise_variance(nig).interval(),
            ("nig",),
            [by_hand.noise_interval],
            ("belief",),
        ),
        "StudentT.cdf": (lambda *a: blr.StudentT(*a[:3]).cdf(a[3]), t, [by_hand.t_cdf], t),
        "StudentT.log_prob": (
            lambda *a: blr.StudentT(*a[:3]).log_prob(a[3]),
            t,
            [by_hand.t_log_prob],
            t,
        ),
        "sample": (
            lambda nig: blr.sample(key, nig, DRAWS),
            ("nig",),
            [partial(by_hand.sample, draws=DRAWS)],
            ("belief",),
        ),
        "sample_predictive": (
            lambda betas, sigma2s, X: blr.sample_predictive(key, blr.Params(betas, sigma2s), X),
            ("betas", "sigma2s", "X"),
            [by_hand.sample_predictive],
            ("betas", "sigma2s", "X"),
        ),
        "log_joint": (
            lambda beta, X, y, mask: blr.log_joint(blr.Params(beta, 1.0), prior, X, y, mask=mask),
            ("beta", *data),
            [by_hand.log_joint],
            ("beta", *data),
        ),
        "loo": (
            lambda X, y: loc_and_scale(blr.loo(prior, X, y)),
            data[:2],
            [partial(by_hand.loo, mask=None)],
            data[:2],
        ),
        "g_prior, update": (
            lambda X, y: mean_and_b(blr.update(blr.g_prior(X, 10.0), X, y)),
            data[:2],
            [partial(by_hand.g_posterior, g=10)],
            data[:2],
        ),
        "forget": (
            lambda nig: blr.forget(nig, prior, 0.9).mean,
            ("nig",),
            [partial(by_hand.forget, factor=0.9)],
            ("gram",),
        ),
        "joint_predict, log_prob": (
            lambda nig, Z, z: blr.joint_predict(nig, Z).log_prob(z),
            ("nig", "Z", "z"),
            [by_hand.predictive_log_density],
            ("belief", "Z", "z"),
        ),
    }


# JAX has no quantile of the t or the gamma distribution.
NUMPY_ONLY = by_hand.intervals, by_hand.noise_interval


def inputs(case):
    """Every input by name, on the host. Those derived from the data are worked out in float64."""
    X, y = simulate(case.n, case.p, case.kind, (case.sets,), dtype=case.dtype)
    mask = np.random.default_rng(1).random(y.shape) < 0.9 if case.masked else None
    belief = by_hand.belief(np, X.astype(float), y.astype(float), mask)
    loc, scale = by_hand.marginals(np, belief, X, 1)
    betas, sigma2s = by_hand.sample(np, belief, min(case.p, DRAWS))
    found = {"belief": belief, "loc": loc, "scale": scale, "df": 2 * belief[2][:, None]}
    found |= {"beta": betas[:, 0], "betas": betas, "sigma2s": sigma2s}
    found |= {"gram": by_hand.gram(np, X.astype(float), y.astype(float), mask)[:2]}
    found |= {"Z": X[:, : 2 * case.p], "z": y[:, : 2 * case.p]}
    first, second = (
        jax.tree.map(lambda x, rows=rows: x[:, rows].copy(), (X, y, mask))
        for rows in (slice(case.n // 2), slice(case.n // 2, None))
    )
    data = {"X": X, "y": y, "mask": mask, "first": first, "second": second}
    return jax.tree.map(lambda x: x.astype(case.dtype), found) | data


def measure(name, case):
    """The ratio to the fastest peer, and a line that describes it."""
    ours, our_names, peers, their_names = jobs(case.p, case.dtype)[name]
    host = inputs(case)
    given = jax.device_put(host) if case.arrays == "JAX" else dict(host)
    if "nig" in our_names:
        prior = blr.nig(np.zeros(case.p, case.dtype), 1, 1, 1)
        given["nig"] = blr.update(prior, host["X"], host["y"], mask=host["mask"])

    def bound(function, values, names):
        return functools.partial(function, *(values[name] for name in names))

    sides = {"jaxblr": bound(WAYS[case.way](ours), given, our_names)}
    for peer in peers:
        label = {by_hand.normal_equations: "normal equations", by_hand.qr: "QR"}.get(peer, "")
        sides[f"NumPy {label}"] = bound(functools.partial(peer, np), host, their_names)
        if peer not in NUMPY_ONLY:
            jitted = jax.jit(functools.partial(peer, jnp))
            sides[f"JAX {label}"] = bound(jitted, given, their_names)
    with np.errstate(all="ignore"), jax.default_matmul_precision("highest"):
        timings = race({side: _or_nan(f) for side, f in sides.items()}, budget=0.15)
    found = timings.pop("jaxblr")
    fastest = min(timings, key=lambda side: timings[side].seconds)
    wrong = False
    if not name.startswith("sample"):
        wide = jax.tree.map(lambda x: x if x.dtype == bool else x.astype(float), host)
        exact = bound(functools.partial(peers[-1], np), wide, their_names)()
        error = disagreement(found.result, exact)
        assert error < 0.02, f"{name}, {case}: jaxblr is off by {error:.1e}"
        wrong = not disagreement(timings[fastest].result, exact) < 0.02
    return _line(name, case, found, timings[fastest], fastest.strip() + " (wrong)" * wrong)


def _or_nan(function):
    def call():
        try:
            return function()
        except np.linalg.LinAlgError:
            return np.nan

    return call


def _line(name, case, ours: Timing, peer: Timing, label):
    ratio = peer.seconds / ours.seconds
    times = f"{ours.seconds * 1e3:.3g} ms | first call {ours.first:.1f} s"
    return ratio, f"  {ratio:6.2f}x {label:22} | {name} | {case} | {times}"


def functions(small, only=None):
    """Times faster than the fastest peer, worst first."""
    rng, lines = np.random.default_rng(SEED), []
    for name in list(jobs(1, np.float32))[: 1 if small else None]:
        # Each job has a tiny, a middling and a large case, and each way of calling once.
        sizes = [(2, 3.5), (3.5, 6), (6, 7.3)][: 1 if small else None]
        for way, digits in zip(rng.permutation(list(WAYS)), sizes, strict=False):
            case = draw_case(rng, way, rng.uniform(*digits))
            if only is None or name in only:
                with jax.enable_x64(case.dtype == np.float64):
                    lines.append(measure(name, case))
    print(*(line for _, line in sorted(lines)), sep="\n", flush=True)


JOBS = [functions]
