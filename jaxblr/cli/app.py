"""The command line. The numerical packages load only once a command runs, so help is quick."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NoReturn

from cyclopts import App, CycloptsError, Parameter

from jaxblr import __version__
from jaxblr.cli.options import Model, Plot, Reading

Format = Literal["table", "csv", "json"]
BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 2, 130, 141

app = App(
    name="jaxblr",
    help="Bayesian linear regression. Exit codes: 0 done, 2 bad input, 3 some fits were flagged.",
    version=__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=(), json_list=False, json_dict=False),
    result_action="return_value",
)


@app.command
def fit(
    data: Path,
    formula: str,
    /,
    *,
    model: Model | None = None,
    reading: Reading | None = None,
    out: Path | None = None,
    format: Format = "table",
    save: Path | None = None,
    loo: Path | None = None,
    models: Path | None = None,
    plot: Path | None = None,
    plot_kind: Plot | None = None,
    seed: int = 0,
) -> int:
    """Fit a formula to a table, and give the posterior of each coefficient.

    Parameters
    ----------
    data
        A CSV, TSV or Parquet file.
    formula
        Such as "y ~ x + log(z)".
    out
        Write the summary to this .csv, .tsv, .json or .parquet file.
    format
        How to print the summary when there is no --out.
    save
        Save the fit, for predict.
    loo
        Write each row's leave-one-out prediction to this file.
    models
        With --average, write the most probable models to this file.
    plot
        Draw a plot to this .png, .pdf or .svg file.
    plot_kind
        Which plot to draw. By default coefficients, or inclusion with --average.
    seed
        The seed of MCMC.
    """
    from jaxblr.cli import commands

    model = model or Model()
    kind = plot_kind or ("inclusion" if model.average else "coefficients")
    targets = commands.Targets(out, save, {kind: plot} if plot else {}, loo, models)
    return commands.fit(data, formula, model, reading or Reading(), seed, targets, format)


@app.command
def compare(
    data: Path,
    /,
    *formulas: str,
    model: Model | None = None,
    reading: Reading | None = None,
    out: Path | None = None,
    format: Format = "table",
) -> int:
    """Compare formulas by exact leave-one-out score and, with a prior such as g, by evidence.

    Parameters
    ----------
    data
        A CSV, TSV or Parquet file.
    formulas
        Two or more, with the same response.
    out
        Write the comparison to this .csv, .tsv, .json or .parquet file.
    format
        How to print the comparison when there is no --out.
    """
    from jaxblr.cli import commands

    return commands.compare(data, formulas, model or Model(), reading or Reading(), out, format)


@app.command
def predict(
    saved: Path,
    data: Path,
    /,
    *,
    reading: Reading | None = None,
    level: float = 0.95,
    out: Path | None = None,
    format: Format = "table",
) -> int:
    """Give each row of a table with its prediction from a saved fit.

    Parameters
    ----------
    saved
        A file from fit --save.
    data
        A CSV, TSV or Parquet file.
    level
        The probability of each interval.
    out
        Write the rows to this .csv, .tsv, .json or .parquet file.
    format
        How to print the rows when there is no --out.
    """
    from jaxblr.cli import commands

    return commands.predict(saved, data, reading or Reading(), level, out, format)


@app.command
def run(config: Path, /, *, out: Path | None = None) -> int:
    """Run a fit or a simulated batch from a TOML file, and record how it was run.

    Parameters
    ----------
    config
        The TOML file.
    out
        The folder for the results. By default, a new one under results/.
    """
    from jaxblr.cli import experiment

    return experiment.run(config, out)


def execute(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit code. No setting of the process is changed."""
    try:
        return app(list(arguments), exit_on_error=False) or 0
    except CycloptsError:
        return BAD_INPUT
    except ValueError as error:
        from jaxblr.cli.terminal import say
        from jaxblr.tables import InputError

        if not isinstance(error, InputError):
            raise
        say(f"Error: {error}")
        return BAD_INPUT


def _use_compilation_cache() -> None:
    """JAX reads these when it is imported. The user's own settings win."""
    from platformdirs import user_cache_dir

    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", user_cache_dir("jaxblr"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _import_for_good() -> None:
    """Imports make a great many objects that never die, and collecting among them is slow."""
    gc.disable()
    importlib.import_module("jaxblr.cli.commands")
    gc.freeze()
    gc.enable()


def main() -> NoReturn:
    """The entry point."""
    _use_compilation_cache()
    os.environ["MPLBACKEND"] = "agg"
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        if sys.argv[2:] and not {"-h", "--help"}.intersection(sys.argv):
            _import_for_good()
        code = execute(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = BROKEN_PIPE
    gc.freeze()
    sys.exit(code)
