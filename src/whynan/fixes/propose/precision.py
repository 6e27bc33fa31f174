"""Fixes that run the whole step in a wider dtype, at the setting or the lines that chose the narrow one."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from whynan.backend.optimizers import parameters_of
from whynan.capture.frameworks import Framework
from whynan.capture.provenance import ModuleNotes
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Reason
from whynan.fixes.change import Change
from whynan.fixes.phrases import Phrase, phrase
from whynan.fixes.proposals import Placed, Proposal, Situation, changing
from whynan.records import Edit, FixEffect
from whynan.replay import comm_hooks
from whynan.source import expressions, syntax
from whynan.source.scopes import sole_value, value_or_itself
from whynan.source.settings.setting import Scalar, Setting
from whynan.source.syntax import argument, callee, is_literal
from whynan.source.user_file import UserFile, script_at, scripts_at
from whynan.support.numbers import dtype_name
from whynan.support.sites import Site
from whynan.trace.elements import number_at

# The method that casts to each dtype.
_CASTS = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float"}


_KEYWORDS = ("dtype", "torch_dtype", "enabled", "precision", "mixed_precision", "fp16", "bf16")
# What each way to name a dtype in a setting becomes.
_WIDER_WORDS: dict[tuple[torch.dtype, torch.dtype], dict[str, str]] = {
    (torch.float16, torch.bfloat16): {
        "float16": "bfloat16", "half": "bfloat16", "fp16": "bf16", "16-mixed": "bf16-mixed", "16-true": "bf16-true",
    },
    (torch.float16, torch.float32): {
        "float16": "float32", "half": "float32", "fp16": "fp32", "16-mixed": "32-true", "16-true": "32-true",
        "16": "32",
    },
    (torch.bfloat16, torch.float32): {
        "bfloat16": "float32", "bf16": "fp32", "bf16-mixed": "32-true", "bf16-true": "32-true",
    },
}  # fmt: skip


def for_cast(situation: Situation) -> Iterator[Proposal]:
    blame = situation.diagnosis.blame
    if isinstance(blame.reason, Reason) and blame.reason.kind == "cast overflow":
        edits = _casts_changed(scripts_at([blame.where.site]), torch.float16, torch.bfloat16)
        yield Proposal(phrase("cast to bfloat16"), phrase("earlier cast"), edits, is_at_origin=True)


def wider_dtypes(situation: Situation) -> Iterator[Proposal]:
    diagnosis = situation.diagnosis
    blame, narrow = diagnosis.blame, diagnosis.half_type
    if blame.birth is None or blame.where.node == comm_hooks.NODE:
        return  # A communication hook's dtype is its own.
    if any(op.is_native for op in diagnosis.trace.ops):
        return  # Native code would read the new dtype's bytes as the old one's.
    can_be_tried = not diagnosis.capture.alarm.is_sharded
    if narrow is None:
        # An experiment, and no patch: it tells a lack of range from a true singularity.
        if can_be_tried and blame.arrived is None and blame.birth.point.value.dtype is torch.float32:
            experiment = Change(precision=(torch.float32, torch.float64))
            yield Proposal(
                phrase("dtype", dtype="float64"), phrase("moves limit"), experiment=experiment, effect="hides"
            )
        return
    effect, remark = effect_of_more_range(diagnosis)
    # Updates in half precision have wrecked the weights over many steps, which no experiment on this one can undo.
    weights = [] if diagnosis.optimizer is None else parameters_of(diagnosis.optimizer)
    has_grown = diagnosis.onset is not None or (
        diagnosis.capture.alarm.is_after_update and diagnosis.cause == "overflow"
    )
    if is_in_updates := has_grown and any(weight.dtype is narrow for weight in weights):
        effect, remark = "cures", phrase("earlier steps")
    for wide in (torch.bfloat16, torch.float32) if narrow is torch.float16 else (torch.float32,):
        change = Change(precision=(narrow, wide)) if can_be_tried and not is_in_updates else None
        for proposal in list(_where_it_is_set(situation, narrow, wide)) or [_in_code(situation, narrow, wide)]:
            if proposal.is_switch:
                # What the switch does is not known, so the remark says what the experiment did.
                proposal = replace(proposal, remark=phrase("in dtype", dtype=dtype_name(wide)))
            yield replace(proposal, experiment=change, effect=effect, remark=remark or proposal.remark)


def _autocast_site(diagnosis: Diagnosis) -> Site | None:
    """Around the birth; or else around what came before it, as for a loss on a model's half-precision output."""
    earlier = (hop.op.where.autocast_site for hop in diagnosis.upstream.trail.hops)
    anywhere = (op.where.autocast_site for op in diagnosis.trace.ops)
    return diagnosis.autocast_site or next(filter(None, itertools.chain(earlier, anywhere)), None)


