"""From rows of a table to the matrices of a regression, the same way every time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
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
from jaxblr.tables.formula import Formula, columns_of
from jaxblr.tables.problems import (
    MAX_COLUMNS,
    MAX_LEVELS,
    InputError,
    Notes,
    check_limit,
    quoted,
    suggestion,
)
from jaxblr.tables.sources import Chunks

INTERCEPT = "Intercept"
_MATRIX_SIZE = 2**22
# Formulaic drops a column named "1" and a level that begins with "__", so all get a prefix.
_MARK = "\ue000"


class Rows(NamedTuple):
    """Some rows as numbers. `present` tells, for each response, which have all that it needs."""

    X: np.ndarray
    y: np.ndarray
    precision: np.ndarray | None
    present: np.ndarray
    group: np.ndarray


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

    @cached_property
    def terms(self) -> dict[str, str]:
        """The name of each column of X, and the term of the formula that it comes from."""
        numbers = dict.fromkeys(self.kinds, np.full(1, np.nan))
        values = self._values(numbers, dict.fromkeys(self.levels, np.zeros(1, np.intp)))

        def width(part: Expression) -> int:
            if self._is_factor(part):
                return len(self.levels[part.columns[0]])
            value = values[part.label]
            return len(value) if isinstance(value, dict) else np.size(value)

        remedy = "Use fewer interactions, or make a factor with many levels the by column."
        what = "columns in the design"
        # Coding drops at most half of each factor's levels, so this bounds the size from below.
        widths = [[(width(part), self._is_factor(part)) for part in t] for t in self.formula.terms]
        least = sum(math.prod(n - is_factor for n, is_factor in term) for term in widths)
        largest = max(math.prod(n for n, _ in term) for term in widths)
        check_limit(max(least, largest / 4), MAX_COLUMNS, what, remedy)
        structure = self._matrix(values, 1).model_spec.structure
        names = [
            (name.replace(_MARK, ""), ":".join(part.label for part in term) or INTERCEPT)
            for term, encoded in zip(self.formula.terms, structure, strict=True)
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
    ) -> Iterator[Rows]:
        """A chunk as matrices of a bounded size. Rows of group -1 are absent."""
        step = max(1024, _MATRIX_SIZE // len(self.terms))
        for start in range(0, len(chunk), step):
            part = slice(start, start + step)
            yield self._rows(chunk.iloc[part], group[part], style, notes, responses)

    def _rows(
        self, chunk: pd.DataFrame, group: np.ndarray, style: Style, notes: Notes, responses: bool
    ) -> Rows:
        numbers = self._numbers(chunk, style)
        gaps = {name: np.isnan(values) for name, values in numbers.items()}
        gaps |= {name: columns.missing(chunk[name]) for name in chunk if name not in numbers}
        notes.count_missing(gaps)
        complete, present = _complete(self.formula, self.precision, gaps, group >= 0, responses)
        used = present.any(axis=0)
        codes = {name: self._codes(chunk[name], used, notes) for name in self.levels}
        X = np.asarray(self._matrix(self._values(numbers, codes), len(chunk)), np.float64)
        if responses:
            y = np.stack([_response(part, numbers, self.state) for part in self.formula.responses])
        else:
            y, present = np.empty((0, len(chunk))), complete[None]
        for names, values in ((list(self.terms), X.T), (self.responses, y)):
            _mention_undefined(names, values, present if values is y else used, chunk.index, notes)
        return Rows(X, y, numbers.get(self.precision or ""), present, group)

    def _numbers(self, chunk: pd.DataFrame, style: Style) -> dict[str, np.ndarray]:
        return {
            name: columns.numbers(chunk[name], kind, style)
            for name, kind in self.kinds.items()
            if kind != "factor" and name in chunk
        }

    def _is_factor(self, part: Expression) -> bool:
        return bool(part.coding) or (part.is_column and self.kinds[part.label] == "factor")

    def _codes(self, column: pd.Series, used: np.ndarray, notes: Notes) -> np.ndarray:
        levels = self.levels[str(column.name)]
        own, texts = columns.labels(column, notes)
        codes = np.append(pd.Index(levels).get_indexer(texts), -1)[own]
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
            if not self._is_factor(part):
                return part.evaluate(numbers, self.state)
            levels = self.levels[part.columns[0]]
            baseline = part.baseline or levels[0]
            if baseline not in levels:
                choices = suggestion(baseline, levels)
                raise InputError(f"{quoted(part.label)} names no level of the table. {choices}")
            coding = (
                SumContrasts() if part.coding == "Sum" else TreatmentContrasts(_MARK + baseline)
            )
            marked = [_MARK + level for level in levels]
            return C(pd.Categorical.from_codes(codes[part.columns[0]], marked), coding)

        return {part.label: value(part) for part in self.formula.predictors}

    def _matrix(self, values: dict[str, Any], rows: int) -> Any:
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


def _response(part: Expression, numbers: dict[str, np.ndarray], state: dict[str, Any]) -> Any:
    values = part.evaluate(numbers, state)
    if isinstance(values, dict) or np.ndim(values) != 1:
        raise InputError(f"The response {quoted(part.label)} must be a single column.")
    return values


def _complete(
    formula: Formula,
    precision: str | None,
    gaps: Mapping[str, np.ndarray],
    grouped: np.ndarray,
    responses: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have every predictor, and those that also have each response."""

    def having(names: Sequence[str | None], rows: np.ndarray) -> np.ndarray:
        for name in names:
            rows = rows & ~gaps[name] if name and name in gaps else rows
        return rows

    complete = having([*columns_of(formula.predictors), precision], grouped)
    each = [having(part.columns, complete) for part in formula.responses] if responses else []
    return complete, np.stack(each or [complete])


