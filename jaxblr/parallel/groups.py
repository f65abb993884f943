"""One posterior for each group of rows, whatever the sizes of the groups."""

import operator

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from jaxblr.core.inputs import check_columns, check_rows
from jaxblr.core.memory import host_memory, require_room, size_of
from jaxblr.core.rows import Rows
from jaxblr.exact.belief import NIG
from jaxblr.exact.intake import rounding_matters, with_enough_digits
from jaxblr.exact.priors import reference_prior
from jaxblr.exact.statistics import Statistics
from jaxblr.parallel.folding import fold_groups, nothing
from jaxblr.parallel.rows import on_host
from jaxblr.parallel.tiles import find_runs

# A row's number and its group's are sorted together in 64 bits.
_MOST_ROWS = 2_000_000_000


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
    if Rows(*rows).batch_shape or group.shape != rows.y.shape or group.dtype.kind not in "iu":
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
    require_room(count * size_of(nothing(prior.num_coefficients, dtype)), host_memory())
    runs, prior = runs.including_empty(count), prior.astype(dtype)
    if not len(group):
        return prior.broadcast_to((count,))
    base = jax.device_get(prior.broadcast_to((count,))) if prior.batch_shape else prior
    found, _ = with_enough_digits(
        lambda rows: jax.device_put(fold_groups(rows, runs, base.triangle)),
        rounding_matters,
        rows,
        send=False,
    )
    return prior.holding(found)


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
