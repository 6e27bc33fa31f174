"""Advice for a fault that no edit at the birth should mend, since the mistake lies before it."""

from __future__ import annotations

import math
from collections.abc import Iterator

from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Reason
from whynan.diagnose.upstream.leaf_tensors import parameter_of
from whynan.fixes.phrases import Phrase, phrase
from whynan.fixes.proposals import Proposal, Situation
from whynan.source.places import place_of
from whynan.source.settings.setting import InFile, Setting
from whynan.source.syntax import callee, node_at
from whynan.trace.reach import born_mask

_SELECTIONS = ("index", "gather", "index_select")
_LOSSES = ("_loss", "cross_entropy", "with_logits")
_IN_LOGS = {"softmax": "log_softmax", "sigmoid": "logsigmoid"}


def no_guard(diagnosis: Diagnosis, figures: Phrase | None) -> Proposal:
    sightings = [each for each in diagnosis.upstream.sightings if each.site not in (None, diagnosis.blame.where.site)]
    origins = [sighting for sighting in sightings if sighting.role == "origin"] or sightings
    summary = phrase("mistake upstream")
    if origins:
        place = place_of(origins[-1].site)
        summary = phrase("mistake upstream from", file=place.file, line=place.line)
    return Proposal(summary, figures, is_at_origin=True)


def masks_whole_batch(diagnosis: Diagnosis) -> bool:
    """One sample may be all padding. If every sample is, before any step has gone well, the mask itself is wrong."""
    if diagnosis.capture.alarm.step:
        return False
    birth, batch = diagnosis.blame.birth, diagnosis.details.batch
    if diagnosis.blame.mask is None or birth is None or birth.point.value.data is None or batch is None:
        return False
    sizes = [batch.size] if batch.size is not None else [field.shape[0] for field in batch.fields[:1] if field.shape]
    return "softmax" in birth.point.op.name and max(sizes, default=0) > 1 and bool(born_mask(birth.point).all())


def mistaken_setting(diagnosis: Diagnosis) -> Setting | None:
    """The one setting that the operand is computed from, with no part for the data or the weights."""
    settings = [each.setting for each in diagnosis.details.settings if each.kind == "starts from"]
    trace, operand = diagnosis.blame.trace, diagnosis.blame.guilty or diagnosis.blame.mask
    if trace is not None and operand is not None:
        of_batch = {id(seed.value.memory) for seed in trace.seeds if seed.from_loader or seed.value.is_inexact}
        sources = list(trace.upstream_of([operand.value]))
        weights = (parameter_of(diagnosis.capture, value) for value in sources)
        if any(id(value.memory) in of_batch for value in sources) or any(
            w is not None and w.requires_grad for w in weights
        ):
            return None
    return settings[0] if len(settings) == 1 else None


def for_setting(situation: Situation) -> Iterator[Proposal]:
    """Only its owner knows which value was meant."""
    if (setting := mistaken_setting(situation.diagnosis)) is not None:
        yield other_value_for(setting, phrase("computed from it"))


def other_value_for(setting: Setting, reason: Phrase) -> Proposal:
    place = f"at {setting.file.name}:{setting.line}" if isinstance(setting, InFile) else "on the command line"
    name = setting.key if isinstance(setting, InFile) else setting.flag
    return Proposal(phrase("other value", name=name, place=place), reason, is_at_origin=True)


def is_infinite_target(diagnosis: Diagnosis) -> bool:
    """Whether the model's output is compared with the value. No finite number is the right one for it then."""
    capture, trace, chain = diagnosis.capture, diagnosis.trace, diagnosis.chain
    if chain is None or diagnosis.mask is not None or not math.isinf(diagnosis.blame.number or 0):
        return False
    if chain.leaf is not None and parameter_of(capture, chain.leaf[0]) is not None:
        return False  # It has become a weight.
    for link in reversed(chain.links):
        op = link.point.op
        if any(parameter_of(capture, value) is not None for value in trace.upstream_of(op.inputs)):
            # The first operator in which it meets what is trained.
            is_in_model = op.where.module is not None and next(op.where.module.parameters(), None) is not None
            is_comparison = op.name in ("sub", "rsub") or op.name.endswith(_LOSSES)
            return is_comparison and not is_in_model and link is not diagnosis.blame.birth
    return False


def for_bad_values(situation: Situation) -> Iterator[Proposal]:
    """Other values in their place would be invented data, or invented weights."""
    diagnosis = situation.diagnosis
    owned, site, reason = diagnosis.state, diagnosis.blame.where.site, diagnosis.blame.reason
    name = None if owned is None else diagnosis.capture.names.of_owned(owned)
    if diagnosis.cause == "uninitialized" and site is not None and callee(node_at(site)) == "to_empty":
        yield Proposal(phrase("not on meta", name=name or "it"), is_at_origin=True)
    elif name and isinstance(reason, Reason) and reason.kind == "checkpoint":
        yield Proposal(phrase("earlier state", name=reason.name), phrase("lost values"))
    elif diagnosis.cause == "bad-input" and name is None:
        yield Proposal(phrase("mend data"), phrase("invented values"))


def for_log_of_probabilities(situation: Situation) -> Iterator[Proposal]:
    """Where another function made them. Only the user knows what else reads that function's result."""
    diagnosis = situation.diagnosis
    if diagnosis.blame.birth is None or diagnosis.blame.trace is not diagnosis.trace:
        return
    log = maker = diagnosis.blame.where.maker or diagnosis.blame.birth.point.op
    while maker.name in ("log", *_SELECTIONS) and (writers := diagnosis.trace.writers_of(maker.inputs[0])):
        maker = writers[0][0]
    if log.name != "log" or maker.name not in _IN_LOGS or maker.where.site is None or log.where.site is None:
        return
    if maker.where.site[0] is not log.where.site[0] or maker.where.module is not log.where.module:
        place = place_of(maker.where.site)
        summary = phrase("log-probabilities", function=_IN_LOGS[maker.name], file=place.file, line=place.line)
        yield Proposal(summary, phrase("other readers"))
