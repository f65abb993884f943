"""The frames and messages that a `Fit` gives."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxblr.exact import Status
from jaxblr.parallel.blocks import take
from jaxblr.tables.columns import Style
from jaxblr.tables.problems import InputError, Notes, counted, listed, quoted, suggestion

if TYPE_CHECKING:
    from jaxblr.tables.result import Fit

SUMMARY = ("mean", "std", "lower", "upper")
PREDICTION = (*SUMMARY, "mean_lower", "mean_upper")


def checked_level(level: float) -> float:
    if not isinstance(level, Real) or not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {quoted(level)}.")
    return float(level)


def table(
    fit: "Fit",
    values: Mapping[str, np.ndarray],
    names: Sequence[Any] = (),
    kind: str = "term",
    status: np.ndarray | None = None,
) -> pd.DataFrame:
    """One row for each data set, or for each of its `names`, which may have their own `status`."""
    responses, each = fit.design.responses, len(names) or 1
    status = fit.posterior.status if status is None else status
    sets = np.repeat(np.arange(len(fit.posterior.status)), each)
    own: dict[str, Any] = {}
    if len(responses) > 1:
        own["response"] = pd.Index(responses).array.take(sets % len(responses))
    if names:
        own[kind] = pd.Index(names).array.take(np.arange(len(sets)) % each)
    own |= {name: np.array(column).ravel() for name, column in values.items()}
    own["status"] = (status[sets] if status.ndim == 1 else status.ravel()).astype(np.int64)
    labels = {
        unused(name, [*own, "message"], "by_"): column.take(sets // len(responses))
        for name, column in fit.groups.columns().items()
    }
    return pd.DataFrame(labels | own, copy=False)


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
    methods = {"exact": "exact", "mcmc": "MCMC", "average": f"{fit.prior.average} model average"}
    parts += [methods[fit.prior.method], f"{100 * level:g}% intervals"]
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
    values = np.empty((len(responses), len(PREDICTION), len(chunk)))
    status = np.empty((len(responses), len(chunk)), np.int64)
    stop = 0
    for rows in fit.design.rows(chunk, fit.groups.locate(chunk, notes), style, notes, False):
        part = slice(stop, stop := stop + len(rows.X))
        at: Any = slice(None)
        if not (rows.present.all() and np.isfinite(rows.X).all()):
            at = np.flatnonzero(rows.present[0] & np.isfinite(rows.X).all(axis=1))
            values[..., part], status[:, part] = np.nan, Status.NONFINITE_INPUT
        X, precision, group = take((rows.X, rows.precision, rows.group), at)
        for k in range(len(responses) if len(X) else 0):
            sets = group if len(responses) == 1 else group * len(responses) + k
            found = fit.posterior.predict(sets, X, precision, level)
            for into, name in zip(values[k, :, part], PREDICTION, strict=True):
                into[at] = found[name]
            codes = fit.posterior.status.take(sets)
            if precision is not None:
                codes[~(precision >= 0)] = Status.BAD_PRECISION
            status[k, part][at] = codes
    return side_by_side(responses, PREDICTION, values, status, chunk.index)


def side_by_side(
    responses: list[str], names: Sequence[str], values: np.ndarray, status: np.ndarray, index: Any
) -> pd.DataFrame:
    """One row for each row of a table, from `values` shaped `(responses, names, rows)`."""
    columns = {
        f"{response}_{name}" if len(responses) > 1 else name: column
        for response, own, codes in zip(responses, values, status, strict=True)
        for name, column in zip((*names, "status"), (*own, codes), strict=True)
    }
    return pd.DataFrame(columns, index=index, copy=False)
