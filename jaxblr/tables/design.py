"""From rows of a table to the matrices of a regression, the same way every time."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.materializers import PandasMaterializer
from formulaic.parser.types import Factor, Term
from formulaic.transforms import C
from formulaic.transforms.contrasts import SumContrasts, TreatmentContrasts

from jaxblr.tables import columns
from jaxblr.tables.columns import Kind, Style
from jaxblr.tables.expressions import Expression
from jaxblr.tables.formula import Formula, columns_of, term_label
from jaxblr.tables.problems import (
    MAX_COLUMNS,
    InputError,
    Notes,
    check_limit,
    quoted,
    suggestion,
)
from jaxblr.tables.totals import Totals

INTERCEPT = "Intercept"
# The numbers in a matrix to fit, and in one to predict, whose work should stay in the cache.
_MATRIX_SIZE, _PREDICTED_SIZE = 2**22, 2**19
# Formulaic drops a column named "1" and a level that begins with "__", so all get a prefix.
_MARK = "\ue000"


class Rows(NamedTuple):
    """Some rows as numbers. `present` tells, for each response, which have all that it needs."""

    X: np.ndarray
    y: np.ndarray
    precision: np.ndarray | None
    present: np.ndarray
    group: np.ndarray
    labels: pd.Index
    """The table's index."""


