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
from whynan.fixes.scripts import UserFile, call_at, callee, script_at, scripts_at
from whynan.records import Edit
from whynan.support import source
from whynan.trace.graph import Op

_SELECTING_OPERATORS = ("index", "gather", "index_select")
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
        call = source.node_at(there.site)
        if isinstance(call, ast.Call) and (swap := _layer_swap(diagnosis, maker)) is not None:
            yield [swap, unlogged], there.text_of(call.func), _have_one_caller(maker, log, also=call)
        return
    in_logs = {
        "softmax": Rewrite(there, inner, rename="log_softmax")
        if not isinstance(maker.where.module, nn.Softmax)
        else Rewrite(there, inner, 0, f"{{0}}.log_softmax({maker.where.module.dim})", only_operand=True),
        "sigmoid": Rewrite(there, inner, 0, "torch.nn.functional.logsigmoid({0})", only_operand=True),
    }.get(maker.name)
    if in_logs is not None and in_logs.is_possible:
        yield [in_logs, unlogged], there.site[0].co_qualname, _have_one_caller(maker, log)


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


def _have_one_caller(*ops: Op, also: ast.Call | None = None) -> bool:
    """Whether each function on the way to these operators is called from one place at most, in their files."""
    files = scripts_at(site for op in ops for site in op.where.stack)
    functions = [node for script in files for node in ast.walk(script.tree) if isinstance(node, ast.FunctionDef)]
    calls = [call for script in files for call in script.calls()]
    names = [site[0].co_name for op in ops for site in op.where.stack]
    # A module's `forward` is called by the name of its variable.
    outer = (source.node_at(site) for op in ops for site in op.where.stack[1:])
    names += [callee(node) for node in outer if isinstance(node, ast.Call)]
    if also is not None:
        names.append(callee(also))
        # A model that is handed to a function may be called there, by any name.
        given = (value for call in calls for value in (*call.args, *(keyword.value for keyword in call.keywords)))
        if any(ast.dump(value) == ast.dump(also.func) for value in given):
            return False
    for name in names:
        callers = [call for call in calls if callee(call) == name]
        if len(callers) > 1 or any(_is_read_again(script.tree, call) for script in files for call in callers):
            return False
        # The tape keeps only the innermost line, so the source has to say what lies above it.
        names += [f.name for f in functions if f.name not in names and any(call in ast.walk(f) for call in callers)]
    return True


def _is_read_again(tree: ast.Module, call: ast.Call) -> bool:
    """Whether its result gets a name with a second use, which a replay leaves out unless the loss needs it."""
    scopes = [tree, *(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and call in ast.walk(node))]
    nodes = list(ast.walk(scopes[-1]))
    names = {ast.unparse(node.targets[0]) for node in nodes if isinstance(node, ast.Assign) and node.value is call}
    reads = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load) and ast.unparse(node) in names]
    # The largest probability is the largest log-probability too.
    harmless = [node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr == "argmax"]
    return len([node for node in reads if node not in harmless]) > 1
