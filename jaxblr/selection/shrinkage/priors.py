"""Global-local priors: βⱼ ~ N(0, (σ τ λⱼ / sⱼ)²), with a law for the local scales λⱼ."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import ArrayLike

from jaxblr.core.batching import Shape
from jaxblr.core.inputs import batch_shape
from jaxblr.core.rows import Rows
from jaxblr.mcmc.errors import positive
from jaxblr.mcmc.joint import HierarchicalPrior
from jaxblr.selection.shrinkage.design import prepare
from jaxblr.selection.shrinkage.sampler import Gibbs, ShrinkageState

Unpenalised = Literal["intercept"] | int | Sequence[int] | None
_STATIC = {"static": True}


@register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ShrinkagePrior(HierarchicalPrior):
    """What `lasso` and `horseshoe` return. `scale`, `a` and `b` may differ across a batch."""

    scale: Any
    a: Any
    b: Any
    family: str = dataclasses.field(metadata=_STATIC)
    unpenalised: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    checks_intercept: bool = dataclasses.field(metadata=_STATIC)
    standardise: bool = dataclasses.field(metadata=_STATIC)
    state_type = ShrinkageState

    @property
    def batch_shape(self) -> Shape:
        scale = () if self.scale is None else jnp.shape(self.scale)
        return batch_shape(scale=scale, a=jnp.shape(self.a), b=jnp.shape(self.b))

    def columns(self, p: int) -> tuple[np.ndarray, np.ndarray]:
        """Which of p columns are unpenalised, and which are shrunk."""
        if any(not -p <= j < p for j in self.unpenalised):
            raise ValueError(f"unpenalised is {list(self.unpenalised)}, but X has {p} columns")
        flat = np.isin(np.arange(p), [j % p for j in self.unpenalised])
        if flat.all():
            raise ValueError(
                f"all {p} columns of X are unpenalised, so the {self.family} has nothing to "
                "shrink: pass unpenalised=None, or use reference_prior"
            )
        return np.flatnonzero(flat), np.flatnonzero(~flat)

    def sampler(self, rows: Rows, method: str) -> Gibbs:
        if method != "auto":
            raise ValueError(f"the {self.family} has its own Gibbs sampler: leave method as 'auto'")
        return Gibbs(prepare(self, rows), self)


def lasso(
    scale: ArrayLike | None = None,
    *,
    unpenalised: Unpenalised = "intercept",
    standardise: bool = True,
    a: ArrayLike = 0.0,
    b: ArrayLike = 0.0,
) -> ShrinkagePrior:
    """The Bayesian lasso: βⱼ ~ Laplace(0, σ τ / sⱼ), with τ ~ half-Cauchy(0, `scale`).

    It shrinks every coefficient by a like amount, which suits many small effects. The arguments
    are those of `horseshoe`, but the default `scale` is 1/√k for k standardised shrunk columns,
    which expects a signal about as large as the noise.

    >>> lasso(unpenalised=[0, -1]).columns(4)
    (array([0, 3]), array([1, 2]))
    """
    return _prior("lasso", scale, unpenalised, standardise, a, b)


def horseshoe(
    scale: ArrayLike | None = None,
    *,
    unpenalised: Unpenalised = "intercept",
    standardise: bool = True,
    a: ArrayLike = 0.0,
    b: ArrayLike = 0.0,
) -> ShrinkagePrior:
    """The horseshoe: βⱼ ~ N(0, (σ τ λⱼ / sⱼ)²), with λⱼ and τ / `scale` standard half-Cauchy.

    It pulls small coefficients to zero and leaves large ones alone, which suits a few large
    effects among many columns.

    Args:
        scale: The prior median of the global scale τ. By default 1/√(n k) for k standardised
            shrunk columns, which expects about √k of them to matter.
        unpenalised: The numbers of the columns whose coefficients are flat, or None. The default
            is column 0, and requires it to be constant.
        standardise: Take sⱼ as the root mean square of what the unpenalised columns leave of
            column j, so that its units do not matter. Beside an intercept, that is its standard
            deviation. False takes sⱼ = 1. Either way, β is for the columns as given.
        a, b: σ² ~ IG(a, b). By default p(σ²) ∝ 1/σ².

    >>> horseshoe().columns(3)
    (array([0]), array([1, 2]))
    """
    return _prior("horseshoe", scale, unpenalised, standardise, a, b)


def _prior(
    family: str, scale: Any, unpenalised: Any, standardise: bool, a: Any, b: Any
) -> ShrinkagePrior:
    scale = None if scale is None else positive(scale, "scale", or_prior=False)
    a, b = (positive(x, name, or_zero=True, or_prior=False) for x, name in ((a, "a"), (b, "b")))
    default = isinstance(unpenalised, str) and unpenalised == "intercept"
    columns = (0,) if default else _column_numbers(unpenalised)
    return ShrinkagePrior(scale, a, b, family, columns, default, bool(standardise))


def _column_numbers(given: Any) -> tuple[int, ...]:
    try:
        items = [] if given is None else np.atleast_1d(given).tolist()
        if any(isinstance(item, bool) for item in items):
            raise TypeError
        return tuple(sorted({operator.index(item) for item in items}))
    except TypeError:
        raise TypeError(
            f'unpenalised must be "intercept", None or column numbers, not {given!r}. '
            "The numbers are static under jit, and np.flatnonzero gives those of a mask."
        ) from None
