"""From rows to the problem that the chains see: flat columns projected out, the rest of norm 1."""

import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxblr.core.floats import diagonal, einsum, join, nonzero
from jaxblr.core.inputs import batch_shape
from jaxblr.core.rows import Rows
from jaxblr.core.status import Status, first_failure
from jaxblr.exact.statistics import compress
from jaxblr.linalg import triangle as triangles
from jaxblr.linalg.centring import centre_of_rows, common_shifts
from jaxblr.linalg.kernels.substitution import inverse_columns
from jaxblr.linalg.solve import is_singular
from jaxblr.mcmc.parameters import Index, member
from jaxblr.selection.shrinkage.scales import FAMILIES

if TYPE_CHECKING:
    from jaxblr.selection.shrinkage.priors import ShrinkagePrior


class Design(NamedTuple):
    """The likelihood σ^(-df) exp(-(|target - matrix γ|² + rest) / 2σ²), with σ's prior in it.

    γⱼ ~ N(0, (σ θⱼ)²), where θⱼ = τ λⱼ `unit`ⱼ. The matrix has min(n, p) rows or fewer.
    """

    matrix: Float[Array, "rows shrunk"]
    target: Float[Array, " rows"]
    rest: Float[Array, ""]
    df: Float[Array, ""]
    unit: Float[Array, " shrunk"]
    scale: Float[Array, ""]

    @property
    def is_wide(self) -> bool:
        return self.matrix.shape[-2] < self.matrix.shape[-1]


class Original(NamedTuple):
    """The way back to the columns as given, which are ordered with the flat ones first."""

    norms: Float[Array, " shrunk"]
    y_norm: Float[Array, ""]
    top: Float[Array, "flat q"]
    """The flat columns' rows of the triangle of the shifted `[X y]`."""
    shifts: Float[Array, " q"]
    sizes: Float[Array, " q"]
    """The norms of the shifted columns."""

    def coefficients(
        self, gamma: Float[Array, "shrunk m"], noise: Float[Array, "flat m"]
    ) -> Float[Array, "p m"]:
        """All of β, given the shrunk part and N(0, σ²) noise for the flat part."""
        beta, f = gamma * (self.y_norm / self.norms)[:, None], len(self.top)
        if not f:
            return beta
        left = self.top[:, -1:] - einsum("fj,jm->fm", self.top[:, f:-1], beta)
        flat = einsum("kf,km->fm", inverse_columns(self.top[:, :f]), left + self.y_norm * noise)
        beta = jnp.concatenate([flat, beta])
        return beta.at[0].add(self.shifts[-1] - einsum("j,jm->m", self.shifts[:-1], beta))

    def rounding(self, beta: Float[Array, " p"]) -> Float[Array, ""]:
        """A bound on the rounding of the fitted values, as a norm."""
        terms = (self.sizes * join(beta, jnp.ones_like(beta[0])))[min(len(self.top), 1) :]
        return 2 * jnp.finfo(beta.dtype).eps * jnp.linalg.norm(terms)


class Problem(NamedTuple):
    """A batch of data sets, along one axis, with a status in the shape of the batch."""

    design: Design
    original: Original
    status: Int[Array, "*batch"]
    lacks_intercept: Bool[Array, " total"]


def prepare(prior: "ShrinkagePrior", rows: Rows) -> Problem:
    """Reduce each data set once, so that no step of a chain reads more than p rows."""
    (n, p), dtype = rows.X.shape[-2:], rows.X.dtype
    batch = batch_shape(prior=prior.batch_shape, data=rows.batch_shape)
    flat, shrunk = prior.columns(p)
    order, f = np.concatenate([flat, shrunk]), len(flat)
    if (order != np.arange(p)).any():
        rows = rows.map(lambda part, axis: part[..., order] if axis == -2 else part)
    rows = rows.with_batch_rank(len(batch))
    prior = jax.tree.map(lambda x: jnp.asarray(x, dtype), prior)
    count, log_weight = rows.totals()
    lacking = ~_is_constant(rows) if prior.checks_intercept else jnp.zeros((), bool)
    tall = None
    if not f < n < p:
        tall = compress(rows.X, rows.y, precision=rows.weight, mask=rows.mask).triangle

    def of_set(number: Array) -> Problem:
        index: Index = jnp.unravel_index(number, batch) if batch else ()

        def pick(x: Array | None, core: int = 0) -> Array:
            return x if x is None else member(x, core, index)  # type: ignore[return-value]

        if tall is None:
            triangle, shifts = _trapezoid(rows.map(lambda part, axis: pick(part, -axis)))
            residual = jnp.zeros((), dtype)
        else:
            sums, by = triangles.in_columns(tall), triangles.shifts(tall)
            triangle = join(pick(sums.factor, 2), pick(sums.target, 1))
            shifts, residual = join(pick(by.x, 1), pick(by.y)), pick(sums.residual)
        own = jax.tree.map(pick, prior)
        design, original, code = _project(own, f, triangle, shifts, residual, pick(count))
        valid = (own.a >= 0) & (own.b >= 0) & jnp.isfinite(own.a + own.b)
        valid &= True if own.scale is None else (own.scale > 0) & jnp.isfinite(own.scale)
        finite = jnp.isfinite(original.sizes).all()
        lacks = pick(lacking) & finite & (pick(count) > 0)
        code = first_failure(
            (~valid, Status.BAD_PRIOR),
            (~jnp.isfinite(pick(log_weight)), Status.BAD_PRECISION),
            (~finite, Status.NONFINITE_INPUT),
            (lacks, Status.BAD_PRIOR),
            (code != 0, code),
        )
        return Problem(design, original, code, lacks)

    problem = jax.vmap(of_set)(jnp.arange(math.prod(batch), dtype=jnp.int32))
    return problem._replace(status=problem.status.reshape(batch))


