"""The lines that compute a value, as far as the source shows. This serves where no tape reaches, as in NumPy."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from whynan.source import scopes, syntax
from whynan.source.settings import following
from whynan.source.settings.project import Project
from whynan.source.settings.setting import Setting
from whynan.source.user_file import UserFile

_MOST_LINES = 12
_READS_SETTINGS = re.compile(r"\b(yaml|toml\w*|OmegaConf)\.|parse_(known_)?args|ArgumentParser|default_rng")


class Computation(NamedTuple):
    """An expression that is assigned to `name`, written into a part of it, or returned by the function `name`."""

    kind: Literal["assigns", "can write", "returns value"]
    script: UserFile
    node: ast.expr
    name: str
    # The settings that chose this branch among others.
    chosen_by: tuple[Setting, ...] = ()


def behind(project: Project, script: UserFile, node: ast.expr) -> list[Computation]:
    """Nearest first. Where it is not clear which of several lines computes a value, none is given."""
    found: dict[ast.expr, Computation] = {}
    waiting, entered = [(script, node)], set[ast.AST]()
    for script, node in waiting:
        for part in ast.walk(node):
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load):
                steps = list(_of_variable(project, script, part))
                waiting += (
                    given for given in _given_for(project, script, part, steps, entered) if given not in waiting
                )
            elif isinstance(part, ast.Attribute) and len(own := following.values_of_own_attribute(script, part)) == 1:
                steps = [Computation("assigns", script, own[0], ast.unparse(part))]
            elif isinstance(part, ast.Call):
                steps = list(_of_call(project, part, entered))
            else:
                continue
            for step in steps:
                if step.node not in found and len(found) < _MOST_LINES:
                    found[step.node] = step
                    waiting.append((step.script, step.node))
    return [step for step in found.values() if step.kind == "can write" or _computes(step.node)]


def _computes(node: ast.expr) -> bool:
    """As against a name, a constant, or the reading of the job's settings."""
    if _READS_SETTINGS.search(ast.unparse(node)):
        return False
    return any(isinstance(part, ast.Call | ast.BinOp | ast.Compare | ast.Subscript) for part in ast.walk(node))


def _of_variable(project: Project, script: UserFile, name: ast.Name) -> Iterator[Computation]:
    """Its last assignment before this use, and what may have written to a part of it since."""
    variable = scopes.variable_of(script.site, name)
    is_local = any(node is name for node in scopes.own_nodes(variable.scope))
    earlier = [value for value in variable.values if not is_local or (value.end_lineno or 0) < name.lineno]
    loop = _loop_that_binds(variable, name)
    if loop is not None and all(value.lineno < loop.lineno for value in earlier):
        is_counter = isinstance(loop.iter, ast.Call) and syntax.callee(loop.iter) == "range"
        # Of several names, it is not clear which part of an item each gets.
        earlier = [loop.iter] if isinstance(loop.target, ast.Name) and not is_counter else []
    possible = [value for value in earlier if _decision(project, script, value)[0] is not False]
    last = max(possible, key=lambda value: value.lineno, default=None)
    for statement in reversed([node for node in scopes.own_nodes(variable.scope) if isinstance(node, ast.stmt)]):
        is_between = (0 if last is None else last.lineno) < statement.lineno < name.lineno
        if is_between and isinstance(statement, ast.Assign | ast.AugAssign) and _writes_into(statement, name.id):
            yield Computation("can write", script, statement.value, name.id)
    if last is not None:
        is_taken, settings = _decision(project, script, last)
        if is_taken or len(possible) == 1 or _is_under_the_same_tests(script, last, name):
            yield Computation("assigns", script, last, name.id, settings)


def _loop_that_binds(variable: scopes.Variable, name: ast.Name) -> ast.For | None:
    """The innermost one around this use."""
    loops = (node for node in scopes.own_nodes(variable.scope) if isinstance(node, ast.For))
    around = (loop for loop in loops if loop.body[0].lineno <= name.lineno <= (loop.body[-1].end_lineno or 0))
    binding = [loop for loop in around if any(part in variable.bindings for part in ast.walk(loop.target))]
    return max(binding, key=lambda loop: loop.lineno, default=None)


def _writes_into(statement: ast.Assign | ast.AugAssign, name: str) -> bool:
    target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
    is_part = isinstance(target, ast.Subscript) or isinstance(statement, ast.AugAssign)
    while isinstance(target, ast.Subscript):
        target = target.value
    return is_part and isinstance(target, ast.Name) and target.id == name


def _given_for(
    project: Project, script: UserFile, name: ast.Name, steps: list[Computation], entered: set[ast.AST]
) -> list[tuple[UserFile, ast.expr]]:
    """For a parameter, what its one caller gives. A function that was entered from a call has had that followed."""
    variable = scopes.variable_of(script.site, name)
    is_assigned = any(step.kind == "assigns" for step in steps)
    if is_assigned or variable.scope in entered or not isinstance(variable.scope, ast.FunctionDef):
        return []
    given = list(following.arguments_for(script, variable.scope, name.id, project.scripts))
    return given if len(given) == 1 else []


def _of_call(project: Project, call: ast.Call, entered: set[ast.AST]) -> Iterator[Computation]:
    """Only a call by a bare name, or of a method of `self`: any other may be a library's of the same name."""
    name = syntax.callee(call)
    if not (isinstance(call.func, ast.Name) or ast.unparse(call.func) == f"self.{name}"):
        return
    functions = [
        (script, function)
        for script in project.scripts
        if f"def {name}(" in script.text
        for function in script.functions()
        if function.name == name
    ]
    for script, function in functions if len(functions) == 1 else ():
        entered.add(function)
        values = (node.value for node in scopes.own_nodes(function) if isinstance(node, ast.Return) and node.value)
        decided = [(value, *_decision(project, script, value)) for value in sorted(values, key=lambda v: v.lineno)]
        possible = [each for each in decided if each[1] is not False]
        if possible and (possible[0][1] or len(possible) == 1):
            yield Computation("returns value", script, possible[0][0], name, possible[0][2])


def _branches_around(script: UserFile, node: ast.expr) -> Iterator[tuple[ast.expr, bool]]:
    """The test of each `if` that the node lies in, and what that test has to give."""
    for branching in script.nodes:
        if isinstance(branching, ast.If) and branching.body[0].lineno <= node.lineno <= (branching.end_lineno or 0):
            is_main_guard = "__name__" in ast.unparse(branching.test)
            if not is_main_guard:
                yield branching.test, node.lineno <= (branching.body[-1].end_lineno or 0)


def _is_under_the_same_tests(script: UserFile, value: ast.expr, use: ast.expr) -> bool:
    return set(_branches_around(script, value)) <= set(_branches_around(script, use))


def _decision(project: Project, script: UserFile, node: ast.expr) -> tuple[bool | None, tuple[Setting, ...]]:
    """Whether the node's branch is taken, where each test on the way compares a setting with a constant."""
    verdicts, settings = list[bool | None](), list[Setting]()
    for test, wanted in _branches_around(script, node):
        is_equality = isinstance(test, ast.Compare) and [type(op) for op in test.ops] == [ast.Eq]
        if not (isinstance(test, ast.Compare) and is_equality and isinstance(test.comparators[0], ast.Constant)):
            verdicts.append(None)
            continue
        read = [each for each in project.settings_behind(script, test.left, lambda _: True) if each.key]
        verdicts.append((read[0].value == test.comparators[0].value) == wanted if len(read) == 1 else None)
        settings += read[:1]
    return (False if False in verdicts else None if None in verdicts else True), tuple(settings)
