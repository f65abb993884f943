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
from jaxtyping import ArrayLike, Float, Int

from jaxblr.exact.belief import NIG
from jaxblr.exact.inputs import check_columns, check_rows
from jaxblr.exact.priors import reference_prior
from jaxblr.exact.statistics import Statistics
from jaxblr.numerics import triangle as triangles
from jaxblr.numerics.absorb import absorb, combine
from jaxblr.numerics.memory import host_memory, require_room, size_of
from jaxblr.numerics.rows import Rows
from jaxblr.numerics.triangle import Triangle
from jaxblr.parallel.blocks import block_size, blocks, blockwise, collect, join, take
from jaxblr.parallel.rows import on_host
from jaxblr.parallel.tiles import Layout, Runs, Tiles, choose_layouts, cut, find_runs


def absorb_tiles(base: Triangle, rows: Rows) -> Triangle:
    return absorb(base, check_rows(*rows), final=True)


class Programs(NamedTuple):
    """`absorb_tiles` and `combine`, compiled."""

    absorb: Callable[[Triangle, Rows], Triangle]
    combine: Callable[[Triangle, Triangle], Triangle]


_PROGRAMS = Programs(jax.jit(absorb_tiles), jax.jit(combine))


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
    needed = int(group.max(initial=0)) + 1
    count = max((needed, *prior.batch_shape)) if num_groups is None else operator.index(num_groups)
    if count < needed or prior.batch_shape not in ((), (count,)):
        raise ValueError(
            f"there are {count} groups, but their numbers reach {needed - 1} and the prior has "
            f"batch shape {prior.batch_shape}"
        )
    dtype = jax.eval_shape(check_rows, *rows).X.dtype
    require_room(count * size_of(_nothing(prior.num_coefficients, dtype)), host_memory())
    runs, prior = find_runs(group).including_empty(count), prior.astype(dtype)
    base = jax.device_get(prior.broadcast_to((count,))) if prior.batch_shape else prior
    layouts = choose_layouts(runs.sizes, prior.num_coefficients)
    found = fold_groups(jax.tree.map(runs.arrange, rows), runs, layouts, base.triangle)
    return prior.holding(jax.device_put(found))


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
    layouts: tuple[Layout, ...],
    base: Triangle | None = None,
    programs: Programs = _PROGRAMS,
) -> Triangle:
    """The triangle of each run of arranged rows, under a `base` for all runs or one for each."""
    nothing = _nothing(rows.X.shape[1], rows.X.dtype if base is None else base.dtype)

    def start(tiles: Tiles, base: Triangle) -> Iterator[tuple[slice, Triangle]]:
        def read(members: np.ndarray) -> tuple[Triangle, Rows]:
            X, y, weight, mask, inside = tiles.read(members, *rows)
            own = take(base, tiles.run[members]) if base.batch_shape else base
            return own, Rows(X, y, weight, inside if mask is None else inside & mask)

        return blocks(programs.absorb, len(tiles.run), tiles.layout.size, read)

    heads, tails = cut(runs, layouts)
    first = nothing if base is None else base
    jobs = ((tiles.run[at], found) for tiles in heads for at, found in start(tiles, first))
    whole = collect(jobs, len(runs.sizes))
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
        into[places] = part


def _pairs(keys: np.ndarray) -> np.ndarray:
    """The first place of each pair of equal neighbours in sorted keys, no place used twice."""
    rank = np.arange(len(keys)) - np.searchsorted(keys, keys)
    return np.flatnonzero((rank[:-1] % 2 == 0) & (keys[:-1] == keys[1:]))
