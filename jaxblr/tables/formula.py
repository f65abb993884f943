"""Formulas as data. Formulaic expands the terms, and sees placeholders in place of any code."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import ASTNode, Token

from jaxblr.tables.expressions import Expression, column, parse_expression
from jaxblr.tables.problems import (
    MAX_COLUMNS,
    MAX_EXPANSION,
    MAX_FORMULA_LENGTH,
    InputError,
    check_limit,
    quoted,
)

_SHAPE = "Write it as 'y ~ x + z', with a column name that has spaces or signs in backticks."


@dataclass(frozen=True)
class Formula:
    """Responses, and terms that are each a product of expressions. The intercept is `()`."""

    text: str
    responses: tuple[Expression, ...]
    terms: tuple[tuple[Expression, ...], ...]
    others: tuple[str, ...]
    """The columns that `.` stands for."""
    has_dot: bool
    tree: ASTNode = field(compare=False)
    parts: dict[str, Expression] = field(compare=False)
    """The expression behind each placeholder in the tree, even one that a `-` removes."""

    def __reduce__(self) -> tuple:
        return parse_formula, (self.text, self.others)

    @functools.cached_property
    def predictors(self) -> list[Expression]:
        return list({part.label: part for term in self.terms for part in term}.values())

    @property
    def learns(self) -> bool:
        return any(part.learns for part in (*self.responses, *self.predictors))


def term_label(term: tuple[Expression, ...]) -> str:
    return ":".join(part.label for part in term)


def columns_of(expressions: Iterable[Expression]) -> list[str]:
    return list(dict.fromkeys(name for part in expressions for name in part.columns))


def parse_formula(text: str, others: Iterable[str] = ()) -> Formula:
    """Check and expand a formula. `others` are the columns that `.` stands for."""
    if not isinstance(text, str):
        raise InputError(f"The formula must be text, not {type(text).__name__}. {_SHAPE}")
    check_limit(len(text), MAX_FORMULA_LENGTH, "characters in the formula", "Use '.' for the rest.")
    others = tuple(others)
    check_limit(len(others), MAX_COLUMNS, "columns", "Name the ones you need.")
    return _parse(text, others)


@functools.lru_cache(32)
def _parse(text: str, others: tuple[str, ...]) -> Formula:
    parts: dict[str, Expression] = {}
    names: dict[str, str] = {}

    def placeholder(part: Expression) -> str:
        name = names.setdefault(part.label, f"f{len(names)}")
        if parts.setdefault(name, part).columns != part.columns:
            raise InputError(f"{quoted(part.label)} is both a column and an expression. Rename it.")
        return name

    def masked(token: Token) -> str:
        if token.token == ".":
            return f"({' + '.join(placeholder(column(name)) for name in others) or 'rest'})"
        if token.kind is Token.Kind.PYTHON:
            return placeholder(parse_expression(token.token))
        if token.kind is Token.Kind.NAME:
            return placeholder(column(token.token))
        if token.kind is Token.Kind.OPERATOR and "|" in token.token:
            raise InputError("A formula cannot use '|'. For groups, use by= and the pooled prior.")
        if token.kind is Token.Kind.VALUE and not token.token.isdecimal():
            raise InputError(f"{quoted(token.token)} cannot be a term of the formula. {_SHAPE}")
        return token.token

    try:
        tokens = list(tokenize(text))
        skeleton = " ".join(map(masked, tokens))
        tree = DefaultFormulaParser().get_ast(skeleton)
        if not isinstance(tree, ASTNode) or tree.operator.symbol != "~" or len(tree.args) != 2:
            raise InputError(f"The formula {quoted(text)} needs a response and one '~'. {_SHAPE}")
        _check_expansion(tree)
        expanded: Any = formulaic.Formula(skeleton)
        sides = [[[f.expr for f in term.factors] for term in expanded[s]] for s in ("lhs", "rhs")]
    except InputError:
        raise
    except (FormulaicError, RecursionError, ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"Cannot read the formula {quoted(text)}. {_SHAPE} Arithmetic goes inside I()."
        ) from error

    if any(name not in (*parts, "1", "rest") for side in sides for term in side for name in term):
        raise InputError("A number in a formula belongs inside I(), as in I(2 * x).")
    left, right = ([tuple(parts[n] for n in term if n in parts) for term in s] for s in sides)
    has_dot = any(token.token == "." for token in tokens)
    right = [term for term, raw in zip(right, sides[1], strict=True) if "rest" not in raw]
    if not left or any(len(term) != 1 or term[0].coding for term in left):
        raise InputError("The left of '~' must be numbers: one response, or several joined by +.")
    _check_responses(tree.args[0])
    if not right and not (has_dot and not others):
        raise InputError("The formula has no terms. For a mean alone, write 'y ~ 1'.")
    check_limit(len(right), MAX_COLUMNS, "terms in the formula", "Use fewer interactions.")
    return Formula(
        text, tuple(term[0] for term in left), tuple(right), others, has_dot, tree, parts
    )


def nodes(tree: Any) -> list[ASTNode]:
    """The operators of a tree, each before its operands."""
    found = [tree] if isinstance(tree, ASTNode) else []
    for node in found:
        found.extend(arg for arg in node.args if isinstance(arg, ASTNode))
    return found


def _check_responses(side: Any) -> None:
    """`y - z ~ x` would drop z without a word, and `y / z ~ x` would not divide."""
    if any(node.operator.symbol != "+" for node in nodes(side)):
        raise InputError(
            "The response has a sign in it. If that is part of a column's name, put the name in "
            "backticks, as in `y-z` ~ x. Arithmetic belongs inside I(), as in I(y - z) ~ x."
        )


def _check_expansion(tree: ASTNode) -> None:
    """Bound the products that expanding the formula would form, before forming any."""
    sizes: dict[int, float] = {}
    for node in reversed(nodes(tree)):
        counts = [sizes.get(id(arg), 1.0) for arg in node.args]
        symbol = node.operator.symbol
        if symbol in ("**", "^"):
            if counts[0] == 1:
                raise InputError("In a formula, x**2 is x crossed with itself. Write I(x**2).")
            size = counts[0] ** min(int(str(node.args[1])), 20)
        elif symbol in ("*", ":"):
            size = counts[0] * counts[1] + (sum(counts) if symbol == "*" else 0)
        else:
            size = sum(counts)
        check_limit(size, MAX_EXPANSION, "products in the formula", "Use fewer interactions.")
        sizes[id(node)] = size
