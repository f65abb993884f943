"""Choosing among priors, models and predictors."""

from jaxblr.selection.averaging import (
    AveragedPrediction,
    Bernoulli,
    BetaBinomial,
    HyperG,
    ModelAverage,
    average_models,
)
from jaxblr.selection.comparison import Comparison, LooScore, compare_models, loo_score
from jaxblr.selection.empirical import FittedPrior, fit_prior
from jaxblr.selection.leave_one_out import loo
from jaxblr.selection.shrinkage import ShrinkagePrior, horseshoe, lasso

__all__ = [
    "AveragedPrediction",
    "Bernoulli",
    "BetaBinomial",
    "Comparison",
    "FittedPrior",
    "HyperG",
    "LooScore",
    "ModelAverage",
    "ShrinkagePrior",
    "average_models",
    "compare_models",
    "fit_prior",
    "horseshoe",
    "lasso",
    "loo",
    "loo_score",
]
