"""Reading a fitted `NIG` with NumPy and SciPy, for callers whose rows and results are on the host.

A product with the inverse factor takes less time than a transfer to a device, and compiles nothing.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from jaxblr.exact import NIG

Columns = dict[str, np.ndarray]


class Solved(NamedTuple):
    """Beliefs in the shifted columns of their triangles. One that is not `good` is NaN."""

    inverse: Float[np.ndarray, "sets p p"]
    """Of the transposed factor."""
    mean: Float[np.ndarray, "sets p"]
    shift: Float[np.ndarray, "sets p"]
    variance: Float[np.ndarray, " sets"]
    """The estimate b/a of σ²."""
    df: Float[np.ndarray, " sets"]

    @classmethod
    def of(cls, nig: NIG, good: Bool[np.ndarray, " sets"]) -> "Solved":
        triangle: Any = nig.triangle
        sums, identity = triangle.sums, np.eye(triangle.columns)
        inverse = np.linalg.inv(np.where(good[:, None, None], sums.factor, identity))
        inverse[~good] = np.nan
        mean = np.einsum("sjk,sk->sj", inverse, sums.target)
        mean[:, 0] += triangle.y_shift
        df = np.where(good, 2 * nig.initial_a + sums.count, np.nan)
        return cls(inverse.mT, mean, triangle.x_shift, sums.residual / df, df)

    def project(self, columns: Float[np.ndarray, "#sets p m"]) -> tuple[np.ndarray, np.ndarray]:
        """The mean of cᵀβ, and cᵀVc, for each column c."""
        shifted = self.shift[..., None] * columns[:, :1]
        shifted = np.subtract(columns, shifted, out=shifted)
        white = self.inverse @ shifted
        return (self.mean[:, None] @ shifted)[:, 0], np.einsum("spm,spm->sm", white, white)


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
