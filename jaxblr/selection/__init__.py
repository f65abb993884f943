"""Choosing among priors, models and predictors."""

from jaxblr.selection.comparison import Comparison, LooScore, compare_models, loo_score
from jaxblr.selection.empirical import FittedPrior, fit_prior
from jaxblr.selection.leave_one_out import loo

__all__ = [
    "Comparison",
    "FittedPrior",
    "LooScore",
    "compare_models",
    "fit_prior",
    "loo",
    "loo_score",
]
