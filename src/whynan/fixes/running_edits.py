"""Run the text of an edit in a replay, in place of the expression that it replaces.

The script's own lines are not run again, only the torch calls that they made. So each call of the old expression tells
what the source text of its operands stood for, and the new text is evaluated with those values. It may use nothing
else but imported modules. If it does, the edit is not reached, and stays untried.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import copy
import inspect
import pkgutil
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from whynan.backend import free_memory
from whynan.backend.tensors import same_bits
from whynan.fixes.layers import WrittenCalls
from whynan.records import Edit
from whynan.replay.locator import ReplayContext
from whynan.source import expressions, scopes, syntax
from whynan.source.user_file import UserFile
from whynan.support.sites import Site
from whynan.support.weak_ids import WeakIdMap

_REFLECTED = {"rdiv": "div", "rtruediv": "div", "rpow": "pow", "rsub": "sub", "radd": "add", "rmul": "mul"}
_IN_PLACE = {"idiv": "div", "itruediv": "div", "ipow": "pow", "imul": "mul", "iadd": "add", "isub": "sub"}
_HARMLESS_BUILTINS = ("int", "float", "len", "range", "max", "min")
_RESULT = "_whynan_result"

# By the text of an expression.
Values = dict[str, Any]


class EditRaised(Exception):
    """The new text raised the error that this was raised from."""


class _Unknown(Exception):
    """The new text reads something that the replay does not show."""


class Intercepted(NamedTuple):
    """A call of a torch function during a trial."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    context: ReplayContext

    @property
    def name(self) -> str:
        name = self._own_name
        return _REFLECTED.get(name) or _IN_PLACE.get(name, name)

    @property
    def _own_name(self) -> str:
        return expressions.canonical(getattr(self.function, "__name__", ""))

    def site(self) -> Site | None:
        return self.context.site_at(sys._getframe(1))

    def operands(self) -> list[Any]:
        """In the order in which they were written. `torch.nn.functional` passes some on by name."""
        if self._own_name in _REFLECTED:
            return list(reversed(self.args))
        if inspect.isfunction(self.function):
            with contextlib.suppress(TypeError, ValueError):
                return list(inspect.signature(self.function).bind(*self.args, **self.kwargs).args)
        return list(self.args)

    def keywords(self) -> dict[str, Any]:
        if inspect.isfunction(self.function):
            with contextlib.suppress(TypeError, ValueError):
                return self.kwargs | inspect.signature(self.function).bind(*self.args, **self.kwargs).arguments
        return self.kwargs


class Interception:
    """Hears the torch calls of a trial. This base class lets each run as it is."""

    # How often a trial has reached it.
    hits = 0

    def intercept(self, call: Intercepted, run: Callable[[], Any]) -> Any:
        return run()


