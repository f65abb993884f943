"""Markov chain Monte Carlo for any prior, and for a precision on each row."""

from jaxblr.mcmc.densities import bounded
from jaxblr.mcmc.diagnostics import Diagnostics, diagnose
from jaxblr.mcmc.draws import ChainState, Draws
from jaxblr.mcmc.errors import student_t_errors
from jaxblr.mcmc.joint import log_joint
from jaxblr.mcmc.local import adapt_random_walk
from jaxblr.mcmc.metropolis import (
    MetropolisInfo,
    MetropolisState,
    Proposal,
    metropolis_init,
    metropolis_step,
)
from jaxblr.mcmc.mode import PosteriorMode, posterior_mode
from jaxblr.mcmc.priors import IndependentPrior, independent
from jaxblr.mcmc.problem import logdensity
from jaxblr.mcmc.proposal import IndependenceProposal, independence_proposal
from jaxblr.mcmc.run import run_mcmc
from jaxblr.mcmc.target import LogDensity

__all__ = [
    "ChainState",
    "Diagnostics",
    "Draws",
    "IndependenceProposal",
    "IndependentPrior",
    "LogDensity",
    "MetropolisInfo",
    "MetropolisState",
    "PosteriorMode",
    "Proposal",
    "adapt_random_walk",
    "bounded",
    "diagnose",
    "independence_proposal",
    "independent",
    "log_joint",
    "logdensity",
    "metropolis_init",
    "metropolis_step",
    "posterior_mode",
    "run_mcmc",
    "student_t_errors",
]
