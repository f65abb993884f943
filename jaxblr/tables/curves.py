"""The numbers behind the plots."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxblr import exact
from jaxblr.linalg.triangle import pivots
from jaxblr.parallel.blocks import take
from jaxblr.tables import choosing, columns
from jaxblr.tables.blocks import float64
from jaxblr.tables.columns import Style
from jaxblr.tables.conjugate import Conjugate, prior_of
from jaxblr.tables.design import Rows
from jaxblr.tables.fitting import join_rows
from jaxblr.tables.formula import columns_of
from jaxblr.tables.intervals import Columns
from jaxblr.tables.priors import FLAT, SHRINKING, is_named
from jaxblr.tables.problems import InputError, Notes, quoted, suggestion

if TYPE_CHECKING:
    from jaxblr.tables.result import Fit

_POINTS, _GRID = 2000, 120


class Line(NamedTuple):
    """A group's points, and its predictions along one column."""

    x: np.ndarray
    y: np.ndarray
    grid: np.ndarray
    bands: Columns


def numeric_columns(fit: "Fit") -> list[str]:
    design = fit.design
    return [name for name in columns_of(design.formula.predictors) if name not in design.levels]


def line_column(fit: "Fit", x: str | None) -> str:
    choices = numeric_columns(fit)
    if not choices:
        raise InputError("A line needs a predictor that is a number or a date.")
    if x is not None and x not in choices:
        raise InputError(f"{quoted(x)} is not a numeric predictor. {suggestion(x, choices)}")
    return x or choices[0]


def _some_rows(fit: "Fit", groups: list[int], data: Any) -> tuple[pd.DataFrame, np.ndarray]:
    """A random sample of each group's rows, numbers parsed, in bounded memory."""
    source, rng = fit.source_of(data), np.random.default_rng(0)
    frame, draws = pd.DataFrame(), pd.DataFrame()
    for chunk in source.chunks():
        own = pd.DataFrame(
            {"group": fit.groups.locate(chunk, Notes()), "u": rng.random(len(chunk))}
        )
        wanted = own["group"].isin(groups).to_numpy()
        chunk = chunk[wanted].copy()
        for name, kind in fit.design.kinds.items():
            if kind != "factor":
                chunk[name] = columns.numbers(chunk[name], kind, source.style)
        frame = pd.concat([frame, chunk], ignore_index=True) if len(frame) else chunk
        draws = pd.concat([draws, own[wanted]], ignore_index=True)
        kept = (draws.groupby("group")["u"].rank() <= _POINTS).to_numpy()
        frame, draws = frame[kept], draws[kept]
    return frame, draws["group"].to_numpy()


