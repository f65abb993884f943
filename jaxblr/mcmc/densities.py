"""One interface over NumPyro distributions and plain functions."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial, register_dataclass
from jaxtyping import Array, ArrayLike, Float

from jaxblr.core.batching import Shape
from jaxblr.core.floats import total
from jaxblr.mcmc import distributions
from jaxblr.mcmc.distributions import Components, unwrapped
from jaxblr.mcmc.parameters import Index, is_distribution, is_family, map_parameters, member
from jaxblr.mcmc.peaks import constants, highest_peaks, peak_widths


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

    def _is_function(self, function: Callable[[Array], Any]) -> bool:
        is_same = isinstance(self.source, Partial) and self.source.func is function
        return is_same and self.lower is None and self.upper is None

    @property
    def is_flat(self) -> bool:
        return self._is_function(flat)

    @property
    def is_scale_invariant(self) -> bool:
        return self._is_function(scale_invariant)

    @property
    def is_normal(self) -> bool:
        return self.is_flat or is_family(unwrapped(self.source), "Normal", "MultivariateNormal")

    @property
    def hides_support(self) -> bool:
        """Whether this is a function that may rule out some values without declaring it."""
        return isinstance(self.source, Partial) and self.source.func not in (flat, scale_invariant)

    @property
    def is_log_concave(self) -> bool:
        """Whether it is known to be, which leaves β one mode and light tails given σ."""
        source = unwrapped(self.source)
        if is_family(
            source, *(f"{side}TruncatedDistribution" for side in ("Left", "Right", "TwoSided"))
        ):
            source = source.base_dist
        families = "Normal", "Laplace", "Logistic", "HalfNormal", "Exponential", "Uniform"
        return self.is_normal or is_family(source, *families)

    @property
    def is_mixture(self) -> bool:
        return distributions.is_mixture(self.source)

    @property
    def may_have_gaps(self) -> bool:
        """Whether this is a mixture whose components have bounds of their own."""
        with _broadcasting():
            layers = distributions.layers(self.source) if self.is_mixture else ()
            return any(map(distributions.is_bounded, layers))

    @property
    def is_made_of_normals(self) -> bool:
        """Whether this is flat, normal or a mixture of normals."""
        if not is_distribution(self.source):
            return self.source.func is flat
        return self.is_normal or distributions.is_made_of_normals(self.source)

    @property
    def is_joint(self) -> bool:
        """Whether this is a distribution under which the coefficients may depend on each other."""
        return is_distribution(self.source) and bool(unwrapped(self.source).event_shape)

    @property
    def transform(self) -> Any:
        """The map onto a support that is not a box, such as a simplex; otherwise None."""
        with _broadcasting():
            return distributions.bijector(self.source) if self.is_joint else None

    def bounds(self) -> tuple[Any, Any]:
        """The ends of the support, each None where there is none."""
        if not is_distribution(self.source):
            return self.lower, self.upper
        with _broadcasting():
            return distributions.bounds(self.source)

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
        with _broadcasting():
            if not is_distribution(self.source):
                return self._of_function(x)
            value = distributions.log_prob(self.source, x)
            return (total(value) if self.core > self.source.event_dim else value).astype(x.dtype)

    def _of_function(self, x: Array) -> Array:
        def one(point: Array) -> Array:
            return jnp.sum(jnp.asarray(self.source(point), x.dtype))

        value = jnp.vectorize(one, signature="(p)->()" if self.core else "()->()")(x)
        for end, beyond in ((self.lower, jnp.less), (self.upper, jnp.greater)):
            if end is not None:
                outside = beyond(x, end)
                value = jnp.where(outside.any(-1) if self.core else outside, -jnp.inf, value)
        return value

    def _terms(self, x: Array) -> Array | None:
        """The log density of each coefficient by itself, if the prior tells them apart."""
        if not self.core:
            return self.log_prob(x)
        if is_distribution(self.source):
            return None if self.is_joint else Density(unwrapped(self.source)).log_prob(x)
        points = x.reshape(-1, x.shape[-1])
        terms = jax.vmap(lambda point: jnp.asarray(self.source(point), x.dtype))(points)
        return terms.reshape(x.shape) if terms.shape == points.shape else None

    def allows(self, x: Array) -> Array:
        """Whether the density is positive at `x`: for each coefficient, where that can be told."""
        terms = self._terms(x)
        terms = self.log_prob(x)[..., None] if terms is None else terms
        return jnp.broadcast_to(terms > -jnp.inf, x.shape)

    def profile(self, base: Float[Array, " p"], values: Float[Array, "k p"]) -> Float[Array, "k p"]:
        """The log density, but for a constant, as each coefficient alone moves from `base`."""
        terms = self._terms(values)
        if terms is not None:
            return terms
        own = np.eye(len(base), dtype=bool)
        return self.log_prob(jnp.where(own[None], values[:, None], base[None, None]))

    def components(self, base: Float[Array, " p"], near: Array, scale: Array) -> Components:
        """For each coefficient, where the prior has mass. The data put it within `scale` of `near`.

        A distribution's components are read. A function is searched, with the others at `base`.
        """
        if is_distribution(self.source):
            with _broadcasting():
                return distributions.components(self.source, base.dtype).broadcast_to(base.shape)
        if self.source.func is flat:
            return Components(base[None], jnp.full_like(base, jnp.inf)[None])

        def profile(values: Array) -> Array:
            return self.profile(base, values)

        points = max(128 // (1 if jax.eval_shape(self._terms, base) is not None else len(base)), 16)
        with _broadcasting():
            guesses = constants(self.source, base if self.core else base[0], len(base))
        peaks = highest_peaks(profile, guesses, near, scale, points)
        return Components(peaks, peak_widths(profile, peaks, 256 * scale + 32 * jnp.abs(near)))


@contextlib.contextmanager
def _broadcasting() -> Iterator[None]:
    """Priors are written for NumPy's rules, whatever the caller has asked of JAX."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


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
        if len(source.event_shape) > core:
            raise ValueError(
                f"the prior of {name}, {type(source).__name__}, has event shape "
                f"{source.event_shape}, but {name} is a {'vector' if core else 'scalar'}"
            )
        distributions.check_density(source, name)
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
    """Whether it gives 0 without using its argument. All such are one prior, and compile once."""
    with contextlib.suppress(Exception):
        value = function(object())
        return type(value) in (int, float) and value == 0
    return False