def _notes_of_model(diagnosis: Diagnosis) -> Sequence[ModuleNotes]:
    """Of the modules around the birth; or, for one in an update, of all that were cast."""
    capture, module = diagnosis.capture, diagnosis.blame.where.module
    if module is None and diagnosis.capture.alarm.is_after_update:
        return [notes for _, notes in capture.provenance.modules.items() if notes.cast is not None]
    return capture.notes_around(module)


def _framework(diagnosis: Diagnosis) -> Framework | None:
    site = _autocast_site(diagnosis)
    return None if site is None else diagnosis.capture.provenance.autocast_frameworks.get(site)


def _where_it_is_set(situation: Situation, narrow: torch.dtype, wide: torch.dtype) -> Iterator[Proposal]:
    """For a dtype that a flag, a file or a constant chooses: by its name, or by a switch."""
    words, framework = _WIDER_WORDS[narrow, wide], _framework(situation.diagnosis)
    if framework is not None and framework.name == "Accelerate" and wide is torch.float32:
        words = {"fp16": "no", "bf16": "no"}

    def fits(value: Scalar) -> bool:
        return str(value) in words or (isinstance(value, bool) and wide is torch.float32)

    found: dict[Setting, None] = {}
    for script, node in _deciding_dtype(situation.diagnosis):
        if not is_literal(node):
            found |= dict.fromkeys(situation.project.settings_behind(script, node, fits))
    for setting in (setting for setting in found if setting.key):
        value = setting.value
        yield changing([(setting, not value if isinstance(value, bool) else words[str(value)])])


def _deciding_dtype(diagnosis: Diagnosis) -> Iterator[tuple[UserFile, ast.expr]]:
    """The arguments of the calls that chose it, and the conditions under which those ran."""
    framework, notes = _framework(diagnosis), _notes_of_model(diagnosis)
    for script, call in _framework_calls(diagnosis, framework) if framework is not None else ():
        yield from ((script, given) for given in _dtype_arguments(call))
    casts = [_autocast_site(diagnosis) if framework is None else None, *(note.cast for note in notes)]
    for script in filter(None, map(script_at, dict.fromkeys([*casts, *(note.built for note in notes)]))):
        around, is_cast = syntax.statements_around(script.site), script.site in casts
        for node in (inner for top in _expressions_at(script, around) for inner in ast.walk(top)):
            if isinstance(node, ast.Call):
                yield from ((script, given) for given in _dtype_arguments(node))
            elif isinstance(node, ast.IfExp) and is_cast:
                yield script, node.test
        if is_cast and len(around) > 1 and isinstance(around[-2], ast.If):
            yield script, around[-2].test


def _expressions_at(script: UserFile, around: list[ast.stmt]) -> list[ast.AST]:
    """A `with` statement enters its context at no expression of its own."""
    if around and isinstance(around[-1], ast.With):
        return [value_or_itself(script.site, item.context_expr) for item in around[-1].items]
    return list(filter(None, [syntax.node_at(script.site)]))


def _dtype_arguments(call: ast.Call) -> list[ast.expr]:
    positional = call.args if callee(call) in ("to", "type", "autocast") else []
    return [*positional, *(keyword.value for keyword in call.keywords if keyword.arg in _KEYWORDS)]


def _in_code(situation: Situation, narrow: torch.dtype, wide: torch.dtype) -> Proposal:
    """Without edits, if they would override a setting that was not found."""
    diagnosis, framework = situation.diagnosis, _framework(situation.diagnosis)
    if framework is None:
        in_script = _in_script(situation, narrow, wide)
        # Against a faulty kernel the wider dtype is not the point, so the fix is named for what it does.
        is_way_round = diagnosis.cause == "kernel" and _only_turns_autocast_off(in_script)
        summary = phrase("autocast off") if is_way_round else phrase("dtype", dtype=dtype_name(wide))
        return Proposal(summary, edits=in_script)
    values, edits = framework.keywords[dtype_name(wide)], []
    for script, call in _framework_calls(diagnosis, framework):
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        may_be_in_options = None in given and not values.keys() <= given.keys()
        if not may_be_in_options and all(is_literal(given[name]) for name in values if name in given):
            new = script.with_keywords(call, values, _without_precision_plugin(script, call))
            edits.append((script, script.replace(call, new)))
    # A framework's setting is short enough to be the fix's name, and is what its users know.
    summary = phrase("dtype setting", dtype=dtype_name(wide), setting=framework.setting(dtype_name(wide)))
    return Proposal(summary, edits=edits)


