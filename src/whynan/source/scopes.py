"""Which variable a name means, by Python's own rules of scope, and what binds it."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from whynan.source import syntax
from whynan.support.sites import Site

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef)


class Variable(NamedTuple):
    """The scope that it belongs to, the nodes that bind it, and the values of those that are plain assignments."""

    scope: ast.AST
    bindings: list[ast.AST]
    values: list[ast.expr]


def variable_of(site: Site, name: ast.Name, at: ast.AST | None = None) -> Variable:
    """`name` lies in the site's file, or else is read as if it stood `at` that node."""
    tree = syntax.tree_of(site)
    owner = _owner_of(name.id, _scopes_around(tree, at or name) or [tree])
    bindings = [binding for scopes in _nested_in(owner) for binding in _bindings_for(owner[-1], name.id, scopes)]
    return Variable(owner[-1], bindings, [value for target, value in assigned_pairs(owner[-1]) if target in bindings])


def sole_value(site: Site, node: ast.expr) -> ast.expr | None:
    """The expression that a variable holds, if one plain assignment is all that binds it."""
    if not isinstance(node, ast.Name):
        return None
    variable = variable_of(site, node)
    return variable.values[0] if len(variable.bindings) == len(variable.values) == 1 else None


def value_or_itself(site: Site, node: ast.expr) -> ast.expr:
    return sole_value(site, node) or node


@functools.lru_cache(maxsize=4096)
def own_nodes(scope: ast.AST) -> Sequence[ast.AST]:
    """With the scopes inside it, but without their contents."""
    found = list(ast.iter_child_nodes(scope))
    for node in found:
        if not isinstance(node, _SCOPES):
            found += ast.iter_child_nodes(node)
    return found


def _nested_in(scopes: list[ast.AST]) -> Iterator[list[ast.AST]]:
    """The last of these scopes and all inside it, each with those around it, outermost first."""
    yield scopes
    for node in own_nodes(scopes[-1]):
        if isinstance(node, _SCOPES):
            yield from _nested_in([*scopes, node])


def _scopes_around(tree: ast.Module, node: ast.AST) -> list[ast.AST] | None:
    return next((scopes for scopes in _nested_in([tree]) if node in own_nodes(scopes[-1])), None)


def _owner_of(name: str, scopes: list[ast.AST]) -> list[ast.AST]:
    """The scope whose variable it is, with those around that."""
    for depth in range(len(scopes) - 1, 0, -1):
        scope = scopes[depth]
        if isinstance(scope, ast.ClassDef) and scope is not scopes[-1]:
            continue  # A method does not see its class's variables.
        if _declares(scope, ast.Global, name):
            break
        if _bindings_in(scope, name) and not _declares(scope, ast.Nonlocal, name):
            return scopes[: depth + 1]
    return scopes[:1]


def _declares(scope: ast.AST, kind: type[ast.Global | ast.Nonlocal], name: str) -> bool:
    return any(isinstance(node, kind) and name in node.names for node in own_nodes(scope))


def _bindings_for(owner: ast.AST, name: str, scopes: list[ast.AST]) -> list[ast.AST]:
    """Those in the last of `scopes` that bind the variable of `owner`."""
    bindings = _bindings_in(scopes[-1], name)
    return bindings if bindings and _owner_of(name, scopes)[-1] is owner else []


def _bindings_in(scope: ast.AST, name: str) -> list[ast.AST]:
    return [node for node in own_nodes(scope) if _name_bound_by(node) == name]


def _name_bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id if isinstance(node.ctx, ast.Store) else None
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, ast.alias):
        return (node.asname or node.name).partition(".")[0]
    # A function, a class, `except ... as`, or a pattern.
    return getattr(node, "name", None)


def assigned_pairs(scope: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(scope):
        if isinstance(node, ast.AnnAssign) and node.value is not None:
            yield node.target, node.value
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                yield from _unpacked(target, node.value)


def _unpacked(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    if not isinstance(target, ast.Tuple):
        yield target, value
    elif isinstance(value, ast.Tuple) and not any(isinstance(n, ast.Starred) for n in (*target.elts, *value.elts)):
        yield from zip(target.elts, value.elts, strict=False)
