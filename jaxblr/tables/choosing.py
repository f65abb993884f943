"""The frames by which models are chosen: leave-one-out, comparisons and inclusion."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd
from scipy import special

import jaxblr
from jaxblr.core.padding import zeros_after
from jaxblr.exact import Status
from jaxblr.tables import reports
from jaxblr.tables.blocks import float64
from jaxblr.tables.conjugate import Conjugate, common_width, prior_of, with_columns
from jaxblr.tables.design import Rows
from jaxblr.tables.intervals import describe, multiples
from jaxblr.tables.marginality import margins
from jaxblr.tables.problems import MAX_NUMBERS, InputError, announce, check_limit, quoted
from jaxblr.tables.ragged import Accumulator, Padded, padded

if TYPE_CHECKING:
    from jaxblr.tables.result import Fit

_LOO = (*reports.SUMMARY, "log_predictive", "pit")
_SCORE = {"score": "score", "standard_error": "standard_error"}
_COMPARED = ("difference", "difference_error", "log_bayes_factor", "probability")
_COUNTS = {"rows": "num_scored", "unscored": "num_flagged"}


def _loo(prior: Any, X: Any, y: Any, **options: Any) -> tuple:
    t = jaxblr.loo(prior, X, y, **options)
    return t.loc, t.scale, t.df, t.log_prob(y)


def _batches(rows: Rows) -> Iterator[Padded]:
    return padded(rows, few=32)


@float64()
def _run(function: Any, fit: "Fit", batch: Padded) -> Any:
    assert isinstance(fit.posterior, Conjugate)
    width = common_width(fit.posterior.nig) if batch.y.size <= 1024 else len(fit.terms)
    prior = with_columns(prior_of(fit.posterior.prior, batch.sets), width, proper=True)
    X = batch.X if width == len(fit.terms) else zeros_after(batch.X, -1, width)
    return jax.device_get(function(prior, X, batch.y, precision=batch.precision, mask=batch.mask))


def _size(fit: "Fit") -> int:
    return int(fit.posterior.count.sum()) * len(fit.terms)


def has_loo(fit: "Fit") -> bool:
    """Whether leave-one-out is exact, and its rows take little enough memory to load unasked."""
    return isinstance(fit.posterior, Conjugate) and _size(fit) <= MAX_NUMBERS // 10


def _fitted_rows(fit: "Fit", data: Any) -> Rows:
    """The rows of an exact fit."""
    if not isinstance(fit.posterior, Conjugate):
        advice = "Use arviz.loo on to_arviz()." if fit.prior.method == "mcmc" else "See models()."
        raise InputError(f"Leave-one-out needs one model with an exact prior. {advice}")
    check_limit(_size(fit), MAX_NUMBERS, "rows × columns for leave-one-out", "Fit it in parts.")
    rows = fit.rows(data)
    if data is not None and not _give_posterior(rows, fit.posterior):
        raise InputError(
            "Leave-one-out needs the very rows that were fitted, and these are others."
        )
    return rows


def _give_posterior(rows: Rows, posterior: Conjugate) -> bool:
    """Whether these rows, in any order, are those of a posterior."""
    accumulator = Accumulator()
    accumulator.add(rows)
    statistics = accumulator.total()
    if statistics is None or statistics.batch_shape != posterior.status.shape:
        return False
    again = Conjugate.of(posterior.prior, statistics)
    old, new = posterior.marginals, again.marginals
    rounding = 1e-4 * old.scale + 1e-9 * np.abs(old.loc).max(1, keepdims=True)
    same = (np.abs([old.loc - new.loc, old.scale - new.scale]) <= rounding).all((0, 2))
    return bool((same & (again.count == posterior.count))[posterior.status == 0].all())


def loo(fit: "Fit", data: Any, level: float) -> pd.DataFrame:
    rows, responses = _fitted_rows(fit, data), fit.design.responses
    values = np.full((len(responses), len(_LOO), len(rows.X)), np.nan)
    status = np.full(rows.y.shape, Status.NONFINITE_INPUT, np.int64)
    for batch in _batches(rows):
        loc, scale, df, log_predictive = _run(_loo, fit, batch)
        with np.errstate(all="ignore"):
            pit = special.stdtr(df, (batch.y - loc) / scale)
        found = [*describe(loc, scale, *multiples(df, level)).values(), log_predictive, pit]
        member, place = np.nonzero(batch.mask)
        sets, at = batch.sets[member], batch.rows[member, place]
        values[sets % len(responses), :, at] = np.stack(found, -1)[member, place]
        of_row = np.where(np.isnan(loc[member, place]), Status.IMPROPER, 0)
        of_fit = fit.posterior.status[sets]
        status[sets % len(responses), at] = np.where(of_fit, of_fit, of_row)
    return reports.side_by_side(responses, _LOO, values, status, rows.labels)


def _gathered(
    fit: "Fit", parts: Sequence[tuple[np.ndarray, Any]], fields: Mapping[str, str], each: int = 1
) -> dict[str, np.ndarray]:
    """Fields of the results for some data sets, as columns with `each` entries for every one."""
    columns = {}
    for name, field in fields.items():
        columns[name] = np.full((len(fit.posterior.status), each), 0 if name in _COUNTS else np.nan)
        for sets, found in parts:
            columns[name][sets] = np.reshape(getattr(found, field), (len(sets), -1))
    return columns


def loo_score(fit: "Fit", data: Any) -> pd.DataFrame:
    parts = [
        (b.sets, _run(jaxblr.loo_score, fit, b)) for b in _batches(_used(_fitted_rows(fit, data)))
    ]
    return reports.table(fit, _gathered(fit, parts, _SCORE | _COUNTS))


def _used(rows: Rows) -> Rows:
    """Without the rows that no response has, and with 0 for an absent response."""
    at = np.flatnonzero(rows.present.any(axis=0))
    precision = None if rows.precision is None else rows.precision[at]
    y, present = np.where(rows.present, rows.y, 0)[:, at], rows.present[:, at]
    return Rows(rows.X[at], y, precision, present, rows.group[at], rows.labels[at])


def _named(fits: Any) -> dict[str, "Fit"]:
    each = list(fits.values()) if isinstance(fits, Mapping) else fits
    if not (isinstance(each, Sequence) and each) or not all(
        hasattr(fit, "posterior") for fit in each
    ):
        raise InputError("compare takes a list of fits, or a mapping of names to fits.")
    names = list(map(str, fits)) if isinstance(fits, Mapping) else []
    names = names or [fit.design.formula.text for fit in each]
    if len(set(names)) < len(names):
        names = [f"{name}; prior {fit.prior}" for name, fit in zip(names, each, strict=True)]
    if len(set(names)) < len(names):
        raise InputError("Two models have the same formula and prior. Drop one, or name them.")
    return dict(zip(names, each, strict=True))


def _check_same_rows(names: Sequence[str], fits: Sequence["Fit"], rows: Sequence[Rows]) -> None:
    for name, fit, own in zip(names, fits, rows, strict=True):
        pair, first = f"{quoted(names[0])} and {quoted(name)}", rows[0]
        if fit.groups.ids != fits[0].groups.ids:
            raise InputError(f"{pair} have different groups. Give both the same by and table.")
        if own.y.shape[1] != first.y.shape[1]:
            alone = first.labels.symmetric_difference(own.labels, sort=False)
            raise InputError(
                f"{pair} were fitted to different rows, {len(first.X):,} and {len(own.X):,}"
                + (f": only one has row {alone[0]}" if len(alone) else "")
                + ". Drop the rows that have a missing value in any of the models."
            )
        for part in ("group", "present", "y"):
            if not np.array_equal(getattr(own, part), getattr(first, part), equal_nan=True):
                raise InputError(
                    f"{pair} were fitted to different responses or rows. Fit all to the same "
                    "response, with no other transform, on the same rows in the same order."
                )


def compare(fits: "Sequence[Fit] | Mapping[str, Fit]", data: Any = None) -> pd.DataFrame:
    """Exact fits of the same rows side by side, by leave-one-out score and by evidence.

    `difference` is the score less the best in its group. `log_bayes_factor` and `probability` are
    NaN where improper priors leave them undefined. Loaded or updated fits need their `data`.
    """
    names, each = zip(*_named(fits).items(), strict=True)
    rows = [_used(_fitted_rows(fit, data)) for fit in each]
    _check_same_rows(names, each, rows)
    parts = []
    for batches in zip(*map(_batches, rows), strict=True):
        scores = [_run(jaxblr.loo_score, *pair) for pair in zip(each, batches, strict=True)]
        with float64():
            parts.append((batches[0].sets, jax.device_get(jaxblr.compare_models(scores))))
    fields = _SCORE | dict(zip(_COMPARED, _COMPARED, strict=True)) | _COUNTS
    columns = _gathered(each[0], parts, fields, len(each))
    status = np.column_stack([fit.posterior.status for fit in each])
    if (np.isnan(columns["log_bayes_factor"]) & (status == 0)).any():
        reason = "Improper priors leave the Bayes factors undefined, so they are NaN."
        announce([f"{reason} Give every model a prior such as 'g' or 'ridge(1)'."])
    return reports.table(each[0], columns, names, "model", status)


def averaged(fit: "Fit") -> Any:
    if fit.prior.method != "average":
        raise InputError("This needs a fit that averages over models. Set average to 'uniform'.")
    return fit.posterior


def first_columns(fit: "Fit") -> dict[str, int]:
    """Each term of the formula but the intercept, and the place of its first slope."""
    terms = list(fit.design.terms.values())[1:]
    return {term: terms.index(term) for term in dict.fromkeys(terms)}


def prior_share(fit: "Fit") -> float | None:
    """The prior probability that a free term is in; None if interactions make it differ by term."""
    assert fit.prior.average
    if margins(fit.design):
        return None
    name, args = fit.prior.average
    a, b = (*args, 1, 1)[:2]
    return a if name == "bernoulli" else a / (a + b)


def inclusion(fit: "Fit") -> pd.DataFrame:
    found, terms = averaged(fit), first_columns(fit)
    values = {"probability": found.average.inclusion, "mcse": found.average.mcse}
    columns = {name: found.shown(x[:, list(terms.values())]) for name, x in values.items()}
    return reports.table(fit, columns, list(terms))


def models(fit: "Fit") -> pd.DataFrame:
    found, terms = averaged(fit), first_columns(fit)
    held = found.average.best_models[..., list(terms.values())]
    distinct, at = np.unique(held.reshape(-1, len(terms)), axis=0, return_inverse=True)
    texts = np.array([" + ".join(np.array(list(terms))[own]) or "1" for own in distinct], object)
    columns = {
        "model": np.where(found.status[:, None] == 0, texts[at.reshape(held.shape[:2])], None),
        "probability": found.shown(found.average.best_probability),
        "log_bayes_factor": found.shown(found.average.best_log_bayes_factor),
    }
    frame = reports.table(fit, columns, range(1, held.shape[1] + 1), "rank")
    return frame[(frame["rank"] == 1) | np.isfinite(frame["log_bayes_factor"])].reset_index(
        drop=True
    )
