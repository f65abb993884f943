"""Reach the parameters inside a NumPyro distribution, to cast them or to pick one data set's."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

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


def _classes(names: tuple[str, ...]) -> tuple[type, ...]:
    exported = vars(sys.modules["numpyro.distributions"])
    return tuple(exported[name] for name in names if name in exported)


def is_family(source: Any, *names: str) -> bool:
    """Whether `source` is exactly one of these classes, which NumPyro exports."""
    return is_distribution(source) and type(source) in _classes(names)


def is_instance(source: Any, *names: str) -> bool:
    """The same for those classes and their subclasses."""
    return is_distribution(source) and isinstance(source, _classes(names))


def map_parameters(
    source: Any, function: Callable[[Any, int, Any], Array], keep: int | None = None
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
