"""What `jaxblr fit`, `jaxblr compare` and `jaxblr predict` do."""

import dataclasses
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import jaxblr.tables as tables
from jaxblr.cli import terminal
from jaxblr.cli.options import Model, Reading
from jaxblr.exact import Status
from jaxblr.tables import File, Fit, InputError, fitting, reports
from jaxblr.tables.display import printable
from jaxblr.tables.files import open_table
from jaxblr.tables.priors import SLOPES
from jaxblr.tables.problems import Notes, quoted
from jaxblr.tables.writing import FORMATS, check_target, replacing, write_table

FLAGGED = 3
Writers = dict[Path, Callable[[Path], Any]]


class Targets(NamedTuple):
    """The files that a fit is written to."""

    summary: Path | None
    save: Path | None = None
    plots: Mapping[Any, Path] = {}
    loo: Path | None = None
    models: Path | None = None

    def check(self, inputs: Sequence[Path]) -> None:
        """Refuse, before any work, a file that cannot be written or that another has."""
        kinds: list[tuple[Path | None, Any]] = [(self.save, None)]
        kinds += [(path, FORMATS) for path in (self.summary, self.loo, self.models)]
        kinds += [(path, (".png", ".pdf", ".svg")) for path in self.plots.values()]
        taken = list(inputs)
        for path, formats in kinds:
            if path is not None:
                check_target(path, formats)
                if any(_same(path, other) for other in taken):
                    raise InputError(
                        f"{quoted(path)} is an input or another output. Choose another."
                    )
                taken.append(path)

    def writers(self, result: Fit, summary: pd.DataFrame, level: float) -> Writers:
        found: Writers = {}
        if self.summary:
            found[self.summary] = table_writer(summary)
        if self.loo:
            found[self.loo] = table_writer(result.loo(level=level).reset_index(names="row"))
        if self.models:
            found[self.models] = table_writer(result.models())
        if self.save:
            found[self.save] = result.save
        for kind, target in self.plots.items():
            found[target] = functools.partial(_draw, result, kind, level)
        return found


def table_writer(frame: pd.DataFrame) -> Callable[[Path], None]:
    return functools.partial(write_table, [frame])


def _draw(result: Fit, kind: str, level: float, path: Path) -> None:
    with terminal.saying_warnings():
        figure = result.plot(kind, level=level)
        figure.savefig(path, dpi=120)
    from matplotlib import pyplot

    pyplot.close(figure)


