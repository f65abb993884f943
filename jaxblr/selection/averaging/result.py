"""What `average_models` returns, and the predictions that it makes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt8

from jaxblr.core.batching import (
    Window,
    aligned,
    chunk_elements,
    index_batch,
    map_windows,
    take,
    with_rank,
)
from jaxblr.core.floats import total
from jaxblr.core.inputs import batch_shape, check_columns
from jaxblr.core.programs import compiled
from jaxblr.exact.marginals import noise_of_rows
from jaxblr.selection.averaging import mixture
from jaxblr.selection.averaging.subsets import Centred


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ModelAverage:
    """The posterior over subsets of columns. Every array has all the batch axes; index it to pick
    data sets. Where `status` is neither 0 nor `NOT_CONVERGED`, the numbers are NaN."""

    inclusion: Float[Array, "*batch p"]
    mean: Float[Array, "*batch p"]
    """Over all models, counting a coefficient as 0 where its column is out. So is `std`."""
    std: Float[Array, "*batch p"]
    intercept: Float[Array, "*batch"]
    intercept_std: Float[Array, "*batch"]
    sigma2: Float[Array, "*batch"]
    """The posterior mean of the noise variance."""
    log_bayes_factor: Float[Array, "*batch"]
    """Of the whole average, against the model with only an intercept."""
    best_models: Bool[Array, "*batch best p"]
    best_probability: Float[Array, "*batch best"]
    """In falling order. Places for which there is no model have probability 0 and no columns."""
    best_log_bayes_factor: Float[Array, "*batch best"]
    mcse: Float[Array, "*batch p"]
    """The Monte Carlo error of `inclusion`. After enumeration it is 0, `rhat` 1 and `ess` ∞."""
    rhat: Float[Array, "*batch p"]
    ess: Float[Array, "*batch p"]
    status: Int[Array, "*batch"]
    data: Centred
    kept_models: UInt8[Array, "*batch kept bytes"]
    """The models that stand for all in predictions, as `packbits` leaves them."""
    kept_weight: Float[Array, "*batch kept"]
    g: Float[Array, "*batch"]
    """NaN under the hyper-g prior."""
    hyper_a: Float[Array, "*batch"]
    """NaN for a fixed g."""

    @property
    def size(self) -> Float[Array, "*batch"]:
        """The posterior mean of the number of columns."""
        return jnp.sum(self.inclusion, -1)

    @compiled("noise")
    def predict(
        self,
        X: Float[ArrayLike, "... m p"],
        *,
        precision: ArrayLike | None = None,
        noise: bool = True,
    ) -> "AveragedPrediction":
        """A new response at each row of X, or without `noise` its mean, averaged over models."""
        X = jnp.asarray(X, self.mean.dtype)
        check_columns("X", X.shape, self.mean.shape[-1], 2)
        variance = noise_of_rows(X, precision) if noise else jnp.zeros(X.shape[-2], X.dtype)
        batch = batch_shape(fit=self.status.shape, X=X.shape[:-2], precision=variance.shape[:-1])
        shift, offset, mean = (
            with_rank(x, len(batch) + 1)[..., None, :]
            for x in (self.data.shift, self.data.offset, self.mean)
        )
        rows = (with_rank(X, len(batch) + 2) - shift[..., :-1]) - offset[..., :-1]
        loc = shift[..., -1] + (offset[..., -1] + total(rows * mean))
        return AveragedPrediction(
            jnp.broadcast_to(loc, (*batch, X.shape[-2])), rows, variance, self
        )

    def to_arrays(self) -> dict[str, Array]:
        """Named arrays to store, which `from_arrays` of this or any later version reads."""
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        del arrays["data"]
        return arrays | {f"data_{name}": part for name, part in self.data._asdict().items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike]) -> "ModelAverage":
        """What `to_arrays` stored. One in float64 needs JAX's 64-bit mode."""
        stored = np.dtype(getattr(arrays["mean"], "dtype", float))
        if jax.dtypes.canonicalize_dtype(stored) != stored:
            raise ValueError("this average is in float64: load it inside `jax.enable_x64(True)`")
        data = Centred(*(jnp.asarray(arrays[f"data_{name}"]) for name in Centred._fields))
        names = (field.name for field in fields(cls) if field.name != "data")
        return cls(data=data, **{name: jnp.asarray(arrays[name]) for name in names})

    def __getitem__(self, key: Any) -> "ModelAverage":
        batch = self.status.shape
        return jax.tree.map(lambda x: index_batch(x, x.ndim - len(batch), batch, key), self)

    def __repr__(self) -> str:
        shown = ("inclusion", "mean", "std", "intercept", "status")
        return f"ModelAverage({', '.join(f'{name}={getattr(self, name)}' for name in shown)})"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class AveragedPrediction:
    """For each of m rows, a mixture over models of Student-t distributions.

    The components are worked out a few rows at a time for each question, so memory is O(m p).
    """

    mean: Float[Array, "*batch m"]
    rows: Float[Array, "*#batch m p"]
    noise: Float[Array, "*#batch m"]
    average: ModelAverage

    @property
    @compiled()
    def std(self) -> Float[Array, "*batch m"]:
        return self._evaluate(lambda law, _: law.std, self.mean)

    @compiled()
    def log_prob(self, x: ArrayLike) -> Float[Array, "... m"]:
        return self._evaluate(mixture.Mixture.log_prob, self._gap(x))

    @compiled()
    def cdf(self, x: ArrayLike) -> Float[Array, "... m"]:
        return self._evaluate(mixture.Mixture.cdf, self._gap(x))

    @compiled()
    def quantile(self, q: ArrayLike) -> Float[Array, "... m"]:
        found = self._evaluate(mixture.Mixture.quantile, jnp.asarray(q, self.mean.dtype))
        return jnp.add(*aligned(self.mean, found))

    @compiled()
    def interval(self, level: ArrayLike = 0.95) -> tuple[Array, Array]:
        """The central interval that has probability `level`, as `(lower, upper)`."""
        level = aligned(jnp.asarray(level, self.mean.dtype), self.mean)[0]
        tail = jnp.where(level >= 0, (1 - level) / 2, jnp.nan)
        lower, upper = self.quantile(jnp.stack([tail, 1 - tail]))
        return lower, upper

    def _gap(self, x: ArrayLike) -> Array:
        return jnp.subtract(*aligned(jnp.asarray(x, self.mean.dtype), self.mean))

    def _evaluate(self, function: Callable[[mixture.Mixture, Array], Array], at: Array) -> Array:
        """`function(mixture about the mean, at)` for each row of each data set."""
        shape = batch_shape(predictions=self.mean.shape, argument=at.shape)
        if 0 in shape:
            return jnp.zeros(shape, at.dtype)
        rank, m = self.mean.ndim - 1, shape[-1]
        batch, extra = shape[len(shape) - rank - 1 : -1], shape[: len(shape) - rank - 1]
        at = jnp.moveaxis(jnp.broadcast_to(at, shape).reshape(-1, *batch, m), 0, -1)
        fit = self.average
        fitted = fit.data, fit.kept_models, fit.kept_weight, fit.g, fit.hyper_a
        fitted = jax.tree.map(lambda x: with_rank(x, x.ndim + rank - fit.status.ndim), fitted)
        given = with_rank(self.rows, rank + 2), with_rank(self.noise, rank + 1), at
        kept, p = fit.kept_weight.shape[-1], self.rows.shape[-1]
        limit = chunk_elements() // (kept * max(min(p, fit.data.root.shape[-2]), at.shape[-1]))

        def one(fitted: tuple, given: tuple) -> Array:
            models = mixture.fit_models(*fitted)

            def some(window: Window) -> Array:
                rows, noise, at = (take(x[None], (1,), Window(0, 1), window)[0] for x in given)
                found = function(models.at(rows, noise), at.T)
                return jnp.broadcast_to(found, at.T.shape).T

            return map_windows(some, m, max(limit, 8))

        def chunk(sets: Window) -> Array:
            parts = jax.tree.map(lambda x: take(x, batch, sets), (fitted, given))
            whole = jax.tree.map(lambda x: jnp.broadcast_to(x, (sets.size, *x.shape[1:])), parts)
            return jax.vmap(one)(*whole)

        found = map_windows(chunk, math.prod(batch), limit // max(m, p))
        found = jnp.moveaxis(found, -1, 0).reshape(*extra, *batch, m)
        return jnp.where(jnp.isnan(with_rank(self.mean, len(shape))), jnp.nan, found)
