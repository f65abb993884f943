"""Exact posteriors of many data sets, held on the host."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from scipy import special

from jaxblr import exact
from jaxblr.exact import NIG, Params, Statistics
from jaxblr.interop.host import Columns, Solved, describe, multiples
from jaxblr.parallel.blocks import block_size, take
from jaxblr.tables.blocks import blockwise
from jaxblr.tables.programs import program
from jaxblr.tables.ragged import tiled

_condition, _status = program(exact.condition), program(exact.status)


@program
def _evidence(prior: NIG, posterior: NIG) -> Any:
    return exact.evidence_between(prior, posterior, allow_improper=True)


def prior_of(prior: NIG, sets: np.ndarray) -> NIG:
    """Priors are stored once in all, once for each response, or once for each data set."""
    return take(prior, sets % prior.batch_shape[0])


def per_set(function: Any, like: Statistics | NIG, read: Any, extra: int = 0) -> Any:
    """`blockwise` over the data sets of `like`, each with `extra` more rows to work on."""
    count, p = like.batch_shape[0], like.triangle.columns
    return blockwise(function, count, block_size(count, 4 * p * (p + extra)), read)


@dataclass(frozen=True)
class Conjugate:
    """A posterior for each data set, with the prior and the statistics that it came from."""

    statistics: Statistics
    prior: NIG
    nig: NIG
    status: np.ndarray

    @classmethod
    def of(cls, prior: NIG, statistics: Statistics) -> "Conjugate":
        def read(sets: np.ndarray) -> tuple:
            return prior_of(prior, sets), take(statistics, sets)

        if any(part.any() for part in prior.triangle.sums):
            nig = per_set(_condition, statistics, read)
        else:
            sets = np.arange(statistics.batch_shape[0]) % prior.batch_shape[0]
            nig = NIG(statistics.triangle, prior.initial_a[sets], prior.flat[sets])
        return cls(statistics, prior, nig, per_set(_status, nig, lambda sets: (take(nig, sets),)))

    @property
    def count(self) -> np.ndarray:
        return np.asarray(self.statistics.triangle.sums.count).astype(np.int64)

    @cached_property
    def _solved(self) -> Solved:
        # A learned prior that fell short of the best is still a prior.
        answered = (self.status == 0) | (self.status == exact.Status.NOT_CONVERGED)
        return Solved.of(self.nig, answered)

    def _marginals(self, C: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        solved = self._solved
        loc, spread = solved.project((np.eye(solved.mean.shape[1]) if C is None else C.T)[None])
        return loc, np.sqrt(spread * solved.variance[:, None])

    def linear(self, C: np.ndarray | None, level: float) -> Columns:
        """The mean, std and interval of each entry of Cβ, or of β itself."""
        return describe(*self._marginals(C), *multiples(self._solved.df[:, None], level))

    def positive(self, C: np.ndarray | None) -> np.ndarray:
        with np.errstate(all="ignore"):
            return special.stdtr(self._solved.df[:, None], np.divide(*self._marginals(C)))

    def noise(self, level: float) -> Columns:
        """The median and interval of σ."""
        a, at = np.unique(self._solved.df / 2, return_inverse=True)
        below = {"median": 0.5, "lower": (1 - level) / 2, "upper": (1 + level) / 2}
        return {
            name: np.sqrt(self._solved.variance * (a / special.gammainccinv(a, q))[at])
            for name, q in below.items()
        }

    def evidence(self) -> np.ndarray:
        def read(sets: np.ndarray) -> tuple:
            return prior_of(self.prior, sets), take(self.nig, sets)

        return per_set(_evidence, self.nig, read)

    def predict(
        self,
        sets: np.ndarray,
        X: np.ndarray,
        precision: np.ndarray | None,
        level: float,
        y: np.ndarray | None = None,
    ) -> Columns:
        """The predictive of each row in its own data set; or, given y, the `cdf` there."""
        solved = self._solved
        if (sets == sets[0]).all():
            sets = sets[:1]
            (loc,), (spread,) = take(solved, sets).project(X.T[None])
        else:
            own, at = tiled(sets)
            loc, spread = np.empty((2, len(X)))
            loc[at], spread[at] = take(solved, own).project(X.T.take(at, 1).swapaxes(0, 1))
        variance = solved.variance[sets]
        with np.errstate(all="ignore"):
            noise = 1 if precision is None else np.where(precision >= 0, 1 / abs(precision), np.nan)
            scale = np.sqrt((spread + noise) * variance)
            if y is not None:
                return {"cdf": special.stdtr(solved.df[sets], (y - loc) / scale)}
        if precision is not None:
            loc[np.isnan(noise)] = np.nan
        std, reach = (each[sets] for each in multiples(solved.df, level))
        half = np.sqrt(spread, out=spread) * (np.sqrt(variance) * reach)
        bounds = {"mean_lower": loc - half, "mean_upper": loc + half}
        return describe(loc, scale, std, reach) | bounds

    def sample(self, seed: int, chains: int, draws: int) -> Params:
        """Independent draws, shaped `(sets, chains, draws, ...)`."""

        def read(sets: np.ndarray) -> tuple:
            key = jax.random.fold_in(jax.random.key(seed), sets[0])
            return key, take(self.nig, sets), chains * draws

        found = per_set(exact.sample, self.nig, read, chains * draws)
        return jax.tree.map(lambda x: x.reshape(len(x), chains, draws, *x.shape[2:]), found)
