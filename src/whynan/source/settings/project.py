"""All the places at which a job's values are chosen."""

from __future__ import annotations

import ast
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from whynan.source import places, scopes, syntax
from whynan.source.settings import files, flags
from whynan.source.settings.following import leads_of
from whynan.source.settings.setting import InFile, Scalar, Setting
from whynan.source.syntax import callee, is_literal
from whynan.source.text_file import TextFile
from whynan.source.user_file import UserFile, scripts_at
from whynan.support.sites import IS_USER_FILE, Site

_MOST_MODULES, _LONGEST_PATH = 300, 200
# Calls that read a configuration from a string.
_PARSERS = ("loads", "safe_load", "create")
# How the names of calls end whose keywords become an object's fields.
_HOLDERS = ("dict", "Namespace", "Config", "Arguments", "Settings", "replace", "set_defaults")


class Project:
    """The user's modules that are loaded, the command line, and the configuration files that those name."""

    def __init__(self, sites: Iterable[Site | None]) -> None:
        """`sites` lie in files that need not be modules, such as a notebook's cells."""
        self._sites = list(sites)

    @functools.cached_property
    def scripts(self) -> list[UserFile]:
        namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        paths = (namespace.get("__file__") for namespace in namespaces)
        own = [path for path in paths if isinstance(path, str) and path.endswith(".py") and IS_USER_FILE[path]]
        # A module that is no part of the job's folders, such as a test runner's, chooses nothing for it.
        start = places.START_FOLDER
        running = [os.path.abspath(site[0].co_filename) for site in self._sites if site is not None]
        folders = tuple(start if path.startswith(start) else os.path.dirname(path) for path in running)
        whole_files = [(compile("", path, "exec"), 0) for path in own if path.startswith(folders)]
        return scripts_at([*self._sites, *whole_files[:_MOST_MODULES]])

    def is_read_from_elsewhere(self, script: UserFile, node: ast.expr) -> bool:
        """Whether writing a value in its place would override a choice of the user's."""
        return bool(leads_of(script, node, self.scripts).keys)

    def settings_behind(self, script: UserFile, node: ast.expr, fits: Callable[[Scalar], bool]) -> list[Setting]:
        """Those that the expression reads and whose value fits. A bare literal counts only if there is no other."""
        leads = leads_of(script, node, self.scripts)
        named = [setting for key in dict.fromkeys(leads.keys) for setting in self.settings_called(key, fits)]
        literals = [_literal(holder, literal, name) for holder, literal, name in leads.literals]
        # Beside a key that was not found, a literal is only a factor or a fallback.
        fitting = [each for each in literals if fits(each.value) and (each.key or not leads.keys)]
        return named or [*fitting]

    def settings_with(self, fits: Callable[[Scalar], bool]) -> list[Setting]:
        """By value alone, for one that a library passes on, as Hydra's `instantiate` does."""
        overridden = {setting.key for setting in self._given_flags}
        in_files = [setting for setting in self._in_files if setting.key not in overridden]
        return [setting for setting in (*self._given_flags, *in_files) if fits(setting.value)]

    def settings_called(self, key: str, fits: Callable[[Scalar], bool]) -> list[Setting]:
        """The command line overrides a file, and a file overrides the code's defaults."""
        on_command_line = [setting for setting in self._given_flags if setting.key == key]
        if on_command_line:
            return [setting for setting in on_command_line[-1:] if fits(setting.value)]
        in_files: list[Setting] = [setting for setting in self._in_files if setting.key == key]
        in_force = in_files or list(self._in_code(key))
        return [setting for setting in in_force if fits(setting.value)]

    @functools.cached_property
    def _declared_flags(self) -> list[flags.DeclaredFlag]:
        return [flag for script in self.scripts for flag in flags.declared_in(script)]

    @functools.cached_property
    def _given_flags(self) -> list[Setting]:
        return list(flags.given(sys.argv[1:], self._declared_flags))

    @functools.cached_property
    def _in_files(self) -> list[InFile]:
        return [setting for file in self._configurations for setting in files.scalars_in(file)]

    def file_names(self) -> list[str]:
        """Of its code and its configuration."""
        return [file.name for file in (*self.scripts, *self._configurations)]

    @functools.cached_property
    def _configurations(self) -> list[TextFile]:
        constants = (node for script in self.scripts for node in syntax.nodes_of_kind(script.tree, ast.Constant))
        words = [node.value for node in constants if isinstance(node.value, str)]
        words += (part for argument in sys.argv[1:] for part in argument.split("="))
        paths = [word for word in words if 0 < len(word) <= _LONGEST_PATH and word.isprintable()]
        folders = [Path(places.START_FOLDER), *(Path(script.site[0].co_filename).parent for script in self.scripts)]
        return files.named_by(paths, folders)

    def _in_code(self, key: str) -> Iterator[Setting]:
        """Of the first kind that has the key: what a call or a table gives, and then the defaults."""
        scripts = [script for script in self.scripts if key in script.text]
        for kind in (_given_in_code, _class_defaults):
            if found := [setting for script in scripts for setting in kind(script, key)]:
                yield from found
                return
        for flag in self._declared_flags:
            if flag.key == key and flag.stores is None and flag.default is not None:
                default = scopes.value_or_itself(flag.script.site, flag.default)
                is_unset = getattr(default, "value", "") is None
                if is_literal(default):
                    yield flags.not_given(flag) if is_unset else _literal(flag.script, default, key)
            elif flag.key == key:
                yield flags.not_given(flag)


def _literal(script: UserFile, node: ast.expr, key: str) -> InFile:
    column = script.column_of(node.lineno, node.col_offset)
    return InFile(key, script.text_of(node), script, node.lineno, column, is_python=True)


def _given_in_code(script: UserFile, key: str) -> Iterator[InFile]:
    classes = {node.name for node in syntax.nodes_of_kind(script.tree, ast.ClassDef)}
    for node in syntax.nodes_of_kind(script.tree, (ast.Dict, ast.Call)):
        values: list[ast.expr] = []
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            values = [value for name, value in pairs if getattr(name, "value", None) == key]
        elif isinstance(node, ast.Call) and callee(node) in _PARSERS and node.args:
            yield from (setting for setting in _scalars_in_string(script, node.args[0]) if setting.key == key)
        elif isinstance(node, ast.Call) and (callee(node) in classes or callee(node).endswith(_HOLDERS)):
            values = [keyword.value for keyword in node.keywords if keyword.arg == key]
        literals = (scopes.value_or_itself(script.site, value) for value in values)
        yield from (_literal(script, literal, key) for literal in literals if is_literal(literal))


def _scalars_in_string(script: UserFile, node: ast.expr) -> Iterator[InFile]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        text = script.text_of(node)
        inner = text.lstrip(text[0]) if text[0] in "'\"" else ""
        column = script.column_of(node.lineno, node.col_offset) + len(text) - len(inner)
        for offset, line in enumerate(inner.rstrip(text[0]).split("\n")):
            yield from files.scalars_on_line(script, node.lineno + offset, line, 0 if offset else column)


def _class_defaults(script: UserFile, key: str) -> Iterator[InFile]:
    """Of a dataclass, or of a module that serves as one."""
    holders = syntax.nodes_of_kind(script.tree, (ast.ClassDef, ast.Module))
    for statement in (statement for holder in holders for statement in holder.body):
        pairs = scopes.assigned_pairs(statement) if isinstance(statement, ast.Assign | ast.AnnAssign) else ()
        for target, value in pairs:
            if getattr(target, "id", getattr(target, "attr", None)) == key and is_literal(value):
                yield _literal(script, value, key)
