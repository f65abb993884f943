"""What a design learns from its table: the kinds of columns, levels and constants."""

from collections.abc import Sequence

import numpy as np

from jaxblr.tables import columns
from jaxblr.tables.columns import Style
from jaxblr.tables.design import Design, rows_that_count
from jaxblr.tables.formula import Formula, columns_of
from jaxblr.tables.problems import MAX_LEVELS, InputError, Notes, check_limit, quoted
from jaxblr.tables.sources import Chunks

NO_ROWS = "No row can be fitted: each has a missing value or a precision of 0."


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
        weights = columns.numbers(chunk[precision], "amount", style) if precision else None
        used = rows_that_count(design, gaps, grouped, weights)[1].any(axis=0)
        for name, levels in seen.items():
            texts = columns.labels(chunk[name][used], notes)[1]
            levels.update(dict.fromkeys(columns.respelled(texts, levels)))
            remedy = "Make it the by column, or correct it if it should hold numbers."
            check_limit(len(levels), MAX_LEVELS, f"levels in column {quoted(name)}", remedy)
            if chunk[name].dtype == "category":
                declared[name] = list(map(columns.label, chunk[name].cat.categories))
        if formula.learns and not undecided:
            if not used.any():
                raise InputError(NO_ROWS)
            numbers = design.numbers(chunk, style)
            fitted = {name: values[used] for name, values in numbers.items()}
            for part in (*formula.responses, *computed):
                part.evaluate(fitted, design.state)
                part.admit(numbers, design.state)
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
