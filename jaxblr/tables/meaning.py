"""Refuse formulas that are valid, but do not mean what their writer thinks."""

from typing import Any

from formulaic.parser.types import ASTNode

from jaxblr.tables.formula import Formula, columns_of, nodes
from jaxblr.tables.problems import InputError, quoted

_PRODUCTS = "*", ":", "/", "**", "^"
_ADVICE = "In a formula, signs cross and remove terms. Arithmetic goes inside I(), as in {}."


def check_meaning(formula: Formula) -> None:
    right = formula.tree.args[1]
    for node in nodes(right):
        if node.operator.symbol in _PRODUCTS:
            _check_product(node)
    if not formula.has_dot:
        kept, written = {part.label for part in formula.predictors}, _leaves(right)
        for name, part in formula.parts.items():
            if written.count(name) == 1 and part.label not in kept:
                advice = _ADVICE.format("I(x - z)") + " A name with signs goes in backticks."
                raise InputError(
                    f"The formula removes {quoted(part.label)}, which it lacks. {advice}"
                )
    for response in formula.responses:
        for part in formula.predictors:
            if set(columns_of([response])) <= set(part.columns):
                raise InputError(
                    f"The response {quoted(response.label)} is among its own predictors, as "
                    f"{quoted(part.label)}. Take that term out."
                )


def _leaves(tree: Any) -> list[str]:
    inside = [arg for node in nodes(tree) for arg in node.args] or [tree]
    return [str(arg) for arg in inside if not isinstance(arg, ASTNode)]


def _names(tree: Any) -> set[str]:
    return {leaf for leaf in _leaves(tree) if not leaf.isdecimal()}


def _check_product(node: ASTNode) -> None:
    """Such as `1/x`, `x*x` and `(x - 1)**2`, each of which is just x."""
    symbol = node.operator.symbol
    operands = list(node.args)[: 1 if symbol in ("**", "^") else 2]
    inner = [other for operand in operands for other in nodes(operand)]
    less_number = any(x.operator.symbol == "-" and not _names(list(x.args)[-1]) for x in inner)
    is_chain = all(x.operator.symbol in _PRODUCTS for x in inner)
    names = [_names(operand) for operand in operands]
    repeats = len(set().union(*names)) == 1 or (
        is_chain and len(names) == 2 and names[0] & names[1]
    )
    if less_number or repeats or not all(names):
        raise InputError(_ADVICE.format("I(1/x)" if symbol == "/" else "I(x**2) or I((x - 1) * z)"))
