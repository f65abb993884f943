"""One interface over NumPyro distributions and plain functions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial, register_dataclass
from jaxtyping import Array, ArrayLike

from jaxblr.core.batching import Shape
from jaxblr.core.floats import total
from jaxblr.mcmc.parameters import Index, is_distribution, is_family, map_parameters, member


def flat(_: Array) -> float:
    """The log density that is the same everywhere."""
    return 0.0


def scale_invariant(sigma: Array) -> Array:
    """The log density of p(σ) ∝ 1/σ."""
    return -jnp.log(sigma)


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Density:
    """A log density of a scalar (`core` 0) or of all the coefficients (`core` 1)."""

    source: Any
    lower: Any = None
    upper: Any = None
    core: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def shape(self) -> Shape:
        """The batch axes, then the axis of the coefficients if there is one."""
        if is_distribution(self.source):
            return self.source.batch_shape + self.source.event_shape
        return jnp.broadcast_shapes(*map(jnp.shape, jax.tree.leaves((self.lower, self.upper))))

    @property
    def batch_shape(self) -> Shape:
        return self.shape[: max(len(self.shape) - self.core, 0)]

    @property
    def is_normal(self) -> bool:
        if isinstance(self.source, Partial):
            return self.source.func is flat and self.lower is None and self.upper is None
        return is_family(self.source, "Normal", "MultivariateNormal")

    @property
    def hides_support(self) -> bool:
        """Whether this is a function that may rule out some values without declaring it."""
        return isinstance(self.source, Partial) and self.source.func not in (flat, scale_invariant)

    @property
    def is_log_concave(self) -> bool:
        """Whether it is known to be, which leaves β one mode and light tails given σ."""
        source = self.source
        if is_family(
            source, *(f"{side}TruncatedDistribution" for side in ("Left", "Right", "TwoSided"))
        ):
            source = source.base_dist
        families = "Normal", "Laplace", "Logistic", "HalfNormal", "Exponential", "Uniform"
        return self.is_normal or is_family(source, *families)

    def _support(self) -> Any:
        support = self.source.support if is_distribution(self.source) else None
        while type(support).__name__.strip("_") in ("IndependentConstraint", "RealVector"):
            support = support.base_constraint  # type: ignore[union-attr]
        return support

    @property
    def transform(self) -> Any:
        """The map onto a support that is not a box, such as a simplex; otherwise None."""
        support = self._support()
        if support is None or support.event_dim == 0:
            return None
        from numpyro.distributions import biject_to

        return biject_to(support)

    def bounds(self) -> tuple[Any, Any]:
        """The ends of the support, each None where there is none."""
        support = self._support()
        if support is None:
            return self.lower, self.upper
        return getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)

    def astype(self, dtype: Any) -> "Density":
        """The density in `dtype`, with NaN for each parameter that its family does not allow."""

        def cast(leaf: Any, _: int = 0, constraint: Any = None) -> Any:
            if jnp.result_type(leaf) == jnp.bool_:
                return leaf
            leaf = jnp.asarray(leaf, dtype)
            if constraint is None or constraint.event_dim or not hasattr(constraint, "lower_bound"):
                return leaf
            return jnp.where(constraint(leaf), leaf, jnp.nan)

        if is_distribution(self.source):
            return dataclasses.replace(self, source=map_parameters(self.source, cast))
        lower, upper = jax.tree.map(cast, (self.lower, self.upper))
        return dataclasses.replace(self, lower=lower, upper=upper)

    def member(self, index: Index) -> "Density":
        """The density of one data set."""
        if not self.batch_shape:
            return self
        if not is_distribution(self.source):
            ends = jax.tree.map(lambda end: member(end, self.core, index), (self.lower, self.upper))
            return Density(self.source, ends[0], ends[1], self.core)
        keep = self.core - len(self.source.event_shape)
        source = map_parameters(
            self.source, lambda leaf, core, _: member(leaf, core + keep, index), keep
        )
        return dataclasses.replace(self, source=source)

    def log_prob(self, x: Array) -> Array:
        """The log density, -inf outside the support. `x` broadcasts with the batch."""
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            if not is_distribution(self.source):
                return self._of_function(x)
            support, joint = self.source.support, len(self.source.event_shape)
            if self.transform is None and all(end is None for end in self.bounds()):
                value = self.source.log_prob(x)
            else:
                inside = support(x)
                safe = jax.lax.stop_gradient(x)
                value = self.source.log_prob(jnp.where(inside[(..., *[None] * joint)], x, safe))
                value = jnp.where(inside, value, -jnp.inf)
            return (total(value) if self.core > joint else value).astype(x.dtype)

    def _of_function(self, x: Array) -> Array:
        def one(point: Array) -> Array:
            return jnp.sum(jnp.asarray(self.source(point), x.dtype))

        value = jnp.vectorize(one, signature="(p)->()" if self.core else "()->()")(x)
        for end, beyond in ((self.lower, jnp.less), (self.upper, jnp.greater)):
            if end is not None:
                outside = beyond(x, end)
                value = jnp.where(outside.any(-1) if self.core else outside, -jnp.inf, value)
        return value

    def allows(self, x: Array) -> Array:
        """Whether the density is positive at `x`: for each coefficient, where that can be told."""
        if self.core and not is_distribution(self.source):
            points = x.reshape(-1, x.shape[-1])
            terms = jax.vmap(lambda point: jnp.asarray(self.source(point), x.dtype))(points)
            if terms.shape == points.shape:
                return (terms > -jnp.inf).reshape(x.shape)
        positive = self.log_prob(x) > -jnp.inf
        return jnp.broadcast_to(positive[..., None], x.shape) if self.core else positive

    def peak(self, x: Array) -> Array:
        """A guess at where the density is highest, as seen from `x`."""
        source = getattr(self.source, "base_dist", self.source)
        if is_distribution(source) and not hasattr(self.source, "transforms"):
            loc = getattr(source, "loc", None)
            if loc is not None:
                return jnp.broadcast_to(loc, x.shape).astype(x.dtype)
        # This step lands on the centre both from a normal tail and from a power-law tail.
        slope, bend = jax.jvp(jax.grad(self.log_prob), (x,), (jnp.ones_like(x),))
        guess = x + slope / jnp.abs(bend)
        return jnp.where(slope == 0, x, jnp.where(jnp.isfinite(guess), guess, 0))


def bounded(
    log_density: Callable[[Array], ArrayLike],
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
) -> Density:
    """A function as a prior that is zero outside `[lower, upper]`.

    A function may instead return -inf there, and a sampler then searches for the bounds.

    >>> float(bounded(lambda b: -b, lower=0.0).log_prob(jnp.array(-1.0)))
    -inf
    """
    if is_distribution(log_density) or not callable(log_density):
        raise TypeError(
            "bounded takes a function; for a distribution use NumPyro's TruncatedDistribution"
        )
    lower, upper = (np.asarray(x) if isinstance(x, list | tuple) else x for x in (lower, upper))
    return Density(as_density(log_density, "log_density").source, lower, upper)


def as_density(source: Any, name: str, core: int = 0) -> Density:
    """Wrap a distribution or a function. `name` is the argument that it came in."""
    if isinstance(source, Density):
        return dataclasses.replace(source, core=core)
    if is_distribution(source):
        if source.support is not None and source.support.is_discrete:
            raise ValueError(f"{name} needs a continuous prior, not {type(source).__name__}")
        if len(source.event_shape) > core:
            raise ValueError(
                f"the prior of {name} has event shape {source.event_shape}, "
                f"but {name} is a {'vector' if core else 'scalar'}"
            )
        return Density(source, core=core)
    if not callable(source) or isinstance(source, type):
        raise TypeError(
            f"{name} must be a NumPyro distribution or a function that returns a log density, "
            f"not {source!r}"
        )
    if _is_flat(source):
        source = flat
    return Density(source if isinstance(source, Partial) else Partial(source), core=core)


def _is_flat(function: Any) -> bool:
    """Whether this is a `lambda x: 0.0`. All of them are one prior, and compile once."""
    code, model = getattr(function, "__code__", None), (lambda x: 0.0).__code__
    return code is not None and (code.co_code, code.co_consts) == (model.co_code, model.co_consts)
