"""Conjugate priors."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxblr.exact.belief import NIG
from jaxblr.exact.inputs import batch_shape, compiled, float_type
from jaxblr.exact.statistics import compress
from jaxblr.numerics import triangle as triangles
from jaxblr.numerics.batching import aligned, with_rank
from jaxblr.numerics.floats import diagonal, matvec
from jaxblr.numerics.solve import inverse_columns, is_singular, solve


@compiled("diagonal_V", "dtype")
def nig(
    mean: ArrayLike,
    V: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    *,
    diagonal_V: bool = False,
    dtype: Any = None,
) -> NIG:
    """The prior in which β given σ² is N(mean, σ² V), and σ² is IG(a, b).

    `V` is a scalar, a diagonal of shape `(p,)` or matrices of shape `(..., p, p)`. For a batch of
    diagonals `(..., p)` or of scalars `(..., 1)`, say `diagonal_V=True`. An `inf` on the diagonal
    makes that coefficient flat and takes ½ off the shape.

    >>> float(nig([0.0, 0.0], [jnp.inf, 10.0], 2.0, 1.0).a)
    1.5
    """
    dtype = dtype or float_type(mean, V, a, b)
    mean, V, a, b = (jnp.asarray(x, dtype) for x in (mean, V, a, b))
    is_matrix = V.ndim >= 2 and not diagonal_V
    if mean.ndim == 0 and V.ndim == 0:
        raise ValueError("mean and V are both scalars: give mean one entry for each coefficient")
    p = (mean if mean.ndim else V).shape[-1]
    if p == 0 or (V.shape[-2:] != (p, p) if is_matrix else V.shape[-1:] not in ((), (1,), (p,))):
        raise ValueError(
            f"mean has shape {mean.shape} and V has shape {V.shape}, but V must be a scalar, "
            f"({p},) or (..., {p}, {p}); for a batch of diagonals, pass diagonal_V=True"
        )
    design = V.shape[: -2 if is_matrix else -1]
    batch = batch_shape(mean=mean.shape[:-1], V=design, a=a.shape, b=b.shape)
    variances = diagonal(V) if is_matrix else jnp.broadcast_to(V, (*design, p))
    flat = variances == jnp.inf
    if is_matrix:
        factor, valid = _inverse_root(V, flat)
    else:
        root = jnp.where(flat, 0, lax.rsqrt(jnp.where(flat, 1, variances)))
        factor = root[..., None] * with_rank(jnp.eye(p, dtype=dtype), root.ndim + 1)
        valid = (variances > 0).all(-1)
    target = matvec(*(with_rank(factor, len(batch) + 2), jnp.broadcast_to(mean, (*batch, p))))
    triangle = triangles.unshifted(factor, target, 2 * jnp.broadcast_to(b, batch))
    return _checked(triangle, a, flat.sum(-1).astype(dtype), valid)


def _inverse_root(V: Float[Array, "... p p"], flat: Bool[Array, "... p"]) -> tuple[Array, Array]:
    """The upper triangle R with RᵀR = V⁻¹, and whether V is symmetric and positive definite."""
    crossed = flat[..., None] | flat[..., None, :]
    V = jnp.where(crossed, with_rank(jnp.eye(V.shape[-1], dtype=V.dtype), V.ndim), V)
    # Reversing the order of the coefficients gives V = U Uᵀ with U upper triangular.
    upper = jnp.linalg.cholesky(V[..., ::-1, ::-1])[..., ::-1, ::-1]
    factor = inverse_columns(upper).mT
    eps, spread = jnp.finfo(V.dtype).eps, jnp.sqrt(diagonal(V))
    symmetric = jnp.abs(V - V.mT) <= 1e-3 * spread[..., None] * spread[..., None, :]
    # A finite factor proves nothing: rounding can make a singular matrix look definite.
    definite = (factor**2).sum(-2) * diagonal(V) * eps < 1 / 16
    return jnp.where(crossed, 0, factor), symmetric.all((-2, -1)) & definite.all(-1)


def _checked(triangle: triangles.Triangle, a: Array, flat: Array, valid: Array) -> NIG:
    sums = triangle.sums
    finite = jnp.isfinite(sums.target).all(-1) & jnp.isfinite(sums.residual) & (sums.residual >= 0)
    a, flat, valid, finite = aligned(a, flat, valid, finite)
    initial = jnp.where(valid & finite & jnp.isfinite(a), a - flat / 2, jnp.nan)
    return NIG(triangle, initial, jnp.broadcast_to(flat, initial.shape))


@compiled("p", "dtype")
def reference_prior(p: int, *, dtype: Any = None) -> NIG:
    """The prior ∝ 1/σ² for p coefficients, under which every interval is the classical one."""
    return nig(jnp.zeros(p, dtype), jnp.inf, 0, 0)


@compiled()
def g_prior(
    X: Float[ArrayLike, "... n p"],
    g: ArrayLike,
    *,
    a: ArrayLike = 0.0,
    b: ArrayLike = 0.0,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> NIG:
    """Zellner's prior: β given σ² is N(0, g σ² (XᵀWX)⁻¹). By default, σ² has density ∝ 1/σ²."""
    zeros = jnp.zeros(jnp.shape(X)[-2:-1], float_type(X))
    data = compress(X, zeros, precision=precision, mask=mask).triangle
    g, a, b = (jnp.asarray(x, data.dtype) for x in (g, a, b))
    design = batch_shape(X=data.design_shape, g=g.shape)
    batch = batch_shape(X=design, a=a.shape, b=b.shape)
    valid, g = aligned(~is_singular(solve(data).collinearity), g)
    data = triangles.broadcast(data, design, batch)
    factor = data.sums.factor * with_rank(lax.rsqrt(g), len(design))[..., None, None]
    prior = triangles.unshifted(
        factor, jnp.zeros_like(data.sums.target), 2 * jnp.broadcast_to(b, batch)
    )
    valid &= (g > 0) & jnp.isfinite(g)
    return _checked(prior._replace(x_shift=data.x_shift), a, jnp.zeros_like(a), valid)
