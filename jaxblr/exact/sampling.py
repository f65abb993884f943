"""Exact draws, by composition."""

import math
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxblr.core.batching import (
    Shape,
    Window,
    aligned,
    chunk_elements,
    even_size,
    map_windows,
    with_rank,
)
from jaxblr.core.floats import einsum
from jaxblr.core.inputs import batch_shape, check_columns, float_type
from jaxblr.core.programs import compiled
from jaxblr.exact.belief import NIG, Params, examine
from jaxblr.exact.marginals import noise_of_rows, noise_scale
from jaxblr.linalg.solve import covariance_root
from jaxblr.special.gamma import standard_gamma


@runtime_checkable
class Predicts(Protocol):
    """Draws that know the law of their own errors, as those of `run_mcmc` do."""

    def sample_predictive(
        self, key: PRNGKeyArray, X: ArrayLike, *, precision: ArrayLike | None = None
    ) -> Array: ...


@compiled("num_draws")
def sample(
    key: PRNGKeyArray, nig: NIG, num_draws: int, *, sigma2: ArrayLike | None = None
) -> Params:
    """Independent draws of σ² from IG(a, b), unless it is given, then of β from N(mean, σ² V).

    The shapes are `(..., num_draws, p)` and `(..., num_draws)`.
    """
    found = examine(nig, sigma2)
    scale, df, answered = noise_scale(found, sigma2)
    shape = (*scale.shape, num_draws)
    variance_key, beta_key = jax.random.split(key)
    sigma = jnp.broadcast_to(scale[..., None], shape)
    if sigma2 is None:
        a = df[..., None] / 2
        sigma = sigma * jnp.sqrt(a / standard_gamma(variance_key, a, shape))
    root = with_rank(covariance_root(found.triangle), len(shape) + 1)
    mean = with_rank(found.solution.coefficients[..., None, :], root.ndim)
    spread = _correlated_normals(beta_key, root, shape)
    beta = jnp.where(answered[..., None, None], mean + sigma[..., None] * spread, jnp.nan)
    return Params(beta, jnp.where(answered[..., None], sigma**2, jnp.nan))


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
    params: Params | Predicts,
    X: Float[ArrayLike, "... m p"],
    *,
    precision: ArrayLike | None = None,
) -> Float[Array, "... draws m"]:
    """A new response at each row of X for each draw, with noise of variance σ²/precision.

    The batch axes of X broadcast against those of the data sets. The noise is normal, unless
    `params` comes from `run_mcmc` on a model with other errors.
    """
    if isinstance(params, Predicts):
        return params.sample_predictive(key, X, precision=precision)
    return _add_normal_noise(key, *params, X, precision)


@compiled()
def _add_normal_noise(
    key: PRNGKeyArray, beta: Array, sigma2: Array, X: ArrayLike, precision: ArrayLike | None
) -> Array:
    dtype = float_type(beta)
    X, beta, sigma2 = (jnp.asarray(x, dtype) for x in (X, beta, sigma2))
    if beta.ndim == 1:
        return _add_normal_noise(key, beta[None], sigma2, X, precision)[..., 0, :]
    check_columns("X", X.shape, beta.shape[-1], 2)
    noise = noise_of_rows(X, precision)
    batch = batch_shape(params=beta.shape[:-2], X=X.shape[:-2], precision=noise.shape[:-1])
    beta, X, sigma2, noise = aligned(beta, X, sigma2[..., None], noise[..., None, :])
    normal = jax.random.normal(key, (*batch, beta.shape[-2], X.shape[-2]), dtype)
    return einsum("...dp,...mp->...dm", beta, X) + jnp.sqrt(sigma2 * noise) * normal
