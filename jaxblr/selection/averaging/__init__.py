"""Model averaging over subsets of columns, by enumeration or by chains over models."""

from jaxblr.selection.averaging.average import average_models
from jaxblr.selection.averaging.result import AveragedPrediction, ModelAverage
from jaxblr.selection.averaging.weights import Bernoulli, BetaBinomial, HyperG

__all__ = [
    "AveragedPrediction",
    "Bernoulli",
    "BetaBinomial",
    "HyperG",
    "ModelAverage",
    "average_models",
]
