"""Priors that a batch of data sets learns together."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxblr.core.batching import select
from jaxblr.core.floats import diagonal, einsum, matvec, nonzero
from jaxblr.core.rows import Rows
from jaxblr.exact.belief import NIG, examine
from jaxblr.exact.posterior import condition, log_variance_integral
from jaxblr.exact.priors import nig, reference_prior
from jaxblr.exact.statistics import Statistics
from jaxblr.linalg import triangle as triangles
from jaxblr.linalg.absorb import absorb
from jaxblr.linalg.kernels.substitution import solve_rows
from jaxblr.linalg.triangle import Sums, Triangle
from jaxblr.selection.scales import marginalise
from jaxblr.special.minimise import minimise

# The least prior standard deviation, in standard errors of a typical data set. Groups that do not
# differ have their optimum at zero, where V would be singular.
_TIGHTEST = 0.01


def drop_intercept(sums: Sums) -> Sums:
    """What is left once a flat coefficient 0 is integrated out: the triangle without row 0."""
    count = sums.count - (sums.factor[..., 0, 0] != 0).astype(sums.count.dtype)
    return sums._replace(factor=sums.factor[..., 1:, 1:], target=sums.target[..., 1:], count=count)


def _noise_loss(point: Float[Array, " 2"], count: Array, squares: Array) -> Array:
    """Minus the log evidence of sums of squares, for a = exp(point[0]) and b/a = exp(point[1])."""
    a, b = jnp.exp(point[0]), jnp.exp(point.sum())
    return -log_variance_integral(a, b, count / 2, squares / 2)


def fit_noise(groups: Triangle, max_steps: int) -> tuple[NIG, Bool[Array, ""]]:
    """A flat prior on β, and the inverse gamma that best explains the residual variances."""
    found = examine(condition(reference_prior(groups.columns), Statistics(groups)))
    usable = (found.status == 0) & (found.b > 0)
    count, squares = (jnp.where(usable, 2 * x, 0) for x in (found.a, found.b))
    members = usable.sum().astype(count.dtype)
    unit = jnp.exp(jnp.log(nonzero(squares) / nonzero(count)).sum() / members)

    def loss(point: Array) -> Array:
        return _noise_loss(point, count, squares / unit).sum() / members

    point, converged = minimise(loss, jnp.zeros(2, groups.dtype), max_steps)
    mean = jnp.zeros(groups.columns, groups.dtype)
    # The flat coefficients take p/2 off the shape, which the rows that they use up give back.
    return nig(mean, jnp.inf, jnp.exp(point[0]), unit * jnp.exp(point.sum())), converged


def fit_pooled(
    groups: Triangle, flat_intercept: bool, max_steps: int
) -> tuple[NIG, Bool[Array, ""]]:
    """The NIG prior under which the groups are most probable."""
    p, dtype = groups.columns, groups.dtype
    groups = triangles.broadcast(groups, groups.batch_shape, groups.batch_shape)
    usable = triangles.is_finite(groups) & jnp.isfinite(triangles.log_weight(groups))
    groups = select(usable, groups, jax.tree.map(jnp.zeros_like, groups))
    members = (triangles.count(groups) > 0).sum().astype(dtype)

    def pool(sums: Sums) -> Triangle:
        width = sums.target.shape[-1]
        return absorb(
            triangles.empty(width, dtype),
            Rows(sums.factor.reshape(-1, width), sums.target.ravel()),
            final=True,
        )

    # The search runs where the pooled fit is zero and a typical group has unit information, so
    # that it is well conditioned and ignores units.
    centre = triangles.shifts(pool(triangles.as_given(groups)))
    data = triangles.in_columns(groups, jax.tree.map(lambda shift: shift[None], centre))
    data = drop_intercept(data) if flat_intercept else data
    whole = triangles.as_given(pool(data))
    typical = whole.factor / jnp.sqrt(members)
    origin = solve_rows(whole.factor, whole.target[None])[0]
    unit = (whole.residual + data.residual.sum()) / data.count.sum()
    design = solve_rows(typical, data.factor, transpose=True)
    target = (data.target - matvec(data.factor, origin[None])) / jnp.sqrt(unit)

    def loss(point: tuple[Array, Array, Array]) -> Array:
        mean, root, noise = point
        spread = einsum("gij,jk->gik", design, jnp.triu(root))
        log_root, distance = marginalise(spread, target - matvec(design, mean[None]))
        return (
            log_root + _noise_loss(noise, data.count, data.residual / unit + distance)
        ).sum() / members

    start = jnp.zeros_like(origin), jnp.eye(len(origin), dtype=dtype), jnp.array([1, 0], dtype)
    (mean, root, noise), converged = minimise(loss, start, max_steps)

    # V = T⁻¹ root rootᵀ T⁻ᵀ for the typical factor T, so the prior's factor is root⁻¹ T.
    root = jnp.triu(root) * jnp.where(diagonal(root) < 0, -1, 1).astype(dtype)[None]
    root = jnp.where(jnp.eye(len(root), dtype=bool), jnp.maximum(root, _TIGHTEST), root)
    rows = jnp.column_stack([typical, matvec(typical, origin) + jnp.sqrt(unit) * mean])
    rows = jnp.pad(solve_rows(root, rows.T).T, ((p - len(root), 0),) * 2)
    prior = triangles.from_factor(rows[:, :p], rows[:, p], 2 * unit * jnp.exp(noise.sum()), centre)
    flat = jnp.asarray(flat_intercept, dtype)
    a = jnp.where(jnp.isfinite(rows).all(), jnp.exp(noise[0]) - flat / 2, jnp.nan)
    return NIG(prior, a, flat), converged
