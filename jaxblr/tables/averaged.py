"""Posteriors averaged over subsets of a formula's terms, held on the host."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

from jaxblr.core.floats import einsum, matvec
from jaxblr.core.programs import compiled
from jaxblr.parallel.blocks import join, take
from jaxblr.selection import Bernoulli, BetaBinomial, HyperG, ModelAverage, average_models
from jaxblr.selection.averaging import mixture
from jaxblr.tables.blocks import blockwise, float64
from jaxblr.tables.design import Design, Rows
from jaxblr.tables.intervals import Columns
from jaxblr.tables.marginality import margins
from jaxblr.tables.priors import Prior
from jaxblr.tables.problems import MAX_NUMBERS, check_limit, refusing_large_runs
from jaxblr.tables.ragged import padded, tiled

_KEPT, _LEAST_CHAINS = 1024, 32


def _models(average: ModelAverage) -> mixture.Models:
    kept = average.kept_models, average.kept_weight
    return mixture.fit_models(average.data, *kept, average.g, average.hyper_a)


def _of_one_set(
    average: ModelAverage, C: Float[Array, "m p"], noise: Array, at: Array, level: Array
) -> dict[str, Array]:
    """The law of each entry of Cβ plus noise. It is exactly 0 in models that lack its columns."""
    data, first = average.data, C[:, :1]
    rows = (C[:, 1:] - first * data.shift[None, :-1]) - first * data.offset[None, :-1]
    mean = first[:, 0] * (data.shift[-1] + data.offset[-1]) + matvec(rows, average.mean)
    law = _models(average).at(rows, noise + (first[:, 0] ** 2 - 1) / data.weight)
    held = jnp.unpackbits(average.kept_models, -1, rows.shape[1]).astype(C.dtype)
    absent = (einsum("mj,kj->mk", jnp.abs(C[:, 1:]), held) == 0) | (law.weight == 0)[None]
    absent &= first == 0

    def of_row(loc: Array, scale: Array, absent: Array, mean: Array, at: Array) -> dict[str, Array]:
        weight = jnp.where(absent, 0, law.weight)
        share, atom = weight.sum(), jnp.where(absent, law.weight, 0).sum()
        origin, heaviest = jnp.where(atom > 0, -loc[absent.argmax()], mean), weight.argmax()
        filled = (jnp.where(absent, x[heaviest], x)[None] for x in (loc, scale))
        rest = mixture.Mixture(weight / share, *filled, law.df)  # type: ignore[call-arg]
        below = jnp.where(share > 0, share * rest.cdf((at - origin).reshape(1, 1))[0, 0], 0)
        q = jnp.stack([1 - level, 1 + level]) / 2
        within = jnp.where(q < below, q, q - atom) / share
        found = origin + rest.quantile(within[:, None])[:, 0]
        lower, upper = jnp.where((atom > 0) & (below <= q) & (q <= below + atom), 0, found)
        above = jnp.maximum(share - below, 0)
        return {"lower": lower, "upper": upper, "cdf": below, "above": above}

    std = law._replace(scale=jnp.where(absent, 0, law.scale)).std
    return {"mean": mean, "std": std} | jax.vmap(of_row)(law.loc, law.scale, absent, mean, at)


@compiled()
def _marginals(*arguments: Any) -> dict[str, Array]:
    return jax.vmap(_of_one_set, (0, 0, 0, 0, None))(*arguments)


@compiled()
def _squares(average: ModelAverage) -> Float[Array, "sets kept"]:
    """Twice the scale of σ² in each kept model."""
    return jax.vmap(lambda one: _models(one).shrinkage.noise * one.data.norms[-1] ** 2)(average)


@dataclass(frozen=True)
class Averaged:
    """A `ModelAverage` for each data set. What is reported of a flagged one is NaN."""

    average: ModelAverage
    rows: Rows | None = None

    @classmethod
    def of(
        cls, prior: Prior, design: Design, rows: Rows, seed: int, chains: int, draws: int
    ) -> "Averaged":
        assert prior.average
        models = BetaBinomial if prior.average.name == "beta_binomial" else Bernoulli
        terms, given = list(design.terms.values())[1:], prior.whole.args
        requires = margins(design)
        kept = min(_KEPT, 2 ** len(set(terms) - set(prior.always)))
        sizes = np.bincount(rows.group + 1)[1:]
        numbers = len(sizes) * len(rows.y) * (len(terms) ** 2 + 2 * kept)
        check_limit(numbers, MAX_NUMBERS, "groups × responses × models", "Fit it in parts.")
        parts, sets = [], []
        with float64(), refusing_large_runs():
            # Batches with this many rows all give results of one shape.
            for number, batch in enumerate(padded(rows, min(len(terms), int(sizes.max())))):
                found = average_models(
                    batch.X[..., 1:],
                    batch.y,
                    HyperG(*given) if prior.whole.name == "hyper_g" else next(iter(given), None),
                    model_prior=models(*prior.average.args),
                    always=[term in prior.always for term in terms],
                    groups=terms,
                    requires=requires,
                    precision=batch.precision,
                    mask=batch.mask,
                    key=jax.random.fold_in(jax.random.key(seed), number),
                    num_chains=max(chains, _LEAST_CHAINS),
                    num_draws=draws,
                    num_kept=kept,
                )
                parts.append(jax.device_get(found))
                sets.append(batch.sets)
        return cls(take(join(parts), np.argsort(np.concatenate(sets))), rows)

    @property
    def status(self) -> np.ndarray:
        return np.asarray(self.average.status)

    @property
    def count(self) -> np.ndarray:
        return np.asarray(self.average.data.count).astype(np.int64)

    def shown(self, values: Any) -> np.ndarray:
        """Values for each data set, hidden where it is flagged."""
        return np.where(self.status == 0, np.asarray(values).T, np.nan).T

    @property
    def inclusion(self) -> np.ndarray:
        """For each column of the design, the intercept too."""
        return self.shown(np.insert(self.average.inclusion, 0, 1, axis=1))

    def _block(self, count: int) -> int:
        return 16 if count >= 64 and self.average.mean.shape[1] < 16 else 1

    def _laws(self, sets: np.ndarray, C: np.ndarray, noise: Any, at: Any, level: float) -> Columns:
        """Every question is put in tiles of one shape, so that one program is compiled."""
        own, places = tiled(sets, int(np.clip(C.shape[1], 16, 128)))
        given = C, *(np.broadcast_to(np.float64(x), len(C)) for x in (noise, at))

        def read(tiles: np.ndarray) -> tuple:
            return take(self.average, own[tiles]), *(x[places[tiles]] for x in given), level

        columns = {}
        for name, values in blockwise(_marginals, len(own), self._block(len(own)), read).items():
            columns[name] = np.empty(len(C))
            columns[name][places] = np.where(self.status[own, None] == 0, values, np.nan)
        return columns

    def _combined(self, C: np.ndarray | None, level: float) -> Columns:
        count, p = self.average.mean.shape
        C = np.eye(p + 1) if C is None else C
        found = self._laws(np.repeat(np.arange(count), len(C)), np.tile(C, (count, 1)), 0, 0, level)
        return {name: values.reshape(count, -1) for name, values in found.items()}

    def linear(self, C: np.ndarray | None, level: float) -> Columns:
        found = self._combined(C, level)
        if C is None:
            # These count every model, and not only those that were kept.
            std = np.column_stack([self.average.intercept_std, self.average.std])
            found |= {"std": self.shown(std), "inclusion": self.inclusion}
        return found

    def positive(self, C: np.ndarray | None) -> np.ndarray:
        return self._combined(C, 0.95)["above"]

    def noise(self, level: float) -> Columns:
        """Quantiles of σ, by bisection in a mixture of inverse gammas."""
        count, weight = len(self.status), np.asarray(self.average.kept_weight)
        squares = blockwise(_squares, count, self._block(count), lambda s: (take(self.average, s),))
        a, b = self.shown((self.count - 1) / 2), self.shown(squares / 2)
        q = np.array([[0.5], [(1 - level) / 2], [(1 + level) / 2]])
        low, high = (x / special.gammainccinv(a, q) for x in (b.min(1), b.max(1)))
        for _ in range(30):
            middle = np.sqrt(low * high)
            short = (special.gammaincc(a[:, None], b / middle[..., None]) * weight).sum(-1) < q
            low, high = np.where(short, middle, low), np.where(short, high, middle)
        return dict(zip(("median", "lower", "upper"), np.sqrt(low), strict=True))

    def predict(
        self,
        sets: np.ndarray,
        X: np.ndarray,
        precision: np.ndarray | None,
        level: float,
        y: np.ndarray | None = None,
    ) -> Columns:
        """The predictive of each row in its own data set; or, given y, the `cdf` there."""
        weight = np.ones(len(X)) if precision is None else precision
        noise = 1 / np.where(weight > 0, weight, 1)
        if y is not None:
            return {
                "cdf": np.where(weight > 0, self._laws(sets, X, noise, y, level)["cdf"], np.nan)
            }
        found, line = (self._laws(sets, X, variance, 0, level) for variance in (noise, 0))
        for name, limit in {"std": np.inf, "lower": -np.inf, "upper": np.inf}.items():
            found[name] = np.where(weight > 0, found[name], 0 * found["mean"] + limit)
        found |= {"mean_lower": line["lower"], "mean_upper": line["upper"]}
        return {name: np.where(weight >= 0, values, np.nan) for name, values in found.items()}
