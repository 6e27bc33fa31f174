"""Ways to write the same function that stay finite where the user's does not, on one line or across several."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from whynan.fixes.layers import WrittenCalls
from whynan.fixes.rewrites import can_fill, filled
from whynan.records import Edit
from whynan.source import expressions, variables
from whynan.source.expressions import WrittenCall
from whynan.source.syntax import is_literal
from whynan.source.user_file import UserFile

# Nested calls, outermost first, and the one stable call that equals them. `{0}` is the innermost operand, and
# `{1}` the other arguments of the call in the middle or at the end that has any.
STABLE_FORMS = (
    (("log", "softmax"), "{0}.log_softmax({1})"),
    (("log", "sigmoid"), "torch.nn.functional.logsigmoid({0})"),
    (("log", "sub", "sigmoid"), "torch.nn.functional.logsigmoid(-{0})"),
    (("log", "sum", "exp"), "{0}.logsumexp({1})"),
    (("log", "det"), "torch.linalg.slogdet({0}).logabsdet"),
    (("log", "prod"), "{0}.log().sum({1})"),
    (("log", "cosh"), "({0} + torch.nn.functional.softplus(-2 * {0}) - 0.6931471805599453)"),
    (("log", "exp"), "{0}"),
    (("log1p", "exp"), "torch.nn.functional.softplus({0})"),
    (("log", "add", "exp"), "torch.nn.functional.softplus({0})"),
    (("div", "add", "exp"), "(-{0}).sigmoid()"),
    (("sqrt", "exp"), "({0} / 2).exp()"),
    (("sqrt", "sum", "square"), "torch.linalg.vector_norm({0}, 2, {1})"),
    (("sqrt", "sum", "pow"), "torch.linalg.vector_norm({0}, 2, {1})"),
)
# Unlike `sum`, it has to be given an axis.
_LOGSUMEXP_OF_ALL = "{0}.flatten().logsumexp(0)"
# The constant that a two-operand step of a stable form must have, and the positions that it may have.
_CONSTANTS = {"add": (1, (0, 1)), "sub": (1, (0,)), "div": (1, (0,)), "pow": (2, (1,))}
# It makes no difference whether elements are picked before a function of each element or after it.
_SELECTIONS = ("getitem", "gather")


@dataclass
class StableForm:
    """One entry of the table, found in the user's source."""

    script: UserFile
    calls: list[WrittenCall]
    template: str
    # The statements that the form runs through, nearest first.
    assignments: list[ast.Assign]
    # What picks elements just inside the outermost call, and what it picks them from.
    selection: tuple[ast.expr, ast.expr] | None = None

    def edits(self) -> list[Edit]:
        script, inner = self.script, _inner(self.calls[-1])
        with_arguments = (call for call in self.calls[1:] if call.name not in _CONSTANTS)
        rest = ", ".join(
            script.text_of(part) for call in with_arguments for part in (*call.operands[1:], *call.keywords)
        )
        # An assignment goes if the one that reads it goes.
        unused: list[ast.Assign] = []
        for assignment in self.assignments:
            if not variables.is_used_once(script, ast.unparse(assignment.targets[0])):
                break
            unused.append(assignment)
        edits = {assignment: script.remove(assignment) for assignment in unused}
        operand: ast.expr | str = inner
        if self.assignments and not self._is_still_at_hand(inner):
            # It gets a variable, since computing it twice costs time, and may draw other random numbers.
            first = self.assignments[-1]
            operand = f"{ast.unparse(first.targets[0])}_input"
            kept = (
                "" if first in unused else f"\n{script.indent_of(first)}{script.with_parts(first, [(inner, operand)])}"
            )
            edits[first] = script.replace(first, f"{operand} = {script.text_of(inner)}{kept}")
        new = filled(script, self.template if rest else self.template.replace(", {1}", ""), operand, rest)
        if self.selection is not None:
            new = script.with_parts(self.selection[0], [(self.selection[1], new)])
        return [script.replace(self.calls[0].node, new), *edits.values()]

    def _is_still_at_hand(self, operand: ast.expr) -> bool:
        first, last = self.assignments[-1].lineno, self.calls[0].node.lineno
        statements = (node for node in ast.walk(self.script.tree) if isinstance(node, ast.stmt))
        between = [node for node in statements if first <= node.lineno and (node.end_lineno or 0) < last]
        return isinstance(operand, ast.Name) and not variables.is_changed(operand.id, between)


def stable_form_in(script: UserFile, written: WrittenCalls) -> StableForm | None:
    """The form whose outermost call is at the script's site."""
    outermost = written.at(script)
    forms = (_matched(script, written, outermost, *entry) for entry in STABLE_FORMS) if outermost is not None else ()
    return next(filter(None, forms), None)


def _matched(
    script: UserFile, written: WrittenCalls, outermost: WrittenCall, names: tuple[str, ...], template: str
) -> StableForm | None:
    form = StableForm(script, [outermost], template, [])
    if not _is_step(outermost, names[0]):
        return None
    for name in names[1:]:
        node = _value_of(form, _inner(form.calls[-1]))
        if len(form.calls) == 1 and (whole := _picked_from(script, node)) is not None and "logabsdet" not in template:
            form.selection = node, whole
            node = _value_of(form, whole)
        call = written.at(script, node)
        if call is None or not _is_step(call, name):
            return None
        form.calls.append(call)
    if "logsumexp" in template and not (form.calls[1].operands[1:] or form.calls[1].keywords):
        form.template = _LOGSUMEXP_OF_ALL
    return form if form.assignments or can_fill(template, _inner(form.calls[-1])) else None


def _value_of(form: StableForm, node: ast.expr) -> ast.expr:
    assignment = variables.assignment_reaching(form.script, node) if isinstance(node, ast.Name) else None
    form.assignments += [] if assignment is None else [assignment]
    return node if assignment is None else assignment.value


def _picked_from(script: UserFile, node: ast.expr) -> ast.expr | None:
    call = expressions.as_call(node, script.site)
    if call is not None and call.name in _SELECTIONS and call.operands:
        return call.operands[0]
    return node.value if isinstance(node, ast.Subscript) else None


def _is_step(call: WrittenCall, name: str) -> bool:
    if call.name != name or not call.operands or isinstance(call.node, ast.AugAssign):
        return False
    if name not in _CONSTANTS:
        return True
    constant, positions = _CONSTANTS[name]
    numbers = [(at, getattr(operand, "value", None)) for at, operand in enumerate(call.operands) if is_literal(operand)]
    return len(numbers) == 1 and numbers[0][0] in positions and numbers[0][1] == constant


def _inner(call: WrittenCall) -> ast.expr:
    return next((operand for operand in call.operands if not isinstance(operand, ast.Constant)), call.operands[0])
