"""Give triangles on the host spare columns of zeros, so that one program serves many widths."""

import numpy as np

from jaxblr.core.padding import zeros_after
from jaxblr.linalg.triangle import Triangle, map_parts


def widened(triangle: Triangle, columns: int, proper: bool = False) -> Triangle:
    """With more columns. If `proper`, their coefficients are standard normal and not flat.

    Either way they change nothing about the others, nor the residual or the evidence.
    """
    p = triangle.columns
    if p == columns:
        return triangle

    def widen(part: np.ndarray, core: int, _: bool) -> np.ndarray:
        for axis in range(-core, 0):
            part = zeros_after(np.asarray(part), axis, columns)
        return part

    wide = map_parts(widen, triangle)  # type: ignore[arg-type]
    wide.varies[..., p:] = 1
    wide.sums.factor[..., range(p, columns), range(p, columns)] = proper
    return wide


def narrowed(triangle: Triangle, columns: int) -> Triangle:
    """Without the spare columns. What a factorisation left of y beside them joins the residual."""
    if triangle.columns == columns:
        return triangle
    spare = np.asarray(triangle.sums.target)[..., columns:]
    narrow = map_parts(lambda x, core, _: np.array(x[(..., *[slice(columns)] * core)]), triangle)  # type: ignore[arg-type,return-value]
    residual = narrow.sums.residual + (spare * spare).sum(-1)
    return narrow._replace(sums=narrow.sums._replace(residual=residual))
