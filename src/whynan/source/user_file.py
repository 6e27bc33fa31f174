"""Make edits to one of the user's files, in its own names and layout, and make sure that the result is sound."""

from __future__ import annotations

import ast
import builtins
import re
import symtable
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from whynan.records import Edit
from whynan.source import syntax
from whynan.source.syntax import block_of
from whynan.source.text import Misfit, edited
from whynan.source.text_file import TextFile
from whynan.support.sites import IS_USER_FILE, Site

Node = ast.expr | ast.stmt | ast.keyword
# The modules that whynan's own snippets use.
_MODULES = ("functools", "numpy", "torch")
_LONG_LINE = 100
_DOTTED_NAME = re.compile(rf"\b(?:{'|'.join(_MODULES)})(?:\.\w+)+")


class UserFile(TextFile):
    """The Python file around a site."""

    def __init__(self, site: Site) -> None:
        super().__init__(site[0].co_filename, syntax.file_text(site))
        self.site, self.tree = site, syntax.tree_of(site)
        self.nodes = syntax.nodes_in(self.tree)

    def text_of(self, node: ast.AST) -> str:
        return syntax.text_of(self.site, node)

    def calls(self) -> list[ast.Call]:
        return list(syntax.nodes_of_kind(self.tree, ast.Call))

    def functions(self) -> list[ast.FunctionDef]:
        return list(syntax.nodes_of_kind(self.tree, ast.FunctionDef))

    def spelled(self, template: str) -> str:
        """With the names that the file gives to modules, such as `F` or `np`."""
        known = dict(_imports_in(self.tree.body))

        def shortened(match: re.Match[str]) -> str:
            prefixes = [name for name in known if f"{match[0]}.".startswith(f"{name}.")]
            longest = max(prefixes, key=len, default="")
            return known.get(longest, "") + match[0].removeprefix(longest)

        return _DOTTED_NAME.sub(shortened, template)

    def imported_as(self, name: str) -> str | None:
        """The dotted name that an import anywhere in the file binds to `name`."""
        for dotted, bound in _imports_in(self.nodes):
            if bound.partition(".")[0] == name:
                return name if "." in bound else dotted
        return None

    def has_own_lines(self, statement: ast.stmt) -> bool:
        """Whether a line above it runs just before it, and a line below just after."""
        starts_line = statement.col_offset == len(self.indent_of(statement))
        block = block_of(self.tree, statement)
        return starts_line and not any(
            other.lineno == statement.end_lineno for other in block if other is not statement
        )

    def replace(self, node: Node, new: str) -> Edit:
        return self.edit(node.lineno, self.column_of(node.lineno, node.col_offset), self.text_of(node), new)

    def replace_expression(self, node: ast.expr, new: str) -> Edit:
        """In brackets, if it would otherwise bind to what stands around it."""
        bare = self.replace(node, new)
        return bare if self.keeps_its_meaning(bare) else self.replace(node, f"({new})")

    def keeps_its_meaning(self, edit: Edit) -> bool:
        """Whether an edit's new expression means in its place what it means alone."""
        bracketed = self.edit(edit.line, edit.column, edit.old, f"({edit.new})")
        trees = [syntax.parsed(edited(self.text, [each])) for each in (edit, bracketed)]
        return bool(trees[0].body) and ast.dump(trees[0]) == ast.dump(trees[1])

    def rename(self, node: ast.Attribute, new: str) -> Edit:
        """Only the attribute's name, so that other edits can go inside the node."""
        line = node.end_lineno or 0
        return self.edit(line, self.column_of(line, node.end_col_offset or 0) - len(node.attr), node.attr, new)

    def with_parts(self, node: Node, parts: Iterable[tuple[Node, str]]) -> str:
        """The node's text, with some of the nodes inside it replaced."""
        whole = edited(self.text, [self.replace(part, new) for part, new in parts])
        start = sum(map(len, self._lines[: node.lineno - 1])) + self.column_of(node.lineno, node.col_offset)
        return whole[start : start + len(self.text_of(node)) + len(whole) - len(self.text)]

    def with_keywords(self, call: ast.Call, values: Mapping[str, str], parts: Iterable[tuple[Node, str]] = ()) -> str:
        """The call's text with these keywords set. New ones come last."""
        given = {keyword.arg: keyword for keyword in call.keywords}
        changed = [(given[name].value, value) for name, value in values.items() if name in given]
        text = self.with_parts(call, [*changed, *parts])
        added = [f"{name}={value}" for name, value in values.items() if name not in given]
        arguments: list[Node] = [*call.args, *call.keywords]
        if not added or not arguments:
            return f"{text[:-1]}{', '.join(added)})"
        last = max(arguments, key=lambda node: (node.lineno, node.col_offset))
        indent = self._lines[last.lineno - 1][: self.column_of(last.lineno, last.col_offset)]
        gap = f",\n{indent}" if indent.isspace() else ", "
        # What follows the last argument: its own brackets, then perhaps a comma and a comment, then the call's bracket.
        marked = self.with_parts(call, [(last, "\0")]).partition("\0")[2]
        end = len(text) - len(marked) + len(marked[:-1]) - len(marked[:-1].lstrip(")"))
        return text[:end] + "".join(gap + part for part in added) + text[end:]

    def call_text(self, function: str, arguments: Sequence[str], replaced: ast.expr) -> str:
        """On one line if that stays short, and otherwise with a line for each argument."""
        text, indent = f"{function}({', '.join(arguments)})", self.indent_of(replaced)
        if replaced.col_offset + len(text) <= _LONG_LINE:
            return text
        return (
            f"{function}(\n" + "".join(f"{indent}{self._indent_unit()}{each},\n" for each in arguments) + f"{indent})"
        )

    def _indent_unit(self) -> str:
        blocks = (node for node in self.tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.For))
        return next((self.indent_of(node.body[0]) for node in blocks), "") or "    "

    def indent_of(self, statement: Node) -> str:
        return re.split(r"\S", self._lines[statement.lineno - 1])[0]

    def after(self, statement: ast.stmt, code: str) -> Edit:
        return self.edit(
            (statement.end_lineno or 0) + 1, 0, "", textwrap.indent(code + "\n", self.indent_of(statement))
        )

    def before(self, statement: ast.stmt, code: str) -> Edit:
        return self.edit(statement.lineno, 0, "", textwrap.indent(code + "\n", self.indent_of(statement)))

    def remove(self, statement: ast.stmt) -> Edit:
        old = "".join(self._lines[statement.lineno - 1 : statement.end_lineno])
        has_own_lines = old.strip() == self.text_of(statement)
        if has_own_lines and len(block_of(self.tree, statement)) > 1:
            return self.edit(statement.lineno, 0, old, "")
        return self.replace(statement, "pass")

    def define(self, code: str) -> list[Edit]:
        """Add a function of whynan's below the imports, unless an earlier patch has."""
        if code.partition("(")[0] + "(" in self.text:
            return []
        unit = self._indent_unit()
        indented = re.sub(r"(?m)^(?:    )+", lambda match: unit * (len(match[0]) // 4), self.spelled(code))
        line = self._line_below_imports()
        blank = len(re.findall(r"\A\n{0,2}", "".join(self._lines[line - 1 : line + 1]))[0])
        return [self.edit(line, 0, "", f"\n\n{indented}" + "\n" * (2 - blank))]

    def below_imports(self, statement: str) -> Edit:
        return self.edit(self._line_below_imports(), 0, "", f"\n{self.spelled(statement)}\n")

    def completed(self, edits: Sequence[Edit]) -> list[Edit] | None:
        """With any imports that they need. None if the result does not parse, or uses a name that is not there."""
        try:
            missing = _unbound_names(edited(self.text, edits)) - _unbound_names(self.text)
        except (Misfit, SyntaxError):
            return None
        imports = [self.edit(self._line_below_imports(), 0, "", f"import {name}\n") for name in sorted(missing)]
        return [*imports, *edits] if missing.issubset(_MODULES) else None

    def _line_below_imports(self) -> int:
        """Below the last import that comes before the site and before any definition."""
        line, last = syntax.span_of(self.site)[0], self.tree.body[0].end_lineno if ast.get_docstring(self.tree) else 0
        for node in self.tree.body:
            if (node.end_lineno or 0) >= line or isinstance(node, ast.FunctionDef | ast.ClassDef):
                break
            last = node.end_lineno if isinstance(node, ast.Import | ast.ImportFrom) else last
        # With neither, below the comments at the top, which may name the interpreter or the encoding.
        return (last or next(n for n, text in enumerate(self._lines) if not text.startswith("#"))) + 1

    def column_of(self, line: int, offset: int) -> int:
        return len(self._lines[line - 1].encode()[:offset].decode())


def script_at(site: Site | None) -> UserFile | None:
    """None for a library's file, or one whose source cannot be read."""
    is_editable = site is not None and IS_USER_FILE[site[0].co_filename] and syntax.tree_of(site).body
    return UserFile(site) if site is not None and is_editable else None


def scripts_at(sites: Iterable[Site | None]) -> list[UserFile]:
    """One for each file."""
    firsts = {site[0].co_filename: site for site in reversed(list(filter(None, sites)))}
    return list(filter(None, map(script_at, firsts.values())))


def call_at(site: Site | None) -> tuple[UserFile, ast.Call] | None:
    script = script_at(site)
    node = None if script is None else syntax.node_at(script.site)
    return (script, node) if script is not None and isinstance(node, ast.Call) else None


def _imports_in(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, str]]:
    """What each imports, and what the file calls that."""
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield package + alias.name, alias.asname or alias.name


def _unbound_names(text: str) -> set[str]:
    top = symtable.symtable(text, "<patched>", "exec")
    bound = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    tables, used = [top], set[str]()
    for table in tables:
        tables += table.get_children()
        used |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return used - bound - vars(builtins).keys()
