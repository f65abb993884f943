"""From a formula and a table to a `Fit`."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from jaxblr.core.limits import MAX_CHAINS, MAX_DRAWS
from jaxblr.linalg import triangle as triangles
from jaxblr.parallel.blocks import take
from jaxblr.tables.columns import Style
from jaxblr.tables.conjugate import Conjugate
from jaxblr.tables.design import Design, Rows
from jaxblr.tables.exact_priors import conjugate_posterior
from jaxblr.tables.files import File, as_file, open_table
from jaxblr.tables.formula import Formula, columns_of, parse_formula
from jaxblr.tables.groups import Groups
from jaxblr.tables.learning import NO_ROWS, learn_design
from jaxblr.tables.meaning import check_meaning
from jaxblr.tables.priors import Prior
from jaxblr.tables.problems import (
    MAX_NUMBERS,
    InputError,
    Notes,
    check_limit,
    listed,
    quoted,
)
from jaxblr.tables.ragged import Accumulator
from jaxblr.tables.sources import Chunks, Table, whole
from jaxblr.tables.totals import Totals

if TYPE_CHECKING:
    from jaxblr.tables.averaged import Averaged
    from jaxblr.tables.sampled import Sampled


class Source(NamedTuple):
    """The columns of a table that a model reads."""

    chunks: Chunks
    style: Style
    file: File | None = None
    """The file that is read again on each pass, if there is one."""

    def rows(
        self, design: Design, groups: Groups, notes: Notes, grow: bool = False
    ) -> Iterator[Rows]:
        """The matrices. With `grow` they are for a fit, which may meet new groups."""
        totals = Totals() if grow else None
        for chunk in self.chunks():
            group = groups.locate(chunk, notes, grow)
            yield from design.rows(chunk, group, self.style, notes, totals=totals)
        if totals:
            totals.check()

    def check_unchanged(self, design: Design, by: Sequence[str], digest: int | None) -> None:
        """Refuse a file that no longer has the digest that it had when it was fitted."""
        if self.file is None:
            return
        notes = Notes(digests=True)
        with contextlib.suppress(InputError):
            collections.deque(self.rows(design, Groups(by), notes, grow=True), 0)
        if notes.digest != digest:
            raise InputError(
                f"{quoted(self.file.path)} has changed since it was fitted. Fit it again."
            )


def needed(design: Design, by: Sequence[str], responses: bool = True) -> list[str]:
    formula = design.formula
    names = columns_of([*(formula.responses if responses else ()), *formula.predictors])
    return list(dict.fromkeys([*names, *by, *filter(None, [design.precision])]))


def open_source(
    data: Any, names: list[str], by: Sequence[str], notes: Notes, reading: Mapping[str, Any]
) -> Source:
    """`reading` is how the file of an earlier fit was read."""
    return _source(data, open_table(data, names, reading), names, by, notes)


def _source(data: Any, table: Table, names: list[str], by: Sequence[str], notes: Notes) -> Source:
    for remark in table.remarks:
        notes.add(remark, remark)
    return Source(table.select(names, by), table.style, as_file(data))


def _with_others(formula: Formula, table: Table, special: list[str]) -> Formula:
    """Expand `.`. A column that the formula names, if only to remove it, goes by that spelling."""
    named = list(dict.fromkeys([*special, *columns_of(formula.parts.values())]))
    spelled = dict(zip(table.locate(named), named, strict=True))
    others = (spelled.get(position, name) for position, name in table.variables.items())
    return parse_formula(formula.text, [name for name in others if name not in special])


def prepare(
    text: str, data: Any, by: list[str], precision: str | None, notes: Notes
) -> tuple[Design, Source]:
    """Check the formula, find its columns, and learn the design."""
    for what, given in [*(("by", name) for name in by), ("precision", precision)]:
        if not isinstance(given, str) and (what == "by" or given is not None):
            raise InputError(
                f"{what} must be the name of a column, not a {type(given).__name__}. Put the "
                "values in the table, and give their name."
            )
    if len(set(by)) < len(by):
        raise InputError(f"by must name each column once, not {listed(by)}.")
    formula = parse_formula(text)
    check_meaning(formula)
    table = open_table(data, needed(Design(formula, precision, {}, {}, {}), by))
    if formula.has_dot:
        special = [*columns_of(formula.responses), *by, *filter(None, [precision])]
        formula = _with_others(formula, table, special)
    if not formula.terms:
        raise InputError("The formula has no terms. For a mean alone, write 'y ~ 1'.")
    for name in set(by) & set(columns_of([*formula.responses, *formula.predictors])):
        raise InputError(f"{quoted(name)} is constant in each group. Take it out of the formula.")
    source = _source(data, table, needed(Design(formula, precision, {}, {}, {}), by), by, notes)
    if formula.learns:
        frame = whole(source.chunks)
        source = source._replace(chunks=lambda: iter([frame]), file=None)
    return learn_design(formula, precision, by, source.chunks, source.style, notes), source


@dataclass(frozen=True)
class Sampling:
    """How MCMC is run, where the prior calls for it."""

    seed: int = 0
    chains: int = 4
    draws: int = 1000

    def __post_init__(self) -> None:
        limits = ("seed", 0, 2**32 - 1), ("chains", 1, MAX_CHAINS), ("draws", 10, MAX_DRAWS)
        for name, least, most in limits:
            value = getattr(self, name)
            if not isinstance(value, int | np.integer) or not least <= value <= most:
                raise InputError(
                    f"{name} must be a whole number from {least} to the limit of {most:,}, "
                    f"not {value}."
                )
            object.__setattr__(self, name, int(value))


def fit_conjugate(
    design: Design,
    prior: Prior,
    groups: Groups,
    source: Source,
    notes: Notes,
    earlier: Conjugate | None = None,
) -> Conjugate:
    """Stream the rows into their groups, which grow and are put in order."""
    accumulator = Accumulator(earlier.statistics if earlier else None)
    for rows in source.rows(design, groups, notes, grow=True):
        accumulator.add(rows)
    statistics = accumulator.total()
    if statistics is None or not triangles.count(statistics.triangle).any():
        raise InputError(NO_ROWS)
    responses = len(design.responses)
    statistics = take(
        statistics, (groups.sort(notes)[:, None] * responses + range(responses)).ravel()
    )
    return conjugate_posterior(prior, design, statistics)


def fit_in_memory(
    design: Design,
    prior: Prior,
    sampling: Sampling,
    groups: Groups,
    source: Source,
    notes: Notes,
    earlier: "Sampled | Averaged | None" = None,
) -> "Sampled | Averaged":
    """Run chains, or average over models, on all rows: the earlier ones too."""
    from jaxblr.tables.averaged import Averaged
    from jaxblr.tables.sampled import Sampled

    if earlier and earlier.rows is None:
        raise InputError(
            "A saved fit by MCMC or averaging holds no rows, so it has no update. Fit all again."
        )
    rows = all_rows(source, design, groups, notes, True)
    rows = join_rows([earlier.rows, rows]) if earlier and earlier.rows else rows
    if not rows.present.any():
        raise InputError(NO_ROWS)
    rows = rows._replace(group=np.append(np.argsort(groups.sort(notes)), -1)[rows.group])
    if prior.average:
        return Averaged.of(prior, design, rows, *astuple(sampling))
    return Sampled.of(prior, rows, *astuple(sampling))


def all_rows(source: Source, design: Design, groups: Groups, notes: Notes, grow: bool) -> Rows:
    """The whole design in memory. One that is too large is refused before it is made."""

    def counted() -> Iterator[pd.DataFrame]:
        numbers = 0
        for chunk in source.chunks():
            numbers += len(chunk) * len(design.terms)
            remedy = "Fit it in parts, or with an exact prior, which keeps no rows."
            check_limit(numbers, MAX_NUMBERS, "rows × columns to hold in memory", remedy)
            yield chunk

    return join_rows(list(source._replace(chunks=counted).rows(design, groups, notes, grow)))


def join_rows(parts: Sequence[Rows]) -> Rows:
    if not parts:
        raise InputError("The table has no rows.")
    X, y, precision, present, group, labels = zip(*parts, strict=True)
    weights = None if precision[0] is None else np.concatenate(precision)
    index = labels[0].append(list(labels[1:]))
    return Rows(np.vstack(X), np.hstack(y), weights, np.hstack(present), np.hstack(group), index)
