"""A scikit-learn regressor. It works in float64 and keeps no rows."""

import warnings
from collections.abc import Iterator
from functools import partial
from numbers import Real
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jaxblr import exact
from jaxblr.core.memory import host_zeros
from jaxblr.core.programs import compiled
from jaxblr.exact import NIG, Statistics, Status
from jaxblr.linalg import triangle as triangles
from jaxblr.parallel.blocks import by_rows
from jaxblr.selection import fit_prior

_BLOCK_NUMBERS = 2**18
# Small designs are padded with columns of zeros, so that they all share one compiled program.
_LEAST_WIDTH, _SMALL = 12, 2**15


@compiled()
def _compress(X: Any, y: Any, weight: Any) -> Statistics:
    return exact.compress(X, y, precision=weight)


@compiled("intercept")
def _predictive_std(posterior: NIG, origin: Any, intercept: bool, weight: Any, X: Any) -> Any:
    design = jnp.pad(X - origin[None], ((0, 0), (int(intercept), 0)), constant_values=1)
    spare = posterior.num_coefficients - design.shape[1]
    t = exact.predict(posterior, jnp.pad(design, ((0, 0), (0, spare))), precision=weight)
    return jnp.where(t.df > 2, t.std, jnp.inf)


@compiled("intercept")
def _solve(data: Statistics, count: Any, variances: Any, intercept: bool) -> tuple[NIG, Any]:
    """The posterior; and its status, whether the tuning converged, σ² and the mean, as a vector."""
    data = Statistics(triangles.recounted(data.triangle, count))
    if variances is None:
        prior, converged = fit_prior(data, kind="ridge", flat_intercept=intercept)
    else:
        prior, converged = exact.nig(jnp.zeros_like(variances), variances, 0, 0), jnp.array(True)
    posterior = exact.condition(prior, data)
    facts = jnp.array([exact.status(posterior), converged, posterior.b / posterior.a])
    return posterior, jnp.concatenate([facts, posterior.mean])