def lines(fit: "Fit", sets: list[int], x: str, data: Any, level: float) -> list[Line | None]:
    """Other columns are held at their median or commonest level, and the points moved to match."""
    responses = len(fit.design.responses)
    frame, group = _some_rows(fit, [own // responses for own in sets], data)
    kinds = {name: k if k == "factor" else "number" for name, k in fit.design.kinds.items()}
    design = dataclasses.replace(fit.design, kinds=kinds)  # type: ignore[arg-type]

    def matrices(part: pd.DataFrame) -> Rows:
        return join_rows(list(design.rows(part, np.zeros(len(part), int), Style(), Notes())))

    def line(own: int) -> Line | None:
        part = frame[group == own // responses]
        if not len(part) or not len(part := part[matrices(part).present[own % responses]]):
            return None
        grid = np.linspace(part[x].min(), part[x].max(), _GRID)
        held = pd.DataFrame({x: np.append(part[x], grid)})
        for name in part.columns.drop(x):
            values = part[name]
            is_number = name in design.kinds and name not in design.levels
            held[name] = values.median() if is_number else values.mode().get(0)
        rows, moved = matrices(part), matrices(held)
        both, n = join_rows([rows, moved]), len(part)
        found = fit.posterior.predict(np.full(len(both.X), own), both.X, both.precision, level)
        shift = np.nan_to_num(found["mean"][n : 2 * n] - found["mean"][:n])
        y = rows.y[own % responses] + shift
        return Line(part[x].to_numpy(), y, grid, take(found, slice(2 * n, None)))

    return [line(own) for own in sets]


class Densities(NamedTuple):
    grid: np.ndarray
    posterior: np.ndarray
    prior: np.ndarray | None
    remark: str


def densities(fit: "Fit", own: int, terms: list[int]) -> list[Densities]:
    """The prior and posterior of some coefficients of one data set."""
    posterior = fit.posterior
    if fit.prior.average:
        raise InputError("An average over models has a spike at 0, and no density. Plot inclusion.")
    if posterior.status[own]:
        raise InputError(f"That fit is flagged. {exact.Status(posterior.status[own]).message}")
    wide = take(posterior.linear(None, 0.999), own)
    reach = wide["upper"] - wide["lower"]
    grid = np.linspace(wide["lower"] - reach, wide["upper"] + reach, 600)
    with float64():
        if isinstance(posterior, Conjugate):
            return _exact_densities(posterior, own, grid, terms)
        from scipy.stats import gaussian_kde

        from jaxblr.mcmc.densities import as_density
        from jaxblr.tables.sampled import Sampled, distribution

        assert isinstance(posterior, Sampled)
        found = []
        for j in terms:
            after = gaussian_kde(posterior.beta[own, ..., j].ravel())(grid[:, j])
            part = fit.prior.columns[j] if fit.prior.columns else None
            if part is None or part == FLAT or is_named(part, *SHRINKING):
                remark = f"{part.name} prior" if part else ""
                found.append(Densities(grid[:, j], after, None, remark))
                continue
            law = distribution(part)
            before = np.exp(
                as_density(law, "beta").astype(np.float64).log_prob(jnp.asarray(grid[:, j]))
            )
            found.append(Densities(grid[:, j], after, before, ""))
        return found


def _exact_densities(
    posterior: Conjugate, own: int, grid: np.ndarray, terms: list[int]
) -> list[Densities]:
    nig, prior = take(posterior.nig, own), prior_of(posterior.prior, np.array(own))
    after = np.exp(exact.coefficients(nig).log_prob(grid))
    # One made-up row for each flat coefficient makes the prior proper, and leaves the others alone.
    flat = np.asarray(pivots(prior.triangle)) == 0
    filled = exact.update(prior, np.eye(len(flat)), np.zeros(len(flat)), mask=flat)
    given = None if filled.a > 0 and filled.b > 0 else nig.b / nig.a
    before = np.exp(exact.coefficients(filled, sigma2=given).log_prob(grid))
    remark = "" if given is None else "prior at the fitted σ"
    return [
        Densities(
            grid[:, j], after[:, j], *((None, "flat prior") if flat[j] else (before[:, j], remark))
        )
        for j in terms
    ]


def predictive_ranks(fit: "Fit", data: Any) -> tuple[np.ndarray, str]:
    """The predictive CDF at each response, which is uniform for a calibrated model."""
    if data is None and choosing.has_loo(fit):
        ranks = fit.loo().filter(regex="(^|_)pit$").to_numpy().ravel()
        return ranks[np.isfinite(ranks)], "rows, each left out"
    responses, found = len(fit.design.responses), [np.empty(0)]
    for rows in fit.source_of(data).rows(fit.design, fit.groups, Notes()):
        for k, present in enumerate(rows.present):
            if len(at := np.flatnonzero(present)):
                sets, precision = rows.group[at] * responses + k, take(rows.precision, at)
                y = rows.y[k, at]
                found.append(fit.posterior.predict(sets, rows.X[at], precision, 0.5, y)["cdf"])
    ranks = np.concatenate(found)
    return ranks[np.isfinite(ranks)], "fitted rows" if data is None else "given rows"
