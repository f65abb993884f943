"""The groups of a table: the distinct labels of its `by` columns."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxblr.tables import columns
from jaxblr.tables.problems import InputError, Notes, quoted, suggestion

_DTYPES = {"i": "int64", "u": "uint64", "f": "float64", "b": "bool", "M": "datetime"}


class Groups:
    """Numbers the groups. They are matched by their text, and shown in the type they came in."""

    def __init__(
        self, by: Sequence[str], labels: Iterable[Sequence[str]] = (), dtypes: Sequence[str] = ()
    ) -> None:
        self.by, self.dtypes = list(by), list(dtypes)
        self.ids = {tuple(key): n for n, key in enumerate(labels if by else [()])}

    def __len__(self) -> int:
        return len(self.ids)

    def copy(self) -> "Groups":
        return Groups(self.by, self.ids, self.dtypes)

    def locate(self, chunk: pd.DataFrame, notes: Notes, grow: bool = False) -> np.ndarray:
        """The group of each row, or -1 where a label is missing. `grow` admits new groups."""
        codes = np.zeros(len(chunk), np.intp)
        if not self.by:
            return codes
        keys: list[tuple[str, ...]] = [()]
        for place, name in enumerate(self.by):
            own, texts = columns.labels(chunk[name], notes)
            notes.saw(own, texts)
            texts = columns.respelled(texts, (key[place] for key in self.ids))
            if keys == [()]:
                codes, keys = own, [(text,) for text in texts]
                continue
            known = (codes >= 0) & (own >= 0)
            found, pairs = pd.factorize(codes[known] * len(texts) + own[known])
            codes = np.full(len(chunk), -1)
            codes[known] = found
            keys = [(*keys[pair // len(texts)], texts[pair % len(texts)]) for pair in pairs]
        if grow:
            self.dtypes = self.dtypes or [_dtype(chunk[name]) for name in self.by]
            ids = [self.ids.setdefault(key, len(self.ids)) for key in keys]
        else:
            ids = [self._known(key) for key in keys]
        return np.array([*ids, -1])[codes]

    def find(self, group: Any) -> int:
        """The number of a group given by its label, or by a tuple of labels."""
        texts = map(columns.label, group if type(group) is tuple else [group])
        return self._known(
            tuple(
                columns.respelled([text], itertools.chain.from_iterable(self.ids))[0]
                for text in texts
            )
        )

    def _known(self, key: tuple[str, ...]) -> int:
        if key not in self.ids:
            name, choices = ", ".join(key), map(", ".join, self.ids)
            raise InputError(
                f"The fit has no group {quoted(name)} in {', '.join(self.by) or 'its one table'}. "
                + suggestion(name, choices)
            )
        return self.ids[key]

    def sort(self, notes: Notes) -> np.ndarray:
        """Renumber the groups in order of their labels, and return their former numbers."""
        if not self.by:
            return np.zeros(1, np.intp)
        keys = list(self.ids)
        texts = list(zip(*keys, strict=True))
        for name, dtype, own in zip(self.by, self.dtypes, texts, strict=True):
            if dtype == "text":
                columns.mention_lookalikes(name, own, notes)
        order = np.lexsort([columns.ranks(own) for own in reversed(texts)])
        self.ids = {keys[old]: new for new, old in enumerate(order.tolist())}
        return order

    def columns(self) -> dict[str, Any]:
        """Each `by` column, with one label for each group."""
        parts = zip(self.by, zip(*self.ids, strict=True), self.dtypes, strict=True)
        return {name: pd.Series(_typed(list(texts), dtype)).array for name, texts, dtype in parts}


def _dtype(column: pd.Series) -> str:
    dtype = column.cat.categories.dtype if column.dtype == "category" else column.dtype
    return "text" if getattr(dtype, "tz", None) else _DTYPES.get(dtype.kind, "text")


def _typed(texts: list[str], dtype: str) -> Any:
    """Labels in their first type, unless later rows brought labels that it cannot hold."""
    try:
        if dtype == "bool":
            return np.array([{"True": True, "False": False}[text] for text in texts])
        if dtype == "datetime":
            return pd.to_datetime(texts, format="ISO8601")
        if dtype in _DTYPES.values():
            values = np.array(texts, dtype)
            return values if len(np.unique(values)) == len(texts) else texts
    except (KeyError, ValueError, OverflowError):
        pass
    return texts
