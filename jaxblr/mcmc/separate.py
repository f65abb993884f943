"""A list of priors, one for each coefficient."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array

from jaxblr.core.batching import Shape, with_rank
from jaxblr.mcmc.densities import Density, as_density
from jaxblr.mcmc.distributions import Components
from jaxblr.mcmc.parameters import Index


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Separate:
    """A density for each coefficient. Those of one family are stacked, to be compiled once."""

    groups: tuple[Density, ...]
    columns: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})
    batch_shape: Shape = dataclasses.field(metadata={"static": True})
    transform = None
    is_joint = False

    @property
    def shape(self) -> Shape:
        return (*self.batch_shape, sum(map(len, self.columns)))

    @property
    def is_flat(self) -> bool:
        return all(group.is_flat for group in self.groups)

    @property
    def is_normal(self) -> bool:
        return all(group.is_normal for group in self.groups)

    @property
    def hides_support(self) -> bool:
        return any(group.hides_support for group in self.groups)

    @property
    def is_log_concave(self) -> bool:
        return all(group.is_log_concave for group in self.groups)

    @property
    def is_mixture(self) -> bool:
        return any(group.is_mixture for group in self.groups)

    @property
    def may_have_gaps(self) -> bool:
        return any(group.may_have_gaps for group in self.groups)

    @property
    def is_made_of_normals(self) -> bool:
        return all(group.is_made_of_normals for group in self.groups)

    def _each(self, function: Callable[..., Any], *arrays: Array) -> list[Any]:
        """`function` of each density, and of its coefficient's part of each array."""
        return [
            jax.vmap(function, (0, *[-1] * len(arrays)))(
                group, *(x[..., np.array(columns, np.int32)] for x in arrays)
            )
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
            # A bound that is a Python number is 0, 1 or infinite, which any type holds.
            return jnp.stack(
                [np.float32(end) if type(end) in (int, float) else end for end in pair]
            )

        with jax.numpy_dtype_promotion("standard"):
            lower, upper = self._in_order(self._each(ends, jnp.zeros(self.shape[-1], bool))).T
        return lower, upper

    def log_prob(self, x: Array) -> Array:
        parts = [part.sum(0) for part in self._each(Density.log_prob, x)]
        rank = max(part.ndim for part in parts)
        return sum((with_rank(part, rank) for part in parts[1:]), with_rank(parts[0], rank))

    def allows(self, x: Array) -> Array:
        return jnp.moveaxis(self._in_order(self._each(Density.allows, x)), 0, -1)

    def profile(self, base: Array, values: Array) -> Array:
        return self._in_order(self._each(Density.log_prob, values)).T

    def components(self, base: Array, near: Array, scale: Array) -> Components:
        parts = self._each(Density.components, base[None], near[None], scale[None])
        most = max(part.centre.shape[1] for part in parts)

        def joined(*each: Array) -> Array:
            # A prior with fewer components than another repeats them.
            return self._in_order([x[:, np.arange(most) % x.shape[1], 0] for x in each]).T

        return jax.tree.map(joined, *parts)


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
