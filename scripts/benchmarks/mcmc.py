"""Effective draws a second of the worst parameter, warm-up included, beside NUTS and Gibbs.

Everything runs 4 chains of 1,000 draws in float32 on columns correlated at 0.5. NUTS has a dense
mass matrix and 500 steps of warm-up, and is jitted and vmapped over chains and data sets. The time
of jaxblr includes its diagnostics; that of the peers includes none. Times are for one data set.
"""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from benchmarks.harness import installed, once, peak_memory, race, report, run_r
from jax.flatten_util import ravel_pytree
from numpyro.infer import hmc
from numpyro.infer.util import constrain_fn, initialize_model, potential_energy

import jaxblr as blr
from jaxblr.interop.numpyro_models import independent_model

CHAINS, DRAWS, WARMUP = 4, 1000, 500
# With this many rows, NUTS takes minutes to find the posterior, so it starts at least squares.
LONG = 100_000
NOISE = dist.HalfNormal(5.0)
LAPLACE = blr.independent(dist.Laplace(0.0, 1.0), NOISE)
STUDENT = blr.independent(dist.StudentT(3.0, 0.0, 2.5), NOISE)
NORMAL = blr.independent(dist.Normal(0.0, 2.5), NOISE)


def simulate(sets, n, p, df=np.inf):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(sets, n, p)) + rng.normal(size=(sets, n, 1))
    noise = rng.standard_t(df, (sets, n)) if df < np.inf else rng.normal(size=(sets, n))
    y = (X @ rng.normal(size=(sets, p, 1)))[..., 0] + noise
    return jnp.asarray(X, jnp.float32), jnp.asarray(y, jnp.float32)


def numpyro_nuts(key, start, potential, dense_mass=True):
    init, step = hmc.hmc(potential, algo="NUTS")
    state = init(start, WARMUP, dense_mass=dense_mass, rng_key=key)

    def move(state, _):
        state = step(state)
        return state, state.z

    return jax.lax.scan(move, state, length=WARMUP + DRAWS)[1][WARMUP:]


def blackjax_nuts(key, start, potential):
    import blackjax

    def density(x):
        return -potential(x)

    first, second = jax.random.split(key)
    warmup = blackjax.window_adaptation(
        blackjax.nuts,
        density,
        is_mass_matrix_diagonal=False,
        adaptation_info_fn=blackjax.adaptation.base.get_filter_adapt_info_fn(),
    )
    (state, tuning), _ = warmup.run(first, start, WARMUP)

    def move(state, key):
        state, _ = blackjax.nuts(density, **tuning).step(key, state)
        return state, state.position

    return jax.lax.scan(move, state, jax.random.split(second, DRAWS))[1]


def nuts_chains(nuts, key, model, arguments, centre=None):
    """β, then σ² and any global scale, by NUTS on a NumPyro model. Chains start around `centre`."""
    model = model, arguments, {}
    sites = jax.eval_shape(lambda: initialize_model(key, model[0], model_args=arguments)[0].z)
    flat, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, sites))

    def chain(key):
        first, second = jax.random.split(key)
        start = jax.random.uniform(first, flat.shape, minval=-2, maxval=2)
        start = start if centre is None else ravel_pytree(centre)[0] + start / 1000
        draws = nuts(second, start, lambda x: potential_energy(*model, unravel(x)))
        return jax.vmap(lambda x: constrain_fn(*model, unravel(x), True))(draws)

    found = jax.vmap(chain)(jax.random.split(key, CHAINS))
    return [found[name] for name in ("beta", "sigma2", "global_scale") if name in found]


def with_nuts(nuts, prior, at_least_squares):
    """A jitted function from a batch to the draws of NUTS on the reference model."""

    def one(key, X, y):
        centre = None
        if at_least_squares:
            beta = jnp.linalg.solve(X.T @ X, X.T @ y)
            centre = {"beta": beta, "sigma": jnp.log(jnp.std(y - X @ beta))}
        return nuts_chains(nuts, key, independent_model, (prior, X, y), centre)

    return jax.jit(lambda X, y: jax.vmap(one)(jax.random.split(jax.random.key(0), len(X)), X, y))


def measure(beta, *others):
    """The worst parameter's effective draws in each data set, then each mean and its error."""
    x = np.concatenate([np.moveaxis(beta, -1, -3), np.stack(others, -3)], -3)
    found = [blr.diagnose(one) for one in x]
    ess, mcse, rhat = (
        np.array([getattr(d, k) for d in found]) for k in ("ess_bulk", "mcse", "rhat")
    )
    return ess.min(-1), x.mean((-2, -1), dtype=float), np.where(rhat < 1.02, mcse, np.inf)


