"""Delimited text: where its header is, and its rows as text. Arrow and `csv` do the parsing."""

import csv
import io
import itertools
import lzma
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxblr.tables.problems import InputError, column_advice, counted, quoted
from jaxblr.tables.sources import folded

_SEPARATORS = ",;\t|"
_HEADER_LINES = 50
BLOCK_BYTES, CHUNK_BYTES = 2**21, 2**24
# In place of a separator: any run of spaces.
_ALIGNED = "  "

Records = Iterator[tuple[pa.Table, np.ndarray]]


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Callable[[], float]]]:
    """The bytes, decompressed as the name's ending says, and the share read so far."""
    with ExitStack() as stack:
        raw, ending = stack.enter_context(pa.OSFile(str(path))), path.suffix.lower()
        size = raw.size()
        if ending == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(raw))
            members = [x for x in archive.infolist() if not (x.is_dir() or "/._" in x.filename)]
            if len(members) != 1:
                raise InputError(f"{quoted(path)} holds {len(members)} files, and must hold one.")
            stream: Any = archive.open(members[0])
        elif ending == ".xz":
            stream = stack.enter_context(lzma.open(raw))
        else:
            codecs = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
            stream = pa.input_stream(raw, codecs.get(ending))
        yield stream, lambda: 1.0 if raw.closed else raw.tell() / size


def _split(lines: Iterable[str], sep: str) -> Iterator[list[str]]:
    if sep == _ALIGNED:
        lines = (line.expandtabs(1).strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=sep[0], skipinitialspace=sep != " ")


class Header(NamedTuple):
    above: int
    """How many lines come before it."""
    sep: str
    names: list[str]
    """One for each field of a row. A field that the header leaves out has an empty name."""
    remarks: tuple[str, ...] = ()


def find_header(path: Path, encoding: str, sep: str | None, expected: Collection[str]) -> Header:
    """The first line, and the separator, that show the most of the expected names."""
    with _opened(path) as (stream, _), io.TextIOWrapper(stream, encoding) as text:
        start = text.read(BLOCK_BYTES).removeprefix("\ufeff")
    if not start.strip():
        raise InputError(f"{quoted(path)} is empty.")
    wanted, lines = set(map(folded, expected)), start.split("\n")

    def merit(header: Header) -> tuple[int, bool, bool, int, int]:
        shown, size = len(wanted.intersection(map(folded, header.names))), len(header.names)
        return shown, header.sep != _ALIGNED, size > 1, -header.above, size

    options: list[Header] = []
    for number, line in enumerate(lines[:_HEADER_LINES]):
        marks = ([_ALIGNED if sep == " " else sep] if sep else [*_SEPARATORS, _ALIGNED]) * bool(
            line.strip()
        )
        own = [Header(number, mark, next(_split([line], mark))) for mark in marks]
        options += own
        if any(merit(option)[:3] == (len(wanted), True, True) for option in own):
            break
    best = max(options, key=merit, default=Header(0, ",", []))
    if wanted and not merit(best)[0]:
        if "\0" in start:
            raise UnicodeError
        name = next(iter(expected))
        raise InputError(
            f"None of the first {_HEADER_LINES} lines of {quoted(path)} names the column "
            f"{quoted(name)}. {column_advice(name, best.names)} If the names run together, "
            "give --sep."
        )
    if len(best.names) > 1 and len(wanted) == 1:
        # With one name to go by, a table of that one column is not outdone by a later line.
        best = next(x for x in options if merit(x)[:2] == merit(best)[:2] and x.above <= best.above)
    below = [line + "\n" for line in lines[best.above + 1 :][: 4 * _HEADER_LINES] if line.strip()]
    if not below and len(start) < BLOCK_BYTES - 1:
        raise InputError(f"{quoted(path)} has column names but no rows.")
    return _fitted_to_rows(best, lines[best.above], below)


def _fitted_to_rows(header: Header, line: str, below: list[str]) -> Header:
    """Give the header as many names as the rows have fields, where the cause is plain."""
    remarks = [f"Skipped {counted(header.above, 'line')} above the column names."] * bool(
        header.above
    )
    if header.sep == _ALIGNED and all(
        len(x) == len(header.names) for x in _split([line, *below], " ")
    ):
        header = header._replace(sep=" ")  # Between single spaces a cell may be empty.
    names = [name.strip() for name in header.names]
    rows = [row for row in itertools.islice(_split(below, header.sep), _HEADER_LINES) if any(row)]
    excess = {len(row) - len(names) for row in rows}
    if excess == {-1} and not names[-1]:
        names.pop()
    elif excess == {1} and not any(row[-1].strip() for row in rows):
        names.append("")
    elif excess == {1} and _are_row_names([row[0] for row in rows], header.sep):
        names.insert(0, "")
        remarks.append("The header has no name for the first column, which is taken for row names.")
    return header._replace(names=names, remarks=tuple(remarks))


