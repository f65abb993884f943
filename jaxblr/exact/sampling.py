"""Exact draws, by composition."""

import math
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxblr.exact.belief import NIG, Params, covariance_root, examine
from jaxblr.exact.inputs import batch_shape, check_columns, compiled, float_type
from jaxblr.exact.marginals import noise_of_rows, noise_scale
from jaxblr.numerics.batching import (
    Shape,
    Window,
    aligned,
    chunk_elements,
    even_size,
    map_windows,
    with_rank,
)
from jaxblr.numerics.floats import einsum
from jaxblr.numerics.gamma import standard_gamma


class HasParams(Protocol):
    @property
    def beta(self) -> Array: ...
    @property
    def sigma2(self) -> Array: ...


@compiled("num_draws")
def sample(
    key: PRNGKeyArray, nig: NIG, num_draws: int, *, sigma2: ArrayLike | None = None
) -> Params:
    """Independent draws of σ² from IG(a, b), unless it is given, then of β from N(mean, σ² V).

    The shapes are `(..., num_draws, p)` and `(..., num_draws)`.
    """
    found = examine(nig, sigma2)
    scale, df = noise_scale(found, sigma2)
    shape = (*scale.shape, num_draws)
    variance_key, beta_key = jax.random.split(key)
    sigma = jnp.broadcast_to(scale[..., None], shape)
    if sigma2 is None:
        a = df[..., None] / 2
        sigma = sigma * jnp.sqrt(a / standard_gamma(variance_key, a, shape))
    root = with_rank(covariance_root(nig), len(shape) + 1)
    mean = with_rank(found.solution.coefficients[..., None, :], root.ndim)
    spread = _correlated_normals(beta_key, root, shape)
    return Params(mean + sigma[..., None] * spread, sigma**2)


def _correlated_normals(key: PRNGKeyArray, root: Array, shape: Shape) -> Array:
    """Standard normals times `root`, made in blocks small enough to stay in the cache."""
    *batch, draws = shape
    p, size = root.shape[-1], even_size(draws, 1024)
    keys = jax.random.split(key, -(-draws // size))

    def of_blocks(window: Window) -> Array:
        some = lax.dynamic_slice_in_dim(keys, *window)
        normal = jax.vmap(lambda k: jax.random.normal(k, (*batch, size, p), root.dtype), 0, -3)(
            some
        )
        return einsum("...bdk,...kp->...bdp", normal, root)

    limit = chunk_elements() // max(1, 16 * math.prod(batch) * size * p)
    blocks = map_windows(of_blocks, len(keys), limit, axis=len(batch))
    return blocks.reshape(*batch, len(keys) * size, p)[..., :draws, :]


def sample_predictive(
    key: PRNGKeyArray,
    params: HasParams,
    X: Float[ArrayLike, "... m p"],
    *,
    precision: ArrayLike | None = None,
) -> Float[Array, "... draws m"]:
    """A new response at each row of X for each draw, with normal noise of variance σ²/precision.

    The batch axes of X broadcast against those of the data sets: all that come before the draws,
    or before the chains when `params` comes from `run_mcmc`.
    """
    chained = hasattr(params, "status")
    return _sample_predictive(key, params.beta, params.sigma2, X, precision, chained)


@compiled("chained")
def _sample_predictive(
    key: PRNGKeyArray,
    beta: Array,
    sigma2: Array,
    X: ArrayLike,
    precision: ArrayLike | None,
    chained: bool,
) -> Array:
    dtype = float_type(beta)
    X, sigma2 = jnp.asarray(X, dtype), jnp.asarray(sigma2, dtype)
    check_columns("X", X.shape, beta.shape[-1], 2)
    draws = beta.shape[-3 if chained else -2 : -1]
    batch = beta.shape[: beta.ndim - 1 - len(draws)]
    noise = noise_of_rows(X, precision)
    whole = batch_shape(params=batch, X=X.shape[:-2], precision=noise.shape[:-1])
    sigma2 = jnp.broadcast_to(sigma2, beta.shape[:-1]).reshape(*batch, -1, 1)
    beta, X, sigma2, noise = aligned(
        beta.reshape(*batch, -1, X.shape[-1]), X, sigma2, noise[..., None, :]
    )
    normal = jax.random.normal(key, (*whole, beta.shape[-2], X.shape[-2]), dtype)
    y = einsum("...dp,...mp->...dm", beta, X) + jnp.sqrt(sigma2 * noise) * normal
    return y.reshape(*whole, *draws, X.shape[-2])
