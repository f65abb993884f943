"""Priors by name, for all slopes or term by term."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from jaxblr.exact import NIG
from jaxblr.tables.design import INTERCEPT, Design
from jaxblr.tables.problems import InputError, quoted, suggestion

SLOPES, SIGMA = "*", "sigma"
# The arguments of each name. Those after the bar may be left out.
FORMS = {
    "reference": "",
    "flat": "",
    "ridge": "| scale mean",
    "g": "| g",
    "hyper_g": "| a",
    "pooled": "",
    "variance": "",
    "lasso": "| scale",
    "horseshoe": "| scale",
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
MODELS = {"uniform": "", "bernoulli": "probability", "beta_binomial": "| a b"}
SHRINKING = ("lasso", "horseshoe")
_WHOLE = ("reference", "g", "hyper_g", "pooled", "variance")
_SIGNED = ("mean", "low", "high")


class Named(NamedTuple):
    name: str
    args: tuple[float, ...] = ()

    def __str__(self) -> str:
        return self.name + (f"({', '.join(map(repr, self.args))})" if self.args else "")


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
    if words == ["low", "high"] and args[0] >= args[1]:
        raise InputError(f"In {quoted(text)}, low must be below high.")
    if name == "bernoulli" and args[0] >= 1:
        raise InputError(f"In {quoted(text)}, the probability must be below 1.")
    if name == "hyper_g" and args and args[0] <= 2:
        raise InputError(f"In {quoted(text)}, a must be above 2.")
    return Named(name, args)


FLAT = Named("flat")


@dataclass(frozen=True)
class Prior:
    """A prior as the user gave it, and what that means for each column of a design."""

    given: Any
    errors: Named
    whole: Any = None
    """A prior that is not given by term: a `Named`, or an object that `run_mcmc` takes."""
    columns: tuple[Any, ...] = ()
    sigma: Any = None
    average: Named | None = None
    """The prior over models, if the fit averages over subsets of its terms."""
    always: tuple[str, ...] = ()

    @property
    def method(self) -> Literal["exact", "mcmc", "average"]:
        if self.average:
            return "average"
        if self.errors.name != "normal" or self.sigma is not None:
            return "mcmc"
        if self.whole is not None:
            return "exact" if isinstance(self.whole, Named | NIG) else "mcmc"
        return "exact" if all(is_named(part, "flat", "ridge") for part in self.columns) else "mcmc"

    def __str__(self) -> str:
        if isinstance(self.given, Mapping):
            parts = (f"{key}={_shown(value)}" for key, value in self.given.items())
            return ", ".join(parts)
        return "given in Python" if self.given is None else _shown(self.given)


def _shown(part: Any) -> str:
    return str(part) if isinstance(part, str | int | float) else type(part).__name__


def is_named(part: Any, *names: str) -> bool:
    return isinstance(part, Named) and part.name in names


def resolve(
    given: Any, errors: str, design: Design, average: Any = None, always: Any = None
) -> Prior:
    """Check a prior against a design, before any row is fitted."""
    kind, terms = parse_named(errors, ERRORS), design.terms
    always = list(always) if isinstance(always, list | tuple) else [always] * (always is not None)
    if average:
        return _averaging("g" if given is None else given, kind, design, average, always)
    if always:
        raise InputError("always names terms for model averaging. Set average too.")
    given = "reference" if given is None else given
    if isinstance(given, NIG):
        if given.batch_shape or given.num_coefficients != len(terms):
            raise InputError(f"The NIG must be a single prior on {len(terms)} coefficients.")
        if kind.name != "normal":
            raise InputError("An NIG prior needs normal errors. Use independent() for others.")
        return Prior(given, kind, given)
    if hasattr(given, "row_precision") or hasattr(given, "unpenalised"):
        if hasattr(given, "unpenalised") and kind.name != "normal":
            raise InputError(f"The {given.family} needs normal errors.")
        if given.batch_shape or kind.name != "normal":
            raise InputError("Give one prior for all groups, with its errors as row_precision.")
        return Prior(given, kind, given)
    if isinstance(given, str):
        named = parse_named(given, FORMS)
        if named.name == "hyper_g":
            raise InputError("The hyper_g prior is for model averaging. Set average too.")
        if named.name in ("g", "pooled", "variance") or named == Named("ridge"):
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
    for part in (part for part in parts.values() if is_named(part, *SHRINKING)):
        if kind.name != "normal" or SIGMA in parts or any(c not in (part, FLAT) for c in columns):
            raise InputError(
                f"The {part.name} goes only with flat terms and normal errors, and with no prior "
                "on sigma. All the terms that it shrinks share one scale."
            )
    if prior.method != "exact" and any(is_named(part, "ridge") for part in parts.values()):
        raise InputError(
            "ridge() is scaled by σ, so it goes only with flat terms and normal errors. Use "
            "normal(mean, scale) beside other priors."
        )
    return prior


def _averaging(given: Any, errors: Named, design: Design, average: Any, always: list) -> Prior:
    models = parse_named("uniform" if average is True else average, MODELS)
    named = parse_named(given, FORMS) if isinstance(given, str) else None
    if not is_named(named, "g", "hyper_g") or errors.name != "normal":
        raise InputError("Model averaging needs normal errors, and the prior 'g' or 'hyper_g'.")
    if not design.has_intercept:
        raise InputError("Model averaging keeps an intercept in every model. Take out the 0 or -1.")
    term_of = {term: term for term in design.terms.values()} | design.terms
    for name in always:
        if not isinstance(name, str) or name not in term_of:
            choices = suggestion(str(name), design.terms.values())
            raise InputError(f"always names {quoted(name)}, which is not a term. {choices}")
    fixed = tuple(dict.fromkeys(term_of[name] for name in always))
    if set(term_of.values()) <= {INTERCEPT, *fixed}:
        raise InputError("Model averaging needs a term that may be left out.")
    return Prior(given, errors, named, average=models, always=fixed)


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
