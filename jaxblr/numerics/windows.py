"""The triangle of every window of one series, at a cost that does not depend on its size.

Neighbouring windows share most of their rows. A group of them shares one core, made of whole
blocks, and each adds its own few rows at the edges. A core is one merge of a running total
forwards with one backwards (van Herk's method), so nothing is ever subtracted.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxblr.numerics.absorb import absorb, combine
from jaxblr.numerics.rows import Rows
from jaxblr.numerics.triangle import Triangle, broadcast, empty

_GROUP = 16


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def windows(base: Triangle, rows: Rows, size: int) -> Triangle:
    """`base` stacked on the `size` rows that end at each row."""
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
    found = absorb(jax.tree.map(lambda x: x[:, None], cores), _pick(rows, edges), final=True)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:n], found)


@windows.defjvp
def _windows_jvp(size: int, primals: tuple, tangents: tuple) -> tuple[Triangle, Triangle]:
    # Blocks with fewer rows than columns have no derivative, so this goes around them.
    return jax.jvp(partial(_one_by_one, size=size), primals, tangents)


def _one_by_one(base: Triangle, rows: Rows, size: int) -> Triangle:
    ends = jnp.arange(len(rows.y))[:, None]
    return absorb(base, _pick(rows, ends - jnp.arange(size)[None]), final=True)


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

    def forwards(total: Triangle, block: Triangle) -> tuple[Triangle, Triangle]:
        total = combine(total, block)
        return total, total

    start, blocks = broadcast(base, (lanes,), (lanes,)), jax.tree.map(fold, blocks)
    totals = lax.scan(forwards, start, blocks)[1]
    if lanes > 1:
        # The rest of a run is what follows the same position in the lane before.
        earlier = jax.tree.map(lambda x: jnp.roll(x, 1, 1).at[:, 0].set(0), blocks)
        nothing = jax.tree.map(jnp.zeros_like, start)
        rests = lax.scan(lambda t, b: (combine(t, b), t), nothing, earlier, reverse=True)[1]
        totals = combine(totals, rests)
    return jax.tree.map(unfold, totals)
