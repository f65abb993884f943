"""Every subset of columns, by doubling a stack of partial fits one group at a time.

A partial fit is what modified Gram-Schmidt leaves of the columns yet to be decided, and of y. No
Gram matrix is formed, so a close fit or a collinear pair keeps its digits. Below those rows ride
the identity and the origin, where the same steps leave minus the coefficients.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxblr.numerics.batching import chunk_elements
from jaxblr.numerics.floats import einsum, nonzero
from jaxblr.selection.averaging.subsets import Centred, Layout, Moments, Survey, is_deficient
from jaxblr.selection.averaging.weights import Scorer


def depth(layout: Layout) -> int:
    """How many groups are doubled at once. The others are looped over."""
    fits = chunk_elements() // (2 * len(layout.owner) + 1)
    return min(len(layout.groups), max(fits.bit_length() - 1, 1))


def _project(
    column: Float[Array, "rows fits"], rest: Float[Array, "c rows fits"], q: int, on: Array | bool
) -> tuple[Array, Array, Array]:
    """The coefficients of `rest` on a column, its inverse square, and the inflation that it adds."""
    square, size = (column[:q] ** 2).sum(0), (column[q:] ** 2).sum(0)
    inflation = jnp.where(on, size / square, 0)
    used = on & ~is_deficient(inflation)
    inverse = jnp.where(used, 1 / jnp.where(used, square, 1), 0)
    return (rest[:, :q] * column[None, :q]).sum(1) * inverse[None], inverse, inflation


def _block(
    work: Float[Array, "columns rows"], on: Bool[Array, " fixed"], count: Array, sizes: np.ndarray,
    q: int, scorer: Scorer,
) -> tuple[Array, Array, Moments]:  # fmt: skip
    """All models in which the first columns are as `on` says, with `count` free groups among them.

    Returns their log weights, the log of their sum, and the moments given that one of them holds.
    """

    def decide(carry: tuple[Array, ...], at: tuple[Array, Array]) -> tuple[tuple, None]:
        work, variance, inflation = carry
        column = lax.dynamic_index_in_dim(work, at[0], 0, False)
        coefficients, inverse, added = _project(column, work, q, at[1])
        work = work - coefficients[:, None] * column[None]
        return (work, variance + column[q:] ** 2 * inverse[None], inflation + added), None

    start = work[..., None], jnp.zeros_like(work[0, q:, None]), jnp.zeros(1, work.dtype)
    steps = jnp.arange(len(on), dtype=jnp.int32), on
    (work, variance, inflation), _ = lax.scan(decide, start, steps)
    work, levels = work[len(on) :], []
    columns, groups = on.sum(dtype=jnp.int32)[None], count[None]
    branch = np.array([[0], [1]], np.int32)
    for size in sizes:
        # The fits without the group come first, so a model's number has a bit for each group.
        taken, added, parts = work, jnp.zeros_like(inflation), []
        for step in range(size):
            column, taken = taken[0], taken[1:]
            coefficients, inverse, more = _project(column, taken, q, True)
            coefficients, inverse = lax.optimization_barrier((coefficients, inverse))
            added += more
            parts.append((column[q:], inverse))
            if size > 1:
                taken = taken - coefficients[:, None] * column[None]
        if size > 1:
            work = jnp.stack([work[size:], taken], 2)
        else:
            both = jnp.where(branch[None] == 1, coefficients[:, None], 0)
            work = taken[:, :, None] - both[:, None] * column[None, :, None]
        work = lax.optimization_barrier(work.reshape(*work.shape[:2], -1))
        inflation = (inflation[None] + jnp.where(branch == 1, added[None], 0)).ravel()
        columns, groups = (columns[None] + size * branch).ravel(), (groups[None] + branch).ravel()
        levels.append(parts)

    log_weights, shrinkage = scorer((work[0, :q] ** 2).sum(0), columns, groups)
    log_weights = jnp.where(is_deficient(inflation), -jnp.inf, log_weights)
    weights, log_total = _normalise(log_weights)
    masses, inclusion = jnp.stack([weights, weights * shrinkage.spread]), []
    within = jnp.zeros_like(variance[:, 0])
    for parts in reversed(levels):
        without, with_it = jnp.split(masses, 2, 1)
        masses = without + with_it
        inclusion.insert(0, with_it[0].sum())
        within += sum((part**2 * (with_it[1] * inverse)[None]).sum(1) for part, inverse in parts)
    within += variance[:, 0] * masses[1, 0]

    # Measured from the best model, the sums keep their digits beside a large mean.
    fitted, mean = work[0, q:], jnp.broadcast_to(shrinkage.mean, weights.shape)
    best = jnp.argmax(log_weights)
    origin = lax.stop_gradient(-fitted[:, best] * mean[best])
    gaps = -fitted * mean[None] - origin[:, None]
    first = (gaps * weights[None]).sum(1)
    squares = gaps**2
    if shrinkage.variance.ndim:
        squares += fitted**2 * shrinkage.variance[None]
    between = jnp.maximum((squares * weights[None]).sum(1) - first**2, 0)
    noise = (weights * shrinkage.noise).sum()
    found = Moments(jnp.array(inclusion, work.dtype), origin + first, between, within, noise)
    return log_weights, log_total, found


def _normalise(log_weights: Array) -> tuple[Array, Array]:
    """Weights that sum to one, or zeros if there are none, and the log of their sum before."""
    top = lax.stop_gradient(log_weights.max())
    weights = jnp.exp(log_weights - jnp.where(top == -jnp.inf, 0, top))
    whole = nonzero(weights.sum())
    return weights / whole, top + jnp.log(whole)


def _bits(numbers: Int[Array, "..."], count: int) -> Bool[Array, "... count"]:
    places = jnp.arange(count, dtype=numbers.dtype).reshape((1,) * numbers.ndim + (count,))
    return (numbers[..., None] >> places) & 1 == 1


def enumerate_models(
    data: Centred, scorer: Scorer, layout: Layout, num_best: int, num_kept: int
) -> Survey:
    """Survey all the models of one data set."""
    (q, p), dtype = (len(data.root), len(layout.owner)), data.root.dtype
    inner = depth(layout)
    outer, sizes = len(layout.groups) - inner, layout.sizes
    order = [*layout.always, *(j for g in layout.groups[inner:] + layout.groups[:inner] for j in g)]
    riders = jnp.concatenate([jnp.eye(p, dtype=dtype), data.origin[None]])
    work = jnp.concatenate([data.root, jnp.pad(riders, ((0, 0), (0, 1)))]).T[np.array([*order, p])]
    looped = np.repeat(np.arange(outer), sizes[inner:])

    def block(number: Array) -> tuple[Array, Array, Moments]:
        chosen = _bits(number, outer)
        on = jnp.concatenate([jnp.ones(len(layout.always), bool), chosen[looped]])
        return _block(work, on, chosen.sum(dtype=jnp.int32), sizes[:inner], q, scorer)

    numbers = jnp.arange(2**outer, dtype=jnp.int32)
    log_weights, log_totals, parts = lax.map(jax.checkpoint(block), numbers)
    shares, log_total = _normalise(log_totals)

    def average(values: Array) -> Array:
        return einsum("b,b...->...", shares, values)

    origin = parts.mean[jnp.argmax(log_totals)]
    mean = origin + average(parts.mean - origin[None])
    inclusion = jnp.concatenate([parts.inclusion, _bits(numbers, outer).astype(dtype)], 1)
    between = average(parts.between + (parts.mean - mean[None]) ** 2)
    moments = Moments(average(inclusion), mean, between, *map(average, parts[3:]))

    log_weights, count = log_weights.ravel(), len(layout.groups)
    best = _largest(lax.stop_gradient(log_weights), min(num_best, len(log_weights)))
    if len(log_weights) <= num_kept:
        kept, kept_weight = jnp.arange(2**count, dtype=jnp.int32), _normalise(log_weights)[0]
    else:
        kept = systematic(lax.stop_gradient(log_weights - log_total), num_kept)
        kept_weight = jnp.full(num_kept, 1 / num_kept, dtype)
    zeros = jnp.zeros(count, dtype)
    found = _bits(best, count), log_weights[best], _bits(kept, count), kept_weight
    return Survey(moments, log_total, *found, zeros, zeros + 1, zeros + jnp.inf, jnp.int32(0))


def _in_rows(values: Array, fill: float, length: int) -> Array:
    padded = jnp.pad(values, (0, -len(values) % length), constant_values=fill)
    return padded.reshape(-1, length)


def _largest(values: Float[Array, " n"], count: int) -> Int[Array, " count"]:
    """The places of the largest values, in order. They lie in the rows with the largest maxima."""
    if len(values) <= 64 * count:
        return lax.top_k(values, count)[1]
    rows = _in_rows(values, -jnp.inf, 32)
    chosen = _largest(rows.max(1), count)
    at = lax.top_k(rows[chosen].ravel(), count)[1]
    return chosen[at // 32] * 32 + at % 32


def systematic(log_weights: Float[Array, " n"], count: int) -> Int[Array, " count"]:
    """The places at which the running share of the weights passes `count` evenly spaced levels."""
    rows = _in_rows(log_weights, -jnp.inf, 32 if len(log_weights) <= 2**20 else 256)
    masses = jnp.exp(rows).sum(1)
    running = jnp.cumsum(masses)
    levels = (jnp.arange(count, dtype=rows.dtype) + 0.5) / count * running[-1]
    # Rounding may step where there is no weight. The running maximum passes over such places.
    running = lax.cummax(jnp.where(masses > 0, running, 0))
    row = jnp.searchsorted(running, levels).astype(jnp.int32)
    weights = jnp.exp(rows[row])
    inside = lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights, 1), 0), 1)
    left = jnp.clip(levels - (running[row] - masses[row]), 1e-6 * inside[:, -1], inside[:, -1])
    return row * rows.shape[1] + (inside < left[:, None]).sum(1, dtype=jnp.int32)
