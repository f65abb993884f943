"""What every way of averaging over subsets of columns starts from, and what it finds."""

import graphlib
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxblr.core.floats import join, nonzero
from jaxblr.core.rows import Rows
from jaxblr.core.status import Status, first_failure
from jaxblr.linalg.absorb import absorb
from jaxblr.linalg.triangle import empty, in_columns, shifts, with_batch_rank


class Layout(NamedTuple):
    """The columns that are in every model, and the groups of columns that are free."""

    always: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]
    needs: tuple[tuple[int, int], ...] = ()
    """Pairs of free groups, of which the first may be in a model only if the second is."""

    @property
    def need_matrix(self) -> Bool[np.ndarray, "groups groups"]:
        matrix = np.zeros((len(self.groups),) * 2, bool)
        matrix[tuple(np.array(self.needs, int).reshape(-1, 2).T)] = True
        return matrix

    def lacks_need(self, model: Bool[Array, " groups"]) -> Bool[Array, " groups"]:
        """The groups that need one which is out."""
        return (~model[None] & self.need_matrix).any(1) if self.needs else jnp.zeros_like(model)

    def is_needed(self, model: Bool[Array, " groups"]) -> Bool[Array, " groups"]:
        """The groups that are needed by one which is in."""
        return (model[:, None] & self.need_matrix).any(0) if self.needs else jnp.zeros_like(model)

    @property
    def sizes(self) -> np.ndarray:
        return np.array([len(group) for group in self.groups], np.int32)

    @property
    def owner(self) -> np.ndarray:
        """The group of each column. One that is always in has the number after the last."""
        owner = np.full(len(self.always) + self.sizes.sum(), len(self.groups), np.int32)
        for number, group in enumerate(self.groups):
            owner[list(group)] = number
        return owner

    def per_column(self, values: Array, always: Any = 1) -> Array:
        """Spread one value for each group, on the last axis, over its columns."""
        return join(values, jnp.full(values.shape[:-1], always, values.dtype))[..., self.owner]


def make_layout(p: int, always: Any, groups: Any, requires: Any = None) -> Layout:
    """Check `always`, which is indices or a mask, and `groups`, which is a label a column."""
    chosen = np.atleast_1d(np.asarray(() if always is None else always))
    if chosen.dtype == bool and chosen.shape == (p,):
        chosen = np.flatnonzero(chosen)
    if chosen.size and (
        chosen.ndim > 1 or chosen.dtype.kind not in "iu" or chosen.min() < -p or chosen.max() >= p
    ):
        raise ValueError(
            f"always is {always!r}, but must list column numbers below {p}, or be {p} Booleans"
        )
    labels = list(range(p)) if groups is None else np.asarray(groups, object).tolist()
    if not isinstance(labels, list) or len(labels) != p or isinstance(labels[0], list):
        raise ValueError(f"groups is {groups!r}, but must have one label for each of {p} columns")
    members: dict[Hashable, list[int]] = {}
    for column, label in enumerate(labels):
        members.setdefault(label, []).append(column)
    needs = _all_needs(requires or {}, members)
    fixed = {labels[column] for column in chosen}
    fixed = fixed.union(*(needs[label] for label in fixed))
    free = {label: k for k, label in enumerate(label for label in members if label not in fixed)}
    return Layout(
        tuple(column for column in range(p) if labels[column] in fixed),
        tuple(tuple(members[label]) for label in free),
        tuple(sorted((free[a], free[b]) for a in free for b in needs[a] if b in free)),
    )


def _all_needs(requires: Any, labels: Mapping[Hashable, Any]) -> dict[Hashable, set]:
    """For each label, all that it needs: directly, or through others."""
    lists = isinstance(requires, Mapping) and all(
        isinstance(own, list | tuple | set) and {label, *own} <= labels.keys()
        for label, own in requires.items()
    )
    if not lists:
        raise ValueError(
            f"requires is {requires!r}, but must map columns to lists of columns, each given by "
            "its number, or by its label if there are groups"
        )
    needs: dict[Hashable, set] = {label: set() for label in labels}
    try:
        for label in graphlib.TopologicalSorter(requires).static_order():
            for other in requires.get(label, ()):
                needs[label] |= {other, *needs[other]}
    except graphlib.CycleError as error:
        raise ValueError(f"{error.args[1]} require each other: make them one group") from None
    return needs


