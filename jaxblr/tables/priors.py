"""Priors by name, for all slopes or term by term."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxblr.exact import NIG, Statistics, Status, nig
from jaxblr.numerics.triangle import unshifted
from jaxblr.parallel.blocks import join, take
from jaxblr.tables.blocks import blockwise, float64
from jaxblr.tables.conjugate import Conjugate, per_set
from jaxblr.tables.design import INTERCEPT, Design
from jaxblr.tables.problems import InputError, quoted, suggestion
from jaxblr.tables.programs import program

SLOPES, SIGMA = "*", "sigma"
# The arguments of each name. Those after the bar may be left out.
FORMS = {
    "reference": "",
    "flat": "",
    "ridge": "| scale mean",
    "g": "| g",
    "pooled": "",
    "normal": "mean scale",
    "laplace": "mean scale",
    "cauchy": "mean scale",
    "student_t": "df mean scale",
    "uniform": "low high",
    "half_normal": "scale",
    "half_cauchy": "scale",
    "exponential": "rate",
    "log_normal": "mean scale",
    "gamma": "shape rate",
}
ERRORS = {"normal": "", "student_t": "| df"}
_WHOLE = ("reference", "g", "pooled")
_SIGNED = ("mean", "low", "high")


class Named(NamedTuple):
    name: str
    args: tuple[float, ...] = ()


def parse_named(text: Any, forms: Mapping[str, str]) -> Named:
    """Read `name` or `name(1, 2)`."""
    match = re.fullmatch(r"\s*([\w-]+)\s*(?:\((.*)\))?\s*", str(text))
    name = match[1].lower().replace("-", "_") if match else str(text)
    if not match or name not in forms:
        raise InputError(f"{quoted(text)} is not a known name. {suggestion(name, forms)}")
    needed, _, optional = (words.split() for words in forms[name].partition("|"))
    words = needed + optional
    try:
        args = tuple(map(float, match[2].split(","))) if (match[2] or "").strip() else ()
    except ValueError:
        args = (math.nan,)
    pairs = zip(words, args, strict=False)
    valid = all(math.isfinite(x) and (x > 0 or word in _SIGNED) for word, x in pairs)
    if not valid or not len(needed) <= len(args) <= len(words):
        raise InputError(
            f"Write {quoted(text)} as {name}({', '.join(words)}), with numbers. Scales, rates and "
            "degrees of freedom are positive."
        )
    if name == "uniform" and args[0] >= args[1]:
        raise InputError(f"In {quoted(text)}, low must be below high.")
    return Named(name, args)


FLAT = Named("flat")


@dataclass(frozen=True)
class Prior:
    """A prior as the user gave it, and what that means for each column of a design."""

    given: Any
    errors: Named
    whole: Any = None
    """A prior that is not given by term: a `Named`, an `NIG` or the result of `independent`."""
    columns: tuple[Any, ...] = ()
    sigma: Any = None

    @property
    def is_conjugate(self) -> bool:
        if self.errors.name != "normal" or self.sigma is not None:
            return False
        if self.whole is not None:
            return isinstance(self.whole, Named | NIG)
        return all(is_named(part, "flat", "ridge") for part in self.columns)

    def __str__(self) -> str:
        if isinstance(self.given, Mapping):
            parts = (f"{key}={_shown(value)}" for key, value in self.given.items())
            return ", ".join(parts)
        return "given in Python" if self.given is None else _shown(self.given)


def _shown(part: Any) -> str:
    return str(part) if isinstance(part, str | int | float) else type(part).__name__


def is_named(part: Any, *names: str) -> bool:
    return isinstance(part, Named) and part.name in names


def resolve(given: Any, errors: str, design: Design) -> Prior:
    """Check a prior against a design, before any row is fitted."""
    kind, terms = parse_named(errors, ERRORS), design.terms
    if isinstance(given, NIG):
        if given.batch_shape or given.num_coefficients != len(terms):
            raise InputError(f"The NIG must be a single prior on {len(terms)} coefficients.")
        if kind.name != "normal":
            raise InputError("An NIG prior needs normal errors. Use independent() for others.")
        return Prior(given, kind, given)
    if hasattr(given, "row_precision"):
        if given.batch_shape or kind.name != "normal":
            raise InputError("Give one prior for all groups, with its errors as row_precision.")
        return Prior(given, kind, given)
    if isinstance(given, str):
        named = parse_named(given, FORMS)
        if named.name in ("g", "pooled") or named == Named("ridge"):
            if kind.name != "normal":
                raise InputError(f"The {named.name} prior needs normal errors.")
            return Prior(given, kind, named)
        if named.name == "reference":
            return Prior(given, kind, columns=(FLAT,) * len(terms))
    by_term = dict(given) if isinstance(given, Mapping) else {SLOPES: given}
    known = [*terms, *terms.values(), SLOPES, SIGMA]
    for key in by_term:
        if key not in known:
            choices = suggestion(str(key), known)
            raise InputError(f"The prior names {quoted(key)}, which is not a term. {choices}")
    if SIGMA in by_term and SIGMA in terms:
        raise InputError("A column is named 'sigma', as the noise is. Rename the column.")
    parts = {key: _part(key, value) for key, value in by_term.items()}
    rest = parts.get(SLOPES, FLAT)
    columns = tuple(
        parts.get(name, parts.get(term, FLAT if name == INTERCEPT else rest))
        for name, term in terms.items()
    )
    prior = Prior(given, kind, None, columns, parts.get(SIGMA))
    if not prior.is_conjugate and any(is_named(part, "ridge") for part in parts.values()):
        raise InputError(
            "ridge() is scaled by σ, so it goes only with flat terms and normal errors. Use "
            "normal(mean, scale) beside other priors."
        )
    return prior


def _part(key: str, value: Any) -> Any:
    if isinstance(value, str):
        named = parse_named(value, FORMS)
        if named.name in _WHOLE or named == Named("ridge"):
            raise InputError(f"{quoted(value)} is a prior for the whole model, not for one term.")
        return named
    if callable(value) or (key == SIGMA and isinstance(value, int | float) and value > 0):
        return value
    raise InputError(
        f"The prior of {quoted(key)} must be a name such as 'normal(0, 1)', a NumPyro distribution "
        f"or a log density, not {quoted(value)}."
    )


@program
def _diagonal(mean: Any, variances: Any) -> NIG:
    return nig(mean, variances, 0.0, 0.0, diagonal_V=True).broadcast_to((1,))


@program
def _zellner(statistics: Statistics, g: Any, flat: Any) -> NIG:
    """Zellner's prior from the triangle of X. Without its first row, that is of centred slopes."""
    data = statistics.triangle
    g = jnp.where(g > 0, g, jnp.maximum(statistics.count, 1))
    factor = (data.sums.factor / jnp.sqrt(g)[:, None, None]).at[:, 0].multiply(1 - flat)
    prior = unshifted(factor, jnp.zeros_like(data.sums.target), jnp.zeros_like(g))
    flat = jnp.full_like(g, flat)
    return NIG(prior._replace(x_shift=data.x_shift), -flat / 2, flat)


