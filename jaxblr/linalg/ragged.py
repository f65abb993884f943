"""The Gram matrices of many runs of rows: summed in short tiles, and factored once for each run."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxblr.core.batching import select
from jaxblr.core.rows import Rows
from jaxblr.linalg.centring import guess_centre, pilot_size
from jaxblr.linalg.gram import fold_gram, refine
from jaxblr.linalg.summing import InTiles, columns_of
from jaxblr.linalg.triangle import Shifts, Triangle, broadcast, with_batch_rank

# The most tiles in a run. The error of their sum grows with their number.
MOST_TILES = 64


def fold_runs(
    base: Triangle, tiles: Rows, owner: Int[Array, " tiles"], size: Int[Array, " runs"]
) -> tuple[Triangle, Bool[Array, " runs"]]:
    """Stack each run under `base`, which is one for all or one for each, and say which to trust.

    `owner` names, in order, the run of each tile. A run is the first `size` rows of its tiles.
    """
    length, spaced = tiles.X.shape[1], pilot_size(tiles)
    each = -(-size // length)
    first = jnp.cumsum(each) - each
    left = size[owner] - (jnp.arange(len(owner), dtype=size.dtype) - first[owner]) * length
    few = jax.tree.map(lambda part: part.at[first, :spaced].get(mode="clip"), tiles).within(size)
    tiles = jax.tree.map(lambda part: part[:, None], tiles.within(left))

    def summer(shifts: Shifts) -> InTiles:
        def sum_rows[Tree](function: Callable[..., Tree], *own: Array) -> Tree:
            A = columns_of(tiles, Shifts(shifts.x[owner], shifts.y[owner]))
            parts = lax.optimization_barrier(function(tiles, A, *(x[owner] for x in own)))
            return jax.tree.map(lambda x: jax.ops.segment_sum(x, owner, len(size), True), parts)

        return InTiles(sum_rows)

    base = with_batch_rank(base, 1)
    found = fold_gram(base, few, guess_centre(few, -(-size // spaced)), summer, length + MOST_TILES)
    rough = broadcast(found.triangle, (len(size),), (len(size),))

    def refined() -> Triangle:
        return select(found.close, refine(base, rough, found.solution, summer)[0], rough)

    return lax.cond(found.close.any(), refined, lambda: rough), ~found.collinear
