"""How rows reach a triangle: in one program under `jit`, and from Python in only those needed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxblr.core.arrays import TwoFloat, for_device, loses_digits
from jaxblr.core.batching import aligned
from jaxblr.core.inputs import batch_shape, check_columns, check_rows
from jaxblr.core.padding import Data, padded
from jaxblr.core.platforms import platform
from jaxblr.core.programs import compiled, from_python
from jaxblr.core.rows import Rows
from jaxblr.exact.belief import NIG
from jaxblr.linalg import triangle as triangles
from jaxblr.linalg.absorb import FEW_ROWS, Staged, absorb_and_solve, begin, resume
from jaxblr.linalg.batches import Remedy, is_mid_stream
from jaxblr.linalg.rounding import feels_rounding
from jaxblr.linalg.solve import Solution
from jaxblr.linalg.triangle import Triangle


def _checked(prior: NIG | None, data: tuple) -> tuple[Triangle, Rows]:
    """The arguments of `absorb`. With no prior, the rows are only compressed."""
    rows = check_rows(*data)
    if prior is None:
        return triangles.empty(rows.X.shape[-1], rows.X.dtype), rows
    check_columns("X", rows.X.shape, prior.num_coefficients, 2)
    batch_shape(prior=prior.batch_shape, data=rows.batch_shape)
    return prior.astype(rows.X.dtype).triangle, rows


def _result(prior: NIG | None, triangle: Triangle, solution: Solution | None) -> Any:
    return triangle if prior is None else prior.holding(triangle).remembering(solution)


@compiled("final")
def _whole(prior: NIG | None, *data: Any, final: bool) -> Any:
    return _result(prior, *absorb_and_solve(*_checked(prior, data), final))


@compiled("final", "then", tiny=2048)
def _begin(prior: NIG | None, *data: Any, final: bool, then: Any = None, extra: Any = None) -> Any:
    """The result so far and the rest of its `Staged`; or `then` of it, and what is `pending`."""
    triangle, solution, *rest = begin(*_checked(prior, data), final)
    if then is not None:
        return then(prior, _result(prior, triangle, solution), extra, *data), rest[-1]
    return _result(prior, triangle, None), (solution, *rest)


@compiled("remedy", "final", donate_argnames=("triangle", "solution"))
def _resume(
    triangle: Triangle,
    solution: Any,
    needs: Array,
    prior: Any,
    *data: Any,
    remedy: Remedy,
    final: bool,
) -> tuple[Any, Any]:
    staged = Staged(triangle, solution, needs, None)
    triangle, *rest = resume(*_checked(prior, data), final, staged, remedy)
    return _result(prior, triangle, None), rest


def _is_final(prior: NIG | None, data: Data) -> bool:
    """From Python, whether the rows join no long stream."""
    if prior is None:
        return True
    shape = np.shape(data.y.high if isinstance(data.y, TwoFloat) else data.y)
    count = np.asarray(triangles.count(prior.triangle))
    return not is_mid_stream(count.max(initial=0) if count.ndim else count.item(), (0, *shape)[-1])


def _triangle(found: NIG | Triangle) -> Triangle:
    return found.triangle if isinstance(found, NIG) else found


def _remedies(pending: Array | None) -> Remedy:
    return Remedy(0 if pending is None else int(np.asarray(pending)))


def _in_stages(prior: NIG | None, data: Data, then: Any = None, extra: Any = None) -> Any:
    final = _is_final(prior, data)
    if then is not None:
        found, pending = _begin(prior, *data, final=final, then=then, extra=extra)
        if not _remedies(pending):
            return found
    found, (solution, needs, pending) = _begin(prior, *data, final=final)
    for remedy in _remedies(pending):
        parts = _triangle(found), solution, needs, prior
        found, (solution, needs, _) = _resume(*parts, *data, remedy=remedy, final=final)
    found = found if prior is None else found.remembering(solution)
    return found if then is None else then(prior, found, extra, *data)


@compiled("determined")
def rounding_matters(triangle: Triangle, determined: bool = False) -> Bool[Array, ""]:
    """Whether any fit could change if it saw the digits of its rows that float32 lacks.

    With `determined`, only those that have more rows than columns count.
    """
    enough = triangles.count(triangle) > (triangle.columns if determined else -1)
    return jnp.logical_and(*aligned(feels_rounding(triangle), enough)).any()


def with_enough_digits[Result](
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


def take_in(
    prior: NIG | None, data: Data, then: Any = None, extra: Any = None, least: int = FEW_ROWS + 1
) -> tuple[Any, Data]:
    """The posterior, or with no prior the triangle; and the data in the form that was used.

    With `then`, the result is `then(prior, posterior, extra, *data)`, which must be hashable and
    compiled. Small data of at least `least` rows are padded, and take one program for it all.
    """
    if not from_python() or is_split(prior, data):
        data = data.with_all_digits()
        found = _whole(prior, *data, final=prior is None)
    elif small := padded(data, least):
        return _in_stages(prior, small, then, extra), small
    else:
        run = partial(_in_stages, prior)
        found, data = with_enough_digits(run, lambda x: rounding_matters(_triangle(x)), data)
    return found if then is None else then(prior, found, extra, *data), data
