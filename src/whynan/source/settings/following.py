"""Follow an expression through the user's variables, attributes and calls, to the keys and literals that decide it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from whynan.source import scopes
from whynan.source.syntax import argument, callee, is_literal
from whynan.source.user_file import UserFile

_MOST_NODES = 200


@dataclass
class Leads:
    """What an expression reads: keys, as `lr` in `args.lr` or `config["lr"]`, and literals with their variables."""

    keys: list[str] = field(default_factory=list)
    literals: list[tuple[UserFile, ast.expr, str]] = field(default_factory=list)


def leads_of(script: UserFile, node: ast.expr, project: Sequence[UserFile]) -> Leads:
    leads, seen = Leads(), set[ast.AST]()
    waiting = [(script, node, "")]
    for script, node, name in waiting:
        if node in seen or len(seen) > _MOST_NODES:
            continue
        seen.add(node)
        if is_literal(node):
            leads.literals.append((script, node, name))
        elif isinstance(node, ast.Name) and _is_counter(script, node):
            continue
        elif isinstance(node, ast.Name):
            values = list(_values_of_variable(script, node, project))
            waiting += ((holder, value, node.id) for holder, value in values)
            leads.keys += [node.id] if _is_filled_by_name(script, node, values) else []
        elif (key := _key_read_by(node)) is None:
            waiting += ((script, part, "") for part in _deciding_parts(node))
            called = callee(node) if isinstance(node, ast.Call) else ""
            waiting += ((holder, value, "") for holder, value in _returned_by(called, project, is_property=False))
        elif computed := list(_returned_by(key, project, is_property=True)):
            waiting += ((holder, value, "") for holder, value in computed)
        elif own := values_of_own_attribute(script, node):
            waiting += ((script, value, key) for value in own)
        elif not _is_of_torch(script, node):
            leads.keys.append(key)
    return leads


def _is_counter(script: UserFile, name: ast.Name) -> bool:
    """The number that it starts from chooses nothing."""
    changes = (node for node in script.nodes if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add))
    bindings = scopes.variable_of(script.site, name).bindings
    return any(change.target in bindings for change in changes)


def _key_read_by(node: ast.expr) -> str | None:
    key: object = None
    if isinstance(node, ast.Attribute):
        key = node.attr
    elif isinstance(node, ast.Subscript):
        key = getattr(node.slice, "value", None)
    elif isinstance(node, ast.Call) and callee(node) in ("get", "getfloat", "getboolean", "pop", "getattr"):
        texts = [given.value for given in node.args[:2] if isinstance(given, ast.Constant)]
        key = next((text for text in reversed(texts) if isinstance(text, str)), None)
        key = texts[0] if callee(node) in ("get", "pop") and texts else key
    return key if isinstance(key, str) else None


def _deciding_parts(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        return [*node.args, *(keyword.value for keyword in node.keywords)]
    if isinstance(node, ast.Subscript):
        # A table is looked up by the setting. A position that is written out, as in `sys.argv[1]`, is no value.
        return [] if is_literal(node.slice) or isinstance(node.slice, ast.Slice) else [node.slice]
    parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
    # What a setting is compared with is no choice of anyone's.
    return [
        part for part in parts if not (isinstance(node, ast.Compare) and isinstance(part, ast.Constant | ast.Tuple))
    ]


def _returned_by(name: str, project: Sequence[UserFile], is_property: bool) -> Iterator[tuple[UserFile, ast.expr]]:
    for script in project:
        for function in script.functions() if f"def {name}(" in script.text else ():
            has_decorator = any(callee(decorator).endswith("property") for decorator in function.decorator_list)
            if function.name == name and has_decorator == is_property:
                returns = (node for node in ast.walk(function) if isinstance(node, ast.Return))
                yield from ((script, node.value) for node in returns if node.value is not None)


def _is_of_torch(script: UserFile, node: ast.expr) -> bool:
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and (script.imported_as(node.id) or "").partition(".")[0] == "torch"


def values_of_own_attribute(script: UserFile, node: ast.expr) -> list[ast.expr]:
    if not (isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"):
        return []
    classes = [outer for outer in script.nodes if isinstance(outer, ast.ClassDef) and node in ast.walk(outer)]
    pairs = scopes.assigned_pairs(classes[-1]) if classes else ()
    return [value for target, value in pairs if ast.unparse(target) == ast.unparse(node)]


def _is_filled_by_name(script: UserFile, name: ast.Name, values: list[tuple[UserFile, ast.expr]]) -> bool:
    """A parameter that no visible call gives may come from `**config`, or from a library such as click."""
    variable = scopes.variable_of(script.site, name)
    is_parameter = any(isinstance(binding, ast.arg) for binding in variable.bindings)
    return is_parameter and all(value in ast.walk(getattr(variable.scope, "args", name)) for _, value in values)


def _values_of_variable(
    script: UserFile, name: ast.Name, project: Sequence[UserFile]
) -> Iterator[tuple[UserFile, ast.expr]]:
    variable = scopes.variable_of(script.site, name)
    yield from ((script, value) for value in variable.values)
    for binding in variable.bindings:
        if isinstance(binding, ast.arg) and isinstance(variable.scope, ast.FunctionDef):
            yield from arguments_for(script, variable.scope, name.id, project)
        elif isinstance(binding, ast.alias):
            module = (script.imported_as(name.id) or "").rpartition(".")[0].rpartition(".")[2]
            for other in project:
                pairs = scopes.assigned_pairs(other.tree) if other.name.endswith(f"{module}.py") and module else ()
                yield from ((other, value) for target, value in pairs if ast.unparse(target) == binding.name)


def arguments_for(
    script: UserFile, function: ast.FunctionDef, parameter: str, project: Sequence[UserFile]
) -> Iterator[tuple[UserFile, ast.expr]]:
    """What its callers give, and its default if one of them gives nothing."""
    owner = next((node for node in script.nodes if isinstance(node, ast.ClassDef) and function in node.body), None)
    called = owner.name if owner is not None and function.name == "__init__" else function.name
    signature = function.args
    positional = [each.arg for each in (*signature.posonlyargs, *signature.args)]
    position = positional.index(parameter) - (owner is not None) if parameter in positional else None
    if position is not None and position < 0:
        return
    calls = [
        (other, call) for other in project if called in other.text for call in other.calls() if callee(call) == called
    ]
    given = [(other, argument(call, parameter, position)) for other, call in calls]
    yield from ((other, value) for other, value in given if value is not None)
    defaults: dict[str, ast.expr | None] = dict(zip(reversed(positional), reversed(signature.defaults), strict=False))
    defaults |= zip((each.arg for each in signature.kwonlyargs), signature.kw_defaults, strict=True)
    if (default := defaults.get(parameter)) is not None and (not given or any(value is None for _, value in given)):
        yield script, default
