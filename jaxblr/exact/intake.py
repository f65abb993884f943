"""How rows reach a triangle: in one program under `jit`, and from Python in only those needed."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxblr.core.arrays import for_device, loses_digits
from jaxblr.core.batching import aligned
from jaxblr.core.inputs import batch_shape, check_columns, check_rows
from jaxblr.core.padding import Data, padded
from jaxblr.core.platforms import platform
from jaxblr.core.programs import compiled, from_python
from jaxblr.core.rows import Rows
from jaxblr.exact.belief import NIG
from jaxblr.linalg import triangle as triangles
from jaxblr.linalg.absorb import FEW_ROWS, Staged, absorb_and_solve, begin, resume
from jaxblr.linalg.batches import Remedy
from jaxblr.linalg.rounding import feels_rounding
from jaxblr.linalg.solve import Solution
from jaxblr.linalg.triangle import Triangle

Result = TypeVar("Result")


def _checked(prior: NIG | None, data: Data) -> tuple[Triangle, Rows, bool]:
    """The arguments of `absorb`. With no prior, the rows are only compressed."""
    rows = check_rows(*data)
    if prior is None:
        return triangles.empty(rows.X.shape[-1], rows.X.dtype), rows, True
    check_columns("X", rows.X.shape, prior.num_coefficients, 2)
    batch_shape(prior=prior.batch_shape, data=rows.batch_shape)
    return prior.astype(rows.X.dtype).triangle, rows, False


def _result(prior: NIG | None, triangle: Triangle, solution: Solution | None) -> Any:
    return triangle if prior is None else prior.holding(triangle).remembering(solution)


@compiled()
def _whole(prior: NIG | None, X: Any, y: Any, precision: Any, mask: Any) -> Any:
    return _result(prior, *absorb_and_solve(*_checked(prior, Data(X, y, precision, mask))))


@compiled()
def _begin(prior: NIG | None, *data: Any) -> tuple[Any, Staged]:
    staged = begin(*_checked(prior, Data(*data)))
    return _result(prior, staged.triangle, None), staged._replace(triangle=None)  # type: ignore[arg-type]


@compiled("remedy", donate_argnames=("triangle", "solution"))
def _resume(
    remedy: Remedy, triangle: Triangle, solution: Solution, needs: Array, prior: Any, *data: Any
) -> tuple[Any, Staged]:
    staged = resume(*_checked(prior, Data(*data)), Staged(triangle, solution, needs, None), remedy)
    return _result(prior, staged.triangle, None), staged._replace(triangle=None)  # type: ignore[arg-type]


def _triangle(found: NIG | Triangle) -> Triangle:
    return found.triangle if isinstance(found, NIG) else found


def _in_stages(prior: NIG | None, data: Data) -> Any:
    found, staged = _begin(prior, *data)
    if staged.pending is not None and (pending := int(np.asarray(staged.pending))):
        for remedy in Remedy(pending):
            found, staged = _resume(remedy, _triangle(found), *staged[1:3], prior, *data)
    return found if prior is None else found.remembering(staged.solution)


@compiled("determined")
def rounding_matters(triangle: Triangle, determined: bool = False) -> Bool[Array, ""]:
    """Whether any fit could change if it saw the digits of its rows that float32 lacks.

    With `determined`, only those that have more rows than columns count.
    """
    enough = triangles.count(triangle) > (triangle.columns if determined else -1)
    return jnp.logical_and(*aligned(feels_rounding(triangle), enough)).any()


def with_enough_digits(
    run: Callable[[Data], Result], matters: Callable[[Result], Any], data: Data, send: bool = True
) -> tuple[Result, Data]:
    """`run(data)`, again with the digits that float32 lacks if that `matters` to the result.

    Those digits double the input, and few data need them. Under `jit` there is no second chance,
    so they go along at once. Also gives the data in the form that was used. Unless `run` reads
    the data piece by piece, `send` puts them on the device once for all its programs.
    """
    if not from_python():
        return run(exact := data.with_all_digits()), exact
    rounded = Data(*map(for_device, data)) if send else data
    if send and not platform().on_host:
        rounded = Data(*(jax.device_put(x) if type(x) is np.ndarray else x for x in rounded))
    found = run(rounded)
    if (loses_digits(data.X) or loses_digits(data.y)) and matters(found):
        exact = data.with_all_digits()
        if any(
            loses_digits(x) and wide.low.any() for x, wide in zip(data[:2], exact, strict=False)
        ):
            return run(exact), exact
    return found, rounded


def is_split(*trees: Any) -> bool:
    """Whether some array lies on several devices, which a look at `pending` would make wait."""
    return jax.device_count() > 1 and any(
        isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1
        for leaf in jax.tree.leaves(trees)
    )


def take_in(prior: NIG | None, data: Data, least: int = FEW_ROWS + 1) -> tuple[Any, Data]:
    """The posterior, or with no prior the triangle; and the data in the form that was used.

    Small data of at least `least` rows are padded.
    """
    if not from_python() or is_split(prior, data):
        exact = data.with_all_digits()
        return _whole(prior, *exact), exact
    if small := padded(data, least):
        return _in_stages(prior, small), small
    return with_enough_digits(
        partial(_in_stages, prior), lambda found: rounding_matters(_triangle(found)), data
    )
