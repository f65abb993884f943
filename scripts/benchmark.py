"""Time jaxblr beside its peers, on whichever device JAX finds.

python scripts/benchmark.py                  every job
python scripts/benchmark.py exact exact.tall   the jobs of a module, or one job
python scripts/benchmark.py --small          tiny sizes, to check that the jobs run
"""

import argparse
import importlib
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import jax


def main():
    # This process and a job's own share the device.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    modules = pkgutil.iter_modules([str(Path(__file__).parent / "benchmarks")])
    every = [module.name for module in modules if module.name not in ("harness", "by_hand")]
    chosen = []
    for request in options.jobs or every:
        module, _, name = request.partition(".")
        # Each module lists in JOBS its functions, which take `small` and print their results.
        jobs = {job.__name__: job for job in importlib.import_module(f"benchmarks.{module}").JOBS}
        chosen += [(f"{module}.{key}", jobs[key]) for key in ([name] if name else jobs)]
    for name, job in chosen:
        if len(chosen) > 1 and not options.small:
            # In a process of its own, a job's first calls and peak memory are its own.
            subprocess.run([sys.executable, __file__, name], check=True)
            continue
        device = f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"
        print(f"\n{name} ({device}): {job.__doc__.splitlines()[0]}", flush=True)
        job(options.small)


if __name__ == "__main__":
    main()
