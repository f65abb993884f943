"""CSV, TSV and Parquet files, read a chunk at a time."""

import csv
import io
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxblr.tables.columns import Style
from jaxblr.tables.problems import InputError, counted, quoted, suggestion
from jaxblr.tables.sources import Table, folded, frame_table, to_pandas

MISSING = ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A")
_SEPARATORS = ",;\t|"
_TOTALS = ("total", "totals", "grand total")
_HEADER_LINES = 50
_BLOCK_BYTES = 2**21
_CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class File:
    """A table on disk, and how its text is spelled. The command has a flag for each field."""

    path: str | os.PathLike[str]
    sep: str | None = None
    """By default, whichever of comma, semicolon, tab and bar sets the column names apart."""
    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    encoding: str = "utf-8"
    missing: Sequence[str] = MISSING
    """Text that marks a missing value, as an empty cell does. Group labels are exempt."""
    progress: Callable[[float], None] | None = field(default=None, compare=False)
    """Called with the share of the file that has been read."""

    def __post_init__(self) -> None:
        if self.sep in ("tab", r"\t"):
            object.__setattr__(self, "sep", "\t")
        if isinstance(self.missing, str):
            object.__setattr__(self, "missing", (self.missing,))
        for name in ("sep", "decimal", "thousands"):
            mark = getattr(self, name)
            if mark is not None and (len(mark) != 1 or mark.isalnum() or mark in '"\r\n+-'):
                raise InputError(f"--{name} must be a single mark, not {quoted(mark)}.")
        if self.thousands == (self.decimal or "."):
            raise InputError("--thousands and --decimal must differ. Give both.")


def open_table(data: Any, expected: Collection[str]) -> Table:
    """A frame or a file. `expected` are column names, by which a file's header is found."""
    file = File(data) if isinstance(data, str | os.PathLike) else data
    if not isinstance(file, File):
        return frame_table(data)
    path = Path(file.path)
    if not path.is_file():
        problem = "is not an ordinary file" if path.exists() else "does not exist"
        raise InputError(f"{quoted(path)} {problem}.")
    if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        raise InputError(f"{quoted(path)} is a spreadsheet. Save the sheet as CSV.")
    with _reading(file):
        return (
            _parquet(file) if path.suffix.lower() in (".parquet", ".pq") else _text(file, expected)
        )


@contextmanager
def _reading(file: File) -> Iterator[None]:
    """Turn what the libraries raise into a message."""
    try:
        yield
    except (UnicodeError, LookupError, OSError, csv.Error, pa.ArrowException) as error:
        cause = str(error)
        if isinstance(error, UnicodeError) or "invalid UTF8" in cause:
            cause = (
                f"it is not {file.encoding} text. Name its encoding, such as --encoding cp1252 or "
                "--encoding utf-16."
            )
        elif "straddl" in cause:
            cause = f"a quote is never closed, or a row is longer than {_BLOCK_BYTES:,} bytes."
        raise InputError(f"Cannot read {quoted(file.path)}: {cause}") from error


