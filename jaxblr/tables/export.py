"""A `Fit` for ArviZ."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxblr.interop.arviz import assemble, pointwise_log_likelihood
from jaxblr.tables.blocks import float64
from jaxblr.tables.conjugate import Conjugate
from jaxblr.tables.problems import MAX_NUMBERS, InputError, announce, check_limit, listed
from jaxblr.tables.sampled import Sampled

if TYPE_CHECKING:
    from jaxblr.tables.result import Fit


def to_arviz(fit: "Fit", data: Any, log_likelihood: bool) -> Any:
    posterior, responses, sampling = fit.posterior, fit.design.responses, fit.sampling
    if not isinstance(posterior, Conjugate | Sampled):
        raise InputError("An average over models has no draws. Fit one of its models() instead.")
    draws = sampling.chains * sampling.draws
    numbers = len(posterior.status) * draws * len(fit.terms)
    check_limit(numbers, MAX_NUMBERS, "groups × draws × columns", "Fit with fewer draws.")
    if isinstance(posterior, Conjugate):
        beta, sigma2 = map(
            np.asarray, posterior.sample(sampling.seed, sampling.chains, sampling.draws)
        )
        df = np.full_like(sigma2, np.inf)
    else:
        beta, sigma2, df = posterior.beta, posterior.sigma2, posterior.df

    names = np.array([", ".join(key) for key in fit.groups.ids], object)
    kept = np.isfinite(sigma2).reshape(len(names), -1).all(axis=1)
    if not kept.any():
        raise InputError("Every group is flagged and has no draws. See flagged().")
    if not kept.all():
        announce([f"Flagged groups have no draws, and are left out: {listed(names[~kept])}."], 4)
    shown = {"group": bool(fit.groups.by), "response": len(responses) > 1}

    def variable(values: np.ndarray, *core: str) -> tuple[tuple[str, ...], np.ndarray]:
        values = values.reshape(len(names), len(responses), *values.shape[1:])[kept]
        values = values.squeeze(tuple(n for n, has in enumerate(shown.values()) if not has))
        dims = [name for name, is_shown in shown.items() if is_shown]
        return ("chain", "draw", *dims, *core), np.moveaxis(
            values, (len(dims), len(dims) + 1), (0, 1)
        )

    variables = {"beta": variable(beta, "term"), "sigma": variable(np.sqrt(sigma2))}
    if isinstance(posterior, Sampled):
        learned = {
            "df": df if posterior.learns_df else None,
            "global_scale": posterior.global_scale,
        }
        variables |= {name: variable(x) for name, x in learned.items() if x is not None}
    groups: dict[str, Any] = {"posterior": variables, "log_likelihood": {}, "observed_data": {}}
    coords = {"group": list(names[kept]), "response": responses, "term": fit.terms}
    if not log_likelihood:
        return assemble(groups, coords)

    if not isinstance(posterior, Conjugate):
        posterior.check_errors()
    remedy = "Pass log_likelihood=False, or fewer rows as data=."
    check_limit(draws * posterior.count.sum() * (data is None), MAX_NUMBERS, "draws × rows", remedy)
    rows = fit.rows(data)
    check_limit(draws * rows.present.sum(), MAX_NUMBERS, "draws × rows", remedy)
    weight = np.ones(len(rows.X)) if rows.precision is None else rows.precision
    for k, response in enumerate(responses):
        at = np.flatnonzero(rows.present[k] & kept[rows.group] & (weight != 0))
        sets, y = rows.group[at] * len(responses) + k, rows.y[k, at]
        fitted = sum(beta[sets, ..., j].T * column for j, column in enumerate(rows.X[at].T))
        with float64():
            values = pointwise_log_likelihood(fitted, sigma2[sets].T / weight[at], df[sets].T, y)
        dim = f"{response}_row" if len(responses) > 1 else "row"
        # A tree reads "/" as a path, and a variable cannot share the name of a dimension.
        dim, name = (text.replace("/", "∕") for text in (dim, response))
        name += "_" * (name in ("chain", "draw", "row"))
        groups["log_likelihood"][name] = ("chain", "draw", dim), values.swapaxes(0, 1)
        groups["observed_data"][name], coords[dim] = ((dim,), y), list(at)
    return assemble(groups, coords)
