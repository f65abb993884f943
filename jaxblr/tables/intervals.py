"""Student-t marginals that are on the host, as the columns of a report."""

import numpy as np
from scipy import special

Columns = dict[str, np.ndarray]


def multiples(df: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviation of a t, and half of its central interval, over its scale."""
    distinct, at = np.unique(df, return_inverse=True)
    with np.errstate(all="ignore"):
        std = np.where(df > 1, np.sqrt(df / np.maximum(df - 2, 0)), np.nan)
    return std, -special.stdtrit(distinct, (1 - level) / 2)[at].reshape(df.shape)


def describe(loc: np.ndarray, scale: np.ndarray, std: np.ndarray, reach: np.ndarray) -> Columns:
    """The summary of Student-t marginals, given their `multiples`."""
    with np.errstate(invalid="ignore"):
        half = scale * reach
        return {"mean": loc, "std": scale * std, "lower": loc - half, "upper": loc + half}
