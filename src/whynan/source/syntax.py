"""Turn a site into the text and the syntax of the expression that ran there."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
from collections.abc import Sequence
from typing import Any

from whynan.support.sites import Site

Span = tuple[int, int, int, int]


@functools.lru_cache(maxsize=4096)
def span_of(site: Site) -> Span:
    """First line, last line, and the byte columns on each. Columns are -1 when Python kept none."""
    code, offset = site
    # There is one position for each instruction, and an instruction is two bytes.
    line, last, start, end = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None), (None,) * 4)
    line = line or code.co_firstlineno
    return line, last or line, -1 if start is None else start, -1 if end is None else end


def node_at(site: Site) -> ast.AST | None:
    """The expression or statement that the instruction at `site` evaluates."""
    line, last, start, end = span_of(site)
    ending_here = _nodes_by_end(file_text(site)).get((last, end), [])
    exact = [node for node in ending_here if (node.lineno, node.col_offset) == (line, start)]
    # Python starts a method call that spans lines at the method's name, so only the end matches.
    calls = [node for node in ending_here if isinstance(node, ast.Call) and node.lineno < line]
    return (exact or calls or [None])[-1]


def text_of(site: Site, node: ast.AST) -> str:
    return _segment(file_text(site), node)


@functools.lru_cache(maxsize=4096)
def _segment(text: str, node: ast.AST) -> str:
    """`ast` splits the whole text into lines for each one."""
    return ast.get_source_segment(text, node) or ast.unparse(node)


def import_lines(site: Site, name: str) -> list[int]:
    """The lines of the site's file on which an import binds `name`."""
    statements = (node for nodes in _nodes_by_end(file_text(site)).values() for node in nodes)
    imports = (node for node in statements if isinstance(node, ast.Import | ast.ImportFrom))
    return [node.lineno for node in imports if name in ((a.asname or a.name).split(".")[0] for a in node.names)]


def statements_around(site: Site) -> list[ast.stmt]:
    """The statements that span the site's line, outermost first."""
    line = span_of(site)[0]
    statements = (node for node in nodes_in(tree_of(site)) if isinstance(node, ast.stmt))
    return [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]


def site_of(neighbour: Site, node: ast.expr) -> Site | None:
    """The site of an expression in the same function as `neighbour`."""
    wanted = node.lineno, node.end_lineno, node.col_offset, node.end_col_offset
    found = (index for index, span in enumerate(neighbour[0].co_positions()) if span == wanted)
    return next(((neighbour[0], 2 * index) for index in found), None)


def site_in_file(neighbour: Site, node: ast.expr) -> Site | None:
    """The site of an expression anywhere in the file of `neighbour`, in a code object that was compiled to find it."""
    waiting = [compile(file_text(neighbour), neighbour[0].co_filename, "exec")]
    for code in waiting:
        if (site := site_of((code, 0), node)) is not None:
            return site
        waiting += [constant for constant in code.co_consts if isinstance(constant, type(code))]
    return None


def value_at(site: Site) -> ast.expr | None:
    """The expression at `site`; or, for a write or a `return` there, the expression that is written or returned."""
    node = node_at(site)
    if isinstance(node, ast.AugAssign):
        return node.value
    statement = next(reversed(statements_around(site)), None)
    if isinstance(getattr(node, "ctx", None), ast.Store) or (node is None and isinstance(statement, ast.Return)):
        return getattr(statement, "value", None)
    return node if isinstance(node, ast.expr) else None


def calls_around(site: Site) -> list[Site]:
    """The calls that the expression at `site` is a part of, innermost first."""
    inner, statements = node_at(site), statements_around(site)[-1:]
    calls = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Call))
    around = [call for call in calls if call is not inner and any(node is inner for node in ast.walk(call))]
    return list(filter(None, (site_of(site, call) for call in reversed(around))))


def outermost_call(site: Site) -> Site:
    """The call that the one at `site` is an argument of, if there is one."""
    return [site, *calls_around(site)][-1]


def tree_of(site: Site) -> ast.Module:
    return parsed(file_text(site))


