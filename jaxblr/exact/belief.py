"""The Normal-Inverse-Gamma belief about (β, σ²), which is both prior and posterior."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxblr.core.batching import Shape, aligned, index_batch, with_rank
from jaxblr.core.floats import einsum, finite, nonzero, total, under_derivative
from jaxblr.core.inputs import batch_shape, check_columns
from jaxblr.core.programs import Memoised, compiled, exportable
from jaxblr.core.status import Status
from jaxblr.exact.verdict import verdict
from jaxblr.linalg import triangle as triangles
from jaxblr.linalg.solve import (
    Solution,
    covariance_root,
    harmless,
    is_singular,
    misfit,
    solve,
)
from jaxblr.linalg.triangle import Triangle
from jaxblr.special import gamma
from jaxblr.special.functions import LOG_2PI


@exportable
class Params(NamedTuple):
    """Values of the coefficients and of the noise variance."""

    beta: Float[Array, "... p"]
    sigma2: Float[Array, "..."]


@exportable
@dataclass(frozen=True, eq=False, repr=False)
class NIG(Memoised):
    """β given σ² is N(mean, σ² V), and σ² is IG(a, b). Index it to pick data sets.

    Build one with `nig`, `reference_prior` or `g_prior`. It is held as a triangle, so it may be
    improper and still serve as a prior. Where `status` is not 0, what it cannot give is NaN.
    """

    triangle: Triangle
    initial_a: Float[Array, "*#batch"]
    """`a` before any rows. NaN marks a prior that is not valid."""
    flat: Float[Array, "*#batch"]
    """How many coefficients had a flat prior."""

    @property
    def batch_shape(self) -> Shape:
        return self.triangle.batch_shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.triangle.dtype

    @property
    def num_coefficients(self) -> int:
        return self.triangle.columns

    @property
    def mean(self) -> Float[Array, "*batch p"]:
        return _mean(self)

    @property
    def V(self) -> Float[Array, "*batch p p"]:
        return _covariance(self)

    @property
    @compiled()
    def a(self) -> Float[Array, "*batch"]:
        return jnp.broadcast_to(shape_parameter(self), self.batch_shape)

    @property
    def b(self) -> Float[Array, "*batch"]:
        return _scale(self)

    @compiled("allow_improper")
    def log_prob(self, params: Params, allow_improper: bool = False) -> Float[Array, "..."]:
        """The joint log density of (β, σ²). The batch axes of both broadcast.

        It is NaN for an improper belief. With `allow_improper`, flat coefficients have density 1,
        and an improper σ² has the inverse-gamma density without its constant.
        """
        beta, sigma2 = (jnp.asarray(x, self.dtype) for x in params)
        check_columns("beta", beta.shape, self.num_coefficients)
        batch_shape(belief=self.batch_shape, beta=beta.shape[:-1], sigma2=sigma2.shape)
        found = examine(self)
        triangle = without_nan(self.triangle)
        squares, sigma2, a, b, constant, free, status = aligned(
            misfit(triangle, beta), sigma2, found.a, found.b, *log_constant(triangle), found.status
        )
        positive = jnp.where(sigma2 <= 0, 1, sigma2)
        log_sigma2 = jnp.log(positive)
        # Each flat coefficient has taken ½ off the shape, and gives it back here.
        a, proper = a + (self.num_coefficients - free) / 2, (b > 0)
        proper &= a > 0
        safe_a, safe_b = jnp.where(proper, a, 1), jnp.where(proper, b, 1)
        of_variance = jnp.where(
            proper,
            gamma.log_density(jnp.log(safe_b / safe_a / positive), safe_a),
            -a * log_sigma2 - b / positive,
        )
        value = constant - (free / 2 + 1) * log_sigma2 - squares / (2 * positive) + of_variance
        value = jnp.where(sigma2 <= 0, -jnp.inf, value)
        return jnp.where(has_density(status, b, allow_improper), value, jnp.nan)

    def numbers(self) -> int:
        return triangles.size(self.triangle)

    def astype(self, dtype: Any) -> "NIG":
        """The same belief in another floating type."""
        if self.dtype == dtype:
            return self
        return NIG(
            triangles.astype(self.triangle, dtype),
            self.initial_a.astype(dtype),
            self.flat.astype(dtype),
        )

    def holding(self, triangle: Triangle, initial_a: Array | None = None) -> "NIG":
        """The belief that descends from the same prior and has this triangle."""
        rest = self.initial_a if initial_a is None else initial_a, self.flat
        shape = triangle.batch_shape
        return NIG(triangle, *(jnp.broadcast_to(x.astype(triangle.dtype), shape) for x in rest))

    def broadcast_to(self, shape: Shape) -> "NIG":
        """A whole copy for each member of a batch: to start a `scan` or enter a `vmap`."""
        rest = (jnp.broadcast_to(x, shape) for x in (self.initial_a, self.flat))
        return NIG(triangles.broadcast(self.triangle, shape, shape), *rest)

    def to_arrays(self) -> dict[str, Array]:
        """Named arrays to store, which `from_arrays` of this or any later version reads."""
        return triangles.to_arrays(self.triangle) | {"initial_a": self.initial_a, "flat": self.flat}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike]) -> "NIG":
        """The belief that `to_arrays` stored. One in float64 needs JAX's 64-bit mode."""
        stored = np.dtype(getattr(arrays["factor"], "dtype", float))
        if jax.dtypes.canonicalize_dtype(stored) != stored:
            raise ValueError("this belief is in float64: load it inside `jax.enable_x64(True)`")
        rest = (jnp.asarray(arrays[name]) for name in ("initial_a", "flat"))
        return cls(triangles.from_arrays(arrays), *rest)

    def __getitem__(self, key: Any) -> "NIG":
        rest = (index_batch(x, 0, self.batch_shape, key) for x in (self.initial_a, self.flat))
        return NIG(triangles.index(self.triangle, key), *rest)

    def __repr__(self) -> str:
        if not isinstance(self.flat, jax.Array) or isinstance(self.flat, jax.core.Tracer):
            return "NIG(...)"
        return f"NIG(mean={self.mean}, a={self.a}, b={self.b}, status={status(self)})"


