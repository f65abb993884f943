"""Tables, the scikit-learn regressor and the command."""

import io
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from benchmarks.harness import Timing, installed, once, race, report

import jaxblr as blr

ROOT = Path(__file__).parents[2]
FORMULA = "y ~ a + b + c"
BOUNDS = ["mean", "lower", "upper"]

SCRIPT = """
import sys, pandas as pd, statsmodels.formula.api as smf
def one(rows):
    found = smf.ols("invest ~ value + capital", rows).fit()
    return found.conf_int().set_axis(["lower", "upper"], axis=1).assign(mean=found.params)
pd.read_csv(sys.argv[1]).groupby("firm").apply(one).to_csv(sys.stdout)
"""
ARRAY_SCRIPT = """
import sys, numpy as np, pandas as pd
from statsmodels.regression.linear_model import OLS
table = pd.read_csv(sys.argv[1], engine="pyarrow")
X, y = np.column_stack([np.ones(len(table)), table.filter(like="x")]), table.y.to_numpy()
fits = [OLS(y[at], X[at]).fit() for _, at in sorted(table.groupby("g").indices.items())]
found = np.vstack([np.column_stack([one.params, one.conf_int()]) for one in fits])
pd.DataFrame(found, columns=["mean", "lower", "upper"]).to_csv(sys.stdout)
"""


