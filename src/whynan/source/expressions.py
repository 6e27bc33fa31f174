"""Read the user's expression at a site as a torch call: its name and its operands, in torch's order."""

from __future__ import annotations

import ast
import sys
from types import ModuleType
from typing import NamedTuple

from whynan.source import syntax
from whynan.support.sites import Site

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
_SYNONYMS = {
    "true_divide": "div",
    "truediv": "div",
    "divide": "div",
    "arccos": "acos",
    "arcsin": "asin",
    "multiply": "mul",
}
_LONGEST_NAME = 48


class WrittenCall(NamedTuple):
    """A call or an operator in the user's source. The receiver of a method is its first operand."""

    node: ast.expr | ast.AugAssign
    name: str
    operands: list[ast.expr]
    keywords: list[ast.keyword]


def canonical(name: str) -> str:
    name = name.strip("_").removeprefix("linalg_").removeprefix("special_")
    return _SYNONYMS.get(name, name)


def call_at(site: Site | None) -> WrittenCall | None:
    return None if site is None else as_call(syntax.node_at(site), site)


def as_call(node: ast.AST | None, site: Site) -> WrittenCall | None:
    """`site` is any place in the same scope."""
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return WrittenCall(node, _OPERATORS[type(node.op)], [node.left, node.right], [])
    if isinstance(node, ast.AugAssign) and type(node.op) in _OPERATORS:
        return WrittenCall(node, _OPERATORS[type(node.op)], [node.target, node.value], [])
    if not isinstance(node, ast.Call) or any(isinstance(argument, ast.Starred) for argument in node.args):
        return None
    if isinstance(node.func, ast.Name):
        return WrittenCall(node, canonical(node.func.id), list(node.args), node.keywords)
    if isinstance(node.func, ast.Attribute):
        receiver = [] if _is_namespace(node.func.value, site) else [node.func.value]
        return WrittenCall(node, canonical(node.func.attr), [*receiver, *node.args], node.keywords)
    return None


def _is_namespace(node: ast.expr, site: Site) -> bool:
    """`t` in `t.log(x)` is torch in one script and a tensor in another."""
    if isinstance(node, ast.Attribute):
        return _is_namespace(node.value, site) and not _is_tensor(global_value(node, site))
    if not isinstance(node, ast.Name):
        return False
    code, lines = site[0], syntax.import_lines(site, node.id)
    if node.id in (*code.co_varnames, *code.co_cellvars):
        return any(code.co_firstlineno <= line <= node.lineno for line in lines)
    value = None if node.id in code.co_freevars else global_value(node, site)
    return bool(lines) if value is None else isinstance(value, ModuleType)


def _is_tensor(value: object) -> bool:
    return hasattr(type(value), "__torch_function__")


def global_value(node: ast.expr, site: Site) -> object:
    """A notebook's cells have no file, and share the globals of `__main__`."""
    if isinstance(node, ast.Attribute):
        return getattr(global_value(node.value, site), "__dict__", {}).get(node.attr)
    namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    owners = (namespace for namespace in namespaces if namespace.get("__file__") == site[0].co_filename)
    return next(owners, vars(sys.modules["__main__"])).get(getattr(node, "id", ""))


def numerator_at(site: Site | None) -> str | None:
    """What is divided, if the expression is a division. torch runs `number / tensor` as a reciprocal."""
    call = call_at(site)
    is_division = site is not None and call is not None and call.name == "div" and len(call.operands) == 2
    return " ".join(syntax.text_of(site, call.operands[0]).split()) if site and call and is_division else None


def operands_at(site: Site | None, operator: str) -> list[ast.expr]:
    """In the operator's order, if the expression at `site` is this very operator."""
    call = call_at(site)
    if call is not None and (operator, call.name) == ("reciprocal", "div"):
        return call.operands[1:]  # `number / tensor` runs as a reciprocal.
    return call.operands if call is not None and call.name == operator else []


def operand_names(site: Site | None, operator: str) -> list[str | None]:
    """The operands as the user wrote them, in backticks."""
    if site is None:
        return []
    texts = [" ".join(syntax.text_of(site, operand).split()) for operand in operands_at(site, operator)]
    return [f"`{text}`" if len(text) <= _LONGEST_NAME else None for text in texts]