def _parquet(file: File) -> Table:
    import pyarrow.parquet as pq

    names = pq.read_schema(file.path).names

    def read(positions: Mapping[str, int], _: Collection[str]) -> Iterator[pd.DataFrame]:
        own = [names[position] for position in positions.values()]
        size, done = max(1, _CHUNK_BYTES // (8 * max(1, len(own)))), 0
        with (
            _reading(file),
            pq.ParquetFile(file.path, pre_buffer=False, buffer_size=2**20) as table,
        ):
            for batch in table.iter_batches(size, columns=own):
                chunk = to_pandas(pa.table(batch).select(own).rename_columns(list(positions)))
                yield chunk.set_axis(pd.RangeIndex(done + 1, done + 1 + len(batch)))
                done += len(batch)
                if file.progress:
                    file.progress(done / table.metadata.num_rows)
        if not done:
            raise InputError(f"{quoted(file.path)} has no rows.")

    return Table(names, read, Style(file.decimal, file.thousands, file.date_format))


def _header(file: File, expected: Collection[str]) -> tuple[int, str, list[str]]:
    """The first line, and the separator, that show the most of the expected names."""
    with io.TextIOWrapper(pa.input_stream(file.path), file.encoding) as stream:
        start = stream.read(_BLOCK_BYTES).removeprefix("\ufeff")
    if not start.strip():
        raise InputError(f"{quoted(file.path)} is empty.")
    wanted = set(map(folded, expected))
    lines = itertools.islice(enumerate(start.split("\n", _HEADER_LINES)), _HEADER_LINES)

    def merit(option: tuple[int, str, list[str]]) -> tuple[int, bool, int, int]:
        number, _, names = option
        return len(wanted.intersection(map(folded, names))), len(names) > 1, -number, len(names)

    options: list[tuple[int, str, list[str]]] = []
    for number, line in lines:
        own = [
            (number, sep, next(csv.reader([line], delimiter=sep, skipinitialspace=sep != " ")))
            for sep in (file.sep or _SEPARATORS if line.strip() else "")
        ]
        options += own
        if any(merit(option)[:2] == (len(wanted), True) for option in own):
            break
    best = max(options, key=merit, default=(0, ",", []))
    if wanted and not merit(best)[0]:
        if "\0" in start:
            raise UnicodeError
        name = next(iter(expected))
        raise InputError(
            f"None of the first {_HEADER_LINES} lines of {quoted(file.path)} names the column "
            f"{quoted(name)}. {suggestion(name, best[2])} If the names run together, give --sep."
        )
    if len(best[2]) > 1 and len(wanted) == 1:
        # With one name to go by, a table of that one column is not outdone by a later line.
        best = next(option for option in options if merit(option)[0] and option[0] <= best[0])
    return best


def _text(file: File, expected: Collection[str]) -> Table:
    above, sep, names = _header(file, expected)
    names = [name.strip() for name in names]

    def read(positions: Mapping[str, int], verbatim: Collection[str]) -> Iterator[pd.DataFrame]:
        marks = pa.array(file.missing, pa.string())

        def cells(name: str, text: pa.ChunkedArray) -> pa.ChunkedArray:
            if name in verbatim:
                return text
            absent = pc.is_in(pc.utf8_trim_whitespace(text), marks)
            return pc.if_else(absent, None, text) if pc.any(absent).as_py() else text

        empty = True
        for table, rows in _records(file, sep, above + 1, len(names)):
            chosen = {name: cells(name, table[position]) for name, position in positions.items()}
            empty = False
            yield to_pandas(pa.table(chosen)).reindex(range(len(rows))).set_axis(rows)
        if empty:
            raise InputError(f"{quoted(file.path)} has column names but no rows.")

    style = Style(file.decimal, file.thousands, file.date_format, points_may_group=sep == ";")
    skipped = (f"Skipped {counted(above, 'line')} above the column names.",) if above else ()
    return Table(names, read, style, skipped)


def _records(file: File, sep: str, skip: int, width: int) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Chunks of text without the empty rows, and their row numbers as a spreadsheet shows them."""
    keys = [str(position) for position in range(width)]
    blank: list[int] = []
    ragged: list[Any] = []

    def misfit(row: Any) -> str:
        if row.text.replace(sep, "").strip() in ("", "\x1a"):
            blank.append(row.number)
            return "skip"
        ragged.append(row)
        return "error"

    def numbered(batches: list[pa.RecordBatch], done: int) -> tuple[pa.Table, np.ndarray]:
        table = pa.Table.from_batches(batches).combine_chunks()
        rows = np.arange(len(table)) + skip + done + 1
        rows += np.searchsorted(np.array(blank) - np.arange(len(blank)), rows, side="right")
        _check_quotes(table[width - 1], rows, sep, width)
        empty = np.ones(len(table), bool)
        for text in table.columns:
            empty &= np.asarray(pc.equal(pc.utf8_trim_whitespace(text), ""))
            if not empty.any():
                return table, rows
        return table.filter(~empty), rows[~empty]

    with _reading(file), pa.OSFile(os.fspath(file.path)) as raw:
        compression = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}.get(Path(file.path).suffix)
        try:
            reader = pyarrow.csv.open_csv(
                pa.input_stream(raw, compression),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=_BLOCK_BYTES,
                    skip_rows=skip,
                    column_names=keys,
                    encoding=file.encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=sep,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=misfit,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
            )
            done, size, ending = 0, raw.size(), None
            while batches := list(itertools.islice(reader, _CHUNK_BYTES // _BLOCK_BYTES)):
                table, rows = numbered(batches, done)
                done += sum(map(len, batches))
                if len(rows):
                    ending = table, rows
                    yield ending
                if file.progress:
                    file.progress(1.0 if raw.closed else raw.tell() / size)
            if ending:
                _check_totals(*ending)
        except pa.ArrowInvalid as error:
            if ragged:
                raise InputError(
                    f"Row {ragged[0].number} has {counted(ragged[0].actual_columns, 'field')} and "
                    f"the header has {width}: {quoted(ragged[0].text)}. Quote values that hold "
                    f"{sep!r}, remove lines that are not data, or give the separator with --sep."
                ) from error
            if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
                raise


def _check_totals(table: pa.Table, rows: np.ndarray) -> None:
    """A spreadsheet's closing row of sums would pass for one more observation."""
    for text in table.columns:
        last = text[-1].as_py()
        if folded(last).rstrip(":") in _TOTALS and pc.sum(pc.equal(text, last)).as_py() == 1:
            raise InputError(f"Row {rows[-1]}, {quoted(last)}, holds totals, not data. Remove it.")


def _check_quotes(last: pa.ChunkedArray, rows: np.ndarray, sep: str, width: int) -> None:
    """A quote left open in the last column swallows later rows and leaves the field count right."""
    for position in np.flatnonzero(pc.match_substring(last, "\n")):
        later = [line for line in last[position].as_py().splitlines()[1:] if line.strip()]
        if later and all(line.count(sep) >= width - 1 for line in later):
            raise InputError(f"Row {rows[position]} opens a quote that takes in the next rows.")