def simulate(groups, rows):
    """Text labels, and rows in no order."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(groups * rows, 4)), columns=[*"abcy"])
    frame["y"] += frame.a - frame.b
    labels = [f"group {number:05}" for number in range(groups)]
    return frame.assign(g=rng.permutation(np.repeat(labels, rows)))


def groups(small):
    """10,000 groups of 100 rows, frame in and summary out, beside groupby over statsmodels."""
    if not installed("statsmodels"):
        return
    import statsmodels.api as sm
    import statsmodels.formula.api as smf

    def by_formula(rows):
        return smf.ols(FORMULA, rows).fit()

    def by_arrays(rows):
        return sm.OLS(rows.y.to_numpy(), sm.add_constant(rows[[*"abc"]].to_numpy())).fit()

    def looped(method):
        fits = (method(rows) for _, rows in frame.groupby("g"))
        return np.vstack([np.column_stack([found.params, found.conf_int()]) for found in fits])

    frame = simulate(*((12, 20) if small else (10_000, 100)))
    jax.clear_caches()
    timings = race({"jaxblr": lambda: blr.fit(FORMULA, frame, "g").summary()[BOUNDS].to_numpy()})
    for name, method in {"formulas": by_formula, "arrays": by_arrays}.items():
        seconds, result = once(looped, method)
        timings[f"statsmodels on {name}"] = Timing(seconds, seconds, result)
    first = [f"{peer.seconds / timings['jaxblr'].first:.1f}x" for peer in [*timings.values()][1:]]
    report(f"{frame.g.nunique():,} groups", timings, 1e-6, note=f"compiling: {', '.join(first)}")


def regressor(small):
    """Repeated fits of the scikit-learn regressor, beside BayesianRidge."""
    if not installed("sklearn"):
        return
    from sklearn.linear_model import BayesianRidge

    from jaxblr.interop.sklearn import BayesianRegressor

    rng = np.random.default_rng(0)
    for n, p in [(442, 10)] + [(1_000_000, 50)] * (not small):
        X = rng.normal(size=(n, p))
        y = X @ rng.normal(size=p) + rng.normal(size=n)
        sides = {
            "jaxblr": lambda X, y: BayesianRegressor().fit(X, y).coef_,
            "BayesianRidge": lambda X, y: BayesianRidge().fit(X, y).coef_,
        }
        report(f"{n:,} x {p}", race(sides, X, y, budget=4))


def output(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | environment
    return subprocess.run(command, capture_output=True, check=True, cwd=ROOT, env=env).stdout


def printed(*arguments, **environment):
    return pd.read_csv(io.BytesIO(output(*arguments, **environment)))[BOUNDS].to_numpy()


def command(small):
    """The help, and a repeated small fit beside a script on pandas and statsmodels."""
    if not (installed("cyclopts") and installed("statsmodels")):
        return
    data, budget = ROOT / "configs" / "data" / "grunfeld.csv", 0 if small else 12
    ours = "-m", "jaxblr.cli", "fit", data, "invest ~ value + capital", "--by", "firm"
    report("--help", race({"jaxblr": lambda: len(output(*ours[:2], "--help"))}, budget=budget))

    with tempfile.TemporaryDirectory() as cache:
        sides = {
            "jaxblr": lambda: printed(*ours, "--format", "csv", JAX_COMPILATION_CACHE_DIR=cache),
            "script": lambda: printed("-c", SCRIPT, data),
        }
        report("fit of 11 groups", race(sides, budget=budget), 1e-6)


def large_file(small):
    """The time and the peak memory of the command on a 5 GB CSV of 1,000 groups."""
    if not (installed("cyclopts") and installed("resource")):
        return
    frame = simulate(*((12, 20) if small else (1000, 200)))
    header, body = frame.to_csv(index=False).encode().split(b"\n", 1)
    copies = 2 if small else -(-5 * 10**9 // len(body))
    # A small parent, since a child's peak starts from the size of the process that made it.
    measure = (
        "import resource, subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], "
        "check=True); print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "large.csv"), Path(folder, "summary.csv")
        with data.open("wb") as stream:
            stream.writelines([header, b"\n", *[body] * copies])
        arguments = "-m", "jaxblr.cli", "fit", data, FORMULA, "--by", "g", "--out", out
        seconds, peak = once(
            lambda: int(output("-c", measure, *arguments, JAX_COMPILATION_CACHE_DIR=folder))
        )
        # Repeating the rows leaves least squares where it was.
        first = frame[frame.g == frame.g.min()]
        expected = np.linalg.lstsq(np.column_stack([first.y * 0 + 1, first[[*"abc"]]]), first.y)[0]
        np.testing.assert_allclose(pd.read_csv(out)["mean"][:4], expected, rtol=1e-6)
        megabytes = peak * (1 if sys.platform == "darwin" else 1024) / 1e6
        print(f"  {data.stat().st_size / 1e9:.2g} GB in {seconds:.0f} s, peak {megabytes:.0f} MB")


def random_table(rng, rows, columns, groups):
    names = [f"x{j}" for j in range(columns)]
    frame = pd.DataFrame(rng.normal(size=(rows, columns)), columns=names)
    frame["y"] = frame.to_numpy() @ rng.normal(size=columns) + rng.normal(size=rows)
    labels = np.array([f"group {number:05}" for number in range(groups)])
    frame["g"] = labels[rng.permutation(rows) % groups]
    return frame, names, f"y ~ {' + '.join(names)}", "g" if groups > 1 else None


def arrays_by_group(frame, names, by):
    X, y = np.column_stack([np.ones(len(frame)), frame[names]]), frame.y.to_numpy()
    places = frame.groupby(by).indices if by else {None: slice(None)}
    return [(at, X[at], y[at]) for _, at in sorted(places.items())]


def summaries(frame, names, formula, by, folder):
    from statsmodels.api import OLS

    def theirs():
        fits = (OLS(y, X).fit() for _, X, y in arrays_by_group(frame, names, by))
        return np.vstack([np.column_stack([found.params, found.conf_int()]) for found in fits])

    return lambda: blr.fit(formula, frame, by).summary()[BOUNDS].to_numpy(), "statsmodels", theirs


def predictions(frame, names, formula, by, folder):
    from statsmodels.api import OLS

    ours = blr.fit(formula, frame, by)
    fits = [OLS(y, X).fit() for _, X, y in arrays_by_group(frame, names, by)]

    def theirs():
        found = np.empty((len(frame), 4))
        for one, (at, X, _) in zip(fits, arrays_by_group(frame, names, by), strict=True):
            law = one.get_prediction(X)
            found[at] = np.hstack([law.conf_int(obs=True), law.conf_int()])
        return found

    bounds = ["lower", "upper", "mean_lower", "mean_upper"]
    return lambda: ours.predict(frame)[bounds].to_numpy(), "statsmodels", theirs


def regressions(frame, names, formula, by, folder):
    from sklearn.linear_model import BayesianRidge

    from jaxblr.interop.sklearn import BayesianRegressor

    X, y = np.ascontiguousarray(frame[names]), frame.y.to_numpy()

    def side(model):
        return lambda: model().fit(X, y).predict(X, return_std=True)[0]

    return side(BayesianRegressor), "BayesianRidge", side(BayesianRidge)


def commands(frame, names, formula, by, folder):
    frame.to_csv(data := Path(folder, "table.csv"), index=False)
    ours = "-m", "jaxblr.cli", "fit", data, formula, "--format", "csv", *["--by", by] * bool(by)
    cache = tempfile.mkdtemp(dir=folder)
    return (
        lambda: printed(*ours, JAX_COMPILATION_CACHE_DIR=cache),
        "a script",
        lambda: printed("-c", ARRAY_SCRIPT, data),
    )


def sweep(small):
    """Sizes drawn at random, each beside the fastest alternative, worst first."""
    if not all(map(installed, ("statsmodels", "sklearn", "cyclopts"))):
        return
    rng, found = np.random.default_rng(0), []
    ways = {"fit": summaries, "predict": predictions, "regressor": regressions, "command": commands}
    jax.clear_caches()
    # Each way gets a tiny, a middling and a large table, of 10² to 10⁷ numbers.
    for (way, sides), low in itertools.product(ways.items(), (2,) if small else (2, 4, 6)):
        numbers = 10 ** rng.uniform(low, min(low + 2, 6.5 if way == "command" else 7))
        columns = int(np.exp(rng.uniform(0, np.log(min(100, numbers**0.5 / 3)))))
        rows = int(numbers / columns)
        most = min(rows / (4 * columns + 8), 3000)
        groups = 1 if way == "regressor" or rng.random() < 0.4 else int(most ** rng.random())
        with tempfile.TemporaryDirectory() as folder:
            ours, peer, theirs = sides(*random_table(rng, rows, columns, max(groups, 1)), folder)
            timings = race({"jaxblr": ours, peer: theirs}, budget=0.5)
        case = f"{way} {rows:,} x {columns}" + f" in {groups:,}" * (groups > 1)
        found.append((timings[peer].seconds / timings["jaxblr"].seconds, case, peer, timings))
    for _, case, peer, timings in sorted(found, key=lambda entry: entry[0]):
        # The two ridges scale their priors differently.
        tolerance = 0.1 if peer == "BayesianRidge" else 1e-6
        report(case, timings, tolerance, note=f"theirs {timings[peer].first:.2g} s")


JOBS = [groups, regressor, command, large_file, sweep]
