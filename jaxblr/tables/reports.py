"""The frames and messages that a `Fit` gives."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxblr.exact import Status
from jaxblr.tables.columns import Style
from jaxblr.tables.design import Rows
from jaxblr.tables.problems import InputError, Notes, counted, listed, quoted, suggestion
from jaxblr.tables.ragged import gather

if TYPE_CHECKING:
    from jaxblr.tables.result import Fit

SUMMARY = ("mean", "std", "lower", "upper")
PREDICTION = (*SUMMARY, "mean_lower", "mean_upper")


def checked_level(level: float) -> float:
    if not isinstance(level, Real) or not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {quoted(level)}.")
    return float(level)


def table(
    fit: "Fit", values: Mapping[str, np.ndarray], names: Sequence[str] = (), kind: str = "term"
) -> pd.DataFrame:
    """One row for each data set, or for each of its `names`."""
    responses, each = fit.design.responses, len(names) or 1
    sets = np.repeat(np.arange(len(fit.posterior.status)), each)
    own: dict[str, Any] = {}
    if len(responses) > 1:
        own["response"] = pd.Index(responses).take(sets % len(responses))
    if names:
        own[kind] = pd.Index(names).take(np.arange(len(sets)) % each)
    own |= {name: np.ravel(column) for name, column in values.items()}
    own["status"] = fit.posterior.status[sets].astype(np.int64)
    labels = {
        unused(name, [*own, "message"], "by_"): column.array.take(sets // len(responses))
        for name, column in fit.groups.frame().items()
    }
    return pd.DataFrame(labels | own)


def unused(name: str, taken: Sequence[str], prefix: str) -> str:
    """`name`, prefixed if a column of the results has it."""
    while name in taken:
        name = prefix + name
    return name


def set_names(fit: "Fit") -> list[str]:
    """What each data set is called."""
    responses = fit.design.responses
    if len(responses) == 1 and fit.groups.by:
        return [", ".join(key) for key in fit.groups.ids]
    return [", ".join([*key, response]) for key in fit.groups.ids for response in responses]


def flag_messages(fit: "Fit") -> list[str]:
    """One sentence for each cause of a flag."""
    status = fit.posterior.status
    names = np.array(set_names(fit) if status.any() else [], object)
    return [
        f"Status {code} for {(status == code).sum():,} of {counted(len(status), 'fit')} "
        f"({listed(names[status == code])}). {Status(code).message}"
        for code in np.unique(status[status != 0]).tolist()
    ]


def title(fit: "Fit", level: float = 0.95) -> str:
    by, responses = fit.groups.by, len(fit.design.responses)
    used = fit.posterior.count.reshape(-1, responses).sum(axis=0).max()
    parts = [counted(used, "row"), f"prior {fit.prior}"]
    if by:
        parts.insert(0, f"{counted(len(fit.groups), 'group')} by {', '.join(by)}")
    if fit.prior.errors.name != "normal":
        parts.append("Student-t errors")
    parts += ["exact" if fit.prior.is_conjugate else "MCMC", f"{100 * level:g}% intervals"]
    return f"{fit.design.formula.text}: {'; '.join(parts)}"


def overview(fit: "Fit", most: int) -> tuple[str, pd.DataFrame, int, list[str]]:
    """A title, the start of the summary, its number of label columns, and closing lines."""
    frame = fit.summary()
    more = [f"... and {len(frame) - most:,} more rows in summary()."] if len(frame) > most else []
    footer = [*more, *fit.notes, *flag_messages(fit)]
    return title(fit), frame.head(most), len(fit.groups.by), footer


def contrast_matrix(weights: Mapping[str, Any], terms: list[str]) -> tuple[list[str], np.ndarray]:
    if not isinstance(weights, Mapping) or not weights:
        raise InputError("A contrast maps terms to weights, as in {'x': 1, 'z': -1}.")
    several = all(isinstance(value, Mapping) for value in weights.values())
    rows = list(weights.values()) if several else [weights]
    C = np.zeros((len(rows), len(terms)))
    for row, own in zip(C, rows, strict=True):
        for term, weight in own.items():
            if term not in terms:
                raise InputError(f"There is no term {quoted(term)}. {suggestion(str(term), terms)}")
            if not isinstance(weight, Real) or not math.isfinite(weight):
                raise InputError(f"The weight of {quoted(term)} must be a finite number.")
            row[terms.index(term)] = weight
    if several:
        return list(map(str, weights)), C
    words = (
        f"{'-' if w < 0 else '+'} {f'{abs(w):g} ' * (abs(w) != 1)}{t}" for t, w in weights.items()
    )
    return [" ".join(words).removeprefix("+ ")], C


def prediction(
    fit: "Fit", chunk: pd.DataFrame, style: Style, level: float, notes: Notes
) -> pd.DataFrame:
    """Predictions for one chunk, with its index. Several responses stand side by side."""
    responses = fit.design.responses
    values = np.full((len(responses), len(PREDICTION), len(chunk)), np.nan)
    status = np.full((len(responses), len(chunk)), Status.NONFINITE_INPUT, np.int64)
    start = 0
    for rows in fit.design.rows(chunk, fit.groups.locate(chunk, notes), style, notes, False):
        at = np.flatnonzero(rows.present[0] & np.isfinite(rows.X).all(axis=1))
        for k in range(len(responses) if len(at) else 0):
            sets = rows.group[at] * len(responses) + k
            found = fit.posterior.predict(sets, rows.X[at], gather(rows.precision, at), level)
            values[k][:, start + at] = [found[name] for name in PREDICTION]
            status[k, start + at] = _row_status(fit.posterior.status[sets], rows, at)
        start += len(rows.X)
    columns = {
        f"{response}_{name}" if len(responses) > 1 else name: column
        for response, own, codes in zip(responses, values, status, strict=True)
        for name, column in zip((*PREDICTION, "status"), (*own, codes), strict=True)
    }
    return pd.DataFrame(columns, index=chunk.index)


def _row_status(of_fit: np.ndarray, rows: Rows, at: np.ndarray) -> np.ndarray:
    if rows.precision is None:
        return of_fit
    return np.where(rows.precision[at] >= 0, of_fit, Status.BAD_PRECISION)
