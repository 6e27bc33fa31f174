"""Write the edit that changes one call in the user's source."""

from __future__ import annotations

import ast
import functools
import itertools
import re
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
# An operand of up to this many characters is easier to read twice than under a new name.
_SHORT = 16
# Their parts may not run, may run often or later, or may bind a name that the divisor reads.
_NOT_RUN_ONCE = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension, ast.NamedExpr, ast.Await, ast.Yield)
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
        if not can_fill(self.template, self.call.operands[self.operand]) and self._line_for_divisor is None:
            return False
        # The call would write to a copy, so that the script loses the operation and not only its NaN.
        writes_to_it = self.operand == 0 and is_in_place(self.call.node)
        return not writes_to_it or _is_temporary(self.call.operands[0], self.script.site)

    @functools.cached_property
    def _line_for_divisor(self) -> ast.stmt | None:
        """The statement above which a divisor gets a name, if the template would otherwise repeat a long one."""
        if self.call.name != "div" or self.operand != 1 or self.template.count("{0}") < 2:
            return None
        divisor = self.call.operands[1]
        is_computed = any(isinstance(node, ast.Call | ast.BinOp) for node in ast.walk(divisor))
        is_short = len(self.script.text_of(divisor)) <= _SHORT and can_fill(self.template, divisor)
        return _statement_led_by(self.script, divisor) if is_computed and not is_short else None

    def edits(self) -> list[Edit]:
        script, node = self.script, self.call.node
        naming = []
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
        elif self._line_for_divisor is not None:
            divisor, name = self.call.operands[1], _unused_name(script, "divisor")
            naming.append(script.before(self._line_for_divisor, f"{name} = {script.text_of(divisor)}"))
            new = self._with_wrapped(divisor, name)
        else:
            new = self._with_wrapped(self.call.operands[self.operand])
        edit = script.replace_expression(node, new) if isinstance(node, ast.expr) else script.replace(node, new)
        return [edit, *naming]

    def _with_wrapped(self, operand: ast.expr, name: str | None = None) -> str:
        before, _, after = self.script.with_parts(self.call.node, [(operand, "\0")]).partition("\0")
        if isinstance(self.call.node, ast.BinOp) and before.endswith("(") and after.startswith(")"):
            before, after = before[:-1], after[1:]  # The template brings its own.
        return before + filled(self.script, self.template, name or operand) + after


def filled(script: UserFile, template: str, operand: ast.AST | str, *rest: str) -> str:
    """The template in the script's own names, with brackets around the operand where it needs them."""
    text = operand if isinstance(operand, str) else script.text_of(operand)
    is_safe = isinstance(operand, (str, *_ATOMS)) or any(f"({{0}}{end}" in template for end in ",)")
    return script.spelled(template).format(text if is_safe else f"({text})", *rest)


def can_fill(template: str, operand: ast.expr) -> bool:
    """A template that names its operand twice computes it twice, which is safe only for a tensor's plain methods."""
    is_plain = all(_is_plain(node) for node in ast.walk(operand) if isinstance(node, ast.Call))
    return is_plain or template.count("{0}") < 2


def _is_plain(call: ast.Call) -> bool:
    name = callee(call)
    return hasattr(Tensor, name) and name not in _DRAWS and not name.endswith("_")


def _statement_led_by(script: UserFile, divisor: ast.expr) -> ast.stmt | None:
    """The divisor's statement, if it does the same with the divisor computed on the line above."""
    statements = (node for node in script.nodes if isinstance(node, ast.Assign | ast.AugAssign | ast.Return | ast.Expr))
    on_its_line = (node for node in statements if node.lineno <= divisor.lineno <= (node.end_lineno or 0))
    statement = next((node for node in on_its_line if divisor in ast.walk(node)), None)
    if statement is None or divisor.lineno != divisor.end_lineno or not script.has_own_lines(statement):
        return None
    parts = list(ast.walk(statement))
    # The guard of a second division would pick the same name.
    divisions = [part for part in parts if isinstance(part, ast.Div) or _is_call_of(part, ("div", "divide"))]
    if len(divisions) > 1 or any(isinstance(part, _NOT_RUN_ONCE) for part in parts):
        return None
    calls = [part for part in parts if isinstance(part, ast.Call)]
    end = (divisor.lineno, divisor.col_offset)
    earlier = [call for call in calls if (call.end_lineno or 0, call.end_col_offset or 0) <= end]
    # A divisor that is no plain method may change what is read before it, such as an attribute.
    reads = [part for part in parts if isinstance(part, ast.Attribute | ast.Subscript)]
    has_read = any((part.end_lineno or 0, part.end_col_offset or 0) <= end for part in reads)
    is_independent = all(map(_is_plain, earlier)) and (can_fill("{0}{0}", divisor) or not has_read)
    return statement if is_independent else None


def _is_call_of(node: ast.AST, names: tuple[str, ...]) -> bool:
    return isinstance(node, ast.Call) and callee(node).removesuffix("_") in names


def _unused_name(script: UserFile, stem: str) -> str:
    words = set(re.findall(r"\w+", script.text))
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in words)


def _is_temporary(node: ast.expr, site: Site) -> bool:
    """Whether it is computed on the spot, so that a write to it shows only in the result."""
    if is_in_place(node):
        call = expressions.as_call(node, site)
        return call is not None and bool(call.operands) and _is_temporary(call.operands[0], site)
    return isinstance(node, ast.BinOp | ast.UnaryOp | ast.Call)
