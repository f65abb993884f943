"""Exact posteriors of many data sets, held on the host."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxblr import exact
from jaxblr.exact import NIG, Params, Statistics, StudentT
from jaxblr.parallel.blocks import block_size, take
from jaxblr.parallel.tiles import choose_layouts, cut, find_runs
from jaxblr.tables.blocks import blockwise
from jaxblr.tables.programs import program

Columns = dict[str, np.ndarray]


def _describe(t: StudentT, level: Any) -> Columns:
    lower, upper = t.interval(level)
    return {"mean": t.loc, "std": t.std, "lower": lower, "upper": upper}  # type: ignore[dict-item]


@program
def _condition(prior: NIG, statistics: Statistics) -> tuple[NIG, Any]:
    posterior = exact.condition(prior, statistics)
    return posterior, exact.status(posterior)


def _marginals(nig: NIG, C: Any) -> StudentT:
    return exact.coefficients(nig) if C is None else exact.contrast(nig, C)


@program
def _linear(nig: NIG, C: Any, level: Any) -> Columns:
    return _describe(_marginals(nig, C), level)


@program
def _positive(nig: NIG, C: Any) -> Any:
    t = _marginals(nig, C)
    # The upper tail is the lower tail of the mirror image, which keeps small values accurate.
    return StudentT(-t.loc, t.scale, t.df).cdf(0.0)


@program
def _noise(nig: NIG, level: Any) -> Columns:
    variance = exact.noise_variance(nig)
    lower, upper = variance.interval(level)
    return {"median": variance.quantile(0.5) ** 0.5, "lower": lower**0.5, "upper": upper**0.5}  # type: ignore[dict-item]


@program
def _predict(nig: NIG, X: Any, precision: Any, y: Any, level: Any) -> Columns:
    new = exact.predict(nig, X, precision=precision)
    if y is not None:
        return {"cdf": new.cdf(y)}  # type: ignore[dict-item]
    lower, upper = exact.contrast(nig, X).interval(level)
    return _describe(new, level) | {"mean_lower": lower, "mean_upper": upper}  # type: ignore[return-value]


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

        return cls(statistics, prior, *per_set(_condition, statistics, read))

    @property
    def count(self) -> np.ndarray:
        return np.asarray(self.statistics.triangle.sums.count).astype(np.int64)

    def _each(self, function: Any, *shared: Any, extra: int = 0) -> Any:
        return per_set(function, self.nig, lambda sets: (take(self.nig, sets), *shared), extra)

    def linear(self, C: np.ndarray | None, level: float) -> Columns:
        """The mean, std and interval of each entry of Cβ, or of β itself."""
        return self._each(_linear, C, level, extra=0 if C is None else len(C))

    def positive(self, C: np.ndarray | None) -> np.ndarray:
        return self._each(_positive, C, extra=0 if C is None else len(C))

    def noise(self, level: float) -> Columns:
        """The median and interval of σ."""
        return self._each(_noise, level)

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
        runs = find_runs(sets)
        columns: Columns = {}
        for tiles in cut(runs, choose_layouts(runs.sizes, X.shape[1])):
            if not len(tiles.run):
                continue
            at, inside = tiles.places(slice(None))
            at = runs.locate(at)

            def read(members: np.ndarray, run: Any = tiles.run, at: Any = at) -> tuple:
                own = take(self.nig, runs.group[run[members]])
                return own, *take((X, precision, y), at[members]), level

            found = blockwise(_predict, len(tiles.run), tiles.layout.size, read)
            for name, values in found.items():
                columns.setdefault(name, np.empty(len(sets)))[at[inside]] = values[inside]
        return columns

    def sample(self, seed: int, chains: int, draws: int) -> Params:
        """Independent draws, shaped `(sets, chains, draws, ...)`."""

        def read(sets: np.ndarray) -> tuple:
            key = jax.random.fold_in(jax.random.key(seed), sets[0])
            return key, take(self.nig, sets), chains * draws

        found = per_set(exact.sample, self.nig, read, chains * draws)
        return jax.tree.map(lambda x: x.reshape(len(x), chains, draws, *x.shape[2:]), found)
