"""`fit`, and the `Fit` that it returns."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxblr.exact import Status
from jaxblr.tables import choosing, display, fitting, reports
from jaxblr.tables.conjugate import Conjugate
from jaxblr.tables.design import Design, Rows
from jaxblr.tables.files import as_file
from jaxblr.tables.fitting import Sampling, Source
from jaxblr.tables.groups import Groups
from jaxblr.tables.priors import Prior, resolve
from jaxblr.tables.problems import InputError, Notes, announce

if TYPE_CHECKING:
    from jaxblr.tables.averaged import Averaged
    from jaxblr.tables.sampled import Sampled


def fit(
    formula: str,
    data: Any,
    by: str | Sequence[str] | None = None,
    *,
    precision: str | None = None,
    prior: Any = None,
    errors: str = "normal",
    average: bool | str | None = None,
    always: str | Sequence[str] | None = None,
    seed: int = 0,
    chains: int = 4,
    draws: int = 1000,
) -> "Fit":
    """One Bayesian regression for each group and response of a table, in float64.

    Args:
        formula: Such as `"y ~ x * kind + log(z)"`. Several responses are joined by `+`.
        data: A pandas or polars frame, the path of a text, Parquet or Stata file, or a `File`.
        by: The column, or columns, whose labels make the groups.
        precision: A column of known relative precisions: row i has variance σ²/precisionᵢ.
        prior: "reference" (the default), "ridge", "g", "pooled", "variance", "lasso", "horseshoe",
            a name such as "laplace(0, 1)" for every slope, a mapping from terms to such names, or
            a prior object.
        errors: "normal", "student_t(df)", or "student_t" to learn the degrees of freedom.
        average: Average over all subsets of the terms, with this prior over models: "uniform" (or
            True), "bernoulli(0.2)" or "beta_binomial". `prior` is then "g" or "hyper_g".
        always: The terms that are in every model of the average.
        seed, chains, draws: For MCMC, which is used when there is no closed form.

    >>> table = {"x": [0, 1, 2, 3], "y": [1.5, 2.5, 4.5, 7.5]}
    >>> fit("y ~ x", table).summary()["mean"].round(3).tolist()
    [1.0, 2.0]
    """
    file = as_file(data)
    notes, sampling = Notes(digests=file is not None), Sampling(seed, chains, draws)
    by = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]  # type: ignore[list-item]
    design, source = fitting.prepare(formula, data, by, precision, notes)
    prior = resolve(prior, errors, design, average, always)
    result = _fitted(
        design, prior, sampling, Groups(by), source, notes, file.options if file else {}
    )
    announce([*result.notes, *reports.flag_messages(result)])
    return result


def _fitted(
    design: Design,
    prior: Prior,
    sampling: Sampling,
    groups: Groups,
    source: Source,
    notes: Notes,
    reading: Mapping[str, Any],
    earlier: Any = None,
) -> "Fit":
    if prior.method == "exact":
        posterior: Any = fitting.fit_conjugate(design, prior, groups, source, notes, earlier)
    else:
        posterior = fitting.fit_in_memory(design, prior, sampling, groups, source, notes, earlier)
    kept = source if earlier is None else None
    remarks = tuple(notes.messages("left out"))
    return Fit(design, groups, prior, sampling, posterior, remarks, reading, kept, notes.digest)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Posteriors for the groups and responses of a table. Its tables are pandas frames.

    Each table starts with the `by` columns, and with `response` if there are several. `status` is
    a `Status` code, 0 when all is well; `flagged()` explains the others.
    """

    design: Design
    groups: Groups
    prior: Prior
    sampling: Sampling
    posterior: "Conjugate | Sampled | Averaged"
    notes: tuple[str, ...] = ()
    """What was done to the table on the way in, such as leaving rows out."""
    reading: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The options with which its file was read. Later files are read with them too."""
    source: Source | None = None
    digest: int | None = None
    """Of what was read from its file, by which a change to that is noticed."""

    @property
    def terms(self) -> list[str]:
        return list(self.design.terms)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """The posterior `mean`, `std` and central interval of each coefficient.

        An average over models counts it as 0 where it is left out, and adds its `inclusion`.
        """
        found = self.posterior.linear(None, reports.checked_level(level))
        names = [name for name in (*reports.SUMMARY, "inclusion") if name in found]
        return reports.table(self, {name: found[name] for name in names}, self.terms)

    def probability_positive(self) -> pd.DataFrame:
        """The posterior probability that each coefficient is above zero."""
        return reports.table(self, {"probability": self.posterior.positive(None)}, self.terms)

    def contrast(self, weights: Mapping[str, Any], level: float = 0.95) -> pd.DataFrame:
        """A weighted sum of coefficients, `{"x": 1, "z": -1}`, or a mapping of names to several."""
        names, C = reports.contrast_matrix(weights, self.terms)
        found = self.posterior.linear(C, reports.checked_level(level))
        values = {name: found[name] for name in reports.SUMMARY}
        values["probability_positive"] = self.posterior.positive(C)
        return reports.table(self, values, names, "contrast")

    def noise(self, level: float = 0.95) -> pd.DataFrame:
        """The rows used, and the posterior median and interval of σ. Also any learned `df`."""
        found = self.posterior.noise(reports.checked_level(level))
        return reports.table(self, {"rows": self.posterior.count} | found)

    def evidence(self, allow_improper: bool = False) -> pd.DataFrame:
        """The log evidence of each data set, under a conjugate prior.

        A flat intercept and the prior 1/σ² count as having constant 1, as all models share them.
        Flat slopes make the evidence arbitrary, so they are refused unless `allow_improper`.
        """
        if not isinstance(self.posterior, Conjugate):
            raise InputError("The evidence needs a conjugate prior: ridge, g, pooled or an NIG.")
        if not allow_improper and np.max(self.posterior.prior.flat) > self.design.has_intercept:
            raise InputError(
                "Flat priors on slopes leave the evidence undefined. Use a prior such as 'g' or "
                "'ridge', or pass allow_improper=True."
            )
        return reports.table(self, {"log_evidence": self.posterior.evidence()})

    def loo(self, data: Any = None, level: float = 0.95) -> pd.DataFrame:
        """Each row's exact predictive given the others, with its `log_predictive` and `pit`."""
        return choosing.loo(self, data, reports.checked_level(level))

    def loo_score(self, data: Any = None) -> pd.DataFrame:
        """The sum of `log_predictive`, its standard error, and the rows scored and not scored."""
        return choosing.loo_score(self, data)

    def inclusion(self) -> pd.DataFrame:
        """After averaging, the posterior probability that each term of the formula is in."""
        return choosing.inclusion(self)

    def models(self) -> pd.DataFrame:
        """After averaging, the ten most probable models, with Bayes factors against `y ~ 1`."""
        return choosing.models(self)

    def flagged(self) -> pd.DataFrame:
        """The data sets whose status is not 0, each with the cause and the remedy."""
        frame = reports.table(self, {"rows": self.posterior.count}).query("status != 0")
        return frame.assign(message=[Status(code).message for code in frame["status"]])

    def predict(self, data: Any, level: float = 0.95) -> pd.DataFrame:
        """For each row: the `mean`, `std`, `lower` and `upper` of a new response.

        `mean_lower` and `mean_upper` bound the fitted mean. Rows with missing values stay, as NaN.
        """
        notes, level = Notes(), reports.checked_level(level)
        names = fitting.needed(self.design, self.groups.by, responses=False)
        source = fitting.open_source(data, names, self.groups.by, notes, self.reading)
        parts = [reports.prediction(self, c, source.style, level, notes) for c in source.chunks()]
        announce(notes.messages("predicted as NaN"))
        return parts[0] if len(parts) == 1 else pd.concat(parts)

    def update(self, data: Any) -> "Fit":
        """A new `Fit` of the earlier rows and these together. They may bring new groups.

        Factor levels and the constants of transforms stay as first learned.
        """
        notes = Notes()
        source, groups = self._open(data, notes), self.groups.copy()
        result = _fitted(
            self.design,
            self.prior,
            self.sampling,
            groups,
            source,
            notes,
            self.reading,
            self.posterior,
        )
        announce([*result.notes, *reports.flag_messages(result)])
        return result

    def _open(self, data: Any, notes: Notes) -> Source:
        names = fitting.needed(self.design, self.groups.by)
        return fitting.open_source(data, names, self.groups.by, notes, self.reading)

    def source_of(self, data: Any) -> Source:
        """The columns of `data`, or else of the table that was fitted."""
        source = self.source if data is None else self._open(data, Notes())
        if source is None:
            raise InputError("A fit that was loaded or updated holds no rows. Pass them as data=.")
        if data is None:
            source.check_unchanged(self.design, self.groups.by, self.digest)
        return source

    def rows(self, data: Any = None) -> Rows:
        """The matrices of `data`, or else of the table that was fitted."""
        kept = getattr(self.posterior, "rows", None)
        if data is None and kept is not None:
            return kept
        return fitting.all_rows(self.source_of(data), self.design, self.groups, Notes(), False)

    def plot(
        self,
        kind: str | None = None,
        *,
        x: str | None = None,
        groups: Any = None,
        terms: str | Sequence[str] | None = None,
        data: Any = None,
        level: float = 0.95,
    ) -> Any:
        """A Matplotlib figure: "line", "coefficients", "prior", "calibration" or "inclusion".

        By default it is a line, or the coefficients if no predictor is a number.
        `x` is the column along a line. `groups` (a label or a list) and `terms` choose what is
        shown. `data` gives the rows for a line or for calibration, in place of those fitted.
        """
        from jaxblr.tables.plots import plot

        return plot(self, kind, x, groups, terms, data, reports.checked_level(level))

    def to_arviz(self, data: Any = None, *, log_likelihood: bool = True) -> Any:
        """Draws with named dimensions, and the log likelihood of each row, for ArviZ."""
        from jaxblr.tables.export import to_arviz

        return to_arviz(self, data, log_likelihood)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, with no rows in it, that `jaxblr.load` reads."""
        from jaxblr.tables.saving import save

        save(self, path)

    def __getstate__(self) -> dict[str, Any]:
        """Between processes, a fit travels without its table."""
        return vars(self) | {"source": None}

    def __repr__(self) -> str:
        title, frame, labels, footer = reports.overview(self, 30)
        lines = map(display.printable, footer)
        return "\n".join([display.printable(title), display.plain_table(frame, labels), *lines])

    def _repr_html_(self) -> str:
        return display.html_report(*reports.overview(self, 30))