def _are_row_names(cells: list[str], sep: str) -> bool:
    """Whether a first column is what R writes. Between commas, the field may be a decimal part."""
    if sep == ",":
        return len(cells) > 2 and cells == [str(number + 1) for number in range(len(cells))]
    return len(set(cells)) == len(cells)


def read_records(
    path: Path, encoding: str, header: Header, progress: Callable[[float], None] | None
) -> Records:
    """Chunks of text without the empty rows, and their row numbers as a spreadsheet shows them."""
    parse = _aligned if header.sep == _ALIGNED else _separated
    with _opened(path) as (stream, share):
        for table, rows in parse(stream, encoding, header):
            _check_quotes(table, rows, header.sep)
            empty = np.ones(len(table), bool)
            for text in table.columns:
                empty &= np.asarray(pc.equal(pc.utf8_trim_whitespace(text), ""))
                if not empty.any():
                    break
            if not empty.all():
                yield (table.filter(~empty), rows[~empty]) if empty.any() else (table, rows)
            if progress:
                progress(share())


def _ragged(number: int, fields: int, text: str, header: Header) -> InputError:
    return InputError(
        f"Row {number} has {counted(fields, 'field')} and the header has {len(header.names)}: "
        f"{quoted(text)}. Quote values that hold {header.sep[0]!r}, remove lines that are not "
        "data, or give the separator with --sep."
    )


def _separated(stream: Any, encoding: str, header: Header) -> Records:
    keys, first = [str(position) for position in range(len(header.names))], header.above + 2
    blank: list[int] = []
    ragged: list[Any] = []

    def misfit(row: Any) -> str:
        if row.text.replace(header.sep, "").strip() in ("", "\x1a"):
            blank.append(row.number)
            return "skip"
        ragged.append(row)
        return "error"

    def as_text(table: pa.Table) -> pa.Table:
        try:
            return table.cast(pa.schema(dict.fromkeys(keys, pa.string())))
        except pa.ArrowInvalid as error:
            raise UnicodeError from error

    try:
        reader = pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=BLOCK_BYTES,
                skip_rows=first - 1,
                column_names=keys,
                encoding=encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=header.sep,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=misfit,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.binary())),
        )
        while batches := list(itertools.islice(reader, CHUNK_BYTES // BLOCK_BYTES)):
            table = as_text(pa.Table.from_batches(batches).combine_chunks())
            rows = np.arange(first, first := first + len(table))
            yield (
                table,
                rows + np.searchsorted(np.array(blank) - np.arange(len(blank)), rows, "right"),
            )
    except pa.ArrowInvalid as error:
        if ragged:
            raise _ragged(
                ragged[0].number, ragged[0].actual_columns, ragged[0].text, header
            ) from error
        raise InputError(
            f"A quote is never closed, or a row is longer than {BLOCK_BYTES:,} bytes."
        ) from error


def _aligned(stream: Any, encoding: str, header: Header) -> Records:
    """Arrow cannot take a run of spaces for one separator."""
    width = len(header.names)
    lines = itertools.islice(io.TextIOWrapper(stream, encoding), header.above + 1, None)
    filled = (pair for pair in enumerate(_split(lines, _ALIGNED), header.above + 2) if pair[1])
    for some in itertools.batched(filled, max(CHUNK_BYTES // (64 * width), 1)):
        numbers, rows = zip(*some, strict=True)
        for number, row in some:
            if len(row) != width:
                raise _ragged(number, len(row), " ".join(row), header)
        yield (
            pa.table(list(zip(*rows, strict=True)), list(map(str, range(width)))),
            np.array(numbers),
        )


def _check_quotes(table: pa.Table, rows: np.ndarray, sep: str) -> None:
    """A stray quote can swallow the rows up to the next, and leave the field count right."""
    width = table.num_columns
    for place, text in enumerate(table.columns):
        contents = (np.frombuffer(chunk.buffers()[2] or b"", np.uint8) for chunk in text.chunks)
        if not any(content.min(initial=255) <= ord("\r") for content in contents):
            continue
        for position in np.flatnonzero(pc.match_substring_regex(text, "[\r\n]")):
            cell = text[position].as_py()
            # With the fields around it, such a cell has the shape of whole rows.
            whole = f"x{sep}" * place + cell + f"{sep}x" * (width - 1 - place)
            lines = [line for line in whole.splitlines() if line.strip()]
            sizes = [len(next(_split([line.replace('"', "x") or "x"], sep))) for line in lines]
            if len(lines) > 1 and min(sizes) >= width and any(map(str.isdigit, cell)):
                raise InputError(
                    f"Row {rows[position]} opens a quote that takes in the next rows. Remove it, "
                    "or put the whole cell in quotes and double it."
                )
