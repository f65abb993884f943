"""The one table of what differs between a CPU, a GPU and a TPU, and which row of it applies."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir


class Platform(NamedTuple):
    """How to shape the work for one kind of device."""

    chunk: int
    """How many numbers to work on at once: a cache's worth on a CPU, far more elsewhere."""
    transfer: int
    """How many bytes to send from the host at once."""
    on_host: bool
    """Whether the device's memory is the host's, so that reading an array costs nothing."""
    parallel: bool
    """Whether a serial step costs a launch, so that trees beat loops despite their extra work."""
    fused_columns: int
    """Up to this many columns, one kernel centres the rows and sums their products."""
    unrolled_columns: int
    """Up to this many columns, algebra is written out entry by entry, for a thread's registers."""
    eliminated_columns: int
    """Up to this many, one elimination runs on all data sets at once. Beyond, a library's does."""
    has_float64: bool
    pins_layouts: bool = False
    """Whether tiles are told to stay row-major, which an exported program cannot say."""


PLATFORMS = {
    "cpu": Platform(2**20, 2**24, True, False, 0, 0, 40, True),
    "gpu": Platform(2**26, 2**28, False, True, 36, 10, 0, True, True),
    "tpu": Platform(2**26, 2**28, False, True, 0, 0, 40, False),
}
PLATFORMS["exported gpu"] = PLATFORMS["gpu"]._replace(pins_layouts=False)

running_on = jax.make_user_context(None)
"""`with running_on("gpu")` traces that platform's programs. It is a part of `jit`'s cache key."""


def platform_name(*arrays: Any) -> str:
    """Where work on these concrete arrays will run; with none, where work runs by default."""
    if running_on.value is not None:
        return running_on.value
    for array in arrays:
        if isinstance(array, jax.Array) and array.committed:
            return next(iter(array.devices())).platform
    device = jax.config.jax_default_device
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def platform() -> Platform:
    """The row for the program that is being traced. An unknown accelerator is taken for a GPU."""
    return PLATFORMS.get(platform_name(), PLATFORMS["gpu"])


def host_device() -> Any:
    """The CPU, or None if a setting such as `JAX_PLATFORMS=cuda` leaves JAX without it."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


# A function that is traced only when its program is lowered.
_deferred = Primitive("jaxblr_deferred")
_deferred.multiple_results = True
_deferred.def_impl(lambda *leaves, function, types: function(platform_name(*leaves), *leaves))
_deferred.def_abstract_eval(lambda *_, function, types: types)


def _lower(name: str, context: Any, *leaves: Any, function: Callable, types: tuple) -> Any:
    if name == "gpu" and context.module_context.lowering_parameters.for_export:
        name = "exported gpu"
    return mlir.lower_fun(partial(function, name))(context, *leaves)


for _name in ("cpu", "gpu", "tpu"):
    mlir.register_lowering(_deferred, partial(_lower, _name), None if _name == "gpu" else _name)


def when_lowered[Result](function: Callable[..., Result], shapes: Result, *args: Any) -> Result:
    """`function(*args)`, whose results have these `shapes`, traced when it is lowered.

    Inside a caller's `jit`, arrays do not say where they live, and only lowering knows. This has no
    derivative and no rule for `vmap`: call it from inside a function that brings its own.
    """
    x64, chosen = jax.config.jax_enable_x64, running_on.value
    leaves, structure = jax.tree.flatten(args)

    def flat(name: str, *leaves: Any) -> list:
        with running_on(chosen or name), jax.enable_x64(x64):
            return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

    mesh = max((jax.typeof(leaf).sharding.mesh for leaf in leaves), key=lambda mesh: not mesh.empty)
    like = jax.core.ShapedArray((), bool, sharding=jax.NamedSharding(mesh, jax.P()))
    types = tuple(like.update(shape=x.shape, dtype=x.dtype) for x in jax.tree.leaves(shapes))
    found = _deferred.bind(*leaves, function=flat, types=types)
    return jax.tree.unflatten(jax.tree.structure(shapes), found)
