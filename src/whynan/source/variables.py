"""What a variable of the user's holds at a statement, as far as the source alone can say."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from whynan.source import syntax
from whynan.source.syntax import block_of, is_in_place
from whynan.source.user_file import UserFile

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def scope_of(script: UserFile) -> ast.AST:
    scopes = [node for node in syntax.statements_around(script.site) if isinstance(node, _SCOPES)]
    return scopes[-1] if scopes else script.tree


def assignment_reaching(script: UserFile, use: ast.Name) -> ast.Assign | None:
    """The statement whose value the variable is sure to have at `use`, with no change in place since."""
    around = [node for node in script.nodes if isinstance(node, ast.stmt) and use in ast.walk(node)]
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


def is_used_once(script: UserFile, name: str) -> bool:
    """Whether just one expression needs it to be bound. A `del` needs that too."""
    nodes = list(ast.walk(scope_of(script)))
    is_shared = any(isinstance(node, ast.Global | ast.Nonlocal) and name in node.names for node in nodes)
    mentions = [type(node.ctx) for node in nodes if isinstance(node, ast.Name) and node.id == name]
    is_updated = any(isinstance(node, ast.AugAssign) and getattr(node.target, "id", "") == name for node in nodes)
    return mentions.count(ast.Load) == 1 and ast.Del not in mentions and not (is_shared or is_updated)
