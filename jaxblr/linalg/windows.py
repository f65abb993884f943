"""The triangle of every window of one series, at a cost that does not depend on its size.

Neighbouring windows share most of their rows. A group of them shares one core, made of whole
blocks, and each adds its own few rows at the edges. A core is one merge of a running total
forwards with one backwards (van Herk's method), so nothing is ever subtracted.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxblr.core.platforms import platform
from jaxblr.core.rows import Rows
from jaxblr.linalg.absorb import absorb, absorb_and_solve, combine
from jaxblr.linalg.merging import running_totals
from jaxblr.linalg.solve import Solution
from jaxblr.linalg.triangle import Triangle, broadcast, empty

_GROUP = 16


def windows(base: Triangle, rows: Rows, size: int) -> tuple[Triangle, Solution | None]:
    """`base` stacked on the `size` rows that end at each row, as `absorb_and_solve` gives it."""
    function = jax.custom_jvp(partial(_from_blocks, size))
    # Blocks with fewer rows than columns have no derivative, so that goes around them.
    function.defjvp(partial(jax.jvp, partial(_one_by_one, size=size)))
    return function(base, rows)


def _from_blocks(size: int, base: Triangle, rows: Rows) -> tuple[Triangle, Solution | None]:
    n = len(rows.y)
    # A group size that divides the window leaves the fewest rows at the edges.
    group = min(range(_GROUP - 4, _GROUP + 5), key=lambda k: size % k + 200 / k + k)
    group = _GROUP if size == n else group
    groups, span = -(-n // group), size // group - 1
    if span < 2:
        return _one_by_one(base, rows, size)
    starts = group * jnp.arange(groups)[:, None]
    blocks = absorb(
        empty(base.columns, base.dtype),
        _pick(rows, starts - group + jnp.arange(group)[None]),
        final=True,
    )
    cores = _runs(base, blocks, groups if size == n else span)

    # A window takes `late` edge rows from its own group, and the rest from before the core.
    late = jnp.arange(1, group + 1)[None, :, None]
    slot = jnp.arange(group if size == n else size - span * group)[None, None]
    before = -n if size == n else -span * group
    edges = starts[..., None] + jnp.where(slot < late, slot, before + late - 1 - slot)
    found = absorb_and_solve(jax.tree.map(lambda x: x[:, None], cores), _pick(rows, edges), True)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:n], found)


def _one_by_one(base: Triangle, rows: Rows, size: int) -> tuple[Triangle, Solution | None]:
    ends = jnp.arange(len(rows.y))[:, None]
    return absorb_and_solve(base, _pick(rows, ends - jnp.arange(size)[None]), final=True)


def _pick(rows: Rows, at: Int[Array, "... m"]) -> Rows:
    """The rows at some positions. Those outside the series are absent."""
    inside = (at >= 0) & (at < len(rows.y))
    picked = jax.tree.map(lambda part: jnp.take(part, at, 0, mode="clip"), rows)
    return picked._replace(mask=inside if picked.mask is None else picked.mask & inside)


def _runs(base: Triangle, blocks: Triangle, span: int) -> Triangle:
    """`base` stacked on the `span` blocks that end at each block."""
    count = len(blocks.y_shift)
    lanes = -(-count // span)

    def fold(part: Array) -> Array:
        part = jnp.pad(part, [(0, lanes * span - count)] + [(0, 0)] * (part.ndim - 1))
        return part.reshape(lanes, span, *part.shape[1:]).swapaxes(0, 1)

    def unfold(part: Array) -> Array:
        return part.swapaxes(0, 1).reshape(lanes * span, *part.shape[2:])[:count]

    def totals_of(parts: Triangle) -> Triangle:
        return running_totals(parts, combine, platform().parallel)

    blocks = jax.tree.map(fold, blocks)
    # The base comes before the first block of each lane, and so goes into each total once.
    start = broadcast(base, (1, lanes), (1, lanes))
    totals = totals_of(jax.tree.map(lambda *parts: jnp.concatenate(parts), start, blocks))
    totals = jax.tree.map(lambda x: x[1:], totals)
    if lanes > 1:
        # A run that ends in one lane began in the lane before, one position later.
        earlier = jax.tree.map(lambda x: jnp.pad(x[:0:-1, :-1], _widths(x)), blocks)
        totals = combine(totals, jax.tree.map(lambda x: x[::-1], totals_of(earlier)))
    return jax.tree.map(unfold, totals)


def _widths(part: Array) -> list[tuple[int, int]]:
    return [(1, 0), (1, 0)] + [(0, 0)] * (part.ndim - 2)
