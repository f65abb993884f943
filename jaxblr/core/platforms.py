"""The one table of what differs between a CPU, a GPU and a TPU, and which row of it applies."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

Result = TypeVar("Result")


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


PLATFORMS = {
    "cpu": Platform(2**20, 2**24, True, False, 0, 0, 40, True),
    "gpu": Platform(2**26, 2**28, False, True, 64, 10, 0, True),
    "tpu": Platform(2**26, 2**28, False, True, 0, 0, 40, False),
}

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


# A function that is traced only if its program is lowered, since tracing takes time.
_deferred = Primitive("jaxblr_deferred")
_deferred.multiple_results = True
_deferred.def_impl(lambda *leaves, function, types: function(*leaves))
_deferred.def_abstract_eval(lambda *_, function, types: types)
mlir.register_lowering(_deferred, mlir.lower_fun(_deferred.impl))


def when_lowered(function: Callable[..., Result], shapes: Result, *args: Any) -> Result:
    """`function(*args)`, whose results have these `shapes`, traced only if and when it is lowered."""
    x64, (leaves, structure) = jax.config.jax_enable_x64, jax.tree.flatten(args)

    def flat(*leaves: Any) -> list:
        with jax.enable_x64(x64):
            return jax.tree.leaves(function(*structure.unflatten(leaves)))

    types = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in jax.tree.leaves(shapes))
    return jax.tree.structure(shapes).unflatten(_deferred.bind(*leaves, function=flat, types=types))


def on_its_platform(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`, traced for whichever platform it is compiled for.

    Inside a caller's `jit`, arrays do not say where they live, and only lowering knows. This has no
    derivative and no rule for `vmap`: call it from inside a function that brings its own.
    """
    if running_on.value is not None:
        return function(*args)
    x64, (leaves, structure) = jax.config.jax_enable_x64, jax.tree.flatten(args)

    def version(name: str, *leaves: Any) -> Result:
        with running_on(name), jax.enable_x64(x64):
            return function(*structure.unflatten(leaves))

    likely = platform_name()
    traced, shapes = jax.make_jaxpr(partial(version, likely), return_shape=True)(*leaves)

    def later(name: str) -> Callable[..., list]:
        def flat(*leaves: Any) -> list:
            return jax.tree.leaves(version(name, *leaves))

        return partial(_deferred.bind, function=flat, types=tuple(traced.out_avals))

    versions = {name: later(name) for name in PLATFORMS} | {likely: jaxpr_as_fun(traced)}
    found = lax.platform_dependent(
        *leaves, cpu=versions["cpu"], tpu=versions["tpu"], default=versions["gpu"]
    )
    return jax.tree.structure(shapes).unflatten(found)
