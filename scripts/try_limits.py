"""Try each limit on MCMC, from just inside it and from past it, under caps on memory and time.

python scripts/try_limits.py [PATTERN]

Each call has a process of its own. It needs Linux, and about 16 GB of memory.
"""

import re
import resource
import subprocess
import sys

MEMORY, SECONDS = 16 * 10**9, 400
PROGRAM = """
import resource, time, jax, numpy as np, jaxblr as blr
rng, key = np.random.default_rng(0), jax.random.key(0)
run = lambda prior=blr.independent(), n=50, p=2, **options: blr.run_mcmc(
    key, prior, *data(n, p), progress=False, **options).status
data = lambda n, p: (rng.normal(size=(n, p)) * (np.arange(p) > 0) + 1, rng.normal(size=n))
average = lambda p, **options: blr.average_models(*data(50, p), method="sample", **options).status
def fit(n, levels, **options):
    table = dict(g=np.arange(n) % levels, y=rng.normal(size=n))
    return blr.fit("y ~ C(g)", table, prior="horseshoe", **options).posterior.status
blr.fit, blr.average_models
start = time.perf_counter()
try:
    outcome = f"status {{{}}}"
except ValueError:
    outcome = "refused"
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
print(f"{{outcome}}, {{time.perf_counter() - start:.1f}} s, {{peak:.1f}} GB")
"""
CALLS = [
    "run(num_draws=6_000_000)",
    "run(num_draws=7_000_000)",
    "run(num_draws=500_000_000, num_chains=1, keep_draws=False)",
    "run(num_draws=10**9, keep_draws=False)",
    "run(num_chains=100_000, num_draws=100)",
    "run(num_chains=100_001, num_draws=100)",
    "run(thin=10_000, num_chains=250, num_draws=8, num_warmup=0)",
    "run(thin=10_000, num_chains=251, num_draws=8, num_warmup=0)",
    "run(blr.horseshoe(), 200, 200, num_chains=2500, num_draws=8, num_warmup=0, thin=1)",
    "run(blr.horseshoe(), 200, 200, num_chains=2501, num_draws=8, num_warmup=0, thin=1)",
    "average(2, num_draws=500_000)",
    "average(2, num_draws=10**7)",
    "fit(10**6, 100)",
    "fit(10**6, 1000)",
    "fit(100, 2, draws=10**9)",
]


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))


if __name__ == "__main__":
    for call in filter(re.compile("".join(sys.argv[1:])).search, CALLS):
        command = [sys.executable, "-W", "ignore", "-c", PROGRAM.format(call)]
        found = subprocess.check_output(command, text=True, timeout=SECONDS, preexec_fn=cap_memory)
        print(f"{call}: {found}", end="", flush=True)