@dataclass(frozen=True)
class Design:
    """A formula, with all that it learned from the table: kinds, levels and constants."""

    formula: Formula
    precision: str | None
    kinds: dict[str, Kind]
    levels: dict[str, list[str]]
    state: dict[str, Any]

    @property
    def responses(self) -> list[str]:
        return [part.label for part in self.formula.responses]

    @functools.cached_property
    def terms(self) -> dict[str, str]:
        """The name of each column of X, and the term of the formula that it comes from."""
        numbers = dict.fromkeys(self.kinds, np.full(1, np.nan))
        values = self._values(numbers, dict.fromkeys(self.levels, np.zeros(1, np.intp)))

        def width(part: Expression) -> int:
            if self.is_factor(part):
                return len(self.levels[part.columns[0]])
            value = values[part.label]
            return len(value) if isinstance(value, dict) else np.size(value)

        remedy = "Use fewer interactions, or make a factor with many levels the by column."
        what = "columns in the design"
        # Coding drops at most half of each factor's levels, so this bounds the size from below.
        widths = [[(width(part), self.is_factor(part)) for part in t] for t in self.formula.terms]
        least = sum(math.prod(n - is_factor for n, is_factor in term) for term in widths)
        largest = max(math.prod(n for n, _ in term) for term in widths)
        check_limit(max(least, largest / 4), MAX_COLUMNS, what, remedy)
        labels = [term_label(term) or INTERCEPT for term in self.formula.terms]
        names = list(zip(labels, labels, strict=True))
        if not _are_plain(values):
            structure = self._encoded(values, 1).model_spec.structure
            names = [
                (name.replace(_MARK, ""), label)
                for label, encoded in zip(labels, structure, strict=True)
                for name in encoded.columns
            ]
        check_limit(len(names), MAX_COLUMNS, what, remedy)
        if len(dict(names)) < len(names):
            raise InputError(f"Two terms have one name. Rename any column called {INTERCEPT!r}.")
        return dict(names)

    @property
    def has_intercept(self) -> bool:
        return self.formula.terms[0] == ()

    def rows(
        self,
        chunk: pd.DataFrame,
        group: np.ndarray,
        style: Style,
        notes: Notes,
        responses: bool = True,
        totals: Totals | None = None,
    ) -> Iterator[Rows]:
        """A chunk as matrices of a bounded size. Rows of group -1 are absent."""
        step = max(1024, (_MATRIX_SIZE if responses else _PREDICTED_SIZE) // len(self.terms))
        for start in range(0, len(chunk), step):
            part = slice(start, start + step)
            some = chunk if len(chunk) <= step else chunk.iloc[part]
            yield self._rows(some, group[part], style, notes, responses, totals)

    def _rows(
        self,
        chunk: pd.DataFrame,
        group: np.ndarray,
        style: Style,
        notes: Notes,
        responses: bool,
        totals: Totals | None,
    ) -> Rows:
        numbers = self.numbers(chunk, style)
        gaps = {name: np.isnan(values) for name, values in numbers.items()}
        # The `by` columns have been read once already, and `group` tells if they have gaps.
        texts = chunk.columns if (group < 0).any() else self.levels
        gaps |= {name: columns.missing(chunk[name]) for name in texts if name not in numbers}
        notes.count_missing(gaps)
        precision = numbers.get(self.precision or "")
        complete, present = rows_that_count(self, gaps, group >= 0, precision, responses)
        used = present.any(axis=0)
        codes = {name: self._codes(chunk[name], used, notes) for name in self.levels}
        notes.saw(*numbers.values(), *codes.values())
        if totals is not None:
            amounts = [x for name, x in numbers.items() if self.kinds[name] != "date"]
            totals.add(amounts, used, chunk.index)
        if responses and self.state and not used.all():
            # A spline must not refuse a row that plays no part.
            numbers = {name: np.where(used, x, np.nan) for name, x in numbers.items()}
        X = self._matrix(self._values(numbers, codes), len(chunk))
        if responses:
            y = np.stack([_response(part, numbers, self.state) for part in self.formula.responses])
        else:
            y, present = np.empty((0, len(chunk))), complete[None]
        for names, values in ((list(self.terms), X.T), (self.responses, y)):
            _mention_undefined(names, values, present if values is y else used, chunk.index, notes)
        return Rows(X, y, precision, present, group, chunk.index)

    def numbers(self, chunk: pd.DataFrame, style: Style) -> dict[str, np.ndarray]:
        kinds = {name: kind for name, kind in self.kinds.items() if kind != "factor"}
        return {
            name: columns.numbers(column, kinds[name], style)
            for name, column in chunk.items()
            if name in kinds
        }

    def is_factor(self, part: Expression) -> bool:
        return bool(part.coding) or (part.is_column and self.kinds[part.label] == "factor")

    def _codes(self, column: pd.Series, used: np.ndarray, notes: Notes) -> np.ndarray:
        levels = self.levels[str(column.name)]
        own, texts = columns.labels(column, notes)
        codes = np.append(pd.Index(levels).get_indexer(columns.respelled(texts, levels)), -1)[own]
        if (unseen := (codes < 0) & used).any():
            position = int(unseen.argmax())
            raise InputError(
                f"{columns.cell(column, position)} is not a level that the fit has seen. "
                + suggestion(texts[own[position]], levels)
            )
        return codes

    def _values(
        self, numbers: Mapping[str, np.ndarray], codes: Mapping[str, np.ndarray]
    ) -> dict[str, Any]:
        def value(part: Expression) -> Any:
            if not self.is_factor(part):
                return part.evaluate(numbers, self.state)
            levels = self.levels[part.columns[0]]
            baseline = _baseline(part, levels)
            coding = (
                SumContrasts() if part.coding == "Sum" else TreatmentContrasts(_MARK + baseline)
            )
            marked = [_MARK + level for level in levels]
            return C(pd.Categorical.from_codes(codes[part.columns[0]], marked), coding)

        return {part.label: value(part) for part in self.formula.predictors}

    def _matrix(self, values: dict[str, Any], rows: int) -> np.ndarray:
        if not _are_plain(values):
            return np.asarray(self._encoded(values, rows), np.float64)
        X = np.empty((len(self.formula.terms), rows))
        with np.errstate(all="ignore"):
            for column, term in zip(X, self.formula.terms, strict=True):
                factors = [values[part.label] for part in term]
                column[:] = functools.reduce(np.multiply, factors or [1.0])
        return X.T

    def _encoded(self, values: dict[str, Any], rows: int) -> Any:
        one = [Factor("1", eval_method="literal")]
        terms = [
            Term([Factor(_MARK + part.label, eval_method="lookup") for part in term] or one)
            for term in self.formula.terms
        ]
        marked = {_MARK + label: value for label, value in values.items()}
        materializer = PandasMaterializer(pd.DataFrame(index=pd.RangeIndex(rows)), context=marked)
        with np.errstate(all="ignore"):
            matrix = materializer.get_model_matrix(
                formulaic.Formula(terms), output="numpy", na_action="ignore"
            )
        # The materializer is in a reference cycle, which would hold its columns until a collection.
        for held in (marked, materializer.factor_cache, materializer.encoded_cache):
            held.clear()
        return matrix


def _baseline(part: Expression, levels: list[str]) -> str:
    """The level that a factor names, by its text or else by its value as a number."""
    if not part.baseline or part.baseline in levels:
        return part.baseline or levels[0]
    wanted, *values = pd.to_numeric(np.array([part.baseline, *levels], object), "coerce")
    if values.count(wanted) != 1:
        choices = suggestion(part.baseline, levels)
        raise InputError(f"{quoted(part.label)} names no level of the table. {choices}")
    return levels[values.index(wanted)]


def _are_plain(values: Mapping[str, Any]) -> bool:
    """Whether each is one column of numbers, so that no term needs Formulaic to code it."""
    return all(type(value) is np.ndarray and value.ndim == 1 for value in values.values())


def _response(part: Expression, numbers: dict[str, np.ndarray], state: dict[str, Any]) -> Any:
    values = part.evaluate(numbers, state)
    if isinstance(values, dict) or np.ndim(values) != 1:
        raise InputError(f"The response {quoted(part.label)} must be a single column.")
    return values


def rows_that_count(
    design: Design,
    gaps: Mapping[str, np.ndarray],
    grouped: np.ndarray,
    precision: np.ndarray | None,
    responses: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have every predictor; and for each response, those that are fitted.

    These have the response too, and a precision other than 0. No other row plays any part.
    """
    formula = design.formula

    def having(names: Sequence[str | None], rows: np.ndarray) -> np.ndarray:
        for name in names:
            rows = rows & ~gaps[name] if name and name in gaps else rows
        return rows

    complete = having([*columns_of(formula.predictors), design.precision], grouped)
    weighed = complete if precision is None else complete & (precision != 0)
    each = [having(part.columns, weighed) for part in formula.responses] if responses else []
    return complete, np.stack(each or [complete])


def _mention_undefined(
    names: list[str], values: np.ndarray, used: np.ndarray, index: pd.Index, notes: Notes
) -> None:
    finite = np.isfinite(values)
    if not finite.all() and (bad := ~finite & used).any():
        term, row = np.argwhere(bad)[0]
        notes.add("undefined", f"{quoted(names[term])} is {values[term, row]} in row {index[row]}.")
