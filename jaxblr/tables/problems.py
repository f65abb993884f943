"""What tables refuse, what they mention, and the limits on their size."""

import contextlib
import difflib
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxblr.core.limits import TooLargeError

MAX_FORMULA_LENGTH = 50_000
MAX_EXPRESSION_PARTS = 200
MAX_EXPANSION = 20_000
MAX_COLUMNS = 2_000
MAX_LEVELS = 2_000
MAX_DEGREE = 100
MAX_NUMBERS = 10**8


class InputError(ValueError):
    """A table, formula, prior or file cannot be used. The message names the cause."""


class DataWarning(UserWarning):
    """Rows were left out, labels were tidied, or groups were flagged."""


def check_limit(size: float, limit: int, what: str, remedy: str) -> None:
    """Refuse a size past one of the limits above."""
    if size > limit:
        raise InputError(f"Too many {what}: the limit is {limit:,}. {remedy}")


@contextlib.contextmanager
def refusing_large_runs() -> Iterator[None]:
    """The samplers' own limits, as bad input."""
    try:
        yield
    except TooLargeError as error:
        raise InputError(str(error)) from error


def quoted(value: object) -> str:
    """A user's value as it appears in a message."""
    text = str(value)
    return repr(text if len(text) <= 80 else text[:77] + "...")


def listed(values: Iterable[object], most: int = 12) -> str:
    """The first few of some values, for a message."""
    values = list(values)
    rest = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(quoted, values[:most])) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known name, or else with the choices."""
    folded = {option.casefold(): option for option in known}
    name = name.casefold()
    # Another letter makes another word of a short name, and another digit another number.
    digits, cutoff = re.findall(r"\d+", name), 0.75 if len(name) > 3 else 1
    near = difflib.get_close_matches(name, folded, cutoff=cutoff)
    slips = (x for x in folded if abs(len(x) - len(name)) <= 1 and set(x) == set(name))
    for option in near or slips:
        if re.findall(r"\d+", option) == digits:
            return f"Did you mean {quoted(folded[option])}?"
    return f"The choices are {listed(folded.values(), 30)}."


def column_advice(name: str, known: Iterable[str]) -> str:
    """The same for a column, whose name a formula may have cut at a sign or a space."""
    known = list(known)
    for option in known:
        if name in re.split(r"[^\w.]+", option):
            return f"For the column {quoted(option)}, write its name in backticks."
    return suggestion(name, known)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


class Notes:
    """What was done to a table on the way in, gathered over its chunks."""

    def __init__(self, digests: bool = False) -> None:
        self.digest = 0 if digests else None
        """A checksum of the numbers, levels and groups that were read."""
        self._remarks: dict[str, str] = {}
        self._missing: Counter[str] = Counter()
        self._incomplete = 0

    def add(self, topic: str, remark: str) -> None:
        """Keep the first remark on each topic."""
        self._remarks.setdefault(topic, remark)

    def saw(self, *parts: Any) -> None:
        """Take arrays, or lists of labels, into the digest."""
        for part in parts if self.digest is not None else ():
            content = (
                repr(part).encode() if isinstance(part, list) else np.ascontiguousarray(part).data
            )
            self.digest = zlib.crc32(content, self.digest or 0)

    def count_missing(self, missing: dict[str, np.ndarray]) -> None:
        gaps = {name: absent for name, absent in missing.items() if absent.any()}
        self._missing.update({name: int(absent.sum()) for name, absent in gaps.items()})
        self._incomplete += int(np.any(list(gaps.values()), axis=0).sum()) if gaps else 0

    def messages(self, outcome: str) -> list[str]:
        """All remarks. `outcome` says what became of the rows with missing values."""
        remarks = list(self._remarks.values())
        if self._incomplete:
            where = ", ".join(f"{count:,} in {quoted(c)}" for c, count in self._missing.items())
            rows = counted(self._incomplete, "row")
            remarks.append(f"{rows} with missing values {outcome} ({where}).")
        return remarks


def announce(messages: Iterable[str], stacklevel: int = 3) -> None:
    """Warn the caller of a public function."""
    for message in messages:
        warnings.warn(message, DataWarning, stacklevel=stacklevel)
