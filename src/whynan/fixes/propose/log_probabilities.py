"""Have a function or a model give log-probabilities, where its caller takes the log of what it gives."""

from __future__ import annotations

import ast
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from whynan.diagnose.diagnosis import Diagnosis
from whynan.fixes.layers import WrittenCalls
from whynan.fixes.rewrites import Intercepted, Rewrite, Rewriting
from whynan.records import Edit
from whynan.source import syntax
from whynan.source.syntax import argument, callee, mentions_of
from whynan.source.user_file import UserFile, call_at, script_at, scripts_at
from whynan.trace.graph import Op

_SELECTING_OPERATORS = ("index", "gather", "index_select")
_CALLING_ATTRIBUTES = ("forward", "__call__")
_MOST_HANDOVERS = 8
_IN_LOGS = {nn.Softmax: "LogSoftmax", nn.Sigmoid: "LogSigmoid"}


@dataclass
class LayerSwap:
    """For a layer that no line of the user's calls, as in a `Sequential`: another class where it was built."""

    script: UserFile
    built: ast.Call
    layer: nn.Module
    hits: int = 0

    def edits(self) -> list[Edit]:
        script, function, name = self.script, self.built.func, _IN_LOGS[type(self.layer)]
        owner = script.text_of(function.value) if isinstance(function, ast.Attribute) else script.spelled("torch.nn")
        return [script.replace(self.built, script.with_parts(self.built, [(function, f"{owner}.{name}")]))]

    def intercept(self, call: Intercepted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = type(self.layer).forward.__code__
        frames = traceback.walk_stack(sys._getframe(1)) if call.name in ("softmax", "sigmoid") else ()
        if not any(frame.f_code is forward and frame.f_locals["self"] is self.layer for frame, _ in frames):
            return call.run(*args, **kwargs)
        self.hits += 1
        if isinstance(self.layer, nn.Softmax):
            return nn.functional.log_softmax(args[0], self.layer.dim)
        return nn.functional.logsigmoid(args[0])


def across_functions(
    diagnosis: Diagnosis, written: WrittenCalls, log: Op
) -> Iterator[tuple[list[Rewriting], str, bool]]:
    """For the log of probabilities that another function made, and that nothing else in the step reads.

    Gives the two rewrites that pass log-probabilities instead, that function, and whether it has no other caller.
    """
    trace, ops = diagnosis.trace, [log]
    while ops[-1].name in ("log", *_SELECTING_OPERATORS) and (writers := trace.writers_of(ops[-1].inputs[0])):
        ops.append(writers[0][0])
    maker, memories = ops[-1], {op.outputs[0].memory for op in ops[1:]}
    readers = (op for op in trace.ops if op.where.node is None and op.outputs and op not in ops)
    if log.name != "log" or any(value.memory in memories for op in readers for value in op.inputs):
        return
    here, there = script_at(log.where.site), script_at(maker.where.site)
    outer, inner = here and written.at(here), there and written.at(there)
    if not (here and there and outer) or outer.name != "log":
        return
    unlogged = Rewrite(here, outer, 0, only_operand=True)
    if not inner or inner.name != maker.name:
        call = syntax.node_at(there.site)
        if isinstance(call, ast.Call) and (swap := _layer_swap(diagnosis, maker)) is not None:
            yield [swap, unlogged], there.text_of(call.func), _has_one_use(maker, log, call)
        return
    in_logs = {
        "softmax": Rewrite(there, inner, rename="log_softmax")
        if not isinstance(maker.where.module, nn.Softmax)
        else Rewrite(there, inner, 0, f"{{0}}.log_softmax({maker.where.module.dim})", only_operand=True),
        "sigmoid": Rewrite(there, inner, 0, "torch.nn.functional.logsigmoid({0})", only_operand=True),
    }.get(maker.name)
    if in_logs is not None and in_logs.is_possible:
        yield [in_logs, unlogged], there.site[0].co_qualname, _has_one_use(maker, log)


def _layer_swap(diagnosis: Diagnosis, maker: Op) -> LayerSwap | None:
    """Only if the line that built the layer built no other."""
    layer, notes = maker.where.module, diagnosis.capture.provenance.modules
    own = notes.get(layer) if type(layer) in _IN_LOGS else None
    if layer is None or own is None or sum(other.built == own.built for _, other in notes.items()) > 1:
        return None
    script, call = call_at(own.built) or (None, None)
    if script is None or call is None or callee(call) != type(layer).__name__:
        return None
    return LayerSwap(script, call, layer)


def _has_one_use(maker: Op, log: Op, model_call: ast.Call | None = None) -> bool:
    """Whether, in their files, each function on the way has one caller, and the probabilities one reader."""
    files = scripts_at(site for op in (maker, log) for site in op.where.stack)
    making, taking = _callers_above(files, maker, model_call), _callers_above(files, log, None)
    if any(len(callers) > 1 for callers in (making | taking).values()):
        return False
    if model_call is not None and any(_may_be_called_elsewhere(script.tree, model_call) for script in files):
        return False
    # What a function with the log in it returns is the same as before.
    changed = (call for name, callers in making.items() if name not in taking for call in callers)
    return not any(_is_read_again(script, call) for call in changed for script in files)


def _callers_above(files: list[UserFile], op: Op, model_call: ast.Call | None) -> dict[str, list[ast.Call]]:
    """By name, the functions on the way to the operator, each with the calls of it."""
    functions = [function for script in files for function in script.functions()]
    calls = [call for script in files for call in script.calls()]
    names = [site[0].co_name for site in op.where.stack]
    # A module's `forward` is called by the name of its variable.
    outer = (model_call, *map(syntax.node_at, op.where.stack[1:]))
    names += [callee(node) for node in outer if isinstance(node, ast.Call)]
    found = {}
    for name in names:
        found[name] = callers = [call for call in calls if callee(call) == name]
        # The tape keeps only the innermost line, so the source has to say what lies above it.
        names += [f.name for f in functions if f.name not in names and any(call in ast.walk(f) for call in callers)]
    return found


def _is_read_again(script: UserFile, value: ast.AST, depth: int = _MOST_HANDOVERS) -> bool:
    """Whether it gets a name with a second use, here or in a callee. A replay shows only what the loss needs."""
    for scope, name in _names_given_to(script, value):
        reads = _reads_of(script, scope, name)
        if len(reads) > 1 or not depth or any(_is_read_again(script, read, depth - 1) for read in reads):
            return True
    return False


def _names_given_to(script: UserFile, value: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    """The variable that it is assigned to, or the parameter that it is passed as, each with its scope."""
    functions = script.functions()
    for node in ast.walk(script.tree):
        if isinstance(node, ast.Assign) and node.value is value:
            around = [function for function in functions if node in ast.walk(function)]
            yield around[-1] if around else script.tree, ast.unparse(node.targets[0])
    for call in script.calls():
        for function in (function for function in functions if function.name == callee(call)):
            names = [parameter.arg for parameter in function.args.args if parameter.arg != "self"]
            yield from ((function, name) for at, name in enumerate(names) if argument(call, name, at) is value)


def _reads_of(script: UserFile, scope: ast.AST, name: str) -> list[ast.AST]:
    nodes = list(ast.walk(scope))
    # The largest probability is the largest log-probability too.
    harmless: set[ast.AST] = {node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr == "argmax"}
    for inner in script.functions():
        # An inner function's parameter is another variable.
        if inner is not scope and inner in nodes and name in (parameter.arg for parameter in inner.args.args):
            harmless.update(ast.walk(inner))
    loads = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load))
    return [node for node in loads if ast.unparse(node) == name and node not in harmless]


def _may_be_called_elsewhere(tree: ast.Module, call: ast.Call) -> bool:
    """Any mention of a model may lead to a call of it, but for one of its other attributes, such as `parameters`."""
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    owners = [node.value for node in attributes if node.attr not in _CALLING_ATTRIBUTES]
    return any(node is not call.func and node not in owners for node in mentions_of(call.func, tree))
