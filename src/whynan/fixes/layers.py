"""Tell a call of a layer from a tensor's method: `block.softmax(x)` may be either, and only the trace knows."""

from __future__ import annotations

import ast

from torch import nn

from whynan.source import expressions, syntax
from whynan.source.expressions import WrittenCall
from whynan.source.user_file import UserFile
from whynan.support.sites import IS_USER_FILE
from whynan.trace.graph import Trace

# The layers that are one function of their input, and its name.
_AS_FUNCTIONS = {nn.Softmax: "softmax", nn.LogSoftmax: "log_softmax", nn.Sigmoid: "sigmoid"}


class WrittenCalls:
    """Reads the user's expressions as calls of torch's functions."""

    def __init__(self, trace: Trace) -> None:
        # By the user's call: the layers, of torch's or a library's, that ran inside it.
        self._layers: dict[ast.AST | None, set[nn.Module]] = {}
        in_libraries = (op for op in trace.ops if op.where.node is None and op.where.library is not None)
        for site, module in {(op.where.site, op.where.module) for op in in_libraries}:
            forward = getattr(getattr(type(module), "forward", None), "__code__", None)
            if site is not None and module is not None and not (forward and IS_USER_FILE[forward.co_filename]):
                self._layers.setdefault(syntax.node_at(site), set()).add(module)

    def is_layer(self, node: ast.AST) -> bool:
        return node in self._layers

    def at(self, script: UserFile, node: ast.AST | None = None) -> WrittenCall | None:
        """Of the expression at the script's site, unless `node` is another in the same scope."""
        node = node or syntax.node_at(script.site)
        if node not in self._layers:
            return expressions.as_call(node, script.site)
        layer, *others = self._layers[node]
        name = _AS_FUNCTIONS.get(type(layer))
        if others or name is None or not isinstance(node, ast.Call) or len(node.args) != 1:
            return None
        axes: list[ast.expr] = [] if name == "sigmoid" else [ast.Constant(getattr(layer, "dim", None))]
        return (
            None if axes and getattr(layer, "dim", None) is None else WrittenCall(node, name, [*node.args, *axes], [])
        )
