"""Time jaxblr beside its peers in one run, after checking that they agree."""

import importlib.util
import shutil
import subprocess
import time
from typing import NamedTuple

import jax
import numpy as np

# The columns of each line that `report` has printed.
REPORTED = []


class Timing(NamedTuple):
    seconds: float
    first: float
    result: object


def once(function, *args):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return time.perf_counter() - start, result


def race(functions, *args, budget=1.0):
    """The best warm time of each function. They take turns, so that a busy spell slows all."""
    firsts = {name: once(function, *args) for name, function in functions.items()}
    times = {name: [] for name in functions}

    def wanted(name):
        return len(times[name]) < 1 or (sum(times[name]) < budget and len(times[name]) < 200)

    for turn in range(200):
        if turn >= 7 and max(map(min, times.values())) > 0.005:
            break
        for name in filter(wanted, functions):
            times[name].append(once(functions[name], *args)[0])
    return {name: Timing(min(times[name]), *firsts[name]) for name in functions}


def installed(module):
    found = importlib.util.find_spec(module) is not None
    if not found:
        print(f"  skipped: {module} is not installed")
    return found


def run_r(package, code):
    """What R code prints, or None if R or the package is not installed."""
    command = ["Rscript", "-e", f"suppressMessages(library({package}))"]
    if not shutil.which("Rscript") or subprocess.run(command, capture_output=True).returncode:
        print(f"  skipped: R's {package} is not installed")
        return None
    return subprocess.run([*command, "-e", code], capture_output=True, text=True, check=True).stdout


def disagreement(ours, theirs):
    """The largest difference in any output, relative to the largest entry of that output."""
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
    return np.max([np.max(np.abs(np.asarray(a) - b)) / np.max(np.abs(b)) for a, b in pairs])


def peak_memory(function, *args):
    """The most memory that a jitted function holds beyond its inputs and outputs."""
    working = function.lower(*args).compile().memory_analysis().temp_size_in_bytes
    given = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(args))
    return f"peak {working / 1e6:.0f} MB on {given / 1e6:.0f} MB"


def report(case, timings, tolerance=1e-2, inexact=(), note=""):
    """Print how many times faster "jaxblr" is than each peer. Only `inexact` peers may disagree."""
    ours, ratios = timings["jaxblr"], []
    for name, peer in timings.items():
        if name == "jaxblr":
            continue
        gap = 0 if peer.result is None else disagreement(ours.result, peer.result)
        if not gap <= tolerance and name not in inexact:
            raise AssertionError(f"{case}: jaxblr and {name} differ by {gap:.1e}")
        ratios.append(
            f"{peer.seconds / ours.seconds:.3g}x {name}" + " (wrong)" * (not gap <= tolerance)
        )
    columns = (
        f"{ours.seconds * 1e3:.3g} ms",
        ", ".join(ratios),
        f"first call {ours.first:.1f} s",
        note,
    )
    REPORTED.append((case, *filter(None, columns)))
    print(f"  {case:34}", " | ".join(filter(None, columns)), flush=True)
