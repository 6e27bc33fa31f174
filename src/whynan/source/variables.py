"""What a variable of the user's holds at a statement, as far as the source alone can say."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from whynan.source import syntax
from whynan.source.scopes import value_or_itself
from whynan.source.syntax import block_of, is_in_place
from whynan.source.user_file import UserFile

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def scope_of(script: UserFile) -> ast.AST:
    scopes = [node for node in syntax.statements_around(script.site) if isinstance(node, _SCOPES)]
    return scopes[-1] if scopes else script.tree


def assignment_reaching(script: UserFile, use: ast.Name) -> ast.Assign | None:
    """The statement whose value the variable is sure to have at `use`, with no change in place since."""
    around = [node for node in ast.walk(script.tree) if isinstance(node, ast.stmt) and use in ast.walk(node)]
    for statement in reversed(around):
        is_loop = isinstance(statement, ast.For | ast.While)
        if isinstance(statement, _SCOPES) or (is_loop and is_changed(use.id, [statement])):
            return None
        block = block_of(script.tree, statement)
        for earlier in reversed(block[: block.index(statement)]):
            if isinstance(earlier, ast.Assign) and [getattr(name, "id", None) for name in earlier.targets] == [use.id]:
                return earlier
            if is_changed(use.id, [earlier]):
                return None
    return None


def is_changed(name: str, statements: Iterable[ast.AST]) -> bool:
    """Whether any of them binds the name, or writes into its tensor."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        is_write = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del) or is_in_place(node)
        target = node.func if isinstance(node, ast.Call) else node
        while isinstance(target, ast.Subscript | ast.Attribute):
            target = target.value
        if is_write and isinstance(target, ast.Name) and target.id == name:
            return True
    return False


def is_read_once(script: UserFile, name: str) -> bool:
    nodes = (node for node in ast.walk(scope_of(script)) if isinstance(node, ast.Name) and node.id == name)
    return sum(isinstance(node.ctx, ast.Load) for node in nodes) == 1


def number_behind(script: UserFile, node: ast.expr, actual: set[float]) -> ast.Constant | None:
    """The literal that gives `args.lr` or `config["lr"]` its value, if one of that name has a value that is in use."""
    node = value_or_itself(script.site, node)
    if isinstance(node, ast.Constant):
        return node
    name = _name_in(node)
    found = [
        value
        for key, value in _named_values(script.tree)
        if _name_in(key) == name and isinstance(value, ast.Constant) and value.value in actual
    ]
    return found[0] if name and len(found) == 1 else None


def _name_in(node: ast.AST | None) -> str:
    """Of a variable, an attribute, a key, a parameter or a flag."""
    node = node.slice if isinstance(node, ast.Subscript) else node
    names = (getattr(node, field, None) for field in ("id", "attr", "arg", "value"))
    return next((name for name in names if isinstance(name, str)), "").lstrip("-").replace("-", "_")


def _named_values(tree: ast.AST) -> Iterator[tuple[ast.AST | None, ast.expr | None]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            yield from zip(node.keys, node.values, strict=True)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            yield node.targets[0] if isinstance(node, ast.Assign) else node.target, node.value
        elif isinstance(node, ast.arguments):
            yield from zip(reversed(node.args), reversed(node.defaults), strict=False)
        elif isinstance(node, ast.Call):
            yield from ((keyword, keyword.value) for keyword in node.keywords)
            yield from (
                (flag, keyword.value) for flag in node.args for keyword in node.keywords if keyword.arg == "default"
            )