def compare(case, ours, peers):
    """Print the ratios of effective draws a second, given what `timed` gives for each."""
    assert np.mean(np.asarray(ours[1]) == 0) > 0.99, f"{case}: jaxblr did not converge"
    ess, mean, error = measure(*ours[2:])
    rate, ratios = ess.mean() / ours[0], []
    for name, (seconds, *draws) in peers.items():
        their_ess, their_mean, their_error = measure(*draws)
        sets = len(their_ess)
        gap = np.max(np.abs(mean[:sets] - their_mean) / np.hypot(error[:sets], their_error))
        if not gap < 6:
            raise AssertionError(f"{case}: jaxblr and {name} differ by {gap:.1f} standard errors")
        # Against a peer whose chain stuck, the ratio is a bound: as if its draws were independent.
        stuck = not their_ess.any()
        ratio = rate * seconds / (CHAINS * DRAWS if stuck else their_ess.mean())
        ratios.append(f"{ratio:.1f}x {name} ({seconds:.3g} s{', stuck' * stuck})")
    print(f"  {case:34} {rate:,.0f} a second ({ours[0]:.3g} s) | {', '.join(ratios)}", flush=True)


def timed(function, X, y):
    """Seconds for each data set, and the draws. A long run is timed once, compiled beforehand."""
    if hasattr(function, "lower"):
        function = function.lower(X, y).compile()
        seconds, result = once(function, X, y)
        if seconds > 1:
            return seconds / len(X), *result
    found = race({"it": function}, X, y)["it"]
    return found.seconds / len(X), *found.result


def run_ours(prior, X, y):
    draws = blr.run_mcmc(jax.random.key(0), prior, X, y, CHAINS, DRAWS, progress=False)
    parts = draws.status, draws.beta, draws.sigma2, draws.global_scale
    return [x for x in parts if x is not None]


def against_nuts(name, prior, sets, n, p, small, df=np.inf):
    # Compilation is all the cost of a small run, so its jobs share one problem.
    case = ("Laplace", LAPLACE, 1, 200, 4, np.inf) if small else (name, prior, sets, n, p, df)
    compare(*measured(*case, small))