class Centred(NamedTuple):
    """Data with the intercept projected out, in units that make rounding easy to judge.

    Each column of X is over its norm before centring, and y is over its norm after.
    """

    root: Float[Array, "*batch q p+1"]
    """Rows with the same products as `[X y]`, but for `residual`."""
    residual: Float[Array, "*batch"]
    norms: Float[Array, "*batch p+1"]
    shift: Float[Array, "*batch p+1"]
    offset: Float[Array, "*batch p+1"]
    """The means are `shift + offset`, which holds more digits than one number."""
    weight: Float[Array, "*batch"]
    count: Float[Array, "*batch"]  # type: ignore[assignment]

    @property
    def origin(self) -> Float[Array, " p"]:
        """The row x = 0 of one data set, scaled as a column of ones is: it gives the intercept."""
        return -((self.shift + self.offset) / self.norms)[:-1] * jnp.sqrt(self.weight)


def centre_rows(rows: Rows) -> tuple[Centred, Int[Array, "*batch"]]:
    """Rows as `Centred`, with a whole copy for each data set, and their status."""
    batch, (n, p), dtype = rows.batch_shape, rows.X.shape[-2:], rows.X.dtype
    rows = rows.with_batch_rank(len(batch))
    ones = jnp.ones_like(rows.X, shape=(*rows.X.shape[:-1], 1))
    low = None if rows.X_low is None else jnp.concatenate([0 * ones, rows.X_low], -1)
    rows = rows._replace(X=jnp.concatenate([ones, rows.X], -1), X_low=low)
    triangle = with_batch_rank(absorb(empty(p + 1, dtype), rows, final=True), len(batch))
    sums, by = in_columns(triangle), shifts(triangle)
    whole, shift = join(sums.factor, sums.target), join(*by)[..., 1:]
    pivot, root, residual = whole[..., 0, :1], whole[..., 1:, 1:], sums.residual
    offset = whole[..., 0, 1:] / nonzero(pivot)
    if 0 < n < p:
        columns = rows.columns(*by).mT
        root, residual = columns[..., 1:] - columns[..., :1] * offset[..., None, :], 0 * residual

    squares = (root**2).sum(-2)
    given = squares + (pivot * (shift + offset)) ** 2
    spread, info = squares[..., -1] + residual, jnp.finfo(dtype)
    norms = jnp.sqrt(nonzero(join(given[..., :-1], spread)))
    size = jnp.maximum(jnp.abs(root).max(-2), jnp.abs(pivot * (shift + offset)))
    # A column that varies, but too little beside its size to count, must not pass for a constant.
    resolution = info.eps if rows.X_low is None else 16 * info.eps**2
    faint = is_deficient(given / squares) & (squares > resolution**2 * given)
    failures = (
        (~jnp.isfinite(sums.log_weight), Status.BAD_PRECISION),
        (~jnp.isfinite(given.max(-1) + residual), Status.NONFINITE_INPUT),
        (((size > 0) & (given * info.eps < info.tiny)).any(-1), Status.IMPRECISE),
        (faint[..., :-1].any(-1), Status.IMPRECISE),
        ((sums.count < 2) | (spread <= info.eps**2 * given[..., -1]), Status.IMPROPER),
    )
    rest = residual / nonzero(spread), norms, shift, offset, pivot[..., 0] ** 2, sums.count
    parts = Centred(root / norms[..., None, :], *rest)
    whole_parts = (jnp.broadcast_to(x, batch + x.shape[len(batch) :]) for x in parts)
    return Centred(*whole_parts), jnp.broadcast_to(first_failure(*failures), batch)


def is_deficient(inflation: Array) -> Array:
    """Whether columns whose variance inflation factors have this sum are dependent, to rounding."""
    return ~(inflation * jnp.finfo(inflation.dtype).eps ** 2 < 1 / 16**2)


class Moments(NamedTuple):
    """Posterior moments in the units of `Centred`: of each slope, and then of `origin · β`."""

    inclusion: Float[Array, " groups"]
    mean: Float[Array, " p+1"]
    between: Float[Array, " p+1"]
    """The variance of the mean given the model and g."""
    within: Float[Array, " p+1"]
    """The mean of the variance given them, times n - 3."""
    noise: Float[Array, ""]
    """The mean of σ², times n - 3."""


class Survey(NamedTuple):
    """What enumeration or sampling finds for one data set. Log weights are those of `Scorer`."""

    moments: Moments
    log_total: Float[Array, ""]
    log_allowed: Float[Array, ""]
    """The log prior probability of the models that break no requirement."""
    best: Bool[Array, "best groups"]
    best_log_weight: Float[Array, " best"]
    kept: Bool[Array, "kept groups"]
    kept_weight: Float[Array, " kept"]
    mcse: Float[Array, " groups"]
    rhat: Float[Array, " groups"]
    ess: Float[Array, " groups"]
    status: Int[Array, ""]
