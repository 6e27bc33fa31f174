"""Changes to one expression of the user's. One template gives both the code that is shown and the code that is run."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from whynan.records import Edit
from whynan.replay.locator import ReplayContext
from whynan.source import expressions
from whynan.source.expressions import WrittenCall
from whynan.source.syntax import callee, is_in_place, is_number
from whynan.source.user_file import UserFile
from whynan.support.sites import Site

_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant)
_DRAWS = ("bernoulli", "multinomial")
_REFLECTED = {"rdiv": "div", "rtruediv": "div", "rpow": "pow", "rsub": "sub", "radd": "add", "rmul": "mul"}
_SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "pow": "**",
    "matmul": "@",
    "remainder": "%",
    "floor_divide": "//",
}
_IN_PLACE = {"idiv": "div", "itruediv": "div", "ipow": "pow", "imul": "mul", "iadd": "add", "isub": "sub"}


class Intercepted(NamedTuple):
    """A call of a torch function during a trial. `run` makes it, with any other rewrites in place."""

    function: Any
    run: Callable[..., Any]
    context: ReplayContext

    @property
    def name(self) -> str:
        name = self._own_name
        return _REFLECTED.get(name) or _IN_PLACE.get(name, name)

    @property
    def is_reflected(self) -> bool:
        return self._own_name in _REFLECTED

    @property
    def _own_name(self) -> str:
        return expressions.canonical(getattr(self.function, "__name__", ""))

    def is_at(self, site: Site) -> bool:
        return self.context.site_at(sys._getframe(1)) == site


class Rewriting(Protocol):
    """A change to the source that a trial can make without changing the source."""

    script: UserFile
    # How often a trial has reached it.
    hits: int

    def edits(self) -> list[Edit]:
        """The changed expression first."""

    def intercept(self, call: Intercepted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


def evaluate(template: str, *values: Any) -> Any:
    """The templates are whynan's own constants. The user's text is never evaluated."""
    names = {f"x{index}": value for index, value in enumerate(values)}
    return eval(template.format(*names), {"torch": torch, **names})


def public_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    """`torch.nn.functional` passes on its defaults and a private keyword too."""
    return {key: value for key, value in kwargs.items() if value is not None and key[0] != "_"}


@dataclass
class Rewrite:
    """Wrap an operand or the result in a template, add keywords, keep one operand alone, or call another function."""

    script: UserFile
    call: WrittenCall
    operand: int | None = None
    template: str = "{0}"
    keywords: dict[str, Any] = field(default_factory=dict)
    only_operand: bool = False
    rename: str | None = None
    hits: int = 0

    @property
    def is_possible(self) -> bool:
        if self.rename is not None:
            return isinstance(self.call.node, ast.Call) and isinstance(self.call.node.func, ast.Attribute)
        if self.operand is None or self.only_operand:
            return not isinstance(self.call.node, ast.AugAssign)
        if self.operand >= len(self.call.operands) or is_number(self.call.operands[self.operand]):
            return False
        if not can_fill(self.template, self.call.operands[self.operand]):
            return False
        # The call would write to a copy, so that the script loses the operation and not only its NaN.
        writes_to_it = self.operand == 0 and is_in_place(self.call.node)
        return not writes_to_it or _is_temporary(self.call.operands[0], self.script.site)

    def edits(self) -> list[Edit]:
        script, node = self.script, self.call.node
        if self.only_operand:
            kept = self.call.operands[self.operand or 0]
            is_bare_term = isinstance(kept, ast.BinOp) and isinstance(node, ast.BinOp)
            new = script.text_of(kept) if is_bare_term else filled(script, self.template, kept)
        elif self.rename is not None:
            assert isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
            renamed = script.text_of(node.func).removesuffix(node.func.attr) + self.rename
            new = script.with_parts(node, [(node.func, renamed)])
        elif self.keywords:
            assert isinstance(node, ast.Call)
            values = {name: repr(value) for name, value in self.keywords.items()}
            # `correction` is the newer spelling of `unbiased`, and torch refuses the two together.
            older = [(k, f"correction={values.pop('correction')}") for k in node.keywords if k.arg == "unbiased"]
            new = script.with_keywords(node, values, older)
        elif self.operand is None:
            new = filled(script, self.template, node)
        elif self.operand == 0 and isinstance(node, ast.AugAssign):
            # Only a name or a place can stand on the left.
            left, right = filled(script, self.template, node.target), filled(script, "{0}", node.value)
            new = f"{script.text_of(node.target)} = {left} {_SYMBOLS[self.call.name]} {right}"
        else:
            new = self._with_wrapped(self.call.operands[self.operand])
        return [script.replace(node, new)]

    def _with_wrapped(self, operand: ast.expr) -> str:
        before, _, after = self.script.with_parts(self.call.node, [(operand, "\0")]).partition("\0")
        is_enclosed = before.rstrip().endswith(("(", ",")) and after.lstrip().startswith((")", ","))
        binds_loosely = isinstance(operand, ast.IfExp | ast.Compare | ast.BoolOp)
        if self.template.startswith("({0} + ") and is_enclosed and not binds_loosely:
            return before + self.template[1:-1].format(self.script.text_of(operand)) + after
        if isinstance(self.call.node, ast.BinOp) and before.endswith("(") and after.startswith(")"):
            before, after = before[:-1], after[1:]  # The template brings its own.
        return before + filled(self.script, self.template, operand) + after

    def intercept(self, call: Intercepted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_operand_missing = self.operand is not None and len(args) <= max(self.operand, call.is_reflected)
        if call.name != self.call.name or is_operand_missing or not call.is_at(self.script.site):
            return call.run(*args, **kwargs)
        position = None if self.operand is None else 1 - self.operand if call.is_reflected else self.operand
        if position is not None and not (
            self.only_operand or "{0}" not in self.template or isinstance(args[position], Tensor)
        ):
            return call.run(*args, **kwargs)
        self.hits += 1
        if self.only_operand and position is not None:
            return evaluate(self.template, args[position])
        if self.rename is not None:
            owner = torch.Tensor if self.call.name.startswith("new_") else torch
            return getattr(owner, self.rename)(*args, **public_keywords(kwargs))
        if self.keywords:
            return call.run(*args, **{key: value for key, value in kwargs.items() if key != "unbiased"} | self.keywords)
        if position is None:
            return evaluate(self.template, call.run(*args, **kwargs))
        changed = [evaluate(self.template, value) if index == position else value for index, value in enumerate(args)]
        return call.run(*changed, **kwargs)


def filled(script: UserFile, template: str, operand: ast.AST | str, *rest: str) -> str:
    """The template in the script's own names, with brackets around the operand where it needs them."""
    text = operand if isinstance(operand, str) else script.text_of(operand)
    is_safe = isinstance(operand, (str, *_ATOMS)) or any(f"({{0}}{end}" in template for end in ",)")
    return script.spelled(template).format(text if is_safe else f"({text})", *rest)


def can_fill(template: str, operand: ast.expr) -> bool:
    """A template that names its operand twice computes it twice, which is safe only for a tensor's plain methods."""
    names = (callee(node) for node in ast.walk(operand) if isinstance(node, ast.Call))
    is_plain = all(hasattr(Tensor, name) and name not in _DRAWS and not name.endswith("_") for name in names)
    return is_plain or template.count("{0}") < 2


def _is_temporary(node: ast.expr, site: Site) -> bool:
    """Whether it is computed on the spot, so that a write to it shows only in the result."""
    if is_in_place(node):
        call = expressions.as_call(node, site)
        return call is not None and bool(call.operands) and _is_temporary(call.operands[0], site)
    return isinstance(node, ast.BinOp | ast.UnaryOp | ast.Call)