def file_text(site: Site) -> str:
    return "".join(linecache.getlines(site[0].co_filename))


@functools.lru_cache(maxsize=512)
def parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        # A notebook cell with magics, or a file that changed since it was imported.
        return ast.Module([], [])


@functools.lru_cache(maxsize=512)
def nodes_in(tree: ast.Module) -> Sequence[ast.AST]:
    """As `ast.walk` gives them. The search for a setting goes through every file of a project many times."""
    return list(ast.walk(tree))


@functools.lru_cache(maxsize=2048)
def nodes_of_kind(tree: ast.Module, kind: type | tuple[type, ...]) -> Sequence[Any]:
    return [node for node in nodes_in(tree) if isinstance(node, kind)]


@functools.lru_cache(maxsize=512)
def _nodes_by_end(text: str) -> dict[tuple[int | None, int | None], list[ast.expr | ast.stmt]]:
    nodes: dict[tuple[int | None, int | None], list[ast.expr | ast.stmt]] = {}
    for node in ast.walk(parsed(text)):
        if isinstance(node, ast.expr | ast.AugAssign | ast.Import | ast.ImportFrom):
            nodes.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
    return nodes


def callee(call: ast.AST | None) -> str:
    """The last part of the called name. A bare name counts as called, as in `raise SystemExit`."""
    function = call.func if isinstance(call, ast.Call) else call
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def argument(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    given = [keyword.value for keyword in call.keywords if keyword.arg == name]
    if position is not None and not any(isinstance(value, ast.Starred) for value in call.args):
        given += call.args[position : position + 1]
    return next(iter(given), None)


def mentions_of(expression: ast.expr, within: ast.AST) -> list[ast.expr]:
    kind, written = type(expression), ast.dump(expression)
    return [node for node in ast.walk(within) if isinstance(node, kind) and ast.dump(node) == written]


def block_of(tree: ast.AST, statement: ast.stmt) -> list[ast.stmt]:
    blocks = (value for node in ast.walk(tree) for _, value in ast.iter_fields(node) if isinstance(value, list))
    return next(block for block in blocks if statement in block)


def dataset_given_to(call: ast.AST | None) -> ast.expr | None:
    """The argument of a call that builds a DataLoader."""
    if isinstance(call, ast.Call) and callee(call).endswith("DataLoader"):
        return argument(call, "dataset", 0)
    return None


def is_literal(node: ast.expr) -> bool:
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def is_in_place(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr.endswith("_")


def variables_read_at(site: Site) -> list[ast.Name]:
    """One mention of each."""
    node = node_at(site)
    names = () if node is None else (name for name in ast.walk(node) if isinstance(name, ast.Name))
    return list({name.id: name for name in names}.values())


def variable_returned_at(site: Site | None, position: int) -> str | None:
    """For a statement that returns a tuple."""
    statements = [] if site is None else statements_around(site)
    if not statements or not isinstance(statements[-1], ast.Return):
        return None
    returned = statements[-1].value
    if not isinstance(returned, ast.Tuple) or position >= len(returned.elts):
        return None
    element = returned.elts[position]
    return element.id if isinstance(element, ast.Name) else None


def sole_store_under(key: str, near: Site | None) -> Site | None:
    """The one `table[key] = ...` in the site's file."""
    if near is None:
        return None
    items = (node for node in nodes_in(tree_of(near)) if isinstance(node, ast.Subscript))
    stores = [item for item in items if isinstance(item.ctx, ast.Store) and getattr(item.slice, "value", "") == key]
    return site_in_file(near, stores[0]) if len(stores) == 1 else None


def attributes_deciding(line: Site) -> set[str]:
    """The attributes that the statement at `line` reads, and those in the conditions around it."""
    statements = statements_around(line)
    parts = [*(outer.test for outer in statements if isinstance(outer, ast.If)), *statements[-1:]]
    nodes = [node for part in parts for node in ast.walk(part)]
    methods = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    return {node.attr for node in nodes if isinstance(node, ast.Attribute) and id(node) not in methods}