class BayesianRegressor(RegressorMixin, BaseEstimator):
    """Bayesian ridge regression with a flat intercept, and p(σ²) ∝ 1/σ².

    Args:
        alpha: By default the prior's scale maximises the evidence, and each coefficient's prior is
            scaled to its column's spread, so units do not matter. A number gives each coefficient
            the prior N(0, σ²/alpha), whose mean is that of `Ridge(alpha)`; 0 is least squares.
        fit_intercept: Whether to add an intercept.

    Attributes:
        coef_, intercept_: Posterior means.
        noise_variance_: The estimate b/a of σ².

    >>> model = BayesianRegressor(alpha=0).fit([[0], [1], [2], [3]], [1.5, 2.5, 4.5, 7.5])
    >>> model.predict([[4]]).round(3).tolist()
    [9.0]
    """

    _has_intercept: bool

    def __init__(self, alpha: float | None = None, *, fit_intercept: bool = True) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit from the start. A row with `sample_weight` w counts as w copies of that row.

        Weights whose mean is under 1, such as shares, are relative: each row then counts once.
        """
        for name in {"_statistics", "_only_row", "_posterior", "coef_", "intercept_"}.intersection(
            vars(self)
        ):
            delattr(self, name)
        self.partial_fit(X, y, sample_weight)
        self._check_posterior()
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows. The result is that of `fit` on all rows so far, the tuned prior included."""
        if self.alpha is not None and not (isinstance(self.alpha, Real) and self.alpha >= 0):
            raise ValueError(f"alpha must be None or a number that is not negative: {self.alpha!r}")
        data = getattr(self, "_statistics", None)
        X, y = validate_data(self, X, y, reset=data is None, y_numeric=True)
        weight = _weights(sample_weight, len(X))
        if data is None and not weight.any():
            raise ValueError("sample_weight must hold at least one weight that is not zero")
        if data is not None and self._has_intercept != bool(self.fit_intercept):
            raise ValueError("fit_intercept cannot change between calls of partial_fit")
        if (earlier := self.__dict__.pop("_only_row", None)) is not None:
            # The statistics of one row are that row. Starting again leaves no trace of it.
            X, y, weight = map(np.concatenate, zip(earlier, (X, y, weight), strict=True))
            data = None
        if data is None:
            self._has_intercept, self._rows, self._weight = bool(self.fit_intercept), 0, 0.0
            self._width = max(self._span()[1], _LEAST_WIDTH if len(X) <= _SMALL else 2)
            self._origin = _centre(X[np.flatnonzero(weight)[:256]]) * self._has_intercept
        self._rows += int(np.count_nonzero(weight))
        self._weight += weight.sum()
        if self._rows == 1:
            self._only_row = X[weight > 0], y[weight > 0], weight[weight > 0]
        start, stop = self._span()
        variances = None
        if self.alpha is not None:
            variances = np.ones(self._width)
            variances[:start] = np.inf
            variances[start:stop] = 1 / self.alpha if self.alpha else np.inf
        with jax.enable_x64(True):
            for block in self._blocks(X, y, weight):
                new = _compress(*block)
                data = new if data is None else exact.merge(data, jax.block_until_ready(new))
            assert data is not None
            posterior, found = _solve(data, self._count, variances, self._has_intercept)
        self._statistics, self._posterior = jax.tree.map(np.asarray, (data, posterior))
        status, converged, variance = np.asarray(found)[:3].tolist()
        self.noise_variance_ = float(variance * self._count / self._weight)
        mean, self._status = np.array(found)[3:], Status(int(status))
        self.coef_ = mean[start:stop]
        self.intercept_ = float(mean[0] - self._origin @ self.coef_) if start else 0.0
        if not converged and not status:
            warnings.warn("The search for the prior did not converge.", ConvergenceWarning, 2)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean; and its std, from the noise, the slopes and the intercept."""
        check_is_fitted(self, "coef_")
        self._check_posterior()
        X = validate_data(self, X, reset=False)
        mean = X @ self.coef_ + self.intercept_
        if not return_std:
            return mean
        weight = self._weight / self._count
        std = partial(_predictive_std, self._posterior, self._origin, self._has_intercept, weight)
        with jax.enable_x64(True):
            return mean, by_rows(std, X)

    @property
    def _count(self) -> np.float64:
        """How many observations the rows count as."""
        return np.float64(max(self._weight, self._rows))

    def _check_posterior(self) -> None:
        if self._status:
            raise ValueError(f"Cannot fit n_samples={self._count:g}. {self._status.message}")

    def _span(self) -> tuple[int, int]:
        """Where the features lie among the columns of the design."""
        return int(self._has_intercept), int(self._has_intercept) + self.n_features_in_

    def _blocks(self, X: np.ndarray, y: np.ndarray, weight: np.ndarray) -> Iterator[tuple]:
        """The rows in blocks of one of a few lengths, padded with zeros."""
        (start, stop), width, length = self._span(), self._width, 512
        while length < len(X) and length * width < max(_BLOCK_NUMBERS, 4 * width**2):
            length *= 4
        for first in range(0, len(X), length):
            rows, n = slice(first, first + length), min(length, len(X) - first)
            shapes = (length, width), (length,), (length,)
            design, response, weights = (host_zeros(shape, np.float64) for shape in shapes)
            design[:, :start], response[:n], weights[:n] = 1, y[rows], weight[rows]
            np.subtract(X[rows], self._origin, out=design[:n, start:stop])
            yield design, response, weights


def _centre(rows: np.ndarray) -> np.ndarray:
    """The mean of some rows. Measured from it, a constant column is exactly zero."""
    rows = rows.astype(np.float64)
    return rows[0] + (rows - rows[0]).mean(0)


def _weights(sample_weight: Any, n: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n)
    weight = np.full(n, sample_weight) if isinstance(sample_weight, Real) else sample_weight
    weight = check_array(weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weight.shape != (n,) or (weight < 0).any():
        raise ValueError(f"sample_weight must have shape ({n},) and no negative entry")
    return weight
