"""Time jaxblr beside its peers, on whichever device JAX finds.

python scripts/benchmark.py                  every job
python scripts/benchmark.py exact exact.tall   the jobs of a module, or one job
python scripts/benchmark.py --small          tiny sizes, to check that the jobs run
"""

import argparse
import importlib
import pkgutil
from pathlib import Path

import jax


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    modules = pkgutil.iter_modules([str(Path(__file__).parent / "benchmarks")])
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    every = [module.name for module in modules if module.name not in ("harness", "by_hand")]
    for chosen in options.jobs or every:
        module, _, name = chosen.partition(".")
        # Each module lists in JOBS its functions, which take `small` and print their results.
        jobs = {job.__name__: job for job in importlib.import_module(f"benchmarks.{module}").JOBS}
        for job in [jobs[name]] if name else jobs.values():
            print(f"\n{module}.{job.__name__}: {job.__doc__.splitlines()[0]}")
            job(options.small)


if __name__ == "__main__":
    main()
