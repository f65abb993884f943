"""Text, Parquet and Stata files, read a chunk at a time."""

import csv
import dataclasses
import lzma
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxblr.tables import columns, delimited
from jaxblr.tables.columns import Style
from jaxblr.tables.problems import InputError, quoted
from jaxblr.tables.sources import Table, frame_table, index_columns, to_pandas

MISSING = ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A")
_OPTIONS = "sep", "decimal", "thousands", "date_format", "encoding", "missing"


@dataclasses.dataclass(frozen=True)
class File:
    """A table on disk, and how its text is spelled. The command has a flag for each field.

    A fit remembers the fields that were given, and uses them for files that leave them out.
    """

    path: str | os.PathLike[str]
    sep: str | None = None
    """By default, whichever of comma, semicolon, tab, bar and spaces sets the names apart."""
    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    encoding: str | None = None
    """By default UTF-8."""
    missing: Sequence[str] | None = None
    """Text that marks a missing value, by default `MISSING`. Group labels are exempt."""
    progress: Callable[[float], None] | None = dataclasses.field(default=None, compare=False)
    """Called with the share of the file that has been read."""

    def __post_init__(self) -> None:
        if self.sep in ("tab", r"\t"):
            object.__setattr__(self, "sep", "\t")
        if self.missing is not None:
            marks = [self.missing] if isinstance(self.missing, str | int | float) else self.missing
            object.__setattr__(self, "missing", tuple(map(str, marks)))
        for name in ("sep", "decimal", "thousands"):
            mark = getattr(self, name)
            if mark is not None and (len(mark) != 1 or mark.isalnum() or mark in '"\r\n+-'):
                raise InputError(f"--{name} must be a single mark, not {quoted(mark)}.")
        if self.thousands == (self.decimal or "."):
            raise InputError("--thousands and --decimal must differ. Give both.")

    @property
    def options(self) -> dict[str, Any]:
        """The ways of reading that were given."""
        return {name: value for name in _OPTIONS if (value := getattr(self, name)) is not None}

    @property
    def style(self) -> Style:
        return Style(self.decimal, self.thousands, self.date_format)

    def remembering(self, earlier: Mapping[str, Any]) -> "File":
        """With earlier options for those that it lacks. The two marks of a number go together."""
        own = self.options
        marks = dict.fromkeys(["decimal", "thousands"] * bool(self.decimal or self.thousands))
        return dataclasses.replace(self, **{**earlier, **marks, **own})


def as_file(data: Any) -> File | None:
    return (
        File(data)
        if isinstance(data, str | os.PathLike)
        else data
        if isinstance(data, File)
        else None
    )


def open_table(data: Any, expected: Collection[str], earlier: Mapping[str, Any] = {}) -> Table:
    """A frame or a file. `expected` are column names, by which a file's header is found.

    `earlier` are the options with which the file of a fit was read.
    """
    if (given := as_file(data)) is None:
        return frame_table(data)
    file, path = given.remembering(earlier), Path(given.path)
    if not path.is_file():
        problem = "is not an ordinary file" if path.exists() else "does not exist"
        raise InputError(f"{quoted(path)} {problem}.")
    if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        raise InputError(f"{quoted(path)} is a spreadsheet. Save the sheet as CSV.")
    reader = {".parquet": _parquet, ".pq": _parquet, ".dta": _stata}.get(path.suffix.lower())
    with _reading(file):
        table = reader(file, path.absolute()) if reader else _text(file, path.absolute(), expected)
    recalled = [
        f"--{name.replace('_', '-')} {quoted(one)}"
        for name, value in file.options.items()
        for one in (value if name == "missing" else [value])
        if name not in given.options
    ]
    remarks = [f"Read as the fitted file was, with {' '.join(recalled)}."] * bool(recalled)
    return table._replace(remarks=(*table.remarks, *remarks))


