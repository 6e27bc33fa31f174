"""Turn a site into the text and the syntax of the expression that ran there."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import os
from typing import Any

from whynan.records import Place
from whynan.support.sites import PACKAGE_FOLDERS, Site

Span = tuple[int, int, int, int]
_START_FOLDER = (os.environ.get("WHYNAN_START_FOLDER") or os.getcwd()).rstrip(os.sep) + os.sep


@functools.lru_cache(maxsize=4096)
def span_of(site: Site) -> Span:
    """First line, last line, and the byte columns on each. Columns are -1 when Python kept none."""
    code, offset = site
    # There is one position for each instruction, and an instruction is two bytes.
    line, last, start, end = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None), (None,) * 4)
    line = line or code.co_firstlineno
    return line, last or line, -1 if start is None else start, -1 if end is None else end


def line_key(site: Site) -> tuple[str, int]:
    return site[0].co_filename, span_of(site)[0]


def place_fields(site: Site | None) -> dict[str, Any]:
    """The fields of a `Place`, for any record that extends it."""
    if site is None:
        return {}
    filename = site[0].co_filename
    line, last, start, end = span_of(site)
    text = linecache.getline(filename, line).rstrip()
    column = _characters(text, start) if start >= 0 else len(text) - len(text.lstrip())
    end_column = _characters(text, end) if end >= 0 and last == line else len(text)
    node = node_at(site)
    return {
        "file": short_path(filename),
        "line": line,
        "function": site[0].co_qualname,
        "source": text,
        "column": column,
        "end_column": end_column,
        "expression": text_of(site, node) if isinstance(node, ast.expr) else text[column:end_column],
    }


def place_of(site: Site | None) -> Place:
    return Place(**place_fields(site))


def library_place(site: Site | None) -> Place | None:
    return None if site is None else place_of(site)


def node_at(site: Site) -> ast.AST | None:
    """The expression or statement that the instruction at `site` evaluates."""
    line, last, start, end = span_of(site)
    ending_here = _nodes_by_end(file_text(site)).get((last, end), [])
    exact = [node for node in ending_here if (node.lineno, node.col_offset) == (line, start)]
    # Python starts a method call that spans lines at the method's name, so only the end matches.
    calls = [node for node in ending_here if isinstance(node, ast.Call) and node.lineno < line]
    return (exact or calls or [None])[-1]


def text_of(site: Site, node: ast.AST) -> str:
    return ast.get_source_segment(file_text(site), node) or ast.unparse(node)


def import_lines(site: Site, name: str) -> list[int]:
    """The lines of the site's file on which an import binds `name`."""
    statements = (node for nodes in _nodes_by_end(file_text(site)).values() for node in nodes)
    imports = (node for node in statements if isinstance(node, ast.Import | ast.ImportFrom))
    return [node.lineno for node in imports if name in ((a.asname or a.name).split(".")[0] for a in node.names)]


def statements_around(site: Site) -> list[ast.stmt]:
    """The statements that span the site's line, outermost first."""
    line = span_of(site)[0]
    statements = (node for node in ast.walk(tree_of(site)) if isinstance(node, ast.stmt))
    return [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]


def sole_assignment(site: Site, name: ast.expr) -> ast.expr | None:
    """The expression whose value the variable holds, if the scope around `site` binds it once only."""
    functions = [node for node in statements_around(site) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    nodes = list(ast.walk(functions[-1] if functions else tree_of(site)))
    stores = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    bindings = [node for node in stores if isinstance(name, ast.Name) and node.id == name.id]
    values = (node.value for node in nodes if isinstance(node, ast.Assign) and node.targets == bindings)
    return next(values, None)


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


def outermost_call(site: Site) -> Site:
    """The call that the one at `site` is an argument of, if there is one."""
    inner, statements = node_at(site), statements_around(site)[-1:]
    calls = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Call))
    outer = next((call for call in calls if any(node is inner for node in ast.walk(call))), None)
    return (outer and site_of(site, outer)) or site


def tree_of(site: Site) -> ast.Module:
    return _tree(file_text(site))


def file_text(site: Site) -> str:
    return "".join(linecache.getlines(site[0].co_filename))


@functools.lru_cache(maxsize=32)
def _tree(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        # A notebook cell with magics, or a file that changed since it was imported.
        return ast.Module([], [])


@functools.lru_cache(maxsize=32)
def _nodes_by_end(text: str) -> dict[tuple[int | None, int | None], list[ast.expr | ast.stmt]]:
    nodes: dict[tuple[int | None, int | None], list[ast.expr | ast.stmt]] = {}
    for node in ast.walk(_tree(text)):
        if isinstance(node, ast.expr | ast.AugAssign | ast.Import | ast.ImportFrom):
            nodes.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
    return nodes


def _characters(text: str, byte_column: int) -> int:
    return len(text.encode(errors="replace")[:byte_column].decode(errors="ignore"))


def short_path(filename: str) -> str:
    for folder in PACKAGE_FOLDERS:
        if folder in filename:
            return filename.rpartition(folder)[2]
    return filename.removeprefix(_START_FOLDER)