class RunningEdit(Interception):
    """The first edit replaces the expression at the script's site. The others remove or add assignments before it."""

    def __init__(self, script: UserFile, written: WrittenCalls, edits: Sequence[Edit], earlier: Sequence[ast.AST]):
        """`earlier` are the assignments that the old expression runs through."""
        self.script, self.edits, self._written = script, list(edits), written
        self._node = syntax.node_at(script.site)
        self._statement = _as_statement(script, self._node, self.edits[0])
        self._variables = {name: value for edit in self.edits[1:] for name, value in _assigned_by(edit)}
        self._nodes = {node for top in (self._node, *earlier) if top is not None for node in ast.walk(top)}
        self._names = {"getitem", *(call.name for node in self._nodes if (call := written.at(script, node)))}
        # For each result of one of those calls: that call, and its place in the source.
        self._made_by: WeakIdMap[tuple[Intercepted, ast.AST]] = WeakIdMap()

    def intercept(self, call: Intercepted, run: Callable[[], Any]) -> Any:
        site = call.site() if call.name in self._names else None
        if site is None or site[0] is not self.script.site[0] or (node := syntax.node_at(site)) not in self._nodes:
            return run()
        assert node is not None
        if node is self._node and self._statement is not None:
            with contextlib.suppress(_Unknown):
                result = self._evaluated(self._statement, self._values_behind(call, node))
                self.hits += 1
                return result
        result = run()
        if isinstance(result, Tensor):
            self._made_by.set(result, (call, node))
        return result

    def _values_behind(self, call: Intercepted, node: ast.AST) -> list[Values]:
        """Those of this call, then those of the calls that made its operands, and so on."""
        levels = [self._values_of(call, node)]
        seen = {node}
        for values in levels:
            for made in (self._made_by.get(value) for value in values.values() if isinstance(value, Tensor)):
                if made is not None and made[1] not in seen:
                    seen.add(made[1])
                    with contextlib.suppress(_Unknown):
                        levels.append(self._values_of(*made))
        return levels

    def _values_of(self, call: Intercepted, node: ast.AST) -> Values:
        operands, keywords = call.operands(), call.keywords()
        if isinstance(node, ast.Subscript) and call.name == "getitem":
            return {ast.unparse(node.value): operands[0], ast.unparse(node.slice): operands[1]}
        written = self._written.at(self.script, node)
        if written is None or written.name != call.name or len(written.operands) > len(operands):
            raise _Unknown
        pairs = list(zip(written.operands, operands, strict=False))
        pairs += [(keyword.value, keywords[keyword.arg]) for keyword in written.keywords if keyword.arg in keywords]
        if isinstance(node, ast.Call) and self._written.is_layer(node):
            pairs.append((node.func, lambda operand: call.function(operand, *call.args[1:], **call.kwargs)))
        values: Values = {}
        for expression, value in pairs:
            other = values.setdefault(ast.unparse(expression), value)
            if (
                other is not value
                and isinstance(value, Tensor)
                and isinstance(other, Tensor)
                and not same_bits(other, value)
            ):
                raise _Unknown  # Two calls that read alike, as random draws do.
        return values

    def _evaluated(self, statement: ast.Assign | ast.AugAssign, levels: list[Values]) -> Any:
        # A variable that the edit adds is assigned at the earliest statement, and the expression runs at the last.
        at_first = {key: value for values in levels for key, value in values.items()}
        at_last = {key: value for values in reversed(levels) for key, value in values.items()}
        for name, value in self._variables.items():
            at_last.setdefault(ast.unparse(ast.Name(name)), at_first.get(ast.unparse(value), _Unknown))
        binder, result = _Binder(self, at_last), ast.Name(_RESULT, ast.Store())
        value = binder.visit(copy.deepcopy(statement.value))
        bound: ast.stmt = ast.Assign([result], value)
        if isinstance(statement, ast.AugAssign):
            binder.namespace[_RESULT] = binder.value_of(statement.target)
            bound = ast.AugAssign(result, statement.op, value)
        try:
            exec(compile(ast.fix_missing_locations(ast.Module([bound], [])), "<edit>", "exec"), binder.namespace)
        except Exception as error:
            if isinstance(error, TimeoutError) or free_memory.is_out_of_memory(error):
                raise
            raise EditRaised from error
        return binder.namespace[_RESULT]

    def imported(self, name: str) -> Any:
        """What a name stands for at the site, if that is a module or a builtin."""
        script = self.script
        bindings = scopes.variable_of(script.site, ast.Name(name), at=self._node).bindings
        if not all(isinstance(binding, ast.alias) for binding in bindings):
            raise _Unknown
        if not bindings and name in _HARMLESS_BUILTINS:
            return getattr(builtins, name)
        # With no binding, the patch adds the import.
        dotted = script.imported_as(name) or name
        if dotted.partition(".")[0] not in ("torch", "numpy", "math"):
            raise _Unknown
        return pkgutil.resolve_name(dotted)


class _Binder(ast.NodeTransformer):
    """Puts a variable in the place of each largest part whose value is known."""

    def __init__(self, edit: RunningEdit, values: Values) -> None:
        self._edit, self._values = edit, values
        self.namespace: dict[str, Any] = {}

    def value_of(self, node: ast.expr) -> Any:
        key = ast.unparse(node)
        if key not in self._values and isinstance(node, ast.Name):
            return self._edit.imported(node.id)
        if self._values.get(key, _Unknown) is _Unknown:
            raise _Unknown
        return self._values[key]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Constant) or not isinstance(node, ast.expr):
            return self.generic_visit(node)
        if not isinstance(node, ast.Name) and ast.unparse(node) not in self._values:
            return self.generic_visit(node)
        name = f"_whynan_{len(self.namespace)}"
        self.namespace[name] = self.value_of(node)
        return ast.Name(name, ast.Load())


def _as_statement(script: UserFile, old: ast.AST | None, edit: Edit) -> ast.Assign | ast.AugAssign | None:
    """None if the new text would mean something else in its place than it does alone."""
    is_statement = isinstance(old, ast.AugAssign)
    try:
        (statement,) = ast.parse(edit.new if is_statement else f"{_RESULT} = ({edit.new})").body
    except (SyntaxError, ValueError):
        return None
    if isinstance(statement, ast.Assign | ast.AugAssign) and (is_statement or script.keeps_its_meaning(edit)):
        return statement
    return None


def _assigned_by(edit: Edit) -> list[tuple[str, ast.expr]]:
    """The variable that the edit's first statement assigns, if it has one."""
    for text in (edit.new, edit.new.partition("\n")[0]):
        with contextlib.suppress(SyntaxError):
            statements = ast.parse(textwrap.dedent(text)).body[:1]
            return [(ast.unparse(each.targets[0]), each.value) for each in statements if isinstance(each, ast.Assign)]
    return []