def _same(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()


@contextmanager
def _exiting_in_order() -> Iterator[None]:
    """Turn SIGTERM into an exit, so that files which are half written are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def write_all(writers: Writers) -> None:
    """No file takes its place until all are written."""
    with _exiting_in_order(), ExitStack() as stack:
        for path, write in writers.items():
            write(stack.enter_context(replacing(path)))
    for path in writers:
        terminal.say(f"Wrote {path}")


def _file(path: Path, reading: Reading, progress: Callable[[float], None] | None) -> File:
    given = {part.name: getattr(reading, part.name) for part in dataclasses.fields(Reading)}
    options = {name: value for name, value in given.items() if value is not None}
    return File(path, progress=progress, **options)


def _prior(words: Sequence[str]) -> Any:
    """Turn `["laplace(0, 1)", "x=flat"]` into what `fit` takes."""
    by_term: dict[str, Any] = {}
    for word in words:
        term, _, name = (part.strip() for part in word.rpartition("="))
        if (term or SLOPES) in by_term:
            raise InputError(f"There are two priors for {quoted(term) if term else 'the slopes'}.")
        by_term[term or SLOPES] = name
    return by_term if set(by_term) - {SLOPES} else by_term.get(SLOPES)


def fitted(data: Path, formula: str, model: Model, reading: Reading, seed: int) -> Fit:
    reports.checked_level(model.level)
    with terminal.progress("Fitting") as progress, terminal.without_data_warnings():
        return tables.fit(
            formula,
            _file(data, reading, progress),
            model.by,
            precision=model.precision,
            prior=_prior(model.prior),
            errors=model.errors,
            average=model.average,
            always=model.always,
            seed=seed,
            chains=model.chains,
            draws=model.draws,
        )


def show(result: Fit, summary: pd.DataFrame, level: float, form: str) -> None:
    if form == "table":
        print(printable(reports.title(result, level)))
    terminal.show([summary], form, len(result.groups.by))
    if form == "table" and result.prior.average:
        print("\nThe most probable models:")
        terminal.show([result.models().query("rank <= 3")], form, len(result.groups.by))


def report(fits: Sequence[Fit]) -> int:
    """Say what was left out and what is flagged, and return the exit code."""
    sys.stdout.flush()
    messages = (message for fit in fits for message in (*fit.notes, *reports.flag_messages(fit)))
    for message in dict.fromkeys(messages):
        terminal.say(message)
    return FLAGGED if any(fit.posterior.status.any() for fit in fits) else 0


def fit(
    data: Path, formula: str, model: Model, reading: Reading, seed: int, targets: Targets, form: str
) -> int:
    targets.check([data])
    if (targets.models or "inclusion" in targets.plots) and not model.average:
        raise InputError("--models and the inclusion plot need --average, such as uniform.")
    result = fitted(data, formula, model, reading, seed)
    summary = result.summary(model.level)
    write_all(targets.writers(result, summary, model.level))
    if not targets.summary:
        show(result, summary, model.level, form)
    return report([result])


def comparison(fits: Sequence[Fit]) -> pd.DataFrame:
    with terminal.saying_warnings():
        return tables.compare(fits)


def compare(
    data: Path, formulas: Sequence[str], model: Model, reading: Reading, out: Path | None, form: str
) -> int:
    if len(formulas) < 2:
        raise InputError("Give two or more formulas to compare, each in quotes.")
    Targets(out).check([data])
    fits = [fitted(data, formula, model, reading, 0) for formula in formulas]
    found = comparison(fits)
    if out:
        write_all({out: table_writer(found)})
    else:
        terminal.show([found], form, len(model.by))
    return report(fits)


def predict(
    saved: Path, data: Path, reading: Reading, level: float, out: Path | None, form: str
) -> int:
    Targets(out).check([saved, data])
    level, result, notes = reports.checked_level(level), tables.load(saved), Notes()
    names = fitting.needed(result.design, result.groups.by, responses=False)
    # A row with a missing value has a status too, but it is counted and is no failure.
    flagged, failures = False, {*result.posterior.status.tolist(), Status.BAD_PRECISION} - {0}

    def chunks(file: File) -> Iterator[pd.DataFrame]:
        """Every column as the file has it, and then the predictions."""
        nonlocal flagged
        table = open_table(file, names, result.reading)
        for remark in table.remarks:
            notes.add(remark, remark)
        # Two readers go in step: one for the model, and one that leaves all text as it is.
        every = {f"{n}": n for n, name in enumerate(table.names) if name}
        needed = table.select(names, result.groups.by)
        for whole, chunk in zip(table.read(every, every), needed(), strict=True):
            found = reports.prediction(result, chunk, table.style, level, notes)
            flagged |= bool(found.filter(regex="status$").isin(failures).to_numpy().any())
            taken = list(found.columns)
            for position in every.values():
                taken.append(reports.unused(table.names[position], taken, "input_"))
            yield pd.concat([whole.set_axis(taken[found.shape[1] :], axis=1), found], axis=1)

    with terminal.progress("Predicting", bool(out) or not sys.stdout.isatty()) as progress:
        frames = chunks(_file(data, reading, progress))
        if out:
            write_all({out: lambda path: write_table(frames, path)})
        else:
            terminal.show(frames, form)
    for message in notes.messages("predicted as NaN"):
        terminal.say(message)
    if flagged:
        for message in ("Some rows have a status other than 0.", *reports.flag_messages(result)):
            terminal.say(message)
    return FLAGGED if flagged else 0
