"""One interface over NumPyro distributions, plain functions and lists of either."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial, register_dataclass
from jaxtyping import Array, ArrayLike

from jaxblr.numerics.batching import Shape, with_rank

Index = tuple[Array, ...]


def member(leaf: Array, core: int, index: Index) -> Array:
    """One data set's part of a leaf whose axes before the last `core` broadcast over the batch."""
    own = leaf.shape[: max(leaf.ndim - core, 0)]
    at = index[len(index) - len(own) :]
    return leaf[tuple(0 if size == 1 else i for size, i in zip(own, at, strict=True))]


def is_distribution(source: Any) -> bool:
    # Whoever holds a distribution has imported NumPyro, and nobody else should pay for it.
    module = sys.modules.get("numpyro.distributions")
    return module is not None and isinstance(source, module.Distribution)


def is_family(source: Any, *names: str) -> bool:
    """Whether `source` is exactly one of these NumPyro classes."""
    return is_distribution(source) and any(
        type(source) is getattr(sys.modules["numpyro.distributions"], name) for name in names
    )


def _map_parameters(
    source: Any, function: Callable[[Array, int, Any], Array], keep: int | None = None
) -> Any:
    """Apply `function(parameter, axes after the batch, constraint)` throughout a distribution.

    `keep` is the number of batch axes left afterwards, which NumPyro does not work out itself.
    """
    from numpyro.distributions import Distribution
    from numpyro.distributions.constraints import is_dependent

    def visit(node: Any, inner: int) -> Any:
        if isinstance(node, list | tuple):
            return type(node)(visit(item, inner) for item in node)
        if not isinstance(node, Distribution):
            return jax.tree.map(lambda leaf: function(leaf, inner, None), node)
        new = copy.copy(node)
        for name in node.gather_pytree_data_fields():
            value, constraint = vars(node).get(name), node.arg_constraints.get(name)
            if isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
                own = constraint is not None and not is_dependent(constraint)
                core = constraint.event_dim if own else 0
                vars(new)[name] = function(value, inner + core, constraint if own else None)
            elif isinstance(value, Distribution):
                more = len(value.batch_shape) - len(node.batch_shape)
                vars(new)[name] = visit(value, inner + max(more, 0))
            elif value is not None:
                nested = any(map(is_distribution, jax.tree.leaves(value, is_distribution)))
                vars(new)[name] = visit(value, inner + (0 if nested else len(node.event_shape)))
        batch = node.batch_shape
        batch = batch if keep is None else batch[max(len(batch) - keep - inner, 0) :]
        Distribution.__init__(new, batch, node.event_shape, validate_args=False)
        return new

    return visit(source, 0)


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
        return is_family(self.source, "Normal", "MultivariateNormal")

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
            return dataclasses.replace(self, source=_map_parameters(self.source, cast))
        lower, upper = jax.tree.map(cast, (self.lower, self.upper))
        return dataclasses.replace(self, lower=lower, upper=upper)

    def member(self, index: Index) -> "Density":
        """The density of one data set."""
        if not self.batch_shape:
            return self
        if not is_distribution(self.source):
            ends = jax.tree.map(lambda end: member(end, self.core, index), (self.lower, self.upper))
            return Density(self.source, *ends, core=self.core)
        keep = self.core - len(self.source.event_shape)
        source = _map_parameters(
            self.source, lambda leaf, core, _: member(leaf, core + keep, index), keep
        )
        return dataclasses.replace(self, source=source)

    def log_prob(self, x: Array) -> Array:
        """The log density, -inf outside the support. Leading axes of `x` broadcast with the batch."""
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            if not is_distribution(self.source):
                return self._of_function(x)
            support, joint = self.source.support, len(self.source.event_shape)
            if self.transform is None and all(end is None for end in self.bounds()):
                value = self.source.log_prob(x)
            else:
                inside = support(x)
                safe = support.feasible_like(x).astype(x.dtype)
                value = self.source.log_prob(jnp.where(inside[(..., *[None] * joint)], x, safe))
                value = jnp.where(inside, value, -jnp.inf)
            return (value.sum(-1) if self.core > joint else value).astype(x.dtype)

    def _of_function(self, x: Array) -> Array:
        def one(point: Array) -> Array:
            return jnp.sum(jnp.asarray(self.source(point), x.dtype))

        value = jnp.vectorize(one, signature="(p)->()" if self.core else "()->()")(x)
        for end, beyond in ((self.lower, jnp.less), (self.upper, jnp.greater)):
            if end is not None:
                outside = beyond(x, end)
                value = jnp.where(outside.any(-1) if self.core else outside, -jnp.inf, value)
        return value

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


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Separate:
    """A density for each coefficient. Those of one family are stacked, to be compiled once."""

    groups: tuple[Density, ...]
    columns: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})
    batch_shape: Shape = dataclasses.field(metadata={"static": True})
    transform = None

    @property
    def shape(self) -> Shape:
        return (*self.batch_shape, sum(map(len, self.columns)))

    @property
    def is_normal(self) -> bool:
        return all(group.is_normal for group in self.groups)

    def _each(self, function: Callable[[Density, Array], Any], x: Array) -> list[Any]:
        return [
            jax.vmap(function, (0, -1))(group, x[..., np.array(columns, np.int32)])
            for group, columns in zip(self.groups, self.columns, strict=True)
        ]

    def _in_order(self, parts: list[Array]) -> Array:
        return jnp.concatenate(parts)[np.argsort(np.concatenate(self.columns)).astype(np.int32)]

    def _map(self, function: Callable[[Density], Density]) -> tuple[Density, ...]:
        return tuple(
            jax.vmap(function, axis_size=len(columns))(group)
            for group, columns in zip(self.groups, self.columns, strict=True)
        )

    def astype(self, dtype: Any) -> "Separate":
        return dataclasses.replace(self, groups=self._map(lambda one: one.astype(dtype)))

    def member(self, index: Index) -> "Separate":
        return Separate(self._map(lambda one: one.member(index)), self.columns, ())

    def bounds(self) -> tuple[Any, Any]:
        if all(end is None for group in self.groups for end in group.bounds()):
            return None, None

        def ends(one: Density, _: Array) -> Array:
            lower, upper = one.bounds()
            pair = -np.inf if lower is None else lower, np.inf if upper is None else upper
            return jnp.stack(pair)

        return tuple(self._in_order(self._each(ends, jnp.zeros(self.shape[-1], bool))).T)

    def log_prob(self, x: Array) -> Array:
        parts = [part.sum(0) for part in self._each(Density.log_prob, x)]
        rank = max(part.ndim for part in parts)
        return sum((with_rank(part, rank) for part in parts[1:]), with_rank(parts[0], rank))

    def peak(self, x: Array) -> Array:
        return self._in_order(self._each(Density.peak, x))


