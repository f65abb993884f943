"""A table as named columns that can be read in chunks, as often as needed."""

import contextlib
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from jaxblr.tables.columns import Style
from jaxblr.tables.problems import InputError, column_advice, listed, quoted

Chunks = Callable[[], Iterator[pd.DataFrame]]
# What pandas and Arrow call an index that has no name, once it has been through a file.
_NO_NAME = re.compile(r"|Unnamed: 0|__index_level_\d+__")


class Table(NamedTuple):
    names: list[str]
    read: Callable[[Mapping[str, int], Collection[str]], Iterator[pd.DataFrame]]
    """Given a position for each name, and the names whose text is never a missing value."""
    style: Style = Style()
    remarks: tuple[str, ...] = ()
    index: Collection[str] = ()  # type: ignore[assignment]
    """The columns that label the rows. A formula may name them, but its `.` leaves them out."""

    @property
    def variables(self) -> dict[int, str]:
        """The columns that `.` may stand for, by position."""
        named = ((k, name) for k, name in enumerate(self.names) if name not in self.index)
        return {k: name for k, name in named if not _NO_NAME.fullmatch(name)}

    def select(self, wanted: Sequence[str], verbatim: Collection[str] = ()) -> Chunks:
        """Chunks with the `wanted` columns under those names, indexed as the user counts rows."""
        positions = dict(zip(wanted, self.locate(wanted), strict=True))
        return lambda: self.read(positions, verbatim)

    def locate(self, wanted: Sequence[str]) -> list[int]:
        """Each column's position: by its exact name, or else ignoring case and spacing."""
        exact = _places(self.names)
        loose = {} if exact.keys() >= set(wanted) else _places(map(folded, self.names))
        positions: dict[int, str] = {}
        for name in wanted:
            found = exact.get(name) or loose.get(folded(name), [])
            if not found:
                choices = column_advice(name, self.names)
                raise InputError(f"The table has no column {quoted(name)}. {choices}")
            if len(found) > 1:
                twins = listed(self.names[position] for position in found)
                raise InputError(f"Several columns could be {quoted(name)}: {twins}. Rename them.")
            if positions.setdefault(found[0], name) != name:
                both = listed([positions[found[0]], name])
                raise InputError(f"The table has one column for two names: {both}.")
        return list(positions)


def _places(names: Iterable[str]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        places.setdefault(name, []).append(position)
    return places


def folded(name: str) -> str:
    return re.sub(r"[\s_\ufeff]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def to_pandas(table: pa.Table) -> pd.DataFrame:
    """Convert without rounding integers that have gaps, and without copying text."""

    def dtype(kind: pa.DataType) -> Any:
        is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
        return pd.ArrowDtype(kind) if is_text or pa.types.is_integer(kind) else None

    def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
        if pa.types.is_dictionary(column.type):
            # Polars has unsigned indices, which older versions of Arrow do not convert.
            return column.cast(pa.dictionary(pa.int32(), column.type.value_type))
        if column.type in (pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()):
            # Bytes that are not text stay as they are, and are refused if a model uses them.
            with contextlib.suppress(pa.ArrowInvalid):
                return column.cast(pa.large_string())
        return column

    table = pa.table(list(map(plain, table.columns)), names=table.column_names)
    return table.to_pandas(types_mapper=dtype, date_as_object=False, use_threads=False)


def index_columns(schema: pa.Schema) -> list[str]:
    """The columns in which pandas stored an index."""
    stored = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in stored if isinstance(name, str)]


def frame_table(data: Any) -> Table:
    """A pandas or polars frame, an Arrow table, or a mapping of columns."""
    index = index_columns(data.schema) if isinstance(data, pa.Table) else []
    if isinstance(data, Mapping):
        try:
            data = pd.DataFrame(data)
        except ValueError as error:
            raise InputError(f"The columns do not make a table: {error}") from error
    elif hasattr(data, "to_arrow"):
        data = to_pandas(data.to_arrow())
    elif isinstance(data, pa.Table):
        data = to_pandas(data)
    if not isinstance(data, pd.DataFrame):
        raise InputError(f"The data must be a data frame or a path, not {type(data).__name__}.")
    named_index = [n for n in data.index.names if n is not None and n not in data.columns]
    names = [str(name) for name in (*data.columns, *named_index)]
    frame = _renamed(data, pd.RangeIndex(data.shape[1]))
    for name in named_index:
        frame[frame.shape[1]] = data.index.get_level_values(name)

    def read(positions: Mapping[str, int], _: Collection[str]) -> Iterator[pd.DataFrame]:
        own = sorted(positions.values())
        if own and own[-1] - own[0] == len(own) - 1:
            chosen = frame.iloc[:, own[0] : own[-1] + 1]
        else:
            # Dropping the other columns copies nothing, and picking these would.
            chosen = frame.drop(columns=sorted(set(range(len(names))).difference(own)))
        yield _renamed(chosen, pd.Index(sorted(positions, key=positions.__getitem__), object))

    return Table(names, read, index=[*index, *map(str, named_index)])


def _renamed(frame: pd.DataFrame, columns: pd.Index) -> pd.DataFrame:
    view = frame.copy(deep=False)
    view.columns = columns
    return view


def whole(chunks: Chunks) -> pd.DataFrame:
    """All rows in memory."""
    parts = list(chunks())
    return parts[0] if len(parts) == 1 else pd.concat(parts)
