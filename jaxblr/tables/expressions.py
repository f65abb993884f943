"""The expressions that a formula may hold: columns, arithmetic and listed transforms.

They are checked as syntax trees and then interpreted here. None is ever run as Python.
"""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from formulaic import transforms

from jaxblr.tables.problems import (
    MAX_DEGREE,
    MAX_EXPRESSION_PARTS,
    InputError,
    check_limit,
    quoted,
    suggestion,
)

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {"I": np.positive} | {
    name: getattr(np, name)
    for name in ("abs", "cos", "exp", "log", "log10", "log1p", "log2", "sin", "sqrt", "tanh")
}
_SCALINGS = {"center": transforms.center, "scale": transforms.scale}
_BASES = {"poly": transforms.poly, "bs": transforms.basis_spline}
_LEARNED: dict[str, Callable[..., Any]] = _SCALINGS | _BASES
_OF_RANGE = {"lower_bound", "upper_bound", "extrapolation"}
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`([^`]+)`""")


@dataclass(frozen=True)
class Expression:
    """One factor of a term. `columns` are the table's columns that it reads."""

    label: str
    tree: ast.expr
    columns: tuple[str, ...]
    learns: bool = False
    """Whether it takes constants, such as a mean or knots, from the data."""
    coding: str | None = None
    """For `C(column)`: "Treatment" or "Sum"."""
    baseline: str | None = None

    @property
    def is_column(self) -> bool:
        return isinstance(self.tree, ast.Name)

    def evaluate(self, numbers: Mapping[str, np.ndarray], state: dict[str, Any]) -> Any:
        """Its values. Constants that `state` lacks are learned from these rows and added."""
        try:
            with np.errstate(all="ignore"):
                return _evaluate(self.tree, numbers, state)
        except (ValueError, TypeError, IndexError, KeyError) as error:
            raise InputError(f"Cannot compute {quoted(self.label)}: {error}") from error

    def admit(self, numbers: Mapping[str, np.ndarray], state: dict[str, Any]) -> None:
        """Let a spline extend to these rows, which are in its table though not all were fitted."""
        if isinstance(self.tree, ast.Call) and _function(self.tree) == "bs":
            with np.errstate(all="ignore"):
                x = _evaluate(self.tree.args[0], numbers, state)
            x = x[np.isfinite(x)]
            state[ast.unparse(self.tree)]["range"] = [float(x.min()), float(x.max())]


def column(name: str) -> Expression:
    return Expression(name, ast.Name(name), (name,))


def parse_expression(text: str) -> Expression:
    """Check `text`, without evaluating any of it."""
    tree = _syntax_tree(text)
    label = ast.unparse(tree)
    if isinstance(tree, ast.Call) and _function(tree) == "C":
        return _factor(label, tree)
    columns = tuple(dict.fromkeys(_check(tree, outermost=True)))
    if not columns:
        raise InputError(f"{quoted(text)} in the formula uses no column.")
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return Expression(label, tree, columns, any(_function(call) in _LEARNED for call in calls))


def _syntax_tree(text: str) -> ast.expr:
    """Parse `text`, with each dotted or back-quoted name as a single name."""
    aliases: dict[str, str] = {}

    def alias(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        aliases[name := f"_quoted_{len(aliases)}_"] = match[1]
        return f" {name} "

    class Names(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.Name(aliases.get(node.id, node.id))

        def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
            owner = self.visit(node.value)
            return ast.Name(f"{owner.id}.{node.attr}") if isinstance(owner, ast.Name) else node

    try:
        tree = ast.parse(_QUOTED.sub(alias, text).strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(
            f"Cannot read {quoted(text)} in the formula. Put a column name that has spaces or "
            "signs in backticks."
        ) from error
    parts = sum(isinstance(node, ast.expr) for node in ast.walk(tree))
    check_limit(parts, MAX_EXPRESSION_PARTS, "parts in one expression", "Compute it as a column.")
    return Names().visit(tree)


def _function(call: ast.Call) -> str:
    return ast.unparse(call.func).removeprefix("np.")


def _refuse(node: ast.AST, reason: str) -> InputError:
    return InputError(f"{quoted(ast.unparse(node))} is not allowed in a formula. {reason}")


def _check(node: ast.expr, outermost: bool = False) -> list[str]:
    """The columns of an allowed expression."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Constant(int() | float()) if abs(node.value) < 1e308:  # type: ignore[arg-type, operator]
            return []
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _check(operand)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
            type(op) in _OPERATORS
        ):
            return _check(left) + _check(right)
        case ast.BinOp(op=ast.BitXor()):
            raise _refuse(node, "Write a power with **.")
        case ast.Call(ast.Name(), [first, *rest], keywords):
            name = _function(node)
            if name == "C" or (name in _BASES and not outermost):
                raise _refuse(node, f"{name}() cannot stand inside another expression.")
            if name in _LEARNED:
                _options(node)
            elif name not in _ELEMENTWISE:
                choices = suggestion(name, [*_ELEMENTWISE, *_LEARNED, "C"])
                raise _refuse(node, f"{quoted(name)} is not a listed transform. {choices}")
            elif rest or keywords:
                raise _refuse(node, f"{name}() takes one argument.")
            return _check(first)
    raise _refuse(node, "Use columns, numbers, arithmetic and the listed transforms.")


def _options(call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
    """The arguments after the first, which must be written out."""
    try:
        args = [ast.literal_eval(arg) for arg in call.args[1:]]
        named = {word.arg or "_": ast.literal_eval(word.value) for word in call.keywords}
    except (ValueError, TypeError) as error:
        raise _refuse(call, "After the first argument, give plain numbers or text.") from error
    if any(name.startswith("_") for name in named):
        raise _refuse(call, "It has no such option.")
    if _function(call) in _BASES:
        for size in (*args[:3], named.get("df"), named.get("degree")):
            if isinstance(size, int | float):
                check_limit(size, MAX_DEGREE, "degrees in poly() or bs()", "Use fewer.")
    return args, named


def _factor(label: str, call: ast.Call) -> Expression:
    match call.args, call.keywords:
        case [ast.Name(name)], []:
            return Expression(label, call, (name,), coding="Treatment")
        case [ast.Name(name), ast.Name("Sum" | "Treatment" as coding)], []:
            return Expression(label, call, (name,), coding=coding)
        case [ast.Name(name), ast.Call(ast.Name("Treatment"), args, words)], []:
            match [*args, *(word.value for word in words if word.arg == "reference")]:
                case [
                    ast.Constant()
                    | ast.UnaryOp(ast.USub() | ast.UAdd(), ast.Constant(int() | float())) as given
                ]:
                    level = ast.literal_eval(given)
                    return Expression(label, call, (name,), coding="Treatment", baseline=str(level))
    raise _refuse(call, "Write C(column), C(column, Treatment('level')) or C(column, Sum).")


def _evaluate(node: ast.expr, numbers: Mapping[str, np.ndarray], state: dict[str, Any]) -> Any:
    def value(child: ast.expr) -> Any:
        return _evaluate(child, numbers, state)

    match node:
        case ast.Name(name):
            return numbers[name]
        case ast.Constant(int() | float() as constant):
            return np.float64(constant)
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](value(operand))
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](value(left), value(right))
        case ast.Compare(left, [comparison], [right]):
            a, b = value(left), value(right)
            return np.where(np.isnan(a) | np.isnan(b), np.nan, _OPERATORS[type(comparison)](a, b))
    assert isinstance(node, ast.Call)
    name, x = _function(node), value(node.args[0])
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name](x)
    args, named = _options(node)
    key, finite = ast.unparse(node), np.isfinite(x)
    if key not in state:
        _LEARNED[name](x[finite], *args, **named, _state=state.setdefault(key, {}))
    if "range" in state[key] and len(args) < 5 and not _OF_RANGE & named.keys():
        low, high = state[key]["range"]
        if (finite & ((x < low) | (x > high))).any():
            raise ValueError(
                f"a value is outside the fitted table's range, {low:g} to {high:g}. Add "
                "extrapolation='extend'."
            )
        named["extrapolation"] = "extend"
    values = _LEARNED[name](np.where(finite, x, np.nan), *args, **named, _state=state[key])
    if name == "bs":
        # A spline of degree 0 would otherwise turn NaN into zeros.
        for basis in values.values():
            basis[~finite] = np.nan
    return values
