"""The log likelihood as a change from its value at an anchor.

The log likelihood of a million rows is of the order of a million, where float32 resolves no
better than 0.1. Its change across the posterior is of the order of one, and keeps its digits.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxblr.core.batching import Window, chunk_elements, map_windows
from jaxblr.core.floats import einsum, matvec
from jaxblr.mcmc.errors import Mixture, expected_precision


class Anchor(NamedTuple):
    """A point, with its residuals in units of its σ and its log likelihood up to a constant."""

    beta: Float[Array, " p"]
    log_sigma: Float[Array, ""]
    df: Float[Array, ""] | None
    residuals: Float[Array, " m"]
    level: Float[Array, ""]


class Gaussian(NamedTuple):
    """σ^(-count) exp(-(|factor β - target|² + residual) / 2σ²): O(p²) for any number of rows."""

    factor: Float[Array, "p p"]
    target: Float[Array, " p"]
    residual: Float[Array, ""]
    count: Float[Array, ""]  # type: ignore[assignment]

    def sum_of_squares(self, beta: Float[Array, "p m"]) -> Float[Array, " m"]:
        fitted = einsum("ij,jm->im", self.factor, beta)
        return jnp.sum((fitted - self.target[:, None]) ** 2, 0) + self.residual

    def anchor(self, beta: Array, log_sigma: Array, df: None) -> Anchor:
        unit = jnp.exp(-log_sigma)
        residuals = (self.target - matvec(self.factor, beta)) * unit
        return Anchor(
            beta, log_sigma, df, residuals, -self._half(residuals, unit) - self.count * log_sigma
        )

    def _half(self, residuals: Array, unit: Array) -> Array:
        return (jnp.sum(residuals**2) + self.residual * unit * unit) / 2

    def change(self, at: Anchor, to_beta: Array, to_log_sigma: Array, df: None) -> Array:
        unit = jnp.exp(-at.log_sigma)
        # On a CPU, a product fused with the sums after it runs in tiles too small to be fast.
        moved = lax.optimization_barrier(einsum("ij,jm->im", self.factor * unit, to_beta))
        growth = jnp.sum(moved * (moved / 2 - at.residuals[:, None]), 0)
        of_sigma = self.count * to_log_sigma + self._half(at.residuals, unit) * jnp.expm1(
            -2 * to_log_sigma
        )
        return -of_sigma - growth * jnp.exp(-2 * to_log_sigma)


class Robust(NamedTuple):
    """Rows with unknown precisions. They are weighted already, and absent ones are zero."""

    X: Float[Array, "n p"]
    y: Float[Array, " n"]
    present: Bool[Array, " n"]
    count: Float[Array, ""]  # type: ignore[assignment]
    errors: Mixture

    def errors_at(self, df: Array | None) -> Mixture:
        return self.errors if df is None else self.errors._replace(df=df)  # type: ignore[call-arg]

    def anchor(self, beta: Array, log_sigma: Array, df: Array | None) -> Anchor:
        errors, residuals = (
            self.errors_at(df),
            (self.y - matvec(self.X, beta)) * jnp.exp(-log_sigma),
        )
        level = errors.log_shape(residuals**2).sum() + self.count * (errors.log_peak() - log_sigma)
        return Anchor(beta, log_sigma, df, residuals, level)

    def _squares(self, at: Anchor, to_beta: Array, to_log_sigma: Array) -> Float[Array, "n m"]:
        moved = einsum("nj,jm->nm", self.X, to_beta * jnp.exp(-at.log_sigma))
        return (at.residuals[:, None] - moved) ** 2 * jnp.exp(-2 * to_log_sigma)[None]

    def change(self, at: Anchor, to_beta: Array, to_log_sigma: Array, df: Array | None) -> Array:
        def of_columns(to_beta: Array, to_log_sigma: Array, df: Array | None) -> Array:
            old, new = self.errors_at(at.df), self.errors_at(df)
            shapes = new.log_shape(self._squares(at, to_beta, to_log_sigma))
            rows = jnp.sum(shapes - old.log_shape(at.residuals**2)[:, None], 0)
            return rows + self.count * (new.log_peak() - old.log_peak() - to_log_sigma)

        def of_window(window: Window) -> Array:
            some = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, *window, -1), columns)
            return jax.checkpoint(of_columns)(*some)

        # Many rows take the columns a few at a time, and so does the gradient.
        columns, limit = (
            (to_beta, to_log_sigma, df),
            max(4 * chunk_elements() // max(len(self.y), 1), 8),
        )
        m = len(to_log_sigma)
        return of_columns(*columns) if m <= limit else map_windows(of_window, m, limit)

    def precisions(self, at: Anchor, beta: Array, log_sigma: Array, df: Array | None) -> Array:
        """E[τᵢ] for each row, given each of m values of the parameters."""
        squares = self._squares(at, beta - at.beta[:, None], log_sigma - at.log_sigma)
        return expected_precision(self.errors_at(df), squares)
