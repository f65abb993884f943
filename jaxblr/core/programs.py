"""`jit` as this package uses it: any kind of array, any mesh, and a bounded number of programs."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
from jax.extend.core import get_opaque_trace_state, subjaxprs

from jaxblr.core.arrays import for_device
from jaxblr.core.memory import device_memory, require_room, size_of
from jaxblr.core.platforms import platform_name, running_on
from jaxblr.core.sharding import ignoring_mesh

# On a CPU, a program holds a memory map for every few of its operations, and Linux ends a process
# at 65,530 maps. The programs that are kept have at most this many operations between them.
_MOST_OPERATIONS = 60_000
# The count for each jitted function, from the least recently called to the most.
_operations: OrderedDict[Any, int] = OrderedDict()

# No optimisation by LLVM, and an order of kernels that spares waking a second thread.
_HASTE = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def from_python() -> bool:
    """Whether the caller is under no `jit`, `vmap` or `grad`, so that results can be looked at."""
    return get_opaque_trace_state() == _UNTRACED


class Memoised:
    """A pytree that may remember something worked out from its leaves.

    The memo is no leaf, so whatever rebuilds the tree, such as a gradient step, forgets it, and it
    cannot go stale. Only `compiled` functions carry it across `jit`.
    """

    memo: Any = None

    def numbers(self) -> int:
        """About how many numbers the leaves hold."""
        raise NotImplementedError

    def remembering(self, memo: Any) -> Any:
        object.__setattr__(self, "memo", memo)
        return self


class _WithMemo(NamedTuple):
    tree: Memoised
    memo: Any


def _pack(value: Any) -> Any:
    if isinstance(value, Memoised):
        return value if value.memo is None else _WithMemo(value, value.memo)
    return value


def _unpack(value: Any) -> Any:
    return value.tree.remembering(value.memo) if type(value) is _WithMemo else value


def compiled[Function: Callable[..., Any]](
    *static: str, tiny: int = 0, **jit_options: Any
) -> Callable[[Function], Function]:
    """`jit`, with lists and data frames taken as arrays instead of as trees of numbers.

    A result that is too large for the devices is refused while tracing. From Python, the program is
    that of the platform which holds the arguments. A call on a CPU whose arguments hold at most
    `tiny` numbers takes microseconds whatever the compiler does, and is compiled in haste.
    """

    def decorate(function: Function) -> Function:
        traces: list[None] = []

        def run(args: tuple, options: dict) -> Any:
            named = {name: _unpack(value) for name, value in options.items()}
            return _pack(function(*map(_unpack, args), **named))

        @functools.wraps(function)
        def traced(*args: Any, **options: Any) -> Any:
            result = ignoring_mesh(run, args, options)
            require_room(size_of(result), device_memory())
            traces.append(None)
            return result

        jitted = jax.jit(traced, static_argnames=static, **jit_options)
        hasty = jax.jit(traced, static_argnames=static, compiler_options=_HASTE) if tiny else None
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        fixed = {k for k, name in enumerate(names) if name in static}

        def launch(jitted: Any, args: list, options: dict) -> Any:
            result = jitted(*args, **options)
            if jitted in _operations:
                _operations.move_to_end(jitted)
            if traces:
                traces.clear()
                _keep_within_bounds(jitted, _size(jitted.trace(*args, **options).jaxpr))
            return _unpack(result)

        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            given = [x if k in fixed else _pack(for_device(x)) for k, x in enumerate(args)]
            for name, value in options.items():
                options[name] = value if name in static else _pack(for_device(value))
            if not from_python():
                return launch(jitted, given, options)
            name = platform_name(*given)
            is_tiny = tiny and name == "cpu" and _numbers(*given, *options.values()) <= tiny
            with running_on(name):
                return launch(hasty if is_tiny else jitted, given, options)

        return cast(Function, call)

    return decorate


def _numbers(*trees: Any) -> int:
    """About how many numbers some arguments hold. Flattening a belief takes microseconds."""
    count = 0
    for tree in trees:
        tree = tree.tree if type(tree) is _WithMemo else tree
        if isinstance(tree, Memoised):
            count += tree.numbers()
        elif tree is not None:
            count += sum([getattr(leaf, "size", 1) for leaf in jax.tree.leaves(tree)])
    return count


def _size(jaxpr: Any) -> int:
    # What `when_lowered` hides is about as large as an update with all its remedies.
    hidden = 3000 * sum(eqn.primitive.name == "jaxblr_deferred" for eqn in jaxpr.eqns)
    return len(jaxpr.eqns) + hidden + sum(map(_size, subjaxprs(jaxpr)))


def _keep_within_bounds(jitted: Any, size: int) -> None:
    """Count a new program, and if there is need drop those of the least recently used functions."""
    # Even the least program costs about as much as this many operations.
    _operations[jitted] = _operations.get(jitted, 0) + size + 50
    while sum(_operations.values()) > max(_MOST_OPERATIONS, size + 50):
        _operations.popitem(last=False)[0].clear_cache()


def exportable(cls: type) -> Any:
    """Let `jax.export` serialise functions that take or give this tuple or dataclass of arrays."""
    name = f"jaxblr.{cls.__name__}"
    if issubclass(cls, tuple):
        return jax.export.register_namedtuple_serialization(cls, serialized_name=name)
    return jax.export.register_pytree_node_serialization(
        jax.tree_util.register_dataclass(cls),
        serialized_name=name,
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
    )
