"""From a formula and a table to a `Fit`."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxblr.linalg import triangle as triangles
from jaxblr.parallel.blocks import take
from jaxblr.tables.columns import Style
from jaxblr.tables.conjugate import Conjugate
from jaxblr.tables.design import Design, Rows
from jaxblr.tables.exact_priors import conjugate_posterior
from jaxblr.tables.files import open_table
from jaxblr.tables.formula import columns_of, parse_formula
from jaxblr.tables.groups import Groups
from jaxblr.tables.learning import learn_design
from jaxblr.tables.priors import Prior
from jaxblr.tables.problems import InputError, Notes, listed, quoted
from jaxblr.tables.ragged import Accumulator
from jaxblr.tables.sources import Chunks, whole

if TYPE_CHECKING:
    from jaxblr.tables.averaged import Averaged
    from jaxblr.tables.sampled import Sampled

_NO_ROWS = "No row can be fitted: each has a missing value or a precision of 0."


class Source(NamedTuple):
    """The columns of a table that a model reads."""

    chunks: Chunks
    style: Style

    def rows(
        self, design: Design, groups: Groups, notes: Notes, grow: bool = False
    ) -> Iterator[Rows]:
        for chunk in self.chunks():
            yield from design.rows(chunk, groups.locate(chunk, notes, grow), self.style, notes)


def needed(design: Design, by: Sequence[str], responses: bool = True) -> list[str]:
    formula = design.formula
    names = columns_of([*(formula.responses if responses else ()), *formula.predictors])
    return list(dict.fromkeys([*names, *by, *filter(None, [design.precision])]))


def open_source(data: Any, names: list[str], by: Sequence[str], notes: Notes) -> Source:
    table = open_table(data, names)
    for remark in table.remarks:
        notes.add(remark, remark)
    return Source(table.select(names, by), table.style)


def prepare(
    text: str, data: Any, by: list[str], precision: str | None, notes: Notes
) -> tuple[Design, Source]:
    """Check the formula, find its columns, and learn the design."""
    if len(set(by)) < len(by) or not all(isinstance(name, str) for name in by):
        raise InputError(f"by must name each column once, not {listed(by)}.")
    formula = parse_formula(text)
    names = needed(Design(formula, precision, {}, {}, {}), by)
    if formula.has_dot:
        table = open_table(data, names)
        special = [*columns_of(formula.responses), *by, *filter(None, [precision])]
        spelled = dict(zip(table.locate(names), names, strict=True))
        others = [spelled.get(position, name) for position, name in enumerate(table.names)]
        formula = parse_formula(text, [name for name in others if name and name not in special])
        names = needed(Design(formula, precision, {}, {}, {}), by)
    if not formula.terms:
        raise InputError("The formula has no terms. For a mean alone, write 'y ~ 1'.")
    for name in set(by) & set(columns_of([*formula.responses, *formula.predictors])):
        raise InputError(f"{quoted(name)} is constant in each group. Take it out of the formula.")
    source = open_source(data, names, by, notes)
    if formula.learns:
        frame = whole(source.chunks)
        source = source._replace(chunks=lambda: iter([frame]))
    return learn_design(formula, precision, by, source.chunks, source.style, notes), source


@dataclass(frozen=True)
class Sampling:
    """How MCMC is run, where the prior calls for it."""

    seed: int = 0
    chains: int = 4
    draws: int = 1000

    def __post_init__(self) -> None:
        for name, least in (("seed", 0), ("chains", 1), ("draws", 10)):
            value = getattr(self, name)
            if not isinstance(value, int | np.integer) or not least <= value < 2**32:
                raise InputError(f"{name} must be a whole number from {least} to 2³², not {value}.")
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
        raise InputError(_NO_ROWS)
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
        raise InputError(_NO_ROWS)
    rows = rows._replace(group=np.append(np.argsort(groups.sort(notes)), -1)[rows.group])
    if prior.average:
        return Averaged.of(prior, design, rows, *astuple(sampling))
    return Sampled.of(prior, rows, *astuple(sampling))


def all_rows(source: Source, design: Design, groups: Groups, notes: Notes, grow: bool) -> Rows:
    """The whole design in memory."""
    return join_rows(list(source.rows(design, groups, notes, grow)))


def join_rows(parts: Sequence[Rows]) -> Rows:
    if not parts:
        raise InputError("The table has no rows.")
    X, y, precision, present, group, labels = zip(*parts, strict=True)
    weights = None if precision[0] is None else np.concatenate(precision)
    index = labels[0].append(list(labels[1:]))
    return Rows(np.vstack(X), np.hstack(y), weights, np.hstack(present), np.hstack(group), index)
