"""One posterior for each group of rows, whatever the sizes of the groups.

Each group is cut into tiles. One compiled program for each length of tile absorbs them all, and
another merges the tiles of long groups in pairs.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxblr.exact.belief import NIG
from jaxblr.exact.inputs import check_columns, check_rows
from jaxblr.exact.priors import reference_prior
from jaxblr.exact.statistics import Statistics
from jaxblr.numerics import triangle as triangles
from jaxblr.numerics.absorb import absorb, combine
from jaxblr.numerics.memory import host_memory, require_room, size_of
from jaxblr.numerics.rows import Rows
from jaxblr.numerics.triangle import Triangle
from jaxblr.parallel.blocks import block_size, blocks, blockwise, collect, fetched, join, take
from jaxblr.parallel.rows import on_host
from jaxblr.parallel.tiles import Layouts, Runs, Tiles, choose_layouts, cut, find_runs

# Rows are numbered in 32 bits.
_MOST_ROWS = 2_000_000_000


def read_tiles(rows: Rows, start: Array, count: Array, places: Array) -> Rows:
    """A tile as long as `places` from each `start`, masked after its first `count` rows."""

    def read(first: Array) -> Rows:
        def window(part: Array) -> Array:
            return lax.dynamic_slice_in_dim(part, first, len(places), allow_negative_indices=False)

        return jax.tree.map(window, rows)

    tiles, inside = jax.vmap(read)(start), places[None] < count[:, None]
    return tiles._replace(mask=inside if tiles.mask is None else inside & tiles.mask.astype(bool))


def absorb_tiles(base: Triangle, rows: Rows) -> Triangle:
    return absorb(base, check_rows(*rows), final=True)


class Programs(NamedTuple):
    """`read_tiles`, `absorb_tiles` and `combine`, compiled."""

    read: Callable[[Rows, Any, Any, Any], Rows]
    absorb: Callable[[Triangle, Rows], Triangle]
    combine: Callable[[Triangle, Triangle], Triangle]


_PROGRAMS = Programs(jax.jit(read_tiles), jax.jit(absorb_tiles), jax.jit(combine))


def update_groups(
    prior: NIG,
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, " n"],
    group: Int[ArrayLike, " n"],
    num_groups: int | None = None,
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> NIG:
    """`update` with the rows of each group, in time and memory that follow the total rows.

    `group` numbers each row's group from 0, in any order, and sorted is fastest. A row with a
    negative number is left out, and a group with no row keeps its prior. `prior` is one for all,
    or one for each group. The sizes decide the work, so this cannot be called under `jit`.

    >>> X, y = np.ones((5, 1)), np.array([1.0, 10, 3, 20, 30])
    >>> np.round(update_groups(reference_prior(1), X, y, [0, 1, 0, 1, 1]).mean[:, 0]).tolist()
    [2.0, 20.0]
    """
    rows, group = on_host((X, y, precision, mask)), np.asarray(group)
    check_columns("X", rows.X.shape, prior.num_coefficients, 2)
    if rows.batch_shape or group.shape != rows.y.shape or group.dtype.kind not in "iu":
        raise ValueError(
            "X must be (n, p), y (n,) and group (n,) integers, not "
            f"{rows.X.shape}, {rows.y.shape} and {group.shape} of {group.dtype}"
        )
    if len(group) > _MOST_ROWS:
        raise ValueError(f"there are over {_MOST_ROWS:,} rows: `compress_groups` parts and `merge`")
    runs = find_runs(group)
    needed = int(runs.group.max(initial=0)) + 1
    count = max((needed, *prior.batch_shape)) if num_groups is None else operator.index(num_groups)
    if count < needed or prior.batch_shape not in ((), (count,)):
        raise ValueError(
            f"there are {count} groups, but their numbers reach {needed - 1} and the prior has "
            f"batch shape {prior.batch_shape}"
        )
    dtype = jax.eval_shape(check_rows, *rows).X.dtype
    require_room(count * size_of(_nothing(prior.num_coefficients, dtype)), host_memory())
    runs, prior = runs.including_empty(count), prior.astype(dtype)
    base = jax.device_get(prior.broadcast_to((count,))) if prior.batch_shape else prior
    layouts = choose_layouts(runs.sizes, prior.num_coefficients)
    arranged = jax.tree.map(lambda part: runs.arrange(part, layouts[1].length), rows)
    return prior.holding(jax.device_put(fold_groups(arranged, runs, layouts, base.triangle)))


def compress_groups(
    X: Float[ArrayLike, "n p"],
    y: Float[ArrayLike, " n"],
    group: Int[ArrayLike, " n"],
    num_groups: int | None = None,
    *,
    precision: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Statistics:
    """`compress` the rows of each group, which are given as for `update_groups`."""
    flat = reference_prior(on_host((X, y)).X.shape[-1])
    found = update_groups(flat, X, y, group, num_groups, precision=precision, mask=mask)
    return Statistics(found.triangle)


@functools.cache
def _nothing(columns: int, dtype: Any) -> Triangle:
    shapes = jax.eval_shape(lambda: triangles.empty(columns, dtype))
    return jax.tree.map(lambda part: np.zeros(part.shape, part.dtype), shapes)


def fold_groups(
    rows: Rows,
    runs: Runs,
    layouts: Layouts,
    base: Triangle | None = None,
    programs: Programs = _PROGRAMS,
) -> Triangle:
    """The triangle of each run of arranged rows, under a `base` for all runs or one for each."""
    nothing = _nothing(rows.X.shape[1], rows.X.dtype if base is None else base.dtype)

    def start(tiles: Tiles, base: Triangle) -> Iterator[tuple[slice, Triangle]]:
        places = np.arange(tiles.layout.length, dtype=np.int32)
        first, count = (x.astype(np.int32) for x in (tiles.start, tiles.stop - tiles.start))

        def read(members: np.ndarray) -> tuple[Triangle, Rows]:
            own = take(base, tiles.run[members]) if base.batch_shape else base
            return own, programs.read(rows, first[members], count[members], places)

        return blocks(programs.absorb, len(tiles.run), tiles.layout.size, read)

    heads, again, tails = cut(runs, layouts)
    first = nothing if base is None else base
    whole = collect(start(heads, first), len(runs.sizes))
    for at, found in fetched(start(again, first)):
        _put(whole, again.run[at], take(found, slice(at.stop - at.start)))
    if len(tails.run):
        long = np.unique(tails.run)
        rest = tails.run, collect(start(tails, nothing), len(tails.run))
        _put(whole, *merge_by_key(*join([(long, take(whole, long)), rest]), programs))
    return whole


def merge_by_key(
    keys: np.ndarray, parts: Triangle, programs: Programs
) -> tuple[np.ndarray, Triangle]:
    """The distinct keys in order, and the merged triangle of each. `parts` is overwritten."""
    size = block_size(1024, 4 * parts.columns**2)
    live = np.argsort(keys, kind="stable")
    while len(pairs := _pairs(keys[live])):
        first, second = live[pairs], live[pairs + 1]

        def read(members: np.ndarray, first: Any = first, second: Any = second) -> tuple:
            return take(parts, first[members]), take(parts, second[members])

        _put(parts, first, blockwise(programs.combine, len(pairs), size, read))
        live = np.delete(live, pairs + 1)
    return keys[live], take(parts, live)


def _put(whole: Triangle, places: np.ndarray, parts: Triangle) -> None:
    for into, part in zip(*map(jax.tree.leaves, (whole, parts)), strict=True):
        # Memory that stays zero is never written, and costs nothing.
        if part.any() or into.take(places, 0).any():
            into[places] = part


def _pairs(keys: np.ndarray) -> np.ndarray:
    """The first place of each pair of equal neighbours in sorted keys, no place used twice."""
    rank = np.arange(len(keys)) - np.searchsorted(keys, keys)
    return np.flatnonzero((rank[:-1] % 2 == 0) & (keys[:-1] == keys[1:]))
