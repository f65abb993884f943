"""What the command shows: results on standard output, and all else on standard error."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import pandas as pd

from jaxblr.tables import DataWarning
from jaxblr.tables.display import plain_table, printable
from jaxblr.tables.writing import text_pieces


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def show(frames: Iterable[pd.DataFrame], form: str, labels: int = 0) -> None:
    """Print a table that comes in parts, as "table", "csv" or "json"."""
    if form == "table":
        for frame in frames:
            print(plain_table(frame, labels))
        return
    for piece in text_pieces(frames, f".{form}"):
        if sys.stdout.isatty():
            piece = "\n".join(map(printable, piece.replace("\r\n", "\n").split("\n")))
        sys.stdout.flush()
        sys.stdout.buffer.write(piece.encode())


@contextmanager
def without_data_warnings() -> Iterator[None]:
    """The command prints a fit's notes itself."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        yield


@contextmanager
def saying_warnings() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        yield
    for warning in caught:
        say(str(warning.message))


@contextmanager
def progress(description: str, wanted: bool = True) -> Iterator[Callable[[float], None] | None]:
    """On a terminal, a bar and the function that sets the share done."""
    if not (wanted and sys.stderr.isatty()):
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        # The total is never reached, so that the bar stays while the last rows are worked on.
        task = bar.add_task(description, total=1.001)
        yield lambda share: bar.update(task, completed=share)
