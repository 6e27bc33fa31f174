"""Where a value comes from NumPy, from Python or from untaped code, the trail goes on by reading the source."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from whynan.diagnose.facts import Sighting
from whynan.source import computations, expressions, syntax
from whynan.source.settings.project import Project
from whynan.source.user_file import UserFile, script_at
from whynan.support.sites import Site
from whynan.trace.graph import Op, Value

_LINES = 3
KINDS = ("assigns", "can write", "returns value")


def all_behind(site: Site | None) -> Iterator[Sighting]:
    """The lines that compute what the expression at `site` reads, nearest first, with the settings that chose them."""
    script = script_at(site)
    node = None if script is None else syntax.value_at(script.site)
    if script is not None and node is not None:
        yield from _computing(script, syntax.dataset_given_to(node) or node)


def _computing(script: UserFile, node: ast.expr) -> Iterator[Sighting]:
    for step in computations.behind(Project([script.site]), script, node):
        line = syntax.site_in_file(step.script.site, step.node)
        if line is not None:
            yield Sighting(step.kind, line, "origin", step.name)
            yield from (Sighting("chosen", line, "setting", setting=setting) for setting in step.chosen_by)


def behind(site: Site | None) -> Iterator[Sighting]:
    return nearest(all_behind(site))


def behind_operand(reader: Op, value: Value) -> Iterator[Sighting]:
    """The line that last computed an operand, where the user's own line calls the operator."""
    where = reader.where
    script = script_at(where.site) if where.node is None and where.library is None else None
    if script is None:
        return
    node = syntax.node_at(script.site)
    if isinstance(node, ast.Subscript) and reader.name == "index" and len(reader.inputs) == 2:
        pairs = zip((node.value, node.slice), reader.inputs, strict=True)
    else:
        pairs = zip(expressions.operands_at(script.site, reader.name), reader.args, strict=False)
    for operand, given in pairs:
        if isinstance(given, Value) and given.memory is value.memory:
            yield from nearest(_computing(script, operand), most=1)
            return


def behind_divisor(division: Op) -> Iterator[Sighting]:
    """The lines that compute a divisor which is a Python number."""
    script = script_at(division.where.site) if division.where.library is None else None
    for divisor in [] if script is None else expressions.operands_at(script.site, division.name)[1:2]:
        assert script is not None
        yield from nearest(_computing(script, divisor))


def nearest(sightings: Iterable[Sighting], most: int = _LINES) -> Iterator[Sighting]:
    """The first few. Further back, the source no longer tells which operand matters."""
    lines = 0
    for sighting in sightings:
        lines += sighting.kind != "chosen"
        if lines > most:
            return
        yield sighting
