"""For a birth inside a library, lead back to the user's lines that built the trainer, its loss and its config."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator

from whynan.backend.torch_compat import TORCH_FOLDER
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Sighting
from whynan.source import syntax
from whynan.source.scopes import sole_value
from whynan.trace.graph import Op

# A distribution is built from tensors, which the trail follows. It has no settings.
_DISTRIBUTIONS = os.path.join(TORCH_FOLDER, "distributions", "")


def involved(diagnosis: Diagnosis) -> Iterator[Sighting]:
    """The line that built the object whose method failed, and any argument that the failing code reads by name."""
    where = diagnosis.blame.where
    call = None if where.site is None or where.library_line is None else syntax.node_at(where.site)
    if (
        where.site is None
        or where.library_line is None
        or not isinstance(call, ast.Call)
        or not isinstance(call.func, ast.Attribute)
    ):
        return
    built = sole_value(where.site, call.func.value)
    if not isinstance(built, ast.Call):
        return
    ops: list[Op] = [hop.op for hop in diagnosis.upstream.trail.hops if hop.is_origin or hop.sought != "value"]
    lines = filter(None, (where.library_line, *(op.where.library_line for op in ops)))
    read = {name: line for line in reversed(list(lines)) for name in syntax.attributes_deciding(line)}
    arguments = (node for node in ast.walk(built) if isinstance(node, ast.Name))
    configs = filter(None, (sole_value(where.site, name) for name in arguments))
    for constructor in (built, *configs):
        site = syntax.site_of(where.site, constructor)
        keywords = (node for node in ast.walk(constructor) if isinstance(node, ast.keyword) and node.arg in read)
        if (keyword := next(keywords, None)) is not None:
            yield Sighting(
                "keyword", site, "setting", syntax.text_of(where.site, keyword), reader=read[keyword.arg or ""]
            )
        elif constructor is built and not where.library_line[0].co_filename.startswith(_DISTRIBUTIONS):
            yield Sighting("builds", site, "setting", ast.unparse(call.func.value))
