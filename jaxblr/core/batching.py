"""Work through a broadcast batch in chunks, and keep doing so under `vmap`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Array, Bool, Int

from jaxblr.core.platforms import platform, running_on, when_lowered
from jaxblr.core.sharding import automatic_mesh, ignoring_mesh, split_over_devices

Shape = tuple[int, ...]


class Window(NamedTuple):
    """`size` consecutive positions from `start`."""

    start: Any
    size: int

    @property
    def indices(self) -> Int[Array, " size"]:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)


Selection = Window | Array


def chunk_elements() -> int:
    """How many numbers to work on at once."""
    return platform().chunk


def at_most(size: Any, limit: Any) -> bool:
    """Whether a size is known to be within a limit. Under `jax.export`, either may be a symbol."""
    return not is_symbolic(size, limit) and size <= limit


def is_symbolic(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def even_size(total: int, limit: int) -> int:
    """The least chunk size that covers `total` in as few chunks as `limit` does."""
    return max(1, -(-total // max(1, -(-total // max(1, limit)))))


def take(leaf: Array, shape: Shape, sets: Selection, *windows: Window | None) -> Array:
    """Read members of a batch, numbered as if `leaf` were broadcast to `shape` and flattened.

    `windows` restrict the axes after the batch. An axis of length one is shared, and stays so.
    """
    own, core = leaf.shape[: len(shape)], leaf.shape[len(shape) :]
    flat = leaf.reshape(math.prod(own), *core)
    starts: list[Any] = [0] * len(core)
    sizes = list(core)
    for axis, window in enumerate(windows):
        if window is not None and core[axis] != 1:
            starts[axis], sizes[axis] = window

    def read(first: Any, count: int) -> Array:
        corner = [jnp.asarray(start, jnp.int32) for start in (first, *starts)]
        return lax.dynamic_slice(flat, corner, (count, *sizes), allow_negative_indices=False)

    if len(flat) == 1:
        return read(0, 1)
    if own == shape and isinstance(sets, Window):
        return read(*sets)
    indices = sets.indices if isinstance(sets, Window) else sets
    if own != shape:
        indices = jnp.ravel_multi_index(jnp.unravel_index(indices, shape), own, mode="clip")
    return jax.vmap(lambda index: read(index, 1)[0])(indices)


def map_windows[Tree](
    function: Callable[[Window], Tree], total: int, limit: int, axis: int = 0
) -> Tree:
    """Join `function` of windows that cover `range(total)`, compiling it once.

    The last window overlaps the one before it, so that nothing is padded or copied.
    """
    if is_symbolic(total, limit) or (size := even_size(total, limit)) >= total:
        return function(Window(0, total))
    at = jax.jit(lambda start: function(Window(start, size)))

    def allocate(part: Any) -> Array:
        return jnp.zeros((*part.shape[:axis], total, *part.shape[axis + 1 :]), part.dtype)

    def step(whole: Tree, start: Array) -> tuple[Tree, None]:
        def write(into: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(
                into, part, start, axis, allow_negative_indices=False
            )

        return jax.tree.map(write, whole, at(start)), None

    starts = jnp.minimum(jnp.arange(0, total, size, dtype=jnp.int32), total - size)
    return lax.scan(step, jax.tree.map(allocate, at.eval_shape(jnp.int32(0))), starts)[0]


def _listed(needed: Bool[Array, " c"], size: int) -> Int[Array, " size"]:
    """The places that are `needed`, followed by `len(needed)`."""
    rank = jnp.cumsum(needed, dtype=jnp.int32)
    into, places = jnp.where(needed, rank - 1, size), jnp.arange(len(needed), dtype=jnp.int32)
    return jnp.full(size, len(needed), jnp.int32).at[into].set(places, mode="drop")


def redo_where[Tree](
    needed: Bool[Array, " c"],
    function: Callable[[Array], Tree],
    results: Tree,
    group: int,
    filler: Array | None = None,
) -> Tree:
    """Replace the results that are `needed` by `function(indices)`, `group` of them at a time.

    The cost follows the number replaced, and no result depends on its neighbours. The last group
    is filled up with the index `filler`, or with one of its own, whose extra results are dropped.
    """
    total = len(needed)
    if total == 1:
        # XLA would lift the work out of a loop that it does not depend on, and always run it.
        return lax.cond(needed[0], lambda: function(jnp.zeros(1, jnp.int32)), lambda: results)
    size, count = total + -total % group, lax.optimization_barrier(needed).sum(dtype=jnp.int32)

    def step(carry: tuple[Array, Array, Tree]) -> tuple[Array, Array, Tree]:
        done, places, results = carry
        # The list is made in the first turn, so that it costs nothing if there is none.
        places = lax.cond(done == 0, lambda: _listed(needed, size), lambda: places)
        into = lax.dynamic_slice_in_dim(places, done, group)
        found = function(jnp.where(into < total, into, into[0] if filler is None else filler))
        results = jax.tree.map(lambda old, new: old.at[into].set(new, mode="drop"), results, found)
        return done + group, places, results

    start = jnp.int32(0), jnp.zeros(size, jnp.int32), results
    return lax.while_loop(lambda carry: carry[0] < count, step, start)[2]


def revise_where[Tree](
    needed: Bool[Array, " #c"], function: Callable[[Window, Tree], Tree], results: Tree, limit: int
) -> Tree:
    """Replace the results that are `needed` by `function(window, results there)`.

    It suits work that many neighbours need, since a window is read in place and not gathered.
    """
    total, any_needed = len(jax.tree.leaves(results)[0]), needed.any()
    needed, size = jnp.broadcast_to(needed, (total,)), even_size(total, limit)

    def revise(window: Window, wanted: Array, old: Tree) -> Tree:
        return select(wanted, function(window, old), old)

    if size >= total:
        return lax.cond(any_needed, partial(revise, Window(0, total), needed), lambda x: x, results)
    windows = jnp.pad(needed, (0, -total % size)).reshape(-1, size).any(1)
    numbers, count = _listed(windows, len(windows)), windows.sum(dtype=jnp.int32)

    def step(turn: Array, results: Tree) -> Tree:
        # The last window steps back to fit, and skips the results that it meets again.
        first = numbers[turn] * size
        window = Window(jnp.minimum(first, total - size), size)
        wanted, old = jax.tree.map(lambda x: take(x, (total,), window), (needed, results))
        new = revise(window, wanted & (window.indices >= first), old)
        new = jax.tree.map(lax.optimization_barrier, new)
        write = partial(lax.dynamic_update_slice_in_dim, start_index=window.start, axis=0)
        return jax.tree.map(write, results, new)

    return lax.fori_loop(jnp.int32(0), jnp.where(any_needed, count, 0), step, results)


def batchwise[Tree](function: Callable[..., Tree], shapes: Callable[..., Any] | None = None) -> Any:
    """Make `vmap` add a batch axis to the arguments of a function that broadcasts.

    Plain `vmap` would run both sides of each branch and undo the chunking. All arguments must have
    the same number of batch axes. If `shapes(*args)` gives those of the batch and of the results,
    the function is traced only once, for its platform, and each device of a mesh takes its part.
    """
    traced_once = jax.jit(function)

    def on_devices(*args: Any) -> Tree:
        if shapes is None or (running_on.value is not None and automatic_mesh(args) is None):
            return function(*args)
        batch, results = shapes(*args)
        return when_lowered(
            partial(split_over_devices, traced_once, results, batch), results, *args
        )

    wrapped = custom_vmap(on_devices)

    @wrapped.def_vmap
    def rule(size: int, batched: Any, *args: Any) -> tuple[Tree, Any]:
        padded = jax.tree.map(lambda x, has: x if has else x[None], list(args), list(batched))
        out = ignoring_mesh(wrapped, *padded)
        mapped = jax.tree.map(lambda x: x.shape[0] == size, out)
        return jax.tree.map(lambda x, has: x if has else x[0], out, mapped), mapped

    return wrapped


def one_at_a_time[Tree](function: Callable[[], Tree]) -> Tree:
    """`function()`, which `vmap` turns into a loop, so that no member waits for the slowest."""
    # What the function closes over may be mapped too, and must be made an argument.
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    found = sequential_vmap(partial(jax.core.eval_jaxpr, traced.jaxpr))(list(traced.consts))
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


def with_rank(leaf: Array, rank: int) -> Array:
    """Prepend axes of length one until `leaf` has `rank` axes."""
    return leaf if leaf.ndim >= rank else leaf.reshape((1,) * (rank - leaf.ndim) + leaf.shape)


def to_rank(leaf: Array, rank: int) -> Array:
    """`with_rank`, which may also drop leading axes of length one."""
    return (
        leaf.reshape(leaf.shape[leaf.ndim - rank :]) if leaf.ndim > rank else with_rank(leaf, rank)
    )


def aligned(*arrays: Array) -> list[Array]:
    """Give arrays one rank, so that they broadcast even where rank promotion is an error."""
    rank = max(array.ndim for array in arrays)
    return [with_rank(array, rank) for array in arrays]


def index_batch(leaf: Array, core: int, batch: Shape, key: Any) -> Array:
    """Index the axes of `leaf` before its last `core`, as if they were broadcast to `batch`."""
    key = tuple(
        np.asarray(k) if isinstance(k, list) else k
        for k in (key if isinstance(key, tuple) else (key,))
    )
    if not any(isinstance(k, jax.core.Tracer) for k in key):
        np.broadcast_to(False, batch)[key]  # JAX would clamp an index that is out of range.
    whole = jnp.broadcast_to(leaf, batch + leaf.shape[leaf.ndim - core :])
    return whole[(*key, *[slice(None)] * core)]


def select[Tree](condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """`where` on every leaf, with `condition` matched to the leading axes."""

    def pick(a: Array, b: Array) -> Array:
        return jnp.where(condition[(..., *[None] * (a.ndim - condition.ndim))], a, b)

    return jax.tree.map(pick, if_true, if_false)
