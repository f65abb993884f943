"""Results on disk: whole or not at all, and with labels that stay text."""

import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxblr.tables.problems import InputError, listed, quoted

FORMATS = (".csv", ".tsv", ".json", ".parquet")
# Text that a spreadsheet would take for a formula. A signed number is not one.
_FORMULA = r"\s*[=+@-]|[\t\r]"
_SIGNED_NUMBER = r"\s*[+-](\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?\s*"


def check_target(path: Path, formats: Iterable[str] | None = None) -> None:
    """Refuse a place that cannot take a result, before any work is done."""
    if formats and path.suffix.lower() not in formats:
        raise InputError(f"{quoted(path)} must end in one of {listed(formats)}.")
    if path.exists() and not path.is_file():
        raise InputError(f"{quoted(path)} is not an ordinary file.")
    if not path.resolve().parent.is_dir():
        raise InputError(f"The folder {quoted(path.parent)} does not exist.")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file to write, with the same ending, that takes the place of `path` if all goes well."""
    check_target(Path(path))
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}{Path(path).suffix}")
    try:
        draft.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {quoted(path)}: {error.strerror or error}.") from error
    finally:
        draft.unlink(missing_ok=True)


def _inert(column: pd.Series) -> pd.Series:
    """Put an apostrophe before text that a spreadsheet would run."""
    if column.dtype.kind in "iufbmM":
        return column
    text = column.astype("string")
    active = text.str.match(_FORMULA, na=False) & ~text.str.fullmatch(_SIGNED_NUMBER, na=False)
    return text.mask(active, "'" + text)


def csv_text(frame: pd.DataFrame, sep: str = ",", header: bool = True) -> str:
    safe = pd.DataFrame({n: _inert(column) for n, (_, column) in enumerate(frame.items())})
    names = list(_inert(pd.Series(frame.columns, dtype=object))) if header else False
    # Both characters in the line end make the writer quote a value that holds either.
    return safe.to_csv(sep=sep, header=names, index=False, lineterminator="\r\n")


def json_lines(frame: pd.DataFrame) -> list[str]:
    """One object for each row, at full precision, with null for what is not finite."""
    absent = frame.isna() | frame.select_dtypes("floating").map(np.isinf).reindex(
        columns=frame.columns, fill_value=False
    )
    records = frame.astype(object).mask(absent, None).to_dict("records")
    return [json.dumps(record, default=str) for record in records]


def text_pieces(frames: Iterable[pd.DataFrame], form: str) -> Iterator[str]:
    """The text of a table that comes in parts, as ".csv", ".tsv" or ".json"."""
    for number, frame in enumerate(frames):
        if form == ".json":
            yield ("," if number else "[") + "\n" + ",\n".join(json_lines(frame))
        else:
            yield csv_text(frame, "\t" if form == ".tsv" else ",", header=not number)
    if form == ".json":
        yield "\n]\n"


def write_table(frames: Iterable[pd.DataFrame], path: Path) -> None:
    """Write a table that comes in parts, in the format that `path` ends in."""
    form = path.suffix.lower()
    if form != ".parquet":
        with path.open("w", encoding="utf-8", newline="") as stream:
            stream.writelines(text_pieces(frames, form))
        return
    import pyarrow.parquet as pq

    tables = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.cast(first.schema))
