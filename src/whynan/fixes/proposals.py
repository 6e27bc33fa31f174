"""Which fixes fit which cause."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from whynan.diagnose import changes, expressions, origins, samples
from whynan.diagnose.elements import HALF_TYPES, number_at
from whynan.diagnose.finding import Finding
from whynan.diagnose.names import Owned
from whynan.figures import dtype_name, number
from whynan.fixes.rewrites import Rewrite, StableForm, stable_form_at
from whynan.fixes.trials import Change
from whynan.records import Edit
from whynan.replay import comm_hooks
from whynan.replay.guard import Guard
from whynan.replay.trace import Op
from whynan.sites import Site
from whynan.watcher import optimizers
from whynan.watcher.snapshots import write_quietly

_POSITIVE = ("log", "log2", "log10", "sqrt", "rsqrt", "pow", "reciprocal")
_BOUNDED = ("acos", "asin", "atanh", "erfinv")
_MEANS = (
    "mean",
    "cross_entropy",
    "nll_loss",
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "binary_cross_entropy_with_logits",
)


@dataclass
class Proposal:
    summary: str
    # None for advice that one step cannot test.
    change: Change | None
    effect: str = "hides"
    remark: str = ""
    code: str = ""
    edit: Edit | None = None
    # Of the proposals that share a family, only the first that works is reported, or else the first.
    family: str = ""


def half_type(finding: Finding) -> torch.dtype | None:
    """The narrow dtype that has a part in the fault, if one has."""
    if finding.birth is None:
        return None
    values = [finding.birth.point.value, *finding.birth.point.op.inputs, *(hop.value for hop in finding.trail.hops[:4])]
    return next((value.dtype for value in values if value.dtype in HALF_TYPES), None)


def _is_input_too_large(finding: Finding) -> bool:
    """Whether the overflowing value came in with the batch, so that more range only postpones the question."""
    leaf, narrow = finding.trail.leaf, half_type(finding)
    if leaf is None or narrow is None or leaf[1] is None or leaf[2] != "large" or leaf[0].data is None:
        return False
    return leaf[0].memory.held is not None and abs(number_at(leaf[0], leaf[1])) > torch.finfo(narrow).max / 4


def effect_of_more_range(finding: Finding) -> tuple[str, str]:
    """What a wider dtype does for this fault, and a remark on it."""
    cause = finding.explanation.cause
    if cause == "kernel":
        return "hides", "it avoids the faulty kernel"
    if _is_input_too_large(finding):
        return "hides", "the input itself is that large, and needs scaling or cleaning"
    return "cures" if cause in ("overflow", "underflow") else "hides", ""


def propose(finding: Finding) -> Iterator[Proposal]:
    yield from _for_state(finding)
    yield from _for_settings(finding)
    yield from _for_expression(finding)
    yield from _for_term(finding)
    yield from for_samples(finding)
    yield from for_precision(finding)


def _rewritten(rewrite: Rewrite | StableForm, effect: str, remark: str, family: str = "") -> Proposal:
    edit = rewrite.edit()
    diff = "\n".join(
        [*(f"- {line}" for line in edit.old.splitlines()), *(f"+ {line}" for line in edit.new.splitlines())]
    )
    code = f"# {edit.file}:{edit.line}\n{diff}"
    return Proposal(edit.new, Change(rewrite=rewrite), effect, remark, code, edit, family)


def _for_expression(finding: Finding) -> Iterator[Proposal]:
    birth, chain, cause = finding.birth, finding.chain, finding.explanation.cause
    if birth is None or cause == "kernel":
        return
    site = finding.where.site
    downstream = [] if chain is None else [link.point.op.where.site for link in reversed(chain.links[-4:])]
    for form in filter(None, map(stable_form_at, dict.fromkeys([site, *downstream]))):
        yield _rewritten(form, "cures", "the same function, computed stably", "stable")
    call = expressions.call_at(site)
    if site is None or call is None:
        return
    dtype = birth.point.value.dtype if birth.point.value.dtype.is_floating_point else torch.float32
    for rewrite, effect, remark, family in _rewrites(finding, site, call, dtype):
        if rewrite.operand is None or rewrite.operand < len(call.operands):
            yield _rewritten(rewrite, effect, remark, family)


def _rewrites(
    finding: Finding, site: Site, call: expressions.Call, dtype: torch.dtype
) -> Iterator[tuple[Rewrite, str, str, str]]:
    name, cause = call.name, finding.explanation.cause
    # The second size is for when the first is lost in the dtype, or its derivative still overflows.
    sizes = ("1e-4", "1e-2") if dtype is torch.float16 else ("1e-6", "1e-3")
    guarded = 1 if name == "div" else 0
    is_zero = finding.explanation.sought == "zero"
    stays = "the operand is still 0 there" if is_zero else "the operand is still out of range there"
    if cause == "uninitialized" and "empty" in name:
        yield Rewrite(site, call, rename=name.replace("empty", "zeros")), "cures", "", ""
    elif cause == "inf-arithmetic":
        for position in range(len(call.operands)):
            remark = "a finite stand-in for the masked entries"
            yield (
                Rewrite(site, call, position, "{0}.clamp(-1e4, 1e4)"),
                "hides" if "softmax" in name else "cures",
                remark,
                "finite",
            )
    elif name == "div" or name in _POSITIVE:
        is_name = guarded < len(call.operands) and isinstance(call.operands[guarded], ast.Name)
        if finding.mask is not None and is_name:
            safe = "{0}.where({0} != 0, 1.0)" if is_zero else "{0}.where({0} > 0, 1.0)"
            yield Rewrite(site, call, guarded, safe), "cures", "masks the input, where the result was masked anyway", ""
        at_edge = cause in ("singular-gradient", "underflow")
        effect, remark = ("cures", "keeps the operand off the singular point") if at_edge else ("hides", stays)
        for size in sizes:
            yield Rewrite(site, call, guarded, f"({{0}} + {size})"), effect, remark, "epsilon"
        if name == "div" and is_zero and not at_edge and math.isinf(finding.number or 0):
            # For a count or a total. A tiny epsilon would turn x / 0 into a huge finite number.
            yield (
                Rewrite(site, call, 1, "{0}.masked_fill({0} == 0, 1)" if is_name else "{0}.clamp(min=1)"),
                effect,
                remark,
                "",
            )
        for size in sizes if name != "div" else ():
            yield Rewrite(site, call, guarded, f"{{0}}.clamp(min={size})"), effect, remark, "clamp"
    elif name in _BOUNDED:
        for size in sizes:
            yield (
                Rewrite(site, call, 0, f"{{0}}.clamp(-1 + {size}, 1 - {size})"),
                "cures",
                "keeps it inside the domain",
                "clamp",
            )
    elif name == "log1p":
        yield Rewrite(site, call, 0, f"{{0}}.clamp(min=-1 + {sizes[0]})"), "hides", stays, "clamp"
    elif name in ("exp", "expm1"):
        for limit in (math.floor(math.log(torch.finfo(dtype).max) * 0.9), 20, 5):
            yield (
                Rewrite(site, call, 0, f"{{0}}.clamp(max={limit})"),
                "hides",
                "the exponent is still that large",
                "clamp",
            )
    elif name in ("std", "var") and cause == "empty-reduction":
        yield Rewrite(site, call, None, f"({{0}} + {sizes[0]})"), "hides", "", ""
        yield Rewrite(site, call, keywords={"correction": 0}), "cures", "the biased estimate is 0 for one element", ""
    elif name == "ctc_loss":
        yield Rewrite(site, call, keywords={"zero_infinity": True}), "hides", "that sample adds nothing to the loss", ""
    elif name in _MEANS and cause == "empty-reduction":
        yield (
            Rewrite(site, call, None, "{0}.nan_to_num()"),
            "hides",
            "the loss is 0 when there is nothing to average",
            "",
        )
    if (
        cause == "overflow"
        and dtype is torch.float16
        and call.operands
        and not (finding.where.node or finding.where.library)
    ):
        yield Rewrite(site, call, 0, "{0}.float()"), "cures", "this expression in float32", ""


def _for_term(finding: Finding) -> Iterator[Proposal]:
    if finding.term is None:
        return
    op, side = finding.term
    call = expressions.call_at(op.where.site)
    if (
        call is not None
        and op.where.site is not None
        and isinstance(call.node, ast.BinOp)
        and (op.name == "add" or side == 1)
    ):
        proposal = _rewritten(
            Rewrite(op.where.site, call, 1 - side, only_operand=True), "hides", "the model trains without it"
        )
        proposal.summary = f"leave out the term `{ast.unparse(call.operands[side])}`"
        yield proposal


def for_samples(finding: Finding) -> Iterator[Proposal]:
    if finding.samples is None or finding.explanation.cause in ("kernel", "divergence"):
        return
    group, positions = finding.samples
    records = samples.as_records(finding.trace, group, positions)
    has_items = all(record.dataset_index is not None for record in records)
    listed = [record.dataset_index if has_items else record.position for record in records]
    noun = ("item" if has_items else "sample") + ("s" if len(listed) > 1 else "")
    summary = f"leave out {noun} {', '.join(map(str, listed[:6]))}{' and more' if listed[6:] else ''}"
    if len(positions) == group.size:
        if group.size == 1:
            yield Proposal(summary, None, remark="it is the whole batch")
        return
    if has_items and group.seed.from_loader:
        code = f"dataset = torch.utils.data.Subset(dataset, [i for i in range(len(dataset)) if i not in {set(listed)}])"
    else:
        code = f"keep = [i for i in range({group.size}) if i not in {set(positions)}]  # the rows to keep"
    yield Proposal(summary, Change(leave_out=finding.samples), "hides", "another sample like it will fail too", code)


def for_precision(finding: Finding) -> Iterator[Proposal]:
    if finding.birth is None or finding.explanation.cause in ("uninitialized", "bad-state", "bad-input"):
        return
    if finding.alarm.is_sharded:
        return
    if any(op.is_native for op in finding.trace.ops):
        return  # Native code would read the new dtype's bytes as the old one's.
    narrow = half_type(finding)
    effect, remark = effect_of_more_range(finding)
    if narrow is None:
        if finding.birth.point.value.dtype is torch.float32:
            code = "model.double()  # and the inputs: x.double()"
            yield Proposal(
                "float64", Change(precision=(torch.float32, torch.float64)), "hides", "it only moves the limit", code
            )
        return
    device = finding.birth.point.value.device.type
    is_autocast = finding.where.autocast_site is not None
    for wide in (torch.float32, torch.bfloat16) if narrow is torch.float16 else (torch.float32,):
        if is_autocast:
            setting = "enabled=False" if wide is torch.float32 else f"dtype={wide}"
            code = f'with torch.autocast("{device}", {setting}):  # in place of the {dtype_name(narrow)} autocast'
        else:
            code = f"model.to({wide})  # and {wide} wherever the script says {narrow}"
        yield Proposal(dtype_name(wide), Change(precision=(narrow, wide)), effect, remark, code)


def _for_settings(finding: Finding) -> Iterator[Proposal]:
    cause, alarm, module = finding.explanation.cause, finding.alarm, finding.where.module
    op: Op | None = None if finding.birth is None else finding.birth.point.op
    if isinstance(module, torch.nn.CTCLoss) and op is not None and op.name == "ctc_loss":
        change = Change(on_modules=lambda: setattr(module, "zero_infinity", True))
        code = "criterion = torch.nn.CTCLoss(zero_infinity=True)  # with its other arguments"
        yield Proposal("CTCLoss(zero_infinity=True)", change, "hides", "that sample adds nothing to the loss", code)
    if finding.where.node == comm_hooks.NODE:
        code = "# Remove the call of `register_comm_hook`, or use `bf16_compress_hook`."
        yield Proposal("no communication hook", Change(runs_comm_hook=False), "cures", "on this rank's gradients", code)
    if alarm.is_after_update and "eps" in alarm.optimizer.defaults and cause in ("underflow", "zero-division"):
        if half_type(finding) is torch.float16:
            yield _group_setting("eps", 1e-4, "hides", "the optimizer's state is still too coarse in this dtype")
        else:
            yield _group_setting("eps", 1e-8, "cures", "")
    if alarm.is_after_update and cause == "bad-state" and finding.state is None and finding.arrived is not None:
        change = Change(on_optimizer=lambda optimizer: optimizer.state.clear())
        yield Proposal(
            "start the optimizer afresh", change, "cures", "its averages are lost", "optimizer.state.clear()"
        )
    rates = [r.learning_rate for r in changes.history_of(finding) if r.learning_rate and math.isfinite(r.learning_rate)]
    if alarm.optimizer is not None and optimizers.has_non_finite_setting(alarm.optimizer) and rates:
        yield _group_setting("lr", rates[-1], "hides", "the schedule still gives no number here")
    if cause == "divergence":
        rate = f" than {number(rates[-1])}" if rates else ""
        yield Proposal(
            f"a lower learning rate{rate}, or gradient clipping", None, remark="it has to act on the steps before"
        )


def _group_setting(key: str, value: float, effect: str, remark: str) -> Proposal:
    def apply(optimizer: Any) -> None:
        for group in optimizer.param_groups:
            group[key] = value

    code = f'for group in optimizer.param_groups:\n    group["{key}"] = {value:.6g}'
    return Proposal(f"{key}={value:.3g} in the optimizer", Change(on_optimizer=apply), effect, remark, code)


def _for_state(finding: Finding) -> Iterator[Proposal]:
    owned, cause, arrived = finding.state or _zero_weight(finding), finding.explanation.cause, finding.arrived
    if owned is not None and cause in ("bad-state", "uninitialized"):
        fill = 1.0 if "var" in owned.attribute else 0.0
        yield _on_tensor(
            finding,
            owned,
            f"nan_to_num_({fill}, {fill}, {fill})",
            lambda t: t.nan_to_num(fill, fill, fill),
            "hides",
            "the lost values stay lost",
        )
    elif owned is not None and owned.is_parameter and finding.explanation.sought == "zero" and not owned.tensor.any():
        yield _on_tensor(
            finding,
            owned,
            "normal_(std=0.02)",
            lambda t: torch.randn_like(t) * 0.02,
            "cures",
            "it starts small and not at zero",
        )
    elif arrived is not None and arrived.memory.held is not None and cause != "bad-state":
        bad, part = arrived.memory.held[0], origins.batch_part(arrived)
        name = "x" if part is None else part.name
        change = Change(on_input=lambda tensor, held: tensor.nan_to_num(0, 0, 0) if held is bad else tensor)
        yield Proposal(
            f"{name}.nan_to_num(0, 0, 0)",
            change,
            "hides",
            "zeros stand in for the bad values",
            f"{name}.nan_to_num_(0, 0, 0)",
        )


def _zero_weight(finding: Finding) -> Owned | None:
    owners = (origins.owner_of_leaf(finding, hop.value) for hop in reversed(finding.trail.hops))
    return next((owned for owned in owners if owned and owned.is_parameter), None)


def _on_tensor(
    finding: Finding, owned: Owned, method: str, values: Callable[[Tensor], Tensor], effect: str, remark: str
) -> Proposal:
    def apply(guard: Guard) -> None:
        guard.save(owned.tensor)
        write_quietly(owned.tensor, values(owned.tensor.detach()))

    name = finding.names.of_owned(owned)
    code = f'model.get_{"parameter" if owned.is_parameter else "buffer"}("{name}").data.{method}'
    return Proposal(f"{name}.{method}", Change(before_modules=apply), effect, remark, code)