def _is_constant(rows: Rows) -> Bool[Array, "*design"]:
    """Whether column 0 has one value, other than zero, in the rows that are present."""
    column, weights = rows.X[..., 0], rows.weights()
    present = True if weights is None else weights != 0
    low = jnp.where(present, column, jnp.inf).min(-1, initial=jnp.inf)
    return (low == jnp.where(present, column, -jnp.inf).max(-1, initial=-jnp.inf)) & (low != 0)


def _trapezoid(rows: Rows) -> tuple[Float[Array, "n q"], Float[Array, " q"]]:
    """The n rows of the triangle of a wide `[X y]` that are not zero, and its shifts."""
    centre = centre_of_rows(rows)
    shifts = common_shifts(centre, centre)
    A = rows.columns(*shifts).T
    # With the absent rows last, no reflection touches them, and they stay exactly zero.
    A = A[jnp.argsort(~(A != 0).any(1), stable=True)]
    return jnp.linalg.qr(A, mode="r"), join(*shifts)


def _project(
    prior: "ShrinkagePrior", f: int, triangle: Array, shifts: Array, residual: Array, count: Array
) -> tuple[Design, Original, Int[Array, ""]]:
    """Integrate out the first `f` columns, which only drops their rows of the triangle."""
    eps, p = jnp.finfo(triangle.dtype).eps, triangle.shape[1] - 1

    def norms_of(rows: Array) -> Array:
        return jnp.sqrt(jnp.sum(rows**2, 0).at[-1].add(residual))

    unshifted = triangle.at[0].add(triangle[0, 0] * shifts)
    given = norms_of(unshifted)
    if not f:
        triangle, shifts = unshifted, 0 * shifts
    sizes, left = norms_of(triangle), norms_of(triangle[f:])
    left = jnp.concatenate([jnp.abs(diagonal(triangle[:f, :f])), left[f:]])
    vanishes = is_singular(given / left)[:-1]
    # A shrunk column needs a norm of its own only if that sets the scale of its prior.
    matters = np.arange(p) < (p if prior.standardise else f)

    norms = jnp.where(vanishes, 1, left[:-1])[f:]
    y_norm = nonzero(jnp.sqrt(left[-1] ** 2 + 2 * prior.b))
    unit = jnp.full_like(norms, jnp.sqrt(count)) if prior.standardise else norms
    scale = prior.scale
    if scale is None:
        scale = FAMILIES[prior.family].default_scale(count, jnp.where(vanishes[f:], 0, unit))
    design = Design(
        jnp.where(vanishes[None, f:], 0, triangle[f:, f:-1] / norms[None]),
        triangle[f:, -1] / y_norm,
        (residual + 2 * prior.b) / y_norm**2,
        count - f + 2 * prior.a,
        unit,
        scale,
    )
    # Under p(σ²) ∝ 1/σ², an exact fit with rows to spare puts infinite mass at σ = 0.
    spare = jnp.where(count > p, jnp.sqrt(residual), left[-1])
    exact = (prior.b == 0) & (spare <= 8 * eps * sizes[-1])
    code = first_failure(
        ((vanishes & matters).any() | (count < f) | (design.df <= 0) | exact, Status.IMPROPER),
        ((matters & (eps * sizes > left / 200)[:-1]).any(), Status.IMPRECISE),
    )
    return design, Original(norms, y_norm, triangle[:f], shifts, sizes), code
