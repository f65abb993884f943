"""Work through a broadcast batch in chunks, and keep doing so under `vmap`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Int

Tree = TypeVar("Tree")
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
    """How many numbers to work on at once: a cache's worth on a CPU, far more elsewhere."""
    return 2**20 if jax.default_backend() == "cpu" else 2**26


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


def map_windows(function: Callable[[Window], Tree], total: int, limit: int, axis: int = 0) -> Tree:
    """Join `function` of windows that cover `range(total)`, compiling it once.

    The last window overlaps the one before it, so that nothing is padded or copied.
    """
    size = even_size(total, limit)
    if size >= total:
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


def redo_where(
    needed: Bool[Array, " c"], function: Callable[[Array], Tree], results: Tree, group: int
) -> Tree:
    """Replace the results that are `needed` by `function(indices)`, `group` of them at a time.

    The cost follows the number replaced, and no result depends on its neighbours.
    """

    def step(carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
        left, results = carry
        # Results that are not needed only fill the last group, and are dropped.
        chosen, indices = lax.top_k(left.astype(jnp.float32), group)
        into = jnp.where(chosen > 0, indices, len(left))
        results = jax.tree.map(
            lambda old, new: old.at[into].set(new, mode="drop"), results, function(indices)
        )
        return left.at[into].set(False, mode="drop"), results

    if len(needed) == 1:
        # XLA would lift the work out of a loop that it does not depend on, and always run it.
        return lax.cond(needed[0], lambda: step((needed, results))[1], lambda: results)
    return lax.while_loop(lambda carry: carry[0].any(), step, (needed, results))[1]


def batchwise(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Make `vmap` add a batch axis to the arguments of a function that broadcasts.

    Plain `vmap` would run both sides of each branch and undo the chunking. All arguments must
    have the same number of batch axes.
    """
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: Any, *args: Any) -> tuple[Tree, Any]:
        padded = jax.tree.map(lambda x, has: x if has else x[None], list(args), list(batched))
        out = wrapped(*padded)
        mapped = jax.tree.map(lambda x: len(x) == size, out)
        return jax.tree.map(lambda x, has: x if has else x[0], out, mapped), mapped

    return wrapped


def with_rank(leaf: Array, rank: int) -> Array:
    """Prepend axes of length one until `leaf` has `rank` axes."""
    return leaf.reshape((1,) * (rank - leaf.ndim) + leaf.shape)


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


def select(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """`where` on every leaf, with `condition` matched to the leading axes."""

    def pick(a: Array, b: Array) -> Array:
        return jnp.where(condition[(..., *[None] * (a.ndim - condition.ndim))], a, b)

    return jax.tree.map(pick, if_true, if_false)
