"""Read in the script's source what it does about a non-finite value that it has just read.

Only the source can tell a `break` from a `continue` on the last batch: after either, no update follows.
"""

from __future__ import annotations

import ast
import enum
import functools
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from whynan.source.syntax import callee, parsed
from whynan.support.sites import IS_USER_FILE

_ABOUT_FINITENESS = re.compile(r"nan|finite|isinf|\binf\b|\b(\w+) != \1\b", re.IGNORECASE)
_EXITS = {"exit", "_exit", "quit", "abort", "SystemExit"}
_LOOPS = (ast.For, ast.While, ast.AsyncFor)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# A test may stand in a helper, whose caller acts on it.
_FRAMES_READ = 3


class Reaction(enum.Enum):
    """What the script does once its test has found a non-finite value."""

    GIVES_UP = enum.auto()
    # Under a further condition, or by an error that a caller may catch.
    MAY_GIVE_UP = enum.auto()
    GOES_ON = enum.auto()


class Clause(NamedTuple):
    """A statement that tests the value."""

    reaction: Reaction
    last_line: int = 0
    # Where it gives up under a further condition.
    leaving_lines: frozenset[int] = frozenset()


def clause_at(frame: FrameType | None) -> tuple[Clause, FrameType] | None:
    """And the frame that it stands in. None if no test of the value was found."""
    read = 0
    while frame is not None and read < _FRAMES_READ:
        if IS_USER_FILE[frame.f_code.co_filename]:
            read += 1
            if clause := _clause("".join(linecache.getlines(frame.f_code.co_filename)), frame.f_lineno):
                return clause, frame
        frame = frame.f_back
    return None


def when_leaving(clause: Clause, frame: FrameType, action: Callable[[], object]) -> None:
    """Follow the few lines up to the end of the clause, unless a debugger or a coverage tool has the tracer."""
    if not clause.leaving_lines or sys.gettrace() is not None:
        return
    start = frame.f_lineno

    def ignore_calls(*_: object) -> None:
        pass

    def follow(frame: FrameType, event: str, _: object) -> Any:
        is_leaving = event == "line" and frame.f_lineno in clause.leaving_lines
        if event == "line" and not is_leaving and start <= frame.f_lineno <= clause.last_line:
            return follow
        if is_leaving:
            action()
        if sys.gettrace() is ignore_calls:
            sys.settrace(None)
        frame.f_trace = None
        return None

    frame.f_trace = follow
    sys.settrace(ignore_calls)


@functools.lru_cache(maxsize=256)
def _clause(text: str, line: int) -> Clause | None:
    blocks = list(_blocks_around(parsed(text), line))
    # From here on: innermost first, and no further than the function.
    first = max((index for index, (owner, _) in enumerate(blocks) if isinstance(owner, _FUNCTIONS)), default=0)
    blocks = blocks[first:][::-1]
    if not blocks:
        return None
    current = blocks[0][1][0]
    names = {node.id for target in getattr(current, "targets", ()) for node in ast.walk(target) if hasattr(node, "id")}
    for depth, (owner, statements) in enumerate(blocks):
        for statement in statements[bool(depth) :]:
            if isinstance(statement, ast.If | ast.While | ast.Assert) and _tests(statement, current, names):
                clause = _read(statement, [outer for outer, _ in blocks[depth:]])
                if clause is not None:
                    return clause
        if isinstance(owner, _LOOPS):
            return Clause(Reaction.GIVES_UP) if isinstance(owner, ast.While) and _tests(owner, current, names) else None
    return None


def _blocks_around(owner: ast.AST, line: int) -> Iterator[tuple[ast.AST, list[ast.stmt]]]:
    """Outermost first: each block's owner, and its statements from the one that holds `line` on."""
    for holder in (owner, *getattr(owner, "handlers", ()), *getattr(owner, "cases", ())):
        for block in (getattr(holder, name, []) for name in ("body", "orelse", "finalbody")):
            for index, statement in enumerate(block):
                if statement.lineno <= line <= statement.end_lineno:
                    yield owner, block[index:]
                    if not (hasattr(statement, "test") and line <= statement.test.end_lineno):
                        yield from _blocks_around(statement, line)
                    return


def _tests(statement: ast.If | ast.While | ast.Assert, current: ast.stmt, names: set[str]) -> bool:
    """Whether it looks at the finiteness of what `current` read, or at the answer that `current` got."""
    if statement is current:
        return True
    mentions_it = any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(statement.test))
    return mentions_it and any(_ABOUT_FINITENESS.search(ast.unparse(node)) for node in (statement.test, current))


def _read(test: ast.If | ast.While | ast.Assert, owners: list[ast.AST]) -> Clause | None:
    """None for a helper that only returns its answer."""
    inside_loop = next((index for index, owner in enumerate(owners) if isinstance(owner, _LOOPS)), None)
    may_be_caught = inside_loop is None or any(isinstance(owner, ast.Try) for owner in owners[:inside_loop])
    on_error = Reaction.MAY_GIVE_UP if may_be_caught else Reaction.GIVES_UP
    if not isinstance(test, ast.If):
        return Clause(on_error if isinstance(test, ast.Assert) else Reaction.GIVES_UP)

    def leaving(statement: ast.AST) -> Reaction | None:
        if _is_exit(statement) or isinstance(statement, ast.Break):
            return Reaction.GIVES_UP
        if isinstance(statement, ast.Return) and inside_loop is not None:
            return Reaction.GIVES_UP
        return on_error if isinstance(statement, ast.Raise) else None

    branches = [branch for branch in (test.body, test.orelse) if not any(map(_trains, branch))]
    statements = [statement for branch in branches for statement in branch]
    if direct := next(filter(None, map(leaving, statements)), None):
        return Clause(direct)
    nodes = [node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.stmt)]
    if any(map(leaving, nodes)):
        # A line that also holds the condition is reached either way.
        lines = {node.lineno for node in nodes if leaving(node) is Reaction.GIVES_UP}
        lines -= {node.lineno for node in nodes if isinstance(node, ast.If)}
        return Clause(Reaction.MAY_GIVE_UP, test.end_lineno or 0, frozenset(lines))
    return None if any(isinstance(statement, ast.Return) for statement in statements) else Clause(Reaction.GOES_ON)


def _is_exit(statement: ast.AST) -> bool:
    if isinstance(statement, ast.Raise):
        return callee(statement.exc) in _EXITS
    return isinstance(statement, ast.Expr) and callee(statement.value) in _EXITS


def _trains(statement: ast.stmt) -> bool:
    """Such a branch is the one for a finite loss."""
    return any(isinstance(node, ast.Call) and callee(node) in ("backward", "step") for node in ast.walk(statement))


def calls_outside_tests(file: str) -> Iterator[str]:
    """An `if` or an `assert` about NaN watches for a fault. A mask that is computed selects results."""
    waiting: list[ast.AST] = [parsed("".join(linecache.getlines(file)))]
    while waiting:
        node = waiting.pop()
        test = node.test if isinstance(node, ast.If | ast.While | ast.Assert) else None
        waiting += (child for child in ast.iter_child_nodes(node) if child is not test)
        if isinstance(node, ast.Call):
            yield callee(node)
