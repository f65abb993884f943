"""Check accuracy and speed on this machine's device, and print the report as Markdown.

Run it from a checkout that has the `test` extra. `--small` only checks that everything runs.
"""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

# The accuracy tests run in a process of their own, which needs its share of the device.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
from benchmarks import accelerator, exact, harness, mcmc

JOBS = [*accelerator.JOBS, exact.draws, mcmc.batch]


def main(small):
    device = f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"
    cases = "ordinary and 211" if small else "not small_updates"
    command = [sys.executable, "-m", "pytest", "-q", "tests/exact/test_accuracy.py", "-k", cases]
    tests = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    print(f"## {device}\n\nAccuracy cases: {tests.stdout.strip().splitlines()[-1]}\n")
    if tests.returncode:
        sys.exit(tests.stdout + tests.stderr)
    print("| job | case | time | times faster than | notes |\n| --- | --- | --- | --- | --- |")
    for job in JOBS[:1] if small else JOBS:
        with contextlib.redirect_stdout(io.StringIO()):
            harness.REPORTED.clear()
            job(small)
        for case, time, ratios, *notes in harness.REPORTED:
            print(
                f"| {job.__name__} | {case} | {time} | {ratios} | {'; '.join(notes)} |", flush=True
            )


if __name__ == "__main__":
    main("--small" in sys.argv)
