"""The options that are both flags of the command and keys of a config."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from cyclopts import Parameter

Plot = Literal["line", "coefficients", "prior", "calibration", "inclusion"]


@Parameter(name="*", group="Reading")
@dataclass(kw_only=True)
class Reading:
    """How a text file is spelled.

    Parameters
    ----------
    sep
        The field separator, or "tab". By default it is taken from the header.
    decimal
        The decimal mark, if it is not a point.
    thousands
        The mark between groups of digits.
    date_format
        The form of dates that are not YYYY-MM-DD, in the codes of strptime.
    encoding
        The text encoding, if it is not UTF-8.
    missing
        Text that marks a missing value, in place of NA, N/A, NaN and NULL. Repeat for several.
    """

    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    encoding: str | None = None
    missing: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None


@Parameter(name="*", group="Model")
@dataclass(kw_only=True)
class Model:
    """What is fitted, beside the formula.

    Parameters
    ----------
    by
        Fit each group of this column on its own. Repeat for several columns.
    precision
        A column of weights: known relative precisions.
    prior
        reference (the default), ridge, g, pooled, variance, lasso, horseshoe, a prior for every \
slope such as "laplace(0, 1)", or TERM=PRIOR. Repeat for several terms.
    errors
        normal, "student_t(4)", or student_t to learn the degrees of freedom.
    average
        Average over all subsets of the terms, with this prior over models: uniform, \
"bernoulli(0.2)" or beta_binomial. The prior is then g (the default) or hyper_g.
    always
        A term that is in every model of the average. Repeat for several.
    level
        The probability of each interval.
    chains
        Chains, where the prior needs MCMC.
    draws
        Draws of each chain.
    """

    by: Annotated[list[str], Parameter(show_default=False)] = field(default_factory=list)
    precision: str | None = None
    prior: Annotated[list[str], Parameter(show_default=False)] = field(default_factory=list)
    errors: str = "normal"
    average: str | None = None
    always: Annotated[list[str], Parameter(show_default=False)] = field(default_factory=list)
    level: float = 0.95
    chains: int = 4
    draws: int = 1000
