"""Exact inference under the Normal-Inverse-Gamma prior."""

from jaxblr.core.status import Status
from jaxblr.exact.belief import NIG, Params, status
from jaxblr.exact.distributions import InverseGamma, MultivariateT, StudentT
from jaxblr.exact.marginals import (
    coefficients,
    contrast,
    joint_coefficients,
    joint_contrast,
    joint_predict,
    noise_variance,
    predict,
)
from jaxblr.exact.posterior import condition, evidence_between, log_evidence, update
from jaxblr.exact.priors import g_prior, nig, reference_prior
from jaxblr.exact.sampling import sample, sample_predictive
from jaxblr.exact.statistics import Statistics, compress, merge
from jaxblr.exact.streams import forget, log_predictives, rolling

__all__ = [
    "NIG",
    "InverseGamma",
    "MultivariateT",
    "Params",
    "Statistics",
    "Status",
    "StudentT",
    "coefficients",
    "compress",
    "condition",
    "contrast",
    "evidence_between",
    "forget",
    "g_prior",
    "joint_coefficients",
    "joint_contrast",
    "joint_predict",
    "log_evidence",
    "log_predictives",
    "merge",
    "nig",
    "noise_variance",
    "predict",
    "reference_prior",
    "rolling",
    "sample",
    "sample_predictive",
    "status",
    "update",
]