def bounded(
    log_density: Callable[[Array], ArrayLike],
    lower: ArrayLike | None = None,
    upper: ArrayLike | None = None,
) -> Density:
    """A function as a prior that is zero outside `[lower, upper]`.

    A function may instead return -inf there, but a sampler that knows the bounds mixes far faster.

    >>> float(bounded(lambda b: -b, lower=0.0).log_prob(jnp.array(-1.0)))
    -inf
    """
    if is_distribution(log_density) or not callable(log_density):
        raise TypeError(
            "bounded takes a function; for a distribution use NumPyro's TruncatedDistribution"
        )
    ends = (np.asarray(end) if isinstance(end, list | tuple) else end for end in (lower, upper))
    return Density(as_density(log_density, "log_density").source, *ends)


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
    return Density(source if isinstance(source, Partial) else Partial(source), core=core)


def separate(sources: Sequence[Any]) -> Separate:
    """Group a list of scalar priors by family."""
    densities = [as_density(source, f"beta[{j}]") for j, source in enumerate(sources)]
    families: dict[Any, list[int]] = {}
    for j, density in enumerate(densities):
        leaves, structure = jax.tree.flatten(density)
        families.setdefault((structure, tuple(map(jnp.shape, leaves))), []).append(j)

    def stack(*leaves: Any) -> Any:
        return (jnp if any(isinstance(x, jax.Array) for x in leaves) else np).stack(leaves)

    groups = [jax.tree.map(stack, *(densities[j] for j in js)) for js in families.values()]
    batch = jnp.broadcast_shapes(*(density.batch_shape for density in densities))
    return Separate(tuple(groups), tuple(map(tuple, families.values())), batch)
