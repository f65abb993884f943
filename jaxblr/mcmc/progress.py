"""A progress line on standard error, which appears only once a run has proved to be long."""

import contextlib
import functools
import sys
import time
from collections.abc import Iterator

import jax

_PATIENCE = 1.0


class _Line:
    def __init__(self, label: str, rounds: int, patience: float) -> None:
        self.label, self.rounds, self.patience = label, rounds, patience
        self.done, self.shown = 0.0, -1
        self.started: float | None = None

    def advance(self, fraction: float) -> None:
        self.done += fraction / self.rounds
        self.started = self.started or time.monotonic()
        if time.monotonic() - self.started >= self.patience:
            self.show(min(int(100 * self.done), 99))

    def show(self, percent: int) -> None:
        # A log file gets a line for each tenth, and a terminal one line that changes.
        live = sys.stderr.isatty()
        percent -= 0 if live else percent % 10
        if percent > self.shown:
            self.shown = percent
            end = "\r" if live and percent < 100 else "\n"
            print(f"jaxblr: {self.label} {percent}%", end=end, file=sys.stderr, flush=True)


_lines: list[_Line] = []


@contextlib.contextmanager
def reporting(label: str, rounds: int, at_once: bool) -> Iterator[None]:
    """Show the `tick`s of what is run and waited for inside, which add up to `rounds`."""
    line = _Line(label, rounds, 0.0 if at_once else _PATIENCE)
    _lines.append(line)
    try:
        yield
        jax.effects_barrier()
        if line.shown >= 0:
            line.show(100)
    finally:
        _lines.remove(line)


def _advance(fraction: float) -> None:
    for line in _lines[-1:]:
        line.advance(fraction)


def tick(fraction: float) -> None:
    """From compiled code, report that a fraction of a round is done."""
    jax.debug.callback(functools.partial(_advance, fraction))
