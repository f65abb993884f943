"""Priors that need not be conjugate."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array

from jaxblr.core.batching import Shape
from jaxblr.mcmc.densities import Density, as_density, flat, scale_invariant
from jaxblr.mcmc.errors import StudentTErrors, positive
from jaxblr.mcmc.parameters import Index, is_distribution, member
from jaxblr.mcmc.separate import Separate, separate


def _is_part(node: Any) -> bool:
    return isinstance(node, Density | Separate)


@register_dataclass
@dataclasses.dataclass(frozen=True)
class IndependentPrior:
    """Independent priors on β, on σ^`power` (or its known value), and on each row's precision."""

    beta: Density | Separate
    noise: Any
    row_precision: Density | StudentTErrors | None
    power: int = dataclasses.field(metadata={"static": True})

    @property
    def knows_sigma(self) -> bool:
        return not isinstance(self.noise, Density)

    @property
    def df(self) -> Density | None:
        """The prior of the errors' degrees of freedom, if they are learned."""
        errors = self.row_precision
        learned = isinstance(errors, StudentTErrors) and isinstance(errors.df, Density)
        return errors.df if learned else None  # type: ignore[union-attr]

    @property
    def scalars(self) -> list[tuple[Density, int]]:
        """The priors of ν and of σ, where they are unknown, with the power that each is of."""
        parts = [(self.df, 1), (self.noise, self.power)]
        return [(part, power) for part, power in parts if isinstance(part, Density)]

    @property
    def batch_shape(self) -> Shape:
        parts = jax.tree.leaves(self, _is_part)
        return jnp.broadcast_shapes(
            *(part.batch_shape if _is_part(part) else jnp.shape(part) for part in parts)
        )

    def check_columns(self, p: int) -> None:
        shape = self.beta.shape
        joint = isinstance(self.beta, Separate) or bool(getattr(self.beta.source, "event_shape", 0))
        if shape and shape[-1] != p and (joint or shape[-1] != 1):
            raise ValueError(
                f"the prior of beta has shape {shape}, but X has {p} columns. Its last axis is "
                "the coefficients: give values that differ by data set the shape (sets, 1)."
            )

    def astype(self, dtype: Any) -> "IndependentPrior":
        """The prior in `dtype`, with NaN for each value that is not allowed."""

        def cast(part: Any) -> Any:
            if _is_part(part):
                return part.astype(dtype)
            known = jnp.asarray(part, dtype)
            return jnp.where((known > 0) & (known < jnp.inf), known, jnp.nan)

        return jax.tree.map(cast, self, is_leaf=_is_part)

    def member(self, index: Index) -> "IndependentPrior":
        """The prior of one data set."""
        return jax.tree.map(
            lambda part: part.member(index) if _is_part(part) else member(part, 0, index),
            self,
            is_leaf=_is_part,
        )

    def log_prob_of_log_sigma(self, log_sigma: Array) -> Array:
        """The prior density of log σ."""
        log_value = self.power * log_sigma
        value = self.noise.log_prob(jnp.exp(log_value))
        return value + jnp.broadcast_to(log_value, value.shape) + math.log(abs(self.power))


def independent(
    beta: Any = flat,
    sigma: Any = None,
    row_precision: Any = None,
    *,
    sigma2: Any = None,
    noise_precision: Any = None,
) -> IndependentPrior:
    """The prior p(β) p(σ) Πᵢ p(τᵢ), for y ~ N(Xβ, σ²/τᵢ).

    Each part is a NumPyro distribution or a function that returns a log density. The values inside
    a distribution are traced: they may differ across a batch, and change without a new compilation.

    Args:
        beta: One scalar prior for every coefficient, a list with one for each, or a joint prior.
            A function gets the whole vector, and what it returns is summed. Flat by default.
        sigma: The prior of the noise's standard deviation, or its value if known. By default
            p(σ) ∝ 1/σ.
        row_precision: The prior of each row's unknown precision τᵢ, or `student_t_errors(df)`.
            By default every τᵢ is 1.
        sigma2: In place of `sigma`, the same for the variance σ².
        noise_precision: In place of `sigma`, the same for 1/σ².

    >>> independent(beta=lambda b: -jnp.abs(b), sigma=2.0).knows_sigma
    True
    """
    options = {"sigma": (sigma, 1), "sigma2": (sigma2, 2), "noise_precision": (noise_precision, -2)}
    given = [name for name, (value, _) in options.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"give one prior for the noise, not {' and '.join(given)}")
    name = given[0] if given else "sigma"
    noise, power = options[name] if given else (scale_invariant, 1)
    unknown = is_distribution(noise) or callable(noise) or isinstance(noise, Density)
    if isinstance(beta, list | tuple) and not beta:
        raise ValueError("beta is an empty list: give one prior for each coefficient")
    if row_precision is not None and not isinstance(row_precision, StudentTErrors):
        if not (callable(row_precision) or isinstance(row_precision, Density)):
            raise TypeError(
                "row_precision is the prior of unknown precisions; "
                "pass known ones beside X and y, as precision="
            )
        row_precision = as_density(row_precision, "row_precision")
    return IndependentPrior(
        separate(beta) if isinstance(beta, list | tuple) else as_density(beta, "beta", core=1),
        as_density(noise, name) if unknown else positive(noise, name),
        row_precision,
        power,
    )