@functools.lru_cache(1)
def measured(name, prior, sets, n, p, df, small):
    X, y = simulate(sets, n, p, df)
    samplers = {"NumPyro": numpyro_nuts}
    # On long data both spend all their time in the same gradient, so one of them is enough.
    if not small and n < LONG and installed("blackjax"):
        samplers["BlackJAX"] = blackjax_nuts
    ours = timed(functools.partial(run_ours, prior), X, y)
    if jax.default_backend() == "cpu":
        # Part of a large batch fills a CPU. Under vmap, more chains only make NUTS wait longer.
        X, y = (x[: max(1, min(64, 2**17 // (n * p)))] for x in (X, y))
    peers = {
        peer: timed(with_nuts(nuts, prior, n >= LONG), X, y) for peer, nuts in samplers.items()
    }
    return f"{name}, {sets} of {n} x {p}", ours, peers


def single(small):
    """One data set that outweighs its prior."""
    cases = [("Laplace", LAPLACE, 200, 4), ("t", STUDENT, 200, 8), ("normal", NORMAL, 200, 32)]
    for name, prior, n, p in cases[: 1 if small else None]:
        against_nuts(name, prior, 1, n, p, small)


def tall(small):
    """One long data set."""
    against_nuts("Laplace", LAPLACE, 1, LONG, 8, small)


def batch(small):
    """Dozens of data sets that outweigh their prior."""
    against_nuts("Laplace", LAPLACE, 64, 200, 8, small)


def columns(small):
    """Dozens of columns that outweigh their prior."""
    against_nuts("t", STUDENT, 16, 1000, 32, small)


def thousand(small):
    """A thousand data sets that outweigh their prior."""
    against_nuts("normal", NORMAL, 1000, 200, 4, small)


def robust(small):
    """Student-t errors, beside NUTS on the marginal t likelihood."""
    fixed, learned = (
        blr.independent(dist.Normal(0.0, 2.5), NOISE, blr.student_t_errors(df))
        for df in (4.0, dist.Gamma(2.0, 0.1))
    )
    cases = [("df 4", fixed, 1), ("df learned", learned, 16)]
    for case in cases[: 1 if small else None]:
        against_nuts(*case, 200, 8, small, df=4)


def wide(small):
    """More columns than rows, with a Laplace prior."""
    against_nuts("Laplace", LAPLACE, 1, 20, 40, small)


def positive(small):
    """A positive prior, with about half of the estimates outside it."""
    against_nuts("half-normal", blr.independent(NOISE, NOISE), 1, 200, 8, small)


def tight(small):
    """A tight prior far from the data."""
    for family in [dist.Normal] if small else [dist.Normal, dist.Laplace]:
        prior = blr.independent(family(5.0, 0.01), dist.HalfCauchy(5.0))
        against_nuts(family.__name__, prior, 1, 200, 8, small)


GIBBS = """
d <- read.csv("{folder}/data.csv", header = FALSE)
run <- function(seed) MCMCregress(V1 ~ . - 1, d, burnin = 25, mcmc = {draws}, seed = seed,
                                  b0 = 0, B0 = 0.16, c0 = 4, d0 = 2)
timed <- function() {{ start <- Sys.time(); out <<- lapply(1:{chains}, run); Sys.time() - start }}
cat(min(replicate(5, as.numeric(timed(), units = "secs"))))
write.table(do.call(rbind, out), "{folder}/draws.txt", row.names = FALSE, col.names = FALSE)
"""


def gibbs(small):
    """A normal prior and an inverse gamma, beside MCMCpack's Gibbs sampler in float64."""
    prior = blr.independent(dist.Normal(0.0, 2.5), sigma2=dist.InverseGamma(2.0, 1.0))
    for n, p in [(200, 4)] if small else [(200, 4), (200, 8), (1000, 32), (10_000, 8)]:
        X, y = simulate(1, n, p)
        with tempfile.TemporaryDirectory() as folder:
            np.savetxt(Path(folder, "data.csv"), np.column_stack([y[0], X[0]]), delimiter=",")
            seconds = run_r("MCMCpack", GIBBS.format(folder=folder, draws=DRAWS, chains=CHAINS))
            if seconds is None:
                return
            draws = np.loadtxt(Path(folder, "draws.txt")).reshape(1, CHAINS, DRAWS, -1)
        theirs = float(seconds), draws[..., :-1], draws[..., -1]
        ours = timed(functools.partial(run_ours, prior), X, y)
        compare(f"1 of {n} x {p}", ours, {"MCMCregress": theirs})


FIRST_CALL = """
import time, jax, numpy as np, numpyro.distributions as dist, jaxblr as blr
from numpyro.infer import MCMC, NUTS
from jaxblr.interop.numpyro_models import independent_model
rng = np.random.default_rng(0)
X = rng.normal(size=(200, 8)).astype("float32")
y = (X @ rng.normal(size=8) + rng.normal(size=200)).astype("float32")
prior, key = blr.independent(dist.{prior}, dist.HalfNormal(5.0)), jax.random.key(0)
mcmc = MCMC(NUTS(independent_model, dense_mass=True), num_warmup=500, num_samples=1000,
            num_chains=4, chain_method="vectorized", progress_bar=False)
start = time.perf_counter()
jax.block_until_ready({call})
print(time.perf_counter() - start)
"""


def first_call(small):
    """The first call in a new process, compilation included, on 200 x 8."""
    calls = "blr.run_mcmc(key, prior, X, y)", "mcmc.run(key, prior, X, y) or mcmc.get_samples()"
    for prior in ["Laplace(0.0, 1.0)", "HalfNormal(5.0)"][: 1 if small else None]:
        programs = (FIRST_CALL.format(prior=prior, call=call) for call in calls)
        ours, theirs = (float(subprocess.check_output([sys.executable, "-c", p])) for p in programs)
        print(f"  {prior:34} {ours:.1f} s | NumPyro {theirs:.1f} s", flush=True)


def step(small):
    """`metropolis_step` beside BlackJAX's random walk, on the same density."""
    if not installed("blackjax"):
        return
    import blackjax

    X, y = simulate(1, 200, 8)
    density = blr.logdensity(LAPLACE, X[0], y[0])
    factor = blr.adapt_random_walk(jax.random.key(0), density.initial_position, density)[1]
    theirs = blackjax.additive_step_random_walk.normal_random_walk(density, factor)

    def runner(init, move):
        def chain(keys):
            def one(state, key):
                state, info = move(key, state)
                return state, info.acceptance_rate

            return jax.lax.scan(one, init(density.initial_position), keys)[1]

        return jax.jit(lambda keys: jax.vmap(chain)(keys).mean())

    functions = {
        "jaxblr": runner(
            lambda x: blr.metropolis_init(x, density),
            lambda key, state: blr.metropolis_step(key, state, density, factor),
        ),
        "BlackJAX": runner(theirs.init, theirs.step),
    }
    for shape in [(4, 2000)] if small else [(1, 20_000), (1000, 500)]:
        timings = race(functions, jax.random.split(jax.random.key(0), shape))
        report("{} chains of {} steps".format(*shape), timings, tolerance=0.15)


def memory(small):
    """Working memory when only summaries are kept."""
    X, y = simulate(1, 200, 8)
    for draws in [2000] if small else [10**4, 10**7]:
        options = {"num_draws": draws, "keep_draws": False}
        run = functools.partial(blr.run_mcmc, jax.random.key(0), LAPLACE, **options)
        print(f"  {draws:<34,}", peak_memory(jax.jit(run), X, y))


JOBS = [
    single,
    tall,
    batch,
    columns,
    thousand,
    robust,
    wide,
    positive,
    tight,
    gibbs,
    first_call,
    step,
    memory,
]
