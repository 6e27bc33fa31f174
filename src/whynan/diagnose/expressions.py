"""Read the user's expression at a site as a torch call: its name and its operands, in torch's order."""

from __future__ import annotations

import ast
from typing import NamedTuple

from whynan import source
from whynan.sites import Site

_OPERATORS = {
    ast.Div: "div",
    ast.Mult: "mul",
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.Mod: "remainder",
    ast.FloorDiv: "floor_divide",
}
_NAMESPACES = {"torch", "th", "F", "nn", "functional", "linalg", "special"}
_SYNONYMS = {
    "true_divide": "div",
    "truediv": "div",
    "divide": "div",
    "arccos": "acos",
    "arcsin": "asin",
    "multiply": "mul",
}
_LONGEST_NAME = 48


class Call(NamedTuple):
    node: ast.expr | ast.AugAssign
    name: str
    operands: list[ast.expr]
    keywords: list[ast.keyword]


def canonical(name: str) -> str:
    name = name.strip("_").removeprefix("linalg_").removeprefix("special_")
    return _SYNONYMS.get(name, name)


def call_at(site: Site | None) -> Call | None:
    return None if site is None else as_call(source.node_at(site))


def as_call(node: ast.AST | None) -> Call | None:
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return Call(node, _OPERATORS[type(node.op)], [node.left, node.right], [])
    if isinstance(node, ast.AugAssign) and type(node.op) in _OPERATORS:
        return Call(node, _OPERATORS[type(node.op)], [node.target, node.value], [])
    if not isinstance(node, ast.Call) or any(isinstance(argument, ast.Starred) for argument in node.args):
        return None
    if isinstance(node.func, ast.Name):
        return Call(node, canonical(node.func.id), list(node.args), node.keywords)
    if isinstance(node.func, ast.Attribute):
        receiver = [] if _is_namespace(node.func.value) else [node.func.value]
        return Call(node, canonical(node.func.attr), [*receiver, *node.args], node.keywords)
    return None


def _is_namespace(node: ast.expr) -> bool:
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and node.id in _NAMESPACES


def operand_names(site: Site | None, operator: str) -> list[str | None]:
    """The operands as the user wrote them, in backticks, if the expression at `site` is this very operator."""
    call = call_at(site)
    if site is None or call is None:
        return []
    operands = call.operands if call.name == operator else []
    if (operator, call.name) == ("reciprocal", "div"):
        operands = call.operands[1:]  # `number / tensor` runs as a reciprocal.
    texts = [" ".join(source.text_of(site, operand).split()) for operand in operands]
    return [f"`{text}`" if len(text) <= _LONGEST_NAME else None for text in texts]