class Examined(NamedTuple):
    """A belief's solution, shape, scale, status and triangle.

    Where the status is not 0, the rest mean nothing, and every result must be masked at the end.
    Under a derivative they hold no NaN there, which would reach the other data sets.
    """

    solution: Solution
    a: Float[Array, "*batch"]
    b: Float[Array, "*batch"]
    status: Int[Array, "*batch"]
    triangle: Triangle


def shape_parameter(nig: NIG) -> Float[Array, "*#batch"]:
    initial, count = aligned(nig.initial_a, triangles.count(nig.triangle))
    return initial + count / 2


def examine(nig: NIG, sigma2: ArrayLike | None = None) -> Examined:
    """Solve a belief and judge the result, given any known σ²."""
    known = None if sigma2 is None else jnp.asarray(sigma2, nig.dtype)
    if known is not None:
        batch_shape(belief=nig.batch_shape, sigma2=known.shape)
    triangle, a = nig.triangle, shape_parameter(nig)
    a = jnp.broadcast_to(a, jnp.broadcast_shapes(a.shape, nig.batch_shape))
    solution, b = solve(triangle, nig.memo), triangles.residual(triangle) / 2
    code = verdict(triangle, solution, a, nig.flat, known)
    cleared = jax.tree.map(finite, (solution[:2], a, b))
    cleared += (harmless(triangle, ~(solution.condition < 1 / jnp.finfo(nig.dtype).eps)),)
    estimates, a, b, triangle = under_derivative((solution[:2], a, b, triangle), cleared)
    return Examined(Solution._make((*estimates, *solution[2:])), a, b, code, triangle)


def without_nan(triangle: Triangle) -> Triangle:
    """As in `Examined`, for uses in which a singular triangle has a meaning."""
    return under_derivative(triangle, harmless(triangle))


def log_constant(triangle: Triangle) -> tuple[Array, Array]:
    """The log normaliser of β given σ² = 1, and the number of directions that it covers."""
    pivots = triangles.pivots(triangle)
    free = total((pivots != 0).astype(triangle.dtype))
    return total(jnp.log(nonzero(pivots))) - free / 2 * LOG_2PI, free


def has_density(status: Array, b: Array, allow_improper: bool) -> Array:
    """Whether a belief with this status and scale can be evaluated."""
    if allow_improper:
        return (status == Status.OK.value) | (status == Status.IMPROPER.value)
    return (status == Status.OK.value) & (b > 0)


@compiled(tiny=1024)
def status(nig: NIG, *, sigma2: ArrayLike | None = None) -> Int[Array, "*batch"]:
    """A `Status` code for each data set: 0 when all is well."""
    return examine(nig, sigma2).status


def _answered(nig: NIG) -> tuple[Examined, Array, Array]:
    """Where the parameters of β, and those of σ², can be read. A prior shows what it was given."""
    found = examine(nig)
    code, count, collinearity = aligned(
        found.status, triangles.count(nig.triangle), found.solution.dependence
    )
    as_given = (count == 0) & (code == Status.IMPROPER.value)
    return found, (code == 0) | (as_given & ~is_singular(collinearity)), (code == 0) | as_given


@compiled(tiny=1024)
def _mean(nig: NIG) -> Array:
    found, answered, _ = _answered(nig)
    return jnp.where(answered[..., None], found.solution.coefficients, jnp.nan)


@compiled(tiny=1024)
def _scale(nig: NIG) -> Array:
    found, _, answered = _answered(nig)
    return jnp.where(answered, found.b, jnp.nan)


@compiled()
def _covariance(nig: NIG) -> Array:
    found, answered, _ = _answered(nig)
    root = with_rank(covariance_root(found.triangle), len(nig.batch_shape) + 2)
    return jnp.where(answered[..., None, None], einsum("...ki,...kj->...ij", root, root), jnp.nan)
