"""Read a NumPyro distribution whole, through its transforms, truncations and mixtures.

A distribution's own `support` describes only its outermost layer, and its `log_prob` respects the
inner ones only while NumPyro validates arguments. These functions go through every layer.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxblr.mcmc.parameters import is_distribution, is_family, is_instance

_WRAPPERS = "Independent", "ExpandedDistribution"
_MIXTURES = "MixtureGeneral", "MixtureSameFamily"
_POINT_MASSES = "Delta", "HurdleProbs", "ZeroInflatedProbs"
_CENSORED = tuple(f"{side}CensoredDistribution" for side in ("Left", "Right", "Interval"))


def unwrapped(source: Any) -> Any:
    """The distribution inside any `expand` and `to_event`, which change only shapes."""
    while is_instance(source, *_WRAPPERS):
        source = source.base_dist
    return source


def _is_transformed(source: Any) -> bool:
    """Whether its support comes from its transforms. A family such as LogNormal states its own."""
    from numpyro.distributions import TransformedDistribution

    return type(source).support is TransformedDistribution.support


def _transform(source: Any) -> Any:
    from numpyro.distributions.transforms import ComposeTransform

    return ComposeTransform(source.transforms)


def _is_elementwise(source: Any) -> bool:
    return all(step.domain.event_dim == 0 for step in source.transforms)


def _parts(source: Any) -> list[Any]:
    """The distributions that a mixture or a transformed one is made of; none for a plain family."""
    if is_instance(source, "MixtureGeneral"):
        return list(source.component_distributions)
    if is_instance(source, "MixtureSameFamily"):
        return [source.component_distribution]
    has_base = _is_transformed(source) or is_instance(source, "FoldedDistribution")
    return [source.base_dist] if has_base else []


def layers(source: Any) -> Iterator[Any]:
    """The distribution, and all that it is made of."""
    yield (source := unwrapped(source))
    for part in _parts(source):
        yield from layers(part)


def is_mixture(source: Any) -> bool:
    return is_distribution(source) and any(is_instance(x, *_MIXTURES) for x in layers(source))


def is_made_of_normals(source: Any) -> bool:
    return all(is_family(layer, "Normal", *_MIXTURES) for layer in layers(source))


def check_density(source: Any, name: str) -> None:
    """Refuse a distribution that has no density which a sampler could follow."""
    from numpyro.distributions import constraints, transforms

    for layer in layers(source):
        family, is_plain, reason = type(layer).__name__, not _parts(layer), None
        if is_instance(layer, *_POINT_MASSES):
            reason = "it has a point mass. Use a mixture with a narrow Normal"
        elif is_instance(layer, "Unit", *_CENSORED) or is_family(layer, "Distribution"):
            reason = "it is not a density"
        elif is_plain and layer.support is not None and layer.support.is_discrete:
            reason = "it is discrete"
        elif is_plain and layer.support is constraints.sphere:
            reason = "its support is a sphere"
        elif is_plain and any(_parts(unwrapped(held)) for held in _held(layer)):
            reason = "it hides the support of the distribution inside it"
        elif _is_transformed(layer) and transforms.AbsTransform in map(type, layer.transforms):
            reason = "AbsTransform has no inverse. Use FoldedDistribution"
        if reason:
            raise ValueError(f"{name} needs a continuous prior, not {family}: {reason}")


def _held(source: Any) -> list[Any]:
    inside = jax.tree.leaves(source, lambda node: node is not source and is_distribution(node))
    return list(filter(is_distribution, inside))


def _scalar_support(source: Any) -> Any:
    """The declared support, of one entry if all entries have the same."""
    from numpyro.distributions import constraints

    support = source.support
    return support.base_constraint if isinstance(support, constraints.independent) else support


def bijector(source: Any) -> Any:
    """The map onto a support that is not a box, such as a simplex; otherwise None."""
    from numpyro.distributions import biject_to, transforms

    source = unwrapped(source)
    if _is_transformed(source):
        inner = bijector(source.base_dist)
        if inner is None and is_bounded(source.base_dist) and not _is_elementwise(source):
            inner = biject_to(source.base_dist.support)
        if inner is not None:
            return transforms.ComposeTransform([inner, *source.transforms])
        if _is_elementwise(source):
            return None
    support = _scalar_support(source)
    return None if support is None or support.event_dim == 0 else biject_to(support)


def bounds(source: Any) -> tuple[Any, Any]:
    """The ends of the least box that holds the support, each None where there is none."""
    source = unwrapped(source)
    ends = [bounds(part) for part in _parts(source)]
    if is_instance(source, *_MIXTURES):

        def outermost(side: int, extreme: Any) -> Any:
            own = [pair[side] for pair in ends]
            if any(end is None for end in own):
                return None
            if is_instance(source, "MixtureGeneral"):
                return functools.reduce(extreme, own)
            shape = source.component_distribution.shape()
            return extreme.reduce(jnp.broadcast_to(own[0], shape), source.mixture_dim)

        return outermost(0, jnp.minimum), outermost(1, jnp.maximum)
    if not ends or not _is_elementwise(source):
        support = _scalar_support(source)
        return getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    lower, upper = (
        sign * math.inf if x is None else x for x, sign in zip(ends[0], (-1, 1), strict=True)
    )
    if is_instance(source, "FoldedDistribution"):
        return jnp.maximum(jnp.maximum(lower, -upper), 0), jnp.maximum(upper, -lower)
    first, second = (_transform(source)(end) for end in (lower, upper))
    return jnp.minimum(first, second), jnp.maximum(first, second)


def is_bounded(source: Any) -> bool:
    return any(end is not None for end in bounds(source))


def _sum_last(values: Array, axes: int) -> Array:
    return values.sum(tuple(range(-axes, 0)))


def log_prob(source: Any, x: Array) -> Array:
    """The log density, which is -inf outside the support of any layer."""
    from numpyro.distributions import constraints

    def where_allowed(inside: Array, function: Any) -> Array:
        # Outside, the function may be NaN, and that must not reach the gradient.
        own = jnp.where(inside[(..., *[None] * source.event_dim)], x, lax.stop_gradient(x))
        return jnp.where(inside, function(own), -jnp.inf)

    if is_instance(source, "Independent"):
        return _sum_last(log_prob(source.base_dist, x), source.reinterpreted_batch_ndims)
    if is_instance(source, "ExpandedDistribution"):
        value = log_prob(source.base_dist, x)
        return jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, source.batch_shape))
    if is_instance(source, *_MIXTURES):
        if is_instance(source, "MixtureGeneral"):
            each = jnp.stack(jnp.broadcast_arrays(*(log_prob(c, x) for c in _parts(source))), -1)
        else:
            each = log_prob(_parts(source)[0], jnp.expand_dims(x, source.mixture_dim))
        return _log_sum(each + jax.nn.log_softmax(source.mixing_distribution.logits))
    if is_instance(source, "FoldedDistribution"):
        both = jnp.stack([log_prob(source.base_dist, side) for side in (x, -x)], -1)
        return jnp.where(x >= 0, _log_sum(both), -jnp.inf)
    if _is_transformed(source):
        transform, base = _transform(source), source.base_dist

        def changed(x: Array) -> Array:
            before = transform.inv(x)
            shared = source.event_dim - transform.codomain.event_dim
            value = log_prob(base, before)
            value = _sum_last(value, transform.domain.event_dim + shared - base.event_dim)
            return value - _sum_last(transform.log_abs_det_jacobian(before, x), shared)

        return where_allowed(changed(lax.stop_gradient(x)) > -jnp.inf, changed)
    if _scalar_support(source) in (None, constraints.real):
        return source.log_prob(x)
    return where_allowed(source.support(x), source.log_prob)


def _log_sum(terms: Array) -> Array:
    """`logsumexp` over the last axis, with a gradient of 0 where every term is -inf."""
    some = (terms > -jnp.inf).any(-1)
    return jnp.where(some, jax.nn.logsumexp(jnp.where(some[..., None], terms, 0), -1), -jnp.inf)


class Components(NamedTuple):
    """Where each component of a mixture lies, and about how wide it is. Others have just one."""

    centre: Float[Array, "components ..."]
    width: Float[Array, "components ..."]

    def broadcast_to(self, shape: tuple[int, ...]) -> "Components":
        return Components(*(jax.vmap(lambda x: jnp.broadcast_to(x, shape))(x) for x in self))


def components(source: Any, dtype: Any) -> Components:
    """The components, each with the shape of a draw."""
    shape, source = source.shape(), unwrapped(source)
    parts = [components(part, dtype) for part in _parts(source)]
    if is_instance(source, "MixtureGeneral"):
        parts = [part.broadcast_to(source.shape()) for part in parts]
        found = jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
    elif is_instance(source, "MixtureSameFamily"):
        found = jax.tree.map(
            lambda x: lax.collapse(jnp.moveaxis(x, source.mixture_dim, 0), 0, 2), parts[0]
        )
    elif is_instance(source, "FoldedDistribution"):
        found = jax.tree.map(jnp.abs, parts[0])
    elif parts:
        centre, width = jax.vmap(lambda *at: jax.jvp(_transform(source), at[:1], at[1:]))(*parts[0])
        found = Components(centre, jnp.abs(width))
    else:
        found = jax.tree.map(lambda x: x[None], _locate(source, dtype))
    return Components(*(x.astype(dtype) for x in found)).broadcast_to(shape)


def _locate(source: Any, dtype: Any) -> Components:
    """A point of high density, and the width of the normal that is as high at its peak."""
    ends = zip(bounds(source), (-jnp.inf, jnp.inf), strict=True)
    lower, upper = (jnp.asarray(far if end is None else end, dtype) for end, far in ends)
    # A truncated distribution has its base's location, but a transformed one does not.
    base = source if hasattr(source, "transforms") else getattr(source, "base_dist", source)
    guesses = [base.loc] if hasattr(base, "loc") else []
    if not guesses or hasattr(source, "transforms"):
        with contextlib.suppress(NotImplementedError):
            guesses.append(source.mean)
    if hasattr(source, "transforms") and not source.event_shape:
        guesses = [_transform(source)(components(source.base_dist, dtype).centre[0])]
    if not hasattr(base, "loc") or is_bounded(source):
        guesses += [(lower + upper) / 2, lower, upper, lower + 1, upper - 1, 0]
    points = jnp.stack([jnp.broadcast_to(jnp.asarray(x, dtype), source.shape()) for x in guesses])
    points = jnp.clip(points, lower, upper)
    if source.event_shape:
        centre, width = (
            jnp.nan_to_num(points[0], posinf=0, neginf=0),
            jnp.full_like(points[0], jnp.inf),
        )
        with contextlib.suppress(NotImplementedError):
            width = jnp.fmin(width, jnp.sqrt(source.variance))
        return Components(centre, width)
    heights = source.log_prob(points)
    heights = jnp.where(jnp.isfinite(heights + points), heights, -jnp.inf)
    centre = jnp.take_along_axis(points, jnp.argmax(heights, 0)[None], 0)[0]
    width = jnp.exp(-heights.max(0)) / math.sqrt(2 * math.pi)
    if is_instance(source, "ImproperUniform", "MaskedDistribution"):
        return Components(centre, jnp.full_like(centre, jnp.inf))
    margin = jnp.nan_to_num(width, posinf=0) / 16
    return Components(jnp.clip(centre, lower + margin, upper - margin), width)