def _only_turns_autocast_off(edits: Placed) -> bool:
    return bool(edits) and all(edit.new.count("False") > edit.old.count("False") for _, edit in edits)


def _framework_calls(diagnosis: Diagnosis, framework: Framework) -> Iterator[tuple[UserFile, ast.Call]]:
    for script in scripts_at([_autocast_site(diagnosis), diagnosis.capture.provenance.scaler_site]):
        for call in script.calls():
            built = expressions.global_value(call.func, script.site)
            names = [base.__name__ for base in built.__mro__] if isinstance(built, type) else [callee(call)]
            if framework.constructor in names:
                yield script, call


def _without_precision_plugin(script: UserFile, call: ast.Call) -> list[tuple[ast.expr, str]]:
    """Lightning refuses a `precision` beside such a plugin."""
    if (plugins := argument(call, "plugins")) is None:
        return []
    given = plugins.elts if isinstance(plugins, ast.List | ast.Tuple) else [plugins]
    built = ((plugin, value_or_itself(script.site, plugin)) for plugin in given)
    kept = [plugin for plugin, value in built if not (isinstance(value, ast.Call) and "Precision" in callee(value))]
    return [] if kept == given else [(plugins, f"[{', '.join(map(script.text_of, kept))}]")]


def _in_script(situation: Situation, narrow: torch.dtype, wide: torch.dtype) -> Placed:
    """The trial changes every use of the dtype, so the edits do too, in each file that the step runs through."""
    diagnosis = situation.diagnosis
    notes = _notes_of_model(diagnosis)
    casts = [note.cast for note in notes if note.cast is not None]
    sites = [_autocast_site(diagnosis), *casts, *(site for op in diagnosis.trace.ops for site in op.where.stack)]
    scripts = scripts_at([*sites, *(note.built for note in notes)])
    if not all(_names_dtype(site, narrow) for site in casts):
        return []  # It comes from an option or a file, which no edit here would reach.
    autocasts = [(script, edit) for script in scripts for edit in _autocasts_changed(situation, script, narrow, wide)]
    if _autocast_site(diagnosis) is not None and not autocasts:
        return []
    return [*autocasts, *_casts_changed(scripts, narrow, wide)]


def _names_dtype(site: Site, narrow: torch.dtype) -> bool:
    script, call = script_at(site), syntax.node_at(site)
    if script is None or call is None:
        return False
    nodes = (value_or_itself(script.site, node) for node in ast.walk(call) if isinstance(node, ast.expr))
    return any(_is_dtype(node, narrow) for node in nodes)


def _autocasts_changed(
    situation: Situation, script: UserFile, narrow: torch.dtype, wide: torch.dtype
) -> Iterator[Edit]:
    for call in (call for call in script.calls() if callee(call) == "autocast"):
        # The older `torch.cuda.amp.autocast` takes no device, and `enabled` first.
        takes_device = bool(call.args) and ".amp.autocast" not in script.text_of(call.func).replace("torch.amp", "")
        dtype, enabled = argument(call, "dtype", 1), argument(call, "enabled", 2 if takes_device else 0)
        is_other = dtype is not None and any(_is_dtype(dtype, other) for other in _CASTS if other is not narrow)
        if is_other or getattr(enabled, "value", None) is False:
            continue
        name, old, new = ("enabled", enabled, "False") if wide is torch.float32 else ("dtype", dtype, str(wide))
        if any(situation.project.is_read_from_elsewhere(script, given) for given in (dtype, old) if given is not None):
            continue
        new = script.spelled(new)
        if old is not None and isinstance(old, ast.Name) and (value := sole_value(script.site, old)) is not None:
            yield script.replace(value, new)
            continue
        text = script.with_keywords(call, {name: new}) if old is None else script.with_parts(call, [(old, new)])
        yield script.replace(call, text)


def _casts_changed(scripts: list[UserFile], narrow: torch.dtype, wide: torch.dtype) -> Placed:
    """Not where a dtype is compared or looked up in a table: that is the handling of an option, and no choice."""
    edits = []
    for script in scripts:
        nodes = list(script.nodes)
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