def _mention_undefined(
    names: list[str], values: np.ndarray, used: np.ndarray, index: pd.Index, notes: Notes
) -> None:
    finite = np.isfinite(values)
    if not finite.all() and (bad := ~finite & used).any():
        term, row = np.argwhere(bad)[0]
        notes.add("undefined", f"{quoted(names[term])} is {values[term, row]} in row {index[row]}.")


def learn_design(
    formula: Formula,
    precision: str | None,
    by: Sequence[str],
    chunks: Chunks,
    style: Style,
    notes: Notes,
) -> Design:
    """Read as much of a table as its design depends on. A formula that `learns` needs one chunk."""
    parts = formula.predictors
    computed = [part for part in parts if not part.is_column and not part.coding]
    numeric = [*columns_of([*formula.responses, *computed]), *([precision] if precision else [])]
    undecided = list(dict.fromkeys(numeric + [part.label for part in parts if part.is_column]))
    seen: dict[str, dict[str, None]] = {part.columns[0]: {} for part in parts if part.coding}
    declared: dict[str, list[str]] = {}
    design = Design(formula, precision, {}, {}, {})
    for chunk in chunks():
        for name in undecided:
            if kind := columns.kind_of(chunk[name], style, name not in numeric):
                design.kinds[name] = kind
                if kind == "factor":
                    seen.setdefault(name, {})
        undecided = [name for name in undecided if name not in design.kinds]
        if not (seen or undecided or formula.learns):
            break
        # Levels and constants come from the rows that will be fitted.
        gaps = {name: columns.missing(chunk[name]) for name in chunk}
        grouped = ~np.any([np.zeros(len(chunk), bool), *(gaps[name] for name in by)], axis=0)
        used = _complete(formula, precision, gaps, grouped)[1].any(axis=0)
        for name, levels in seen.items():
            levels.update(dict.fromkeys(columns.labels(chunk[name][used], notes)[1]))
            remedy = "Make it the by column, or correct it if it should hold numbers."
            check_limit(len(levels), MAX_LEVELS, f"levels in column {quoted(name)}", remedy)
            if chunk[name].dtype == "category":
                declared[name] = list(map(columns.label, chunk[name].cat.categories))
        if formula.learns and not undecided:
            if not used.any():
                raise InputError("Every row has a missing value.")
            numbers = design._numbers(chunk[used], style)
            for part in (*formula.responses, *computed):
                part.evaluate(numbers, design.state)
    if undecided:
        raise InputError(f"Column {quoted(undecided[0])} has no values.")
    for name, levels in seen.items():
        if len(levels) < 2:
            raise InputError(
                f"The factor {quoted(name)} has {'one level' if levels else 'no level'} among the "
                "complete rows, and needs two. Leave it out of the formula."
            )
        texts = sorted(levels)
        ordered = [texts[position] for position in np.argsort(columns.ranks(texts), kind="stable")]
        design.levels[name] = [
            t for t in dict.fromkeys(declared.get(name, []) + ordered) if t in levels
        ]
        columns.mention_lookalikes(name, texts, notes)
    return design
