"""What a variable of the user's holds at a statement, as far as the source alone can say."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from whynan.fixes.rewrites import is_in_place
from whynan.fixes.scripts import UserFile, block_of
from whynan.support import source

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def scope_of(script: UserFile) -> ast.AST:
    scopes = [node for node in source.statements_around(script.site) if isinstance(node, _SCOPES)]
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


def sole_value(script: UserFile, node: ast.expr) -> ast.expr:
    """What a variable is bound to, if the file binds it once only; otherwise the node itself."""
    if not isinstance(node, ast.Name):
        return node
    nodes = list(ast.walk(script.tree))
    bindings = [n for n in nodes if isinstance(n, ast.Name) and n.id == node.id and isinstance(n.ctx, ast.Store)]
    if len(bindings) != 1 or any(isinstance(n, ast.arg) and n.arg == node.id for n in nodes):
        return node
    for assignment in (n for n in nodes if isinstance(n, ast.Assign)):
        target, value = assignment.targets[0], assignment.value
        is_unpacked = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
        pairs = zip(target.elts, value.elts, strict=False) if is_unpacked else [(target, value)]  # type: ignore[attr-defined]
        node = next((given for name, given in pairs if name is bindings[0]), node)
    return node
