"""Let code that is written for one device run under JAX's three kinds of sharding.

Mesh axes are *automatic* (the compiler places the work), *explicit* (each array's type says how it
is split) or *manual* (inside `shard_map`, where its type says along which axes it varies).
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding, PartitionSpec, auto_axes

# An identity that changes only the manual axes in an array's type. Unlike `pcast`, it can drop
# them, and its transpose sums nothing.
_retype = Primitive("jaxblr_retype")
_retype.def_impl(lambda x, **_: x)
_retype.def_abstract_eval(
    lambda x, old, new: x.update(manual_axis_type=ManualAxisType(varying=new))
)
mlir.register_lowering(_retype, lambda _, x, **__: [x])
ad.deflinear2(_retype, lambda cotangent, _, old, new: [_retyped(cotangent, new, old)])
batching.defvectorized(_retype)


def _retyped(x: Any, old: frozenset, new: frozenset) -> Any:
    return _retype.bind(ad.instantiate_zeros(x), old=old, new=new)


def ignoring_mesh[Result](function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`, with explicit and manual mesh axes hidden from it.

    Both kinds reject ordinary code, such as a loop whose carry starts as plain zeros.
    """
    leaves, structure = jax.tree.flatten(args)
    places = [k for k, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
    arrays = [leaves[k] for k in places]
    types = [jax.typeof(array) for array in arrays]

    def of_arrays(*given: Any) -> Result:
        own = dict(zip(places, given, strict=True))
        return function(*jax.tree.unflatten(structure, (own.get(*x) for x in enumerate(leaves))))

    if varying := frozenset().union(*(t.manual_axis_type.varying for t in types)):
        return _on_own_shard(of_arrays, arrays, varying)
    if any(t.sharding.mesh.explicit_axes and t.sharding.mesh.size > 1 for t in types):
        return _with_automatic_axes(of_arrays, arrays)
    return function(*args)


def _on_own_shard[Result](
    function: Callable[..., Result], arrays: list, varying: frozenset
) -> Result:
    """No function here communicates, so each result varies along the axes that any input does."""

    def hide(x: Any) -> Any:
        # The transpose of this cast sums the gradient of an input that all shards share.
        lacking = tuple(varying - jax.typeof(x).manual_axis_type.varying)
        return _retyped(lax.pcast(x, lacking, to="varying") if lacking else x, varying, frozenset())

    def show(x: Any) -> Any:
        return _retyped(x, jax.typeof(x).manual_axis_type.varying, varying)

    return jax.tree.map(show, function(*map(hide, arrays)))


def _with_automatic_axes[Result](function: Callable[..., Result], arrays: list) -> Result:
    """Each result is split as the largest split input is, on the leading axes of equal length."""
    on_mesh = [t for t in map(jax.typeof, arrays) if t.sharding.mesh.explicit_axes]
    like = max(on_mesh, key=lambda t: (any(t.sharding.spec), t.size))

    def placed(result: Any) -> NamedSharding:
        names = []
        for size, given, name in zip(result.shape, like.shape, like.sharding.spec, strict=False):
            if size != given:
                break
            names.append(name)
        return NamedSharding(like.sharding.mesh, PartitionSpec(*names))

    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        plain = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in arrays]
        shardings = jax.tree.map(placed, jax.eval_shape(function, *plain))
    with jax.sharding.use_abstract_mesh(like.sharding.mesh):
        return auto_axes(function, out_sharding=shardings)(*arrays)


def automatic_mesh(*args: Any) -> AbstractMesh | None:
    """The mesh on which these arrays lie, if it has automatic axes."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    return next((mesh for mesh in meshes if mesh.auto_axes), None)


def split_over_devices[Result](
    function: Callable[..., Result], shapes: Result, batch: tuple, *args: Any
) -> Result:
    """`function(*args)`, where each device of an automatic mesh takes its own part of the batch.

    Left to itself, the compiler gathers all the data for a loop over chunks, and holds a vote among
    the devices for each branch. All arrays have the batch's rank, and broadcast to it. So do the
    `shapes` of the results.
    """
    if (mesh := automatic_mesh(args)) is None:
        return function(*args)
    names, axis, left = list(mesh.auto_axes), None, None
    while names and axis is None:
        left = math.prod(mesh.shape[name] for name in names)
        axis = next((k for k, size in enumerate(batch) if left > 1 and size % left == 0), None)
        names = names if axis is not None else names[:-1]
    if axis is None:
        return function(*args)

    def spec(leaf: Any) -> PartitionSpec:
        return PartitionSpec(*[None] * axis, tuple(names) if leaf.shape[axis] > 1 else None)

    in_specs, out_specs = jax.tree.map(spec, (args, shapes))
    options: dict[str, Any] = {"mesh": mesh, "axis_names": frozenset(names), "check_vma": False}
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, **options)(*args)
