"""Conjugate priors."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxblr.core.arrays import as_array
from jaxblr.core.batching import aligned, is_symbolic, with_rank
from jaxblr.core.floats import diagonal, matvec
from jaxblr.core.inputs import batch_shape, float_type
from jaxblr.core.programs import compiled
from jaxblr.exact.belief import NIG, without_nan
from jaxblr.exact.statistics import Statistics, compress
from jaxblr.linalg import triangle as triangles
from jaxblr.linalg.kernels.substitution import inverse_columns
from jaxblr.linalg.solve import is_singular, solve


@compiled("diagonal_V", "dtype", tiny=64)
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
    triangle = triangles.from_factor(factor, target, 2 * jnp.broadcast_to(b, batch))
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
    usable = triangles.is_finite(triangle) & (triangles.residual(triangle) >= 0)
    a, flat, valid, usable = aligned(a, flat, valid, usable)
    initial = jnp.where(valid & usable & jnp.isfinite(a), a - flat / 2, jnp.nan)
    return NIG(triangle, initial, jnp.broadcast_to(flat, initial.shape))


def reference_prior(p: int, *, dtype: Any = None) -> NIG:
    """The prior ∝ 1/σ² for p coefficients, under which every interval is the classical one."""
    if operator.index(p) < 1:
        raise ValueError(f"a prior needs at least one coefficient, not {p}")
    return _reference_prior(p=operator.index(p), dtype=dtype)


@compiled("p", "dtype", tiny=64)
def _reference_prior(p: int, dtype: Any) -> NIG:
    """As constants, which take a third of the time of `nig` to compile."""
    zero: Any = np.zeros((), jax.dtypes.canonicalize_dtype(dtype or float))
    shapes = jax.eval_shape(lambda: triangles.empty(p, zero.dtype))
    return NIG(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes), zero - p / 2, zero + p)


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
    X = as_array(X)
    rows = np.shape(X)[-2:-1]
    # A response of zeros. As Booleans, they leave the floating type to X.
    zeros = jnp.zeros(rows, bool) if is_symbolic(*rows) else np.zeros(rows, bool)
    return zellner(compress(X, zeros, precision=precision, mask=mask), g, a, b, False, True)


@compiled("flat_intercept", "checked")
def zellner(data: Statistics, g: Any, a: Any, b: Any, flat_intercept: bool, checked: bool) -> NIG:
    """The g-prior of a design. Without row 0, its triangle is that of the centred slopes.

    If `checked`, dependent columns make the prior invalid. Otherwise the posterior reports them.
    """
    triangle = data.triangle
    g, a, b = (jnp.asarray(x, triangle.dtype) for x in (g, a, b))
    design = batch_shape(X=triangle.design_shape, g=g.shape)
    batch = batch_shape(X=design, a=a.shape, b=b.shape)
    regular = ~is_singular(solve(triangle).dependence) if checked else jnp.ones((), bool)
    valid, g = aligned(regular, g)
    valid &= (g > 0) & jnp.isfinite(g)
    triangle = triangles.broadcast(without_nan(triangle), design, batch)
    sums = triangles.in_columns(triangle)
    factor = (
        sums.factor * with_rank(lax.rsqrt(jnp.where(valid, g, 1)), len(design))[..., None, None]
    )
    factor = factor.at[..., 0, :].set(0) if flat_intercept else factor
    residual = 2 * jnp.broadcast_to(b, batch)
    by = triangles.shifts(triangle)._replace(y=jnp.zeros_like(residual))
    prior = triangles.from_factor(factor, jnp.zeros_like(sums.target), residual, by)
    return _checked(prior, a, jnp.full_like(a, flat_intercept), valid)