def _tuned_ridge(statistics: Statistics, design: Design) -> tuple[NIG, np.ndarray]:
    from jaxblr.selection import fit_prior

    if len(design.terms) == design.has_intercept:
        raise InputError("The ridge prior needs a term besides the intercept.")
    tune = functools.partial(fit_prior, kind="ridge", flat_intercept=design.has_intercept)
    return per_set(tune, statistics, lambda sets: (take(statistics, sets),))


def _pooled(statistics: Statistics, design: Design) -> tuple[NIG, np.ndarray]:
    from jaxblr.selection import fit_prior

    responses = len(design.responses)
    if statistics.batch_shape[0] < 2 * responses:
        raise InputError("The pooled prior is learned across groups. Give by, with two or more.")
    with float64():
        found = [fit_prior(take(statistics, slice(k, None, responses))) for k in range(responses)]
        return join([take(one, None) for one in jax.device_get(found)])


def conjugate_posterior(prior: Prior, design: Design, statistics: Statistics) -> Conjugate:
    """The exact posteriors. Where the search for a prior did not converge, they are flagged."""
    if not (is_named(prior.whole, "ridge", "pooled")):
        return Conjugate.of(_fixed(prior, design, statistics), statistics)
    learn = _pooled if prior.whole.name == "pooled" else _tuned_ridge
    learned, converged = learn(statistics, design)
    found = Conjugate.of(learned, statistics)
    failed = (found.status == 0) & ~np.resize(converged, len(found.status))
    return replace(found, status=np.where(failed, Status.NOT_CONVERGED.value, found.status))


def _fixed(prior: Prior, design: Design, statistics: Statistics) -> NIG:
    if isinstance(prior.whole, NIG):
        with float64():
            return jax.device_get(prior.whole.astype(np.float64).broadcast_to((1,)))
    if is_named(prior.whole, "g"):
        shared = (*prior.whole.args, 0.0)[0], float(design.has_intercept)
        return per_set(_zellner, statistics, lambda sets: (take(statistics, sets), *shared))
    return _by_column(prior.columns)


@functools.lru_cache(8)
def _by_column(columns: tuple[Named, ...]) -> NIG:
    scale, mean = np.array([(*(part.args or (np.inf,)), 0.0)[:2] for part in columns]).T
    return blockwise(_diagonal, 1, 1, lambda _: (mean[None], scale[None] ** 2))
