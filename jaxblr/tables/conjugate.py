"""Exact posteriors of many data sets, held on the host."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from jaxblr import exact
from jaxblr.core.padding import padded_width
from jaxblr.core.programs import compiled
from jaxblr.exact import NIG, Params, Statistics
from jaxblr.linalg import triangle as triangles
from jaxblr.linalg.solve import solve
from jaxblr.linalg.widening import narrowed, widened
from jaxblr.parallel.blocks import block_size, by_rows, take
from jaxblr.tables.blocks import blockwise, float64
from jaxblr.tables.intervals import Columns, describe, multiples
from jaxblr.tables.ragged import tiled


class Marginals(NamedTuple):
    """Of the coefficients and of σ², for each data set."""

    status: np.ndarray
    loc: np.ndarray
    scale: np.ndarray
    a: np.ndarray
    b: np.ndarray


@compiled(tiny=2048)
def _marginals(nig: NIG) -> Marginals:
    nig = nig.remembering(solve(nig.triangle))
    t, noise = exact.coefficients(nig), exact.noise_variance(nig)
    return Marginals(exact.status(nig), t.loc, t.scale, noise.a, noise.b)  # type: ignore[arg-type]


@compiled()
def _predict(nig: NIG, X: Any, precision: Any) -> tuple:
    """The location and scale of each row's predictive, and the scale of its mean."""
    nig = nig.remembering(solve(nig.triangle))
    t = exact.predict(nig, X, precision=precision)
    return t.loc, t.scale, exact.contrast(nig, X).scale


@compiled()
def _evidence(prior: NIG, posterior: NIG) -> Any:
    return exact.evidence_between(prior, posterior, allow_improper=True)


def prior_of(prior: NIG, sets: np.ndarray) -> NIG:
    """Priors are stored once in all, once for each response, or once for each data set."""
    return take(prior, sets % prior.batch_shape[0])


def per_set(function: Any, like: Statistics | NIG, read: Any, extra: int = 0) -> Any:
    """`blockwise` over the data sets of `like`, each with `extra` more rows to work on."""
    count, p = like.batch_shape[0], like.triangle.columns
    size = 1 if count == 1 else block_size(count, 4 * p * (p + extra))
    return blockwise(function, count, size, read)


def common_width(like: Statistics | NIG) -> int:
    """The number of columns to work at. Small tables share a few, and with them their programs."""
    p = like.triangle.columns
    return padded_width(p) if like.batch_shape[0] <= 16 else p


def with_columns[Held: (NIG, Statistics)](held: Held, columns: int, proper: bool = False) -> Held:
    """The same with spare columns, as `widened` adds them, or with those taken off again."""
    wider = columns > held.triangle.columns
    triangle = (
        widened(held.triangle, columns, proper) if wider else narrowed(held.triangle, columns)
    )
    return replace(held, triangle=triangle)


def marginals_of(nig: NIG) -> Marginals:
    wide, p = with_columns(nig, common_width(nig), proper=True), nig.num_coefficients
    found = per_set(_marginals, wide, lambda sets: (take(wide, sets),))
    return found._replace(loc=found.loc[:, :p], scale=found.scale[:, :p])


@dataclass(frozen=True)
class Conjugate:
    """A posterior for each data set, with the prior and the statistics that it came from."""

    statistics: Statistics
    prior: NIG
    nig: NIG
    status: np.ndarray
    marginals: Marginals

    @classmethod
    def of(cls, prior: NIG, statistics: Statistics) -> "Conjugate":
        def read(sets: np.ndarray) -> tuple:
            own, width = take(statistics, sets), common_width(statistics)
            return with_columns(prior_of(prior, sets), width), with_columns(own, width)

        if not triangles.is_empty(prior.triangle):
            nig = with_columns(per_set(exact.condition, statistics, read), prior.num_coefficients)
        else:
            sets = np.arange(statistics.batch_shape[0]) % prior.batch_shape[0]
            nig = NIG(statistics.triangle, prior.initial_a[sets], prior.flat[sets])
        marginals = marginals_of(nig)
        return cls(statistics, prior, nig, marginals.status, marginals)

    @property
    def count(self) -> np.ndarray:
        return np.asarray(triangles.count(self.statistics.triangle)).astype(np.int64)

    @property
    def _df(self) -> np.ndarray:
        return 2 * self.marginals.a

    def _of_contrasts(self, C: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        if C is None:
            return self.marginals.loc.copy(), self.marginals.scale
        found = per_set(exact.contrast, self.nig, lambda sets: (take(self.nig, sets), C), len(C))
        return found.loc, found.scale

    def linear(self, C: np.ndarray | None, level: float) -> Columns:
        """The mean, std and interval of each entry of Cβ, or of β itself."""
        return describe(*self._of_contrasts(C), *multiples(self._df[:, None], level))

    def positive(self, C: np.ndarray | None) -> np.ndarray:
        with np.errstate(all="ignore"):
            return special.stdtr(self._df[:, None], np.divide(*self._of_contrasts(C)))

    def noise(self, level: float) -> Columns:
        """The median and interval of σ."""
        a, at = np.unique(self.marginals.a, return_inverse=True)
        below = {"median": 0.5, "lower": (1 - level) / 2, "upper": (1 + level) / 2}
        return {
            name: np.sqrt(self.marginals.b / special.gammainccinv(a, q)[at])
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
        if (sets == sets[0]).all():
            sets, own = sets[:1], take(self.nig, sets[0])
            with float64():
                loc, scale, of_mean = by_rows(partial(_predict, own), X, precision)
        else:
            loc, scale, of_mean = self._predict_in_tiles(sets, X, precision)
        if y is not None:
            with np.errstate(all="ignore"):
                return {"cdf": special.stdtr(self._df[sets], (y - loc) / scale)}
        std, reach = (each[sets] for each in multiples(self._df, level))
        half = np.multiply(of_mean, reach, out=of_mean)
        bounds = {"mean_lower": loc - half, "mean_upper": loc + half}
        return describe(loc, scale, std, reach) | bounds

    def _predict_in_tiles(self, sets: np.ndarray, X: np.ndarray, precision: Any) -> np.ndarray:
        own, at = tiled(sets)
        numbers = (at.shape[1] + 4 * X.shape[1]) * X.shape[1]

        def read(tiles: np.ndarray) -> tuple:
            return take(self.nig, own[tiles]), *take((X, precision), at[tiles])

        found = np.empty((3, len(X)))
        found[:, at] = blockwise(_predict, len(own), block_size(len(own), numbers), read)
        return found

    def sample(self, seed: int, chains: int, draws: int) -> Params:
        """Independent draws, shaped `(sets, chains, draws, ...)`."""

        def read(sets: np.ndarray) -> tuple:
            key = jax.random.fold_in(jax.random.key(seed), sets[0])
            return key, take(self.nig, sets), chains * draws

        found = per_set(exact.sample, self.nig, read, chains * draws)
        return jax.tree.map(lambda x: x.reshape(len(x), chains, draws, *x.shape[2:]), found)
