"""Say where in the program the operator that is running now belongs."""

from __future__ import annotations

import bisect
import sys
import threading
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from whynan.backend import torch_compat
from whynan.support.sites import IS_LIBRARY_FILE, IS_USER_FILE, Site, is_own
from whynan.trace.graph import Op, Where


class Locator(threading.local):
    """Per thread: the modules that have been entered, and the autograd nodes made so far."""

    def __init__(self, context: ReplayContext) -> None:
        self.context = context
        self.modules: list[torch.nn.Module] = []
        # For each operator: the next autograd node's number once it had run, and the operator.
        self.node_numbers: list[int] = []
        self.node_makers: list[Op] = []
        self._previous: tuple[Op, list[Tensor]] | None = None

    def locate(self) -> Where:
        context = self.context
        stack, library, is_recomputed = _walk(sys._getframe(1), context.root)
        node = torch_compat.current_node()
        module = self.modules[-1] if self.modules else None
        if node is None or is_recomputed:
            if threading.get_ident() != context.thread:
                stack += context.main_stack()
            if not (stack or (library and IS_LIBRARY_FILE[library[0].co_filename])):
                library = context.base.library or library
            phase = "forward" if node is not None else context.base.phase
            return context.base._replace(
                stack=(*stack, *context.base.stack), library=library, module=module, phase=phase
            )
        maker = self._maker_of(node)
        if maker is None:
            return context.base._replace(stack=(*stack, *context.base.stack), phase="backward", node=node.name())
        # Lines of the user's own here are a custom backward or a hook, and say more than the forward line does.
        origin = maker.where
        return origin._replace(
            stack=(*stack, *origin.stack),
            library=library if stack else origin.library,
            phase="backward",
            node=node.name(),
            maker=origin.maker or maker,
            step=context.base.step,
        )

    def _maker_of(self, node: Any) -> Op | None:
        if node in self.context.replica_nodes:
            return self.context.replica_nodes[node]
        number = torch_compat.node_number(node)
        position = bisect.bisect_right(self.node_numbers, number) - torch_compat.is_made_after_its_operator(node)
        is_from_replay = bool(self.node_numbers) and number >= self.context.first_node
        return self.node_makers[position] if is_from_replay and 0 <= position < len(self.node_makers) else None

    def note(self, op: Op, results: list[Tensor]) -> None:
        self.node_numbers.append(torch_compat.next_node_number())
        self.node_makers.append(op)
        if threading.get_ident() != self.context.thread:
            self.tag_nodes()
            self._previous = op, results

    def tag_nodes(self) -> None:
        """Node numbers are per thread, so a replica's nodes are noted one by one, once they exist."""
        previous, self._previous = self._previous, None
        if previous is not None:
            op, results = previous
            self.context.replica_nodes.update({tensor.grad_fn: op for tensor in results if tensor.grad_fn is not None})


class ReplayContext:
    """What all threads of one replay have in common."""

    def __init__(self, root: CodeType) -> None:
        # The function of ours that calls into the user's code. Frames above it are no part of the replay.
        self.root = root
        # Where the taped call that is being replayed was made.
        self.base = Where()
        self.thread = threading.get_ident()
        self.first_node = torch_compat.next_node_number()
        # The operator behind each autograd node that was made on another thread.
        self.replica_nodes: dict[Any, Op] = {}

    def site_at(self, frame: FrameType) -> Site | None:
        stack = _walk(frame, self.root)[0]
        return stack[0] if stack else self.base.site

    def main_stack(self) -> list[Site]:
        return _walk(sys._current_frames().get(self.thread), self.root)[0]


def invoke(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The root of a step's replay. An operator that runs outside it would be placed where the alarm was raised."""
    return function(*args, **kwargs)


def _walk(frame: FrameType | None, root: CodeType) -> tuple[list[Site], Site | None, bool]:
    """The user's lines, the most telling library line, and whether a checkpoint is running its forward again.

    It looks no further than the start of the replay or of a backward pass.
    """
    stack: list[Site] = []
    in_library = in_torch = None
    is_recomputed = False
    while frame is not None and (code := frame.f_code) is not root:
        filename = code.co_filename
        if IS_USER_FILE[filename]:
            stack.append((code, frame.f_lasti))
        elif code.co_name == torch_compat.ENGINE_ENTRY:
            break
        elif torch_compat.is_checkpoint_recompute(code):
            is_recomputed = True
        elif not stack and not is_own(code) and not filename.startswith(torch_compat.DISPATCH_FILES):
            if IS_LIBRARY_FILE[filename]:
                in_library = in_library or (code, frame.f_lasti)
            elif filename.startswith(torch_compat.TORCH_FOLDER):
                in_torch = in_torch or (code, frame.f_lasti)
        frame = frame.f_back
    return stack, in_library or in_torch, is_recomputed