@contextmanager
def _reading(file: File) -> Iterator[None]:
    """Turn what the libraries raise into a message."""
    damaged = (
        csv.Error,
        struct.error,
        lzma.LZMAError,
        zipfile.BadZipFile,
        zlib.error,
        pa.ArrowException,
    )
    try:
        yield
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"Cannot read {quoted(file.path)}: it is not {file.encoding or 'utf-8'} text. If it is "
            "text, name its encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from error
    except (OSError, EOFError, LookupError, ValueError, RuntimeError, *damaged) as error:
        raise InputError(f"Cannot read {quoted(file.path)}: {error}") from error


def _without_marks(file: File, chunk: pd.DataFrame, verbatim: Collection[str]) -> pd.DataFrame:
    """A typed file has missing values of its own, and only marks that were given add to them."""
    marks = file.missing or ()
    marked = [*marks, *columns.numbers_among(marks, file.style)]
    names = [
        name
        for name in chunk
        if marks and name not in verbatim and chunk[name].dtype.kind not in "bmM"
    ]
    for name in names:
        chunk[name] = chunk[name].mask(chunk[name].astype(object).isin(marked))
    return chunk


def _stata(file: File, path: Path) -> Table:
    frame = pd.read_stata(path)
    table = frame_table(frame.set_axis(pd.RangeIndex(1, len(frame) + 1)))

    def read(positions: Mapping[str, int], verbatim: Collection[str]) -> Iterator[pd.DataFrame]:
        return (_without_marks(file, chunk, verbatim) for chunk in table.read(positions, verbatim))

    return table._replace(read=read, style=file.style)


def _parquet(file: File, path: Path) -> Table:
    import pyarrow.parquet as pq

    schema = pq.read_schema(path)

    def read(positions: Mapping[str, int], verbatim: Collection[str]) -> Iterator[pd.DataFrame]:
        own = [schema.names[position] for position in positions.values()]
        size, done = max(1, delimited.CHUNK_BYTES // (8 * max(1, len(own)))), 0
        with _reading(file), pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as table:
            for batch in table.iter_batches(size, columns=own):
                chunk = to_pandas(pa.table(batch).select(own).rename_columns(list(positions)))
                chunk = chunk.set_axis(pd.RangeIndex(done + 1, done + 1 + len(batch)))
                yield _without_marks(file, chunk, verbatim)
                done += len(batch)
                if file.progress:
                    file.progress(done / table.metadata.num_rows)
        if not done:
            raise InputError(f"{quoted(file.path)} has no rows.")

    return Table(schema.names, read, file.style, index=index_columns(schema))


def _text(file: File, path: Path, expected: Collection[str]) -> Table:
    encoding, marks = file.encoding or "utf-8", MISSING if file.missing is None else file.missing
    header = delimited.find_header(path, encoding, file.sep, expected)
    words, codes = pa.array(marks, pa.string()), columns.numbers_among(marks, file.style)

    def cells(text: pa.ChunkedArray) -> pa.ChunkedArray:
        trimmed = pc.utf8_trim_whitespace(text)
        absent = pc.is_in(trimmed, words)
        if codes:
            absent = pc.or_(
                absent, pc.is_in(columns.parse_numbers(trimmed, file.style), pa.array(codes))
            )
        return pc.if_else(absent, None, text) if pc.any(absent).as_py() else text

    def read(positions: Mapping[str, int], verbatim: Collection[str]) -> Iterator[pd.DataFrame]:
        empty = True
        with _reading(file):
            for table, rows in delimited.read_records(path, encoding, header, file.progress):
                chosen = {
                    name: table[position] if name in verbatim else cells(table[position])
                    for name, position in positions.items()
                }
                empty = False
                yield to_pandas(pa.table(chosen)).reindex(range(len(rows))).set_axis(rows)
        if empty:
            raise InputError(f"{quoted(file.path)} has column names but no rows.")

    style = file.style._replace(points_may_group=header.sep == ";")
    return Table(header.names, read, style, header.remarks)
