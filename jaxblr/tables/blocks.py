"""Run the core on arrays that live on the host, in blocks of a few fixed shapes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np

Tree = TypeVar("Tree")
BLOCK_NUMBERS = 2**20


def device() -> Any:
    """Where tables are computed: on JAX's default device, unless that is a TPU with no float64."""
    return jax.local_devices(backend="cpu" if jax.default_backend() == "tpu" else None)[0]


@contextmanager
def float64() -> Iterator[None]:
    """Work in float64 without changing the caller's settings."""
    chosen = device() if jax.default_backend() == "tpu" else jax.config.jax_default_device
    with jax.enable_x64(True), jax.default_device(chosen):
        yield


def take(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def join(trees: Sequence[Tree]) -> Tree:
    if len(trees) == 1:
        return trees[0]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def block_size(count: int, numbers: int) -> int:
    """How many members of `numbers` numbers each to take at once, out of few choices."""
    most = min(4096, max(1, BLOCK_NUMBERS // numbers))
    size = 16
    while size < count:
        size *= 4
    return min(size, 1 << (most.bit_length() - 1))


def blockwise(
    function: Callable[..., Tree], count: int, size: int, read: Callable[[np.ndarray], tuple]
) -> Tree:
    """Join `function(*read(members))` over `range(count)`, always with `size` members at a time."""
    results: list[Any] = []
    with float64():
        for start in range(0, count, size):
            # The last block repeats its last member. Each block is read while the one before runs.
            arguments = read(np.minimum(np.arange(start, start + size), count - 1))
            results[-1:] = jax.device_get(results[-1:])
            results.append(function(*arguments))
        return take(join(jax.device_get(results)), slice(count))
