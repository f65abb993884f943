"""Run a compiled function on arrays that live on the host, in blocks of one shape."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxblr.core.batching import chunk_elements
from jaxblr.core.memory import host_zeros
from jaxblr.core.padding import padded_length


def take[Tree](tree: Tree, index: Any) -> Tree:
    if isinstance(index, np.ndarray) and index.dtype.kind == "i":
        # Several times faster than indexing, when the members are small.
        return jax.tree.map(lambda leaf: leaf.take(index, 0), tree)
    return jax.tree.map(lambda leaf: leaf[index], tree)


def join[Tree](trees: Sequence[Tree]) -> Tree:
    if len(trees) == 1:
        return trees[0]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def block_size(count: int, numbers: int) -> int:
    """How many members of `numbers` numbers each to take at once, out of few choices."""
    most = max(1, chunk_elements() // max(numbers, 256))
    size = 16
    while size < count:
        size *= 4
    return min(size, 1 << (most.bit_length() - 1))


def fetched[Tree](jobs: Iterable[tuple[Any, Tree]]) -> Iterator[tuple[Any, Tree]]:
    """Bring each labelled result to the host, but only once the next job is running."""
    waiting: list[tuple[Any, Tree]] = []
    for job in jobs:
        yield from ((label, jax.tree.map(np.asarray, result)) for label, result in waiting)
        waiting = [job]
    yield from ((label, jax.tree.map(np.asarray, result)) for label, result in waiting)


def collect[Tree](jobs: Iterable[tuple[slice, Tree]], count: int, like: Tree | None = None) -> Tree:
    """One tree of `count` members, from jobs labelled by the places of their leading members."""

    def allocate(tree: Tree) -> Tree:
        return jax.tree.map(lambda x: host_zeros((count, *x.shape[1:]), x.dtype), tree)

    whole: Any = allocate(like)  # type: ignore[arg-type]
    for places, result in fetched(jobs):
        whole = allocate(result) if whole is None else whole
        used = len(range(count)[places])
        for into, part in zip(*map(jax.tree.leaves, (whole, result)), strict=True):
            # Memory that stays zero is never touched, and costs nothing.
            if part.any():
                into[places] = part[:used]
    return whole


def blockwise[Tree](
    function: Callable[..., Tree], count: int, size: int, read: Callable[[np.ndarray], tuple]
) -> Tree:
    """Join `function(*read(members))` over `range(count)`, always with `size` members."""

    def jobs() -> Iterator[tuple[slice, Tree]]:
        for start in range(0, count, size):
            # The last block repeats its last member.
            members = np.minimum(np.arange(start, start + size), count - 1)
            yield slice(start, start + size), function(*read(members))

    return collect(jobs(), count)


def by_rows[Tree](function: Callable[..., Tree], *arrays: np.ndarray | None) -> Tree:
    """Join `function` of blocks of the arrays' rows, which are padded to one of a few lengths."""
    first = arrays[0]
    assert first is not None
    count, most = len(first), max(256, chunk_elements() // (4 * first[0].size))
    size = min(padded_length(count, 256), padded_length(most + 1) // 2)

    def block(start: int, array: np.ndarray) -> np.ndarray:
        some, part = host_zeros((size, *array.shape[1:]), array.dtype), array[start:][:size]
        some[: len(part)] = part
        return some

    def jobs() -> Iterator[tuple[slice, Tree]]:
        for start in range(0, count, size):
            yield slice(start, start + size), function(*jax.tree.map(partial(block, start), arrays))

    return collect(jobs(), count)
