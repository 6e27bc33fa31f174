"""Write the edit that changes one call in the user's source."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from torch import Tensor

from whynan.records import Edit
from whynan.source import expressions
from whynan.source.expressions import WrittenCall
from whynan.source.syntax import callee, is_in_place, is_literal
from whynan.source.user_file import UserFile
from whynan.support.sites import Site

_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant)
_DRAWS = ("bernoulli", "multinomial")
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


@dataclass
class Rewrite:
    """Wrap an operand or the result in a template, add keywords, keep one operand alone, or call another function."""

    script: UserFile
    call: WrittenCall
    operand: int | None = None
    template: str = "{0}"
    keywords: dict[str, str] = field(default_factory=dict)
    only_operand: bool = False
    rename: str | None = None

    @property
    def is_possible(self) -> bool:
        if self.rename is not None:
            return isinstance(self.call.node, ast.Call) and isinstance(self.call.node.func, ast.Attribute)
        if self.operand is None or self.only_operand:
            return not isinstance(self.call.node, ast.AugAssign)
        if self.operand >= len(self.call.operands) or is_literal(self.call.operands[self.operand]):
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
            values = dict(self.keywords)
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
        return [script.replace_expression(node, new) if isinstance(node, ast.expr) else script.replace(node, new)]

    def _with_wrapped(self, operand: ast.expr) -> str:
        before, _, after = self.script.with_parts(self.call.node, [(operand, "\0")]).partition("\0")
        if isinstance(self.call.node, ast.BinOp) and before.endswith("(") and after.startswith(")"):
            before, after = before[:-1], after[1:]  # The template brings its own.
        return before + filled(self.script, self.template, operand) + after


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
