"""Turn a site into the `Place` that a report shows."""

from __future__ import annotations

import ast
import linecache
import os
from typing import Any

from whynan.records import Place
from whynan.source.syntax import node_at, span_of, statements_around, text_of
from whynan.support.sites import PACKAGE_FOLDERS, Site


def find_start_folder() -> str:
    return (os.environ.get("WHYNAN_START_FOLDER") or os.getcwd()).rstrip(os.sep) + os.sep


# Read at once, since the script may change its folder.
START_FOLDER = find_start_folder()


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
    expression = text_of(site, node) if isinstance(node, ast.expr) else text[column:end_column]
    if isinstance(getattr(node, "ctx", None), ast.Store) and (assignment := _assignment_at(site)) is not None:
        # Python points at the target, which is neither the value nor enough to know the line by.
        expression, value = text_of(site, assignment), assignment.value
        if value.lineno == line:
            column = _characters(text, value.col_offset)
            end_column = _characters(text, value.end_col_offset or 0) if value.end_lineno == line else len(text)
    return {
        "file": short_path(filename),
        "line": line,
        "function": site[0].co_qualname,
        "source": text,
        "column": column,
        "end_column": end_column,
        "expression": expression,
    }


def _assignment_at(site: Site) -> ast.Assign | ast.AugAssign | None:
    """Of several statements on the line, the one whose target `site` is."""
    target = node_at(site)
    assignments = (each for each in statements_around(site) if isinstance(each, ast.Assign | ast.AugAssign))
    return next((each for each in assignments if any(node is target for node in ast.walk(each))), None)


def place_of(site: Site | None) -> Place:
    return Place(**place_fields(site))


def library_place(site: Site | None) -> Place | None:
    return None if site is None else place_of(site)


def short_path(filename: str) -> str:
    for folder in PACKAGE_FOLDERS:
        if folder in filename:
            return filename.rpartition(folder)[2]
    return filename.removeprefix(START_FOLDER)


def _characters(text: str, byte_column: int) -> int:
    return len(text.encode(errors="replace")[:byte_column].decode(errors="ignore"))
