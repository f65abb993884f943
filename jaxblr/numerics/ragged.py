"""The Gram matrices of many runs of rows: summed in short tiles, and factored once for each run."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxblr.numerics.batching import Tree
from jaxblr.numerics.gram import columns_of, fold_gram, guess_centre, pilot_size
from jaxblr.numerics.rows import Rows
from jaxblr.numerics.triangle import Triangle, broadcast, map_parts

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
    tiles, few = jax.tree.map(lambda part: part[:, None], (tiles.within(left), few))

    def summer(x_shift: Array, y_shift: Array) -> Callable[..., Tree]:
        def sum_rows(function: Callable[..., Tree], *own: Array) -> Tree:
            A = columns_of(tiles, x_shift[owner], y_shift[owner])
            parts = lax.optimization_barrier(function(tiles, A, *(x[owner] for x in own)))
            return jax.tree.map(lambda x: jax.ops.segment_sum(x, owner, len(size), True), parts)

        return sum_rows

    def lift(part: Array, core: int, _: bool) -> Array:
        return part.reshape(-1, 1, *part.shape[part.ndim - core :])

    pilot = guess_centre(few, -(-size[:, None] // spaced))
    found, trusted = fold_gram(map_parts(lift, base), pilot, summer, length + MOST_TILES)
    found = broadcast(found, (len(size), 1), (len(size), 1))
    return jax.tree.map(lambda part: part[:, 0], found), trusted
