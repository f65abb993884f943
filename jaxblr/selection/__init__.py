"""Choosing among priors by their evidence."""

from jaxblr.selection.empirical import FittedPrior, fit_prior

__all__ = ["FittedPrior", "fit_prior"]
