"""The Bayesian lasso and the horseshoe: priors for `run_mcmc` that learn how much to shrink."""

from jaxblr.selection.shrinkage.priors import ShrinkagePrior, horseshoe, lasso

__all__ = ["ShrinkagePrior", "horseshoe", "lasso"]
