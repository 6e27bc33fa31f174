"""Fixes that run the whole step in a wider dtype, at the lines that chose the narrow one."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from whynan.capture.frameworks import Framework
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Reason
from whynan.fixes.change import Change
from whynan.fixes.phrases import Phrase, phrase
from whynan.fixes.proposals import Placed, Proposal
from whynan.records import Edit, FixEffect
from whynan.replay import comm_hooks
from whynan.source import syntax
from whynan.source.scopes import value_or_itself
from whynan.source.syntax import argument, callee
from whynan.source.user_file import UserFile, script_at, scripts_at
from whynan.support.numbers import dtype_name
from whynan.support.sites import Site
from whynan.trace.elements import number_at

# The method that casts to each dtype.
_CASTS = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float"}


def for_cast(diagnosis: Diagnosis) -> Iterator[Proposal]:
    blame = diagnosis.blame
    if isinstance(blame.reason, Reason) and blame.reason.kind == "cast overflow":
        edits = _casts_changed(scripts_at([blame.where.site]), torch.float16, torch.bfloat16)
        remark = phrase("earlier cast")
        yield Proposal(phrase("cast to bfloat16"), None, remark=remark, edits=edits, is_at_origin=True)


def wider_dtypes(diagnosis: Diagnosis) -> Iterator[Proposal]:
    blame, narrow = diagnosis.blame, diagnosis.half_type
    if blame.birth is None:
        return
    if blame.where.node == comm_hooks.NODE:
        return  # The dtype is the hook's own.
    if any(op.is_native for op in diagnosis.trace.ops):
        return  # Native code would read the new dtype's bytes as the old one's.
    can_be_tried = not diagnosis.capture.alarm.is_sharded
    if narrow is None:
        # An experiment, and no patch: it tells a lack of range from a true singularity.
        if can_be_tried and blame.arrived is None and blame.birth.point.value.dtype is torch.float32:
            yield Proposal(
                phrase("dtype", dtype="float64"),
                Change(precision=(torch.float32, torch.float64)),
                "hides",
                phrase("moves limit"),
            )
        return
    effect, remark = effect_of_more_range(diagnosis)
    for wide in (torch.bfloat16, torch.float32) if narrow is torch.float16 else (torch.float32,):
        # A framework's setting is short enough to be the fix's name, and is what its users know.
        framework = diagnosis.autocast_framework
        summary = phrase("dtype", dtype=dtype_name(wide))
        if framework is not None:
            summary = phrase("dtype setting", dtype=dtype_name(wide), setting=framework.setting(dtype_name(wide)))
        edits = _in_script(diagnosis, narrow, wide) if framework is None else _in_framework(diagnosis, framework, wide)
        change = Change(precision=(narrow, wide)) if can_be_tried else None
        yield Proposal(summary, change, effect, remark, edits, is_patch=diagnosis.cause != "divergence")


def _in_framework(diagnosis: Diagnosis, framework: Framework, wide: torch.dtype) -> Placed:
    values, edits = framework.keywords[dtype_name(wide)], []
    for script in scripts_at([diagnosis.autocast_site, diagnosis.capture.provenance.scaler_site]):
        for call in script.calls():
            given = {keyword.arg for keyword in call.keywords}
            # With `**options` the keyword may be given already.
            if given & values.keys() or (callee(call).endswith(framework.constructor) and None not in given):
                new = script.with_keywords(call, values, _without_precision_plugin(script, call))
                edits.append((script, script.replace(call, new)))
    return edits


def _without_precision_plugin(script: UserFile, call: ast.Call) -> list[tuple[ast.expr, str]]:
    """Lightning refuses a `precision` beside such a plugin."""
    if (plugins := argument(call, "plugins")) is None:
        return []
    given = plugins.elts if isinstance(plugins, ast.List | ast.Tuple) else [plugins]
    built = ((plugin, value_or_itself(script.site, plugin)) for plugin in given)
    kept = [plugin for plugin, value in built if not (isinstance(value, ast.Call) and "Precision" in callee(value))]
    return [] if kept == given else [(plugins, f"[{', '.join(map(script.text_of, kept))}]")]


def _in_script(diagnosis: Diagnosis, narrow: torch.dtype, wide: torch.dtype) -> Placed:
    """The trial changes every use of the dtype, so the edits do too, in each file that the step runs through."""
    notes = diagnosis.capture.notes_around(diagnosis.blame.where.module)
    casts = [note.cast for note in notes if note.cast is not None]
    sites = [diagnosis.autocast_site, *casts, *(site for op in diagnosis.trace.ops for site in op.where.stack)]
    scripts = scripts_at([*sites, *(note.built for note in notes)])
    if not all(_names_dtype(site, narrow) for site in casts):
        return []  # It comes from an option or a file, which no edit here would reach.
    autocasts = [(script, edit) for script in scripts for edit in _autocasts_changed(script, narrow, wide)]
    if diagnosis.autocast_site is not None and not autocasts:
        return []
    return [*autocasts, *_casts_changed(scripts, narrow, wide)]


def _names_dtype(site: Site, narrow: torch.dtype) -> bool:
    script, call = script_at(site), syntax.node_at(site)
    if script is None or call is None:
        return False
    nodes = (value_or_itself(script.site, node) for node in ast.walk(call) if isinstance(node, ast.expr))
    return any(_is_dtype(node, narrow) for node in nodes)


def _autocasts_changed(script: UserFile, narrow: torch.dtype, wide: torch.dtype) -> Iterator[Edit]:
    for call in (call for call in script.calls() if callee(call) == "autocast"):
        # The older `torch.cuda.amp.autocast` takes no device, and `enabled` first.
        takes_device = bool(call.args) and ".amp.autocast" not in script.text_of(call.func).replace("torch.amp", "")
        dtype, enabled = argument(call, "dtype", 1), argument(call, "enabled", 2 if takes_device else 0)
        is_other = dtype is not None and any(_is_dtype(dtype, other) for other in _CASTS if other is not narrow)
        if is_other or getattr(enabled, "value", None) is False:
            continue
        name, old, new = ("enabled", enabled, "False") if wide is torch.float32 else ("dtype", dtype, str(wide))
        new = script.spelled(new)
        text = script.with_keywords(call, {name: new}) if old is None else script.with_parts(call, [(old, new)])
        yield script.replace(call, text)


def _casts_changed(scripts: list[UserFile], narrow: torch.dtype, wide: torch.dtype) -> Placed:
    """Not where a dtype is compared or looked up in a table: that is the handling of an option, and no choice."""
    edits = []
    for script in scripts:
        nodes = list(ast.walk(script.tree))
        others = [n for n in nodes if isinstance(n, ast.Compare | ast.Dict)]
        left_alone = {
            part for n in (*others, *(c for c in script.calls() if callee(c) == "autocast")) for part in ast.walk(n)
        }
        methods = {call.func for call in script.calls()}
        for node in nodes:
            if node in left_alone:
                continue
            if isinstance(node, ast.Attribute) and _is_dtype(node, narrow):
                if node in methods or script.text_of(node.value) == script.spelled("torch.half").removesuffix(".half"):
                    edits.append((script, script.rename(node, _CASTS[wide] if node in methods else dtype_name(wide))))
            elif isinstance(node, ast.keyword) and ast.unparse(node).endswith(f"dtype={dtype_name(narrow)!r}"):
                edits.append((script, script.replace(node.value, f'"{dtype_name(wide)}"')))
    return edits


def _is_dtype(node: ast.AST, dtype: torch.dtype) -> bool:
    return isinstance(node, ast.Attribute) and node.attr in (dtype_name(dtype), _CASTS[dtype])


def effect_of_more_range(diagnosis: Diagnosis) -> tuple[FixEffect, Phrase | None]:
    """What a wider dtype does for this fault, and a remark on it."""
    cause = diagnosis.cause
    if cause == "kernel":
        return "hides", phrase("avoids kernel")
    if is_input_too_large(diagnosis):
        return "hides", phrase("large input")
    return "cures" if cause in ("overflow", "underflow") else "hides", None


def is_input_too_large(diagnosis: Diagnosis) -> bool:
    """Whether the overflowing value came in with the batch, so that more range only postpones the question."""
    leaf, narrow = diagnosis.upstream.trail.leaf, diagnosis.half_type
    if leaf is None or narrow is None or leaf.element is None or leaf.sought != "large" or leaf.value.data is None:
        return False
    return leaf.value.memory.held is not None and abs(number_at(leaf.value, leaf.element)) > torch.finfo(narrow).max / 4
